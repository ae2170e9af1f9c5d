//! Ops on strings, and the lookup of values in a table.
//!
//! No kernel handles strings, so the work on each string is a host op: a plain Rust function of whole
//! tensors. A result whose shape depends on the data leaves such a function inside a list.

use std::collections::HashMap;
use std::sync::Arc;

use whaam_ir::{
    DType, Dim, HostOp, Object, Result, Tensor, TensorType, Val, broadcast_shapes, ensure,
};

use super::select::true_positions;
use crate::Pattern;
use crate::import::node::Node;
use crate::import::partial_type::PartialType;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "StringConcat" 20 None Plain => string_concat(n)?;
    "RegexFullMatch" 20 None Plain => regex_full_match(n)?;
    "StringSplit" 20 None Plain => string_split(n)?;
    "StringNormalizer" 10 None Plain => string_normalizer(n)?;
}

/// An element of any type, in a form that sorts and hashes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Key {
    Number(i128),
    Text(Arc<str>),
}

impl Key {
    /// All NaNs are one key, the largest. Both zeros are one key too.
    fn of_float(value: f64) -> Self {
        if value.is_nan() {
            return Self::Number(i128::MAX);
        }
        // The bits of floats that are not negative sort as the floats do.
        Self::Number(i128::from(value.abs().to_bits()) * value.signum() as i128)
    }

    fn of_object(object: &Object) -> Self {
        match object {
            Object::Text(text) => Self::Text(Arc::clone(text)),
            _ => Self::Number(0),
        }
    }

    /// For an element that has no order, such as a complex number.
    fn of_bytes(bytes: &[u8]) -> Self {
        Self::Number(bytes.iter().fold(0, |bits, &byte| bits << 8 | i128::from(byte)))
    }
}

/// A key for each element.
pub(super) fn keys(tensor: &Tensor) -> Vec<Key> {
    let dtype = tensor.dtype();
    if dtype.is_object() {
        tensor.objects().iter().map(Key::of_object).collect()
    } else if dtype.is_float() {
        tensor.floats().into_iter().map(Key::of_float).collect()
    } else if dtype.is_plain() {
        tensor.integers().into_iter().map(Key::Number).collect()
    } else {
        tensor.bytes().chunks(dtype.size()).map(Key::of_bytes).collect()
    }
}

/// For each element of `x` its last position in `table`, or -1.
pub(super) fn positions_in<'b>(x: Val<'b>, table: &Tensor) -> Val<'b> {
    let positions: HashMap<Key, i128> = keys(table).into_iter().zip(0..).collect();
    let op = HostOp::new("Find", TensorType::new(DType::I64, x.shape()), move |inputs| {
        let found = keys(&inputs[0]).into_iter().map(|key| *positions.get(&key).unwrap_or(&-1));
        Tensor::from_integers(DType::I64, inputs[0].shape(), found)
    });
    op.apply(x.builder, &[x.cast(table.dtype())])
}

fn string_input<'b>(n: &Node<'_, 'b>, position: usize) -> Result<Val<'b>> {
    let input = n.input(position)?;
    ensure!(input.dtype() == DType::String, Model, "expected strings, found {}", input.ty());
    Ok(input)
}

fn string_concat<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let shape = broadcast_shapes(&n.input(0)?.shape(), &n.input(1)?.shape())?;
    let op = HostOp::new("StringConcat", TensorType::new(DType::String, &shape[..]), |inputs| {
        let pairs = inputs[0].texts().zip(inputs[1].texts());
        Tensor::from_texts(inputs[0].shape(), pairs.map(|(left, right)| [left, right].concat()))
    });
    let left = string_input(n, 0)?.broadcast(&shape);
    let right = string_input(n, 1)?.broadcast(&shape);
    Ok(op.apply(n.b, &[left, right]))
}

fn regex_full_match<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = string_input(n, 0)?;
    let pattern = n.required_string("pattern")?;
    // The pattern must be valid alone: `a)|(b` would be valid only inside the parentheses.
    Pattern::new(&pattern)?;
    let regex = Pattern::new(&format!("^(?:{pattern})$"))?;

    let op =
        HostOp::new("RegexFullMatch", TensorType::new(DType::Bool, x.shape()), move |inputs| {
            let matches = inputs[0].texts().map(|text| regex.is_match(text).into());
            Tensor::from_integers(DType::Bool, inputs[0].shape(), matches)
        });
    Ok(op.apply(n.b, &[x]))
}

/// Gives the pieces of each string along a new last axis, padded with empty strings, and their counts.
fn string_split<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let x = string_input(n, 0)?;
    let delimiter = n.string("delimiter")?.unwrap_or_default();
    let max_pieces = match usize::try_from(n.int("maxsplit", -1)?) {
        Ok(splits) => splits + 1,
        Err(_) => usize::MAX,
    };
    let op = HostOp::new("StringSplit", TensorType::new(DType::Sequence, []), move |inputs| {
        split_all(&inputs[0], &delimiter, max_pieces)
    });
    let both = op.apply(n.b, &[x]);

    let mut pieces_shape: Vec<_> = x.shape().into_iter().map(Some).collect();
    pieces_shape.push(None);
    let pieces = n.scope.unboxed(both, &PartialType::tensor(DType::String, pieces_shape))?;
    let counts = both.item(n.b.dim_value(Dim::ONE), TensorType::new(DType::I64, x.shape()));
    Ok(vec![pieces, counts])
}

/// Both outputs of StringSplit, in a list.
fn split_all(strings: &Tensor, delimiter: &str, max_pieces: usize) -> Result<Tensor> {
    let rows: Vec<_> = strings.texts().map(|text| split_one(text, delimiter, max_pieces)).collect();
    let width = rows.iter().map(Vec::len).max().unwrap_or(0);
    let padded =
        rows.iter().flat_map(|row| (0..width).map(|column| row.get(column).unwrap_or(&"")));
    let pieces = Tensor::from_texts(&[strings.shape(), &[width]].concat(), padded)?;
    let counts = Tensor::from_integers(
        DType::I64,
        strings.shape(),
        rows.iter().map(|row| row.len() as i128),
    )?;
    Ok(Tensor::container(DType::Sequence, [pieces, counts]))
}

/// Python's `str.split`. Without a delimiter, the pieces are words.
fn split_one<'t>(text: &'t str, delimiter: &str, max_pieces: usize) -> Vec<&'t str> {
    if !delimiter.is_empty() {
        return text.splitn(max_pieces, delimiter).collect();
    }
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while words.len() + 1 < max_pieces
        && let Some((word, after)) = rest.split_once(char::is_whitespace)
    {
        words.push(word);
        rest = after.trim_start();
    }
    if !rest.is_empty() {
        words.push(rest);
    }
    words
}

fn change_case(x: Val<'_>, change: fn(&str) -> String) -> Val<'_> {
    let op = HostOp::new("ChangeCase", x.ty(), move |inputs| {
        Tensor::from_texts(inputs[0].shape(), inputs[0].texts().map(change))
    });
    op.apply(x.builder, &[x])
}

/// Removes stop words from a row of words, and changes the case of the rest.
fn string_normalizer<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // Case follows Unicode's general rules. Only Turkish, Azeri and Lithuanian have others.
    let locale = n.string("locale")?.unwrap_or_default();
    let has_special_rules = ["tr", "az", "lt"].iter().any(|language| locale.starts_with(language));
    ensure!(!has_special_rules, Unsupported, "the rules of case in '{locale}' are not supported");

    let input = string_input(n, 0)?;
    let mut stop_words = n.strings("stopwords")?;
    let is_case_sensitive = n.flag("is_case_sensitive", false)?;
    let mut words = input.ravel();
    if !stop_words.is_empty() {
        let mut compared = words;
        if !is_case_sensitive {
            compared = change_case(words, str::to_lowercase);
            stop_words = stop_words.iter().map(|word| word.to_lowercase()).collect();
        }
        let found = positions_in(compared, &Tensor::from_texts(&[stop_words.len()], stop_words)?);
        let kept = true_positions(n, found.less(0.0))?;
        // If nothing is left, there is one empty string, which is what a gather gives for -1.
        let one_if_empty = kept.dim(0).equal(Dim::ZERO);
        words = words.gather(0, kept.pad(0, [Dim::ZERO, one_if_empty], -1.0));
    }

    let y = match n.choice("case_change_action", &["NONE", "LOWER", "UPPER"])? {
        "NONE" => words,
        "LOWER" => change_case(words, str::to_lowercase),
        _ => change_case(words, str::to_uppercase),
    };
    Ok(y.reshape(&input.shape_with(input.last_axis(), y.dim(0))))
}

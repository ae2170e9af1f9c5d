//! Ops on strings, and the lookup of values in a table.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use whaam_ir::{
    DType, Dim, HostOp, Object, Result, Tensor, TensorType, Val, broadcast_shapes, ensure, error,
};

use super::select::true_positions;
use crate::import::node::{Node, required};
use crate::import::partial_type::PartialType;

operators! { n:
    "StringConcat" 20 None Plain => {
        let shape = broadcast_shapes(&n.input(0)?.shape(), &n.input(1)?.shape())?;
        let join = |x: &[Tensor]| Tensor::from_texts(x[0].shape(), x[0].texts().zip(x[1].texts()).map(|(a, b)| [a, b].concat()));
        HostOp::new("StringConcat", TensorType::new(DType::String, &shape[..]), join).apply(n.b, &[strings(n, 0)?.broadcast(&shape), strings(n, 1)?.broadcast(&shape)])
    };
    "RegexFullMatch" 20 None Plain => full_match(n)?;
    "StringSplit" 20 None Plain => split(n)?;
    "StringNormalizer" 10 None Plain => normalize(n)?;
    "TfIdfVectorizer" 9 None Plain => count_grams(n)?;
}

/// The longest n-grams, and the most items that they may skip.
const LONGEST_GRAM: i64 = 64;

/// An element in a form that sorts and hashes. All NaNs are one key, and so are both zeros.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Key {
    Number(i128),
    Text(Arc<str>),
}

pub(super) fn keys(x: &Tensor) -> Vec<Key> {
    let ordered = |value: f64| {
        if value.is_nan() {
            i128::MAX
        } else {
            i128::from(value.abs().to_bits()) * value.signum() as i128
        }
    };
    let text = |object: &Object| {
        if let Object::Text(text) = object { Key::Text(Arc::clone(text)) } else { Key::Number(0) }
    };
    match x.dtype() {
        dtype if dtype.is_object() => x.objects().iter().map(text).collect(),
        dtype if dtype.is_float() => x.floats().into_iter().map(ordered).map(Key::Number).collect(),
        dtype if dtype.is_plain() => x.integers().into_iter().map(Key::Number).collect(),
        dtype => x
            .bytes()
            .chunks(dtype.size())
            .map(|bytes| {
                Key::Number(bytes.iter().fold(0, |bits, &byte| bits << 8 | i128::from(byte)))
            })
            .collect(),
    }
}

/// For each element of `x` its last position in `table`, or -1.
pub(super) fn positions_in<'b>(x: Val<'b>, table: &Tensor) -> Val<'b> {
    let positions: HashMap<Key, i128> = keys(table).into_iter().zip(0..).collect();
    let look_up = move |x: &[Tensor]| {
        Tensor::from_integers(
            DType::I64,
            x[0].shape(),
            keys(&x[0]).iter().map(|key| *positions.get(key).unwrap_or(&-1)),
        )
    };
    HostOp::new("Find", TensorType::new(DType::I64, x.shape()), look_up)
        .apply(x.builder, &[x.cast(table.dtype())])
}

fn strings<'b>(n: &Node<'_, 'b>, position: usize) -> Result<Val<'b>> {
    let x = n.input(position)?;
    ensure!(x.dtype() == DType::String, Model, "expected strings, found {}", x.ty());
    Ok(x)
}

fn full_match<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, pattern) = (strings(n, 0)?, required(n.string("pattern")?, "pattern")?);
    let regex =
        regex::Regex::new(&pattern).and_then(|_| regex::Regex::new(&format!("^(?:{pattern})$")));
    let regex = regex.map_err(|why| error!(Model, "cannot read the pattern: {why}"))?;
    let test = move |x: &[Tensor]| {
        Tensor::from_integers(
            DType::Bool,
            x[0].shape(),
            x[0].texts().map(|text| regex.is_match(text).into()),
        )
    };
    Ok(HostOp::new("RegexFullMatch", TensorType::new(DType::Bool, x.shape()), test)
        .apply(n.b, &[x]))
}

/// At most `most` pieces. Without a delimiter, they are words.
fn pieces<'t>(text: &'t str, delimiter: &str, most: usize) -> Vec<&'t str> {
    if !delimiter.is_empty() {
        return text.splitn(most, delimiter).collect();
    }
    let (mut rest, mut words) = (text.trim_start(), Vec::new());
    while !rest.is_empty() {
        let (word, after) = rest
            .split_once(char::is_whitespace)
            .filter(|_| words.len() + 1 < most)
            .unwrap_or((rest, ""));
        words.push(word);
        rest = after.trim_start();
    }
    words
}

fn split<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (x, delimiter) = (strings(n, 0)?, n.string("delimiter")?.unwrap_or_default());
    let most = usize::try_from(n.int("maxsplit", -1)?).map_or(usize::MAX, |splits| splits + 1);
    let op = HostOp::new("StringSplit", TensorType::new(DType::Sequence, []), move |x| {
        let rows: Vec<_> = x[0].texts().map(|text| pieces(text, &delimiter, most)).collect();
        let width = rows.iter().map(Vec::len).max().unwrap_or(0);
        let padded = rows.iter().flat_map(|row| (0..width).map(|at| row.get(at).unwrap_or(&"")));
        let counts = Tensor::from_integers(
            DType::I64,
            x[0].shape(),
            rows.iter().map(|row| row.len() as i128),
        )?;
        Ok(Tensor::container(
            DType::Sequence,
            [Tensor::from_texts(&[x[0].shape(), &[width]].concat(), padded)?, counts],
        ))
    });
    let (both, form) = (
        op.apply(n.b, &[x]),
        PartialType::tensor(DType::String, x.shape().into_iter().map(Some).chain([None])),
    );
    Ok(vec![
        n.scope.unboxed(both, &form)?,
        both.item(n.b.dim_value(Dim::ONE), TensorType::new(DType::I64, x.shape())),
    ])
}

fn each_string(x: Val<'_>, change: fn(&str) -> String) -> Val<'_> {
    HostOp::new("ChangeCase", x.ty(), move |x| {
        Tensor::from_texts(x[0].shape(), x[0].texts().map(change))
    })
    .apply(x.builder, &[x])
}

/// Case follows Unicode's own rules, whatever the locale.
fn normalize<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let locale = n.string("locale")?.unwrap_or_default();
    ensure!(
        !["tr", "az", "lt"].iter().any(|own| locale.starts_with(own)),
        Unsupported,
        "the rules of case in '{locale}' are not supported"
    );
    let (given, mut stop_words) = (strings(n, 0)?, n.strings("stopwords")?);
    let (mut x, is_exact) = (given.ravel(), n.flag("is_case_sensitive", false)?);
    if !stop_words.is_empty() {
        stop_words.iter_mut().filter(|_| !is_exact).for_each(|word| *word = word.to_lowercase());
        let found = positions_in(
            if is_exact { x } else { each_string(x, str::to_lowercase) },
            &Tensor::from_texts(&[stop_words.len()], stop_words)?,
        );
        // If nothing is left, there is one empty string.
        let kept = true_positions(n, found.less(0.0))?;
        x = x.gather(0, kept.pad(0, [Dim::ZERO, kept.dim(0).equal(Dim::ZERO)], -1.0));
    }
    let y = match n.choice("case_change_action", &["NONE", "LOWER", "UPPER"])? {
        "NONE" => x,
        "LOWER" => each_string(x, str::to_lowercase),
        _ => each_string(x, str::to_uppercase),
    };
    Ok(y.reshape(&given.shape_with(given.last_axis(), y.dim(0))))
}

/// The position of each n-gram of the pool, for those of the lengths that are counted.
fn grams(n: &Node<'_, '_>, pool: &Tensor) -> Result<BTreeMap<Vec<Key>, usize>> {
    let (keys, starts) = (keys(pool), required(n.ints("ngram_counts")?, "ngram_counts")?);
    let (lengths, ends) = (
        n.required_int("min_gram_length")?..=n.required_int("max_gram_length")?,
        starts.iter().skip(1).copied().chain([keys.len() as i64]),
    );
    let (mut grams, mut position) = (BTreeMap::new(), 0);
    for ((&start, end), length) in starts.iter().zip(ends).zip(1..=LONGEST_GRAM) {
        for gram in keys
            .get(start as usize..end as usize)
            .ok_or_else(|| error!(Model, "ngram_counts do not fit the pool"))?
            .chunks_exact(length as usize)
        {
            grams.extend(lengths.contains(&length).then(|| (gram.to_vec(), position)));
            position += 1;
        }
    }
    Ok(grams)
}

fn count_grams<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, pool) = (
        n.input_with_min_rank(0, 1)?,
        required(n.vector(["pool_int64s", "", "pool_strings"])?, "pool")?,
    );
    let (grams, columns, skips) = (
        grams(n, &pool)?,
        required(n.ints("ngram_indexes")?, "ngram_indexes")?,
        n.required_int("max_skip_count")?,
    );
    let (count, longest) = (columns.len(), grams.keys().map(Vec::len).max().unwrap_or(0));
    let fits = grams.values().all(|&position| position < count)
        && columns.iter().all(|&column| column >= 0)
        && skips >= 0;
    ensure!(fits, Model, "ngram_indexes do not fit the pool");
    let rows = x.cast(pool.dtype()).flatten(x.last_axis());
    let op = HostOp::new(
        "TfIdfVectorizer",
        TensorType::new(DType::F32, [rows.dim(0), count.into()]),
        move |rows| {
            let (width, mut counts) = (
                rows[0].shape()[1].max(1),
                Tensor::zeros(DType::F32, &[rows[0].shape()[0], count])?.floats(),
            );
            for (row, counts) in keys(&rows[0]).chunks(width).zip(counts.chunks_mut(count.max(1))) {
                for (start, step) in (0..width).flat_map(|start| {
                    (1..=width.min(skips as usize + 1)).map(move |step| (start, step))
                }) {
                    let window: Vec<_> =
                        row[start..].iter().step_by(step).take(longest).cloned().collect();
                    // A single item skips nothing, so it counts once.
                    let found = (if step == 1 { 1 } else { 2 }..=window.len())
                        .filter_map(|len| grams.get(&window[..len]));
                    found.for_each(|&position| counts[position] += 1.0);
                }
            }
            Tensor::from_floats(DType::F32, &[rows[0].shape()[0], count], counts)
        },
    );
    let (counts, weights) = (
        op.apply(n.b, &[rows]),
        n.vector(["", "weights", ""])?
            .map_or_else(|| n.b.scalar(DType::F32, 1.0), |weights| n.b.constant(weights)),
    );
    let values = match n.choice("mode", &["TF", "IDF", "TFIDF"])? {
        "TF" => counts,
        "IDF" => counts.min(1.0) * weights,
        _ => counts * weights,
    };
    let width = Dim::from(columns.iter().copied().max().unwrap_or(-1)) + 1;
    let y = n.b.filled(DType::F32, &[rows.dim(0), width], 0.0).scatter_add(
        1,
        n.b.constant(Tensor::new(&columns, &[count])?),
        values,
    );
    Ok(y.reshape(&x.shape_with(x.last_axis(), width)))
}

//! Ops that prepare features for a classical model: they select, scale, impute and encode columns.

use whaam_ir::{DType, Dim, Reduction, Result, Tensor, Val, ensure};

use super::parameter;
use crate::import::attributes::List;
use crate::import::node::{Node, checked_indices, required};
use crate::ops::normalize::lp_normalized;
use crate::ops::text::positions_in;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "ArrayFeatureExtractor" 1 Exact => extract_features(n)?;
    "Binarizer" 1 Zero => binarize(n)?;
    "Scaler" 1 Exact => scale(n)?;
    "Normalizer" 1 Exact => normalize(n)?;
    "Imputer" 1 Exact => impute(n)?;
    "FeatureVectorizer" 1 Exact => join_features(n)?;
    "OneHotEncoder" 1 Zero Plain => one_hot(n)?;
    "LabelEncoder" 1 Zero Plain => encode_labels(n)?;
    "CategoryMapper" 1 None Plain => map_categories(n)?;
}

/// Picks positions of the last axis. The result of a vector is a matrix of one row.
fn extract_features<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input_with_min_rank(0, 1)?;
    if x.rank() == 1 {
        x = x.unsqueeze(0);
    }
    let columns = checked_indices(n.integers(1)?.ravel(), x.last_dim());
    Ok(x.gather(x.last_axis(), columns))
}

/// 1 above the threshold and 0 elsewhere, in the input's type.
fn binarize<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let is_above = x.cast(DType::F32).greater(n.float("threshold", 0.0)?);
    Ok(is_above.cast(x.dtype()))
}

/// `(x - offset) * scale`.
fn scale<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    if !x.dtype().is_float() {
        x = x.cast(DType::F32);
    }
    if let Some(offset) = parameter(n, "offset", x.dtype())? {
        x = x - offset;
    }
    if let Some(scale) = parameter(n, "scale", x.dtype())? {
        x = x * scale;
    }
    Ok(x.cast(DType::F32))
}

/// Divides each row by its norm, unless that is zero.
fn normalize<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 1)?.cast(DType::F32);
    Ok(match n.choice("norm", &["MAX", "L1", "L2"])? {
        "L1" => lp_normalized(x, x.last_axis(), 1.0),
        "L2" => lp_normalized(x, x.last_axis(), 2.0),
        _ => {
            // This is the largest value, not the largest magnitude.
            let largest = x.reduce(Reduction::Max, &[x.last_axis()]);
            x / (!largest.equal(0.0)).select(largest, 1.0)
        }
    })
}

/// Replaces the value that marks a missing one. There is one replacement, or one for each feature.
fn impute<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let replacements =
        n.vector(&[List::Ints("imputed_value_int64s"), List::Floats("imputed_value_floats")])?;
    let replacements = required(replacements, "imputed_value")?;
    let float_marker = n.float("replaced_value_float", 0.0)?;
    let integer_marker = n.int("replaced_value_int64", 0)?;

    let is_missing = if !x.dtype().is_float() {
        x.equal(Dim::from(integer_marker))
    } else if float_marker.is_nan() {
        x.is_nan()
    } else {
        x.equal(float_marker)
    };
    Ok(is_missing.select(n.b.constant(replacements).cast(x.dtype()), x))
}

/// Puts the inputs side by side, each cut or padded with zeros to its stated width.
fn join_features<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let inputs = n.all_inputs()?;
    let widths = n.required_ints("inputdimensions")?;
    ensure!(inputs.len() == widths.len(), Model, "expected one of inputdimensions for each input");

    let mut blocks = Vec::new();
    for (input, width) in inputs.into_iter().zip(widths) {
        let rows = input.cast(DType::F32).flatten(input.last_axis().min(1));
        let missing = Dim::from(width) - rows.dim(1);
        blocks.push(rows.pad(1, [Dim::ZERO, missing], 0.0));
    }
    Ok(n.b.concat(&blocks, 1))
}

/// Adds an axis of categories. An unknown category is all zeros, or an error if `zeros` is off.
fn one_hot<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let categories =
        required(n.vector(&[List::Ints("cats_int64s"), List::Strings("cats_strings")])?, "cats")?;
    let mut positions = positions_in(n.input(0)?, &categories);
    if !n.flag("zeros", true)? {
        let is_known = positions.at_least(0.0);
        positions = positions.provided(is_known, "a category is not among the known ones");
    }
    let is_hot = positions.unsqueeze(positions.rank()).equal(n.b.iota(categories.count()));
    Ok(is_hot.cast(DType::F32))
}

fn encode_labels<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // The first version lists only names, which stand for their positions.
    if let Some(names) = n.vector(&[List::Strings("classes_strings")])? {
        let numbers = Tensor::from_integers(DType::I64, names.shape(), 0..names.count() as i128)?;
        return translate_either_way(n, names, numbers);
    }

    let key_tensor = n.tensor("keys_tensor")?;
    let key_list = n.vector(&[
        List::Ints("keys_int64s"),
        List::Floats("keys_floats"),
        List::Strings("keys_strings"),
    ])?;
    let value_tensor = n.tensor("values_tensor")?;
    let value_list = n.vector(&[
        List::Ints("values_int64s"),
        List::Floats("values_floats"),
        List::Strings("values_strings"),
    ])?;
    let keys = required(key_tensor.or(key_list), "keys")?;
    let values = required(value_tensor.or(value_list), "values")?;
    translate(n, keys, values)
}

fn map_categories<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let numbers = required(n.vector(&[List::Ints("cats_int64s")])?, "cats_int64s")?;
    let names = required(n.vector(&[List::Strings("cats_strings")])?, "cats_strings")?;
    translate_either_way(n, names, numbers)
}

/// Turns names into numbers or numbers into names, as the input's type decides.
fn translate_either_way<'b>(n: &Node<'_, 'b>, names: Tensor, numbers: Tensor) -> Result<Val<'b>> {
    if n.input(0)?.dtype() == DType::String {
        translate(n, names, numbers)
    } else {
        translate(n, numbers, names)
    }
}

/// For each element of the input the value of its key, or the node's default.
fn translate<'b>(n: &Node<'_, 'b>, keys: Tensor, values: Tensor) -> Result<Val<'b>> {
    ensure!(keys.count() == values.count(), Model, "expected one value for each key");
    let default = default_value(n, values.dtype())?;
    // An unknown key has the position -1, so the default goes in front of the values.
    let table = n.b.concat(&[default, values].map(|part| n.b.constant(part).ravel()), 0);
    Ok(table.gather(0, positions_in(n.input(0)?, &keys) + 1.0))
}

/// What an unknown key becomes, among values of `dtype`.
fn default_value(n: &Node<'_, '_>, dtype: DType) -> Result<Tensor> {
    // A node may state the defaults of other types too, so all are read.
    let text = n.string("default_string")?.unwrap_or("_Unused".into());
    let float = n.float("default_float", -0.0)?;
    let integer = n.int("default_int64", -1)?;

    if let Some(tensor) = n.tensor("default_tensor")? {
        Ok(tensor)
    } else if dtype == DType::String {
        Tensor::from_texts(&[], [text])
    } else if dtype.is_float() {
        Tensor::from_floats(dtype, &[], [float])
    } else {
        Tensor::from_integers(dtype, &[], [integer.into()])
    }
}

//! The domain `ai.onnx.ml`: the classical models that converters from scikit-learn, XGBoost and
//! LightGBM write.
//!
//! These ops keep their model in attributes, not in inputs. Where the specification is silent, they
//! follow ONNX Runtime. This file has what several of them share.

mod features;
mod forest;
mod linear;
mod maps;
mod scores;
mod svm;
mod trees;

use whaam_ir::{DType, Result, Val};

use super::Operator;
use crate::import::attributes::List;
use crate::import::node::{Node, required};

pub(super) const TABLES: &[&[Operator]] =
    &[features::OPERATORS, maps::OPERATORS, linear::OPERATORS, svm::OPERATORS, trees::OPERATORS];

/// The first input as a matrix of floats, `[examples, features]`. A vector is one example.
fn examples<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 1)?;
    let dtype = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    Ok(x.flatten(x.last_axis().min(1)).cast(dtype))
}

/// The list of floats in `attribute` as a vector of `dtype`, or `None` if it is missing or empty.
///
/// Such a list can be trained. The main graph then has a parameter called `node.attribute`, which is
/// read in its place.
fn parameter<'b>(
    n: &Node<'_, 'b>,
    attribute: &'static str,
    dtype: DType,
) -> Result<Option<Val<'b>>> {
    let Some(stored) = n.vector(&[List::Floats(attribute)])? else { return Ok(None) };
    if n.scope.is_main()
        && let Ok(trained) = n.scope.look_up(&format!("{}.{attribute}", n.proto.label()))
    {
        return Ok(Some(trained.cast(dtype)));
    }
    Ok(Some(n.b.constant(stored).cast(dtype)))
}

/// Like [`parameter`], for a list that must be there.
fn required_parameter<'b>(
    n: &Node<'_, 'b>,
    attribute: &'static str,
    dtype: DType,
) -> Result<Val<'b>> {
    required(parameter(n, attribute, dtype)?, attribute)
}

/// The label of each class: strings, or the integers in `integer_attribute`, whose name differs
/// from op to op.
fn class_labels<'b>(n: &Node<'_, 'b>, integer_attribute: &'static str) -> Result<Val<'b>> {
    let labels =
        n.vector(&[List::Ints(integer_attribute), List::Strings("classlabels_strings")])?;
    Ok(n.b.constant(required(labels, "classlabels")?))
}

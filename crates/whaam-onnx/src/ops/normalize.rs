//! Softmax and normalisation layers.

use whaam_ir::{Composite, DType, Dim, Result, Unary, Val, element_count};

use crate::node::{Node, axis};

/// Before opset 13, a row is all axes from `axis` on.
pub(super) fn over_rows<'b>(n: &Node<'_, 'b>, function: Composite) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let (axis, last) =
        (axis(n.int("axis", if n.opset >= 13 { -1 } else { 1 })?, x.rank())?, x.last_axis());
    Ok(match n.opset >= 13 || axis == last {
        true => x.move_axis(axis, last).apply(function).move_axis(last, axis),
        false => x.flatten(axis).apply(function).reshape(&x.shape()),
    })
}

pub(super) fn batch_norm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.expect_default("training_mode", 0)?;
    n.expect_default("spatial", 1)?;
    // It concerns only training mode.
    n.optional_float("momentum")?;
    let x = n.input_of_rank(0, 2)?;
    let per_channel = [vec![x.dim(1)], vec![Dim::ONE; x.rank() - 2]].concat();
    let operand =
        |position| n.input(position).map(|values| values.cast(x.dtype()).reshape(&per_channel));
    let (scale, bias, mean, variance) = (operand(1)?, operand(2)?, operand(3)?, operand(4)?);
    Ok((x - mean) * (scale / (variance + n.float("epsilon", 1e-5)?).apply(Unary::Sqrt)) + bias)
}

pub(super) fn layer_norm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.expect_default("stash_type", 1)?;
    let (x, scale) = (n.input(0)?, n.input(1)?);
    let bias = n.optional(2).unwrap_or_else(|| n.b.scalar(x.dtype(), 0.0));
    let (shape, axis) = (x.shape(), axis(n.int("axis", -1)?, x.rank())?);
    let (outer, inner) = shape.split_at(axis);
    let width = element_count(inner);
    let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    // A scale or bias that differs from row to row is applied afterwards.
    let is_shared = scale.rank().max(bias.rank()) <= inner.len();
    let row = |given: Val<'b>, neutral: f64| {
        let values = if is_shared { given.cast(wide) } else { n.b.scalar(wide, neutral) };
        values.broadcast(inner).reshape(&[width])
    };
    let inputs =
        [x.cast(wide).reshape(&[outer, &[width]].concat()), row(scale, 1.0), row(bias, 0.0)];
    let [y, mean, inverse] = n.b.ops(
        Composite::LayerNorm { epsilon: n.float("epsilon", 1e-5)?.into(), centred: true },
        &inputs,
    );
    let (y, kept) =
        (y.reshape(&shape).cast(x.dtype()), [outer, &vec![Dim::ONE; inner.len()]].concat());
    let [mean, inverse] =
        [mean, inverse].map(|statistic| statistic.reshape(&kept).cast(DType::F32));
    Ok(vec![if is_shared { y } else { y * scale + bias }, mean, inverse])
}

//! The type rules of matmuls and convolutions.
//!
//! A convolution takes the input `x` and the weight `w` to the output `y`. Its two gradients are
//! well typed if the convolution that they belong to is, so both use its rule.

use super::{expect_axis, expect_type, may_match};
use crate::op::window::output_shape;
use crate::{Dim, Result, TensorType, Window, bail, ensure};

/// Checks the optional last operand, which is added to the `result`.
pub(super) fn with_addend(result: TensorType, addend: &[&TensorType]) -> Result<TensorType> {
    match addend {
        [] => {}
        [addend] => expect_type(addend, &result)?,
        _ => bail!(Model, "expected at most one addend"),
    }
    Ok(result)
}

pub(super) fn matmul(left: &TensorType, right: &TensorType) -> Result<TensorType> {
    if left.rank() < 2 || right.rank() < 2 {
        bail!(Model, "expected matrices, found {left} and {right}");
    }
    let (batch, left_matrix) = left.shape.split_at(left.rank() - 2);
    let (right_batch, right_matrix) = right.shape.split_at(right.rank() - 2);

    let batches_fit = right_batch.is_empty() || may_match(batch, right_batch);
    let depths_fit = !left_matrix[1].contradicts(right_matrix[0]);
    let fits = left.dtype == right.dtype && batches_fit && depths_fit;
    ensure!(fits, Model, "cannot multiply {left} by {right}");
    Ok(left.with_shape([batch, &[left_matrix[0], right_matrix[1]]].concat()))
}

pub(super) fn conv(
    x: &TensorType,
    w: &TensorType,
    window: &Window,
    groups: usize,
) -> Result<TensorType> {
    expect_axis(w, 0)?;
    let out_channels = w.shape[0];
    expect_type(w, &conv_weight(x, out_channels, window, groups)?)
        .map_err(|error| error.within(format_args!("the weight for an input of {x}")))?;

    let mut shape = output_shape(window, &x.shape)?;
    shape[1] = out_channels;
    Ok(x.with_shape(shape))
}

pub(super) fn conv_input_grad(
    dy: &TensorType,
    w: &TensorType,
    window: &Window,
    groups: usize,
    input_shape: &[Dim],
) -> Result<TensorType> {
    let x = dy.with_shape(input_shape);
    expect_type(dy, &conv(&x, w, window, groups)?)?;
    Ok(x)
}

pub(super) fn conv_weight_grad(
    x: &TensorType,
    dy: &TensorType,
    window: &Window,
    groups: usize,
) -> Result<TensorType> {
    expect_axis(dy, 1)?;
    let w = conv_weight(x, dy.shape[1], window, groups)?;
    expect_type(dy, &conv(x, &w, window, groups)?)?;
    Ok(w)
}

/// The type of the weight that takes `x` to `out_channels`.
fn conv_weight(
    x: &TensorType,
    out_channels: Dim,
    window: &Window,
    groups: usize,
) -> Result<TensorType> {
    // This also checks the rank of `x`.
    let in_channels = output_shape(window, &x.shape)?[1];
    for channels in [in_channels, out_channels] {
        let divides = groups > 0 && channels.size().is_none_or(|count| count % groups == 0);
        ensure!(divides, Model, "{channels} channels do not divide into {groups} groups");
    }

    let mut shape = vec![out_channels, in_channels.floor_div(groups.into())];
    for axis in window {
        shape.push(axis.size.into());
    }
    Ok(x.with_shape(shape))
}

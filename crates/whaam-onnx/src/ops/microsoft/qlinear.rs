//! The ops that take and give integer codes, which ONNX Runtime's static quantiser writes in its
//! QOperator format, and its optimiser makes of the QDQ format.
//!
//! A code stands for the real value `(code - zero_point) * scale`. Each op is lowered as the float op
//! between a dequantisation and a quantisation.

use whaam_ir::{Activation, Composite, DType, Result, Val, ensure};

use super::add_optional;
use crate::import::node::{Node, axes, axis, first_axes};
use crate::ops::activations::leaky_relu;
use crate::ops::as_standard;
use crate::ops::normalize::over_rows;
use crate::ops::pool::{average_pool, max_pool};
use crate::ops::quantize::{QuantizedOperand, qlinear_conv, quantized_matmul};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "QLinearAdd" 1 Through => requantized(n, dequantized(n, 0)? + dequantized(n, 3)?, 6)?;
    "QLinearMul" 1 Through => requantized(n, dequantized(n, 0)? * dequantized(n, 3)?, 6)?;
    "QLinearSigmoid" 1 Through => requantized(n, dequantized(n, 0)?.apply(Activation::Sigmoid), 3)?;
    "QLinearLeakyRelu" 1 Through =>
        requantized(n, leaky_relu(dequantized(n, 0)?, n.float("alpha", 0.01)?), 3)?;
    "QLinearSoftmax" 1 Through => softmax(n)?;
    "QLinearReduceMean" 1 Through => reduce_mean(n)?;
    "QLinearGlobalAveragePool" 1 Through => global_average_pool(n)?;
    "QLinearAveragePool" 1 Through => {
        let channels_last = n.flag("channels_last", false)?;
        requantized(n, on_images(n, dequantized(n, 0)?, channels_last, average_pool)?, 3)?
    };
    "NhwcMaxPool" 1 Through => on_images(n, n.input(0)?, true, |n| Ok(max_pool(n)?[0]))?;
    "QLinearConv" 1 Through =>
        on_images(n, n.input(0)?, n.flag("channels_last", false)?, qlinear_conv)?;
    "QLinearMatMul" 1 Through => as_standard(n, 21)?;
    "QLinearConcat" 1 Through => concat(n)?;
    "QLinearWhere" 1 Through => {
        let chosen = n.input(0)?.select(dequantized(n, 1)?, dequantized(n, 4)?);
        n.quantize(chosen / n.input(7)?, n.optional(8), code_type(n, 1)?)
    };
    "QGemm" 1 Through => gemm(n)?;
}

/// The real values of the codes at `position`. The next two inputs are their scale and zero point.
fn dequantized<'b>(n: &Node<'_, 'b>, position: usize) -> Result<Val<'b>> {
    let steps = n.minus_zero_point(n.input(position)?, n.optional(position + 2), DType::F32);
    Ok(steps * n.input(position + 1)?.widened())
}

/// The codes of `y`, in the type of the first input. Their zero point follows their scale.
fn requantized<'b>(n: &Node<'_, 'b>, y: Val<'b>, scale_position: usize) -> Result<Val<'b>> {
    let steps = y / n.input(scale_position)?.widened();
    Ok(n.quantize(steps, n.optional(scale_position + 1), code_type(n, 0)?))
}

/// The type of the codes at `position`. ONNX Runtime has these ops only for integers.
fn code_type(n: &Node<'_, '_>, position: usize) -> Result<DType> {
    let dtype = n.input(position)?.dtype();
    ensure!(dtype.is_integer(), Unsupported, "codes of {dtype} are not supported");
    Ok(dtype)
}

/// Applies `lower`, which takes and gives channels first, with `images` as the node's first input.
fn on_images<'b>(
    n: &Node<'_, 'b>,
    images: Val<'b>,
    channels_last: bool,
    lower: fn(&Node<'_, 'b>) -> Result<Val<'b>>,
) -> Result<Val<'b>> {
    let channel_axis = if channels_last { images.last_axis() } else { 1 };
    n.input_with_min_rank(0, 3)?;
    let mut inputs = n.inputs.clone();
    inputs[0] = Some(images.move_axis(channel_axis, 1));
    Ok(n.lower_with(n.opset, inputs, lower)?.move_axis(1, channel_axis))
}

/// The attribute `opset` says which version of Softmax it stands for.
fn softmax<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let logits = vec![Some(dequantized(n, 0)?)];
    let stated_opset = n.required_int("opset")?;
    // Its own default is the last axis, whichever version it stands for.
    let opset = if n.has_attribute("axis") { stated_opset } else { 13 };
    let y = n.lower_with(opset, logits, |n| over_rows(n, |x| x.apply(Composite::Softmax)))?;
    // ONNX Runtime divides the range from 0 to 1 into a whole number of steps.
    let step_count = (1.0 / n.input(3)?.widened()).floor();
    Ok(n.quantize(y / (1.0 / step_count), n.optional(4), code_type(n, 0)?))
}

fn reduce_mean<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = dequantized(n, 0)?;
    let mut stated = n.required_ints("axes")?;
    if stated.is_empty() {
        stated = first_axes(x.rank());
    }
    let mut reduced = axes(&stated, x.rank())?;
    reduced.sort_unstable();
    let mean = x.mean(&reduced);
    let keeps_axes = n.required_int("keepdims")? != 0;
    requantized(n, if keeps_axes { mean } else { mean.squeeze(&reduced) }, 3)
}

fn global_average_pool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = dequantized(n, 0)?;
    let spatial_axes =
        if n.flag("channels_last", false)? { 1..x.rank().saturating_sub(1) } else { 2..x.rank() };
    requantized(n, x.mean(&spatial_axes.collect::<Vec<_>>()), 3)
}

/// The result's scale and zero point come first, and then three inputs for each part.
fn concat<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const FIRST_PART: usize = 2;

    let axis = axis(n.required_int("axis")?, n.input(FIRST_PART)?.rank())?;
    let mut parts = Vec::new();
    for position in (FIRST_PART..n.inputs.len()).step_by(3) {
        parts.push(dequantized(n, position)?);
    }
    Ok(n.quantize(n.b.concat(&parts, axis) / n.input(0)?, n.optional(1), code_type(n, FIRST_PART)?))
}

/// The bias is in the units of the integer sums. Without a scale for the result, that is floats.
fn gemm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const LEFT_SCALE: usize = 1;
    const RIGHT_SCALE: usize = 4;
    const BIAS: usize = 6;
    const RESULT_SCALE: usize = 7;
    const RESULT_ZERO_POINT: usize = 8;

    let operand = |position: usize, transposes: &'static str| -> Result<QuantizedOperand<'b>> {
        code_type(n, position)?;
        let mut values = n.input_with_rank(position, 2)?;
        if n.flag(transposes, false)? {
            values = values.transpose();
        }
        Ok(QuantizedOperand { values, zero_point: n.optional(position + 2) })
    };
    let sums = quantized_matmul(n, operand(0, "transA")?, operand(3, "transB")?)?;
    let sums = add_optional(sums, n.optional(BIAS).map(|bias| n.as_floats(bias)));
    let scale = n.input(LEFT_SCALE)? * n.float("alpha", 1.0)? * n.input(RIGHT_SCALE)?;

    let Some(result_scale) = n.optional(RESULT_SCALE) else {
        n.refuse_inputs([RESULT_ZERO_POINT])?;
        return Ok(sums * scale);
    };
    let dtype = code_type(n, RESULT_ZERO_POINT)?;
    Ok(n.quantize(sums * (scale / result_scale), n.optional(RESULT_ZERO_POINT), dtype))
}

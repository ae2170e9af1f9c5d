//! The ops with quantised weights and float results that ONNX Runtime's quantisers write.
//!
//! An integer code stands for the real value `(code - zero_point) * scale`. The dynamic ops quantise
//! their input to its range in each call. MatMulNBits, MatMulBnb4 and GatherBlockQuantized read
//! weights of a few bits, with one scale for each block.

use std::cmp::Ordering;

use whaam_ir::{
    Composite, DType, Dim, Quantized, Result, Tensor, Val, bail, element_count, ensure,
};

use super::add_optional;
use crate::import::node::{Node, axis, checked_indices};
use crate::ops::linear::broadcast_matmul;
use crate::ops::quantize::{
    QuantizedOperand, dequantize_linear, dynamic_quantize, expand_blocks, quantize_linear,
    quantized_matmul,
};
use crate::ops::recurrent::quantized_lstm;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "QuantizeLinear" 1 Through => quantize_linear(n)?;
    "DequantizeLinear" 1 Through => dequantize_linear(n)?;
    "MatMulNBits" 1 Exact Wide => matmul_n_bits(n)?;
    "GatherBlockQuantized" 1 Exact => gather_block_quantized(n)?;
    "DynamicQuantizeMatMul" 1 Through => dynamic_quantize_matmul(n)?;
    "MatMulIntegerToFloat" 1 Through => matmul_integer_to_float(n)?;
    "MatMulBnb4" 1 Exact Wide => matmul_bnb4(n)?;
    "DynamicQuantizeLSTM" 1 Through => dynamic_quantize_lstm(n)?;
}

/// Quantises a float input to its range in this call, and multiplies it by quantised weights.
fn dynamic_quantize_matmul<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const WEIGHTS: usize = 1;
    const WEIGHT_SCALE: usize = 2;
    const WEIGHT_ZERO_POINT: usize = 3;
    const BIAS: usize = 4;

    let [codes, input_scale, zero_point] = dynamic_quantize(n, n.input(0)?);
    let x = QuantizedOperand { values: codes, zero_point: Some(zero_point) };
    let weights = QuantizedOperand::of(n, WEIGHTS, WEIGHT_ZERO_POINT)?;
    let unscaled = quantized_matmul(n, x, weights)?;
    let scale = input_scale * n.input(WEIGHT_SCALE)?;
    Ok(add_optional(unscaled * scale, n.optional(BIAS)))
}

/// The matmul of two quantised operands, in the float type of their scales.
fn matmul_integer_to_float<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const LEFT_SCALE: usize = 2;
    const RIGHT_SCALE: usize = 3;
    const LEFT_ZERO_POINT: usize = 4;
    const RIGHT_ZERO_POINT: usize = 5;
    const BIAS: usize = 6;

    let left = QuantizedOperand::of(n, 0, LEFT_ZERO_POINT)?;
    let right = QuantizedOperand::of(n, 1, RIGHT_ZERO_POINT)?;
    let unscaled = quantized_matmul(n, left, right)?;
    let scale = n.input(LEFT_SCALE)? * n.input(RIGHT_SCALE)?;
    let y = (unscaled * scale.widened()).cast(scale.dtype());
    Ok(add_optional(y, n.optional(BIAS)))
}

/// An LSTM whose two weights are quantised and transposed. Each has a scale and a zero point for
/// each direction, or for each of a direction's columns.
fn dynamic_quantize_lstm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    const WEIGHTS: usize = 1;
    const RECURRENCE: usize = 2;
    const WEIGHT_SCALES: usize = 8;
    const RECURRENCE_SCALES: usize = 10;

    let decoded = |position: usize, scale_position: usize| -> Result<Val<'b>> {
        let codes = n.input_with_rank(position, 3)?;
        let per_column = |x: Val<'b>| x.reshape(&[x.dim(0), Dim::ONE, x.dim(1)]);
        let zero_points = per_column(n.input(scale_position + 1)?);
        let steps = n.minus_zero_point(codes, Some(zero_points), DType::F32);
        Ok((steps * per_column(n.input(scale_position)?)).transpose())
    };
    let weights = decoded(WEIGHTS, WEIGHT_SCALES)?;
    let recurrence = decoded(RECURRENCE, RECURRENCE_SCALES)?;
    let mut inputs = n.inputs.clone();
    inputs[WEIGHTS] = Some(weights);
    inputs[RECURRENCE] = Some(recurrence);
    n.lower_with(n.opset, inputs, quantized_lstm)
}

/// The width of one code. Narrow ones are packed, several to a byte.
fn code_bits(n: &Node<'_, '_>) -> Result<u32> {
    let bits = n.int("bits", 4)?;
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits are not supported");
    Ok(bits as u32)
}

/// The default zero point of unsigned codes, which is the middle of their range.
pub(super) fn middle_code(bits: u32) -> f64 {
    f64::from(1 << (bits - 1))
}

/// Floats times packed weights. The weights stay packed, for a kernel that decodes a block at a time.
fn matmul_n_bits<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const CODES: usize = 1;
    const SCALES: usize = 2;
    const ZERO_POINTS: usize = 3;
    const GROUP_INDICES: usize = 4;
    const BIAS: usize = 5;
    const INT8_ACCURACY: i64 = 4;

    // It allows less precise arithmetic, and does not ask for it.
    let may_round = n.int("accuracy_level", 0)? == INT8_ACCURACY;
    n.expect_default("weight_prepacked", 0)?;
    n.refuse_inputs([GROUP_INDICES])?;
    let x = n.input_with_min_rank(0, 1)?;
    let bits = code_bits(n)?;
    let block_size = n.count("block_size", None)?;
    let in_features = Dim::from(n.count("K", None)?);
    let out_features = Dim::from(n.count("N", None)?);

    // Files store these in several shapes, but always one output feature after the other.
    let as_rows = |stored: Val<'b>| {
        let row_len = element_count(&stored.shape()).floor_div(out_features);
        stored.reshape(&[out_features, row_len])
    };
    let scales = as_rows(n.input(SCALES)?);
    let zero_points = match n.optional(ZERO_POINTS).map(as_rows) {
        // Each row is padded to whole bytes.
        Some(packed) if packed.dtype() == DType::U8 => {
            packed.unpacked(bits).narrow(1, 0, scales.dim(1)).cast(x.dtype())
        }
        Some(floats) => floats,
        None => n.b.full(&scales.ty(), middle_code(bits)),
    };

    // The reshape checks the input's width against `K`.
    let mut left = x.reshape(&x.shape_with(x.last_axis(), in_features));
    if x.rank() == 1 {
        left = left.unsqueeze(0);
    }
    let codes = as_rows(n.input(CODES)?);
    let format = Quantized { may_round, ..Quantized::in_blocks(bits, block_size as usize) };
    let y = n.b.op(Composite::QuantizedMatMul(format), &[left, codes, scales, zero_points]);
    Ok(add_optional(y.reshape(&x.shape_with(x.last_axis(), out_features)), n.optional(BIAS)))
}

/// What the codes 0 to 7 of bitsandbytes' FP4 stand for, in twelfths. The others are their negatives.
const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// What the codes of NormalFloat stand for: quantiles of the normal distribution (Dettmers et al., 2023).
const NF4_LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// A table of `[256, 2]` with the two numbers that each byte holds. The high four bits come first.
fn bnb4_table(n: &Node<'_, '_>) -> Result<Tensor> {
    let levels: Vec<_> = match n.required_int("quant_type")? {
        0 => [12.0, -12.0].iter().flat_map(|whole| FP4_TWELFTHS.map(|part| part / whole)).collect(),
        1 => NF4_LEVELS.into(),
        other => bail!(Unsupported, "quant_type {other} is not supported; expected 0 or 1"),
    };
    let pairs: Vec<_> = (0..256).flat_map(|byte| [levels[byte / 16], levels[byte % 16]]).collect();
    Tensor::new(&pairs, &[256, 2])
}

/// Floats times weights of 4-bit floats, which are decoded in each run. The weights are `[N, K]`,
/// and their blocks run on from one row into the next.
fn matmul_bnb4<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It only keeps ONNX Runtime from rewriting the node before its own autodiff.
    n.ignore(&["training_mode"]);
    let x = n.input_with_min_rank(0, 1)?;
    let bytes = n.input(1)?.ravel();
    ensure!(bytes.dtype() == DType::U8, Model, "expected weights in uint8, found {}", bytes.ty());
    let rows = n.count("N", None)?;
    let columns = n.count("K", None)?;
    let block_size = n.count("block_size", None)?;
    let count = Dim::from(rows * columns);

    // The reshapes check the numbers of bytes and of scales.
    let bytes = bytes.reshape(&[count.ceil_div(2)]);
    let scales = n.input(2)?.reshape(&[count.ceil_div(block_size)]);
    let table = n.b.constant(bnb4_table(n)?).cast(x.dtype());
    let levels = table.gather(0, bytes.cast(DType::I64)).ravel().narrow(0, 0, count);
    let decoded = levels * expand_blocks(scales, 0, block_size.into(), count);
    let weight = decoded.reshape(&[rows.into(), columns.into()]);
    broadcast_matmul(n, x, if n.flag("transB", true)? { weight.transpose() } else { weight })
}

/// A lookup in a quantised embedding table. Only the rows that are read are dequantised.
fn gather_block_quantized<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const INDICES: usize = 1;
    const SCALES: usize = 2;
    const ZERO_POINTS: usize = 3;

    let table = n.input(0)?;
    let indices = n.integers(INDICES)?;
    let scales = n.input(SCALES)?;
    let bits = code_bits(n)?;
    let gather_axis = axis(n.int("gather_axis", 0)?, table.rank())?;
    let block_axis = axis(n.int("quantize_axis", 1)?, table.rank())?;
    let block_size = Dim::from(n.count("block_size", Some(128))?);
    // Bytes hold several unsigned codes. In any other type, such as int4, an element is one code.
    let is_packed = table.dtype() == DType::U8;
    ensure!(
        !is_packed || gather_axis != block_axis,
        Unsupported,
        "a gather along the quantised axis of packed bytes is not supported"
    );
    let unpacked = |x: Val<'b>| if is_packed { x.unpacked(bits) } else { x };

    let rows = checked_indices(indices, table.dim(gather_axis));
    let codes = unpacked(table.gather(gather_axis, rows)).cast(DType::F32);
    let blocks = if gather_axis == block_axis { rows / block_size } else { rows };
    let gather_blocks =
        |x: Val<'b>| x.gather(gather_axis, checked_indices(blocks, x.dim(gather_axis)));
    let per_element = |per_block: Val<'b>| {
        // In the result the indices' axes stand in for the gathered one, which shifts those after it.
        let axis = match block_axis.cmp(&gather_axis) {
            Ordering::Less => block_axis,
            Ordering::Equal => return per_block,
            Ordering::Greater => block_axis + indices.rank() - 1,
        };
        expand_blocks(per_block, axis, block_size, codes.dim(axis))
    };
    let zero_points = match n.optional(ZERO_POINTS) {
        Some(zero_points) => per_element(unpacked(gather_blocks(zero_points)).cast(DType::F32)),
        None => n.b.scalar(DType::F32, if is_packed { middle_code(bits) } else { 0.0 }),
    };
    let steps = codes - zero_points;
    Ok((steps * per_element(gather_blocks(scales).widened())).cast(scales.dtype()))
}

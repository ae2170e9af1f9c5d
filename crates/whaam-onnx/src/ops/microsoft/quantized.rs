//! The quantised ops that ONNX Runtime's quantisers write beside the standard ones.
//!
//! An integer code stands for the real value `(code - zero_point) * scale`. The ops called QLinear
//! take and give codes, and are lowered as the float op between a dequantisation and a quantisation.
//! MatMulNBits and GatherBlockQuantized read weights of a few bits, with one scale for each block.

use whaam_ir::{Activation, Composite, DType, Dim, Quantized, Result, Val, element_count, ensure};

use super::add_optional;
use crate::import::node::{Node, axis, checked_indices};
use crate::ops::quantize::{
    QuantizedOperand, dequantize_linear, dynamic_quantize, expand_blocks, quantize_linear,
    quantized_matmul,
};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "QuantizeLinear" 1 Through => quantize_linear(n)?;
    "DequantizeLinear" 1 Through => dequantize_linear(n)?;
    "MatMulNBits" 1 Exact Wide => matmul_n_bits(n)?;
    "GatherBlockQuantized" 1 Exact => gather_block_quantized(n)?;
    "DynamicQuantizeMatMul" 1 Through => dynamic_quantize_matmul(n)?;
    "MatMulIntegerToFloat" 1 Through => matmul_integer_to_float(n)?;
    "QLinearAdd" 1 Through => requantized(n, dequantized(n, 0)? + dequantized(n, 3)?, 6)?;
    "QLinearMul" 1 Through => requantized(n, dequantized(n, 0)? * dequantized(n, 3)?, 6)?;
    "QLinearSigmoid" 1 Through => requantized(n, dequantized(n, 0)?.apply(Activation::Sigmoid), 3)?;
    "QLinearGlobalAveragePool" 1 Through => global_average_pool(n)?;
}

/// The real values of the codes at `position`. The next two inputs are their scale and zero point.
fn dequantized<'b>(n: &Node<'_, 'b>, position: usize) -> Result<Val<'b>> {
    let steps = n.minus_zero_point(n.input(position)?, n.optional(position + 2), DType::F32);
    Ok(steps * n.input(position + 1)?)
}

/// The codes of `y`, in the type of the first input. Their zero point follows their scale.
fn requantized<'b>(n: &Node<'_, 'b>, y: Val<'b>, scale_position: usize) -> Result<Val<'b>> {
    let steps = y / n.input(scale_position)?;
    Ok(n.quantize(steps, n.optional(scale_position + 1), n.input(0)?.dtype()))
}

fn global_average_pool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = dequantized(n, 0)?;
    let spatial_axes =
        if n.flag("channels_last", false)? { 1..x.rank().saturating_sub(1) } else { 2..x.rank() };
    requantized(n, x.mean(&spatial_axes.collect::<Vec<_>>()), 3)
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

/// The width of one code. Narrow ones are packed, several to a byte.
fn code_bits(n: &Node<'_, '_>) -> Result<u32> {
    let bits = n.int("bits", 4)?;
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits are not supported");
    Ok(bits as u32)
}

/// The default zero point of unsigned codes, which is the middle of their range.
fn middle_code(bits: u32) -> f64 {
    f64::from(1 << (bits - 1))
}

/// Floats times packed weights. The weights stay packed, for a kernel that decodes a block at a time.
fn matmul_n_bits<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const CODES: usize = 1;
    const SCALES: usize = 2;
    const ZERO_POINTS: usize = 3;
    const GROUP_INDICES: usize = 4;
    const BIAS: usize = 5;

    // It allows less precise arithmetic, and does not ask for it.
    n.ignore(&["accuracy_level"]);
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
    let format = Quantized { bits, block: Some(block_size as usize), is_integral: false };
    let y = n.b.op(Composite::QuantizedMatMul(format), &[left, codes, scales, zero_points]);
    Ok(add_optional(y.reshape(&x.shape_with(x.last_axis(), out_features)), n.optional(BIAS)))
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
    let mut block_axis = axis(n.int("quantize_axis", 1)?, table.rank())?;
    ensure!(
        gather_axis != block_axis,
        Unsupported,
        "a gather along the quantised axis is not supported"
    );
    let block_size = Dim::from(n.count("block_size", Some(128))?);
    // In the result the indices' axes stand in for the gathered one, which shifts those after it.
    if block_axis > gather_axis {
        block_axis = block_axis + indices.rank() - 1;
    }

    // Bytes hold several unsigned codes. In any other type, such as int4, an element is one code.
    let is_packed = table.dtype() == DType::U8;
    let gather = |x: Val<'b>| x.gather(gather_axis, checked_indices(indices, x.dim(gather_axis)));
    let gather_codes = |x: Val<'b>| {
        let codes = if is_packed { gather(x).unpacked(bits) } else { gather(x) };
        codes.cast(DType::F32)
    };

    let codes = gather_codes(table);
    let per_element = |per_block: Val<'b>| {
        expand_blocks(per_block, block_axis, block_size, codes.dim(block_axis))
    };
    let zero_points = match n.optional(ZERO_POINTS) {
        Some(zero_points) => per_element(gather_codes(zero_points)),
        None => n.b.scalar(DType::F32, if is_packed { middle_code(bits) } else { 0.0 }),
    };
    let steps = codes - zero_points;
    Ok((steps * per_element(gather(scales).widened())).cast(scales.dtype()))
}

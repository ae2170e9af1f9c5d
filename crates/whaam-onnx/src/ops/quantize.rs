//! Quantisation, and the matmuls and convolutions of quantised tensors.
//!
//! A quantised number `q` stands for `(q - zero_point) * scale`. The ops here compute in floats that
//! hold the integers' values, so that gradients pass through them. `shadow.rs` explains how.

use whaam_ir::{
    Composite, DType, Dim, Op, Quantized, Reduction, Result, Val, element_count, ensure,
};

use super::cast::saturating_cast;
use super::conv::{conv, with_bias};
use super::linear::broadcast_matmul;
use super::shadow::rounded_codes;
use crate::import::node::{Node, axis};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "QuantizeLinear" 10 Through => quantize_linear(n)?;
    "DequantizeLinear" 10 Through => dequantize_linear(n)?;
    "DynamicQuantizeLinear" 11 Through => dynamic_quantize(n, n.input(0)?).to_vec();
    "MatMulInteger" 10 Through => matmul_integer(n)?;
    "ConvInteger" 10 Through => conv_integer(n)?;
    "QLinearMatMul" 10 Through => qlinear_matmul(n)?;
    "QLinearConv" 10 Through => qlinear_conv(n)?;
}

/// Reshapes a scale or a zero point to broadcast against `x`. There is one for the whole tensor, or
/// one for each position of the node's axis, or one for each block of positions.
fn align_with<'b>(n: &Node<'_, 'b>, parameter: Val<'b>, x: Val<'b>) -> Result<Val<'b>> {
    let block_size = n.int("block_size", 0)?;
    let stated_axis = n.int("axis", 1)?;
    if element_count(&parameter.shape()) == Dim::ONE {
        return Ok(parameter.reshape(&[]));
    }
    let axis = axis(stated_axis, x.rank())?;
    if block_size > 0 {
        return Ok(expand_blocks(parameter, axis, block_size.into(), x.dim(axis)));
    }
    Ok(parameter.along(axis, x.rank()))
}

/// Gives each of `len` positions of `axis` the value of its block. The last block may be short.
pub(super) fn expand_blocks(per_block: Val<'_>, axis: usize, block_size: Dim, len: Dim) -> Val<'_> {
    per_block.repeat_each(axis, block_size.minimum(len)).narrow(axis, 0, len)
}

/// The node's third input, which is the zero point of `x`.
fn aligned_zero_point<'b>(n: &Node<'_, 'b>, x: Val<'b>) -> Result<Option<Val<'b>>> {
    n.optional(2).map(|zero_point| align_with(n, zero_point, x)).transpose()
}

/// `x / scale + zero_point`, rounded to an integer type or a small float.
pub(super) fn quantize_linear<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let scale = n.input(1)?;
    let dtype = n.dtype("output_dtype")?.or(n.optional(2).map(Val::dtype)).unwrap_or(DType::U8);
    // The division is in the scale's type, unless that is too small to compute in.
    let scale_can_compute = scale.dtype().size() > 1 && scale.dtype().is_float();
    let default_precision = if scale_can_compute { scale.dtype() } else { DType::F32 };
    let precision = n.dtype("precision")?.unwrap_or(default_precision);

    let scaled = x.cast(precision) / align_with(n, scale, x)?.cast(precision);
    let zero_point = aligned_zero_point(n, x)?;
    let saturates = n.flag("saturate", true)?;
    if dtype.is_integer() {
        return Ok(n.quantize(scaled, zero_point, dtype));
    }

    let mut shifted = scaled.widened();
    if let Some(zero_point) = zero_point
        && n.scope.constant_number(zero_point) != Some(0.0)
    {
        shifted = shifted + zero_point.cast(shifted.dtype());
    }
    Ok(if saturates { saturating_cast(shifted, dtype) } else { shifted.cast(dtype) })
}

/// `(x - zero_point) * scale`.
pub(super) fn dequantize_linear<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = with_f32_gradient(n.input(0)?);
    let scale = n.input(1)?;
    let default_type = if scale.dtype().size() > 1 { scale.dtype() } else { DType::F32 };
    let dtype = n.dtype("output_dtype")?.unwrap_or(default_type);

    let zero_point = aligned_zero_point(n, x)?;
    let scale = align_with(n, scale, x)?.widened();
    let steps = n.minus_zero_point(x, zero_point, DType::F32);
    Ok((steps.cast(scale.dtype()) * scale).cast(dtype))
}

/// If `x` was cast from f32 to a narrow float, the same values as f32, with a gradient that goes
/// round the cast. On its way through, the gradient would be rounded to the narrow type as well.
fn with_f32_gradient(x: Val<'_>) -> Val<'_> {
    match x.definition() {
        Some((Op::Cast(_), operands))
            if x.dtype().is_float() && operands[0].dtype() == DType::F32 =>
        {
            let unrounded = operands[0];
            x.cast(DType::F32).detach() + (unrounded - unrounded.detach())
        }
        _ => x,
    }
}

/// A tensor as codes from 0 to 255, with the scale and the zero point that make its range fit. The
/// range always includes zero. The codes and the zero point are held in f32.
struct DynamicCodes<'b> {
    codes: Val<'b>,
    scale: Val<'b>,
    zero_point: Val<'b>,
}

impl<'b> DynamicCodes<'b> {
    fn of(x: Val<'b>) -> Self {
        let all_axes: Vec<_> = (0..x.rank()).collect();
        let extreme = |reduction| x.detach().reduce(reduction, &all_axes).reshape(&[]);
        let above_zero = extreme(Reduction::Max).max(0.0);
        let below_zero = -extreme(Reduction::Min).min(0.0);
        let range = above_zero + below_zero;
        let scale = range.greater(0.0).select(range / 255.0, 1.0);
        let zero_point = rounded_codes(below_zero / scale, None, DType::U8);
        Self { codes: rounded_codes(x / scale, Some(zero_point), DType::U8), scale, zero_point }
    }
}

/// The outputs of DynamicQuantizeLinear: `x` as uint8, its scale and its zero point.
pub(super) fn dynamic_quantize<'b>(n: &Node<'_, 'b>, x: Val<'b>) -> [Val<'b>; 3] {
    let DynamicCodes { codes, scale, zero_point } = DynamicCodes::of(x);
    [n.as_integers(codes, DType::U8), scale, n.as_integers(zero_point, DType::U8)]
}

/// The floats that the outputs of DynamicQuantizeLinear stand for.
pub(super) fn dynamically_rounded(x: Val<'_>) -> Val<'_> {
    let DynamicCodes { codes, scale, zero_point } = DynamicCodes::of(x);
    (codes - zero_point).cast(scale.dtype()) * scale
}

/// A quantised operand of a matmul or a convolution.
#[derive(Clone, Copy)]
pub(super) struct QuantizedOperand<'b> {
    pub values: Val<'b>,
    pub zero_point: Option<Val<'b>>,
}

impl<'b> QuantizedOperand<'b> {
    /// The node's inputs at these two positions.
    pub fn of(n: &Node<'_, 'b>, values: usize, zero_point: usize) -> Result<Self> {
        Ok(Self { values: n.input(values)?, zero_point: n.optional(zero_point) })
    }

    fn zero_point_or_zero(self) -> Val<'b> {
        self.zero_point.unwrap_or_else(|| self.values.builder.scalar(self.values.dtype(), 0.0))
    }

    /// The values less the zero point, of which a convolution's weight may have one for each filter.
    fn centred_for_conv(self, n: &Node<'_, 'b>, dtype: DType) -> Val<'b> {
        let zero_point = self.zero_point.map(|zero_point| zero_point.along(0, self.values.rank()));
        n.minus_zero_point(self.values, zero_point, dtype)
    }
}

/// Reshapes a scale or a zero point of a matmul's left operand. A vector has one for each row.
fn per_row(parameter: Val<'_>) -> Val<'_> {
    let is_vector = parameter.rank() == 1 && parameter.dim(0) != Dim::ONE;
    if is_vector { parameter.unsqueeze(1) } else { parameter }
}

fn is_bytes(x: Val<'_>) -> bool {
    matches!(x.dtype(), DType::I8 | DType::U8)
}

/// The matmul of two quantised operands less their zero points, as f32.
pub(super) fn quantized_matmul<'b>(
    n: &Node<'_, 'b>,
    left: QuantizedOperand<'b>,
    right: QuantizedOperand<'b>,
) -> Result<Val<'b>> {
    let x = n.minus_zero_point(left.values, Some(per_row(left.zero_point_or_zero())), DType::F32);
    let weight = right.values;
    ensure!(x.rank() > 0 && weight.rank() > 0, Model, "cannot multiply a scalar");

    // A stored matrix of bytes stays one, and a kernel decodes it. All else is multiplied as floats.
    let is_stored_matrix =
        weight.rank() == 2 && x.rank() >= 2 && is_bytes(weight) && n.shadow(weight).is_none();
    if !is_stored_matrix {
        return broadcast_matmul(n, x, n.minus_zero_point(weight, right.zero_point, DType::F32));
    }

    let weight_zero_points = n.as_floats(right.zero_point_or_zero());
    let is_integral = multiplies_as_integers(left, right);
    let format = Quantized { bits: 8, block: None, is_integral, may_round: false };
    let per_column = [weight.dim(1), Dim::ONE];
    let codes = weight.transpose();
    let scales = n.b.filled(DType::F32, &per_column, 1.0);
    let zero_points = weight_zero_points.along(0, 2).broadcast(&per_column);
    Ok(n.b.op(Composite::QuantizedMatMul(format), &[x, codes, scales, zero_points]))
}

/// Whether a kernel may use integer arithmetic: each row on the left must be bytes less one zero
/// point, and all zero points must be small integers.
fn multiplies_as_integers(left: QuantizedOperand<'_>, right: QuantizedOperand<'_>) -> bool {
    let is_small_integer = |x: Val<'_>| x.dtype().is_integer() && x.dtype().size() == 1;
    left.zero_point.is_none_or(|zero_point| per_row(zero_point).last_dim() == Dim::ONE)
        && is_bytes(left.values)
        && left.zero_point.is_none_or(is_small_integer)
        && right.zero_point.is_none_or(is_small_integer)
}

/// The exact int32 result, with the same matmul in floats as its shadow.
fn matmul_integer<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let left = QuantizedOperand::of(n, 0, 2)?;
    let right = QuantizedOperand::of(n, 1, 3)?;
    let exact_left =
        left.values.cast(DType::I32) - per_row(left.zero_point_or_zero()).cast(DType::I32);
    let exact_right = right.values.cast(DType::I32) - right.zero_point_or_zero().cast(DType::I32);
    let exact = broadcast_matmul(n, exact_left, exact_right)?;
    Ok(n.with_shadow(exact, quantized_matmul(n, left, right)?))
}

/// The exact int32 result, with the same convolution in floats as its shadow.
fn conv_integer<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = QuantizedOperand::of(n, 0, 2)?;
    let weight = QuantizedOperand::of(n, 1, 3)?;
    let conv_in = |dtype| conv(n, x.centred_for_conv(n, dtype), weight.centred_for_conv(n, dtype));
    Ok(n.with_shadow(conv_in(DType::I32)?, conv_in(DType::F32)?))
}

/// The inputs are the values, scale and zero point of each operand, and then those of the result.
fn qlinear_matmul<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let sums = quantized_matmul(n, QuantizedOperand::of(n, 0, 2)?, QuantizedOperand::of(n, 3, 5)?)?;
    let scale = per_row(n.input(1)?).cast(DType::F32) * n.input(4)?.cast(DType::F32);
    requantize(n, sums, scale)
}

/// The inputs are as for [`qlinear_matmul`], followed by a bias in the units of the sums.
pub(super) fn qlinear_conv<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = QuantizedOperand::of(n, 0, 2)?;
    let weight = QuantizedOperand::of(n, 3, 5)?;
    let sums = conv(n, x.centred_for_conv(n, DType::F32), weight.centred_for_conv(n, DType::F32))?;
    let sums = with_bias(sums, n.optional(8).map(|bias| n.as_floats(bias)));
    let scale = n.input(1)? * n.input(4)?.along(1, x.values.rank());
    requantize(n, sums, scale)
}

/// Quantises `sums * scale` with the result's scale and zero point, which are inputs 6 and 7.
fn requantize<'b>(n: &Node<'_, 'b>, sums: Val<'b>, scale: Val<'b>) -> Result<Val<'b>> {
    let scaled = sums * (scale / n.input(6)?.cast(DType::F32));
    let zero_point = n.input(7)?;
    let dtype = zero_point.dtype();
    if dtype.is_integer() {
        return Ok(n.quantize(scaled, Some(zero_point), dtype));
    }
    Ok(saturating_cast(scaled + zero_point.cast(DType::F32), dtype))
}

//! Graphcore's functions of single elements.
//!
//! Several were added to PopART before ONNX had them, and are lowered as the later standard op:
//! `as_standard(n, 24)` uses the op of the same name, as ONNX's opset 24 defines it.

use std::f64::consts::{FRAC_PI_2, PI};

use whaam_ir::{Activation, Binary, DType, Dim, Result, Unary, Val, ensure};

use crate::import::node::{Node, required};
use crate::ops::as_standard;
use crate::ops::elementwise::{divide, in_floats, unary};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Gelu" 1 Exact => unary(n, Activation::GeluTanh)?;
    "GeluErf" 1 Exact => unary(n, Activation::Gelu)?;
    "Swish" 1 Exact Wide => as_standard(n, 24)?;
    "Expm1" 1 Exact => unary(n, Unary::Expm1)?;
    "Log1p" 1 Exact => unary(n, Unary::Log1p)?;
    "NearbyInt" 1 Zero => unary(n, Unary::Round)?;
    "Round" 1 Zero Wide => round_half_away_from_zero(n.input(0)?.detach());
    "Atan2" 1 Exact Wide => atan2(n.input(0)?, n.input(1)?);
    "Fmod" 1 Exact => divide(n, |x, y| x.binary(Binary::Rem, y))?;
    "Remainder" 1 Exact => divide(n, |x, y| x.modulo(y))?;
    "BitwiseNot" 1 None => as_standard(n, 18)?;
    "BitwiseAnd" 1 None => as_standard(n, 18)?;
    "BitwiseOr" 1 None => as_standard(n, 18)?;
    "BitwiseXor" 1 None => as_standard(n, 18)?;
    "BitwiseXnor" 1 None => xnor(n.input(0)?, n.input(1)?);
    "Nop" 1 Exact => n.input(0)?;
    "TensorRemap" 1 Exact => tensor_remap(n)?;
    "Detach" 1 Zero => n.input(0)?.detach();
    "Scale" 1 Exact Wide => scale(n)?;
    "ScaledAdd" 1 Exact Wide => scaled_term(n, 0, "scale0")? + scaled_term(n, 1, "scale1")?;
    "IncrementMod" 1 Exact Wide => increment_mod(n)?;
    "NormalizeImage" 1 Exact => normalize_image(n)?;
}

/// Rounds like C's `round`, so 2.5 gives 3. ONNX's Round gives 2.
fn round_half_away_from_zero(x: Val<'_>) -> Val<'_> {
    // Adding 0.5 and rounding down would be wrong for the float just below 0.5.
    let whole = x.abs().floor();
    let rounds_up = (x.abs() - whole).at_least(0.5);
    rounds_up.select(whole + 1.0, whole) * x.apply(Unary::Sign)
}

/// The angle of the point `(x, y)`, from -pi to pi, with C's results for zeros and infinities.
fn atan2<'b>(y: Val<'b>, x: Val<'b>) -> Val<'b> {
    // The smaller of the two is divided by the larger, so that no gradient overflows.
    let is_steep = y.abs().greater(x.abs());
    let smaller = is_steep.select(x, y);
    let larger = is_steep.select(y, x);

    // Two infinities have the ratio of their signs, and two zeros have a ratio of zero.
    let is_finite = smaller.abs().less(f64::INFINITY);
    let numerator = is_finite.select(smaller, smaller.apply(Unary::Sign));
    let nonzero_larger = (!larger.equal(0.0)).select(larger, 1.0);
    let ratio = numerator / is_finite.select(nonzero_larger, larger.apply(Unary::Sign));

    let sign_of_y = has_sign_bit(y).select(y.builder.scalar(y.dtype(), -1.0), 1.0);
    let angle = ratio.apply(Unary::Atan);
    let steep_angle = sign_of_y * FRAC_PI_2 - angle;
    let shallow_angle = has_sign_bit(x).select(angle + sign_of_y * PI, angle);
    is_steep.select(steep_angle, shallow_angle)
}

/// Whether `x` is negative or is -0, whose reciprocal is negative.
fn has_sign_bit(x: Val<'_>) -> Val<'_> {
    x.less(0.0) | (1.0 / x.detach()).less(0.0)
}

fn xnor<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    // All bits of -1 are set, so the second Xor inverts.
    x.binary(Binary::Xor, y).binary(Binary::Xor, -1.0)
}

/// On an IPU it moves a tensor to other tiles. Here it is the identity.
fn tensor_remap<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It means nothing here, but a node with an attribute that was never read is refused.
    n.optional_int("remap_type")?;
    n.input(0)
}

fn scale<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let factor = n.float("scale", 1.0)?;
    Ok(in_floats(n.input(0)?, |x| x * factor))
}

/// One of ScaledAdd's two operands times its factor, which is an input or else `attribute`.
fn scaled_term<'b>(n: &Node<'_, 'b>, operand: usize, attribute: &'static str) -> Result<Val<'b>> {
    let x = n.input(operand)?;
    // Read even if the input overrides it, or the node would be refused.
    let stated = n.float(attribute, 1.0)?;
    Ok(match n.optional(2 + operand) {
        Some(factor) => x * factor.reshape(&[]).cast(x.dtype()),
        None => in_floats(x, |x| x * stated),
    })
}

fn increment_mod<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let increment = f64::from(required(n.optional_float("increment")?, "increment")?);
    let modulus = f64::from(required(n.optional_float("modulus")?, "modulus")?);
    Ok((x + increment).binary(Binary::Rem, modulus))
}

/// `(image * scale - offsets) * scales` over three channels, with a fourth channel of zeros added. An
/// image of bytes gives f16.
fn normalize_image<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let image = n.input_with_min_rank(0, 1)?;
    let channel_axis = image.last_axis();
    let is_bytes = image.dtype() == DType::U8;
    let fits = image.dim(channel_axis) == 3.into() && (image.dtype().is_float() || is_bytes);
    ensure!(fits, Model, "expected floats or bytes with three channels last, found {}", image.ty());

    let pixels = if is_bytes { image.cast(DType::F32) } else { image.widened() };
    let scaled = pixels * n.float("scale", 1.0)?;
    let centered = scaled - n.input(1)?.cast(pixels.dtype());
    let normalized = centered * n.input(2)?.cast(pixels.dtype());
    let padded = normalized.pad(channel_axis, [Dim::ZERO, Dim::ONE], 0.0);
    Ok(padded.cast(if is_bytes { DType::F16 } else { image.dtype() }))
}

//! Conversions between element types.
//!
//! The core op Cast is a plain conversion. What ONNX asks beyond it for the small types, such as
//! saturation and rounding modes, is spelt out here as formulas in front of it.

use whaam_ir::{Binary, DType, Dim, Op, Result, Val, bail, ensure};

use super::activations::clamp;
use crate::file::tensor;
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Cast" 1 Exact => cast(n, n.scope.context.settings.computes(target_type(n)?))?;
    "CastLike" 15 Exact => cast(n, n.input(1)?.dtype())?;
    "BitCast" 26 Zero Plain => n.input(0)?.apply(Op::BitCast(target_type(n)?));
}

/// The attribute `to`, which is a type's code since opset 6, and its name before.
fn target_type(n: &Node<'_, '_>) -> Result<DType> {
    /// In the order of their codes, which start at 1.
    const NAMES: [&str; 13] = [
        "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING", "BOOL", "FLOAT16",
        "DOUBLE", "UINT32", "UINT64",
    ];
    if n.opset >= 6 {
        return tensor::dtype(n.required_int("to")?);
    }
    let name = n.required_string("to")?;
    match NAMES.iter().position(|known| known.eq_ignore_ascii_case(&name)) {
        Some(position) => tensor::dtype(position as i64 + 1),
        None => bail!(Model, "there is no type '{name}'"),
    }
}

/// The direction in which a number becomes a power of two.
#[derive(Clone, Copy)]
enum Rounding {
    Up,
    Down,
    Nearest,
}

fn cast<'b>(n: &Node<'_, 'b>, dtype: DType) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let saturates = n.flag("saturate", true)?;
    let rounding = n.choose(
        "round_mode",
        &[("up", Rounding::Up), ("down", Rounding::Down), ("nearest", Rounding::Nearest)],
    )?;
    ensure!(!dtype.is_container(), Model, "cannot cast to a {dtype}");

    // A quantised tensor that becomes floats is read from its shadow, so that gradients pass. But
    // the sums of a quantised matmul are exact only as integers, and doubles would show that.
    let shadow_is_exact_enough = dtype != DType::F64 || x.dtype().size() < 4;
    if dtype.is_float() && x.dtype().is_integer() && shadow_is_exact_enough {
        x = n.shadow(x).unwrap_or(x);
    }

    Ok(if dtype == x.dtype() {
        x
    } else if dtype == DType::F8E8M0 {
        to_power_of_two(x, rounding, saturates)
    } else if dtype.is_integer() && dtype.bits() < 8 && x.dtype().is_float() {
        to_narrow_integer(x, dtype)
    } else if saturates {
        saturating_cast(x, dtype)
    } else {
        x.cast(dtype)
    })
}

/// Converts `x`. If `dtype` is a float of at most 8 bits, what is too large becomes its largest value.
pub(super) fn saturating_cast(x: Val<'_>, dtype: DType) -> Val<'_> {
    let Some(largest) = dtype.largest_minifloat() else { return x.cast(dtype) };
    let floats = if x.dtype().is_float() { x.widened() } else { x.cast(DType::F64) };
    clamp(floats, -largest, largest).cast(dtype)
}

/// The standard leaves open what a float out of range becomes. `ml_dtypes` makes it zero.
fn to_narrow_integer(x: Val<'_>, dtype: DType) -> Val<'_> {
    let (low, high) = dtype.integer_range();
    let is_in_range = x.greater(low as f64 - 1.0) & x.less(high as f64 + 1.0);
    is_in_range.select(x, 0.0).cast(dtype)
}

/// Converts to float8e8m0, which holds only an exponent.
///
/// Clearing the fraction of a double rounds it down to a power of two. Adding to its bits first
/// makes the fraction carry into the exponent whenever it should round up instead.
fn to_power_of_two(x: Val<'_>, rounding: Rounding, saturates: bool) -> Val<'_> {
    const FRACTION_BITS: i64 = (1 << 52) - 1;
    let increment = match rounding {
        Rounding::Up => FRACTION_BITS,
        Rounding::Nearest => FRACTION_BITS / 2 + 1,
        Rounding::Down => 0,
    };
    // The type ends at 2^127, and the cast makes a NaN of anything above.
    let largest = 2_f64.powi(if saturates { 127 } else { 128 });
    let magnitude = x.cast(DType::F64).abs();
    let limited = magnitude.max(2_f64.powi(-127)).min(largest);
    let bits = limited.apply(Op::BitCast(DType::I64)) + Dim::from(increment);
    let exponent = bits.binary(Binary::And, Dim::from(!FRACTION_BITS));
    let rounded = magnitude.is_nan().select(magnitude, exponent.apply(Op::BitCast(DType::F64)));
    rounded.cast(DType::F8E8M0)
}

//! Conversions between element types.

use whaam_ir::{Binary, DType, Op, Result, Val, ensure, error};

use super::activations::clamp;
use crate::file::tensor;
use crate::import::node::{Node, required};

operators! { n:
    "Cast" 1 Exact => cast(n, n.scope.context.settings.computes(target(n)?))?;
    "CastLike" 15 Exact => cast(n, n.input(1)?.dtype())?;
    "BitCast" 26 Zero Plain => n.input(0)?.apply(Op::BitCast(target(n)?));
}

/// The first opset names the type.
fn target(n: &Node<'_, '_>) -> Result<DType> {
    const NAMES: [&str; 13] = [
        "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING", "BOOL", "FLOAT16",
        "DOUBLE", "UINT32", "UINT64",
    ];
    if n.opset >= 6 {
        return tensor::dtype(n.required_int("to")?);
    }
    let name = required(n.string("to")?, "to")?;
    let position = NAMES.iter().position(|own| own.eq_ignore_ascii_case(&name));
    tensor::dtype(position.ok_or_else(|| error!(Model, "there is no type '{name}'"))? as i64 + 1)
}

/// Converts to a type that saturates, if it is a float of at most 8 bits.
pub(super) fn saturating_cast(x: Val<'_>, dtype: DType) -> Val<'_> {
    dtype.largest_minifloat().map_or(x, |largest| clamp(as_float(x), -largest, largest)).cast(dtype)
}

fn as_float(x: Val<'_>) -> Val<'_> {
    if x.dtype().is_float() { x.widened() } else { x.cast(DType::F64) }
}

/// Rounds the magnitude to a power of two, by adding to its bits and dropping the fraction.
fn power_of_two<'b>(x: Val<'b>, mode: &str, saturates: bool) -> Val<'b> {
    const FRACTION: i64 = (1 << 52) - 1;
    let added = match mode {
        "up" => FRACTION,
        "nearest" => FRACTION / 2 + 1,
        _ => 0,
    };
    let magnitude = x.cast(DType::F64).abs();
    let inside = magnitude.max(2_f64.powi(-127)).min(2_f64.powi(if saturates { 127 } else { 128 }));
    let bits = (inside.apply(Op::BitCast(DType::I64)) + whaam_ir::Dim::from(added))
        .binary(Binary::And, whaam_ir::Dim::from(!FRACTION));
    magnitude.is_nan().select(magnitude, bits.apply(Op::BitCast(DType::F64))).cast(DType::F8E8M0)
}

fn cast<'b>(n: &Node<'_, 'b>, dtype: DType) -> Result<Val<'b>> {
    let (x, saturates, mode) = (
        n.input(0)?,
        n.flag("saturate", true)?,
        n.choice("round_mode", &["up", "down", "nearest"])?,
    );
    ensure!(!dtype.is_container(), Model, "cannot cast to a {dtype}");
    // A sum of quantised products is exact only as integers, and doubles would show that.
    let x = if dtype.is_float()
        && x.dtype().is_integer()
        && (dtype != DType::F64 || x.dtype().size() < 4)
    {
        n.shadow(x).unwrap_or(x)
    } else {
        x
    };
    Ok(match dtype {
        _ if dtype == x.dtype() => x,
        DType::F8E8M0 => power_of_two(x, mode, saturates),
        // The standard leaves open what a float out of range becomes. `ml_dtypes` makes it zero.
        _ if dtype.is_integer() && dtype.bits() < 8 && x.dtype().is_float() => {
            let (low, high) = dtype.integer_range();
            (x.greater(low as f64 - 1.0) & x.less(high as f64 + 1.0)).select(x, 0.0).cast(dtype)
        }
        _ if saturates => saturating_cast(x, dtype),
        _ => x.cast(dtype),
    })
}

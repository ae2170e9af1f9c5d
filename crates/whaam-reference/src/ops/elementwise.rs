//! Functions of single elements. The operands have equal shapes, since broadcasts are other ops.

use whaam_ir::{Binary, DType, Result, Tensor, Unary};

use crate::number::Number;

pub(super) fn unary(function: Unary, x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_float() {
        let results = x.floats().into_iter().map(function.on_f64());
        Tensor::from_floats(x.dtype(), x.shape(), results)
    } else {
        let results = x.integers().into_iter().map(|value| integer_unary(function, value));
        Tensor::from_integers(x.dtype(), x.shape(), results)
    }
}

/// `dtype` is the type of the result, which is bool for a comparison.
pub(super) fn binary(function: Binary, x: &Tensor, y: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == DType::String {
        // Strings can only be compared for equality.
        let results = x.texts().zip(y.texts()).map(|(x, y)| i128::from(x == y));
        Tensor::from_integers(dtype, x.shape(), results)
    } else if x.dtype().is_float() {
        let pairs = x.floats().into_iter().zip(y.floats());
        Tensor::from_floats(dtype, x.shape(), pairs.map(|(x, y)| float_binary(function, x, y)))
    } else {
        let pairs = x.integers().into_iter().zip(y.integers());
        Tensor::from_integers(dtype, x.shape(), pairs.map(|(x, y)| integer_binary(function, x, y)))
    }
}

/// Copies bytes, so that it works for every type and keeps the bits of a NaN.
pub(super) fn select(condition: &Tensor, then: &Tensor, otherwise: &Tensor) -> Result<Tensor> {
    let size = then.dtype().size();
    let mut result = otherwise.clone();
    let result_bytes = result.bytes_mut()?;
    for (offset, holds) in condition.integers().into_iter().enumerate() {
        if holds != 0 {
            let element = offset * size..(offset + 1) * size;
            result_bytes[element.clone()].copy_from_slice(&then.bytes()[element]);
        }
    }
    Ok(result)
}

fn float_binary(function: Binary, x: f64, y: f64) -> f64 {
    match function {
        Binary::Add => x + y,
        Binary::Sub => x - y,
        Binary::Mul => x * y,
        Binary::Div => x / y,
        Binary::Rem => x % y,
        Binary::Pow => x.powf(y),
        Binary::Min => Number::minimum(x, y),
        Binary::Max => Number::maximum(x, y),
        Binary::Equal => f64::from(x == y),
        Binary::Less => f64::from(x < y),
        Binary::LessEqual => f64::from(x <= y),
        _ => unreachable!("the type rule keeps floats from {function:?}"),
    }
}

/// Truth values count as the integers 0 and 1.
fn integer_unary(function: Unary, x: i128) -> i128 {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign => x.signum(),
        Unary::Not => 1 - x,
        _ => unreachable!("the type rule keeps integers from {function:?}"),
    }
}

/// The operands have at most 64 bits, so only a product or a power can overflow. The caller wraps
/// the result to their type.
fn integer_binary(function: Binary, x: i128, y: i128) -> i128 {
    match function {
        Binary::Add => x + y,
        Binary::Sub => x - y,
        Binary::Mul => x.wrapping_mul(y),
        Binary::Div | Binary::Rem if y == 0 => 0,
        Binary::Div => x / y,
        Binary::Rem => x % y,
        Binary::Pow => integer_power(x, y),
        Binary::Min => x.min(y),
        Binary::Max => x.max(y),
        Binary::Equal => i128::from(x == y),
        Binary::Less => i128::from(x < y),
        Binary::LessEqual => i128::from(x <= y),
        Binary::And => x & y,
        Binary::Or => x | y,
        Binary::Xor => x ^ y,
        Binary::ShiftLeft => x << shift_amount(y),
        Binary::ShiftRight => x >> shift_amount(y),
        Binary::Philox => whaam_ir::philox(x as i64, y as i64).into(),
    }
}

/// Any amount that is out of range becomes 64, which shifts every bit out of the widest type.
fn shift_amount(amount: i128) -> i128 {
    if (0..64).contains(&amount) { amount } else { 64 }
}

fn integer_power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 {
        // The reciprocal rounds to zero, unless the base is 1 or -1.
        return if base.abs() == 1 { integer_power(base, -exponent) } else { 0 };
    }
    // Square and multiply, since `wrapping_pow` takes only 32 bits of exponent.
    let mut power = 1_i128;
    for bit in (0..64).rev() {
        power = power.wrapping_mul(power);
        if (exponent >> bit) & 1 == 1 {
            power = power.wrapping_mul(base);
        }
    }
    power
}

//! Functions of single elements.

use std::num::Wrapping;

use whaam_ir::{Binary, DType, Result, Tensor, Unary};

use crate::number::Number;

pub(crate) fn unary(function: Unary, x: &Tensor) -> Result<Tensor> {
    if !x.dtype().is_float() {
        let results = x.integers().into_iter().map(|x| match function {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Not => 1 - x,
            _ => x.signum(),
        });
        return Tensor::from_integers(x.dtype(), x.shape(), results);
    }
    Tensor::from_floats(x.dtype(), x.shape(), x.floats().into_iter().map(function.on_f64()))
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

fn integer_power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 {
        return if base.abs() == 1 { integer_power(base, -exponent) } else { 0 };
    }
    let bits = (0..64).rev().map(|bit| exponent >> bit & 1 == 1);
    let times = |set: bool| Wrapping(if set { base } else { 1 });
    bits.fold(Wrapping(1), |power, set| power * power * times(set)).0
}

fn integer_binary(function: Binary, x: i128, y: i128) -> i128 {
    let shift = if (0..64).contains(&y) { y } else { 64 };
    match function {
        Binary::Div | Binary::Rem if y == 0 => 0,
        Binary::And => x & y,
        Binary::Or => x | y,
        Binary::Xor => x ^ y,
        Binary::ShiftLeft => x << shift,
        Binary::ShiftRight => x >> shift,
        Binary::Philox => whaam_ir::philox(x as i64, y as i64).into(),
        Binary::Add => x + y,
        Binary::Sub => x - y,
        Binary::Mul => x.wrapping_mul(y),
        Binary::Div => x / y,
        Binary::Rem => x % y,
        Binary::Pow => integer_power(x, y),
        Binary::Min => x.min(y),
        Binary::Max => x.max(y),
        Binary::Equal => i128::from(x == y),
        Binary::Less => i128::from(x < y),
        Binary::LessEqual => i128::from(x <= y),
    }
}

pub(crate) fn binary(function: Binary, x: &Tensor, y: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == DType::String {
        return Tensor::from_integers(
            dtype,
            x.shape(),
            x.texts().zip(y.texts()).map(|(x, y)| (x == y).into()),
        );
    }
    if x.dtype().is_float() {
        let pairs = x.floats().into_iter().zip(y.floats());
        return Tensor::from_floats(
            dtype,
            x.shape(),
            pairs.map(|(x, y)| float_binary(function, x, y)),
        );
    }
    let pairs = x.integers().into_iter().zip(y.integers());
    Tensor::from_integers(dtype, x.shape(), pairs.map(|(x, y)| integer_binary(function, x, y)))
}

pub(crate) fn select(condition: &Tensor, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let size = x.dtype().size();
    let mut result = y.clone();
    let pairs = result.bytes_mut()?.chunks_exact_mut(size).zip(x.bytes().chunks_exact(size));
    for ((result, x), holds) in pairs.zip(condition.integers()) {
        if holds != 0 {
            result.copy_from_slice(x);
        }
    }
    Ok(result)
}

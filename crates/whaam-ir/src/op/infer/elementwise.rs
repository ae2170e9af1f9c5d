//! The type rules of elementwise ops, which mostly say what element types each function takes.

use super::{expect_type, with_dtype};
use crate::{Binary, DType, Result, TensorType, Unary, ensure};

fn is_number(dtype: DType) -> bool {
    dtype.is_float() || dtype.is_integer()
}

pub(super) fn unary(function: Unary, x: &TensorType) -> Result<TensorType> {
    let dtype = x.dtype;
    let is_defined = match function {
        Unary::Not => dtype == DType::Bool,
        Unary::Neg | Unary::Abs | Unary::Sign => is_number(dtype),
        _ => dtype.is_float(),
    };
    ensure!(is_defined, Model, "{function:?} is not defined for {dtype}");
    Ok(x.clone())
}

pub(super) fn binary(function: Binary, x: &TensorType, y: &TensorType) -> Result<TensorType> {
    expect_type(y, x)?;
    let dtype = x.dtype;
    let is_defined = match function {
        Binary::Equal => dtype.is_plain() || dtype == DType::String,
        Binary::Less | Binary::LessEqual => dtype.is_plain(),
        Binary::And | Binary::Or | Binary::Xor => dtype == DType::Bool || dtype.is_integer(),
        Binary::ShiftLeft | Binary::ShiftRight => dtype.is_integer(),
        Binary::Philox => dtype == DType::I64,
        // The gradients of lists add up item by item.
        Binary::Add => is_number(dtype) || dtype.is_container(),
        _ => is_number(dtype),
    };
    ensure!(is_defined, Model, "{function:?} is not defined for {dtype}");
    Ok(if function.is_comparison() { with_dtype(x, DType::Bool) } else { x.clone() })
}

pub(super) fn cast(x: &TensorType, dtype: DType) -> Result<TensorType> {
    let is_castable = |dtype: DType| dtype.is_plain() || dtype == DType::String;
    let fits = is_castable(x.dtype) && is_castable(dtype);
    ensure!(fits, Model, "cannot cast {} to {dtype}", x.dtype);
    Ok(with_dtype(x, dtype))
}

pub(super) fn bit_cast(x: &TensorType, dtype: DType) -> Result<TensorType> {
    let fits = dtype.bits() == x.dtype.bits() && !dtype.is_object() && !x.dtype.is_object();
    ensure!(fits, Model, "cannot cast {} to {dtype}", x.dtype);
    Ok(with_dtype(x, dtype))
}

pub(super) fn select(condition: &TensorType, x: &TensorType, y: &TensorType) -> Result<TensorType> {
    expect_type(condition, &with_dtype(x, DType::Bool))?;
    expect_type(y, x)?;
    Ok(x.clone())
}

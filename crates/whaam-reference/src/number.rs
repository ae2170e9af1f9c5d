//! The two types that all arithmetic is done in.

use std::num::Wrapping;
use std::ops::{Add, AddAssign, Mul};

use whaam_ir::{DType, Result, Tensor};

pub(crate) type Integer = Wrapping<i128>;

pub(crate) trait Number:
    Copy + Default + PartialOrd + Add<Output = Self> + AddAssign + Mul<Output = Self>
{
    const ONE: Self;

    fn read(tensor: &Tensor) -> Vec<Self>;

    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Result<Tensor>;

    /// The smallest and the largest value of `dtype`.
    fn limits(dtype: DType) -> (Self, Self);

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn maximum(self, other: Self) -> Self {
        if self.is_nan() || self >= other { self } else { other }
    }

    fn minimum(self, other: Self) -> Self {
        if self.is_nan() || self <= other { self } else { other }
    }
}

impl Number for f64 {
    const ONE: Self = 1.0;

    fn read(tensor: &Tensor) -> Vec<Self> {
        tensor.floats()
    }

    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Result<Tensor> {
        Tensor::from_floats(dtype, shape, values)
    }

    fn limits(_: DType) -> (Self, Self) {
        (Self::NEG_INFINITY, Self::INFINITY)
    }
}

impl Number for Integer {
    const ONE: Self = Wrapping(1);

    fn read(tensor: &Tensor) -> Vec<Self> {
        tensor.integers().into_iter().map(Wrapping).collect()
    }

    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Result<Tensor> {
        Tensor::from_integers(dtype, shape, values.into_iter().map(|value| value.0))
    }

    fn limits(dtype: DType) -> (Self, Self) {
        let (low, high) = dtype.integer_range();
        (Wrapping(low), Wrapping(high))
    }
}

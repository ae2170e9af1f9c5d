//! The two types that all arithmetic is done in: `f64` for floats, and `i128` for integers and truth
//! values. An op that is generic over [`Number`] is thus compiled twice, and not for every element type.

use std::num::Wrapping;
use std::ops::{Add, AddAssign, Mul};

use whaam_ir::{DType, Result, Tensor};

/// Sums and products wrap, which leaves their low bits as a narrower type would have them.
pub(crate) type Integer = Wrapping<i128>;

pub(crate) trait Number:
    Copy + PartialOrd + Add<Output = Self> + AddAssign + Mul<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;

    /// Widens the elements of `tensor`.
    fn read(tensor: &Tensor) -> Vec<Self>;

    /// Rounds or wraps `values` to `dtype`.
    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Result<Tensor>;

    /// A value that no element of `dtype` is below.
    fn lowest(dtype: DType) -> Self;

    /// A value that no element of `dtype` is above.
    fn highest(dtype: DType) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// Unlike `f64::max`, this is NaN if either is.
    fn maximum(self, other: Self) -> Self {
        if self.is_nan() || self >= other { self } else { other }
    }

    /// Unlike `f64::min`, this is NaN if either is.
    fn minimum(self, other: Self) -> Self {
        if self.is_nan() || self <= other { self } else { other }
    }
}

impl Number for f64 {
    const ZERO: Self = 0.0;
    const ONE: Self = 1.0;

    fn read(tensor: &Tensor) -> Vec<Self> {
        tensor.floats()
    }

    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Result<Tensor> {
        Tensor::from_floats(dtype, shape, values)
    }

    fn lowest(_: DType) -> Self {
        Self::NEG_INFINITY
    }

    fn highest(_: DType) -> Self {
        Self::INFINITY
    }
}

impl Number for Integer {
    const ZERO: Self = Wrapping(0);
    const ONE: Self = Wrapping(1);

    fn read(tensor: &Tensor) -> Vec<Self> {
        tensor.integers().into_iter().map(Wrapping).collect()
    }

    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Result<Tensor> {
        Tensor::from_integers(dtype, shape, values.into_iter().map(|value| value.0))
    }

    fn lowest(dtype: DType) -> Self {
        let (lowest, _) = dtype.integer_range();
        Wrapping(lowest)
    }

    fn highest(dtype: DType) -> Self {
        let (_, highest) = dtype.integer_range();
        Wrapping(highest)
    }
}

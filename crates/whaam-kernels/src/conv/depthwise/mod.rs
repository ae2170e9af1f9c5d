//! Convolutions in which each channel has its own filter, as in MobileNet.
//!
//! As matmuls these would have one column, so they loop over the taps directly, with vectors along the
//! channels. The forward pass and the input's gradient differ only in their [`Stencil`](super::stencil).
//!
//! `sliding` has faster kernels for the usual windows. `filter` and `weight_grad` take any window.

mod filter;
mod sliding;
mod span;
mod weight_grad;
mod widened_rows;

use fearless_simd::prelude::*;
use filter::Filter;
use sliding::Sliding;
use weight_grad::WeightGrad;

use super::stencil::Writes;
use super::{Direction, Geometry, in_f32};
use crate::gemm::Output;
use crate::simd::Target;
use crate::{Floats, Workers};

/// The plan of a convolution with as many groups as channels, or of one of its gradients.
#[derive(Clone, Debug)]
pub(super) enum Depthwise {
    Sliding(Sliding),
    Filter(Filter),
    WeightGrad(WeightGrad),
}

impl Depthwise {
    pub fn new(geometry: Geometry, direction: Direction) -> Self {
        if let Some(plan) = Sliding::new(&geometry, direction) {
            return Self::Sliding(plan);
        }
        match direction {
            Direction::Forward => Self::Filter(Filter::new(&geometry, Writes::Output)),
            Direction::InputGrad => Self::Filter(Filter::new(&geometry, Writes::Input)),
            Direction::WeightGrad => Self::WeightGrad(WeightGrad::new(geometry)),
        }
    }

    pub fn reads_narrow_images(&self) -> bool {
        matches!(self, Self::Sliding(plan) if plan.widened_len().is_some())
    }

    pub fn temporary_len(&self) -> usize {
        match self {
            Self::Sliding(plan) => plan.temporary_len(),
            Self::Filter(_) => 0,
            Self::WeightGrad(plan) => plan.temporary_len(),
        }
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        [images, second]: [Floats<'_>; 2],
        output: Output<'_>,
    ) {
        match self {
            Self::Sliding(plan) => plan.run(workers, images, second, output),
            Self::Filter(plan) => plan.run(workers, in_f32(images), in_f32(second), output),
            Self::WeightGrad(plan) => plan.run(workers, in_f32(images), in_f32(second), output),
        }
    }
}

/// Adds `a * b` to `sums`.
#[inline(always)]
fn multiply_add<T: Target, const N: usize>(
    sums: &mut [T::Vector; N],
    a: [T::Vector; N],
    b: [T::Vector; N],
) {
    for index in 0..N {
        sums[index] = a[index].mul_add(b[index], sums[index]);
    }
}

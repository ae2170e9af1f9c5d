//! Small loops over one row, for use inside a kernel's vectorised code.

use fearless_simd::prelude::*;

use super::Target;

/// Multiplies `row` by `factor`.
#[inline(always)]
pub(crate) fn scale_row<T: Target>(simd: T, row: &mut [f32], factor: f32) {
    for_vectors!(T, row.len(), |at, lanes| {
        simd.store(simd.load(row, at, lanes) * factor, row, at, lanes)
    });
}

/// The dot product of `a` with the start of `b`.
#[inline(always)]
pub(crate) fn dot<T: Target>(simd: T, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for_vectors!(T, a.len(), |at, lanes| {
        sum = simd.load(a, at, lanes).mul_add(simd.load(b, at, lanes), sum)
    });
    sum.reduce_sum()
}

//! The loops over one query's scores that turn them into weights. All lengths are whole vectors.

use std::f32::consts::{LN_2, LOG2_E};

use fearless_simd::prelude::*;

use super::Statistics;
use crate::simd::Target;

/// The vectors that go through [`exp`] together. One alone is a long chain in which each step waits for
/// the last.
const TOGETHER: usize = 4;

/// `exp(score - shift)` of the first `N` vectors, none of which is much above `shift`.
///
/// Weights are terms of a sum that is at least 1, so what counts is the absolute error, which is below
/// 2e-7. That needs fewer steps than the general `exp`. Near `2^-92` and below the result is zero, which
/// keeps slow denormal numbers out of all that follows. NaN stays NaN.
#[inline(always)]
fn exp<T: Target, const N: usize>(simd: T, scores: &[f32], shift: f32) -> [T::Vector; N] {
    const LOWEST_EXPONENT: f32 = -92.0;
    // FloatHeads of this size have no fraction, so adding it rounds a small number to an integer `n`. Its
    // low bits are then the exponent field of `2^(n - 35)`, and for the lowest `n` that of zero.
    const ROUNDER: f32 = 12_582_912.0 - LOWEST_EXPONENT;
    const MISSING_POWER: f32 = (1_u64 << 35) as f32;
    // The minimax polynomial for `2^x` from -1/2 to 1/2 that is exact at zero, highest power first.
    const FIT: [f32; 6] =
        [0.001_326_473_5, 0.009_671_518, 0.055_507_34, 0.240_222_42, LN_2 - 1.8e-7, 1.0];

    let floor = simd.splat(LOWEST_EXPONENT * LN_2);
    let mut fractions = [simd.splat(0.0); N];
    let mut powers = [simd.splat(0.0); N];
    for index in 0..N {
        let x = simd.load_whole(scores, index * T::LANES) - shift;
        let x = x.simd_lt(floor).select(floor, x);
        let rounded = x.mul_add(LOG2_E, ROUNDER);
        fractions[index] = x.mul_sub(LOG2_E, rounded - ROUNDER);
        powers[index] = T::Vector::from_bits(rounded.to_bits() << 23);
    }
    let mut results = [simd.splat(FIT[0] * MISSING_POWER); N];
    for &coefficient in &FIT[1..] {
        for index in 0..N {
            results[index] = results[index].mul_add(fractions[index], coefficient * MISSING_POWER);
        }
    }
    for index in 0..N {
        results[index] *= powers[index];
    }
    results
}

/// The largest of the scores. It may overlook a NaN, whose weight is NaN anyway.
#[inline(always)]
pub(super) fn largest<T: Target>(simd: T, scores: &[f32]) -> f32 {
    let mut largest = [simd.splat(f32::NEG_INFINITY); 2];
    let mut pairs = scores.chunks_exact(2 * T::LANES);
    for pair in &mut pairs {
        largest[0] = largest[0].max(simd.load_whole(pair, 0));
        largest[1] = largest[1].max(simd.load_whole(pair, T::LANES));
    }
    if !pairs.remainder().is_empty() {
        largest[0] = largest[0].max(simd.load_whole(pairs.remainder(), 0));
    }
    largest[0].max(largest[1]).reduce_max()
}

/// Replaces each score with `exp(score - shift)`, and returns the sum of those.
#[inline(always)]
pub(super) fn exponentiate<T: Target>(simd: T, scores: &mut [f32], shift: f32) -> f32 {
    let mut sum = simd.splat(0.0);
    let mut groups = scores.chunks_exact_mut(TOGETHER * T::LANES);
    for group in &mut groups {
        sum += exponentiate_group::<T, TOGETHER>(simd, group, shift);
    }
    for vector in groups.into_remainder().chunks_exact_mut(T::LANES) {
        sum += exponentiate_group::<T, 1>(simd, vector, shift);
    }
    sum.reduce_sum()
}

#[inline(always)]
fn exponentiate_group<T: Target, const N: usize>(
    simd: T,
    scores: &mut [f32],
    shift: f32,
) -> T::Vector {
    let weights = exp::<T, N>(simd, scores, shift);
    for (index, &weight) in weights.iter().enumerate() {
        simd.store_whole(weight, scores, index * T::LANES);
    }
    let mut sum = weights[0];
    for &weight in &weights[1..] {
        sum += weight;
    }
    sum
}

/// What the gradient of one query's softmax needs beside its scores.
#[derive(Clone, Copy)]
pub(super) struct SoftmaxGrad {
    pub statistics: Statistics,
    /// The mean of `dp` under the weights.
    pub mean_dp: f32,
}

impl SoftmaxGrad {
    /// Replaces each score with its weight `p`, and each `dp` with the score's gradient.
    #[inline(always)]
    pub fn apply<T: Target>(self, simd: T, scores: &mut [f32], dp: &mut [f32]) {
        let mut dp_groups = dp[..scores.len()].chunks_exact_mut(TOGETHER * T::LANES);
        let mut groups = scores.chunks_exact_mut(TOGETHER * T::LANES);
        for (scores, dp) in (&mut groups).zip(&mut dp_groups) {
            self.apply_to_group::<T, TOGETHER>(simd, scores, dp);
        }
        let dp_vectors = dp_groups.into_remainder().chunks_exact_mut(T::LANES);
        for (scores, dp) in groups.into_remainder().chunks_exact_mut(T::LANES).zip(dp_vectors) {
            self.apply_to_group::<T, 1>(simd, scores, dp);
        }
    }

    #[inline(always)]
    fn apply_to_group<T: Target, const N: usize>(
        self,
        simd: T,
        scores: &mut [f32],
        dp: &mut [f32],
    ) {
        let weights = exp::<T, N>(simd, scores, self.statistics.largest_score);
        for (index, &weight) in weights.iter().enumerate() {
            let at = index * T::LANES;
            let p = weight * self.statistics.inverse_sum;
            simd.store_whole(p, scores, at);
            simd.store_whole((simd.load_whole(dp, at) - self.mean_dp) * p, dp, at);
        }
    }
}

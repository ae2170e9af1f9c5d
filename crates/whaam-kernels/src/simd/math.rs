//! Transcendental functions of vectors, accurate to a few units in the last place. NaN stays NaN.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::prelude::*;

use crate::simd::isa::Target;

/// Evaluates a polynomial whose coefficients start with the constant one.
#[inline(always)]
fn polynomial<T: Target, const N: usize>(t: T, x: T::Vector, coefficients: [f32; N]) -> T::Vector {
    let mut sum = t.splat(coefficients[N - 1]);
    for index in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[index]);
    }
    sum
}

/// `exp(x)` for `x` up to 88.7, and exactly zero below `floor`, which is at least -86.5.
/// Flushing keeps denormal numbers, which are slow, out of all that follows.
#[inline(always)]
pub(crate) fn exp_above<T: Target>(t: T, x: T::Vector, floor: f32) -> T::Vector {
    // Adding this leaves the nearest integer, plus an exponent bias of 126, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 126.0;
    // ln 2 in two parts, the first of which multiplies small integers exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TWICE_TAYLOR: [f32; 8] =
        [2.0, 2.0, 1.0, 1.0 / 3.0, 1.0 / 12.0, 1.0 / 60.0, 1.0 / 360.0, 1.0 / 2520.0];
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = power.mul_add(-LN_2[1], power.mul_add(-LN_2[0], x));
    let half_scale = T::Vector::from_bits(rounded.to_bits() << 23);
    x.simd_lt(floor).select(t.splat(0.0), polynomial(t, rest, TWICE_TAYLOR) * half_scale)
}

#[inline(always)]
pub(crate) fn exp<T: Target>(t: T, x: T::Vector) -> T::Vector {
    x.simd_gt(88.722_84).select(t.splat(f32::INFINITY), exp_above(t, x, -86.5))
}

/// `exp(x)` for a weight in a sum of at least 1, where what is flushed cannot matter.
#[inline(always)]
pub(crate) fn exp_weight<T: Target>(t: T, x: T::Vector) -> T::Vector {
    exp_above(t, x, -64.0)
}

#[inline(always)]
pub(crate) fn sigmoid<T: Target>(t: T, x: T::Vector) -> T::Vector {
    let (one, small) = (t.splat(1.0), exp_above(t, -x.abs(), -86.5));
    x.simd_ge(0.0).select(one, small) / (small + one)
}

#[inline(always)]
pub(crate) fn tanh<T: Target>(t: T, x: T::Vector) -> T::Vector {
    const TAYLOR: [f32; 6] =
        [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let (one, small) = (t.splat(1.0), exp_weight(t, x.abs() * -2.0));
    // This form rounds correctly near 1, where the gradient magnifies any error.
    let far = (one - (small + small) / (one + small)).copysign(x);
    x.abs().simd_lt(0.3).select(x * polynomial(t, x * x, TAYLOR), far)
}

/// `erfc(|x|)` within 2e-7, and `exp(-x * x)`, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn erfc<T: Target>(t: T, x: T::Vector) -> (T::Vector, T::Vector) {
    const FIT: [f32; 5] = [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4];
    let u = t.splat(1.0) / x.abs().mul_add(0.327_591_1, 1.0);
    let bell = exp_weight(t, -(x * x));
    (u * polynomial(t, u, FIT) * bell, bell)
}

#[inline(always)]
pub(crate) fn erf<T: Target>(t: T, x: T::Vector) -> T::Vector {
    const TAYLOR: [f32; 6] = [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0];
    let near = x * polynomial(t, x * x, TAYLOR) * FRAC_2_SQRT_PI;
    x.abs().simd_lt(0.5).select(near, (t.splat(1.0) - erfc(t, x).0).copysign(x))
}

/// GELU is `x` times a gate. This gives the gate and its derivative.
#[inline(always)]
pub(crate) fn gelu_gate<T: Target>(t: T, x: T::Vector) -> (T::Vector, T::Vector) {
    let (tails, bell) = erfc(t, x * FRAC_1_SQRT_2);
    let tail = tails * 0.5;
    (
        x.simd_lt(0.0).select(tail, t.splat(1.0) - tail),
        bell * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0),
    )
}

/// Like [`gelu_gate`] for the approximation through tanh, as `(1 + tanh(u)) / 2 = sigmoid(2u)`.
#[inline(always)]
pub(crate) fn gelu_tanh_gate<T: Target>(t: T, x: T::Vector) -> (T::Vector, T::Vector) {
    const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = LINEAR * 0.044_715;
    let gate = sigmoid(t, x * (x * x).mul_add(CUBIC, LINEAR));
    (gate, gate * (t.splat(1.0) - gate) * (x * x).mul_add(3.0 * CUBIC, LINEAR))
}

/// The larger of the two, and NaN if either is.
#[inline(always)]
pub(crate) fn maximum<T: Target>(a: T::Vector, b: T::Vector) -> T::Vector {
    (a.simd_ge(b) | a.is_nan()).select(a, b)
}

/// Beyond this, [`sine`] loses accuracy.
pub(crate) const LARGEST_ANGLE: f32 = 8192.0;

/// `sin(x + quarters * pi / 2)`.
#[inline(always)]
pub(crate) fn sine<T: Target>(t: T, x: T::Vector, quarters: f32) -> T::Vector {
    // Pi / 2 in parts, of which the first three multiply small integers exactly.
    const QUARTER: [f32; 4] = [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_344e-12];
    const SINE: [f32; 5] = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
    const COSINE: [f32; 6] =
        [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0];
    let (turns, mut rest) = ((x * FRAC_2_PI).round_ties_even(), x);
    for part in &QUARTER {
        rest = turns.mul_add(-part, rest);
    }
    // Adding this leaves the integer in the low bits.
    let (quadrant, square) = ((turns + (12_582_912.0 + quarters)).to_bits(), rest * rest);
    let is_odd = T::Vector::from_bits((quadrant & 1) << 30).simd_gt(0.0);
    let magnitude =
        is_odd.select(polynomial(t, square, COSINE), rest * polynomial(t, square, SINE));
    T::Vector::from_bits(magnitude.to_bits() ^ ((quadrant & 2) << 30))
}

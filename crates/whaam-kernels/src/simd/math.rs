//! Transcendental functions of vectors, accurate to a few units in the last place. NaN stays NaN.
//!
//! A vector cannot branch for each lane, so a function with two ranges computes both and selects.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::prelude::*;

use super::Target;

/// 1.5 * 2^23. Floats of this size have no fraction, so adding it to a small number rounds that to
/// an integer, which is then found in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

/// Below this, `exp` would come close to denormal numbers.
const EXP_UNDERFLOW: f32 = -86.5;
/// Above this, `exp` is too large for a float.
const EXP_OVERFLOW: f32 = 88.722_84;

/// Beyond this, [`sine`] loses accuracy.
pub(crate) const LARGEST_ANGLE: f32 = 8192.0;

/// Evaluates a polynomial by Horner's rule. The coefficients start with the constant one.
#[inline(always)]
fn polynomial<T: Target, const N: usize>(
    simd: T,
    x: T::Vector,
    coefficients: [f32; N],
) -> T::Vector {
    let mut sum = simd.splat(coefficients[N - 1]);
    for index in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[index]);
    }
    sum
}

/// `exp(x)` for `x` up to [`EXP_OVERFLOW`], and exactly zero below `floor`, which is at least
/// [`EXP_UNDERFLOW`]. Flushing keeps denormal numbers, which are slow, out of all that follows.
///
/// With `x = n ln 2 + rest` for an integer `n`, it is `2^(n - 1)` times `2 exp(rest)`. The factor 2
/// is moved because `2^n` alone overflows for the largest `x`.
#[inline(always)]
fn exp_above<T: Target>(simd: T, x: T::Vector, floor: f32) -> T::Vector {
    // This leaves `n + 126` in the low bits, which is the exponent field of `2^(n - 1)`.
    const BIASED_ROUNDER: f32 = ROUNDER + 126.0;
    // ln 2 in two parts. The first has so few bits that its product with `n` is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    const TWICE_TAYLOR: [f32; 8] =
        [2.0, 2.0, 1.0, 1.0 / 3.0, 1.0 / 12.0, 1.0 / 60.0, 1.0 / 360.0, 1.0 / 2520.0];

    let rounded = x.mul_add(LOG2_E, BIASED_ROUNDER);
    let n = rounded - BIASED_ROUNDER;
    let rest = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let half_power = T::Vector::from_bits(rounded.to_bits() << 23);
    x.simd_lt(floor).select(simd.splat(0.0), polynomial(simd, rest, TWICE_TAYLOR) * half_power)
}

#[inline(always)]
pub(crate) fn exp<T: Target>(simd: T, x: T::Vector) -> T::Vector {
    x.simd_gt(EXP_OVERFLOW).select(simd.splat(f32::INFINITY), exp_above(simd, x, EXP_UNDERFLOW))
}

/// `exp(x)` for a term of a sum that is at least 1, such as softmax's. It flushes to zero early,
/// where that cannot matter, so that products with the result do not turn denormal either.
#[inline(always)]
pub(crate) fn exp_weight<T: Target>(simd: T, x: T::Vector) -> T::Vector {
    exp_above(simd, x, -64.0)
}

/// `1 / (1 + exp(-x))`, from `exp(-|x|)`, which cannot overflow.
#[inline(always)]
pub(crate) fn sigmoid<T: Target>(simd: T, x: T::Vector) -> T::Vector {
    let one = simd.splat(1.0);
    let small = exp_above(simd, -x.abs(), EXP_UNDERFLOW);
    x.simd_ge(0.0).select(one, small) / (small + one)
}

/// Like [`sigmoid`], but it rounds correctly near 1, where the gradient magnifies any error.
///
/// An LSTM agrees best with PyTorch's in this form, and a GRU in the plain one.
#[inline(always)]
pub(crate) fn precise_sigmoid<T: Target>(simd: T, x: T::Vector) -> T::Vector {
    let one = simd.splat(1.0);
    let small = exp_above(simd, -x.abs(), EXP_UNDERFLOW);
    let of_negative = small / (small + one);
    x.simd_ge(0.0).select(one - of_negative, of_negative)
}

#[inline(always)]
pub(crate) fn tanh<T: Target>(simd: T, x: T::Vector) -> T::Vector {
    const TAYLOR: [f32; 6] =
        [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];

    let one = simd.splat(1.0);
    let small = exp_weight(simd, x.abs() * -2.0);
    // This form rounds correctly near 1, where the gradient magnifies any error. Near 0 it cancels.
    let far = (one - (small + small) / (one + small)).copysign(x);
    let near = x * polynomial(simd, x * x, TAYLOR);
    x.abs().simd_lt(0.3).select(near, far)
}

/// The two functions that one formula yields together.
struct Erfc<V> {
    /// `erfc(|x|)`, within 2e-7.
    value: V,
    /// `exp(-x * x)`.
    gaussian: V,
}

/// Formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn erfc<T: Target>(simd: T, x: T::Vector) -> Erfc<T::Vector> {
    const FIT: [f32; 5] = [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4];

    let u = simd.splat(1.0) / x.abs().mul_add(0.327_591_1, 1.0);
    let gaussian = exp_weight(simd, -(x * x));
    Erfc { value: u * polynomial(simd, u, FIT) * gaussian, gaussian }
}

#[inline(always)]
pub(crate) fn erf<T: Target>(simd: T, x: T::Vector) -> T::Vector {
    const TAYLOR: [f32; 6] = [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0];

    let near = x * polynomial(simd, x * x, TAYLOR) * FRAC_2_SQRT_PI;
    let far = (simd.splat(1.0) - erfc(simd, x).value).copysign(x);
    x.abs().simd_lt(0.5).select(near, far)
}

/// The factor that GELU multiplies `x` by.
pub(crate) struct Gate<V> {
    pub value: V,
    /// Its derivative by `x`.
    pub slope: V,
}

/// The exact gate, which is the normal distribution function.
#[inline(always)]
pub(crate) fn gelu_gate<T: Target>(simd: T, x: T::Vector) -> Gate<T::Vector> {
    let erfc = erfc(simd, x * FRAC_1_SQRT_2);
    let tail = erfc.value * 0.5;
    Gate {
        value: x.simd_lt(0.0).select(tail, simd.splat(1.0) - tail),
        slope: erfc.gaussian * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0),
    }
}

/// The gate of the approximation through tanh, using `(1 + tanh(u)) / 2 = sigmoid(2u)`.
#[inline(always)]
pub(crate) fn gelu_tanh_gate<T: Target>(simd: T, x: T::Vector) -> Gate<T::Vector> {
    const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = LINEAR * 0.044_715;

    let value = sigmoid(simd, x * (x * x).mul_add(CUBIC, LINEAR));
    let slope = value * (simd.splat(1.0) - value) * (x * x).mul_add(3.0 * CUBIC, LINEAR);
    Gate { value, slope }
}

/// The nearest bf16, as [`to_bf16`](crate::to_bf16) gives it.
#[inline(always)]
pub(crate) fn rounded_to_bf16<T: Target>(simd: T, x: T::Vector) -> T::Vector {
    let bits = x.is_nan().select(simd.splat(f32::NAN), x).to_bits();
    let lowest_kept_bit = (bits >> 16) & 1;
    T::Vector::from_bits((bits + lowest_kept_bit + 0x7FFF) & 0xFFFF_0000)
}

/// The larger of the two, and NaN if either is. The processors' own instructions drop some NaNs.
#[inline(always)]
pub(crate) fn maximum<T: Target>(a: T::Vector, b: T::Vector) -> T::Vector {
    (a.simd_ge(b) | a.is_nan()).select(a, b)
}

/// `sin(x + quarter_turns * pi / 2)`, so 0 gives the sine and 1 the cosine.
///
/// It takes whole quarter turns off `x`. Their number says whether the sine or the cosine of the
/// rest is wanted, and with which sign.
#[inline(always)]
pub(crate) fn sine<T: Target>(simd: T, x: T::Vector, quarter_turns: f32) -> T::Vector {
    // Pi / 2 in parts, of which the first three multiply small integers exactly.
    const QUARTER_TURN: [f32; 4] = [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_344e-12];
    const SINE: [f32; 5] = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
    const COSINE: [f32; 6] =
        [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0];

    let turns = (x * FRAC_2_PI).round_ties_even();
    let mut rest = x;
    for part in &QUARTER_TURN {
        rest = turns.mul_add(-part, rest);
    }

    let quadrant = (turns + (ROUNDER + quarter_turns)).to_bits();
    // Shifted to bit 30, the lowest bit makes the float 2 or 0, whose comparison gives a float mask.
    let is_odd = T::Vector::from_bits((quadrant & 1) << 30).simd_gt(0.0);
    let sign = (quadrant & 2) << 30;

    let square = rest * rest;
    let cosine = polynomial(simd, square, COSINE);
    let sine = rest * polynomial(simd, square, SINE);
    T::Vector::from_bits(is_odd.select(cosine, sine).to_bits() ^ sign)
}

//! Products on the processor's bf16 dot products, which sum in single precision.
//!
//! Both operands are rounded just before use, and two steps of the sum share the place of one float.
//! Step `k` is paired with step `k + half`, so that pairing never moves data across lanes.

use fearless_simd::prelude::*;

use super::pack::{Packed, Strip};
#[cfg(any(target_arch = "x86_64", feature = "emulate-wide"))]
use super::tile::with_dot_product;
use super::tile::{Panel, ROWS};
use crate::Isa;
use crate::simd::isa::{Target, Token};

/// `x` rounded to the nearest bf16, ties to even, in the high half of each lane.
#[inline(always)]
fn rounded<T: Target>(t: T, x: T::Vector) -> <T::Vector as SimdFloat<T::Simd>>::Bits {
    // Rounding would carry some NaNs into the sign.
    let bits = x.is_nan().select(t.splat(f32::NAN), x).to_bits();
    (bits + ((bits >> 16) & 1) + 0x7FFF) & 0xFFFF_0000
}

/// Pairs the start of `source` with the rest, which may be shorter.
#[inline(always)]
fn pair<T: Target>(t: T, source: &[f32], out: &mut [f32]) {
    let (first, second) = source.split_at(out.len());
    let whole = second.len() / T::LANES * T::LANES;
    for at in (0..whole).step_by(T::LANES) {
        t.store(
            both(t, t.load(first, at, T::LANES), t.load(second, at, T::LANES)),
            out,
            at,
            T::LANES,
        );
    }
    let (first, second, out) = (&first[whole..], &second[whole..], &mut out[whole..]);
    for_vectors!(T, out.len(), |at, lanes| {
        let high = t.load(second, at.min(second.len()), lanes.min(second.len().saturating_sub(at)));
        t.store(both(t, t.load(first, at, lanes), high), out, at, lanes)
    });
}

#[inline(always)]
fn both<T: Target>(t: T, low: T::Vector, high: T::Vector) -> T::Vector {
    T::Vector::from_bits(rounded(t, high) | (rounded(t, low) >> 16))
}

/// Pairs the steps of `count` runs, which are `stride` apart and have `unit` floats in each step.
/// Returns the distance between the runs in `out`.
fn pair_runs(
    isa: Isa,
    (source, stride): (&[f32], usize),
    [count, depth, unit]: [usize; 3],
    out: &mut [f32],
) -> usize {
    let len = depth.div_ceil(2) * unit;
    for (run, out) in out[..count * len].chunks_exact_mut(len).enumerate() {
        vectorized!(isa, |t| pair(t, &source[run * stride..][..depth * unit], out));
    }
    len
}

pub(super) fn pair_right<'s>(
    isa: Isa,
    right: Packed<'_>,
    [depth, columns]: [usize; 2],
    out: &'s mut [f32],
) -> Packed<'s> {
    let sizes = [columns.div_ceil(isa.tile_columns()), depth, isa.tile_columns()];
    Packed { tile_stride: pair_runs(isa, (right.data, right.tile_stride), sizes, out), data: out }
}

/// Takes a strip whose rows are contiguous, or one that was transposed into slots.
pub(super) fn pair_left<'s>(
    isa: Isa,
    left: Strip<'_>,
    [rows, depth]: [usize; 2],
    out: &'s mut [f32],
) -> Strip<'s> {
    if left.depth_stride == 1 {
        let row_stride = pair_runs(isa, (left.data, left.row_stride), [rows, depth, 1], out);
        return Strip { data: out, row_stride, depth_stride: 1, panel_stride: ROWS * row_stride };
    }
    let sizes = [rows.div_ceil(ROWS), depth, left.depth_stride];
    let panel_stride = pair_runs(isa, (left.data, left.panel_stride), sizes, out);
    Strip { data: out, panel_stride, ..left }
}

/// A target whose micro-kernel reads each float as two bf16.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only tests have bf16 here"))]
struct Paired<T>(T);

#[cfg(target_arch = "x86_64")]
with_dot_product!(Paired<fearless_simd::Avx512>, |t, a, b, sum| {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
    // SAFETY: both are 64 plain bytes.
    let halves = |x: Self::Vector| unsafe { std::mem::transmute::<__m512, __m512bh>(x.into()) };
    // SAFETY: this target is made only in `multiply_avx512`, which has the feature.
    unsafe { _mm512_dpbf16_ps(sum.into(), halves(a), halves(b)) }.simd_into(t)
});

#[cfg(feature = "emulate-wide")]
with_dot_product!(Paired<crate::simd::isa::Wide>, |_t, a, b, sum| {
    let high = |x: Self::Vector| Self::Vector::from_bits(x.to_bits() & 0xFFFF_0000);
    let low = |x: Self::Vector| Self::Vector::from_bits(x.to_bits() << 16);
    sum + high(a) * high(b) + low(a) * low(b)
});

/// The features are those of `fearless_simd`'s token, so that its functions inline, and bf16.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "adx,aes,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f,avx512ifma")]
#[target_feature(enable = "avx512vbmi,avx512vbmi2,avx512vl,avx512vnni,avx512vpopcntdq,bmi1,bmi2")]
#[target_feature(enable = "cmpxchg16b,fma,fxsr,gfni,lzcnt,movbe,pclmulqdq,popcnt,rdrand,rdseed")]
#[target_feature(enable = "sha,vaes,vpclmulqdq,xsave,xsavec,xsaveopt,xsaves,avx512bf16")]
fn multiply_avx512(t: fearless_simd::Avx512, panel: &Panel<'_>) {
    panel.multiply_with(Paired(t));
}

/// Whether `isa` has dot products of bf16.
pub(crate) fn is_available(isa: Isa) -> bool {
    match isa.token {
        #[cfg(target_arch = "x86_64")]
        Token::Avx512(_) => is_x86_feature_detected!("avx512bf16"),
        #[cfg(feature = "emulate-wide")]
        Token::Wide(_) => true,
        Token::Portable(_) => false,
        _ => false,
    }
}

/// Multiplies a panel of paired operands.
#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused_variables, reason = "only tests have bf16 here")
)]
pub(super) fn multiply(isa: Isa, panel: &Panel<'_>) {
    match isa.token {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves all features but bf16, which the guard does.
        Token::Avx512(t) if is_available(isa) => unsafe { multiply_avx512(t, panel) },
        #[cfg(feature = "emulate-wide")]
        Token::Wide(t) => panel.multiply_with(Paired(t)),
        _ => unreachable!("bf16 is chosen only where it is available"),
    }
}

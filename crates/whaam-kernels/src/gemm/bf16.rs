//! Matmuls on the processor's bf16 dot products, which sum in single precision.
//!
//! A task prepares its operands as floats, as usual. They are then rounded to bf16 and *paired*: two
//! steps share the place of one float, so the micro-kernel sees a matmul of half the depth.
//!
//! Step `k` is paired with step `k + half` rather than with its neighbour. The two are then in the same
//! lane of two vectors, and pairing never moves data across lanes.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. A *task* is one thread's
//! rectangle of the result. It works on *blocks* of the right operand, packed in *tiles* of columns,
//! and on *strips* of the left one, in *panels* of up to six rows. `gemm/mod.rs` shows how they fit
//! together.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused, reason = "only tests have bf16 here"))]

use fearless_simd::prelude::*;

use super::matrix::Matrix;
use super::microkernel::Panel;
use super::pack::{Packed, Strip};
use crate::Isa;
use crate::simd::Target;
use crate::simd::isa::Token;

/// Rounds and pairs a block of the right operand into `scratch`.
pub(super) fn pair_right<'s>(isa: Isa, right: Packed<'_>, scratch: &'s mut [f32]) -> Packed<'s> {
    let rows = right.rows.div_ceil(2);
    let tile_stride = rows * right.tile_columns;
    pair_rows(isa, right.tiles_as_rows(), tile_stride, scratch);
    Packed { data: scratch, rows, tile_stride, ..right }
}

/// Rounds and pairs a strip into `scratch`. Either its rows or its panels must be contiguous.
pub(super) fn pair_left<'s>(isa: Isa, left: Strip<'_>, scratch: &'s mut [f32]) -> Strip<'s> {
    let depth = left.depth.div_ceil(2);
    if left.step_stride == 1 {
        let rows = Matrix::with_row_stride(left.data, left.rows, left.depth, left.row_stride);
        pair_rows(isa, rows, depth, scratch);
        return Strip::in_place(Matrix::row_major(scratch, left.rows, depth));
    }
    let panel_len = left.depth * left.step_stride;
    let panels =
        Matrix::with_row_stride(left.data, left.panel_count(), panel_len, left.panel_stride);
    let panel_stride = depth * left.step_stride;
    pair_rows(isa, panels, panel_stride, scratch);
    Strip { data: scratch, depth, panel_stride, ..left }
}

/// Pairs the first `paired_len` floats of each row with the rest, into dense rows of that length.
fn pair_rows(isa: Isa, source: Matrix<'_>, paired_len: usize, out: &mut [f32]) {
    let out_rows = out[..source.rows * paired_len].chunks_exact_mut(paired_len);
    for (row, out) in out_rows.enumerate() {
        let (first, second) = source.row(row).split_at(paired_len);
        // This is `vectorized!` for only the instruction sets that have bf16.
        match isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => simd.outlined(
                #[inline(always)]
                || pair_halves(simd, first, second, out),
            ),
            #[cfg(feature = "emulate-wide")]
            Token::Wide(simd) => pair_halves(simd, first, second, out),
            _ => unreachable!("bf16 is chosen only where it is available"),
        }
    }
}

/// Pairs the halves of a row. The second is shorter if the depth is odd, and zeros then fill it up.
#[inline(always)]
fn pair_halves<T: Target>(simd: T, first: &[f32], second: &[f32], out: &mut [f32]) {
    let whole_len = second.len() / T::LANES * T::LANES;
    for at in (0..whole_len).step_by(T::LANES) {
        let paired = pair(simd, simd.load_whole(first, at), simd.load_whole(second, at));
        simd.store_whole(paired, out, at);
    }
    for at in (whole_len..out.len()).step_by(T::LANES) {
        let lanes = T::LANES.min(out.len() - at);
        let rest = second.get(at..).unwrap_or_default();
        let high = simd.load(rest, 0, lanes.min(rest.len()));
        simd.store(pair(simd, simd.load(first, at, lanes), high), out, at, lanes);
    }
}

/// `low` and `high` as bf16, in the two halves of each lane.
#[inline(always)]
fn pair<T: Target>(simd: T, low: T::Vector, high: T::Vector) -> T::Vector {
    T::Vector::from_bits(rounded(simd, high) | (rounded(simd, low) >> 16))
}

/// `x` rounded to the nearest bf16, ties to even, in the high half of each lane.
#[inline(always)]
fn rounded<T: Target>(simd: T, x: T::Vector) -> <T::Vector as SimdFloat<T::Token>>::Bits {
    // Rounding would carry some NaNs into the sign, so all become the standard one.
    let bits = x.is_nan().select(simd.splat(f32::NAN), x).to_bits();
    let lowest_kept_bit = (bits >> 16) & 1;
    (bits + lowest_kept_bit + 0x7FFF) & 0xFFFF_0000
}

/// Multiplies a panel of paired operands. Panics if its instruction set has no bf16.
pub(super) fn multiply(panel: &Panel<'_>) {
    match panel.isa().token {
        #[cfg(target_arch = "x86_64")]
        Token::Avx512(simd) if panel.isa().has_bf16() => {
            // SAFETY: the target is the panel's, and the guard has found the feature for the kernel.
            unsafe { panel.multiply_with(x86::Avx512Bf16::new(simd)) }
        }
        #[cfg(feature = "emulate-wide")]
        // SAFETY: the target is the panel's.
        Token::Wide(simd) => unsafe { panel.multiply_with(emulated::EmulatedBf16(simd)) },
        _ => unreachable!("bf16 is chosen only where it is available"),
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
    use std::mem::transmute;

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx512, f32x16};

    use crate::gemm::microkernel::{LaneContent, MultiplyAdd};

    /// Proves that the processor has AVX-512 with its bf16 extension.
    #[derive(Clone, Copy)]
    pub struct Avx512Bf16(Avx512);

    impl Avx512Bf16 {
        /// # Safety
        ///
        /// The processor must have `avx512bf16`.
        pub unsafe fn new(token: Avx512) -> Self {
            Self(token)
        }
    }

    /// Calls `body`. The features are bf16 and all those of `fearless_simd`'s token, without which its
    /// functions would not be inlined.
    #[inline]
    #[target_feature(enable = "adx,aes,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f")]
    #[target_feature(enable = "avx512ifma,avx512vbmi,avx512vbmi2,avx512vl,avx512vnni")]
    #[target_feature(enable = "avx512vpopcntdq,bmi1,bmi2,cmpxchg16b,fma,fxsr,gfni,lzcnt,movbe")]
    #[target_feature(enable = "pclmulqdq,popcnt,rdrand,rdseed,sha,vaes,vpclmulqdq")]
    #[target_feature(enable = "xsave,xsavec,xsaveopt,xsaves,avx512bf16")]
    fn with_features(body: impl FnOnce()) {
        body();
    }

    impl MultiplyAdd for Avx512Bf16 {
        type Target = Avx512;
        const CONTENT: LaneContent = LaneContent::Bf16Pair;

        #[inline(always)]
        fn target(self) -> Avx512 {
            self.0
        }

        #[inline(always)]
        fn multiply_add(
            self,
            left: f32x16<Avx512>,
            right: f32x16<Avx512>,
            sum: f32x16<Avx512>,
        ) -> f32x16<Avx512> {
            // SAFETY: `self` proves the feature, and both register types are 64 plain bytes.
            let sum = unsafe {
                let left = transmute::<__m512, __m512bh>(left.into());
                let right = transmute::<__m512, __m512bh>(right.into());
                _mm512_dpbf16_ps(sum.into(), right, left)
            };
            sum.simd_into(self.0)
        }

        #[inline(always)]
        fn outlined(self, body: impl FnOnce()) {
            // SAFETY: `self` proves the features.
            unsafe { with_features(body) }
        }
    }
}

#[cfg(feature = "emulate-wide")]
mod emulated {
    use fearless_simd::prelude::*;
    use fearless_simd::{Fallback, f32x16};

    use crate::gemm::microkernel::{LaneContent, MultiplyAdd};
    use crate::simd::Wide;

    type Vector = f32x16<Fallback>;

    /// The dot product in scalar code, for tests.
    #[derive(Clone, Copy)]
    pub struct EmulatedBf16(pub Wide);

    impl MultiplyAdd for EmulatedBf16 {
        type Target = Wide;
        const CONTENT: LaneContent = LaneContent::Bf16Pair;

        #[inline(always)]
        fn target(self) -> Wide {
            self.0
        }

        #[inline(always)]
        fn multiply_add(self, left: Vector, right: Vector, sum: Vector) -> Vector {
            let high = |pairs: Vector| Vector::from_bits(pairs.to_bits() & 0xFFFF_0000);
            let low = |pairs: Vector| Vector::from_bits(pairs.to_bits() << 16);
            sum + high(right) * high(left) + low(right) * low(left)
        }
    }
}

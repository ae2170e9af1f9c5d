//! Matmuls on the processor's bf16 dot products, which sum in single precision.
//!
//! A task prepares its operands as floats, as usual. They are then rounded to bf16 and *paired*: two
//! steps share the place of one float, so the micro-kernel sees a matmul of half the depth.
//!
//! Neighbouring steps are paired, so a left operand that is stored in bf16 is read where it lies.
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
use crate::floats::narrow_to_bf16;
use crate::simd::Target;
use crate::simd::isa::Token;
use crate::simd::math::rounded_to_bf16;

/// Rounds and pairs a block of the right operand into `scratch`.
pub(super) fn pair_right<'s>(isa: Isa, right: Packed<'_>, scratch: &'s mut [f32]) -> Packed<'s> {
    let rows = right.rows.div_ceil(2);
    let tile_stride = rows * right.tile_columns;
    let tiles = right.tiles_as_rows();
    for tile in 0..tiles.rows {
        pair_steps(isa, tiles.row(tile), right.tile_columns, &mut scratch[tile * tile_stride..]);
    }
    Packed { data: scratch, rows, tile_stride, ..right }
}

/// Rounds and pairs a strip into `scratch`. Either its rows or its panels must be contiguous.
pub(super) fn pair_left<'s>(isa: Isa, left: Strip<'_>, scratch: &'s mut [f32]) -> Strip<'s> {
    let depth = left.depth.div_ceil(2);
    if left.step_stride == 1 {
        let rows = Matrix::with_row_stride(left.data, left.rows, left.depth, left.row_stride);
        for (row, pairs) in scratch.chunks_exact_mut(depth).take(left.rows).enumerate() {
            // If the depth is odd, the last step is paired with this.
            pairs[depth - 1] = 0.0;
            narrow_to_bf16(isa, rows.row(row), bytemuck::cast_slice_mut(pairs));
        }
        let pairs = Matrix::row_major(scratch, left.rows, depth);
        return Strip { is_paired: true, ..Strip::in_place(pairs) };
    }
    let panel_len = left.depth * left.step_stride;
    let panel_stride = depth * left.step_stride;
    for panel in 0..left.panel_count() {
        let steps = &left.data[panel * left.panel_stride..][..panel_len];
        pair_steps(isa, steps, left.step_stride, &mut scratch[panel * panel_stride..]);
    }
    Strip { data: scratch, depth, panel_stride, is_paired: true, ..left }
}

/// Pairs `steps`, each of `step_len` floats, two by two. An odd last one is paired with zeros.
fn pair_steps(isa: Isa, steps: &[f32], step_len: usize, out: &mut [f32]) {
    // This is `vectorized!` for only the instruction sets that have bf16.
    match isa.token {
        #[cfg(target_arch = "x86_64")]
        Token::Avx512(simd) => simd.outlined(
            #[inline(always)]
            || pair_steps_with(simd, steps, step_len, out),
        ),
        #[cfg(feature = "emulate-wide")]
        Token::Wide(simd) => pair_steps_with(simd, steps, step_len, out),
        _ => unreachable!("bf16 is chosen only where it is available"),
    }
}

#[inline(always)]
fn pair_steps_with<T: Target>(simd: T, steps: &[f32], step_len: usize, out: &mut [f32]) {
    for (two_steps, out) in steps.chunks(2 * step_len).zip(out.chunks_exact_mut(step_len)) {
        let (first, second) = two_steps.split_at(step_len);
        for_vectors!(T, step_len, |at, lanes| {
            let high =
                if second.is_empty() { simd.splat(0.0) } else { simd.load(second, at, lanes) };
            let low = rounded_to_bf16(simd, simd.load(first, at, lanes)).to_bits() >> 16;
            let pairs = rounded_to_bf16(simd, high).to_bits() | low;
            simd.store(T::Vector::from_bits(pairs), out, at, lanes)
        });
    }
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

//! The processors' integer dot products, as arithmetic for the micro-kernel.
//!
//! Each multiplies several steps in one 32-bit lane, and adds the products to an `i32`. The left
//! operand has no sign, and the right one has. Only x86 has them so far.
//!
//! A *step* is one term of each sum. A *panel* is up to six rows of the left operand.

use crate::Isa;
use crate::gemm::microkernel::Panel;
#[cfg(target_arch = "x86_64")]
use crate::simd::isa::Token;

/// Up to this magnitude of a code, the sum of its products with two bytes fits 16 bits.
pub(super) const LARGEST_SMALL_CODE: u8 = 64;

/// An instruction, named for what its lanes hold.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 has them"))]
pub(super) enum DotProduct {
    /// Four steps, in one instruction of VNNI.
    Bytes,
    /// Four steps, with an intermediate sum that saturates at 16 bits. It is exact only for codes up to
    /// [`LARGEST_SMALL_CODE`], which quantisers give when asked for a reduced range.
    SmallBytes,
    /// Two steps of 16 bits. It is half as fast, and is there wherever `SmallBytes` is.
    Words,
}

impl DotProduct {
    /// The fastest that `isa` has.
    pub fn fastest(isa: Isa) -> Option<Self> {
        match isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => Some(Self::Bytes),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) if isa.widens_matmuls && is_x86_feature_detected!("avx512vnni") => {
                Some(Self::Bytes)
            }
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => Some(Self::SmallBytes),
            _ => None,
        }
    }

    /// Writes the panel's sums as the bits of `i32`s. Panics if its instruction set lacks this one.
    #[cfg(target_arch = "x86_64")]
    pub fn multiply(self, panel: &Panel<'_>) {
        use crate::gemm::microkernel::widened;

        let isa = panel.isa();
        let is_widened = isa.widens_matmuls;
        // SAFETY: each kernel's target is the panel's. Only AVX2 is widened, and only where the
        // processor has AVX-512BW, and the guard finds VNNI.
        unsafe {
            match (self, isa.token) {
                (Self::Bytes, Token::Avx512(simd)) => panel.multiply_with(x86::Bytes(simd)),
                (Self::Bytes, _) if is_widened && is_x86_feature_detected!("avx512vnni") => {
                    panel.multiply_widened::<widened::Bytes>();
                }
                (Self::SmallBytes, _) if is_widened => {
                    panel.multiply_widened::<widened::SmallBytes>();
                }
                (Self::Words, _) if is_widened => panel.multiply_widened::<widened::Words>(),
                (Self::SmallBytes, Token::Avx2(simd)) => panel.multiply_with(x86::SmallBytes(simd)),
                (Self::Words, Token::Avx2(simd)) => panel.multiply_with(x86::Words(simd)),
                _ => unreachable!("the kernel is chosen only where it is available"),
            }
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn multiply(self, _panel: &Panel<'_>) {
        unreachable!("the kernel is chosen only where it is available")
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, Avx512, f32x8, f32x16};

    use crate::gemm::microkernel::{LaneContent, MultiplyAdd};

    #[derive(Clone, Copy)]
    pub struct Bytes(pub Avx512);

    impl MultiplyAdd for Bytes {
        type Target = Avx512;
        const CONTENT: LaneContent = LaneContent::Integers;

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
            // SAFETY: the token proves AVX-512 with VNNI.
            unsafe {
                let left = _mm512_castps_si512(left.into());
                let right = _mm512_castps_si512(right.into());
                let sum = _mm512_dpbusd_epi32(_mm512_castps_si512(sum.into()), left, right);
                _mm512_castsi512_ps(sum).simd_into(self.0)
            }
        }
    }

    #[derive(Clone, Copy)]
    pub struct SmallBytes(pub Avx2);

    impl MultiplyAdd for SmallBytes {
        type Target = Avx2;
        const CONTENT: LaneContent = LaneContent::Integers;

        #[inline(always)]
        fn target(self) -> Avx2 {
            self.0
        }

        #[inline(always)]
        fn multiply_add(
            self,
            left: f32x8<Avx2>,
            right: f32x8<Avx2>,
            sum: f32x8<Avx2>,
        ) -> f32x8<Avx2> {
            // SAFETY: the token proves AVX2.
            unsafe {
                let left = _mm256_castps_si256(left.into());
                let right = _mm256_castps_si256(right.into());
                let pairs = _mm256_maddubs_epi16(left, right);
                // Multiplying by ones is the way to add neighbouring words into 32 bits.
                let products = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                let sum = _mm256_add_epi32(_mm256_castps_si256(sum.into()), products);
                _mm256_castsi256_ps(sum).simd_into(self.0)
            }
        }
    }

    #[derive(Clone, Copy)]
    pub struct Words(pub Avx2);

    impl MultiplyAdd for Words {
        type Target = Avx2;
        const CONTENT: LaneContent = LaneContent::Integers;

        #[inline(always)]
        fn target(self) -> Avx2 {
            self.0
        }

        #[inline(always)]
        fn multiply_add(
            self,
            left: f32x8<Avx2>,
            right: f32x8<Avx2>,
            sum: f32x8<Avx2>,
        ) -> f32x8<Avx2> {
            // SAFETY: the token proves AVX2.
            unsafe {
                let left = _mm256_castps_si256(left.into());
                let right = _mm256_castps_si256(right.into());
                let products = _mm256_madd_epi16(right, left);
                let sum = _mm256_add_epi32(_mm256_castps_si256(sum.into()), products);
                _mm256_castsi256_ps(sum).simd_into(self.0)
            }
        }
    }
}

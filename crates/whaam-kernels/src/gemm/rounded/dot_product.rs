//! Each instruction set's dot products of 4-bit codes and signed bytes.

use fearless_simd::Fallback;

use crate::simd::{MAX_LANES, Target};

/// Integer arithmetic in which each 32-bit lane multiplies four codes by four bytes.
///
/// Sums may be kept in 16 bits: one holds at most half of a group's 32 products, and
/// `16 * 15 * 127` fits.
pub(super) trait DotProduct: Target {
    /// Four codes in each lane, a byte for each.
    type Codes: Copy;
    /// The products of one group so far.
    type Products: Copy;

    /// The low and the high nibbles of one vector's `bytes`.
    fn nibbles(self, bytes: &[u8]) -> [Self::Codes; 2];

    fn no_products(self) -> Self::Products;

    /// Adds each lane's codes times the four signed bytes of `factors`.
    fn add_products(self, sums: Self::Products, codes: Self::Codes, factors: u32)
    -> Self::Products;

    /// The sum of each lane's products.
    fn totals(self, sums: Self::Products) -> Self::Vector;
}

/// An instruction set that leaves the products to the compiler.
pub(super) trait Portable: Target {}

impl Portable for Fallback {}
#[cfg(target_feature = "simd128")]
impl Portable for fearless_simd::WasmSimd128 {}
#[cfg(feature = "emulate-wide")]
impl Portable for crate::simd::Wide {}

impl<T: Portable> DotProduct for T {
    type Codes = [[u8; 4]; MAX_LANES];
    type Products = [i32; MAX_LANES];

    #[inline(always)]
    fn nibbles(self, bytes: &[u8]) -> [Self::Codes; 2] {
        let mut low = [[0; 4]; MAX_LANES];
        let mut high = low;
        for (index, byte) in bytes.iter().enumerate() {
            low[index / 4][index % 4] = byte & 15;
            high[index / 4][index % 4] = byte >> 4;
        }
        [low, high]
    }

    #[inline(always)]
    fn no_products(self) -> Self::Products {
        [0; MAX_LANES]
    }

    #[inline(always)]
    fn add_products(
        self,
        mut sums: Self::Products,
        codes: Self::Codes,
        factors: u32,
    ) -> Self::Products {
        for lane in 0..T::LANES {
            for (code, factor) in codes[lane].into_iter().zip(factors.to_le_bytes()) {
                sums[lane] += i32::from(code) * i32::from(factor.cast_signed());
            }
        }
        sums
    }

    #[inline(always)]
    fn totals(self, sums: Self::Products) -> Self::Vector {
        self.load_whole(&sums.map(|sum| sum as f32), 0)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, Avx512};

    use super::DotProduct;

    impl DotProduct for Avx2 {
        type Codes = __m256i;
        /// Two sums of 16 bits in each lane.
        type Products = __m256i;

        #[inline(always)]
        fn nibbles(self, bytes: &[u8]) -> [__m256i; 2] {
            // SAFETY: the token proves AVX2, and the slice has a vector's bytes.
            unsafe {
                let words = _mm256_loadu_si256(bytes[..32].as_ptr().cast());
                let mask = _mm256_set1_epi8(15);
                [_mm256_and_si256(words, mask), _mm256_and_si256(_mm256_srli_epi16(words, 4), mask)]
            }
        }

        #[inline(always)]
        fn no_products(self) -> __m256i {
            // SAFETY: the token proves AVX2.
            unsafe { _mm256_setzero_si256() }
        }

        #[inline(always)]
        fn add_products(self, sums: __m256i, codes: __m256i, factors: u32) -> __m256i {
            // SAFETY: the token proves AVX2.
            unsafe {
                let factors = _mm256_set1_epi32(factors.cast_signed());
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, factors))
            }
        }

        #[inline(always)]
        fn totals(self, sums: __m256i) -> Self::Vector {
            // SAFETY: the token proves AVX2.
            unsafe {
                _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1))).simd_into(self)
            }
        }
    }

    impl DotProduct for Avx512 {
        type Codes = __m512i;
        type Products = __m512i;

        #[inline(always)]
        fn nibbles(self, bytes: &[u8]) -> [__m512i; 2] {
            // SAFETY: the token proves AVX-512, and the slice has a vector's bytes.
            unsafe {
                let words = _mm512_loadu_si512(bytes[..64].as_ptr().cast());
                let mask = _mm512_set1_epi8(15);
                [_mm512_and_si512(words, mask), _mm512_and_si512(_mm512_srli_epi16(words, 4), mask)]
            }
        }

        #[inline(always)]
        fn no_products(self) -> __m512i {
            // SAFETY: the token proves AVX-512.
            unsafe { _mm512_setzero_si512() }
        }

        #[inline(always)]
        fn add_products(self, sums: __m512i, codes: __m512i, factors: u32) -> __m512i {
            // SAFETY: the token proves AVX-512 with VNNI.
            unsafe { _mm512_dpbusd_epi32(sums, codes, _mm512_set1_epi32(factors.cast_signed())) }
        }

        #[inline(always)]
        fn totals(self, sums: __m512i) -> Self::Vector {
            // SAFETY: the token proves AVX-512.
            unsafe { _mm512_cvtepi32_ps(sums).simd_into(self) }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    use fearless_simd::Neon;
    use fearless_simd::prelude::*;

    use super::DotProduct;

    /// It multiplies with widening, since not every such processor has dot products.
    impl DotProduct for Neon {
        type Codes = int8x16_t;
        /// Four sums of 16 bits for each lane.
        type Products = [int16x8_t; 2];

        #[inline(always)]
        fn nibbles(self, bytes: &[u8]) -> [int8x16_t; 2] {
            // SAFETY: the token proves NEON, and the slice has a vector's bytes.
            unsafe {
                let words = vld1q_u8(bytes[..16].as_ptr());
                let low = vandq_u8(words, vdupq_n_u8(15));
                [vreinterpretq_s8_u8(low), vreinterpretq_s8_u8(vshrq_n_u8(words, 4))]
            }
        }

        #[inline(always)]
        fn no_products(self) -> Self::Products {
            // SAFETY: the token proves NEON.
            unsafe { [vdupq_n_s16(0); 2] }
        }

        #[inline(always)]
        fn add_products(
            self,
            [first, second]: Self::Products,
            codes: int8x16_t,
            factors: u32,
        ) -> Self::Products {
            // SAFETY: the token proves NEON.
            unsafe {
                let factors = vreinterpretq_s8_u32(vdupq_n_u32(factors));
                [
                    vmlal_s8(first, vget_low_s8(codes), vget_low_s8(factors)),
                    vmlal_high_s8(second, codes, factors),
                ]
            }
        }

        #[inline(always)]
        fn totals(self, [first, second]: Self::Products) -> Self::Vector {
            // SAFETY: the token proves NEON.
            unsafe { vcvtq_f32_s32(vpaddlq_s16(vpaddq_s16(first, second))).simd_into(self) }
        }
    }
}

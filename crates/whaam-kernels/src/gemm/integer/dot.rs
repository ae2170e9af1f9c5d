//! The processors' integer dot products, as micro-kernels.

use crate::Isa;
use crate::gemm::tile::Panel;
#[cfg(target_arch = "x86_64")]
use crate::gemm::tile::widened;
#[cfg(target_arch = "x86_64")]
use crate::simd::isa::Token;

/// Up to this size of a code, the sum of two products with bytes fits 16 bits.
pub(super) const LARGEST_SMALL: u8 = 64;

/// What a lane holds. The left operand has no sign, and the right one has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Dot {
    /// Four steps.
    Bytes,
    /// Four steps, with codes up to [`LARGEST_SMALL`], as quantisers give for a reduced range.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 has it"))]
    SmallBytes,
    /// Two steps.
    Words,
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;

    use crate::gemm::tile::with_dot_product;
    use crate::simd::isa::Target;

    #[derive(Clone, Copy)]
    pub struct Bytes<T>(pub T);
    #[derive(Clone, Copy)]
    pub struct SmallBytes<T>(pub T);
    #[derive(Clone, Copy)]
    pub struct Words<T>(pub T);

    with_dot_product!(Bytes<fearless_simd::Avx512>, |t, right, left, sum| {
        // SAFETY: the token proves AVX-512 with VNNI.
        unsafe {
            let (right, left) =
                (_mm512_castps_si512(right.into()), _mm512_castps_si512(left.into()));
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum.into()), left, right))
                .simd_into(t)
        }
    });

    with_dot_product!(SmallBytes<fearless_simd::Avx2>, |t, right, left, sum| {
        // SAFETY: the token proves AVX2.
        unsafe {
            let (right, left) =
                (_mm256_castps_si256(right.into()), _mm256_castps_si256(left.into()));
            let products =
                _mm256_madd_epi16(_mm256_maddubs_epi16(left, right), _mm256_set1_epi16(1));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum.into()), products))
                .simd_into(t)
        }
    });

    with_dot_product!(Words<fearless_simd::Avx2>, |t, right, left, sum| {
        // SAFETY: the token proves AVX2.
        unsafe {
            let products = _mm256_madd_epi16(
                _mm256_castps_si256(right.into()),
                _mm256_castps_si256(left.into()),
            );
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum.into()), products))
                .simd_into(t)
        }
    });
}

impl Dot {
    /// The fastest that `isa` has. One that has small bytes has words too.
    pub fn fastest(isa: Isa) -> Option<Self> {
        match isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => Some(Self::Bytes),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => match isa.widens_products && is_x86_feature_detected!("avx512vnni") {
                true => Some(Self::Bytes),
                false => Some(Self::SmallBytes),
            },
            _ => None,
        }
    }

    /// # Safety
    ///
    /// `isa` must have this product.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables, reason = "there is no kernel"))]
    pub unsafe fn multiply(self, isa: Isa, panel: &Panel<'_>) {
        #[cfg(target_arch = "x86_64")]
        {
            use fearless_simd::Simd as _;
            macro_rules! with {
                ($t:ident, $lanes:ident) => {
                    $t.vectorize(
                        #[inline(always)]
                        || panel.multiply_with(x86::$lanes($t)),
                    )
                };
            }
            match (isa.token, self) {
                (Token::Avx512(t), _) => with!(t, Bytes),
                // SAFETY: products are widened only with AVX-512BW, and the caller vouches for VNNI.
                _ if isa.widens_products => unsafe {
                    match self {
                        Self::Bytes => panel.multiply_widened::<widened::Bytes>(),
                        Self::SmallBytes => panel.multiply_widened::<widened::SmallBytes>(),
                        Self::Words => panel.multiply_widened::<widened::Words>(),
                    }
                },
                (Token::Avx2(t), Self::Words) => with!(t, Words),
                (Token::Avx2(t), _) => with!(t, SmallBytes),
                _ => unreachable!("the kernel is chosen only where it is available"),
            }
        }
    }
}

//! The trait that kernels are generic over, and its implementation for each instruction set.
//!
//! Arithmetic comes from `fearless_simd`. [`Target`] adds what kernels need beyond that: loads and
//! stores of partial vectors, and the shape of a matmul's register tile.

use fearless_simd::prelude::*;
use fearless_simd::{Fallback, f32x4};

/// The lanes of the widest vector of any instruction set.
pub(crate) const MAX_LANES: usize = 16;

/// Runs `$body` for each vector of `$len` elements, with `$at` its start and `$lanes` its length.
///
/// The body is compiled twice: for whole vectors, where `$lanes` is a constant, and for the rest.
macro_rules! for_vectors {
    ($T:ident, $len:expr, |$at:ident, $lanes:ident| $body:expr) => {{
        let len: usize = $len;
        let mut $at: usize = 0;
        while $at + $T::LANES <= len {
            let $lanes = $T::LANES;
            $body;
            $at += $T::LANES;
        }
        if $at < len {
            let $lanes = len - $at;
            $body;
        }
    }};
}

/// One instruction set. A value of such a type proves that the processor has it.
pub(crate) trait Target: Copy {
    type Token: Simd;
    type Vector: SimdFloat<Self::Token, Element = f32, Bits: SimdInt<Self::Token, Element = u32>>;

    /// The floats in one vector.
    const LANES: usize = Self::Vector::LEN;
    /// The width of a matmul's tile in vectors. Six rows of that many accumulators must fit the
    /// registers, so it is 2 with 16 registers and 4 with 32.
    const TILE_VECTORS: usize;

    fn name(self) -> &'static str;

    fn token(self) -> Self::Token;

    /// Calls `body` in a function of its own, which is compiled for this instruction set. The closure
    /// must be `#[inline(always)]`.
    #[inline(never)]
    fn outlined<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn tile_columns(self) -> usize {
        Self::LANES * Self::TILE_VECTORS
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        Self::Vector::splat(self.token(), value)
    }

    /// The `lanes` elements from `at`, followed by zeros.
    #[inline(always)]
    fn load(self, source: &[f32], at: usize, lanes: usize) -> Self::Vector {
        self.load_or(source, at, lanes, 0.0)
    }

    /// The `lanes` elements from `at`, followed by `fill`.
    #[inline(always)]
    fn load_or(self, source: &[f32], at: usize, lanes: usize, fill: f32) -> Self::Vector {
        if lanes == Self::LANES {
            self.load_whole(source, at)
        } else {
            self.load_partial(&source[at..at + lanes], fill)
        }
    }

    /// The whole vector from `at`.
    #[inline(always)]
    fn load_whole(self, source: &[f32], at: usize) -> Self::Vector {
        // SAFETY: the slice has the length of a vector.
        unsafe { self.read(source[at..at + Self::LANES].as_ptr()) }
    }

    /// Fewer elements than a vector has, followed by `fill`.
    #[inline(always)]
    fn load_partial(self, source: &[f32], fill: f32) -> Self::Vector {
        let mut padded = [fill; MAX_LANES];
        padded[..source.len()].copy_from_slice(source);
        self.load_whole(&padded, 0)
    }

    /// Writes the first `lanes` elements of `vector` from `at` on.
    #[inline(always)]
    fn store(self, vector: Self::Vector, target: &mut [f32], at: usize, lanes: usize) {
        if lanes == Self::LANES {
            self.store_whole(vector, target, at);
        } else {
            self.store_partial(vector, &mut target[at..at + lanes]);
        }
    }

    /// Writes all of `vector` from `at` on.
    #[inline(always)]
    fn store_whole(self, vector: Self::Vector, target: &mut [f32], at: usize) {
        // SAFETY: the slice has the length of a vector.
        unsafe { self.write(vector, target[at..at + Self::LANES].as_mut_ptr()) }
    }

    /// Fills `target`, which is shorter than a vector, with the first lanes of `vector`.
    #[inline(always)]
    fn store_partial(self, vector: Self::Vector, target: &mut [f32]) {
        let mut padded = [0.0; MAX_LANES];
        self.store_whole(vector, &mut padded, 0);
        target.copy_from_slice(&padded[..target.len()]);
    }

    /// Loads a whole vector without a bounds check.
    ///
    /// # Safety
    ///
    /// `LANES` floats must be readable at `source`.
    #[inline(always)]
    unsafe fn read(self, source: *const f32) -> Self::Vector {
        // Going through a slice would leave a test for a null pointer in the micro-kernel's loop.
        // SAFETY: the array has `LANES` floats, which the caller guarantees.
        Self::Vector::load_array(self.token(), unsafe { *source.cast() })
    }

    /// Stores a whole vector without a bounds check.
    ///
    /// # Safety
    ///
    /// `LANES` floats must be writable at `target`.
    #[inline(always)]
    unsafe fn write(self, vector: Self::Vector, target: *mut f32) {
        // SAFETY: the array has `LANES` floats, which the caller guarantees.
        vector.store_array(unsafe { &mut *target.cast() });
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, Avx512, f32x8, f32x16};

    use super::Target;

    /// An AVX-512 mask of the first `count` lanes.
    #[inline(always)]
    fn first_bits(count: usize) -> u16 {
        ((1_u32 << count.min(16)) - 1) as u16
    }

    impl Target for Avx512 {
        type Token = Self;
        type Vector = f32x16<Self>;
        const TILE_VECTORS: usize = 4;

        fn name(self) -> &'static str {
            "avx512"
        }

        #[inline(always)]
        fn token(self) -> Self {
            self
        }

        #[inline(always)]
        fn outlined<R>(self, body: impl FnOnce() -> R) -> R {
            self.vectorize(body)
        }

        #[inline(always)]
        fn load_partial(self, source: &[f32], fill: f32) -> Self::Vector {
            let mask = first_bits(source.len());
            let fill = Target::splat(self, fill);
            // SAFETY: the token proves the feature, and only lanes inside the slice are touched.
            unsafe { _mm512_mask_loadu_ps(fill.into(), mask, source.as_ptr()) }.simd_into(self)
        }

        #[inline(always)]
        fn store_partial(self, vector: Self::Vector, target: &mut [f32]) {
            let mask = first_bits(target.len());
            // SAFETY: the token proves the feature, and only lanes inside the slice are touched.
            unsafe { _mm512_mask_storeu_ps(target.as_mut_ptr(), mask, vector.into()) }
        }
    }

    // AVX2 has a masked store too, but it is very slow on many of AMD's processors.
    impl Target for Avx2 {
        type Token = Self;
        type Vector = f32x8<Self>;
        const TILE_VECTORS: usize = 2;

        fn name(self) -> &'static str {
            "avx2"
        }

        #[inline(always)]
        fn token(self) -> Self {
            self
        }

        #[inline(always)]
        fn outlined<R>(self, body: impl FnOnce() -> R) -> R {
            self.vectorize(body)
        }

        #[inline(always)]
        fn load_partial(self, source: &[f32], fill: f32) -> Self::Vector {
            // SAFETY: the token proves the feature, and only lanes inside the slice are touched.
            let vector = unsafe {
                let indices = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
                let mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(source.len() as i32), indices);
                let loaded = _mm256_maskload_ps(source.as_ptr(), mask);
                _mm256_blendv_ps(_mm256_set1_ps(fill), loaded, _mm256_castsi256_ps(mask))
            };
            vector.simd_into(self)
        }
    }
}

#[cfg(target_arch = "aarch64")]
impl Target for fearless_simd::Neon {
    type Token = Self;
    type Vector = f32x4<Self>;
    const TILE_VECTORS: usize = 4;

    fn name(self) -> &'static str {
        "neon"
    }

    #[inline(always)]
    fn token(self) -> Self {
        self
    }
}

#[cfg(target_feature = "simd128")]
impl Target for fearless_simd::WasmSimd128 {
    type Token = Self;
    type Vector = f32x4<Self>;
    const TILE_VECTORS: usize = 2;

    fn name(self) -> &'static str {
        "simd128"
    }

    #[inline(always)]
    fn token(self) -> Self {
        self
    }
}

impl Target for Fallback {
    type Token = Self;
    type Vector = f32x4<Self>;
    const TILE_VECTORS: usize = 2;

    fn name(self) -> &'static str {
        "portable"
    }

    #[inline(always)]
    fn token(self) -> Self {
        self
    }
}

/// AVX-512's lane count and tile shape in scalar code. With it, any processor can test the paths
/// that only that width and its bf16 take.
#[cfg(feature = "emulate-wide")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wide;

#[cfg(feature = "emulate-wide")]
impl Target for Wide {
    type Token = Fallback;
    type Vector = fearless_simd::f32x16<Fallback>;
    const TILE_VECTORS: usize = 4;

    fn name(self) -> &'static str {
        "emulated-wide"
    }

    #[inline(always)]
    fn token(self) -> Fallback {
        Fallback::new()
    }
}

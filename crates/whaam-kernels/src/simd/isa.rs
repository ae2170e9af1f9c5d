//! Instruction sets. Each kernel is written once over [`Target`] and compiled for every one.

use fearless_simd::prelude::*;
use fearless_simd::{Fallback, Level};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    pub(crate) token: Token,
    /// Whether large products round their operands to bf16.
    pub(crate) uses_bf16: bool,
    /// Whether products use AVX-512F and BW on AVX2's layout, for Skylake and Cascade Lake. They lack the
    /// later extensions that all other AVX-512 code is compiled with.
    pub(crate) widens_products: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Portable(Fallback),
    #[cfg(feature = "emulate-wide")]
    Wide(Wide),
}

/// Evaluates `$body`, compiled for the instruction set of `$isa`, with `$t` as its [`Target`].
/// All that the body calls with `$t` must be `#[inline(always)]`, closures too, or it is compiled
/// without that instruction set.
macro_rules! vectorized {
    ($isa:expr, |$t:ident| $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        use fearless_simd::Simd as _;
        use $crate::simd::isa::Token;
        match $isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($t) => $t.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($t) => $t.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Token::Neon($t) => $body,
            Token::Portable($t) => $body,
            #[cfg(feature = "emulate-wide")]
            Token::Wide($t) => $body,
        }
    }};
}

/// Runs `$body` for each vector of `$len` elements, with `$at` its start and `$lanes` its length.
macro_rules! for_vectors {
    ($T:ident, $len:expr, |$at:ident, $lanes:ident| $body:expr) => {{
        let (len, mut $at): (usize, usize) = ($len, 0);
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

impl Isa {
    /// The instruction sets of this processor, best first.
    pub fn available() -> Vec<Self> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx512().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx2().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            Level::new().as_neon().map(Token::Neon),
            Some(Token::Portable(Fallback::new())),
            #[cfg(feature = "emulate-wide")]
            Some(Token::Wide(Wide)),
        ];
        let plain = |token| Self { token, uses_bf16: false, widens_products: false };
        let all = tokens.into_iter().flatten().map(plain);
        #[cfg(target_arch = "x86_64")]
        let all = all.flat_map(|isa| {
            let widens =
                matches!(isa.token, Token::Avx2(_)) && is_x86_feature_detected!("avx512bw");
            widens.then_some(Self { widens_products: true, ..isa }).into_iter().chain([isa])
        });
        all.collect()
    }

    /// The best instruction set, or the one that the environment variable `WHAAM_ISA` names.
    pub fn detect() -> Result<Self, String> {
        let available = Self::available();
        let wanted = std::env::var("WHAAM_ISA").unwrap_or_default();
        let found = available.iter().find(|isa| wanted.is_empty() || isa.name() == wanted);
        found.copied().ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
            format!("WHAAM_ISA is '{wanted}', but this processor has {}", names.join(", "))
        })
    }

    /// The name that `WHAAM_ISA` knows it by.
    pub fn name(self) -> &'static str {
        if self.widens_products { "avx512f" } else { vectorized!(self, |t| t.name()) }
    }

    /// The same instruction set with large products in bf16, if it has such dot products.
    pub fn with_bf16(self) -> Option<Self> {
        crate::gemm::bf16::is_available(self).then_some(Self { uses_bf16: true, ..self })
    }

    /// The columns that the micro-kernel computes at once.
    pub(crate) fn sweep_columns(self) -> usize {
        self.tile_columns() * if self.widens_products { 4 } else { 1 }
    }

    /// The width of a tile of a matrix product.
    #[inline(always)]
    pub(crate) fn tile_columns(self) -> usize {
        match self.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(t) => t.tile_columns(),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(t) => t.tile_columns(),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(t) => t.tile_columns(),
            Token::Portable(t) => t.tile_columns(),
            #[cfg(feature = "emulate-wide")]
            Token::Wide(t) => t.tile_columns(),
        }
    }
}

/// The vectors of one instruction set.
pub(crate) trait Target: Copy {
    type Simd: Simd;
    type Vector: SimdFloat<Self::Simd, Element = f32, Bits: SimdInt<Self::Simd, Element = u32>>;

    const LANES: usize = Self::Vector::LEN;
    /// The width of a tile in vectors, so that six rows of accumulators fit the registers.
    const TILE_VECTORS: usize;

    fn name(self) -> &'static str;

    fn simd(self) -> Self::Simd;

    fn tile_columns(self) -> usize {
        Self::LANES * Self::TILE_VECTORS
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        Self::Vector::splat(self.simd(), value)
    }

    /// The step of a product's sum.
    #[inline(always)]
    fn accumulate(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        a.mul_add(b, sum)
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
            return Self::Vector::from_slice(self.simd(), &source[at..at + Self::LANES]);
        }
        self.load_part(&source[at..at + lanes], fill)
    }

    /// Fewer elements than a vector has, followed by `fill`.
    #[inline(always)]
    fn load_part(self, source: &[f32], fill: f32) -> Self::Vector {
        let mut padded = [fill; 16];
        padded[..source.len()].copy_from_slice(source);
        Self::Vector::from_slice(self.simd(), &padded[..Self::LANES])
    }

    /// A whole vector, without a check.
    ///
    /// # Safety
    ///
    /// It must be readable at `source`.
    #[inline(always)]
    unsafe fn read(self, source: *const f32) -> Self::Vector {
        // SAFETY: the caller vouches for it.
        self.load(unsafe { std::slice::from_raw_parts(source, Self::LANES) }, 0, Self::LANES)
    }

    /// The inverse of [`read`](Self::read).
    ///
    /// # Safety
    ///
    /// A whole vector must be writable at `target`.
    #[inline(always)]
    unsafe fn write(self, vector: Self::Vector, target: *mut f32) {
        // SAFETY: the caller vouches for it.
        vector.store_slice(unsafe { std::slice::from_raw_parts_mut(target, Self::LANES) });
    }

    /// Writes the first `lanes` elements of `vector` from `at` on.
    #[inline(always)]
    fn store(self, vector: Self::Vector, target: &mut [f32], at: usize, lanes: usize) {
        if lanes == Self::LANES {
            return vector.store_slice(&mut target[at..at + Self::LANES]);
        }
        self.store_part(vector, &mut target[at..at + lanes]);
    }

    /// The inverse of [`load_part`](Self::load_part).
    #[inline(always)]
    fn store_part(self, vector: Self::Vector, target: &mut [f32]) {
        let mut padded = [0.0; 16];
        vector.store_slice(&mut padded[..Self::LANES]);
        target.copy_from_slice(&padded[..target.len()]);
    }
}

macro_rules! target {
    ($token:ident, $name:literal, $vector:ident, $tile_vectors:literal $(, $own:item)*) => {
        impl Target for fearless_simd::$token {
            type Simd = Self;
            type Vector = fearless_simd::$vector<Self>;
            const TILE_VECTORS: usize = $tile_vectors;

            fn name(self) -> &'static str {
                $name
            }

            #[inline(always)]
            fn simd(self) -> Self {
                self
            }

            $(#[inline(always)] $own)*
        }
    };
}

#[cfg(target_arch = "x86_64")]
target!(
    Avx512,
    "avx512",
    f32x16,
    4,
    fn load_part(self, source: &[f32], fill: f32) -> Self::Vector {
        let (mask, fill) = (((1_u32 << source.len().min(16)) - 1) as u16, self.splat(fill));
        // SAFETY: the token proves the feature, and only lanes inside the slice are touched.
        unsafe { std::arch::x86_64::_mm512_mask_loadu_ps(fill.into(), mask, source.as_ptr()) }
            .simd_into(self)
    },
    fn store_part(self, vector: Self::Vector, target: &mut [f32]) {
        let mask = ((1_u32 << target.len().min(16)) - 1) as u16;
        // SAFETY: as above.
        unsafe {
            std::arch::x86_64::_mm512_mask_storeu_ps(target.as_mut_ptr(), mask, vector.into())
        }
    }
);
#[cfg(target_arch = "x86_64")]
target!(
    Avx2,
    "avx2",
    f32x8,
    2,
    fn load_part(self, source: &[f32], fill: f32) -> Self::Vector {
        use std::arch::x86_64::*;
        // SAFETY: the token proves the feature, and only lanes inside the slice are touched.
        unsafe {
            let mask = leading_lanes(source.len());
            let loaded = _mm256_maskload_ps(source.as_ptr(), mask);
            _mm256_blendv_ps(_mm256_set1_ps(fill), loaded, _mm256_castsi256_ps(mask))
        }
        .simd_into(self)
    }
);

/// A mask of the first `count` lanes.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
fn leading_lanes(count: usize) -> std::arch::x86_64::__m256i {
    use std::arch::x86_64::*;
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

#[cfg(target_arch = "aarch64")]
target!(Neon, "neon", f32x4, 4);
target!(Fallback, "portable", f32x4, 2);

/// Lets a processor without AVX-512 test the code paths that its width and its bf16 take.
#[cfg(feature = "emulate-wide")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wide;

#[cfg(feature = "emulate-wide")]
impl Target for Wide {
    type Simd = Fallback;
    type Vector = fearless_simd::f32x16<Fallback>;
    const TILE_VECTORS: usize = 4;

    fn name(self) -> &'static str {
        "emulated-wide"
    }

    #[inline(always)]
    fn simd(self) -> Fallback {
        Fallback::new()
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults or reads for the program.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults or reads for the program.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Like [`prefetch`], for a line that is not needed soon and should stay out of the first level.
#[inline(always)]
pub(crate) fn prefetch_far(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(
            std::ptr::without_provenance(address),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

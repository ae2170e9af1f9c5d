//! Finds the instruction sets of this processor, and runs a kernel with one of them.

use fearless_simd::Level;

use super::{MAX_LANES, Target};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    pub(crate) token: Token,
    /// Whether large matmuls round their operands to bf16.
    pub(crate) uses_bf16: bool,
    /// Whether matmuls use AVX-512F and BW while all else uses AVX2. This serves Skylake and Cascade
    /// Lake, which lack the later extensions that the AVX-512 token stands for.
    pub(crate) widens_matmuls: bool,
}

/// The proof that the processor has an instruction set: each token can be made only if it does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    #[cfg(target_feature = "simd128")]
    Wasm(fearless_simd::WasmSimd128),
    /// A WebAssembly module cannot load without its SIMD, and would only grow by this.
    #[cfg(not(target_feature = "simd128"))]
    Portable(fearless_simd::Fallback),
    #[cfg(feature = "emulate-wide")]
    Wide(super::Wide),
}

/// Evaluates `$body` with `$simd` as the [`Target`] of `$isa`. Only the code that is inlined into
/// [`Target::outlined`] can use that instruction set; see `vectorized!` for the usual way.
macro_rules! with_target {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::simd::isa::Token;
        match $isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => $body,
            #[cfg(target_feature = "simd128")]
            Token::Wasm($simd) => $body,
            #[cfg(not(target_feature = "simd128"))]
            Token::Portable($simd) => $body,
            #[cfg(feature = "emulate-wide")]
            Token::Wide($simd) => $body,
        }
    }};
}

/// Evaluates `$body`, compiled for the instruction set of `$isa`, with `$simd` as its [`Target`].
///
/// All that the body calls with `$simd` must be `#[inline(always)]`, closures too. Whatever is not
/// inlined is compiled without the instruction set, and is many times slower.
macro_rules! vectorized {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::simd::Target;
        use $crate::simd::isa::Token;
        match $isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => Target::outlined(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => Target::outlined(
                $simd,
                #[inline(always)]
                || $body,
            ),
            // Every function is compiled with NEON on this architecture, so none need be called.
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => $body,
            #[cfg(target_feature = "simd128")]
            Token::Wasm($simd) => Target::outlined(
                $simd,
                #[inline(always)]
                || $body,
            ),
            // Outlined, this copy does not weigh on the callers of the others.
            #[cfg(not(target_feature = "simd128"))]
            Token::Portable($simd) => Target::outlined(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(feature = "emulate-wide")]
            Token::Wide($simd) => Target::outlined(
                $simd,
                #[inline(always)]
                || $body,
            ),
        }
    }};
}

impl Isa {
    fn new(token: Token) -> Self {
        Self { token, uses_bf16: false, widens_matmuls: false }
    }

    /// The instruction sets of this processor, best first.
    pub fn available() -> Vec<Self> {
        let mut available = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if let Some(token) = Level::new().as_avx512() {
            available.push(Self::new(Token::Avx512(token)));
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(token) = Level::new().as_avx2() {
            let avx2 = Self::new(Token::Avx2(token));
            if is_x86_feature_detected!("avx512bw") {
                available.push(Self { widens_matmuls: true, ..avx2 });
            }
            available.push(avx2);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(token) = Level::new().as_neon() {
            available.push(Self::new(Token::Neon(token)));
        }
        #[cfg(target_feature = "simd128")]
        if let Some(token) = Level::new().as_wasm_simd128() {
            available.push(Self::new(Token::Wasm(token)));
        }
        #[cfg(not(target_feature = "simd128"))]
        available.push(Self::new(Token::Portable(fearless_simd::Fallback::new())));
        #[cfg(feature = "emulate-wide")]
        available.push(Self::new(Token::Wide(super::Wide)));
        available
    }

    /// The best instruction set, or the one that the environment variable `WHAAM_ISA` names.
    pub fn detect() -> Result<Self, String> {
        let available = Self::available();
        let wanted = std::env::var("WHAAM_ISA").unwrap_or_default();
        if let Some(&isa) = available.iter().find(|isa| wanted.is_empty() || isa.name() == wanted) {
            return Ok(isa);
        }
        let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
        Err(format!("WHAAM_ISA is '{wanted}', but this processor has {}", names.join(", ")))
    }

    /// The name that `WHAAM_ISA` knows it by.
    pub fn name(self) -> &'static str {
        if self.widens_matmuls { "avx512f" } else { with_target!(self, |simd| simd.name()) }
    }

    /// The same instruction set with large matmuls in bf16, if it has bf16 dot products.
    pub fn with_bf16(self) -> Option<Self> {
        self.has_bf16().then_some(Self { uses_bf16: true, ..self })
    }

    /// Whether the processor has bf16 dot products at this width.
    pub(crate) fn has_bf16(self) -> bool {
        match self.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => false,
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => false,
            #[cfg(target_feature = "simd128")]
            Token::Wasm(_) => false,
            #[cfg(not(target_feature = "simd128"))]
            Token::Portable(_) => false,
            #[cfg(feature = "emulate-wide")]
            Token::Wide(_) => true,
        }
    }

    /// The width of the tiles that a matmul's right operand is packed in.
    #[inline(always)]
    pub(crate) fn tile_columns(self) -> usize {
        with_target!(self, |simd| simd.tile_columns())
    }

    /// The floats in a vector.
    #[inline]
    pub(crate) fn lanes(self) -> usize {
        fn lanes_of<T: Target>(_simd: T) -> usize {
            T::LANES
        }
        with_target!(self, |simd| lanes_of(simd))
    }

    /// The floats in one of the micro-kernel's registers.
    pub(crate) fn kernel_lanes(self) -> usize {
        if self.widens_matmuls { MAX_LANES } else { self.lanes() }
    }

    /// The columns that the micro-kernel computes at once: one packed tile, or four if it is widened.
    pub(crate) fn kernel_columns(self) -> usize {
        if self.widens_matmuls { 4 * self.tile_columns() } else { self.tile_columns() }
    }
}

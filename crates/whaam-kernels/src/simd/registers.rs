//! The few operations that a tile of sums needs from an instruction set.
//!
//! Every [`Target`] has them. So has `Widened`, for the processors whose matmuls use AVX-512 while all
//! else uses AVX2, and for which `fearless_simd` has no token.

use fearless_simd::prelude::*;

use super::Target;

pub(crate) trait Registers: Copy {
    type Register: Copy;
    /// The floats in one register.
    const WIDTH: usize;
    /// The registers across a tile of sums: 2 or 4.
    const ACROSS: usize;
    /// The columns in one tile of the right operand.
    const PACKED_COLUMNS: usize;

    /// As [`Target::outlined`].
    fn compiled_apart(self, body: impl FnOnce());

    fn broadcast(self, value: f32) -> Self::Register;

    fn add(self, a: Self::Register, b: Self::Register) -> Self::Register;

    fn multiply_add(
        self,
        a: Self::Register,
        b: Self::Register,
        sum: Self::Register,
    ) -> Self::Register;

    /// # Safety
    ///
    /// A register's floats must be readable at `source`.
    unsafe fn load_from(self, source: *const f32) -> Self::Register;

    /// # Safety
    ///
    /// A register's floats must be writable at `target`.
    unsafe fn store_to(self, register: Self::Register, target: *mut f32);
}

impl<T: Target> Registers for T {
    type Register = T::Vector;
    const WIDTH: usize = T::LANES;
    const ACROSS: usize = T::TILE_VECTORS;
    const PACKED_COLUMNS: usize = T::LANES * T::TILE_VECTORS;

    #[inline(always)]
    fn compiled_apart(self, body: impl FnOnce()) {
        self.outlined(body);
    }

    #[inline(always)]
    fn broadcast(self, value: f32) -> T::Vector {
        self.splat(value)
    }

    #[inline(always)]
    fn add(self, a: T::Vector, b: T::Vector) -> T::Vector {
        a + b
    }

    #[inline(always)]
    fn multiply_add(self, a: T::Vector, b: T::Vector, sum: T::Vector) -> T::Vector {
        a.mul_add(b, sum)
    }

    #[inline(always)]
    unsafe fn load_from(self, source: *const f32) -> T::Vector {
        // SAFETY: the contract is the same.
        unsafe { self.read(source) }
    }

    #[inline(always)]
    unsafe fn store_to(self, register: T::Vector, target: *mut f32) {
        // SAFETY: the contract is the same.
        unsafe { self.write(register, target) }
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) use widened::Widened;

#[cfg(target_arch = "x86_64")]
mod widened {
    use std::arch::x86_64::*;

    use super::Registers;
    use crate::Isa;

    /// The proof that the processor has AVX-512F. Each register holds one row of a tile of AVX2.
    #[derive(Clone, Copy)]
    pub struct Widened(());

    impl Widened {
        #[inline]
        pub fn new(isa: Isa) -> Option<Self> {
            isa.widens_matmuls.then_some(Self(()))
        }
    }

    impl Registers for Widened {
        type Register = __m512;
        const WIDTH: usize = 16;
        const ACROSS: usize = 4;
        const PACKED_COLUMNS: usize = 16;

        #[inline(always)]
        fn compiled_apart(self, body: impl FnOnce()) {
            #[target_feature(enable = "avx512f")]
            fn with_feature(body: impl FnOnce()) {
                body();
            }
            // SAFETY: `self` proves the feature.
            unsafe { with_feature(body) }
        }

        #[inline(always)]
        fn broadcast(self, value: f32) -> __m512 {
            // SAFETY: `self` proves the feature.
            unsafe { _mm512_set1_ps(value) }
        }

        #[inline(always)]
        fn add(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` proves the feature.
            unsafe { _mm512_add_ps(a, b) }
        }

        #[inline(always)]
        fn multiply_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
            // SAFETY: `self` proves the feature.
            unsafe { _mm512_fmadd_ps(a, b, sum) }
        }

        #[inline(always)]
        unsafe fn load_from(self, source: *const f32) -> __m512 {
            // SAFETY: `self` proves the feature, and the caller guarantees the floats.
            unsafe { _mm512_loadu_ps(source) }
        }

        #[inline(always)]
        unsafe fn store_to(self, register: __m512, target: *mut f32) {
            // SAFETY: `self` proves the feature, and the caller guarantees the floats.
            unsafe { _mm512_storeu_ps(target, register) }
        }
    }
}

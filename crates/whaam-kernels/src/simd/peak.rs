//! A loop that does nothing but multiply and add, to measure the most that the processor can do.

use std::hint::black_box;

use fearless_simd::prelude::*;

use super::Target;
use crate::Isa;

/// So many independent sums keep the multipliers busy while each waits for its last result.
const SUMS: usize = 12;

/// Runs `rounds` rounds of multiply-adds at the width of `isa`'s matmuls, and returns the number of
/// floating-point operations done.
pub fn multiply_add_loop(isa: Isa, rounds: u64) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if isa.widens_matmuls {
        // SAFETY: matmuls are widened only where the processor has AVX-512F.
        return unsafe { run_widened(rounds) };
    }
    vectorized!(isa, |simd| run(simd, rounds))
}

#[inline(always)]
fn run<T: Target>(simd: T, rounds: u64) -> u64 {
    // The black boxes keep the compiler from working the result out, or dropping it.
    let factor = black_box(simd.splat(0.5));
    let term = black_box(simd.splat(1.0));
    let mut sums = black_box([term; SUMS]);
    for _ in 0..rounds {
        for sum in &mut sums {
            *sum = sum.mul_add(factor, term);
        }
    }
    black_box(sums);
    (SUMS * 2 * T::LANES) as u64 * rounds
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn run_widened(rounds: u64) -> u64 {
    use std::arch::x86_64::{_mm512_fmadd_ps, _mm512_set1_ps};

    let factor = black_box(_mm512_set1_ps(0.5));
    let term = black_box(_mm512_set1_ps(1.0));
    let mut sums = black_box([term; SUMS]);
    for _ in 0..rounds {
        for sum in &mut sums {
            *sum = _mm512_fmadd_ps(*sum, factor, term);
        }
    }
    black_box(sums);
    (SUMS * 2 * 16) as u64 * rounds
}

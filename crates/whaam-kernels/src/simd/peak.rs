//! A loop that does nothing but multiply and add, to measure what the processor can do.

use std::hint::black_box;

use fearless_simd::prelude::*;

use crate::Isa;
use crate::simd::isa::Target;

/// Runs `rounds` rounds of independent multiply-adds and returns the number of operations done.
pub fn multiply_add_loop(isa: Isa, rounds: u64) -> u64 {
    #[inline(always)]
    fn run<T: Target>(t: T, rounds: u64) -> u64 {
        let (factor, term) = black_box((t.splat(0.5), t.splat(1.0)));
        let mut sums = black_box([term; 12]);
        for _ in 0..rounds {
            for sum in &mut sums {
                *sum = sum.mul_add(factor, term);
            }
        }
        (black_box(sums).len() * 2 * T::LANES) as u64 * rounds
    }
    #[cfg(target_arch = "x86_64")]
    if isa.widens_products {
        // SAFETY: that is set only where the processor has AVX-512F.
        return unsafe { run_widened(rounds) };
    }
    vectorized!(isa, |t| run(t, rounds))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn run_widened(rounds: u64) -> u64 {
    use std::arch::x86_64::{_mm512_fmadd_ps, _mm512_set1_ps};

    let (factor, term) = black_box((_mm512_set1_ps(0.5), _mm512_set1_ps(1.0)));
    let mut sums = black_box([term; 12]);
    for _ in 0..rounds {
        for sum in &mut sums {
            *sum = _mm512_fmadd_ps(*sum, factor, term);
        }
    }
    (black_box(sums).len() * 2 * 16) as u64 * rounds
}

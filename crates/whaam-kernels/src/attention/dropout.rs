//! Dropout on the weights, which both directions draw again from each query's key and counter.

use std::array::from_fn;
use std::ops::Range;

use super::KEY_BLOCK;
use super::heads::{Heads, Row};
use crate::Isa;

/// The draws that are made together, since each alone is a long chain of multiplications.
const TOGETHER: usize = 32;

/// The operands of dropout, each with one value for each query. Key number `n` gets the draw
/// `philox(key, first_counter + n)`, whose low 24 bits are a fraction. Its weight is dropped if that is
/// less than the ratio, and otherwise divided by `1 - ratio`.
#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    /// The generator's key.
    pub key: Heads<'a, i64>,
    /// The generator's counter for the first key.
    pub first_counter: Heads<'a, i64>,
    /// The share of the weights that are dropped.
    pub ratio: Heads<'a>,
}

impl Dropout<'_> {
    /// What the weights that `query` gives to these `keys` are multiplied by, unless that is always 1.
    pub(super) fn factors<'b>(
        &self,
        isa: Isa,
        query: Row,
        keys: &Range<usize>,
        buffer: &'b mut [f32; KEY_BLOCK],
    ) -> Option<&'b [f32]> {
        const FRACTIONS: u32 = 1 << 24;

        let ratio = self.ratio.starting_at(query)[0];
        if ratio == 0.0 {
            return None;
        }
        let key = self.key.starting_at(query)[0] as u64;
        let first_counter = self.first_counter.starting_at(query)[0] as u64;
        let first_counter = first_counter.wrapping_add(keys.start as u64);
        let threshold = ratio * FRACTIONS as f32;
        let kept = 1.0 / (1.0 - ratio);

        // The compiler vectorises these loops, for whichever instruction set it compiles them.
        vectorized!(isa, |_simd| for start in (0..keys.len()).step_by(TOGETHER) {
            let draws = philox(key, first_counter.wrapping_add(start as u64));
            for (factor, &draw) in buffer[start..start + TOGETHER].iter_mut().zip(&draws) {
                let fraction = (draw as u32 % FRACTIONS) as i32;
                *factor = if fraction as f32 >= threshold { kept } else { 0.0 };
            }
        });
        Some(&buffer[..keys.len()])
    }
}

/// Multiplies each of the `values` that has a factor by it.
#[inline(always)]
pub(super) fn apply(factors: &[f32], values: &mut [f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

/// The first word of Philox 4x32-10, as the IR defines it, for each counter from `first_counter` on.
///
/// Each of the four words `a` to `d` travels in the low half of 64 bits, whose high half is ignored. That is the form in which
/// vector units multiply 32 bits into 64.
#[inline(always)]
fn philox(key: u64, first_counter: u64) -> [u64; TOGETHER] {
    const ROUNDS: usize = 10;
    const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
    const KEY_INCREMENTS: [u64; 2] = [0x9E37_79B9, 0xBB67_AE85];
    const LOW_HALF: u64 = u32::MAX as u64;

    let mut key = [key & LOW_HALF, key >> 32];
    let mut a: [_; TOGETHER] = from_fn(|index| first_counter.wrapping_add(index as u64));
    let mut b: [_; TOGETHER] = from_fn(|index| a[index] >> 32);
    let mut c = [0; TOGETHER];
    let mut d = [0; TOGETHER];
    for _ in 0..ROUNDS {
        for index in 0..TOGETHER {
            let first = (a[index] & LOW_HALF) * MULTIPLIERS[0];
            let second = (c[index] & LOW_HALF) * MULTIPLIERS[1];
            a[index] = second >> 32 ^ b[index] ^ key[0];
            b[index] = second;
            c[index] = first >> 32 ^ d[index] ^ key[1];
            d[index] = first;
        }
        key = [key[0] + KEY_INCREMENTS[0], key[1] + KEY_INCREMENTS[1]];
    }
    a
}

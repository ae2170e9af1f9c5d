//! Rounds a group of neighbours in a row to 8 bits.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;

use crate::simd::Target;

pub(super) const GROUP_LEN: usize = 32;
/// The words of eight codes that a group is multiplied by.
pub(super) const GROUP_WORDS: usize = GROUP_LEN / 8;
/// What a group's largest magnitude becomes.
const LARGEST_FACTOR: f32 = 127.0;
/// A group with no larger magnitude is taken to have this one, so that it can be divided by.
const LEAST_RANGE: f32 = 1e-30;
/// Adding this rounds a small float to an integer, which is then the low bits of the sum.
const ROUNDER: f32 = (3 << 22) as f32;

/// Values that are integers times one unit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Group {
    /// For each word of codes: the four signed bytes that meet its low nibbles, and those that meet
    /// its high ones.
    pub factors: [[u32; 2]; GROUP_WORDS],
    pub unit: f32,
    /// Minus the sum of the rounded values. It is NaN unless all values were finite.
    pub negated_sum: f32,
}

impl Group {
    #[inline(always)]
    pub fn rounded<T: Target>(simd: T, values: &[f32; GROUP_LEN]) -> Self {
        let mut ranges = simd.splat(LEAST_RANGE);
        for at in (0..GROUP_LEN).step_by(T::LANES) {
            ranges = ranges.max(simd.load_whole(values, at).abs());
        }
        let unit = ranges.reduce_max() / LARGEST_FACTOR;

        let mut shifted = [0.0; GROUP_LEN];
        let mut sums = simd.splat(0.0);
        for at in (0..GROUP_LEN).step_by(T::LANES) {
            let vector = simd.load_whole(values, at) / simd.splat(unit) + ROUNDER;
            sums += vector - ROUNDER;
            simd.store_whole(vector, &mut shifted, at);
        }

        let mut factors = [[0; 2]; GROUP_WORDS];
        for (halves, values) in factors.iter_mut().zip(shifted.as_chunks::<8>().0) {
            let byte = |position: usize| values[position].to_bits() as u8;
            halves[0] = u32::from_le_bytes([byte(0), byte(2), byte(4), byte(6)]);
            halves[1] = u32::from_le_bytes([byte(1), byte(3), byte(5), byte(7)]);
        }
        Self { factors, unit, negated_sum: -sums.reduce_sum() * unit }
    }
}

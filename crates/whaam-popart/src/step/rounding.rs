//! Stochastic rounding from f32 to f16.
//!
//! An update that is far smaller than the gap between two f16 is always lost when the weight rounds to
//! the nearest. Rounding up or down at random, with chances that make the mean exact, keeps it on average.

use whaam_ir::{Binary, DType, Op, Val, element_count};

/// `x`, which is in f32, as one of the two nearest f16. The int64 scalar `key` decides the draws.
pub(super) fn round_stochastically<'b>(x: Val<'b>, key: Val<'b>) -> Val<'b> {
    let draw = uniform_like(x, key);
    let gap = f16_gap(x);
    let in_gaps = x / gap;
    let below = (x / gap).floor();
    let rounds_up = draw.less(in_gaps - below);
    (rounds_up.select(below + 1.0, below) * gap).cast(DType::F16)
}

/// For each element of `x`, a random f32 from 0 up to 1.
fn uniform_like<'b>(x: Val<'b>, key: Val<'b>) -> Val<'b> {
    /// An f32 holds 24 bits exactly.
    const OUTCOMES: f64 = (1 << 24) as f64;

    let positions = x.builder.iota(element_count(&x.shape())).reshape(&x.shape());
    let bits = key.binary(Binary::Philox, positions).binary(Binary::And, OUTCOMES - 1.0);
    bits.cast(DType::F32) / OUTCOMES
}

/// The distance between the two f16 around `x`, which is in f32.
fn f16_gap(x: Val<'_>) -> Val<'_> {
    const F32_EXPONENT_MASK: f64 = 0x7F80_0000 as f64;
    /// An f16 has 10 bits of fraction.
    const GAPS_PER_BINADE: f64 = 1024.0;
    /// The gap between denormal f16.
    const SMALLEST_GAP: f64 = 1.0 / (1 << 24) as f64;
    /// The gap below the largest f16. The bound keeps the gap of an infinity finite.
    const LARGEST_GAP: f64 = 32.0;

    // The exponent alone is the largest power of two that does not exceed the magnitude.
    let exponent = x.apply(Op::BitCast(DType::I32)).binary(Binary::And, F32_EXPONENT_MASK);
    let power_of_two = exponent.apply(Op::BitCast(DType::F32));
    (power_of_two / GAPS_PER_BINADE).max(SMALLEST_GAP).min(LARGEST_GAP)
}

//! The linear maps of Winograd's F(4, 3), on vectors of channels.
//!
//! They interpolate at 0, ±A, ±B and infinity. These points lose several times less accuracy than
//! the usual ±1 and ±2.

use fearless_simd::prelude::*;

use crate::simd::isa::Target;

const A: f32 = 0.625;
const B: f32 = 1.5;
const A2: f32 = A * A;
const B2: f32 = B * B;
/// For 0, ±A and ±B, the inverse of the product of the distances to the other points.
const WEIGHTS: [f32; 3] = [1.0 / (A2 * B2), 0.5 / (A2 * (A2 - B2)), 0.5 / (B2 * (B2 - A2))];

/// A map from `FROM` values to `TO` along one axis.
pub(super) trait Map<const FROM: usize, const TO: usize> {
    fn along<T: Target>(x: [T::Vector; FROM]) -> [T::Vector; TO];

    /// Maps a square along both axes. Both closures must be marked to inline.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "see below")]
    fn square<T: Target>(
        t: T,
        load: impl Fn(usize, usize) -> T::Vector,
        mut store: impl FnMut(usize, usize, T::Vector),
    ) {
        // Iterators that own these arrays would move them through memory.
        let mut half = [[t.splat(0.0); FROM]; TO];
        for across in 0..FROM {
            let mut column = [t.splat(0.0); FROM];
            for down in 0..FROM {
                column[down] = load(down, across);
            }
            let mapped = Self::along::<T>(column);
            for down in 0..TO {
                half[down][across] = mapped[down];
            }
        }
        for down in 0..TO {
            let mapped = Self::along::<T>(half[down]);
            for across in 0..TO {
                store(down, across, mapped[across]);
            }
        }
    }
}

/// Six pixels of the input to the six points.
pub(super) struct Input;
/// Three taps to the six points.
pub(super) struct Filter;
/// The six points to four pixels of the output.
pub(super) struct Outcome;
/// The transpose of a map, which carries gradients back.
pub(super) struct Transposed<M>(M);

impl Map<6, 6> for Input {
    #[inline(always)]
    fn along<T: Target>(d: [T::Vector; 6]) -> [T::Vector; 6] {
        let (even_a, odd_a) = (d[2].mul_add(-B2, d[4]), d[1].mul_add(-B2, d[3]));
        let (even_b, odd_b) = (d[2].mul_add(-A2, d[4]), d[1].mul_add(-A2, d[3]));
        [
            d[0].mul_add(-B2, d[2]).mul_add(-A2, even_a),
            odd_a.mul_add(A, even_a),
            odd_a.mul_add(-A, even_a),
            odd_b.mul_add(B, even_b),
            odd_b.mul_add(-B, even_b),
            odd_a.mul_add(-A2, d[3].mul_add(-B2, d[5])),
        ]
    }
}

impl Map<3, 6> for Filter {
    #[inline(always)]
    fn along<T: Target>(g: [T::Vector; 3]) -> [T::Vector; 6] {
        let (even_a, even_b) =
            (g[2].mul_add(A2, g[0]) * WEIGHTS[1], g[2].mul_add(B2, g[0]) * WEIGHTS[2]);
        let (a, b) = (A * WEIGHTS[1], B * WEIGHTS[2]);
        let odd = g[1];
        [
            g[0] * WEIGHTS[0],
            odd.mul_add(a, even_a),
            odd.mul_add(-a, even_a),
            odd.mul_add(b, even_b),
            odd.mul_add(-b, even_b),
            g[2],
        ]
    }
}

impl Map<6, 3> for Transposed<Filter> {
    #[inline(always)]
    fn along<T: Target>(m: [T::Vector; 6]) -> [T::Vector; 3] {
        let (even_a, even_b) = ((m[1] + m[2]) * WEIGHTS[1], (m[3] + m[4]) * WEIGHTS[2]);
        [
            m[0].mul_add(WEIGHTS[0], even_a + even_b),
            (m[1] - m[2]).mul_add(A * WEIGHTS[1], (m[3] - m[4]) * (B * WEIGHTS[2])),
            even_a.mul_add(A2, even_b.mul_add(B2, m[5])),
        ]
    }
}

impl Map<6, 4> for Outcome {
    #[inline(always)]
    fn along<T: Target>(m: [T::Vector; 6]) -> [T::Vector; 4] {
        let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
        [
            m[0] + even_a + even_b,
            odd_a.mul_add(A, odd_b * B),
            even_a.mul_add(A2, even_b * B2),
            odd_a.mul_add(A2 * A, odd_b.mul_add(B2 * B, m[5])),
        ]
    }
}

impl Map<4, 6> for Transposed<Outcome> {
    #[inline(always)]
    fn along<T: Target>(y: [T::Vector; 4]) -> [T::Vector; 6] {
        let (even_a, odd_a) = (y[2].mul_add(A2, y[0]), y[3].mul_add(A2, y[1]));
        let (even_b, odd_b) = (y[2].mul_add(B2, y[0]), y[3].mul_add(B2, y[1]));
        [
            y[0],
            odd_a.mul_add(A, even_a),
            odd_a.mul_add(-A, even_a),
            odd_b.mul_add(B, even_b),
            odd_b.mul_add(-B, even_b),
            y[3],
        ]
    }
}

//! The linear maps of Winograd's F(4, 3), on vectors of channels.
//!
//! In Lavin and Gray's notation, the outputs for pixels `d` and taps `g` are `A^T ((G g) * (B^T d))`.
//! Each of the three matrices has a [`Transform`] here, and the weight's gradient needs the transposes
//! of two.
//!
//! The six points are, in order, 0, `P`, `-P`, `Q`, `-Q` and infinity. They lose several times less
//! accuracy than the usual ±1 and ±2. A point and its negative share the polynomial's even terms and its
//! odd ones, which is what the names below mean.

use fearless_simd::prelude::*;

use crate::simd::Target;

const P: f32 = 0.625;
const Q: f32 = 1.5;
const P2: f32 = P * P;
const Q2: f32 = Q * Q;

// The denominators of Lagrange's interpolation, inverted: for each point, one over the product of its
// distances to the others. They go into the weight's transform, which runs least often.
const SCALE_0: f32 = 1.0 / (P2 * Q2);
const SCALE_P: f32 = 0.5 / (P2 * (P2 - Q2));
const SCALE_Q: f32 = 0.5 / (Q2 * (Q2 - P2));

/// A linear map from `FROM` values to `TO`.
pub(super) trait Transform<const FROM: usize, const TO: usize> {
    fn apply<T: Target>(values: [T::Vector; FROM]) -> [T::Vector; TO];

    /// Maps a square, first down and then across. The closures take a row and a column, and must both be
    /// `#[inline(always)]`.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "iterators would move the arrays through memory"
    )]
    fn apply_to_square<T: Target>(
        simd: T,
        load: impl Fn(usize, usize) -> T::Vector,
        mut store: impl FnMut(usize, usize, T::Vector),
    ) {
        let mut half_done = [[simd.splat(0.0); FROM]; TO];
        for across in 0..FROM {
            let mut column = [simd.splat(0.0); FROM];
            for down in 0..FROM {
                column[down] = load(down, across);
            }
            let mapped = Self::apply::<T>(column);
            for down in 0..TO {
                half_done[down][across] = mapped[down];
            }
        }
        for down in 0..TO {
            let mapped = Self::apply::<T>(half_done[down]);
            for across in 0..TO {
                store(down, across, mapped[across]);
            }
        }
    }
}

/// `B^T`: six pixels of the input to the six points.
pub(super) struct InputTransform;
/// `G`: three taps to the six points.
pub(super) struct WeightTransform;
/// `A^T`: the six points to four pixels of the output.
pub(super) struct OutputTransform;
/// The transpose of a transform, which carries gradients back through it.
pub(super) struct Transposed<M>(M);

impl Transform<6, 6> for InputTransform {
    #[inline(always)]
    fn apply<T: Target>(d: [T::Vector; 6]) -> [T::Vector; 6] {
        let even_p = d[2].mul_add(-Q2, d[4]);
        let odd_p = d[1].mul_add(-Q2, d[3]);
        let even_q = d[2].mul_add(-P2, d[4]);
        let odd_q = d[1].mul_add(-P2, d[3]);
        [
            d[0].mul_add(-Q2, d[2]).mul_add(-P2, even_p),
            odd_p.mul_add(P, even_p),
            odd_p.mul_add(-P, even_p),
            odd_q.mul_add(Q, even_q),
            odd_q.mul_add(-Q, even_q),
            odd_p.mul_add(-P2, d[3].mul_add(-Q2, d[5])),
        ]
    }
}

impl Transform<3, 6> for WeightTransform {
    #[inline(always)]
    fn apply<T: Target>(g: [T::Vector; 3]) -> [T::Vector; 6] {
        let even_p = g[2].mul_add(P2, g[0]) * SCALE_P;
        let even_q = g[2].mul_add(Q2, g[0]) * SCALE_Q;
        [
            g[0] * SCALE_0,
            g[1].mul_add(P * SCALE_P, even_p),
            g[1].mul_add(-(P * SCALE_P), even_p),
            g[1].mul_add(Q * SCALE_Q, even_q),
            g[1].mul_add(-(Q * SCALE_Q), even_q),
            g[2],
        ]
    }
}

impl Transform<6, 3> for Transposed<WeightTransform> {
    #[inline(always)]
    fn apply<T: Target>(m: [T::Vector; 6]) -> [T::Vector; 3] {
        let even_p = (m[1] + m[2]) * SCALE_P;
        let even_q = (m[3] + m[4]) * SCALE_Q;
        [
            m[0].mul_add(SCALE_0, even_p + even_q),
            (m[1] - m[2]).mul_add(P * SCALE_P, (m[3] - m[4]) * (Q * SCALE_Q)),
            even_p.mul_add(P2, even_q.mul_add(Q2, m[5])),
        ]
    }
}

impl Transform<6, 4> for OutputTransform {
    #[inline(always)]
    fn apply<T: Target>(m: [T::Vector; 6]) -> [T::Vector; 4] {
        let even_p = m[1] + m[2];
        let odd_p = m[1] - m[2];
        let even_q = m[3] + m[4];
        let odd_q = m[3] - m[4];
        [
            m[0] + even_p + even_q,
            odd_p.mul_add(P, odd_q * Q),
            even_p.mul_add(P2, even_q * Q2),
            odd_p.mul_add(P2 * P, odd_q.mul_add(Q2 * Q, m[5])),
        ]
    }
}

impl Transform<4, 6> for Transposed<OutputTransform> {
    #[inline(always)]
    fn apply<T: Target>(dy: [T::Vector; 4]) -> [T::Vector; 6] {
        let even_p = dy[2].mul_add(P2, dy[0]);
        let odd_p = dy[3].mul_add(P2, dy[1]);
        let even_q = dy[2].mul_add(Q2, dy[0]);
        let odd_q = dy[3].mul_add(Q2, dy[1]);
        [
            dy[0],
            odd_p.mul_add(P, even_p),
            odd_p.mul_add(-P, even_p),
            odd_q.mul_add(Q, even_q),
            odd_q.mul_add(-Q, even_q),
            dy[3],
        ]
    }
}

//! The linear maps for three taps with a stride of 2, on vectors of channels.
//!
//! Along an axis, the outer taps meet only the even pixels, and the middle tap only the odd ones. The
//! first is a convolution of two taps and stride 1, for which F(4, 2) takes 5 multiplications, at the
//! points 0, 1, -1, `R` and infinity. The middle tap takes 4 as it is, which count as points too. So four
//! outputs take 9 multiplications rather than 12, and a tile 81 rather than 144.
//!
//! The points are in this order, so that the first two serve only the first output and the last two
//! only the last:
//!
//! ```text
//! middle 0,  at 0,  at 1,  at -1,  at R,  middle 1,  middle 2,  at infinity,  middle 3
//! ```

use fearless_simd::prelude::*;

use super::transforms::{Transform, Transposed};
use crate::simd::Target;

const R: f32 = 0.5;

// For each point, one over the product of its distances to the others.
const SCALE_0: f32 = 1.0 / R;
const SCALE_PLUS: f32 = 0.5 / (1.0 - R);
const SCALE_MINUS: f32 = -0.5 / (1.0 + R);
const SCALE_R: f32 = 1.0 / (R * (R * R - 1.0));

/// For each point, which of the six results of [`StridedWeight`] it is multiplied by.
pub(super) const WEIGHT_POINTS: [usize; 9] = [5, 0, 1, 2, 3, 5, 5, 4, 5];

/// Three taps to the five points of F(4, 2), followed by the middle tap.
pub(super) struct StridedWeight;
/// Nine pixels of x to the points. In the input's gradient, five pixels of dy serve all taps.
pub(super) struct StridedInput;
/// The points to four pixels of y. In the input's gradient, each tap has its own four pixels of dx.
pub(super) struct StridedOutput;

#[inline(always)]
fn to_points<T: Target>(d: [T::Vector; 5], middle: [T::Vector; 4]) -> [T::Vector; 9] {
    let at_r = d[3] - d[1];
    let upper = d[2].mul_add(-R, d[3]);
    let lower = d[1].mul_add(-R, d[2]);
    let at_0 = (d[0] - d[2]).mul_add(R, at_r);
    let at_infinity = at_r.mul_add(-R, d[4] - d[2]);
    [
        middle[0],
        at_0,
        upper + lower,
        upper - lower,
        at_r,
        middle[1],
        middle[2],
        at_infinity,
        middle[3],
    ]
}

/// The four outputs of the outer taps.
#[inline(always)]
fn from_points<T: Target>(m: &[T::Vector; 9]) -> [T::Vector; 4] {
    let even = m[2] + m[3];
    let odd = m[2] - m[3];
    [
        m[1] + m[4] + even,
        m[4].mul_add(R, odd),
        m[4].mul_add(R * R, even),
        m[4].mul_add(R * R * R, m[7]) + odd,
    ]
}

impl Transform<9, 9> for StridedInput {
    #[inline(always)]
    fn apply<T: Target>(x: [T::Vector; 9]) -> [T::Vector; 9] {
        to_points::<T>([x[0], x[2], x[4], x[6], x[8]], [x[1], x[3], x[5], x[7]])
    }
}

impl Transform<5, 9> for StridedInput {
    #[inline(always)]
    fn apply<T: Target>(dy: [T::Vector; 5]) -> [T::Vector; 9] {
        to_points::<T>(dy, [dy[0], dy[1], dy[2], dy[3]])
    }
}

impl Transform<9, 4> for StridedOutput {
    #[inline(always)]
    fn apply<T: Target>(m: [T::Vector; 9]) -> [T::Vector; 4] {
        let outer = from_points::<T>(&m);
        [outer[0] + m[0], outer[1] + m[5], outer[2] + m[6], outer[3] + m[8]]
    }
}

impl Transform<9, 8> for StridedOutput {
    #[inline(always)]
    fn apply<T: Target>(m: [T::Vector; 9]) -> [T::Vector; 8] {
        let outer = from_points::<T>(&m);
        [m[0], outer[0], m[5], outer[1], m[6], outer[2], m[8], outer[3]]
    }
}

impl Transform<4, 9> for Transposed<StridedOutput> {
    #[inline(always)]
    fn apply<T: Target>(dy: [T::Vector; 4]) -> [T::Vector; 9] {
        let even = dy[0] + dy[2];
        let odd = dy[1] + dy[3];
        let at_r = dy[3].mul_add(R, dy[2]).mul_add(R, dy[1]).mul_add(R, dy[0]);
        [dy[0], dy[0], even + odd, even - odd, at_r, dy[1], dy[2], dy[3], dy[3]]
    }
}

impl Transform<3, 6> for StridedWeight {
    #[inline(always)]
    fn apply<T: Target>(g: [T::Vector; 3]) -> [T::Vector; 6] {
        let at_r = g[2].mul_add(R, g[0]) * SCALE_R;
        [g[0] * SCALE_0, (g[0] + g[2]) * SCALE_PLUS, (g[0] - g[2]) * SCALE_MINUS, at_r, g[2], g[1]]
    }
}

impl Transform<6, 3> for Transposed<StridedWeight> {
    #[inline(always)]
    fn apply<T: Target>(m: [T::Vector; 6]) -> [T::Vector; 3] {
        let plus = m[1] * SCALE_PLUS;
        let first = m[0].mul_add(SCALE_0, m[3].mul_add(SCALE_R, m[2].mul_add(SCALE_MINUS, plus)));
        let last = m[3].mul_add(R * SCALE_R, m[2].mul_add(-SCALE_MINUS, plus)) + m[4];
        [first, m[5], last]
    }
}

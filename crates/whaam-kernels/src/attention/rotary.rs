//! Rotary position embedding of queries or keys, in one pass.
//!
//! Feature `i` of a row's first half and feature `i` of its second are a point in the plane, which is
//! turned by an angle that depends on the row's position.

use super::heads::{Head, Heads};
use crate::Workers;
use crate::parallel::TASK_ELEMENTS;
use crate::simd::Target;

/// The sizes of a rotary embedding. Its result is laid out `[batch, positions, heads, width]`.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    /// The number of heads.
    pub heads: usize,
    /// The number of positions.
    pub positions: usize,
    /// The width of a head, which is even.
    pub width: usize,
    /// Whether this is the transposed map, which is the gradient of the plain one.
    pub is_transposed: bool,
}

impl Rotary {
    /// Turns `x` by the angles that have these cosines and sines, one of each for each feature.
    pub fn run(&self, workers: &mut Workers<'_>, [x, cos, sin]: [Heads<'_>; 3], y: &mut [f32]) {
        let isa = workers.isa;
        let token_len = self.heads * self.width;
        workers.for_chunks(y, TASK_ELEMENTS.div_ceil(token_len) * token_len, |offset, y| {
            let tokens = (offset / token_len..).zip(y.chunks_exact_mut(token_len));
            vectorized!(isa, |simd| for (token, y) in tokens {
                let example = token / self.positions;
                let position = token % self.positions;
                for (index, y) in y.chunks_exact_mut(self.width).enumerate() {
                    let row = Head { example, index }.row(position);
                    self.turn(
                        simd,
                        [x.starting_at(row), cos.starting_at(row), sin.starting_at(row)],
                        y,
                    );
                }
            });
        });
    }

    #[inline(always)]
    fn turn<T: Target>(&self, simd: T, [x, cos, sin]: [&[f32]; 3], y: &mut [f32]) {
        let half = self.width / 2;
        // Where each half of the result finds its sines, and their sign in the first.
        let (sines, sign) = if self.is_transposed { ([half, 0], 1.0) } else { ([0, half], -1.0) };
        for_vectors!(T, half, |at, lanes| {
            let first = simd.load(x, at, lanes);
            let second = simd.load(x, half + at, lanes);
            let from_second = second * simd.load(sin, sines[0] + at, lanes) * sign;
            let from_first = first * simd.load(sin, sines[1] + at, lanes) * sign;
            simd.store(first * simd.load(cos, at, lanes) + from_second, y, at, lanes);
            simd.store(second * simd.load(cos, half + at, lanes) - from_first, y, half + at, lanes)
        });
    }
}

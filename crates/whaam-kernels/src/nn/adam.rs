//! Adam's update as one sweep over a weight and its moments.

use fearless_simd::prelude::*;

use crate::parallel::TASK_ELEMENTS;
use crate::simd::isa::Target;
use crate::{Disjoint, Isa, Workers};

/// Moments that get no gradient decay for ever. Below this they are flushed to zero, long after they
/// stopped mattering and before they turn denormal, which would slow every later step.
const NEGLIGIBLE: f32 = 1e-32;

#[inline(always)]
fn sweep<T: Target>(t: T, coefficients: [f32; 6], gradient: &[f32], [w, m, v]: [&mut [f32]; 3]) {
    let [rate1, rate2, epsilon, step_size, correction, decay] = coefficients;
    let len = gradient.len();
    let (w, m, v, zero) = (&mut w[..len], &mut m[..len], &mut v[..len], t.splat(0.0));
    for_vectors!(T, len, |at, lanes| {
        let (g, first, second) =
            (t.load(gradient, at, lanes), t.load(m, at, lanes), t.load(v, at, lanes));
        let first = (g - first).mul_add(rate1, first);
        let second = g.mul_sub(g, second).mul_add(rate2, second);
        let step = first * step_size / second.sqrt().mul_add(correction, epsilon);
        t.store(t.load(w, at, lanes).mul_sub(decay, step), w, at, lanes);
        t.store(first.abs().simd_lt(NEGLIGIBLE).select(zero, first), m, at, lanes);
        t.store(second.simd_lt(NEGLIGIBLE).select(zero, second), v, at, lanes)
    });
}

pub(crate) fn update_run(
    isa: Isa,
    coefficients: [f32; 6],
    gradient: &[f32],
    state: [&mut [f32]; 3],
) {
    vectorized!(isa, |t| sweep(t, coefficients, gradient, state));
}

/// Updates `[weight, first moment, second moment]` in place. The coefficients are 1 - beta1,
/// 1 - beta2, epsilon, the corrected step size, 1 / sqrt(second correction), and the decay factor.
pub fn update(
    workers: &mut Workers<'_>,
    coefficients: [f32; 6],
    gradient: &[f32],
    [w, m, v]: [&mut [f32]; 3],
) {
    let (isa, m, v) = (workers.isa, Disjoint::new(m), Disjoint::new(v));
    workers.for_chunks(w, TASK_ELEMENTS, |at, w| {
        let gradient = &gradient[at..at + w.len()];
        // SAFETY: the moments are cut into the same chunks as the weight.
        let state = unsafe { [m.part(at, w.len()), v.part(at, w.len())] };
        let [m, v] = state;
        update_run(isa, coefficients, gradient, [w, m, v]);
    });
}

/// Like [`update`] for a table whose gradient is zero but for the `rows` that are added at `indices`.
/// `order` has room for one number for each index. One outside the table is skipped.
pub fn update_rows(
    workers: &mut Workers<'_>,
    coefficients: [f32; 6],
    (indices, rows, width): (&[i64], &[f32], usize),
    order: &mut [u32],
    state: [&mut [f32]; 3],
) {
    order.iter_mut().zip(0..).for_each(|(slot, position)| *slot = position);
    order.sort_unstable_by_key(|&position| (indices[position as usize], position));
    let (isa, len, state) = (workers.isa, state[0].len(), state.map(Disjoint::new));
    workers.for_each(len.div_ceil(TASK_ELEMENTS), &|task, scratch| {
        let own = task * TASK_ELEMENTS..len.min((task + 1) * TASK_ELEMENTS);
        let before =
            |row: usize| order.partition_point(|&position| indices[position as usize] < row as i64);
        let gradient = &mut scratch[..own.len()];
        gradient.fill(0.0);
        for &position in &order[before(own.start / width)..before(own.end.div_ceil(width))] {
            let row = indices[position as usize] as usize * width;
            let (first, end) = (row.max(own.start), own.end.min(row + width));
            let terms = &rows[position as usize * width + first - row..][..end - first];
            gradient[first - own.start..]
                .iter_mut()
                .zip(terms)
                .for_each(|(sum, term)| *sum += term);
        }
        // SAFETY: each task has its own elements.
        update_run(
            isa,
            coefficients,
            gradient,
            state.each_ref().map(|tensor| unsafe { tensor.part(own.start, own.len()) }),
        );
    });
}

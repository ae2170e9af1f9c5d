//! Adam's update as one sweep over a weight and its moments.

use fearless_simd::prelude::*;

use crate::parallel::TASK_ELEMENTS;
use crate::simd::isa::Target;
use crate::{Disjoint, Isa, Workers};

/// Moments that get no gradient decay for ever. Below this they are flushed to zero, long after they
/// stopped mattering and before they turn denormal, which would slow every later step.
const NEGLIGIBLE: f32 = 1e-32;

#[inline(always)]
fn sweep<T: Target>(
    t: T,
    coefficients: Coefficients,
    gradient: &[f32],
    [w, m, v]: [&mut [f32]; 3],
) {
    let Coefficients {
        one_minus_beta1: rate1,
        one_minus_beta2: rate2,
        epsilon,
        step_size,
        second_correction: correction,
        decay,
    } = coefficients;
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
    coefficients: Coefficients,
    gradient: &[f32],
    state: [&mut [f32]; 3],
) {
    vectorized!(isa, |t| sweep(t, coefficients, gradient, state));
}

/// Updates `[weight, first moment, second moment]` in place. The coefficients are 1 - beta1,
/// 1 - beta2, epsilon, the corrected step size, 1 / sqrt(second correction), and the decay factor.
pub fn update(
    workers: &mut Workers<'_>,
    coefficients: Coefficients,
    gradient: &[f32],
    State { weight: w, first_moment: m, second_moment: v }: State<&mut [f32]>,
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
    coefficients: Coefficients,
    SparseGradient { indices, rows, width }: SparseGradient<'_>,
    order: &mut [u32],
    state: State<&mut [f32]>,
) {
    let state = [state.weight, state.first_moment, state.second_moment];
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

/// The numbers of one update, in the order in which a graph supplies them.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Coefficients {
    /// `1 - beta1`.
    pub one_minus_beta1: f32,
    /// `1 - beta2`.
    pub one_minus_beta2: f32,
    /// What is added to the denominator.
    pub epsilon: f32,
    /// The corrected learning rate.
    pub step_size: f32,
    /// `1 / sqrt(1 - beta2^step)`.
    pub second_correction: f32,
    /// The factor of the weight.
    pub decay: f32,
}

/// The three tensors that an update changes in place.
pub struct State<T> {
    /// The weight.
    pub weight: T,
    /// The running mean of its gradient.
    pub first_moment: T,
    /// The running mean of the squared gradient.
    pub second_moment: T,
}

impl<T> State<T> {
    pub(crate) fn tensors(&self) -> [&T; 3] {
        [&self.weight, &self.first_moment, &self.second_moment]
    }
}

impl<T> From<[T; 3]> for State<T> {
    fn from([weight, first_moment, second_moment]: [T; 3]) -> Self {
        Self { weight, first_moment, second_moment }
    }
}

/// A table's gradient that is zero but for a few rows.
pub struct SparseGradient<'a> {
    /// The row of the table that each of `rows` is added to.
    pub indices: &'a [i64],
    /// One row for each index.
    pub rows: &'a [f32],
    /// The length of a row.
    pub width: usize,
}

//! Adam's update, as one sweep over a weight, its gradient and its two moments.
//!
//! The sweep is bound by memory, so what matters is that each tensor is read and written only once.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::parallel::TASK_ELEMENTS;
use crate::shape::chunk_range;
use crate::simd::Target;
use crate::{Disjoint, Isa, Workers};

/// Moments that get no gradient decay for ever. Below this they are flushed to zero, long after they
/// stopped mattering and before they turn denormal, which would slow every later step.
const NEGLIGIBLE: f32 = 1e-32;

/// The numbers of one update, in the order in which a graph supplies them.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Coefficients {
    /// `1 - beta1`, the share of the gradient in the new first moment.
    pub one_minus_beta1: f32,
    /// `1 - beta2`, the share of the squared gradient in the new second moment.
    pub one_minus_beta2: f32,
    /// What is added to the denominator.
    pub epsilon: f32,
    /// The learning rate, with the first moment's bias correction.
    pub step_size: f32,
    /// `1 / sqrt(1 - beta2^step)`, the second moment's bias correction.
    pub second_correction: f32,
    /// The factor that the weight is multiplied by, for decoupled weight decay.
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

impl<T> From<[T; 3]> for State<T> {
    fn from([weight, first_moment, second_moment]: [T; 3]) -> Self {
        Self { weight, first_moment, second_moment }
    }
}

impl<'a> State<&'a mut [f32]> {
    fn into_disjoint(self) -> State<Disjoint<'a, f32>> {
        State {
            weight: Disjoint::new(self.weight),
            first_moment: Disjoint::new(self.first_moment),
            second_moment: Disjoint::new(self.second_moment),
        }
    }
}

impl State<Disjoint<'_, f32>> {
    /// Updates the elements from `offset` on, as many as `gradient` has.
    ///
    /// # Safety
    ///
    /// Nothing else may use those elements meanwhile.
    pub(crate) unsafe fn update_at(
        &self,
        isa: Isa,
        coefficients: Coefficients,
        offset: usize,
        gradient: &[f32],
    ) {
        // SAFETY: the caller has these elements to itself.
        let state = unsafe {
            State {
                weight: self.weight.part(offset, gradient.len()),
                first_moment: self.first_moment.part(offset, gradient.len()),
                second_moment: self.second_moment.part(offset, gradient.len()),
            }
        };
        vectorized!(isa, |simd| sweep(simd, coefficients, gradient, state));
    }
}

/// With `g` the gradient, `m` and `v` the moments and `w` the weight:
///
/// ```text
/// m += (g - m) * (1 - beta1)
/// v += (g * g - v) * (1 - beta2)
/// w = w * decay - m * step_size / (sqrt(v) * second_correction + epsilon)
/// ```
#[inline(always)]
fn sweep<T: Target>(
    simd: T,
    coefficients: Coefficients,
    gradient: &[f32],
    state: State<&mut [f32]>,
) {
    // Slices of one known length spare the loop its bounds checks.
    let weight = &mut state.weight[..gradient.len()];
    let first_moment = &mut state.first_moment[..gradient.len()];
    let second_moment = &mut state.second_moment[..gradient.len()];
    let zero = simd.splat(0.0);

    for_vectors!(T, gradient.len(), |at, lanes| {
        let g = simd.load(gradient, at, lanes);
        let m = simd.load(first_moment, at, lanes);
        let v = simd.load(second_moment, at, lanes);
        let m = (g - m).mul_add(coefficients.one_minus_beta1, m);
        let v = g.mul_sub(g, v).mul_add(coefficients.one_minus_beta2, v);

        let denominator = v.sqrt().mul_add(coefficients.second_correction, coefficients.epsilon);
        let step = m * coefficients.step_size / denominator;
        let w = simd.load(weight, at, lanes).mul_sub(coefficients.decay, step);

        simd.store(w, weight, at, lanes);
        simd.store(m.abs().simd_lt(NEGLIGIBLE).select(zero, m), first_moment, at, lanes);
        simd.store(v.simd_lt(NEGLIGIBLE).select(zero, v), second_moment, at, lanes)
    });
}

/// Updates a weight and its moments in place.
pub fn update(
    workers: &mut Workers<'_>,
    coefficients: Coefficients,
    gradient: &[f32],
    state: State<&mut [f32]>,
) {
    let isa = workers.isa;
    let len = state.weight.len();
    let state = state.into_disjoint();
    workers.for_each(len.div_ceil(TASK_ELEMENTS), &|task, _| {
        let elements = chunk_range(task, TASK_ELEMENTS, len);
        // SAFETY: each task has its own elements.
        unsafe { state.update_at(isa, coefficients, elements.start, &gradient[elements]) };
    });
}

/// The gradient of an embedding table, which is zero but for a few rows.
pub struct SparseGradient<'a> {
    /// The row of the table that each of `rows` is added to. One outside the table is skipped.
    pub indices: &'a [i64],
    /// One row for each index.
    pub rows: &'a [f32],
    /// The length of a row.
    pub width: usize,
}

impl SparseGradient<'_> {
    /// Writes these `elements` of the dense gradient to `dense`. `order` lists the positions in
    /// `indices`, sorted by their index.
    fn write_dense(&self, order: &[u32], elements: Range<usize>, dense: &mut [f32]) {
        let Self { indices, rows, width } = *self;
        let count_before = |table_row: usize| {
            order.partition_point(|&position| indices[position as usize] < table_row as i64)
        };
        let overlapping =
            count_before(elements.start / width)..count_before(elements.end.div_ceil(width));

        dense.fill(0.0);
        for &position in &order[overlapping] {
            let row = &rows[position as usize * width..];
            let row_start = indices[position as usize] as usize * width;
            let start = row_start.max(elements.start);
            let end = elements.end.min(row_start + width);
            let terms = &row[start - row_start..end - row_start];
            for (sum, term) in dense[start - elements.start..].iter_mut().zip(terms) {
                *sum += term;
            }
        }
    }
}

/// Like [`update`], without ever storing the dense gradient. Every row is still updated, since its
/// moments decay. `order` is temporary memory with one element for each index.
pub fn update_rows(
    workers: &mut Workers<'_>,
    coefficients: Coefficients,
    gradient: SparseGradient<'_>,
    order: &mut [u32],
    state: State<&mut [f32]>,
) {
    for (index, position) in order.iter_mut().enumerate() {
        *position = index as u32;
    }
    // The position breaks ties, so rows with one index add up in order. A stable sort would allocate.
    order.sort_unstable_by_key(|&position| (gradient.indices[position as usize], position));

    let isa = workers.isa;
    let len = state.weight.len();
    let state = state.into_disjoint();
    workers.for_each(len.div_ceil(TASK_ELEMENTS), &|task, scratch| {
        let elements = chunk_range(task, TASK_ELEMENTS, len);
        let dense = &mut scratch[..elements.len()];
        gradient.write_dense(order, elements.clone(), dense);
        // SAFETY: each task has its own elements.
        unsafe { state.update_at(isa, coefficients, elements.start, dense) };
    });
}

//! Products of very few rows, as dot products with the right operand's columns where they lie.
//!
//! Packing those columns would take longer than the arithmetic.

use fearless_simd::prelude::*;

use super::{Addend, Output, Sizes, Strided};
use crate::parallel::TASK_ELEMENTS;
use crate::simd::isa::Target;
use crate::{Disjoint, Workers};

const MOST_ROWS: usize = 4;
/// A shorter sum does not pay for adding up its lanes.
const SHORTEST: usize = 128;
/// The columns that are summed side by side.
const GROUP: usize = 4;

#[inline(always)]
fn dots<T: Target>(t: T, row: &[f32], columns: [&[f32]; GROUP]) -> [f32; GROUP] {
    let (mut sums, mut totals) = ([t.splat(0.0); GROUP], [0.0; GROUP]);
    for_vectors!(T, row.len(), |at, lanes| {
        let factors = t.load(row, at, lanes);
        for (sum, column) in sums.iter_mut().zip(&columns) {
            *sum = t.load(column, at, lanes).mul_add(factors, *sum);
        }
    });
    for (total, sum) in totals.iter_mut().zip(&sums) {
        *total = sum.reduce_sum();
    }
    totals
}

impl Strided<'_> {
    pub(super) fn suits_dots(&self) -> bool {
        let (Sizes { rows, depth, .. }, [left, right]) =
            (self.plan.blocking.sizes, &self.plan.layouts);
        let is_contiguous =
            !self.plan.is_prepacked && left.column_stride == 1 && right.row_stride == 1;
        is_contiguous && rows <= MOST_ROWS && depth >= SHORTEST
    }

    pub(super) fn run_dots(&self, workers: &mut Workers<'_>, output: Output<'_>) {
        let Sizes { batches, rows, columns, depth } = self.plan.blocking.sizes;
        let (isa, out) = (workers.isa, Disjoint::new(output.out));
        let width = TASK_ELEMENTS.div_ceil(depth).next_multiple_of(16);
        let across = columns.div_ceil(width);
        workers.for_each(batches * across, &|task, scratch| {
            let (batch, first) = (task / across, task % across * width);
            let (left, right) = (self.matrix(0, batch), self.matrix(1, batch).from(0, first));
            let (len, (sums, scratch)) = (width.min(columns - first), scratch.split_at_mut(width));
            for row in 0..rows {
                let factors = &left.from(row, 0).data[..depth];
                vectorized!(isa, |t| for at in (0..len).step_by(GROUP) {
                    let mut group = [factors; GROUP];
                    for (column, own) in (at..len).zip(&mut group) {
                        *own = &right.from(0, column).data[..depth];
                    }
                    sums[at..at + GROUP].copy_from_slice(&dots(t, factors, group));
                });
                let offset = batch * self.plan.result_stride + row * columns + first;
                // SAFETY: these columns of this row are this task's.
                let own = unsafe { out.part(offset, len) };
                match output.addend {
                    Addend::Zero => own.fill(0.0),
                    Addend::Bias(bias) => own.copy_from_slice(&bias[first..][..len]),
                    Addend::Tensor(tensor) => own.copy_from_slice(&tensor[offset..][..len]),
                    Addend::Output => {}
                }
                own.iter_mut().zip(&*sums).for_each(|(own, sum)| *own += sum);
                // SAFETY: as above.
                unsafe { output.epilogue.apply(isa, offset, own, scratch) };
            }
        });
    }
}

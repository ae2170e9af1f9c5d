//! Matmuls of very few rows by a transposed weight, as plain dot products.
//!
//! That is a dense layer at a batch size of one. Each element of the weight is used only a few times,
//! so packing it would take longer than the arithmetic. Its columns are read where they lie instead.
//!
//! The *depth* is the length of each sum. A *task* is one thread's share of the columns.

use fearless_simd::prelude::*;

use super::matmul::StridedOperands;
use super::matrix::Matrix;
use super::operands::Operands;
use super::{Addend, MatMul, Output, Sizes};
use crate::parallel::TASK_ELEMENTS;
use crate::shape::chunk_range;
use crate::simd::{LINE_FLOATS, Target};
use crate::{Disjoint, Workers};

const MAX_ROWS: usize = 4;
/// A shorter sum does not pay for adding up the lanes of its vector.
const MIN_DEPTH: usize = 128;
/// So many columns are summed side by side. They share the loads of the row, and hide each other's
/// latency.
const COLUMNS_AT_ONCE: usize = 4;

/// Whether [`run`] applies to `plan`, and beats the blocked matmul.
pub(super) fn is_faster_for(plan: &MatMul) -> bool {
    let Sizes { rows, depth, .. } = plan.blocking.sizes;
    let is_plain = !plan.choices.is_prepacked && !plan.choices.has_narrow_operand;
    let sums_are_contiguous =
        is_plain && plan.left.column_stride == 1 && plan.right.row_stride == 1;
    sums_are_contiguous && rows <= MAX_ROWS && depth >= MIN_DEPTH
}

pub(super) fn run(workers: &mut Workers<'_>, operands: &StridedOperands<'_>, output: Output<'_>) {
    let isa = workers.isa;
    let Sizes { batches, rows, columns, depth } = operands.plan.blocking.sizes;
    let Output { addend, epilogue, out, .. } = output;
    let out = Disjoint::new(out);

    // A task takes some columns of the weight, which stay in cache for all rows.
    let task_columns = TASK_ELEMENTS.div_ceil(depth).next_multiple_of(LINE_FLOATS);
    let tasks_across = columns.div_ceil(task_columns);
    workers.for_each(batches * tasks_across, &|task, scratch| {
        let batch = task / tasks_across;
        let columns = chunk_range(task % tasks_across, task_columns, columns);
        let [left, right] = [operands.left_matrix(batch), operands.right_matrix(batch)]
            .map(|matrix| matrix.as_f32().expect("the plan has no narrow operand"));
        let right = right.block(0..depth, columns.clone());
        let (sums, scratch) = scratch.split_at_mut(task_columns);

        for row in 0..rows {
            let left_row = left.row(row);
            vectorized!(isa, |simd| multiply_row(simd, left_row, right, sums));

            let offset = operands.row_offset(batch, row) + columns.start;
            // SAFETY: these columns of this row are this task's.
            let results = unsafe { out.part(offset, columns.len()) };
            match addend {
                Addend::Zero => results.fill(0.0),
                Addend::Bias(bias) => results.copy_from_slice(&bias[columns.clone()]),
                Addend::Tensor(tensor) => {
                    results.copy_from_slice(&tensor[offset..][..columns.len()])
                }
                Addend::Output => {}
            }
            for (result, sum) in results.iter_mut().zip(&*sums) {
                *result += sum;
            }
            // SAFETY: as above, and this function has the epilogue to itself.
            unsafe { epilogue.apply(isa, offset, results, scratch) };
        }
    });
}

/// Writes `row * right` to `sums`, which must have room for whole groups of columns.
#[inline(always)]
fn multiply_row<T: Target>(simd: T, row: &[f32], right: Matrix<'_>, sums: &mut [f32]) {
    for first in (0..right.columns).step_by(COLUMNS_AT_ONCE) {
        // In the last group the row stands in for missing columns, whose sums nothing reads.
        let mut group = [row; COLUMNS_AT_ONCE];
        for (column, slot) in (first..right.columns).zip(&mut group) {
            *slot = &right.column(column)[..row.len()];
        }
        sums[first..first + COLUMNS_AT_ONCE].copy_from_slice(&dot_products(simd, row, group));
    }
}

#[inline(always)]
fn dot_products<T: Target>(
    simd: T,
    row: &[f32],
    columns: [&[f32]; COLUMNS_AT_ONCE],
) -> [f32; COLUMNS_AT_ONCE] {
    let mut sums = [simd.splat(0.0); COLUMNS_AT_ONCE];
    for_vectors!(T, row.len(), |at, lanes| {
        let factors = simd.load(row, at, lanes);
        for (sum, column) in sums.iter_mut().zip(&columns) {
            *sum = simd.load(column, at, lanes).mul_add(factors, *sum);
        }
    });

    let mut totals = [0.0; COLUMNS_AT_ONCE];
    for (total, sum) in totals.iter_mut().zip(&sums) {
        *total = sum.reduce_sum();
    }
    totals
}

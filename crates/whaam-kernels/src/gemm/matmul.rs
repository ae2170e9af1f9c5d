//! The plain matmul: a batch of strided matrices of floats, with a dense row-major result.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. `gemm/mod.rs` defines the
//! other terms.

use std::ops::Range;

use super::blocking::{Blocking, Constraints};
use super::matrix::Matrix;
use super::operands::Operands;
use super::pack::{Packed, Strip};
use super::prefetch::Region;
use super::{Output, Sizes, dots};
use crate::{Isa, Walk, Workers};

/// Where the matrices of one operand are.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The offset of each matrix.
    pub batches: Walk,
    /// The distance between rows.
    pub row_stride: usize,
    /// The distance between columns.
    pub column_stride: usize,
}

impl Layout {
    fn matrix<'a>(&self, data: &'a [f32], batch: usize, rows: usize, columns: usize) -> Matrix<'a> {
        let data = data.get(self.batches.offset(batch)..).unwrap_or_default();
        let Self { row_stride, column_stride, .. } = *self;
        Matrix { data, rows, columns, row_stride, column_stride }
    }
}

/// The plan of a batch of matmuls.
#[derive(Clone, Debug)]
pub struct MatMul {
    pub(super) blocking: Blocking,
    pub(super) left: Layout,
    pub(super) right: Layout,
    /// The distance between the results of two matmuls of the batch.
    result_stride: usize,
    /// Whether the right matrices are packed already. Their row and column strides are then ignored.
    pub(super) is_prepacked: bool,
}

impl MatMul {
    /// Plans the matmuls for `threads`. The right operands may be [`Prepacked`](super::Prepacked).
    pub fn new(
        sizes: Sizes,
        [left, right]: [Layout; 2],
        is_prepacked: bool,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let constraints = Constraints {
            copies_left: left.column_stride != 1,
            copies_right: !is_prepacked,
            may_split_sums: true,
        };
        let blocking = Blocking::new(sizes, constraints, isa, threads);
        Self { blocking, left, right, result_stride: sizes.rows * sizes.columns, is_prepacked }
    }

    /// Plans matmuls of packed right operands whose results are `result_stride` apart. They need no
    /// temporary memory.
    pub(crate) fn with_spaced_results(
        sizes: Sizes,
        [left, right]: [Layout; 2],
        result_stride: usize,
        isa: Isa,
        threads: usize,
    ) -> Self {
        assert!(result_stride >= sizes.rows * sizes.columns);
        let constraints = Constraints {
            copies_left: left.column_stride != 1,
            copies_right: false,
            may_split_sums: false,
        };
        let blocking = Blocking::new(sizes, constraints, isa, threads);
        Self { blocking, left, right, result_stride, is_prepacked: true }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        self.blocking.temporary_len()
    }

    /// Multiplies the left operand by the right one.
    pub fn run(&self, workers: &mut Workers<'_>, [left, right]: [&[f32]; 2], output: Output<'_>) {
        let operands = StridedOperands { plan: self, left, right };
        if dots::is_faster_for(self) {
            dots::run(workers, &operands, output);
        } else {
            self.blocking.run(workers, &operands, output);
        }
    }
}

/// A plan, with the data of one run.
#[derive(Clone, Copy)]
pub(super) struct StridedOperands<'a> {
    pub plan: &'a MatMul,
    pub left: &'a [f32],
    pub right: &'a [f32],
}

impl<'a> StridedOperands<'a> {
    pub fn left_matrix(&self, batch: usize) -> Matrix<'a> {
        let Sizes { rows, depth, .. } = self.plan.blocking.sizes;
        self.plan.left.matrix(self.left, batch, rows, depth)
    }

    pub fn right_matrix(&self, batch: usize) -> Matrix<'a> {
        let Sizes { columns, depth, .. } = self.plan.blocking.sizes;
        self.plan.right.matrix(self.right, batch, depth, columns)
    }

    fn prepacked_right(&self, isa: Isa, batch: usize) -> Packed<'a> {
        let matrix = self.right_matrix(batch);
        Packed::new(isa, matrix.data, matrix.rows, matrix.columns)
    }
}

// SAFETY: the rows of one result follow one another, and the results are at least their size apart.
unsafe impl Operands for StridedOperands<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        Strip::new(isa, self.left_matrix(batch).block(rows, steps), scratch)
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        if self.plan.is_prepacked {
            self.prepacked_right(isa, batch).block(steps, columns)
        } else {
            Packed::pack(isa, self.right_matrix(batch).block(steps, columns), scratch)
        }
    }

    fn left_region(&self, batch: usize, rows: Range<usize>, steps: Range<usize>) -> Region {
        Region::of_matrix(self.left_matrix(batch).block(rows, steps))
    }

    fn right_region(
        &self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
    ) -> Region {
        if self.plan.is_prepacked {
            Region::of_packed(self.prepacked_right(isa, batch).block(steps, columns))
        } else {
            Region::of_matrix(self.right_matrix(batch).block(steps, columns))
        }
    }

    fn row_offset(&self, batch: usize, row: usize) -> usize {
        batch * self.plan.result_stride + row * self.plan.blocking.sizes.columns
    }
}

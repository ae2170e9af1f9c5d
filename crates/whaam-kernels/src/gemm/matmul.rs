//! The plain matmul: a batch of strided matrices of floats, with a dense row-major result.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. `gemm/mod.rs` defines the
//! other terms.

use std::ops::Range;

use super::blocking::{Blocking, Constraints, STRIP_ROWS};
use super::microkernel::PANEL_ROWS;
use super::operands::Operands;
use super::pack::{Packed, StoredMatrix, Strip};
use super::prefetch::Region;
use super::{Output, Sizes, dots};
use crate::{Floats, Isa, Walk, Workers};

/// With fewer columns, a row of the left operand is read too seldom to pay for a copy.
const MIN_COLUMNS_TO_SPREAD: usize = 256;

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
    fn matrix<'a>(&self, data: Floats<'a>, batch: usize, shape: [usize; 2]) -> StoredMatrix<'a> {
        let strides = [self.row_stride, self.column_stride];
        StoredMatrix::new(data, self.batches.offset(batch), shape, strides)
    }
}

/// What a plan depends on besides the sizes and the layouts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Choices {
    /// Whether the right operands are [`Prepacked`](super::Prepacked). Their row and column strides
    /// are then ignored.
    pub is_prepacked: bool,
    /// Whether an operand is stored in 16 bits. Its rows or its columns must then be contiguous.
    pub has_narrow_operand: bool,
}

/// The plan of a batch of matmuls.
#[derive(Clone, Debug)]
pub struct MatMul {
    pub(super) blocking: Blocking,
    pub(super) left: Layout,
    pub(super) right: Layout,
    pub(super) choices: Choices,
}

impl MatMul {
    /// Plans the matmuls for `threads`.
    pub fn new(
        sizes: Sizes,
        [left, right]: [Layout; 2],
        choices: Choices,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let constraints = Constraints {
            copies_left: left.column_stride != 1,
            copies_right: !choices.is_prepacked,
            may_split_sums: true,
        };
        let blocking = Blocking::new(sizes, constraints, isa, threads);
        Self { blocking, left, right, choices }
    }

    /// Whether rows of the left operand are copied although they are contiguous.
    fn spreads_left(&self) -> bool {
        let Sizes { rows, columns, .. } = self.blocking.sizes;
        let is_reused = rows >= PANEL_ROWS && columns >= MIN_COLUMNS_TO_SPREAD;
        is_reused && self.left.column_stride == 1 && Strip::rows_collide(self.left.row_stride)
    }

    /// Whether it needs no output if its epilogue consumes the result.
    pub fn can_drop_result(&self) -> bool {
        self.temporary_len() == 0 && !dots::is_faster_for(self)
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        self.blocking.temporary_len()
    }

    /// Multiplies the left operand by the right one.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        left: Floats<'_>,
        right: Floats<'_>,
        output: Output<'_>,
    ) {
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
    pub left: Floats<'a>,
    pub right: Floats<'a>,
}

impl<'a> StridedOperands<'a> {
    pub fn left_matrix(&self, batch: usize) -> StoredMatrix<'a> {
        let Sizes { rows, depth, .. } = self.plan.blocking.sizes;
        self.plan.left.matrix(self.left, batch, [rows, depth])
    }

    pub fn right_matrix(&self, batch: usize) -> StoredMatrix<'a> {
        let Sizes { columns, depth, .. } = self.plan.blocking.sizes;
        self.plan.right.matrix(self.right, batch, [depth, columns])
    }

    fn prepacked_right(&self, isa: Isa, batch: usize) -> Option<Packed<'a>> {
        if !self.plan.choices.is_prepacked {
            return None;
        }
        let matrix = self.right_matrix(batch).as_f32()?;
        Some(Packed::new(isa, matrix.data, matrix.rows, matrix.columns))
    }
}

// SAFETY: the rows follow one another, and so do the results.
unsafe impl Operands for StridedOperands<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        let is_empty = steps.is_empty();
        match self.left_matrix(batch).block(rows, steps) {
            StoredMatrix::F32(matrix)
                if self.plan.spreads_left() && !is_empty && !isa.uses_bf16 =>
            {
                Strip::spread_out(matrix, scratch)
            }
            matrix => matrix.strip(isa, scratch),
        }
    }

    fn first_strip(&self, rows: Range<usize>) -> Range<usize> {
        // A copy of few rows stays in the L1 cache.
        let most_rows = if self.plan.spreads_left() { 2 * PANEL_ROWS } else { STRIP_ROWS };
        rows.start..rows.end.min(rows.start + most_rows)
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        match self.prepacked_right(isa, batch) {
            Some(packed) => packed.block(steps, columns),
            None => self.right_matrix(batch).block(steps, columns).pack(isa, scratch),
        }
    }

    fn left_region(&self, batch: usize, rows: Range<usize>, steps: Range<usize>) -> Region {
        self.left_matrix(batch).block(rows, steps).region()
    }

    fn right_region(
        &self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
    ) -> Region {
        match self.prepacked_right(isa, batch) {
            Some(packed) => Region::of_packed(packed.block(steps, columns)),
            None => self.right_matrix(batch).block(steps, columns).region(),
        }
    }

    fn row_offset(&self, batch: usize, row: usize) -> usize {
        let Sizes { rows, columns, .. } = self.plan.blocking.sizes;
        (batch * rows + row) * columns
    }
}

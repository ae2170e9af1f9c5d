//! The plain matmul: a batch of strided matrices of floats, with a dense row-major result.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. `gemm/mod.rs` defines the
//! other terms.

use std::ops::Range;

use bytemuck::Pod;

use super::blocking::{Blocking, Constraints};
use super::matrix::Matrix;
use super::operands::Operands;
use super::pack::{NarrowType, Packed, Strip, pack_narrow};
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
    fn matrix<'a, T>(
        &self,
        data: &'a [T],
        batch: usize,
        rows: usize,
        columns: usize,
    ) -> Matrix<'a, T> {
        let data = data.get(self.batches.offset(batch)..).unwrap_or_default();
        let Self { row_stride, column_stride, .. } = *self;
        Matrix { data, rows, columns, row_stride, column_stride }
    }
}

/// How the right operands are stored.
#[derive(Clone, Copy, Debug)]
pub enum RightStorage {
    /// As f32, with any strides.
    Floats,
    /// As [`Prepacked`](super::Prepacked). Their row and column strides are then ignored.
    Prepacked,
    /// In 16 bits, with contiguous rows or columns.
    Narrow(NarrowType),
}

/// The plan of a batch of matmuls.
#[derive(Clone, Debug)]
pub struct MatMul {
    pub(super) blocking: Blocking,
    pub(super) left: Layout,
    pub(super) right: Layout,
    /// The distance between the results of two matmuls of the batch.
    result_stride: usize,
    pub(super) right_storage: RightStorage,
}

impl MatMul {
    /// Plans the matmuls for `threads`.
    pub fn new(
        sizes: Sizes,
        [left, right]: [Layout; 2],
        right_storage: RightStorage,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let constraints = Constraints {
            copies_left: left.column_stride != 1,
            copies_right: !matches!(right_storage, RightStorage::Prepacked),
            may_split_sums: true,
        };
        let blocking = Blocking::new(sizes, constraints, isa, threads);
        Self { blocking, left, right, result_stride: sizes.rows * sizes.columns, right_storage }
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
        Self { blocking, left, right, result_stride, right_storage: RightStorage::Prepacked }
    }

    /// Whether the right operands are plain matrices of f32.
    pub(super) fn has_plain_right(&self) -> bool {
        matches!(self.right_storage, RightStorage::Floats)
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        self.blocking.temporary_len()
    }

    /// Multiplies the left operand by the right one, which is given as its bytes.
    pub fn run(&self, workers: &mut Workers<'_>, left: &[f32], right: &[u8], output: Output<'_>) {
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
    pub right: &'a [u8],
}

impl<'a> StridedOperands<'a> {
    pub fn left_matrix(&self, batch: usize) -> Matrix<'a> {
        let Sizes { rows, depth, .. } = self.plan.blocking.sizes;
        self.plan.left.matrix(self.left, batch, rows, depth)
    }

    /// `T` must be the type that the right operands are stored in.
    pub fn right_matrix<T: Pod>(&self, batch: usize) -> Matrix<'a, T> {
        let Sizes { columns, depth, .. } = self.plan.blocking.sizes;
        // An empty slice of bytes need not be aligned.
        let data = if self.right.is_empty() { &[] } else { bytemuck::cast_slice(self.right) };
        self.plan.right.matrix(data, batch, depth, columns)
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
        match self.plan.right_storage {
            RightStorage::Floats => {
                Packed::pack(isa, self.right_matrix(batch).block(steps, columns), scratch)
            }
            RightStorage::Prepacked => self.prepacked_right(isa, batch).block(steps, columns),
            RightStorage::Narrow(narrow_type) => pack_narrow(
                isa,
                narrow_type,
                self.right_matrix(batch).block(steps, columns),
                scratch,
            ),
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
        match self.plan.right_storage {
            RightStorage::Floats => {
                Region::of_matrix(self.right_matrix::<f32>(batch).block(steps, columns))
            }
            RightStorage::Prepacked => {
                Region::of_packed(self.prepacked_right(isa, batch).block(steps, columns))
            }
            RightStorage::Narrow(_) => {
                Region::of_matrix(self.right_matrix::<u16>(batch).block(steps, columns))
            }
        }
    }

    fn row_offset(&self, batch: usize, row: usize) -> usize {
        batch * self.plan.result_stride + row * self.plan.blocking.sizes.columns
    }
}

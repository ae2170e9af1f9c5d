//! Matmuls that leave out work whose result is zero, or is not needed.
//!
//! Padded tokens cause both. Their rows are not needed in the forward pass. In the backward pass their
//! gradients are zero, which gives zero rows in an input's gradient and zero steps in a weight's.
//!
//! Each run lists the *live* rows or steps, and then multiplies only those.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms.

use std::ops::Range;

use super::blocking::{Blocking, STRIP_ROWS};
use super::matmul::StridedOperands;
use super::matrix::Matrix;
use super::operands::Operands;
use super::pack::{Packed, StoredMatrix, Strip};
use super::prefetch::Region;
use super::{Addend, MatMul, Output, Sizes};
use crate::{Floats, Isa, Workers};

/// Which work a matmul may leave out.
#[derive(Clone, Copy)]
pub enum Skip<'a> {
    /// Rows of the left operand whose flag is zero count as zeros.
    DeadRows(&'a [u8]),
    /// Rows of the left operand that hold only zeros.
    ZeroRows,
    /// Steps of the sum in which one operand holds only zeros. The left one must be transposed.
    ZeroSteps,
}

/// Whether a contiguous row of `matrix` holds only zeros, of either sign. It must not be empty.
fn is_zero(matrix: StoredMatrix<'_>, row: usize) -> bool {
    match matrix {
        StoredMatrix::F32(matrix) => has_only_signs(matrix.row(row), f32::to_bits),
        StoredMatrix::Narrow(_, matrix) => {
            has_only_signs(matrix.row(row), |bits| u32::from(bits) << 16)
        }
    }
}

/// Whether none of the `values` has any bit but the highest.
pub(super) fn has_only_signs<T: Copy>(values: &[T], to_bits: impl Fn(T) -> u32) -> bool {
    // An ordinary row ends the search at its first element, and so costs next to nothing.
    if to_bits(values[0]) << 1 != 0 {
        return false;
    }
    values.chunks(64).all(|chunk| {
        // With no early exit, this loop is vectorised.
        let mut any_bits = 0;
        for &value in chunk {
            any_bits |= to_bits(value);
        }
        any_bits << 1 == 0
    })
}

/// All positions along an axis in two ascending lists, each position in exactly one.
struct Partition<'a> {
    live: &'a [u32],
    dead: &'a [u32],
}

impl<'a> Partition<'a> {
    /// Sorts the positions below `list.len()`, using `list` as the memory.
    fn new(list: &'a mut [u32], is_live: &dyn Fn(usize) -> bool) -> Self {
        let len = u32::try_from(list.len()).expect("the positions must fit the list's type");
        let mut live_end = 0;
        let mut dead_start = list.len();
        for position in 0..len {
            if is_live(position as usize) {
                list[live_end] = position;
                live_end += 1;
            } else {
                dead_start -= 1;
                list[dead_start] = position;
            }
        }
        let (live, dead) = list.split_at_mut(live_end);
        dead.reverse();
        Self { live, dead }
    }
}

/// Each run of consecutive positions in `list`: `[2, 3, 7]` gives `2..4` and `7..8`.
fn consecutive_runs(list: &[u32]) -> impl Iterator<Item = Range<usize>> {
    let runs = list.chunk_by(|&position, &next| position + 1 == next);
    runs.map(|run| run[0] as usize..run[0] as usize + run.len())
}

impl MatMul {
    /// Whether [`run_sparse`](Self::run_sparse) can leave out rows.
    pub fn can_skip_rows(&self) -> bool {
        // Sums that are cut into parts need every row, and only those take temporary memory.
        self.can_list_positions() && self.left.column_stride == 1 && self.temporary_len() == 0
    }

    /// Whether [`run_sparse`](Self::run_sparse) can leave out steps of the sum.
    pub fn can_skip_steps(&self) -> bool {
        let steps_are_contiguous = self.left.row_stride == 1
            && self.right.column_stride == 1
            && !self.choices.is_prepacked;
        self.can_list_positions() && steps_are_contiguous
    }

    fn can_list_positions(&self) -> bool {
        let Sizes { batches, rows, columns, depth } = self.blocking.sizes;
        batches == 1 && rows.min(columns).min(depth) > 0 && rows.max(depth) <= u32::MAX as usize
    }

    /// Like [`run`](Self::run), without the work that `skip` names. `list` is temporary memory with
    /// one element for each row, or for each step.
    pub fn run_sparse(
        &self,
        workers: &mut Workers<'_>,
        left: Floats<'_>,
        right: Floats<'_>,
        skip: Skip<'_>,
        list: &mut [u32],
        output: Output<'_>,
    ) {
        let all = StridedOperands { plan: self, left, right };
        let left = all.left_matrix(0);
        let is_live = |position: usize| match skip {
            Skip::DeadRows(flags) => flags[position] != 0,
            Skip::ZeroRows => !is_zero(left, position),
            Skip::ZeroSteps => {
                !is_zero(left.transposed(), position) && !is_zero(all.right_matrix(0), position)
            }
        };
        if !matches!(skip, Skip::ZeroSteps) {
            return run_live_rows(workers, &self.blocking, &all, &is_live, list, output);
        }

        let Partition { live, dead } = Partition::new(list, &is_live);
        if dead.is_empty() {
            return self.blocking.run(workers, &all, output);
        }
        let blocking = self.blocking.with_depth(live.len());
        blocking.run(workers, &ListedSteps { all, list: live }, output);
    }
}

/// Runs a matmul in which the rows that are not live count as zeros. `list` has an element for each row.
pub(super) fn run_live_rows(
    workers: &mut Workers<'_>,
    blocking: &Blocking,
    all: &dyn Operands,
    is_live: &dyn Fn(usize) -> bool,
    list: &mut [u32],
    mut output: Output<'_>,
) {
    let Partition { live, dead } = Partition::new(list, is_live);
    if dead.is_empty() {
        return blocking.run(workers, all, output);
    }

    assert!(blocking.temporary_len() == 0, "rows cannot be skipped in sums that have parts");
    blocking.with_rows(live.len()).run(workers, &ListedRows { all, list: live }, output.reborrow());
    // The dead rows still need their addend and the epilogue, which a matmul of no steps gives.
    if !matches!(output.addend, Addend::Output) || !output.epilogue.is_empty() {
        let blocking = blocking.with_rows(dead.len()).with_depth(0);
        blocking.run(workers, &ListedRows { all, list: dead }, output);
    }
}

/// A matmul of only the listed rows. Row `i` here is row `list[i]` of `all`.
struct ListedRows<'a> {
    all: &'a dyn Operands,
    list: &'a [u32],
}

impl ListedRows<'_> {
    /// The rows of `all` for one strip, which never spans a gap in the list.
    fn original_rows(&self, strip: Range<usize>) -> Range<usize> {
        let first = self.list.get(strip.start).map_or(0, |&row| row as usize);
        first..first + strip.len()
    }
}

// SAFETY: a `Partition` lists each row once, and the rows of `all` do not overlap.
unsafe impl Operands for ListedRows<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        self.all.left(isa, batch, self.original_rows(rows), steps, scratch)
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        self.all.right(isa, batch, steps, columns, scratch)
    }

    /// A strip ends at a gap, so that its rows can be read in place.
    fn first_strip(&self, rows: Range<usize>) -> Range<usize> {
        let candidates = &self.list[rows.start..rows.end.min(rows.start + STRIP_ROWS)];
        let len = consecutive_runs(candidates).next().map_or(0, |run| run.len());
        rows.start..rows.start + len
    }

    fn left_region(&self, batch: usize, rows: Range<usize>, steps: Range<usize>) -> Region {
        self.all.left_region(batch, self.original_rows(rows), steps)
    }

    fn right_region(
        &self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
    ) -> Region {
        self.all.right_region(isa, batch, steps, columns)
    }

    fn row_offset(&self, batch: usize, row: usize) -> usize {
        self.all.row_offset(batch, self.list[row] as usize)
    }
}

/// A matmul that sums over only the listed steps. Step `i` here is step `list[i]` of `all`.
struct ListedSteps<'a> {
    all: StridedOperands<'a>,
    list: &'a [u32],
}

impl ListedSteps<'_> {
    /// The steps of `all` to prefetch: these with the gaps between them, or none if most are gaps.
    fn steps_to_prefetch(&self, steps: Range<usize>) -> Range<usize> {
        let listed = &self.list[steps];
        match *listed {
            [first, .., last] if ((last - first) as usize) < 2 * listed.len() => {
                first as usize..last as usize + 1
            }
            _ => 0..0,
        }
    }
}

// SAFETY: the rows are those of `all`.
unsafe impl Operands for ListedSteps<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        let matrix = self.all.left_matrix(batch);
        let listed = &self.list[steps];
        if let Some(matrix) = matrix.as_f32() {
            let mut pieces = consecutive_runs(listed).map(|run| matrix.block(rows.clone(), run));
            return Strip::transposed(isa, &mut pieces, rows.len(), listed.len(), scratch);
        }
        let (widened, scratch) = scratch.split_at_mut(listed.len() * rows.len());
        let mut steps_done = 0;
        for run in consecutive_runs(listed) {
            let piece = matrix.block(rows.clone(), run.clone()).transposed();
            piece.widened(isa, &mut widened[steps_done * rows.len()..]);
            steps_done += run.len();
        }
        Strip::new(isa, Matrix::row_major(widened, listed.len(), rows.len()).transposed(), scratch)
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        let matrix = self.all.right_matrix(batch);
        let listed = &self.list[steps];
        let mut rows_done = 0;
        for run in consecutive_runs(listed) {
            let piece = matrix.block(run.clone(), columns.clone());
            piece.pack_rows_into(isa, rows_done, listed.len(), scratch);
            rows_done += run.len();
        }
        Packed::new(isa, scratch, listed.len(), columns.len())
    }

    fn left_region(&self, batch: usize, rows: Range<usize>, steps: Range<usize>) -> Region {
        self.all.left_region(batch, rows, self.steps_to_prefetch(steps))
    }

    fn right_region(
        &self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
    ) -> Region {
        self.all.right_region(isa, batch, self.steps_to_prefetch(steps), columns)
    }

    fn row_offset(&self, batch: usize, row: usize) -> usize {
        self.all.row_offset(batch, row)
    }
}

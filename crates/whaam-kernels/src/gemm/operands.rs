//! The trait through which a matmul's tasks find their operands and their place in the result.
//!
//! Tasks call it once for a block, a strip or a panel, and never for an element. So it is used as
//! `dyn Operands`, and the loops of a task are compiled only once.
//!
//! A *task* is one thread's rectangle of the result. A *step* is one term of each sum. `gemm/mod.rs`
//! defines blocks, strips and panels.

use std::ops::Range;

use super::blocking::STRIP_ROWS;
use super::pack::{Packed, Strip};
use super::prefetch::Region;
use crate::Isa;

/// Where the operands and the result of a batch of matmuls are.
///
/// # Safety
///
/// Tasks write the rows at [`row_offset`](Self::row_offset) at the same time, so no two of those
/// may overlap.
pub(crate) unsafe trait Operands: Sync {
    /// These rows and steps of the left operand, in `scratch` if they must be copied.
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s>;

    /// These steps and columns of the right operand, in `scratch` if they must be packed.
    fn right<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s>;

    /// The most of `rows`, from their start, that [`left`](Self::left) can take at once.
    fn first_strip(&self, rows: Range<usize>) -> Range<usize> {
        rows.start..rows.end.min(rows.start + STRIP_ROWS)
    }

    /// The memory that [`left`](Self::left) would read, if it is worth prefetching.
    fn left_region(&self, _batch: usize, _rows: Range<usize>, _steps: Range<usize>) -> Region {
        Region::default()
    }

    /// The memory that [`right`](Self::right) would read, if it is worth prefetching.
    fn right_region(
        &self,
        _isa: Isa,
        _batch: usize,
        _steps: Range<usize>,
        _columns: Range<usize>,
    ) -> Region {
        Region::default()
    }

    /// Where a row of the result starts in the output.
    fn row_offset(&self, batch: usize, row: usize) -> usize;

    /// Fills `offsets` with the offsets of the rows from `first_row` on, at `column`. This saves a
    /// virtual call for each row, and is not meant to be overridden.
    fn row_offsets(&self, batch: usize, first_row: usize, column: usize, offsets: &mut [usize]) {
        for (index, offset) in offsets.iter_mut().enumerate() {
            *offset = self.row_offset(batch, first_row + index) + column;
        }
    }

    /// Where the columns of one matmul of the batch start in a bias.
    fn bias_offset(&self, _batch: usize) -> usize {
        0
    }
}

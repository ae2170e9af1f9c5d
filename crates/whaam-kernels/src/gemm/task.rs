//! Runs one task of a matmul: a rectangle of the result, on one thread.
//!
//! ```text
//! for each block of steps:           pack the right operand, which then stays in the L2 cache
//!     for each strip of rows:        copy the left operand, if it cannot be read in place
//!         for each panel of 6 rows:  run the micro-kernel, and after the last block the epilogue
//! ```
//!
//! The first block starts from the addend, and the others add to the output. All copies go to the
//! worker's own scratch memory, so tasks share nothing but their inputs and never wait for each other.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. A *block* is some steps of
//! the right operand, a *strip* is some rows of the left one, and a *panel* is up to six of those.
//! `gemm/mod.rs` has their sizes.

use std::ops::Range;

use super::blocking::{BLOCK_DEPTH, BLOCK_LEN, STRIP_ROWS};
use super::epilogue::{self, Epilogue};
use super::microkernel::{PANEL_ROWS, Panel, PanelRow, RowAddend};
use super::operands::Operands;
use super::pack::{Packed, Strip};
use super::prefetch::{PrefetchList, PrefetchQueue, TensorMemory};
use super::{Addend, bf16};
use crate::shape::{chunks_of, part_range};
use crate::{Disjoint, Isa, SCRATCH_LEN};

/// The next block is prefetched during this many last rows, and so shares the cache only briefly.
const PREFETCHING_ROWS: usize = 2 * STRIP_ROWS;
/// A shorter sum has no time to hide prefetches in, and the processor's own do better.
const MIN_PREFETCHING_DEPTH: usize = 16;

/// The most floats of a result that a worker keeps to itself while it sums them up.
const SUMS_LEN: usize = 144 * 1024;

/// A worker's scratch memory, split by use.
struct Scratch<'a> {
    block: &'a mut [f32],
    strip: &'a mut [f32],
    epilogue: &'a mut [f32],
    /// For a result that is not stored.
    sums: &'a mut [f32],
    bf16_block: &'a mut [f32],
    bf16_strip: &'a mut [f32],
}

impl<'a> Scratch<'a> {
    /// Enough for a strip that is first gathered from an image and then transposed.
    const STRIP_LEN: usize = 3 * STRIP_ROWS * BLOCK_DEPTH;
    /// Half a block, and some more because an odd depth is rounded up.
    const BF16_BLOCK_LEN: usize = BLOCK_LEN * 9 / 16;
    const BF16_STRIP_LEN: usize = STRIP_ROWS * BLOCK_DEPTH;

    fn new(scratch: &'a mut [f32]) -> Self {
        const {
            let floats = BLOCK_LEN + Self::STRIP_LEN + epilogue::SCRATCH_LEN + SUMS_LEN;
            assert!(floats + Self::BF16_BLOCK_LEN + Self::BF16_STRIP_LEN <= SCRATCH_LEN);
        }
        let (block, rest) = scratch.split_at_mut(BLOCK_LEN);
        let (strip, rest) = rest.split_at_mut(Self::STRIP_LEN);
        let (epilogue, rest) = rest.split_at_mut(epilogue::SCRATCH_LEN);
        let (sums, rest) = rest.split_at_mut(SUMS_LEN);
        let (bf16_block, bf16_strip) = rest.split_at_mut(Self::BF16_BLOCK_LEN);
        Self { block, strip, epilogue, sums, bf16_block, bf16_strip }
    }
}

/// A rectangle of one matmul's result, and the steps of its sums.
#[derive(Clone)]
pub(super) struct Task<'a> {
    pub isa: Isa,
    pub operands: &'a dyn Operands,
    pub out: &'a Disjoint<'a, f32>,
    pub epilogue: &'a Epilogue<'a>,
    /// What the epilogue touches at the result's offsets.
    pub epilogue_tensors: &'a [TensorMemory],
    pub addend: Addend<'a>,
    /// Where the result for this part of the sums starts in `out`.
    pub part_offset: usize,
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub steps: Range<usize>,
    /// The most steps in one block.
    pub block_depth: usize,
}

/// The block that the worker is likely to start on after the current one.
struct NextBlock<'a> {
    task: &'a Task<'a>,
    steps: Range<usize>,
}

/// What all panels share while they pass one block of the right operand.
struct Block<'a> {
    right: Packed<'a>,
    /// A bias here starts at the task's first column.
    addend: Addend<'a>,
    is_bf16: bool,
    runs_epilogue: bool,
    /// What is still to be prefetched of the next strip of the left operand.
    next_strip: PrefetchQueue,
    /// What is still to be prefetched of the next block.
    next_block: PrefetchQueue,
}

impl Task<'_> {
    /// Empty sums still take one block, which writes the addend and runs the epilogue.
    fn block_count(&self) -> usize {
        self.steps.len().div_ceil(self.block_depth).max(1)
    }

    fn block_steps(&self, index: usize) -> Range<usize> {
        // Blocks hold whole pairs of steps, which is how bf16 is multiplied.
        let pairs = part_range(index, self.block_count(), self.steps.len().div_ceil(2));
        self.steps.start + 2 * pairs.start..self.steps.end.min(self.steps.start + 2 * pairs.end)
    }

    /// Whether the sums go to the output. A result that only the epilogue reads stays in scratch
    /// memory if that is faster, or if there is no output.
    fn is_stored(&self) -> bool {
        let is_consumed = self.epilogue.consumes_result() && !matches!(self.addend, Addend::Output);
        !(is_consumed && (self.block_count() == 1 || self.out.len() == 0))
    }

    /// Where this part of the sums lies in the output.
    fn out_memory(&self) -> TensorMemory {
        TensorMemory::at(self.out.as_ptr().wrapping_add(self.part_offset))
    }

    fn strip_from(&self, first_row: usize) -> Range<usize> {
        self.operands.first_strip(first_row..self.rows.end)
    }

    /// Runs this task, and towards its end prefetches the start of `next_task`.
    ///
    /// # Safety
    ///
    /// Nothing else may use this rectangle meanwhile, in the output or in the epilogue's tensors.
    pub unsafe fn run(&self, next_task: Option<&Self>, scratch: &mut [f32]) {
        let block_count = self.block_count();
        let most_rows = SUMS_LEN / self.columns.len() / PANEL_ROWS * PANEL_ROWS;
        if !self.is_stored() && block_count > 1 && self.rows.len() > most_rows {
            let slab_rows = self.rows.len().div_ceil(self.rows.len().div_ceil(most_rows));
            for rows in chunks_of(self.rows.clone(), slab_rows.next_multiple_of(PANEL_ROWS)) {
                // SAFETY: this is a part of the caller's rectangle.
                unsafe { Self { rows, ..self.clone() }.run(next_task, scratch) };
            }
            return;
        }

        let mut scratch = Scratch::new(scratch);
        for index in 0..block_count {
            let next = if index + 1 < block_count {
                Some(NextBlock { task: self, steps: self.block_steps(index + 1) })
            } else {
                next_task.map(|task| NextBlock { task, steps: task.block_steps(0) })
            };
            // SAFETY: the caller has the rectangle to itself.
            unsafe { self.run_block(index, next, &mut scratch) };
        }
    }

    /// Packs block number `index` of the right operand, and passes all rows by it.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn run_block(
        &self,
        index: usize,
        next: Option<NextBlock<'_>>,
        scratch: &mut Scratch<'_>,
    ) {
        let Self { isa, operands, batch, .. } = *self;
        let width = self.columns.len();
        let steps = self.block_steps(index);

        let mut right =
            operands.right(isa, batch, steps.clone(), self.columns.clone(), scratch.block);
        let is_bf16 = isa.uses_bf16 && !steps.is_empty();
        if is_bf16 {
            right = bf16::pair_right(isa, right, scratch.bf16_block);
        }

        let addend = if index == 0 { self.addend_from_first_column() } else { Addend::Output };
        let runs_epilogue = index + 1 == self.block_count() && !self.epilogue.is_empty();
        let mut block = Block {
            right,
            addend,
            is_bf16,
            runs_epilogue,
            next_strip: PrefetchQueue::default(),
            next_block: PrefetchQueue::default(),
        };

        let mut unqueued_block = next.as_ref();
        let mut rows = self.strip_from(self.rows.start);
        while !rows.is_empty() {
            let next_rows = self.strip_from(rows.end);
            let next_strip =
                match &next {
                    Some(NextBlock { task, steps }) if next_rows.is_empty() => operands
                        .left_region(task.batch, task.strip_from(task.rows.start), steps.clone()),
                    _ => operands.left_region(batch, next_rows.clone(), steps.clone()),
                };
            block.next_strip = PrefetchQueue::new(next_strip, width, rows.len());

            let rows_left = self.rows.end - rows.start;
            if rows_left <= PREFETCHING_ROWS
                && let Some(NextBlock { task, steps }) = unqueued_block.take()
            {
                let region =
                    operands.right_region(isa, task.batch, steps.clone(), task.columns.clone());
                block.next_block = PrefetchQueue::new(region, width, rows_left);
            }

            let mut strip = operands.left(isa, batch, rows.clone(), steps.clone(), scratch.strip);
            if is_bf16 && !strip.is_paired {
                strip = bf16::pair_left(isa, strip, scratch.bf16_strip);
            }
            // SAFETY: the caller has the rectangle to itself.
            unsafe {
                self.run_strip(strip, rows.start, &mut block, scratch.sums, scratch.epilogue)
            };
            rows = next_rows;
        }
    }

    fn addend_from_first_column(&self) -> Addend<'_> {
        match self.addend {
            Addend::Bias(bias) => {
                Addend::Bias(&bias[self.operands.bias_offset(self.batch) + self.columns.start..])
            }
            other => other,
        }
    }

    /// Multiplies `strip`, which starts at `first_row`, by `block`.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn run_strip(
        &self,
        strip: Strip<'_>,
        first_row: usize,
        block: &mut Block<'_>,
        sums: &mut [f32],
        epilogue_scratch: &mut [f32],
    ) {
        let width = self.columns.len();
        let is_stored = self.is_stored();
        let sums = Disjoint::new(sums);
        let mut prefetches = PrefetchList::default();
        for index in 0..strip.panel_count() {
            let left = strip.panel(index);
            let offsets = &mut [0; PANEL_ROWS][..left.rows];
            let panel_row = first_row + index * PANEL_ROWS;
            self.operands.row_offsets(self.batch, panel_row, self.columns.start, offsets);
            if strip.depth >= MIN_PREFETCHING_DEPTH {
                self.list_prefetches(offsets, is_stored, block, &mut prefetches);
            }
            // After a single block each panel is finished, so all can take the same memory.
            let first_sum_row =
                if self.block_count() == 1 { 0 } else { panel_row - self.rows.start };

            // SAFETY: rows do not overlap, and these columns of them are this task's. The panel takes
            // each row once, and has ended before the epilogue takes them again.
            let result_from = |row: usize, len: usize| unsafe {
                if is_stored {
                    self.out.part(self.part_offset + offsets[row], len)
                } else {
                    sums.part((first_sum_row + row) * width, len)
                }
            };
            let panel = Panel::new(self.isa, left, block.right, prefetches.streams(), |row| {
                let addend = match block.addend {
                    Addend::Zero => RowAddend::Zero,
                    Addend::Output => RowAddend::Output,
                    Addend::Tensor(tensor) => RowAddend::Row(&tensor[offsets[row]..]),
                    Addend::Bias(bias) => RowAddend::Row(bias),
                };
                PanelRow { out: result_from(row, width), addend }
            });
            if block.is_bf16 {
                bf16::multiply(&panel);
            } else {
                panel.multiply();
            }

            if block.runs_epilogue {
                // Rows that follow one another in memory go through the epilogue together.
                let mut row = 0;
                for adjacent in offsets.chunk_by(|&offset, &next| offset + width == next) {
                    let values = result_from(row, adjacent.len() * width);
                    // SAFETY: these offsets are in this task's rectangle.
                    unsafe { self.epilogue.apply(self.isa, adjacent[0], values, epilogue_scratch) };
                    row += adjacent.len();
                }
            }
        }
    }

    /// Lists what the panel with rows at `offsets` is to prefetch while it multiplies: first what it
    /// will touch at its end, and then its share of the operands that come next.
    #[inline(always)]
    fn list_prefetches(
        &self,
        offsets: &[usize],
        is_stored: bool,
        block: &mut Block<'_>,
        list: &mut PrefetchList,
    ) {
        list.clear();
        if is_stored {
            list.add_rows(self.out_memory(), offsets);
        }
        if let Addend::Tensor(tensor) = block.addend {
            list.add_rows(TensorMemory::at(tensor.as_ptr()), offsets);
        }
        if block.runs_epilogue {
            for &tensor in self.epilogue_tensors {
                list.add_rows(tensor, offsets);
            }
        }

        // A tile issues at most one prefetch for every four steps.
        let limit = block.right.rows / 4;
        block.next_strip.move_share_to(list, limit);
        block.next_block.move_share_to(list, limit);
    }
}

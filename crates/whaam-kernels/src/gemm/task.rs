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
use super::prefetch::{PrefetchList, PrefetchQueue};
use super::{Addend, bf16};
use crate::shape::part_range;
use crate::{Disjoint, Isa, SCRATCH_LEN};

/// The next block is prefetched during this many last rows, and so shares the cache only briefly.
const PREFETCHING_ROWS: usize = 2 * STRIP_ROWS;
/// A shorter sum has no time to hide prefetches in, and the processor's own do better.
const MIN_PREFETCHING_DEPTH: usize = 16;

/// A worker's scratch memory, split by use.
struct Scratch<'a> {
    block: &'a mut [f32],
    strip: &'a mut [f32],
    output: OutputScratch<'a>,
    bf16_block: &'a mut [f32],
    bf16_strip: &'a mut [f32],
}

struct OutputScratch<'a> {
    epilogue: &'a mut [f32],
    /// For one panel of a result that is not stored.
    panel: Disjoint<'a, f32>,
}

impl<'a> Scratch<'a> {
    /// Enough for a strip that is first gathered from an image and then transposed.
    const STRIP_LEN: usize = 3 * STRIP_ROWS * BLOCK_DEPTH;
    const PANEL_LEN: usize = PANEL_ROWS * 2048;
    /// Half a block, and some more because an odd depth is rounded up.
    const BF16_BLOCK_LEN: usize = BLOCK_LEN * 9 / 16;
    const BF16_STRIP_LEN: usize = STRIP_ROWS * BLOCK_DEPTH;

    fn new(scratch: &'a mut [f32]) -> Self {
        const {
            let floats = BLOCK_LEN + Self::STRIP_LEN + epilogue::SCRATCH_LEN + Self::PANEL_LEN;
            assert!(floats + Self::BF16_BLOCK_LEN + Self::BF16_STRIP_LEN <= SCRATCH_LEN);
        }
        let (block, rest) = scratch.split_at_mut(BLOCK_LEN);
        let (strip, rest) = rest.split_at_mut(Self::STRIP_LEN);
        let (epilogue, rest) = rest.split_at_mut(epilogue::SCRATCH_LEN);
        let (panel, rest) = rest.split_at_mut(Self::PANEL_LEN);
        let (bf16_block, bf16_strip) = rest.split_at_mut(Self::BF16_BLOCK_LEN);
        let output = OutputScratch { epilogue, panel: Disjoint::new(panel) };
        Self { block, strip, output, bf16_block, bf16_strip }
    }
}

/// A rectangle of one matmul's result, and the steps of its sums.
pub(super) struct Task<'a> {
    pub isa: Isa,
    pub operands: &'a dyn Operands,
    pub out: &'a Disjoint<'a, f32>,
    pub epilogue: &'a Epilogue<'a>,
    pub addend: Addend<'a>,
    /// Where the result for this part of the sums starts in `out`.
    pub part_offset: usize,
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub steps: Range<usize>,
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
    /// Whether the sums go to the output. If not, they go to scratch memory.
    is_stored: bool,
    /// How many bytes from the output the tensors lie that the epilogue is about to touch.
    epilogue_distances: &'a [usize],
    /// What is still to be prefetched of the next strip of the left operand.
    next_strip: PrefetchQueue,
    /// What is still to be prefetched of the next block.
    next_block: PrefetchQueue,
}

impl Task<'_> {
    /// Empty sums still take one block, which writes the addend and runs the epilogue.
    fn block_count(&self) -> usize {
        self.steps.len().div_ceil(BLOCK_DEPTH).max(1)
    }

    fn block_steps(&self, index: usize) -> Range<usize> {
        let steps = part_range(index, self.block_count(), self.steps.len());
        self.steps.start + steps.start..self.steps.start + steps.end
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
        let mut scratch = Scratch::new(scratch);
        let block_count = self.block_count();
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
        let distances = self.epilogue.distances_from(self.out);
        // A gradient that only its update reads stays in cache, and never travels to memory.
        let is_consumed = runs_epilogue
            && self.epilogue.consumes_result()
            && matches!(addend, Addend::Zero)
            && PANEL_ROWS * width <= Scratch::PANEL_LEN;
        let mut block = Block {
            right,
            addend,
            is_bf16,
            runs_epilogue,
            is_stored: !is_consumed,
            epilogue_distances: if runs_epilogue { &distances } else { &[] },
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
            if is_bf16 {
                strip = bf16::pair_left(isa, strip, scratch.bf16_strip);
            }
            // SAFETY: the caller has the rectangle to itself.
            unsafe { self.run_strip(strip, rows.start, &mut block, &mut scratch.output) };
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
        scratch: &mut OutputScratch<'_>,
    ) {
        let width = self.columns.len();
        let is_stored = block.is_stored;
        let mut prefetches = PrefetchList::default();
        for index in 0..strip.panel_count() {
            let left = strip.panel(index);
            let offsets = &mut [0; PANEL_ROWS][..left.rows];
            let panel_row = first_row + index * PANEL_ROWS;
            self.operands.row_offsets(self.batch, panel_row, self.columns.start, offsets);
            if strip.depth >= MIN_PREFETCHING_DEPTH {
                self.list_prefetches(offsets, block, &mut prefetches);
            }

            // SAFETY: rows do not overlap, and these columns of them are this task's. The panel takes
            // each row once, and has ended before the epilogue takes them again.
            let result_from = |row: usize, len: usize| unsafe {
                if is_stored {
                    self.out.part(self.part_offset + offsets[row], len)
                } else {
                    scratch.panel.part(row * width, len)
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
                    unsafe { self.epilogue.apply(self.isa, adjacent[0], values, scratch.epilogue) };
                    row += adjacent.len();
                }
            }
        }
    }

    /// Lists what the panel with rows at `offsets` is to prefetch while it multiplies: first what it
    /// will touch at its end, and then its share of the operands that come next.
    #[inline(always)]
    fn list_prefetches(&self, offsets: &[usize], block: &mut Block<'_>, list: &mut PrefetchList) {
        let out = self.out.as_ptr().wrapping_add(self.part_offset).addr();
        list.clear();
        if block.is_stored {
            list.add_rows(out, offsets);
        }
        if let Addend::Tensor(tensor) = block.addend {
            list.add_rows(tensor.as_ptr().addr(), offsets);
        }
        for &distance in block.epilogue_distances {
            list.add_rows(out.wrapping_add(distance), offsets);
        }

        // A tile issues at most one prefetch for every four steps.
        let limit = block.right.rows / 4;
        block.next_strip.move_share_to(list, limit);
        block.next_block.move_share_to(list, limit);
    }
}

//! One task of a product, cut into blocks that fit the caches.
//!
//! A task packs one block of the right operand into its own scratch memory, where it stays in the
//! second-level cache while rows of the left operand stream past. Tasks share nothing but inputs.

use std::ops::Range;

use super::ahead::{Ahead, Backlog};
use super::blocked::{BLOCK_DEPTH, BLOCK_LEN, Operands, STRIP_ROWS};
use super::pack::{Packed, Strip};
use super::tile::{Panel, ROWS, Start};
use super::{Addend, bf16};
use crate::gemm::epilogue::{self, Epilogue};
use crate::{Disjoint, Isa, SCRATCH_LEN};

/// Room for a strip that is first gathered and then transposed.
const STRIP_LEN: usize = 3 * STRIP_ROWS * BLOCK_DEPTH;
const PAIRED_BLOCK_LEN: usize = BLOCK_LEN * 9 / 16;
const PAIRED_STRIP_LEN: usize = STRIP_ROWS * BLOCK_DEPTH;
/// Room for the epilogue, and for one panel of a result that is not stored.
const FINISH_LEN: usize = epilogue::SCRATCH + ROWS * 2048;
const _: () = assert!(
    BLOCK_LEN + STRIP_LEN + FINISH_LEN + PAIRED_BLOCK_LEN + PAIRED_STRIP_LEN <= SCRATCH_LEN
);

/// The next block is fetched during this many last rows, and so shares the cache only briefly.
const FETCHING_ROWS: usize = 2 * STRIP_ROWS;
/// A shorter sum has no time to hide fetches in, and the processor's own do better.
const FETCHING_DEPTH: usize = 16;

/// A rectangle of the output that no other task touches.
pub(super) struct Task<'t, O> {
    pub isa: Isa,
    pub operands: &'t O,
    pub out: &'t Disjoint<'t, f32>,
    pub epilogue: &'t Epilogue<'t>,
    pub addend: Addend<'t>,
    /// Where the whole result starts in `out`.
    pub base: usize,
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
}

/// What one pass over some rows of a task reads and does.
struct Pass<'p> {
    right: Packed<'p>,
    depth: usize,
    addend: Addend<'p>,
    is_paired: bool,
    finishes: bool,
    /// How far from the output, in bytes, the tensors lie that the epilogue touches.
    beside_output: &'p [usize],
    /// The next strip of the left operand, and the next block of the right.
    backlogs: [Backlog; 2],
}

impl<O: Operands> Task<'_, O> {
    fn block_count(&self) -> usize {
        self.depth.len().div_ceil(BLOCK_DEPTH).max(1)
    }

    fn steps(&self, block: usize) -> Range<usize> {
        let edge = |block: usize| self.depth.start + self.depth.len() * block / self.block_count();
        edge(block)..edge(block + 1)
    }

    fn strip_at(&self, first: usize) -> Range<usize> {
        first..self.operands.strip_end(first, self.rows.end)
    }

    /// Runs this task, and fetches the start of the one that is likely to follow.
    pub fn run(&self, follower: Option<&Self>, scratch: &mut [f32]) {
        let Self { isa, operands, batch, addend, ref columns, .. } = *self;
        let (block_room, scratch) = scratch.split_at_mut(BLOCK_LEN);
        let (strip_room, scratch) = scratch.split_at_mut(STRIP_LEN);
        let (epilogue_room, scratch) = scratch.split_at_mut(FINISH_LEN);
        let (paired_block, paired_strip) = scratch.split_at_mut(PAIRED_BLOCK_LEN);
        let (blocks, distances) = (self.block_count(), self.epilogue.distances(self.out));
        for block in 0..blocks {
            let steps = self.steps(block);
            let later =
                if block + 1 < blocks { Some((self, block + 1)) } else { follower.zip(Some(0)) };
            let mut next_block = later.map(|(task, block)| {
                operands.right_source(isa, task.batch, task.steps(block), task.columns.clone())
            });
            let mut pass = Pass {
                right: operands.right(isa, batch, steps.clone(), columns.clone(), block_room),
                depth: steps.len(),
                addend: if block == 0 { addend } else { Addend::Output },
                is_paired: isa.uses_bf16 && !steps.is_empty(),
                finishes: block + 1 == blocks && !self.epilogue.is_empty(),
                beside_output: if block + 1 == blocks { &distances } else { &[] },
                backlogs: Default::default(),
            };
            if pass.is_paired {
                let sizes = [steps.len(), columns.len()];
                pass.right = bf16::pair_right(isa, pass.right, sizes, paired_block);
                pass.depth = steps.len().div_ceil(2);
            }
            let mut rows = self.strip_at(self.rows.start);
            while !rows.is_empty() {
                let (next, rows_left) = (self.strip_at(rows.end), self.rows.end - rows.start);
                let next_strip = match later.filter(|_| next.is_empty()) {
                    Some((task, block)) => operands.left_source(
                        task.batch,
                        task.strip_at(task.rows.start),
                        task.steps(block),
                    ),
                    None => operands.left_source(batch, next.clone(), steps.clone()),
                };
                pass.backlogs[0] =
                    Backlog::new(next_strip, columns.len(), rows.len().div_ceil(ROWS));
                if let Some(runs) = next_block.take_if(|_| rows_left <= FETCHING_ROWS) {
                    pass.backlogs[1] = Backlog::new(runs, columns.len(), rows_left.div_ceil(ROWS));
                }
                let mut strip = operands.left(isa, batch, rows.clone(), steps.clone(), strip_room);
                if pass.is_paired {
                    strip = bf16::pair_left(isa, strip, [rows.len(), steps.len()], paired_strip);
                }
                self.multiply(strip, rows, &mut pass, epilogue_room);
                rows = next;
            }
        }
    }

    /// Lists what the rows at `offsets` and later work will touch.
    #[inline(always)]
    fn look_ahead(
        &self,
        offsets: &[usize],
        is_stored: bool,
        pass: &mut Pass<'_>,
        ahead: &mut Ahead,
    ) {
        let out = self.out.start().wrapping_add(self.base).addr();
        let addend = if let Addend::Tensor(tensor) = pass.addend {
            Some(tensor.as_ptr().addr())
        } else {
            None
        };
        let beside = pass.beside_output.iter().map(|&distance| out.wrapping_add(distance));
        ahead.clear();
        is_stored.then_some(out).into_iter().chain(addend).chain(beside).for_each(|start| {
            offsets.iter().for_each(|offset| ahead.add_row(start + offset * size_of::<f32>()));
        });
        pass.backlogs.iter_mut().for_each(|own| own.hand_to(ahead, pass.depth / 4));
    }

    fn multiply(
        &self,
        strip: Strip<'_>,
        rows: Range<usize>,
        pass: &mut Pass<'_>,
        scratch: &mut [f32],
    ) {
        let (isa, width, mut ahead) = (self.isa, self.columns.len(), Ahead::default());
        let (scratch, unstored) = scratch.split_at_mut(epilogue::SCRATCH);
        // A gradient that only its update reads stays in cache, and never travels to memory.
        let is_stored = !(pass.finishes
            && self.epilogue.consumes()
            && matches!(pass.addend, Addend::Zero)
            && ROWS * width <= unstored.len());
        let unstored = Disjoint::new(unstored);
        for (index, first) in rows.clone().step_by(ROWS).enumerate() {
            let (count, mut offsets) = (ROWS.min(rows.end - first), [0; ROWS]);
            for (offset, row) in offsets[..count].iter_mut().zip(first..) {
                *offset = self.operands.row_offset(self.batch, row) + self.columns.start;
            }
            if pass.depth >= FETCHING_DEPTH {
                self.look_ahead(&offsets[..count], is_stored, pass, &mut ahead);
            }
            // SAFETY: rows do not overlap, and these columns of them are this task's. The panel has
            // ended before the epilogue takes them again.
            let result = |row: usize, len: usize| unsafe {
                match is_stored {
                    true => self.out.part(self.base + offsets[row], len),
                    false => unstored.part(row * width, len),
                }
            };
            let target = |row: usize| {
                let start = match pass.addend {
                    Addend::Zero => Start::Zero,
                    Addend::Output => Start::Output,
                    Addend::Tensor(tensor) => Start::Row(&tensor[offsets[row]..]),
                    Addend::Bias(bias) => Start::Row(
                        &bias[self.operands.bias_offset(self.batch) + self.columns.start..],
                    ),
                };
                (result(row, width), start)
            };
            let operands = (strip.panel(index), pass.right);
            let panel =
                Panel::new(isa, operands, [count, pass.depth, width], target).fetching(&ahead);
            if pass.is_paired {
                bf16::multiply(isa, &panel)
            } else {
                panel.multiply(isa)
            }
            if pass.finishes {
                let mut row = 0;
                for run in offsets[..count].chunk_by(|&a, &b| a + width == b) {
                    // SAFETY: as above.
                    unsafe {
                        self.epilogue.apply(isa, run[0], result(row, run.len() * width), scratch)
                    };
                    row += run.len();
                }
            }
        }
    }
}

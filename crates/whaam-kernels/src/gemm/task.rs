//! One task of a product, cut into blocks that fit the caches.
//!
//! A task packs one block of the right operand into its own scratch memory, where it stays in the
//! second-level cache while rows of the left operand stream past. Tasks share nothing but inputs.

use std::ops::Range;

use super::blocked::{BLOCK_DEPTH, BLOCK_LEN, Operands, STRIP_ROWS};
use super::pack::{Packed, Strip};
use super::tile::{Panel, ROWS, Start};
use super::{Addend, bf16};
use crate::epilogue::{self, Epilogue};
use crate::{Disjoint, Isa, SCRATCH_LEN};

/// Room for a strip that is first gathered and then transposed.
const STRIP_LEN: usize = 3 * STRIP_ROWS * BLOCK_DEPTH;
const PAIRED_BLOCK_LEN: usize = BLOCK_LEN * 9 / 16;
const PAIRED_STRIP_LEN: usize = STRIP_ROWS * BLOCK_DEPTH;
const _: () = assert!(
    BLOCK_LEN + STRIP_LEN + epilogue::SCRATCH + PAIRED_BLOCK_LEN + PAIRED_STRIP_LEN <= SCRATCH_LEN
);

/// A rectangle of the output that no other task touches.
pub(super) struct Task<'t, O> {
    pub isa: Isa,
    pub operands: &'t O,
    pub out: &'t Disjoint<'t, f32>,
    pub epilogue: &'t Epilogue<'t>,
    /// Where the whole result starts in `out`.
    pub base: usize,
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// What one pass over some rows of a task reads and does.
struct Pass<'p> {
    right: Packed<'p>,
    depth: usize,
    addend: Addend<'p>,
    is_paired: bool,
    finishes: bool,
    /// See [`Panel::fetching`].
    beside_output: &'p [usize],
}

impl<O: Operands> Task<'_, O> {
    pub fn run(&self, depth: Range<usize>, addend: Addend<'_>, scratch: &mut [f32]) {
        let Self { isa, operands, batch, ref columns, .. } = *self;
        let (block_room, scratch) = scratch.split_at_mut(BLOCK_LEN);
        let (strip_room, scratch) = scratch.split_at_mut(STRIP_LEN);
        let (epilogue_room, scratch) = scratch.split_at_mut(epilogue::SCRATCH);
        let (paired_block, paired_strip) = scratch.split_at_mut(PAIRED_BLOCK_LEN);
        let blocks = depth.len().div_ceil(BLOCK_DEPTH).max(1);
        let edge = |block: usize| depth.start + depth.len() * block / blocks;
        let strip_at = |first: usize| first..operands.strip_end(first, self.rows.end);
        let distances = self.epilogue.distances(self.out);
        for block in 0..blocks {
            let steps = edge(block)..edge(block + 1);
            let mut pass = Pass {
                right: operands.right(isa, batch, steps.clone(), columns.clone(), block_room),
                depth: steps.len(),
                addend: if block == 0 { addend } else { Addend::Output },
                is_paired: isa.uses_bf16 && !steps.is_empty(),
                finishes: block + 1 == blocks && !self.epilogue.is_empty(),
                beside_output: if block + 1 == blocks { &distances } else { &[] },
            };
            if pass.is_paired {
                let sizes = [steps.len(), columns.len()];
                pass.right = bf16::pair_right(isa, pass.right, sizes, paired_block);
                pass.depth = steps.len().div_ceil(2);
            }
            let mut rows = strip_at(self.rows.start);
            while !rows.is_empty() {
                let next = strip_at(rows.end);
                let mut strip = operands.left(isa, batch, rows.clone(), steps.clone(), strip_room);
                if pass.is_paired {
                    strip = bf16::pair_left(isa, strip, [rows.len(), steps.len()], paired_strip);
                }
                self.multiply(strip, rows, &pass, epilogue_room);
                rows = next;
            }
        }
    }

    fn multiply(&self, strip: Strip<'_>, rows: Range<usize>, pass: &Pass<'_>, scratch: &mut [f32]) {
        let (isa, width) = (self.isa, self.columns.len());
        for (index, first) in rows.clone().step_by(ROWS).enumerate() {
            let (count, mut offsets) = (ROWS.min(rows.end - first), [0; ROWS]);
            let target = |row: usize| {
                let offset = self.operands.row_offset(self.batch, first + row) + self.columns.start;
                offsets[row] = offset;
                let start = match pass.addend {
                    Addend::Zero => Start::Zero,
                    Addend::Output => Start::Output,
                    Addend::Tensor(tensor) => Start::Row(&tensor[offset..]),
                    Addend::Bias(bias) => Start::Row(
                        &bias[self.operands.bias_offset(self.batch) + self.columns.start..],
                    ),
                };
                // SAFETY: rows do not overlap, and these columns of this one are this task's.
                (unsafe { self.out.part(self.base + offset, width) }, start)
            };
            let panel = Panel::new(
                isa,
                (strip.panel(index), pass.right),
                [count, pass.depth, width],
                target,
            )
            .fetching(pass.beside_output);
            if pass.is_paired {
                bf16::multiply(isa, &panel)
            } else {
                panel.multiply(isa)
            }
            if pass.finishes {
                for run in offsets[..count].chunk_by(|&a, &b| a + width == b) {
                    // SAFETY: as above.
                    unsafe {
                        self.epilogue.apply(
                            isa,
                            run[0],
                            self.out.part(run[0], run.len() * width),
                            scratch,
                        )
                    };
                }
            }
        }
    }
}

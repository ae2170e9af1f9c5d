//! The weight's gradient, which at each point is a sum over all tiles.
//!
//! - **By tiles.** The sums of a small weight fit a task's scratch memory. Each task takes one part of
//!   the batch, a chunk at a time, and the parts' gradients are added up at the end.
//! - **By blocks.** For a large weight, all threads transform a chunk of tiles. Each task then sums a
//!   block of the weight over it, and transforms that back at once.

use std::ops::Range;

use super::grid::Chunk;
use super::points::PointMatrices;
use super::tiles::Points;
use super::weight::points_to_taps;
use super::{Chunks, POINTS, Tiling, WINDOW_TAPS};
use crate::conv::cached::{CachedMatMul, register_tiles};
use crate::conv::lookahead::{Block, Lookahead};
use crate::gemm::epilogue::{self, Epilogue};
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::{Addend, Output};
use crate::parallel::MAX_PARTS;
use crate::reduce::sum_parts;
use crate::shape::{chunk_range, part_range};
use crate::simd::LINE_FLOATS;
use crate::{Disjoint, Floats, Isa, SCRATCH_LEN, Workers};

/// The most tiles in a chunk, in each schedule. A stride halves the second.
const CHUNK_BY_TILES: usize = 32;
const CHUNK_BY_BLOCKS: usize = 128;
/// The fewest tiles in a part, to pay for its own sums, and the fewest parts that are worth sharing out.
const MIN_PART_TILES: usize = 128;
const MIN_PARTS: usize = 4;
/// The output channels in a block. The update of the weight is slow on shorter rows.
const BLOCK_COLUMNS: usize = 128;
/// The fewest blocks that a weight must make for them to have two lines of input channels, and not one.
const MIN_TALL_BLOCKS: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Schedule {
    ByTiles { parts: usize },
    ByBlocks { block_rows: usize },
}

#[derive(Clone, Debug)]
pub(in crate::conv) struct WeightGrad {
    tiling: Tiling,
    schedule: Schedule,
    /// A chunk of x and of dy. Each has as many rows as a chunk may have tiles.
    left: PointMatrices,
    right: PointMatrices,
}

/// A transformed chunk, and its place among those that are summed.
struct Terms<'a> {
    chunk: &'a Chunk,
    left: &'a [f32],
    right: &'a [f32],
    is_first: bool,
}

/// Where the sums of a chunk go. Only the last chunk has an epilogue.
struct Destination<'a> {
    out: &'a Disjoint<'a, f32>,
    epilogue: &'a Epilogue<'a>,
}

impl WeightGrad {
    pub(super) fn new(tiling: Tiling, isa: Isa) -> Self {
        let tiles = tiling.grid.count();
        let inputs = tiling.input.channels;
        let outputs = tiling.output.channels;
        let width = isa.tile_columns();
        let points = tiling.stride.points();

        let left = PointMatrices::packed(points, CHUNK_BY_TILES, inputs, LINE_FLOATS);
        let right = PointMatrices::packed(points, CHUNK_BY_TILES, outputs, width);
        let sums = PointMatrices::row_major(POINTS, inputs, outputs);
        let most_parts = (tiles / MIN_PART_TILES).min(MAX_PARTS);
        let widened_len = points * inputs.max(outputs);
        if left.len() + right.len() + sums.len() + widened_len <= SCRATCH_LEN
            && most_parts >= MIN_PARTS
        {
            // A power of two leaves none over for the usual numbers of threads.
            let parts = 1 << most_parts.ilog2();
            return Self { tiling, schedule: Schedule::ByTiles { parts }, left, right };
        }

        // Taller blocks read dy less often, but are fewer to share out.
        let is_tall = inputs * outputs >= MIN_TALL_BLOCKS * 2 * LINE_FLOATS * BLOCK_COLUMNS;
        let block_rows = if is_tall { 2 * LINE_FLOATS } else { LINE_FLOATS };
        let chunk_tiles = Chunks::new(0..tiles, CHUNK_BY_BLOCKS / (points / POINTS)).longest();
        let left = PointMatrices::new(points, chunk_tiles, inputs, LINE_FLOATS, block_rows);
        let right = PointMatrices::new(points, chunk_tiles, outputs, width, BLOCK_COLUMNS);
        Self { tiling, schedule: Schedule::ByBlocks { block_rows }, left, right }
    }

    fn tap_len(&self) -> usize {
        self.tiling.input.channels * self.tiling.output.channels
    }

    pub fn temporary_len(&self) -> usize {
        match self.schedule {
            Schedule::ByTiles { parts } => parts * WINDOW_TAPS * self.tap_len(),
            Schedule::ByBlocks { .. } => self.left.len() + self.right.len(),
        }
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        x: Floats<'_>,
        dy: Floats<'_>,
        output: Output<'_>,
    ) {
        let Output { mut epilogue, temporary, out, .. } = output;
        let Tiling { grid, input, output, .. } = &self.tiling;
        let isa = workers.isa;
        match self.schedule {
            Schedule::ByTiles { parts } => {
                let partials = Disjoint::new(temporary);
                workers.for_each(parts, &|part, scratch| {
                    // SAFETY: each part has one task.
                    let dw = unsafe { partials.part(part * out.len(), out.len()) };
                    self.sum_tiles(
                        isa,
                        [x, dy],
                        part_range(part, parts, grid.count()),
                        dw,
                        scratch,
                    );
                });
                sum_parts(workers, temporary, parts, out);
                epilogue.apply_to_all(workers, out);
            }
            Schedule::ByBlocks { block_rows } => {
                let (left, right) = temporary.split_at_mut(self.left.len());
                let out = Disjoint::new(out);
                let chunks = Chunks::new(0..grid.count(), self.left.rows);
                let no_epilogue = Epilogue::default();
                let blocks_across = output.channels.div_ceil(BLOCK_COLUMNS);
                let blocks = input.channels.div_ceil(block_rows) * blocks_across;

                for index in 0..chunks.count {
                    let chunk = grid.chunk(chunks.tiles_of(index));
                    let left_points = Points::shared(self.left, left);
                    let right_points = Points::shared(self.right, right);
                    // SAFETY: each tile is visited once.
                    self.tiling.for_each_tile(workers, &chunk, &|place, widened| unsafe {
                        input.transform_tile(isa, x, place, &left_points, widened);
                        output.transform_tile(isa, dy, place, &right_points, widened);
                    });

                    let epilogue = if index + 1 == chunks.count { &epilogue } else { &no_epilogue };
                    let terms = Terms { chunk: &chunk, left, right, is_first: index == 0 };
                    let next_tiles = chunks.tiles_of(index + 1);
                    workers.for_each(blocks, &|task, scratch| {
                        let down = task / blocks_across;
                        let across = task % blocks_across;
                        let rows = chunk_range(down, block_rows, input.channels);
                        let columns = chunk_range(across, BLOCK_COLUMNS, output.channels);
                        let block = WeightBlock { down, across, rows, columns };
                        // Each task loads its share of the next chunk, which then comes from a cache.
                        let share = part_range(task, blocks, next_tiles.len());
                        let lookahead = self.lookahead(
                            x,
                            dy,
                            next_tiles.start + share.start..next_tiles.start + share.end,
                        );
                        // SAFETY: each block has one task, and this function has the epilogue to itself.
                        unsafe {
                            self.sum_block(
                                isa,
                                &terms,
                                block,
                                &Destination { out: &out, epilogue },
                                lookahead,
                                scratch,
                            )
                        };
                    });
                }
            }
        }
    }

    /// What the transforms of `tiles` will read.
    fn lookahead(&self, x: Floats<'_>, dy: Floats<'_>, tiles: Range<usize>) -> Lookahead {
        let Tiling { grid, input, output, .. } = &self.tiling;
        let mut lookahead = Lookahead::default();
        lookahead.add_range(x, input.first_touched(grid, tiles.clone()));
        lookahead.add_range(dy, output.first_touched(grid, tiles));
        lookahead
    }

    /// Sums one block of the `terms` at each point of the weight. Unless it `overwrites` the `sums`, it
    /// adds to them.
    fn multiply(
        &self,
        isa: Isa,
        terms: &Terms<'_>,
        block: &WeightBlock,
        overwrites: bool,
        sums: &mut [f32],
        mut lookahead: Lookahead,
    ) {
        let Terms { chunk, left, right, .. } = *terms;
        let stride = self.tiling.stride;
        let layout = PointMatrices::row_major(POINTS, block.rows.len(), block.columns.len());
        lookahead.share_out(
            stride.points() * register_tiles(isa, block.rows.len(), block.columns.len()),
        );

        let mut is_begun = [!overwrites; POINTS];
        for point in 0..stride.points() {
            let weight_point = stride.weight_point(point);
            let matmul = CachedMatMul {
                left: self.left.transposed(left, block.down, point, chunk.rows_at(point)),
                right: self.right.right(right, block.across, point).into(),
                addend: if is_begun[weight_point] { Addend::Output } else { Addend::Zero },
            };
            matmul.run(isa, &mut sums[weight_point * layout.stride..], &mut lookahead);
            is_begun[weight_point] = true;
        }
    }

    /// Writes the whole gradient of some `tiles` to `dw`.
    fn sum_tiles(
        &self,
        isa: Isa,
        [x, dy]: [Floats<'_>; 2],
        tiles: Range<usize>,
        dw: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Tiling { grid, input, output, .. } = &self.tiling;
        let layout = PointMatrices::row_major(POINTS, input.channels, output.channels);
        let (left, rest) = scratch.split_at_mut(self.left.len());
        let (right, rest) = rest.split_at_mut(self.right.len());
        let (sums, widened) = rest.split_at_mut(layout.len());

        let chunks = Chunks::new(tiles, self.left.rows);
        for index in 0..chunks.count {
            let chunk = grid.chunk(chunks.tiles_of(index));
            let left_points = Points::new(self.left, left);
            let right_points = Points::new(self.right, right);
            for place in grid.places(&chunk, chunk.tiles.clone()) {
                // SAFETY: both targets are this task's.
                unsafe {
                    input.transform_tile(isa, x, &place, &left_points, widened);
                    output.transform_tile(isa, dy, &place, &right_points, widened);
                }
            }

            let lookahead = self.lookahead(x, dy, chunks.tiles_of(index + 1));
            let terms = Terms { chunk: &chunk, left, right, is_first: index == 0 };
            let whole = WeightBlock {
                down: 0,
                across: 0,
                rows: 0..input.channels,
                columns: 0..output.channels,
            };
            self.multiply(isa, &terms, &whole, terms.is_first, sums, lookahead);
        }

        let tap_len = self.tap_len();
        let points = Matrix::with_row_stride(sums, POINTS, tap_len, layout.stride);
        points_to_taps(
            isa,
            self.tiling.stride,
            points,
            false,
            MatrixMut::new(dw, WINDOW_TAPS, tap_len, tap_len),
        );
    }

    /// Adds the `terms` of one chunk to a block of each tap.
    ///
    /// # Safety
    ///
    /// Nothing else may use that block meanwhile, in `out` or in the epilogue's tensors.
    unsafe fn sum_block(
        &self,
        isa: Isa,
        terms: &Terms<'_>,
        block: WeightBlock,
        &Destination { out, epilogue }: &Destination<'_>,
        mut lookahead: Lookahead,
        scratch: &mut [f32],
    ) {
        let WeightBlock { rows, columns, .. } = block.clone();
        let is_first = terms.is_first;
        let outputs = self.tiling.output.channels;
        let tap_len = self.tap_len();
        let width = columns.len();
        let layout = PointMatrices::row_major(POINTS, rows.len(), width);
        let (epilogue_scratch, rest) = scratch.split_at_mut(epilogue::SCRATCH_LEN);
        let (sums, unstored_taps) = rest.split_at_mut(layout.len());
        // A gradient that only its update reads never travels to memory.
        let is_stored = !(is_first && epilogue.consumes_result());

        for tap in 0..WINDOW_TAPS {
            let offset = tap * tap_len + rows.start * outputs + columns.start;
            let block = Block { offset, rows: rows.len(), columns: width, row_stride: outputs };
            lookahead.add_epilogue(out, epilogue, block);
            if is_stored {
                lookahead.add_output(out, Addend::Zero, block);
            }
        }
        self.multiply(isa, terms, &block, true, sums, lookahead);

        for (index, row) in rows.enumerate() {
            let offset = row * outputs + columns.start;
            let mut taps = if is_stored {
                // SAFETY: the caller has the block to itself.
                unsafe { MatrixMut::in_shared(out, offset, WINDOW_TAPS, width, tap_len) }
            } else {
                MatrixMut::new(unstored_taps, WINDOW_TAPS, width, width + LINE_FLOATS)
            };
            let points =
                Matrix::with_row_stride(&sums[index * width..], POINTS, width, layout.stride);
            points_to_taps(
                isa,
                self.tiling.stride,
                points,
                !is_first,
                taps.row_block(0..WINDOW_TAPS),
            );
            for tap in 0..WINDOW_TAPS {
                // SAFETY: the caller has the block to itself.
                unsafe {
                    epilogue.apply(isa, tap * tap_len + offset, taps.row(tap), epilogue_scratch)
                };
            }
        }
    }
}

/// The input and output channels of one task, and their numbers among the blocks.
#[derive(Clone)]
struct WeightBlock {
    down: usize,
    across: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

//! The forward pass and the input's gradient, which both filter an image by the weight.
//!
//! - **By tiles.** A small weight is transformed once. Each task then takes a chunk of tiles all the
//!   way from the image to the epilogue, so a thread stays on its own part of the batch.
//! - **By columns.** With a large weight or few tiles, all threads transform a chunk of tiles. Each task
//!   then takes a few output channels, and transforms their part of the weight a block at a time.
//!
//! Neither's bits depend on how the tiles and the output channels are cut.

use std::ops::Range;

use super::grid::Chunk;
use super::points::PointMatrices;
use super::tiles::{Points, Results};
use super::weight::{BLOCK_ROWS, Storage, Weight, WeightBlock};
use super::{Chunks, POINTS, Tiling};
use crate::conv::cached::{CachedMatMul, register_tiles};
use crate::conv::lookahead::{Block, Lookahead};
use crate::gemm::epilogue::{self, Epilogue};
use crate::gemm::microkernel::PANEL_ROWS;
use crate::gemm::{Addend, Output};
use crate::shape::{chunk_range, chunks_of};
use crate::simd::MAX_LANES;
use crate::{Disjoint, Floats, Isa, Workers};

/// The most channels of an image, and the fewest tiles, for which the schedule is by tiles.
const MAX_CHANNELS_BY_TILES: usize = 128;
const MIN_TILES_BY_TILES: usize = 96;
/// The most tiles in a chunk, in each schedule. Their transforms should fit the second-level cache.
const CHUNK_BY_TILES: usize = 4 * PANEL_ROWS;
const CHUNK_BY_COLUMNS: usize = 15 * PANEL_ROWS;
/// The pairs of channels whose transforms a task holds at once, if it takes the most columns.
const BLOCK_LEN: usize = 2048;
/// What such a block, and a copy of its taps, leave of the scratch memory for the results.
const MAX_RESULTS_LEN: usize = 208 * 1024;

#[derive(Clone, Copy, Debug)]
enum Schedule {
    ByTiles,
    ByColumns(ColumnTasks),
}

#[derive(Clone, Copy, Debug)]
struct ColumnTasks {
    columns: usize,
    /// The rows of the weight that are transformed at a time.
    block_rows: usize,
    /// The chunks that are shared out together, so that there is a task for each thread.
    chunks_at_once: usize,
}

#[derive(Clone, Debug)]
pub(in crate::conv) struct Filter {
    tiling: Tiling,
    storage: Storage,
    schedule: Schedule,
    chunks: Chunks,
    /// What all threads share: the weight if the schedule is by tiles, and else a chunk of tiles.
    shared: PointMatrices,
}

/// What the tasks of one run read and write.
struct Run<'a> {
    isa: Isa,
    images: Floats<'a>,
    weight: Weight<'a>,
    addend: Addend<'a>,
    out: Disjoint<'a, f32>,
}

impl Filter {
    pub(super) fn new(tiling: Tiling, storage: Storage, isa: Isa, threads: usize) -> Self {
        let tiles = tiling.grid.count();
        let points = tiling.stride.points();
        let depth = tiling.input.channels;
        let columns = tiling.output.channels;

        if depth.max(columns) <= MAX_CHANNELS_BY_TILES && tiles >= MIN_TILES_BY_TILES {
            let share = tiles.div_ceil(threads).next_multiple_of(PANEL_ROWS);
            let chunks = Chunks::new(0..tiles, share.min(CHUNK_BY_TILES));
            let shared = PointMatrices::packed(POINTS, depth, columns, isa.tile_columns());
            return Self { tiling, storage, schedule: Schedule::ByTiles, chunks, shared };
        }

        let most_columns = isa.kernel_columns().max(2 * MAX_LANES);
        let most_tiles = CHUNK_BY_COLUMNS.min(MAX_RESULTS_LEN / (points * most_columns));
        let chunks = Chunks::new(0..tiles, most_tiles);
        let block_rows = BLOCK_LEN / most_columns;
        let mut task_columns = most_columns;
        while task_columns > MAX_LANES && chunks.count * columns.div_ceil(task_columns) < threads {
            task_columns /= 2;
        }
        let chunks_at_once = threads.div_ceil(columns.div_ceil(task_columns)).min(chunks.count);
        let tasks = ColumnTasks { columns: task_columns, block_rows, chunks_at_once };
        let shared =
            PointMatrices::new(points, chunks.longest(), depth, block_rows.min(depth), block_rows);
        Self { tiling, storage, schedule: Schedule::ByColumns(tasks), chunks, shared }
    }

    pub fn temporary_len(&self) -> usize {
        match self.schedule {
            Schedule::ByTiles => self.shared.len(),
            Schedule::ByColumns(tasks) => tasks.chunks_at_once * self.shared.len(),
        }
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        images: Floats<'_>,
        weight: &[f32],
        output: Output<'_>,
    ) {
        let Output { addend, mut epilogue, temporary, out } = output;
        let isa = workers.isa;
        let depth = self.tiling.input.channels;
        let columns = self.tiling.output.channels;
        let weight = Weight {
            data: weight,
            stride: self.tiling.stride,
            storage: self.storage,
            depth,
            columns,
        };
        let run = Run { isa, images, weight, addend, out: Disjoint::new(out) };

        let Schedule::ByColumns(tasks) = self.schedule else {
            self.transform_weight(workers, weight, temporary);
            return workers.for_each(self.chunks.count, &|index, scratch| {
                // SAFETY: each chunk has one task, and this function has the epilogue to itself.
                unsafe { self.filter_chunk(&run, index, temporary, &epilogue, scratch) };
            });
        };

        let chunk = |index: usize| self.tiling.grid.chunk(self.chunks.tiles_of(index));
        let tasks_across = columns.div_ceil(tasks.columns);
        for round in chunks_of(0..self.chunks.count, tasks.chunks_at_once) {
            for (index, left) in round.clone().zip(temporary.chunks_exact_mut(self.shared.len())) {
                let points = Points::shared(self.shared, left);
                self.tiling.for_each_tile(workers, &chunk(index), &|place, scratch| {
                    // SAFETY: each tile is visited once.
                    unsafe {
                        self.tiling.input.transform_tile(isa, images, place, &points, scratch)
                    };
                });
            }
            workers.for_each(round.len() * tasks_across, &|task, scratch| {
                let chunk = chunk(round.start + task / tasks_across);
                let left = &temporary[task / tasks_across * self.shared.len()..];
                let columns = chunk_range(task % tasks_across, tasks.columns, columns);
                // SAFETY: each task has its own channels of its tiles.
                unsafe {
                    self.filter_columns(&run, &chunk, columns, tasks.block_rows, left, scratch)
                };
            });
        }
        // A task has too few neighbouring elements to pay for a call of the epilogue.
        epilogue.apply_to_all(workers, out);
    }

    /// Transforms the whole weight, on all threads.
    fn transform_weight(&self, workers: &mut Workers<'_>, weight: Weight<'_>, target: &mut [f32]) {
        let isa = workers.isa;
        let width = isa.tile_columns();
        let row_blocks = weight.depth.div_ceil(BLOCK_ROWS);
        let target = Points::new(self.shared, target);
        workers.for_each(row_blocks * weight.columns.div_ceil(width), &|task, scratch| {
            let rows = chunk_range(task % row_blocks, BLOCK_ROWS, weight.depth);
            let columns = chunk_range(task / row_blocks, width, weight.columns);
            let offset = self.shared.column_offset(columns.start) + rows.start * width;
            // SAFETY: each task has its own rows of one tile.
            unsafe {
                weight.transform(isa, WeightBlock { rows, columns }, &target, offset, scratch)
            };
        });
    }

    /// Computes all channels of chunk number `index`, from the transformed `weight`.
    ///
    /// # Safety
    ///
    /// Nothing else may use those tiles meanwhile, in the output or in the epilogue's tensors.
    unsafe fn filter_chunk(
        &self,
        run: &Run<'_>,
        index: usize,
        weight: &[f32],
        epilogue: &Epilogue<'_>,
        scratch: &mut [f32],
    ) {
        let Tiling { grid, input, output, .. } = &self.tiling;
        let isa = run.isa;
        let point_count = self.tiling.stride.points();
        let chunk = grid.chunk(self.chunks.tiles_of(index));
        let (epilogue_scratch, rest) = scratch.split_at_mut(epilogue::SCRATCH_LEN);
        let (widened, points) = rest.split_at_mut(point_count * input.channels);

        // The result at each point overwrites the operand of the point before, which halves the cache
        // that they take.
        let mut left = PointMatrices::row_major(point_count, self.chunks.longest(), input.channels);
        let mut results =
            PointMatrices::row_major(point_count, self.chunks.longest(), output.channels);
        let stride = left.stride.max(results.stride);
        left.stride = stride;
        results.stride = stride;

        let target = Points::new(left, &mut points[stride..]);
        for place in grid.places(&chunk, chunk.tiles.clone()) {
            // SAFETY: the target is this task's.
            unsafe { input.transform_tile(isa, run.images, &place, &target, widened) };
        }

        let mut lookahead = Lookahead::default();
        let written = Block::from(output.first_touched(grid, chunk.tiles.clone()));
        lookahead.add_range(run.images, input.first_touched(grid, self.chunks.tiles_of(index + 1)));
        lookahead.add_epilogue(&run.out, epilogue, written);
        lookahead.add_output(&run.out, run.addend, written);
        lookahead.share_out(register_tiles(isa, chunk.total_rows(), output.channels));
        for point in 0..point_count {
            let (result, operand) = points[point * stride..].split_at_mut(stride);
            let matmul = CachedMatMul {
                left: left.matrix(operand, 0, 0, chunk.rows_at(point)).into(),
                right: self.shared.right(weight, 0, self.tiling.stride.weight_point(point)).into(),
                addend: Addend::Zero,
            };
            matmul.run(isa, result, &mut lookahead);
        }

        let results = Results { layout: results, data: points, channels: 0..output.channels };
        for place in grid.places(&chunk, chunk.tiles.clone()) {
            // SAFETY: the tiles of the output do not overlap, and the caller has these to itself.
            unsafe {
                output.write_from_points(isa, &results, &place, run.addend, &run.out);
                for line in output.lines(&place) {
                    let values = run.out.part(line.start, line.len());
                    epilogue.apply(isa, line.start, values, epilogue_scratch);
                }
            }
        }
    }

    /// Computes some `columns` of `chunk`, whose transformed tiles are `left`.
    ///
    /// # Safety
    ///
    /// Nothing else may use those channels of those tiles of the output meanwhile.
    unsafe fn filter_columns(
        &self,
        run: &Run<'_>,
        chunk: &Chunk,
        columns: Range<usize>,
        block_rows: usize,
        left: &[f32],
        scratch: &mut [f32],
    ) {
        let Tiling { grid, input, output, .. } = &self.tiling;
        let Run { isa, weight, .. } = *run;
        let width = isa.tile_columns();
        let right_layout = PointMatrices::packed(POINTS, block_rows, columns.len(), width);
        let layout =
            PointMatrices::row_major(self.tiling.stride.points(), chunk.tiles.len(), columns.len());
        let (right, rest) = scratch.split_at_mut(right_layout.len());
        let (results, weight_scratch) = rest.split_at_mut(layout.len());

        let blocks = input.channels.div_ceil(block_rows);
        let rows_of = |block: usize| chunk_range(block, block_rows, input.channels);
        for block in 0..blocks {
            let target = Points::new(right_layout, right);
            for first in columns.clone().step_by(width) {
                let tile = WeightBlock {
                    rows: rows_of(block),
                    columns: first..columns.end.min(first + width),
                };
                let offset = right_layout.column_offset(first - columns.start);
                // SAFETY: the target is this task's.
                unsafe { weight.transform(isa, tile, &target, offset, weight_scratch) };
            }

            let mut lookahead = Lookahead::default();
            if block + 1 < blocks {
                let next = WeightBlock { rows: rows_of(block + 1), columns: columns.clone() };
                weight.add_to(&mut lookahead, isa, &next);
            } else {
                // A worker usually goes on with the next task.
                let next_columns = columns.end..output.channels.min(columns.end + columns.len());
                weight.add_to(
                    &mut lookahead,
                    isa,
                    &WeightBlock { rows: rows_of(0), columns: next_columns },
                );
                let written = output.first_touched(grid, chunk.tiles.clone());
                let pixels = Block {
                    offset: written.start + columns.start,
                    rows: written.len() / output.channels,
                    columns: columns.len(),
                    row_stride: output.channels,
                };
                lookahead.add_output(&run.out, run.addend, pixels);
            }
            lookahead.share_out(register_tiles(isa, chunk.total_rows(), columns.len()));

            for (point, result) in results.chunks_exact_mut(layout.stride).enumerate() {
                let matmul = CachedMatMul {
                    left: self.shared.matrix(left, block, point, chunk.rows_at(point)).into(),
                    right: right_layout
                        .right(right, 0, self.tiling.stride.weight_point(point))
                        .into(),
                    addend: if block == 0 { Addend::Zero } else { Addend::Output },
                };
                matmul.run(isa, result, &mut lookahead);
            }
        }

        let results = Results { layout, data: results, channels: columns };
        for place in grid.places(chunk, chunk.tiles.clone()) {
            // SAFETY: the tiles of the output do not overlap, and the caller has these channels.
            unsafe { output.write_from_points(isa, &results, &place, run.addend, &run.out) };
        }
    }
}

//! Cuts a batch of matmuls into tasks, and runs them.
//!
//! A task is a rectangle of one result. Each prepares its own operands, so small tasks copy the same
//! data many times, while large ones leave threads idle. A cost model picks the size. It may look at
//! the number of threads, because the rectangles do not change the order of any sum.
//!
//! A small result with long sums, like a weight's gradient, has too few rectangles to share out. Its
//! sums are also cut into parts, whose results are added up afterwards. That does change the
//! rounding, so the number of parts depends on the sizes alone.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. A *panel* is up to six
//! rows of the left operand.

use super::epilogue::Epilogue;
use super::microkernel::PANEL_ROWS;
use super::operands::Operands;
use super::task::Task;
use super::{Addend, Output, Sizes};
use crate::parallel::MAX_PARTS;
use crate::reduce::sum_parts;
use crate::shape::{chunk_range, element_count, part_range};
use crate::{Disjoint, Isa, Workers};

/// The most steps in one block of the right operand.
pub(super) const BLOCK_DEPTH: usize = 256;
/// That limit for one or two rows, if neither operand is copied. Each element of the right one is
/// then read once, so nothing has to stay in cache, and memory delivers long runs faster.
const STREAMED_BLOCK_DEPTH: usize = 6 * BLOCK_DEPTH;
/// The most floats in one block.
pub(super) const BLOCK_LEN: usize = 128 * 1024;
/// A shallower block counts as this deep, which limits how wide a task can be.
const MIN_BLOCK_DEPTH: usize = BLOCK_DEPTH / 8;
/// The most columns in one task.
pub(super) const MAX_TASK_COLUMNS: usize = BLOCK_LEN / MIN_BLOCK_DEPTH;
/// The most rows of the left operand that are prepared at once.
pub(super) const STRIP_ROWS: usize = 16 * PANEL_ROWS;

/// The fewest steps in one part of a sum.
const MIN_PART_DEPTH: usize = 1024;
/// Rounding the operands to bf16 pays only if each element is then used this many times.
const MIN_BF16_SIZE: usize = 24;

/// What the blocking must know about the operands and the output.
#[derive(Clone, Copy)]
pub(crate) struct Constraints {
    /// Whether each task copies its rows of the left operand, rather than reading them in place.
    pub copies_left: bool,
    /// Whether each task packs its columns of the right operand.
    pub copies_right: bool,
    /// Whether sums may be cut into parts. That needs the rows to fill the output without gaps.
    pub may_split_sums: bool,
}

/// The size of a task's rectangle.
#[derive(Clone, Copy, Debug)]
struct TaskShape {
    rows: usize,
    columns: usize,
}

/// How a batch of matmuls is cut up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocking {
    pub sizes: Sizes,
    /// The number of parts that each sum is cut into.
    parts: usize,
    task: TaskShape,
    block_depth: usize,
    uses_bf16: bool,
}

/// The length of the pieces when `len` is cut into at most `count`, as a multiple of `unit`.
fn piece_len(len: usize, count: usize, unit: usize) -> usize {
    len.div_ceil(count).next_multiple_of(unit).max(unit)
}

/// The numbers of pieces that are tried along one axis: a few from `fewest` on, and then doublings.
fn candidate_counts(fewest: usize) -> [usize; 9] {
    let times = |factor: usize| fewest * factor;
    [
        fewest,
        fewest + 1,
        fewest + 2,
        fewest + 3,
        times(4),
        times(8),
        times(16),
        times(32),
        times(64),
    ]
}

/// Estimates the time of the slowest thread, in multiply-adds.
struct CostModel {
    sizes: Sizes,
    constraints: Constraints,
    parts: usize,
    threads: usize,
}

impl CostModel {
    /// The cost of starting a task.
    const TASK_OVERHEAD: f64 = 2e3;
    /// The cost of involving the thread pool at all.
    const PARALLEL_OVERHEAD: f64 = 3e4;
    /// Threads end on average this fraction of a task apart.
    const IMBALANCE: f64 = 0.2;

    /// The cost of bringing one element of an operand into a task's cache.
    fn element_cost(is_copied: bool) -> f64 {
        if is_copied { 12.0 } else { 4.0 }
    }

    fn cost(&self, task: TaskShape) -> f64 {
        let Sizes { batches, rows, columns, depth } = self.sizes;
        let task_count = (self.parts * batches) as f64
            * rows.div_ceil(task.rows) as f64
            * columns.div_ceil(task.columns) as f64;

        let task_rows = task.rows.min(rows) as f64;
        let task_columns = task.columns.min(columns) as f64;
        let step_cost = task_rows * task_columns
            + Self::element_cost(self.constraints.copies_right) * task_columns
            + Self::element_cost(self.constraints.copies_left) * task_rows;
        let task_cost = step_cost * (depth / self.parts) as f64 + Self::TASK_OVERHEAD;

        let imbalance = if self.threads > 1 { Self::IMBALANCE } else { 0.0 };
        let tasks_per_thread = (task_count / self.threads as f64).ceil() + imbalance;
        let overhead = if task_count > 1.0 { Self::PARALLEL_OVERHEAD } else { 0.0 };
        task_cost * tasks_per_thread + overhead
    }

    /// The cheapest shape that is at most `widest` columns wide.
    fn best_task(&self, isa: Isa, widest: usize) -> TaskShape {
        let Sizes { rows, columns, .. } = self.sizes;
        let unit = isa.kernel_columns();
        let fewest_across = columns.div_ceil(widest).max(1);

        let shape = |down: usize, across: usize| TaskShape {
            rows: piece_len(rows, down, PANEL_ROWS),
            columns: piece_len(columns, across, unit),
        };
        let mut best = shape(1, fewest_across);
        let mut best_cost = self.cost(best);
        for across in candidate_counts(fewest_across) {
            for down in candidate_counts(1) {
                let candidate = shape(down, across);
                let cost = self.cost(candidate);
                if cost < best_cost {
                    best = candidate;
                    best_cost = cost;
                }
            }
        }
        best
    }
}

/// The most columns whose block of the right operand fits the second-level cache.
fn widest_task(isa: Isa, depth: usize, constraints: Constraints) -> usize {
    let unit = isa.kernel_columns();
    // Processors with AVX-512 have at least 1 MiB of that cache, and others often half as much.
    // Even there, overflowing it costs less than copying the left operand twice as often.
    let block_len = if unit >= 64 || constraints.copies_left { BLOCK_LEN } else { BLOCK_LEN / 2 };
    block_len / depth.clamp(MIN_BLOCK_DEPTH, BLOCK_DEPTH) / unit * unit
}

/// Enough parts of each sum to make [`MAX_PARTS`] tasks of a good size, if the sums are that long.
fn part_count(Sizes { batches, rows, columns, depth }: Sizes) -> usize {
    let rectangles = element_count(&[batches, rows.div_ceil(STRIP_ROWS), columns.div_ceil(128)]);
    (MAX_PARTS / rectangles.max(1)).min(depth / MIN_PART_DEPTH).max(1)
}

impl Blocking {
    pub fn new(sizes: Sizes, constraints: Constraints, isa: Isa, threads: usize) -> Self {
        let parts = if constraints.may_split_sums { part_count(sizes) } else { 1 };
        let model = CostModel { sizes, constraints, parts, threads };
        let task = model.best_task(isa, widest_task(isa, sizes.depth, constraints));
        let smallest_size = sizes.rows.min(sizes.columns).min(sizes.depth);
        let uses_bf16 = isa.uses_bf16 && smallest_size >= MIN_BF16_SIZE;
        let is_streamed = sizes.rows <= 2 && !constraints.copies_left && !constraints.copies_right;
        let block_depth = if is_streamed { STREAMED_BLOCK_DEPTH } else { BLOCK_DEPTH };
        Self { sizes, parts, task, block_depth, uses_bf16 }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        let Sizes { batches, rows, columns, .. } = self.sizes;
        if self.parts == 1 { 0 } else { self.parts * batches * rows * columns }
    }

    /// The same number of tasks for fewer rows.
    pub fn with_rows(mut self, rows: usize) -> Self {
        let tasks_down = self.sizes.rows.div_ceil(self.task.rows).max(1);
        self.task.rows = piece_len(rows, tasks_down, PANEL_ROWS);
        self.sizes.rows = rows;
        self
    }

    /// The same tasks for shorter sums.
    pub fn with_depth(mut self, depth: usize) -> Self {
        self.sizes.depth = depth;
        self
    }

    pub fn run(&self, workers: &mut Workers<'_>, operands: &dyn Operands, output: Output<'_>) {
        let Output { addend, mut epilogue, temporary, out } = output;
        if self.parts == 1 {
            return self.run_parts(workers, operands, addend, epilogue, out);
        }
        // The parts go to temporary memory, from where the old output is just another tensor.
        let addend = if matches!(addend, Addend::Output) { Addend::Tensor(out) } else { addend };
        self.run_parts(workers, operands, addend, Epilogue::default(), temporary);
        sum_parts(workers, temporary, self.parts, out);
        epilogue.apply_to_all(workers, out);
    }

    /// Writes one whole result for each part of the sums. Only the first gets the addend, and there
    /// may be an epilogue only if it is the only one.
    fn run_parts(
        &self,
        workers: &mut Workers<'_>,
        operands: &dyn Operands,
        addend: Addend<'_>,
        epilogue: Epilogue<'_>,
        out: &mut [f32],
    ) {
        let Sizes { batches, rows, columns, depth } = self.sizes;
        let isa = Isa { uses_bf16: self.uses_bf16, ..workers.isa };
        let epilogue_tensors = epilogue.tensors(element_count(&[batches, rows, columns]));
        let tasks_down = rows.div_ceil(self.task.rows);
        let tasks_across = columns.div_ceil(self.task.columns);
        let task_count = self.parts * batches * tasks_down * tasks_across;
        let out = Disjoint::new(out);

        // Tasks are numbered in row-major order of `[parts, batches, down, across]`.
        let task = |index: usize| {
            let across = index % tasks_across;
            let down = index / tasks_across % tasks_down;
            let matmul = index / tasks_across / tasks_down;
            let part = matmul / batches;
            Task {
                isa,
                operands,
                out: &out,
                epilogue: &epilogue,
                epilogue_tensors: &epilogue_tensors,
                addend: if part == 0 { addend } else { Addend::Zero },
                part_offset: part * batches * rows * columns,
                batch: matmul % batches,
                rows: chunk_range(down, self.task.rows, rows),
                columns: chunk_range(across, self.task.columns, columns),
                steps: part_range(part, self.parts, depth),
                block_depth: self.block_depth,
            }
        };
        workers.for_each(task_count, &|index, scratch| {
            // A worker usually goes on with the next task, so that is the one to prefetch for.
            let next_task = if index + 1 < task_count { Some(task(index + 1)) } else { None };
            // SAFETY: each index is another rectangle, and `Operands` keeps the rows apart. This
            // function has both the output and the epilogue to itself.
            unsafe { task(index).run(next_task.as_ref(), scratch) };
        });
    }
}

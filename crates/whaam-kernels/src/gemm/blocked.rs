//! Cuts a batch of products into tasks.

use std::ops::Range;

use super::ahead::Runs;
use super::pack::{Packed, Strip};
use super::task::Task;
use super::tile::ROWS;
use super::{Addend, Output};
use crate::gemm::epilogue::Epilogue;
use crate::parallel::MAX_PARTS;
use crate::reduce::sum_parts;
use crate::{Disjoint, Isa, Workers};

/// The most rows of the right operand in one block.
pub(crate) const BLOCK_DEPTH: usize = 256;
/// The most floats in one block.
pub(super) const BLOCK_LEN: usize = 128 * 1024;
/// The most rows of the left operand that are prepared at once.
pub(crate) const STRIP_ROWS: usize = 16 * ROWS;

/// Where the operands and the result of a batch of products are.
///
/// # Safety
///
/// The rows that [`row_offset`](Self::row_offset) gives must not overlap.
pub(crate) unsafe trait Operands: Sync {
    /// These rows and columns of the left operand, in `room` if they must be copied.
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        depth: Range<usize>,
        room: &'s mut [f32],
    ) -> Strip<'s>;

    /// Where the strip that starts at row `first` ends, at the latest at `end`.
    fn strip_end(&self, first: usize, end: usize) -> usize {
        end.min(first + STRIP_ROWS)
    }

    /// These rows and columns of the right operand, in `room` if they must be packed.
    fn right<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        room: &'s mut [f32],
    ) -> Packed<'s>;

    /// The memory that [`left`](Self::left) would read, if it is worth fetching early.
    fn left_source(&self, _batch: usize, _rows: Range<usize>, _depth: Range<usize>) -> Runs {
        Runs::default()
    }

    /// The same for [`right`](Self::right).
    fn right_source(
        &self,
        _isa: Isa,
        _batch: usize,
        _depth: Range<usize>,
        _columns: Range<usize>,
    ) -> Runs {
        Runs::default()
    }

    /// Where a row of the result starts in the output.
    fn row_offset(&self, batch: usize, row: usize) -> usize;

    /// Where a product's columns start in a bias.
    fn bias_offset(&self, _batch: usize) -> usize {
        0
    }
}

/// The sizes of a batch of products.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The number of products.
    pub batches: usize,
    /// The rows of each result.
    pub rows: usize,
    /// The columns of each result.
    pub columns: usize,
    /// The length of each sum.
    pub depth: usize,
}

impl Sizes {
    /// The number of floating-point operations.
    pub fn flops(&self) -> u64 {
        [self.batches, self.rows, self.columns, self.depth]
            .iter()
            .fold(2, |flops: u64, &len| flops.saturating_mul(len as u64))
    }
}

/// How a batch of products is cut up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocking {
    pub sizes: Sizes,
    /// The number of pieces that each sum is cut into. It depends on the sizes alone.
    parts: usize,
    task_rows: usize,
    task_columns: usize,
    uses_bf16: bool,
}

/// `len` cut into `count` nearly equal pieces that are multiples of `unit`.
fn piece(len: usize, count: usize, unit: usize) -> usize {
    len.div_ceil(count).next_multiple_of(unit).max(unit)
}

impl Blocking {
    /// `fills_output` says that the rows cover the whole output, which cutting the sums needs.
    pub fn new(
        sizes: Sizes,
        isa: Isa,
        threads: usize,
        [copies_left, copies_right]: [bool; 2],
        fills_output: bool,
    ) -> Self {
        let Sizes { batches, rows, columns, depth } = sizes;
        let regions =
            batches.saturating_mul(rows.div_ceil(STRIP_ROWS)).saturating_mul(columns.div_ceil(128));
        let parts =
            if fills_output { (MAX_PARTS / regions.max(1)).min(depth / 1024).max(1) } else { 1 };
        let block_depth = depth.clamp(BLOCK_DEPTH / 8, BLOCK_DEPTH);
        // Processors with AVX-512 have a second-level cache of at least 1 MiB, and others often half that.
        let block_len = if isa.sweep_columns() >= 64 { BLOCK_LEN } else { BLOCK_LEN / 2 };
        let widest = block_len / block_depth / isa.sweep_columns() * isa.sweep_columns();

        // The time of the slowest thread, in multiply-adds. Packing an element costs about as
        // much as a dozen, and threads end on average a fraction of a task apart.
        let price = |is_copied: bool| if is_copied { 12.0 } else { 4.0 };
        let cost = |task_rows: usize, task_columns: usize| {
            let tasks = (parts * batches) as f64
                * (rows.div_ceil(task_rows) as f64)
                * columns.div_ceil(task_columns) as f64;
            let (m, n) = (task_rows.min(rows) as f64, task_columns.min(columns) as f64);
            let task =
                (m * n + price(copies_right) * n + price(copies_left) * m) * (depth / parts) as f64;
            let rounds = (tasks / threads as f64).ceil() + if threads > 1 { 0.2 } else { 0.0 };
            (task + 2e3) * rounds + if tasks > 1.0 { 3e4 } else { 0.0 }
        };
        let fewest = columns.div_ceil(widest).max(1);
        let counts =
            |first: usize| (first..first + 4).chain((3..8).map(move |shift| first << (shift - 1)));
        let candidates = counts(fewest).flat_map(|across| {
            counts(1).map(move |down| {
                (piece(rows, down, ROWS), piece(columns, across, isa.sweep_columns()))
            })
        });
        let best = candidates.min_by(|a, b| cost(a.0, a.1).total_cmp(&cost(b.0, b.1)));
        let (task_rows, task_columns) = best.expect("there are candidates");
        // Rounding the operands pays only if each element is used many times.
        let uses_bf16 = isa.uses_bf16 && rows.min(columns).min(depth) >= 24;
        Self { sizes, parts, task_rows, task_columns, uses_bf16 }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        let Sizes { batches, rows, columns, .. } = self.sizes;
        if self.parts == 1 { 0 } else { self.parts * batches * rows * columns }
    }

    /// The same number of tasks for fewer rows.
    pub fn with_rows(self, rows: usize) -> Self {
        let task_rows = piece(rows, self.sizes.rows.div_ceil(self.task_rows).max(1), ROWS);
        Self { sizes: Sizes { rows, ..self.sizes }, task_rows, ..self }
    }

    /// The same tasks for shorter sums.
    pub fn with_depth(self, depth: usize) -> Self {
        Self { sizes: Sizes { depth, ..self.sizes }, ..self }
    }

    pub fn run(&self, workers: &mut Workers<'_>, operands: &impl Operands, output: Output<'_>) {
        let Output { addend, epilogue, temporary, out } = output;
        if self.parts == 1 {
            return self.run_parts(workers, operands, addend, &epilogue, out);
        }
        let addend = if matches!(addend, Addend::Output) { Addend::Tensor(out) } else { addend };
        self.run_parts(workers, operands, addend, &Epilogue::default(), temporary);
        sum_parts(workers, temporary, self.parts, out);
        epilogue.apply_to_all(workers, out);
    }

    /// Writes one whole result for each part. Only the first gets the addend.
    fn run_parts(
        &self,
        workers: &mut Workers<'_>,
        operands: &impl Operands,
        addend: Addend<'_>,
        epilogue: &Epilogue<'_>,
        out: &mut [f32],
    ) {
        let Sizes { batches, rows, columns, depth } = self.sizes;
        let isa = Isa { uses_bf16: self.uses_bf16, ..workers.isa };
        let (down, across) = (rows.div_ceil(self.task_rows), columns.div_ceil(self.task_columns));
        let out = Disjoint::new(out);
        let (count, span) =
            (self.parts * batches * down * across, |index: usize, step: usize, len: usize| {
                index * step..len.min((index + 1) * step)
            });
        let task = |index: usize| {
            let (product, part) = (index / across / down, index / across / down / batches);
            Task {
                isa,
                operands,
                out: &out,
                epilogue,
                addend: if part == 0 { addend } else { Addend::Zero },
                base: part * batches * rows * columns,
                batch: product % batches,
                rows: span(index / across % down, self.task_rows, rows),
                columns: span(index % across, self.task_columns, columns),
                depth: depth * part / self.parts..depth * (part + 1) / self.parts,
            }
        };
        // A worker usually goes on with the next task.
        workers.for_each(count, &|index, scratch| {
            task(index).run((index + 1 < count).then(|| task(index + 1)).as_ref(), scratch);
        });
    }
}

//! One level of Strassen's algorithm, which saves an eighth of a large matmul's multiplications.
//!
//! Each operand and the result are cut into four *quadrants*. The plain formula multiplies eight
//! pairs of them. Strassen's takes seven *products* of their sums and differences, and adds each to
//! one or two quadrants of the result. None of those is stored: the sums are made while the operands
//! are packed, and the micro-kernel writes to both quadrants. See Huang, Smith, Henry and van de
//! Geijn, "Strassen's Algorithm Reloaded" (2016).
//!
//! A task is a rectangle of the first quadrant, with the same rectangle of the three others. So the
//! sizes alone decide which elements meet, and the tasks do not change any bit.
//!
//! A result's rounding error follows the size of the rows and columns that its own are summed with,
//! and a NaN spreads to those.

mod sums;

use std::ops::Range;

use super::matrix::Matrix;
use super::microkernel::{PANEL_ROWS, Panel, PanelRow, RowAddend};
use super::operands::PlainOperands;
use super::pack::Packed;
use super::prefetch::{PrefetchList, PrefetchQueue, TensorMemory};
use super::task::{BLOCK_SCRATCH_LEN, Scratch, Task};
use super::{Addend, Sizes};
use crate::Isa;
use crate::shape::{chunks_of, part_range};

/// The most steps in one block. Each block updates two quadrants, so it is deeper than a plain one.
const BLOCK_DEPTH: usize = 400;
/// The most columns in one task. Its block may then overflow the L2 cache, which costs less than
/// summing the left operand more often.
pub(super) const MAX_TASK_COLUMNS: usize = 384;
const _: () = assert!(BLOCK_DEPTH * MAX_TASK_COLUMNS <= BLOCK_SCRATCH_LEN);
/// The rows of the left operand that are summed at once.
const STRIP_ROWS: usize = 2 * PANEL_ROWS;
/// Those of a transposed one, which must be enough to use whole cache lines.
const TRANSPOSED_STRIP_ROWS: usize = 8 * PANEL_ROWS;

/// One quadrant of a matrix, by the half that it is in along each axis.
#[derive(Clone, Copy, PartialEq)]
struct Quadrant {
    down: usize,
    across: usize,
}

const Q11: Quadrant = Quadrant { down: 0, across: 0 };
const Q12: Quadrant = Quadrant { down: 0, across: 1 };
const Q21: Quadrant = Quadrant { down: 1, across: 0 };
const Q22: Quadrant = Quadrant { down: 1, across: 1 };

/// A quadrant, and perhaps a second one with a sign.
#[derive(Clone, Copy)]
struct Terms {
    first: Quadrant,
    second: Option<Quadrant>,
    sign: f32,
}

impl Quadrant {
    const fn alone(self) -> Terms {
        Terms { first: self, second: None, sign: 1.0 }
    }

    const fn plus(self, second: Self) -> Terms {
        Terms { first: self, second: Some(second), sign: 1.0 }
    }

    const fn minus(self, second: Self) -> Terms {
        Terms { first: self, second: Some(second), sign: -1.0 }
    }
}

impl Terms {
    fn quadrants(self) -> impl Iterator<Item = Quadrant> {
        std::iter::once(self.first).chain(self.second)
    }
}

/// `left * right`, which goes to the quadrants of `result`.
struct Product {
    left: Terms,
    right: Terms,
    result: Terms,
    /// Whether it is the first to write its first quadrant. No product is the first to write its second.
    starts: bool,
    /// The quadrants that it is the last to write.
    finishes: &'static [Quadrant],
}

#[rustfmt::skip]
const PRODUCTS: [Product; 7] = [
    Product { left: Q21.minus(Q11), right: Q11.plus(Q12), result: Q22.alone(), starts: true, finishes: &[] },
    Product { left: Q12.minus(Q22), right: Q21.plus(Q22), result: Q11.alone(), starts: true, finishes: &[] },
    Product { left: Q11.plus(Q22), right: Q11.plus(Q22), result: Q11.plus(Q22), starts: false, finishes: &[] },
    Product { left: Q21.plus(Q22), right: Q11.alone(), result: Q21.minus(Q22), starts: true, finishes: &[] },
    Product { left: Q22.alone(), right: Q21.minus(Q11), result: Q21.plus(Q11), starts: false, finishes: &[Q21] },
    Product { left: Q11.plus(Q12), right: Q22.alone(), result: Q12.minus(Q11), starts: true, finishes: &[Q11] },
    Product { left: Q11.alone(), right: Q12.minus(Q22), result: Q12.plus(Q22), starts: false, finishes: &[Q12, Q22] },
];

/// The sizes of one product. Its columns are whole tiles, so a few of the matmul's may be left over.
pub(super) fn product_sizes(isa: Isa, sizes: Sizes) -> Sizes {
    let unit = isa.kernel_columns();
    Sizes {
        batches: sizes.batches,
        rows: sizes.rows.div_ceil(2),
        columns: sizes.columns / (2 * unit) * unit,
        depth: sizes.depth.div_ceil(2),
    }
}

/// Whether the multiplications that are saved clearly outweigh the sums, where each of the matmul's
/// own sums is cut into `parts`.
pub(super) fn is_faster(isa: Isa, sizes: Sizes, parts: usize) -> bool {
    // What one element of each matrix adds to the time, in multiply-adds, as measured on AVX2.
    const LEFT_COST: f64 = 8.0;
    const RIGHT_COST: f64 = 12.0;
    const RESULT_COST: f64 = 5.5;

    let Sizes { rows, columns, depth, .. } = product_sizes(isa, sizes);
    let added_share = LEFT_COST / columns.min(MAX_TASK_COLUMNS) as f64
        + RIGHT_COST / rows as f64
        + RESULT_COST / (depth / parts).min(BLOCK_DEPTH) as f64;
    // Wider vectors speed up the multiplications more than the memory.
    let most_added = if isa.kernel_columns() >= 64 { 0.07 } else { 0.095 };
    added_share < most_added
}

/// Two ranges of one length that cover an axis. If that is odd, they share its middle position.
#[derive(Clone, Copy)]
struct Halves {
    starts: [usize; 2],
    len: usize,
}

impl Halves {
    fn of(axis: Range<usize>) -> Self {
        let len = axis.len().div_ceil(2);
        Self { starts: [axis.start, axis.end - len], len }
    }

    /// Where `range`, which counts from the start of a half, lies on the axis.
    fn place(self, half: usize, range: &Range<usize>) -> Range<usize> {
        self.starts[half] + range.start..self.starts[half] + range.end
    }

    /// Whether this position of this half is the shared one, which must count only for the first.
    fn is_repeat(self, half: usize, position: usize) -> bool {
        half == 1 && self.starts[1] + position < self.starts[0] + self.len
    }
}

/// A task whose rows and columns count from the start of each quadrant.
pub(super) struct StrassenTask<'a> {
    task: Task<'a>,
    operands: PlainOperands<'a>,
    rows: Halves,
    columns: Halves,
    steps: Halves,
}

/// One product, over one block of steps.
struct Round<'a> {
    product: &'a Product,
    steps: Range<usize>,
    /// What the first quadrant of the result is added to.
    addend: Addend<'a>,
    /// The quadrants whose epilogue is due.
    finishes: &'a [Quadrant],
}

impl<'a> StrassenTask<'a> {
    pub fn new(task: Task<'a>, operands: PlainOperands<'a>, sizes: Sizes) -> Self {
        Self {
            rows: Halves::of(0..sizes.rows),
            columns: Halves::of(0..2 * product_sizes(task.isa, sizes).columns),
            steps: Halves::of(task.steps.clone()),
            task,
            operands,
        }
    }

    /// # Safety
    ///
    /// Nothing else may use this rectangle of any quadrant meanwhile, in the output or in the
    /// epilogue's tensors.
    pub unsafe fn run(&self, scratch: &mut [f32]) {
        let mut scratch = Scratch::new(scratch);
        let block_count = self.steps.len.div_ceil(BLOCK_DEPTH);
        let round_count = block_count * PRODUCTS.len();
        let round = |index: usize| {
            let block = index / PRODUCTS.len();
            let product = &PRODUCTS[index % PRODUCTS.len()];
            let starts = block == 0 && product.starts;
            let runs_epilogue = block + 1 == block_count && !self.task.epilogue.is_empty();
            Round {
                product,
                steps: part_range(block, block_count, self.steps.len),
                addend: if starts { self.task.addend } else { Addend::Output },
                finishes: if runs_epilogue { product.finishes } else { &[] },
            }
        };
        for index in 0..round_count {
            let mut next_right = [PrefetchQueue::default(), PrefetchQueue::default()];
            if index + 1 < round_count {
                next_right = self.right_prefetches(&round(index + 1));
            }
            // SAFETY: the caller has the rectangles to itself.
            unsafe { self.run_round(&round(index), next_right, &mut scratch) };
        }
    }

    /// What `round` reads of the right operand, spread over all rows.
    fn right_prefetches(&self, round: &Round<'_>) -> [PrefetchQueue; 2] {
        let Task { isa, operands, batch, ref rows, ref columns, .. } = self.task;
        let mut queues = [PrefetchQueue::default(), PrefetchQueue::default()];
        for (queue, quadrant) in queues.iter_mut().zip(round.product.right.quadrants()) {
            let steps = self.steps.place(quadrant.down, &round.steps);
            let in_quadrant = self.columns.place(quadrant.across, columns);
            let region = operands.right_region(isa, batch, steps, in_quadrant);
            *queue = PrefetchQueue::new(region, columns.len(), rows.len());
        }
        queues
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn run_round(
        &self,
        round: &Round<'_>,
        mut next_right: [PrefetchQueue; 2],
        scratch: &mut Scratch<'_>,
    ) {
        let Task { operands, batch, ref rows, ref columns, .. } = self.task;
        let right = self.right_sum(round.product.right, &round.steps, scratch.strip, scratch.block);

        let is_transposed = self.operands.left.column_stride != 1;
        let strip_rows = if is_transposed { TRANSPOSED_STRIP_ROWS } else { STRIP_ROWS };
        let mut prefetches = PrefetchList::default();
        for strip in chunks_of(rows.clone(), strip_rows) {
            let next_strip = strip.end..rows.end.min(strip.end + strip_rows);
            let mut queues = [PrefetchQueue::default(), PrefetchQueue::default()];
            for (queue, quadrant) in queues.iter_mut().zip(round.product.left.quadrants()) {
                let next_rows = self.rows.place(quadrant.down, &next_strip);
                let steps = self.steps.place(quadrant.across, &round.steps);
                let region = operands.left_region(batch, next_rows, steps);
                *queue = PrefetchQueue::new(region, columns.len(), strip.len());
            }

            let left = self.left_sum(round.product.left, &strip, &round.steps, scratch.strip);
            for (index, panel_rows) in chunks_of(strip, PANEL_ROWS).enumerate() {
                let result = round.product.result;
                let targets = [Some(result.first), result.second]
                    .map(|quadrant| quadrant.map(|quadrant| self.target(quadrant, &panel_rows)));
                self.list_prefetches(round, &targets, &mut prefetches);
                for queue in queues.iter_mut().chain(&mut next_right) {
                    queue.move_share_to(&mut prefetches, round.steps.len() / 4);
                }
                let panel = PanelOperands { left: left.panel(index), right, targets };
                // SAFETY: the caller has the rectangles to itself.
                unsafe {
                    self.run_panel(round, panel, &prefetches, scratch.sums, scratch.epilogue)
                };
            }
        }
    }

    /// Where this task's part of these rows of `quadrant` lies in the result.
    #[inline(always)]
    fn target(&self, quadrant: Quadrant, rows: &Range<usize>) -> Target {
        let first_row = self.rows.starts[quadrant.down] + rows.start;
        let mut offsets = [0; PANEL_ROWS];
        let column = self.first_column(quadrant);
        self.task.operands.row_offsets(
            self.task.batch,
            first_row,
            column,
            &mut offsets[..rows.len()],
        );
        let repeats = usize::from(self.rows.is_repeat(quadrant.down, rows.start));
        Target { quadrant, offsets, rows: repeats..rows.len() }
    }

    fn first_column(&self, quadrant: Quadrant) -> usize {
        self.columns.starts[quadrant.across] + self.task.columns.start
    }

    /// Starts the list with what a panel will touch at its end.
    #[inline(always)]
    fn list_prefetches(&self, round: &Round<'_>, targets: &Targets, list: &mut PrefetchList) {
        list.clear();
        for target in targets.iter().flatten() {
            list.add_rows(self.task.out_memory(), target.written_offsets());
            if let Addend::Tensor(tensor) = round.addend
                && target.quadrant == round.product.result.first
            {
                list.add_rows(TensorMemory::at(tensor.as_ptr()), target.written_offsets());
            }
            if round.finishes.contains(&target.quadrant) {
                for &tensor in self.task.epilogue_tensors {
                    list.add_rows(tensor, target.written_offsets());
                }
            }
        }
    }

    /// Multiplies one panel into its quadrants. A repeated row goes to `discarded`.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn run_panel(
        &self,
        round: &Round<'_>,
        PanelOperands { left, right, targets }: PanelOperands<'_>,
        prefetches: &PrefetchList,
        discarded: &mut [f32],
        epilogue_scratch: &mut [f32],
    ) {
        let Task { isa, out, part_offset, epilogue, .. } = self.task;
        let [Some(first), second] = &targets else { unreachable!("each product has a result") };
        let width = right.columns;
        // SAFETY: these are this task's columns of one row. Each is taken once for the panel, which
        // has ended before the epilogue takes it again.
        let result_at = |offset: usize| unsafe { out.part(part_offset + offset, width) };
        let mut spare_rows = discarded[..2 * width].chunks_mut(width);
        let mut row_of = |target: &Target, row: usize| {
            if target.rows.contains(&row) {
                return result_at(target.offsets[row]);
            }
            spare_rows.next().expect("each quadrant has at most one repeated row")
        };

        let mut panel = Panel::new(isa, left, right, prefetches.streams(), |row| {
            let addend = match round.addend {
                Addend::Zero => RowAddend::Zero,
                Addend::Output => RowAddend::Output,
                Addend::Tensor(tensor) => RowAddend::Row(&tensor[first.offsets[row]..]),
                Addend::Bias(bias) => RowAddend::Row(&bias[self.first_column(first.quadrant)..]),
            };
            PanelRow { out: row_of(first, row), addend }
        });
        if let Some(second) = second {
            panel.also_add_to(round.product.result.sign, |row| row_of(second, row));
        }
        panel.multiply();

        for target in targets.iter().flatten() {
            if round.finishes.contains(&target.quadrant) {
                for &offset in target.written_offsets() {
                    // SAFETY: this offset is in this task's rectangle of the quadrant.
                    unsafe { epilogue.apply(isa, offset, result_at(offset), epilogue_scratch) };
                }
            }
        }
    }
}

/// Where a panel goes in one quadrant of the result.
struct Target {
    quadrant: Quadrant,
    offsets: [usize; PANEL_ROWS],
    /// The panel's rows that are written, which leaves out a repeat.
    rows: Range<usize>,
}

impl Target {
    fn written_offsets(&self) -> &[usize] {
        &self.offsets[self.rows.clone()]
    }
}

/// A product's first quadrant of the result, and its second if it has one.
type Targets = [Option<Target>; 2];

struct PanelOperands<'a> {
    left: Matrix<'a>,
    right: Packed<'a>,
    targets: Targets,
}

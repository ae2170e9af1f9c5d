//! Exact matmuls of 8-bit integers, on the processor's integer dot products.
//!
//! Those instructions want unsigned bytes on the left and signed ones on the right. So each left row
//! `a` is shifted by its minimum `m`, and each right column's codes `c` are read with a sign, which
//! moves their zero point to some `z`. Sums over the row and the column undo both afterwards:
//!
//! ```text
//! sum(a * (c - z)) = sum((a - m) * c) + m * sum(c) - z * sum(a)
//! ```
//!
//! Only the first term is a matmul. The result is then multiplied by the column's scale.
//!
//! The *depth* is the length of each sum. A *task* is one thread's rectangle of the result. It
//! multiplies *panels*, of up to six left rows, by *tiles*, of a few vectors of right columns.

mod dot_product;
mod pack;

use std::ops::Range;

use dot_product::DotProduct;
use pack::LeftRow;

use super::blocking::BLOCK_LEN;
use super::epilogue::{self, Epilogue};
use super::matrix::Matrix;
use super::microkernel::{PANEL_ROWS, Panel, PanelRow, RowAddend};
use super::pack::Packed;
use super::prefetch::{PrefetchList, TensorMemory};
use super::quantized::QuantizedOperands;
use super::{Output, Sizes};
use crate::shape::{chunk_range, chunks_of};
use crate::{Disjoint, Isa, Workers};

const MAX_TASK_COLUMNS: usize = 1024;
const MAX_TASK_ROWS: usize = 32 * PANEL_ROWS;
/// The rows of the left operand that one task packs.
const PACKING_ROWS: usize = 16;

/// The plan of one integer matmul. A task packs its columns over the whole depth at once, because the
/// output cannot hold partial sums.
#[derive(Clone, Copy, Debug)]
pub(super) struct IntegerMatMul {
    sizes: Sizes,
    /// The depth in lanes of four bytes.
    lanes: usize,
    /// The lanes that a packed tile has room for: twice as many if bytes may have to become words.
    lane_capacity: usize,
    task_columns: usize,
}

impl IntegerMatMul {
    /// `None` if the processor has no such instructions, or one tile would not fit the cache.
    pub fn new(sizes: Sizes, isa: Isa, threads: usize) -> Option<Self> {
        let lanes = sizes.depth.div_ceil(4);
        let takes_any_bytes = DotProduct::fastest(isa)? == DotProduct::Bytes;
        let lane_capacity = if takes_any_bytes { lanes } else { 2 * lanes };

        let unit = isa.kernel_columns();
        let widest = (BLOCK_LEN / lane_capacity).min(MAX_TASK_COLUMNS) / unit * unit;
        if widest == 0 {
            return None;
        }
        // The columns are cut further if the rows alone do not give each thread a task.
        let tasks_down = sizes.rows.div_ceil(MAX_TASK_ROWS);
        let tasks_across =
            sizes.columns.div_ceil(widest).next_multiple_of(threads.div_ceil(tasks_down));
        let task_columns = sizes.columns.div_ceil(tasks_across).next_multiple_of(unit);
        Some(Self { sizes, lanes, lane_capacity, task_columns })
    }

    fn left_row_len(&self) -> usize {
        self.lanes + LeftRow::EXTRA_LEN
    }

    /// The temporary memory holds the packed left operand.
    pub fn temporary_len(&self) -> usize {
        self.sizes.rows * self.left_row_len()
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        operands: &QuantizedOperands<'_>,
        Output { epilogue, temporary, out, .. }: Output<'_>,
    ) {
        let isa = workers.isa;
        let Sizes { rows, columns, depth, .. } = self.sizes;
        let row_len = self.left_row_len();

        workers.for_chunks(temporary, PACKING_ROWS * row_len, |offset, packed_rows| {
            let rows = operands.left[offset / row_len * depth..].chunks(depth);
            for (row, packed) in rows.zip(packed_rows.chunks_mut(row_len)) {
                LeftRow::pack(isa, row, packed);
            }
        });

        let left = Matrix::row_major(temporary, rows, row_len);
        let out = Disjoint::new(out);
        let tasks_across = columns.div_ceil(self.task_columns);
        workers.for_each(tasks_across * rows.div_ceil(MAX_TASK_ROWS), &|index, scratch| {
            let task = Task {
                plan: self,
                isa,
                operands,
                left,
                out: &out,
                epilogue: &epilogue,
                rows: chunk_range(index / tasks_across, MAX_TASK_ROWS, rows),
                columns: chunk_range(index % tasks_across, self.task_columns, columns),
            };
            // SAFETY: each index is another rectangle, and this function has the epilogue to itself.
            unsafe { task.run(scratch) };
        });
    }
}

/// What the formula in the module's documentation needs of each of a task's columns.
struct ColumnTerms {
    code_sums: [i32; MAX_TASK_COLUMNS],
    zeros: [i32; MAX_TASK_COLUMNS],
    scales: [f32; MAX_TASK_COLUMNS],
}

impl ColumnTerms {
    /// Turns one row of the micro-kernel's integer sums into the result.
    fn finish_row(&self, isa: Isa, left: &LeftRow<'_>, values: &mut [f32]) {
        let minimum = left.minimum as i32;
        let row_sum = left.sum as i32;
        // Integers would lose a NaN in the left row. This term is zero, unless it brings one back.
        let nan_carrier = left.sum * 0.0;

        let terms = self.code_sums.iter().zip(&self.zeros).zip(&self.scales);
        vectorized!(isa, |_simd| {
            for (value, ((&code_sum, &zero), scale)) in values.iter_mut().zip(terms) {
                // The terms may overflow on the way to a total that does not.
                let total = (value.to_bits() as i32)
                    .wrapping_add(minimum.wrapping_mul(code_sum))
                    .wrapping_sub(row_sum.wrapping_mul(zero));
                *value = total as f32 * scale + nan_carrier;
            }
        });
    }
}

/// A rectangle of the result.
struct Task<'a> {
    plan: &'a IntegerMatMul,
    isa: Isa,
    operands: &'a QuantizedOperands<'a>,
    /// Each row is a [`LeftRow`].
    left: Matrix<'a>,
    out: &'a Disjoint<'a, f32>,
    epilogue: &'a Epilogue<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Task<'_> {
    /// # Safety
    ///
    /// Nothing else may use this rectangle meanwhile, in the output or in the epilogue's tensors.
    unsafe fn run(&self, scratch: &mut [f32]) {
        let isa = self.isa;
        let width = self.columns.len();
        let (epilogue_scratch, rest) = scratch.split_at_mut(epilogue::SCRATCH_LEN);
        let (right_scratch, left_scratch) = rest.split_at_mut(BLOCK_LEN);

        let mut terms = ColumnTerms {
            code_sums: [0; MAX_TASK_COLUMNS],
            zeros: [0; MAX_TASK_COLUMNS],
            scales: [0.0; MAX_TASK_COLUMNS],
        };
        let dot_product = self.pack_right(right_scratch, &mut terms);
        let right = Packed::new(isa, right_scratch, self.plan.lane_capacity, width);

        let offset = |row: usize| row * self.plan.sizes.columns + self.columns.start;
        // SAFETY: these columns are this task's, and only one slice of a row is in use at a time.
        let result_row = |row: usize| unsafe { self.out.part(offset(row), width) };
        for rows in chunks_of(self.rows.clone(), PANEL_ROWS) {
            let left = if dot_product == DotProduct::Words {
                self.left_as_words(rows.clone(), left_scratch)
            } else {
                self.left.block(rows.clone(), 0..self.plan.lanes)
            };
            let mut prefetches = PrefetchList::default();
            for row in rows.clone() {
                prefetches.add_row(TensorMemory::at(self.out.as_ptr()), offset(row));
            }
            let panel = Panel::new(isa, left, right, prefetches.streams(), |row| PanelRow {
                out: result_row(rows.start + row),
                addend: RowAddend::Zero,
            });
            dot_product.multiply(&panel);

            for row in rows {
                let values = result_row(row);
                terms.finish_row(isa, &LeftRow::new(self.left.row(row)), values);
                // SAFETY: these elements are in this task's rectangle.
                unsafe { self.epilogue.apply(isa, offset(row), values, epilogue_scratch) };
            }
        }
    }

    /// Packs the task's columns for the fastest instruction that is exact for them, and returns that.
    fn pack_right(&self, packed: &mut [f32], terms: &mut ColumnTerms) -> DotProduct {
        let Self { plan, isa, operands, .. } = *self;
        let zero_shift = if operands.coding.is_signed { 0 } else { 128 };
        for (index, column) in self.columns.clone().enumerate() {
            terms.scales[index] = operands.scale(0, column);
            terms.zeros[index] = operands.zero(0, column) as i32 - zero_shift;
        }

        let columns = self.columns.clone();
        let sums = &mut terms.code_sums;
        let are_small =
            vectorized!(isa, |simd| plan.pack_right(simd, operands, columns, packed, sums));
        let fastest = DotProduct::fastest(isa).expect("the plan is for another instruction set");
        if are_small || fastest == DotProduct::Bytes {
            return fastest;
        }

        let tile_len = plan.lane_capacity * isa.tile_columns();
        let tile_count = self.columns.len().div_ceil(isa.tile_columns());
        pack::widen_signed(isa, &mut packed[..tile_count * tile_len], tile_len);
        DotProduct::Words
    }

    /// Copies these rows of the left operand to `scratch`, with words in place of bytes.
    fn left_as_words<'s>(&self, rows: Range<usize>, scratch: &'s mut [f32]) -> Matrix<'s> {
        let row_len = self.plan.lane_capacity;
        let words = &mut scratch[..rows.len() * row_len];
        for (row, target) in rows.clone().zip(words.chunks_mut(row_len)) {
            let lanes = LeftRow::new(self.left.row(row)).lanes;
            target[..lanes.len()].copy_from_slice(lanes);
        }
        pack::widen_unsigned(self.isa, words, row_len);
        Matrix::row_major(words, rows.len(), row_len)
    }
}

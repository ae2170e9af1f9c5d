//! The checked arguments of the micro-kernel.
//!
//! A *panel* is up to six rows of the left operand, and a *tile* is a few vectors of those rows of the
//! result. The *depth* is the length of each sum, and a *step* is one of its terms.

use std::ptr::{null, null_mut};

use super::PANEL_ROWS;
use super::tile::Floats;
use crate::Isa;
use crate::gemm::matrix::Matrix;
use crate::gemm::pack::Packed;
use crate::gemm::prefetch::Stream;

/// What one row of the result is added to. Either all rows of a panel have `Zero`, or none has.
#[derive(Clone, Copy)]
pub(crate) enum RowAddend<'a> {
    Zero,
    /// What the output already holds.
    Output,
    Row(&'a [f32]),
}

/// Where one row of the result goes.
pub(crate) struct PanelRow<'a> {
    pub out: &'a mut [f32],
    pub addend: RowAddend<'a>,
}

/// A matmul of one to [`PANEL_ROWS`] rows, whose operands are known to be large enough.
///
/// A narrow tile is not compiled for every height, and computes an odd number of rows as the
/// next even one. The spare row is then a second copy of the last, down to where it is written.
pub(crate) struct Panel<'a> {
    /// The instruction set whose tile width `right` was checked for.
    isa: Isa,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,

    left: *const f32,
    left_row_stride: usize,
    pub(super) left_step_stride: usize,
    pub(super) right: *const f32,
    pub(super) right_tile_stride: usize,

    pub(super) out: [*mut f32; PANEL_ROWS],
    /// Either all are null, or none that is used.
    pub(super) addends: [*const f32; PANEL_ROWS],
    /// The streams of a [`PrefetchList`](crate::gemm::prefetch::PrefetchList). Their lifetime also
    /// stands for the borrows behind the pointers above.
    pub(super) prefetches: &'a [Stream],
}

impl<'a> Panel<'a> {
    /// Prepares `left * right`. `output_row` is called once for each row, in order.
    #[inline(always)]
    pub fn new(
        isa: Isa,
        left: Matrix<'a>,
        right: Packed<'a>,
        prefetches: &'a [Stream],
        mut output_row: impl FnMut(usize) -> PanelRow<'a>,
    ) -> Self {
        let rows = left.rows;
        let depth = left.columns;
        let columns = right.columns;
        assert!((1..=PANEL_ROWS).contains(&rows));
        if depth > 0 && columns > 0 {
            // The arithmetic saturates, since a stride that wrapped around would pass the check.
            let last_row = (rows - 1).saturating_mul(left.row_stride);
            let last_step = (depth - 1).saturating_mul(left.column_stride);
            assert!(last_row.saturating_add(last_step) < left.data.len());

            let width = isa.tile_columns();
            let last_tile = ((columns - 1) / width).saturating_mul(right.tile_stride);
            assert!(last_tile.saturating_add(depth.saturating_mul(width)) <= right.data.len());
        }

        let mut out = [null_mut(); PANEL_ROWS];
        let mut addends = [null(); PANEL_ROWS];
        for row in 0..rows {
            let target = output_row(row);
            out[row] = target.out[..columns].as_mut_ptr();
            addends[row] = match target.addend {
                RowAddend::Zero => null(),
                RowAddend::Output => out[row].cast_const(),
                RowAddend::Row(addend) => addend[..columns].as_ptr(),
            };
            assert!(addends[row].is_null() == addends[0].is_null());
        }
        if rows % 2 == 1 {
            out[rows] = out[rows - 1];
            addends[rows] = addends[rows - 1];
        }

        Self {
            isa,
            rows,
            columns,
            depth,
            left: left.data.as_ptr(),
            left_row_stride: left.row_stride,
            left_step_stride: left.column_stride,
            right: right.data.as_ptr(),
            right_tile_stride: right.tile_stride,
            out,
            addends,
            prefetches,
        }
    }

    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 asks"))]
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Computes the result in single precision.
    pub fn multiply(&self) {
        #[cfg(target_arch = "x86_64")]
        if self.isa.widens_matmuls {
            // SAFETY: only AVX2 is widened, and only where the processor has AVX-512F.
            return unsafe { self.multiply_widened::<super::widened::Floats>() };
        }
        // SAFETY: the target is that of the panel's instruction set.
        with_target!(self.isa, |simd| unsafe { self.multiply_with(Floats(simd)) });
    }

    /// The start of each of `M` left rows, of which the last may be the spare one.
    #[inline(always)]
    pub(super) fn left_rows<const M: usize>(&self) -> [*const f32; M] {
        let mut starts = [self.left; M];
        for (row, start) in starts.iter_mut().enumerate() {
            let row = if row + 1 == M { self.rows - 1 } else { row };
            *start = self.left.wrapping_add(row * self.left_row_stride);
        }
        // If the compiler saw that the rows are evenly spaced, it would step from one to the next at
        // every step, in a chain of additions that takes as long as the arithmetic.
        std::hint::black_box(starts)
    }
}

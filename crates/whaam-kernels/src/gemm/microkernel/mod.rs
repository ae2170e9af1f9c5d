//! The micro-kernel: the innermost loops of a matmul, which compute up to six rows of the result.
//!
//! It goes along those rows one *tile* at a time, whose sums all stay in registers until the last
//! step. At each step it loads one row of the right operand as vectors, broadcasts one element of each
//! left row, and multiplies each with each. On AVX2 that is 8 loads for 12 multiply-adds, in 15 of
//! the 16 registers.
//!
//! - [`Panel`] checks the operands once, so that the loops need no bounds checks.
//! - `tile` has the loops, generic over the tile's shape and over a [`MultiplyAdd`].
//! - `widened` has them again for processors with only the first AVX-512 extensions.
//!
//! Those rows are a *panel*, and a tile is a few vectors of their columns. A *step* is one term of
//! each sum.

mod panel;
mod tile;
#[cfg(target_arch = "x86_64")]
pub(super) mod widened;

pub(crate) use panel::{Panel, PanelRow, RowAddend};
#[cfg(any(target_arch = "x86_64", feature = "emulate-wide"))]
pub(super) use tile::{LaneContent, MultiplyAdd};

use super::matrix::{Matrix, MatrixMut};
use super::pack::Packed;
use crate::Isa;

/// The most rows in a panel, and so in a tile.
pub(crate) const PANEL_ROWS: usize = 6;

/// What [`multiply_cached`] adds its result to.
#[derive(Clone, Copy)]
pub(crate) enum MatrixAddend {
    Zero,
    /// What the output already holds.
    Output,
}

/// Writes `left * right + addend` on this thread, without blocking or prefetching. This is for the
/// small matmuls inside other kernels, whose operands are in cache already.
pub(crate) fn multiply_cached(
    isa: Isa,
    left: Matrix<'_>,
    right: Packed<'_>,
    addend: MatrixAddend,
    out: MatrixMut<'_>,
) {
    let mut out_rows = out.into_rows();
    let mut first_row = 0;
    while first_row < left.rows {
        // A last panel of one or two rows would leave multipliers idle, so 7 and 8 are cut evenly.
        let rows_left = left.rows - first_row;
        let height = if matches!(rows_left, 7 | 8) { 4 } else { rows_left.min(PANEL_ROWS) };

        let panel_left = left.row_block(first_row..first_row + height);
        let panel = Panel::new(isa, panel_left, right, &[], |_| {
            let addend = match addend {
                MatrixAddend::Zero => RowAddend::Zero,
                MatrixAddend::Output => RowAddend::Output,
            };
            PanelRow { out: out_rows.next().expect("the output has too few rows"), addend }
        });
        panel.multiply();
        first_row += height;
    }
}

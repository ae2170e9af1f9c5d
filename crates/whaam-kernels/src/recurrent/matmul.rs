//! The small matmul of one time step, which also prefetches what the cell will touch after it.
//!
//! The gates of all steps are far larger than the caches, and a cell does little with each. Left to
//! itself it would mostly wait for memory, which has nothing else to do during the matmul.

use crate::Isa;
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::microkernel::{PANEL_ROWS, Panel, PanelRow, RowAddend};
use crate::gemm::pack::Packed;
use crate::gemm::prefetch::{PrefetchList, TensorMemory};
use crate::shape::part_range;

/// The most tensors that one matmul prefetches.
pub(super) const MAX_PREFETCHED: usize = 12;
/// With fewer rows, the matmul itself waits for the weight all the time.
const MIN_PREFETCHING_ROWS: usize = 4;

/// The part of a tensor that has the rows and the columns of a matmul's result. It is never read
/// through this, so its addresses need not be valid.
#[derive(Clone, Copy)]
pub(super) struct Prefetched {
    first_row: TensorMemory,
    row_stride: usize,
}

impl Prefetched {
    /// The rows that start `offset` floats after `tensor`, and are `row_stride` floats apart.
    pub fn new(tensor: *const f32, offset: usize, row_stride: usize) -> Self {
        Self { first_row: TensorMemory::at(tensor.wrapping_add(offset)), row_stride }
    }
}

/// Writes `left * right + addend` to `out`, on this thread.
pub(super) fn multiply(
    isa: Isa,
    left: Matrix<'_>,
    right: Packed<'_>,
    addend: RowAddend<'_>,
    out: MatrixMut<'_>,
    prefetched: &[Prefetched],
) {
    let prefetched = if left.rows >= MIN_PREFETCHING_ROWS { prefetched } else { &[] };
    let mut out_rows = out.into_rows();
    let mut prefetches = PrefetchList::default();
    // The panels are of nearly equal height, since a low one would leave multipliers idle.
    let panel_count = left.rows.div_ceil(PANEL_ROWS);
    for panel in 0..panel_count {
        let rows = part_range(panel, panel_count, left.rows);
        prefetches.clear();
        for tensor in prefetched {
            for row in rows.clone() {
                prefetches.add_row(tensor.first_row, row * tensor.row_stride);
            }
        }
        let output_row =
            |_| PanelRow { out: out_rows.next().expect("the output has too few rows"), addend };
        Panel::new(isa, left.row_block(rows), right, prefetches.streams(), output_row).multiply();
    }
}

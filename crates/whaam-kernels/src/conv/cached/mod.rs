//! The matmuls inside one task of a convolution, whose operands are in or near that core's cache.
//!
//! They differ from those of `gemm` in two ways. They are small and many, so nothing is packed and
//! little is set up. And both axes of the left operand have two levels, which lets them read an
//! image's patches where they lie: the rows are pixels along several lines, and the steps of each sum
//! are several runs of neighbouring taps.

mod tile;

use tile::Operands;

use super::lookahead::Lookahead;
use crate::Isa;
use crate::gemm::Addend;
use crate::gemm::matrix::Matrix;
use crate::gemm::microkernel::PANEL_ROWS;
use crate::gemm::pack::Packed;

/// The fewest columns of a matmul, on any instruction set.
const MIN_COLUMNS: usize = 8;

/// An axis that is made of `runs` of evenly spaced elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Runs {
    pub runs: usize,
    pub run_stride: usize,
    pub run_len: usize,
    /// The distance between two elements of a run.
    pub stride: usize,
}

impl Runs {
    #[inline]
    pub fn single(run_len: usize, stride: usize) -> Self {
        Self { runs: 1, run_stride: 0, run_len, stride }
    }

    #[inline]
    fn len(self) -> usize {
        self.runs.saturating_mul(self.run_len)
    }

    /// The offset of the last element. It saturates, so that an overflow fails a check of bounds.
    #[inline]
    fn last_offset(self) -> usize {
        span(self.runs, self.run_stride).saturating_add(span(self.run_len, self.stride))
    }
}

/// The distance from the first to the last of `count` elements.
#[inline]
fn span(count: usize, stride: usize) -> usize {
    count.saturating_sub(1).saturating_mul(stride)
}

/// A left operand.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    pub data: &'a [f32],
    pub rows: Runs,
    pub steps: Runs,
}

impl<'a> From<Matrix<'a>> for Left<'a> {
    #[inline]
    fn from(matrix: Matrix<'a>) -> Self {
        Self {
            data: matrix.data,
            rows: Runs::single(matrix.rows, matrix.row_stride),
            steps: Runs::single(matrix.columns, matrix.column_stride),
        }
    }
}

/// A right operand, in tiles of [`Isa::tile_columns`].
#[derive(Clone, Copy)]
pub(super) struct Right<'a> {
    data: &'a [f32],
    columns: usize,
    step_stride: usize,
    tile_stride: usize,
}

impl<'a> Right<'a> {
    /// A dense row-major matrix of that many `columns`.
    #[inline]
    pub fn row_major(isa: Isa, data: &'a [f32], columns: usize) -> Self {
        Self { data, columns, step_stride: columns, tile_stride: isa.tile_columns() }
    }
}

impl<'a> From<Packed<'a>> for Right<'a> {
    #[inline]
    fn from(Packed { data, columns, tile_columns, tile_stride, .. }: Packed<'a>) -> Self {
        Self { data, columns, step_stride: tile_columns, tile_stride }
    }
}

/// One matmul. Its columns must be a multiple of [`column_unit`].
pub(super) struct CachedMatMul<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub addend: Addend<'a>,
}

/// The columns of the narrowest tile of registers.
pub(super) fn column_unit(isa: Isa) -> usize {
    isa.kernel_lanes().max(MIN_COLUMNS)
}

/// The tiles of registers that a result of this size takes. Each takes one share of a [`Lookahead`].
pub(super) fn register_tiles(isa: Isa, rows: usize, columns: usize) -> usize {
    rows.div_ceil(PANEL_ROWS) * columns.div_ceil(isa.kernel_columns())
}

impl CachedMatMul<'_> {
    /// Writes the result to the start of `out`, in row-major order.
    pub fn run(self, isa: Isa, out: &mut [f32], lookahead: &mut Lookahead) {
        let Self { left, right, addend } = self;
        let rows = left.rows.len();
        let depth = left.steps.len();
        let columns = right.columns;
        if rows == 0 || columns == 0 {
            return;
        }

        assert!(columns.is_multiple_of(column_unit(isa)));
        if depth > 0 {
            let last_left = left.rows.last_offset().saturating_add(left.steps.last_offset());
            assert!(last_left < left.data.len());
            // The width of a tile is a power of two.
            let width = isa.tile_columns();
            let last_tile = ((columns - 1) >> width.ilog2()).saturating_mul(right.tile_stride);
            let last_column = last_tile.saturating_add((columns - 1) & (width - 1));
            assert!(right.tile_stride >= width);
            assert!(last_column.saturating_add(span(depth, right.step_stride)) < right.data.len());
        }
        let out_len = rows.saturating_mul(columns);
        let out = out[..out_len].as_mut_ptr();
        let (addend, addend_stride) = match addend {
            Addend::Zero => (std::ptr::null(), 0),
            Addend::Output => (out.cast_const(), columns),
            Addend::Bias(bias) => (bias[..columns].as_ptr(), 0),
            Addend::Tensor(tensor) => (tensor[..out_len].as_ptr(), columns),
        };
        let operands = Operands { left, right, addend, addend_stride, out };

        #[cfg(target_arch = "x86_64")]
        if let Some(registers) = crate::simd::registers::Widened::new(isa) {
            // SAFETY: the operands were checked for tiles of AVX2's width, which this reads.
            return unsafe { operands.multiply(registers, lookahead) };
        }
        // SAFETY: the operands were checked for this instruction set.
        with_target!(isa, |simd| unsafe { operands.multiply(simd, lookahead) });
    }
}

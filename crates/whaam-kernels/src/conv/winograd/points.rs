//! Where transformed values lie: in one matrix for each point.

use crate::conv::cached::{Left, Runs};
use crate::gemm::matrix::Matrix;
use crate::gemm::pack::Packed;
use crate::simd::LINE_FLOATS;

/// The layout `[blocks, points, tiles, rows, columns of a tile]`.
///
/// A *block* is the columns that one task multiplies at a time, so that it reads on through memory from
/// point to point. Within a block, the columns are packed in *tiles* for the matmul.
#[derive(Clone, Copy, Debug)]
pub(super) struct PointMatrices {
    pub points: usize,
    pub rows: usize,
    columns: usize,
    /// The columns of a tile and of a block. Each is a power of two, or else all the columns.
    tile_columns: usize,
    block_columns: usize,
    /// The distance between two points.
    pub stride: usize,
}

/// `column / len`, where `len` is a power of two or larger than `column`.
#[inline(always)]
fn quotient(column: usize, len: usize) -> usize {
    if column < len { 0 } else { column >> len.trailing_zeros() }
}

impl PointMatrices {
    pub fn new(
        points: usize,
        rows: usize,
        columns: usize,
        tile_columns: usize,
        block_columns: usize,
    ) -> Self {
        let is_valid = |len: usize| len.is_power_of_two() || len >= columns;
        assert!(is_valid(tile_columns) && is_valid(block_columns));
        let width = block_columns.min(columns).next_multiple_of(tile_columns);
        // A transform touches all points at once. An odd number of cache lines between them keeps them
        // in different sets of the cache.
        let stride = (rows * width).next_multiple_of(LINE_FLOATS) | LINE_FLOATS;
        Self { points, rows, columns, tile_columns, block_columns, stride }
    }

    /// One block, as the right operand of a matmul.
    pub fn packed(points: usize, rows: usize, columns: usize, tile_columns: usize) -> Self {
        Self::new(points, rows, columns, tile_columns, columns)
    }

    pub fn row_major(points: usize, rows: usize, columns: usize) -> Self {
        Self::new(points, rows, columns, columns, columns)
    }

    pub fn len(&self) -> usize {
        self.columns.div_ceil(self.block_columns) * self.points * self.stride
    }

    /// The distance between two rows.
    #[inline(always)]
    pub fn row_stride(&self) -> usize {
        self.tile_columns
    }

    /// Where a column starts at the first point.
    #[inline(always)]
    pub fn column_offset(&self, column: usize) -> usize {
        let block = quotient(column, self.block_columns);
        let in_block = column - block * self.block_columns;
        let tile = quotient(in_block, self.tile_columns);
        let in_tile = in_block - tile * self.tile_columns;
        block * self.points * self.stride + tile * self.rows * self.tile_columns + in_tile
    }

    /// The memory of one block at one point.
    #[inline]
    fn at<'a>(&self, data: &'a [f32], block: usize, point: usize) -> &'a [f32] {
        let start = (block * self.points + point) * self.stride;
        &data[start..start + self.stride]
    }

    /// The columns in a block, which are fewer in the last.
    #[inline]
    fn columns_of(&self, block: usize) -> usize {
        self.block_columns.min(self.columns - block * self.block_columns)
    }

    /// The first `rows` of a block that is one tile.
    #[inline]
    pub fn matrix<'a>(
        &self,
        data: &'a [f32],
        block: usize,
        point: usize,
        rows: usize,
    ) -> Matrix<'a> {
        let data = self.at(data, block, point);
        Matrix::with_row_stride(data, rows, self.columns_of(block), self.tile_columns)
    }

    /// The transpose of the first `rows` of a block of whole tiles, as the left operand of a matmul.
    #[inline]
    pub fn transposed<'a>(
        &self,
        data: &'a [f32],
        block: usize,
        point: usize,
        rows: usize,
    ) -> Left<'a> {
        let columns = Runs {
            runs: self.columns_of(block) / self.tile_columns,
            run_stride: self.rows * self.tile_columns,
            run_len: self.tile_columns,
            stride: 1,
        };
        Left {
            data: self.at(data, block, point),
            rows: columns,
            steps: Runs::single(rows, self.tile_columns),
        }
    }

    /// A block as the right operand of a matmul.
    #[inline]
    pub fn right<'a>(&self, data: &'a [f32], block: usize, point: usize) -> Packed<'a> {
        Packed {
            data: self.at(data, block, point),
            rows: self.rows,
            columns: self.columns_of(block),
            tile_columns: self.tile_columns,
            tile_stride: self.rows * self.tile_columns,
        }
    }
}

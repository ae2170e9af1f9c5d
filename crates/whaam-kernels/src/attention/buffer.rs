//! Matrices in a worker's scratch memory, which is where attention does all its arithmetic.
//!
//! In a model's tensors the rows of one head lie thousands of bytes apart, often by a power of two, and
//! so compete for a few sets of the cache. Their copies here do not, and are always in f32.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::heads::{FloatHeads, Head};
use crate::Isa;
use crate::gemm::matrix::Matrix;
use crate::simd::{LINE_FLOATS, MAX_LANES, Target};

/// How many rows ahead of a copy its source is prefetched.
pub(super) const ROWS_AHEAD: usize = 8;

/// Rows that each start at a cache line, and have room for whole vectors.
pub(super) struct Buffer<'a> {
    pub data: &'a mut [f32],
    pub columns: usize,
    pub stride: usize,
}

impl<'a> Buffer<'a> {
    /// The distance between rows of this many columns. An odd number of lines spreads a column over
    /// all sets of the cache.
    pub const fn stride_for(columns: usize) -> usize {
        (columns.div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS
    }

    /// Takes a buffer off the front of `scratch`.
    pub fn take(scratch: &mut &'a mut [f32], rows: usize, columns: usize) -> Self {
        let stride = Self::stride_for(columns);
        let data =
            scratch.split_off_mut(..rows * stride).expect("the blocks fit a worker's scratch");
        Self { data, columns, stride }
    }

    /// One row with its padding.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.data[row * self.stride..][..self.stride]
    }

    /// One row with its padding.
    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.data[row * self.stride..][..self.stride]
    }

    #[inline]
    pub fn rows(&self, rows: Range<usize>) -> Matrix<'_> {
        let data = &self.data[rows.start * self.stride..];
        Matrix::with_row_stride(data, rows.len(), self.columns, self.stride)
    }

    /// The buffer from this row on.
    #[inline]
    pub fn skip_rows(&mut self, count: usize) -> Buffer<'_> {
        Buffer { data: &mut self.data[count * self.stride..], ..*self }
    }

    pub fn clear(&mut self, row_count: usize) {
        self.data[..row_count * self.stride].fill(0.0);
    }

    /// Fills the first rows with these `positions` of one head.
    pub fn copy_from(
        &mut self,
        isa: Isa,
        source: FloatHeads<'_>,
        head: Head,
        positions: Range<usize>,
    ) {
        let width = self.columns;
        vectorized!(isa, |simd| for (row, position) in positions.enumerate() {
            source.prefetch(head.row(position + ROWS_AHEAD), width);
            source.copy_row(simd, head.row(position), width, 1.0, self.row_mut(row));
        });
    }

    /// Fills the first columns with the rows of `source`.
    pub fn transpose_from(&mut self, isa: Isa, source: Matrix<'_>) {
        vectorized!(isa, |simd| self.transpose_squares(simd, source));
    }

    /// `source` must have room for whole vectors, and this buffer for as many rows.
    #[inline(always)]
    fn transpose_squares<T: Target>(&mut self, simd: T, source: Matrix<'_>) {
        for first_row in (0..source.rows).step_by(T::LANES) {
            for first_column in (0..source.columns).step_by(T::LANES) {
                let mut square = [simd.splat(0.0); MAX_LANES];
                for (index, vector) in square[..T::LANES].iter_mut().enumerate() {
                    let row = (first_row + index).min(source.rows - 1);
                    *vector = simd.load_whole(source.data, row * source.row_stride + first_column);
                }
                // Each shuffle moves one bit of an element's index from its column to its row.
                square = shuffled::<T>(shuffled::<T>(square));
                if const { T::LANES >= 8 } {
                    square = shuffled::<T>(square);
                }
                if const { T::LANES == 16 } {
                    square = shuffled::<T>(square);
                }
                for (index, &vector) in square[..T::LANES].iter().enumerate() {
                    let at = (first_column + index) * self.stride + first_row;
                    simd.store_whole(vector, self.data, at);
                }
            }
        }
    }
}

/// Interleaves the two halves of a square of as many vectors as each has lanes.
#[inline(always)]
fn shuffled<T: Target>(square: [T::Vector; MAX_LANES]) -> [T::Vector; MAX_LANES] {
    let mut result = square;
    for index in 0..T::LANES / 2 {
        let (low, high) = square[index].interleave(square[index + T::LANES / 2]);
        result[2 * index] = low;
        result[2 * index + 1] = high;
    }
    result
}

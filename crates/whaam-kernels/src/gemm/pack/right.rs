//! Packs a matmul's right operand, so that the micro-kernel reads it from consecutive addresses.
//!
//! The columns are cut into tiles as wide as the micro-kernel's, and each tile holds all its rows one
//! after the other. With tiles of two columns, that would be:
//!
//! ```text
//! a b c
//! d e f    ->    a b d e g h    c 0 f 0 i 0
//! g h i
//! ```
//!
//! Zeros pad the last tile's rows to whole vectors, and nothing uses what lies beyond those.
//!
//! The operand is `[depth, columns]`, so each row is one *step*: one term of each sum. A *band* is a
//! few rows that are copied together.

use std::ops::Range;

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

use crate::Isa;
use crate::gemm::matrix::Matrix;
use crate::simd::{LINE_FLOATS, MAX_LANES, Target, prefetch};

/// A packed right operand, or a block of one.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a> {
    pub data: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    pub tile_columns: usize,
    /// The distance between two tiles.
    pub tile_stride: usize,
}

impl<'a> Packed<'a> {
    /// A view of `data`, which is already packed for `isa`.
    #[inline]
    pub fn new(isa: Isa, data: &'a [f32], rows: usize, columns: usize) -> Self {
        let tile_columns = isa.tile_columns();
        Self { data, rows, columns, tile_columns, tile_stride: rows * tile_columns }
    }

    /// Packs `matrix` into `scratch`.
    #[inline]
    pub fn pack(isa: Isa, matrix: Matrix<'_>, scratch: &'a mut [f32]) -> Self {
        pack_rows_into(isa, matrix, 0, matrix.rows, scratch);
        Self::new(isa, scratch, matrix.rows, matrix.columns)
    }

    /// These rows and columns. The first column must be the first of a tile.
    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let first_tile = columns.start / self.tile_columns;
        let start = first_tile * self.tile_stride + rows.start * self.tile_columns;
        let data = self.data.get(start..).unwrap_or_default();
        Self { data, rows: rows.len(), columns: columns.len(), ..self }
    }

    /// The same memory as a matrix with one row for each tile.
    pub fn tiles_as_rows(self) -> Matrix<'a> {
        let tile_count = self.columns.div_ceil(self.tile_columns);
        let tile_len = self.rows * self.tile_columns;
        Matrix::with_row_stride(self.data, tile_count, tile_len, self.tile_stride)
    }
}

/// Packs `matrix` as the rows from `first_row` on of the matrix in `packed`, which has `depth` rows.
pub(crate) fn pack_rows_into(
    isa: Isa,
    matrix: Matrix<'_>,
    first_row: usize,
    depth: usize,
    packed: &mut [f32],
) {
    let packed = &mut packed[first_row * isa.tile_columns()..];
    vectorized!(isa, |simd| pack(simd, matrix, depth, packed));
}

#[inline(always)]
fn pack<T: Target>(simd: T, matrix: Matrix<'_>, depth: usize, packed: &mut [f32]) {
    if matrix.column_stride == 1 {
        copy_rows(simd, matrix, depth, packed);
    } else if const { T::LANES == MAX_LANES } && matrix.row_stride == 1 {
        transpose_by_sixteens(simd, matrix, depth, packed);
    } else {
        transpose_by_fours(simd, matrix, depth, packed);
    }
}

/// Where the first row of `column` goes, with tiles of `width` columns and `depth` rows.
#[inline(always)]
fn column_offset(column: usize, width: usize, depth: usize) -> usize {
    column / width * width * depth + column % width
}

/// Packs a matrix with contiguous rows. It takes a band of rows at a time, so that reads are long
/// and writes fill whole cache lines of one tile.
#[inline(always)]
fn copy_rows<T: Target>(simd: T, matrix: Matrix<'_>, depth: usize, packed: &mut [f32]) {
    const BAND: usize = 4;
    let Matrix { data, rows, columns, row_stride, .. } = matrix;
    let width = simd.tile_columns();
    for first_row in (0..rows).step_by(BAND) {
        for column in (0..columns).step_by(width) {
            for row in first_row..rows.min(first_row + BAND) {
                let source = &data[row * row_stride + column..];
                for line in (0..width).step_by(LINE_FLOATS) {
                    prefetch(source.as_ptr().wrapping_add(BAND * row_stride + line));
                }

                let target = &mut packed[column * depth + row * width..][..width];
                let len = columns - column;
                if len >= width {
                    for at in (0..width).step_by(T::LANES) {
                        simd.store_whole(simd.load_whole(source, at), target, at);
                    }
                    continue;
                }
                // The widened micro-kernel reads AVX2's layout with the widest vectors, so pad to those.
                for at in (0..len.next_multiple_of(MAX_LANES).min(width)).step_by(T::LANES) {
                    let lanes = len.saturating_sub(at).min(T::LANES);
                    simd.store_whole(simd.load(source, at.min(len), lanes), target, at);
                }
            }
        }
    }
}

/// Packs a matrix with contiguous columns, by transposing squares of 16 x 16 in registers.
#[inline(always)]
fn transpose_by_sixteens<T: Target>(simd: T, matrix: Matrix<'_>, depth: usize, packed: &mut [f32]) {
    let Matrix { data, rows, columns, column_stride, .. } = matrix;
    let width = simd.tile_columns();
    for first_column in (0..columns).step_by(MAX_LANES) {
        let source = &data[first_column * column_stride..];
        let target = &mut packed[column_offset(first_column, width, depth)..];
        for_vectors!(T, rows, |first_row, row_count| {
            let mut square = [simd.splat(0.0); MAX_LANES];
            for (column, vector) in square.iter_mut().enumerate() {
                if first_column + column < columns {
                    let at = column * column_stride + first_row;
                    prefetch(source.as_ptr().wrapping_add(at + MAX_LANES * column_stride));
                    *vector = simd.load(source, at, row_count);
                }
            }
            // Each shuffle moves one bit of an element's index from its column to its row.
            square = shuffled::<T>(shuffled::<T>(shuffled::<T>(shuffled::<T>(square))));
            for (row, &vector) in square.iter().enumerate() {
                if row < row_count {
                    simd.store_whole(vector, target, (first_row + row) * width);
                }
            }
        });
    }
}

/// Interleaves the elements of a square's two halves, like a perfect shuffle of cards.
#[inline(always)]
fn shuffled<T: Target>(square: [T::Vector; MAX_LANES]) -> [T::Vector; MAX_LANES] {
    let mut result = square;
    for index in 0..MAX_LANES / 2 {
        let (low, high) = square[index].interleave(square[index + MAX_LANES / 2]);
        result[2 * index] = low;
        result[2 * index + 1] = high;
    }
    result
}

/// Packs a matrix with any strides, four columns at a time. Where those are contiguous, it
/// transposes squares of 4 x 4 in registers.
#[inline(always)]
fn transpose_by_fours<T: Target>(simd: T, matrix: Matrix<'_>, depth: usize, packed: &mut [f32]) {
    let Matrix { data, rows, columns, row_stride, column_stride } = matrix;
    let width = simd.tile_columns();
    for first_column in (0..columns.next_multiple_of(width)).step_by(4) {
        let target = &mut packed[column_offset(first_column, width, depth)..];
        let mut rows_done = 0;
        if row_stride == 1 && first_column + 4 <= columns {
            rows_done = rows / 4 * 4;
            let column =
                |index: usize| &data[(first_column + index) * column_stride..][..rows_done];
            let sources = [column(0), column(1), column(2), column(3)];
            for row in (0..rows_done).step_by(4) {
                // The next four columns take turns, so that each gets one prefetch for a cache line.
                prefetch(sources[row / 4 % 4].as_ptr().wrapping_add(4 * column_stride + row));
                let target = &mut target[row * width..][..3 * width + 4];
                for (index, vector) in transposed_square(simd, &sources, row).iter().enumerate() {
                    vector.store_slice(&mut target[index * width..][..4]);
                }
            }
        }
        for row in rows_done..rows {
            for (column, slot) in (first_column..).zip(&mut target[row * width..][..4]) {
                *slot = if column < columns { matrix.get(row, column) } else { 0.0 };
            }
        }
    }
}

/// The four rows from `first_row` of four `columns`.
#[inline(always)]
fn transposed_square<T: Target>(
    simd: T,
    columns: &[&[f32]; 4],
    first_row: usize,
) -> [f32x4<T::Token>; 4] {
    let mut square = [f32x4::splat(simd.token(), 0.0); 4];
    for (vector, column) in square.iter_mut().zip(columns) {
        *vector = f32x4::from_slice(simd.token(), &column[first_row..first_row + 4]);
    }
    let (even_top, even_bottom) = square[0].interleave(square[2]);
    let (odd_top, odd_bottom) = square[1].interleave(square[3]);
    let (row_0, row_1) = even_top.interleave(odd_top);
    let (row_2, row_3) = even_bottom.interleave(odd_bottom);
    [row_0, row_1, row_2, row_3]
}

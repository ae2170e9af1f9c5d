//! Brings operands into the layouts that the micro-kernel reads.
//!
//! A packed right operand is a sequence of tiles. Each holds all its rows, one after the other, at
//! the instruction set's tile width and padded with zeros.

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

use super::tile::ROWS;
use crate::Isa;
use crate::isa::{Target, prefetch};

/// A matrix with any strides.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub data: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

impl Matrix<'_> {
    /// The part that starts at this row and column.
    pub fn from(self, row: usize, column: usize) -> Self {
        let start = row * self.row_stride + column * self.column_stride;
        Self { data: self.data.get(start..).unwrap_or_default(), ..self }
    }
}

/// Rows of a left operand, in panels of [`ROWS`].
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    pub data: &'a [f32],
    pub row_stride: usize,
    pub depth_stride: usize,
    pub panel_stride: usize,
}

/// A transposed panel keeps its rows in this many floats, so that one vector move fills them.
const SLOT: usize = 8;

impl<'a> Strip<'a> {
    /// Reads `matrix` where it lies.
    pub fn direct(Matrix { data, row_stride, column_stride }: Matrix<'a>) -> Self {
        Self { data, row_stride, depth_stride: column_stride, panel_stride: ROWS * row_stride }
    }

    /// A strip that [`put_column`] has filled.
    pub fn transposed(data: &'a [f32], depth: usize) -> Self {
        Self { data, row_stride: 1, depth_stride: SLOT, panel_stride: panel_stride(depth) }
    }

    /// Makes a strip of the first `rows` and `depth` columns of `matrix`. One whose columns are
    /// contiguous is copied, since reading it where it lies would take a cache line for each step.
    pub fn of(
        isa: Isa,
        matrix: Matrix<'a>,
        rows: usize,
        depth: usize,
        scratch: &'a mut [f32],
    ) -> Self {
        if matrix.row_stride != 1 || matrix.column_stride <= SLOT {
            return Self::direct(matrix);
        }
        vectorized!(isa, |_t| for step in 0..depth {
            let column = &matrix.data[step * matrix.column_stride..];
            for line in (0..rows + 15).step_by(16) {
                prefetch(column.as_ptr().wrapping_add(8 * matrix.column_stride + line));
            }
            put_column(column, rows, step, depth, scratch);
        });
        Self::transposed(scratch, depth)
    }
}

/// The extra line keeps panels from meeting in one set of the cache.
fn panel_stride(depth: usize) -> usize {
    depth * SLOT + 16
}

/// Puts the first `rows` elements of `column` into a transposed strip, as its column `step`.
#[inline(always)]
pub(crate) fn put_column(
    column: &[f32],
    rows: usize,
    step: usize,
    depth: usize,
    strip: &mut [f32],
) {
    for panel in 0..rows.div_ceil(ROWS) {
        let slot = &mut strip[panel * panel_stride(depth) + step * SLOT..][..SLOT];
        let source = &column[panel * ROWS..];
        match source.first_chunk::<SLOT>() {
            Some(whole) => slot.copy_from_slice(whole),
            None => slot[..source.len()].copy_from_slice(source),
        }
    }
}

/// Packs the first `rows` and `columns` of `matrix` into `packed`, whose tiles have `depth` rows.
pub(crate) fn pack_right(
    isa: Isa,
    matrix: Matrix<'_>,
    [rows, columns]: [usize; 2],
    depth: usize,
    packed: &mut [f32],
) {
    vectorized!(isa, |t| match matrix.column_stride {
        1 => pack_rows(t, matrix, [rows, columns], depth, packed),
        _ => pack_columns(t, matrix, [rows, columns], depth, packed),
    });
}

/// Takes a few rows at a time, so that reads are long and writes fill whole lines of one tile.
#[inline(always)]
fn pack_rows<T: Target>(
    t: T,
    matrix: Matrix<'_>,
    [rows, columns]: [usize; 2],
    depth: usize,
    packed: &mut [f32],
) {
    const BAND: usize = 4;
    let width = t.tile_columns();
    for band in (0..rows).step_by(BAND) {
        for column in (0..columns).step_by(width) {
            for row in band..rows.min(band + BAND) {
                let source = &matrix.data[row * matrix.row_stride + column..];
                for line in (0..width).step_by(16) {
                    prefetch(source.as_ptr().wrapping_add(BAND * matrix.row_stride + line));
                }
                let target = &mut packed[column * depth + row * width..][..width];
                if columns - column >= width {
                    target.copy_from_slice(&source[..width]);
                } else {
                    target.fill(0.0);
                    target[..columns - column].copy_from_slice(&source[..columns - column]);
                }
            }
        }
    }
}

/// Transposes blocks of four by four where the matrix's columns are contiguous.
#[inline(always)]
fn pack_columns<T: Target>(
    t: T,
    matrix: Matrix<'_>,
    [rows, columns]: [usize; 2],
    depth: usize,
    packed: &mut [f32],
) {
    let (width, Matrix { data, row_stride, column_stride }) = (t.tile_columns(), matrix);
    for first in (0..columns.next_multiple_of(width)).step_by(4) {
        let target = &mut packed[first / width * width * depth + first % width..];
        let mut done = 0;
        if row_stride == 1 && first + 4 <= columns {
            done = rows / 4 * 4;
            let source = [0, 1, 2, 3].map(|index| &data[(first + index) * column_stride..][..done]);
            for row in (0..done).step_by(4) {
                prefetch(source[row / 4 % 4].as_ptr().wrapping_add(4 * column_stride + row));
                let mut block = [f32x4::splat(t.simd(), 0.0); 4];
                for (vector, source) in block.iter_mut().zip(source) {
                    *vector = f32x4::from_slice(t.simd(), &source[row..row + 4]);
                }
                let ((a, b), (c, d)) =
                    (block[0].interleave(block[2]), block[1].interleave(block[3]));
                let ((a, c), (b, d)) = (a.interleave(c), b.interleave(d));
                let target = &mut target[row * width..][..3 * width + 4];
                for (index, vector) in [a, c, b, d].into_iter().enumerate() {
                    vector.store_slice(&mut target[index * width..][..4]);
                }
            }
        }
        for row in done..rows {
            for (column, slot) in (first..).zip(&mut target[row * width..][..4]) {
                *slot = if column < columns {
                    data[row * row_stride + column * column_stride]
                } else {
                    0.0
                };
            }
        }
    }
}

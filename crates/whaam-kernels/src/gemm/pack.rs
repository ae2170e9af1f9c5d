//! Brings operands into the layouts that the micro-kernel reads.
//!
//! A packed right operand is a sequence of tiles. Each holds all its rows, one after the other, at
//! the instruction set's tile width. Zeros pad a row to whole vectors, and nothing reads beyond those.

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

use super::tile::ROWS;
use crate::Isa;
use crate::simd::isa::{Target, prefetch};

/// A matrix with any strides.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub data: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a> Matrix<'a> {
    pub fn row_major(data: &'a [f32], row_stride: usize) -> Self {
        Self { data, row_stride, column_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        Self { data: self.data, row_stride: self.column_stride, column_stride: self.row_stride }
    }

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
pub(super) const SLOT: usize = 8;

impl<'a> Strip<'a> {
    /// Reads `matrix` where it lies.
    pub fn direct(Matrix { data, row_stride, column_stride }: Matrix<'a>) -> Self {
        Self { data, row_stride, depth_stride: column_stride, panel_stride: ROWS * row_stride }
    }

    /// Makes a strip of the first `rows` and `depth` columns of `matrix`. One whose rows are not
    /// contiguous is copied, since reading it where it lies would take a cache line for each step.
    pub fn of(
        isa: Isa,
        matrix: Matrix<'a>,
        [rows, depth]: [usize; 2],
        room: &'a mut [f32],
    ) -> Self {
        match matrix {
            Matrix { column_stride: 1, .. } => Self::direct(matrix),
            Matrix { row_stride: 1, column_stride: 1.., .. } => {
                Self::transposed(isa, [(matrix, depth)], [rows, depth], room)
            }
            Matrix { data, row_stride, column_stride } => {
                for row in 0..rows {
                    for step in 0..depth {
                        room[row * depth + step] = data[row * row_stride + step * column_stride];
                    }
                }
                Self::direct(Matrix::row_major(room, depth))
            }
        }
    }

    /// Joins matrices with contiguous columns, each of which gives some steps of the depth.
    pub fn transposed<'m>(
        isa: Isa,
        pieces: impl IntoIterator<Item = (Matrix<'m>, usize)>,
        [rows, depth]: [usize; 2],
        room: &'a mut [f32],
    ) -> Self {
        // The extra line keeps panels from meeting in one set of the cache.
        let (panel_stride, mut done) = (depth * SLOT + 16, 0);
        for (matrix, steps) in pieces {
            vectorized!(isa, |_t| transpose(
                matrix,
                [rows, steps],
                panel_stride,
                &mut room[done * SLOT..]
            ));
            done += steps;
        }
        Self { data: room, row_stride: 1, depth_stride: SLOT, panel_stride }
    }

    pub fn panel(self, index: usize) -> Matrix<'a> {
        let data = self.data.get(index * self.panel_stride..).unwrap_or_default();
        Matrix { data, row_stride: self.row_stride, column_stride: self.depth_stride }
    }
}

/// A packed right operand, or a part of one.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a> {
    pub data: &'a [f32],
    pub tile_stride: usize,
}

impl<'a> Packed<'a> {
    /// Tiles of `depth` rows that follow one another.
    pub fn new(isa: Isa, data: &'a [f32], depth: usize) -> Self {
        Self { data, tile_stride: depth * isa.tile_columns() }
    }

    /// Packs the first `depth` rows and `columns` of `matrix` into `room`.
    pub fn of(
        isa: Isa,
        matrix: Matrix<'_>,
        [depth, columns]: [usize; 2],
        room: &'a mut [f32],
    ) -> Self {
        pack_right(isa, matrix, [depth, columns], depth, room);
        Self::new(isa, room, depth)
    }

    /// The part that starts at this row, and at this column, which is the first of a tile.
    pub fn from(self, isa: Isa, row: usize, column: usize) -> Self {
        let start = column / isa.tile_columns() * self.tile_stride + row * isa.tile_columns();
        Self { data: self.data.get(start..).unwrap_or_default(), ..self }
    }
}

/// Copies a band of contiguous columns at a time, while the next band is on its way from memory.
#[inline(always)]
fn transpose(
    matrix: Matrix<'_>,
    [rows, depth]: [usize; 2],
    panel_stride: usize,
    strip: &mut [f32],
) {
    const BAND: usize = 16;
    let stride = matrix.column_stride;
    for band in (0..depth).step_by(BAND) {
        let steps = BAND.min(depth - band);
        for (panel, row) in (0..rows).step_by(ROWS).enumerate() {
            let source = &matrix.data[band * stride + row..];
            let slots = strip[panel * panel_stride + band * SLOT..][..steps * SLOT]
                .as_chunks_mut::<SLOT>()
                .0;
            if source.len() < (steps - 1) * stride + SLOT {
                for (slot, column) in slots.iter_mut().zip(source.chunks(stride)) {
                    slot.iter_mut().zip(column).for_each(|(slot, &value)| *slot = value);
                }
                continue;
            }
            for (step, slot) in slots.iter_mut().enumerate() {
                let column = source.as_ptr().wrapping_add(step * stride);
                prefetch(column.wrapping_add(BAND * stride + ROWS));
                // SAFETY: the test above shows that a whole slot can be read at the last step.
                *slot = unsafe { column.cast::<[f32; SLOT]>().read() };
            }
        }
    }
}

/// The lanes of the widest vector.
const PADDED: usize = 16;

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
        _ if matrix.row_stride == 1 && t.tile_columns() > PADDED =>
            pack_wide_columns(t, matrix, [rows, columns], depth, packed),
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
                    for at in (0..width).step_by(T::LANES) {
                        t.store(t.load(source, at, T::LANES), target, at, T::LANES);
                    }
                } else {
                    let len = columns - column;
                    for at in (0..len.next_multiple_of(PADDED).min(width)).step_by(T::LANES) {
                        let lanes = len.saturating_sub(at).min(T::LANES);
                        t.store(t.load(source, at.min(len), lanes), target, at, T::LANES);
                    }
                }
            }
        }
    }
}

/// Transposes contiguous columns in squares of whole cache lines, for vectors that are that wide.
#[inline(always)]
fn pack_wide_columns<T: Target>(
    t: T,
    matrix: Matrix<'_>,
    [rows, columns]: [usize; 2],
    depth: usize,
    packed: &mut [f32],
) {
    assert_eq!(T::LANES, PADDED);
    let (width, stride) = (t.tile_columns(), matrix.column_stride);
    for first in (0..columns).step_by(PADDED) {
        let source = &matrix.data[first * stride..];
        let target = &mut packed[first / width * width * depth + first % width..];
        for_vectors!(T, rows, |row, lanes| {
            let mut square = [t.splat(0.0); PADDED];
            for (index, vector) in square.iter_mut().enumerate() {
                if first + index < columns {
                    prefetch(source.as_ptr().wrapping_add((index + PADDED) * stride + row));
                    *vector = t.load(source, index * stride + row, lanes);
                }
            }
            square = riffled::<T>(riffled::<T>(riffled::<T>(riffled::<T>(square))));
            for (index, &vector) in square.iter().enumerate() {
                if index < lanes {
                    t.store(vector, target, (row + index) * width, T::LANES);
                }
            }
        });
    }
}

/// Interleaves the two halves of a square. Four such rounds transpose it.
#[inline(always)]
fn riffled<T: Target>(square: [T::Vector; PADDED]) -> [T::Vector; PADDED] {
    let mut mixed = square;
    for index in 0..PADDED / 2 {
        (mixed[2 * index], mixed[2 * index + 1]) =
            square[index].interleave(square[index + PADDED / 2]);
    }
    mixed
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
                for (vector, source) in block.iter_mut().zip(&source) {
                    *vector = f32x4::from_slice(t.simd(), &source[row..row + 4]);
                }
                let ((a, b), (c, d)) =
                    (block[0].interleave(block[2]), block[1].interleave(block[3]));
                let ((a, c), (b, d)) = (a.interleave(c), b.interleave(d));
                let target = &mut target[row * width..][..3 * width + 4];
                for (index, vector) in [a, c, b, d].iter().enumerate() {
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

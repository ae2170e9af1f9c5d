//! Prepares an operand that may be stored in 16 bits, and widens it on the way.
//!
//! A frozen weight can then stay in the type that its file has, and an activation in bf16, and no
//! copy in f32 ever exists. A small piece at a time is widened into a buffer in the L1 cache, and
//! packed from there.

use std::ops::Range;

use super::{Packed, Strip, pack_rows_into};
use crate::gemm::blocking::MAX_TASK_COLUMNS;
use crate::gemm::matrix::Matrix;
use crate::gemm::prefetch::Region;
use crate::shape::chunks_of;
use crate::{Floats, Isa, NarrowType};

/// The floats in a piece, which must hold a row of the widest block.
const PIECE_LEN: usize = MAX_TASK_COLUMNS;

/// A matrix in any type of float. A narrow one must have contiguous rows or columns.
#[derive(Clone, Copy)]
pub(crate) enum StoredMatrix<'a> {
    F32(Matrix<'a>),
    Narrow(NarrowType, Matrix<'a, u16>),
}

impl<'a> StoredMatrix<'a> {
    /// The matrix from `offset` in `data`, with these distances between rows and between columns.
    pub fn new(
        data: Floats<'a>,
        offset: usize,
        [rows, columns]: [usize; 2],
        [row_stride, column_stride]: [usize; 2],
    ) -> Self {
        match data {
            Floats::F32(data) => {
                let data = data.get(offset..).unwrap_or_default();
                Self::F32(Matrix { data, rows, columns, row_stride, column_stride })
            }
            Floats::Narrow(narrow_type, data) => {
                let data = data.get(offset..).unwrap_or_default();
                Self::Narrow(narrow_type, Matrix { data, rows, columns, row_stride, column_stride })
            }
        }
    }

    /// The numbers of rows and of columns.
    pub fn shape(self) -> [usize; 2] {
        match self {
            Self::F32(matrix) => [matrix.rows, matrix.columns],
            Self::Narrow(_, matrix) => [matrix.rows, matrix.columns],
        }
    }

    pub fn as_f32(self) -> Option<Matrix<'a>> {
        match self {
            Self::F32(matrix) => Some(matrix),
            Self::Narrow(..) => None,
        }
    }

    pub fn transposed(self) -> Self {
        match self {
            Self::F32(matrix) => Self::F32(matrix.transposed()),
            Self::Narrow(narrow_type, matrix) => Self::Narrow(narrow_type, matrix.transposed()),
        }
    }

    /// These rows and columns.
    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        match self {
            Self::F32(matrix) => Self::F32(matrix.block(rows, columns)),
            Self::Narrow(narrow_type, matrix) => {
                Self::Narrow(narrow_type, matrix.block(rows, columns))
            }
        }
    }

    /// Its memory, for prefetching.
    pub fn region(self) -> Region {
        match self {
            Self::F32(matrix) => Region::of_matrix(matrix),
            Self::Narrow(_, matrix) => Region::of_matrix(matrix),
        }
    }

    /// The matrix in f32: itself, or a copy in `buffer` that is contiguous along the same axis.
    pub fn widened<'b>(self, isa: Isa, buffer: &'b mut [f32]) -> Matrix<'b>
    where
        'a: 'b,
    {
        match self {
            Self::F32(matrix) => matrix,
            Self::Narrow(narrow_type, matrix) if matrix.column_stride == 1 => {
                let Matrix { rows, columns, .. } = matrix;
                // The rows of an empty block may start past the end of the data.
                if columns > 0 {
                    for (row, floats) in buffer[..rows * columns].chunks_mut(columns).enumerate() {
                        narrow_type.widen(isa, matrix.row(row), floats);
                    }
                }
                Matrix::row_major(buffer, rows, columns)
            }
            Self::Narrow(_, matrix) => {
                assert!(matrix.row_stride == 1);
                self.transposed().widened(isa, buffer).transposed()
            }
        }
    }

    /// Prepares it as a left operand.
    pub fn strip<'s>(self, isa: Isa, scratch: &'s mut [f32]) -> Strip<'s>
    where
        'a: 's,
    {
        match self {
            Self::F32(matrix) => Strip::new(isa, matrix, scratch),
            Self::Narrow(narrow_type, matrix) => {
                if isa.uses_bf16
                    && narrow_type == NarrowType::Bf16
                    && let Some(strip) = Strip::of_bf16_pairs(matrix)
                {
                    return strip;
                }
                let (buffer, scratch) = scratch.split_at_mut(matrix.rows * matrix.columns);
                Strip::new(isa, self.widened(isa, buffer), scratch)
            }
        }
    }

    /// Packs it as a right operand.
    pub fn pack(self, isa: Isa, scratch: &mut [f32]) -> Packed<'_> {
        let [depth, columns] = self.shape();
        self.pack_rows_into(isa, 0, depth, scratch);
        Packed::new(isa, scratch, depth, columns)
    }

    /// Packs it as the rows from `first_row` on of the matrix in `packed`, which has `depth` rows.
    pub fn pack_rows_into(self, isa: Isa, first_row: usize, depth: usize, packed: &mut [f32]) {
        let matrix = match self {
            Self::F32(matrix) => return pack_rows_into(isa, matrix, first_row, depth, packed),
            Self::Narrow(_, matrix) => matrix,
        };
        let piece_columns = if matrix.column_stride == 1 { PIECE_LEN } else { isa.tile_columns() };
        let mut buffer = [0.0; PIECE_LEN];
        for columns in chunks_of(0..matrix.columns, piece_columns) {
            let tiles = &mut packed[columns.start * depth..];
            for rows in chunks_of(0..matrix.rows, PIECE_LEN / columns.len()) {
                let piece = self.block(rows.clone(), columns.clone()).widened(isa, &mut buffer);
                pack_rows_into(isa, piece, first_row + rows.start, depth, tiles);
            }
        }
    }
}

//! Packs a right operand of 16-bit floats, and widens it on the way.
//!
//! A frozen weight can then stay in the type that its file has, and no copy in f32 ever exists. A
//! small piece at a time is widened into a buffer in the L1 cache, and packed from there.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::{Packed, pack_rows_into};
use crate::Isa;
use crate::gemm::blocking::MAX_TASK_COLUMNS;
use crate::gemm::matrix::Matrix;
use crate::shape::chunks_of;

/// The floats in a piece, which must hold a row of the widest block.
const PIECE_LEN: usize = MAX_TASK_COLUMNS;

/// A type of float with 16 bits.
#[derive(Clone, Copy, Debug)]
pub enum NarrowType {
    /// IEEE 754's half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl NarrowType {
    fn widen(self, bits: &[u16], floats: &mut [f32]) {
        match self {
            Self::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(floats),
            Self::Bf16 => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(floats),
        }
    }
}

/// Packs `matrix`, whose rows or columns must be contiguous, into `scratch`.
pub(crate) fn pack_narrow<'s>(
    isa: Isa,
    narrow_type: NarrowType,
    matrix: Matrix<'_, u16>,
    scratch: &'s mut [f32],
) -> Packed<'s> {
    let Matrix { rows: depth, columns, .. } = matrix;
    let mut buffer = [0.0; PIECE_LEN];
    if matrix.column_stride == 1 {
        for rows in chunks_of(0..depth, PIECE_LEN / columns.max(1)) {
            let piece = widened(narrow_type, matrix.row_block(rows.clone()), &mut buffer);
            pack_rows_into(isa, piece, rows.start, depth, scratch);
        }
    } else {
        let tile_columns = isa.tile_columns();
        for tile in chunks_of(0..columns, tile_columns) {
            for rows in chunks_of(0..depth, PIECE_LEN / tile_columns) {
                let source = matrix.block(rows.clone(), tile.clone()).transposed();
                let piece = widened(narrow_type, source, &mut buffer).transposed();
                pack_rows_into(isa, piece, rows.start, depth, &mut scratch[tile.start * depth..]);
            }
        }
    }
    Packed::new(isa, scratch, depth, columns)
}

/// A row-major copy of `matrix`, whose rows are contiguous.
fn widened<'b>(
    narrow_type: NarrowType,
    matrix: Matrix<'_, u16>,
    buffer: &'b mut [f32],
) -> Matrix<'b> {
    assert!(matrix.column_stride == 1);
    for row in 0..matrix.rows {
        narrow_type.widen(matrix.row(row), &mut buffer[row * matrix.columns..][..matrix.columns]);
    }
    Matrix::row_major(buffer, matrix.rows, matrix.columns)
}

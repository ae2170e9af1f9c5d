//! Weights that never change, packed once instead of in every matmul.
//!
//! The packed form is then the only copy, so this module also reads it back: whole, or a column at a
//! time for an embedding that shares the weight.
//!
//! A weight is `[depth, columns]`. Packing cuts it into *tiles* of a few vectors of columns, as
//! `pack/right.rs` shows. A *task* is one thread's share of the work.

use super::matrix::Matrix;
use super::pack::pack_rows_into;
use crate::shape::position;
use crate::{Isa, Workers};

/// The columns that one task packs: a whole number of tiles on every instruction set.
const TASK_COLUMNS: usize = 64;

/// The sizes of a right operand that is packed once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prepacked {
    /// Its rows.
    pub depth: usize,
    /// Its columns.
    pub columns: usize,
}

impl Prepacked {
    /// The number of floats that it takes.
    pub fn len(self, isa: Isa) -> usize {
        self.depth * self.columns.next_multiple_of(isa.tile_columns())
    }

    /// Packs a matrix with these distances between rows and between columns.
    pub fn pack(
        self,
        workers: &mut Workers<'_>,
        data: &[f32],
        [row_stride, column_stride]: [usize; 2],
        packed: &mut [f32],
    ) {
        let isa = workers.isa;
        let Self { depth, columns } = self;
        let matrix = Matrix { data, rows: depth, columns, row_stride, column_stride };
        workers.for_chunks(packed, depth * TASK_COLUMNS, |offset, tiles| {
            let first_column = offset / depth;
            let task_columns = first_column..columns.min(first_column + TASK_COLUMNS);
            pack_rows_into(isa, matrix.block(0..depth, task_columns), 0, depth, tiles);
        });
    }

    /// Writes the matrix in row-major order.
    pub fn unpack(self, workers: &mut Workers<'_>, packed: &[f32], out: &mut [f32]) {
        let width = workers.isa.tile_columns();
        workers.for_rows(out, self.columns, |row, out| {
            for (tile, out) in out.chunks_mut(width).enumerate() {
                out.copy_from_slice(&packed[(tile * self.depth + row) * width..][..out.len()]);
            }
        });
    }

    /// Writes the indexed columns as rows. An index that names no column gives zeros.
    pub fn gather_columns(
        self,
        workers: &mut Workers<'_>,
        packed: &[f32],
        indices: &[i64],
        out: &mut [f32],
    ) {
        let width = workers.isa.tile_columns();
        workers.for_rows(out, self.depth, |row, out| {
            let Some(column) = position(indices[row], self.columns) else {
                return out.fill(0.0);
            };
            let tile = &packed[column / width * width * self.depth..];
            let values = tile[column % width..].iter().step_by(width);
            for (slot, &value) in out.iter_mut().zip(values) {
                *slot = value;
            }
        });
    }
}

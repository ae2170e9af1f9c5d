//! Weights that never change, kept in the layout that the micro-kernel reads.

use super::pack::{self, Matrix};
use crate::{Isa, Workers};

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
        let (isa, Self { depth, columns }, matrix) =
            (workers.isa, self, Matrix { data, row_stride, column_stride });
        workers.for_chunks(packed, depth * 64, |at, tiles| {
            let first = at / depth;
            pack::pack_right(
                isa,
                matrix.from(0, first),
                [depth, (columns - first).min(64)],
                depth,
                tiles,
            );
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
            match crate::movement::gather::position(indices[row], self.columns) {
                Some(column) => {
                    let values = packed[column / width * width * self.depth + column % width..]
                        .iter()
                        .step_by(width);
                    out.iter_mut().zip(values).for_each(|(out, &value)| *out = value);
                }
                None => out.fill(0.0),
            }
        });
    }
}

//! Prepares rows of a matmul's left operand.
//!
//! The operand is `[rows, depth]`, so each column is one *step*: one term of each sum. A *panel* is up
//! to six rows, which the micro-kernel multiplies at once. A *band* is a few steps that are copied
//! together.
//!
//! Contiguous rows are read where they lie. A transposed matrix, as in a weight's gradient, is not:
//! a panel would touch a new cache line at each step and use only six floats of it. So its panels are
//! copied out, each with its steps one after the other:
//!
//! ```text
//! step 0            step 1            step 2
//! r0 .. r5  -  -    r0 .. r5  -  -    r0 .. r5  -  -
//! ```

use crate::Isa;
use crate::gemm::matrix::Matrix;
use crate::gemm::microkernel::PANEL_ROWS;
use crate::simd::{LINE_FLOATS, prefetch};

/// The floats that one step takes in a copied panel. Two are spare, so that one vector move fills it.
pub(crate) const TRANSPOSED_STEP: usize = 8;

/// Floats that are this far apart share a set of the L1 cache.
const L1_WAY_FLOATS: usize = 1024;

/// Some rows of a left operand, as panels of [`PANEL_ROWS`].
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    pub data: &'a [f32],
    pub rows: usize,
    pub depth: usize,
    /// The distance between the rows of one panel.
    pub row_stride: usize,
    pub step_stride: usize,
    pub panel_stride: usize,
    /// Whether each float holds two steps in bf16, which `depth` counts as one.
    pub is_paired: bool,
}

impl<'a> Strip<'a> {
    /// Reads `matrix` where it lies.
    pub fn in_place(matrix: Matrix<'a>) -> Self {
        Self {
            data: matrix.data,
            rows: matrix.rows,
            depth: matrix.columns,
            row_stride: matrix.row_stride,
            step_stride: matrix.column_stride,
            panel_stride: PANEL_ROWS * matrix.row_stride,
            is_paired: false,
        }
    }

    /// Reads a matrix of bf16 where it lies, if its rows are whole and aligned pairs of steps.
    pub fn of_bf16_pairs(matrix: Matrix<'a, u16>) -> Option<Self> {
        let Matrix { data, rows, columns, row_stride, column_stride } = matrix;
        if column_stride != 1 || columns % 2 == 1 || row_stride % 2 == 1 {
            return None;
        }
        let pairs = bytemuck::try_cast_slice(&data[..data.len() / 2 * 2]).ok()?;
        let pairs = Matrix::with_row_stride(pairs, rows, columns / 2, row_stride / 2);
        Some(Self { is_paired: true, ..Self::in_place(pairs) })
    }

    /// Whether the contiguous rows of a panel would all fall into one set of the L1 cache, and push
    /// each other out.
    pub fn rows_collide(row_stride: usize) -> bool {
        row_stride > 0 && row_stride.is_multiple_of(L1_WAY_FLOATS)
    }

    /// Copies `matrix`, whose rows are contiguous, to rows that fall into different sets of the cache.
    pub fn spread_out(matrix: Matrix<'_>, scratch: &'a mut [f32]) -> Self {
        let Matrix { rows, columns, .. } = matrix;
        let stride = columns.next_multiple_of(LINE_FLOATS) | LINE_FLOATS;
        for row in 0..rows {
            scratch[row * stride..][..columns].copy_from_slice(matrix.row(row));
        }
        Self::in_place(Matrix::with_row_stride(scratch, rows, columns, stride))
    }

    /// Reads `matrix` in place if its rows are contiguous, and otherwise copies it to `scratch`.
    pub fn new(isa: Isa, matrix: Matrix<'a>, scratch: &'a mut [f32]) -> Self {
        let Matrix { rows, columns: depth, row_stride, column_stride, .. } = matrix;
        if column_stride == 1 {
            return Self::in_place(matrix);
        }
        if row_stride == 1 && column_stride > 0 {
            return Self::transposed(isa, &mut [matrix].into_iter(), rows, depth, scratch);
        }
        for row in 0..rows {
            for step in 0..depth {
                scratch[row * depth + step] = matrix.get(row, step);
            }
        }
        Self::in_place(Matrix::row_major(scratch, rows, depth))
    }

    /// Copies matrices with contiguous columns to `scratch`, side by side. Each has all the `rows`,
    /// and together they have `depth` columns.
    pub fn transposed(
        isa: Isa,
        pieces: &mut dyn Iterator<Item = Matrix<'_>>,
        rows: usize,
        depth: usize,
        scratch: &'a mut [f32],
    ) -> Self {
        // The extra line keeps the panels from all falling into the same sets of the cache.
        let panel_stride = depth * TRANSPOSED_STEP + LINE_FLOATS;
        let mut first_step = 0;
        for piece in pieces {
            let target = &mut scratch[first_step * TRANSPOSED_STEP..];
            vectorized!(isa, |_simd| copy_panels(piece, panel_stride, target));
            first_step += piece.columns;
        }
        let step_stride = TRANSPOSED_STEP;
        Self {
            data: scratch,
            rows,
            depth,
            row_stride: 1,
            step_stride,
            panel_stride,
            is_paired: false,
        }
    }

    pub fn panel_count(self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    #[inline]
    pub fn panel(self, index: usize) -> Matrix<'a> {
        Matrix {
            data: self.data.get(index * self.panel_stride..).unwrap_or_default(),
            rows: PANEL_ROWS.min(self.rows - index * PANEL_ROWS),
            columns: self.depth,
            row_stride: self.row_stride,
            column_stride: self.step_stride,
        }
    }
}

/// Copies `matrix`, whose columns are contiguous, into panels. It takes a band of columns at a time,
/// which stays in cache for all panels while the next band is on its way from memory.
#[inline(always)]
fn copy_panels(matrix: Matrix<'_>, panel_stride: usize, target: &mut [f32]) {
    const BAND: usize = 8;
    let stride = matrix.column_stride;
    for first_step in (0..matrix.columns).step_by(BAND) {
        let step_count = BAND.min(matrix.columns - first_step);
        // What the band's last step reaches, if the two spare floats are read as well.
        let reach = (step_count - 1).saturating_mul(stride).saturating_add(TRANSPOSED_STEP);
        for (panel, first_row) in (0..matrix.rows).step_by(PANEL_ROWS).enumerate() {
            let source = &matrix.data[first_step * stride + first_row..];
            let band = &mut target[panel * panel_stride + first_step * TRANSPOSED_STEP..];
            let (steps, _) = band[..step_count * TRANSPOSED_STEP].as_chunks_mut();
            if source.len() < reach {
                copy_end_of_matrix(source, stride, steps);
                continue;
            }
            for (index, step) in steps.iter_mut().enumerate() {
                let column = source.as_ptr().wrapping_add(index * stride);
                prefetch(column.wrapping_add(BAND * stride + PANEL_ROWS));
                // SAFETY: `source` was just found to hold all that the last step reaches.
                *step = unsafe { column.cast::<[f32; TRANSPOSED_STEP]>().read() };
            }
        }
    }
}

/// Copies a band that is so near the end of the data that the spare floats cannot always be read.
#[inline(never)]
fn copy_end_of_matrix(source: &[f32], stride: usize, steps: &mut [[f32; TRANSPOSED_STEP]]) {
    for (step, column) in steps.iter_mut().zip(source.chunks(stride)) {
        match column.first_chunk() {
            Some(whole) => *step = *whole,
            None => step[..column.len()].copy_from_slice(column),
        }
    }
}

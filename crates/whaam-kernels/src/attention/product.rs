//! Attention's small matmuls, whose operands are in cache already.
//!
//! Their sums have only a few dozen terms, so the large matmul's set-up for each panel would take a good
//! part of the time. Here one call checks its operands once, and then runs through all tiles. The
//! columns are computed in whole vectors, for which a [`Buffer`] has room.

use super::buffer::Buffer;
use crate::Isa;
use crate::gemm::matrix::Matrix;
use crate::simd::MAX_LANES;
use crate::simd::registers::Registers;
#[cfg(target_arch = "x86_64")]
use crate::simd::registers::Widened;

/// What happens to the values that the output holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Output {
    Replace,
    Add,
}

/// Writes or adds `left * right` to the first rows and columns of `out`. The rows of `right` must be
/// contiguous, and readable up to a multiple of [`MAX_LANES`].
pub(super) fn multiply(
    isa: Isa,
    left: Matrix<'_>,
    right: Matrix<'_>,
    output: Output,
    out: &mut Buffer<'_>,
) {
    if left.rows == 0 || right.columns == 0 {
        return;
    }
    let padded_columns = right.columns.next_multiple_of(MAX_LANES);
    // The arithmetic saturates, since a stride that wrapped around would pass the check.
    let end = |rows: usize, stride: usize, rest: usize| {
        (rows - 1).saturating_mul(stride).saturating_add(rest)
    };
    assert!(left.columns == right.rows && right.column_stride == 1);
    assert!(end(left.rows, out.stride, padded_columns) <= out.data.len());
    if right.rows > 0 {
        let last_step = end(left.columns, left.column_stride, 0);
        assert!(end(left.rows, left.row_stride, last_step) < left.data.len());
        assert!(end(right.rows, right.row_stride, padded_columns) <= right.data.len());
    }

    let product =
        Product { left, right, output, out: out.data.as_mut_ptr(), out_stride: out.stride };
    #[cfg(target_arch = "x86_64")]
    if let Some(widened) = Widened::new(isa) {
        return widened.compiled_apart(
            #[inline(always)]
            || product.run(widened),
        );
    }
    vectorized!(isa, |simd| product.run(simd));
}

/// Operands that [`multiply`] has checked.
struct Product<'a> {
    left: Matrix<'a>,
    right: Matrix<'a>,
    output: Output,
    out: *mut f32,
    out_stride: usize,
}

impl Product<'_> {
    #[inline(always)]
    fn run<R: Registers>(&self, registers: R) {
        let vectors = self.right.columns.div_ceil(R::WIDTH);
        let mut done = 0;
        while done < vectors {
            let column = done * R::WIDTH;
            let count = (vectors - done).min(R::ACROSS);
            // SAFETY: all these vectors are inside the padded columns.
            unsafe {
                match count {
                    4 if const { R::ACROSS == 4 } => self.strip::<R, 4>(registers, column),
                    3 if const { R::ACROSS == 4 } => self.strip::<R, 3>(registers, column),
                    2 => self.strip::<R, 2>(registers, column),
                    _ => self.strip::<R, 1>(registers, column),
                }
            }
            done += count;
        }
    }

    /// Computes `N` vectors of all rows, so that those of the right operand stay in the L1 cache.
    ///
    /// # Safety
    ///
    /// The `N` vectors from `column` must be inside the padded columns.
    #[inline(always)]
    unsafe fn strip<R: Registers, const N: usize>(&self, registers: R, column: usize) {
        let mut row = 0;
        while row < self.left.rows {
            // Fewer than four rows would leave multipliers idle, so 7 and 8 are cut evenly.
            if matches!(self.left.rows - row, 1..=4 | 7 | 8) {
                // SAFETY: the row exists, and the caller guarantees the columns.
                unsafe { self.tile::<R, 4, N>(registers, row, column) };
                row += 4;
            } else {
                // SAFETY: as above.
                unsafe { self.tile::<R, 6, N>(registers, row, column) };
                row += 6;
            }
        }
    }

    /// Computes `M` rows of `N` vectors. Rows past the end repeat the last one, and are not stored.
    ///
    /// # Safety
    ///
    /// As for [`strip`](Self::strip), and `first_row` must exist.
    #[inline(always)]
    unsafe fn tile<R: Registers, const M: usize, const N: usize>(
        &self,
        registers: R,
        first_row: usize,
        column: usize,
    ) {
        let Self { left, right, .. } = self;
        let mut left_rows = [left.data.as_ptr(); M];
        for (row, start) in (first_row..).zip(&mut left_rows) {
            *start = start.wrapping_add(row.min(left.rows - 1) * left.row_stride);
        }

        let mut sums = [[registers.broadcast(0.0); N]; M];
        let mut right_row = right.data.as_ptr().wrapping_add(column);
        let mut left_offset = 0;
        for _ in 0..right.rows {
            let mut vectors = [registers.broadcast(0.0); N];
            for (index, vector) in vectors.iter_mut().enumerate() {
                // SAFETY: `multiply` has checked the row, and the caller guarantees the columns.
                *vector = unsafe { registers.load_from(right_row.add(index * R::WIDTH)) };
            }
            for (row_sums, left_row) in sums.iter_mut().zip(&left_rows) {
                // SAFETY: `multiply` has checked all elements of the left operand.
                let factor = registers.broadcast(unsafe { *left_row.add(left_offset) });
                for (sum, &vector) in row_sums.iter_mut().zip(&vectors) {
                    *sum = registers.multiply_add(vector, factor, *sum);
                }
            }
            right_row = right_row.wrapping_add(right.row_stride);
            left_offset += left.column_stride;
        }

        for (row, row_sums) in (first_row..).zip(&sums) {
            if row >= left.rows {
                break;
            }
            for (index, &sum) in row_sums.iter().enumerate() {
                // SAFETY: `multiply` has checked the row, and the caller guarantees the columns.
                unsafe {
                    let out = self.out.add(row * self.out_stride + column + index * R::WIDTH);
                    let is_added = self.output == Output::Add;
                    let sum =
                        if is_added { registers.add(sum, registers.load_from(out)) } else { sum };
                    registers.store_to(sum, out);
                }
            }
        }
    }
}

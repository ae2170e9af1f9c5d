//! The micro-kernel in AVX-512F, on operands that are packed for AVX2. One row of such a tile fills
//! one register, so it takes four tiles at a time. The sums are AVX2's, bit for bit.

use std::arch::x86_64::*;

use super::{Panel, ROWS, SLOT};

const LANES: usize = 16;

impl Panel<'_> {
    /// The panel must have been made for AVX2.
    #[target_feature(enable = "avx512f")]
    pub(super) fn multiply_widened(&self) {
        match self.rows {
            0 => {}
            1 => self.sweep_widened::<1>(),
            2 => self.sweep_widened::<2>(),
            3 => self.sweep_widened::<3>(),
            4 => self.sweep_widened::<4>(),
            5 => self.sweep_widened::<5>(),
            _ => self.sweep_widened::<ROWS>(),
        }
    }

    #[target_feature(enable = "avx512f")]
    fn sweep_widened<const M: usize>(&self) {
        let mut column = 0;
        while column < self.columns {
            let tiles = match (self.columns - column).div_ceil(LANES) {
                // One tile alone would wait for its own sums.
                5 => 3,
                tiles => tiles.min(4),
            };
            if let Some(distances) = self.beside_output {
                self.fetch::<M>(distances, column, tiles * LANES);
            }
            match tiles {
                1 => self.tiles::<M, 1>(column),
                2 => self.tiles::<M, 2>(column),
                3 => self.tiles::<M, 3>(column),
                _ => self.tiles::<M, 4>(column),
            }
            column += tiles * LANES;
        }
    }

    /// Computes the `N` tiles from `column` on, each of which holds at least one column.
    #[target_feature(enable = "avx512f")]
    fn tiles<const M: usize, const N: usize>(&self, column: usize) {
        let (mut left, mut right) = ([self.left.data.as_ptr(); M], [self.right.data.as_ptr(); N]);
        (0..M).for_each(|row| left[row] = left[row].wrapping_add(row * self.left.row_stride));
        (0..N).for_each(|at| {
            right[at] = right[at].wrapping_add((column / LANES + at) * self.right.tile_stride)
        });
        // As in `sweep`, evenly spaced rows would be reached by a chain of additions.
        let (left, right) = std::hint::black_box((left, right));
        let (mut sums, stride) = ([[_mm512_setzero_ps(); N]; M], self.left.column_stride);
        macro_rules! accumulate {
            ($stride:expr) => {
                for step in 0..self.depth {
                    let mut vectors = [_mm512_setzero_ps(); N];
                    for (vector, right) in vectors.iter_mut().zip(&right) {
                        // SAFETY: `new` has checked every tile of the right operand up to `depth`.
                        *vector = unsafe { _mm512_loadu_ps(right.add(step * LANES)) };
                    }
                    for (sums, left) in sums.iter_mut().zip(&left) {
                        // SAFETY: and every row of the left one.
                        let factor = _mm512_set1_ps(unsafe { *left.add(step * $stride) });
                        for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                            *sum = _mm512_fmadd_ps(vector, factor, *sum);
                        }
                    }
                }
            };
        }
        match stride {
            1 => accumulate!(1),
            SLOT => accumulate!(SLOT),
            _ => accumulate!(stride),
        }
        let last = ((1_u32 << LANES.min(self.columns - column - (N - 1) * LANES)) - 1) as u16;
        for (row, sums) in sums.iter().enumerate() {
            for (index, &sum) in sums.iter().enumerate() {
                let (at, mask) =
                    (column + index * LANES, if index + 1 < N { u16::MAX } else { last });
                // SAFETY: `new` has checked both rows up to `columns`, beyond which lanes are masked.
                unsafe {
                    let sum = match self.addends[0].is_null() {
                        true => sum,
                        false => _mm512_add_ps(
                            sum,
                            _mm512_maskz_loadu_ps(mask, self.addends[row].add(at)),
                        ),
                    };
                    _mm512_mask_storeu_ps(self.out[row].add(at), mask, sum);
                }
            }
        }
    }
}

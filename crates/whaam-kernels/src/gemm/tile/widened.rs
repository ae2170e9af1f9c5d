//! The micro-kernel in AVX-512F and BW, on operands that are packed for AVX2. One row of such a tile
//! fills one register, so it takes four tiles at a time. The sums are AVX2's, bit for bit.

use std::arch::x86_64::*;

use super::{Panel, ROWS, SLOT};
use crate::gemm::ahead::Fetcher;

const LANES: usize = 16;

/// What the lanes of both operands hold.
///
/// # Safety
///
/// Both functions need the processor to have the features that the implementation names.
pub(crate) trait Lanes {
    unsafe fn accumulate(right: __m512, left: __m512, sum: __m512) -> __m512;

    /// [`Panel::tiles`], compiled apart so that its pointers all stay in registers.
    unsafe fn tiles<const M: usize, const N: usize>(panel: &Panel<'_>, column: usize);
}

macro_rules! lanes {
    ($name:ident, $features:literal, |$right:ident, $left:ident, $sum:ident| $accumulate:expr) => {
        pub(crate) struct $name;

        impl Lanes for $name {
            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn accumulate($right: __m512, $left: __m512, $sum: __m512) -> __m512 {
                $accumulate
            }

            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn tiles<const M: usize, const N: usize>(panel: &Panel<'_>, column: usize) {
                // SAFETY: the caller vouches for the features.
                unsafe { panel.tiles::<Self, M, N>(column) }
            }
        }
    };
}

lanes!(Floats, "avx512f", |right, left, sum| _mm512_fmadd_ps(right, left, sum));
lanes!(Words, "avx512bw", |right, left, sum| {
    let products = _mm512_madd_epi16(_mm512_castps_si512(right), _mm512_castps_si512(left));
    _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), products))
});
lanes!(SmallBytes, "avx512bw", |right, left, sum| {
    let pairs = _mm512_maddubs_epi16(_mm512_castps_si512(left), _mm512_castps_si512(right));
    let products = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
    _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), products))
});
lanes!(Bytes, "avx512vnni", |right, left, sum| {
    let (right, left) = (_mm512_castps_si512(right), _mm512_castps_si512(left));
    _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum), left, right))
});

impl Panel<'_> {
    /// # Safety
    ///
    /// The panel must have been made for AVX2, and the processor must have the features of `L`.
    pub(crate) unsafe fn multiply_widened<L: Lanes>(&self) {
        // SAFETY: the caller vouches for it.
        unsafe {
            match self.rows {
                0 => {}
                1 => self.sweep_widened::<L, 1>(),
                2 => self.sweep_widened::<L, 2>(),
                3 => self.sweep_widened::<L, 3>(),
                4 => self.sweep_widened::<L, 4>(),
                5 => self.sweep_widened::<L, 5>(),
                _ => self.sweep_widened::<L, ROWS>(),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`multiply_widened`](Self::multiply_widened).
    unsafe fn sweep_widened<L: Lanes, const M: usize>(&self) {
        let mut column = 0;
        while column < self.columns {
            let tiles = match (self.columns - column).div_ceil(LANES) {
                // One tile alone would wait for its own sums.
                5 => 3,
                tiles => tiles.min(4),
            };
            // SAFETY: the caller vouches for it.
            unsafe {
                match tiles {
                    1 => L::tiles::<M, 1>(self, column),
                    2 => L::tiles::<M, 2>(self, column),
                    3 => L::tiles::<M, 3>(self, column),
                    _ => L::tiles::<M, 4>(self, column),
                }
            }
            column += tiles * LANES;
        }
    }

    /// Computes the `N` tiles from `column` on, each of which holds at least one column.
    ///
    /// # Safety
    ///
    /// As for [`multiply_widened`](Self::multiply_widened).
    #[inline(always)]
    unsafe fn tiles<L: Lanes, const M: usize, const N: usize>(&self, column: usize) {
        let (mut left, mut right) = ([self.left.data.as_ptr(); M], [self.right.data.as_ptr(); N]);
        (0..M).for_each(|row| left[row] = left[row].wrapping_add(row * self.left.row_stride));
        (0..N).for_each(|at| {
            right[at] = right[at].wrapping_add((column / LANES + at) * self.right.tile_stride)
        });
        // As in `sweep`, evenly spaced rows would be reached by a chain of additions.
        let (left, right) = std::hint::black_box((left, right));
        let (depth, stride, mut done) = (self.depth, self.left.column_stride, 0);
        let last = ((1_u32 << LANES.min(self.columns - column - (N - 1) * LANES)) - 1) as u16;
        let is_unrolled = M == ROWS && N > 1;
        let mut fetcher = Fetcher::new(
            self.streams,
            column..column + N * LANES,
            if is_unrolled { depth } else { 0 },
        );
        // SAFETY: `new` has checked both operands up to `depth`, and the rows of the output and of the
        // addend up to `columns`, beyond which lanes are masked.
        unsafe {
            let mut sums = [[_mm512_setzero_ps(); N]; M];
            macro_rules! step {
                ($step:expr, $stride:expr) => {
                    let mut vectors = [_mm512_setzero_ps(); N];
                    for (vector, right) in vectors.iter_mut().zip(&right) {
                        *vector = _mm512_loadu_ps(right.add($step * LANES));
                    }
                    for (sums, left) in sums.iter_mut().zip(&left) {
                        let factor = _mm512_set1_ps(*left.add($step * $stride));
                        for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                            *sum = L::accumulate(vector, factor, *sum);
                        }
                    }
                };
            }
            macro_rules! unrolled {
                ($stride:expr) => {
                    while is_unrolled && stride == $stride && done + 4 <= depth {
                        fetcher.at_step(done, N * LANES);
                        step!(done, $stride);
                        step!(done + 1, $stride);
                        step!(done + 2, $stride);
                        step!(done + 3, $stride);
                        done += 4;
                    }
                };
            }
            unrolled!(1);
            unrolled!(SLOT);
            for step in done..depth {
                step!(step, stride);
            }
            for (row, sums) in sums.iter().enumerate() {
                for (index, &(mut sum)) in sums.iter().enumerate() {
                    let (at, mask) =
                        (column + index * LANES, if index + 1 < N { u16::MAX } else { last });
                    if !self.addends[0].is_null() {
                        let addend = _mm512_maskz_loadu_ps(mask, self.addends[row].add(at));
                        sum = _mm512_add_ps(sum, addend);
                    }
                    _mm512_mask_storeu_ps(self.out[row].add(at), mask, sum);
                }
            }
        }
    }
}

//! The micro-kernel for Skylake and Cascade Lake, which have only the first AVX-512 extensions.
//!
//! Everything else on those processors runs as AVX2, so the operands are packed for AVX2, in tiles of
//! 16 columns. One row of such a tile fills one 512-bit register, so this kernel takes up to four
//! packed tiles at a time. Its sums are AVX2's, bit for bit.
//!
//! The loops follow those of the `tile` module. They use intrinsics, because `fearless_simd` has no
//! token for this set of extensions.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. A *panel* is up to six
//! rows of the left operand.

use std::arch::x86_64::*;

use super::{LaneContent, PANEL_ROWS, Panel};
use crate::gemm::pack::TRANSPOSED_STEP;
use crate::gemm::prefetch::TilePrefetcher;

/// The lanes of a register, and the columns of a packed tile.
const LANES: usize = 16;

/// The arithmetic of one step. The counterpart of [`MultiplyAdd`](super::MultiplyAdd).
pub(crate) trait WideMultiplyAdd {
    const CONTENT: LaneContent;

    /// # Safety
    ///
    /// The processor must have the features that the implementation enables.
    unsafe fn multiply_add(left: __m512, right: __m512, sum: __m512) -> __m512;

    /// [`Panel::widened_tile`], compiled apart with those features, so that all its pointers stay in
    /// registers.
    ///
    /// # Safety
    ///
    /// As for that function.
    unsafe fn tile<const M: usize, const N: usize>(panel: &Panel<'_>, column: usize);
}

/// Declares a type that implements [`WideMultiplyAdd`].
macro_rules! wide_multiply_add {
    (
        $(#[$doc:meta])*
        $name:ident: $content:ident, $features:literal,
        |$left:ident, $right:ident, $sum:ident| $body:expr
    ) => {
        $(#[$doc])*
        pub(crate) struct $name;

        impl WideMultiplyAdd for $name {
            const CONTENT: LaneContent = LaneContent::$content;

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn multiply_add($left: __m512, $right: __m512, $sum: __m512) -> __m512 {
                $body
            }

            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn tile<const M: usize, const N: usize>(panel: &Panel<'_>, column: usize) {
                // SAFETY: the contract is the same.
                unsafe { panel.widened_tile::<Self, M, N>(column) }
            }
        }
    };
}

wide_multiply_add! {
    /// Single precision.
    Floats: Float, "avx512f",
    |left, right, sum| _mm512_fmadd_ps(right, left, sum)
}

wide_multiply_add! {
    /// Two 16-bit integers in a lane.
    Words: Integers, "avx512bw",
    |left, right, sum| {
        let products = _mm512_madd_epi16(_mm512_castps_si512(right), _mm512_castps_si512(left));
        _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), products))
    }
}

wide_multiply_add! {
    /// Four bytes in a lane, so small on the right that a pair of products fits 16 bits.
    SmallBytes: Integers, "avx512bw",
    |left, right, sum| {
        let pairs = _mm512_maddubs_epi16(_mm512_castps_si512(left), _mm512_castps_si512(right));
        let products = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
        _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), products))
    }
}

wide_multiply_add! {
    /// Four bytes in a lane.
    Bytes: Integers, "avx512vnni",
    |left, right, sum| {
        let left = _mm512_castps_si512(left);
        let right = _mm512_castps_si512(right);
        _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum), left, right))
    }
}

impl Panel<'_> {
    /// Computes the result from left to right.
    ///
    /// # Safety
    ///
    /// The panel's instruction set must be AVX2, and the processor must have the features of `K`.
    pub(crate) unsafe fn multiply_widened<K: WideMultiplyAdd>(&self) {
        let mut column = 0;
        while column < self.columns {
            let vectors = match (self.columns - column).div_ceil(LANES) {
                // Five are cut into 3 and 2, because a lone vector would wait for its own sums.
                5 => 3,
                vectors_left => vectors_left.min(4),
            };
            // SAFETY: the caller guarantees the features, and each vector has a column.
            unsafe {
                match vectors {
                    1 => self.widened_tile_of_even_height::<K, 1>(column),
                    2 => self.widened_tile_of_even_height::<K, 2>(column),
                    3 => self.widened_tile_of_even_height::<K, 3>(column),
                    _ => self.widened_tile_of_any_height::<K, 4>(column),
                }
            }
            column += vectors * LANES;
        }
    }

    /// # Safety
    ///
    /// As for [`widened_tile`](Self::widened_tile), but for the height.
    #[inline(always)]
    unsafe fn widened_tile_of_any_height<K: WideMultiplyAdd, const N: usize>(&self, column: usize) {
        // SAFETY: the height is the panel's, and the caller guarantees the rest.
        unsafe {
            match self.rows {
                1 => K::tile::<1, N>(self, column),
                3 => K::tile::<3, N>(self, column),
                5 => K::tile::<5, N>(self, column),
                _ => self.widened_tile_of_even_height::<K, N>(column),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`widened_tile`](Self::widened_tile), but for the height.
    #[inline(always)]
    unsafe fn widened_tile_of_even_height<K: WideMultiplyAdd, const N: usize>(
        &self,
        column: usize,
    ) {
        // SAFETY: the height is the panel's or the next even one, and the caller guarantees the rest.
        unsafe {
            match self.rows {
                1 | 2 => K::tile::<2, N>(self, column),
                3 | 4 => K::tile::<4, N>(self, column),
                _ => K::tile::<6, N>(self, column),
            }
        }
    }

    /// Computes `M` rows of the `N` packed tiles from `column` on.
    ///
    /// # Safety
    ///
    /// - The panel's instruction set must be AVX2, and the processor must have the features of `K`.
    /// - `M` must be the panel's height, or the next even number.
    /// - `column` must start a packed tile, and each of the `N` must hold a column of the panel.
    #[inline(always)]
    unsafe fn widened_tile<K: WideMultiplyAdd, const M: usize, const N: usize>(
        &self,
        column: usize,
    ) {
        let depth = self.depth;
        let stride = self.left_step_stride;
        let mut right = [self.right; N];
        for (index, start) in right.iter_mut().enumerate() {
            *start = self.right.wrapping_add((column / LANES + index) * self.right_tile_stride);
        }
        // Like the left rows, evenly spaced tiles would be reached by a chain of additions.
        let operands =
            TileOperands { left: self.left_rows::<M>(), right: std::hint::black_box(right) };

        let unrolled_steps = if M == PANEL_ROWS && N > 1 { depth } else { 0 };
        let mut prefetcher =
            TilePrefetcher::new(self.prefetches, column, N * LANES, unrolled_steps);

        // SAFETY: `Panel::new` has checked both operands for every step below `depth`, and the caller
        // guarantees the features and the columns.
        unsafe {
            let mut sums = [[_mm512_setzero_ps(); N]; M];
            let mut steps_done = 0;
            if const { M == PANEL_ROWS && N > 1 } {
                if stride == 1 {
                    steps_done = operands.add_fours::<K>(&mut sums, 1, depth, &mut prefetcher);
                } else if const { K::CONTENT.is_floating_point() } && stride == TRANSPOSED_STEP {
                    let stride = TRANSPOSED_STEP;
                    steps_done = operands.add_fours::<K>(&mut sums, stride, depth, &mut prefetcher);
                }
            }
            for step in steps_done..depth {
                operands.add_step::<K>(&mut sums, stride, step);
            }
            self.store_widened::<K, M, N>(&mut sums, column);
        }
    }

    /// Adds the addend to `sums`, and writes them from `column` on.
    ///
    /// # Safety
    ///
    /// As for [`widened_tile`](Self::widened_tile).
    #[inline(always)]
    unsafe fn store_widened<K: WideMultiplyAdd, const M: usize, const N: usize>(
        &self,
        sums: &mut [[__m512; N]; M],
        column: usize,
    ) {
        let last_lanes = LANES.min(self.columns - column - (N - 1) * LANES);
        let mut masks = [u16::MAX; N];
        masks[N - 1] = ((1_u32 << last_lanes) - 1) as u16;

        // SAFETY: `Panel::new` has checked the rows up to `columns`, beyond which lanes are masked.
        unsafe {
            // All addends are read first, since a spare row has the same output as the row above it.
            if const { K::CONTENT.is_floating_point() } && !self.addends[0].is_null() {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (index, sum) in sums.iter_mut().enumerate() {
                        let addend = self.addends[row].add(column + index * LANES);
                        *sum = _mm512_add_ps(*sum, _mm512_maskz_loadu_ps(masks[index], addend));
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (index, &sum) in sums.iter().enumerate() {
                    let out = self.out[row].add(column + index * LANES);
                    _mm512_mask_storeu_ps(out, masks[index], sum);
                }
            }
        }
    }
}

/// Where each left row and each packed tile starts.
struct TileOperands<const M: usize, const N: usize> {
    left: [*const f32; M],
    right: [*const f32; N],
}

impl<const M: usize, const N: usize> TileOperands<M, N> {
    /// Adds the steps below `depth` four at a time, with prefetches between, and returns how many it
    /// has added. `stride` should be a constant.
    ///
    /// # Safety
    ///
    /// As for [`add_step`](Self::add_step), for each step below `depth`.
    #[inline(always)]
    unsafe fn add_fours<K: WideMultiplyAdd>(
        &self,
        sums: &mut [[__m512; N]; M],
        stride: usize,
        depth: usize,
        prefetcher: &mut TilePrefetcher<'_>,
    ) -> usize {
        let mut step = 0;
        while step + 4 <= depth {
            prefetcher.at_step(step);
            // SAFETY: all four steps are below `depth`.
            unsafe {
                self.add_step::<K>(sums, stride, step);
                self.add_step::<K>(sums, stride, step + 1);
                self.add_step::<K>(sums, stride, step + 2);
                self.add_step::<K>(sums, stride, step + 3);
            }
            step += 4;
        }
        step
    }

    /// Adds the outer product of one column of the left operand and one row of the right.
    ///
    /// # Safety
    ///
    /// Each left row must be readable at `step * stride`, and each packed tile at row `step`. The
    /// processor must have the features of `K`.
    #[inline(always)]
    unsafe fn add_step<K: WideMultiplyAdd>(
        &self,
        sums: &mut [[__m512; N]; M],
        stride: usize,
        step: usize,
    ) {
        // SAFETY: the caller guarantees it.
        unsafe {
            let mut right = [_mm512_setzero_ps(); N];
            for (vector, tile) in right.iter_mut().zip(&self.right) {
                *vector = _mm512_loadu_ps(tile.add(step * LANES));
            }
            for (row_sums, left_row) in sums.iter_mut().zip(&self.left) {
                let left = _mm512_set1_ps(*left_row.add(step * stride));
                for (sum, &right) in row_sums.iter_mut().zip(&right) {
                    *sum = K::multiply_add(left, right, *sum);
                }
            }
        }
    }
}

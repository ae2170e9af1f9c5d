//! The loops of the micro-kernel, for a tile of `M` rows and `N` vectors.
//!
//! The sums stay in registers only if `M` and `N` are constants, so every shape is compiled apart, for
//! every [`MultiplyAdd`]. These copies are a large share of the crate's build time. Heights 1, 3 and 5
//! therefore exist only for full-width tiles. The one narrow tile at the end of a panel takes the next
//! even height: with so few sums it mostly waits for their results, and a spare row fills that time.
//!
//! Each element of the result is one chain of multiply-adds over the steps in order, followed by the
//! addend. The shape of the tile that holds it cannot change its bits.
//!
//! A *panel* is up to six rows of the left operand, and a *tile* is a few vectors of those rows of the
//! result. The *depth* is the length of each sum, and a *step* is one of its terms.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Panel;
use crate::gemm::pack::TRANSPOSED_STEP;
use crate::gemm::prefetch::TilePrefetcher;
use crate::simd::Target;

/// What the 32 bits of a lane hold in the operands. They always travel as floats.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 has them all"))]
pub(crate) enum LaneContent {
    Float,
    /// Two steps, whose products are summed as floats.
    Bf16Pair,
    /// Two or four steps, whose products are summed as an `i32`. These take no addend.
    Integers,
}

impl LaneContent {
    /// Whether a panel may have an addend, and a transposed left operand.
    pub(super) const fn is_floating_point(self) -> bool {
        !matches!(self, Self::Integers)
    }
}

/// The arithmetic of one step, on one instruction set.
pub(crate) trait MultiplyAdd: Copy {
    type Target: Target;
    const CONTENT: LaneContent;

    fn target(self) -> Self::Target;

    /// `sum + left * right` in each lane, as a dot product if a lane holds several steps.
    fn multiply_add(
        self,
        left: Vector<Self>,
        right: Vector<Self>,
        sum: Vector<Self>,
    ) -> Vector<Self>;

    /// Like [`Target::outlined`], with all the features that `multiply_add` needs.
    #[inline(always)]
    fn outlined(self, body: impl FnOnce()) {
        self.target().outlined(body);
    }
}

type Vector<K> = <<K as MultiplyAdd>::Target as Target>::Vector;

/// Single precision.
#[derive(Clone, Copy)]
pub(super) struct Floats<T>(pub T);

impl<T: Target> MultiplyAdd for Floats<T> {
    type Target = T;
    const CONTENT: LaneContent = LaneContent::Float;

    #[inline(always)]
    fn target(self) -> T {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, left: T::Vector, right: T::Vector, sum: T::Vector) -> T::Vector {
        right.mul_add(left, sum)
    }
}

impl Panel<'_> {
    /// Computes the result from left to right, choosing the shape of each tile.
    ///
    /// # Safety
    ///
    /// The kernel's target must be that of the panel's instruction set.
    pub(crate) unsafe fn multiply_with<K: MultiplyAdd>(&self, kernel: K) {
        let lanes = K::Target::LANES;
        let width = kernel.target().tile_columns();
        // The last few columns get a narrower tile, if that saves a vector.
        let last_vectors = (self.columns % width).div_ceil(lanes);
        let has_narrow_tile = last_vectors > 0 && last_vectors < K::Target::TILE_VECTORS;
        let narrow_start =
            if has_narrow_tile { self.columns / width * width } else { self.columns };
        let narrow = narrow_start..self.columns;

        // SAFETY: the caller guarantees the target. Each range starts at a packed tile, and each of
        // its tiles has a column in its last vector.
        unsafe {
            let full = self.wide_tiles(kernel)..narrow_start;
            if const { K::Target::TILE_VECTORS == 2 } {
                self.tiles_of_any_height::<K, 2>(kernel, full);
                self.tiles_of_even_height::<K, 1>(kernel, narrow);
            } else {
                self.tiles_of_any_height::<K, 4>(kernel, full);
                match last_vectors {
                    1 => self.tiles_of_even_height::<K, 1>(kernel, narrow),
                    2 => self.tiles_of_even_height::<K, 2>(kernel, narrow),
                    _ => self.tiles_of_even_height::<K, 3>(kernel, narrow),
                }
            }
        }
    }

    /// One or two rows have so few sums that each would wait for its own last result. So they take
    /// several packed tiles at once, as far as whole ones go. Returns the columns that are done.
    ///
    /// # Safety
    ///
    /// As for [`multiply_with`](Self::multiply_with).
    #[inline(always)]
    unsafe fn wide_tiles<K: MultiplyAdd>(&self, kernel: K) -> usize {
        let whole = |vectors: usize| self.columns - self.columns % (vectors * K::Target::LANES);
        if self.rows == 1 {
            // SAFETY: the caller guarantees the target, and the tiles are whole.
            unsafe { self.tiles::<K, 1, 8>(kernel, 0..whole(8)) };
            whole(8)
        } else if const { K::Target::TILE_VECTORS == 2 } && self.rows == 2 {
            // SAFETY: as above.
            unsafe { self.tiles::<K, 2, 4>(kernel, 0..whole(4)) };
            whole(4)
        } else {
            0
        }
    }

    /// # Safety
    ///
    /// As for [`tiles`](Self::tiles), but for the height.
    #[inline(always)]
    unsafe fn tiles_of_any_height<K: MultiplyAdd, const N: usize>(
        &self,
        kernel: K,
        columns: Range<usize>,
    ) {
        // SAFETY: the height is the panel's, and the caller guarantees the rest.
        unsafe {
            match self.rows {
                1 => self.tiles::<K, 1, N>(kernel, columns),
                3 => self.tiles::<K, 3, N>(kernel, columns),
                5 => self.tiles::<K, 5, N>(kernel, columns),
                _ => self.tiles_of_even_height::<K, N>(kernel, columns),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`tiles`](Self::tiles), but for the height.
    #[inline(always)]
    unsafe fn tiles_of_even_height<K: MultiplyAdd, const N: usize>(
        &self,
        kernel: K,
        columns: Range<usize>,
    ) {
        // SAFETY: the height is the panel's or the next even one, and the caller guarantees the rest.
        unsafe {
            match self.rows {
                1 | 2 => self.tiles::<K, 2, N>(kernel, columns),
                3 | 4 => self.tiles::<K, 4, N>(kernel, columns),
                _ => self.tiles::<K, 6, N>(kernel, columns),
            }
        }
    }

    /// Computes `columns` in tiles of `M` rows and `N` vectors.
    ///
    /// # Safety
    ///
    /// - The kernel's target must be that of the panel's instruction set.
    /// - `M` must be the panel's height, or the next even number.
    /// - `columns` must be inside the panel, and start at a packed tile.
    /// - The last tile must have a column in its last vector. If it is wider than a packed tile, it
    ///   must be whole.
    #[inline(always)]
    unsafe fn tiles<K: MultiplyAdd, const M: usize, const N: usize>(
        &self,
        kernel: K,
        columns: Range<usize>,
    ) {
        if columns.is_empty() {
            return;
        }
        kernel.outlined(
            #[inline(always)]
            move || {
                let width = N * K::Target::LANES;
                let left = self.left_rows::<M>();
                let mut column = columns.start;
                while column < columns.end {
                    let len = width.min(columns.end - column);
                    // SAFETY: the caller guarantees it.
                    unsafe { self.tile::<K, M, N>(kernel, left, column, len) };
                    column += width;
                }
            },
        );
    }

    /// Computes the `len` columns from `column`.
    ///
    /// # Safety
    ///
    /// As for [`tiles`](Self::tiles), with `left` the panel's rows.
    #[inline(always)]
    unsafe fn tile<K: MultiplyAdd, const M: usize, const N: usize>(
        &self,
        kernel: K,
        left: [*const f32; M],
        column: usize,
        len: usize,
    ) {
        let width = N * K::Target::LANES;
        let depth = self.depth;
        let stride = self.left_step_stride;
        let packed_tile = column / kernel.target().tile_columns();
        let operands = TileOperands {
            left,
            right: self.right.wrapping_add(packed_tile * self.right_tile_stride),
            right_tile_stride: self.right_tile_stride,
        };

        // Only the tiles that do nearly all the work are unrolled, and only they can spread their
        // prefetches. A wide tile is bound by memory already, and prefetches nothing.
        let is_unrolled = M > 3 && N == K::Target::TILE_VECTORS;
        let streams = if N > K::Target::TILE_VECTORS { &[] } else { self.prefetches };
        let unrolled_steps = if is_unrolled { depth } else { 0 };
        let mut prefetcher = TilePrefetcher::new(streams, column, width, unrolled_steps);

        let mut sums = [[kernel.target().splat(0.0); N]; M];
        let mut steps_done = 0;
        // SAFETY: `Panel::new` has checked both operands for every step below `depth`.
        unsafe {
            // With a constant stride, the unrolled loop needs no arithmetic on addresses.
            if const { M > 3 && N == K::Target::TILE_VECTORS } {
                if stride == 1 {
                    steps_done = operands.add_fours(kernel, &mut sums, 1, depth, &mut prefetcher);
                } else if const { K::CONTENT.is_floating_point() } && stride == TRANSPOSED_STEP {
                    let stride = TRANSPOSED_STEP;
                    steps_done =
                        operands.add_fours(kernel, &mut sums, stride, depth, &mut prefetcher);
                }
            }
            for step in steps_done..depth {
                operands.add_step(kernel, &mut sums, stride, step);
            }
        }

        // SAFETY: the caller guarantees the columns, and that a wide tile is whole.
        unsafe {
            // With a constant length, a whole tile is stored without a test for each row.
            if const { N > K::Target::TILE_VECTORS }
                || (const { N == K::Target::TILE_VECTORS } && len == width)
            {
                self.store::<K, M, N>(kernel, &mut sums, column, width);
            } else {
                self.store::<K, M, N>(kernel, &mut sums, column, len);
            }
        }
    }

    /// Adds the addend to `sums`, and writes them to the `len` columns from `column`.
    ///
    /// # Safety
    ///
    /// Those columns must be inside the panel, and end in the last vector. `M` must be the panel's
    /// height, or the next even number.
    #[inline(always)]
    unsafe fn store<K: MultiplyAdd, const M: usize, const N: usize>(
        &self,
        kernel: K,
        sums: &mut [[Vector<K>; N]; M],
        column: usize,
        len: usize,
    ) {
        let simd = kernel.target();
        let lanes = K::Target::LANES;
        let last_start = (N - 1) * lanes;
        let last_len = len - last_start;

        // All addends are read before any row is written, since a spare row has the same output as
        // the row above it. The loops borrow the arrays, which would otherwise move through memory.
        if const { K::CONTENT.is_floating_point() } && !self.addends[0].is_null() {
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: `Panel::new` has checked the row, and the caller guarantees the columns.
                unsafe {
                    let addend = self.addends[row].add(column);
                    for (index, sum) in sums[..N - 1].iter_mut().enumerate() {
                        *sum += simd.read(addend.add(index * lanes));
                    }
                    let last = std::slice::from_raw_parts(addend.add(last_start), last_len);
                    sums[N - 1] += simd.load(last, 0, last_len);
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            // SAFETY: as above, and the panel borrows its rows exclusively.
            unsafe {
                let out = self.out[row].add(column);
                for (index, &sum) in sums[..N - 1].iter().enumerate() {
                    simd.write(sum, out.add(index * lanes));
                }
                let last = std::slice::from_raw_parts_mut(out.add(last_start), last_len);
                simd.store(sums[N - 1], last, 0, last_len);
            }
        }
    }
}

/// Where one tile's operands start.
#[derive(Clone, Copy)]
struct TileOperands<const M: usize> {
    left: [*const f32; M],
    right: *const f32,
    right_tile_stride: usize,
}

impl<const M: usize> TileOperands<M> {
    /// Adds the steps below `depth` four at a time, with prefetches between, and returns how many it
    /// has added. `stride` should be a constant.
    ///
    /// # Safety
    ///
    /// As for [`add_step`](Self::add_step), for each step below `depth`.
    #[inline(always)]
    unsafe fn add_fours<K: MultiplyAdd, const N: usize>(
        &self,
        kernel: K,
        sums: &mut [[Vector<K>; N]; M],
        stride: usize,
        depth: usize,
        prefetcher: &mut TilePrefetcher<'_>,
    ) -> usize {
        let mut step = 0;
        while step + 4 <= depth {
            prefetcher.at_step(step);
            // SAFETY: all four steps are below `depth`.
            unsafe {
                self.add_step(kernel, sums, stride, step);
                self.add_step(kernel, sums, stride, step + 1);
                self.add_step(kernel, sums, stride, step + 2);
                self.add_step(kernel, sums, stride, step + 3);
            }
            step += 4;
        }
        step
    }

    /// Adds the outer product of one column of the left operand and one row of the right.
    ///
    /// # Safety
    ///
    /// Each left row must be readable at `step * stride`, and row `step` of the right for `N` vectors.
    #[inline(always)]
    unsafe fn add_step<K: MultiplyAdd, const N: usize>(
        &self,
        kernel: K,
        sums: &mut [[Vector<K>; N]; M],
        stride: usize,
        step: usize,
    ) {
        let simd = kernel.target();
        let tile_vectors = K::Target::TILE_VECTORS;
        let right_row = self.right.wrapping_add(step * simd.tile_columns());

        let mut right = [simd.splat(0.0); N];
        for (index, vector) in right.iter_mut().enumerate() {
            // A wide tile goes on into the next packed tiles.
            let at = index / tile_vectors * self.right_tile_stride
                + index % tile_vectors * K::Target::LANES;
            // SAFETY: the caller guarantees it.
            *vector = unsafe { simd.read(right_row.add(at)) };
        }
        for (row_sums, left_row) in sums.iter_mut().zip(&self.left) {
            // SAFETY: the caller guarantees it.
            let left = simd.splat(unsafe { *left_row.add(step * stride) });
            for (sum, &right) in row_sums.iter_mut().zip(&right) {
                *sum = kernel.multiply_add(left, right, *sum);
            }
        }
    }
}

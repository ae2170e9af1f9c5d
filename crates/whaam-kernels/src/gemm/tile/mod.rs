//! The micro-kernel: up to six rows of a product, one register tile at a time.

#[cfg(target_arch = "x86_64")]
pub(super) mod widened;

use std::ops::Range;
use std::ptr::{null, null_mut};

use super::ahead::{Ahead, Fetcher};
use super::pack::{Matrix, Packed, SLOT};
use crate::Isa;
use crate::simd::isa::Target;

/// The height of a tile.
pub(crate) const ROWS: usize = 6;

/// The height of the next panel, with this many rows left. Two or fewer would leave units idle.
pub(crate) fn panel_height(rows_left: usize) -> usize {
    if matches!(rows_left, 7 | 8) { 4 } else { rows_left.min(ROWS) }
}

/// Up to [`ROWS`] rows of a product, with all its operands checked to be large enough.
pub(crate) struct Panel<'a> {
    left: Matrix<'a>,
    right: Packed<'a>,
    depth: usize,
    columns: usize,
    rows: usize,
    /// What to fetch meanwhile.
    streams: &'a [Range<usize>],
    out: [*mut f32; ROWS],
    /// What each row is added to. Either all are null or none is.
    addends: [*const f32; ROWS],
}

/// What one row of a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Zero,
    /// What the output already holds.
    Output,
    Row(&'a [f32]),
}

impl<'a> Panel<'a> {
    /// `target` gives each row of the output and what it starts from.
    #[inline(always)]
    pub fn new(
        isa: Isa,
        (left, right): (Matrix<'a>, Packed<'a>),
        [rows, depth, columns]: [usize; 3],
        mut target: impl FnMut(usize) -> (&'a mut [f32], Start<'a>),
    ) -> Self {
        if depth > 0 && columns > 0 {
            let last = (rows - 1) * left.row_stride + (depth - 1) * left.column_stride;
            let width = isa.tile_columns();
            let end = (columns - 1) / width * right.tile_stride + depth * width;
            assert!(last < left.data.len() && end <= right.data.len());
        }
        let (mut out, mut addends) = ([null_mut(); ROWS], [null(); ROWS]);
        for row in 0..rows {
            let (values, start) = target(row);
            out[row] = values[..columns].as_mut_ptr();
            addends[row] = match start {
                Start::Zero => null(),
                Start::Output => out[row].cast_const(),
                Start::Row(addend) => addend[..columns].as_ptr(),
            };
            assert!(addends[row].is_null() == addends[0].is_null());
        }
        Self { left, right, depth, columns, rows, streams: &[], out, addends }
    }

    /// Makes the tiles fetch these streams as they go.
    pub fn fetching(self, ahead: &'a Ahead) -> Self {
        Self { streams: ahead.streams(), ..self }
    }

    pub fn multiply(&self, isa: Isa) {
        #[cfg(target_arch = "x86_64")]
        if isa.widens_products {
            // SAFETY: that is set only beside AVX2, where the processor has AVX-512F.
            return unsafe { self.multiply_widened::<widened::Floats>() };
        }
        vectorized!(isa, |t| self.multiply_with(t));
    }

    #[inline(always)]
    pub(super) fn multiply_with<T: Target>(&self, t: T) {
        match self.rows {
            0 => {}
            1 => self.sweep::<T, 1>(t),
            2 => self.sweep::<T, 2>(t),
            3 => self.sweep::<T, 3>(t),
            4 => self.sweep::<T, 4>(t),
            5 => self.sweep::<T, 5>(t),
            _ => self.sweep::<T, ROWS>(t),
        }
    }

    /// Computes the `M` rows from left to right.
    #[inline(always)]
    fn sweep<T: Target, const M: usize>(&self, t: T) {
        let width = t.tile_columns();
        // If the compiler sees that the rows are evenly spaced, it steps from one to the next in a
        // chain of additions that is as long as the arithmetic.
        let left: [_; M] = std::hint::black_box(std::array::from_fn(|row| {
            self.left.data.as_ptr().wrapping_add(row * self.left.row_stride)
        }));
        let (mut right, mut column) = (self.right.data.as_ptr(), 0);
        // So few rows would wait for their own sums and for memory, unless they take several tiles.
        while M == 1 && column + 8 * T::LANES <= self.columns {
            self.tile::<T, M, 8>(t, left, right, column, 8 * T::LANES);
            (right, column) = (
                right.wrapping_add(8 / T::TILE_VECTORS * self.right.tile_stride),
                column + 8 * T::LANES,
            );
        }
        while M == 2 && column + 4 * T::LANES <= self.columns {
            self.tile::<T, M, 4>(t, left, right, column, 4 * T::LANES);
            (right, column) = (
                right.wrapping_add(4 / T::TILE_VECTORS * self.right.tile_stride),
                column + 4 * T::LANES,
            );
        }
        while column < self.columns {
            let len = width.min(self.columns - column);
            match len.div_ceil(T::LANES) {
                _ if len == width && T::TILE_VECTORS == 2 => {
                    self.tile::<T, M, 2>(t, left, right, column, width)
                }
                _ if len == width => self.tile::<T, M, 4>(t, left, right, column, width),
                1 => self.tile::<T, M, 1>(t, left, right, column, len),
                3 if T::TILE_VECTORS > 2 => self.tile::<T, M, 3>(t, left, right, column, len),
                4 if T::TILE_VECTORS > 2 => self.tile::<T, M, 4>(t, left, right, column, len),
                _ => self.tile::<T, M, 2>(t, left, right, column, len),
            }
            (right, column) = (right.wrapping_add(self.right.tile_stride), column + width);
        }
    }

    /// Computes `len` columns, which take `N` vectors.
    #[inline(always)]
    fn tile<T: Target, const M: usize, const N: usize>(
        &self,
        t: T,
        left: [*const f32; M],
        right: *const f32,
        column: usize,
        len: usize,
    ) {
        let (mut sums, mut done) = ([[t.splat(0.0); N]; M], 0);
        let (depth, stride) = (self.depth, self.left.column_stride);
        let row =
            |step: usize| (right.wrapping_add(step * t.tile_columns()), self.right.tile_stride);
        let is_unrolled = M > 3 && N == T::TILE_VECTORS;
        let streams = if N > T::TILE_VECTORS { &[] } else { self.streams };
        let mut fetcher = Fetcher::new(
            streams,
            column..column + N * T::LANES,
            if is_unrolled { depth } else { 0 },
        );
        // SAFETY: every step is below `depth`, for which `new` has checked both operands.
        unsafe {
            // Unrolled for the two usual strides, which leaves no arithmetic on addresses.
            macro_rules! unrolled {
                ($stride:expr) => {
                    while is_unrolled && stride == $stride && done + 4 <= depth {
                        fetcher.at_step(done, N * T::LANES);
                        accumulate(t, &mut sums, left, done * $stride, row(done));
                        accumulate(t, &mut sums, left, (done + 1) * $stride, row(done + 1));
                        accumulate(t, &mut sums, left, (done + 2) * $stride, row(done + 2));
                        accumulate(t, &mut sums, left, (done + 3) * $stride, row(done + 3));
                        done += 4;
                    }
                };
            }
            unrolled!(1);
            unrolled!(SLOT);
            for step in done..depth {
                accumulate(t, &mut sums, left, step * stride, row(step));
            }
        }
        let lanes = |index: usize| if index + 1 < N { T::LANES } else { len - index * T::LANES };
        // Iterators that take these arrays by value would move them through memory.
        if !self.addends[0].is_null() {
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: `new` has checked the length, and this ends before the row is written.
                let addend =
                    unsafe { std::slice::from_raw_parts(self.addends[row].add(column), len) };
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum += t.load(addend, index * T::LANES, lanes(index));
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            // SAFETY: `new` has checked the length, and the row is borrowed for as long as `self`.
            let out = unsafe { std::slice::from_raw_parts_mut(self.out[row].add(column), len) };
            for (index, &sum) in sums.iter().enumerate() {
                t.store(sum, out, index * T::LANES, lanes(index));
            }
        }
    }
}

/// Adds the outer product of one column and one row.
///
/// # Safety
///
/// Each of `left` must be readable at `offset`, and `right` for `N` vectors of its tiles.
#[inline(always)]
unsafe fn accumulate<T: Target, const M: usize, const N: usize>(
    t: T,
    sums: &mut [[T::Vector; N]; M],
    left: [*const f32; M],
    offset: usize,
    (right, tile_stride): (*const f32, usize),
) {
    let mut vectors = [t.splat(0.0); N];
    for (index, vector) in vectors.iter_mut().enumerate() {
        let at = index / T::TILE_VECTORS * tile_stride + index % T::TILE_VECTORS * T::LANES;
        // SAFETY: the caller vouches for it.
        *vector = unsafe { t.read(right.add(at)) };
    }
    for (sums, left) in sums.iter_mut().zip(&left) {
        // SAFETY: the caller vouches for it.
        let factor = t.splat(unsafe { *left.add(offset) });
        for (sum, &vector) in sums.iter_mut().zip(&vectors) {
            *sum = t.accumulate(vector, factor, *sum);
        }
    }
}

/// A product of operands that are in cache already, into the rows that `target` gives.
#[inline(always)]
pub(crate) fn multiply_cached<'a>(
    isa: Isa,
    (left, right): (Matrix<'a>, Packed<'a>),
    [rows, depth, columns]: [usize; 3],
    mut target: impl FnMut(usize) -> (&'a mut [f32], Start<'a>),
) {
    let mut first = 0;
    while first < rows {
        let sizes = [panel_height(rows - first), depth, columns];
        Panel::new(isa, (left.from(first, 0), right), sizes, |row| target(first + row))
            .multiply(isa);
        first += sizes[0];
    }
}

/// Makes a wrapper of a target a target whose lanes hold several steps, which `$dot` sums.
#[allow(unused_macros, reason = "not every processor has dot products")]
macro_rules! with_dot_product {
    ($wrapper:ident<$inner:ty>, |$t:ident, $right:ident, $left:ident, $sum:ident| $dot:expr) => {
        impl Target for $wrapper<$inner> {
            type Simd = <$inner as Target>::Simd;
            type Vector = <$inner as Target>::Vector;
            const TILE_VECTORS: usize = <$inner as Target>::TILE_VECTORS;

            fn name(self) -> &'static str {
                self.0.name()
            }

            #[inline(always)]
            fn simd(self) -> Self::Simd {
                self.0.simd()
            }

            #[inline(always)]
            fn accumulate(
                self,
                $right: Self::Vector,
                $left: Self::Vector,
                $sum: Self::Vector,
            ) -> Self::Vector {
                let $t = self.0;
                $dot
            }
        }
    };
}
#[allow(unused_imports, reason = "as above")]
pub(super) use with_dot_product;

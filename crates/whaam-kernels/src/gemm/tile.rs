//! The micro-kernel: up to six rows of a product, one register tile at a time.

use fearless_simd::prelude::*;

use super::pack::{SLOT, Strip};
use crate::Isa;
use crate::isa::{Target, prefetch};

/// The height of a tile.
pub(crate) const ROWS: usize = 6;

/// What one row of a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Zero,
    /// What the output already holds.
    Output,
    Row(&'a [f32]),
}

/// The rows that one call computes, each with what it starts from. All are equally long.
pub(crate) type Rows<'r, 'a> = &'r mut [(&'a mut [f32], Start<'a>)];

/// Multiplies panel number `panel` of `left` by `packed`, which has `depth` rows.
pub(crate) fn multiply(
    isa: Isa,
    left: &Strip<'_>,
    panel: usize,
    packed: &[f32],
    depth: usize,
    rows: Rows<'_, '_>,
) {
    let Strip { data, row_stride, depth_stride, panel_stride } = *left;
    let data = data.get(panel * panel_stride..).unwrap_or_default();
    let left = &Strip { data, ..*left };
    let columns = rows[0].0.len().next_multiple_of(isa.tile_columns());
    let last = (rows.len() - 1) * row_stride + depth.saturating_sub(1) * depth_stride;
    assert!(depth == 0 || (last < data.len() && columns * depth <= packed.len()));
    // SAFETY: the assertion above is what `sweep` asks for.
    unsafe {
        match rows.len() {
            1 => vectorized!(isa, |t| sweep::<_, 1>(t, left, packed, depth, rows)),
            2 => vectorized!(isa, |t| sweep::<_, 2>(t, left, packed, depth, rows)),
            3 => vectorized!(isa, |t| sweep::<_, 3>(t, left, packed, depth, rows)),
            4 => vectorized!(isa, |t| sweep::<_, 4>(t, left, packed, depth, rows)),
            5 => vectorized!(isa, |t| sweep::<_, 5>(t, left, packed, depth, rows)),
            _ => vectorized!(isa, |t| sweep::<_, ROWS>(t, left, packed, depth, rows)),
        }
    }
}

/// Computes `M` rows from left to right.
///
/// # Safety
///
/// `left` must hold `M` rows of `depth`, and `packed` whole tiles for all columns of `rows`.
#[inline(always)]
unsafe fn sweep<T: Target, const M: usize>(
    t: T,
    left: &Strip<'_>,
    packed: &[f32],
    depth: usize,
    rows: Rows<'_, '_>,
) {
    let (rows, width) = (&mut rows[..M], t.tile_columns());
    let columns = rows[0].0.len();
    // If the compiler sees that the rows are evenly spaced, it steps from one to the next in a chain
    // of additions that is as long as the arithmetic.
    let starts: [_; M] =
        std::array::from_fn(|row| left.data.as_ptr().wrapping_add(row * left.row_stride));
    let starts = (std::hint::black_box(starts), left.depth_stride);
    for column in (0..columns).step_by(width) {
        let right = packed.as_ptr().wrapping_add(column * depth);
        for (row, (out, start)) in rows.iter().enumerate() {
            for line in (column..column + width).step_by(16) {
                prefetch(out.as_ptr().wrapping_add(line));
                if let Start::Row(addend) = start {
                    prefetch(addend.as_ptr().wrapping_add(line));
                }
                if line < depth && left.depth_stride == 1 {
                    prefetch(
                        left.data.as_ptr().wrapping_add((ROWS + row) * left.row_stride + line),
                    );
                }
            }
        }
        // SAFETY: the caller vouches for `left`, and for a whole tile at `right`.
        unsafe {
            if columns - column >= width && T::TILE_VECTORS == 2 {
                store(t, products::<T, M, 2>(t, starts, right, depth), rows, column, width);
            } else if columns - column >= width {
                store(t, products::<T, M, 4>(t, starts, right, depth), rows, column, width);
            } else {
                let len = columns - column;
                match len.div_ceil(T::LANES) {
                    1 => store(t, products::<T, M, 1>(t, starts, right, depth), rows, column, len),
                    3 if T::TILE_VECTORS > 2 => {
                        store(t, products::<T, M, 3>(t, starts, right, depth), rows, column, len)
                    }
                    4 if T::TILE_VECTORS > 2 => {
                        store(t, products::<T, M, 4>(t, starts, right, depth), rows, column, len)
                    }
                    _ => store(t, products::<T, M, 2>(t, starts, right, depth), rows, column, len),
                }
            }
        }
    }
}

/// One tile of `M` rows and `N` vectors.
///
/// # Safety
///
/// Each of `left` must point to `depth` floats that are `stride` apart, and `right` to `depth` rows
/// of a tile's width.
#[inline(always)]
unsafe fn products<T: Target, const M: usize, const N: usize>(
    t: T,
    (left, stride): ([*const f32; M], usize),
    right: *const f32,
    depth: usize,
) -> [[T::Vector; N]; M] {
    let (mut sums, mut done) = ([[t.splat(0.0); N]; M], 0);
    // Whole tiles are unrolled for the two usual strides, which leaves no arithmetic on addresses.
    let is_whole = M == ROWS && N == T::TILE_VECTORS;
    let row = |step: usize| right.wrapping_add(step * t.tile_columns());
    // SAFETY: every step is below `depth`.
    unsafe {
        macro_rules! unrolled {
            ($stride:expr) => {
                while is_whole && stride == $stride && done + 4 <= depth {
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
    sums
}

/// Adds the outer product of one column and one row.
///
/// # Safety
///
/// Each of `left` must be readable at `offset`, and `right` for `N` vectors.
#[inline(always)]
unsafe fn accumulate<T: Target, const M: usize, const N: usize>(
    t: T,
    sums: &mut [[T::Vector; N]; M],
    left: [*const f32; M],
    offset: usize,
    right: *const f32,
) {
    // SAFETY: the caller vouches for it.
    let row = unsafe { std::slice::from_raw_parts(right, N * T::LANES) };
    let mut vectors = [t.splat(0.0); N];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = t.load(row, index * T::LANES, T::LANES);
    }
    for (sums, left) in sums.iter_mut().zip(left) {
        // SAFETY: the caller vouches for it.
        let factor = t.splat(unsafe { *left.add(offset) });
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = vector.mul_add(factor, *sum);
        }
    }
}

/// Writes the first `len` columns of a tile.
#[inline(always)]
fn store<T: Target, const M: usize, const N: usize>(
    t: T,
    sums: [[T::Vector; N]; M],
    rows: Rows<'_, '_>,
    column: usize,
    len: usize,
) {
    for (sums, (out, start)) in sums.into_iter().zip(rows) {
        let out = &mut out[column..column + len];
        let addend = match *start {
            Start::Zero => None,
            Start::Output => Some(&*out),
            Start::Row(addend) => Some(&addend[column..column + len]),
        };
        let lanes = |index: usize| if index + 1 < N { T::LANES } else { len - index * T::LANES };
        let mut sums = sums;
        if let Some(addend) = addend {
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum += t.load(addend, index * T::LANES, lanes(index));
            }
        }
        for (index, sum) in sums.into_iter().enumerate() {
            t.store(sum, out, index * T::LANES, lanes(index));
        }
    }
}

//! Moves the weight to Winograd's 36 points, and its gradient back from them.
//!
//! The transform treats each pair of channels alike and alone. So it keeps whatever layout the nine
//! taps' matrices have: if they are packed for the matmul, so are the 36 that come out.

use std::ops::Range;

use super::strided::StridedWeight;
use super::tiles::Points;
use super::transforms::{Transform, Transposed, WeightTransform};
use super::{POINTS, SIDE, Stride, TAPS, WINDOW_TAPS};
use crate::Isa;
use crate::conv::lookahead::Lookahead;
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::pack::Packed;
use crate::simd::{LINE_FLOATS, MAX_LANES, Target};

/// The most rows that are transformed at once.
pub(super) const BLOCK_ROWS: usize = 64;

/// How the weight is stored, seen as the nine right operands `[depth, columns]` of a convolution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Storage {
    RowMajor,
    Prepacked,
    /// The input's gradient flips the window, and swaps the channel axes.
    Flipped,
}

#[derive(Clone, Copy)]
pub(super) struct Weight<'a> {
    pub data: &'a [f32],
    pub stride: Stride,
    pub storage: Storage,
    pub depth: usize,
    pub columns: usize,
}

/// Some rows and columns of each tap's matrix.
#[derive(Clone)]
pub(super) struct WeightBlock {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl<'a> Weight<'a> {
    /// A block of one tap of a weight that is not packed.
    fn plain(&self, tap: usize, block: WeightBlock) -> Matrix<'a> {
        let Self { data, depth, columns, .. } = *self;
        let matrix = if self.storage == Storage::Flipped {
            let flipped_tap = WINDOW_TAPS - 1 - tap;
            Matrix::row_major(&data[flipped_tap * depth * columns..], columns, depth).transposed()
        } else {
            Matrix::row_major(&data[tap * depth * columns..], depth, columns)
        };
        matrix.block(block.rows, block.columns)
    }

    fn prepacked(
        &self,
        isa: Isa,
        tap: usize,
        WeightBlock { rows, columns }: WeightBlock,
    ) -> Packed<'a> {
        let whole = Packed::new(isa, self.data, WINDOW_TAPS * self.depth, self.columns);
        whole.block(tap * self.depth + rows.start..tap * self.depth + rows.end, columns)
    }

    /// Adds what a transform of `block` will read.
    pub fn add_to(&self, lookahead: &mut Lookahead, isa: Isa, block: &WeightBlock) {
        for tap in 0..WINDOW_TAPS {
            lookahead.add_matrix(match self.storage {
                Storage::Prepacked => self.prepacked(isa, tap, block.clone()).tiles_as_rows(),
                Storage::RowMajor | Storage::Flipped => self.plain(tap, block.clone()),
            });
        }
    }

    /// Transforms up to [`BLOCK_ROWS`] rows of columns that lie in one packed tile. They go to `offset`
    /// at the first point of `target`.
    ///
    /// # Safety
    ///
    /// Nothing else may use that part of `target` meanwhile.
    pub unsafe fn transform(
        &self,
        isa: Isa,
        block: WeightBlock,
        target: &Points<'_>,
        offset: usize,
        scratch: &mut [f32],
    ) {
        let width = isa.tile_columns();
        let rows = block.rows.len();
        let columns = block.columns.len();
        // The extra line keeps the nine copies in different sets of the cache.
        let mut copies = scratch.chunks_exact_mut(BLOCK_ROWS * width + LINE_FLOATS);
        let mut source_stride = width;
        let taps = std::array::from_fn(|tap| {
            let data = match self.storage {
                Storage::Prepacked => {
                    &self.prepacked(isa, tap, block.clone()).data[block.columns.start % width..]
                }
                Storage::RowMajor => {
                    source_stride = self.columns;
                    self.plain(tap, block.clone()).data
                }
                Storage::Flipped => {
                    let copy = copies.next().expect("the scratch memory holds all taps");
                    Packed::pack(isa, self.plain(tap, block.clone()), copy).data
                }
            };
            data[..(rows - 1) * source_stride + columns].as_ptr()
        });

        let stride = target.layout.stride;
        let first_point =
            target.data.checked_ptr(offset, (POINTS - 1) * stride + (rows - 1) * width + columns);
        assert!(columns <= width && (columns == width || columns.is_multiple_of(MAX_LANES)));
        macro_rules! apply {
            ($transform:ty) => {
                // SAFETY: the taps and the last point were checked, and the caller has this part.
                unsafe {
                    vectorized!(isa, |simd| for row in 0..rows {
                        let start = row * source_stride;
                        let target = first_point.add(row * width);
                        taps_to_points::<_, $transform>(
                            simd, &taps, start, columns, target, stride,
                        );
                    })
                }
            };
        }
        match self.stride {
            Stride::One => apply!(WeightTransform),
            Stride::Two => apply!(StridedWeight),
        }
    }
}

/// Transforms the `len` elements from `start` of each tap into one row for each point.
///
/// # Safety
///
/// Those elements must be readable, and whole vectors. The rows from `first_point` on must be writable.
#[inline(always)]
unsafe fn taps_to_points<T: Target, M: Transform<TAPS, SIDE>>(
    simd: T,
    taps: &[*const f32; WINDOW_TAPS],
    start: usize,
    len: usize,
    first_point: *mut f32,
    stride: usize,
) {
    for at in (0..len).step_by(T::LANES) {
        M::apply_to_square(
            simd,
            #[inline(always)]
            // SAFETY: the caller guarantees it.
            |down, across| unsafe { simd.read(taps[down * TAPS + across].add(start + at)) },
            #[inline(always)]
            // SAFETY: the caller guarantees it.
            |down, across, value| unsafe {
                simd.write(value, first_point.add((down * SIDE + across) * stride + at))
            },
        );
    }
}

/// Transforms one row for each point back into one for each tap. With `adds`, it adds to those.
pub(super) fn points_to_taps(
    isa: Isa,
    conv_stride: Stride,
    points: Matrix<'_>,
    adds: bool,
    taps: MatrixMut<'_>,
) {
    let len = points.columns;
    let stride = points.row_stride;
    let first_point = points.data[..(POINTS - 1) * stride + len].as_ptr();
    let mut rows = taps.into_rows();
    let taps: [*mut f32; WINDOW_TAPS] =
        std::array::from_fn(|_| rows.next().expect("each tap has a row")[..len].as_mut_ptr());
    assert!(len.is_multiple_of(MAX_LANES));
    macro_rules! apply {
        ($transform:ty) => {
            // SAFETY: all rows were checked, and are whole vectors long.
            unsafe {
                vectorized!(isa, |simd| rows_to_taps::<_, $transform>(
                    simd,
                    first_point,
                    stride,
                    len,
                    adds,
                    &taps
                ))
            }
        };
    }
    match conv_stride {
        Stride::One => apply!(Transposed<WeightTransform>),
        Stride::Two => apply!(Transposed<StridedWeight>),
    }
}

/// # Safety
///
/// Each point and each tap must have `len` floats, which are whole vectors.
#[inline(always)]
unsafe fn rows_to_taps<T: Target, M: Transform<SIDE, TAPS>>(
    simd: T,
    first_point: *const f32,
    stride: usize,
    len: usize,
    adds: bool,
    taps: &[*mut f32; WINDOW_TAPS],
) {
    for at in (0..len).step_by(T::LANES) {
        M::apply_to_square(
            simd,
            #[inline(always)]
            // SAFETY: the caller guarantees it.
            |down, across| unsafe {
                simd.read(first_point.add((down * SIDE + across) * stride + at))
            },
            #[inline(always)]
            // SAFETY: the caller guarantees it.
            |down, across, mut value| unsafe {
                let target = taps[down * TAPS + across].add(at);
                if adds {
                    value += simd.read(target);
                }
                simd.write(value, target);
            },
        );
    }
}

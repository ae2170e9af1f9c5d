//! Moves the tiles of an image to and from the points.
//!
//! A tile becomes one row of the matrix at every point that it needs, with one column for each channel.

use std::ops::Range;

use super::grid::{ByPoint, Grid, Place};
use super::points::PointMatrices;
use super::strided::{StridedInput, StridedOutput};
use super::transforms::{InputTransform, OutputTransform, Transform, Transposed};
use super::{OUTPUT_SIDE, SIDE, STRIDED_SIDE};
use crate::gemm::Addend;
use crate::shape::element_count;
use crate::simd::{Target, prefetch_to_l2};
use crate::{Disjoint, Floats, Isa};

/// The sizes of a batch of images.
#[derive(Clone, Copy, Debug)]
pub(super) struct Images {
    pub batch: usize,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// The pixels from one position of the window to the next.
    pub step: usize,
    /// The pixels along each side of a tile.
    pub side: usize,
    /// How far above and to the left of the image the first position's pixels start.
    pub pad: [isize; 2],
}

/// A square of pixels.
struct Square {
    /// The offset of its top left pixel, which may lie in the padding.
    corner: isize,
    /// Its rows and columns that lie inside the image.
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Square {
    #[inline(always)]
    fn contains(&self, down: usize, across: usize) -> bool {
        self.rows.contains(&down) && self.columns.contains(&across)
    }

    #[inline(always)]
    fn is_whole(&self, side: usize) -> bool {
        self.rows.len() == side && self.columns.len() == side
    }
}

/// A square, and the memory that holds all its pixels inside the image.
struct Pixels<'a> {
    data: &'a [f32],
    square: Square,
    line_len: usize,
}

/// Which of the `side` pixels from `start` are inside an axis of `len`.
#[inline(always)]
fn inside(start: isize, side: usize, len: usize) -> Range<usize> {
    let before = |edge: usize| (edge as isize - start).clamp(0, side as isize) as usize;
    before(0)..before(len)
}

/// How far a tile's row is from the first at each point, if it has one.
#[inline(always)]
fn row_offsets(place: &Place, layout: &PointMatrices) -> ByPoint<Option<usize>> {
    assert!(place.rows.all(|row| row.is_none_or(|row| row < layout.rows)));
    place.rows.map(|row| row.map(|row| row * layout.row_stride()))
}

/// The floats from a column's start at the first point to the end of a vector in its last row at the last.
#[inline(always)]
fn reach<T: Target>(layout: &PointMatrices) -> usize {
    // A vector that is wider than a packed tile would reach into another row.
    assert!(layout.row_stride().is_multiple_of(T::LANES));
    (layout.points - 1) * layout.stride + (layout.rows - 1) * layout.row_stride() + T::LANES
}

impl Images {
    #[inline]
    fn len(&self) -> usize {
        element_count(&[self.batch, self.height, self.width, self.channels])
    }

    #[inline]
    fn line_len(&self) -> usize {
        self.width * self.channels
    }

    #[inline(always)]
    fn square(&self, place: &Place) -> Square {
        assert!(place.image < self.batch);
        let top = place.top * self.step as isize - self.pad[0];
        let left = place.left * self.step as isize - self.pad[1];
        let line = (place.image * self.height) as isize + top;
        Square {
            corner: (line * self.width as isize + left) * self.channels as isize,
            rows: inside(top, self.side, self.height),
            columns: inside(left, self.side, self.width),
        }
    }

    /// Roughly the elements that `tiles` are the first to touch, in whole lines.
    pub fn first_touched(&self, grid: &Grid, tiles: Range<usize>) -> Range<usize> {
        let offset = |tile: usize| {
            let line = grid.next_line(tile);
            let mut y = line.y * self.step;
            if y > 0 {
                // That is where the row of tiles above ends.
                y = (y + self.side - OUTPUT_SIDE * self.step).saturating_add_signed(-self.pad[0]);
            }
            ((line.image * self.height + y) * self.line_len()).min(self.len())
        };
        offset(tiles.start)..offset(tiles.end)
    }

    /// The offsets of each line of an output tile that is inside the image.
    #[inline]
    pub fn lines(&self, place: &Place) -> impl Iterator<Item = Range<usize>> {
        let Square { corner, rows, columns } = self.square(place);
        rows.map(move |row| {
            let offset = row * self.line_len() + columns.start * self.channels;
            let start = offset.wrapping_add_signed(corner);
            start..start + columns.len() * self.channels
        })
    }

    /// The tile at `place`, in f32: where it lies, or widened into `buffer`.
    #[inline(always)]
    fn pixels<'a>(
        &self,
        isa: Isa,
        images: Floats<'a>,
        place: &Place,
        buffer: &'a mut [f32],
    ) -> Pixels<'a> {
        let square = self.square(place);
        let line_len = self.line_len();
        if let Floats::F32(images) = images {
            return Pixels { data: &images[..self.len()], square, line_len };
        }
        let buffer_line_len = self.side * self.channels;
        let data = &mut buffer[..self.side * buffer_line_len];
        let columns = square.columns.start * self.channels..square.columns.end * self.channels;
        if !columns.is_empty() {
            for row in square.rows.clone() {
                let start = (row * line_len + columns.start).wrapping_add_signed(square.corner);
                images.copy_to(isa, start, &mut data[row * buffer_line_len..][columns.clone()]);
            }
        }
        Pixels { data, square: Square { corner: 0, ..square }, line_len: buffer_line_len }
    }

    /// Transforms a tile of these images. `buffer` must hold one.
    ///
    /// # Safety
    ///
    /// Nothing else may use the tile's rows of `target` meanwhile.
    pub unsafe fn transform_tile(
        &self,
        isa: Isa,
        images: Floats<'_>,
        place: &Place,
        target: &Points<'_>,
        buffer: &mut [f32],
    ) {
        let pixels = self.pixels(isa, images, place, buffer);
        macro_rules! apply {
            ($transform:ty, $from:literal, $to:expr) => {
                // SAFETY: the contract is the same.
                unsafe {
                    vectorized!(isa, |simd| self
                        .square_to_points::<_, $transform, $from, $to>(simd, pixels, place, target))
                }
            };
        }
        // Tiles that do not overlap are those of dy, for the weight's gradient.
        match (self.side, target.layout.points) {
            (6, 36) => apply!(InputTransform, 6, SIDE),
            (4, 36) => apply!(Transposed<OutputTransform>, 4, SIDE),
            (9, 81) => apply!(StridedInput, 9, STRIDED_SIDE),
            (5, 81) => apply!(StridedInput, 5, STRIDED_SIDE),
            (4, 81) => apply!(Transposed<StridedOutput>, 4, STRIDED_SIDE),
            _ => unreachable!("there is no other tiling"),
        }
    }

    /// # Safety
    ///
    /// As for [`transform_tile`](Self::transform_tile), with `FROM` the tile's side and `TO` that of the points.
    #[inline(always)]
    unsafe fn square_to_points<
        T: Target,
        M: Transform<FROM, TO>,
        const FROM: usize,
        const TO: usize,
    >(
        &self,
        simd: T,
        Pixels { data, square, line_len }: Pixels<'_>,
        place: &Place,
        target: &Points<'_>,
    ) {
        let layout = target.layout;
        let channels = self.channels;
        let corner = data.as_ptr().wrapping_offset(square.corner);
        let rows = row_offsets(place, &layout);
        let reach = reach::<T>(&layout);
        let prefetches = target.is_shared;
        let is_whole = square.is_whole(FROM) && rows.all(|row| row.is_some());
        assert!(channels.is_multiple_of(T::LANES));

        for channel in (0..channels).step_by(T::LANES) {
            let source = corner.wrapping_add(channel);
            let first_point = target.data.checked_ptr(layout.column_offset(channel), reach);
            let next_row = first_point.wrapping_add(layout.row_stride());
            // Most tiles of a large image are whole, and get a copy of the transform that tests no pixel.
            macro_rules! transform {
                ($is_whole:literal) => {
                    M::apply_to_square(
                        simd,
                        #[inline(always)]
                        |down, across| {
                            if !($is_whole || square.contains(down, across)) {
                                return simd.splat(0.0);
                            }
                            // SAFETY: a pixel inside its image is inside `data`.
                            unsafe {
                                simd.read(source.wrapping_add(down * line_len + across * channels))
                            }
                        },
                        #[inline(always)]
                        |down, across, value| {
                            if let Some(row) = rows.at(TO, down, across) {
                                let offset = (down * TO + across) * layout.stride + row;
                                if prefetches {
                                    prefetch_to_l2(next_row.wrapping_add(offset).addr());
                                }
                                // SAFETY: the reach was checked, and the caller has this row.
                                unsafe { simd.write(value, first_point.add(offset)) }
                            }
                        },
                    )
                };
            }
            if is_whole { transform!(true) } else { transform!(false) }
        }
    }

    /// Transforms a tile's rows of `results` back, adds the addend, and writes the sum to `out`.
    ///
    /// # Safety
    ///
    /// Nothing else may use those channels of that tile of `out` meanwhile.
    pub unsafe fn write_from_points(
        &self,
        isa: Isa,
        results: &Results<'_>,
        place: &Place,
        addend: Addend<'_>,
        out: &Disjoint<'_, f32>,
    ) {
        let square = self.square(place);
        assert!(results.channels.end <= self.channels);
        let out = out.checked_ptr(0, self.len());
        let like_output = |tensor: *const f32| TileAddend {
            corner: tensor.wrapping_offset(square.corner),
            row_stride: self.line_len(),
            column_stride: self.channels,
        };
        let addend = match addend {
            Addend::Zero => None,
            Addend::Bias(bias) => {
                let corner = bias[..self.channels].as_ptr();
                Some(TileAddend { corner, row_stride: 0, column_stride: 0 })
            }
            Addend::Tensor(tensor) => Some(like_output(tensor[..self.len()].as_ptr())),
            Addend::Output => Some(like_output(out.cast_const())),
        };
        macro_rules! apply {
            ($transform:ty, $from:expr, $to:literal) => {
                // SAFETY: the output and the addend were checked, and the caller has the tile to itself.
                unsafe { vectorized!(isa, |simd| self.write_square::<_, $transform, $from, $to>(simd, results, place, &square, addend, out)) }
            };
        }
        match (results.layout.points, self.side) {
            (36, 4) => apply!(OutputTransform, SIDE, 4),
            (81, 4) => apply!(StridedOutput, STRIDED_SIDE, 4),
            (81, 8) => apply!(StridedOutput, STRIDED_SIDE, 8),
            _ => unreachable!("there is no other tiling"),
        }
    }

    /// # Safety
    ///
    /// Those channels of the square's pixels must be writable in `out`, and readable in `addend`. `FROM` must
    /// be the side of the points.
    #[inline(always)]
    unsafe fn write_square<
        T: Target,
        M: Transform<FROM, TO>,
        const FROM: usize,
        const TO: usize,
    >(
        &self,
        simd: T,
        results: &Results<'_>,
        place: &Place,
        square: &Square,
        addend: Option<TileAddend>,
        out: *mut f32,
    ) {
        let layout = results.layout;
        let channels = self.channels;
        let line_len = self.line_len();
        let rows = row_offsets(place, &layout);
        let reach = reach::<T>(&layout);
        assert!(results.channels.len().is_multiple_of(T::LANES));

        for channel in results.channels.clone().step_by(T::LANES) {
            let first_point = results.data[channel - results.channels.start..][..reach].as_ptr();
            let target = out.wrapping_offset(square.corner).wrapping_add(channel);
            M::apply_to_square(
                simd,
                #[inline(always)]
                |down, across| {
                    let Some(row) = rows.at(FROM, down, across) else { return simd.splat(0.0) };
                    // SAFETY: the slice above reaches the last row of the last point.
                    unsafe {
                        simd.read(first_point.add((down * FROM + across) * layout.stride + row))
                    }
                },
                #[inline(always)]
                |down, across, mut value| {
                    if square.contains(down, across) {
                        // SAFETY: the pixel is inside the image, so the caller guarantees both.
                        unsafe {
                            if let Some(TileAddend { corner, row_stride, column_stride }) = addend {
                                let offset = down * row_stride + across * column_stride + channel;
                                value += simd.read(corner.wrapping_add(offset));
                            }
                            simd.write(
                                value,
                                target.wrapping_add(down * line_len + across * channels),
                            );
                        }
                    }
                },
            );
        }
    }
}

/// Matrices that several tasks may fill, each with its own tiles.
pub(super) struct Points<'a> {
    pub layout: PointMatrices,
    pub data: Disjoint<'a, f32>,
    /// Whether other cores have used it last. Each tile then prefetches the rows of the next, which are
    /// more streams than the processor follows by itself.
    is_shared: bool,
}

impl<'a> Points<'a> {
    pub fn new(layout: PointMatrices, data: &'a mut [f32]) -> Self {
        Self { layout, data: Disjoint::new(data), is_shared: false }
    }

    pub fn shared(layout: PointMatrices, data: &'a mut [f32]) -> Self {
        Self { is_shared: true, ..Self::new(layout, data) }
    }
}

/// The row-major results of the matmuls, for some channels of the output.
pub(super) struct Results<'a> {
    pub layout: PointMatrices,
    pub data: &'a [f32],
    pub channels: Range<usize>,
}

/// Where a tile's addends are.
#[derive(Clone, Copy)]
struct TileAddend {
    corner: *const f32,
    /// Both are zero for a bias.
    row_stride: usize,
    column_stride: usize,
}

//! Cuts images into Winograd's tiles, and moves each to and from the 36 points.
//!
//! A tile becomes one row of the matrix at every point, with one column for each channel.

use std::ops::Range;

use super::transforms::{OutputTransform, Transform};
use super::{OUTPUT_SIDE, POINTS, PointMatrices, SIDE, TAPS};
use crate::conv::{Direction, Geometry};
use crate::gemm::Addend;
use crate::shape::element_count;
use crate::simd::Target;
use crate::{Disjoint, Isa};

/// One axis of an image, with a tile at every [`OUTPUT_SIDE`] pixels.
#[derive(Clone, Copy, Debug)]
struct TiledAxis {
    len: usize,
    tile_count: usize,
    /// How far before the image the first tile starts.
    pad: isize,
}

impl TiledAxis {
    #[inline(always)]
    fn tile_start(&self, tile: usize) -> isize {
        (tile * OUTPUT_SIDE) as isize - self.pad
    }

    /// Which of the `side` pixels from `start` are inside the image.
    #[inline(always)]
    fn inside(&self, start: isize, side: usize) -> Range<usize> {
        let before = |edge: usize| (edge as isize - start).clamp(0, side as isize) as usize;
        before(0)..before(self.len)
    }
}

/// A batch of images, cut into tiles.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    batch: usize,
    down: TiledAxis,
    across: TiledAxis,
    pub channels: usize,
}

impl Tiles {
    /// The image that the convolution in `direction` produces. For the weight's gradient, that is the
    /// forward one's.
    pub fn of_output(geometry: &Geometry, direction: Direction) -> Self {
        let is_input_grad = direction == Direction::InputGrad;
        let [down, across] = geometry.axes.map(|axis| {
            let len = if is_input_grad { axis.input } else { axis.output };
            TiledAxis { len, tile_count: len.div_ceil(OUTPUT_SIDE), pad: 0 }
        });
        let channels = if is_input_grad { geometry.in_channels } else { geometry.out_channels };
        Self { batch: geometry.batch, down, across, channels }
    }

    /// The image that it reads, with one tile for each of the output's.
    pub fn of_input(geometry: &Geometry, direction: Direction) -> Self {
        let is_input_grad = direction == Direction::InputGrad;
        let [down, across] = geometry.axes.map(|axis| {
            if is_input_grad {
                // The flipped window reaches back as far as the forward one reached ahead.
                let pad = TAPS as isize - 1 - axis.pad;
                TiledAxis { len: axis.output, tile_count: axis.input.div_ceil(OUTPUT_SIDE), pad }
            } else {
                let tile_count = axis.output.div_ceil(OUTPUT_SIDE);
                TiledAxis { len: axis.input, tile_count, pad: axis.pad }
            }
        });
        let channels = if is_input_grad { geometry.out_channels } else { geometry.in_channels };
        Self { batch: geometry.batch, down, across, channels }
    }

    pub fn count(&self) -> usize {
        self.batch * self.down.tile_count * self.across.tile_count
    }

    /// Tile number `index`, as a square of `N` pixels. One past the last has none inside.
    #[inline]
    pub fn tile<const N: usize>(&self, index: usize) -> Tile<N> {
        let tile_row = index / self.across.tile_count;
        let image = tile_row / self.down.tile_count;
        let top = self.down.tile_start(tile_row % self.down.tile_count);
        let left = self.across.tile_start(index % self.across.tile_count);
        let side = if image < self.batch { N } else { 0 };

        let line = (image * self.down.len) as isize + top;
        Tile {
            corner: (line * self.across.len as isize + left) * self.channels as isize,
            rows: self.down.inside(top, side),
            columns: self.across.inside(left, side),
            line_len: self.across.len * self.channels,
            channels: self.channels,
            images_len: element_count(&[self.batch, self.down.len, self.across.len, self.channels]),
        }
    }
}

/// A square of `N` pixels on each side.
pub(super) struct Tile<const N: usize> {
    /// The offset of its top left pixel, which may lie in the padding.
    corner: isize,
    /// Its rows and columns that lie inside the image.
    rows: Range<usize>,
    columns: Range<usize>,
    line_len: usize,
    channels: usize,
    /// The floats in the whole batch of images.
    images_len: usize,
}

impl<const N: usize> Tile<N> {
    /// Transforms this tile of `images` into row `row` of each point's matrix in `target`.
    ///
    /// # Safety
    ///
    /// Nothing else may use that row meanwhile.
    pub unsafe fn to_points<M: Transform<N, SIDE>>(
        &self,
        isa: Isa,
        images: &[f32],
        layout: PointMatrices,
        row: usize,
        target: &Disjoint<'_, f32>,
    ) {
        let images = &images[..self.images_len];
        // SAFETY: the images are all there, and the caller has the row to itself.
        unsafe {
            vectorized!(isa, |simd| self.to_points_with::<_, M>(simd, images, layout, row, target));
        }
    }

    /// # Safety
    ///
    /// As for [`to_points`](Self::to_points), and `images` must have its full length.
    #[inline(always)]
    unsafe fn to_points_with<T: Target, M: Transform<N, SIDE>>(
        &self,
        simd: T,
        images: &[f32],
        layout: PointMatrices,
        row: usize,
        target: &Disjoint<'_, f32>,
    ) {
        let Self { corner, line_len, channels, .. } = *self;
        let rows = self.rows.clone();
        let columns = self.columns.clone();
        // A vector that is wider than a packed tile would reach into another row.
        assert!(channels.is_multiple_of(T::LANES) && layout.width.is_multiple_of(T::LANES));
        let is_whole = rows.len() == N && columns.len() == N;
        let reach = (POINTS - 1).saturating_mul(layout.stride).saturating_add(T::LANES);

        for channel in (0..channels).step_by(T::LANES) {
            let source = images.as_ptr().wrapping_offset(corner).wrapping_add(channel);
            let first_point = target.checked_ptr(layout.offset(row, channel), reach);
            // Most tiles are whole, and get a copy of the transform that tests no pixel.
            macro_rules! transform {
                (|$down:ident, $across:ident| $is_inside:expr) => {
                    M::apply_to_square(
                        simd,
                        #[inline(always)]
                        |$down, $across| {
                            let pixel = source.wrapping_add($down * line_len + $across * channels);
                            // SAFETY: a pixel inside its image is inside `images`.
                            if $is_inside { unsafe { simd.read(pixel) } } else { simd.splat(0.0) }
                        },
                        #[inline(always)]
                        |down, across, value| {
                            let point =
                                first_point.wrapping_add((down * SIDE + across) * layout.stride);
                            // SAFETY: the last point was checked, and the caller has this row.
                            unsafe { simd.write(value, point) }
                        },
                    )
                };
            }
            if is_whole {
                transform!(|down, across| true);
            } else {
                transform!(|down, across| rows.contains(&down) && columns.contains(&across));
            }
        }
    }
}

/// Where a tile's addends are.
#[derive(Clone, Copy)]
struct TileAddend {
    corner: *const f32,
    /// Both are zero for a bias.
    row_stride: usize,
    column_stride: usize,
}

impl Tile<OUTPUT_SIDE> {
    /// The offsets of each of its rows that is inside the image. Its corner must be inside too.
    pub fn lines(&self) -> impl Iterator<Item = Range<usize>> {
        self.rows.clone().map(|row| {
            let start = self.corner as usize + row * self.line_len;
            start..start + self.columns.len() * self.channels
        })
    }

    /// Transforms row `row` of each point's matrix in `source`, adds the addend, and writes the sum to
    /// this tile of `out`.
    ///
    /// # Safety
    ///
    /// Nothing else may use that tile meanwhile.
    pub unsafe fn write_from_points(
        &self,
        isa: Isa,
        source: &[f32],
        layout: PointMatrices,
        row: usize,
        addend: Addend<'_>,
        out: &Disjoint<'_, f32>,
    ) {
        assert!(self.rows.start == 0 && self.columns.start == 0, "an output has no padding");
        let out = out.checked_ptr(0, self.images_len);
        let like_output = |tensor: *const f32| TileAddend {
            corner: tensor.wrapping_offset(self.corner),
            row_stride: self.line_len,
            column_stride: self.channels,
        };
        let addend = match addend {
            Addend::Zero => None,
            Addend::Bias(bias) => {
                let corner = bias[..self.channels].as_ptr();
                Some(TileAddend { corner, row_stride: 0, column_stride: 0 })
            }
            Addend::Tensor(tensor) => Some(like_output(tensor[..self.images_len].as_ptr())),
            Addend::Output => Some(like_output(out.cast_const())),
        };
        let corner = out.wrapping_offset(self.corner);
        // SAFETY: the output and the addend were checked, and the caller has the tile to itself.
        unsafe {
            vectorized!(isa, |simd| {
                self.write_from_points_with(simd, source, layout, row, addend, corner)
            });
        }
    }

    /// # Safety
    ///
    /// The tile's pixels that are inside the image must be writable from `corner`, and readable in
    /// `addend`. They must start at the corner.
    #[inline(always)]
    unsafe fn write_from_points_with<T: Target>(
        &self,
        simd: T,
        source: &[f32],
        layout: PointMatrices,
        row: usize,
        addend: Option<TileAddend>,
        corner: *mut f32,
    ) {
        let Self { line_len, channels, .. } = *self;
        let height = self.rows.end;
        let width = self.columns.end;
        assert!(channels.is_multiple_of(T::LANES));
        let reach = (POINTS - 1).saturating_mul(layout.stride).saturating_add(T::LANES);

        for channel in (0..channels).step_by(T::LANES) {
            let first_point = source[layout.offset(row, channel)..][..reach].as_ptr();
            let target = corner.wrapping_add(channel);
            OutputTransform::apply_to_square(
                simd,
                #[inline(always)]
                |down, across| {
                    // SAFETY: the slice above reaches the last point.
                    unsafe { simd.read(first_point.add((down * SIDE + across) * layout.stride)) }
                },
                #[inline(always)]
                |down, across, mut value| {
                    if down < height && across < width {
                        // SAFETY: the pixel is inside the image, so the caller guarantees both.
                        unsafe {
                            if let Some(TileAddend { corner, row_stride, column_stride }) = addend {
                                let offset = down * row_stride + across * column_stride + channel;
                                value += simd.read(corner.add(offset));
                            }
                            simd.write(value, target.add(down * line_len + across * channels));
                        }
                    }
                },
            );
        }
    }
}

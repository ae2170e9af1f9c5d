//! Moves tiles of an image to and from Winograd's 36 points.

use std::ops::Range;

use super::transforms::{Map, Outcome};
use super::{POINTS, Points};
use crate::Disjoint;
use crate::gemm::Addend;
use crate::simd::isa::Target;

/// An image cut into tiles that are four pixels apart.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    pub batch: usize,
    pub size: [usize; 2],
    pub channels: usize,
    /// The number of tiles down and across one image.
    pub counts: [usize; 2],
    /// How far before the image the first tile starts.
    pub pads: [isize; 2],
}

impl Tiles {
    pub fn count(&self) -> usize {
        self.batch * self.counts[0] * self.counts[1]
    }

    /// The offset of the tile's corner, which may lie outside the image, and its rows and columns
    /// that lie inside. A tile past the last has none.
    #[inline(always)]
    pub fn locate(&self, tile: usize, side: usize) -> (isize, [Range<usize>; 2]) {
        let (row, across) = (tile / self.counts[1], tile % self.counts[1]);
        let (image, down) = (row / self.counts[0], row % self.counts[0]);
        let corner = [4 * down as isize - self.pads[0], 4 * across as isize - self.pads[1]];
        let side = if image < self.batch { side as isize } else { 0 };
        let inside = |axis: usize| {
            let [start, end] =
                [0, self.size[axis] as isize].map(|edge| (edge - corner[axis]).clamp(0, side));
            start as usize..end as usize
        };
        let pixel =
            ((image * self.size[0]) as isize + corner[0]) * self.size[1] as isize + corner[1];
        (pixel * self.channels as isize, [inside(0), inside(1)])
    }

    pub fn line_len(&self) -> usize {
        self.size[1] * self.channels
    }

    /// Maps `tile` of `image` into row `row` of each point.
    ///
    /// # Safety
    ///
    /// Nothing else may use that row meanwhile.
    #[inline(always)]
    pub unsafe fn spread<T: Target, M: Map<SIDE, 6>, const SIDE: usize>(
        &self,
        t: T,
        (image, tile): (&[f32], usize),
        (&points, row): (&Points, usize),
        target: &Disjoint<'_, f32>,
    ) {
        let (corner, [rows, columns]) = self.locate(tile, SIDE);
        let (line_len, channels) = (self.line_len(), self.channels);
        assert!(
            image.len() >= self.batch * self.size[0] * line_len
                && channels.is_multiple_of(T::LANES)
        );
        let is_whole = rows.len() == SIDE && columns.len() == SIDE;
        for channel in (0..channels).step_by(T::LANES) {
            let source = image.as_ptr().wrapping_offset(corner).wrapping_add(channel);
            let slot = points.offset(row, channel);
            assert!(slot + (POINTS - 1) * points.stride + T::LANES <= target.len());
            let slot = target.start().wrapping_add(slot);
            macro_rules! map {
                (|$down:ident, $across:ident| $is_inside:expr) => {
                    M::square(
                        t,
                        #[inline(always)]
                        |$down, $across| {
                            let pixel = source.wrapping_add($down * line_len + $across * channels);
                            // SAFETY: the pixel is inside the image, whose length was checked.
                            if $is_inside { unsafe { t.read(pixel) } } else { t.splat(0.0) }
                        },
                        #[inline(always)]
                        |down, across, value| {
                            let slot = slot.wrapping_add((down * 6 + across) * points.stride);
// SAFETY: the last point was checked, and the caller has this row to itself.
                            unsafe { t.write(value, slot) }
                        },
                    )
                };
            }
            match is_whole {
                true => map!(|down, across| true),
                false => map!(|down, across| rows.contains(&down) && columns.contains(&across)),
            }
        }
    }

    /// Maps row `row` of each point to `tile` of the image `out`.
    ///
    /// # Safety
    ///
    /// Nothing else may use that tile meanwhile.
    #[inline(always)]
    pub unsafe fn collect<T: Target>(
        &self,
        t: T,
        (source, &points, row): (&[f32], &Points, usize),
        addend: Addend<'_>,
        (out, tile): (&Disjoint<'_, f32>, usize),
    ) {
        let (corner, [rows, columns]) = self.locate(tile, 4);
        let (line_len, channels) = (self.line_len(), self.channels);
        let len = self.batch * self.size[0] * line_len;
        let (addend, strides) = match addend {
            Addend::Zero => (None, [0, 0]),
            Addend::Bias(bias) => (Some(bias[..channels].as_ptr()), [0, 0]),
            Addend::Tensor(tensor) => {
                (Some(tensor[..len].as_ptr().wrapping_offset(corner)), [line_len, channels])
            }
            Addend::Output => {
                (Some(out.start().cast_const().wrapping_offset(corner)), [line_len, channels])
            }
        };
        assert!(out.len() >= len && self.pads == [0, 0] && channels.is_multiple_of(T::LANES));
        for channel in (0..channels).step_by(T::LANES) {
            let source = source[points.offset(row, channel)..]
                [..(POINTS - 1) * points.stride + T::LANES]
                .as_ptr();
            let target = out.start().wrapping_offset(corner).wrapping_add(channel);
            Outcome::square(
                t,
                #[inline(always)]
                |down, across| {
                    let slot = source.wrapping_add((down * 6 + across) * points.stride);
                    // SAFETY: the slice above reaches the last point.
                    unsafe { t.read(slot) }
                },
                #[inline(always)]
                |down, across, mut value| {
                    if down < rows.end && across < columns.end {
                        // SAFETY: the pixel is inside the image, and the lengths were checked. The
                        // caller has it to itself.
                        unsafe {
                            if let Some(addend) = addend {
                                value += t.read(
                                    addend.add(down * strides[0] + across * strides[1] + channel),
                                );
                            }
                            t.write(value, target.add(down * line_len + across * channels));
                        }
                    }
                },
            );
        }
    }
}

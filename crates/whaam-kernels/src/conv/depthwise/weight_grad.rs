//! The gradient of a depthwise convolution's weight: for each tap, the sum over all pixels of dy times
//! the input under that tap.
//!
//! The result is tiny and the sums are long, so the rows of dy are cut into parts with sums of their
//! own. A row is taken a segment at a time, which stays in cache while each tap passes over it.

use std::ops::Range;

use super::multiply_add;
use crate::Workers;
use crate::conv::Geometry;
use crate::conv::stencil::{ChannelBlock, Link, Stencil, Writes, for_channel_blocks};
use crate::gemm::Output;
use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::reduce::sum_parts;
use crate::shape::{chunks_of, element_count, part_range};
use crate::simd::{LINE_FLOATS, Target, prefetch_to_l2};

/// About this many floats of a row are in a segment, so that it stays in the first-level cache.
const SEGMENT_LEN: usize = 1536;
/// A segment has at least this many pixels, to pay for loading and storing the sums.
const MIN_SEGMENT_PIXELS: usize = 7;

#[derive(Clone, Debug)]
pub(in crate::conv) struct WeightGrad {
    geometry: Geometry,
    stencil: Stencil,
    parts: usize,
}

/// What one row of dy is multiplied with.
#[derive(Clone, Copy)]
struct RowInputs<'a> {
    /// Exactly one image.
    image: &'a [f32],
    /// Exactly one row.
    dy: &'a [f32],
    rows: &'a [Link],
}

/// One tap across, and the columns of dy at which it reads inside the image.
struct TapColumns {
    tap: usize,
    columns: Range<usize>,
}

#[inline(always)]
fn prefetch_range(tensor: &[f32], start: usize, len: usize) {
    for line in (0..len).step_by(LINE_FLOATS) {
        prefetch_to_l2(tensor.as_ptr().wrapping_add(start + line).addr());
    }
}

impl WeightGrad {
    pub fn new(geometry: Geometry) -> Self {
        let stencil = Stencil::new(&geometry, Writes::Output);
        let pixels = geometry.output_pixels();
        let parts =
            (pixels * stencil.channels / TASK_ELEMENTS).min(pixels / 32).clamp(1, MAX_PARTS);
        Self { geometry, stencil, parts }
    }

    pub fn temporary_len(&self) -> usize {
        self.parts * self.geometry.taps() * self.stencil.channels
    }

    pub fn run(&self, workers: &mut Workers<'_>, images: &[f32], dy: &[f32], output: Output<'_>) {
        let isa = workers.isa;
        let Output { mut epilogue, temporary, out, .. } = output;
        let [down, across] = self.geometry.axes;
        let row_count = self.geometry.batch * down.output;
        let row_len = element_count(&[across.output, self.stencil.channels]);

        workers.for_chunks(temporary, out.len(), |offset, dw| {
            dw.fill(0.0);
            for row in part_range(offset / dw.len(), self.parts, row_count) {
                let source = self.stencil.source_rows(row);
                let inputs = RowInputs {
                    image: &images[source.image_start..][..self.stencil.image_len],
                    dy: &dy[row * row_len..][..row_len],
                    rows: source.links,
                };
                // SAFETY: the inputs were just cut to the stencil's sizes.
                unsafe { vectorized!(isa, |simd| self.add_row(simd, inputs, dw)) };
            }
        });
        sum_parts(workers, temporary, self.parts, out);
        epilogue.apply_to_all(workers, out);
    }

    /// Adds the terms of one row of dy to `dw`.
    ///
    /// # Safety
    ///
    /// The image and the row must have their full lengths, and the links must be the stencil's.
    #[inline(always)]
    unsafe fn add_row<T: Target>(&self, simd: T, inputs: RowInputs<'_>, dw: &mut [f32]) {
        let channels = self.stencil.channels;
        let across = self.geometry.axes[1];
        let segment_pixels = (SEGMENT_LEN / channels).max(MIN_SEGMENT_PIXELS);
        // Three rows of taps at a time share the loads of dy.
        let (row_triples, other_rows) = inputs.rows.as_chunks::<3>();

        for segment in chunks_of(0..across.output, segment_pixels) {
            self.prefetch_segment(inputs, segment.start + segment_pixels, segment_pixels);
            for tap in 0..across.size {
                let tap = self.columns_inside(tap, &segment);
                // SAFETY: the caller guarantees the inputs, and the columns are inside.
                unsafe {
                    for rows in row_triples {
                        for_channel_blocks!(T, channels, 2, |block| {
                            self.add_taps(simd, block, rows, &tap, inputs, dw)
                        });
                    }
                    for &row in other_rows {
                        for_channel_blocks!(T, channels, 4, |block| {
                            self.add_taps(simd, block, &[row], &tap, inputs, dw)
                        });
                    }
                }
            }
        }
    }

    /// Prefetches what the `pixels` of dy from `column` need. Of the image, that is only the last rows,
    /// since the row of dy before has read the others.
    #[inline(always)]
    fn prefetch_segment(&self, inputs: RowInputs<'_>, column: usize, pixels: usize) {
        let channels = self.stencil.channels;
        let [down, across] = self.geometry.axes;
        prefetch_range(inputs.dy, column * channels, pixels * channels);
        for row in inputs.rows.iter().rev().take(down.stride) {
            let start = row.offset + column * across.stride * channels;
            prefetch_range(inputs.image, start, pixels * across.stride * channels);
        }
    }

    /// The columns of `segment` at which `tap` reads inside the image.
    #[inline(always)]
    fn columns_inside(&self, tap: usize, segment: &Range<usize>) -> TapColumns {
        let across = self.geometry.axes[1];
        let first_column_to_reach = |input: usize| {
            let distance = (input as isize - across.tap_offset(tap)).max(0);
            distance.unsigned_abs().div_ceil(across.stride)
        };
        let start = first_column_to_reach(0).max(segment.start);
        let end = first_column_to_reach(across.input).min(segment.end);
        TapColumns { tap, columns: start..end }
    }

    /// Adds to a block of channels of `ROWS` taps, one above the other.
    ///
    /// # Safety
    ///
    /// As for [`add_row`](Self::add_row), with `tap` from [`columns_inside`](Self::columns_inside).
    #[inline(always)]
    unsafe fn add_taps<T: Target, const ROWS: usize, const N: usize>(
        &self,
        simd: T,
        block: ChannelBlock<N>,
        rows: &[Link; ROWS],
        &TapColumns { tap, ref columns }: &TapColumns,
        RowInputs { image, dy, .. }: RowInputs<'_>,
        dw: &mut [f32],
    ) {
        let channels = self.stencil.channels;
        let across = self.geometry.axes[1];

        let mut sums = [[simd.splat(0.0); N]; ROWS];
        for (sums, row) in sums.iter_mut().zip(rows) {
            *sums = block.load(simd, dw, (row.tap + tap) * channels);
        }
        for column in columns.clone() {
            let input_column = (column * across.stride).wrapping_add_signed(across.tap_offset(tap));
            // SAFETY: the column is in the row of dy, and this tap reads inside the image there.
            unsafe {
                let gradient = block.load_unchecked(simd, dy, column * channels);
                for (sums, row) in sums.iter_mut().zip(rows) {
                    let x = block.load_unchecked(simd, image, row.offset + input_column * channels);
                    multiply_add::<T, N>(sums, x, gradient);
                }
            }
        }
        for (&sums, row) in sums.iter().zip(rows) {
            block.store(simd, sums, dw, (row.tap + tap) * channels);
        }
    }
}

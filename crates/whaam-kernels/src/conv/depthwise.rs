//! Convolutions in which each channel has its own filter.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::stencil::{Stencil, for_channel_blocks, load_block, store_block};
use super::{Direction, Geometry};
use crate::gemm::{Addend, Output};
use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::reduce::sum_parts;
use crate::simd::isa::{Target, prefetch_far};
use crate::{Disjoint, Workers};

/// So many pixels that meet the same taps share each load of the weight.
const PIXELS: usize = 4;
/// The weight's gradient takes about this many floats of a row at a time, to stay in the first level.
const SEGMENT_LEN: usize = 1536;

/// A convolution with as many groups as channels on both sides, or one of its gradients.
#[derive(Clone, Debug)]
pub(super) struct Depthwise {
    geometry: Geometry,
    direction: Direction,
    stencil: Stencil,
    /// The columns in a group are this far apart, and so are those that they read.
    steps: [usize; 2],
    /// The first column of each group of [`PIXELS`], or with `false` a column that stands alone.
    groups: Vec<(usize, bool)>,
    /// The number of partial sums of the weight's gradient.
    parts: usize,
}

/// `N` neighbouring vectors, of which only a lone one may be partial.
///
/// # Safety
///
/// They must be readable at `source`.
#[inline(always)]
unsafe fn read_block<T: Target, const N: usize>(
    t: T,
    source: *const f32,
    lanes: usize,
) -> [T::Vector; N] {
    // SAFETY: the caller vouches for it.
    load_block(
        t,
        unsafe { std::slice::from_raw_parts(source, (N - 1) * T::LANES + lanes) },
        0,
        lanes,
    )
}

#[inline(always)]
fn multiply_add<T: Target, const N: usize>(
    sums: &mut [T::Vector; N],
    a: [T::Vector; N],
    b: [T::Vector; N],
) {
    for index in 0..N {
        sums[index] = a[index].mul_add(b[index], sums[index]);
    }
}

#[inline(always)]
fn fetch(start: *const f32, len: usize) {
    (0..len).step_by(16).for_each(|line| prefetch_far(start.wrapping_add(line).addr()));
}

impl Depthwise {
    pub fn new(geometry: Geometry, direction: Direction) -> Self {
        let (backward, stride) = (direction == Direction::InputGrad, geometry.axes[1].stride);
        let stencil = Stencil::new(&geometry, backward);
        let steps @ [written, read] = if backward { [stride, 1] } else { [1, stride] };
        let (across, mut groups) = (&stencil.across, Vec::new());
        let mut is_taken = vec![false; across.len()];
        for column in 0..across.len() {
            let members = (0..PIXELS)
                .map(|pixel| (column + pixel * written, pixel * read * stencil.channels));
            let follows = |(member, shift): (usize, usize)| {
                let shifted = across[column].iter().map(|&(offset, tap)| (offset + shift, tap));
                across.get(member).is_some_and(|links| links.iter().copied().eq(shifted))
            };
            if !is_taken[column] {
                let is_group = members.clone().all(follows);
                members.filter(|_| is_group).for_each(|(member, _)| is_taken[member] = true);
                groups.push((column, is_group));
            }
        }
        let pixels = geometry.output_pixels();
        let parts =
            (pixels * stencil.channels / TASK_ELEMENTS).min(pixels / 32).clamp(1, MAX_PARTS);
        Self { geometry, direction, stencil, steps, groups, parts }
    }

    pub fn temporary_len(&self) -> usize {
        match self.direction {
            Direction::WeightGrad => self.parts * self.geometry.taps() * self.stencil.channels,
            _ => 0,
        }
    }

    pub fn run(&self, workers: &mut Workers<'_>, operands: [&[f32]; 2], output: Output<'_>) {
        let (isa, Output { addend, epilogue, temporary, out }) = (workers.isa, output);
        if self.direction != Direction::WeightGrad {
            let (len, rows) = (self.stencil.row_len(), out.len() / self.stencil.row_len());
            let (step, out) = ((TASK_ELEMENTS / 2).div_ceil(len), Disjoint::new(out));
            return workers.for_each(rows.div_ceil(step), &|task, scratch| {
                for row in task * step..rows.min((task + 1) * step) {
                    // SAFETY: each row is visited once.
                    unsafe {
                        let out = out.part(row * len, len);
                        vectorized!(isa, |t| self.filter_row(t, row, operands, addend, out));
                        epilogue.apply(isa, row * len, out, scratch);
                    }
                }
            });
        }
        let rows = self.geometry.batch * self.geometry.axes[0].output;
        workers.for_chunks(temporary, out.len(), |at, sums| {
            let part = at / sums.len();
            sums.fill(0.0);
            for row in rows * part / self.parts..rows * (part + 1) / self.parts {
                vectorized!(isa, |t| self.correlate_row(t, row, operands, sums));
            }
        });
        sum_parts(workers, temporary, self.parts, out);
        epilogue.apply_to_all(workers, out);
    }

    #[inline(always)]
    fn filter_row<T: Target>(
        &self,
        t: T,
        row: usize,
        [image, weight]: [&[f32]; 2],
        addend: Addend<'_>,
        out: &mut [f32],
    ) {
        let (channels, (image_start, down)) = (self.stencil.channels, self.stencil.rows_read(row));
        let operands = [
            &image[image_start..][..self.stencil.image_len],
            &weight[..self.geometry.taps() * channels],
        ];
        let addend = match addend {
            Addend::Tensor(tensor) => Addend::Tensor(&tensor[row * out.len()..]),
            other => other,
        };
        for &(column, is_group) in &self.groups {
            if !is_group {
                for_channel_blocks!(T, channels, 4, |at, N, lanes| {
                    self.filter::<T, 1, N>(t, (down, column), [at, lanes], operands, addend, out)
                });
                continue;
            }
            for_channel_blocks!(T, channels, 2, |at, N, lanes| {
                self.filter::<T, PIXELS, N>(t, (down, column), [at, lanes], operands, addend, out)
            });
        }
    }

    /// Computes `N` vectors of `P` pixels. The operands are one whole image and the whole weight.
    #[inline(always)]
    fn filter<T: Target, const P: usize, const N: usize>(
        &self,
        t: T,
        (down, column): (&[(usize, usize)], usize),
        [at, lanes]: [usize; 2],
        [image, weight]: [&[f32]; 2],
        addend: Addend<'_>,
        out: &mut [f32],
    ) {
        let channels = self.stencil.channels;
        let place = |pixel: usize| (column + pixel * self.steps[0]) * channels + at;
        let (mut sums, step) = ([[t.splat(0.0); N]; P], self.steps[1] * channels);
        for &(line, first_tap) in down {
            for &(offset, tap) in &self.stencil.across[column] {
                // SAFETY: the stencil links only to taps and pixels that exist, and `new` has seen that
                // each pixel of a group has the links of the first, shifted.
                unsafe {
                    let filter = read_block(
                        t,
                        weight.as_ptr().add((first_tap + tap) * channels + at),
                        lanes,
                    );
                    let source = image.as_ptr().add(line + offset + at);
                    for (pixel, sums) in sums.iter_mut().enumerate() {
                        multiply_add::<T, N>(
                            sums,
                            read_block(t, source.add(pixel * step), lanes),
                            filter,
                        );
                    }
                }
            }
        }
        for (pixel, sums) in sums.iter_mut().enumerate() {
            let start: [T::Vector; N] = match addend {
                Addend::Zero => [t.splat(0.0); N],
                Addend::Bias(bias) => load_block(t, bias, at, lanes),
                Addend::Tensor(tensor) => load_block(t, tensor, place(pixel), lanes),
                Addend::Output => load_block(t, out, place(pixel), lanes),
            };
            for index in 0..N {
                sums[index] += start[index];
            }
            store_block(t, *sums, out, place(pixel), lanes);
        }
    }

    /// Adds the terms of one row of dy to the weight's gradient.
    #[inline(always)]
    fn correlate_row<T: Target>(&self, t: T, row: usize, [image, dy]: [&[f32]; 2], dw: &mut [f32]) {
        let (channels, (image_start, down)) = (self.stencil.channels, self.stencil.rows_read(row));
        let (axis, len) = (self.geometry.axes[1], self.stencil.row_len());
        let operands = [&image[image_start..][..self.stencil.image_len], &dy[row * len..][..len]];
        let (threes, rest) = down.as_chunks::<3>();
        let segment = (SEGMENT_LEN / channels).max(7);
        for first in (0..axis.output).step_by(segment) {
            fetch(
                operands[1].as_ptr().wrapping_add((first + segment) * channels),
                segment * channels,
            );
            for &(line, _) in down.iter().rev().take(self.geometry.axes[0].stride) {
                let next = line + (first + segment) * axis.stride * channels;
                fetch(operands[0].as_ptr().wrapping_add(next), segment * axis.stride * channels);
            }
            for tap in 0..axis.size {
                let reaching = |input: usize| {
                    (input as isize - axis.shift(tap)).max(0).unsigned_abs().div_ceil(axis.stride)
                };
                let columns = reaching(0).max(first)
                    ..reaching(axis.input).min(axis.output).min(first + segment);
                for lines in threes {
                    for_channel_blocks!(T, channels, 2, |at, N, lanes| {
                        self.correlate::<T, 3, N>(
                            t,
                            (lines, tap, columns.clone()),
                            [at, lanes],
                            operands,
                            dw,
                        )
                    });
                }
                for &line in rest {
                    for_channel_blocks!(T, channels, 4, |at, N, lanes| {
                        self.correlate::<T, 1, N>(
                            t,
                            (&[line], tap, columns.clone()),
                            [at, lanes],
                            operands,
                            dw,
                        )
                    });
                }
            }
        }
    }

    /// Adds to `N` vectors of `L` taps, one above the other. The operands are one image and one row.
    #[inline(always)]
    fn correlate<T: Target, const L: usize, const N: usize>(
        &self,
        t: T,
        (lines, tap, columns): (&[(usize, usize); L], usize, Range<usize>),
        [at, lanes]: [usize; 2],
        [image, dy]: [&[f32]; 2],
        dw: &mut [f32],
    ) {
        let (channels, axis) = (self.stencil.channels, self.geometry.axes[1]);
        let mut sums = [[t.splat(0.0); N]; L];
        for (sums, (_, first_tap)) in sums.iter_mut().zip(lines) {
            *sums = load_block(t, dw, (first_tap + tap) * channels + at, lanes);
        }
        for column in columns {
            let source =
                (column * axis.stride).wrapping_add_signed(axis.shift(tap)) * channels + at;
            // SAFETY: the columns are those of the row at which this tap reads inside the image.
            unsafe {
                let gradient = read_block(t, dy.as_ptr().add(column * channels + at), lanes);
                for (sums, (line, _)) in sums.iter_mut().zip(lines) {
                    multiply_add::<T, N>(
                        sums,
                        read_block(t, image.as_ptr().add(line + source), lanes),
                        gradient,
                    );
                }
            }
        }
        for (&sums, (_, first_tap)) in sums.iter().zip(lines) {
            store_block(t, sums, dw, (first_tap + tap) * channels + at, lanes);
        }
    }
}

//! Convolutions in which each channel has its own filter.

use fearless_simd::prelude::*;

use super::stencil::{Stencil, for_channel_blocks, load_block, store_block};
use super::{Direction, Geometry};
use crate::Team;
use crate::gemm::Addend;
use crate::isa::Target;
use crate::reduce::sum_parts;
use crate::team::{MAX_PARTS, TASK_ELEMENTS};

/// A convolution with as many groups as channels on both sides, or one of its gradients.
#[derive(Clone, Debug)]
pub(super) struct Depthwise {
    geometry: Geometry,
    direction: Direction,
    stencil: Stencil,
    /// The number of partial sums of the weight's gradient.
    parts: usize,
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

impl Depthwise {
    pub fn new(geometry: Geometry, direction: Direction) -> Self {
        let stencil = Stencil::new(&geometry, direction == Direction::InputGrad);
        let pixels = geometry.output_pixels();
        let parts =
            (pixels * stencil.channels / TASK_ELEMENTS).min(pixels / 64).clamp(1, MAX_PARTS);
        Self { geometry, direction, stencil, parts }
    }

    pub fn temporary_len(&self) -> usize {
        match self.direction {
            Direction::WeightGrad => self.parts * self.geometry.taps() * self.stencil.channels,
            _ => 0,
        }
    }

    pub fn run(
        &self,
        team: &mut Team<'_>,
        operands: [&[f32]; 2],
        addend: Addend<'_>,
        temporary: &mut [f32],
        out: &mut [f32],
    ) {
        let isa = team.isa;
        if self.direction != Direction::WeightGrad {
            return team.for_rows(out, self.stencil.row_len(), |row, out| {
                vectorized!(isa, |t| self.filter_row(t, row, operands, addend, out));
            });
        }
        let rows = self.geometry.batch * self.geometry.axes[0].output;
        team.for_chunks(temporary, out.len(), |at, sums| {
            let part = at / sums.len();
            sums.fill(0.0);
            for row in rows * part / self.parts..rows * (part + 1) / self.parts {
                vectorized!(isa, |t| self.correlate_row(t, row, operands, sums));
            }
        });
        sum_parts(team, temporary, self.parts, out);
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
        let (image, row_start) = (&image[image_start..], row * out.len());
        for (column, across) in self.stencil.across.iter().enumerate() {
            let pixel = column * channels;
            for_channel_blocks!(T, channels, |at, N, lanes| {
                let mut sums: [T::Vector; N] = match addend {
                    Addend::Zero => [t.splat(0.0); N],
                    Addend::Bias(bias) => load_block(t, bias, at, lanes),
                    Addend::Tensor(tensor) => load_block(t, tensor, row_start + pixel + at, lanes),
                    Addend::Output => load_block(t, out, pixel + at, lanes),
                };
                for &(line, first_tap) in down {
                    for &(offset, tap) in across {
                        let filter =
                            load_block(t, weight, (first_tap + tap) * channels + at, lanes);
                        multiply_add::<T, N>(
                            &mut sums,
                            load_block(t, image, line + offset + at, lanes),
                            filter,
                        );
                    }
                }
                store_block(t, sums, out, pixel + at, lanes)
            });
        }
    }

    /// Adds the terms of one row of dy to the weight's gradient.
    #[inline(always)]
    fn correlate_row<T: Target>(&self, t: T, row: usize, [image, dy]: [&[f32]; 2], dw: &mut [f32]) {
        let (channels, (image_start, down)) = (self.stencil.channels, self.stencil.rows_read(row));
        let (axis, dy) = (self.geometry.axes[1], &dy[row * self.stencil.row_len()..]);
        for tap in 0..axis.size {
            let shift = axis.shift(tap);
            let reaching =
                |input: usize| (input as isize - shift).max(0).unsigned_abs().div_ceil(axis.stride);
            let columns = reaching(0)..reaching(axis.input).min(axis.output);
            for &(line, first_tap) in down {
                let (line, filter) = (&image[image_start + line..], (first_tap + tap) * channels);
                for_channel_blocks!(T, channels, |at, N, lanes| {
                    let mut sums = load_block(t, dw, filter + at, lanes);
                    for column in columns.clone() {
                        let source = (column * axis.stride).wrapping_add_signed(shift) * channels;
                        let gradient = load_block(t, dy, column * channels + at, lanes);
                        multiply_add::<T, N>(
                            &mut sums,
                            load_block(t, line, source + at, lanes),
                            gradient,
                        );
                    }
                    store_block(t, sums, dw, filter + at, lanes)
                });
            }
        }
    }
}

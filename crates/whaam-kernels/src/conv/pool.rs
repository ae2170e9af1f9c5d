//! Max pooling and its gradient.

use fearless_simd::prelude::*;

use super::Geometry;
use super::stencil::{Stencil, for_channel_blocks, load_block, store_block};
use crate::simd::isa::Target;
use crate::{Disjoint, Workers};

/// Max pooling in one direction. Tap numbers travel through the vectors as the bits of floats.
#[derive(Clone, Debug)]
pub struct MaxPool(Stencil);

impl MaxPool {
    /// Plans the pool.
    pub fn new(geometry: Geometry) -> Self {
        Self(Stencil::new(&geometry, false))
    }

    /// Writes each window's maximum, and the first tap that has it.
    pub fn forward(&self, workers: &mut Workers<'_>, x: &[f32], y: &mut [f32], taps: &mut [i32]) {
        let (isa, taps) = (workers.isa, Disjoint::new(bytemuck::cast_slice_mut(taps)));
        workers.for_rows(y, self.0.row_len(), |row, y| {
            // SAFETY: the taps have the same rows as y, and each row is visited once.
            let taps = unsafe { taps.part(row * y.len(), y.len()) };
            vectorized!(isa, |t| self.forward_row(t, row, x, y, Some(taps)));
        });
    }

    /// Writes only the maxima.
    pub fn maxima(&self, workers: &mut Workers<'_>, x: &[f32], y: &mut [f32]) {
        let isa = workers.isa;
        workers.for_rows(y, self.0.row_len(), |row, y| {
            vectorized!(isa, |t| self.forward_row(t, row, x, y, None));
        });
    }

    fn backward(&self, workers: &mut Workers<'_>, taps: &[i32], dy: &[f32], dx: &mut [f32]) {
        let (isa, taps) = (workers.isa, bytemuck::cast_slice(taps));
        workers.for_rows(dx, self.0.row_len(), |row, dx| {
            vectorized!(isa, |t| self.backward_row(t, row, taps, dy, dx));
        });
    }

    #[inline(always)]
    fn forward_row<T: Target>(
        &self,
        t: T,
        row: usize,
        x: &[f32],
        y: &mut [f32],
        mut taps: Option<&mut [f32]>,
    ) {
        let (channels, (image, down)) = (self.0.channels, self.0.rows_read(row));
        for (column, across) in self.0.across.iter().enumerate() {
            for_channel_blocks!(T, channels, 4, |at, N, lanes| {
                let (mut best, mut winners) = ([t.splat(f32::NEG_INFINITY); N], [t.splat(0.0); N]);
                for &(line, first_tap) in down {
                    for &(offset, tap) in across {
                        let values: [T::Vector; N] =
                            load_block(t, x, image + line + offset + at, lanes);
                        let tap = t.splat(f32::from_bits((first_tap + tap) as u32));
                        for index in 0..N {
                            // The first NaN wins and stays.
                            let stays = values[index].simd_le(best[index]) | best[index].is_nan();
                            best[index] = stays.select(best[index], values[index]);
                            winners[index] = stays.select(winners[index], tap);
                        }
                    }
                }
                store_block(t, best, y, column * channels + at, lanes);
                if let Some(taps) = &mut taps {
                    store_block(t, winners, taps, column * channels + at, lanes)
                }
            });
        }
    }

    #[inline(always)]
    fn backward_row<T: Target>(&self, t: T, row: usize, taps: &[f32], dy: &[f32], dx: &mut [f32]) {
        let (channels, (image, down)) = (self.0.channels, self.0.rows_read(row));
        for (column, across) in self.0.across.iter().enumerate() {
            for_channel_blocks!(T, channels, 4, |at, N, lanes| {
                let mut sums = [t.splat(0.0); N];
                for &(line, first_tap) in down {
                    for &(offset, tap) in across {
                        let source = image + line + offset + at;
                        let winners: [T::Vector; N] = load_block(t, taps, source, lanes);
                        let gradients: [T::Vector; N] = load_block(t, dy, source, lanes);
                        for index in 0..N {
                            let won = winners[index].to_bits().simd_eq((first_tap + tap) as u32);
                            sums[index] += won.select(gradients[index], t.splat(0.0));
                        }
                    }
                }
                store_block(t, sums, dx, column * channels + at, lanes)
            });
        }
    }
}

/// The gradient of [`MaxPool`].
#[derive(Clone, Debug)]
pub struct MaxPoolGrad(MaxPool);

impl MaxPoolGrad {
    /// Plans the gradient.
    pub fn new(geometry: Geometry) -> Self {
        Self(MaxPool(Stencil::new(&geometry, true)))
    }

    /// Gives each window's gradient to the tap that won it.
    pub fn run(&self, workers: &mut Workers<'_>, taps: &[i32], dy: &[f32], dx: &mut [f32]) {
        self.0.backward(workers, taps, dy, dx);
    }
}

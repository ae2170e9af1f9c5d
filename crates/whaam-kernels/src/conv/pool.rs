//! Max pooling and its gradient.
//!
//! For the gradient, the forward pass records which tap of each window held the maximum. Those numbers
//! travel through the vectors as the bits of floats, so that one mask selects both a value and its tap.

use fearless_simd::prelude::*;

use super::Geometry;
use super::channel_sums::ChannelSums;
use super::stencil::{ChannelBlock, Link, SourceRows, Stencil, Writes, for_channel_blocks};
use crate::gemm::epilogue::Epilogue;
use crate::parallel::TASK_ELEMENTS;
use crate::shape::chunk_range;
use crate::simd::Target;
use crate::{Disjoint, Workers};

/// The plan of a max pooling.
#[derive(Clone, Debug)]
pub struct MaxPool {
    stencil: Stencil,
}

/// The maxima of some channels of one window, and the taps that hold them.
struct Maxima<V, const N: usize> {
    values: [V; N],
    taps: [V; N],
}

impl MaxPool {
    /// Plans the pooling.
    pub fn new(geometry: Geometry) -> Self {
        Self { stencil: Stencil::new(&geometry, Writes::Output) }
    }

    /// Writes each window's maximum to `y`, and runs the epilogue on that. If there are `taps`, it also
    /// records the first tap that has the maximum, which is slower.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        x: &[f32],
        y: &mut [f32],
        taps: Option<&mut [i32]>,
        epilogue: Epilogue<'_>,
    ) {
        let isa = workers.isa;
        let row_len = self.stencil.row_len();
        let row_count = y.len() / row_len;
        let rows_per_task = TASK_ELEMENTS.div_ceil(row_len);
        let y = Disjoint::new(y);
        let taps = taps.map(|taps| Disjoint::new(bytemuck::cast_slice_mut(taps)));
        workers.for_each(row_count.div_ceil(rows_per_task), &|task, scratch| {
            for row in chunk_range(task, rows_per_task, row_count) {
                // SAFETY: each row is visited once, and this function has the epilogue to itself.
                unsafe {
                    let y = y.part(row * row_len, row_len);
                    if let Some(taps) = &taps {
                        let taps = taps.part(row * row_len, row_len);
                        vectorized!(isa, |simd| self.pool_row(simd, row, x, y, Some(taps)));
                    } else {
                        vectorized!(isa, |simd| self.pool_row(simd, row, x, y, None));
                    }
                    epilogue.apply(isa, row * row_len, y, scratch);
                }
            }
        });
    }

    #[inline(always)]
    fn pool_row<T: Target>(
        &self,
        simd: T,
        row: usize,
        x: &[f32],
        y: &mut [f32],
        mut taps: Option<&mut [f32]>,
    ) {
        let channels = self.stencil.channels;
        let rows = self.stencil.source_rows(row);
        for (column, columns) in self.stencil.across.iter().enumerate() {
            for_channel_blocks!(T, channels, 4, |block| {
                let maxima = window_maxima(simd, block, x, rows, columns);
                block.store(simd, maxima.values, y, column * channels);
                if let Some(taps) = &mut taps {
                    block.store(simd, maxima.taps, taps, column * channels);
                }
            });
        }
    }
}

#[inline(always)]
fn window_maxima<T: Target, const N: usize>(
    simd: T,
    block: ChannelBlock<N>,
    x: &[f32],
    rows: SourceRows<'_>,
    columns: &[Link],
) -> Maxima<T::Vector, N> {
    let mut values = [simd.splat(f32::NEG_INFINITY); N];
    let mut taps = [simd.splat(0.0); N];
    for row in rows.links {
        for column in columns {
            let candidates = block.load(simd, x, rows.image_start + row.offset + column.offset);
            let tap = simd.splat(f32::from_bits((row.tap + column.tap) as u32));
            for index in 0..N {
                // The first NaN wins, and stays.
                let stays = candidates[index].simd_le(values[index]) | values[index].is_nan();
                values[index] = stays.select(values[index], candidates[index]);
                taps[index] = stays.select(taps[index], tap);
            }
        }
    }
    Maxima { values, taps }
}

/// The plan of the gradient of a [`MaxPool`].
#[derive(Clone, Debug)]
pub struct MaxPoolGrad {
    stencil: Stencil,
    row_count: usize,
}

impl MaxPoolGrad {
    /// Plans the gradient.
    pub fn new(geometry: Geometry) -> Self {
        let row_count = geometry.batch * geometry.axes[0].input;
        Self { stencil: Stencil::new(&geometry, Writes::Input), row_count }
    }

    fn rows_per_task(&self) -> usize {
        TASK_ELEMENTS.div_ceil(self.stencil.row_len())
    }

    /// The rows of sums that [`run`](Self::run) can write.
    pub fn channel_sum_rows(&self) -> usize {
        self.row_count.div_ceil(self.rows_per_task())
    }

    /// Gives each window's gradient to the pixel that held its maximum, and runs the epilogue. The rows of
    /// `sums` together get the sum of each channel of what `dx` then holds.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        taps: &[i32],
        dy: &[f32],
        dx: &mut [f32],
        epilogue: Epilogue<'_>,
        sums: Option<&mut [f32]>,
    ) {
        let isa = workers.isa;
        let taps = bytemuck::cast_slice(taps);
        let row_len = self.stencil.row_len();
        let dx = Disjoint::new(dx);
        let sums = ChannelSums::new(sums, self.stencil.channels);
        workers.for_each(self.channel_sum_rows(), &|task, scratch| {
            // SAFETY: each task has its own rows, and this function has the epilogue to itself.
            unsafe {
                let mut sums = sums.start(task);
                for row in chunk_range(task, self.rows_per_task(), self.row_count) {
                    let dx = dx.part(row * row_len, row_len);
                    vectorized!(isa, |simd| self.gradient_row(simd, row, taps, dy, dx));
                    epilogue.apply(isa, row * row_len, dx, scratch);
                    sums.add(isa, dx);
                }
            }
        });
    }

    #[inline(always)]
    fn gradient_row<T: Target>(
        &self,
        simd: T,
        row: usize,
        taps: &[f32],
        dy: &[f32],
        dx: &mut [f32],
    ) {
        let channels = self.stencil.channels;
        let rows = self.stencil.source_rows(row);
        for (column, columns) in self.stencil.across.iter().enumerate() {
            for_channel_blocks!(T, channels, 4, |block| {
                let sums = pixel_gradient(simd, block, taps, dy, rows, columns);
                block.store(simd, sums, dx, column * channels)
            });
        }
    }
}

/// Adds up the gradients of those windows over one pixel in which it held the maximum.
#[inline(always)]
fn pixel_gradient<T: Target, const N: usize>(
    simd: T,
    block: ChannelBlock<N>,
    taps: &[f32],
    dy: &[f32],
    rows: SourceRows<'_>,
    columns: &[Link],
) -> [T::Vector; N] {
    let mut sums = [simd.splat(0.0); N];
    for row in rows.links {
        for column in columns {
            let window = rows.image_start + row.offset + column.offset;
            let winning_taps = block.load(simd, taps, window);
            let gradients = block.load(simd, dy, window);
            for index in 0..N {
                let has_won = winning_taps[index].to_bits().simd_eq((row.tap + column.tap) as u32);
                sums[index] += has_won.select(gradients[index], simd.splat(0.0));
            }
        }
    }
    sums
}

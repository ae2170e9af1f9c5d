//! Adds up each channel of an image while the kernel that writes it still has it in cache.
//!
//! The gradient of a convolution's bias is such a sum, of the gradient that the next layer has just
//! written. Each task has a row of sums to itself, and another kernel adds those rows up. Only kernels
//! whose tasks follow from the shapes alone can do this, or the bits would depend on the threads.

use super::stencil::{ChannelBlock, for_channel_blocks};
use crate::simd::Target;
use crate::{Disjoint, Isa};

/// One row of sums for each task, if they are wanted at all.
pub(super) struct ChannelSums<'a> {
    rows: Option<Disjoint<'a, f32>>,
    channels: usize,
}

/// The row of one task, which is empty if no sums are wanted.
pub(super) struct TaskSums<'a>(&'a mut [f32]);

impl<'a> ChannelSums<'a> {
    pub fn new(rows: Option<&'a mut [f32]>, channels: usize) -> Self {
        Self { rows: rows.map(Disjoint::new), channels }
    }

    /// Sets the row of `task` to zeros.
    ///
    /// # Safety
    ///
    /// Nothing else may use that row while the result lives.
    pub unsafe fn start(&self, task: usize) -> TaskSums<'_> {
        let Some(rows) = &self.rows else { return TaskSums(&mut []) };
        // SAFETY: the caller has the row to itself.
        let row = unsafe { rows.part(task * self.channels, self.channels) };
        row.fill(0.0);
        TaskSums(row)
    }
}

impl TaskSums<'_> {
    pub fn add(&mut self, isa: Isa, pixels: &[f32]) {
        if !self.0.is_empty() {
            vectorized!(isa, |simd| add_pixels(simd, pixels, self.0));
        }
    }
}

#[inline(always)]
fn add_pixels<T: Target>(simd: T, pixels: &[f32], sums: &mut [f32]) {
    let channels = sums.len();
    for_channel_blocks!(T, channels, 4, |block| {
        let mut totals = block.load(simd, sums, 0);
        for pixel in (0..pixels.len()).step_by(channels) {
            for (total, &value) in totals.iter_mut().zip(&block.load(simd, pixels, pixel)) {
                *total += value;
            }
        }
        block.store(simd, totals, sums, 0)
    });
}

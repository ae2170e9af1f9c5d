//! Finds the keys that a mask leaves for each query, so that attention can skip the others.
//!
//! This looks at the mask's values, so it serves any mask. It keeps one range for each row, from the
//! first key that is not ruled out to the last. That is exact for causal masks, windows, padding and
//! segments, and those also change no score inside the range, so that nothing need read them again.

use std::ops::Range;

use super::heads::{Head, Row};
use super::{Attention, Mask, RULED_OUT};
use crate::Workers;
use crate::parallel::TASK_ELEMENTS;
use crate::reduce::Kind;
use crate::simd::{MAX_LANES, Target};

/// The keys that a mask leaves one query, in the place of three floats of temporary memory.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct LiveRange {
    start: u32,
    end: u32,
    /// Zero if the scores of all those keys are just their dot products.
    changes_scores: u32,
}

impl LiveRange {
    #[inline(always)]
    fn find<T: Target>(simd: T, mask: &Mask<'_>, query: Row, key_count: usize) -> Self {
        let mut largest = f32::NEG_INFINITY;
        for run in mask.runs(query, 0..key_count) {
            let run_largest = Kind::Max.of_row_inline(simd, run.bias);
            if run_largest > largest || run_largest.is_nan() {
                largest = run_largest;
            }
        }
        let is_ruled_out = |bias: f32| bias - largest < -RULED_OUT;

        let mut start = usize::MAX;
        let mut end = 0;
        for run in mask.runs(query, 0..key_count) {
            // A vector at a time is faster than the search below. The first key spares most live
            // runs that second pass.
            if is_ruled_out(run.bias[0]) && is_ruled_out(Kind::Max.of_row_inline(simd, run.bias)) {
                continue;
            }
            let before = run.bias.iter().take_while(|&&bias| is_ruled_out(bias)).count();
            let after = run.bias.iter().rev().take_while(|&&bias| is_ruled_out(bias)).count();
            start = start.min(run.keys.start + before);
            end = run.keys.end - after;
        }

        // Without an early exit, these loops become vector instructions.
        let mut changes_scores = 0;
        for run in mask.runs(query, start..end) {
            for &bias in run.bias {
                changes_scores |= u32::from(bias != 0.0);
            }
            for &flag in run.keep.unwrap_or_default() {
                changes_scores |= u32::from(flag == 0.0);
            }
        }
        Self { start: start.min(end) as u32, end: end as u32, changes_scores }
    }
}

/// The mask's `[batch, heads, queries]`, with 1 for each axis along which it only repeats.
fn distinct_rows(attention: &Attention, mask: Mask<'_>) -> [usize; 3] {
    let lens = [attention.batch, attention.query_heads, attention.queries];
    std::array::from_fn(|axis| if mask.varies_along(axis) { lens[axis] } else { 1 })
}

/// The number of floats of temporary memory that [`LiveKeys::find`] needs.
pub(super) fn temporary_len(attention: &Attention, mask: Mask<'_>) -> usize {
    let [batch, heads, queries] = distinct_rows(attention, mask);
    size_of::<LiveRange>() / size_of::<f32>() * batch * heads * queries
}

/// For each row of a mask, the keys that it leaves.
pub(super) struct LiveKeys<'a> {
    ranges: &'a [LiveRange],
    /// For examples, heads and queries. They are zero where the mask only repeats.
    strides: [usize; 3],
}

impl<'a> LiveKeys<'a> {
    pub fn find(
        workers: &mut Workers<'_>,
        attention: &Attention,
        mask: Mask<'_>,
        temporary: &'a mut [f32],
    ) -> Self {
        let isa = workers.isa;
        let [_, heads, queries] = distinct_rows(attention, mask);
        let ranges: &mut [LiveRange] =
            bytemuck::cast_slice_mut(&mut temporary[..temporary_len(attention, mask)]);
        workers.for_chunks(ranges, TASK_ELEMENTS.div_ceil(attention.keys), |first_row, ranges| {
            vectorized!(isa, |simd| for (row, range) in (first_row..).zip(ranges) {
                let query = Head::nth(row / queries, heads).row(row % queries);
                *range = LiveRange::find(simd, &mask, query, attention.keys);
            });
        });

        let dense_strides = [heads * queries, queries, 1];
        let strides =
            std::array::from_fn(
                |axis| if mask.varies_along(axis) { dense_strides[axis] } else { 0 },
            );
        Self { ranges, strides }
    }

    #[inline(always)]
    pub fn query(&self, row: Row) -> Query {
        Query { row, live: self.ranges[row.offset(self.strides)] }
    }
}

/// One query, and the keys that it needs.
#[derive(Clone, Copy)]
pub(super) struct Query {
    pub row: Row,
    live: LiveRange,
}

impl Query {
    /// Those of the `keys` that it needs, which may be none.
    #[inline(always)]
    pub fn live_among(&self, keys: &Range<usize>) -> Range<usize> {
        let start = (self.live.start as usize).max(keys.start).min(keys.end);
        start..(self.live.end as usize).max(start).min(keys.end)
    }

    /// Turns the scaled dot products with these `keys` into scores. Keys that are not needed get minus
    /// infinity, and so does the rest of the last vector. `row` must have room for one more.
    #[inline(always)]
    pub fn apply_mask<T: Target>(
        &self,
        simd: T,
        mask: &Mask<'_>,
        keys: &Range<usize>,
        row: &mut [f32],
    ) {
        let live = self.live_among(keys);
        row[..live.start - keys.start].fill(f32::NEG_INFINITY);
        for at in (live.end - keys.start..keys.len().next_multiple_of(T::LANES)).step_by(T::LANES) {
            simd.store_whole(simd.splat(f32::NEG_INFINITY), row, at);
        }
        if self.live.changes_scores == 0 {
            return;
        }
        for run in mask.runs(self.row, live) {
            let scores = &mut row[run.keys.start - keys.start..];
            run.clear_unkept(scores);
            for (score, bias) in scores.iter_mut().zip(run.bias) {
                *score += bias;
            }
        }
    }

    /// Turns the gradients of the scores with these `keys` into those of the scaled dot products.
    #[inline(always)]
    pub fn apply_mask_grad(&self, mask: &Mask<'_>, keys: &Range<usize>, row: &mut [f32]) {
        if self.live.changes_scores != 0 && mask.keep.is_some() {
            for run in mask.runs(self.row, self.live_among(keys)) {
                run.clear_unkept(&mut row[run.keys.start - keys.start..]);
            }
        }
    }
}

/// The smallest part of a `block` of keys with all that the `queries` need. It starts at a multiple of
/// [`MAX_LANES`], as the block must, and may be empty.
pub(super) fn needed_keys(
    queries: impl IntoIterator<Item = Query>,
    block: &Range<usize>,
) -> Range<usize> {
    let mut start = block.end;
    let mut end = block.start;
    for query in queries {
        let live = query.live_among(block);
        if !live.is_empty() {
            start = start.min(live.start / MAX_LANES * MAX_LANES);
            end = end.max(live.end);
        }
    }
    start..end
}

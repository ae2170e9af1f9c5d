//! Finds the keys that a mask leaves for each query, so that attention can skip the others.
//!
//! This looks at the mask's values, so it serves any mask. It keeps one range for each row, from the
//! first key that is not ruled out to the last. That is exact for causal masks, windows and padding.

use std::ops::Range;

use super::mask::MaskRow;
use super::{Attention, Head, Mask, RULED_OUT};
use crate::parallel::TASK_ELEMENTS;
use crate::reduce::Kind;
use crate::{Isa, Workers};

/// A range of keys, in the place of two floats of temporary memory.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct KeyRange {
    start: u32,
    end: u32,
}

impl KeyRange {
    /// The range outside of which all of `mask_row` is ruled out.
    fn of_row(isa: Isa, mask_row: &MaskRow<'_>) -> Self {
        let mut largest = f32::NEG_INFINITY;
        for run in mask_row.runs() {
            let run_largest = Kind::Max.of_row(isa, mask_row.bias_of(&run));
            if run_largest > largest || run_largest.is_nan() {
                largest = run_largest;
            }
        }
        let is_ruled_out = |bias: f32| bias - largest < -RULED_OUT;

        let mut start = usize::MAX;
        let mut end = 0;
        for run in mask_row.runs() {
            let bias = mask_row.bias_of(&run);
            // A vector at a time is faster than the search below. The first key spares most live
            // runs that second pass.
            if is_ruled_out(bias[0]) && is_ruled_out(Kind::Max.of_row(isa, bias)) {
                continue;
            }
            let before = bias.iter().take_while(|&&bias| is_ruled_out(bias)).count();
            let after = bias.iter().rev().take_while(|&&bias| is_ruled_out(bias)).count();
            start = start.min(run.keys.start + before);
            end = run.keys.end - after;
        }
        Self { start: start.min(end) as u32, end: end as u32 }
    }
}

/// The mask's `[batch, heads, queries]`, with 1 for each axis along which it only repeats.
fn distinct_rows(attention: &Attention, mask: Mask<'_>) -> [usize; 3] {
    let lens = [attention.batch, attention.query_heads, attention.queries];
    std::array::from_fn(|axis| if mask.bias_varies_along(axis) { lens[axis] } else { 1 })
}

/// The number of floats of temporary memory that [`LiveKeys::find`] needs.
pub(super) fn temporary_len(attention: &Attention, mask: Mask<'_>) -> usize {
    let [batch, heads, queries] = distinct_rows(attention, mask);
    2 * batch * heads * queries
}

/// For each row of a mask, the keys that it leaves.
pub(super) struct LiveKeys<'a> {
    ranges: &'a [KeyRange],
    /// For examples, heads and queries. They are zero where the mask only repeats.
    strides: [usize; 3],
    tile_columns: usize,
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
        let ranges: &mut [KeyRange] = bytemuck::cast_slice_mut(temporary);
        workers.for_chunks(ranges, TASK_ELEMENTS.div_ceil(attention.keys), |first_row, ranges| {
            for (row, range) in (first_row..).zip(ranges) {
                let head = Head::nth(row / queries, heads);
                *range = KeyRange::of_row(isa, &mask.row(head, row % queries, 0..attention.keys));
            }
        });

        let dense_strides = [heads * queries, queries, 1];
        let strides =
            std::array::from_fn(
                |axis| if mask.bias_varies_along(axis) { dense_strides[axis] } else { 0 },
            );
        Self { ranges, strides, tile_columns: isa.tile_columns() }
    }

    /// The smallest range with all the keys that any of these queries needs.
    pub fn of(&self, head: Head, queries: Range<usize>) -> Range<usize> {
        let [example_stride, head_stride, query_stride] = self.strides;
        let first_row = head.example * example_stride + head.index * head_stride;
        let mut start = u32::MAX;
        let mut end = 0;
        for query in queries {
            let range = self.ranges[first_row + query * query_stride];
            start = start.min(range.start);
            end = end.max(range.end);
        }
        start as usize..end as usize
    }

    /// The part of a packed `block` of keys that these queries need, which may be empty. Only whole
    /// tiles can be skipped at its start.
    pub fn in_block(
        &self,
        head: Head,
        queries: Range<usize>,
        block: &Range<usize>,
    ) -> Range<usize> {
        let live = self.of(head, queries);
        let skipped_tiles = live.start.saturating_sub(block.start) / self.tile_columns;
        block.start + skipped_tiles * self.tile_columns..live.end.min(block.end)
    }
}

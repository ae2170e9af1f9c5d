//! Finds the keys that a mask leaves for each query, so that attention can skip the others.
//!
//! The mask is just a tensor, so this looks at its values. It keeps one range for each row, from the
//! first key that is not ruled out to the last. That is exact for causal masks, windows and padding.

use std::ops::Range;

use super::{Attention, Head, Heads, RULED_OUT};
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
    fn of_row(isa: Isa, mask_row: &[f32]) -> Self {
        let largest = Kind::Max.of_row(isa, mask_row);
        let is_ruled_out = |value: &&f32| **value - largest < -RULED_OUT;
        let before = mask_row.iter().take_while(is_ruled_out).count();
        let after = mask_row.iter().rev().take_while(is_ruled_out).count();
        Self { start: before as u32, end: (mask_row.len() - after) as u32 }
    }
}

/// The mask's `[batch, heads, queries]`, with 1 for each axis along which it only repeats.
fn distinct_rows(attention: &Attention, mask_strides: [usize; 3]) -> [usize; 3] {
    let lens = [attention.batch, attention.query_heads, attention.queries];
    std::array::from_fn(|axis| if mask_strides[axis] == 0 { 1 } else { lens[axis] })
}

/// The number of floats of temporary memory that [`LiveKeys::find`] needs.
pub(super) fn temporary_len(attention: &Attention, mask_strides: [usize; 3]) -> usize {
    let [batch, heads, queries] = distinct_rows(attention, mask_strides);
    2 * batch * heads * queries
}

/// For each row of a mask, the keys that it leaves.
pub(super) struct LiveKeys<'a> {
    ranges: &'a [KeyRange],
    /// For examples, heads and queries. They are zero where the mask's are.
    strides: [usize; 3],
    tile_columns: usize,
}

impl<'a> LiveKeys<'a> {
    pub fn find(
        workers: &mut Workers<'_>,
        attention: &Attention,
        mask: Heads<'_>,
        temporary: &'a mut [f32],
    ) -> Self {
        let isa = workers.isa;
        let [_, heads, queries] = distinct_rows(attention, mask.strides);
        let ranges: &mut [KeyRange] = bytemuck::cast_slice_mut(temporary);
        workers.for_chunks(ranges, TASK_ELEMENTS.div_ceil(attention.keys), |first_row, ranges| {
            for (row, range) in (first_row..).zip(ranges) {
                let head = Head::nth(row / queries, heads);
                let query = row % queries;
                let mask_row = mask.block(head, query..query + 1, 0..attention.keys).row(0);
                *range = KeyRange::of_row(isa, mask_row);
            }
        });

        let dense_strides = [heads * queries, queries, 1];
        let strides =
            std::array::from_fn(
                |axis| if mask.strides[axis] == 0 { 0 } else { dense_strides[axis] },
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

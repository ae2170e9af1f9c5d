//! Matmuls of very few rows by a weight in 4 bits, which is most of the work for a generated token.
//!
//! Each code is used only a few times, so it is decoded in registers and never stored. The scale and
//! the zero are applied once to each block's sum:
//!
//! ```text
//! sum(x * (code - zero) * scale) = (sum(x * code) - zero * sum(x)) * scale
//! ```
//!
//! A *task* is one thread's share of the columns, and a *tile* the columns whose sums are in registers.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::quantized::QuantizedOperands;
use super::{BlockStrides, Coding, Output, Sizes};
use crate::shape::chunk_range;
use crate::simd::{MAX_LANES, Target, prefetch};
use crate::{Disjoint, Workers};

/// With more rows, decoding the weight once for all of them is faster.
const MAX_ROWS: usize = 8;
/// The two terms of a longer block's sum would grow large beside their difference.
const MAX_BLOCK: usize = 256;
/// A tile is one vector of 32-bit words, each of which has a byte for four columns.
const TILE_VECTORS: usize = 4;
const LAST_NIBBLE: usize = 7;
/// A task's columns are a multiple of this, so that only the last task has a partial tile.
const WIDEST_TILE: usize = TILE_VECTORS * MAX_LANES;
const MAX_TASK_COLUMNS: usize = 8192;
/// The processor would not follow so many rows of codes by itself. A task up to this wide prefetches
/// its next block. A wider one's would not stay in cache, so it looks ahead along each row.
const MAX_COLUMNS_TO_PREFETCH_BLOCKS: usize = 1024;
const PREFETCH_ALONG_ROW: usize = 256;

/// Whether [`run`] applies, and beats decoding blocks.
pub(super) fn is_faster_for(sizes: Sizes, coding: Coding) -> bool {
    let Coding { bits, block, scale_strides, zero_strides, .. } = coding;
    let has_whole_blocks = block.is_multiple_of(2) && sizes.depth.is_multiple_of(block);
    let has_tables_in_rows = scale_strides.column <= 1 && zero_strides.column <= 1;
    bits == 4
        && sizes.rows <= MAX_ROWS
        && block <= MAX_BLOCK
        && has_whole_blocks
        && has_tables_in_rows
}

pub(super) fn run(
    workers: &mut Workers<'_>,
    threads: usize,
    operands: &QuantizedOperands<'_>,
    output: Output<'_>,
) {
    let isa = workers.isa;
    let Sizes { rows, columns: width, .. } = operands.sizes;
    let Output { epilogue, out, .. } = output;
    let out = Disjoint::new(out);

    // No sum depends on which task has its column. Wide tasks read long runs of each row of codes.
    let task_count = width.div_ceil(MAX_TASK_COLUMNS).next_multiple_of(threads);
    let task_columns = width.div_ceil(task_count).next_multiple_of(WIDEST_TILE);
    workers.for_each(width.div_ceil(task_columns), &|task, scratch| {
        let columns = chunk_range(task, task_columns, width);
        for row in 0..rows {
            let offset = row * width + columns.start;
            // SAFETY: these columns of this row are this task's.
            let results = unsafe { out.part(offset, columns.len()) };
            vectorized!(isa, |simd| multiply_row(simd, operands, row, columns.clone(), results));
            // SAFETY: as above, and this function has the epilogue to itself.
            unsafe { epilogue.apply(isa, offset, results, scratch) };
        }
    });
}

#[inline(always)]
fn multiply_row<T: Target>(
    simd: T,
    operands: &QuantizedOperands<'_>,
    row: usize,
    columns: Range<usize>,
    results: &mut [f32],
) {
    let Sizes { depth, columns: width, .. } = operands.sizes;
    let Coding { block: block_len, scale_strides, zero_strides, .. } = operands.coding;
    let tile_len = TILE_VECTORS * T::LANES;
    let tiled_end = columns.end - columns.len() % tile_len;
    let block_bytes = block_len / 2 * width;
    let is_narrow = columns.len() <= MAX_COLUMNS_TO_PREFETCH_BLOCKS;
    let prefetch_distance = if is_narrow { block_bytes } else { PREFETCH_ALONG_ROW };

    results.fill(0.0);
    for (block, factors) in operands.left[row * depth..][..depth].chunks(block_len).enumerate() {
        let mut factor_sums = simd.splat(0.0);
        for_vectors!(T, factors.len(), |at, lanes| factor_sums += simd.load(factors, at, lanes));
        let factor_sum = factor_sums.reduce_sum();
        let codes = &operands.codes[block * block_bytes..][..block_bytes];

        for first in (columns.start..tiled_end).step_by(tile_len) {
            let sums = tile_sums(simd, factors, &codes[first..], width, prefetch_distance);
            for (vector, sum) in sums.into_iter().enumerate() {
                let column = first + vector * T::LANES;
                let scale = load_from_table(simd, operands.scales, scale_strides, block, column);
                let zero = load_from_table(simd, operands.zeros, zero_strides, block, column);
                let centred = zero.mul_add(simd.splat(-factor_sum), sum);
                let at = column - columns.start;
                simd.store_whole(centred.mul_add(scale, simd.load_whole(results, at)), results, at);
            }
        }

        for column in tiled_end..columns.end {
            let zero = operands.zero(block, column);
            let mut sum = 0.0;
            for (pair, bytes) in factors.chunks(2).zip(codes.chunks(width)) {
                sum += pair[0] * (f32::from(bytes[column] & 15) - zero);
                sum += pair[1] * (f32::from(bytes[column] >> 4) - zero);
            }
            results[column - columns.start] += sum * operands.scale(block, column);
        }
    }
}

/// `sum(factor * code)` for the tile at the start of `codes`, whose rows are `width` apart.
///
/// A code is only masked out of its word, and so counts a power of two times too much. That is
/// exact, and is undone once for the whole sum.
#[inline(always)]
fn tile_sums<T: Target>(
    simd: T,
    factors: &[f32],
    codes: &[u8],
    width: usize,
    prefetch_distance: usize,
) -> [T::Vector; TILE_VECTORS] {
    let mut by_nibble = [simd.splat(0.0); 2 * TILE_VECTORS];
    let (pairs, _) = factors.as_chunks::<2>();
    for (position, pair) in pairs.iter().enumerate() {
        let bytes = &codes[position * width..][..TILE_VECTORS * T::LANES];
        prefetch(bytes.as_ptr().wrapping_add(prefetch_distance).cast());
        let (words, _) = bytes.as_chunks::<TILE_VECTORS>();
        for (nibble, sum) in by_nibble.iter_mut().enumerate() {
            let mut values = [0.0; MAX_LANES];
            for lane in 0..T::LANES {
                let word = u32::from_le_bytes(words[lane]);
                // The highest code would reach the sign of the integer that is converted.
                let code =
                    if nibble == LAST_NIBBLE { word >> 28 } else { word & (15 << (4 * nibble)) };
                values[lane] = code as i32 as f32;
            }
            *sum = simd.load_whole(&values, 0).mul_add(simd.splat(pair[nibble % 2]), *sum);
        }
    }

    let mut by_byte = [simd.splat(0.0); TILE_VECTORS];
    for (nibble, sum) in by_nibble.into_iter().enumerate() {
        let excess = if nibble == LAST_NIBBLE { 1 } else { 1 << (4 * nibble) };
        by_byte[nibble / 2] = sum.mul_add(simd.splat(1.0 / excess as f32), by_byte[nibble / 2]);
    }
    // Lane `l` of byte `b` is the column `4 l + b`.
    let (even_first, even_second) = by_byte[0].interleave(by_byte[2]);
    let (odd_first, odd_second) = by_byte[1].interleave(by_byte[3]);
    let (first, second) = even_first.interleave(odd_first);
    let (third, fourth) = even_second.interleave(odd_second);
    [first, second, third, fourth]
}

/// The scales or zeros of `block` for one vector of columns.
#[inline(always)]
fn load_from_table<T: Target>(
    simd: T,
    table: &[f32],
    strides: BlockStrides,
    block: usize,
    column: usize,
) -> T::Vector {
    let start = block * strides.block;
    if strides.column == 0 {
        return simd.splat(table[start]);
    }
    prefetch(table.as_ptr().wrapping_add(start + strides.block + column).cast());
    simd.load_whole(table, start + column)
}

//! Matmuls by a 4-bit weight in integers, after the left operand has been rounded to 8 bits.
//!
//! Each *group* of 32 steps in a left row becomes integers `q` times one float, its `unit`. A group's
//! term of the sum then takes integer dot products, and a few float operations:
//!
//! ```text
//! sum(q * unit * (code - zero) * scale) = (sum(q * code) * unit - zero * sum(q * unit)) * scale
//! ```
//!
//! A *tile* is one vector of columns. It lies in one piece, with a 32-bit *word* of eight codes in
//! each lane, so it is never packed, and a single row reads the weight from start to end. A *panel* is
//! up to four left rows, and a *task* one thread's rectangle of the result.

mod dot_product;
mod group;

use std::ops::Range;

use fearless_simd::prelude::*;

use self::dot_product::DotProduct;
use self::group::{GROUP_LEN, GROUP_WORDS, Group};
use super::{Output, Sizes};
use crate::shape::{chunk_range, chunks_of};
use crate::simd::prefetch;
use crate::{Disjoint, Isa, Workers};

const PANEL_ROWS: usize = 4;
const MAX_TASK_ROWS: usize = 256;
/// The most bytes of codes in a task of several panels, each of which reads them from the cache.
const MAX_SHARED_BYTES: usize = 96 << 10;
/// The same for a task of one panel, which is as large as leaves the threads room to even out.
const MAX_STREAMED_BYTES: usize = 512 << 10;
/// The rows that one task rounds.
const ROUNDING_ROWS: usize = 16;
/// How many groups ahead a tile is prefetched.
const PREFETCH_GROUPS: usize = 16;
const WORD_BYTES: usize = 4;
const LINE_BYTES: usize = 64;

/// The data of a weight, a tile after the other. Within a tile, the columns are neighbours.
#[derive(Clone, Copy)]
pub struct TiledWeight<'a> {
    /// `[tiles, depth / 8, columns of a tile]` words, which fill from the low bits up.
    pub codes: &'a [u8],
    /// `[tiles, blocks, columns of a tile]`.
    pub scales: &'a [f32],
    /// Like the scales, or one number for all.
    pub zeros: &'a [f32],
}

/// The plan of one such matmul.
#[derive(Clone, Copy, Debug)]
pub struct RoundedMatMul {
    sizes: Sizes,
    groups_per_block: usize,
    task_columns: usize,
}

impl RoundedMatMul {
    /// The columns in a tile.
    pub fn tile_width(isa: Isa) -> usize {
        isa.lanes()
    }

    /// Plans one matmul for `threads`. The depth must be whole blocks of `block` steps, a block
    /// whole groups, and the columns whole tiles.
    pub fn new(sizes: Sizes, block: usize, isa: Isa, threads: usize) -> Self {
        let Sizes { rows, columns, depth, .. } = sizes;
        let tile_width = Self::tile_width(isa);
        assert!(block.is_multiple_of(GROUP_LEN) && depth.is_multiple_of(block));
        assert!(columns.is_multiple_of(tile_width));

        let task_bytes = if rows > PANEL_ROWS { MAX_SHARED_BYTES } else { MAX_STREAMED_BYTES };
        let tasks_across = (columns * depth / 2).div_ceil(task_bytes).next_multiple_of(threads);
        let task_columns = columns.div_ceil(tasks_across).next_multiple_of(tile_width);
        Self { sizes, groups_per_block: block / GROUP_LEN, task_columns }
    }

    fn groups_per_row(&self) -> usize {
        self.sizes.depth / GROUP_LEN
    }

    /// The number of floats of temporary memory, which holds the rounded left operand.
    pub fn temporary_len(&self) -> usize {
        self.sizes.rows * self.groups_per_row() * size_of::<Group>() / size_of::<f32>()
    }

    /// Multiplies the row-major `left` by `weight`. The addend must be zero.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        left: &[f32],
        weight: TiledWeight<'_>,
        Output { epilogue, temporary, out, .. }: Output<'_>,
    ) {
        let isa = workers.isa;
        let Sizes { rows, columns: width, .. } = self.sizes;
        let groups: &mut [Group] = bytemuck::cast_slice_mut(temporary);
        let (values, _) = left.as_chunks::<GROUP_LEN>();
        workers.for_chunks(groups, ROUNDING_ROWS * self.groups_per_row(), |offset, groups| {
            vectorized!(isa, |simd| {
                for (group, values) in groups.iter_mut().zip(&values[offset..]) {
                    *group = Group::rounded(simd, values);
                }
            });
        });

        let out = Disjoint::new(out);
        let operands = Operands { plan: self, groups, weight, out: &out };
        let tasks_across = width.div_ceil(self.task_columns);
        workers.for_each(tasks_across * rows.div_ceil(MAX_TASK_ROWS), &|task, scratch| {
            let task_rows = chunk_range(task / tasks_across, MAX_TASK_ROWS, rows);
            let columns = chunk_range(task % tasks_across, self.task_columns, width);
            for panel in chunks_of(task_rows, PANEL_ROWS) {
                // SAFETY: each task has another rectangle.
                unsafe { operands.multiply_panel(isa, panel.clone(), columns.clone()) };
                for row in panel {
                    let offset = row * width + columns.start;
                    // SAFETY: as above, and this function has the epilogue to itself.
                    unsafe {
                        epilogue.apply(isa, offset, out.part(offset, columns.len()), scratch)
                    };
                }
            }
        });
    }
}

/// A plan, with the data of one run.
struct Operands<'a> {
    plan: &'a RoundedMatMul,
    groups: &'a [Group],
    weight: TiledWeight<'a>,
    out: &'a Disjoint<'a, f32>,
}

impl Operands<'_> {
    /// # Safety
    ///
    /// Nothing else may use this rectangle of the output meanwhile.
    unsafe fn multiply_panel(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>) {
        // SAFETY: the caller guarantees it.
        vectorized!(isa, |simd| unsafe {
            match rows.len() {
                1 => self.multiply_rows::<_, 1>(simd, rows.start, columns.clone()),
                2 => self.multiply_rows::<_, 2>(simd, rows.start, columns.clone()),
                3 => self.multiply_rows::<_, 3>(simd, rows.start, columns.clone()),
                _ => self.multiply_rows::<_, PANEL_ROWS>(simd, rows.start, columns.clone()),
            }
        });
    }

    /// # Safety
    ///
    /// Nothing else may use these columns of the `ROWS` rows from `first_row` meanwhile.
    #[inline(always)]
    unsafe fn multiply_rows<T: DotProduct, const ROWS: usize>(
        &self,
        simd: T,
        first_row: usize,
        columns: Range<usize>,
    ) {
        let row_len = self.plan.groups_per_row();
        let mut left = [&self.groups[..0]; ROWS];
        for (row, groups) in left.iter_mut().enumerate() {
            *groups = &self.groups[(first_row + row) * row_len..][..row_len];
        }
        for column in columns.step_by(T::LANES) {
            for (row, sum) in self.tile_sums(simd, left, column).into_iter().enumerate() {
                let offset = (first_row + row) * self.plan.sizes.columns + column;
                // SAFETY: these elements are in the caller's rectangle.
                simd.store_whole(sum, unsafe { self.out.part(offset, T::LANES) }, 0);
            }
        }
    }

    /// The results of each row of `left`, in the tile that starts at `column`.
    #[inline(always)]
    fn tile_sums<T: DotProduct, const ROWS: usize>(
        &self,
        simd: T,
        left: [&[Group]; ROWS],
        column: usize,
    ) -> [T::Vector; ROWS] {
        let TiledWeight { codes, scales, zeros } = self.weight;
        let group_count = self.plan.groups_per_row();
        let groups_per_block = self.plan.groups_per_block;
        let vector_bytes = T::LANES * WORD_BYTES;
        let group_bytes = GROUP_WORDS * vector_bytes;
        let codes = &codes[column / T::LANES * group_count * group_bytes..];
        let mut table_offset = column * (group_count / groups_per_block);
        let mut groups_left_in_block = groups_per_block;

        let mut sums = [simd.splat(0.0); ROWS];
        for (index, codes) in codes.chunks_exact(group_bytes).take(group_count).enumerate() {
            for line in (0..group_bytes).step_by(LINE_BYTES) {
                prefetch(codes.as_ptr().wrapping_add(PREFETCH_GROUPS * group_bytes + line).cast());
            }
            prefetch(
                scales.as_ptr().wrapping_add(table_offset + PREFETCH_GROUPS * T::LANES).cast(),
            );

            // Every branch comes before the products, or the compiler would spill their factors.
            let scale = simd.load_whole(scales, table_offset);
            let zero = match zeros {
                &[zero] => simd.splat(zero),
                _ => simd.load_whole(zeros, table_offset),
            };
            let groups = left.map(|groups| &groups[index]);

            let mut dots = [simd.no_products(); ROWS];
            for word in 0..GROUP_WORDS {
                let nibbles = simd.nibbles(&codes[word * vector_bytes..][..vector_bytes]);
                for (half, codes) in nibbles.into_iter().enumerate() {
                    for row in 0..ROWS {
                        let factors = groups[row].factors[word][half];
                        dots[row] = simd.add_products(dots[row], codes, factors);
                    }
                }
            }

            for row in 0..ROWS {
                let Group { unit, negated_sum, .. } = *groups[row];
                let centred = simd
                    .totals(dots[row])
                    .mul_add(simd.splat(unit), zero * simd.splat(negated_sum));
                sums[row] = centred.mul_add(scale, sums[row]);
            }

            groups_left_in_block -= 1;
            if groups_left_in_block == 0 {
                groups_left_in_block = groups_per_block;
                table_offset += T::LANES;
            }
        }
        sums
    }
}

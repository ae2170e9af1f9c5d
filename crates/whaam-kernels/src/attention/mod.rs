//! Attention and its gradient, a block of scores at a time, so that no score matrix is stored.
//!
//! Keys that the mask rules out for all queries of a block are skipped, whether the mask is causal,
//! a window or padding. Each query keeps its largest score and the inverse of its sum, from which the
//! gradient computes the weights again.

mod backward;
mod forward;

use std::ops::Range;

pub use backward::{GradientInputs, Gradients};

use crate::gemm::pack::{Matrix, Packed};
use crate::gemm::tile::{Start, multiply_cached};
use crate::parallel::TASK_ELEMENTS;
use crate::reduce::Kind;
use crate::simd::isa::Target;
use crate::{Isa, SCRATCH_LEN, Workers};

/// The widest head that fits a worker's scratch memory.
pub const MAX_WIDTH: usize = 256;
/// A key whose mask is this far below its row's largest gets a weight of exactly zero.
pub const RULED_OUT: f32 = 1e30;

const KEY_BLOCK: usize = 256;
const QUERY_BLOCK: usize = 48;
/// The queries of one task, which share the packing of the keys.
const TASK_QUERIES: usize = 6 * QUERY_BLOCK;
/// The extra line keeps rows of scores from meeting in one set of the cache.
const SCORE_STRIDE: usize = KEY_BLOCK + 16;
const _: () = assert!(
    (3 * KEY_BLOCK + 2 * QUERY_BLOCK) * MAX_WIDTH + 2 * QUERY_BLOCK * SCORE_STRIDE <= SCRATCH_LEN
);

/// A tensor `[batch, heads, positions, width]` whose last axis is contiguous.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    /// The elements, from the first on.
    pub data: &'a [f32],
    /// The strides of the other three axes.
    pub strides: [usize; 3],
}

impl<'a> Heads<'a> {
    fn rows_from(self, [batch, head]: [usize; 2], row: usize) -> Matrix<'a> {
        let [a, b, c] = self.strides;
        Matrix::row_major(&self.data[batch * a + head * b + row * c..], c)
    }
}

/// What both directions read.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// The queries.
    pub q: Heads<'a>,
    /// The keys.
    pub k: Heads<'a>,
    /// The values.
    pub v: Heads<'a>,
    /// What is added to the scores, with one column for each key.
    pub mask: Heads<'a>,
}

/// The sizes of an attention. Results are laid out `[batch, positions, heads, width]`, and the
/// statistics `[batch, heads, queries, 2]`.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The number of examples.
    pub batch: usize,
    /// The heads of the queries.
    pub query_heads: usize,
    /// The heads of the keys and values.
    pub key_heads: usize,
    /// The number of queries.
    pub queries: usize,
    /// The number of keys.
    pub keys: usize,
    /// The width of queries and keys.
    pub key_width: usize,
    /// The width of values.
    pub value_width: usize,
    /// The factor of the products of queries and keys.
    pub scale: f32,
    /// Whether a query whose weights would be NaN gets zeros.
    pub is_guarded: bool,
}

/// The columns outside of which all of `mask` is ruled out.
#[inline(always)]
fn live_columns<T: Target>(t: T, mask: &[f32]) -> [u32; 2] {
    let largest = Kind::Max.of_row(t, mask);
    let is_dead = |&&value: &&f32| value - largest < -RULED_OUT;
    [
        mask.iter().take_while(is_dead).count(),
        mask.len() - mask.iter().rev().take_while(is_dead).count(),
    ]
    .map(|at| at as u32)
}

fn blocks(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |first| first..range.end.min(first + most))
}

/// Multiplies into rows of scores.
fn scores(isa: Isa, operands: (Matrix<'_>, Packed<'_>), sizes: [usize; 3], out: &mut [f32]) {
    let mut rows = out.chunks_exact_mut(SCORE_STRIDE);
    multiply_cached(isa, operands, sizes, |_| (rows.next().unwrap_or_default(), Start::Zero));
}

/// For each row of the mask, the keys that it leaves.
struct Reach<'a> {
    columns: &'a [[u32; 2]],
    strides: [usize; 3],
}

impl Reach<'_> {
    fn of(&self, [batch, head]: [usize; 2], queries: Range<usize>) -> Range<usize> {
        let first = batch * self.strides[0] + head * self.strides[1];
        let rows = queries.map(|query| self.columns[first + query * self.strides[2]]);
        let [start, end] = rows.fold([u32::MAX, 0], |[a, b], [c, d]| [a.min(c), b.max(d)]);
        start as usize..end as usize
    }

    /// The part of `keys` that these queries need, from the start of a tile.
    fn within(
        &self,
        isa: Isa,
        head: [usize; 2],
        queries: Range<usize>,
        keys: &Range<usize>,
    ) -> Range<usize> {
        let live = self.of(head, queries);
        let skipped =
            live.start.saturating_sub(keys.start) / isa.tile_columns() * isa.tile_columns();
        keys.start + skipped..live.end.min(keys.end)
    }
}

impl Attention {
    /// The number of floating-point operations of the forward products, if no key is skipped.
    pub fn flops(&self) -> u64 {
        let sizes = [
            self.batch,
            self.query_heads,
            self.queries,
            self.keys,
            self.key_width + self.value_width,
        ];
        sizes.iter().fold(2, |flops: u64, &len| flops.saturating_mul(len as u64))
    }

    fn group(&self) -> usize {
        self.query_heads / self.key_heads
    }

    /// The lengths of the mask's leading axes, without those along which it repeats.
    fn mask_rows(&self, strides: [usize; 3]) -> [usize; 3] {
        let lens = [self.batch, self.query_heads, self.queries];
        std::array::from_fn(|axis| if strides[axis] == 0 { 1 } else { lens[axis] })
    }

    /// The number of floats of temporary memory that [`forward`](Self::forward) needs.
    pub fn temporary_len(&self, mask_strides: [usize; 3]) -> usize {
        2 * self.mask_rows(mask_strides).iter().product::<usize>()
    }

    fn reach<'t>(
        &self,
        workers: &mut Workers<'_>,
        mask: Heads<'_>,
        temporary: &'t mut [f32],
    ) -> Reach<'t> {
        let (isa, [_, heads, queries]) = (workers.isa, self.mask_rows(mask.strides));
        let columns: &mut [[u32; 2]] = bytemuck::cast_slice_mut(temporary);
        workers.for_chunks(columns, TASK_ELEMENTS.div_ceil(self.keys), |first, columns| {
            for (row, columns) in (first..).zip(columns) {
                let mask =
                    mask.rows_from([row / queries / heads, row / queries % heads], row % queries);
                *columns = vectorized!(isa, |t| live_columns(t, &mask.data[..self.keys]));
            }
        });
        let dense = [heads * queries, queries, 1];
        Reach {
            columns,
            strides: std::array::from_fn(|axis| dense[axis] * mask.strides[axis].min(1)),
        }
    }

    /// Where a row of a result with this many positions and heads starts, in rows.
    fn place([batch, head]: [usize; 2], position: usize, [positions, heads]: [usize; 2]) -> usize {
        (batch * positions + position) * heads + head
    }
}

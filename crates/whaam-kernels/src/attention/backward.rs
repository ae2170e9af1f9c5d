//! Attention's backward pass, which computes each block of weights `p` again from the statistics.
//!
//! ```text
//! dp = dy v^T
//! ds = p * (dp - sum(y * dy)) * scale     the gradient of the dot products q k^T
//! dq += ds k      dk += ds^T q      dv += p^T dy
//! ```
//!
//! Softmax's gradient needs the sum of `p * dp` over all keys. That equals the sum of `y * dy` over a
//! head's width, so one block of keys is enough to work on.
//!
//! All queries add to the same dk and dv, and all keys to the same dq, so a task takes a whole head of
//! keys. If that gives too few tasks, the queries and the keys are each dealt out into *parts*. In each
//! *round* a part of the queries then meets another part of the keys, so no two tasks write one row.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::live_keys::LiveKeys;
use super::{
    Attention, Head, Heads, HeadsMut, KEY_BLOCK, Operands, QUERY_BLOCK, SCORE_STRIDE, SCORES_LEN,
    Statistics, TASK_QUERIES, multiply_into_scores,
};
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::microkernel::{MatrixAddend, multiply_cached};
use crate::gemm::pack::Packed;
use crate::parallel::MAX_PARTS;
use crate::shape::{chunk_range, chunks_of};
use crate::simd::row::dot;
use crate::simd::{Target, math};
use crate::{Isa, Workers};

/// What the backward pass reads.
#[derive(Clone, Copy)]
pub struct GradientInputs<'a> {
    /// What the forward pass read.
    pub operands: Operands<'a>,
    /// Its result.
    pub y: Heads<'a>,
    /// Its statistics.
    pub statistics: &'a [f32],
    /// The gradient of its result.
    pub dy: Heads<'a>,
}

/// What the backward pass writes, each as `[batch, positions, heads, width]`.
pub struct Gradients<'a> {
    /// The gradient of the queries.
    pub dq: &'a mut [f32],
    /// The gradient of the keys.
    pub dk: &'a mut [f32],
    /// The gradient of the values.
    pub dv: &'a mut [f32],
}

impl Attention {
    /// The number of parts that the queries and the keys of one head of keys are dealt out into.
    fn gradient_parts(&self) -> usize {
        let query_parts = self.group_size() * self.queries / TASK_QUERIES;
        let key_parts = self.keys.div_ceil(KEY_BLOCK);
        (MAX_PARTS / (self.batch * self.key_heads)).min(query_parts).min(key_parts).max(1)
    }

    /// Computes the gradients of the queries, the keys and the values. It needs as much `temporary`
    /// memory as the forward pass.
    pub fn backward(
        &self,
        workers: &mut Workers<'_>,
        inputs: GradientInputs<'_>,
        temporary: &mut [f32],
        gradients: Gradients<'_>,
    ) {
        let isa = workers.isa;
        let live_keys = &LiveKeys::find(workers, self, inputs.operands.mask, temporary);
        let dq = &HeadsMut::new(gradients.dq, self.queries, self.query_heads, self.key_width);
        let dk = &HeadsMut::new(gradients.dk, self.keys, self.key_heads, self.key_width);
        let dv = &HeadsMut::new(gradients.dv, self.keys, self.key_heads, self.value_width);

        let parts = self.gradient_parts();
        for round in 0..parts {
            workers.for_each(self.batch * self.key_heads * parts, &|index, scratch| {
                let key_head = Head::nth(index / parts, self.key_heads);
                let share = QueryShare { sizes: self, key_head, part: index % parts, parts };
                let task = Task { sizes: self, isa, inputs, live_keys, share, round, dq, dk, dv };
                // SAFETY: in one round, the tasks of a head have different parts of the queries, and
                // therefore different parts of the keys.
                unsafe { task.run(scratch) };
            });
        }
    }
}

/// Some queries of one head.
struct QueryBlock {
    head: Head,
    queries: Range<usize>,
}

/// One part's share of the queries that attend to one head of keys.
#[derive(Clone, Copy)]
struct QueryShare<'a> {
    sizes: &'a Attention,
    key_head: Head,
    part: usize,
    parts: usize,
}

impl QueryShare<'_> {
    /// The blocks are dealt out to the parts in turn, since under a causal mask the later ones take
    /// longer.
    fn blocks(self) -> impl Iterator<Item = QueryBlock> {
        let group_size = self.sizes.group_size();
        let blocks_per_head = self.sizes.queries.div_ceil(QUERY_BLOCK);
        let first_head = self.key_head.index * group_size;
        (self.part..group_size * blocks_per_head).step_by(self.parts).map(move |block| QueryBlock {
            head: Head { index: first_head + block / blocks_per_head, ..self.key_head },
            queries: chunk_range(block % blocks_per_head, QUERY_BLOCK, self.sizes.queries),
        })
    }
}

/// Some keys and their values, packed as right operands, and their gradients.
struct KeyBlock<'a> {
    keys: Range<usize>,
    k: Packed<'a>,
    k_transposed: Packed<'a>,
    v_transposed: Packed<'a>,
    /// One row for each of the keys.
    dk: MatrixMut<'a>,
    dv: MatrixMut<'a>,
}

/// Scratch memory for one block of queries and keys.
struct BlockScratch<'a> {
    /// Holds the dot products, and then the weights `p`.
    p: &'a mut [f32],
    /// Holds `dp`, and then `ds`.
    ds: &'a mut [f32],
    /// Holds the packed q, and then the packed dy.
    packed: &'a mut [f32],
}

/// One part of the queries with one part of the keys, of one head of keys.
struct Task<'a> {
    sizes: &'a Attention,
    isa: Isa,
    inputs: GradientInputs<'a>,
    live_keys: &'a LiveKeys<'a>,
    share: QueryShare<'a>,
    round: usize,
    dq: &'a HeadsMut<'a>,
    dk: &'a HeadsMut<'a>,
    dv: &'a HeadsMut<'a>,
}

impl Task<'_> {
    /// # Safety
    ///
    /// Nothing else may use the rows of the gradients for this task's queries and keys meanwhile.
    unsafe fn run(self, scratch: &mut [f32]) {
        let isa = self.isa;
        let Attention { key_width, value_width, .. } = *self.sizes;
        let Operands { k, v, .. } = self.inputs.operands;
        // SAFETY: the caller has these rows to itself, and only one block is in use at a time.
        let dq_of =
            |block: &QueryBlock| unsafe { self.dq.block(block.head, block.queries.clone()) };

        let padded_width = key_width.max(value_width).next_multiple_of(isa.tile_columns());
        let (p, rest) = scratch.split_at_mut(SCORES_LEN);
        let (ds, rest) = rest.split_at_mut(SCORES_LEN);
        let (packed, rest) = rest.split_at_mut(QUERY_BLOCK * padded_width);
        let (k_scratch, rest) = rest.split_at_mut(KEY_BLOCK * padded_width);
        let (k_transposed_scratch, v_scratch) = rest.split_at_mut(KEY_BLOCK * key_width);
        let mut block_scratch = BlockScratch { p, ds, packed };

        let key_head = self.share.key_head;
        // SAFETY: as for the queries.
        let gradients_of = |keys: &Range<usize>| unsafe {
            [self.dk, self.dv].map(|gradient| gradient.block(key_head, keys.clone()))
        };

        if self.round == 0 {
            for block in self.share.blocks() {
                dq_of(&block).fill_with_zeros();
            }
            for mut gradient in self.key_blocks().flat_map(|keys| gradients_of(&keys)) {
                gradient.fill_with_zeros();
            }
        }

        let needed = self.needed_keys();
        for keys in self.key_blocks() {
            let keys = keys.start.max(needed.start)..keys.end.min(needed.end);
            if keys.is_empty() {
                continue;
            }
            let k = k.block(key_head, keys.clone(), 0..key_width);
            let v = v.block(key_head, keys.clone(), 0..value_width);
            let [dk, dv] = gradients_of(&keys);
            let mut key_block = KeyBlock {
                keys,
                k: Packed::pack(isa, k, k_scratch),
                k_transposed: Packed::pack(isa, k.transposed(), k_transposed_scratch),
                v_transposed: Packed::pack(isa, v.transposed(), v_scratch),
                dk,
                dv,
            };
            for block in self.share.blocks() {
                let dq = dq_of(&block);
                self.add_block(block, &mut key_block, dq, &mut block_scratch);
            }
        }
    }

    /// The blocks of keys that this task's queries meet in its round.
    fn key_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let QueryShare { part, parts, .. } = self.share;
        let key_part = (part + self.round) % parts;
        chunks_of(0..self.sizes.keys, KEY_BLOCK).skip(key_part).step_by(parts)
    }

    /// The smallest range with all the keys that this task's queries need.
    fn needed_keys(&self) -> Range<usize> {
        let mut start = usize::MAX;
        let mut end = 0;
        for QueryBlock { head, queries } in self.share.blocks() {
            let keys = self.live_keys.of(head, queries);
            start = start.min(keys.start);
            end = end.max(keys.end);
        }
        start..end
    }

    /// Adds the terms of one block of queries and one of keys to all three gradients.
    fn add_block(
        &self,
        QueryBlock { head, queries }: QueryBlock,
        block: &mut KeyBlock<'_>,
        dq: MatrixMut<'_>,
        scratch: &mut BlockScratch<'_>,
    ) {
        let isa = self.isa;
        let Attention { key_width, value_width, .. } = *self.sizes;
        let keys = self.live_keys.in_block(head, queries.clone(), &block.keys);
        if keys.is_empty() {
            return;
        }
        let keys_in_block = keys.start - block.keys.start..keys.end - block.keys.start;
        let q = self.inputs.operands.q.block(head, queries.clone(), 0..key_width);
        let dy = self.inputs.dy.block(head, queries.clone(), 0..value_width);

        let k_transposed = block.k_transposed.block(0..key_width, keys_in_block.clone());
        let v_transposed = block.v_transposed.block(0..value_width, keys_in_block.clone());
        multiply_into_scores(isa, q, k_transposed, scratch.p);
        multiply_into_scores(isa, dy, v_transposed, scratch.ds);
        self.apply_softmax_grad(head, queries, keys.clone(), scratch);

        let p = Matrix::with_row_stride(scratch.p, q.rows, keys.len(), SCORE_STRIDE);
        let ds = Matrix::with_row_stride(scratch.ds, q.rows, keys.len(), SCORE_STRIDE);
        let k = block.k.block(keys_in_block.clone(), 0..key_width);
        multiply_cached(isa, ds, k, MatrixAddend::Output, dq);

        let q = Packed::pack(isa, q, scratch.packed);
        let dk = block.dk.row_block(keys_in_block.clone());
        multiply_cached(isa, ds.transposed(), q, MatrixAddend::Output, dk);

        let dy = Packed::pack(isa, dy, scratch.packed);
        let dv = block.dv.row_block(keys_in_block);
        multiply_cached(isa, p.transposed(), dy, MatrixAddend::Output, dv);
    }

    /// Turns the dot products in `scratch` into `p`, and `dp` into `ds`.
    fn apply_softmax_grad(
        &self,
        head: Head,
        queries: Range<usize>,
        keys: Range<usize>,
        scratch: &mut BlockScratch<'_>,
    ) {
        let Attention { value_width, scale, .. } = *self.sizes;
        let y = self.inputs.y.block(head, queries.clone(), 0..value_width);
        let dy = self.inputs.dy.block(head, queries.clone(), 0..value_width);
        let mask = &self.inputs.operands.mask;
        let flat_head = head.example * self.sizes.query_heads + head.index;
        let statistics: &[Statistics] = bytemuck::cast_slice(self.inputs.statistics);
        let statistics = &statistics[flat_head * self.sizes.queries..][queries.clone()];

        let mut bias_buffer = [0.0; KEY_BLOCK];
        vectorized!(self.isa, |simd| for (row, &statistics) in statistics.iter().enumerate() {
            let p = &mut scratch.p[row * SCORE_STRIDE..][..SCORE_STRIDE];
            let ds = &mut scratch.ds[row * SCORE_STRIDE..][..SCORE_STRIDE];
            let mean_dp = dot(simd, y.row(row), dy.row(row));
            let mask_row = mask.row(head, queries.start + row, keys.clone());
            let bias = mask_row.bias(&mut bias_buffer);
            mask_row.clear_unkept(p);
            softmax_grad_row(simd, scale, statistics, mean_dp, bias, p, ds);
            mask_row.clear_unkept(ds);
        });
    }
}

/// Turns one query's dot products into `p`, and its `dp` into `ds`. There is one key for each element
/// of `mask`, and `mean_dp` is `sum(y * dy)`.
#[inline(always)]
fn softmax_grad_row<T: Target>(
    simd: T,
    scale: f32,
    Statistics { largest_score, inverse_sum }: Statistics,
    mean_dp: f32,
    mask: &[f32],
    p: &mut [f32],
    ds: &mut [f32],
) {
    // The guard has zeroed this query, whose scores may be NaN.
    if inverse_sum == 0.0 {
        p.fill(0.0);
        ds.fill(0.0);
        return;
    }
    for_vectors!(T, mask.len(), |at, lanes| {
        let score = simd.load(p, at, lanes).mul_add(scale, simd.load(mask, at, lanes));
        let weight = math::exp_weight(simd, score - largest_score) * inverse_sum;
        let dp = simd.load(ds, at, lanes);
        simd.store_whole(weight, p, at);
        simd.store_whole((dp - mean_dp) * weight * scale, ds, at)
    });
}

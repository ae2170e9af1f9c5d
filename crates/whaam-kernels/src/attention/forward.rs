//! Attention's forward pass, with an online softmax.
//!
//! Softmax subtracts a row's largest score, which is not known until every block of keys has been
//! seen. So each query carries the largest score so far, the sum of its weights `exp(score - largest)`,
//! and the sum of the values times those weights. When a block brings a larger score, both sums are
//! multiplied by `exp(old - new)`, as if that had been subtracted all along. Dividing by the sum of the
//! weights at the end gives the exact softmax.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::live_keys::LiveKeys;
use super::{
    Attention, Head, HeadsMut, KEY_BLOCK, Operands, QUERY_BLOCK, SCORE_STRIDE, SCORES_LEN,
    Statistics, TASK_QUERIES, multiply_into_scores,
};
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::microkernel::{MatrixAddend, multiply_cached};
use crate::gemm::pack::Packed;
use crate::shape::{chunk_range, chunks_of};
use crate::simd::row::scale_row;
use crate::simd::{Target, math};
use crate::{Disjoint, Isa, Workers};

/// The state of one query's online softmax. It lives in the place of its [`Statistics`].
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct RunningSoftmax {
    largest_score: f32,
    weight_sum: f32,
}

impl RunningSoftmax {
    const BEFORE_ANY_KEY: Self = Self { largest_score: f32::NEG_INFINITY, weight_sum: 0.0 };

    /// Takes in a block of keys, one for each element of `mask`. This turns their dot products in `row`
    /// into weights, and rescales the query's result so far, `y`, to match those.
    #[inline(always)]
    fn add_block<T: Target>(
        &mut self,
        simd: T,
        scale: f32,
        mask: &[f32],
        row: &mut [f32],
        y: &mut [f32],
    ) {
        let mut largest = simd.splat(self.largest_score);
        for_vectors!(T, mask.len(), |at, lanes| {
            // Lanes past the end get a score of minus infinity, and are stored with the others. So
            // they get no weight, and the next loop has only whole vectors.
            let mask = simd.load_or(mask, at, lanes, f32::NEG_INFINITY);
            let score = simd.load(row, at, lanes).mul_add(scale, mask);
            largest = score.simd_gt(largest).select(score, largest);
            simd.store_whole(score, row, at)
        });
        let largest_score = largest.reduce_max();

        // While every key is ruled out, subtracting the largest score would give NaN.
        let shift = if largest_score == f32::NEG_INFINITY { 0.0 } else { largest_score };
        let mut block_sum = simd.splat(0.0);
        for at in (0..mask.len()).step_by(T::LANES) {
            let weight = math::exp_weight(simd, simd.load_whole(row, at) - shift);
            block_sum += weight;
            simd.store_whole(weight, row, at);
        }
        let block_sum = block_sum.reduce_sum();

        if self.weight_sum != 0.0 && largest_score != self.largest_score {
            let correction = (self.largest_score - largest_score).exp();
            scale_row(simd, y, correction);
            self.weight_sum *= correction;
        }
        self.largest_score = largest_score;
        self.weight_sum += block_sum;
    }

    /// The statistics after the last block. A sum that is zero or NaN has no valid weights.
    #[inline(always)]
    fn finish(self, is_guarded: bool) -> Statistics {
        let inverse_sum = if self.weight_sum > 0.0 {
            1.0 / self.weight_sum
        } else if is_guarded {
            0.0
        } else {
            f32::NAN
        };
        Statistics { largest_score: self.largest_score, inverse_sum }
    }
}

impl Attention {
    /// Writes the result `y`, and the statistics that the backward pass needs.
    pub fn forward(
        &self,
        workers: &mut Workers<'_>,
        operands: Operands<'_>,
        temporary: &mut [f32],
        y: &mut [f32],
        statistics: &mut [f32],
    ) {
        let isa = workers.isa;
        let live_keys = LiveKeys::find(workers, self, operands.mask, temporary);
        let y = HeadsMut::new(y, self.queries, self.query_heads, self.value_width);
        let softmaxes = Disjoint::new(bytemuck::cast_slice_mut(statistics));

        let tasks_per_head = self.queries.div_ceil(TASK_QUERIES);
        workers.for_each(self.batch * self.query_heads * tasks_per_head, &|index, scratch| {
            let flat_head = index / tasks_per_head;
            let head = Head::nth(flat_head, self.query_heads);
            let queries = chunk_range(index % tasks_per_head, TASK_QUERIES, self.queries);
            let first_statistic = flat_head * self.queries + queries.start;
            // SAFETY: these queries of this head are this task's.
            let y = unsafe { y.block(head, queries.clone()) };
            // SAFETY: as above.
            let softmaxes = unsafe { softmaxes.part(first_statistic, queries.len()) };

            let live_keys = &live_keys;
            Task { sizes: self, isa, operands, live_keys, head, queries, y, softmaxes }
                .run(scratch);
        });
    }
}

/// Some queries of one head.
struct Task<'a> {
    sizes: &'a Attention,
    isa: Isa,
    operands: Operands<'a>,
    live_keys: &'a LiveKeys<'a>,
    head: Head,
    queries: Range<usize>,
    /// One row for each of the queries.
    y: MatrixMut<'a>,
    /// One for each of the queries.
    softmaxes: &'a mut [RunningSoftmax],
}

/// Some keys and their values, packed as right operands.
struct KeyBlock<'a> {
    keys: Range<usize>,
    k_transposed: Packed<'a>,
    v: Packed<'a>,
}

impl Task<'_> {
    fn run(mut self, scratch: &mut [f32]) {
        let Attention { key_width, value_width, .. } = *self.sizes;
        let key_head = Head { index: self.head.index / self.sizes.group_size(), ..self.head };
        let (scores, rest) = scratch.split_at_mut(SCORES_LEN);
        let (k_scratch, v_scratch) = rest.split_at_mut(KEY_BLOCK * key_width);

        self.y.fill_with_zeros();
        self.softmaxes.fill(RunningSoftmax::BEFORE_ANY_KEY);
        for keys in chunks_of(self.live_keys.of(self.head, self.queries.clone()), KEY_BLOCK) {
            let k = self.operands.k.block(key_head, keys.clone(), 0..key_width);
            let v = self.operands.v.block(key_head, keys.clone(), 0..value_width);
            let block = KeyBlock {
                keys,
                k_transposed: Packed::pack(self.isa, k.transposed(), k_scratch),
                v: Packed::pack(self.isa, v, v_scratch),
            };
            // Fewer queries at a time can skip more keys near the diagonal of a causal mask.
            for queries in chunks_of(self.queries.clone(), QUERY_BLOCK / 2) {
                self.add_block(queries, &block, scores);
            }
        }
        self.normalise();
    }

    /// Adds the weighted values of `block` to the results of `queries`.
    fn add_block(&mut self, queries: Range<usize>, block: &KeyBlock<'_>, scores: &mut [f32]) {
        let isa = self.isa;
        let Attention { key_width, value_width, scale, .. } = *self.sizes;
        let keys = self.live_keys.in_block(self.head, queries.clone(), &block.keys);
        if keys.is_empty() {
            return;
        }
        let keys_in_block = keys.start - block.keys.start..keys.end - block.keys.start;
        let rows = queries.start - self.queries.start..queries.end - self.queries.start;

        let q = self.operands.q.block(self.head, queries.clone(), 0..key_width);
        let k_transposed = block.k_transposed.block(0..key_width, keys_in_block.clone());
        multiply_into_scores(isa, q, k_transposed, scores);

        let mask = &self.operands.mask;
        let head = self.head;
        let mut y = self.y.row_block(rows.clone());
        let softmaxes = &mut self.softmaxes[rows];
        let mut bias_buffer = [0.0; KEY_BLOCK];
        vectorized!(isa, |simd| for (row, softmax) in softmaxes.iter_mut().enumerate() {
            let scores = &mut scores[row * SCORE_STRIDE..][..SCORE_STRIDE];
            let mask_row = mask.row(head, queries.start + row, keys.clone());
            mask_row.clear_unkept(scores);
            softmax.add_block(simd, scale, mask_row.bias(&mut bias_buffer), scores, y.row(row));
        });

        let weights = Matrix::with_row_stride(scores, queries.len(), keys.len(), SCORE_STRIDE);
        let v = block.v.block(keys_in_block, 0..value_width);
        multiply_cached(isa, weights, v, MatrixAddend::Output, y);
    }

    /// Divides each result by the sum of its weights, and leaves the statistics in place.
    fn normalise(&mut self) {
        vectorized!(self.isa, |simd| for (row, softmax) in self.softmaxes.iter_mut().enumerate() {
            let statistics = softmax.finish(self.sizes.is_guarded);
            *softmax = bytemuck::cast(statistics);
            // Multiplying by zero would not clear a NaN.
            if statistics.inverse_sum == 0.0 {
                self.y.row(row).fill(0.0);
            } else {
                scale_row(simd, self.y.row(row), statistics.inverse_sum);
            }
        });
    }
}

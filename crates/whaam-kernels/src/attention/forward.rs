//! Attention's forward pass, with an online softmax.
//!
//! Softmax subtracts a row's largest score, which is not known until every block of keys has been
//! seen. So each query carries the largest score so far, the sum of its weights `exp(score - largest)`,
//! and the sum of the values times those weights. When a block brings a larger score, both sums are
//! multiplied by `exp(old - new)`, as if that had been subtracted all along. Dividing by the sum of the
//! weights at the end gives the exact softmax.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::buffer::{Buffer, ROWS_AHEAD};
use super::heads::{Head, HeadsMut};
use super::key_block::KeyBlock;
use super::live_keys::{LiveKeys, Query, needed_keys};
use super::product::{Output, multiply};
use super::{Attention, KEY_BLOCK, NARROW_WIDTH, Operands, Statistics, dropout, weights};
use crate::shape::{chunks_of, part_range};
use crate::simd::row::scale_row;
use crate::simd::{MAX_LANES, Target};
use crate::{Disjoint, Isa, Workers};

/// The most queries in a block of scores. Few at a time can skip more keys near the diagonal of a
/// causal mask.
const QUERY_BLOCK: usize = 24;
/// The most queries of one task, which share the cost of copying the keys.
const TASK_QUERIES: usize = 16 * QUERY_BLOCK;
/// With several workers, each should get at least this many tasks.
const TASKS_PER_WORKER: usize = 4;

/// The state of one query's online softmax.
#[derive(Clone, Copy)]
struct RunningSoftmax {
    largest_score: f32,
    weight_sum: f32,
}

impl RunningSoftmax {
    const BEFORE_ANY_KEY: Self = Self { largest_score: f32::NEG_INFINITY, weight_sum: 0.0 };

    /// Takes in the largest of a block of `scores`, and rescales the query's result so far to match.
    #[inline(always)]
    fn raise<T: Target>(&mut self, simd: T, scores: &[f32], y: &mut [f32]) {
        let largest_score = weights::largest(simd, scores).max(self.largest_score);
        if self.weight_sum != 0.0 && largest_score != self.largest_score {
            let correction = (self.largest_score - largest_score).exp();
            scale_row(simd, y, correction);
            self.weight_sum *= correction;
        }
        self.largest_score = largest_score;
    }

    /// Turns those `scores` into weights.
    #[inline(always)]
    fn add_weights<T: Target>(&mut self, simd: T, scores: &mut [f32]) {
        // While every key is ruled out, subtracting the largest score would give NaN.
        let shift = if self.largest_score == f32::NEG_INFINITY { 0.0 } else { self.largest_score };
        self.weight_sum += weights::exponentiate(simd, scores, shift);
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
        let statistics = Disjoint::new(bytemuck::cast_slice_mut(statistics));

        let key_head_count = self.batch * self.key_heads;
        let query_count = self.queries_per_key_head();
        let block_count = query_count.div_ceil(QUERY_BLOCK);
        // A task takes whole blocks of queries, so the number of tasks cannot change a result.
        let task_blocks = TASK_QUERIES / QUERY_BLOCK / self.widest().div_ceil(NARROW_WIDTH).max(1);
        let for_balance = (TASKS_PER_WORKER * (workers.count() - 1)).div_ceil(key_head_count);
        let tasks_per_head = block_count.div_ceil(task_blocks).max(for_balance).min(block_count);
        workers.for_each(key_head_count * tasks_per_head, &|index, scratch| {
            let key_head = Head::nth(index / tasks_per_head, self.key_heads);
            // Under a causal mask the last queries take longest, so they go first.
            let part = tasks_per_head - 1 - index % tasks_per_head;
            let blocks = part_range(part, tasks_per_head, block_count);
            let indices = blocks.start * QUERY_BLOCK..query_count.min(blocks.end * QUERY_BLOCK);
            let mut queries = ArrayVec::<_, TASK_QUERIES>::new();
            queries.extend(self.query_rows(key_head, indices).map(|row| live_keys.query(row)));

            let mut task = Task::new(self, isa, &operands, &queries, scratch);
            task.run(key_head);
            // SAFETY: these queries are this task's.
            unsafe { task.finish(&y, &statistics) };
        });
    }
}

/// Some queries that attend to one head of keys.
struct Task<'a> {
    sizes: &'a Attention,
    isa: Isa,
    operands: &'a Operands<'a>,
    queries: &'a [Query],
    /// These three have a row for each of the queries. `q` is scaled.
    softmaxes: [RunningSoftmax; TASK_QUERIES],
    q: Buffer<'a>,
    y: Buffer<'a>,
    k: KeyBlock<'a>,
    v: KeyBlock<'a>,
    /// Holds one block's dot products, then its scores, and then its weights.
    scores: Buffer<'a>,
}

impl<'a> Task<'a> {
    #[inline(always)]
    fn new(
        sizes: &'a Attention,
        isa: Isa,
        operands: &'a Operands<'a>,
        queries: &'a [Query],
        mut scratch: &'a mut [f32],
    ) -> Self {
        let Attention { key_width, value_width, .. } = *sizes;
        let scratch = &mut scratch;
        let key_block = sizes.key_block();
        Self {
            sizes,
            isa,
            operands,
            queries,
            softmaxes: [RunningSoftmax::BEFORE_ANY_KEY; TASK_QUERIES],
            q: Buffer::take(scratch, queries.len(), key_width),
            y: Buffer::take(scratch, queries.len(), value_width),
            k: KeyBlock::new(isa, sizes, operands.k, [key_block, key_width], scratch)
                .for_dots(scratch),
            v: KeyBlock::new(isa, sizes, operands.v, [key_block, value_width], scratch),
            scores: Buffer::take(scratch, QUERY_BLOCK, key_block + MAX_LANES),
        }
    }

    fn run(&mut self, key_head: Head) {
        let Attention { key_width, scale, .. } = *self.sizes;
        let q = self.operands.q;
        vectorized!(self.isa, |simd| for (row, query) in self.queries.iter().enumerate() {
            q.prefetch(query.row.head.row(query.row.position + ROWS_AHEAD), key_width);
            q.copy_row(simd, query.row, key_width, scale, self.q.row_mut(row));
        });
        self.y.clear(self.queries.len());

        for block in chunks_of(0..self.sizes.keys, self.sizes.key_block()) {
            let keys = needed_keys(self.queries.iter().copied(), &block);
            if keys.is_empty() {
                continue;
            }
            // After the last block, this thread's next task is probably the next head.
            let is_last = block.end == self.sizes.keys;
            let upcoming = if is_last { key_head.after(1).row(0) } else { key_head.row(block.end) };
            self.k.load(key_head, keys.clone(), upcoming);
            self.v.load(key_head, keys, upcoming);
            for rows in chunks_of(0..self.queries.len(), QUERY_BLOCK) {
                self.add_block(rows, &block);
            }
        }
    }

    /// Adds the weighted values of a `block` of keys to these `rows` of the result.
    fn add_block(&mut self, rows: Range<usize>, block: &Range<usize>) {
        let keys = needed_keys(self.queries[rows.clone()].iter().copied(), block);
        if keys.is_empty() {
            return;
        }
        self.k.dots(self.q.rows(rows.clone()), &keys, &self.v, &mut self.scores);
        vectorized!(self.isa, |simd| self.apply_softmax(simd, rows.clone(), &keys));

        if let Some(dropout) = &self.operands.dropout {
            let mut buffer = [0.0; KEY_BLOCK];
            for (row, query) in self.queries[rows.clone()].iter().enumerate() {
                if let Some(factors) = dropout.factors(self.isa, query.row, &keys, &mut buffer) {
                    dropout::apply(factors, self.scores.row_mut(row));
                }
            }
        }

        let weights = self.scores.rows(0..rows.len()).block(0..rows.len(), 0..keys.len());
        multiply(
            self.isa,
            weights,
            self.v.rows(&keys),
            Output::Add,
            &mut self.y.skip_rows(rows.start),
        );
    }

    /// Turns the block's dot products into weights. Each step runs over all rows, so that none waits
    /// for the step before it.
    #[inline(always)]
    fn apply_softmax<T: Target>(&mut self, simd: T, rows: Range<usize>, keys: &Range<usize>) {
        let len = keys.len().next_multiple_of(T::LANES);
        let width = self.sizes.value_width.next_multiple_of(T::LANES);
        for (row, query) in self.queries[rows.clone()].iter().enumerate() {
            query.apply_mask(simd, &self.operands.mask, keys, self.scores.row_mut(row));
        }
        let softmaxes = &mut self.softmaxes[rows.clone()];
        for (row, softmax) in softmaxes.iter_mut().enumerate() {
            let y = &mut self.y.row_mut(rows.start + row)[..width];
            softmax.raise(simd, &self.scores.row(row)[..len], y);
        }
        for (row, softmax) in softmaxes.iter_mut().enumerate() {
            self.k.prefetch_upcoming();
            self.v.prefetch_upcoming();
            softmax.add_weights(simd, &mut self.scores.row_mut(row)[..len]);
        }
    }

    /// Writes each result, divided by the sum of its weights, and its statistics.
    ///
    /// # Safety
    ///
    /// Nothing else may use the rows of this task's queries meanwhile.
    unsafe fn finish(&self, y: &HeadsMut<'_>, statistics: &Disjoint<'_, Statistics>) {
        vectorized!(self.isa, |_simd| for (row, query) in self.queries.iter().enumerate() {
            let finished = self.softmaxes[row].finish(self.sizes.is_guarded);
            y.prefetch(query.row.head.row(query.row.position + ROWS_AHEAD));
            // SAFETY: the caller has this query to itself.
            let y = unsafe {
                statistics.part(self.sizes.flat_index(query.row), 1)[0] = finished;
                y.row(query.row)
            };
            for (target, sum) in y.iter_mut().zip(self.y.row(row)) {
                // Multiplying by zero would not clear a NaN.
                *target =
                    if finished.inverse_sum == 0.0 { 0.0 } else { sum * finished.inverse_sum };
            }
        });
    }
}

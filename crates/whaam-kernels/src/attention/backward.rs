//! Attention's backward pass, which computes each block of weights `p` again from the statistics.
//!
//! ```text
//! dp = dy v^T
//! ds = p * (dp - sum(y * dy))             the gradient of the scores
//! dq += ds k * scale      dk += ds^T q * scale      dv += p^T dy
//! ```
//!
//! Softmax's gradient needs the sum of `p * dp` over all keys. That equals the sum of `y * dy` over a
//! head's width, so one block of keys is enough to work on. A task keeps such a block and its gradients
//! in cache, and gathers the queries that need it. Those whose dy is zero, as padding's is, need none.
//!
//! All queries add to the same dk and dv, and all keys to the same dq, so a task takes a whole head of
//! keys. If that gives too few tasks, the queries and the keys are each dealt out into *parts*. In each
//! *round* a part of the queries then meets another part of the keys, so no two tasks write one row.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::buffer::{Buffer, ROWS_AHEAD};
use super::heads::{FloatHeads, Head, HeadsMut, Row};
use super::key_block::KeyBlock;
use super::live_keys::{LiveKeys, Query, needed_keys};
use super::product::{Output, multiply};
use super::weights::SoftmaxGrad;
use super::{Attention, KEY_BLOCK, MAX_WIDTH, Mask, Operands, Statistics, dropout};
use crate::parallel::MAX_PARTS;
use crate::shape::chunks_of;
use crate::simd::row::dot;
use crate::simd::{MAX_LANES, Target};
use crate::{Disjoint, Isa, Workers};

/// The most queries in a block of scores.
const QUERY_BLOCK: usize = 48;
/// The fewest queries in a part, which share the cost of copying the keys.
const PART_QUERIES: usize = 6 * QUERY_BLOCK;

/// What the backward pass reads.
#[derive(Clone, Copy)]
pub struct GradientInputs<'a> {
    /// What the forward pass read.
    pub operands: Operands<'a>,
    /// Its result.
    pub y: FloatHeads<'a>,
    /// Its statistics.
    pub statistics: &'a [f32],
    /// The gradient of its result.
    pub dy: FloatHeads<'a>,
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

/// What the first round finds out about one query, in the place of two floats of temporary memory.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Summary {
    /// `sum(y * dy)`.
    mean_dp: f32,
    /// Zero if the query adds nothing to any gradient.
    has_gradient: u32,
}

impl Attention {
    /// Like [`temporary_len`](Self::temporary_len), for the backward pass.
    pub fn gradient_temporary_len(&self, mask: Mask<'_>) -> usize {
        let query_count = self.batch * self.query_heads * self.queries;
        self.temporary_len(mask) + size_of::<Summary>() / size_of::<f32>() * query_count
    }

    /// The number of parts that the queries and the keys of one head of keys are dealt out into.
    fn gradient_parts(&self) -> usize {
        let query_parts = self.queries_per_key_head() / PART_QUERIES;
        let key_parts = self.keys.div_ceil(self.key_block());
        (MAX_PARTS / (self.batch * self.key_heads)).min(query_parts).min(key_parts).max(1)
    }

    /// Computes the gradients of the queries, the keys and the values.
    pub fn backward(
        &self,
        workers: &mut Workers<'_>,
        inputs: GradientInputs<'_>,
        temporary: &mut [f32],
        gradients: Gradients<'_>,
    ) {
        let mask = inputs.operands.mask;
        let (ranges, summaries) = temporary.split_at_mut(self.temporary_len(mask));
        let shared = &Shared {
            sizes: self,
            isa: workers.isa,
            inputs,
            parts: self.gradient_parts(),
            live_keys: LiveKeys::find(workers, self, mask, ranges),
            summaries: Disjoint::new(bytemuck::cast_slice_mut(summaries)),
            dq: HeadsMut::new(gradients.dq, self.queries, self.query_heads, self.key_width),
            dk: HeadsMut::new(gradients.dk, self.keys, self.key_heads, self.key_width),
            dv: HeadsMut::new(gradients.dv, self.keys, self.key_heads, self.value_width),
        };

        let parts = shared.parts;
        for round in 0..parts {
            workers.for_each(self.batch * self.key_heads * parts, &|index, scratch| {
                let key_head = Head::nth(index / parts, self.key_heads);
                // SAFETY: in one round, the tasks of a head have different parts of the queries, and
                // therefore different parts of the keys.
                unsafe { Task::new(shared, key_head, index % parts, scratch) }.run(round);
            });
        }
    }
}

/// What all tasks have in common.
struct Shared<'a> {
    sizes: &'a Attention,
    isa: Isa,
    inputs: GradientInputs<'a>,
    parts: usize,
    live_keys: LiveKeys<'a>,
    /// `[batch, heads, queries]`.
    summaries: Disjoint<'a, Summary>,
    dq: HeadsMut<'a>,
    dk: HeadsMut<'a>,
    dv: HeadsMut<'a>,
}

impl Shared<'_> {
    /// One part of the queries that attend to `key_head`, as the indices of its blocks. Those are dealt
    /// out in turn, since under a causal mask the later ones take longer.
    fn query_blocks(&self, part: usize) -> impl Iterator<Item = Range<usize>> {
        chunks_of(0..self.sizes.queries_per_key_head(), QUERY_BLOCK).skip(part).step_by(self.parts)
    }

    #[inline(always)]
    fn queries(&self, key_head: Head, indices: Range<usize>) -> impl Iterator<Item = Query> {
        self.sizes.query_rows(key_head, indices).map(|row| self.live_keys.query(row))
    }

    #[inline(always)]
    fn statistics(&self, query: &Query) -> Statistics {
        bytemuck::cast_slice(self.inputs.statistics)[self.sizes.flat_index(query.row)]
    }
}

/// One part of the queries with one part of the keys, of one head of keys.
struct Task<'a> {
    shared: &'a Shared<'a>,
    key_head: Head,
    part: usize,
    /// These four have a row for each key of a block.
    k: KeyBlock<'a>,
    v: KeyBlock<'a>,
    dk: Buffer<'a>,
    dv: Buffer<'a>,
    /// These five have a row for each query of a block. `q` is scaled.
    q: Buffer<'a>,
    dy: Buffer<'a>,
    dq: Buffer<'a>,
    /// Holds the dot products, then the scores, and then the weights.
    p: Buffer<'a>,
    /// Holds `dp`, and then `ds`.
    ds: Buffer<'a>,
}

impl<'a> Task<'a> {
    /// # Safety
    ///
    /// While it lives, nothing else may use the gradients and summaries of its queries and keys.
    unsafe fn new(
        shared: &'a Shared<'a>,
        key_head: Head,
        part: usize,
        mut scratch: &'a mut [f32],
    ) -> Self {
        let Shared { sizes, isa, .. } = *shared;
        let Attention { key_width, value_width, .. } = *sizes;
        let Operands { k, v, .. } = shared.inputs.operands;
        let scratch = &mut scratch;
        let key_block = sizes.key_block();
        Self {
            shared,
            key_head,
            part,
            k: KeyBlock::new(isa, sizes, k, [key_block, key_width], scratch).for_dots(scratch),
            v: KeyBlock::new(isa, sizes, v, [key_block, value_width], scratch).for_dots(scratch),
            dk: Buffer::take(scratch, key_block, key_width),
            dv: Buffer::take(scratch, key_block, value_width),
            q: Buffer::take(scratch, QUERY_BLOCK, key_width),
            dy: Buffer::take(scratch, QUERY_BLOCK, value_width),
            dq: Buffer::take(scratch, QUERY_BLOCK, key_width),
            p: Buffer::take(scratch, QUERY_BLOCK, key_block + MAX_LANES),
            ds: Buffer::take(scratch, QUERY_BLOCK, key_block),
        }
    }

    fn run(mut self, round: usize) {
        let Shared { sizes, isa, parts, .. } = *self.shared;
        let key_block = sizes.key_block();
        let mut needed = sizes.keys..0;
        for indices in self.shared.query_blocks(self.part) {
            if round == 0 {
                vectorized!(isa, |simd| self.start_queries(simd, indices.clone()));
            }
            let keys = needed_keys(self.shared.queries(self.key_head, indices), &(0..sizes.keys));
            needed = needed.start.min(keys.start)..needed.end.max(keys.end);
        }

        let key_part = (self.part + round) % parts;
        for block in chunks_of(0..sizes.keys, key_block).skip(key_part).step_by(parts) {
            let keys = block.start.max(needed.start)..block.end.min(needed.end);
            if !keys.is_empty() {
                let next_start = block.start + parts * key_block;
                // After the last block, this thread's next task is probably the next head.
                let is_last = next_start >= needed.end;
                let upcoming = if is_last {
                    self.key_head.after(1).row(0)
                } else {
                    self.key_head.row(next_start)
                };
                self.sum_over_queries(&keys, upcoming);
            }
            self.write_key_gradients(&block, &keys, round);
        }
    }

    /// Writes the summaries of these of the task's queries, and clears their dq.
    #[inline(always)]
    fn start_queries<T: Target>(&mut self, simd: T, indices: Range<usize>) {
        let Shared { sizes, inputs, .. } = self.shared;
        let width = sizes.value_width;
        let mut y = [0.0; MAX_WIDTH];
        let mut dy = [0.0; MAX_WIDTH];
        for query in self.shared.queries(self.key_head, indices) {
            let ahead = query.row.head.row(query.row.position + ROWS_AHEAD);
            inputs.y.prefetch(ahead, width);
            inputs.dy.prefetch(ahead, width);
            self.shared.dq.prefetch(ahead);
            inputs.y.copy_row(simd, query.row, width, 1.0, &mut y);
            inputs.dy.copy_row(simd, query.row, width, 1.0, &mut dy);

            // The scores of a query that the guard has zeroed may be NaN.
            let has_gradient = self.shared.statistics(&query).inverse_sum != 0.0
                && dy[..width].iter().any(|&element| element != 0.0);
            let mean_dp = dot(simd, &y[..width], &dy);
            let summary = Summary { mean_dp, has_gradient: has_gradient.into() };
            // SAFETY: this query is this task's.
            unsafe {
                self.shared.summaries.part(sizes.flat_index(query.row), 1)[0] = summary;
                self.shared.dq.row(query.row).fill(0.0);
            }
        }
    }

    #[inline(always)]
    fn summary(&self, query: &Query) -> Summary {
        // SAFETY: a task meets only its own queries.
        unsafe { self.shared.summaries.read(self.shared.sizes.flat_index(query.row), 1)[0] }
    }

    /// Those of these queries that add to the gradients of the `keys`.
    fn gather(&self, indices: Range<usize>, keys: &Range<usize>) -> ArrayVec<Query, QUERY_BLOCK> {
        let mut queries = ArrayVec::new();
        for query in self.shared.queries(self.key_head, indices) {
            if !query.live_among(keys).is_empty() && self.summary(&query).has_gradient != 0 {
                queries.push(query);
            }
        }
        queries
    }

    /// Adds the terms of these `keys` to dq, and sums their dk and dv in this task's buffers.
    fn sum_over_queries(&mut self, keys: &Range<usize>, upcoming: Row) {
        self.k.load(self.key_head, keys.clone(), upcoming);
        self.v.load(self.key_head, keys.clone(), upcoming);
        self.dk.clear(keys.len());
        self.dv.clear(keys.len());

        // Each block waits until the next is known, so that it can prefetch that.
        let mut waiting = ArrayVec::new();
        for indices in self.shared.query_blocks(self.part) {
            let next = self.gather(indices, keys);
            if !next.is_empty() {
                self.add_block(&waiting, keys, &next);
                waiting = next;
            }
        }
        self.add_block(&waiting, keys, &[]);
    }

    /// Adds the terms of these `queries` and the `loaded` keys to all three gradients.
    fn add_block(&mut self, queries: &[Query], loaded: &Range<usize>, next: &[Query]) {
        if queries.is_empty() {
            return;
        }
        let Shared { sizes, isa, ref inputs, .. } = *self.shared;
        let Attention { key_width, value_width, scale, .. } = *sizes;
        let keys = needed_keys(queries.iter().copied(), loaded);
        let rows = 0..queries.len();
        vectorized!(isa, |simd| for (row, query) in queries.iter().enumerate() {
            inputs.operands.q.copy_row(simd, query.row, key_width, scale, self.q.row_mut(row));
            inputs.dy.copy_row(simd, query.row, value_width, 1.0, self.dy.row_mut(row));
        });

        self.k.dots(self.q.rows(rows.clone()), &keys, &self.v, &mut self.p);
        self.v.dots(self.dy.rows(rows.clone()), &keys, &self.k, &mut self.ds);
        vectorized!(isa, |simd| self.apply_softmax_grad(simd, queries, &keys, next));

        let p = self.p.rows(rows.clone()).block(rows.clone(), 0..keys.len());
        let ds = self.ds.rows(rows.clone()).block(rows.clone(), 0..keys.len());
        let skipped = keys.start - loaded.start;
        let dv = &mut self.dv.skip_rows(skipped);
        multiply(isa, p.transposed(), self.dy.rows(rows.clone()), Output::Add, dv);
        let dk = &mut self.dk.skip_rows(skipped);
        multiply(isa, ds.transposed(), self.q.rows(rows), Output::Add, dk);
        multiply(isa, ds, self.k.rows(&keys), Output::Replace, &mut self.dq);

        vectorized!(isa, |simd| for (row, query) in queries.iter().enumerate() {
            // SAFETY: this query is this task's.
            add_scaled(simd, self.dq.row(row), scale, unsafe { self.shared.dq.row(query.row) });
        });
    }

    /// Turns the block's dot products into `p`, after any dropout, and `dp` into `ds`.
    #[inline(always)]
    fn apply_softmax_grad<T: Target>(
        &mut self,
        simd: T,
        queries: &[Query],
        keys: &Range<usize>,
        next: &[Query],
    ) {
        let Operands { q, mask, dropout, .. } = &self.shared.inputs.operands;
        for (row, query) in queries.iter().enumerate() {
            query.apply_mask(simd, mask, keys, self.p.row_mut(row));
        }

        let mut buffer = [0.0; KEY_BLOCK];
        for (row, query) in queries.iter().enumerate() {
            self.shared.dq.prefetch(query.row);
            if let Some(next) = next.get(row) {
                q.prefetch(next.row, self.shared.sizes.key_width);
                self.shared.inputs.dy.prefetch(next.row, self.shared.sizes.value_width);
            }
            self.k.prefetch_upcoming();
            self.v.prefetch_upcoming();
            let statistics = self.shared.statistics(query);
            let softmax = SoftmaxGrad { statistics, mean_dp: self.summary(query).mean_dp };
            let p = &mut self.p.row_mut(row)[..keys.len().next_multiple_of(T::LANES)];
            let ds = self.ds.row_mut(row);
            let factors = dropout
                .as_ref()
                .and_then(|dropout| dropout.factors(self.shared.isa, query.row, keys, &mut buffer))
                .unwrap_or_default();
            dropout::apply(factors, ds);
            softmax.apply(simd, p, ds);
            dropout::apply(factors, p);
            query.apply_mask_grad(mask, keys, ds);
        }
    }

    /// Adds the buffers, which hold these `keys` of `block`, to dk and dv. The first round writes them.
    fn write_key_gradients(&self, block: &Range<usize>, keys: &Range<usize>, round: usize) {
        let positions = if round == 0 { block } else { keys };
        for (sums, gradient) in [(&self.dk, &self.shared.dk), (&self.dv, &self.shared.dv)] {
            vectorized!(self.shared.isa, |simd| for key in positions.clone() {
                gradient.prefetch(self.key_head.row(key + ROWS_AHEAD));
                // SAFETY: in this round, this key is this task's.
                let target = unsafe { gradient.row(self.key_head.row(key)) };
                if round > 0 {
                    add_scaled(simd, sums.row(key - keys.start), 1.0, target);
                } else if keys.contains(&key) {
                    target.copy_from_slice(&sums.row(key - keys.start)[..sums.columns]);
                } else {
                    target.fill(0.0);
                }
            });
        }
    }
}

/// Adds the start of `source`, times `factor`, to `target`.
#[inline(always)]
fn add_scaled<T: Target>(simd: T, source: &[f32], factor: f32, target: &mut [f32]) {
    for_vectors!(T, target.len(), |at, lanes| {
        let sum = simd.load_whole(source, at) * factor + simd.load(target, at, lanes);
        simd.store(sum, target, at, lanes)
    });
}

//! The forward pass, with a running softmax over the blocks of keys.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    Attention, KEY_BLOCK, Operands, QUERY_BLOCK, Reach, SCORE_STRIDE, TASK_QUERIES, blocks, scores,
};
use crate::gemm::pack::{Matrix, Packed};
use crate::gemm::tile::{Start, multiply_cached};
use crate::simd::isa::Target;
use crate::simd::math;
use crate::{Disjoint, Isa, Workers};

/// Turns products into unnormalised weights, and returns the new largest score and their sum.
#[inline(always)]
fn weigh<T: Target>(t: T, row: &mut [f32], mask: &[f32], scale: f32, largest: f32) -> (f32, f32) {
    let (mut top, mut sum) = (t.splat(largest), t.splat(0.0));
    for_vectors!(T, mask.len(), |at, lanes| {
        let product =
            if lanes == T::LANES { t.load(row, at, lanes) } else { t.load_or(row, at, lanes, 0.0) };
        let score = product.mul_add(scale, t.load_or(mask, at, lanes, f32::NEG_INFINITY));
        top = score.simd_gt(top).select(score, top);
        t.store(score, row, at, T::LANES)
    });
    let largest = top.reduce_max();
    let shift = if largest == f32::NEG_INFINITY { 0.0 } else { largest };
    for at in (0..mask.len()).step_by(T::LANES) {
        let weight = math::exp_weight(t, t.load(row, at, T::LANES) - shift);
        sum += weight;
        t.store(weight, row, at, T::LANES);
    }
    (largest, sum.reduce_sum())
}

#[inline(always)]
fn scale_row<T: Target>(t: T, row: &mut [f32], factor: f32) {
    for_vectors!(T, row.len(), |at, lanes| t.store(
        t.load(row, at, lanes) * factor,
        row,
        at,
        lanes
    ));
}

impl Attention {
    /// Writes `[y, statistics]`.
    pub fn forward(
        &self,
        workers: &mut Workers<'_>,
        operands: Operands<'_>,
        temporary: &mut [f32],
        y: &mut [f32],
        statistics: &mut [f32],
    ) {
        let (isa, reach) = (workers.isa, self.reach(workers, operands.mask, temporary));
        let (y, statistics, pieces) =
            (Disjoint::new(y), Disjoint::new(statistics), self.queries.div_ceil(TASK_QUERIES));
        workers.for_each(self.batch * self.query_heads * pieces, &|task, scratch| {
            let (index, first) = (task / pieces, task % pieces * TASK_QUERIES);
            let (head, queries) = (
                [index / self.query_heads, index % self.query_heads],
                first..self.queries.min(first + TASK_QUERIES),
            );
            // SAFETY: these queries of this head are this task's.
            unsafe {
                let statistics =
                    statistics.part(2 * (index * self.queries + first), 2 * queries.len());
                self.attend(
                    isa,
                    (operands, &reach),
                    (head, queries),
                    (&y, statistics.as_chunks_mut().0),
                    scratch,
                );
            }
        });
    }

    /// # Safety
    ///
    /// Nothing else may use the rows of `y` for these queries of this head meanwhile.
    unsafe fn attend(
        &self,
        isa: Isa,
        (Operands { q, k, v, mask }, reach): (Operands<'_>, &Reach<'_>),
        (head, queries): ([usize; 2], Range<usize>),
        (y, statistics): (&Disjoint<'_, f32>, &mut [[f32; 2]]),
        scratch: &mut [f32],
    ) {
        let ([width, value_width], key_head) =
            ([self.key_width, self.value_width], [head[0], head[1] / self.group()]);
        // SAFETY: the caller has these rows to itself, and each is taken once at a time.
        let own = |query| unsafe {
            y.part(
                Self::place(head, query, [self.queries, self.query_heads]) * value_width,
                value_width,
            )
        };
        let (weights, scratch) = scratch.split_at_mut(QUERY_BLOCK * SCORE_STRIDE);
        let (key_room, value_room) = scratch.split_at_mut(KEY_BLOCK * width);
        queries.clone().for_each(|query| own(query).fill(0.0));
        statistics.fill([f32::NEG_INFINITY, 0.0]);
        for keys in blocks(reach.of(head, queries.clone()), KEY_BLOCK) {
            let packed_keys = Packed::of(
                isa,
                k.rows_from(key_head, keys.start).transposed(),
                [width, keys.len()],
                key_room,
            );
            let values = Packed::of(
                isa,
                v.rows_from(key_head, keys.start),
                [keys.len(), value_width],
                value_room,
            );
            for rows in blocks(queries.clone(), QUERY_BLOCK / 2) {
                let live = reach.within(isa, head, rows.clone(), &keys);
                if live.is_empty() {
                    continue;
                }
                let skipped = live.start - keys.start;
                scores(
                    isa,
                    (q.rows_from(head, rows.start), packed_keys.from(isa, 0, skipped)),
                    [rows.len(), width, live.len()],
                    weights,
                );
                vectorized!(isa, |t| for (query, row) in
                    rows.clone().zip(weights.chunks_exact_mut(SCORE_STRIDE))
                {
                    let [largest, total] = &mut statistics[query - queries.start];
                    let (top, sum) = weigh(
                        t,
                        row,
                        &mask.rows_from(head, query).data[live.clone()],
                        self.scale,
                        *largest,
                    );
                    if *total != 0.0 && top != *largest {
                        let factor = (*largest - top).exp();
                        scale_row(t, own(query), factor);
                        *total *= factor;
                    }
                    (*largest, *total) = (top, *total + sum);
                });
                let operands =
                    (Matrix::row_major(weights, SCORE_STRIDE), values.from(isa, skipped, 0));
                multiply_cached(isa, operands, [rows.len(), live.len(), value_width], |row| {
                    (own(rows.start + row), Start::Output)
                });
            }
        }
        vectorized!(isa, |t| for (query, [_, total]) in queries.zip(statistics) {
            *total = if *total > 0.0 {
                1.0 / *total
            } else if self.is_guarded {
                0.0
            } else {
                f32::NAN
            };
            if *total == 0.0 { own(query).fill(0.0) } else { scale_row(t, own(query), *total) }
        });
    }
}

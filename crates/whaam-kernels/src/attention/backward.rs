//! The gradients, from weights that are computed again.

use fearless_simd::prelude::*;

use super::{
    Attention, Heads, KEY_BLOCK, Operands, QUERY_BLOCK, Reach, SCORE_STRIDE, TASK_QUERIES, blocks,
    scores,
};
use crate::gemm::pack::{Matrix, Packed};
use crate::gemm::tile::{Start, multiply_cached};
use crate::parallel::MAX_PARTS;
use crate::reduce::sum_parts;
use crate::simd::isa::Target;
use crate::simd::math;
use crate::{Disjoint, Isa, Workers};

#[inline(always)]
fn dot<T: Target>(t: T, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = t.splat(0.0);
    for_vectors!(T, a.len(), |at, lanes| sum =
        t.load(a, at, lanes).mul_add(t.load(b, at, lanes), sum));
    sum.reduce_sum()
}

/// Turns products into weights, and the weights' gradients into those of the products.
#[inline(always)]
fn weigh_again<T: Target>(
    t: T,
    [row, gradients]: [&mut [f32]; 2],
    mask: &[f32],
    [scale, largest, inverse, mean]: [f32; 4],
) {
    if inverse == 0.0 {
        row.fill(0.0);
        return gradients.fill(0.0);
    }
    for_vectors!(T, mask.len(), |at, lanes| {
        let score = t.load(row, at, lanes).mul_add(scale, t.load(mask, at, lanes));
        let weight = math::exp_weight(t, score - largest) * inverse;
        t.store(weight, row, at, T::LANES);
        t.store((t.load(gradients, at, lanes) - mean) * weight * scale, gradients, at, T::LANES)
    });
}

impl Attention {
    /// The pieces that the queries of one head of keys are cut into, each with its own dk and dv.
    fn gradient_parts(&self) -> usize {
        let worthwhile = self.group() * self.queries / TASK_QUERIES;
        (MAX_PARTS / (self.batch * self.key_heads)).min(worthwhile).max(1)
    }

    /// The number of floats of temporary memory that [`backward`](Self::backward) needs.
    pub fn gradient_temporary_len(&self, mask_strides: [usize; 3]) -> usize {
        let parts = if self.gradient_parts() > 1 { self.gradient_parts() } else { 0 };
        self.temporary_len(mask_strides)
            + parts * self.batch * self.keys * self.key_heads * (self.key_width + self.value_width)
    }

    /// Takes `[y, dy]` and the statistics, and writes `[dq, dk, dv]`.
    pub fn backward(
        &self,
        workers: &mut Workers<'_>,
        GradientInputs { operands, y, statistics, dy }: GradientInputs<'_>,
        temporary: &mut [f32],
        Gradients { dq, dk, dv }: Gradients<'_>,
    ) {
        let (temporary, partials) =
            temporary.split_at_mut(self.temporary_len(operands.mask.strides));
        let (isa, reach, parts) =
            (workers.isa, self.reach(workers, operands.mask, temporary), self.gradient_parts());
        let (dk_parts, dv_parts) = partials.split_at_mut(partials.len().min(parts * dk.len()));
        let outputs =
            if parts > 1 { [dq, &mut *dk_parts, &mut *dv_parts] } else { [dq, &mut *dk, &mut *dv] }
                .map(Disjoint::new);
        let pass = Backward {
            sizes: self,
            isa,
            operands,
            results: [y, dy],
            statistics: statistics.as_chunks().0,
            reach,
            outputs,
        };
        workers.for_each(self.batch * self.key_heads * parts, &|task, scratch| {
            let (index, part) = (task / parts, task % parts);
            // SAFETY: each task is another part of a head of keys.
            unsafe {
                pass.run([index / self.key_heads, index % self.key_heads], [part, parts], scratch)
            };
        });
        if parts > 1 {
            sum_parts(workers, dk_parts, parts, dk);
            sum_parts(workers, dv_parts, parts, dv);
        }
    }
}

struct Backward<'a> {
    sizes: &'a Attention,
    isa: Isa,
    operands: Operands<'a>,
    /// y and dy.
    results: [Heads<'a>; 2],
    statistics: &'a [[f32; 2]],
    reach: Reach<'a>,
    /// dq, and each part's dk and dv.
    outputs: [Disjoint<'a, f32>; 3],
}

impl Backward<'_> {
    /// # Safety
    ///
    /// No other call for this part of this head may be under way.
    unsafe fn run(&self, key_head: [usize; 2], [part, parts]: [usize; 2], scratch: &mut [f32]) {
        let Self {
            sizes,
            isa,
            operands: Operands { q, k, v, mask },
            results: [y, dy],
            ref reach,
            ..
        } = *self;
        let Attention { queries, key_width: width, value_width, .. } = *sizes;
        let heads = [sizes.query_heads, sizes.key_heads];
        // SAFETY: a part has its own queries, and its own copy of this head's dk and dv. Each row is
        // taken once at a time.
        let (own_query, own_key) = unsafe {
            let copy = [part * sizes.batch + key_head[0], key_head[1]];
            (
                |head, query| {
                    self.outputs[0]
                        .part(Attention::place(head, query, [queries, heads[0]]) * width, width)
                },
                move |side: usize, key| {
                    let (place, width) = (
                        Attention::place(copy, key, [sizes.keys, heads[1]]),
                        [width, value_width][side],
                    );
                    self.outputs[1 + side].part(place * width, width)
                },
            )
        };
        // The blocks of queries go round the parts, which evens out a causal mask.
        let own_blocks = || {
            let group = (0..sizes.group())
                .map(|member| [key_head[0], key_head[1] * sizes.group() + member]);
            group
                .flat_map(|head| blocks(0..queries, QUERY_BLOCK).map(move |rows| (head, rows)))
                .skip(part)
                .step_by(parts)
        };
        own_blocks()
            .for_each(|(head, rows)| rows.for_each(|query| own_query(head, query).fill(0.0)));
        (0..sizes.keys).for_each(|key| (0..2).for_each(|side| own_key(side, key).fill(0.0)));
        let spans = own_blocks().map(|(head, rows)| reach.of(head, rows));
        let all_keys =
            spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();

        let widest = width.max(value_width).next_multiple_of(isa.tile_columns());
        let (weights, scratch) = scratch.split_at_mut(QUERY_BLOCK * SCORE_STRIDE);
        let (gradients, scratch) = scratch.split_at_mut(QUERY_BLOCK * SCORE_STRIDE);
        let (query_room, scratch) = scratch.split_at_mut(QUERY_BLOCK * widest);
        let (key_room, scratch) = scratch.split_at_mut(KEY_BLOCK * widest);
        let (turned_key_room, value_room) = scratch.split_at_mut(KEY_BLOCK * width);
        for keys in blocks(all_keys, KEY_BLOCK) {
            let (key_rows, value_rows) =
                (k.rows_from(key_head, keys.start), v.rows_from(key_head, keys.start));
            let packed_keys = Packed::of(isa, key_rows, [keys.len(), width], key_room);
            let turned_keys =
                Packed::of(isa, key_rows.transposed(), [width, keys.len()], turned_key_room);
            let turned_values =
                Packed::of(isa, value_rows.transposed(), [value_width, keys.len()], value_room);
            for (head, rows) in own_blocks() {
                let live = reach.within(isa, head, rows.clone(), &keys);
                if live.is_empty() {
                    continue;
                }
                let (skipped, sides) =
                    (live.start - keys.start, [q, dy].map(|x| x.rows_from(head, rows.start)));
                scores(
                    isa,
                    (sides[0], turned_keys.from(isa, 0, skipped)),
                    [rows.len(), width, live.len()],
                    weights,
                );
                scores(
                    isa,
                    (sides[1], turned_values.from(isa, 0, skipped)),
                    [rows.len(), value_width, live.len()],
                    gradients,
                );
                let pairs = weights
                    .chunks_exact_mut(SCORE_STRIDE)
                    .zip(gradients.chunks_exact_mut(SCORE_STRIDE));
                vectorized!(isa, |t| for (query, pair) in rows.clone().zip(pairs) {
                    let [largest, inverse] =
                        self.statistics[(head[0] * heads[0] + head[1]) * queries + query];
                    let mean = dot(
                        t,
                        &y.rows_from(head, query).data[..value_width],
                        dy.rows_from(head, query).data,
                    );
                    weigh_again(
                        t,
                        pair.into(),
                        &mask.rows_from(head, query).data[live.clone()],
                        [sizes.scale, largest, inverse, mean],
                    );
                });
                let [weights, gradients] =
                    [&*weights, &*gradients].map(|scores| Matrix::row_major(scores, SCORE_STRIDE));
                multiply_cached(
                    isa,
                    (gradients, packed_keys.from(isa, skipped, 0)),
                    [rows.len(), live.len(), width],
                    |row| (own_query(head, rows.start + row), Start::Output),
                );
                for (side, scores) in [gradients, weights].into_iter().enumerate() {
                    let right = Packed::of(
                        isa,
                        sides[side],
                        [rows.len(), [width, value_width][side]],
                        query_room,
                    );
                    multiply_cached(
                        isa,
                        (scores.transposed(), right),
                        [live.len(), rows.len(), [width, value_width][side]],
                        |row| (own_key(side, live.start + row), Start::Output),
                    );
                }
            }
        }
    }
}

/// What the backward pass reads.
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

/// What the backward pass writes.
pub struct Gradients<'a> {
    /// `dq`.
    pub dq: &'a mut [f32],
    /// `dk`.
    pub dk: &'a mut [f32],
    /// `dv`.
    pub dv: &'a mut [f32],
}

//! Attention and its gradient, a block of scores at a time, so that no score matrix is stored.
//!
//! Keys that the mask rules out for all queries of a block are skipped, whether the mask is causal,
//! a window or padding. Each query keeps its largest score and the inverse of its sum, from which the
//! gradient computes the weights again.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::gemm::pack::{Matrix, Packed};
use crate::gemm::tile::{Start, multiply_cached};
use crate::isa::Target;
use crate::reduce::{Kind, sum_parts};
use crate::team::{MAX_PARTS, TASK_ELEMENTS};
use crate::{Disjoint, Isa, SCRATCH_LEN, Team, math};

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
    /// The heads of the queries, and those of the keys, each of which serves a group of them.
    pub heads: [usize; 2],
    /// The number of queries.
    pub queries: usize,
    /// The number of keys.
    pub keys: usize,
    /// The width of queries and keys, and that of values.
    pub widths: [usize; 2],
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
        let sizes =
            [self.batch, self.heads[0], self.queries, self.keys, self.widths[0] + self.widths[1]];
        sizes.iter().fold(2, |flops: u64, &len| flops.saturating_mul(len as u64))
    }

    fn group(&self) -> usize {
        self.heads[0] / self.heads[1]
    }

    /// The lengths of the mask's leading axes, without those along which it repeats.
    fn mask_rows(&self, strides: [usize; 3]) -> [usize; 3] {
        let lens = [self.batch, self.heads[0], self.queries];
        std::array::from_fn(|axis| if strides[axis] == 0 { 1 } else { lens[axis] })
    }

    /// The number of floats of temporary memory that [`forward`](Self::forward) needs.
    pub fn temporary_len(&self, mask_strides: [usize; 3]) -> usize {
        2 * self.mask_rows(mask_strides).iter().product::<usize>()
    }

    /// The pieces that the queries of one head of keys are cut into, each with its own dk and dv.
    fn gradient_parts(&self) -> usize {
        let worthwhile = self.group() * self.queries / TASK_QUERIES;
        (MAX_PARTS / (self.batch * self.heads[1])).min(worthwhile).max(1)
    }

    /// The same for [`backward`](Self::backward).
    pub fn gradient_temporary_len(&self, mask_strides: [usize; 3]) -> usize {
        let parts = if self.gradient_parts() > 1 { self.gradient_parts() } else { 0 };
        self.temporary_len(mask_strides)
            + parts * self.batch * self.keys * self.heads[1] * (self.widths[0] + self.widths[1])
    }

    fn reach<'t>(
        &self,
        team: &mut Team<'_>,
        mask: Heads<'_>,
        temporary: &'t mut [f32],
    ) -> Reach<'t> {
        let (isa, [_, heads, queries]) = (team.isa, self.mask_rows(mask.strides));
        let columns: &mut [[u32; 2]] = bytemuck::cast_slice_mut(temporary);
        team.for_chunks(columns, TASK_ELEMENTS.div_ceil(self.keys), |first, columns| {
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

    /// Writes `[y, statistics]`.
    pub fn forward(
        &self,
        team: &mut Team<'_>,
        operands: Operands<'_>,
        temporary: &mut [f32],
        [y, statistics]: [&mut [f32]; 2],
    ) {
        let (isa, reach) = (team.isa, self.reach(team, operands.mask, temporary));
        let (y, statistics, pieces) =
            (Disjoint::new(y), Disjoint::new(statistics), self.queries.div_ceil(TASK_QUERIES));
        team.for_each(self.batch * self.heads[0] * pieces, &|task, scratch| {
            let (index, first) = (task / pieces, task % pieces * TASK_QUERIES);
            let (head, queries) = (
                [index / self.heads[0], index % self.heads[0]],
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
        let ([width, value_width], key_head) = (self.widths, [head[0], head[1] / self.group()]);
        // SAFETY: the caller has these rows to itself, and each is taken once at a time.
        let own = |query| unsafe {
            y.part(
                Self::place(head, query, [self.queries, self.heads[0]]) * value_width,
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

    /// Takes `[y, dy]` and the statistics, and writes `[dq, dk, dv]`.
    pub fn backward(
        &self,
        team: &mut Team<'_>,
        (operands, results, statistics): (Operands<'_>, [Heads<'_>; 2], &[f32]),
        temporary: &mut [f32],
        [dq, dk, dv]: [&mut [f32]; 3],
    ) {
        let (temporary, partials) =
            temporary.split_at_mut(self.temporary_len(operands.mask.strides));
        let (isa, reach, parts) =
            (team.isa, self.reach(team, operands.mask, temporary), self.gradient_parts());
        let (dk_parts, dv_parts) = partials.split_at_mut(partials.len().min(parts * dk.len()));
        let outputs =
            if parts > 1 { [dq, &mut *dk_parts, &mut *dv_parts] } else { [dq, &mut *dk, &mut *dv] }
                .map(Disjoint::new);
        let pass = Backward {
            sizes: self,
            isa,
            operands,
            results,
            statistics: statistics.as_chunks().0,
            reach,
            outputs,
        };
        team.for_each(self.batch * self.heads[1] * parts, &|task, scratch| {
            let (index, part) = (task / parts, task % parts);
            // SAFETY: each task is another part of a head of keys.
            unsafe {
                pass.run([index / self.heads[1], index % self.heads[1]], [part, parts], scratch)
            };
        });
        if parts > 1 {
            sum_parts(team, dk_parts, parts, dk);
            sum_parts(team, dv_parts, parts, dv);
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
        let Attention { heads, queries, widths: [width, value_width], .. } = *sizes;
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
                    let (place, width) =
                        (Attention::place(copy, key, [sizes.keys, heads[1]]), sizes.widths[side]);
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
                    let right =
                        Packed::of(isa, sides[side], [rows.len(), sizes.widths[side]], query_room);
                    multiply_cached(
                        isa,
                        (scores.transposed(), right),
                        [live.len(), rows.len(), sizes.widths[side]],
                        |row| (own_key(side, live.start + row), Start::Output),
                    );
                }
            }
        }
    }
}

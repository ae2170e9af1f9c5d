//! GroupQueryAttention, which is a whole attention layer of a decoder such as Llama.
//!
//! It is always causal, and several heads of queries share one head of keys and values. Unlike in the
//! other attention ops, each example has filled a different length of the KV cache, and its new keys
//! and values are written right after that.

use whaam_ir::{Composite, Dim, FlatIndex, Result, Val};

use super::attention::stated_scale;
use crate::import::node::Node;
use crate::ops::attention::{
    Scoring, additive_mask, band_mask, join_heads, split_heads, weighted_values,
};
use crate::ops::rotary::{apply_rotary, rotary_rows};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "GroupQueryAttention" 1 Exact Wide => group_query_attention(n)?;
}

// The inputs after the queries.
const KEYS: usize = 1;
const VALUES: usize = 2;
const PAST_KEYS: usize = 3;
const PAST_VALUES: usize = 4;
/// For each example, the position of its last key, counting the new ones.
const LAST_POSITIONS: usize = 5;
/// The length of the longest example, counting the new keys.
const TOTAL_LENGTH: usize = 6;
const COSINES: usize = 7;
const SINES: usize = 8;
const POSITION_IDS: usize = 9;
const SCORE_BIAS: usize = 10;
const HEAD_SINKS: usize = 11;

/// Where this call's tokens go in the KV cache.
struct CacheLengths<'b> {
    batch: Dim,
    /// The number of new tokens, with any padding.
    new: Dim,
    /// The most positions that an example has filled after this call.
    longest: Dim,
    /// How many positions each example has filled before this call: `[batch, 1]`.
    before: Val<'b>,
    /// How many it has filled after this call: `[batch, 1]`.
    after: Val<'b>,
}

/// Gives the result, and the KV cache's next keys and values.
fn group_query_attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.refuse_inputs(HEAD_SINKS + 1..n.inputs.len())?;
    let (query, [batch, new, _]) = n.shaped(0)?;
    let heads = n.count("num_heads", None)?;
    let kv_heads = n.count("kv_num_heads", None)?;
    let [mut q, mut k, v] = inputs_as_heads(n, query, heads, kv_heads)?;
    let lengths = cache_lengths(n, batch, new)?;

    let is_interleaved = n.flag("rotary_interleaved", false)?;
    if n.flag("do_rotary", false)? {
        let positions = n.optional(POSITION_IDS).unwrap_or_else(|| lengths.before + n.b.iota(new));
        let tables = [n.input(COSINES)?, n.input(SINES)?];
        let tables = tables.map(|table| rotary_rows(table, positions));
        q = apply_rotary(q, tables, is_interleaved);
        k = apply_rotary(k, tables, is_interleaved);
    }

    let k = next_cache(n.optional(PAST_KEYS), k, kv_heads.into(), &lengths);
    let v = next_cache(n.optional(PAST_VALUES), v, kv_heads.into(), &lengths);
    let scoring = Scoring {
        biases: mask_biases(n, q, k.dim(2), &lengths)?,
        scale: stated_scale(n)?,
        cap: n.float("softcap", 0.0)?,
    };
    let y = match sink_scores(n, q)? {
        Some(sinks) => attend_with_sinks(&scoring, [q, k, v], sinks),
        None => scoring.attend([q, k, v]),
    };
    Ok(vec![join_heads(y), k, v])
}

/// The new queries, keys and values. Without an input of keys, `query` holds all three.
fn inputs_as_heads<'b>(
    n: &Node<'_, 'b>,
    query: Val<'b>,
    heads: i64,
    kv_heads: i64,
) -> Result<[Val<'b>; 3]> {
    let Some(key) = n.optional(KEYS) else {
        let all_heads = Dim::from(heads + 2 * kv_heads);
        let part = |first: i64, count: i64| split_heads(query, all_heads).narrow(1, first, count);
        return Ok([part(0, heads), part(heads, kv_heads), part(heads + kv_heads, kv_heads)]);
    };
    let value = n.input(VALUES)?;
    Ok([
        split_heads(query, heads.into()),
        split_heads(key, kv_heads.into()),
        split_heads(value, kv_heads.into()),
    ])
}

fn cache_lengths<'b>(n: &Node<'_, 'b>, batch: Dim, new: Dim) -> Result<CacheLengths<'b>> {
    let longest = n.dim(TOTAL_LENGTH)?;
    let after = n.integers(LAST_POSITIONS)?.reshape(&[batch, Dim::ONE]) + 1.0;
    // In the first call all examples start at zero, and the shorter ones end in padding.
    let is_later_call = n.b.dim_value(longest).greater(new);
    let before = is_later_call.select(after - new, 0.0);
    Ok(CacheLengths { batch, new, longest, before, after })
}

/// The cache of keys or of values after this call. Each example has what it had filled of `past`,
/// then `new`, then zeros. A cache that was given with room to spare keeps its size.
fn next_cache<'b>(
    past: Option<Val<'b>>,
    new: Val<'b>,
    kv_heads: Dim,
    lengths: &CacheLengths<'b>,
) -> Val<'b> {
    let b = new.builder;
    let past_capacity = past.map_or(Dim::ZERO, |past| past.dim(2));
    let joined = past.map_or(new, |past| b.concat(&[past, new], 2));
    let capacity = lengths.longest.maximum(past_capacity);
    let shape = [lengths.batch, kv_heads, capacity];

    // Each slot of the next cache gathers one position of `joined`, where `new` follows all of `past`.
    let before = lengths.before.unsqueeze(2);
    let slots = b.iota(capacity);
    let example = b.positions(&shape, 0);
    let head = b.positions(&shape, 1);
    let position = slots.less(before).select(slots, slots - before + past_capacity);
    let FlatIndex { rows, indices } = joined.indexed_by(&[example, head, position], &shape);

    // A gather gives zeros for an index that is out of range.
    let is_filled = slots.less(before + lengths.new);
    rows.gather(0, is_filled.select(indices, -1.0))
}

/// What is added to the scores: a mask for causality, the sliding window and unfilled slots, and the
/// node's bias if it has one.
fn mask_biases<'b>(
    n: &Node<'_, 'b>,
    q: Val<'b>,
    key_count: Dim,
    lengths: &CacheLengths<'b>,
) -> Result<Vec<Val<'b>>> {
    // The window's size counts the query's position too.
    let window = n.int("local_window_size", -1)?;
    let keys_behind = (window > 0).then(|| window - 1);
    let first_query = lengths.before.along(0, 4);
    let is_in_band = band_mask(first_query, [lengths.new, key_count], keys_behind, Some(0));
    let mut is_visible = n.b.iota(key_count).less(lengths.after.along(0, 4));
    if let Some(is_in_band) = is_in_band {
        is_visible = is_visible & is_in_band;
    }

    // The bias covers only the longest example, and the cache may have more room.
    let padded = |bias: Val<'b>| bias.pad(3, [Dim::ZERO, key_count - bias.dim(3)], 0.0);
    let bias = n.optional(SCORE_BIAS).map(padded);
    let mut biases = vec![additive_mask(is_visible, q.dtype(), f64::NEG_INFINITY)];
    biases.extend(bias);
    Ok(biases)
}

/// The score of each head's attention sink, if the node has those. A smooth softmax is a sink of 0.
fn sink_scores<'b>(n: &Node<'_, 'b>, q: Val<'b>) -> Result<Option<Val<'b>>> {
    let is_smooth = n.int("smooth_softmax", -1)? == 1;
    Ok(match n.optional(HEAD_SINKS) {
        Some(sinks) => Some(sinks.along(1, 4)),
        None => is_smooth.then(|| n.b.scalar(q.dtype(), 0.0)),
    })
}

/// A sink takes part in the softmax like one more key, but has no value. So a query can attend to
/// nothing much.
fn attend_with_sinks<'b>(
    scoring: &Scoring<'b>,
    [q, k, v]: [Val<'b>; 3],
    sinks: Val<'b>,
) -> Val<'b> {
    let scores = scoring.scores(q, k).biased;
    let sinks = sinks.broadcast(&scores.shape_with(3, 1));
    let weights = q.builder.concat(&[scores, sinks], 3).apply(Composite::Softmax);
    weighted_values(weights.narrow(3, 0, k.dim(2)), v)
}

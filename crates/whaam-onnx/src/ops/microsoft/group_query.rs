//! GroupQueryAttention, which is a whole attention layer of a decoder such as Llama.
//!
//! It is always causal, and several heads of queries share one head of keys and values. Unlike in the
//! other attention ops, each example has filled a different length of the KV cache, and its new keys
//! and values are written right after that.

use whaam_ir::{Composite, Dim, FlatIndex, Result, Val, ensure};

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
/// The scales of a quantised cache.
const CACHE_SCALES: [usize; 2] = [12, 13];
const QUERY_NORM: usize = 14;
const KEY_NORM: usize = 15;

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
    n.refuse_inputs(CACHE_SCALES)?;
    n.expect_default("causal", 1)?;
    let (query, [batch, new, _]) = n.shaped(0)?;
    let heads = n.count("num_heads", None)?;
    let kv_heads = n.count("kv_num_heads", None)?;
    let [mut q, mut k, v] = inputs_as_heads(n, query, heads, kv_heads)?;
    let lengths = cache_lengths(n, batch, new)?;
    q = normalized(n, q, QUERY_NORM, "q_norm_epsilon")?;
    k = normalized(n, k, KEY_NORM, "k_norm_epsilon")?;

    let is_interleaved = n.flag("rotary_interleaved", false)?;
    if n.flag("do_rotary", false)? {
        let positions = n.optional(POSITION_IDS).unwrap_or_else(|| lengths.before + n.b.iota(new));
        let tables = [n.input(COSINES)?, n.input(SINES)?];
        let tables = tables.map(|table| rotary_rows(table, positions));
        q = apply_rotary(q, tables, is_interleaved);
        k = apply_rotary(k, tables, is_interleaved);
    }

    let Extended { attended: k, present: present_keys } = extend(n, PAST_KEYS, k, &lengths)?;
    let Extended { attended: v, present: present_values } = extend(n, PAST_VALUES, v, &lengths)?;
    let scoring = Scoring {
        biases: mask_biases(n, q, k.dim(2), &lengths)?,
        scale: stated_scale(n)?,
        cap: n.float("softcap", 0.0)?,
    };
    let y = match sink_scores(n, q)? {
        Some(sinks) => attend_with_sinks(&scoring, [q, k, v], sinks),
        None => scoring.attend([q, k, v]),
    };
    Ok(vec![join_heads(y), present_keys, present_values])
}

/// `heads` after the RMS norm whose weight is the input at `position`, if there is one.
fn normalized<'b>(
    n: &Node<'_, 'b>,
    heads: Val<'b>,
    position: usize,
    epsilon_attribute: &'static str,
) -> Result<Val<'b>> {
    let shared_epsilon = n.float("qk_norm_epsilon", 1e-6)?;
    let epsilon = n.optional_float(epsilon_attribute)?.map_or(shared_epsilon, f64::from);
    let Some(weight) = n.optional(position) else { return Ok(heads) };
    Ok(heads / ((heads * heads).mean(&[3]) + epsilon).sqrt() * weight)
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
    if n.scope.context.settings.appends_to_cache {
        let past = past_cache(n, PAST_KEYS)?.map_or(Dim::ZERO, |past| past.dim(2));
        let for_each_example = |len| n.b.dim_value(len).broadcast(&[batch, Dim::ONE]);
        let before = for_each_example(past);
        let after = for_each_example(past + new);
        return Ok(CacheLengths { batch, new, longest: past + new, before, after });
    }
    let longest = n.dim(TOTAL_LENGTH)?;
    let after = n.integers(LAST_POSITIONS)?.reshape(&[batch, Dim::ONE]) + 1.0;
    // In the first call all examples start at zero, and the shorter ones end in padding.
    let is_later_call = n.b.dim_value(longest).greater(new);
    let before = is_later_call.select(after - new, 0.0);
    Ok(CacheLengths { batch, new, longest, before, after })
}

fn past_cache<'b>(n: &Node<'_, 'b>, position: usize) -> Result<Option<Val<'b>>> {
    n.optional(position).map(|_| n.input_with_rank(position, 4)).transpose()
}

/// Keys or values, with the new ones.
struct Extended<'b> {
    /// What the queries attend to. Each is at its position in the text.
    attended: Val<'b>,
    /// The cache after this call.
    present: Val<'b>,
}

/// Adds `new` to the cache in the input at `position`. Each example then has what it had filled of
/// that, then `new`, then zeros. A cache that was given with room to spare keeps its size.
fn extend<'b>(
    n: &Node<'_, 'b>,
    position: usize,
    new: Val<'b>,
    lengths: &CacheLengths<'b>,
) -> Result<Extended<'b>> {
    let is_windowed = n.flag("sliding_window_cache", false)?;
    let past = past_cache(n, position)?;
    if n.scope.context.settings.appends_to_cache {
        let joined = past.map_or(new, |past| n.b.concat(&[past, new], 2));
        return Ok(Extended { attended: joined, present: joined });
    }

    let past_capacity = past.map_or(Dim::ZERO, |past| past.dim(2));
    // Files may leave the width of a head open, and then an empty cache can have any.
    let past =
        past.map(|past| past.reshape(&[past.dim(0), past.dim(1), past_capacity, new.dim(3)]));
    let joined = past.map_or(new, |past| n.b.concat(&[past, new], 2));
    if !is_windowed {
        let source = CacheSource { joined, past_capacity, first_position: None };
        let present = source.rows(n.b.iota(lengths.longest.maximum(past_capacity)), lengths);
        return Ok(Extended { attended: present, present });
    }

    let window = Dim::from(n.int("local_window_size", -1)?);
    ensure!(
        (window - 1).is_non_negative(),
        Model,
        "sliding_window_cache needs a local_window_size"
    );
    let capacity = past_capacity.maximum(window);
    // Whenever the cache overflows, it drops all but the last window.
    let dropped_after = |tokens: Val<'b>| {
        let at_once = capacity - window + 1;
        ((tokens.unsqueeze(2) - capacity).max(0.0) + (at_once - 1)) / at_once * at_once
    };
    let first_position = Some(dropped_after(lengths.before));
    let source = CacheSource { joined, past_capacity, first_position };
    Ok(Extended {
        attended: source.rows(n.b.iota(lengths.longest), lengths),
        present: source.rows(n.b.iota(capacity) + dropped_after(lengths.after), lengths),
    })
}

/// All keys or values that a call has.
struct CacheSource<'b> {
    /// The whole past cache, with any room to spare, and then the new ones.
    joined: Val<'b>,
    past_capacity: Dim,
    /// The position in the text of each example's first row, if earlier ones may have been dropped.
    first_position: Option<Val<'b>>,
}

impl<'b> CacheSource<'b> {
    /// The rows for `positions` in the text, or zeros where there are none.
    fn rows(&self, positions: Val<'b>, lengths: &CacheLengths<'b>) -> Val<'b> {
        let b = self.joined.builder;
        let shape = [lengths.batch, self.joined.dim(1), positions.last_dim()];
        let before = lengths.before.unsqueeze(2);
        let mut row_in_past = positions;
        let mut is_filled = positions.less(before + lengths.new);
        if let Some(first) = self.first_position {
            row_in_past = positions - first;
            is_filled = is_filled & positions.at_least(first);
        }

        let example = b.positions(&shape, 0);
        let head = b.positions(&shape, 1);
        let row =
            positions.less(before).select(row_in_past, positions - before + self.past_capacity);
        let FlatIndex { rows, indices } = self.joined.indexed_by(&[example, head, row], &shape);
        // A gather gives zeros for an index that is out of range.
        rows.gather(0, is_filled.select(indices, -1.0))
    }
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

//! Scaled dot-product attention, and the parts that all attention ops share.
//!
//! Queries, keys and values (`q`, `k` and `v`) are `[batch, heads, positions, width]`. Keys and
//! values may have fewer heads than the queries, as in grouped-query attention. Every kind of mask
//! becomes a bias that is added to the scores. Where it can, attention ends as one composite, whose
//! kernel never stores the scores.

use whaam_ir::mask::Mask;
use whaam_ir::{Attention, Composite, DType, Dim, Result, Unary, Val};

use crate::import::node::{Node, required};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Attention" 23 Exact => attention(n)?;
}

/// The domain `ai.onnx.preview`.
pub(super) mod preview {
    // The columns are those of the table above.
    operators! { n:
        "FlexAttention" 1 Exact => super::flex_attention(n)?;
    }
}

/// Turns `[batch, positions, heads * width]` into `[batch, heads, positions, width]`.
pub(super) fn split_heads(x: Val<'_>, heads: Dim) -> Val<'_> {
    x.regroup(2, 1, &[heads, x.dim(2).floor_div(heads)]).move_axis(2, 1)
}

/// The inverse of [`split_heads`].
pub(super) fn join_heads(x: Val<'_>) -> Val<'_> {
    x.move_axis(1, 2).regroup(2, 2, &[x.dim(1) * x.dim(3)])
}

/// `q` times `scale`, which is by default one over the square root of its width.
pub(super) fn scale_queries(q: Val<'_>, scale: Option<f64>) -> Val<'_> {
    match scale {
        Some(scale) => q * scale,
        None => q / q.builder.dim_value(q.last_dim()).cast(q.dtype()).sqrt(),
    }
}

/// A bias for the scores: zero where a query may see a key, and `fill` elsewhere.
pub(super) fn additive_mask(is_visible: Val<'_>, dtype: DType, fill: f64) -> Val<'_> {
    is_visible.select(is_visible.builder.scalar(dtype, 0.0), fill)
}

/// Whether each key is at most `before` positions before each query, and at most `after` after it.
/// For example, a causal mask has an `after` of 0. Without either limit there is no mask.
///
/// `shape` is `[queries, keys]`, and the first query stands at the key position `offset`.
pub(super) fn band_mask<'b>(
    offset: Val<'b>,
    shape: [Dim; 2],
    before: Option<i64>,
    after: Option<i64>,
) -> Option<Val<'b>> {
    let key_positions = offset.builder.positions(&shape, 1);
    let query_positions = offset.builder.positions(&shape, 0) + offset;
    let ahead = key_positions - query_positions;
    let is_late_enough = before.map(|before| ahead.at_least(Dim::from(-before)));
    let is_early_enough = after.map(|after| ahead.at_most(Dim::from(after)));
    intersection(is_late_enough, is_early_enough)
}

/// Where both masks hold. A missing one holds everywhere.
fn intersection<'b>(first: Option<Val<'b>>, second: Option<Val<'b>>) -> Option<Val<'b>> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first & second),
        _ => first.or(second),
    }
}

/// Repeats the heads of keys or values until there is one for each head of `like`.
fn repeat_heads<'b>(x: Val<'b>, like: Val<'b>) -> Val<'b> {
    let repeated = x.repeat_each(1, like.dim(1).floor_div(x.dim(1)));
    repeated.reshape(&[like.dim(0), like.dim(1), x.dim(2), x.dim(3)])
}

/// The sums of the values `v`, with the `weights` that a softmax made of the scores.
pub(super) fn weighted_values<'b>(weights: Val<'b>, v: Val<'b>) -> Val<'b> {
    weights.matmul(repeat_heads(v, weights))
}

/// How the dot products of queries and keys become the scores that go into the softmax.
pub(super) struct Scoring<'b> {
    /// See [`scale_queries`].
    pub scale: Option<f64>,
    /// The soft cap: a tanh squashes the scores to below this, unless it is zero.
    pub cap: f64,
    /// What is added to the scores.
    pub biases: Vec<Val<'b>>,
}

/// The scores after each step of a [`Scoring`].
pub(super) struct Scores<'b> {
    pub scaled: Val<'b>,
    pub capped: Val<'b>,
    pub biased: Val<'b>,
}

impl<'b> Scoring<'b> {
    /// The scores `[batch, heads, queries, keys]`, spelt out.
    pub fn scores(&self, q: Val<'b>, k: Val<'b>) -> Scores<'b> {
        let scaled = scale_queries(q, self.scale).matmul(repeat_heads(k, q).transpose());
        let capped =
            if self.cap > 0.0 { (scaled / self.cap).apply(Unary::Tanh) * self.cap } else { scaled };
        let mut biased = capped;
        for &bias in &self.biases {
            biased = biased + bias;
        }
        Scores { scaled, capped, biased }
    }

    /// The result of attention. A query that may see no key gets zeros.
    pub fn attend(&self, [q, k, v]: [Val<'b>; 3]) -> Val<'b> {
        let default_scale = q.dim(3).known().map(|width| 1.0 / (width as f64).sqrt());
        match self.scale.or(default_scale) {
            // The composite needs a constant scale, and has no soft cap.
            Some(scale) if self.cap <= 0.0 => {
                let total_bias = self.biases.iter().copied().reduce(|sum, bias| sum + bias);
                let mask = total_bias.unwrap_or_else(|| q.builder.scalar(q.dtype(), 0.0));
                let mask = mask.broadcast(&q.shape_with(3, v.dim(2)));
                Attention::new(scale, true).apply([q, k, v], Mask::added(mask))
            }
            _ => weighted_values(self.scores(q, k).biased.apply(Composite::GuardedSoftmax), v),
        }
    }
}

// The optional inputs of Attention.
const MASK: usize = 3;
const PAST_KEYS: usize = 4;
const PAST_VALUES: usize = 5;
const KEY_LENGTHS: usize = 6;

/// Gives the result, the KV cache's next keys and values, and the scores if they are wanted.
fn attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let query = n.input_with_min_rank(0, 3)?;
    let compute_type = match n.dtype("softmax_precision")? {
        Some(DType::F64) => DType::F64,
        _ => query.widened().dtype(),
    };
    let q = input_as_heads(n, 0, "q_num_heads")?;
    let k = after_cache(n.optional(PAST_KEYS), input_as_heads(n, 1, "kv_num_heads")?);
    let v = after_cache(n.optional(PAST_VALUES), input_as_heads(n, 2, "kv_num_heads")?);
    let scoring = Scoring {
        biases: mask_biases(n, [q.dim(2), k.dim(2)], compute_type)?,
        scale: n.optional_float("scale")?.map(f64::from),
        cap: n.float("softcap", 0.0)?,
    };

    let operands = [q, k, v].map(|operand| operand.cast(compute_type));
    let y = scoring.attend(operands).cast(query.dtype());

    let scores_mode = n.int("qk_matmul_output_mode", 0)?;
    let mut scores_output = None;
    if n.wants_output(3) {
        let scores = scoring.scores(operands[0], operands[1]);
        let chosen = match scores_mode {
            0 => scores.scaled,
            1 => scores.capped,
            2 => scores.biased,
            _ => scores.biased.apply(Composite::GuardedSoftmax),
        };
        scores_output = Some(chosen.cast(query.dtype()));
    }

    let y = if query.rank() == 3 { join_heads(y) } else { y };
    let mut outputs = vec![y, k, v];
    outputs.extend(scores_output);
    Ok(outputs)
}

/// The queries, keys or values with an axis of heads. If the node's queries lack that axis, all
/// three do, and `count_attribute` says how many heads there are.
fn input_as_heads<'b>(
    n: &Node<'_, 'b>,
    position: usize,
    count_attribute: &'static str,
) -> Result<Val<'b>> {
    if n.input(0)?.rank() == 3 {
        let x = n.input_with_rank(position, 3)?;
        return Ok(split_heads(x, n.count(count_attribute, None)?.into()));
    }
    // The count may be stated all the same.
    n.optional_int(count_attribute)?;
    n.input_with_rank(position, 4)
}

/// Appends new keys or values to those of the KV cache, if there is one.
fn after_cache<'b>(past: Option<Val<'b>>, new: Val<'b>) -> Val<'b> {
    match past {
        Some(past) => new.builder.concat(&[past, new], 2),
        None => new,
    }
}

/// The biases that stand for the mask input, causality, the sliding window and padded keys.
fn mask_biases<'b>(
    n: &Node<'_, 'b>,
    shape @ [query_count, key_count]: [Dim; 2],
    dtype: DType,
) -> Result<Vec<Val<'b>>> {
    let key_lengths = n.optional(KEY_LENGTHS).map(|lens| lens.cast(DType::I64).along(0, 4));
    // The queries are the last real keys, or else they follow the cache.
    let offset = match key_lengths {
        Some(lens) => lens - query_count,
        None => n.b.dim_value(n.optional(PAST_KEYS).map_or(Dim::ZERO, |past| past.dim(2))),
    };
    let mut after = window_size(n, "right_window_size")?;
    if n.flag("is_causal", false)? {
        after = Some(0);
    }
    let is_in_band = band_mask(offset, shape, window_size(n, "left_window_size")?, after);
    let is_real_key = key_lengths.map(|lens| n.b.iota(key_count).less(lens));

    let mut biases = Vec::new();
    if let Some(mask) = n.optional(MASK) {
        let bias = match mask.dtype() {
            DType::Bool => additive_mask(mask, dtype, f64::NEG_INFINITY),
            _ => mask.cast(dtype),
        };
        // A mask may be too short, and then hides the remaining keys.
        let missing = key_count - bias.last_dim();
        biases.push(bias.pad(bias.last_axis(), [Dim::ZERO, missing], f64::NEG_INFINITY));
    }
    if let Some(is_visible) = intersection(is_in_band, is_real_key) {
        biases.push(additive_mask(is_visible, dtype, f64::NEG_INFINITY));
    }
    Ok(biases)
}

/// One side of the sliding window. A negative size means no limit.
fn window_size(n: &Node<'_, '_>, name: &'static str) -> Result<Option<i64>> {
    Ok(n.optional_int(name)?.filter(|&size| size >= 0))
}

/// Attention in which subgraphs may change the scores and the probabilities.
fn flex_attention<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let q = n.input_with_rank(0, 4)?;
    let k = n.input_with_rank(1, 4)?;
    let v = n.input_with_rank(2, 4)?;
    let precision = n.dtype("softmax_precision")?.unwrap_or(q.widened().dtype());
    let scale = n.optional_float("scale")?.map(f64::from);

    let scoring = Scoring { scale, cap: 0.0, biases: Vec::new() };
    let scores = scoring.scores(q.widened(), k.widened()).scaled;
    let scores = modified_by(n, "score_mod", scores, precision)?;
    let weights = modified_by(n, "prob_mod", scores.apply(Composite::Softmax), precision)?;
    Ok(weighted_values(weights, v.widened()).cast(q.dtype()))
}

/// `x` after the subgraph in `attribute`, if there is one. The subgraph computes in `precision`.
fn modified_by<'b>(
    n: &Node<'_, 'b>,
    attribute: &'static str,
    x: Val<'b>,
    precision: DType,
) -> Result<Val<'b>> {
    let Some(graph) = n.optional_graph(attribute)? else { return Ok(x) };
    let mut outputs = n.scope.call(graph, &[x.cast(precision)])?;
    Ok(required(outputs.pop(), attribute)?.reshape(&x.shape()).cast(x.dtype()))
}

//! ONNX Runtime's Attention, QAttention and MultiHeadAttention.
//!
//! The first two project their input to queries, keys and values themselves, as in BERT. The third is
//! given them, in one of several packings. All three then split them into heads,
//! `[batch, heads, positions, width]`, extend the KV cache, and share [`attend`].

use whaam_ir::{DType, Dim, Result, Val, bail};

use super::add_optional;
use crate::import::node::Node;
use crate::ops::attention::{Scoring, additive_mask, band_mask, join_heads, split_heads};
use crate::ops::quantize::{QuantizedOperand, quantized_matmul};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Attention" 1 Exact Wide => attention(n)?;
    "QAttention" 1 Through => quantized_attention(n)?;
    "MultiHeadAttention" 1 Exact Wide => multi_head_attention(n)?;
}

/// The optional inputs that change the scores.
#[derive(Clone, Copy)]
struct Masking<'b> {
    /// Which keys are padding, in one of the forms of [`visible_keys`].
    key_mask: Option<Val<'b>>,
    /// What is added to the scores, such as a bias for relative positions.
    bias: Option<Val<'b>>,
}

/// The factor of the scores, unless the node leaves it to the default. Zero means that too.
pub(super) fn stated_scale(n: &Node<'_, '_>) -> Result<Option<f64>> {
    let scale = n.float("scale", 0.0)?;
    Ok((scale != 0.0).then_some(scale))
}

fn attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    const WEIGHTS: usize = 1;
    const BIAS: usize = 2;
    const KEY_MASK: usize = 3;
    const PAST: usize = 4;
    const SCORE_BIAS: usize = 5;
    const PAST_LENGTH: usize = 6;

    n.refuse_inputs([PAST_LENGTH])?;
    let x = n.input_with_rank(0, 3)?;
    let projected = add_optional(x.matmul(n.input(WEIGHTS)?), n.optional(BIAS));
    let masking = Masking { key_mask: n.optional(KEY_MASK), bias: n.optional(SCORE_BIAS) };
    self_attention(n, projected, n.optional(PAST), masking)
}

/// Attention whose projection is quantised.
fn quantized_attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    const WEIGHTS: usize = 1;
    const BIAS: usize = 2;
    const INPUT_SCALE: usize = 3;
    const WEIGHT_SCALE: usize = 4;
    const KEY_MASK: usize = 5;
    const INPUT_ZERO_POINT: usize = 6;
    const WEIGHT_ZERO_POINT: usize = 7;
    const PAST: usize = 8;

    n.input_with_rank(0, 3)?;
    let x = QuantizedOperand::of(n, 0, INPUT_ZERO_POINT)?;
    let weights = QuantizedOperand::of(n, WEIGHTS, WEIGHT_ZERO_POINT)?;
    let unscaled = quantized_matmul(n, x, weights)?;
    let scale = n.input(INPUT_SCALE)? * n.input(WEIGHT_SCALE)?;
    let projected = unscaled * scale + n.input(BIAS)?;
    let masking = Masking { key_mask: n.optional(KEY_MASK), bias: None };
    self_attention(n, projected, n.optional(PAST), masking)
}

/// Gives the result, and the next KV cache if it is wanted.
///
/// `projected` has the queries, keys and values side by side. The cache is one tensor, whose first
/// axis tells keys from values.
fn self_attention<'b>(
    n: &Node<'_, 'b>,
    projected: Val<'b>,
    past: Option<Val<'b>>,
    masking: Masking<'b>,
) -> Result<Vec<Val<'b>>> {
    for unsupported in ["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"] {
        n.expect_default(unsupported, 0)?;
    }
    let parts = match n.ints("qkv_hidden_sizes")?.as_deref() {
        Some(&[q_width, k_width, v_width]) => [
            projected.narrow(2, 0, q_width),
            projected.narrow(2, q_width, k_width),
            projected.narrow(2, q_width.saturating_add(k_width), v_width),
        ],
        Some(sizes) => bail!(Model, "qkv_hidden_sizes needs 3 numbers, found {sizes:?}"),
        None => projected.chunks(2),
    };
    let heads = n.count("num_heads", None)?;
    let [q, mut k, mut v] = parts.map(|part| split_heads(part, heads.into()));
    if let Some(past) = past {
        k = n.b.concat(&[past.layer(0, 0), k], 2);
        v = n.b.concat(&[past.layer(0, 1), v], 2);
    }

    let present = n.wants_output(1).then(|| n.b.concat(&[k.unsqueeze(0), v.unsqueeze(0)], 0));
    let mut outputs = vec![attend(n, [q, k, v], q.dim(2), masking)?];
    outputs.extend(present);
    Ok(outputs)
}

/// Gives the result, and the KV cache's next keys and values.
fn multi_head_attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    const KEYS: usize = 1;
    const VALUES: usize = 2;
    const BIAS: usize = 3;
    const KEY_MASK: usize = 4;
    const SCORE_BIAS: usize = 5;
    const PAST_KEYS: usize = 6;
    const PAST_VALUES: usize = 7;
    const PAST_LENGTH: usize = 8;
    const CACHE_INDIRECTION: usize = 9;

    n.refuse_inputs([PAST_LENGTH, CACHE_INDIRECTION])?;
    let query = n.input_with_min_rank(0, 3)?;
    let heads = Dim::from(n.count("num_heads", None)?);
    let key = n.optional(KEYS);

    // A packed input is `[batch, positions, heads, parts, width]`.
    let unpack = |packed: Val<'b>, part: usize| packed.layer(3, part).move_axis(2, 1);
    let as_heads = |x: Val<'b>| if x.rank() == 3 { split_heads(x, heads) } else { x };
    let [mut q, mut k, mut v] = match key {
        None => [unpack(query, 0), unpack(query, 1), unpack(query, 2)],
        Some(packed) if packed.rank() == 5 => {
            [split_heads(query, heads), unpack(packed, 0), unpack(packed, 1)]
        }
        Some(key) => [query, key, n.input(VALUES)?].map(as_heads),
    };

    // The biases of the three projections lie one after the other.
    if let Some(biases) = n.optional(BIAS) {
        let query_width = heads * q.dim(3);
        let with_bias = |x: Val<'b>, part: usize| {
            let bias = biases.narrow(0, query_width * part, heads * x.dim(3));
            x + bias.reshape(&[heads, Dim::ONE, x.dim(3)])
        };
        q = with_bias(q, 0);
        // Keys and values that come as heads are a cache, which holds its bias already.
        let are_cached = key.is_some_and(|key| key.rank() == 4);
        if !are_cached {
            k = with_bias(k, 1);
            v = with_bias(v, 2);
        }
    }

    let new_key_count = k.dim(2);
    if let Some(past) = n.optional(PAST_KEYS) {
        k = n.b.concat(&[past, k], 2);
    }
    if let Some(past) = n.optional(PAST_VALUES) {
        v = n.b.concat(&[past, v], 2);
    }
    let masking = Masking { key_mask: n.optional(KEY_MASK), bias: n.optional(SCORE_BIAS) };
    Ok(vec![attend(n, [q, k, v], new_key_count, masking)?, k, v])
}

/// The result of attention, with its heads joined. The last `new_key_count` keys stand at the
/// positions of the queries, and those before them come from the cache.
fn attend<'b>(
    n: &Node<'_, 'b>,
    [q, k, v]: [Val<'b>; 3],
    new_key_count: Dim,
    masking: Masking<'b>,
) -> Result<Val<'b>> {
    let key_count = k.dim(2);
    let padding_score = n.float("mask_filter_value", -10_000.0)?;

    let mut biases = Vec::new();
    if let Some(mask) = masking.key_mask {
        let is_visible = visible_keys(mask, q.dim(0), key_count)?;
        biases.push(additive_mask(is_visible, q.dtype(), padding_score));
    }
    let first_query = n.b.dim_value(key_count - new_key_count);
    let keys_ahead = n.flag("unidirectional", false)?.then_some(0);
    if let Some(is_causal) = band_mask(first_query, [q.dim(2), key_count], None, keys_ahead) {
        biases.push(additive_mask(is_causal, q.dtype(), f64::NEG_INFINITY));
    }
    biases.extend(masking.bias);

    let scoring = Scoring { scale: stated_scale(n)?, cap: 0.0, biases };
    Ok(join_heads(scoring.attend([q, k, v])))
}

/// Whether each key is visible, in a shape that broadcasts to `[batch, heads, queries, keys]`.
///
/// The rank of `mask` tells its form:
///
/// 1. For each example the position where its keys end, and then perhaps where they start.
/// 2. A flag for each key of each example.
/// 3. A flag for each query and key of each example.
fn visible_keys(mask: Val<'_>, batch: Dim, key_count: Dim) -> Result<Val<'_>> {
    let b = mask.builder;
    let mask = mask.cast(DType::I64);
    let positions = b.iota(key_count);
    Ok(match mask.rank() {
        1 => {
            let per_example = |first: Dim| mask.gather(0, b.iota(batch) + first).along(0, 4);
            let ends = per_example(Dim::ZERO);
            // Where there are no starts, the gather is out of range and gives zeros.
            let starts = per_example(batch);
            positions.less(ends) & positions.at_least(starts)
        }
        2 => mask.greater(0.0).unsqueeze(1).unsqueeze(1),
        3 => mask.greater(0.0).unsqueeze(1),
        _ => bail!(Unsupported, "a mask of {} is not supported", mask.ty()),
    })
}

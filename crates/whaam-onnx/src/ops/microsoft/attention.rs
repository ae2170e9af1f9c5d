//! The attention family.

use whaam_ir::{Composite, DType, Dim, Result, Val, bail, ensure};

use super::fused::plus;
use crate::import::node::Node;
use crate::ops::attention::{
    Scoring, additive_mask, band_mask, join_heads, split_heads, weighted_values,
};
use crate::ops::quantize::{QuantizedOperand, quantized_matmul};
use crate::ops::rotary::{apply_rotary, rotary_rows};

operators! { n:
    "Attention" 1 Exact Wide => {
        n.refuse_inputs(6..7)?;
        let projected = plus(n.shaped::<3>(0)?.0.matmul(n.input(1)?), n.optional(2));
        self_attention(n, projected, [3, 4, 5].map(|position| n.optional(position)))?
    };
    "QAttention" 1 Through => {
        n.input_with_rank(0, 3)?;
        let sum = quantized_matmul(n, QuantizedOperand::of(n, 0, 6)?, QuantizedOperand::of(n, 1, 7)?)?;
        self_attention(n, sum * (n.input(3)? * n.input(4)?) + n.input(2)?, [n.optional(5), n.optional(8), None])?
    };
    "MultiHeadAttention" 1 Exact Wide => multi_head(n)?;
    "GroupQueryAttention" 1 Exact Wide => group_query(n)?;
    "RotaryEmbedding" 1 Exact Wide => rotary(n)?;
}

fn scale(n: &Node<'_, '_>) -> Result<Option<f64>> {
    Ok(Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0))
}

/// A mask is a flag for each key, or for each example where its keys end and perhaps where they start.
fn open_keys<'b>(n: &Node<'_, 'b>, mask: Val<'b>, batch: Dim, keys: Dim) -> Result<Val<'b>> {
    let (mask, positions) = (mask.cast(DType::I64), n.b.iota(keys));
    Ok(match mask.rank() {
        1 => {
            // Where there are no starts, the gather gives zeros.
            let [ends, starts] =
                [Dim::ZERO, batch].map(|first| mask.gather(0, n.b.iota(batch) + first).along(0, 4));
            positions.less(ends) & positions.at_least(starts)
        }
        2 => mask.greater(0.0).unsqueeze(1).unsqueeze(1),
        3 => mask.greater(0.0).unsqueeze(1),
        _ => bail!(Unsupported, "a mask of {} is not supported", mask.ty()),
    })
}

/// The last `new` keys stand at the queries' own positions.
fn attend<'b>(
    n: &Node<'_, 'b>,
    operands @ [q, k, _]: [Val<'b>; 3],
    new: Dim,
    mask: Option<Val<'b>>,
    bias: Option<Val<'b>>,
) -> Result<Val<'b>> {
    let (filter, shape) = (n.float("mask_filter_value", -10_000.0)?, [q.dim(2), k.dim(2)]);
    let mask = mask
        .map(|mask| open_keys(n, mask, q.dim(0), shape[1]))
        .transpose()?
        .map(|is_open| additive_mask(is_open, q.dtype(), filter));
    let causal = band_mask(
        n.b.dim_value(shape[1] - new),
        shape,
        None,
        n.flag("unidirectional", false)?.then_some(0),
    );
    let biases =
        [mask, causal.map(|is_open| additive_mask(is_open, q.dtype(), f64::NEG_INFINITY)), bias]
            .into_iter()
            .flatten()
            .collect();
    Ok(join_heads(Scoring { scale: scale(n)?, cap: 0.0, biases }.attend(operands)))
}

fn self_attention<'b>(
    n: &Node<'_, 'b>,
    projected: Val<'b>,
    [mask, past, bias]: [Option<Val<'b>>; 3],
) -> Result<Vec<Val<'b>>> {
    ["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"]
        .into_iter()
        .try_for_each(|name| n.expect_default(name, 0))?;
    let parts = match n.ints("qkv_hidden_sizes")?.as_deref() {
        Some(&[q, k, v]) => [(0, q), (q, k), (q.saturating_add(k), v)]
            .map(|(start, len)| projected.narrow(2, start, len)),
        _ => projected.chunks(2),
    };
    let heads = n.count("num_heads", None)?;
    let [q, k, v] = parts.map(|part| split_heads(part, heads.into()));
    let [k, v] = [(0, k), (1, v)]
        .map(|(side, new)| past.map_or(new, |past| n.b.concat(&[past.layer(0, side), new], 2)));
    let present = n.wants_output(1).then(|| n.b.concat(&[k.unsqueeze(0), v.unsqueeze(0)], 0));
    Ok([attend(n, [q, k, v], q.dim(2), mask, bias)?].into_iter().chain(present).collect())
}

fn multi_head<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.refuse_inputs(8..10)?;
    let (query, heads) = (n.input_with_min_rank(0, 3)?, Dim::from(n.count("num_heads", None)?));
    let packed = |x: Val<'b>, part: usize| x.layer(3, part).move_axis(2, 1);
    let mut parts = match n.optional(1) {
        None => [0, 1, 2].map(|part| packed(query, part)),
        Some(both) if both.rank() == 5 => {
            [split_heads(query, heads), packed(both, 0), packed(both, 1)]
        }
        Some(key) => {
            [query, key, n.input(2)?].map(|x| if x.rank() == 3 { split_heads(x, heads) } else { x })
        }
    };
    if let Some(bias) = n.optional(3) {
        // Keys and values that come as heads are a cache, which holds its bias already.
        let (count, width) = (
            if n.optional(1).is_some_and(|key| key.rank() == 4) { 1 } else { 3 },
            heads * parts[0].dim(3),
        );
        for (at, part) in parts.iter_mut().enumerate().take(count) {
            *part = *part
                + bias.narrow(0, width * at, heads * part.dim(3)).reshape(&[
                    heads,
                    Dim::ONE,
                    part.dim(3),
                ]);
        }
    }
    let [k, v] = [1, 2].map(|side| {
        n.optional(5 + side).map_or(parts[side], |past| n.b.concat(&[past, parts[side]], 2))
    });
    Ok(vec![attend(n, [parts[0], k, v], parts[1].dim(2), n.optional(4), n.optional(5))?, k, v])
}

/// Each example's cache has its own length, after which the new keys are written.
fn group_query<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.refuse_inputs(12..n.inputs.len())?;
    let (query, [batch, steps, _]) = n.shaped(0)?;
    let (heads, shared) = (n.count("num_heads", None)?, n.count("kv_num_heads", None)?);
    let [mut q, mut k, v] = match n.optional(1) {
        Some(key) => [(query, heads), (key, shared), (n.input(2)?, shared)]
            .map(|(x, count)| split_heads(x, count.into())),
        None => [(0, heads), (heads, shared), (heads + shared, shared)].map(|(first, count)| {
            split_heads(query, (heads + 2 * shared).into()).narrow(1, first, count)
        }),
    };
    let (total, lens) = (n.dim(6)?, n.integers(5)?.reshape(&[batch, Dim::ONE]) + 1.0);
    let before = n.b.dim_value(total).greater(steps).select(lens - steps, 0.0);
    let is_interleaved = n.flag("rotary_interleaved", false)?;
    if n.flag("do_rotary", false)? {
        let positions = n.optional(9).unwrap_or_else(|| before + n.b.iota(steps));
        let tables = [n.input(7)?, n.input(8)?].map(|table| rotary_rows(table, positions));
        [q, k] = [q, k].map(|x| apply_rotary(x, tables, is_interleaved));
    }
    let [k, v] = [(3, k), (4, v)].map(|(position, new)| {
        let (whole, stored) = n
            .optional(position)
            .map_or((new, Dim::ZERO), |past| (n.b.concat(&[past, new], 2), past.dim(2)));
        let (shape, before) = ([batch, shared.into(), total.maximum(stored)], before.unsqueeze(2));
        let slots = n.b.iota(shape[2]);
        let whaam_ir::FlatIndex { rows, indices: flat } = whole.indexed_by(
            &[
                n.b.positions(&shape, 0),
                n.b.positions(&shape, 1),
                slots.less(before).select(slots, slots - before + stored),
            ],
            &shape,
        );
        rows.gather(0, slots.less(before + steps).select(flat, -1.0))
    });
    let (shape, window) =
        ([steps, k.dim(2)], Some(n.int("local_window_size", -1)?).filter(|&size| size > 0));
    let is_open = band_mask(before.along(0, 4), shape, window.map(|size| size - 1), Some(0))
        .into_iter()
        .fold(n.b.iota(shape[1]).less(lens.along(0, 4)), |a, b| a & b);
    let bias = n.optional(10).map(|bias| bias.pad(3, [Dim::ZERO, shape[1] - bias.dim(3)], 0.0));
    let biases =
        [additive_mask(is_open, q.dtype(), f64::NEG_INFINITY)].into_iter().chain(bias).collect();
    let scoring = Scoring { scale: scale(n)?, cap: n.float("softcap", 0.0)?, biases };
    let smooths = n.int("smooth_softmax", -1)? == 1;
    let y = match n
        .optional(11)
        .map(|sinks| sinks.along(1, 4))
        .or(smooths.then(|| n.b.scalar(q.dtype(), 0.0)))
    {
        // A sink is one more score, which has no value.
        Some(sinks) => {
            let scores = scoring.scores(q, k).biased;
            weighted_values(
                n.b.concat(&[scores, sinks.broadcast(&scores.shape_with(3, 1))], 3)
                    .apply(Composite::Softmax)
                    .narrow(3, 0, shape[1]),
                v,
            )
        }
        None => scoring.attend([q, k, v]),
    };
    Ok(vec![join_heads(y), k, v])
}

fn rotary<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.expect_default("is_packed_batching", 0)?;
    ensure!(n.float("scale", 1.0)? == 1.0, Unsupported, "a scale other than 1 is not supported");
    let (given, positions, (_, [_, half])) =
        (n.input_with_min_rank(0, 3)?, n.integers(1)?, n.shaped(2)?);
    let stated = |name| n.int(name, 0).map(|value| (value > 0).then(|| Dim::from(value)));
    let (heads, pairs) = (
        stated("num_heads")?.unwrap_or(given.dim(2).floor_div(half * 2)),
        stated("rotary_embedding_dim")?.map_or(half, |width| width.floor_div(2.into())),
    );
    let x = if given.rank() == 3 { split_heads(given, heads) } else { given };
    // One number is the first position of every example.
    let positions = if positions.rank() < 2 {
        (positions.reshape(&[]) + n.b.iota(x.dim(2))).unsqueeze(0)
    } else {
        positions
    };
    let y = apply_rotary(
        x,
        [n.input(2)?, n.input(3)?].map(|table| rotary_rows(table, positions).narrow(2, 0, pairs)),
        n.flag("interleaved", false)?,
    );
    Ok(if given.rank() == 3 { join_heads(y) } else { y })
}

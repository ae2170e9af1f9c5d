//! Patterns for attention.
//!
//! Exporters write it as `Softmax(scale * q · kᵀ + mask) · v`, with the scale in any of several
//! places and the mask added or selected. As one composite it has kernels that never store the
//! scores, whose size is the square of the sequence's length.

use whaam_ir::{Attention, Binary, Composite, DType, Dim, Op, Reduction, Val};

use super::Site;
use super::matching::{Scaled, both_orders, broadcast_source, split_factor};

/// A masked score that is filled with this much or less has no weight beside any that is not.
const LARGEST_FILL: f64 = -1e9;

/// The operands of `scale * queries · transposed_keys`.
struct Scores<'b> {
    scale: f64,
    queries: Val<'b>,
    transposed_keys: Val<'b>,
}

/// The operands of `scores + mask`.
struct MaskedScores<'b> {
    scores: Scores<'b>,
    mask: Val<'b>,
}

/// The pattern `recognize-attention`, which starts at the matmul with the values.
pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::MatMul(None) = site.op else { return None };
    let &[weights, values] = site.inputs else { return None };
    if values.dtype() != DType::F32 || !matches!(values.rank(), 3 | 4) {
        return None;
    }
    let (softmax, softmax_inputs) = site.sole_definition(weights)?;
    let guarded = match softmax {
        Op::Composite(Composite::Softmax) => false,
        Op::Composite(Composite::GuardedSoftmax) => true,
        _ => return None,
    };
    let MaskedScores { scores, mask } = match_masked_scores(site, softmax_inputs[0])?;

    // The composite takes `[batch, heads, positions, width]`. With three axes there is one head.
    let operands = [scores.queries, scores.transposed_keys.transpose(), values, mask]
        .map(|operand| if operand.rank() == 3 { operand.unsqueeze(1) } else { operand });
    let attention = Attention { scale: scores.scale.into(), guarded };
    let result = site.builder.op(Composite::Attention(attention), &operands);
    Some(if values.rank() == 3 { result.squeeze(&[1]) } else { result })
}

/// Reads the softmax's input as scores plus a mask.
fn match_masked_scores<'b>(site: &Site<'_, 'b>, logits: Val<'b>) -> Option<MaskedScores<'b>> {
    if let Some(scores) = match_scores(site, logits) {
        return Some(MaskedScores { scores, mask: logits.zeros_like() });
    }

    let (op, operands) = site.sole_definition(logits)?;
    match (op, &operands[..]) {
        (Op::Binary(Binary::Add), &[left, right]) => {
            both_orders([left, right]).into_iter().find_map(|[term, mask]| {
                Some(MaskedScores { scores: match_scores(site, term)?, mask })
            })
        }
        (Op::Select, &[condition, if_true, if_false]) => {
            let condition = broadcast_source(condition).unwrap_or(condition);
            if let Some(fill) = as_fill(if_false) {
                fill_as_mask(match_scores(site, if_true)?, condition, fill, logits)
            } else {
                let fill = as_fill(if_true)?;
                fill_as_mask(match_scores(site, if_false)?, !condition, fill, logits)
            }
        }
        _ => None,
    }
}

fn as_fill(value: Val<'_>) -> Option<f64> {
    value.as_number().filter(|&number| number <= LARGEST_FILL)
}

/// Rewrites `logits = Select(is_kept, scores, fill)` with a mask that is added.
fn fill_as_mask<'b>(
    mut scores: Scores<'b>,
    is_kept: Val<'b>,
    fill: f64,
    logits: Val<'b>,
) -> Option<MaskedScores<'b>> {
    let key_axis = is_kept.rank().checked_sub(1)?;
    let sees_a_key = is_kept.cast(DType::F32).reduce(Reduction::Max, &[key_axis]).greater(0.0);
    let zero = logits.builder.scalar(DType::F32, 0.0);
    let mask = is_kept.select(zero, fill).broadcast(&logits.shape());

    // In a row that is filled throughout, no score depended on the query or passed a gradient to
    // it. With an added mask they would, unless that query is zero.
    scores.queries = sees_a_key.select(scores.queries, 0.0);
    Some(MaskedScores { scores, mask })
}

/// Reads `value` as a matmul, with any numbers that multiply it or its operands.
fn match_scores<'b>(site: &Site<'_, 'b>, value: Val<'b>) -> Option<Scores<'b>> {
    let matmul = split_all_factors(value);
    let (Op::MatMul(None), operands) = site.sole_definition(matmul.value)? else { return None };
    let &[left, right] = &operands[..] else { return None };

    let queries = split_all_factors(left);
    let keys = split_all_factors(right);
    if queries.value.rank() != keys.value.rank() {
        return None;
    }
    Some(Scores {
        scale: matmul.factor * queries.factor * keys.factor,
        queries: queries.value,
        transposed_keys: keys.value,
    })
}

/// Takes off all multiplications and divisions by numbers that are finite and not zero.
fn split_all_factors(value: Val<'_>) -> Scaled<'_> {
    let outer = split_factor(value);
    if outer.value == value || !outer.factor.is_normal() {
        return Scaled { factor: 1.0, value };
    }
    let inner = split_all_factors(outer.value);
    Scaled { factor: outer.factor * inner.factor, value: inner.value }
}

/// The pattern `share-heads`, for grouped-query attention.
///
/// Exporters copy each head of keys and values once for each query head in its group. The composite
/// can take the fewer heads as they are.
pub(super) fn share_heads<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Composite(Composite::Attention(_)) = site.op else { return None };
    let &[queries, keys, values, mask] = site.inputs else { return None };

    let keys = heads_before_repetition(keys)?;
    let values = heads_before_repetition(values)?;
    if keys.dim(1) != values.dim(1) || site.reads_extra_outputs {
        return None;
    }
    Some(site.builder.op(site.op.clone(), &[queries, keys, values, mask]))
}

/// The heads that `repeated` holds several times in a row, by way of a broadcast and a reshape.
fn heads_before_repetition(repeated: Val<'_>) -> Option<Val<'_>> {
    let (Op::Reshape(_), operands) = repeated.definition()? else { return None };
    let grouped = operands[0];
    let source = broadcast_source(grouped)?;

    let [batch, heads, group, positions, width] = grouped.shape()[..] else { return None };
    if repeated.shape() != [batch, heads * group, positions, width]
        || source.shape() != [batch, heads, Dim::ONE, positions, width]
    {
        return None;
    }
    Some(source.squeeze(&[2]))
}

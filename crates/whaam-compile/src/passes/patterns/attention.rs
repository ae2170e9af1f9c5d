//! Patterns for attention.
//!
//! Exporters write it as `Softmax(scale * q · kᵀ + mask) · v`, with the scale in any of several
//! places, and one or more masks added or selected. Dropout may follow the softmax. As one composite it
//! has kernels that never store the scores, whose size is the square of the sequence's length.

use whaam_ir::mask::Mask;
use whaam_ir::{Attention, Binary, Composite, DType, Dim, Op, Val};

use super::Site;
use super::dropout::match_dropout;
use super::matching::{Scaled, both_orders, broadcast_source, split_factor};

/// The most ops between the matmul and the softmax. It keeps the search short on other graphs.
const MOST_MASKING_OPS: usize = 8;

/// The parts of `Select(is_kept, scale * queries · keysᵀ, 0) + bias`.
struct Scores<'b> {
    scale: f64,
    queries: Val<'b>,
    keys: Val<'b>,
    bias: Option<Val<'b>>,
    is_kept: Option<Val<'b>>,
}

impl<'b> Scores<'b> {
    fn plus(self, term: Val<'b>) -> Self {
        Self { bias: Some(self.bias.map_or(term, |bias| bias + term)), ..self }
    }

    fn times(self, factor: f64) -> Self {
        Self { scale: self.scale * factor, bias: self.bias.map(|bias| bias * factor), ..self }
    }

    /// These scores where `is_kept` holds, and elsewhere `fill`.
    fn filled(self, is_kept: Val<'b>, fill: Val<'b>) -> Self {
        let bias = self.bias.unwrap_or_else(|| fill.builder.scalar(DType::F32, 0.0));
        Self {
            bias: Some(is_kept.select(bias, fill)),
            is_kept: Some(self.is_kept.map_or(is_kept, |earlier| earlier & is_kept)),
            ..self
        }
    }
}

/// The pattern `recognize-attention`, which starts at the matmul with the values.
pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::MatMul(None) = site.op else { return None };
    let &[weights, values] = site.inputs else { return None };
    if values.dtype() != DType::F32 || !matches!(values.rank(), 3 | 4) {
        return None;
    }
    let dropped = match_dropout(site, weights);
    let (softmax, softmax_inputs) = match &dropped {
        Some(dropped) => dropped.input.definition()?,
        None => site.sole_definition(weights)?,
    };
    let guarded = match softmax {
        Op::Composite(Composite::Softmax) => false,
        Op::Composite(Composite::GuardedSoftmax) => true,
        _ => return None,
    };
    let logits = softmax_inputs[0];
    let scores = match_scores(site, logits, MOST_MASKING_OPS)?;

    // The composite takes `[batch, heads, positions, width]`. With three axes there is one head.
    let as_heads = |x: Val<'b>| if x.rank() == 3 { x.unsqueeze(1) } else { x };
    let operands = [scores.queries, scores.keys, values].map(as_heads);
    let mask = Mask {
        keep: scores.is_kept.map(|is_kept| is_kept.cast(DType::F32)),
        ..Mask::added(scores.bias.unwrap_or_else(|| logits.zeros_like()))
    };
    let mask = mask.map(|operand| operand.broadcast(&logits.shape()));
    let mask = Mask { dropout: dropped.map(|dropped| dropped.operands), ..mask }.map(as_heads);
    let result = Attention::new(scores.scale, guarded).apply(operands, mask);
    Some(if values.rank() == 3 { result.squeeze(&[1]) } else { result })
}

/// Reads `value` as a matmul that at most `op_limit` ops have scaled and masked.
fn match_scores<'b>(site: &Site<'_, 'b>, value: Val<'b>, op_limit: usize) -> Option<Scores<'b>> {
    let (op, operands) = site.sole_definition(value)?;
    let match_operand = |operand| match_scores(site, operand, op_limit.checked_sub(1)?);
    let unbroadcast = |operand| broadcast_source(operand).unwrap_or(operand);

    match (op, &operands[..]) {
        (Op::MatMul(None), &[left, right]) if left.rank() == right.rank() => {
            let queries = split_all_factors(left);
            let keys = split_all_factors(right);
            Some(Scores {
                scale: queries.factor * keys.factor,
                queries: queries.value,
                keys: keys.value.transpose(),
                bias: None,
                is_kept: None,
            })
        }
        (Op::Binary(Binary::Mul | Binary::Div), _) => {
            let scaled = split_all_factors(value);
            if scaled.value == value {
                return None;
            }
            Some(match_operand(scaled.value)?.times(scaled.factor))
        }
        (Op::Binary(Binary::Add), &[left, right]) => both_orders([left, right])
            .into_iter()
            .find_map(|[scores, term]| Some(match_operand(scores)?.plus(unbroadcast(term)))),
        (Op::Select, &[condition, if_true, if_false]) => {
            let condition = unbroadcast(condition);
            if let Some(scores) = match_operand(if_true) {
                return Some(scores.filled(condition, unbroadcast(if_false)));
            }
            Some(match_operand(if_false)?.filled(!condition, unbroadcast(if_true)))
        }
        // Only binding will tell whether the mask's sizes equal those of the scores.
        (Op::Broadcast(shape), &[scores]) if scores.rank() == shape.len() => {
            let scores = match_operand(scores)?;
            let [.., query_count, key_count] = shape[..] else { return None };
            let batch_shape = &shape[..shape.len() - 2];
            let width = scores.queries.last_dim();
            Some(Scores {
                queries: scores.queries.broadcast(&[batch_shape, &[query_count, width]].concat()),
                keys: scores.keys.broadcast(&[batch_shape, &[key_count, width]].concat()),
                ..scores
            })
        }
        _ => None,
    }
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
    let Op::Composite(Composite::Attention(form)) = site.op else { return None };
    let &[queries, keys, values, ..] = site.inputs else { return None };

    let keys = heads_before_repetition(keys)?;
    let values = heads_before_repetition(values)?;
    if keys.dim(1) != values.dim(1) || site.reads_extra_outputs {
        return None;
    }
    Some(form.apply([queries, keys, values], form.mask(site.inputs)))
}

/// The heads that `repeated` holds several times in a row, by way of a broadcast and a reshape.
fn heads_before_repetition(repeated: Val<'_>) -> Option<Val<'_>> {
    // A mask with other symbols for its sizes leaves a broadcast to those.
    if let Some(source) = broadcast_source(repeated)
        && source.rank() == repeated.rank()
        && source.dim(1) == repeated.dim(1)
    {
        let heads = heads_before_repetition(source)?;
        return Some(heads.broadcast(&repeated.shape_with(1, heads.dim(1))));
    }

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

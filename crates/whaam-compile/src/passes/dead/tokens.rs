//! The pass `dead-tokens`, which lets matmuls skip padded tokens where it can prove that no output
//! depends on them.
//!
//! In an encoder, a padded token's hidden state reaches the output only through attention, whose
//! mask rules it out. So a token is *live* only if some query may attend to it, if a slice takes
//! it, or if a pooling mask counts it. Which tokens those are is computed in each run:
//!
//! ```text
//! MatMul(x, w)  ->  LiveMatMul(x, w, is_live[batch, tokens, 1])
//! ```
//!
//! The other tokens get rows of zeros, and so other values downstream. Those must stay finite,
//! because a NaN would survive being multiplied by an attention weight of zero.

use std::collections::HashMap;

use whaam_ir::mask::{KEY_AXIS, Mask, QUERY_AXIS, row_for_each_query};
use whaam_ir::{
    Attention, Binary, Builder, Composite, DType, Dim, Graph, Node, Op, Reduction, Result, Span,
    Tensor, Unary, Val, ValueId,
};

use super::input_axes;
use crate::analysis::ValueTable;

/// Beyond this many reasons, a value counts as needed whole.
const MOST_REASONS: usize = 4;

/// A layer norm with less epsilon may divide a row of zeros by zero.
const SMALLEST_SAFE_EPSILON: f64 = 1e-20;

/// Why some tokens are needed.
#[derive(Clone, Copy, PartialEq)]
enum Reason {
    /// They are keys that this attention mask does not rule out.
    Attended { bias: ValueId, boundaries: Option<ValueId> },
    /// They are not zero in this pooling mask of shape `[batch, tokens, 1]`.
    Counted { mask: ValueId },
    /// A slice takes them.
    Taken { start: Dim, len: Dim },
}

impl Reason {
    /// The masks that tell whether it holds.
    fn masks(&self) -> Vec<ValueId> {
        match *self {
            Self::Attended { bias, boundaries } => {
                Mask { boundaries, ..Mask::added(bias) }.operands()
            }
            Self::Counted { mask } => vec![mask],
            Self::Taken { .. } => Vec::new(),
        }
    }
}

/// What the readers need of a value whose first axis is the batch.
#[derive(Clone, PartialEq)]
enum Demand {
    Nothing,
    /// The positions along `axis` for which at least one of the reasons holds.
    Tokens {
        axis: usize,
        reasons: Vec<Reason>,
    },
    All,
}

impl Demand {
    fn tokens(axis: usize, reason: Reason) -> Self {
        Self::Tokens { axis, reasons: vec![reason] }
    }

    fn add(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Nothing, other) => *self = other,
            (Self::Tokens { axis, reasons }, Self::Tokens { axis: other_axis, reasons: more })
                if *axis == other_axis && reasons.len() < MOST_REASONS =>
            {
                for reason in more {
                    if !reasons.contains(&reason) {
                        reasons.push(reason);
                    }
                }
            }
            _ => *self = Self::All,
        }
    }
}

pub(crate) fn dead_tokens(graph: Graph) -> Result<Graph> {
    let matmuls = find_skipping_matmuls(&graph);
    // Moving the masks ahead could put a size before the node that measures it.
    if matmuls.is_empty() || graph.measures() {
        return Ok(graph);
    }

    // A matmul may come before the mask that it now needs. So the masks, and all that they depend
    // on, are computed first and in full.
    let mut feeds_a_mask = ValueTable::new(&graph, false);
    for mask in matmuls.values().flatten().flat_map(Reason::masks) {
        feeds_a_mask[mask] = true;
    }
    for node in graph.nodes().iter().rev() {
        if feeds_a_mask.any(&node.outputs) {
            feeds_a_mask.set_all(&node.inputs, true);
        }
    }
    let runs_early = |node: &Node| feeds_a_mask.any(&node.outputs);
    let (early, late): (Vec<_>, Vec<_>) = graph.nodes().iter().partition(|node| runs_early(node));

    let builder = Builder::default();
    let mut new_values: HashMap<_, _> =
        graph.inputs.iter().copied().zip(builder.inputs_like(&graph)).collect();
    for node in early.into_iter().chain(late) {
        builder.set_origin(node.origin.clone());
        let inputs: Vec<_> = node.inputs.iter().map(|input| new_values[input]).collect();
        let outputs = match matmuls.get(&node.outputs[0]) {
            Some(reasons) if !runs_early(node) => {
                vec![live_matmul(&builder, inputs, reasons, &new_values)]
            }
            _ => builder.copy(node, &inputs),
        };
        builder.check()?;
        new_values.extend(node.outputs.iter().copied().zip(outputs));
    }

    let outputs: Vec<_> = graph.outputs.iter().map(|output| new_values[output]).collect();
    builder.finish(&outputs)
}

/// The matmuls that can skip tokens, by their result, with the reasons that make a token live.
fn find_skipping_matmuls(graph: &Graph) -> HashMap<ValueId, Vec<Reason>> {
    let mut matmuls = HashMap::new();
    let mut demands = ValueTable::new(graph, Demand::Nothing);
    demands.set_all(&graph.outputs, Demand::All);

    for node in graph.nodes().iter().rev() {
        for (&input, demand) in node.inputs.iter().zip(input_demands(graph, node, &demands)) {
            demands[input].add(demand);
        }

        // Without a mask the live tokens are fixed, which is a case for `dead-rows`.
        if is_linear_layer(graph, node)
            && let Demand::Tokens { axis: 1, reasons } = &demands[node.outputs[0]]
            && reasons.iter().any(|reason| !reason.masks().is_empty())
        {
            matmuls.insert(node.outputs[0], reasons.clone());
        }
    }
    matmuls
}

/// Whether `node` multiplies float32 `[batch, tokens, width]` by one matrix.
fn is_linear_layer(graph: &Graph, node: &Node) -> bool {
    let Op::MatMul(None) = node.op else { return false };
    let [_, weight] = node.inputs[..] else { return false };
    let result = graph.ty(node.outputs[0]);
    result.rank() == 3 && result.dtype == DType::F32 && graph.ty(weight).rank() == 2
}

/// What `node` needs of each input, given what is needed of its outputs.
fn input_demands(graph: &Graph, node: &Node, demands: &ValueTable<Demand>) -> Vec<Demand> {
    let mut needs = vec![Demand::All; node.inputs.len()];
    if node.outputs[1..].iter().any(|&output| demands[output] != Demand::Nothing) {
        return needs;
    }

    // A node that works token by token passes the demand on, to the inputs that still have the
    // batch as their first axis.
    if let Demand::Tokens { axis, reasons } = &demands[node.outputs[0]]
        && keeps_values_finite(graph, node)
        && let Some(token_axes) = input_axes(graph, node, *axis)
        && let Some(batch_axes) = input_axes(graph, node, 0)
    {
        for (position, need) in needs.iter_mut().enumerate() {
            if let Some(axis) = token_axes[position]
                && batch_axes[position] == Some(0)
            {
                *need = Demand::Tokens { axis, reasons: reasons.clone() };
            }
        }
    }

    // Three kinds of node ignore some tokens, and so start a demand.
    match (&node.op, &node.inputs[..]) {
        (Op::Composite(Composite::Attention(form)), inputs)
            if !form.has_coordinates && constant(graph, form.mask(inputs).bias).is_none() =>
        {
            let mask = form.mask(inputs).map(|operand| unbroadcast(graph, operand));
            let attended = Reason::Attended { bias: mask.bias, boundaries: mask.boundaries };
            // Keys and values are `[batch, heads, tokens, width]`, and the mask follows them.
            needs[1..3].fill(Demand::tokens(2, attended));
            needs[3..].fill(Demand::All);
        }
        (&Op::Slice(Span { axis: axis @ 1.., start, len, step: 1 }), _)
            if needs[0] == Demand::All =>
        {
            needs[0] = Demand::tokens(axis, Reason::Taken { start, len });
        }
        (Op::Binary(Binary::Mul), &[left, right]) => {
            if let Some(mask) = pooling_mask(graph, left) {
                needs = vec![Demand::All, Demand::tokens(1, Reason::Counted { mask })];
            } else if let Some(mask) = pooling_mask(graph, right) {
                needs = vec![Demand::tokens(1, Reason::Counted { mask }), Demand::All];
            }
        }
        _ => {}
    }
    needs
}

/// Whether the node gives finite results for the made-up values of a skipped token.
fn keeps_values_finite(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Binary(Binary::Div) => constant(graph, node.inputs[1]).is_some(),
        Op::Binary(function) => {
            matches!(function, Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max)
        }
        Op::Unary(function) => {
            matches!(function, Unary::Neg | Unary::Abs | Unary::Tanh | Unary::Erf)
        }
        Op::Composite(Composite::LayerNorm { epsilon, .. }) => epsilon.0 >= SMALLEST_SAFE_EPSILON,
        Op::Reduce(..) => false,
        _ => true,
    }
}

/// The mask that `factor` repeats, if it has one element for each token and is cast from integers
/// or truth values. A mask of floats could be learnt, and its gradient would need every token.
fn pooling_mask(graph: &Graph, factor: ValueId) -> Option<ValueId> {
    let &[batch, tokens, _width] = &graph.ty(factor).shape[..] else { return None };
    let mask = unbroadcast(graph, factor);
    let producer = graph.producer(mask)?;
    let is_discrete =
        matches!(producer.op, Op::Cast(_)) && !graph.ty(producer.inputs[0]).dtype.is_float();
    (is_discrete && graph.ty(mask).shape == [batch, tokens, Dim::ONE]).then_some(mask)
}

/// What `value` is a broadcast of, or else itself.
fn unbroadcast(graph: &Graph, value: ValueId) -> ValueId {
    match graph.producer(value) {
        Some(Node { op: Op::Broadcast(_), inputs, .. }) => inputs[0],
        _ => value,
    }
}

/// The constant that `value` is, or is a broadcast of.
fn constant(graph: &Graph, value: ValueId) -> Option<&Tensor> {
    match &graph.producer(unbroadcast(graph, value))?.op {
        Op::Const(tensor) => Some(tensor),
        _ => None,
    }
}

/// The matmul of `operands` for the tokens that one of `reasons` needs.
fn live_matmul<'b>(
    builder: &'b Builder,
    mut operands: Vec<Val<'b>>,
    reasons: &[Reason],
    new_values: &HashMap<ValueId, Val<'b>>,
) -> Val<'b> {
    let tokens = operands[0].dim(1);
    let flag_shape = [operands[0].dim(0), tokens, Dim::ONE];
    let flags = reasons
        .iter()
        .map(|&reason| is_live(builder, reason, tokens, new_values).broadcast(&flag_shape));
    operands.extend(flags.reduce(|any, flag| any | flag));
    builder.op(Composite::LiveMatMul, &operands)
}

/// Whether `reason` holds for each token, in a shape that broadcasts to `[batch, tokens, 1]`.
fn is_live<'b>(
    builder: &'b Builder,
    reason: Reason,
    tokens: Dim,
    new_values: &HashMap<ValueId, Val<'b>>,
) -> Val<'b> {
    match reason {
        Reason::Attended { bias, boundaries } => {
            is_attended(new_values[&bias], boundaries.map(|boundaries| new_values[&boundaries]))
        }
        Reason::Counted { mask } => !new_values[&mask].equal(0.0),
        Reason::Taken { start, len } => {
            let positions = builder.positions(&[tokens, Dim::ONE], 0);
            !positions.less(start) & positions.less(start + len)
        }
    }
}

/// Whether some query may give weight to each key, under a mask with these operands.
fn is_attended<'b>(bias: Val<'b>, boundaries: Option<Val<'b>>) -> Val<'b> {
    let builder = bias.builder;
    // The operands broadcast against the scores, which are `[batch, heads, queries, keys]`.
    let with_all_axes = |x: Val<'b>| x.reshape(&[vec![Dim::ONE; 4 - x.rank()], x.shape()].concat());
    let bias = with_all_axes(bias);

    // Softmax sees only differences within a row. If a query has all keys masked, it attends to all
    // of them.
    let row_largest = match boundaries {
        None => bias.reduce(Reduction::Max, &[KEY_AXIS]),
        // Here any lower bound is safe. Padding leaves the first key or the last, so those give one.
        Some(boundaries) => {
            let ends = builder.iota(2) * (bias.dim(KEY_AXIS) - 1);
            let rows =
                row_for_each_query(bias.gather(KEY_AXIS, ends), with_all_axes(boundaries), ends);
            -(-rows.reduce(Reduction::Max, &[KEY_AXIS])).reduce(Reduction::Max, &[QUERY_AXIS])
        }
    };
    let is_visible = !(bias - row_largest).less(-Attention::RULED_OUT);
    let is_seen = is_visible.cast(DType::F32).reduce(Reduction::Max, &[1, 2]).greater(0.0);
    is_seen.reshape(&[is_seen.dim(0), is_seen.dim(KEY_AXIS), Dim::ONE])
}

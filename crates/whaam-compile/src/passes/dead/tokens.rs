//! Lets products skip padded tokens, where it can be proved that no output depends on them.
//!
//! A token is live if some query may attend to it, if a slice takes it, or if a pooling mask counts
//! it. Which tokens those are is computed in each run. The others get other, finite values.

use std::collections::HashMap;

use whaam_ir::{
    Attention, Binary, Builder, Composite, DType, Dim, Graph, Node, Op, Reduction, Result, Span,
    Unary, Val, ValueId,
};

use super::follow;

/// Beyond this many reasons, a value counts as needed whole.
const MOST_REASONS: usize = 4;

/// Why some tokens are needed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reason {
    /// They are keys that this attention mask does not rule out.
    Attended(ValueId),
    /// They are not zero in this factor `[batch, tokens, 1]`.
    Counted(ValueId),
    /// They are this many from this position on.
    Taken(Dim, Dim),
}

/// What is needed of a value whose first axis is the batch.
#[derive(Clone, PartialEq)]
enum Demand {
    Nothing,
    Tokens { axis: usize, reasons: Vec<Reason> },
    All,
}

impl Demand {
    fn of(axis: usize, reason: Reason) -> Self {
        Self::Tokens { axis, reasons: vec![reason] }
    }

    fn add(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Nothing, other) => *self = other,
            (Self::Tokens { axis, reasons }, Self::Tokens { axis: other, reasons: more })
                if *axis == other && reasons.len() < MOST_REASONS =>
            {
                reasons.extend(
                    more.into_iter().filter(|reason| !reasons.contains(reason)).collect::<Vec<_>>(),
                );
            }
            _ => *self = Self::All,
        }
    }
}

fn unbroadcast(graph: &Graph, value: ValueId) -> ValueId {
    match graph.producer(value) {
        Some(Node { op: Op::Broadcast(_), inputs, .. }) => inputs[0],
        _ => value,
    }
}

fn constant(graph: &Graph, value: ValueId) -> Option<&whaam_ir::Tensor> {
    match &graph.producer(unbroadcast(graph, value))?.op {
        Op::Const(tensor) => Some(tensor),
        _ => None,
    }
}

/// Whether the op keeps the zeros of a skipped row finite. A NaN there would survive a weight of zero.
fn is_tame(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Binary(Binary::Div) => constant(graph, node.inputs[1]).is_some(),
        Op::Binary(function) => {
            matches!(function, Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max)
        }
        Op::Unary(function) => {
            matches!(function, Unary::Neg | Unary::Abs | Unary::Tanh | Unary::Erf)
        }
        Op::Composite(Composite::LayerNorm { epsilon, .. }) => epsilon.0 >= 1e-20,
        _ => !matches!(node.op, Op::Reduce(..)),
    }
}

/// The mask of integers or truth values, one for each token, that `factor` repeats.
fn pooling_mask(graph: &Graph, factor: ValueId) -> Option<ValueId> {
    let (mask, shape) = (unbroadcast(graph, factor), &graph.ty(factor).shape);
    let cast = graph.producer(mask).filter(|node| matches!(node.op, Op::Cast(_)))?;
    let fits = shape.len() == 3 && graph.ty(mask).shape == [shape[0], shape[1], Dim::ONE];
    (fits && !graph.ty(cast.inputs[0]).dtype.is_float()).then_some(mask)
}

fn needs(graph: &Graph, node: &Node, demands: &[Demand]) -> Vec<Demand> {
    let mut needs = vec![Demand::All; node.inputs.len()];
    if node.outputs[1..].iter().any(|output| demands[output.index()] != Demand::Nothing) {
        return needs;
    }
    if let Demand::Tokens { axis, reasons } = &demands[node.outputs[0].index()]
        && is_tame(graph, node)
        && let Some((axes, batches)) = follow(graph, node, *axis).zip(follow(graph, node, 0))
    {
        for (need, axes) in needs.iter_mut().zip(axes.into_iter().zip(batches)) {
            if let (Some(axis), Some(0)) = axes {
                *need = Demand::Tokens { axis, reasons: reasons.clone() };
            }
        }
    }
    match (&node.op, &node.inputs[..]) {
        (Op::Composite(Composite::Attention(_)), &[.., mask])
            if constant(graph, mask).is_none() =>
        {
            needs[1..3].fill(Demand::of(2, Reason::Attended(unbroadcast(graph, mask))));
            needs[3] = Demand::All;
        }
        (&Op::Slice(Span { axis: axis @ 1.., start, len, step: 1 }), _)
            if needs[0] == Demand::All =>
        {
            needs[0] = Demand::of(axis, Reason::Taken(start, len));
        }
        (Op::Binary(Binary::Mul), factors) => {
            if let Some((side, mask)) =
                (0..2).find_map(|side| Some((side, pooling_mask(graph, factors[side])?)))
            {
                (needs[side], needs[1 - side]) =
                    (Demand::All, Demand::of(1, Reason::Counted(mask)));
            }
        }
        _ => {}
    }
    needs
}

/// A truth value for each token, which broadcasts to `[batch, tokens, 1]`.
fn is_live<'b>(
    b: &'b Builder,
    reason: Reason,
    tokens: Dim,
    renamed: &HashMap<ValueId, Val<'b>>,
) -> Val<'b> {
    match reason {
        Reason::Attended(mask) => {
            let mask = renamed[&mask];
            let mask = mask.reshape(&[vec![Dim::ONE; 4 - mask.rank()], mask.shape()].concat());
            let is_open = !(mask - mask.reduce(Reduction::Max, &[3])).less(-Attention::RULED_OUT);
            let is_seen = is_open.cast(DType::F32).reduce(Reduction::Max, &[1, 2]).greater(0.0);
            is_seen.reshape(&[mask.dim(0), mask.dim(3), Dim::ONE])
        }
        Reason::Counted(mask) => !renamed[&mask].equal(0.0),
        Reason::Taken(start, len) => {
            let positions = b.positions(&[tokens, Dim::ONE], 0);
            !positions.less(start) & positions.less(start + len)
        }
    }
}

pub(crate) fn dead_tokens(graph: Graph) -> Result<Graph> {
    let mut demands = vec![Demand::Nothing; graph.value_count()];
    graph.outputs.iter().for_each(|output| demands[output.index()] = Demand::All);
    // The masks, and all that they depend on, are computed first and in full.
    let (mut products, mut is_early) = (HashMap::new(), vec![false; graph.value_count()]);
    for node in graph.nodes().iter().rev() {
        for (input, need) in node.inputs.iter().zip(needs(&graph, node, &demands)) {
            demands[input.index()].add(need);
        }
        let (result, ty) = (node.outputs[0], graph.ty(node.outputs[0]));
        if let (Op::MatMul(None), &[_, right], Demand::Tokens { axis: 1, reasons }) =
            (&node.op, &node.inputs[..], &demands[result.index()])
            && (ty.rank(), graph.ty(right).rank(), ty.dtype) == (3, 2, DType::F32)
        {
            for reason in reasons {
                if let Reason::Attended(mask) | Reason::Counted(mask) = reason {
                    is_early[mask.index()] = true;
                    products.insert(result, reasons.clone());
                }
            }
        }
    }
    // Moving the masks ahead could put a size before its measurement.
    if products.is_empty() || graph.measures() {
        return Ok(graph);
    }
    let runs_early =
        |node: &Node, is_early: &[bool]| node.outputs.iter().any(|output| is_early[output.index()]);
    for node in graph.nodes().iter().rev() {
        if runs_early(node, &is_early) {
            node.inputs.iter().for_each(|input| is_early[input.index()] = true);
        }
    }
    let (early, late): (Vec<_>, Vec<_>) =
        graph.nodes().iter().partition(|node| runs_early(node, &is_early));
    let b = Builder::default();
    let mut renamed: HashMap<_, _> =
        graph.inputs.iter().copied().zip(b.inputs_like(&graph)).collect();
    for node in early.into_iter().chain(late) {
        b.set_origin(node.origin.clone());
        let inputs: Vec<_> = node.inputs.iter().map(|input| renamed[input]).collect();
        let outputs = match products.get(&node.outputs[0]).filter(|_| !runs_early(node, &is_early))
        {
            Some(reasons) => {
                let rows = [inputs[0].dim(0), inputs[0].dim(1), Dim::ONE];
                let flags = reasons
                    .iter()
                    .map(|&reason| is_live(&b, reason, rows[1], &renamed).broadcast(&rows));
                let operands: Vec<_> =
                    inputs.into_iter().chain(flags.reduce(|any, flag| any | flag)).collect();
                vec![b.op(Composite::LiveMatMul, &operands)]
            }
            None => b.copy(node, &inputs),
        };
        b.check()?;
        renamed.extend(node.outputs.iter().copied().zip(outputs));
    }
    b.finish(&graph.outputs.iter().map(|output| renamed[output]).collect::<Vec<_>>())
}

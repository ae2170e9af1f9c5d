//! How each op can be computed in parts.
//!
//! A value that is cut "along" an axis has, on that axis, the same number of equal units as the axis
//! that the cutting started from. A part is a range of units. Every rule is an identity, so a graph
//! whose examples interact gives the same results too; it only saves less.

use whaam_ir::{Composite, Graph, Node, Op, Reduction};

/// How a value follows from its parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cut {
    Along(usize),
    Summed,
}

/// For each input the axis to cut, if any, and how each output follows from the parts' outputs.
pub(super) struct Rule {
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Cut>,
}

fn rule(inputs: &[Option<usize>], outputs: &[Cut]) -> Option<Rule> {
    Some(Rule { inputs: inputs.to_vec(), outputs: outputs.to_vec() })
}

/// Whether `value` is zeros, so that each part may start from it.
fn is_zero(graph: &Graph, value: whaam_ir::ValueId) -> bool {
    match graph.producer(value).map(|node| (&node.op, &node.inputs)) {
        Some((Op::Const(tensor), _)) => tensor.bytes().iter().all(|&byte| byte == 0),
        Some((Op::Broadcast(_), inputs)) => is_zero(graph, inputs[0]),
        _ => false,
    }
}

/// The rule for `node` when its input at `position` is cut along `axis` into `units`.
pub(super) fn find(
    graph: &Graph,
    node: &Node,
    position: usize,
    axis: usize,
    units: usize,
) -> Option<Rule> {
    use Cut::{Along, Summed};
    let shape = graph.ty(node.inputs[position]).sizes().ok()?;
    let result = graph.ty(node.outputs[0]).sizes().ok()?;
    let rank_of = |position: usize| graph.ty(node.inputs[position]).rank();
    let own = Some(axis);
    let uniform = || rule(&vec![own; node.inputs.len()], &vec![Along(axis); node.outputs.len()]);
    match (&node.op, position) {
        (op, _) if op.is_elementwise() => uniform(),
        (Op::CheckIndex { .. }, _) => uniform(),
        (Op::Assert { .. }, _)
            if graph.ty(node.inputs[0]).shape == graph.ty(node.inputs[1]).shape =>
        {
            uniform()
        }
        (Op::Permute(axes), _) => {
            rule(&[own], &[Along(axes.iter().position(|&from| from == axis)?)])
        }
        (Op::Reshape(_), _) => {
            let before: usize = shape[..axis].iter().product();
            let to =
                (0..result.len()).rfind(|&to| result[..to].iter().product::<usize>() == before)?;
            rule(&[own], &[Along(to)]).filter(|_| result[to] % units == 0)
        }
        (Op::Broadcast(_), _) => rule(&[own], &[Along(axis + result.len() - shape.len())]),
        (Op::SumTo(_), _) => {
            let kept = (axis + result.len()).checked_sub(shape.len()).filter(|&to| result[to] > 1);
            rule(&[own], &[kept.map_or(Summed, Along)])
        }
        (Op::Reduce(_, axes), _) if !axes.contains(&axis) => uniform(),
        (Op::Reduce(Reduction::Sum, _), _) => rule(&[own], &[Summed]),
        (Op::Slice(span) | Op::UpdateSlice(span, _), _) if span.axis != axis => uniform(),
        (Op::ArgMax(other) | Op::CumSum(other) | Op::Concat(other), _) if *other != axis => {
            uniform()
        }
        (&Op::Gather(at), 0) if at != axis => {
            rule(&[own, None], &[Along(if axis < at { axis } else { axis + rank_of(1) - 1 })])
        }
        (&Op::Gather(at), 1) => rule(&[None, own], &[Along(at + axis)]),
        (&Op::ScatterAdd(at), 2)
            if (at..at + rank_of(1)).contains(&axis) && is_zero(graph, node.inputs[0]) =>
        {
            rule(&[None, Some(axis - at), own], &[Summed])
        }
        (Op::MatMul(_), _) if node.inputs.len() == 2 => {
            matmul(rank_of(0), rank_of(1), position, axis)
        }
        (Op::Conv { .. } | Op::ConvInputGrad { .. }, 0) if axis == 0 && node.inputs.len() == 2 => {
            rule(&[own, None], &[Along(0)])
        }
        (Op::ConvWeightGrad { .. }, _) if axis == 0 => rule(&[own, own], &[Summed]),
        (Op::Composite(composite), _) => match (composite, position) {
            (Composite::MaxPool(_) | Composite::MaxPoolGrad { .. }, _) if axis == 0 => uniform(),
            (Composite::Lstm, 0) if axis == 1 => {
                rule(&[own, None, Some(0), Some(0)], &[Along(1); 3])
            }
            (Composite::LstmGrad, 0..4) if axis == 1 => {
                rule(&[own, own, own, own, Some(0), None], &[Along(1), Along(0), Along(0)])
            }
            (Composite::Gru, 0) if axis == 1 => rule(&[own, None, Some(0)], &[Along(1); 2]),
            (Composite::GruGrad, 0..3) if axis == 1 => {
                rule(&[own, own, own, Some(0), None], &[Along(1), Along(0)])
            }
            (Composite::Attention(_) | Composite::AttentionGrad(_), _) if axis == 0 => uniform(),
            _ if axis + 1 == shape.len() => None,
            (Composite::LiveMatMul, 0 | 2) => rule(&[own, None, own], &[Along(axis)]),
            (
                Composite::Softmax
                | Composite::GuardedSoftmax
                | Composite::SoftmaxGrad
                | Composite::CrossEntropy
                | Composite::CrossEntropyGrad,
                _,
            ) => uniform(),
            (Composite::LayerNorm { .. }, _) => rule(&[own, None, None], &[Along(axis); 3]),
            (Composite::LayerNormGrad { .. }, _) => {
                rule(&[own, None, own, own, own], &[Along(axis), Summed, Summed])
            }
            _ => None,
        },
        _ => None,
    }
}

fn matmul(left: usize, right: usize, position: usize, axis: usize) -> Option<Rule> {
    let own = Some(axis);
    match (position, [left, right][position] - axis) {
        (0, 1) | (1, 2) => rule(&[Some(left - 1), Some(right - 2)], &[Cut::Summed]),
        (1, 1) => rule(&[None, own], &[Cut::Along(left - 1)]),
        (_, 2) => rule(&[own, None], &[Cut::Along(axis)]),
        _ => rule(&[own, own.filter(|_| right > 2)], &[Cut::Along(axis)]),
    }
}

/// Whether the sum of the op's results on parts is its result on their sums.
pub(super) fn is_linear(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Permute(_) | Op::Binary(whaam_ir::Binary::Add))
}

/// The op for a part whose output has `len` on `axis`.
pub(super) fn resized(op: &Op, axis: usize, len: usize) -> Op {
    let mut op = op.clone();
    if let Op::Reshape(shape)
    | Op::Broadcast(shape)
    | Op::SumTo(shape)
    | Op::ConvInputGrad { shape, .. }
    | Op::Composite(Composite::MaxPoolGrad { shape, .. }) = &mut op
    {
        shape[axis] = len.into();
    }
    op
}

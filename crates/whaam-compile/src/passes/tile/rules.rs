//! How each op can be computed in parts.
//!
//! A rule answers this question: if one input is split along an axis, how must the other inputs be
//! split, and how do the parts' results give the whole result? For a sum over axis 0 whose input is
//! split along axis 0, the results are added. If it is split along axis 1, they lie side by side.
//!
//! Each rule is exact, up to the order of sums. An op that has no such rule gets `None`.

use whaam_ir::{Binary, Composite, Graph, Node, Op, Reduction, ValueId};

use self::Partition::{Along, Summed};

/// How a value follows from its parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Partition {
    /// They lie side by side along this axis.
    Along(usize),
    /// Each has the full shape, and the value is their sum.
    Summed,
}

/// How one node runs in parts.
pub(crate) struct Rule {
    /// For each input, the axis along which it is split, or [`WHOLE`].
    pub inputs: Vec<Option<usize>>,
    /// How each output follows from the parts' outputs.
    pub outputs: Vec<Partition>,
}

/// An input that each part reads in full, such as a weight.
const WHOLE: Option<usize> = None;

impl Rule {
    pub fn new(inputs: &[Option<usize>], outputs: &[Partition]) -> Self {
        Self { inputs: inputs.to_vec(), outputs: outputs.to_vec() }
    }

    /// All inputs and outputs of `node` are split along `axis`.
    fn all_along(node: &Node, axis: usize) -> Self {
        Self {
            inputs: vec![Some(axis); node.inputs.len()],
            outputs: vec![Along(axis); node.outputs.len()],
        }
    }
}

/// The rule for `node` when its input at `position` is split along `axis`, which has `units` units.
pub(crate) fn find(
    graph: &Graph,
    node: &Node,
    position: usize,
    axis: usize,
    units: usize,
) -> Option<Rule> {
    let shape = graph.ty(node.inputs[position]).sizes().ok()?;
    let result_shape = graph.ty(node.outputs[0]).sizes().ok()?;
    let input_type = |position: usize| graph.ty(node.inputs[position]);
    let split = Some(axis);

    let rule = match &node.op {
        // These leave the axis alone.
        op if op.is_elementwise() => Rule::all_along(node, axis),
        Op::CheckIndex { .. } => Rule::all_along(node, axis),
        Op::Assert { .. } if input_type(0).shape == input_type(1).shape => {
            Rule::all_along(node, axis)
        }
        Op::Reduce(_, reduced) if !reduced.contains(&axis) => Rule::all_along(node, axis),
        Op::Slice(span) | Op::UpdateSlice(span, _) if span.axis != axis => {
            Rule::all_along(node, axis)
        }
        Op::ArgMax(other) | Op::CumSum(other) | Op::Concat(other) if *other != axis => {
            Rule::all_along(node, axis)
        }

        // These move it.
        Op::Permute(axes) => {
            let moved = axes.iter().position(|&from| from == axis)?;
            Rule::new(&[split], &[Along(moved)])
        }
        Op::Reshape(_) => {
            let moved = axis_after_reshape(&shape, &result_shape, axis, units)?;
            Rule::new(&[split], &[Along(moved)])
        }
        Op::Broadcast(_) => Rule::new(&[split], &[Along(axis + result_shape.len() - shape.len())]),
        &Op::Gather(indexed) if position == 0 && indexed != axis => {
            // The indexed axis is replaced by the axes of the indices.
            let moved = if axis < indexed { axis } else { axis + input_type(1).rank() - 1 };
            Rule::new(&[split, WHOLE], &[Along(moved)])
        }
        &Op::Gather(indexed) if position == 1 => {
            Rule::new(&[WHOLE, split], &[Along(indexed + axis)])
        }

        // These may sum over it.
        Op::Reduce(Reduction::Sum, _) => Rule::new(&[split], &[Summed]),
        Op::SumTo(_) => match (axis + result_shape.len()).checked_sub(shape.len()) {
            Some(kept) if result_shape[kept] > 1 => Rule::new(&[split], &[Along(kept)]),
            _ => Rule::new(&[split], &[Summed]),
        },
        // Each part starts from the base, which would be counted several times unless it is zero.
        &Op::ScatterAdd(indexed)
            if position == 2
                && (indexed..indexed + input_type(1).rank()).contains(&axis)
                && is_zero(graph, node.inputs[0]) =>
        {
            Rule::new(&[WHOLE, Some(axis - indexed), split], &[Summed])
        }
        Op::MatMul(_) if node.inputs.len() == 2 => {
            matmul_rule(input_type(0).rank(), input_type(1).rank(), position, axis)
        }

        // Convolutions are split only by images.
        Op::Conv { .. } | Op::ConvInputGrad { .. }
            if position == 0 && axis == 0 && node.inputs.len() == 2 =>
        {
            Rule::new(&[split, WHOLE], &[Along(0)])
        }
        Op::ConvWeightGrad { .. } if axis == 0 => Rule::new(&[split, split], &[Summed]),

        Op::Composite(composite) => composite_rule(composite, node, position, axis, shape.len())?,
        _ => return None,
    };
    Some(rule)
}

/// The axis of `result` that starts where `axis` of `source` does, if it too divides into `units`.
///
/// `[batch, tokens, width]` as `[batch * tokens, width]` is still split along axis 0, with `tokens`
/// rows to a unit.
fn axis_after_reshape(
    source: &[usize],
    result: &[usize],
    axis: usize,
    units: usize,
) -> Option<usize> {
    let count_before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
    let outer_count = count_before(source, axis);
    // From the end, to pass over axes of length 1.
    let moved = (0..result.len()).rfind(|&to| count_before(result, to) == outer_count)?;
    result[moved].is_multiple_of(units).then_some(moved)
}

/// The rule for `[batch..., rows, depth]` times `[batch..., depth, columns]` or `[depth, columns]`.
fn matmul_rule(left_rank: usize, right_rank: usize, position: usize, axis: usize) -> Rule {
    let is_left = position == 0;
    let left_depth = left_rank - 1;
    let right_depth = right_rank - 2;
    let split = Some(axis);

    if axis == if is_left { left_depth } else { right_depth } {
        Rule::new(&[Some(left_depth), Some(right_depth)], &[Summed])
    } else if !is_left && axis == right_depth + 1 {
        // Columns.
        Rule::new(&[WHOLE, split], &[Along(left_rank - 1)])
    } else if is_left && (axis == left_depth - 1 || right_rank == 2) {
        // Rows, which with a shared right operand include the batch.
        Rule::new(&[split, WHOLE], &[Along(axis)])
    } else {
        // A batch axis of both.
        Rule::new(&[split, split], &[Along(axis)])
    }
}

/// The rule for a composite whose input at `position`, which has `rank` axes, is split along `axis`.
fn composite_rule(
    composite: &Composite,
    node: &Node,
    position: usize,
    axis: usize,
    rank: usize,
) -> Option<Rule> {
    let split = Some(axis);
    // A recurrent op's sequences are `[time, batch, width]`, and its states `[batch, width]`.
    let state = Some(0);

    let rule = match composite {
        Composite::MaxPool(_)
        | Composite::MaxPoolGrad { .. }
        | Composite::Attention(_)
        | Composite::AttentionGrad(_)
            if axis == 0 =>
        {
            Rule::all_along(node, axis)
        }

        Composite::Lstm if position == 0 && axis == 1 => {
            Rule::new(&[split, WHOLE, state, state], &[Along(1); 3])
        }
        Composite::LstmGrad if position < 4 && axis == 1 => {
            Rule::new(&[split, split, split, split, state, WHOLE], &[Along(1), Along(0), Along(0)])
        }
        Composite::Gru if position == 0 && axis == 1 => {
            Rule::new(&[split, WHOLE, state], &[Along(1); 2])
        }
        Composite::GruGrad if position < 3 && axis == 1 => {
            Rule::new(&[split, split, split, state, WHOLE], &[Along(1), Along(0)])
        }

        // The rest work on whole rows, so they can be split along any axis but the last.
        _ if axis + 1 == rank => return None,
        Composite::Softmax
        | Composite::GuardedSoftmax
        | Composite::SoftmaxGrad
        | Composite::Rotary(_)
        | Composite::CrossEntropy
        | Composite::CrossEntropyGrad => Rule::all_along(node, axis),
        Composite::LiveMatMul if position != 1 => Rule::new(&[split, WHOLE, split], &[Along(axis)]),
        Composite::LayerNorm { .. } => Rule::new(&[split, WHOLE, WHOLE], &[Along(axis); 3]),
        // The gradients of the scale and the bias are sums over the rows.
        Composite::LayerNormGrad { .. } => {
            Rule::new(&[split, WHOLE, split, split, split], &[Along(axis), Summed, Summed])
        }
        _ => return None,
    };
    Some(rule)
}

/// Whether `value` is a constant of zeros, or a broadcast of one.
fn is_zero(graph: &Graph, value: ValueId) -> bool {
    let Some(producer) = graph.producer(value) else { return false };
    match &producer.op {
        Op::Const(tensor) => tensor.bytes().iter().all(|&byte| byte == 0),
        Op::Broadcast(_) => is_zero(graph, producer.inputs[0]),
        _ => false,
    }
}

/// Whether the sum of the op's results on parts is its result on their sums. Such an op can go on
/// working on parts that are still to be [`Summed`].
pub(super) fn is_linear(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Permute(_) | Op::Binary(Binary::Add))
}

/// Adapts an op that holds its result's shape to a part whose `axis` has the length `len`.
pub(super) fn set_result_length(op: &mut Op, axis: usize, len: usize) {
    if let Op::Reshape(shape)
    | Op::Broadcast(shape)
    | Op::SumTo(shape)
    | Op::ConvInputGrad { shape, .. }
    | Op::Composite(Composite::MaxPoolGrad { shape, .. }) = op
    {
        shape[axis] = len.into();
    }
}

//! Finds the axis on which a tensor has its channels, or a classifier its classes.
//!
//! A shape alone does not say whether `[n, 7, 7, 7]` has its channels first or last. But a
//! convolution gives them on axis 1, and a matmul or a softmax on its last axis. This follows a
//! value back to the nearest of those, through any transposes and reshapes. It reads the imported
//! graph, since only that has the shapes.

use std::collections::{HashSet, VecDeque};

use whaam_ir::{Composite, Dim, Graph, Op, ValueId, element_count};

/// The axis with a tensor's channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Channels {
    /// Its position.
    pub axis: usize,
    /// The kind of op that put them there, such as `convolution`.
    pub made_by: &'static str,
}

/// A value on the way back, and for each of its axes the one that it becomes in the end.
struct Trace {
    value: ValueId,
    final_axes: Vec<Option<usize>>,
}

/// Where `value` has its channels, if its graph shows that. The batch's axis is never the answer.
pub fn channels(graph: &Graph, value: ValueId) -> Option<Channels> {
    let rank = graph.ty(value).rank();
    let final_axes = (0..rank).map(|axis| (axis > 0).then_some(axis)).collect();
    let mut pending = VecDeque::from([Trace { value, final_axes }]);
    let mut seen = HashSet::new();

    while let Some(Trace { value, final_axes }) = pending.pop_front() {
        let Some(node) = graph.producer(value) else { continue };
        let on_axis = |axis: usize, made_by| {
            let axis = final_axes.get(axis).copied().flatten()?;
            Some(Channels { axis, made_by })
        };
        let last = final_axes.len().saturating_sub(1);
        let found = match &node.op {
            Op::Conv { .. } | Op::ConvInputGrad { .. } => return on_axis(1, "convolution"),
            Op::MatMul(_) | Op::Composite(Composite::QuantizedMatMul(_)) => {
                return on_axis(last, "matmul");
            }
            // Before opset 13 a softmax may span several axes, and then says nothing.
            Op::Composite(Composite::Softmax | Composite::LogSoftmax) => on_axis(last, "softmax"),
            _ => None,
        };
        if found.is_some() {
            return found;
        }

        for &input in &node.inputs {
            let final_axes = axes_of_input(graph, &node.op, input, value, &final_axes);
            if final_axes.iter().any(Option::is_some) && seen.insert(input) {
                pending.push_back(Trace { value: input, final_axes });
            }
        }
    }
    None
}

/// What each axis of `input` becomes in the end, given the `final_axes` of the `output` of `op`.
fn axes_of_input(
    graph: &Graph,
    op: &Op,
    input: ValueId,
    output: ValueId,
    final_axes: &[Option<usize>],
) -> Vec<Option<usize>> {
    let before = &graph.ty(input).shape;
    let after = &graph.ty(output).shape;
    let mut axes = vec![None; before.len()];
    match op {
        Op::Permute(permutation) => {
            for (&axis, &final_axis) in permutation.iter().zip(final_axes) {
                axes[axis] = final_axis;
            }
        }
        // A gate or a bias that is broadcast says less than the tensor that it is applied to.
        Op::Broadcast(_) if before.len() != after.len() => {}
        _ if before.len() == after.len() && !matches!(op, Op::Reshape(_)) => {
            axes = final_axes.to_vec();
        }
        // An axis survives a reshape if it keeps its length and the number of rows before it.
        _ => {
            for (axis, &len) in before.iter().enumerate().filter(|&(_, &len)| len != Dim::ONE) {
                let rows = element_count(&before[..axis]);
                let is_same =
                    |&new: &usize| after[new] == len && element_count(&after[..new]) == rows;
                axes[axis] = (0..after.len()).find(is_same).and_then(|new| final_axes[new]);
            }
        }
    }
    axes
}

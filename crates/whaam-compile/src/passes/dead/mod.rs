//! Leaves out positions of a tensor that no output depends on. This runs before autodiff, so their
//! gradients are left out too.

mod rows;
mod tokens;

pub(crate) use rows::dead_rows;
pub(crate) use tokens::dead_tokens;
use whaam_ir::{Composite, Dim, Graph, Node, Op, element_count};

/// If each position along `axis` of the node's first output depends only on that position of its
/// inputs: the axis that this is in each input, or `None` for one that is needed whole.
fn follow(graph: &Graph, node: &Node, axis: usize) -> Option<Vec<Option<usize>>> {
    let (shape, own) = (&graph.ty(node.outputs[0]).shape, Some(axis));
    let source = &graph.ty(*node.inputs.first()?).shape;
    let uniform = || vec![own; node.inputs.len()];
    let is_inner = axis + 1 == shape.len();
    Some(match &node.op {
        op if op.is_elementwise() => uniform(),
        Op::Permute(axes) => vec![Some(axes[axis])],
        Op::Reshape(_) => {
            let matches = |&from: &usize| {
                source[from] == shape[axis]
                    && element_count(&source[..from]) == element_count(&shape[..axis])
            };
            vec![Some((0..source.len()).find(matches)?)]
        }
        Op::Broadcast(_) => match (axis + source.len()).checked_sub(shape.len()) {
            Some(from) if source[from] == shape[axis] => vec![Some(from)],
            Some(from) if source[from] != Dim::ONE => return None,
            _ => vec![None],
        },
        Op::Slice(span) if span.axis != axis => uniform(),
        Op::Concat(other) if *other != axis => uniform(),
        Op::Reduce(_, axes) if !axes.contains(&axis) => uniform(),
        Op::MatMul(None)
            if !is_inner && node.inputs.len() == 2 && graph.ty(node.inputs[1]).rank() == 2 =>
        {
            vec![own, None]
        }
        Op::Composite(Composite::LiveMatMul) if !is_inner => vec![own, None, own],
        Op::Composite(Composite::LayerNorm { .. }) if !is_inner => vec![own, None, None],
        Op::Composite(Composite::Attention(_)) if axis == 0 => uniform(),
        Op::Composite(Composite::Attention(_)) if axis == 2 => vec![own, None, None, own],
        _ => return None,
    })
}

//! Two passes that leave out positions of a tensor that no output depends on.
//!
//! `rows.rs` handles positions that are known when compiling, and `tokens.rs` those that a mask
//! decides in each run. Both walk the graph backwards and track which positions of each value are
//! needed. They run before autodiff, so the gradients of those positions are left out too.

mod rows;
mod tokens;

use whaam_ir::mask::{Dropout, Mask};
use whaam_ir::{Composite, Dim, Graph, Node, Op, element_count};

pub(super) use self::rows::dead_rows;
pub(super) use self::tokens::dead_tokens;

/// Traces `axis` of the node's first output back to its inputs.
///
/// The result is `None` unless the node works position by position along that axis. If it does, each
/// input gets the axis that holds those positions, or `None` if it is needed whole. For the rows of
/// `MatMul(x, w)` that is `[Some(0), None]`.
pub(super) fn input_axes(graph: &Graph, node: &Node, axis: usize) -> Option<Vec<Option<usize>>> {
    let shape = &graph.ty(node.outputs[0]).shape;
    let source_shape = &graph.ty(*node.inputs.first()?).shape;
    let same = Some(axis);
    let same_in_all = || vec![same; node.inputs.len()];
    let is_last_axis = axis + 1 == shape.len();

    let axes = match &node.op {
        op if op.is_elementwise() => same_in_all(),
        Op::Slice(span) if span.axis != axis => same_in_all(),
        Op::Concat(joined) if *joined != axis => same_in_all(),
        Op::Reduce(_, reduced) if !reduced.contains(&axis) => same_in_all(),
        Op::Permute(axes) => vec![Some(axes[axis])],
        Op::Reshape(_) => vec![Some(axis_before_reshape(source_shape, shape, axis)?)],
        Op::Broadcast(_) => match (axis + source_shape.len()).checked_sub(shape.len()) {
            Some(from) if source_shape[from] == shape[axis] => vec![Some(from)],
            // Only binding will tell whether this symbol is 1 or the full length.
            Some(from) if source_shape[from] != Dim::ONE => return None,
            _ => vec![None],
        },
        Op::MatMul(None)
            if !is_last_axis && node.inputs.len() == 2 && graph.ty(node.inputs[1]).rank() == 2 =>
        {
            vec![same, None]
        }
        &Op::Gather(gathered)
            if (gathered..gathered + graph.ty(node.inputs[1]).rank()).contains(&axis) =>
        {
            vec![None, Some(axis - gathered)]
        }
        Op::Composite(Composite::QuantizedMatMul(_)) if !is_last_axis && node.inputs.len() == 4 => {
            vec![same, None, None, None]
        }
        Op::Composite(Composite::LiveMatMul) if !is_last_axis => vec![same, None, same],
        Op::Composite(Composite::LayerNorm { .. }) if !is_last_axis => vec![same, None, None],
        Op::Composite(Composite::Rotary(_)) if !is_last_axis => same_in_all(),
        // Attention takes queries, keys, values and a mask, and gives `[batch, heads, queries, _]`.
        // Examples are independent, and each query needs all keys and values.
        Op::Composite(Composite::Attention(_)) if axis == 0 => same_in_all(),
        Op::Composite(Composite::Attention(form)) if axis == 2 => {
            // The rows of a zoned mask stand for zones, and only its boundaries for queries.
            let mask_rows = if form.zoned { None } else { same };
            let mask = Mask {
                bias: mask_rows,
                keep: form.fills.then_some(mask_rows),
                boundaries: form.zoned.then_some(same),
                coordinates: form.has_coordinates.then_some(None),
                dropout: form.drops.then_some(Dropout {
                    key: same,
                    first_counter: same,
                    ratio: same,
                }),
            };
            [vec![same, None, None], mask.operands()].concat()
        }
        _ => return None,
    };
    Some(axes)
}

/// The axis of `source` that a reshape to `result` turns into `axis`, if it leaves that one intact.
fn axis_before_reshape(source: &[Dim], result: &[Dim], axis: usize) -> Option<usize> {
    (0..source.len()).find(|&from| {
        source[from] == result[axis]
            && element_count(&source[..from]) == element_count(&result[..axis])
    })
}

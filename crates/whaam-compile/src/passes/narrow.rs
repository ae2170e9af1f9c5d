//! The pass `narrow-weights`, which keeps a weight in f16 or bf16 from being widened as a whole.
//!
//! One widened copy would serve the forward and the backward pass, and so be kept for most of a step.
//! All such copies together would take more memory than weights in f32.
//!
//! ```text
//! MatMul(x, Cast(w))        ->  MatMul(x, Widen(w))
//! Gather(Cast(w), indices)  ->  Cast(Gather(w, indices))
//! ```
//!
//! On a device whose matmuls take only f32, each of them gets a Cast to itself instead.

use whaam_ir::{Builder, Composite, DType, Graph, Op, Result, Val};

use crate::KernelSet;

pub(super) fn narrow_weights(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    if !graph.inputs.iter().any(|&input| graph.ty(input).dtype.is_half()) {
        return Ok(graph);
    }

    let builder = Builder::default();
    let outputs = builder.replay(&graph, &builder.inputs_like(&graph), |node, inputs| {
        let mut inputs = inputs.to_vec();
        match node.op {
            Op::MatMul(None)
            | Op::Composite(Composite::LiveMatMul | Composite::ProjectedLoss(_)) => {
                if inputs[1].rank() == 2
                    && let Some(weight) = before_widening(inputs[1])
                {
                    let widen =
                        if kernels.widens_on_load() { Op::Widen } else { Op::Cast(DType::F32) };
                    inputs[1] = weight.apply(widen);
                }
            }
            Op::Gather(axis) => {
                if let Some(table) = before_widening(inputs[0]) {
                    return Ok(vec![table.gather(axis, inputs[1]).cast(DType::F32)]);
                }
            }
            _ => {}
        }
        Ok(builder.copy(node, &inputs))
    })?;
    builder.finish(&outputs)
}

/// `value` in half precision, if it is a view of an input of the graph that was widened to f32.
fn before_widening(value: Val<'_>) -> Option<Val<'_>> {
    let (op, operands) = value.definition()?;
    match op {
        Op::Cast(DType::F32) if operands[0].dtype().is_half() && is_stored(operands[0]) => {
            Some(operands[0])
        }
        Op::Permute(_) | Op::Reshape(_) | Op::Slice(_) => {
            Some(before_widening(operands[0])?.apply(op))
        }
        _ => None,
    }
}

/// Whether `value` is an input of the graph, or a view of one.
fn is_stored(value: Val<'_>) -> bool {
    match value.definition() {
        Some((op, operands)) => op.is_view() && is_stored(operands[0]),
        None => value.builder.graph().producer(value.id).is_none(),
    }
}

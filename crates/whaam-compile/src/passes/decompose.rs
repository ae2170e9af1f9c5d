//! Rewrites what a device has no kernel for in terms of what it has.

use whaam_ir::{Builder, DType, Graph, Node, Op, Result, Val};

use crate::KernelSet;

/// The type that arithmetic on a narrow one is done in, with one rounding or wrapping afterwards.
fn wider(op: &Op, dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        // A composite's integers are indices of a fixed type.
        _ if dtype.is_integer() && dtype.size() < 8 && !matches!(op, Op::Composite(_)) => {
            DType::I64
        }
        _ => dtype,
    }
}

/// The node's outputs by way of wider types, if there is a kernel for those.
fn widened<'b>(
    b: &'b Builder,
    graph: &Graph,
    node: &Node,
    inputs: &[Val<'b>],
    kernels: &dyn KernelSet,
) -> Option<Vec<Val<'b>>> {
    // A product that is split rounds between its pieces, so only those are widened.
    let keeps_types = matches!(
        node.op,
        Op::MatMul(Some(_)) | Op::Cast(_) | Op::BitCast(_) | Op::List(_) | Op::Host(_)
    ) || !node.regions.is_empty();
    if keeps_types || inputs.iter().all(|x| wider(&node.op, x.dtype()) == x.dtype()) {
        return None;
    }
    let outputs = b
        .copy(node, &inputs.iter().map(|x| x.cast(wider(&node.op, x.dtype()))).collect::<Vec<_>>());
    let has_kernel = b
        .graph()
        .producer(outputs.first()?.id)
        .is_some_and(|wide| kernels.has_kernel(&b.graph(), wide));
    has_kernel.then(|| {
        outputs
            .iter()
            .zip(&node.outputs)
            .map(|(wide, &own)| wide.cast(graph.ty(own).dtype))
            .collect()
    })
}

/// Computes narrow types in wider ones, and replaces each other composite without a kernel by what it
/// stands for.
pub(crate) fn decompose(graph: &Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    let b = Builder::default();
    let outputs = b.replay(graph, &b.inputs_like(graph), |node, inputs| {
        if node.op == Op::StopGradient {
            return Ok(inputs.to_vec());
        }
        if kernels.has_kernel(graph, node) {
            return Ok(b.copy(node, inputs));
        }
        match (widened(&b, graph, node, inputs, kernels), &node.op) {
            (Some(outputs), _) => Ok(outputs),
            (None, Op::Composite(op)) => {
                let inputs: Vec<_> = inputs.iter().map(|x| x.widened()).collect();
                let outputs = op.decompose(&b, &inputs)?.into_iter().zip(&node.outputs);
                Ok(outputs.map(|(wide, &own)| wide.cast(graph.ty(own).dtype)).collect())
            }
            _ => Ok(b.copy(node, inputs)),
        }
    })?;
    b.finish(&outputs)
}

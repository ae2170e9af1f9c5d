//! Keeps the gradient of an embedding table as the rows that were looked up.

use whaam_ir::{Builder, Composite, Graph, Op, Result};

use crate::KernelSet;

pub(crate) fn sparse_updates(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    if !kernels.updates_rows() || !graph.nodes().iter().any(|node| node.op == Op::ScatterAdd(0)) {
        return Ok(graph);
    }
    let b = Builder::default();
    let outputs = b.replay(&graph, &b.inputs_like(&graph), |node, inputs| {
        if let (Op::Composite(Composite::Adam), &[w, m, v, gradient, coefficients]) =
            (&node.op, inputs)
            && let Some([base, indices, rows]) = gradient.operands_of(Op::ScatterAdd(0))
            && base.as_number() == Some(0.0)
            && kernels.has_kernel(&graph, node)
        {
            return Ok(b
                .ops::<3>(Composite::SparseAdam, &[w, m, v, indices, rows, coefficients])
                .to_vec());
        }
        Ok(b.copy(node, inputs))
    })?;
    b.finish(&outputs)
}

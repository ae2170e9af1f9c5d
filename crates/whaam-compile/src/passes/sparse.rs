//! The pass `sparse-updates`, which keeps the gradient of an embedding table as the rows that were
//! looked up.
//!
//! Autodiff gives that gradient as a scatter into a tensor of zeros as large as the table. If Adam
//! reads it, the two become one node, and the large tensor never exists:
//!
//! ```text
//! Adam(w, m, v, ScatterAdd(0, indices, rows), c)  ->  SparseAdam(w, m, v, indices, rows, c)
//! ```

use whaam_ir::{Builder, Composite, Graph, Op, Result};

use crate::KernelSet;

const SCATTER_ROWS: Op = Op::ScatterAdd(0);

pub(super) fn sparse_updates(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    if !kernels.updates_rows() || !graph.nodes().iter().any(|node| node.op == SCATTER_ROWS) {
        return Ok(graph);
    }

    let builder = Builder::default();
    let outputs = builder.replay(&graph, &builder.inputs_like(&graph), |node, inputs| {
        if node.op == Op::Composite(Composite::Adam)
            && let &[weight, first_moment, second_moment, gradient, coefficients] = inputs
            && let Some([base, indices, rows]) = gradient.operands_of(SCATTER_ROWS)
            && base.as_number() == Some(0.0)
            && kernels.has_kernel(&graph, node)
        {
            let operands = [weight, first_moment, second_moment, indices, rows, coefficients];
            return Ok(builder.ops::<3>(Composite::SparseAdam, &operands).to_vec());
        }
        Ok(builder.copy(node, inputs))
    })?;
    builder.finish(&outputs)
}

//! Gives BatchNorm in training mode the statistics of the whole batch, when a rank has only a share.
//!
//! The importer adds up each layer's statistics with [`sum_over_shares`]. That op is only a placeholder,
//! which returns its operand, and is its own gradient. Once the step has been differentiated, data
//! parallelism [connects](connect) all of them to the other ranks. A pipeline cannot wait for later
//! micro-batches, so it does not cut such a model's batch at all.

use std::sync::{Arc, LazyLock};

use whaam_ir::{
    Builder, DType, Graph, HostOp, Node, Op, Program, Result, Tensor, TensorType, Transfer, Val,
    ValueId,
};

use crate::RankContext;

const NAME: &str = "SumOverShares";

/// All placeholders share this one's function, by which they are recognised.
static PLACEHOLDER: LazyLock<HostOp> = LazyLock::new(|| {
    let mut op = HostOp::new(NAME, TensorType::new(DType::F64, []), |terms| Ok(terms[0].clone()));
    op.gradient = Some(Arc::new(|[_, _, gradients]| vec![Some(sum_over_shares(gradients[0]))]));
    op
});

/// The sum of the float64 `terms` that each share of the batch has.
pub fn sum_over_shares(terms: Val<'_>) -> Val<'_> {
    HostOp { outputs: vec![terms.ty()], ..PLACEHOLDER.clone() }.apply(terms.builder, &[terms])
}

/// Whether `node` is from [`sum_over_shares`].
pub(crate) fn is_sum(node: &Node) -> bool {
    matches!(&node.op, Op::Host(op) if Arc::ptr_eq(&op.run, &PLACEHOLDER.run))
}

/// Whether a node of `graph` is such a sum, or has one in its branches or its loop's body.
pub(crate) fn has_sums(graph: &Graph) -> bool {
    graph.nodes().iter().any(is_sum) || has_nested_sums(graph)
}

/// Those cannot be connected, since the ranks may take other branches, or loop for longer.
pub(crate) fn has_nested_sums(graph: &Graph) -> bool {
    graph.nodes().iter().flat_map(|node| &node.regions).any(|region| has_sums(region))
}

/// The result of the sum that will run last.
pub(crate) fn last_sum(graph: &Graph) -> Option<ValueId> {
    graph.nodes().iter().rfind(|node| is_sum(node)).map(|node| node.outputs[0])
}

/// Makes the sums in `program` reach the other ranks. Each waits for the one before it, so that all
/// ranks run them in the same order.
pub(crate) fn connect(program: Program, context: &Arc<RankContext>) -> Result<Program> {
    if !has_sums(&program.graph) {
        return Ok(program);
    }
    program.rewritten(|graph| {
        let b = Builder::default();
        let mut previous = None;
        let outputs = b.replay(&graph, &b.inputs_like(&graph), |node, inputs| {
            if !is_sum(node) {
                return Ok(b.copy(node, inputs));
            }
            let context = Arc::clone(context);
            let op =
                HostOp::new(NAME, inputs[0].ty(), move |terms| all_reduce(&context, &terms[0]));
            let mut operands = inputs.to_vec();
            operands.extend(previous);
            let sum = op.apply(&b, &operands);
            previous = Some(sum);
            Ok(vec![sum])
        })?;
        b.finish(&outputs)
    })
}

fn all_reduce(context: &RankContext, terms: &Tensor) -> Result<Tensor> {
    if context.is_planning() {
        return Ok(terms.clone());
    }
    let sums = context.job.transfer(Transfer::Sum(DType::F64), terms.bytes().into());
    Tensor::from_bytes(DType::F64, terms.shape(), &sums)
}

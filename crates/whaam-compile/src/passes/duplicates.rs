//! The pass `merge-duplicates`, which is common subexpression elimination: nodes with the same op
//! and the same inputs are computed once.

use std::collections::HashMap;

use whaam_ir::{Builder, Graph, Op, Phase, Result, Val, ValueId};

/// What makes two nodes the same.
#[derive(PartialEq, Eq, Hash)]
struct Computation {
    op: Op,
    inputs: Vec<ValueId>,
    /// What is recomputed on purpose, to save memory, must stay apart from the first computation.
    is_recomputed: bool,
}

pub(super) fn merge_duplicates(graph: &Graph) -> Result<Graph> {
    let builder = Builder::default();
    let mut results = HashMap::<Computation, Vec<Val<'_>>>::new();

    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        // The op does not describe a node's regions.
        if !node.regions.is_empty() {
            return Ok(builder.copy(node, inputs));
        }
        let computation = Computation {
            op: node.op.clone(),
            inputs: inputs.iter().map(|input| input.id).collect(),
            is_recomputed: node.origin.phase == Phase::Recompute,
        };
        Ok(results.entry(computation).or_insert_with(|| builder.copy(node, inputs)).clone())
    })?;
    builder.finish(&outputs)
}

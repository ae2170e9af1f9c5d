//! Finds a model's variables: the initializers that it overwrites each time it runs.
//!
//! Standard ONNX has none. They come from Graphcore's op `CopyVarUpdate(variable, new_value)`, which
//! whaam also adds itself to update the running statistics of BatchNormalization.

use std::collections::HashMap;

use whaam_ir::{Result, bail, ensure};

use crate::proto::{GraphProto, NodeProto, text};

/// An initializer that the model overwrites.
pub(crate) struct Variable<'g> {
    pub name: &'g str,
    /// The name of the tensor that it equals after a run.
    pub last_value: &'g str,
}

/// Whether `node` overwrites a variable, which is its first input.
pub fn is_update(node: &NodeProto) -> bool {
    node.is("CopyVarUpdate") && text(&node.domain) == "ai.graphcore"
}

/// The variables of `graph`, in the order of its initializers.
///
/// An update's result stands for the variable from then on, so a second update must take that
/// result. Two updates of the same value would have no order.
pub(crate) fn find(graph: &GraphProto) -> Result<Vec<Variable<'_>>> {
    let mut successors = HashMap::new();
    for node in graph.node.iter().filter(|node| is_update(node)) {
        ensure!(
            !node.input.is_empty() && !node.output.is_empty(),
            Model,
            "node '{}' (CopyVarUpdate) lacks its variable or its output",
            node.label()
        );
        let old = node.operand(0);
        if successors.insert(old, node.result()).is_some() {
            bail!(Model, "two CopyVarUpdate nodes overwrite '{old}' in no defined order");
        }
    }

    let mut variables = Vec::new();
    for tensor in &graph.initializer {
        let name = text(&tensor.name);
        let Some(mut last_value) = successors.remove(name) else { continue };
        while let Some(next) = successors.remove(last_value) {
            last_value = next;
        }
        variables.push(Variable { name, last_value });
    }

    // Taking the least name keeps the message the same from run to run.
    if let Some(stray) = successors.into_keys().min() {
        bail!(Model, "CopyVarUpdate overwrites '{stray}', which is no initializer");
    }
    Ok(variables)
}

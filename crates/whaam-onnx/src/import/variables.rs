//! Initializers that the model itself overwrites, with CopyVarUpdate.

use std::collections::HashMap;

use whaam_ir::{Result, error};

use crate::proto::{GraphProto, NodeProto, text};

/// Whether `node` overwrites a variable.
pub fn is_update(node: &NodeProto) -> bool {
    text(&node.op_type) == "CopyVarUpdate" && text(&node.domain) == "ai.graphcore"
}

/// The name of each variable, with the name of its last value.
///
/// An update's result stands for the variable, so a second update must take that result. Two updates
/// of the same value would have no order.
pub(crate) fn last_values(graph: &GraphProto) -> Result<Vec<(&str, &str)>> {
    let mut next = HashMap::new();
    for node in graph.node.iter().filter(|node| is_update(node)) {
        let names = node.input.first().zip(node.output.first());
        let (old, new) = names.ok_or_else(|| {
            error!(
                Model,
                "node '{}' (CopyVarUpdate) lacks its variable or its output",
                node.label()
            )
        })?;
        if next.insert(old.as_str(), new.as_str()).is_some() {
            return Err(error!(
                Model,
                "two CopyVarUpdate nodes overwrite '{old}' in no defined order"
            ));
        }
    }
    let mut variables = Vec::new();
    for name in graph.initializer.iter().map(|tensor| text(&tensor.name)) {
        variables.extend(
            std::iter::successors(next.remove(name), |value| next.remove(value))
                .last()
                .map(|last| (name, last)),
        );
    }
    match next.into_keys().min() {
        Some(other) => {
            Err(error!(Model, "CopyVarUpdate overwrites '{other}', which is no initializer"))
        }
        None => Ok(variables),
    }
}

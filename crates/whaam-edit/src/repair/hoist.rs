//! Moves the weights of subgraphs to the main graph, because only initializers there can train.
//!
//! A decoder that was exported with and without a KV cache is one If, and each branch may hold a
//! copy of the weights. Copies with the same name and value become one initializer.

use std::collections::HashMap;

use whaam_ir::Tensor;
use whaam_onnx::proto::{GraphProto, NodeProto, text};

use super::may_be_weight;
use crate::Editor;

pub(super) fn hoist_weights(editor: &mut Editor, repairs: &mut Vec<String>) {
    // The nodes are taken out while they change, so that the editor can still add initializers.
    let mut nodes = std::mem::take(&mut editor.document.graph_mut().node);
    let mut hoister = Hoister { editor, repairs, hoisted: HashMap::new() };
    for subgraph in nodes.iter_mut().flat_map(NodeProto::subgraphs_mut) {
        subgraph.visit(&mut |graph| hoister.hoist_from(graph));
    }
    editor.document.graph_mut().node = nodes;
}

struct Hoister<'a> {
    editor: &'a mut Editor,
    repairs: &'a mut Vec<String>,
    /// The last weight that was moved under each name of a subgraph.
    hoisted: HashMap<String, Hoisted>,
}

struct Hoisted {
    new_name: String,
    value: Tensor,
}

impl Hoister<'_> {
    fn hoist_from(&mut self, graph: &mut GraphProto) {
        let mut new_names = HashMap::new();
        for proto in std::mem::take(&mut graph.initializer) {
            // An initializer that is also an input is only that input's default.
            let is_input = graph.input.iter().any(|input| input.name == proto.name);
            match proto.decode() {
                Ok(value) if may_be_weight(&value) && !is_input => {
                    let name = text(&proto.name);
                    new_names.insert(name.to_string(), self.store(name, value));
                }
                _ => graph.initializer.push(proto),
            }
        }
        if new_names.is_empty() {
            return;
        }

        // A subgraph's output must be made inside it.
        for output in &mut graph.output {
            if let Some(new_name) = new_names.get(text(&output.name)) {
                let copy = self.editor.unique(new_name);
                graph.node.push(NodeProto::new("Identity", &[new_name], &[&copy]));
                output.name = Some(copy);
            }
        }
        graph.rename(|name| {
            if let Some(new_name) = new_names.get(name) {
                name.clone_from(new_name);
            }
        });
    }

    /// The name of an initializer of the main graph that holds `value`.
    fn store(&mut self, name: &str, value: Tensor) -> String {
        if let Some(earlier) = self.hoisted.get(name)
            && earlier.value == value
        {
            return earlier.new_name.clone();
        }
        // It needs a new name, since the old one may stand for something else in another subgraph.
        // This suffix is Optimum's, which the search for a weight's origin already looks past.
        let new_name = self.editor.store_new(&format!("{name}_merged_0"), value.clone());
        self.repairs.push(format!("moved '{name}' out of its subgraph, as '{new_name}'"));
        self.hoisted.insert(name.into(), Hoisted { new_name: new_name.clone(), value });
        new_name
    }
}

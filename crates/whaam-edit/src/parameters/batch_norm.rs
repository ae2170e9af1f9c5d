//! Makes the running statistics of BatchNormalization update, or stay.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

use whaam_ir::{Error, Result, bail, ensure};

use whaam_onnx::proto::{NodeProto, all_nodes, text};
use whaam_onnx::{Attribute, is_variable_update, needed_nodes};

use crate::Editor;

/// What BatchNormalization does in a training step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BatchNorm {
    /// Each node does what the file says.
    #[default]
    File,
    /// It uses the statistics of the batch, and updates the running ones.
    Update,
    /// It uses the running statistics, which stay.
    Freeze,
}

impl FromStr for BatchNorm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "file" => Ok(Self::File),
            "update" => Ok(Self::Update),
            "freeze" => Ok(Self::Freeze),
            _ => bail!(Options, "there is no batch_norm '{name}'; expected file, update or freeze"),
        }
    }
}

fn is_batch_norm(node: &NodeProto) -> bool {
    node.is("BatchNormalization")
}

pub(crate) fn freeze(node: &mut NodeProto) {
    if is_batch_norm(node) {
        node.attribute.retain(|own| text(&own.name) != "training_mode");
        node.output.truncate(1);
    }
}

impl Editor {
    /// Applies `mode` to the nodes that `judged` needs, and returns the initializers that now update.
    pub fn track_statistics(&mut self, mode: BatchNorm, judged: &str) -> Result<HashSet<String>> {
        let before = self.document.clone();
        if mode == BatchNorm::Freeze {
            self.document.graph_mut().visit_nodes(freeze);
            return Ok(HashSet::new());
        }
        let (graph, has_flag) = (before.graph(), before.opset() >= Some(14));
        let bodies = graph.node.iter().flat_map(NodeProto::subgraphs).map(|own| &own.node);
        let mut nested = bodies
            .chain(before.model.functions.iter().map(|own| &own.node))
            .flat_map(|nodes| all_nodes(nodes));
        ensure!(
            mode == BatchNorm::File || !nested.any(is_batch_norm),
            Unsupported,
            "a BatchNormalization inside a subgraph or a function cannot be made to update"
        );
        let trains = |node: &&NodeProto| {
            let as_filed = node
                .int("training_mode")
                .map_or(!has_flag && node.output.len() > 1, |flag| flag != 0);
            is_batch_norm(node) && (mode == BatchNorm::Update || as_filed)
        };
        let stored: HashSet<_> = graph.stored_names().collect();
        // The model may update them itself.
        let own_variables: HashSet<_> = graph
            .node
            .iter()
            .filter(|node| is_variable_update(node))
            .map(|node| node.operand(0))
            .collect();
        let (mut scales, mut outputs) = (HashMap::new(), HashMap::new());
        for node in needed_nodes(&graph.node, &[judged])?.into_iter().filter(trains) {
            let mut names = node.output.clone();
            names.resize(names.len().max(3), String::new());
            for (name, running) in names[1..].iter_mut().zip([3, 4].map(|at| node.operand(at))) {
                if name.is_empty() {
                    *name = self.unique(running);
                }
                ensure!(
                    mode == BatchNorm::File || stored.contains(running),
                    Unsupported,
                    "the statistic '{running}' is no initializer, so it cannot update"
                );
                if !stored.contains(running) || own_variables.contains(running) {
                    continue;
                }
                // Of several calls of one layer, the first updates it.
                match scales.insert(running.to_string(), node.operand(1)) {
                    Some(other) => ensure!(
                        other == node.operand(1),
                        Unsupported,
                        "two layers share the statistic '{running}'; repair the model, or freeze its BatchNorm"
                    ),
                    None => {
                        let update = self.unique(running);
                        self.push(NodeProto::of(
                            ("ai.graphcore", "CopyVarUpdate"),
                            &[running, name],
                            &[update],
                            Vec::new(),
                        ));
                    }
                }
            }
            outputs.insert(node.result(), names);
        }
        for node in &mut self.document.graph_mut().node {
            if let Some(names) = outputs.remove(node.result()) {
                freeze(node);
                node.output = names;
                node.attribute.extend(has_flag.then(|| Attribute::Int(1).named("training_mode")));
            }
        }
        Ok(scales.into_keys().collect())
    }
}

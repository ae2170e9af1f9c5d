//! Decides what BatchNormalization does in training, and makes its running statistics update.
//!
//! In training mode, the op gives the new running mean and variance as its second and third outputs,
//! but nothing in ONNX stores them. So a CopyVarUpdate is added for each, which makes the initializer
//! a variable that every training step overwrites.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

use whaam_ir::{Error, Result, bail, ensure};
use whaam_onnx::proto::{NodeProto, all_nodes, text};
use whaam_onnx::{Attribute, Document, needed_nodes};

use crate::Editor;

/// The opset that gave the op its attribute `training_mode`. Before that, a node was in training
/// mode if it had more than one output.
const TRAINING_MODE_SINCE: i64 = 14;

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

/// The names of the running means and variances that the model's nodes read.
pub fn running_statistics(document: &Document) -> HashSet<&str> {
    let mut names = HashSet::new();
    for node in all_nodes(&document.graph().node) {
        if is_batch_norm(node) {
            names.extend([node.operand(3), node.operand(4)]);
        }
    }
    names
}

/// Puts `node` in evaluation mode, if it is a BatchNormalization.
pub(crate) fn freeze(node: &mut NodeProto) {
    if is_batch_norm(node) {
        node.attribute.retain(|attribute| text(&attribute.name) != "training_mode");
        node.output.truncate(1);
    }
}

fn is_in_training_mode(node: &NodeProto, opset: Option<i64>) -> bool {
    match node.int("training_mode") {
        Some(flag) => flag != 0,
        None => opset < Some(TRAINING_MODE_SINCE) && node.output.len() > 1,
    }
}

/// Whether a subgraph or a function has a BatchNormalization. Those cannot overwrite a variable.
fn has_nested_batch_norm(document: &Document) -> bool {
    let subgraphs = document.graph().node.iter().flat_map(NodeProto::subgraphs);
    let mut bodies: Vec<_> = subgraphs.map(|subgraph| &subgraph.node).collect();
    bodies.extend(document.model.functions.iter().map(|function| &function.node));
    bodies.into_iter().any(|nodes| all_nodes(nodes).into_iter().any(is_batch_norm))
}

impl Editor {
    /// Applies `mode` to the nodes that the tensor `loss_input` needs. Returns the names of the
    /// initializers that have become variables.
    pub fn track_statistics(
        &mut self,
        mode: BatchNorm,
        loss_inputs: &[&str],
    ) -> Result<HashSet<String>> {
        if mode == BatchNorm::Freeze {
            self.document.graph_mut().visit_nodes(freeze);
            return Ok(HashSet::new());
        }
        let original = self.document.clone();
        ensure!(
            mode == BatchNorm::File || !has_nested_batch_norm(&original),
            Unsupported,
            "a BatchNormalization inside a subgraph or a function cannot be made to update"
        );

        let graph = original.graph();
        let opset = original.opset();
        let mut tracker = Tracker {
            mode,
            stored: graph.stored_names().collect(),
            variables: super::variables(graph),
            scales: HashMap::new(),
        };
        let mut new_outputs = HashMap::new();
        for node in needed_nodes(&graph.node, loss_inputs)? {
            let trains = mode == BatchNorm::Update || is_in_training_mode(node, opset);
            if is_batch_norm(node) && trains {
                new_outputs.insert(node.result(), tracker.track(self, node)?);
            }
        }

        for node in &mut self.document.graph_mut().node {
            let Some(outputs) = new_outputs.remove(node.result()) else { continue };
            node.attribute.retain(|attribute| text(&attribute.name) != "training_mode");
            node.output = outputs;
            if opset >= Some(TRAINING_MODE_SINCE) {
                node.attribute.push(Attribute::Int(1).named("training_mode"));
            }
        }
        Ok(tracker.scales.into_keys().map(String::from).collect())
    }
}

/// Adds the updates of running statistics, one for each.
struct Tracker<'g> {
    mode: BatchNorm,
    stored: HashSet<&'g str>,
    /// The initializers that the model overwrites itself.
    variables: HashSet<&'g str>,
    /// For each statistic that has an update, the name of its layer's scale, which tells layers apart.
    scales: HashMap<&'g str, &'g str>,
}

impl<'g> Tracker<'g> {
    /// Adds the updates for `node`, and returns the outputs that it must have for them.
    fn track(&mut self, editor: &mut Editor, node: &'g NodeProto) -> Result<Vec<String>> {
        let mut outputs = node.output.clone();
        outputs.resize(outputs.len().max(3), String::new());
        let scale = node.operand(1);
        let statistics = [node.operand(3), node.operand(4)];

        for (statistic, new_value) in statistics.into_iter().zip(&mut outputs[1..]) {
            if new_value.is_empty() {
                *new_value = editor.unique(statistic);
            }
            let is_stored = self.stored.contains(statistic);
            ensure!(
                is_stored || self.mode == BatchNorm::File,
                Unsupported,
                "the statistic '{statistic}' is no initializer, so it cannot update"
            );
            if !is_stored || self.variables.contains(statistic) {
                continue;
            }

            // Of several calls of one layer, only the first updates it.
            if let Some(earlier_scale) = self.scales.insert(statistic, scale) {
                ensure!(
                    earlier_scale == scale,
                    Unsupported,
                    "two layers share the statistic '{statistic}'; repair the model, or freeze its BatchNorm"
                );
                continue;
            }
            let updated = editor.unique(statistic);
            let update = NodeProto::new("CopyVarUpdate", &[statistic, new_value], &[&updated]);
            editor.push(update.in_domain("ai.graphcore"));
        }
        Ok(outputs)
    }
}

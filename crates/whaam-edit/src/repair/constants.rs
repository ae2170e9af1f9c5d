//! Finds weights that are stored in Constant nodes, and makes initializers of them.
//!
//! Paddle2ONNX keeps all of a model's weights that way, beside the constants of its formulas. Other
//! exporters keep only true constants there, such as masks and fixed filters. So these weights train
//! by default only in a model that has no others.

use std::collections::{HashMap, HashSet};

use whaam_ir::Tensor;
use whaam_onnx::Document;
use whaam_onnx::proto::{GraphProto, NodeProto, TensorProto, all_nodes, domain, text};

use super::may_be_weight;
use crate::Editor;
use crate::parameters::sources::{Read, Sources};
use crate::parameters::{Roles, roles};

/// What the names contain that Paddle2ONNX gives to the constants of its own formulas.
const PADDLE_HELPER: &str = "helper.constant.";
/// What Paddle names the results of its ops that make constants after.
const PADDLE_FILLS: [&str; 3] = ["fill_constant_", "assign_value_", "eager_tmp_"];

/// A Constant node that holds floats.
pub struct FloatConstant {
    /// The name of its output.
    pub name: String,
    /// What it seems to be.
    pub kind: ConstantKind,
    /// How many values it holds.
    pub count: usize,
}

/// What a Constant node of floats seems to be.
#[derive(Clone, Copy, PartialEq)]
pub enum ConstantKind {
    /// A weight of a layer.
    Weight,
    /// A running statistic of a BatchNormalization.
    Statistic,
    /// A constant of a formula, or a setting of an op.
    Other,
}

/// The Constant nodes of `document` that hold floats, in subgraphs too.
pub fn float_constants(document: &Document) -> Vec<FloatConstant> {
    let graph = document.graph();
    let nodes = all_nodes(&graph.node);
    if !nodes.iter().any(|node| node.is("Constant")) {
        return Vec::new();
    }
    let uses = Uses {
        sources: Sources::of(graph),
        roles: roles(graph),
        producers: nodes.iter().map(|&node| (node.result(), node)).collect(),
    };

    let mut constants = Vec::new();
    for node in nodes {
        if let Some(value) = float_value(node) {
            let name = node.result();
            let kind = uses.kind(name, &value);
            constants.push(FloatConstant { name: name.into(), kind, count: value.count() });
        }
    }
    constants
}

/// The names of all that must be initializers for the weights among `constants` to train.
pub fn weights_and_statistics(constants: &[FloatConstant]) -> HashSet<String> {
    let wanted = constants.iter().filter(|constant| constant.kind != ConstantKind::Other);
    wanted.map(|constant| constant.name.clone()).collect()
}

/// The value of `node`, if it is a well-formed Constant of floats. The importer reports any other.
fn float_value(node: &NodeProto) -> Option<Tensor> {
    let [attribute] = &node.attribute[..] else { return None };
    let has_one_output = node.output.len() == 1 && !node.result().is_empty();
    if !node.is("Constant") || !domain(&node.domain).is_empty() || !has_one_output {
        return None;
    }
    let value = match text(&attribute.name) {
        "value" if attribute.t.dtype().is_ok_and(|dtype| dtype.is_float()) => attribute.t.decode(),
        "value_floats" => Tensor::new(&attribute.floats, &[attribute.floats.len()]),
        "value_float" => Tensor::new(&[attribute.f?], &[]),
        _ => return None,
    };
    value.ok()
}

/// How a graph uses its tensors.
struct Uses<'g> {
    sources: Sources<'g>,
    roles: Roles<'g>,
    producers: HashMap<&'g str, &'g NodeProto>,
}

impl<'g> Uses<'g> {
    fn kind(&self, name: &str, value: &Tensor) -> ConstantKind {
        let reads = self.sources.reads_of(name);
        if reads.iter().any(|read| read.node.is("BatchNormalization") && read.position >= 3) {
            return ConstantKind::Statistic;
        }
        let has_role = self.roles.get(name).is_some_and(Option::is_some);
        let is_formula =
            name.contains(PADDLE_HELPER) || PADDLE_FILLS.iter().any(|op| name.starts_with(op));
        if reads.is_empty() || has_role || is_formula || !may_be_weight(value) {
            return ConstantKind::Other;
        }

        let is_weight = match value.count() {
            0 => false,
            // Formulas are full of single numbers, so a weight must show that it is one.
            1 => is_paddle_parameter(name) || reads.iter().any(|&read| self.is_of_layer(read)),
            // Only a mask has infinite values.
            _ => value.dtype().size() >= 2 && value.floats().iter().all(|x| x.is_finite()),
        };
        if is_weight { ConstantKind::Weight } else { ConstantKind::Other }
    }

    /// Whether `read` is a layer's of its weight or its bias.
    fn is_of_layer(&self, mut read: Read<'g>) -> bool {
        // The bias of a convolution may be given its axes first.
        if read.node.is("Reshape")
            && let [reshaped] = self.sources.reads_of(read.node.result())
        {
            read = *reshaped;
        }
        if !read.node.is("Add") {
            return read.position > 0 && is_layer(read.node);
        }
        let other = read.node.operand(usize::from(read.position == 0));
        let layer = self.producers.get(other).filter(|node| is_layer(node));
        layer.is_some_and(|layer| {
            let weight = self.producers.get(layer.operand(1));
            layer.input.len() == 2 && weight.is_some_and(|weight| weight.is("Constant"))
        })
    }
}

fn is_layer(node: &NodeProto) -> bool {
    let op_type = text(&node.op_type);
    matches!(op_type, "MatMul" | "Gemm" | "Conv" | "ConvTranspose" | "PRelu")
        || op_type.ends_with("Normalization")
}

/// Paddle numbers a layer's weights and biases, as in `linear_3.w_0` and `linear_3.b_0`.
fn is_paddle_parameter(name: &str) -> bool {
    name.contains(".w_") || name.contains(".b_")
}

/// Replaces the Constant nodes with these `names` by initializers. With `in_subgraphs`, those in a
/// subgraph become initializers there, for the next repair to move out.
pub(super) fn make_initializers(
    editor: &mut Editor,
    names: &HashSet<String>,
    in_subgraphs: bool,
    repairs: &mut Vec<String>,
) {
    let moved = take_constants(editor.document.graph_mut(), names);
    let mut count = moved.len();
    for Moved { name, value } in moved {
        editor.store(&name, value);
    }
    if in_subgraphs {
        let nodes = &mut editor.document.graph_mut().node;
        for subgraph in nodes.iter_mut().flat_map(NodeProto::subgraphs_mut) {
            subgraph.visit(&mut |graph| {
                for Moved { name, value } in take_constants(graph, names) {
                    graph
                        .initializer
                        .push(TensorProto { name: Some(name), ..TensorProto::of(&value) });
                    count += 1;
                }
            });
        }
    }
    if count > 0 {
        repairs.push(format!("made initializers of {count} of the Constant nodes"));
    }
}

struct Moved {
    name: String,
    value: Tensor,
}

/// Removes the Constant nodes with these `names` from `graph` itself.
fn take_constants(graph: &mut GraphProto, names: &HashSet<String>) -> Vec<Moved> {
    // A name that is defined twice is an error, which the importer must still get to see.
    let mut definitions: HashMap<String, usize> = HashMap::new();
    let inputs = graph.input.iter().map(|input| text(&input.name));
    let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    for name in inputs.chain(graph.stored_names()).chain(computed) {
        if names.contains(name) {
            *definitions.entry(name.into()).or_default() += 1;
        }
    }

    let mut moved = Vec::new();
    graph.node.retain(|node| {
        if definitions.get(node.result()) == Some(&1)
            && let Some(value) = float_value(node)
        {
            moved.push(Moved { name: node.result().into(), value });
            return false;
        }
        true
    });
    moved
}

//! Lets a custom loss call models: the trained one again, or another that is frozen.
//!
//! A siamese loss calls the trained model twice, on the inputs `left_x` and `right_x`, with the same
//! weights. Distillation calls a teacher, which brings its own weights, opset and functions. An input may
//! also be fed from any tensor, such as another model's output.

use std::collections::{HashMap, HashSet};

use whaam_ir::{Result, Tensor, bail};
use whaam_onnx::proto::{FunctionProto, GraphProto, NodeProto, ValueInfoProto, text};
use whaam_onnx::{Document, needed_nodes};

use crate::Editor;
use crate::editor::borrowed;
use crate::parameters::batch_norm;

/// What a call of a model reads.
pub struct Arguments<'a> {
    /// For some of the model's inputs, the tensor that feeds it.
    pub given: HashMap<String, String>,
    /// Each other input is an input of the whole graph, with this before its name.
    pub prefix: &'a str,
}

impl Editor {
    /// Calls `model`, which this document started as, and shares its weights. Returns the names that
    /// the tensors called `wanted` have in this call.
    pub fn call_again(
        &mut self,
        model: &Document,
        arguments: &Arguments<'_>,
        wanted: &[String],
    ) -> Result<Vec<String>> {
        let mut outputs = wanted.to_vec();
        let input_names = model.inputs().into_iter().map(|input| input.name);
        let fed: HashMap<_, _> = input_names.zip(self.inputs_for(model, arguments)?).collect();
        if arguments.prefix.is_empty() && fed.iter().all(|(input, source)| input == source) {
            return Ok(outputs);
        }

        // The nodes are copied. Initializers keep their names, and all other tensors get new ones.
        let graph = model.graph();
        let shared: HashSet<_> = graph.stored_names().collect();
        let namespace = match arguments.prefix {
            "" => format!("{}/", self.unique("call")),
            prefix => self.unique(&format!("call {prefix}")),
        };
        let rename = |name: &mut String| {
            if let Some(source) = fed.get(name.as_str()) {
                name.clone_from(source);
            } else if !shared.contains(name.as_str()) {
                name.insert_str(0, &namespace);
            }
        };

        let nodes = needed_nodes(&graph.node, &borrowed(wanted))?;
        let mut copy =
            GraphProto { node: nodes.into_iter().cloned().collect(), ..Default::default() };
        copy.rename(rename);
        for output in &mut outputs {
            rename(output);
        }
        self.document.graph_mut().node.extend(copy.node);
        Ok(outputs)
    }

    /// Calls another `model` in evaluation mode, and returns the names of its outputs.
    ///
    /// Its graph becomes a function, so that it keeps its own opset. A function cannot hold
    /// initializers, so its weights are stored in this graph and passed in.
    pub fn call_frozen(
        &mut self,
        model: &Document,
        arguments: &Arguments<'_>,
    ) -> Result<Vec<String>> {
        let mut arguments = self.inputs_for(model, arguments)?;
        let namespace = self.unique("frozen");
        let graph = model.graph();
        let mut body = FunctionProto {
            input: model.inputs().into_iter().map(|input| input.name).collect(),
            output: graph.output_names().into_iter().map(String::from).collect(),
            node: self.adopt_losses(model),
            opset_import: model.model.opset_import.clone(),
            ..Default::default()
        };
        for (name, value) in graph.stored_names().zip(stored_values(model)?) {
            arguments.push(self.store_new(&format!("{namespace}/{name}"), value));
            body.input.push(name.into());
        }

        // Its functions may have the same names as the trained model's, so they become overloads.
        let functions = &model.model.functions;
        for function in functions {
            let mut copy = function.clone();
            copy.overload = overload_in(&namespace, &function.overload);
            copy.node = frozen_nodes(copy.node, functions, &namespace);
            self.document.model_mut().functions.push(copy);
        }
        body.node = frozen_nodes(body.node, functions, &namespace);
        Ok(self.call_new_function(body, &borrowed(&arguments), &namespace))
    }

    /// Takes over the losses of `model`, and returns its nodes with their references to those updated.
    fn adopt_losses(&mut self, model: &Document) -> Vec<NodeProto> {
        let offset = self.document.losses.len();
        self.document.losses.extend(model.losses.iter().cloned());
        let mut nodes = model.graph().node.clone();
        for node in &mut nodes {
            if let Some(index) = node.loss_index() {
                *node = NodeProto::loss(offset + index, &borrowed(&node.input), node.result());
            }
        }
        nodes
    }

    /// The tensor that feeds each input of `model`. Inputs that this graph lacks for that are added.
    fn inputs_for(&mut self, model: &Document, arguments: &Arguments<'_>) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for input in model.input_protos() {
            if let Some(given) = arguments.given.get(text(&input.name)) {
                names.push(given.clone());
                continue;
            }
            let input = with_prefix(input, arguments.prefix);
            names.push(text(&input.name).to_string());
            if self.document.graph().input.iter().all(|existing| existing.name != input.name) {
                self.declare_input(input)?;
            }
        }
        Ok(names)
    }
}

/// `input` with `prefix` before its name and before the names of its axes, so that two calls may
/// have batches or sequences of different lengths.
fn with_prefix(input: &ValueInfoProto, prefix: &str) -> ValueInfoProto {
    let mut input = input.clone();
    input.name = Some(format!("{prefix}{}", text(&input.name)));
    if let Some(ty) = input.r#type.as_option_mut()
        && let Some(tensor) = ty.tensor_type.as_option_mut()
        && let Some(shape) = tensor.shape.as_option_mut()
    {
        for axis_name in shape.dim.iter_mut().filter_map(|dim| dim.dim_param.as_mut()) {
            // `?`, `-1` and `None` mean that an axis has no name, and must go on meaning that.
            if axis_name.contains(char::is_alphabetic) && axis_name != "None" {
                axis_name.insert_str(0, prefix);
            }
        }
    }
    input
}

/// The value of each of the graph's [`stored_names`](GraphProto::stored_names).
fn stored_values(model: &Document) -> Result<Vec<Tensor>> {
    let graph = model.graph();
    let mut values = Vec::new();
    for (proto, weight) in graph.initializer.iter().zip(&model.weights) {
        let Some(weight) = weight else {
            bail!(Unsupported, "the type of '{}' is not supported", text(&proto.name));
        };
        values.push(weight.clone());
    }
    for sparse in &graph.sparse_initializer {
        values.push(sparse.decode()?);
    }
    Ok(values)
}

fn overload_in(namespace: &str, overload: &Option<String>) -> Option<String> {
    Some(format!("{namespace}{}", text(overload)))
}

/// `nodes` in evaluation mode, with their calls of `functions` led to the overloads in `namespace`.
fn frozen_nodes(
    nodes: Vec<NodeProto>,
    functions: &[FunctionProto],
    namespace: &str,
) -> Vec<NodeProto> {
    let defined: HashSet<_> =
        functions.iter().map(|function| (&function.domain, &function.name)).collect();
    let mut graph = GraphProto { node: nodes, ..Default::default() };
    graph.visit_nodes(|node| {
        batch_norm::freeze(node);
        if node.is("Dropout") {
            // Without the input `training_mode`, it drops nothing.
            node.input.truncate(1);
        }
        if defined.contains(&(&node.domain, &node.op_type)) {
            node.overload = overload_in(namespace, &node.overload);
        }
    });
    graph.node
}

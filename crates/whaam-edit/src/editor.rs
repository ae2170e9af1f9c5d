//! Adds inputs, initializers, nodes and outputs to a document's main graph.
//!
//! Tensors are known by name, and no name may be defined twice, not even in a subgraph. An
//! [`Editor`] knows which are taken. The other modules add their own edits to it as methods.

use std::collections::HashSet;

use whaam_ir::{Result, Tensor, TensorType, ensure};
use whaam_onnx::proto::{
    GraphProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto, all_nodes, domain, text,
};
use whaam_onnx::{Attribute, Document};

/// The version of the standard domain for a model that did not import it.
const DEFAULT_OPSET: i64 = 13;

/// A document that is being changed.
pub struct Editor {
    /// The document so far.
    pub document: Document,
    /// The names that are defined, in subgraphs too, or have been handed out.
    taken: HashSet<String>,
}

/// The names that `graph` has before any node runs.
fn given_names(graph: &GraphProto) -> impl Iterator<Item = String> {
    let inputs = graph.input.iter().map(|input| text(&input.name));
    inputs.chain(graph.stored_names()).map(String::from)
}

impl Editor {
    /// Starts from `document`.
    pub fn new(document: Document) -> Self {
        let mut taken: HashSet<_> = given_names(document.graph()).collect();
        for node in all_nodes(&document.graph().node) {
            taken.extend(node.output.iter().cloned());
            for subgraph in node.subgraphs() {
                taken.extend(given_names(subgraph));
            }
        }
        Self { document, taken }
    }

    /// Reserves `name` or, if that is taken, `name` with a number.
    pub fn unique(&mut self, name: &str) -> String {
        // Counting from here instead of from 0 nearly always succeeds at once.
        let mut number = self.taken.len();
        let mut candidate = name.to_string();
        while !self.taken.insert(candidate.clone()) {
            candidate = format!("{name}_{number}");
            number += 1;
        }
        candidate
    }

    /// Reserves `prefix/name` or, if that is taken, `prefix/prefix/name`, and so on.
    pub(crate) fn unique_under(&mut self, prefix: &str, name: &str) -> String {
        let mut candidate = format!("{prefix}/{name}");
        while !self.taken.insert(candidate.clone()) {
            candidate = format!("{prefix}/{candidate}");
        }
        candidate
    }

    /// Adds an input. It fails if the name is taken.
    pub fn input(&mut self, name: &str, ty: &TensorType) -> Result<()> {
        self.declare_input(ValueInfoProto::of(name, ty))
    }

    /// Like [`input`](Self::input), with the type as ONNX describes it.
    pub(crate) fn declare_input(&mut self, info: ValueInfoProto) -> Result<()> {
        let name = text(&info.name);
        let is_new = !name.is_empty() && self.taken.insert(name.into());
        ensure!(is_new, Options, "a new input needs a new name, and '{name}' is taken");
        self.document.graph_mut().input.push(info);
        Ok(())
    }

    /// Makes the tensor called `name` an output.
    pub fn output(&mut self, name: &str, ty: &TensorType) {
        self.document.graph_mut().output.push(ValueInfoProto::of(name, ty));
    }

    /// Adds an initializer called exactly `name`. An input of that name is no longer one.
    pub fn store(&mut self, name: &str, value: Tensor) {
        // Before version 4 of the format, each initializer must be listed as an input too.
        if self.document.model.ir_version < Some(4) {
            self.document.graph_mut().input.push(ValueInfoProto::of(name, &value.ty()));
        }
        let proto = TensorProto { name: Some(name.into()), ..TensorProto::without_data(&value) };
        self.document.graph_mut().initializer.push(proto);
        self.document.weights.push(Some(value));
    }

    /// Adds an initializer under a [`unique`](Self::unique) name like `name`, and returns that.
    pub fn store_new(&mut self, name: &str, value: Tensor) -> String {
        let name = self.unique(name);
        self.store(&name, value);
        name
    }

    /// Adds a standard op with one output, and returns that output's name.
    pub fn op(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: Vec<(&str, Attribute)>,
    ) -> String {
        let output = self.unique(&format!("added/{op_type}"));
        let mut node = NodeProto::new(op_type, inputs, &[&output]);
        for (name, value) in attributes {
            node = node.with(name, value);
        }
        self.push(node);
        output
    }

    /// Adds a Constant node, and returns its output's name. Unlike an initializer, it is no parameter.
    pub fn constant(&mut self, value: Tensor) -> String {
        self.op("Constant", &[], vec![("value", Attribute::Tensor(value))])
    }

    /// Adds `node` after all others, and imports its domain if the model does not yet.
    pub fn push(&mut self, node: NodeProto) {
        let node_domain = domain(&node.domain);
        let imports = &mut self.document.model_mut().opset_import;
        if imports.iter().all(|import| domain(&import.domain) != node_domain) {
            let version = if node_domain.is_empty() { DEFAULT_OPSET } else { 1 };
            imports.push(OperatorSetIdProto::of(node_domain, version));
        }
        self.document.graph_mut().node.push(node);
    }
}

/// Borrows `names` in the form that [`NodeProto::new`] takes.
pub(crate) fn borrowed(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

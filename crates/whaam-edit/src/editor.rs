//! Adds inputs, initializers, nodes and outputs to a document's graph.

use std::collections::HashSet;
use std::sync::Arc;

use whaam_ir::{Result, Tensor, TensorType, ensure};

use whaam_onnx::proto::{
    NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto, all_nodes, domain, text,
};
use whaam_onnx::{Attribute, Document, dtype_code};

/// A document that is being changed.
pub struct Editor {
    /// The document so far.
    pub document: Document,
    pub(crate) taken: HashSet<String>,
}

impl Editor {
    /// Starts from `document`.
    pub fn new(document: Document) -> Self {
        let (graph, nodes) = (document.graph(), all_nodes(&document.graph().node));
        let graphs = nodes.iter().flat_map(|node| node.subgraphs()).chain([graph]);
        let given = graphs.flat_map(|graph| {
            graph.input.iter().map(|input| text(&input.name)).chain(graph.stored_names())
        });
        let taken = given
            .map(String::from)
            .chain(nodes.iter().flat_map(|node| node.output.clone()))
            .collect();
        Self { document, taken }
    }

    /// `prefix/name`, with the prefix repeated until nothing else has that name.
    pub fn fresh(&mut self, prefix: &str, name: &str) -> String {
        let mut names = std::iter::successors(Some(format!("{prefix}/{name}")), |name| {
            Some(format!("{prefix}/{name}"))
        });
        names.find(|name| self.taken.insert(name.clone())).unwrap_or_default()
    }

    /// `name`, or if that is taken, `name` with a number.
    pub fn unique(&mut self, name: &str) -> String {
        let mut names = [name.to_string()]
            .into_iter()
            .chain((self.taken.len()..).map(|number| format!("{name}_{number}")));
        names.find(|name| self.taken.insert(name.clone())).unwrap_or_default()
    }

    /// Adds an input.
    pub fn input(&mut self, name: &str, ty: &TensorType) -> Result<()> {
        self.declare_input(ValueInfoProto::of(name, ty))
    }

    /// Adds an input as ONNX describes it.
    pub fn declare_input(&mut self, info: ValueInfoProto) -> Result<()> {
        let name = text(&info.name);
        ensure!(
            !name.is_empty() && self.taken.insert(name.into()),
            Options,
            "a new input needs a new name, and '{name}' is taken"
        );
        self.document.graph_mut().input.push(info);
        Ok(())
    }

    /// Adds an output.
    pub fn output(&mut self, name: &str, ty: &TensorType) {
        self.document.graph_mut().output.push(ValueInfoProto::of(name, ty));
    }

    /// Adds an initializer. An input of that name is no longer one.
    pub fn store(&mut self, name: &str, value: Tensor) {
        let dims = value.shape().iter().map(|&len| len as i64).collect();
        let proto = TensorProto {
            name: Some(name.into()),
            dims,
            data_type: dtype_code(value.dtype()),
            ..Default::default()
        };
        // Until version 4 of the format, each initializer is listed as an input too.
        let listed = (self.document.model.ir_version < Some(4))
            .then(|| ValueInfoProto::of(name, &value.ty()));
        let graph = self.document.graph_mut();
        graph.input.extend(listed);
        graph.initializer.push(proto);
        self.document.weights.push(Some(value));
    }

    /// Adds an initializer under a name like `name`, and returns that.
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
        self.push(NodeProto::of(("", op_type), inputs, &[&output], attributes));
        output
    }

    /// Adds a Constant node.
    pub fn constant(&mut self, value: Tensor) -> String {
        self.op("Constant", &[], vec![("value", Attribute::Tensor(value))])
    }

    /// A domain that is new to the model is imported at version 1, and the standard one at 13.
    pub fn push(&mut self, node: NodeProto) {
        let (own, imports) =
            (domain(&node.domain), &mut Arc::make_mut(&mut self.document.model).opset_import);
        if imports.iter().all(|import| domain(&import.domain) != own) {
            imports.push(OperatorSetIdProto::of(own, if own.is_empty() { 13 } else { 1 }));
        }
        self.document.graph_mut().node.push(node);
    }
}

//! ONNX's protobuf messages as Rust structs, with helpers to inspect and build them.
//!
//! The structs are generated from `proto/onnx.proto` by `tests/generated.rs`. That schema lists only
//! the fields that whaam reads or changes. All others pass through as unknown fields, so a saved model
//! loses none of them.

use crate::Attribute;

#[allow(
    clippy::all,
    clippy::pedantic,
    missing_docs,
    non_camel_case_types,
    unused,
    reason = "generated code"
)]
mod generated {
    include!("../../proto/onnx.rs");
}

pub use generated::*;

/// The text of a string field. An absent string means an empty one.
pub fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

/// The name in a `domain` field. The standard domain has two names, of which this gives the empty one.
pub fn domain(field: &Option<String>) -> &str {
    match text(field) {
        "ai.onnx" => "",
        other => other,
    }
}

/// The value that `entries` give for `key`.
pub fn entry<'p>(entries: &'p [StringStringEntryProto], key: &str) -> Option<&'p str> {
    let found = entries.iter().find(|entry| text(&entry.key) == key)?;
    Some(text(&found.value))
}

/// The version that `imports` give the standard domain.
pub fn standard_opset(imports: &[OperatorSetIdProto]) -> Option<i64> {
    imports.iter().find(|import| domain(&import.domain).is_empty())?.version
}

/// `nodes`, followed by the nodes of their subgraphs, level by level.
pub fn all_nodes(nodes: &[NodeProto]) -> Vec<&NodeProto> {
    let mut all: Vec<_> = nodes.iter().collect();
    let mut next = 0;
    while let Some(&node) = all.get(next) {
        for subgraph in node.subgraphs() {
            all.extend(&subgraph.node);
        }
        next += 1;
    }
    all
}

impl StringStringEntryProto {
    /// An entry with this key and value.
    pub fn of(key: &str, value: impl ToString) -> Self {
        Self { key: Some(key.into()), value: Some(value.to_string()), ..Self::default() }
    }
}

impl OperatorSetIdProto {
    /// The import of `domain` at `version`.
    pub fn of(domain: &str, version: i64) -> Self {
        Self { domain: Some(domain.into()), version: Some(version), ..Self::default() }
    }
}

impl NodeProto {
    /// A node of the standard domain, without attributes.
    pub fn new(op_type: &str, inputs: &[&str], outputs: &[&str]) -> Self {
        Self {
            domain: Some(String::new()),
            op_type: Some(op_type.into()),
            input: inputs.iter().map(|&name| name.into()).collect(),
            output: outputs.iter().map(|&name| name.into()).collect(),
            ..Self::default()
        }
    }

    /// The same node in another domain.
    #[must_use]
    pub fn in_domain(self, domain: &str) -> Self {
        Self { domain: Some(domain.into()), ..self }
    }

    /// The same node with one more attribute.
    #[must_use]
    pub fn with(mut self, name: &str, value: Attribute) -> Self {
        self.attribute.push(value.named(name));
        self
    }

    /// Whether its op has this name, in whatever domain.
    pub fn is(&self, op_type: &str) -> bool {
        text(&self.op_type) == op_type
    }

    /// What messages call the node: its name, or else that of its first output.
    pub fn label(&self) -> &str {
        match text(&self.name) {
            "" => self.result(),
            name => name,
        }
    }

    /// The name of an input, which is empty if the input is left out.
    pub fn operand(&self, position: usize) -> &str {
        self.input.get(position).map_or("", String::as_str)
    }

    /// The name of the first output, which is empty if there is none.
    pub fn result(&self) -> &str {
        self.output.first().map_or("", String::as_str)
    }

    /// The attribute called `name`.
    pub fn find(&self, name: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|attribute| text(&attribute.name) == name)
    }

    /// The value of the integer attribute called `name`.
    pub fn int(&self, name: &str) -> Option<i64> {
        self.find(name)?.i
    }

    /// The graphs in this node's attributes.
    pub fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_option())
    }

    /// The graphs in this node's attributes, to change.
    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut GraphProto> {
        self.attribute.iter_mut().filter_map(|attribute| attribute.g.as_option_mut())
    }
}

impl GraphProto {
    /// The names of the outputs.
    pub fn output_names(&self) -> Vec<&str> {
        self.output.iter().map(|output| text(&output.name)).collect()
    }

    /// The names of the initializers, dense and sparse.
    pub fn stored_names(&self) -> impl Iterator<Item = &str> {
        let sparse = self.sparse_initializer.iter().map(|sparse| &*sparse.values);
        self.initializer.iter().chain(sparse).map(|tensor| text(&tensor.name))
    }

    /// Calls `change` on this graph, and then on all graphs that are nested in it.
    pub fn visit(&mut self, change: &mut dyn FnMut(&mut Self)) {
        change(self);
        for node in &mut self.node {
            for subgraph in node.subgraphs_mut() {
                subgraph.visit(change);
            }
        }
    }

    /// Calls `change` on each node, here and in nested graphs.
    pub fn visit_nodes(&mut self, mut change: impl FnMut(&mut NodeProto)) {
        self.visit(&mut |graph| {
            for node in &mut graph.node {
                change(node);
            }
        });
    }

    /// Calls `change` on each mention of a tensor's name, here and in nested graphs.
    pub fn rename(&mut self, mut change: impl FnMut(&mut String)) {
        self.visit(&mut |graph| graph.rename_here(&mut change));
    }

    fn rename_here(&mut self, change: &mut dyn FnMut(&mut String)) {
        let mut mentions: Vec<&mut String> = Vec::new();
        for infos in [&mut self.input, &mut self.output, &mut self.value_info] {
            mentions.extend(infos.iter_mut().filter_map(|info| info.name.as_mut()));
        }
        mentions.extend(self.initializer.iter_mut().filter_map(|tensor| tensor.name.as_mut()));
        for node in &mut self.node {
            mentions.extend(&mut node.input);
            mentions.extend(&mut node.output);
        }
        for name in mentions {
            if !name.is_empty() {
                change(name);
            }
        }
    }
}

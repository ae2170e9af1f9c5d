//! The generated protobuf types.

#![allow(missing_docs)]

use crate::Attribute;

#[allow(clippy::all, missing_docs, unused, reason = "generated code")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/generated.rs"));
}

pub use generated::onnx::*;

/// An absent string means an empty one.
pub fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

/// The value that `entries` give for `key`.
pub fn entry<'p>(entries: &'p [StringStringEntryProto], key: &str) -> Option<&'p str> {
    entries.iter().find(|entry| text(&entry.key) == key).map(|entry| text(&entry.value))
}

impl StringStringEntryProto {
    pub fn of(key: &str, value: impl ToString) -> Self {
        Self { key: Some(key.into()), value: Some(value.to_string()), ..Self::default() }
    }
}

impl NodeProto {
    pub fn is(&self, op_type: &str) -> bool {
        text(&self.op_type) == op_type
    }

    /// The name of an input, which is empty if it is left out.
    pub fn operand(&self, position: usize) -> &str {
        self.input.get(position).map_or("", String::as_str)
    }

    pub fn result(&self) -> &str {
        self.output.first().map_or("", String::as_str)
    }

    pub fn find(&self, attribute: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|own| text(&own.name) == attribute)
    }

    pub fn int(&self, attribute: &str) -> Option<i64> {
        self.find(attribute)?.i
    }

    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut GraphProto> {
        self.attribute.iter_mut().filter_map(|attribute| attribute.g.as_option_mut())
    }

    /// The graphs in this node's attributes.
    pub fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_option())
    }
}

impl GraphProto {
    /// Calls `change` on this graph and then on all that are nested in it.
    pub fn visit(&mut self, change: &mut dyn FnMut(&mut Self)) {
        change(self);
        self.node
            .iter_mut()
            .flat_map(NodeProto::subgraphs_mut)
            .for_each(|graph| graph.visit(change));
    }

    pub fn visit_nodes(&mut self, mut change: impl FnMut(&mut NodeProto)) {
        self.visit(&mut |graph| graph.node.iter_mut().for_each(&mut change));
    }

    /// Calls `change` on each mention of a tensor, here and in nested graphs.
    pub fn rename(&mut self, mut change: impl FnMut(&mut String)) {
        self.visit(&mut |graph| {
            let infos =
                graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
            let named = infos
                .map(|info| &mut info.name)
                .chain(graph.initializer.iter_mut().map(|tensor| &mut tensor.name));
            let used = graph
                .node
                .iter_mut()
                .flat_map(|node| node.input.iter_mut().chain(&mut node.output));
            named.flatten().chain(used).filter(|name| !name.is_empty()).for_each(&mut change);
        });
    }

    /// The names of the initializers, dense and sparse.
    pub fn stored_names(&self) -> impl Iterator<Item = &str> {
        let sparse = self.sparse_initializer.iter().map(|sparse| &*sparse.values);
        self.initializer.iter().chain(sparse).map(|tensor| text(&tensor.name))
    }
}

/// The standard domain has two names, of which this gives the empty one.
pub fn domain(field: &Option<String>) -> &str {
    if text(field) == "ai.onnx" { "" } else { text(field) }
}

pub fn standard_opset(imports: &[OperatorSetIdProto]) -> Option<i64> {
    imports.iter().find(|import| domain(&import.domain).is_empty())?.version
}

/// `nodes` and all that are nested in them.
pub fn all_nodes(nodes: &[NodeProto]) -> Vec<&NodeProto> {
    let (mut all, mut next): (Vec<_>, _) = (nodes.iter().collect(), 0);
    while let Some(&node) = all.get(next) {
        all.extend(node.subgraphs().flat_map(|graph| &graph.node));
        next += 1;
    }
    all
}

impl NodeProto {
    pub fn of(
        (domain, op_type): (&str, &str),
        inputs: &[impl AsRef<str>],
        outputs: &[impl AsRef<str>],
        attributes: Vec<(&str, Attribute)>,
    ) -> Self {
        Self {
            domain: Some(domain.into()),
            op_type: Some(op_type.into()),
            input: inputs.iter().map(|name| name.as_ref().into()).collect(),
            output: outputs.iter().map(|name| name.as_ref().into()).collect(),
            attribute: attributes.into_iter().map(|(name, value)| value.named(name)).collect(),
            ..Self::default()
        }
    }
}

impl OperatorSetIdProto {
    pub fn of(domain: &str, version: i64) -> Self {
        Self { domain: Some(domain.into()), version: Some(version), ..Self::default() }
    }
}

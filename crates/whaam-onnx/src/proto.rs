//! The generated protobuf types.

#[allow(clippy::all, missing_docs, unused, reason = "generated code")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/generated.rs"));
}

pub(crate) use generated::onnx::*;

/// An absent string means an empty one.
pub(crate) fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

/// The value that `entries` give for `key`.
pub(crate) fn entry<'p>(entries: &'p [StringStringEntryProto], key: &str) -> Option<&'p str> {
    entries.iter().find(|entry| text(&entry.key) == key).map(|entry| text(&entry.value))
}

impl StringStringEntryProto {
    pub(crate) fn of(key: &str, value: impl ToString) -> Self {
        Self { key: Some(key.into()), value: Some(value.to_string()), ..Self::default() }
    }
}

impl NodeProto {
    /// The graphs in this node's attributes.
    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_option())
    }
}

impl GraphProto {
    /// The names of the initializers, dense and sparse.
    pub(crate) fn stored_names(&self) -> impl Iterator<Item = &str> {
        let sparse = self.sparse_initializer.iter().map(|sparse| &*sparse.values);
        self.initializer.iter().chain(sparse).map(|tensor| text(&tensor.name))
    }
}

/// The standard domain has two names, of which this gives the empty one.
pub(crate) fn domain(field: &Option<String>) -> &str {
    if text(field) == "ai.onnx" { "" } else { text(field) }
}

pub(crate) fn standard_opset(imports: &[OperatorSetIdProto]) -> Option<i64> {
    imports.iter().find(|import| domain(&import.domain).is_empty())?.version
}

/// `nodes` and all that are nested in them.
pub(crate) fn all_nodes(nodes: &[NodeProto]) -> Vec<&NodeProto> {
    let (mut all, mut next): (Vec<_>, _) = (nodes.iter().collect(), 0);
    while let Some(&node) = all.get(next) {
        all.extend(node.subgraphs().flat_map(|graph| &graph.node));
        next += 1;
    }
    all
}

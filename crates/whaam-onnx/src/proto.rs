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
    pub(crate) fn is(&self, op_type: &str) -> bool {
        text(&self.op_type) == op_type
    }

    /// The name of an input, which is empty if it is left out.
    pub(crate) fn operand(&self, position: usize) -> &str {
        self.input.get(position).map_or("", String::as_str)
    }

    pub(crate) fn result(&self) -> &str {
        self.output.first().map_or("", String::as_str)
    }

    pub(crate) fn find(&self, attribute: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|own| text(&own.name) == attribute)
    }

    pub(crate) fn int(&self, attribute: &str) -> Option<i64> {
        self.find(attribute)?.i
    }

    pub(crate) fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut GraphProto> {
        self.attribute.iter_mut().filter_map(|attribute| attribute.g.as_option_mut())
    }

    /// The graphs in this node's attributes.
    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_option())
    }
}

impl GraphProto {
    /// Calls `change` on this graph and then on all that are nested in it.
    pub(crate) fn visit(&mut self, change: &mut dyn FnMut(&mut Self)) {
        change(self);
        self.node
            .iter_mut()
            .flat_map(NodeProto::subgraphs_mut)
            .for_each(|graph| graph.visit(change));
    }

    pub(crate) fn visit_nodes(&mut self, mut change: impl FnMut(&mut NodeProto)) {
        self.visit(&mut |graph| graph.node.iter_mut().for_each(&mut change));
    }

    /// Calls `change` on each mention of a tensor, here and in nested graphs.
    pub(crate) fn rename(&mut self, mut change: impl FnMut(&mut String)) {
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

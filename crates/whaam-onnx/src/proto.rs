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

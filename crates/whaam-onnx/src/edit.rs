//! Appends inputs, nodes and outputs to a document's graph.

use std::collections::HashSet;
use std::sync::Arc;

use whaam_ir::{Result, TensorType, ensure};

use crate::proto::{GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto, text};
use crate::{Attribute, Document};

/// A document that is being added to.
pub struct Editor {
    /// The document so far.
    pub document: Document,
    taken: HashSet<String>,
}

impl Editor {
    /// Starts from `document`.
    pub fn new(document: Document) -> Self {
        let graph = document.graph();
        let inputs = graph.input.iter().map(|input| text(&input.name));
        let stored = graph.initializer.iter().map(|tensor| text(&tensor.name));
        let taken = inputs
            .chain(stored)
            .map(String::from)
            .chain(graph.node.iter().flat_map(|node| node.output.clone()))
            .collect();
        Self { document, taken }
    }

    fn graph(&mut self) -> &mut GraphProto {
        Arc::make_mut(&mut self.document.model).graph.get_or_insert_default()
    }

    /// `prefix/name`, with the prefix repeated until nothing else has that name.
    pub(crate) fn fresh(&mut self, prefix: &str, name: &str) -> String {
        let mut names = std::iter::successors(Some(format!("{prefix}/{name}")), |name| {
            Some(format!("{prefix}/{name}"))
        });
        names.find(|name| self.taken.insert(name.clone())).unwrap_or_default()
    }

    /// Adds an input.
    pub fn input(&mut self, name: &str, ty: &TensorType) -> Result<()> {
        ensure!(
            !name.is_empty() && self.taken.insert(name.into()),
            Options,
            "a new input needs a new name, and '{name}' is taken"
        );
        self.graph().input.push(ValueInfoProto::of(name, ty));
        Ok(())
    }

    pub(crate) fn output(&mut self, name: &str, ty: &TensorType) {
        self.graph().output.push(ValueInfoProto::of(name, ty));
    }

    /// Adds a standard op with one output, and returns that output's name.
    pub fn op(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: Vec<(&str, Attribute)>,
    ) -> String {
        let output =
            self.fresh("added", &format!("{op_type}_{}", self.document.graph().node.len()));
        self.node(
            ("", op_type),
            inputs.iter().map(|&name| name.into()).collect(),
            vec![output.clone()],
            attributes,
        );
        output
    }

    /// A domain that is new to the model is imported at version 1.
    pub(crate) fn node(
        &mut self,
        (domain, op_type): (&str, &str),
        input: Vec<String>,
        output: Vec<String>,
        attributes: Vec<(&str, Attribute)>,
    ) {
        let attribute = attributes.into_iter().map(|(name, value)| value.named(name)).collect();
        self.graph().node.push(NodeProto {
            domain: Some(domain.into()),
            op_type: Some(op_type.into()),
            input,
            output,
            attribute,
            ..Default::default()
        });
        let imports = &mut Arc::make_mut(&mut self.document.model).opset_import;
        if !domain.is_empty() && imports.iter().all(|import| text(&import.domain) != domain) {
            imports.push(OperatorSetIdProto {
                domain: Some(domain.into()),
                version: Some(1),
                ..Default::default()
            });
        }
    }
}

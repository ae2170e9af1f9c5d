//! The hook by which a caller reads some ops differently from the standard.
//!
//! A tool may give an op another meaning than ONNX does. Its [`Dialect`] sees each node just before
//! the node is lowered, and rewrites it into a standard node with that meaning: it may change the
//! attributes, put ops before the inputs, and put ops after the outputs. PopART's sessions have one.

use whaam_ir::{Builder, Result, Val};

use crate::Attribute;
use crate::import::node::Node;
use crate::ops::{self, Operator};
use crate::proto::{AttributeProto, domain};

/// Another tool's reading of ONNX.
pub trait Dialect {
    /// The node's leading outputs. For an op that the tool reads as ONNX does, that is `node.lower()`.
    ///
    /// It is called for the built-in ops of every domain, in subgraphs and functions too.
    fn lower<'b>(&self, node: DialectNode<'_, 'b>) -> Result<Vec<Val<'b>>>;
}

/// A node that a [`Dialect`] may rewrite before it [lowers](Self::lower) it. The model stays as it is.
pub struct DialectNode<'n, 'b> {
    node: Node<'n, 'b>,
    operator: &'static Operator,
    /// These replace the node's attributes of the same names.
    new_attributes: Vec<AttributeProto>,
}

impl<'n, 'b> DialectNode<'n, 'b> {
    pub(crate) fn new(node: Node<'n, 'b>, operator: &'static Operator) -> Self {
        Self { node, operator, new_attributes: Vec::new() }
    }

    /// The op's domain, which is empty for the standard one.
    pub fn domain(&self) -> &'n str {
        domain(&self.node.proto.domain)
    }

    /// The op's name, such as `Conv`.
    pub fn op_type(&self) -> &'n str {
        self.node.op_type()
    }

    /// The builder that the node's core ops go to.
    pub fn builder(&self) -> &'b Builder {
        self.node.b
    }

    /// The version of the standard that the node is read by.
    pub fn opset(&self) -> i64 {
        self.node.opset
    }

    /// Reads this node by another version of the standard.
    pub fn set_opset(&mut self, opset: i64) {
        self.node.opset = opset;
    }

    /// The inputs. An optional one that the node leaves out is `None`.
    pub fn inputs(&self) -> &[Option<Val<'b>>] {
        &self.node.inputs
    }

    /// Like [`inputs`](Self::inputs), to replace them.
    pub fn inputs_mut(&mut self) -> &mut [Option<Val<'b>>] {
        &mut self.node.inputs
    }

    /// The input at `position`, unless the node leaves it out.
    pub fn input(&self, position: usize) -> Option<Val<'b>> {
        self.node.optional(position)
    }

    /// Replaces or adds the input at `position`.
    pub fn set_input(&mut self, position: usize, value: Val<'b>) {
        if self.node.inputs.len() <= position {
            self.node.inputs.resize(position + 1, None);
        }
        self.node.inputs[position] = Some(value);
    }

    /// Whether the model gives the node this attribute.
    pub fn has_attribute(&self, name: &str) -> bool {
        self.node.has_attribute(name)
    }

    /// Whether the model gives the node this integer attribute, and it is not 0.
    pub fn flag(&self, name: &'static str) -> Result<bool> {
        self.node.flag(name, false)
    }

    /// An integer attribute in the model, which must be there and be at least 1.
    pub fn count(&self, name: &'static str) -> Result<usize> {
        Ok(self.node.count(name, None)? as usize)
    }

    /// A list of integers among the node's attributes in the model.
    pub fn ints(&self, name: &'static str) -> Result<Option<Vec<i64>>> {
        self.node.ints(name)
    }

    /// A string among the node's attributes in the model.
    pub fn string(&self, name: &'static str) -> Result<Option<String>> {
        self.node.string(name)
    }

    /// Replaces or adds an attribute for [`lower`](Self::lower).
    pub fn set_attribute(&mut self, name: &str, value: Attribute) {
        self.new_attributes.push(value.named(name));
    }

    /// Lowers the rewritten node as the standard has it, and gives its leading outputs.
    pub fn lower(self) -> Result<Vec<Val<'b>>> {
        let Self { node, operator, new_attributes } = self;
        // A node may hold large tensors and subgraphs, so it is copied only if it has to be.
        if new_attributes.is_empty() {
            return ops::lower_built_in(node, operator);
        }
        let mut proto = node.proto.clone();
        for attribute in new_attributes {
            proto.attribute.retain(|old| old.name != attribute.name);
            proto.attribute.push(attribute);
        }
        ops::lower_built_in(Node { proto: &proto, ..node }, operator)
    }
}

//! Adds the nodes of a custom loss, and of a gradient, to a model.
//!
//! A custom loss is appended to a working copy of the model as ordinary ONNX nodes, so that one
//! import lowers both. Only whaam reads that copy, and it is never saved.

mod calls;
mod gradient;

use whaam_onnx::proto::{FunctionProto, NodeProto, OperatorSetIdProto};
use whaam_onnx::{Attribute, INTERNAL_DOMAIN, LowerLoss, OPSETS};

pub use self::calls::Arguments;
use crate::Editor;
use crate::editor::borrowed;

impl Editor {
    /// Adds a built-in loss, which `lower` computes from `operands`, and returns its output's name.
    pub fn loss(&mut self, operands: &[&str], lower: LowerLoss) -> String {
        self.core_ops("added/Loss", operands, lower)
    }

    /// Adds a node that `lower` builds from core ops, and returns its output's name, which is like
    /// `name`. Unlike a standard op, it can depend on the types of its `operands`.
    pub fn core_ops(&mut self, name: &str, operands: &[&str], lower: LowerLoss) -> String {
        let output = self.unique(name);
        self.push(NodeProto::loss(self.document.losses.len(), operands, &output));
        self.document.losses.push(lower);
        output
    }

    /// Adds an op as the newest opset has it, whatever the model's own opset is, and returns the
    /// names of its outputs. An op of another domain is written `domain.Op`.
    ///
    /// The node is wrapped in a function, because only a function can have an opset of its own.
    pub fn newest_op(
        &mut self,
        op: &str,
        inputs: &[&str],
        output_count: usize,
        attributes: Vec<(&str, Attribute)>,
    ) -> Vec<String> {
        let input = numbered("input", inputs.len());
        let output = numbered("output", output_count);
        let (domain, op_type) = op.rsplit_once('.').unwrap_or(("", op));
        let mut node =
            NodeProto::new(op_type, &borrowed(&input), &borrowed(&output)).in_domain(domain);
        for (name, value) in attributes {
            node = node.with(name, value);
        }
        let opset_import = vec![OperatorSetIdProto::of("", newest_opset_for(op, &node))];
        let function =
            FunctionProto { input, output, node: vec![node], opset_import, ..Default::default() };
        self.call_new_function(function, inputs, &format!("loss/{op}"))
    }

    /// Adds `function` under a name like `name` and one call of it, and returns the call's outputs.
    fn call_new_function(
        &mut self,
        mut function: FunctionProto,
        inputs: &[&str],
        name: &str,
    ) -> Vec<String> {
        let name = self.unique(name);
        let mut outputs = Vec::new();
        for output in &function.output {
            outputs.push(self.unique(&format!("{name}/{output}")));
        }
        let call = NodeProto::new(&name, inputs, &borrowed(&outputs)).in_domain(INTERNAL_DOMAIN);
        self.push(NodeProto { name: Some(name.clone()), ..call });

        function.domain = Some(INTERNAL_DOMAIN.into());
        function.name = Some(name);
        self.document.model_mut().functions.push(function);
        outputs
    }
}

fn numbered(stem: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{stem}{number}")).collect()
}

/// The newest opset in which `op` has the attributes of `node`. Later ones made some into inputs.
fn newest_opset_for(op: &str, node: &NodeProto) -> i64 {
    let has = |attribute| node.find(attribute).is_some();
    match op {
        "Slice" if has("starts") => 9,
        "Squeeze" | "Unsqueeze" | "Split" if has("axes") || has("split") => 12,
        _ if op.starts_with("Reduce") && has("axes") => 12,
        _ => *OPSETS.end(),
    }
}

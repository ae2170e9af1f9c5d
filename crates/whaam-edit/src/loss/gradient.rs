//! Adds ONNX's Gradient op to a model, for further outputs or for a term of a custom loss.

use std::collections::HashSet;

use whaam_ir::{Result, TensorType};
use whaam_onnx::proto::NodeProto;
use whaam_onnx::{Attribute, GRADIENT_DOMAIN, LowerLoss, needed_nodes};

use crate::Editor;
use crate::editor::borrowed;

impl Editor {
    /// Adds an output `grad/x` for the gradient of the sum of `y` with respect to each `x` in `wrt`.
    /// `types` are the types of `wrt`.
    pub fn gradients(&mut self, y: String, wrt: &[String], types: &[TensorType]) {
        let mut outputs = Vec::new();
        for (name, ty) in wrt.iter().zip(types) {
            let output = self.unique_under("grad", name);
            self.output(&output, ty);
            outputs.push(output);
        }

        // The op also takes the inputs that `y` may depend on, but that get no gradient.
        let inputs = self.document.inputs().into_iter().map(|input| input.name);
        let others: Vec<_> = inputs.filter(|name| !wrt.contains(name)).collect();
        self.push(gradient_node(y, wrt, others, &outputs));
    }

    /// Adds the gradient of the sum of `y` with respect to `x`, for whaam alone to read, and returns
    /// its name.
    pub fn gradient(&mut self, y: &str, x: &str) -> String {
        let output = self.unique("loss/grad");
        self.push(gradient_node(y.into(), &[x.into()], Vec::new(), std::slice::from_ref(&output)));
        output
    }

    /// Adds the tensor `jacobian/x`, which `lower` computes from `y` and `x`, and returns its name.
    pub fn jacobian(&mut self, y: &str, x: &str, lower: LowerLoss) -> String {
        let output = self.unique_under("jacobian", x);
        let node = NodeProto::loss(self.document.losses.len(), &[y, x], &output);
        // As in a Gradient op, this keeps the importer from merging `x` with another tensor.
        self.push(node.with("xs", Attribute::Texts(vec![x.into()])));
        self.document.losses.push(lower);
        output
    }

    /// `name`, and all tensors that it is computed from.
    pub fn sources_of<'e>(&'e self, name: &'e str) -> Result<HashSet<&'e str>> {
        let nodes = needed_nodes(&self.document.graph().node, &[name])?;
        let mut sources: HashSet<_> = nodes.into_iter().flat_map(NodeProto::reads).collect();
        sources.insert(name);
        Ok(sources)
    }
}

fn gradient_node(y: String, wrt: &[String], others: Vec<String>, outputs: &[String]) -> NodeProto {
    let operands = [wrt, &others].concat();
    let node = NodeProto::new("Gradient", &borrowed(&operands), &borrowed(outputs))
        .in_domain(GRADIENT_DOMAIN)
        .with("y", Attribute::Text(y))
        .with("xs", Attribute::Texts(wrt.to_vec()));
    if others.is_empty() { node } else { node.with("zs", Attribute::Texts(others)) }
}

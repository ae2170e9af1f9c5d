//! Adds ONNX's Gradient op to a model, which gives it gradients as further outputs.

use whaam_ir::TensorType;
use whaam_onnx::proto::NodeProto;
use whaam_onnx::{Attribute, GRADIENT_DOMAIN};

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
        let operands = [wrt, &others].concat();
        let mut node = NodeProto::new("Gradient", &borrowed(&operands), &borrowed(&outputs))
            .in_domain(GRADIENT_DOMAIN)
            .with("y", Attribute::Text(y))
            .with("xs", Attribute::Texts(wrt.to_vec()));
        if !others.is_empty() {
            node = node.with("zs", Attribute::Texts(others));
        }
        self.push(node);
    }
}

//! Adds ONNX's Gradient op to a model.

use whaam_ir::TensorType;
use whaam_onnx::proto::NodeProto;
use whaam_onnx::{Attribute, GRADIENT_DOMAIN};

use crate::Editor;

impl Editor {
    /// Adds an output for the gradient of the sum of `y` with respect to each of `wrt`.
    pub fn gradients(&mut self, y: String, wrt: &[(&str, &TensorType)]) {
        let inputs = self.document.inputs().into_iter().map(|input| input.name);
        let zs: Vec<_> = inputs.filter(|name| wrt.iter().all(|x| x.0 != name)).collect();
        let (xs, outputs): (Vec<_>, Vec<_>) =
            wrt.iter().map(|x| (x.0.to_string(), self.fresh("grad", x.0))).unzip();
        outputs.iter().zip(wrt).for_each(|(name, x)| self.output(name, x.1));
        let mut attributes = vec![("y", Attribute::Text(y)), ("xs", Attribute::Texts(xs.clone()))];
        attributes.extend((!zs.is_empty()).then(|| ("zs", Attribute::Texts(zs.clone()))));
        self.push(NodeProto::of(
            (GRADIENT_DOMAIN, "Gradient"),
            &[xs, zs].concat(),
            &outputs,
            attributes,
        ));
    }
}

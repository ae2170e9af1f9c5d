//! Decides which of a model's initializers a session may change.
//!
//! In PopART any initializer may be overwritten from the host, and any float among them trains. That is
//! far more than whaam's own trainer takes for weights, so its table of parameters is widened here.

use std::collections::HashSet;

use whaam_onnx::proto::all_nodes;
use whaam_onnx::{Document, ParameterTable};

/// The ops whose settings decide the shapes of their results.
const SHAPE_DECIDING_OPS: [&str; 4] = ["Resize", "Upsample", "Range", "OneHot"];

/// A model's initializers, as a session sees them.
pub(crate) struct Parameters {
    /// What it marks as trainable becomes state that the host can write.
    pub table: ParameterTable,
    /// The tensors that ops read as settings, such as running statistics or Clip's bounds. They get no
    /// update from the optimiser.
    pub settings: HashSet<String>,
}

impl Parameters {
    /// All floats of at least 16 bits may change, but for those that a shape follows from.
    pub fn of(document: &Document) -> Self {
        let mut settings = HashSet::new();
        let mut decides_shape = HashSet::new();
        for node in all_nodes(&document.graph().node) {
            // PopART trains an exponent like any weight.
            if node.is("Pow") {
                continue;
            }
            for (position, name) in node.input.iter().enumerate() {
                if whaam_edit::role(node, position).is_none() {
                    continue;
                }
                settings.insert(name.clone());
                if SHAPE_DECIDING_OPS.iter().any(|op_type| node.is(op_type)) {
                    decides_shape.insert(name);
                }
            }
        }

        let mut table = whaam_edit::find_parameters(document);
        for parameter in &mut table.parameters {
            parameter.trainable = !parameter.is_variable
                && parameter.ty.dtype.size() > 1
                && !decides_shape.contains(&parameter.name);
        }
        Self { table, settings }
    }
}

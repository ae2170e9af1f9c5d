//! The parameters of a session of PopART's interface.

use std::collections::HashSet;

use whaam_onnx::proto::all_nodes;
use whaam_onnx::{Document, ParameterTable};

use super::{find_parameters, role};

/// A table in which all floats may change, but for those that a shape follows from. Also gives
/// the names of those that are no weights, such as running statistics.
pub fn find_popart_parameters(document: &Document) -> (ParameterTable, HashSet<String>) {
    let (mut table, mut fixed, mut settings) =
        (find_parameters(document), HashSet::new(), HashSet::new());
    for node in all_nodes(&document.graph().node).into_iter().filter(|node| !node.is("Pow")) {
        let decides_shapes =
            ["Resize", "Upsample", "Range", "OneHot"].iter().any(|name| node.is(name));
        for (_, name) in node.input.iter().enumerate().filter(|own| role(node, own.0).is_some()) {
            settings.insert(name.clone());
            fixed.extend(decides_shapes.then_some(name));
        }
    }
    for own in &mut table.parameters {
        own.trainable = !own.is_variable && own.ty.dtype.size() > 1 && !fixed.contains(&own.name);
    }
    (table, settings)
}

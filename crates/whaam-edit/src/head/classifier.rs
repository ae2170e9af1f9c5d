//! Reads the last nodes of a classifier, as scikit-learn's converter writes them.
//!
//! Such a model ends in probabilities, not logits. It usually wraps them in a ZipMap, which makes a
//! dictionary from class to probability for each example, and it lists the classes in an attribute.

use whaam_ir::{Result, Tensor};
use whaam_onnx::Document;
use whaam_onnx::proto::{NodeProto, domain, text};

use crate::Editor;

/// The most ZipMap and Identity nodes that are looked through. A graph with a cycle is only refused
/// later, so the search needs a limit.
const MAX_WRAPPERS: usize = 15;

/// The classes that the graph itself names, unless they are just the numbers from 0.
pub fn class_labels(document: &Document) -> Option<Vec<String>> {
    let nodes = document.graph().node.iter().filter(|node| domain(&node.domain) == "ai.onnx.ml");
    let labels = nodes.flat_map(|node| &node.attribute).find(|attribute| {
        let is_empty = attribute.ints.is_empty() && attribute.strings.is_empty();
        text(&attribute.name).starts_with("classlabels_") && !is_empty
    })?;
    if labels.strings.is_empty() && labels.ints.iter().copied().eq(0..labels.ints.len() as i64) {
        return None;
    }
    let names = labels.strings.iter().map(|bytes| String::from_utf8_lossy(bytes).into());
    Some(names.chain(labels.ints.iter().map(ToString::to_string)).collect())
}

/// The tensor in which a classifier gives each class a number.
pub struct Scores {
    /// The tensor's name.
    pub name: String,
    /// Whether they are probabilities that do not come straight from a Softmax. A loss looks through
    /// a Softmax by itself.
    pub are_probabilities: bool,
}

/// The scores in `output`: the tensor behind it if it is a ZipMap, and else itself.
pub fn scores(document: &Document, output: &str) -> Scores {
    let mut name = output;
    let mut is_zipped = false;
    for _ in 0..MAX_WRAPPERS {
        match producer(document, name) {
            Some(node) if node.is("ZipMap") || node.is("Identity") => {
                is_zipped |= node.is("ZipMap");
                name = node.operand(0);
            }
            _ => break,
        }
    }

    let are_probabilities = match producer(document, name) {
        // These ops could give anything, but the converter ends its own formulas with them.
        Some(node) if matches!(text(&node.op_type), "Concat" | "Div" | "Cast") => {
            is_zipped || output == "probabilities"
        }
        Some(node) => gives_probabilities(node),
        None => false,
    };
    Scores { name: if is_zipped { name } else { output }.into(), are_probabilities }
}

fn producer<'g>(document: &'g Document, name: &str) -> Option<&'g NodeProto> {
    document.graph().node.iter().find(|node| node.output.iter().any(|output| output == name))
}

fn gives_probabilities(node: &NodeProto) -> bool {
    match text(&node.op_type) {
        "LinearClassifier" => {
            let transform = node.find("post_transform");
            transform.is_some_and(|transform| transform.s.as_deref() != Some(b"NONE"))
        }
        "SVMClassifier" => node.find("prob_a").is_some_and(|fit| !fit.floats.is_empty()),
        "Normalizer" | "TreeEnsembleClassifier" => true,
        _ => false,
    }
}

impl Editor {
    /// The name of logits for a cross-entropy on `output`. For probabilities, their logarithm is added.
    pub fn logits(&mut self, output: &str) -> Result<String> {
        let Scores { name, are_probabilities } = scores(&self.document, output);
        if !are_probabilities {
            return Ok(name);
        }
        // A probability of 0 would give an infinite loss.
        let tiny = self.constant(Tensor::new(&[1e-30_f32], &[])?);
        let tiny = self.newest_op("CastLike", &[&tiny, &name], 1, Vec::new()).remove(0);
        let positive = self.op("Add", &[&name, &tiny], Vec::new());
        Ok(self.op("Log", &[&positive], Vec::new()))
    }
}

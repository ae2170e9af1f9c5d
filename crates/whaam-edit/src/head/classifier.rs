//! The conventions of classifiers that scikit-learn's converter writes.

use whaam_ir::{Result, Tensor};

use whaam_onnx::Document;
use whaam_onnx::proto::{NodeProto, domain, text};

use crate::Editor;

/// The classes that the graph itself names, unless they are the numbers from 0.
pub fn class_labels(document: &Document) -> Option<Vec<String>> {
    let nodes = document.graph().node.iter().filter(|node| domain(&node.domain) == "ai.onnx.ml");
    let mut attributes = nodes.flat_map(|node| &node.attribute);
    let labels = attributes.find(|own| {
        text(&own.name).starts_with("classlabels_") && own.ints.len() + own.strings.len() > 0
    })?;
    let names = labels.strings.iter().map(|bytes| String::from_utf8_lossy(bytes).into());
    let is_plain =
        labels.strings.is_empty() && labels.ints.iter().copied().eq(0..labels.ints.len() as i64);
    (!is_plain).then(|| names.chain(labels.ints.iter().map(ToString::to_string)).collect())
}

/// The tensor behind `output` if that is a ZipMap, and whether it holds probabilities that
/// do not come straight from a Softmax.
pub fn scores(document: &Document, output: &str) -> (String, bool) {
    let producer = |name: &str| {
        document.graph().node.iter().find(|node| node.output.iter().any(|own| own == name))
    };
    let passes_on = |node: &&NodeProto| node.is("ZipMap") || node.is("Identity");
    let chain = std::iter::successors(Some(output), |name| {
        Some(producer(name).filter(passes_on)?.operand(0))
    });
    let chain: Vec<_> = chain.take(16).collect();
    let (name, is_zipped) = (
        chain[chain.len() - 1],
        chain.iter().filter_map(|name| producer(name)).any(|node| node.is("ZipMap")),
    );
    let is_probability = producer(name).is_some_and(|node| match text(&node.op_type) {
        "LinearClassifier" => {
            node.find("post_transform").is_some_and(|own| own.s.as_deref() != Some(b"NONE"))
        }
        "SVMClassifier" => node.find("prob_a").is_some_and(|own| !own.floats.is_empty()),
        "Normalizer" | "TreeEnsembleClassifier" => true,
        "Concat" | "Div" | "Cast" => is_zipped || output == "probabilities",
        _ => false,
    });
    (if is_zipped { name } else { output }.into(), is_probability)
}

impl Editor {
    /// The name of logits that a cross-entropy on `output` can judge.
    pub fn logits(&mut self, output: &str) -> Result<String> {
        let (scores, is_probability) = scores(&self.document, output);
        if !is_probability {
            return Ok(scores);
        }
        let least = self.constant(Tensor::new(&[1e-30_f32], &[])?);
        let least = self.newest_op("CastLike", &[&least, &scores], 1, Vec::new()).remove(0);
        let positive = self.op("Add", &[&scores, &least], Vec::new());
        Ok(self.op("Log", &[&positive], Vec::new()))
    }
}

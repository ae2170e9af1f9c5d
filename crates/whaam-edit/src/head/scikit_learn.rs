//! The conventions of scikit-learn's converter, skl2onnx, for the outputs of a classifier.
//!
//! Such a model has two: each example's label, and `probabilities`. It usually wraps those in a
//! ZipMap, which makes a dictionary from class to probability for each example. An estimator without
//! `predict_proba` puts the raw scores of its `decision_function` under the same name.

use std::collections::HashSet;

use whaam_ir::DType;
use whaam_onnx::Document;
use whaam_onnx::proto::{NodeProto, domain, text};

use super::nodes::Nodes;
use super::tail::{Ending, is_no_and_yes};

/// The name of the scores where there is no ZipMap.
const PROBABILITIES: &str = "probabilities";

/// The classes that the graph itself names, unless they are just the numbers from 0.
///
/// Only nodes that give an output count: the members of an ensemble have their own classes.
pub fn class_labels(document: &Document) -> Option<Vec<String>> {
    if super::has_new_head(document) {
        return None;
    }
    let nodes = Nodes::new(document);
    let outputs = document.graph().output_names();
    let labels = outputs.iter().find_map(|output| labels_behind(&nodes, output))?;
    let are_positions = labels.iter().enumerate().all(|(class, name)| *name == class.to_string());
    (!are_positions).then_some(labels)
}

fn labels_behind<'g>(nodes: &Nodes<'g>, mut name: &'g str) -> Option<Vec<String>> {
    loop {
        let node = nodes.producer(name)?;
        match text(&node.op_type) {
            "Identity" | "Cast" | "Reshape" | "Squeeze" | "Flatten" | "Normalizer" => {
                name = node.operand(0);
            }
            "ArrayFeatureExtractor" if nodes.is_constant(node.operand(0)) => {
                return labels_picked_by(nodes, node);
            }
            _ => return labels_listed_in(node),
        }
    }
}

/// The classes in the attributes of a ZipMap, or of an op such as LinearClassifier.
fn labels_listed_in(node: &NodeProto) -> Option<Vec<String>> {
    if domain(&node.domain) != "ai.onnx.ml" {
        return None;
    }
    let labels = node.attribute.iter().find(|attribute| {
        let is_empty = attribute.ints.is_empty() && attribute.strings.is_empty();
        text(&attribute.name).starts_with("classlabels_") && !is_empty
    })?;
    let names = labels.strings.iter().map(|bytes| String::from_utf8_lossy(bytes).into());
    Some(names.chain(labels.ints.iter().map(ToString::to_string)).collect())
}

/// The classes in `classes[argmax(scores)]`, with which an estimator that has no op of its own ends.
fn labels_picked_by<'g>(nodes: &Nodes<'g>, lookup: &'g NodeProto) -> Option<Vec<String>> {
    nodes.made_by(nodes.unwrapped(lookup.operand(1)), "ArgMax")?;
    let classes = nodes.value(lookup.operand(0))?;
    match classes.dtype() {
        DType::String => Some(classes.texts().map(String::from).collect()),
        dtype if dtype.is_float() => Some(classes.floats().iter().map(f64::to_string).collect()),
        dtype if dtype.is_plain() => Some(classes.integers().iter().map(i128::to_string).collect()),
        _ => None,
    }
}

/// The tensor behind `output` if that is a ZipMap, and else `output` itself.
pub(super) fn behind_zip_map<'g>(nodes: &Nodes<'g>, output: &'g str) -> &'g str {
    match nodes.made_by(nodes.behind(output, "Identity"), "ZipMap") {
        Some(zip_map) => nodes.behind(zip_map.operand(0), "Identity"),
        None => output,
    }
}

/// What the scores of `node` are, if it is one of the classifiers of `ai.onnx.ml`.
pub(super) fn classifier_ending(node: &NodeProto) -> Option<Ending> {
    let floats = |name| node.find(name).map_or(&[][..], |attribute| &attribute.floats);
    let raw_ending = match text(&node.op_type) {
        "LinearClassifier" => Ending::Logits,
        "SVMClassifier" if floats("prob_a").is_empty() => Ending::Logits,
        "SVMClassifier" => Ending::Distribution,
        // A forest's leaves hold shares of votes. Those of boosted trees have either sign.
        "TreeEnsembleClassifier" if floats("class_weights").iter().any(|&leaf| leaf < 0.0) => {
            Ending::Logits
        }
        "TreeEnsembleClassifier" => Ending::Distribution,
        _ => return None,
    };
    let has_two_classes = labels_listed_in(node).is_some_and(|labels| labels.len() == 2);
    Some(match node.find("post_transform").and_then(|transform| transform.s.as_deref()) {
        Some(b"SOFTMAX") => Ending::Softmax,
        Some(b"SOFTMAX_ZERO") => Ending::Distribution,
        // The two scores are opposites, so their sigmoids add up to 1.
        Some(b"LOGISTIC") if has_two_classes => Ending::Distribution,
        Some(b"LOGISTIC") => Ending::Sigmoid,
        // A probit turns probabilities into scores.
        Some(b"PROBIT") => Ending::Logits,
        _ => raw_ending,
    })
}

/// The tensors that the model calls probabilities, each traced back through its wrappers.
pub(super) fn named_probabilities<'g>(nodes: &Nodes<'g>) -> HashSet<&'g str> {
    let mut sources = HashSet::new();
    for output in nodes.document.graph().output_names() {
        let scores = behind_zip_map(nodes, output);
        if scores != output || output == PROBABILITIES {
            sources.insert(nodes.unwrapped(scores));
        }
    }
    sources
}

/// What one of the [`named_probabilities`] holds, if it is a `predict_proba` that the converter has
/// spelled out in plain ops.
///
/// There are too many such formulas to recognise each. So the output's name is believed, unless the
/// scores are those of a `decision_function`.
pub(super) fn formula_ending<'g>(nodes: &Nodes<'g>, source: &'g str) -> Option<Ending> {
    let node = nodes.producer(source)?;
    if is_decision_function(nodes, source) {
        return None;
    }
    match text(&node.op_type) {
        // One column from each of several yes-or-no classifiers.
        "Concat" if !is_no_and_yes(nodes, node) => Some(Ending::Probabilities),
        "Concat" | "Div" | "Exp" | "Sum" | "Mul" | "ReduceMean" | "Normalizer" => {
            Some(Ending::Distribution)
        }
        _ => None,
    }
}

/// Whether a linear model's or an SVM's raw scores reach `name` with nothing to bound them.
fn is_decision_function<'g>(nodes: &Nodes<'g>, name: &'g str) -> bool {
    let mut pending = vec![name];
    let mut seen = HashSet::new();
    while let Some(name) = pending.pop() {
        if !seen.insert(name) {
            continue;
        }
        let Some(node) = nodes.producer(name) else { continue };
        match text(&node.op_type) {
            "MatMul" | "Gemm" | "Conv" | "LinearRegressor" | "SVMRegressor" => return true,
            "Add" | "Sub" | "Mul" | "Sum" | "Concat" => {
                pending.extend(node.input.iter().map(String::as_str));
            }
            "Identity"
            | "Cast"
            | "Neg"
            | "Div"
            | "Reshape"
            | "Slice"
            | "ReduceSum"
            | "ReduceMean"
            | "ArrayFeatureExtractor"
            | "Normalizer" => pending.push(node.operand(0)),
            // Its first output is the label.
            _ if node.result() != name && classifier_ending(node) == Some(Ending::Logits) => {
                return true;
            }
            _ => {}
        }
    }
    false
}

//! Says why a model has nothing to train, and what the user can do about it.

use std::collections::BTreeMap;

use whaam_edit::ConstantKind;
use whaam_onnx::Parameter;
use whaam_onnx::proto::{ValueInfoProto, all_nodes, text};

use crate::model::TYPICAL;
use crate::trainer::quantized::{fixed_weights, why_fixed};
use crate::{Model, Options, Repair};

/// How many names a reason lists.
const SHOWN_NAMES: usize = 3;

/// Why no gradient gets from the tensor `output` to a weight that trains, in whole sentences.
/// `model` is the one that was imported for training, whose table says what the `options` chose.
pub(super) fn explain(model: &Model, output: &str, options: &Options) -> String {
    let parameters = &model.table.parameters;
    let chosen: Vec<_> = parameters.iter().filter(|parameter| parameter.trainable).collect();

    let mut reasons = Vec::new();
    if !chosen.is_empty() {
        reasons.push(why_unreached(model, output, &chosen));
    } else if !options.freeze.is_empty() {
        reasons.push(format!("The option freeze, {:?}, leaves no weight to train", options.freeze));
    }
    reasons.extend(weights_out_of_reach(model, options));
    if reasons.is_empty() {
        reasons.push(why_none_is_a_weight(parameters));
    }
    reasons.join(". ")
}

fn why_unreached(model: &Model, output: &str, chosen: &[&Parameter]) -> String {
    let names = listed(chosen.iter().map(|parameter| format!("'{}'", parameter.name)));
    let mut document = model.document.clone();
    document.graph_mut().output =
        vec![ValueInfoProto { name: Some(output.into()), ..Default::default() }];
    match whaam_onnx::diagnose(&document, &model.table, &TYPICAL) {
        Ok(diagnosis) if !diagnosis.gradient_stops.is_empty() => {
            let stops = listed(diagnosis.gradient_stops);
            format!("The gradient stops at {stops}; take the loss on a tensor before that")
        }
        Ok(diagnosis) if diagnosis.unsupported.is_empty() => {
            format!("It is not computed from the weights that train: {names}")
        }
        // The diagnosis does not know the user's custom ops.
        _ => format!("No path with a gradient leads to it from the weights that train: {names}"),
    }
}

/// A sentence for each form in which the model keeps weights that do not train.
fn weights_out_of_reach(model: &Model, options: &Options) -> Vec<String> {
    let document = &model.document;
    let nodes = all_nodes(&document.graph().node);
    let has_op = |part: &str| nodes.iter().any(|node| text(&node.op_type).contains(part));

    let mut reasons = Vec::new();
    if has_op("TreeEnsemble") {
        reasons.push("Trees have no weights that gradients can change".into());
    }
    if has_op("SVM") {
        reasons.push("A support vector machine has no weights that gradients can change".into());
    }
    if options.lora.is_none() {
        reasons.extend(fixed_weights(model).first().map(|weight| why_fixed(model, weight)));
    }
    let mut parameters = model.table.parameters.iter();
    if options.freeze.is_empty()
        && let Some(idle) =
            parameters.find(|found| !found.trainable && found.quantization().is_some())
    {
        reasons
            .push(format!("Quantised weights such as '{}' train if --train names them", idle.name));
    }

    let mut constants = whaam_edit::float_constants(document);
    constants.retain(|constant| constant.kind == ConstantKind::Weight);
    if !constants.is_empty() {
        let names = listed(constants.iter().map(|constant| format!("'{}'", constant.name)));
        reasons.push(format!("The Constant nodes {names} train only if --train names them"));
    }
    let mut subgraphs = nodes.iter().flat_map(|node| node.subgraphs());
    if options.repair == Repair::None && subgraphs.any(|graph| !graph.initializer.is_empty()) {
        reasons.push("With --repair none, weights inside a subgraph do not train".into());
    }
    if !document.graph().sparse_initializer.is_empty() {
        reasons.push("Sparse initializers do not train".into());
    }
    let mut bodies = document.model.functions.iter().flat_map(|function| &function.node);
    if bodies.any(|node| node.is("Constant")) {
        reasons.push("Constants inside the model's functions do not train".into());
    }
    reasons
}

fn why_none_is_a_weight(parameters: &[Parameter]) -> String {
    if parameters.is_empty() {
        return "The model stores no weights. If they are among its inputs, export it again with them"
            .into();
    }
    let mut by_reason: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for parameter in parameters {
        by_reason.entry(parameter.reason).or_default().push(format!("'{}'", parameter.name));
    }
    let groups: Vec<_> = by_reason
        .into_iter()
        .map(|(reason, names)| format!("{} ({reason})", listed(names)))
        .collect();
    format!("None of its floats counts as a weight, unless --train names it: {}", groups.join("; "))
}

/// The first few of `items`, and how many more there are.
fn listed(items: impl IntoIterator<Item = String>) -> String {
    let items: Vec<_> = items.into_iter().collect();
    if items.len() <= SHOWN_NAMES {
        return items.join(", ");
    }
    format!("{} and {} more", items[..SHOWN_NAMES].join(", "), items.len() - SHOWN_NAMES)
}

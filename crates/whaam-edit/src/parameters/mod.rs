//! Finds a model's parameters, and decides which of them train.

pub(crate) mod batch_norm;
pub(crate) mod sources;

use std::collections::{HashMap, HashSet};

use whaam_ir::{DType, Tensor, TensorType};
use whaam_onnx::proto::{GraphProto, NodeProto, domain, text};
use whaam_onnx::{Document, Parameter, ParameterTable, Place, Site, is_variable_update};

use self::sources::{Sources, is_dummy_affine};

/// Why a tensor at input `position` of `node` is no weight.
pub fn role(node: &NodeProto, position: usize) -> Option<&'static str> {
    match (text(&node.op_type), position) {
        _ if is_dummy_affine((node, position)) => Some("a stand-in that a GroupNorm does not have"),
        ("BatchNormalization", 3..) => Some("a running statistic of BatchNormalization"),
        ("Resize" | "Upsample" | "Clip" | "Pow" | "Pad" | "Dropout" | "OneHot", 1..)
        | ("Range", _)
        | ("NonMaxSuppression", 2..)
        | ("STFT", 2) => Some("a setting of an op, not a weight"),
        ("QuantizeLinear" | "DequantizeLinear", 1..)
        | ("MatMulNBits" | "DynamicQuantizeMatMul" | "GatherBlockQuantized", 2 | 3)
        | ("MatMulIntegerToFloat", 2..6)
        | ("QAttention", 3 | 4) => Some("a quantisation scale"),
        (op_type, _) if op_type.starts_with("QLinear") => Some("a quantisation scale"),
        ("RotaryEmbedding", 1..) | ("GroupQueryAttention", 7 | 8) => Some("a table of rotations"),
        _ => None,
    }
}

/// For each name that is read, why it is no weight, if it is read as a setting anywhere.
fn collect_roles<'g>(graph: &'g GraphProto, roles: &mut HashMap<&'g str, Option<&'static str>>) {
    graph.output.iter().for_each(|output| _ = roles.entry(text(&output.name)).or_default());
    for node in graph.node.iter().rev() {
        node.subgraphs().for_each(|subgraph| collect_roles(subgraph, roles));
        // Exporters tie equal tensors through Identity nodes.
        let passed_on = node.output.first().filter(|_| text(&node.op_type) == "Identity");
        let passed_on = passed_on.and_then(|output| *roles.get(output.as_str())?);
        for (position, input) in node.input.iter().enumerate() {
            let seen = roles.entry(input).or_default();
            *seen = seen.or(role(node, position)).or(passed_on);
        }
    }
}

/// One parameter for each float initializer.
pub fn find_parameters(document: &Document) -> ParameterTable {
    let (graph, mut roles) = (document.graph(), HashMap::new());
    collect_roles(graph, &mut roles);
    let sources = Sources::of(graph);
    let updates = graph.node.iter().filter(|node| is_variable_update(node));
    let variables: HashSet<_> =
        updates.filter_map(|node| node.input.first()).map(String::as_str).collect();
    let describe = |(initializer, weight): (usize, &Option<Tensor>)| {
        let name = text(&graph.initializer[initializer].name);
        let is_variable = variables.contains(name);
        let ty = weight.as_ref().filter(|weight| weight.dtype().is_float() || is_variable)?.ty();
        let origin = sources.origin(name);
        let (trainable, reason) =
            match (roles.get(name), sources.is_parameter(name, origin.as_deref())) {
                (None, _) => (false, "no node reads it"),
                _ if is_variable => (false, "a variable that the model overwrites"),
                _ if ty.dtype.size() < 2 => (false, "weights of under 16 bits cannot be trained"),
                (_, Some(true)) => (true, "the exporter marks it as a parameter"),
                (_, Some(false)) => (false, "the exporter marks it as a buffer or a constant"),
                (Some(Some(role)), _) => (false, *role),
                _ if ty.rank() == 0 => (false, "a scalar constant"),
                _ if is_scale(name, &sources) => (false, "a quantisation scale"),
                _ => (true, "a float initializer"),
            };
        let sites = vec![Site { place: Place::Initializer(initializer), transposed: false }];
        Some(Parameter { name: name.into(), origin, ty, trainable, is_variable, reason, sites })
    };
    ParameterTable {
        parameters: document.weights.iter().enumerate().filter_map(describe).collect(),
    }
}

/// Adds the weights that the linear models of `ai.onnx.ml` hold in attributes.
pub(crate) fn add_attributes(table: &mut ParameterTable, document: &Document) {
    let nodes = &document.graph().node;
    let is_linear = |node: &&NodeProto| {
        domain(&node.domain) == "ai.onnx.ml"
            && (node.is("LinearClassifier") || node.is("LinearRegressor"))
            && nodes.iter().filter(|other| other.label() == node.label()).count() == 1
    };
    for node in nodes.iter().filter(is_linear) {
        for attribute in ["coefficients", "intercepts"] {
            let len = node.find(attribute).map_or(0, |own| own.floats.len());
            table.parameters.extend((len > 0).then(|| Parameter {
                name: format!("{}.{attribute}", node.label()),
                origin: None,
                ty: TensorType::known(DType::F32, &[len]),
                trainable: true,
                is_variable: false,
                reason: "the weights of a linear model",
                sites: vec![Site {
                    place: Place::Attribute(node.label().into(), attribute),
                    transposed: false,
                }],
            }));
        }
    }
}

/// ONNX Runtime's quantiser stores the scale of `w_quantized` as `w_scale`, and multiplies by it.
fn is_scale(name: &str, sources: &Sources<'_>) -> bool {
    name.strip_suffix("_scale")
        .is_some_and(|stem| !sources.reads_of(&format!("{stem}_quantized")).is_empty())
}

//! Finds a model's parameters, and decides which of them train.
//!
//! ONNX does not say which initializers are weights. Running statistics, the bounds of a Clip and
//! quantisation scales are stored in just the same way. Where the exporter left metadata, that
//! decides. Otherwise it is how the nodes use a tensor. Each parameter records the reason, which
//! `whaam inspect` shows.

pub(crate) mod batch_norm;
pub(crate) mod quantized;
pub(crate) mod sources;

use std::collections::{HashMap, HashSet};

use whaam_ir::{DType, TensorType};
use whaam_onnx::proto::{GraphProto, NodeProto, domain, text};
use whaam_onnx::{Document, Parameter, ParameterTable, Place, Site, is_variable_update};

use self::sources::{Read, Sources};
use crate::Detector;

/// The reason of the constants with which a detector makes boxes.
pub const DETECTOR_DECODING: &str = "a fixed part of a detector's decoding";
const QUANTISATION_SCALE: &str = "a quantisation scale";

/// What the input at `position` of `node` is, if it is known to be no weight.
pub fn role(node: &NodeProto, position: usize) -> Option<&'static str> {
    if (Read { node, position }).is_group_norm_stand_in() {
        return Some("a stand-in that a GroupNorm does not have");
    }
    match (text(&node.op_type), position) {
        ("BatchNormalization", 3..) => Some("a running statistic of BatchNormalization"),
        ("Resize" | "Upsample" | "Clip" | "Pow" | "Pad" | "Dropout" | "OneHot", 1..)
        | ("Range", _)
        | ("NonMaxSuppression", 2..)
        | ("STFT", 2) => Some("a setting of an op, not a weight"),
        ("QuantizeLinear" | "DequantizeLinear", 1..)
        | ("MatMulNBits" | "DynamicQuantizeMatMul" | "GatherBlockQuantized", 2 | 3)
        | ("MatMulIntegerToFloat", 2..6)
        | ("MatMulBnb4", 2)
        | ("QGemm", 1 | 4 | 7)
        | ("DynamicQuantizeLSTM" | "QEmbedLayerNormalization", 8..)
        | ("QAttention", 3 | 4) => Some(QUANTISATION_SCALE),
        (op_type, _) if op_type.starts_with("QLinear") => Some(QUANTISATION_SCALE),
        ("RotaryEmbedding", 1..) | ("GroupQueryAttention", 7 | 8) => Some("a table of rotations"),
        _ => None,
    }
}

/// Every name that is read, with the [`role`] of one of its reads if any has one.
pub(crate) type Roles<'g> = HashMap<&'g str, Option<&'static str>>;

pub(crate) fn roles(graph: &GraphProto) -> Roles<'_> {
    let mut roles = Roles::new();
    collect_roles(graph, &mut roles);
    roles
}

fn collect_roles<'g>(graph: &'g GraphProto, roles: &mut Roles<'g>) {
    for output in graph.output_names() {
        roles.entry(output).or_default();
    }
    // Going backwards, the role of an Identity's result is known when its input is reached.
    for node in graph.node.iter().rev() {
        for subgraph in node.subgraphs() {
            collect_roles(subgraph, roles);
        }
        // Exporters store equal tensors once, and pass them to their readers through Identity nodes.
        let passed_on = match node.output.first() {
            Some(output) if node.is("Identity") => roles.get(output.as_str()).copied().flatten(),
            _ => None,
        };
        for (position, input) in node.input.iter().enumerate() {
            let known = roles.entry(input).or_default();
            *known = known.or(role(node, position)).or(passed_on);
        }
    }
}

/// The names of the initializers that the nodes of `graph` overwrite.
fn variables(graph: &GraphProto) -> HashSet<&str> {
    let updates = graph.node.iter().filter(|node| is_variable_update(node));
    updates.filter_map(|node| node.input.first()).map(String::as_str).collect()
}

/// One parameter for each initializer that holds floats or is a variable.
pub fn find_parameters(document: &Document) -> ParameterTable {
    let graph = document.graph();
    let roles = roles(graph);
    let sources = Sources::of(graph);
    let variables = variables(graph);
    let decoding = Detector::of(document).map(|head| head.decoding_constants).unwrap_or_default();

    let mut parameters = Vec::new();
    for (position, weight) in document.weights.iter().enumerate() {
        let Some(weight) = weight else { continue };
        let name = text(&graph.initializer[position].name);
        let is_variable = variables.contains(name);
        if !weight.dtype().is_float() && !is_variable {
            continue;
        }
        let mut parameter = Parameter {
            name: name.into(),
            origin: sources.origin(name),
            ty: weight.ty(),
            trainable: true,
            is_variable,
            reason: "",
            sites: vec![Site { place: Place::Initializer(position), transposed: false }],
        };
        match decide(&parameter, &roles, &sources) {
            Decision::Trains(_) if decoding.contains(&parameter.name) => {
                parameter.trainable = false;
                parameter.reason = DETECTOR_DECODING;
            }
            Decision::Trains(reason) => parameter.reason = reason,
            Decision::Frozen(reason) => {
                parameter.trainable = false;
                parameter.reason = reason;
            }
        }
        parameters.push(parameter);
    }
    ParameterTable { parameters }
}

/// Whether a parameter trains by default, and why.
enum Decision {
    Trains(&'static str),
    Frozen(&'static str),
}

/// First comes what makes training impossible, then what the exporter says, and then guesses.
fn decide(parameter: &Parameter, roles: &Roles<'_>, sources: &Sources<'_>) -> Decision {
    let name = parameter.name.as_str();
    let Some(&role) = roles.get(name) else { return Decision::Frozen("no node reads it") };
    if parameter.is_variable {
        return Decision::Frozen("a variable that the model overwrites");
    }
    if parameter.ty.dtype.size() < 2 {
        return Decision::Frozen("weights of under 16 bits cannot be trained");
    }

    if let Some(is_parameter) = sources.is_parameter(name, parameter.origin.as_deref()) {
        return if is_parameter {
            Decision::Trains("the exporter marks it as a parameter")
        } else {
            Decision::Frozen("the exporter marks it as a buffer or a constant")
        };
    }

    if let Some(role) = role {
        Decision::Frozen(role)
    } else if parameter.ty.rank() == 0 {
        Decision::Frozen("a scalar constant")
    } else if is_scale(name, sources) {
        Decision::Frozen(QUANTISATION_SCALE)
    } else {
        Decision::Trains("a float initializer")
    }
}

/// ONNX Runtime's quantiser stores the scale of `w_quantized` as `w_scale`, and applies it with an
/// ordinary Mul. So only the names show what it is.
fn is_scale(name: &str, sources: &Sources<'_>) -> bool {
    let Some(stem) = name.strip_suffix("_scale") else { return false };
    !sources.reads_of(&format!("{stem}_quantized")).is_empty()
}

/// The weights that the linear models of `ai.onnx.ml` hold in attributes, named `node.attribute`.
pub(crate) fn attribute_parameters(document: &Document) -> Vec<Parameter> {
    let nodes = &document.graph().node;
    let mut parameters = Vec::new();
    for node in nodes {
        let is_linear_model = domain(&node.domain) == "ai.onnx.ml"
            && (node.is("LinearClassifier") || node.is("LinearRegressor"));
        // The weights are written back to the node with this label, so only one may have it.
        let label = node.label();
        if !is_linear_model || nodes.iter().filter(|other| other.label() == label).count() > 1 {
            continue;
        }
        for name in ["coefficients", "intercepts"] {
            let len = node.find(name).map_or(0, |attribute| attribute.floats.len());
            if len == 0 {
                continue;
            }
            let place = Place::Attribute { node: label.into(), name };
            parameters.push(Parameter {
                name: format!("{label}.{name}"),
                origin: None,
                ty: TensorType::known(DType::F32, &[len]),
                trainable: true,
                is_variable: false,
                reason: "the weights of a linear model",
                sites: vec![Site { place, transposed: false }],
            });
        }
    }
    parameters
}

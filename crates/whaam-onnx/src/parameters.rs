//! The parameter table: the model's logical parameters, and where the file stores each.

use std::collections::{HashMap, HashSet};

use whaam_ir::{DType, Result, Tensor, TensorType, error};

use crate::proto::{GraphProto, NodeProto, domain, text};
use crate::sources::{Sources, is_dummy_affine};
use crate::{Document, variables};

/// Where the main graph stores numbers.
#[derive(Clone, Debug)]
pub(crate) enum Place {
    /// The position among the initializers.
    Initializer(usize),
    /// The label of a node, and the name of its list of floats.
    Attribute(String, &'static str),
}

/// One place where a parameter is stored.
#[derive(Clone, Debug)]
pub(crate) struct Site {
    pub place: Place,
    /// Whether the file has the parameter, a matrix, transposed.
    pub transposed: bool,
}

impl Site {
    /// Converts between the parameter and what is stored, in either direction.
    fn convert(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.transposed { whaam_reference::permute(tensor, &[1, 0]) } else { Ok(tensor.clone()) }
    }
}

/// A float tensor that the model stores, or a variable of any type.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Its name in the file.
    pub name: String,
    /// Its dotted name in the source model, where the file shows it.
    pub origin: Option<String>,
    /// Its type.
    pub ty: TensorType,
    /// Whether it trains.
    pub trainable: bool,
    /// Whether the model overwrites it when it runs.
    pub is_variable: bool,
    /// Why it does or does not train.
    pub reason: &'static str,
    /// The first site is read, and all are written.
    pub(crate) sites: Vec<Site>,
}

impl Parameter {
    /// Whether training gives it new values.
    pub fn changes(&self) -> bool {
        self.trainable || self.is_variable
    }
}

/// Import reads weights through this table and export writes them through it.
#[derive(Clone, Debug)]
pub struct ParameterTable {
    /// The parameters, in the file's order.
    pub parameters: Vec<Parameter>,
}

/// Why a tensor at input `position` of `node` is no weight.
pub(crate) fn role(node: &NodeProto, position: usize) -> Option<&'static str> {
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

impl ParameterTable {
    /// One parameter for each float initializer.
    pub fn of(document: &Document) -> Self {
        let (graph, mut roles) = (document.graph(), HashMap::new());
        collect_roles(graph, &mut roles);
        let sources = Sources::of(graph);
        let updates = graph.node.iter().filter(|node| variables::is_update(node));
        let variables: HashSet<_> =
            updates.filter_map(|node| node.input.first()).map(String::as_str).collect();
        let describe = |(initializer, weight): (usize, &Option<Tensor>)| {
            let name = text(&graph.initializer[initializer].name);
            let is_variable = variables.contains(name);
            let ty =
                weight.as_ref().filter(|weight| weight.dtype().is_float() || is_variable)?.ty();
            let origin = sources.origin(name);
            let (trainable, reason) =
                match (roles.get(name), sources.is_parameter(name, origin.as_deref())) {
                    (None, _) => (false, "no node reads it"),
                    _ if is_variable => (false, "a variable that the model overwrites"),
                    _ if ty.dtype.size() < 2 => {
                        (false, "weights of under 16 bits cannot be trained")
                    }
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
        Self { parameters: document.weights.iter().enumerate().filter_map(describe).collect() }
    }

    /// Adds the weights that the linear models of `ai.onnx.ml` hold in attributes.
    pub(crate) fn add_attributes(&mut self, document: &Document) {
        let nodes = &document.graph().node;
        let is_linear = |node: &&NodeProto| {
            domain(&node.domain) == "ai.onnx.ml"
                && (node.is("LinearClassifier") || node.is("LinearRegressor"))
                && nodes.iter().filter(|other| other.label() == node.label()).count() == 1
        };
        for node in nodes.iter().filter(is_linear) {
            for attribute in ["coefficients", "intercepts"] {
                let len = node.find(attribute).map_or(0, |own| own.floats.len());
                self.parameters.extend((len > 0).then(|| Parameter {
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
}

/// ONNX Runtime's quantiser stores the scale of `w_quantized` as `w_scale`, and multiplies by it.
fn is_scale(name: &str, sources: &Sources<'_>) -> bool {
    name.strip_suffix("_scale")
        .is_some_and(|stem| !sources.reads_of(&format!("{stem}_quantized")).is_empty())
}

impl Document {
    /// The value of `parameter`.
    pub fn read(&self, parameter: &Parameter) -> Result<Tensor> {
        let site = &parameter.sites[0];
        let stored = match &site.place {
            Place::Initializer(position) => self.weights[*position].clone(),
            Place::Attribute(label, name) => {
                let found = self
                    .graph()
                    .node
                    .iter()
                    .find(|node| node.label() == label)
                    .and_then(|node| node.find(name));
                found.map(|own| Tensor::new(&own.floats, &[own.floats.len()])).transpose()?
            }
        };
        site.convert(&stored.ok_or_else(|| error!(Internal, "'{}' was released", parameter.name))?)
    }

    /// Stores `value`, in the parameter's own type, wherever the file has `parameter`.
    pub fn write(&mut self, parameter: &Parameter, value: &Tensor) -> Result<()> {
        let dtype = parameter.ty.dtype;
        let value =
            if value.dtype() == dtype { value.clone() } else { value.view().cast(dtype)? };
        for site in &parameter.sites {
            match &site.place {
                Place::Initializer(position) => {
                    self.weights[*position] = Some(site.convert(&value)?)
                }
                Place::Attribute(label, name) => {
                    let nodes =
                        self.graph_mut().node.iter_mut().filter(|node| node.label() == label);
                    for own in nodes
                        .flat_map(|node| &mut node.attribute)
                        .filter(|own| text(&own.name) == *name)
                    {
                        own.floats = value.as_slice()?.into();
                    }
                }
            }
        }
        Ok(())
    }

    /// Lets go of the memory of `parameter`, which must be written again before the model is saved.
    pub fn release(&mut self, parameter: &Parameter) {
        for site in &parameter.sites {
            if let Place::Initializer(position) = site.place {
                self.weights[position] = None;
            }
        }
    }
}

//! The parameter table: the model's logical parameters, and where the file stores each.

use std::collections::{HashMap, HashSet};

use whaam_ir::{Result, Tensor, TensorType, error};

use crate::proto::{GraphProto, NodeProto, entry, text};
use crate::{Document, variables};

/// The key under which PyTorch's exporter says whether a value is a parameter or a buffer.
const KIND_KEY: &str = "pkg.torch.export.graph_signature.InputSpec.kind";

/// One place where a parameter is stored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    /// The position among the main graph's initializers.
    pub initializer: usize,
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
fn role(node: &NodeProto, position: usize) -> Option<&'static str> {
    match (text(&node.op_type), position) {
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
        let infos = graph.value_info.iter().chain(&graph.input);
        let kinds: HashMap<_, _> = infos
            .filter_map(|info| Some((text(&info.name), entry(&info.metadata_props, KIND_KEY)?)))
            .collect();
        let updates = graph.node.iter().filter(|node| variables::is_update(node));
        let variables: HashSet<_> =
            updates.filter_map(|node| node.input.first()).map(String::as_str).collect();
        let describe = |(initializer, weight): (usize, &Option<Tensor>)| {
            let name = text(&graph.initializer[initializer].name);
            let is_variable = variables.contains(name);
            let ty =
                weight.as_ref().filter(|weight| weight.dtype().is_float() || is_variable)?.ty();
            let (trainable, reason) = match (roles.get(name), kinds.get(name)) {
                (None, _) => (false, "no node reads it"),
                _ if is_variable => (false, "a variable that the model overwrites"),
                _ if ty.dtype.size() < 4 => (false, "weights of under 32 bits cannot be trained"),
                (_, Some(&"PARAMETER")) => (true, "the exporter marks it as a parameter"),
                (_, Some(_)) => (false, "the exporter marks it as a buffer or a constant"),
                (Some(Some(role)), _) => (false, *role),
                _ if ty.rank() == 0 => (false, "a scalar constant"),
                _ => (true, "a float initializer"),
            };
            let is_dotted =
                name.contains('.') && name.chars().all(|c| c.is_alphanumeric() || "._".contains(c));
            let (origin, sites) =
                (is_dotted.then(|| name.into()), vec![Site { initializer, transposed: false }]);
            Some(Parameter { name: name.into(), origin, ty, trainable, is_variable, reason, sites })
        };
        Self { parameters: document.weights.iter().enumerate().filter_map(describe).collect() }
    }
}

impl Document {
    /// The value of `parameter`.
    pub fn read(&self, parameter: &Parameter) -> Result<Tensor> {
        let site = parameter.sites[0];
        let stored = self.weights[site.initializer].as_ref();
        site.convert(stored.ok_or_else(|| error!(Internal, "'{}' was released", parameter.name))?)
    }

    /// Stores `value` wherever the file has `parameter`.
    pub fn write(&mut self, parameter: &Parameter, value: &Tensor) -> Result<()> {
        for site in &parameter.sites {
            self.weights[site.initializer] = Some(site.convert(value)?);
        }
        Ok(())
    }

    /// Lets go of the memory of `parameter`, which must be written again before the model is saved.
    pub fn release(&mut self, parameter: &Parameter) {
        parameter.sites.iter().for_each(|site| self.weights[site.initializer] = None);
    }
}

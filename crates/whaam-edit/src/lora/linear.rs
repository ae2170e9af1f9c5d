//! Finds a model's linear layers, with float weights or quantised ones.
//!
//! A linear layer is a matmul whose right operand is stored in the file. Exporters and quantisers
//! spell that in many ways: as one of several ops, and with the weight behind an Identity, a
//! Transpose, a Cast or a DequantizeLinear. Adapters go on these layers.

use std::collections::{HashMap, HashSet};

use whaam_ir::DType;
use whaam_onnx::proto::{NodeProto, all_nodes, text};
use whaam_onnx::{Document, dtype_of_code};

use super::places::add_standard_names;
use crate::parameters::sources::Sources;

/// The most nodes between a model's last layer and its output. A graph with a cycle is only refused
/// later, so the search needs a limit.
const LONGEST_TAIL: usize = 16;

/// The most nodes between a stored weight and its matmul.
const MOST_VIEWS: usize = 8;

/// Which of a model's weights are seen.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// All.
    All,
    /// Those that the first release saw, with which its checkpoints and adapters were made. It saw
    /// none in Constant nodes, behind a Cast, or in the ops that take and give quantised tensors.
    FirstRelease,
}

/// A stored matrix that activations are multiplied by.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The name of its initializer or Constant node.
    pub name: String,
    /// Its dotted name in the source model, where the file shows it.
    pub origin: Option<String>,
    /// What its module would be called in Llama, if the file lacks its real name.
    pub standard_name: Option<String>,
    /// It is set if this is only some of the outputs of the stored matrix.
    pub part: Option<Part>,
    /// It is set if the layer gives an attention's queries, then its keys and then its values.
    pub(crate) merged_heads: Option<Heads>,
    /// Whether it gives an output of the model.
    pub is_last: bool,
    /// Whether it gets an adapter by default only in a model without other layers. A Constant node
    /// may hold a fixed matrix, and a quantised result rounds much of an adapter's change away.
    pub is_last_resort: bool,
    /// Whether an adapter's change can be added straight to the stored weight: it holds floats, only
    /// this layer reads it, and no Gemm scales it by an `alpha`.
    pub is_plain: bool,
    /// The width of its input.
    pub in_features: usize,
    /// The width of its result.
    pub out_features: usize,
    /// The float type of its inputs and outputs.
    pub(crate) dtype: DType,
    /// Whether the file has a row for each output, instead of for each input.
    pub(crate) is_transposed: bool,
    pub(crate) uses: Vec<LayerUse>,
}

/// Where a part of a layer lies among that layer's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// Its first output.
    pub start: usize,
    /// The number of all outputs.
    pub whole: usize,
}

/// How many heads an attention has. There are as many of values as of keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub keys: usize,
}

impl Layer {
    /// What the names of its adapter's factors start with. Stored files depend on it.
    pub fn module_name(&self) -> &str {
        let weight_name = self.origin.as_deref().unwrap_or(&self.name);
        weight_name.strip_suffix(".weight").unwrap_or(weight_name)
    }

    /// Whether the source model itself has a row for each input, as GPT-2's Conv1D does.
    pub fn is_conv1d(&self) -> bool {
        self.standard_name.is_none()
            && !self.is_transposed
            && self.name.starts_with(self.module_name())
    }

    /// The layers for queries, keys and values that were merged into this one, or none.
    pub fn parts(&self) -> Vec<Self> {
        let name = self.standard_name.as_deref().unwrap_or_default();
        let Some(attention) = name.strip_suffix("qkv_proj") else { return Vec::new() };
        let Some(heads) = self.merged_heads else { return Vec::new() };
        let head_count = heads.queries + 2 * heads.keys;
        if !self.out_features.is_multiple_of(head_count) {
            return Vec::new();
        }

        let mut parts = Vec::new();
        let mut start = 0;
        for (role, count) in
            [("q_proj", heads.queries), ("k_proj", heads.keys), ("v_proj", heads.keys)]
        {
            let out_features = self.out_features / head_count * count;
            parts.push(Self {
                origin: Some(format!("{attention}{role}.weight")),
                standard_name: Some(format!("{attention}{role}")),
                part: Some(Part { start, whole: self.out_features }),
                merged_heads: None,
                out_features,
                ..self.clone()
            });
            start += out_features;
        }
        parts
    }
}

/// One matmul by a layer's weight: the names of the tensors that go in and come out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerUse {
    pub input: String,
    pub output: String,
    /// How the input is quantised, unless it holds floats.
    pub input_codes: Option<Quantisation>,
    pub output_codes: Option<Quantisation>,
}

/// The names of a quantised tensor's scale and zero point.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Quantisation {
    pub scale: String,
    pub zero_point: String,
}

impl Quantisation {
    /// The inputs of `node` at `position` and after it, if it has them.
    fn at(node: &NodeProto, position: usize) -> Option<Self> {
        let scale = node.operand(position);
        let zero_point = node.operand(position + 1).into();
        (!scale.is_empty()).then(|| Self { scale: scale.into(), zero_point })
    }
}

/// The linear layers of `document`, in subgraphs too.
pub fn linear_layers(document: &Document, reach: Reach) -> Vec<Layer> {
    let finder = Finder::new(document, reach);

    // A weight that several nodes multiply by, the same way round, is one layer.
    let mut layers: Vec<Layer> = Vec::new();
    let mut positions = HashMap::new();
    let nodes = all_nodes(&document.graph().node);
    for &node in &nodes {
        let Some(layer) = finder.layer(node) else { continue };
        let key = (layer.name.clone(), layer.is_transposed);
        let position = *positions.entry(key).or_insert(layers.len());
        if let Some(earlier) = layers.get_mut(position) {
            earlier.is_plain &= layer.is_plain;
            earlier.uses.extend(layer.uses);
        } else {
            layers.push(layer);
        }
    }

    let last_results = finder.last_results(document);
    for layer in &mut layers {
        layer.is_plain &= finder.sources.reads_of(&layer.name).len() == layer.uses.len();
        layer.is_last = layer.uses.iter().any(|usage| last_results.contains(usage.output.as_str()));
    }
    add_standard_names(&nodes, &mut layers);
    layers
}

/// The tensor that the first release put a new head on in place of `output`: the input of the linear
/// layer in the main graph that gives it, or else the output itself.
pub fn features_in_first_release(document: &Document, output: &str) -> String {
    let finder = Finder::new(document, Reach::FirstRelease);
    let result = finder.before_tail(output);
    let layers = document.graph().node.iter().filter_map(|node| finder.layer(node));
    let usage = layers.flat_map(|layer| layer.uses).find(|usage| usage.output == result);
    usage.map_or_else(|| output.into(), |usage| usage.input)
}

/// A graph, indexed for following its edges in both directions.
struct Finder<'g> {
    sources: Sources<'g>,
    /// Each node, by the name of its first output.
    producers: HashMap<&'g str, &'g NodeProto>,
    stored: HashMap<&'g str, Stored>,
    reach: Reach,
}

/// An initializer or the value of a Constant node.
struct Stored {
    dtype: DType,
    shape: Vec<usize>,
    is_constant: bool,
}

impl Stored {
    fn in_constant(node: &NodeProto) -> Option<Self> {
        if !node.is("Constant") {
            return None;
        }
        let value = node.find("value")?;
        Some(Self { dtype: value.t.dtype().ok()?, shape: value.t.shape().ok()?, is_constant: true })
    }
}

/// The right operand of a matmul, traced back as far as it is only a view of another tensor.
struct Weight<'g> {
    name: &'g str,
    is_transposed: bool,
    /// The name of its scales, if it is quantised.
    scales: Option<&'g str>,
    /// The type that it is cast to last before the matmul, if it is cast.
    cast_type: Option<DType>,
    /// Whether anything but the next view or the matmul reads it, or one of its views.
    shares_view: bool,
}

impl<'g> Finder<'g> {
    fn new(document: &'g Document, reach: Reach) -> Self {
        let nodes = all_nodes(&document.graph().node);
        let mut stored = HashMap::new();
        for node in &nodes {
            if reach == Reach::All
                && let Some(constant) = Stored::in_constant(node)
            {
                stored.insert(node.result(), constant);
            }
        }
        for (name, tensor) in document.stored() {
            let shape = tensor.shape().to_vec();
            stored.insert(name, Stored { dtype: tensor.dtype(), shape, is_constant: false });
        }
        Self {
            sources: Sources::of(document.graph()),
            producers: nodes.into_iter().map(|node| (node.result(), node)).collect(),
            stored,
            reach,
        }
    }

    /// The node that computes `name`, if it is an `op_type`.
    fn made_by(&self, name: &str, op_type: &str) -> Option<&'g NodeProto> {
        self.producers.get(name).copied().filter(|node| node.is(op_type))
    }

    /// The result of the first `op_type` that reads `name`.
    fn result_of_reader(&self, name: &str, op_type: &str) -> Option<&'g str> {
        let read = self.sources.reads_of(name).iter().find(|read| read.node.is(op_type))?;
        Some(read.node.result())
    }

    /// The layer with `node` as its only use, if that is a matmul by a stored matrix.
    fn layer(&self, node: &'g NodeProto) -> Option<Layer> {
        let usage = self.usage(node)?;
        let Weight { name, is_transposed, scales, cast_type, shares_view } = self.weight(node);
        let stored = self.stored.get(name)?;
        let [in_features, out_features] = match stored.shape[..] {
            // Its weight is packed into blocks, so the shape says little.
            _ if node.is("MatMulNBits") || node.is("MatMulBnb4") => {
                [node.int("K")?.try_into().ok()?, node.int("N")?.try_into().ok()?]
            }
            [rows, columns] if is_transposed => [columns, rows],
            [rows, columns] => [rows, columns],
            _ => return None,
        };

        let is_float = stored.dtype.is_float() && scales.is_none();
        let dtype = match cast_type {
            Some(dtype) => dtype,
            None if is_float => stored.dtype,
            // Quantised weights are decoded to the type of their scales. Computed ones are f32.
            None => match scales.and_then(|name| self.stored.get(name)) {
                Some(scales) => scales.dtype,
                None => DType::F32,
            },
        };
        if !dtype.is_float() {
            return None;
        }

        // Floats of one byte are too coarse to hold an adapter's change.
        let can_merge = is_float && stored.dtype.size() >= 2 && !stored.is_constant;
        let is_unscaled = node.find("alpha").is_none_or(|alpha| alpha.f == Some(1.0));
        Some(Layer {
            name: name.into(),
            origin: self.sources.origin(name),
            standard_name: None,
            part: None,
            merged_heads: None,
            is_last: false,
            is_last_resort: stored.is_constant || usage.input_codes.is_some(),
            is_plain: can_merge && is_unscaled && !shares_view,
            in_features,
            out_features,
            dtype,
            is_transposed,
            uses: vec![usage],
        })
    }

    /// The tensors before and after `node`, if it is a matmul.
    fn usage(&self, node: &'g NodeProto) -> Option<LayerUse> {
        let mut input = node.operand(0);
        let mut output = node.result();
        let mut input_codes = None;
        let mut output_codes = None;
        if node.int("transA").is_some_and(|transposes| transposes != 0) {
            return None;
        }
        match text(&node.op_type) {
            "MatMul" | "Gemm" | "MatMulNBits" | "DynamicQuantizeMatMul" => {}
            "MatMulIntegerToFloat" => {
                input = self.made_by(input, "DynamicQuantizeLinear")?.operand(0);
            }
            "MatMulInteger" => {
                input = self.made_by(input, "DynamicQuantizeLinear")?.operand(0);
                // Its integer result is cast to floats, and then multiplied by the scales.
                let unscaled = self.result_of_reader(output, "Cast")?;
                output = self.result_of_reader(unscaled, "Mul")?;
            }
            _ if self.reach == Reach::FirstRelease => return None,
            "MatMulBnb4" if node.int("transB") != Some(0) => {}
            "QLinearMatMul" | "QGemm" => {
                input_codes = Some(Quantisation::at(node, 1)?);
                output_codes = Quantisation::at(node, if node.is("QGemm") { 7 } else { 6 });
            }
            _ => return None,
        }
        Some(LayerUse { input: input.into(), output: output.into(), input_codes, output_codes })
    }

    fn weight(&self, matmul: &'g NodeProto) -> Weight<'g> {
        let takes_codes = matmul.is("QLinearMatMul") || matmul.is("QGemm");
        let position = if takes_codes { 3 } else { 1 };
        let op_type = text(&matmul.op_type);
        let takes_scales = takes_codes
            || matches!(op_type, "MatMulNBits" | "MatMulBnb4" | "DynamicQuantizeMatMul");
        let operand = matmul.operand(position);
        let mut weight = Weight {
            name: operand,
            is_transposed: matmul.int("transB").is_some_and(|transposes| transposes != 0),
            scales: takes_scales.then(|| matmul.operand(position + 1)),
            cast_type: None,
            shares_view: false,
        };

        if self.reach == Reach::FirstRelease {
            for op_type in ["Identity", "Transpose", "DequantizeLinear"] {
                if let Some(view) = self.made_by(weight.name, op_type) {
                    self.step_back(&mut weight, view);
                }
            }
            return weight;
        }
        for _ in 0..MOST_VIEWS {
            if let Some(view) = self.producers.get(weight.name) {
                self.step_back(&mut weight, view);
            }
        }
        weight
    }

    /// Moves `weight` to the input of the node that makes it, if that gives only a view of its input.
    fn step_back(&self, weight: &mut Weight<'g>, view: &'g NodeProto) {
        match text(&view.op_type) {
            "Identity" => {}
            "Transpose" if view.find("perm").is_none_or(|perm| perm.ints == [1, 0]) => {
                weight.is_transposed = !weight.is_transposed;
            }
            // The weights of a model that was trained for quantisation are still floats.
            "DequantizeLinear" | "QuantizeLinear" => {
                weight.scales.get_or_insert(view.operand(1));
            }
            "Cast" => {
                let Some(Ok(dtype)) = view.int("to").map(dtype_of_code) else { return };
                if weight.scales.is_none() {
                    weight.cast_type.get_or_insert(dtype);
                }
            }
            _ => return,
        }
        // A change to the weight would reach all readers of it and of its views.
        let names = [weight.name, view.operand(0)];
        weight.shares_view |= names.iter().any(|name| self.sources.reads_of(name).len() != 1);
        weight.name = view.operand(0);
    }

    /// The names that a last layer's result may have: each output of the model, traced back by
    /// `before_tail`.
    fn last_results(&self, document: &'g Document) -> HashSet<&'g str> {
        let mut results = HashSet::new();
        for output in document.graph().output_names() {
            results.insert(self.before_tail(output));

            // A decoder with and without a KV cache is one If, with a last layer in each branch.
            let Some(switch) = self.made_by(output, "If") else { continue };
            for branch in switch.subgraphs() {
                if let Some(first) = branch.output.first() {
                    results.insert(self.before_tail(text(&first.name)));
                }
            }
        }
        results
    }

    /// Follows `name` back through its *tail*, which is any biases, casts, reshapes and final
    /// activations, and returns the tensor that goes into those.
    fn before_tail(&self, mut name: &'g str) -> &'g str {
        for _ in 0..LONGEST_TAIL {
            let Some(node) = self.producers.get(name) else { break };
            name = match text(&node.op_type) {
                "Identity" | "Cast" | "Softmax" | "LogSoftmax" | "Sigmoid" | "Reshape"
                | "Squeeze" | "DequantizeLinear" | "QLinearSoftmax" | "QLinearSigmoid" => {
                    node.operand(0)
                }
                "QLinearAdd" if self.stored.contains_key(node.operand(3)) => node.operand(0),
                "Add" if self.stored.contains_key(node.operand(0)) => node.operand(1),
                "Add" if self.stored.contains_key(node.operand(1)) => node.operand(0),
                _ => break,
            };
        }
        name
    }
}

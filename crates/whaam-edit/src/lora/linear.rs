//! Finds a model's linear layers, with float weights or quantised ones.
//!
//! A linear layer is a matmul whose right operand is stored in the file. Exporters and quantisers
//! spell that in many ways: as one of several ops, and with the weight behind an Identity, a
//! Transpose or a DequantizeLinear. Adapters go on these layers.

use std::collections::{HashMap, HashSet};

use whaam_ir::{DType, Tensor};
use whaam_onnx::Document;
use whaam_onnx::proto::{NodeProto, all_nodes, text};

use crate::parameters::sources::Sources;

/// The most nodes between a model's last layer and its output. A graph with a cycle is only refused
/// later, so the search needs a limit.
const LONGEST_TAIL: usize = 16;

/// A stored matrix that activations are multiplied by.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The name of its initializer.
    pub name: String,
    /// Its dotted name in the source model, where the file shows it.
    pub origin: Option<String>,
    /// Whether it gives an output of the model.
    pub is_last: bool,
    /// Whether an adapter's change can be added straight to the stored weight: it holds floats, only
    /// this layer reads it, and no Gemm scales it by an `alpha`.
    pub is_plain: bool,
    pub(crate) in_features: usize,
    pub(crate) out_features: usize,
    /// The float type of its inputs and outputs.
    pub(crate) dtype: DType,
    /// Whether the file has a row for each output, instead of for each input.
    pub(crate) is_transposed: bool,
    pub(crate) uses: Vec<LayerUse>,
}

/// One matmul by a layer's weight: the names of the floats that go in and come out.
#[derive(Clone, Debug)]
pub(crate) struct LayerUse {
    pub input: String,
    pub output: String,
}

/// The linear layers of `document`, in subgraphs too.
pub fn linear_layers(document: &Document) -> Vec<Layer> {
    let finder = Finder::new(document);

    // A weight that several nodes multiply by, the same way round, is one layer.
    let mut layers: Vec<Layer> = Vec::new();
    let mut positions = HashMap::new();
    for node in all_nodes(&document.graph().node) {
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
    layers
}

/// A graph, indexed for following its edges in both directions.
struct Finder<'g> {
    sources: Sources<'g>,
    /// Each node, by the name of its first output.
    producers: HashMap<&'g str, &'g NodeProto>,
    stored: HashMap<&'g str, &'g Tensor>,
}

/// The right operand of a matmul, traced back as far as it is only a view of another tensor.
struct Weight<'g> {
    name: &'g str,
    is_transposed: bool,
    /// The name of its scales if it is quantised, and else empty, like any input that is left out.
    scales: &'g str,
}

impl<'g> Finder<'g> {
    fn new(document: &'g Document) -> Self {
        let nodes = all_nodes(&document.graph().node);
        Self {
            sources: Sources::of(document.graph()),
            producers: nodes.into_iter().map(|node| (node.result(), node)).collect(),
            stored: document.stored().collect(),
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
        let Weight { name, is_transposed, scales } = self.weight(node);
        let tensor = self.stored.get(name)?;
        let [in_features, out_features] = match *tensor.shape() {
            // Its weight is packed into blocks, so the shape says little.
            _ if node.is("MatMulNBits") => {
                [node.int("K")?.try_into().ok()?, node.int("N")?.try_into().ok()?]
            }
            [rows, columns] if is_transposed => [columns, rows],
            [rows, columns] => [rows, columns],
            _ => return None,
        };

        let is_float = tensor.dtype().is_float() && scales.is_empty();
        let dtype = if is_float {
            tensor.dtype()
        } else {
            self.stored.get(scales).map_or(DType::F32, |scales| scales.dtype())
        };

        // The operand may be a view of the weight, such as its Transpose. A change to the weight would
        // reach all readers of either, so each must then have only one.
        let operand = node.operand(1);
        let read_counts = [operand, name].map(|name| self.sources.reads_of(name).len());
        let shares_no_view = operand == name || read_counts == [1, 1];
        let is_unscaled = node.find("alpha").is_none_or(|alpha| alpha.f == Some(1.0));
        Some(Layer {
            name: name.into(),
            origin: self.sources.origin(name),
            is_last: false,
            is_plain: is_float && is_unscaled && shares_no_view,
            in_features,
            out_features,
            dtype,
            is_transposed,
            uses: vec![usage],
        })
    }

    /// The floats before and after `node`, if it is a matmul.
    fn usage(&self, node: &'g NodeProto) -> Option<LayerUse> {
        let mut input = node.operand(0);
        let mut output = node.result();
        match text(&node.op_type) {
            "MatMul" | "Gemm" if node.int("transA").unwrap_or(0) == 0 => {}
            "MatMulNBits" | "DynamicQuantizeMatMul" => {}
            "MatMulIntegerToFloat" => {
                input = self.made_by(input, "DynamicQuantizeLinear")?.operand(0);
            }
            "MatMulInteger" => {
                input = self.made_by(input, "DynamicQuantizeLinear")?.operand(0);
                // Its integer result is cast to floats, and then multiplied by the scales.
                let unscaled = self.result_of_reader(output, "Cast")?;
                output = self.result_of_reader(unscaled, "Mul")?;
            }
            _ => return None,
        }
        Some(LayerUse { input: input.into(), output: output.into() })
    }

    fn weight(&self, matmul: &'g NodeProto) -> Weight<'g> {
        let takes_scales = matmul.is("MatMulNBits") || matmul.is("DynamicQuantizeMatMul");
        let mut weight = Weight {
            name: matmul.operand(1),
            is_transposed: matmul.int("transB") == Some(1),
            scales: if takes_scales { matmul.operand(2) } else { "" },
        };
        if let Some(identity) = self.made_by(weight.name, "Identity") {
            weight.name = identity.operand(0);
        }
        if let Some(transpose) = self.made_by(weight.name, "Transpose")
            && transpose.find("perm").is_none_or(|perm| perm.ints == [1, 0])
        {
            weight.name = transpose.operand(0);
            weight.is_transposed = !weight.is_transposed;
        }
        if let Some(dequantize) = self.made_by(weight.name, "DequantizeLinear") {
            weight.name = dequantize.operand(0);
            weight.scales = dequantize.operand(1);
        }
        weight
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
                | "Squeeze" => node.operand(0),
                "Add" if self.stored.contains_key(node.operand(0)) => node.operand(1),
                "Add" if self.stored.contains_key(node.operand(1)) => node.operand(0),
                _ => break,
            };
        }
        name
    }
}

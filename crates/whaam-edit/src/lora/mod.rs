//! Low-rank adapters (LoRA; Hu et al., 2021) on a model's linear layers.
//!
//! A layer `y = x W` gains a side branch, `y = x W + scale * x A' B'`, where `'` is a transpose. The
//! weight `W` stays as it is, and only the two thin matrices `A` and `B` train. An export adds their
//! product to `W` where it can, so that the model costs no more to run.

pub(crate) mod linear;
mod places;

use std::collections::HashMap;
use std::ops::Range;

use whaam_ir::{DType, Result, Tensor, TensorType, bail, ensure};
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Attribute, Document, Parameter, Place, Site};

use self::linear::{LayerUse, Part, Quantisation};
use crate::{Editor, Layer};

/// The adapter of one layer.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The layer.
    pub layer: Layer,
    /// What the side branch is multiplied by.
    pub scale: f64,
    /// A, of `[rank, inputs]`, and B, of `[outputs, rank]`.
    pub factors: [Tensor; 2],
}

/// A weight of `[outputs, inputs]` as PyTorch starts it: uniform within `1 / sqrt(inputs)` of 0.
pub(crate) fn random_weight(
    outputs: usize,
    inputs: usize,
    rng: &mut fastrand::Rng,
) -> Result<Tensor> {
    let shape = [outputs, inputs];
    // This refuses a shape that overflows or does not fit in memory.
    let count = Tensor::zeros(DType::F32, &shape)?.count();
    let bound = (inputs as f64).sqrt().recip();
    Tensor::from_floats(DType::F32, &shape, (0..count).map(|_| (2.0 * rng.f64() - 1.0) * bound))
}

/// A copy of these `rows` of a matrix.
pub fn rows_of(matrix: &Tensor, rows: Range<usize>) -> Result<Tensor> {
    let width = matrix.shape()[1];
    let row_size = width * matrix.dtype().size();
    let bytes = &matrix.bytes()[rows.start * row_size..rows.end * row_size];
    Tensor::from_bytes(matrix.dtype(), &[rows.len(), width], bytes)
}

impl Adapter {
    /// An adapter that changes nothing yet: A is random and B is zero.
    pub fn new(layer: Layer, rank: usize, scale: f64, rng: &mut fastrand::Rng) -> Result<Self> {
        let a = random_weight(rank, layer.in_features, rng)?;
        let b = Tensor::zeros(DType::F32, &[layer.out_features, rank])?;
        Ok(Self { layer, scale, factors: [a, b] })
    }

    /// An adapter with the factors A and B, if their shapes suit `layer`.
    pub fn with_factors(layer: Layer, scale: f64, factors: [Tensor; 2]) -> Result<Self> {
        let [a, b] = factors.each_ref().map(Tensor::shape);
        let rank = a.first().copied().unwrap_or(0);
        ensure!(
            rank > 0 && a == [rank, layer.in_features] && b == [layer.out_features, rank],
            Data,
            "factors of {a:?} and {b:?} do not fit '{}', with {} inputs and {} outputs",
            layer.module_name(),
            layer.in_features,
            layer.out_features
        );
        Ok(Self { layer, scale, factors })
    }

    /// The number of A's rows.
    pub fn rank(&self) -> usize {
        self.factors[0].shape()[0]
    }

    /// The same as an adapter on each of its layer's [parts](Layer::parts), or else itself.
    pub fn split(&self) -> Result<Vec<Self>> {
        let [a, b] = &self.factors;
        let mut adapters = Vec::new();
        for layer in self.layer.parts() {
            let start = layer.part.map_or(0, |part| part.start);
            let factors = [a.clone(), rows_of(b, start..start + layer.out_features)?];
            adapters.push(Self { layer, scale: self.scale, factors });
        }
        if adapters.is_empty() {
            adapters.push(self.clone());
        }
        Ok(adapters)
    }

    /// The inverse of [`split`](Self::split): one adapter on `layer`, if `parts` are on all of its parts
    /// in their order, and differ only in B.
    pub fn joined(layer: &Layer, parts: &[&Self]) -> Option<Self> {
        let first = parts.first()?;
        let mut b = Vec::new();
        for part in parts {
            if part.scale != first.scale || part.factors[0] != first.factors[0] {
                return None;
            }
            b.extend_from_slice(part.factors[1].bytes());
        }
        let shape = [layer.out_features, first.rank()];
        let b = Tensor::from_bytes(first.factors[1].dtype(), &shape, &b).ok()?;
        Some(Self {
            layer: layer.clone(),
            scale: first.scale,
            factors: [first.factors[0].clone(), b],
        })
    }

    /// The position of a [plain](Layer::is_plain) layer's weight among the initializers.
    pub fn position_in(&self, document: &Document) -> Result<usize> {
        let name = &self.layer.name;
        let initializers = &document.graph().initializer;
        match initializers.iter().position(|tensor| text(&tensor.name) == name) {
            Some(position) if document.weights[position].is_some() => Ok(position),
            _ => bail!(Internal, "'{name}' was released"),
        }
    }

    /// That `weight` plus `scale * B A`, computed in f64.
    pub fn added_to(&self, weight: &Tensor) -> Result<Tensor> {
        let Layer { in_features, out_features, is_transposed, part, .. } = self.layer;
        let Part { start, whole } = part.unwrap_or(Part { start: 0, whole: out_features });
        let input_stride = if is_transposed { 1 } else { whole };
        let output_stride = if is_transposed { in_features } else { 1 };

        let [a, b] = &self.factors;
        let rank = a.shape()[0];
        let a = a.floats();
        let mut merged = weight.floats();
        // One row of `B A`, which is the change to the weights of one output.
        let mut changes = vec![0.0; in_features];
        for (output, b_row) in (start..).zip(b.floats().chunks(rank)) {
            changes.fill(0.0);
            for (a_row, b_element) in a.chunks(in_features.max(1)).zip(b_row) {
                for (change, a_element) in changes.iter_mut().zip(a_row) {
                    *change += a_element * b_element;
                }
            }
            for (input, change) in changes.iter().enumerate() {
                merged[output * output_stride + input * input_stride] += change * self.scale;
            }
        }
        Tensor::from_floats(weight.dtype(), weight.shape(), merged)
    }
}

/// The side branch of one use of a layer.
#[derive(Clone, PartialEq)]
struct Branch<'a> {
    usage: &'a LayerUse,
    /// The names of the initializers that hold A and B.
    a: String,
    b: String,
    /// It is left out if it is 1.
    scale: Option<Tensor>,
    /// For a part of a layer, the operand of the Pad that gives B all the layer's outputs.
    pads: Option<Tensor>,
}

impl Editor {
    /// Adds the side branches of `adapters`. Returns the parameters A and B of each, in turn.
    pub fn adapt(&mut self, adapters: &[Adapter]) -> Result<Vec<Parameter>> {
        let mut parameters = Vec::new();
        let mut branches_by_output = HashMap::<_, Vec<Branch<'_>>>::new();
        for Adapter { layer, scale, factors } in adapters {
            let a = self.store_factor(layer, "A", &factors[0])?;
            let b = self.store_factor(layer, "B", &factors[1])?;
            let scale = if *scale == 1.0 {
                None
            } else {
                Some(Tensor::from_floats(layer.dtype, &[], [*scale])?)
            };
            let mut pads = None;
            if let Some(Part { start, whole }) = layer.part {
                let after = whole - start - layer.out_features;
                pads = Some(Tensor::new(&[0, start as i64, 0, after as i64], &[4])?);
            }
            for usage in &layer.uses {
                let branch = Branch {
                    usage,
                    a: a.name.clone(),
                    b: b.name.clone(),
                    scale: scale.clone(),
                    pads: pads.clone(),
                };
                // Both branches of an If may use the same names.
                let output = usage.output.as_str();
                let branches = branches_by_output.entry(output).or_default();
                match branches.iter().find(|earlier| earlier.pads == branch.pads) {
                    None => branches.push(branch),
                    Some(earlier) => ensure!(
                        *earlier == branch,
                        Unsupported,
                        "two subgraphs compute different tensors called '{output}', so LoRA cannot tell them apart"
                    ),
                }
            }
            parameters.extend([a, b]);
        }

        // The graph is taken out while it changes, so that `self` can still hand out names.
        let mut graph = std::mem::take(self.document.graph_mut());
        graph.visit(&mut |graph| {
            for node in std::mem::take(&mut graph.node) {
                // An If may give its result the name that the layer's result has inside it.
                let has_subgraphs = node.subgraphs().next().is_some();
                let branches =
                    if has_subgraphs { None } else { branches_by_output.get(node.result()) };
                graph.node.push(node);
                for branch in branches.into_iter().flatten() {
                    // The last node gives the result, so each branch adds to those before it.
                    let last = graph.node.pop().expect("a node was just added");
                    graph.node.extend(self.with_branch(last, branch));
                }
            }
        });
        *self.document.graph_mut() = graph;
        Ok(parameters)
    }

    /// Stores A or B under the name that the PEFT library gives it, such as `q.lora_A.weight`.
    fn store_factor(&mut self, layer: &Layer, letter: &str, factor: &Tensor) -> Result<Parameter> {
        let module = layer.module_name();

        // The parameter has PEFT's shape, and the file holds the transpose, which MatMul takes.
        let place = Place::Initializer(self.document.weights.len());
        let stored = whaam_reference::permute(factor, &[1, 0])?.view().cast(layer.dtype)?;
        let name = self.store_new(&format!("{module}.lora_{letter}.weight"), stored);
        Ok(Parameter {
            origin: Some(name.clone()),
            name,
            ty: TensorType::known(layer.dtype, factor.shape()),
            trainable: true,
            is_variable: false,
            reason: "a LoRA adapter",
            sites: vec![Site { place, transposed: true }],
        })
    }

    /// The nodes that replace `node`. The sum takes over the name of its result.
    fn with_branch(&mut self, mut node: NodeProto, branch: &Branch<'_>) -> Vec<NodeProto> {
        let output = node.result().to_string();
        let base = self.unique(&format!("{output}/base"));
        let mut narrow = self.unique(&format!("{output}/lora_A"));
        let wide = self.unique(&format!("{output}/lora_B"));

        node.output[0].clone_from(&base);
        let mut nodes = vec![node];
        let LayerUse { input, input_codes, output_codes, .. } = branch.usage;
        let input = self.dequantised(input, input_codes.as_ref(), &mut nodes);
        let base = self.dequantised(&base, output_codes.as_ref(), &mut nodes);
        nodes.push(NodeProto::new("MatMul", &[&input, &branch.a], &[&narrow]));
        // Scaling is cheapest between the two matmuls, where there are only `rank` features.
        if let Some(scale) = &branch.scale {
            let factor = self.unique(&format!("{output}/lora_scale"));
            let scaled = self.unique(&format!("{output}/lora_scaled"));
            let value = Attribute::Tensor(scale.clone());
            nodes.push(NodeProto::new("Constant", &[], &[&factor]).with("value", value));
            nodes.push(NodeProto::new("Mul", &[&narrow, &factor], &[&scaled]));
            narrow = scaled;
        }
        let mut b = branch.b.clone();
        if let Some(pads) = &branch.pads {
            let amounts = self.unique(&format!("{output}/lora_pads"));
            let value = Attribute::Tensor(pads.clone());
            b = self.unique(&format!("{output}/lora_padded"));
            nodes.push(NodeProto::new("Constant", &[], &[&amounts]).with("value", value));
            nodes.push(NodeProto::new("Pad", &[&branch.b, &amounts], &[&b]));
        }
        nodes.push(NodeProto::new("MatMul", &[&narrow, &b], &[&wide]));
        if let Some(Quantisation { scale, zero_point }) = output_codes {
            let sum = self.unique(&format!("{output}/lora_sum"));
            nodes.push(NodeProto::new("Add", &[&base, &wide], &[&sum]));
            nodes.push(NodeProto::new("QuantizeLinear", &[&sum, scale, zero_point], &[&output]));
        } else {
            nodes.push(NodeProto::new("Add", &[&base, &wide], &[&output]));
        }
        nodes
    }

    /// The name of the floats that the tensor `name` stands for. Adds any node for that to `nodes`.
    fn dequantised(
        &mut self,
        name: &str,
        codes: Option<&Quantisation>,
        nodes: &mut Vec<NodeProto>,
    ) -> String {
        let Some(Quantisation { scale, zero_point }) = codes else { return name.into() };
        let floats = self.unique(&format!("{name}/dequantised"));
        nodes.push(NodeProto::new("DequantizeLinear", &[name, scale, zero_point], &[&floats]));
        floats
    }
}

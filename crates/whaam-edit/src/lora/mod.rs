//! Low-rank adapters: as a side branch of a linear layer, or added to its weight.

pub(crate) mod linear;

use std::collections::HashMap;

use whaam_ir::{DType, Result, Tensor, TensorType, ensure, error};

use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Attribute, Document, Parameter, Place, Site};

use crate::{Editor, Layer};

/// Adds `scale * x A' B'` to a layer's result.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The layer.
    pub layer: Layer,
    /// The factor.
    pub scale: f64,
    /// A, of `[rank, inputs]`, and B, of `[outputs, rank]`.
    pub factors: [Tensor; 2],
}

/// Uniform numbers, as PyTorch starts a linear layer of this shape.
pub(crate) fn fresh_matrix(shape: [usize; 2], rng: &mut fastrand::Rng) -> Result<Tensor> {
    let (bound, count) =
        ((shape[1] as f64).sqrt().recip(), Tensor::zeros(DType::F32, &shape)?.count());
    Tensor::from_floats(DType::F32, &shape, (0..count).map(|_| (2.0 * rng.f64() - 1.0) * bound))
}

impl Adapter {
    /// One that changes nothing yet.
    pub fn new(layer: Layer, rank: usize, scale: f64, rng: &mut fastrand::Rng) -> Result<Self> {
        let factors = [
            fresh_matrix([rank, layer.widths[0]], rng)?,
            Tensor::zeros(DType::F32, &[layer.widths[1], rank])?,
        ];
        Ok(Self { layer, scale, factors })
    }

    /// Adds it to the weight of a [plain](Layer::is_plain) layer.
    pub fn merge_into(&self, document: &mut Document) -> Result<()> {
        let position =
            document.graph().initializer.iter().position(|own| text(&own.name) == self.layer.name);
        let weight = position.and_then(|position| document.weights[position].as_mut());
        let weight =
            weight.ok_or_else(|| error!(Internal, "'{}' was released", self.layer.name))?;
        let [a, b] = self.factors.each_ref().map(Tensor::floats);
        let (mut sums, [inputs, outputs]) = (weight.floats(), self.layer.widths);
        let (rank, mut change) = (self.factors[0].shape()[0], vec![0.0; inputs]);
        let [input_step, output_step] =
            if self.layer.is_transposed { [1, inputs] } else { [outputs, 1] };
        for (output, factors) in b.chunks(rank).enumerate() {
            change.fill(0.0);
            for (row, factor) in a.chunks(inputs.max(1)).zip(factors) {
                change.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * factor);
            }
            let column = sums.iter_mut().skip(output * output_step).step_by(input_step);
            column.zip(&change).for_each(|(sum, change)| *sum += change * self.scale);
        }
        *weight = Tensor::from_floats(weight.dtype(), weight.shape(), sums)?;
        Ok(())
    }
}

impl Editor {
    /// Adds the side branches, and returns each adapter's two parameters, named as PEFT does.
    pub fn adapt(&mut self, adapters: &[Adapter]) -> Result<Vec<Parameter>> {
        let (mut parameters, mut branches) = (Vec::new(), HashMap::new());
        for Adapter { layer, scale, factors } in adapters {
            let source = layer.origin.as_deref().unwrap_or(&layer.name);
            let (module, mut names) =
                (source.strip_suffix(".weight").unwrap_or(source), Vec::new());
            for (letter, factor) in ["A", "B"].into_iter().zip(factors) {
                let site = Site {
                    place: Place::Initializer(self.document.weights.len()),
                    transposed: true,
                };
                let stored = whaam_reference::permute(factor, &[1, 0])?.view().cast(layer.dtype)?;
                let name = self.store_new(&format!("{module}.lora_{letter}.weight"), stored);
                let (origin, ty) =
                    (Some(name.clone()), TensorType::known(layer.dtype, factor.shape()));
                names.push(name.clone());
                parameters.push(Parameter {
                    name,
                    origin,
                    ty,
                    trainable: true,
                    is_variable: false,
                    reason: "a LoRA adapter",
                    sites: vec![site],
                });
            }
            let scale = (*scale != 1.0)
                .then(|| Tensor::from_floats(layer.dtype, &[], [*scale]))
                .transpose()?;
            for [x, y] in &layer.uses {
                let branch = (x, names.clone(), scale.clone());
                // Both branches of an If may use the same names.
                let earlier = branches.insert(y.as_str(), branch.clone());
                ensure!(
                    earlier.is_none_or(|own| own == branch),
                    Unsupported,
                    "two subgraphs compute different tensors called '{y}', so LoRA cannot tell them apart"
                );
            }
        }
        let mut graph = std::mem::take(self.document.graph_mut());
        graph.visit(&mut |graph| {
            for mut node in std::mem::take(&mut graph.node) {
                // An If may give its result the name that this has inside it.
                let found = branches
                    .get_key_value(node.result())
                    .filter(|_| node.subgraphs().next().is_none());
                let Some((&y, (x, factors, scale))) = found else {
                    graph.node.push(node);
                    continue;
                };
                let [base, mut narrow, wide] =
                    ["base", "lora_A", "lora_B"].map(|part| self.unique(&format!("{y}/{part}")));
                let op = |op_type, inputs: [&str; 2], output: &str| {
                    NodeProto::of(("", op_type), &inputs, &[output], Vec::new())
                };
                node.output[0].clone_from(&base);
                graph.node.extend([node, op("MatMul", [x, &factors[0]], &narrow)]);
                if let Some(scale) = scale {
                    let [factor, scaled] = ["lora_scale", "lora_scaled"]
                        .map(|part| self.unique(&format!("{y}/{part}")));
                    let constant = NodeProto::of(
                        ("", "Constant"),
                        &[""; 0],
                        &[&factor],
                        vec![("value", Attribute::Tensor(scale.clone()))],
                    );
                    graph.node.extend([constant, op("Mul", [&narrow, &factor], &scaled)]);
                    narrow = scaled;
                }
                graph.node.extend([
                    op("MatMul", [&narrow, &factors[1]], &wide),
                    op("Add", [&base, &wide], y),
                ]);
            }
        });
        *self.document.graph_mut() = graph;
        Ok(parameters)
    }
}

//! Finds a model's linear layers, with float weights or quantised ones.

use std::collections::{HashMap, HashSet};

use whaam_ir::DType;

use crate::parameters::sources::Sources;
use whaam_onnx::Document;
use whaam_onnx::proto::{NodeProto, all_nodes, text};

/// A stored matrix that activations are multiplied by.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The name of its initializer.
    pub name: String,
    /// Its dotted name in the source model, where the file shows it.
    pub origin: Option<String>,
    /// Whether it gives an output of the model.
    pub is_last: bool,
    /// The widths of its input and its output, and their type.
    pub(crate) widths: [usize; 2],
    pub(crate) dtype: DType,
    /// Whether the file has a row for each output.
    pub(crate) is_transposed: bool,
    /// Whether it is a float that nothing else reads, so that a change can be added to it.
    pub is_plain: bool,
    /// The float input and the float result of each product.
    pub(crate) uses: Vec<[String; 2]>,
}

struct Finder<'g> {
    sources: Sources<'g>,
    producers: HashMap<&'g str, &'g NodeProto>,
    stored: HashMap<&'g str, &'g whaam_ir::Tensor>,
}

impl<'g> Finder<'g> {
    fn new(document: &'g Document) -> Self {
        let producers = all_nodes(&document.graph().node)
            .into_iter()
            .map(|node| (node.result(), node))
            .collect();
        Self {
            sources: Sources::of(document.graph()),
            producers,
            stored: document.stored().collect(),
        }
    }

    fn made_by(&self, name: &str, op_type: &str) -> Option<&'g NodeProto> {
        self.producers.get(name).copied().filter(|node| node.is(op_type))
    }

    fn read_by(&self, name: &str, op_type: &str) -> Option<&'g str> {
        self.sources
            .reads_of(name)
            .iter()
            .find(|read| read.0.is(op_type))
            .map(|read| read.0.result())
    }

    fn layer(&self, node: &'g NodeProto) -> Option<Layer> {
        let (mut x, mut name, mut y) = (node.operand(0), node.operand(1), node.result());
        let (mut is_transposed, mut scales) = (node.int("transB") == Some(1), "");
        match text(&node.op_type) {
            "MatMul" | "Gemm" if node.int("transA").unwrap_or(0) == 0 => {}
            "MatMulNBits" | "DynamicQuantizeMatMul" => scales = node.operand(2),
            "MatMulInteger" | "MatMulIntegerToFloat" => {
                x = self.made_by(x, "DynamicQuantizeLinear")?.operand(0);
                if node.is("MatMulInteger") {
                    y = self.read_by(self.read_by(y, "Cast")?, "Mul")?;
                }
            }
            _ => return None,
        }
        let mut reads = self.sources.reads_of(name).len();
        name = self.made_by(name, "Identity").map_or(name, |alias| alias.operand(0));
        if let Some(turn) = self
            .made_by(name, "Transpose")
            .filter(|own| own.find("perm").is_none_or(|perm| perm.ints == [1, 0]))
        {
            (name, is_transposed) = (turn.operand(0), !is_transposed);
        }
        if let Some(dequantize) = self.made_by(name, "DequantizeLinear") {
            (name, scales) = (dequantize.operand(0), dequantize.operand(1));
        }
        reads = reads.max(self.sources.reads_of(name).len());
        let weight = self.stored.get(name)?;
        let widths = match *weight.shape() {
            _ if node.is("MatMulNBits") => {
                [node.int("K")?.try_into().ok()?, node.int("N")?.try_into().ok()?]
            }
            [rows, columns] => {
                if is_transposed {
                    [columns, rows]
                } else {
                    [rows, columns]
                }
            }
            _ => return None,
        };
        let is_float = weight.dtype().is_float() && scales.is_empty();
        let dtype = if is_float {
            weight.dtype()
        } else {
            self.stored.get(scales).map_or(DType::F32, |own| own.dtype())
        };
        let is_unscaled = node.find("alpha").is_none_or(|alpha| alpha.f == Some(1.0));
        let is_direct = node.operand(1) == name || reads == 1;
        Some(Layer {
            name: name.into(),
            origin: self.sources.origin(name),
            is_last: false,
            widths,
            dtype,
            is_transposed,
            is_plain: is_float && is_unscaled && is_direct,
            uses: vec![[x.into(), y.into()]],
        })
    }

    /// The tensor that `name` is, but for a bias, a cast or a final activation.
    fn before_finish(&self, mut name: &'g str) -> &'g str {
        // A cycle is only refused later.
        for _ in 0..16 {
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

/// The linear layers, in subgraphs too.
pub fn linear_layers(document: &Document) -> Vec<Layer> {
    let (finder, graph) = (Finder::new(document), document.graph());
    let mut outputs: Vec<_> = graph.output.iter().map(|output| text(&output.name)).collect();
    let branches =
        outputs.iter().filter_map(|name| finder.made_by(name, "If")).flat_map(NodeProto::subgraphs);
    outputs.extend(
        branches.filter_map(|branch| Some(text(&branch.output.first()?.name))).collect::<Vec<_>>(),
    );
    let last: HashSet<_> = outputs.into_iter().map(|name| finder.before_finish(name)).collect();
    let (mut layers, mut positions) = (Vec::<Layer>::new(), HashMap::new());
    for layer in all_nodes(&graph.node).into_iter().filter_map(|node| finder.layer(node)) {
        let position =
            *positions.entry((layer.name.clone(), layer.is_transposed)).or_insert(layers.len());
        match layers.get_mut(position) {
            Some(earlier) => {
                earlier.is_plain &= layer.is_plain;
                earlier.uses.extend(layer.uses);
            }
            None => layers.push(layer),
        }
    }
    for layer in &mut layers {
        layer.is_plain &= finder.sources.reads_of(&layer.name).len() == layer.uses.len();
        layer.is_last = layer.uses.iter().any(|own| last.contains(own[1].as_str()));
    }
    layers
}

/// What goes into the linear layer that gives `output`, if one in the main graph does.
pub fn features_of(document: &Document, output: &str) -> Option<String> {
    let finder = Finder::new(document);
    let result = finder.before_finish(output);
    let uses = document
        .graph()
        .node
        .iter()
        .filter_map(|node| finder.layer(node))
        .flat_map(|layer| layer.uses);
    uses.into_iter().find(|own| own[1] == result).map(|[x, _]| x)
}

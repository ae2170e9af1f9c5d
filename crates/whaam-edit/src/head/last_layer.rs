//! Finds the layer that gives a model's scores, which a new head replaces.
//!
//! A backbone may end in the same ops as a classifier: a convolution, a ReLU and a pooling are
//! SqueezeNet's last layer, and also MobileNet's features. So the search goes that far back only
//! where the output is known to hold scores, because of a final softmax or sigmoid, or by its name.

use whaam_onnx::Document;
use whaam_onnx::proto::{NodeProto, text};

use super::nodes::{Nodes, Wrapper, Wrapping};
use super::scikit_learn::behind_zip_map;
use crate::{Editor, Ending, Tail};

/// A matmul or a convolution by stored weights, whose result becomes an output.
pub struct LastLayer {
    /// Its op, such as `Gemm`.
    pub op_type: String,
    /// The tensor that goes into it.
    pub input: String,
    /// The names of that tensor's scale and zero point, if it is quantised.
    quantisation: Option<[String; 2]>,
    /// The result of a convolution that may just as well give features. It counts as a last layer
    /// only if that result has a single pixel.
    pub doubtful_result: Option<String>,
}

/// A walk from an output back to a layer.
struct Search<'g> {
    nodes: Nodes<'g>,
    /// Whether the output is known to hold scores.
    gives_scores: bool,
    has_passed_pooling: bool,
    has_passed_relu: bool,
}

impl LastLayer {
    /// The last layer before the tensor called `output`, if the main graph has one.
    pub fn of(document: &Document, output: &str) -> Option<Self> {
        let gives_scores =
            output == "logits" || Tail::read(document, output).ending != Ending::Logits;
        let nodes = Nodes::new(document);
        let mut name = behind_zip_map(&nodes, output);
        let mut search =
            Search { nodes, gives_scores, has_passed_pooling: false, has_passed_relu: false };
        loop {
            if let Some(wrapper) = search.nodes.wrapper(name) {
                if !gives_scores && acts_as_relu(&search.nodes, wrapper) {
                    return None;
                }
                name = wrapper.input;
                continue;
            }
            let node = search.nodes.producer(name)?;
            if let Some(layer) = search.layer(node) {
                return Some(layer);
            }
            name = search.step_back(node)?;
        }
    }
}

impl<'g> Search<'g> {
    fn layer(&self, node: &'g NodeProto) -> Option<LastLayer> {
        let op_type = text(&node.op_type);
        let mut input = node.operand(0);
        let mut quantisation = None;
        let mut weight = Some(node.operand(1));
        match op_type {
            "MatMul"
            | "Gemm"
            | "FusedMatMul"
            | "MatMulNBits"
            | "MatMulBnb4"
            | "DynamicQuantizeMatMul"
            | "Conv"
            | "ConvTranspose" => {}
            "MatMulInteger" | "MatMulIntegerToFloat" | "ConvInteger" => {
                input = self.nodes.made_by(input, "DynamicQuantizeLinear")?.operand(0);
            }
            "QGemm" | "QLinearMatMul" | "QLinearConv" => {
                quantisation = Some([node.operand(1).into(), node.operand(2).into()]);
                weight = Some(node.operand(3));
            }
            // These keep their weights in attributes.
            "LinearClassifier" | "LinearRegressor" => weight = None,
            _ => return None,
        }

        let is_convolution = op_type.contains("Conv");
        let is_layer = weight.is_none_or(|weight| self.nodes.is_constant(weight))
            && node.int("transA").unwrap_or(0) == 0
            && (is_convolution || !self.has_passed_relu);
        let is_doubtful = is_convolution && !self.gives_scores;
        is_layer.then(|| LastLayer {
            op_type: op_type.into(),
            input: input.into(),
            quantisation,
            doubtful_result: is_doubtful.then(|| node.result().into()),
        })
    }

    /// The input of `node`, if such a node may stand between a last layer and the output.
    fn step_back(&mut self, node: &'g NodeProto) -> Option<&'g str> {
        let nodes = &self.nodes;
        let first = node.operand(0);
        match text(&node.op_type) {
            "Softmax" | "LogSoftmax" | "Sigmoid" | "QLinearSoftmax" | "QLinearSigmoid" => {
                Some(first)
            }
            "Add" => nodes.beside_constant(node),
            "QLinearAdd" if nodes.is_constant(node.operand(3)) => Some(first),
            "QLinearAdd" if nodes.is_constant(first) => Some(node.operand(3)),
            // The integers that a dynamically quantised layer gives are multiplied by its scales.
            "Mul" if self.holds_integer_sums(first) => Some(first),
            "Mul" if self.holds_integer_sums(node.operand(1)) => Some(node.operand(1)),
            _ if !self.gives_scores => None,

            "Mul" => nodes.beside_constant(node),
            // A softmax that is spelled out, a temperature, or a pick of some scores.
            "Exp" | "Log" | "Div" | "Normalizer" | "Slice" | "Gather" | "GatherND" => Some(first),
            "Sub" if nodes.is_constant(first) => Some(node.operand(1)),
            "Sub" | "BatchNormalization" | "Resize" | "Upsample" => Some(first),
            "Concat" if super::tail::is_no_and_yes(nodes, node) => Some(node.operand(1)),
            "GlobalAveragePool"
            | "QLinearGlobalAveragePool"
            | "AveragePool"
            | "QLinearAveragePool"
            | "GlobalMaxPool"
            | "ReduceMean" => {
                self.has_passed_pooling = true;
                Some(first)
            }
            "Relu" if self.has_passed_pooling => {
                self.has_passed_relu = true;
                Some(first)
            }
            _ => None,
        }
    }

    fn holds_integer_sums(&self, name: &'g str) -> bool {
        let producer = self.nodes.producer(self.nodes.behind(name, "Cast"));
        producer.is_some_and(|node| node.is("MatMulInteger") || node.is("ConvInteger"))
    }
}

/// Whether `wrapper` lets no negative number through. It is then the activation of some features:
/// ReLU6 is a Clip, and quantisers fold a ReLU into the range of the tensor after it.
fn acts_as_relu<'g>(nodes: &Nodes<'g>, wrapper: Wrapper<'g>) -> bool {
    let node = wrapper.node;
    if node.is("DequantizeLinear") {
        let Some(zero_point) = nodes.value(node.operand(2)) else { return false };
        let dtype = zero_point.dtype();
        return dtype.is_integer() && zero_point.integers() == [dtype.integer_range().0];
    }
    if wrapper.wrapping != Wrapping::Clip || node.is("Min") {
        return false;
    }
    let bound = if wrapper.input == node.operand(0) { node.operand(1) } else { node.operand(0) };
    // Before opset 11, a Clip's bounds are attributes.
    let attribute = node.find("min").and_then(|min| min.f).map(f64::from);
    attribute.or_else(|| nodes.number(bound)).is_some_and(|lowest| lowest >= 0.0)
}

impl Editor {
    /// The name of the floats that go into `layer`. A quantised input is dequantised for that.
    pub fn features_of(&mut self, layer: &LastLayer) -> String {
        let Some([scale, zero_point]) = &layer.quantisation else { return layer.input.clone() };
        self.op("DequantizeLinear", &[&layer.input, scale, zero_point], Vec::new())
    }
}

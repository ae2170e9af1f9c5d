//! Finds a model's quantised weights, and makes parameters of those that can train.
//!
//! In the QDQ form, a weight is an initializer of integers that only DequantizeLinear reads. It trains
//! through a float copy, and keeps its scales and zero points. Those of the layer's input stay too, so
//! the scale of an int32 bias remains the product that runtimes need for their integer kernels.

use std::collections::HashMap;
use std::sync::Arc;

use whaam_ir::{DType, Tensor, TensorType};
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Document, Parameter, Place, Quantization, Site};

use super::sources::{Read, Sources};
use super::{QUANTISATION_SCALE, roles};
use crate::head::nodes::Nodes;

const ONLY_IF_NAMED: &str = "a quantised weight, which trains if train names it";
const BY_DEFAULT: &str = "a quantised weight, which trains through a float copy";

/// What the names of ops with quantised weights contain.
const QUANTISED_OPS: [&str; 8] =
    ["Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits", "Bnb4"];

/// A parameter for each quantised weight that can train. They do if `are_all_there_is`.
pub(crate) fn quantized_parameters(document: &Document, are_all_there_is: bool) -> Vec<Parameter> {
    let graph = document.graph();
    let mut parameters = Vec::new();
    if !graph.node.iter().any(is_dequantize) {
        return parameters;
    }
    let roles = roles(graph);
    let sources = Sources::of(graph);
    let nodes = Nodes::new(document);

    for (position, codes) in document.weights.iter().enumerate() {
        let Some(codes) = codes else { continue };
        let name = text(&graph.initializer[position].name);
        let reads = sources.reads_of(name);
        let origin = sources.origin(name);
        // The rule is that for floats: no scalar, no op's setting, and nothing marked as a buffer.
        let is_setting =
            |read: &Read<'_>| roles.get(read.node.result()).is_none_or(Option::is_some);
        let is_weight = codes.dtype().is_integer()
            && !codes.shape().is_empty()
            && !reads.iter().any(is_setting)
            && sources.is_parameter(name, origin.as_deref()) != Some(false);
        if is_weight && let Some(quantization) = quantization_of(codes, reads, &nodes) {
            let place = Place::Quantized { position, quantization: Arc::new(quantization) };
            parameters.push(Parameter {
                name: name.into(),
                origin,
                ty: TensorType::known(DType::F32, codes.shape()),
                trainable: are_all_there_is,
                is_variable: false,
                reason: if are_all_there_is { BY_DEFAULT } else { ONLY_IF_NAMED },
                sites: vec![Site { place, transposed: false }],
            });
        }
    }
    parameters
}

fn is_dequantize(node: &NodeProto) -> bool {
    node.is("DequantizeLinear")
}

/// What `codes` stand for, if all their `reads` dequantise them alike, with stored scales.
fn quantization_of<'g>(
    codes: &Tensor,
    reads: &[Read<'g>],
    nodes: &Nodes<'g>,
) -> Option<Quantization> {
    let node = reads.first()?.node;
    let is_alike = |read: &Read<'_>| {
        is_dequantize(read.node)
            && read.position == 0
            && read.node.input == node.input
            && read.node.int("axis") == node.int("axis")
            && read.node.int("block_size").unwrap_or(0) == 0
    };
    if !reads.iter().all(is_alike) {
        return None;
    }

    let numbers = |name: &str| -> Option<Vec<f32>> {
        let tensor = nodes.value(name)?.view().cast(DType::F32).ok()?;
        Some(tensor.as_slice().ok()?.to_vec())
    };
    let scales = numbers(node.operand(1))?;
    let mut zero_points =
        if node.operand(2).is_empty() { vec![0.0] } else { numbers(node.operand(2))? };
    if let [only] = zero_points[..] {
        zero_points = vec![only; scales.len()];
    }
    let mut axis = 0;
    if scales.len() != 1 {
        axis = whaam_onnx::resolve_axis(node.int("axis").unwrap_or(1), codes.shape().len()).ok()?;
    }
    let is_valid = (scales.len() == 1 || scales.len() == codes.shape()[axis])
        && zero_points.len() == scales.len()
        && scales.iter().all(|scale| scale.is_normal());
    let [lowest, highest] = code_range(codes)?;
    is_valid.then_some(Quantization {
        dtype: codes.dtype(),
        scales,
        zero_points,
        axis,
        lowest,
        highest,
    })
}

/// The narrowest of the ranges in use that holds all `codes`.
///
/// A file does not say which its quantiser chose. But some integer kernels overflow on -128, and
/// those of x86 without VNNI on more than the seven bits of ONNX Runtime's `reduce_range`.
fn code_range(codes: &Tensor) -> Option<[f64; 2]> {
    let (lowest, highest) = codes.dtype().integer_range();
    let whole = [lowest as f64, highest as f64];
    let narrower: &[[f64; 2]] = match codes.dtype() {
        DType::I8 => &[[-64.0, 64.0], [-127.0, 127.0]],
        DType::U8 => &[[0.0, 127.0]],
        _ => return Some(whole),
    };
    let floats = codes.view().cast(DType::F32).ok()?;
    let values = floats.as_slice::<f32>().ok()?;
    let holds_all =
        |[low, high]: &[f64; 2]| values.iter().all(|&code| (*low..=*high).contains(&code.into()));
    Some(narrower.iter().copied().find(holds_all).unwrap_or(whole))
}

/// The floats that the model computes from the quantised weight called `name`.
pub fn dequantized<'g>(document: &'g Document, name: &str) -> Option<&'g str> {
    let mut nodes = document.graph().node.iter();
    nodes.find(|node| is_dequantize(node) && node.operand(0) == name).map(NodeProto::result)
}

/// Whether `parameter` is a quantisation scale.
pub fn is_scale(parameter: &Parameter) -> bool {
    parameter.reason == QUANTISATION_SCALE
}

/// A stored matrix or filter of bytes that a quantised op reads.
pub struct ByteWeight<'g> {
    /// The initializer's name.
    pub name: &'g str,
    /// Its dotted name in the source model, where the file shows it.
    pub origin: Option<String>,
    /// The op that reads it, such as QLinearConv.
    pub op_type: &'g str,
    /// The number of its bytes.
    pub count: usize,
}

/// All of a model's weights of bytes, whether or not they can train.
pub fn byte_weights(document: &Document) -> Vec<ByteWeight<'_>> {
    let sources = Sources::of(document.graph());
    let mut tensors: HashMap<_, _> = document.stored().collect();
    tensors.retain(|_, tensor| tensor.dtype().size() == 1 && tensor.shape().len() >= 2);

    let mut weights = Vec::new();
    for node in whaam_onnx::proto::all_nodes(&document.graph().node) {
        let op_type = text(&node.op_type);
        if !QUANTISED_OPS.iter().any(|part| op_type.contains(part)) {
            continue;
        }
        for name in &node.input {
            if let Some(tensor) = tensors.remove(name.as_str()) {
                let origin = sources.origin(name);
                weights.push(ByteWeight { name, origin, op_type, count: tensor.count() });
            }
        }
    }
    weights
}

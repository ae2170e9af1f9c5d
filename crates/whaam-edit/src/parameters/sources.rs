//! Recovers the names that tensors had in the source model, from what exporters leave behind.
//!
//! A user chooses what trains by names such as `blocks.0.query.weight`, but the file may call that
//! tensor `onnx::MatMul_412` or `val_37`. PyTorch's two exporters leave different clues:
//!
//! - The default exporter writes metadata: a list of the source's parameters and buffers, and for
//!   each node the call that it was made from. What that says is *attested*.
//! - The legacy exporter names each node after its module, as in `/blocks.0/query/MatMul`.

use std::collections::HashMap;

use whaam_onnx::Document;
use whaam_onnx::proto::{GraphProto, NodeProto, ValueInfoProto, all_nodes, entry, text};

/// On the graph: one line for each tensor, such as `p_fc_weight: PARAMETER target='fc.weight'`.
const SIGNATURE_KEY: &str = "pkg.torch.export.ExportedProgram.graph_signature";
/// On a node: a line such as `%linear = call_function[target=...](args = (%x, %p_fc_weight), ...)`.
const CALL_KEY: &str = "pkg.torch.onnx.fx_node";
/// On a constant: the tensors that it was computed from, such as `['fc.weight', 'val_3']`.
const FOLDED_KEY: &str = "pkg.onnxscript.optimizer.folded_from";
/// On an initializer: `PARAMETER`, `BUFFER` or another kind.
const KIND_KEY: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
/// On a node: the modules that it is in, such as `: Wrapper/model: transformers.GPT2Model/...`.
const NAMESPACE_KEY: &str = "namespace";
/// How Transformers' models begin the names of their blocks.
const BLOCK_PATHS: [&str; 9] = [
    "model.layers",
    "model.decoder.layers",
    "model.encoder.layers",
    "transformer.h",
    "gpt_neox.layers",
    "bert.encoder.layer",
    "roberta.encoder.layer",
    "distilbert.transformer.layer",
    "vit.encoder.layer",
];
/// What quantisers and Optimum's merging append to a name, perhaps followed by a number.
const SUFFIXES: [&str; 5] = ["_merged_", "_quantized", "_Q", "_Bnb", "_transposed"];

/// A layer's tensors, in the order in which both PyTorch and ONNX take them.
const LAYER_TENSORS: [&str; 4] = ["weight", "bias", "running_mean", "running_var"];
const WEIGHT: usize = 0;
const BIAS: usize = 1;

/// One input of one node.
#[derive(Clone, Copy)]
pub(crate) struct Read<'g> {
    pub node: &'g NodeProto,
    pub position: usize,
}

impl Read<'_> {
    /// Which of the [`LAYER_TENSORS`] the node takes here.
    fn layer_tensor(self) -> Option<usize> {
        match (text(&self.node.op_type), self.position) {
            ("Mul", _) | ("Gather", 0) => Some(WEIGHT),
            ("Add", _) => Some(BIAS),
            ("Gemm" | "Conv" | "ConvTranspose" | "PRelu", 1..) => Some(self.position - 1),
            ("QEmbedLayerNormalization", _) => None,
            (op_type, 1) if op_type.contains("MatMul") || op_type == "ConvInteger" => Some(WEIGHT),
            (op_type, 1..) if op_type.ends_with("Normalization") => Some(self.position - 1),
            _ => None,
        }
    }

    /// PyTorch exports a GroupNorm as an InstanceNormalization with a scale of 1 and a bias of 0,
    /// followed by the real ones. This says whether the read is of such a stand-in.
    pub fn is_group_norm_stand_in(self) -> bool {
        self.node.is("InstanceNormalization")
            && self.position > 0
            && source_call(self.node).is_some_and(|call| call.contains("group_norm"))
    }
}

/// The call in the source that `node` was made from, as the default exporter prints it.
pub(crate) fn source_call(node: &NodeProto) -> Option<&str> {
    entry(&node.metadata_props, CALL_KEY)
}

/// The dotted name of the module that `node` is from, if the legacy exporter named it. The node
/// `/blocks/blocks.0/query/MatMul` gives `blocks.0.query`.
pub(crate) fn module(node: &NodeProto) -> Option<String> {
    let (path, _op) = text(&node.name).strip_prefix('/')?.rsplit_once('/')?;
    let mut parts: Vec<&str> = Vec::new();
    for part in path.split('/') {
        // An item of a list of modules repeats the list's name.
        let rest = parts.last().and_then(|previous| part.strip_prefix(previous));
        if rest.is_some_and(|rest| rest.starts_with('.')) {
            parts.pop();
        }
        parts.push(part);
    }
    Some(parts.join("."))
}

/// `name` without its last `separator`, if only digits or nothing follow that.
fn without_suffix<'n>(name: &'n str, separator: &str) -> &'n str {
    match name.rsplit_once(separator) {
        Some((stem, rest)) if rest.bytes().all(|byte| byte.is_ascii_digit()) => stem,
        _ => name,
    }
}

/// `name` without an ending such as `_1`, which exporters add to tell calls of one module apart.
pub(crate) fn unnumbered(name: &str) -> &str {
    without_suffix(name, "_")
}

/// `name` without what tools have appended, if it then looks like `blocks.0.query.weight`.
fn dotted_name(mut name: &str) -> Option<&str> {
    for suffix in SUFFIXES {
        name = without_suffix(name, suffix);
    }
    let is_path = name.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter));
    if is_path && name.contains('.') { Some(name) } else { None }
}

/// What the source's names start with if a model of Transformers was exported inside another module,
/// such as `model.`. It is empty if there is none, or if that module has weights of its own.
pub fn wrapper_prefix(document: &Document) -> String {
    let graph = document.graph();
    let sources = Sources::of(graph);
    let matrices = document.stored().filter(|(_, tensor)| tensor.shape().len() > 1);
    let mut origins: Vec<_> = matrices.filter_map(|(name, _)| sources.origin(name)).collect();
    origins.retain(|origin| origin.ends_with(".weight"));

    let attested = all_nodes(&graph.node).into_iter().find_map(|node| {
        let (outside, _) =
            entry(&node.metadata_props, NAMESPACE_KEY)?.split_once(": transformers.")?;
        Some(outside.rsplit_once('/').map_or(String::new(), |(_, scope)| format!("{scope}.")))
    });
    let before_blocks = |origin: &String| {
        let dotted = format!(".{origin}");
        let start = BLOCK_PATHS.iter().find_map(|path| dotted.rfind(&format!(".{path}.")))?;
        Some(origin[..start].to_string())
    };
    let prefix = attested.or_else(|| origins.iter().find_map(before_blocks)).unwrap_or_default();
    if origins.iter().all(|origin| origin.starts_with(&prefix)) { prefix } else { String::new() }
}

/// What a graph says of its source model.
#[derive(Default)]
pub(crate) struct Sources<'g> {
    /// The source's name for each placeholder in a call: `fc.weight` for `p_fc_weight`.
    placeholders: HashMap<&'g str, &'g str>,
    /// For each tensor of the source, whether it is a parameter, and not a buffer or a constant.
    is_parameter: HashMap<&'g str, bool>,
    /// The source's tensors that a constant was computed from. No list is empty.
    folded_from: HashMap<&'g str, Vec<&'g str>>,
    /// All reads of each name, in subgraphs too.
    reads: HashMap<&'g str, Vec<Read<'g>>>,
}

impl<'g> Sources<'g> {
    pub fn of(graph: &'g GraphProto) -> Self {
        let mut sources = Self::default();
        for line in entry(&graph.metadata_props, SIGNATURE_KEY).unwrap_or_default().lines() {
            if let Some((placeholder, kind)) = line.split_once(": ")
                && let Some(target) = quoted(line).next()
            {
                sources.placeholders.insert(placeholder, target);
                sources.is_parameter.insert(target, kind.starts_with("PARAMETER"));
            }
        }
        for info in graph.value_info.iter().chain(&graph.input) {
            sources.add_metadata_of(info);
        }
        for node in all_nodes(&graph.node) {
            for (position, input) in node.input.iter().enumerate() {
                sources.reads.entry(input).or_default().push(Read { node, position });
            }
        }
        sources
    }

    fn add_metadata_of(&mut self, info: &'g ValueInfoProto) {
        let name = text(&info.name);
        if let Some(kind) = entry(&info.metadata_props, KIND_KEY) {
            self.is_parameter.insert(name, kind == "PARAMETER");
        }
        let ingredients = quoted(entry(&info.metadata_props, FOLDED_KEY).unwrap_or_default());
        let from_source: Vec<_> =
            ingredients.filter(|ingredient| self.is_parameter.contains_key(ingredient)).collect();
        if !from_source.is_empty() {
            self.folded_from.insert(name, from_source);
        }
    }

    pub fn reads_of(&self, name: &str) -> &[Read<'g>] {
        self.reads.get(name).map_or(&[], Vec::as_slice)
    }

    /// The source's tensors that the call behind `node` took: the weight first, and then the bias.
    pub fn arguments(&self, node: &NodeProto) -> Vec<&'g str> {
        let call = source_call(node).unwrap_or_default();
        let Some((function, arguments)) = call.split_once("(args = ") else { return Vec::new() };
        let words = arguments.split(['%', ',', ')', ']']);
        let mut tensors: Vec<_> =
            words.filter_map(|word| self.placeholders.get(word).copied()).collect();
        // `addmm` takes its bias first.
        if function.contains("aten.addmm.") {
            tensors.reverse();
        }
        tensors
    }

    /// The source's tensor behind one read, where metadata attests it.
    pub fn attested(&self, read: Read<'_>) -> Option<&'g str> {
        let node = read.node;
        let call = source_call(node)?;
        let layer_tensor = read.layer_tensor();
        let reads_weight = layer_tensor == Some(WEIGHT);

        // A layer with a BatchNorm folded into it has that one's call, whose weight is not its own.
        let has_folded_norm = call.contains("batch_norm")
            && matches!(text(&node.op_type), "Conv" | "ConvTranspose" | "Gemm");
        if read.is_group_norm_stand_in() || (has_folded_norm && reads_weight) {
            return None;
        }

        let arguments = self.arguments(node);
        let [only] = arguments[..] else { return arguments.get(layer_tensor?).copied() };

        // With one tensor in the call, its position says nothing. The read may be of a constant
        // that the exporter made up, or of a weight that the call got as a computed value.
        let name = node.operand(read.position);
        let is_from_source =
            self.is_parameter.contains_key(name) || self.folded_from.contains_key(name);
        let is_bias_for_weight = reads_weight && !node.is("Mul") && only.ends_with("bias");
        if is_from_source && !is_bias_for_weight { Some(only) } else { None }
    }

    /// The source's dotted name for the initializer called `name`, from the surest clue that there is.
    pub fn origin(&self, name: &str) -> Option<String> {
        if self.is_parameter.contains_key(name) {
            return Some(name.into());
        }
        let reads = self.reads_of(name);
        if let Some(attested) = reads.iter().find_map(|&read| self.attested(read)) {
            return Some(attested.into());
        }
        if let Some(&[only]) = self.folded_from.get(name).map(Vec::as_slice) {
            return Some(only.into());
        }
        if let Some(dotted) = dotted_name(name) {
            return Some(dotted.into());
        }
        reads.iter().find_map(|&read| {
            self.origin_from_bias(read).or_else(|| self.origin_from_module(name, read))
        })
    }

    /// Names the weight of a MatMul after the bias that is added to its result. That is better than
    /// the node's name, which leaves out modules that are never called themselves.
    fn origin_from_bias(&self, read: Read<'_>) -> Option<String> {
        let matmul = read.node;
        if !matmul.is("MatMul") || read.position != 1 {
            return None;
        }
        let mut readers = self.reads_of(matmul.result()).iter();
        let sum = readers.find(|reader| reader.node.is("Add") && reader.position < 2)?;
        let bias = sum.node.operand(1 - sum.position);
        let path = dotted_name(bias)?.strip_suffix(".bias")?;

        let matmul_module = module(matmul);
        let is_same_layer = module(sum.node) == matmul_module
            && matmul_module.is_none_or(|module| path.ends_with(unnumbered(&module)));
        if is_same_layer { Some(format!("{path}.weight")) } else { None }
    }

    /// Names the initializer `name` after the module of the node that reads it.
    fn origin_from_module(&self, name: &str, mut read: Read<'g>) -> Option<String> {
        // The Mul by a quantisation scale would pass for one by a weight.
        if name.ends_with("_scale") {
            return None;
        }
        // A quantised weight reaches its layer through DequantizeLinear.
        if read.node.is("DequantizeLinear") && read.position == 0 {
            read = *self.reads_of(read.node.result()).first()?;
        }
        let tensor = LAYER_TENSORS.get(read.layer_tensor()?)?;
        Some(format!("{}.{tensor}", module(read.node)?))
    }

    /// Whether the initializer is a parameter of the source or was made from one, if the exporter says.
    pub fn is_parameter(&self, name: &str, origin: Option<&str>) -> Option<bool> {
        let marked = |name: &str| self.is_parameter.get(name).copied();
        if let Some(is_parameter) = marked(name).or_else(|| marked(origin?)) {
            return Some(is_parameter);
        }
        let ingredients = self.folded_from.get(name)?;
        Some(ingredients.iter().any(|ingredient| marked(ingredient) == Some(true)))
    }
}

/// The parts of `text` that are in single quotes.
fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('\'').skip(1).step_by(2)
}

//! Recovers the names that tensors had in the source model, from what exporters leave behind.

use std::collections::HashMap;

use whaam_onnx::proto::{GraphProto, NodeProto, all_nodes, entry, text};

const SIGNATURE_KEY: &str = "pkg.torch.export.ExportedProgram.graph_signature";
const CALL_KEY: &str = "pkg.torch.onnx.fx_node";
const FOLDED_KEY: &str = "pkg.onnxscript.optimizer.folded_from";
const KIND_KEY: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
/// What quantisers and Optimum's merging append to a name, perhaps followed by a number.
const SUFFIXES: [&str; 4] = ["_merged_", "_quantized", "_Q", "_transposed"];

/// A node, and the position of one of its inputs.
pub(crate) type Read<'g> = (&'g NodeProto, usize);

/// What a graph says of its source.
pub(crate) struct Sources<'g> {
    /// The source's names, by the placeholders that PyTorch's default exporter gives them.
    targets: HashMap<&'g str, &'g str>,
    /// Whether each is a parameter, and not a buffer or a constant.
    is_parameter: HashMap<&'g str, bool>,
    /// The source tensors that a constant was computed from.
    folded_from: HashMap<&'g str, Vec<&'g str>>,
    /// All reads of each name, in subgraphs too.
    pub reads: HashMap<&'g str, Vec<Read<'g>>>,
}

/// 0 where a layer takes its weight, 1 for its bias, and then its statistics.
fn slot((node, position): Read<'_>) -> Option<usize> {
    match (text(&node.op_type), position) {
        ("Mul", _) | ("Gather", 0) => Some(0),
        ("Add", _) => Some(1),
        ("Gemm" | "Conv" | "ConvTranspose" | "PRelu", 1..) => Some(position - 1),
        (op, 1) if op.contains("MatMul") || op == "ConvInteger" => Some(0),
        (op, 1..) if op.ends_with("Normalization") => Some(position - 1),
        _ => None,
    }
}

fn is_number(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// `name` without a number at its end, which exporters add to tell calls of one module apart.
pub(crate) fn unnumbered(name: &str) -> &str {
    name.rsplit_once('_').filter(|parts| is_number(parts.1)).map_or(name, |parts| parts.0)
}

/// `name` without what tools have appended, if it is a path of modules.
fn dotted(name: &str) -> Option<&str> {
    let plain = SUFFIXES.iter().fold(name, |name, suffix| {
        name.rsplit_once(suffix).filter(|parts| is_number(parts.1)).map_or(name, |parts| parts.0)
    });
    Some(plain).filter(|own| {
        own.contains('.') && own.chars().all(|c| c.is_alphanumeric() || "._".contains(c))
    })
}

/// The dotted name of the module, from a node name such as `/blocks/blocks.0/query/MatMul`.
pub(crate) fn module(node: &NodeProto) -> Option<String> {
    let scopes: Vec<_> =
        text(&node.name).strip_prefix('/')?.rsplit_once('/')?.0.split('/').collect();
    let is_repeated = |at: usize| {
        scopes
            .get(at + 1)
            .and_then(|next| next.strip_prefix(scopes[at]))
            .is_some_and(|rest| rest.starts_with('.'))
    };
    Some(
        (0..scopes.len())
            .filter(|&at| !is_repeated(at))
            .map(|at| scopes[at])
            .collect::<Vec<_>>()
            .join("."),
    )
}

/// The call in the source that `node` was made from, as the default exporter prints it.
pub(crate) fn call(node: &NodeProto) -> Option<&str> {
    entry(&node.metadata_props, CALL_KEY)
}

impl<'g> Sources<'g> {
    pub fn of(graph: &'g GraphProto) -> Self {
        let (targets, is_parameter, folded_from, reads) = Default::default();
        let mut sources = Self { targets, is_parameter, folded_from, reads };
        // A line is `p_fc_weight: PARAMETER target='fc.weight'`.
        for line in entry(&graph.metadata_props, SIGNATURE_KEY).unwrap_or_default().lines() {
            if let (Some((placeholder, kind)), Some(target)) =
                (line.split_once(": "), line.split('\'').nth(1))
            {
                sources.targets.insert(placeholder, target);
                sources.is_parameter.insert(target, kind.starts_with("PARAMETER"));
            }
        }
        for info in graph.value_info.iter().chain(&graph.input) {
            let (name, find) = (text(&info.name), |key| entry(&info.metadata_props, key));
            sources.is_parameter.extend(find(KIND_KEY).map(|kind| (name, kind == "PARAMETER")));
            let folded = find(FOLDED_KEY).unwrap_or_default().split('\'').skip(1).step_by(2);
            let folded: Vec<_> =
                folded.filter(|own| sources.is_parameter.contains_key(own)).collect();
            sources.folded_from.extend((!folded.is_empty()).then_some((name, folded)));
        }
        for node in all_nodes(&graph.node) {
            for (position, input) in node.input.iter().enumerate() {
                sources.reads.entry(input).or_default().push((node, position));
            }
        }
        sources
    }

    pub fn reads_of(&self, name: &str) -> &[Read<'g>] {
        self.reads.get(name).map_or(&[], |reads| reads)
    }

    /// The source's tensors that the call behind `node` took: the weight first, and then the bias.
    pub fn arguments(&self, node: &NodeProto) -> Vec<&'g str> {
        let (op, arguments) =
            call(node).and_then(|call| call.split_once("(args = ")).unwrap_or_default();
        let mut found: Vec<_> = arguments
            .split(['%', ',', ')', ']'])
            .filter_map(|word| self.targets.get(word).copied())
            .collect();
        if op.contains("aten.addmm.") {
            found.reverse();
        }
        found
    }

    /// The source's tensor behind one read, where metadata attests it.
    pub fn attested(&self, read @ (node, position): Read<'_>) -> Option<&'g str> {
        let (arguments, name) = (self.arguments(node), node.operand(position));
        let is_from_source =
            self.is_parameter.contains_key(name) || self.folded_from.contains_key(name);
        // A convolution with a normalisation folded in has that one's call.
        let is_folded = call(node)?.contains("batch_norm")
            && matches!(text(&node.op_type), "Conv" | "ConvTranspose" | "Gemm");
        match (&arguments[..], slot(read)) {
            _ if is_dummy_affine(read) => None,
            (_, Some(0)) if is_folded => None,
            ([only], slot) => Some(*only).filter(|own| {
                is_from_source && !(slot == Some(0) && !node.is("Mul") && own.ends_with("bias"))
            }),
            (all, slot) => all.get(slot?).copied(),
        }
    }

    /// The dotted name of the initializer called `name`.
    pub fn origin(&self, name: &str) -> Option<String> {
        let reads = self.reads_of(name);
        let attested = || reads.iter().find_map(|&read| self.attested(read));
        let folded = self.folded_from.get(name).filter(|all| all.len() == 1).map(|all| all[0]);
        let own = self.is_parameter.contains_key(name).then_some(name);
        // Node names leave out modules that are never called, so a bias knows the path better.
        let beside_bias = |&(node, position): &Read<'_>| {
            let adds =
                self.reads_of(node.result()).iter().find(|read| read.0.is("Add") && read.1 < 2);
            let (sum, at) = adds.filter(|_| node.is("MatMul") && position == 1)?;
            let path = dotted(sum.operand(1 - at))?.strip_suffix(".bias")?;
            (module(sum) == module(node)
                && module(node).is_none_or(|own| path.ends_with(unnumbered(&own))))
            .then(|| format!("{path}.weight"))
        };
        let of_module = |&read: &Read<'_>| {
            // A quantised weight reaches its layer through DequantizeLinear.
            let read = if read.0.is("DequantizeLinear") && read.1 == 0 {
                *self.reads_of(read.0.result()).first()?
            } else {
                read
            };
            let role = ["weight", "bias", "running_mean", "running_var"].get(slot(read)?)?;
            Some(format!("{}.{role}", module(read.0)?)).filter(|_| !name.ends_with("_scale"))
        };
        let named = own.or_else(attested).or(folded).or(dotted(name));
        named
            .map(String::from)
            .or_else(|| reads.iter().find_map(|read| beside_bias(read).or_else(|| of_module(read))))
    }

    /// Whether the initializer is or was made from a parameter, if the exporter says.
    pub fn is_parameter(&self, name: &str, origin: Option<&str>) -> Option<bool> {
        let kind = |name: &str| self.is_parameter.get(name).copied();
        let folded = || Some(self.folded_from.get(name)?.iter().any(|own| kind(own) == Some(true)));
        kind(name).or_else(|| kind(origin?)).or_else(folded)
    }
}

/// Whether it is the scale or the bias of an InstanceNormalization that stands for a GroupNorm.
pub(crate) fn is_dummy_affine((node, position): Read<'_>) -> bool {
    node.is("InstanceNormalization")
        && position > 0
        && call(node).is_some_and(|call| call.contains("group_norm"))
}

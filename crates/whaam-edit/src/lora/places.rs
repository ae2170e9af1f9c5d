//! Names a transformer's linear layers by their place in the graph, for files that have lost the names.
//!
//! ONNX Runtime's quantiser drops the notes in which PyTorch's default exporter keeps them, and
//! GenAI's builder makes up its own. Such layers get the names that they would have in Llama, such as
//! `model.layers.3.self_attn.q_proj`.
//!
//! One sweep over the nodes tracks which layers' results each tensor was made from.

use std::collections::HashMap;

use whaam_onnx::proto::{NodeProto, text};

use super::linear::{Heads, Layer};

const ACTIVATIONS: [&str; 9] =
    ["Sigmoid", "Tanh", "Erf", "Relu", "Gelu", "FastGelu", "QuickGelu", "BiasGelu", "Swish"];
/// The ops that take queries, keys and values, or all three in their first input.
const ATTENTIONS: [&str; 3] = ["Attention", "MultiHeadAttention", "GroupQueryAttention"];

/// What a tensor was made from, since the last linear layers. The numbers are those layers' positions.
#[derive(Clone, Copy, PartialEq)]
enum Flow {
    /// No layer, as for a mask or a shape.
    Other,
    Projected(usize),
    Activated(usize),
    Gated {
        gate: usize,
        up: usize,
    },
    Scores {
        query: usize,
        key: usize,
    },
    Attended {
        query: usize,
        key: usize,
        value: usize,
    },
    /// Several layers, as in the residual stream.
    Mixed,
}

impl Flow {
    /// The flow of a value that is computed from both.
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Other, only) | (only, Self::Other) => only,
            _ if self == other => self,
            (Self::Projected(plain), Self::Activated(activated))
            | (Self::Activated(activated), Self::Projected(plain))
                if plain == activated =>
            {
                Self::Activated(activated)
            }
            _ => Self::Mixed,
        }
    }

    /// The flow of the results of `node`, which is no linear layer.
    fn through(node: &NodeProto, inputs: &[Self]) -> Self {
        let op_type = text(&node.op_type);
        let joined = inputs.iter().copied().fold(Self::Other, Self::join);
        let is_attention = ATTENTIONS.contains(&op_type);
        match (op_type, inputs) {
            ("Shape" | "Size", _) => Self::Other,
            ("MatMul", &[Self::Projected(query), Self::Projected(key)]) => {
                Self::Scores { query, key }
            }
            ("MatMul", &[Self::Scores { query, key }, Self::Projected(value)]) => {
                Self::Attended { query, key, value }
            }
            (_, &[Self::Projected(query), Self::Projected(key), Self::Projected(value), ..])
                if is_attention =>
            {
                Self::Attended { query, key, value }
            }
            (_, &[Self::Projected(all), ..]) if is_attention && node.operand(1).is_empty() => {
                Self::Attended { query: all, key: all, value: all }
            }
            (
                "Mul",
                &[Self::Activated(gate), Self::Projected(up)]
                | &[Self::Projected(up), Self::Activated(gate)],
            ) if gate != up => Self::Gated { gate, up },
            _ => match joined {
                Self::Projected(layer) if ACTIVATIONS.contains(&op_type) => Self::Activated(layer),
                _ => joined,
            },
        }
    }
}

/// Gives a [standard name](Layer::standard_name) to those of `layers` that have none from their source.
pub(super) fn add_standard_names(nodes: &[&NodeProto], layers: &mut [Layer]) {
    let names = names_by_place(nodes, layers);
    let is_transformer = !names.is_empty();
    let only_last = layers.iter().filter(|layer| layer.is_last).count() == 1;
    for (position, layer) in layers.iter_mut().enumerate() {
        layer.standard_name = match layer.origin.as_deref() {
            Some(origin) if origin.contains(".MatMul") => name_from_genai(origin),
            // A tied head is called after the embedding.
            origin if layer.is_last && origin.is_none_or(is_embedding) => {
                (is_transformer && only_last).then(|| "lm_head".into())
            }
            Some(_) => None,
            None => names.get(&position).cloned(),
        };
    }
}

fn is_embedding(origin: &str) -> bool {
    ["embed_tokens.weight", "wte.weight"].iter().any(|ending| origin.ends_with(ending))
}

/// The builder calls a weight `model.layers.3.attn.o_proj.MatMul.weight`, whatever the source did.
fn name_from_genai(origin: &str) -> Option<String> {
    let (module, _) = origin.split_once(".MatMul")?;
    Some(module.replace(".attn.", ".self_attn."))
}

/// The names by the layers' positions. It also notes the heads of layers that feed a whole attention op.
fn names_by_place(nodes: &[&NodeProto], layers: &mut [Layer]) -> HashMap<usize, String> {
    let mut uses_by_output = HashMap::new();
    for (position, layer) in layers.iter().enumerate() {
        for usage in &layer.uses {
            uses_by_output.insert(usage.output.clone(), (position, usage.input.clone()));
        }
    }

    let mut flows: HashMap<&str, Flow> = HashMap::new();
    let mut blocks = Blocks::default();
    for node in nodes {
        let flow_of = |name: &str| flows.get(name).copied().unwrap_or(Flow::Other);
        let flow = if let Some((layer, input)) = uses_by_output.get(node.result()) {
            blocks.add(*layer, flow_of(input));
            Flow::Projected(*layer)
        } else {
            let inputs: Vec<_> = node.input.iter().map(|input| flow_of(input)).collect();
            Flow::through(node, &inputs)
        };
        if let Flow::Attended { query, key, value } = flow
            && query == key
            && key == value
            && let Some(heads) = heads_of(node)
        {
            layers[query].merged_heads = Some(heads);
        }
        for output in node.output.iter().filter(|output| !output.is_empty()) {
            flows.insert(output, flow);
        }
    }
    blocks.names
}

/// Only this op is sure to have all queries first, then the keys and then the values.
fn heads_of(node: &NodeProto) -> Option<Heads> {
    let count =
        |name| u16::try_from(node.int(name)?).ok().filter(|&count| count > 0).map(usize::from);
    if !node.is("GroupQueryAttention") {
        return None;
    }
    Some(Heads { queries: count("num_heads")?, keys: count("kv_num_heads")? })
}

/// The transformer's blocks so far. Each starts with an attention.
#[derive(Default)]
struct Blocks {
    count: usize,
    names: HashMap<usize, String>,
}

impl Blocks {
    /// Names `layer` and those before it, if its `input` shows that it ends an attention or an MLP.
    fn add(&mut self, layer: usize, input: Flow) {
        // Both branches of a merged decoder have the same layers.
        if self.names.contains_key(&layer) {
            return;
        }
        let roles = match input {
            Flow::Attended { query, key, .. } if query == key => {
                vec![(query, "self_attn.qkv_proj"), (layer, "self_attn.o_proj")]
            }
            Flow::Attended { query, key, value } => vec![
                (query, "self_attn.q_proj"),
                (key, "self_attn.k_proj"),
                (value, "self_attn.v_proj"),
                (layer, "self_attn.o_proj"),
            ],
            Flow::Gated { gate, up } => {
                vec![(gate, "mlp.gate_proj"), (up, "mlp.up_proj"), (layer, "mlp.down_proj")]
            }
            Flow::Activated(up) => vec![(up, "mlp.up_proj"), (layer, "mlp.down_proj")],
            _ => return,
        };
        if matches!(input, Flow::Attended { .. }) {
            self.count += 1;
        }
        let Some(block) = self.count.checked_sub(1) else { return };
        for (layer, role) in roles {
            self.names.entry(layer).or_insert_with(|| format!("model.layers.{block}.{role}"));
        }
    }
}

//! PopART's annotations, and what its sessions read differently from the standard.

use whaam_ir::{DType, Hints, Real, Val};

use crate::import::node::Node;
use crate::proto::{NodeProto, text};

/// PopART's patterns, each with the one that does its work here.
const PATTERNS: [(&str, &str); 8] = [
    ("TiedGather", "tied-gather"),
    ("TiedGatherAccumulate", "accumulate"),
    ("InitAccumulate", "accumulate"),
    ("PadSum", "accumulate"),
    ("OpToIdentity", "simplify-arithmetic"),
    ("NegativeOneScale", "simplify-arithmetic"),
    ("ViewSimplifyPattern", "merge-views"),
    ("ExpandCast", "delay-broadcasts"),
];

/// How a session of PopART's interface imports a model. The program gets a last output, a truth value
/// that stands for the effects of nodes.
#[derive(Debug)]
pub struct Dialect {
    /// The number of replicas that collective ops work across.
    pub replicas: usize,
    /// Whether GroupNormalization deals channels out to its groups in turn.
    pub strides_groups: bool,
    /// The tensors whose gradients will be asked for.
    pub watched: Vec<String>,
}

impl Dialect {
    /// The pattern that stands for one of PopART's.
    pub fn pattern(name: &str) -> Option<&'static str> {
        PATTERNS.iter().find(|own| own.0 == name).map(|own| own.1)
    }
}

pub(crate) fn hints(node: &NodeProto) -> Hints {
    let excluded = node.find("__exclude_patterns").into_iter().flat_map(|own| &own.strings);
    let excluded = excluded.filter_map(|name| str::from_utf8(name).ok());
    let asked = node.int("__recompute_output_in_backward_pass").filter(|&code| code != 0);
    Hints {
        stage: node.int("__pipeline_stage"),
        recomputes: asked.map(|code| code > 1),
        excluded_patterns: excluded
            .map(|own| Dialect::pattern(own).unwrap_or(own).into())
            .collect(),
    }
}

/// Of the nodes that are ready, the one with the highest comes first.
pub(crate) fn priority(node: &NodeProto) -> Real {
    f64::from(node.find("__schedule_priority").and_then(|own| own.f).unwrap_or(0.0)).into()
}

/// Whether the node runs even if nothing reads its results.
pub(crate) fn has_effects(node: &NodeProto) -> bool {
    (node.is("Abort") || node.is("PrintTensor")) && text(&node.domain) == "ai.graphcore"
}

/// Gives operands one type where PopART takes two: integers, since it narrows all to 32 bits, and a
/// single f32 beside f16. Says whether it is the latter, which is computed in f32.
pub(crate) fn harmonize(n: &mut Node<'_, '_>) -> bool {
    const ARITHMETIC: [&str; 5] = ["Add", "Sub", "Mul", "Div", "ScaledAdd"];
    const OTHERS: [&str; 9] =
        ["Concat", "Equal", "Greater", "Less", "Max", "Min", "Mod", "Sum", "Where"];
    let is_arithmetic = ARITHMETIC.contains(&n.op_type());
    if !is_arithmetic && !OTHERS.contains(&n.op_type()) {
        return false;
    }
    let types: Vec<_> = n.inputs.iter().flatten().map(|x| x.dtype()).collect();
    let is_single = |x: Val<'_>| whaam_ir::element_count(&x.shape()).size() == Some(1);
    for x in n.inputs.iter_mut().flatten() {
        *x = match x.dtype() {
            DType::I32 if types.contains(&DType::I64) => x.cast(DType::I64),
            DType::U32 if types.contains(&DType::U64) => x.cast(DType::U64),
            _ => *x,
        };
    }
    let fits = |x: &Val<'_>| x.dtype() == DType::F16 || (x.dtype() == DType::F32 && is_single(*x));
    is_arithmetic
        && [DType::F16, DType::F32].iter().all(|own| types.contains(own))
        && n.inputs.iter().flatten().all(fits)
}

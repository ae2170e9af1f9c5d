//! The annotations that PopART puts on nodes, which whaam honours in any file.
//!
//! An annotation is an attribute whose name starts with two underscores, such as `__pipeline_stage`.
//! It never changes what a node computes, only when and how it runs.

use whaam_ir::{Hints, Real};

use crate::proto::{NodeProto, text};

/// The name of the pattern that does the work of one of PopART's, if there is one.
pub fn pattern_for_popart_name(name: &str) -> Option<&'static str> {
    match name {
        "TiedGather" => Some("tied-gather"),
        "TiedGatherAccumulate" | "InitAccumulate" | "PadSum" => Some("accumulate"),
        "OpToIdentity" | "NegativeOneScale" => Some("simplify-arithmetic"),
        "ViewSimplifyPattern" => Some("merge-views"),
        "ExpandCast" => Some("delay-broadcasts"),
        _ => None,
    }
}

/// What the node's annotations ask of the compiler.
pub(crate) fn hints(node: &NodeProto) -> Hints {
    Hints {
        stage: node.int("__pipeline_stage"),
        recomputes: recomputes(node),
        excluded_patterns: excluded_patterns(node),
    }
}

/// Whether the node's results are computed again for the backward pass, if the node says.
fn recomputes(node: &NodeProto) -> Option<bool> {
    // Two codes of PopART's `RecomputeType`. The higher ones all mean to recompute.
    const UNDEFINED: i64 = 0;
    const CHECKPOINT: i64 = 1;

    match node.int("__recompute_output_in_backward_pass")? {
        UNDEFINED => None,
        code => Some(code > CHECKPOINT),
    }
}

/// The patterns that must leave the node alone. It may list PopART's names or whaam's.
fn excluded_patterns(node: &NodeProto) -> Vec<String> {
    let Some(attribute) = node.find("__exclude_patterns") else { return Vec::new() };
    let names = attribute.strings.iter().filter_map(|bytes| str::from_utf8(bytes).ok());
    names.map(|name| pattern_for_popart_name(name).unwrap_or(name).into()).collect()
}

/// Of the nodes that are ready to run, the one with the highest priority comes first.
pub(crate) fn priority(node: &NodeProto) -> Real {
    let stated = node.find("__schedule_priority").and_then(|attribute| attribute.f);
    f64::from(stated.unwrap_or(0.0)).into()
}

/// Whether the node must run even if nothing reads its results.
pub(crate) fn has_effects(node: &NodeProto) -> bool {
    text(&node.domain) == "ai.graphcore" && (node.is("Abort") || node.is("PrintTensor"))
}

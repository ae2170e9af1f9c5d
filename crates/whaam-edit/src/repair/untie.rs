//! Separates parameters that an exporter merged because their values were equal.

use std::collections::{HashMap, HashSet};

use super::{Repair, is_uniform};
use crate::Editor;
use crate::parameters::role;
use crate::parameters::sources::{Read, Sources, module, unnumbered};
use whaam_onnx::proto::{NodeProto, text};

/// PyTorch's legacy exporter keeps one of several equal tensors, and passes it to the names of the
/// others through nodes called `Identity_N`.
pub(super) fn aliases(editor: &mut Editor, repairs: &mut Vec<String>) {
    let before = editor.document.clone();
    let (sources, stored) =
        (Sources::of(before.graph()), before.stored().collect::<HashMap<_, _>>());
    let first_module = |name: &str| {
        let own = sources.reads_of(name).iter().find_map(|read| module(read.0))?;
        Some(own.split('.').map(unnumbered).collect::<Vec<_>>().join("."))
    };
    let mut removed = HashSet::new();
    for (position, node) in before.graph().node.iter().enumerate() {
        let (kept, alias) = (node.operand(0), node.result());
        let is_alias = node.is("Identity")
            && (text(&node.name).starts_with("Identity_") || alias.contains('.'))
            && !alias.contains('/');
        let Some(&value) = stored.get(kept).filter(|value| is_alias && value.dtype().is_float())
        else {
            continue;
        };
        // Each call of one module folds its weight again, under a made-up name.
        let is_same_module = alias.starts_with("onnx::")
            && first_module(alias)
                .map_or(!is_uniform(value), |own| Some(own) == first_module(kept));
        if !is_same_module
            && !value.shape().is_empty()
            && before.graph().output.iter().all(|own| text(&own.name) != alias)
        {
            editor.store(alias, value.clone());
            repairs.push(format!("untied '{alias}' from '{kept}'"));
            removed.insert(position);
        }
    }
    let mut positions = 0..;
    editor
        .document
        .graph_mut()
        .node
        .retain(|_| positions.next().is_some_and(|at| !removed.contains(&at)));
}

/// Gives each source tensor that is read from one initializer a copy of its own.
pub(super) fn shared(editor: &mut Editor, level: Repair, repairs: &mut Vec<String>) {
    let before = editor.document.clone();
    let sources = Sources::of(before.graph());
    // The new name for each read, by the node's first output and the position.
    let mut renamed = HashMap::new();
    for (name, value) in
        before.stored().filter(|own| own.1.dtype().is_float() && !own.1.shape().is_empty())
    {
        let reads = sources.reads_of(name);
        let is_table = reads.iter().any(|read| read.0.is("Gather"));
        if reads.len() < 2 || (is_table && !is_uniform(value)) {
            continue;
        }
        let guesses = level == Repair::All && is_uniform(value);
        let guess = |(node, position): Read<'_>| {
            let is_weight = guesses
                && role(node, position).is_none_or(|_| node.is("BatchNormalization"))
                && !node.is("Shape");
            is_weight.then(|| {
                format!("{}.input_{position}", module(node).unwrap_or_else(|| node.label().into()))
            })
        };
        let owner = |read| sources.attested(read).map(String::from).or_else(|| guess(read));
        let owners: Vec<_> = reads.iter().filter_map(|&read| Some((read, owner(read)?))).collect();
        let keeper = owners.iter().find(|own| own.1 == name).or(owners.first()).map(|own| &own.1);
        let mut copies = HashMap::new();
        for ((node, position), owner) in owners.iter().filter(|own| Some(&own.1) != keeper) {
            let copy = copies.entry(owner).or_insert_with(|| {
                let copy = editor.store_new(owner, value.clone());
                repairs.push(format!("untied '{copy}' from '{name}'"));
                copy
            });
            renamed.insert((node.result(), *position, name), copy.clone());
        }
    }
    editor.document.graph_mut().visit_nodes(|NodeProto { input, output, .. }| {
        for (position, name) in input.iter_mut().enumerate().filter(|_| !output.is_empty()) {
            if let Some(copy) = renamed.get(&(output[0].as_str(), position, name.as_str())).cloned()
            {
                *name = copy;
            }
        }
    });
}

//! Separates parameters that an exporter merged because their values were equal.
//!
//! In a fresh model every LayerNorm has a scale of all ones, and exporters store those once. Each
//! layer gets an initializer of its own again here, so that they can train apart.

use std::collections::{HashMap, HashSet};

use whaam_ir::Tensor;
use whaam_onnx::proto::{NodeProto, text};

use super::{Repair, is_uniform, may_be_weight};
use crate::Editor;
use crate::parameters::role;
use crate::parameters::sources::{Read, Sources, module, unnumbered};

/// PyTorch's legacy exporter keeps one of several equal tensors, and passes it to the names of the
/// others through Identity nodes. This replaces each such node with an initializer.
pub(super) fn untie_aliases(editor: &mut Editor, repairs: &mut Vec<String>) {
    let original = editor.document.clone();
    let graph = original.graph();
    let sources = Sources::of(graph);
    let stored: HashMap<_, _> = original.stored().collect();
    let outputs: HashSet<_> = graph.output_names().into_iter().collect();

    let mut nodes = Vec::new();
    for node in std::mem::take(&mut editor.document.graph_mut().node) {
        let kept = node.operand(0);
        let alias = node.result();
        if is_exporter_alias(&node)
            && let Some(&value) = stored.get(kept)
            && may_be_weight(value)
            && !outputs.contains(alias)
            && !is_same_parameter(alias, kept, value, &sources)
        {
            editor.store(alias, value.clone());
            repairs.push(format!("untied '{alias}' from '{kept}'"));
        } else {
            nodes.push(node);
        }
    }
    editor.document.graph_mut().node = nodes;
}

/// Such a node is called `Identity_N`, or its result has a parameter's dotted name. The result of an
/// Identity that the source model itself has is named by a path with slashes.
fn is_exporter_alias(node: &NodeProto) -> bool {
    let result = node.result();
    node.is("Identity")
        && (text(&node.name).starts_with("Identity_") || result.contains('.'))
        && !result.contains('/')
}

/// Whether `alias` and `kept` really are one parameter. Each call of a module folds its weight
/// again, under a made-up name such as `onnx::MatMul_12`, and those copies must stay tied.
fn is_same_parameter(alias: &str, kept: &str, value: &Tensor, sources: &Sources<'_>) -> bool {
    if !alias.starts_with("onnx::") {
        return false;
    }
    match reading_module(alias, sources) {
        Some(module) => Some(module) == reading_module(kept, sources),
        // Without names to go by, only uniform tensors are likely to be equal by chance.
        None => !is_uniform(value),
    }
}

/// The first module that reads `name`, without the numbers that tell its calls apart.
fn reading_module(name: &str, sources: &Sources<'_>) -> Option<String> {
    let path = sources.reads_of(name).iter().find_map(|read| module(read.node))?;
    let parts: Vec<_> = path.split('.').map(unnumbered).collect();
    Some(parts.join("."))
}

/// A read of an initializer, in terms that outlive changes to the graph.
#[derive(PartialEq, Eq, Hash)]
struct ReadKey<'a> {
    /// The first output of the node.
    reader: &'a str,
    position: usize,
    initializer: &'a str,
}

/// A read, with the name of the parameter that the source model has in its place.
struct OwnedRead<'g> {
    read: Read<'g>,
    owner: String,
}

/// PyTorch's default exporter lets several layers read one initializer. This gives each parameter of
/// the source that is read that way a copy of its own.
pub(super) fn untie_shared(editor: &mut Editor, level: Repair, repairs: &mut Vec<String>) {
    let original = editor.document.clone();
    let sources = Sources::of(original.graph());

    let mut new_names = HashMap::new();
    for (name, value) in original.stored() {
        let reads = reads_to_untie(name, value, level, &sources);
        // The parameter with the initializer's own name keeps it, or else the first.
        let keeper = reads.iter().find(|read| read.owner == name).or(reads.first());
        let Some(keeper) = keeper else { continue };

        let mut copies = HashMap::new();
        for OwnedRead { read, owner } in &reads {
            if *owner == keeper.owner {
                continue;
            }
            let copy = copies.entry(owner).or_insert_with(|| {
                let copy = editor.store_new(owner, value.clone());
                repairs.push(format!("untied '{copy}' from '{name}'"));
                copy
            });
            let reader = read.node.result();
            let key = ReadKey { reader, position: read.position, initializer: name };
            new_names.insert(key, copy.clone());
        }
    }

    editor.document.graph_mut().visit_nodes(|node| {
        let Some(reader) = node.output.first() else { return };
        for (position, input) in node.input.iter_mut().enumerate() {
            let key = ReadKey { reader, position, initializer: input };
            if let Some(copy) = new_names.get(&key).cloned() {
                *input = copy;
            }
        }
    });
}

/// Those reads of a shared initializer whose owners are known or, with [`Repair::All`], guessed.
fn reads_to_untie<'g>(
    name: &str,
    value: &Tensor,
    level: Repair,
    sources: &Sources<'g>,
) -> Vec<OwnedRead<'g>> {
    let reads = sources.reads_of(name);
    if reads.len() < 2 || !may_be_weight(value) {
        return Vec::new();
    }
    // An embedding table with several readers was tied on purpose.
    if reads.iter().any(|read| read.node.is("Gather")) && !is_uniform(value) {
        return Vec::new();
    }

    let may_guess = level == Repair::All && is_uniform(value);
    let mut owned = Vec::new();
    for &read in reads {
        if let Some(owner) = sources.attested(read) {
            owned.push(OwnedRead { read, owner: owner.into() });
        } else if may_guess && let Some(owner) = guess_owner(read) {
            owned.push(OwnedRead { read, owner });
        }
    }
    owned
}

/// A made-up name for the parameter at `read`, unless the node takes something there that never changes.
fn guess_owner(Read { node, position }: Read<'_>) -> Option<String> {
    // Running statistics do not train, but each layer needs its own all the same.
    let is_setting = role(node, position).is_some() && !node.is("BatchNormalization");
    if is_setting || node.is("Shape") {
        return None;
    }
    let layer = module(node).unwrap_or_else(|| node.label().into());
    Some(format!("{layer}.input_{position}"))
}

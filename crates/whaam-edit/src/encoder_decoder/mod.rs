//! Joins an encoder and a decoder that Optimum has written as separate files into one model.
//!
//! The result has the form of Optimum's `--monolith`: the encoder's inputs, `decoder_input_ids`, and
//! the output `logits`. It has no KV cache, and a table that both halves use is stored once.
//! `changes.rs` carries its trained weights back to the files.

pub(crate) mod changes;

use std::collections::{HashMap, HashSet};

use whaam_ir::{Result, bail, ensure};
use whaam_onnx::Document;
use whaam_onnx::proto::{NodeProto, all_nodes, domain, text};

use crate::Editor;
use crate::repair::is_uniform;
use crate::repair::retie::is_transpose;

/// The input of an encoder-decoder that takes the answer so far.
pub const DECODER_TOKENS: &str = "decoder_input_ids";
const LOGITS: &str = "logits";
const CACHE_SWITCH: &str = "use_cache_branch";
const ENCODER_OUTPUT: &str = "last_hidden_state";
const ENCODER_STATES: &str = "encoder_hidden_states";
const ENCODER_MASK: &str = "encoder_attention_mask";
const MASK: &str = "attention_mask";
/// A decoder's inputs that the joined model has with `decoder_` in front.
const PREFIXED_INPUTS: [&str; 3] = ["input_ids", MASK, "position_ids"];

/// Whether `document` is an encoder and a decoder in one graph.
pub fn is_encoder_decoder(document: &Document) -> bool {
    document.has_input(DECODER_TOKENS)
}

/// One model that runs `encoder` and then `decoder`, which may be a file that Optimum has merged.
pub fn join(mut encoder: Document, decoder: Document) -> Result<Document> {
    let mut decoder = as_in_joined_model(decoder)?;
    let outputs = encoder.graph().output_names();
    ensure!(outputs.contains(&ENCODER_OUTPUT), Model, "the encoder gives no '{ENCODER_OUTPUT}'");
    // A speech encoder shortens its mask along with its frames.
    let gives_mask = outputs.contains(&ENCODER_MASK);

    let module = EncoderModule::beside(&decoder);
    module.move_into(&mut encoder);
    let mut wires = HashMap::from([(ENCODER_STATES, module.tensor_name(ENCODER_OUTPUT))]);
    if gives_mask {
        wires.insert(ENCODER_MASK, module.tensor_name(ENCODER_MASK));
    } else if encoder.has_input(MASK) {
        wires.insert(ENCODER_MASK, MASK.into());
    }
    let graph = decoder.graph_mut();
    graph.input.retain(|input| !wires.contains_key(text(&input.name)));
    graph.rename(|name| {
        if let Some(wire) = wires.get(name.as_str()) {
            name.clone_from(wire);
        }
    });

    let mut joined = concatenate(encoder, decoder)?;
    share_tables(&mut joined);
    Ok(joined)
}

/// The decoder without its cache, and with the names that it has in the joined model.
fn as_in_joined_model(decoder: Document) -> Result<Document> {
    let mut decoder = without_cache_branch(decoder)?;
    let graph = decoder.graph_mut();
    graph.output.retain(|output| text(&output.name) == LOGITS);
    ensure!(graph.output.len() == 1, Model, "the decoder gives no '{LOGITS}'");
    graph.rename(|name| {
        if PREFIXED_INPUTS.contains(&name.as_str()) {
            name.insert_str(0, "decoder_");
        }
    });

    let read = read_names(&decoder);
    decoder.graph_mut().input.retain(|input| read.contains(text(&input.name)));
    retain_stored(&mut decoder, |name| read.contains(name));
    for input in [DECODER_TOKENS, ENCODER_STATES] {
        let name = input.trim_start_matches("decoder_");
        ensure!(decoder.has_input(input), Model, "the decoder reads no input '{name}'");
    }
    Ok(decoder)
}

/// Replaces the If of a merged decoder by its branch for the first tokens.
fn without_cache_branch(decoder: Document) -> Result<Document> {
    let is_switch = |node: &NodeProto| node.is("If") && node.operand(0) == CACHE_SWITCH;
    let Some(position) = decoder.graph().node.iter().position(is_switch) else {
        return Ok(decoder);
    };
    let mut editor = Editor::new(decoder);
    let switch = editor.document.graph_mut().node.remove(position);
    let Some(branch) = switch.find("else_branch").and_then(|branch| branch.g.as_option()) else {
        bail!(Model, "the If on '{CACHE_SWITCH}' has no else_branch");
    };

    for proto in &branch.initializer {
        editor.store(text(&proto.name), proto.decode()?);
    }
    let mut nodes = branch.node.clone();
    for (inner, outer) in branch.output_names().into_iter().zip(&switch.output) {
        if inner != outer {
            nodes.push(NodeProto::new("Identity", &[inner], &[outer]));
        }
    }
    editor.document.graph_mut().node.splice(position..position, nodes);
    Ok(editor.document)
}

/// Where the encoder is in the source model, such as `model.encoder`. Its file was exported from that
/// module alone, and so has names such as `layers.0.fc1.bias`.
struct EncoderModule(String);

impl EncoderModule {
    fn beside(decoder: &Document) -> Self {
        let mut names = decoder.graph().stored_names();
        let parent = names.find_map(|name| Some(name.split_once("decoder.")?.0));
        Self(format!("{}encoder", parent.unwrap_or_default()))
    }

    /// The name of a node or a tensor in the whole model.
    fn tensor_name(&self, name: &str) -> String {
        if name.starts_with('/') {
            format!("/{}{name}", self.0.replace('.', "/"))
        } else if name.contains('.') {
            format!("{}.{name}", self.0)
        } else {
            // A dot would make a name such as `onnx::MatMul_12` pass for a parameter's.
            format!("{name}_of_encoder")
        }
    }

    /// Renames all of `encoder` but its inputs.
    fn move_into(&self, encoder: &mut Document) {
        let inputs: HashSet<_> = encoder.inputs().into_iter().map(|input| input.name).collect();
        let graph = encoder.graph_mut();
        graph.rename(|name| {
            if !inputs.contains(name) {
                *name = self.tensor_name(name);
            }
        });
        graph.visit_nodes(|node| {
            if let Some(name) = node.name.as_mut().filter(|name| !name.is_empty()) {
                *name = self.tensor_name(name);
            }
        });
    }
}

/// The nodes, inputs and weights of both, with the decoder's outputs and metadata.
fn concatenate(mut encoder: Document, mut decoder: Document) -> Result<Document> {
    let model = decoder.model_mut();
    model.ir_version = model.ir_version.max(encoder.model.ir_version);
    for import in &encoder.model.opset_import {
        let imports = &mut model.opset_import;
        match imports.iter().find(|other| domain(&other.domain) == domain(&import.domain)) {
            Some(other) => ensure!(
                other.version == import.version,
                Model,
                "the encoder has opset {} and the decoder {}; export both with the same",
                import.version.unwrap_or_default(),
                other.version.unwrap_or_default()
            ),
            None => imports.push(import.clone()),
        }
    }
    for function in &encoder.model.functions {
        if !model.functions.contains(function) {
            model.functions.push(function.clone());
        }
    }

    let first = std::mem::take(encoder.graph_mut());
    let graph = decoder.graph_mut();
    graph.node.splice(0..0, first.node);
    graph.input.splice(0..0, first.input);
    graph.initializer.splice(0..0, first.initializer);
    graph.sparse_initializer.extend(first.sparse_initializer);
    decoder.weights.splice(0..0, encoder.weights);
    Ok(decoder)
}

/// Makes the readers of an embedding table's copies read the table. The encoder's file has such a
/// copy, and the decoder's last layer often has a transposed one.
fn share_tables(joined: &mut Document) {
    let stored: HashMap<_, _> = joined.stored().collect();
    // In reverse, so that the decoder's name is kept.
    let lookups = joined.graph().node.iter().rev().filter(|node| node.is("Gather"));
    let mut new_names = HashMap::new();
    let mut transposes = Vec::new();
    for name in lookups.map(|node| node.operand(0)) {
        let Some(&table) = stored.get(name) else { continue };
        let is_table = table.dtype().is_float() && table.shape().len() == 2 && !is_uniform(table);
        if !is_table || new_names.contains_key(name) {
            continue;
        }
        for (other_name, other) in joined.stored().filter(|(other, _)| *other != name) {
            if other == table {
                new_names.insert(other_name.to_string(), name.to_string());
            } else if is_transpose(table, other) {
                transposes.push(NodeProto::new("Transpose", &[name], &[other_name]));
            }
        }
    }
    transposes.dedup();

    retain_stored(joined, |name| {
        !new_names.contains_key(name) && transposes.iter().all(|node| node.result() != name)
    });
    let graph = joined.graph_mut();
    graph.value_info.retain(|info| !new_names.contains_key(text(&info.name)));
    graph.node.splice(0..0, transposes);
    graph.rename(|name| {
        if let Some(table) = new_names.get(name) {
            name.clone_from(table);
        }
    });
}

/// The names that a node reads or a graph gives, in subgraphs too.
fn read_names(document: &Document) -> HashSet<String> {
    let graph = document.graph();
    let mut names: HashSet<_> = graph.output_names().into_iter().map(String::from).collect();
    for node in all_nodes(&graph.node) {
        names.extend(node.input.iter().cloned());
        for subgraph in node.subgraphs() {
            names.extend(subgraph.output_names().into_iter().map(String::from));
        }
    }
    names
}

/// Removes the initializers of the main graph whose names do not pass.
fn retain_stored(document: &mut Document, keeps: impl Fn(&str) -> bool) {
    let protos = std::mem::take(&mut document.graph_mut().initializer);
    let weights = std::mem::take(&mut document.weights);
    for (proto, weight) in protos.into_iter().zip(weights) {
        if keeps(text(&proto.name)) {
            document.graph_mut().initializer.push(proto);
            document.weights.push(weight);
        }
    }
}

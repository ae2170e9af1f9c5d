//! Lowers a model in PopART's dialect: a whole one for a session, or one node for the builder.
//!
//! Python sends a model without its initializers, and those as tensors beside it. That avoids encoding
//! the weights, and protobuf's limit of 2 GiB.

use std::collections::{HashMap, HashSet};

use whaam_edit::{BatchNorm, Editor};
use whaam_ir::{Op, Program, Result, Tensor, TensorType, ValueId};
use whaam_onnx::{Assume, Document, ImportSettings, ParameterTable};

use crate::dialect::PopartDialect;
use crate::parameters::Parameters;
use crate::request::{Anchored, Request};

/// A model that was imported for a session.
pub(crate) struct Model {
    /// Its one entry gives `outputs`, and then a truth value that depends on all of its effects.
    pub program: Program,
    /// The names of the loss and of the tensors that the anchors need.
    pub outputs: Vec<String>,
    /// The tensors whose gradients are asked for, other than inputs and weights.
    pub watched: HashMap<String, ValueId>,
    /// The names of the state that the optimiser may update.
    pub trainable: HashSet<String>,
    /// The slot of the random ops' seed and count of runs, if there are such ops.
    pub random_slot: Option<usize>,
    /// The type of each tensor that was imported.
    pub types: HashMap<String, TensorType>,
}

impl Model {
    /// Imports what `request` needs of the model `graph`, whose initializers are `weights`.
    pub fn import(graph: &[u8], weights: Vec<(String, Tensor)>, request: &Request) -> Result<Self> {
        // An editor learns the taken names when it is made, so it must find the weights there.
        let mut editor = Editor::new(with_initializers(graph, weights)?);
        if let Some(training) = &request.training {
            editor.track_statistics(BatchNorm::File, &[&training.loss])?;
        }
        let document = editor.document;

        let Parameters { mut table, settings } = Parameters::of(&document);
        let mut writable = HashSet::new();
        for parameter in &mut table.parameters {
            // A weight that differs between replicas cannot be one constant.
            let is_grouped = request.replica_groups.contains_key(&parameter.name);
            parameter.trainable &= !request.has_constant_weights || is_grouped;
            if parameter.trainable {
                writable.insert(parameter.name.clone());
            }
        }

        let mut watched = differentiated_tensors(request);
        let outputs = [forward_tensors(request), watched.clone()].concat();
        // Inputs and weights already have values of their own, which nothing folds away.
        let inputs = document.inputs();
        let is_input = |name: &String| inputs.iter().any(|input| input.name == *name);
        watched.retain(|name| !writable.contains(name) && !is_input(name));

        let dialect = PopartDialect {
            trains: request.training.is_some(),
            strides_groups: request.strides_groups,
        };
        let import_settings = import_settings(&dialect, request.replicas, &watched);
        let names: Vec<_> = outputs.iter().map(String::as_str).collect();
        let imported = whaam_onnx::import(&document, &table, &names, &import_settings)?;

        let mut program = imported.program;
        for slot in &mut program.state {
            slot.is_frozen &= !writable.contains(&slot.port.name);
        }
        let mut types = HashMap::new();
        let mut watched_values = HashMap::new();
        for (name, value) in imported.names {
            types.insert(name.clone(), program.graph.ty(value).clone());
            if watched.contains(&name) {
                watched_values.insert(name, value);
            }
        }
        Ok(Self {
            program,
            outputs,
            watched: watched_values,
            trainable: &writable - &settings,
            random_slot: imported.random,
            types,
        })
    }
}

/// The loss, and the model's tensors that are anchors.
fn forward_tensors(request: &Request) -> Vec<String> {
    let mut names = Vec::new();
    if let Some(training) = &request.training {
        names.push(training.loss.clone());
    }
    for anchor in &request.anchors {
        if let Anchored::Tensor(name) = anchor.anchored() {
            names.push(name.into());
        }
    }
    names
}

/// The tensors whose gradients are needed for loss scaling or as anchors.
fn differentiated_tensors(request: &Request) -> Vec<String> {
    let mut names = Vec::new();
    if let Some(training) = &request.training {
        names.extend_from_slice(training.tracked());
    }
    for anchor in &request.anchors {
        if let Anchored::GradientOf(name) = anchor.anchored() {
            names.push(name.into());
        }
    }
    names
}

/// What import finds out about one output.
pub struct Inferred {
    /// Its type.
    pub ty: TensorType,
    /// Its value, if that is small and follows from constants and shapes.
    pub value: Option<Tensor>,
}

/// Describes the outputs of the model `graph`, some of whose inputs are the `constants`.
///
/// The builder calls this on each new node, so that its shapes are by construction a session's.
pub fn infer(
    graph: &[u8],
    constants: Vec<(String, Tensor)>,
    replicas: usize,
) -> Result<Vec<Inferred>> {
    let document = with_initializers(graph, constants)?;
    let outputs = document.outputs();
    let names: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
    // Training keeps the result of a Dropout from being taken for its input, and so for a constant.
    let dialect = PopartDialect { trains: true, strides_groups: false };
    let settings = import_settings(&dialect, replicas, &[]);
    let no_parameters = ParameterTable { parameters: Vec::new() };
    let program = whaam_onnx::import(&document, &no_parameters, &names, &settings)?.program;

    let mut inferred = Vec::new();
    for &output in &program.entries[0].outputs[..names.len()] {
        let value = match program.graph.producer(output).map(|node| &node.op) {
            Some(Op::Const(tensor)) => Some(tensor.clone()),
            _ => None,
        };
        inferred.push(Inferred { ty: program.graph.ty(output).clone(), value });
    }
    Ok(inferred)
}

fn with_initializers(graph: &[u8], initializers: Vec<(String, Tensor)>) -> Result<Document> {
    let mut editor = Editor::new(Document::from_bytes(graph)?);
    for (name, value) in initializers {
        editor.store(&name, value);
    }
    Ok(editor.document)
}

fn import_settings<'a>(
    dialect: &'a PopartDialect,
    replicas: usize,
    watched: &'a [String],
) -> ImportSettings<'a> {
    ImportSettings {
        differentiate: whaam_train::backpropagate,
        // PopART keeps halves as they are, even in training.
        widens: false,
        ops: &[],
        // The step replaces the state that holds this seed.
        seed: 0,
        // All inputs have fixed shapes.
        assume: Assume::Nothing,
        trains: dialect.trains,
        ranks: replicas,
        // Each replica normalises by its own statistics.
        sum_over_shares: None,
        dialect: Some(dialect),
        watched,
        outputs_effects: true,
        appends_to_cache: false,
    }
}

//! The graph of one replica: the model's forward pass, and the gradients that the session needs.
//!
//! The model is differentiated once, here, and the result is then copied for each replica.

use std::collections::HashMap;

use whaam_ir::{
    Builder, DType, Dim, Graph, Origin, Phase, Result, TensorType, Val, ValueId, element_count,
    ensure, error,
};
use whaam_train::{backpropagate, finite};

use super::integer_loss::Twins;
use super::loss_scaling;
use crate::import::Model;
use crate::request::{Request, Training, names};

/// What one replica computes. Each `usize` here is a position among the graph's outputs.
pub(super) struct ReplicaGraph {
    /// Its inputs are the model's inputs, the model's state, and the loss scale.
    pub graph: Graph,
    /// The model's outputs and the gradients, by their names.
    pub outputs: HashMap<String, usize>,
    /// The names of the weights that a gradient reaches.
    pub trained: Vec<String>,
    /// The state that the model itself overwrites, such as running statistics.
    pub updates: Vec<ModelUpdate>,
    /// A truth value that depends on all of the model's effects and checks.
    pub effects: usize,
    /// The histogram of automatic loss scaling, if that is on.
    pub histogram: Option<usize>,
}

pub(super) struct ModelUpdate {
    /// A slot of the model's own program.
    pub slot: usize,
    /// The output that has its next value.
    pub output: usize,
}

/// A value, with the name that PopART has for it.
struct Named<'b> {
    name: String,
    value: Val<'b>,
}

/// The results of the backward pass.
#[derive(Default)]
struct Gradients<'b> {
    /// All that are needed. One that the loss does not reach is zeros.
    all: Vec<Named<'b>>,
    /// The names of the weights that the loss reaches.
    trained: Vec<String>,
    /// Those that the user has chosen to decide the loss scale.
    tracked: Vec<Val<'b>>,
}

impl ReplicaGraph {
    pub fn build(model: &Model, request: &Request) -> Result<Self> {
        let entry = &model.program.entries[0];
        let b = Builder::extending(model.program.graph.clone());
        let loss_scale = b.input(TensorType::new(DType::F32, []));
        let mut results = Vec::new();
        for (name, &value) in model.outputs.iter().zip(&entry.outputs) {
            results.push(Named { name: name.clone(), value: b.val(value) });
        }
        let mut effects = b.val(entry.outputs[model.outputs.len()]);

        let mut trained = Vec::new();
        let mut histogram = None;
        if let Some(training) = &request.training {
            let loss = find_loss(&results, &training.loss)?;
            if request.checks_floats && loss.dtype().is_float() {
                // The comparison only turns the check into a truth value.
                effects = effects & finite(loss, "the loss").equal(loss).reshape(&[]);
            }
            let gradients = differentiate(model, request, training, loss, loss_scale)?;
            results.extend(gradients.all);
            trained = gradients.trained;
            if let Some(scaling) = &training.automatic_scaling {
                let mut counted = gradients.tracked;
                if scaling.tracked.is_empty() {
                    let ids: Vec<_> = results.iter().map(|result| result.value.id).collect();
                    counted = loss_scaling::f16_gradients(scaling, &b, &ids);
                }
                histogram = Some(loss_scaling::histogram(scaling, &b, &counted)?);
            }
        }

        let mut values = Vec::new();
        let mut add_output = |value| {
            values.push(value);
            values.len() - 1
        };
        let outputs =
            results.into_iter().map(|result| (result.name, add_output(result.value))).collect();
        let mut updates = Vec::new();
        for update in &entry.updates {
            updates
                .push(ModelUpdate { slot: update.slot, output: add_output(b.val(update.value)) });
        }
        let effects = add_output(effects);
        let histogram = histogram.map(add_output);
        let graph = b.finish(&values)?;
        Ok(Self {
            graph: graph.sliced(&graph.outputs),
            outputs,
            trained,
            updates,
            effects,
            histogram,
        })
    }
}

fn find_loss<'b>(results: &[Named<'b>], name: &str) -> Result<Val<'b>> {
    let found = results.iter().find(|result| result.name == name);
    let loss = found.ok_or_else(|| error!(Internal, "the loss was not imported"))?.value;
    let is_number = loss.dtype().is_float() || loss.dtype().is_integer();
    let is_one_number = is_number && element_count(&loss.shape()) == Dim::ONE;
    ensure!(is_one_number, Options, "the loss must be one number, but '{name}' is {}", loss.ty());
    Ok(loss)
}

/// Adds the backward pass. All of its gradients are multiplied by the loss scale.
fn differentiate<'b>(
    model: &Model,
    request: &Request,
    training: &Training,
    mut loss: Val<'b>,
    loss_scale: Val<'b>,
) -> Result<Gradients<'b>> {
    let b = loss.builder;
    let targets = targets(model, request, training);
    let mut values: Vec<_> = targets.iter().map(|target| b.val(target.value)).collect();
    if loss.dtype().is_integer() {
        let mut twins = Twins::for_loss(loss)?;
        loss = twins.of(loss);
        for value in &mut values {
            *value = twins.of(*value);
        }
    }
    for (Target { name, .. }, value) in targets.iter().zip(&values) {
        ensure!(
            value.dtype().is_float(),
            Options,
            "this loss has gradients only for floats, and '{name}' is {}",
            value.ty()
        );
    }
    let seed = if training.scales_loss() {
        loss_scale.cast(loss.dtype())
    } else {
        b.scalar(loss.dtype(), 1.0)
    };
    let found = backpropagate(b, &[(loss, seed.broadcast(&loss.shape()))], &values)?;

    b.set_origin(Origin::named("the gradients", Phase::Backward));
    let mut gradients = Gradients::default();
    for (Target { name, value }, gradient) in targets.into_iter().zip(found) {
        let value = b.val(value);
        // That of an integer comes from its twin, and is rounded towards zero.
        let gradient = gradient.map(|gradient| gradient.cast(value.dtype()));
        if let Some(gradient) = gradient {
            if model.trainable.contains(name) {
                gradients.trained.push(name.clone());
            }
            if training.tracked().contains(name) {
                gradients.tracked.push(gradient);
            }
        }
        gradients.all.push(Named {
            name: format!("{}{name}", names::GRADIENT),
            value: gradient.unwrap_or_else(|| value.zeros_like()),
        });
    }
    Ok(gradients)
}

/// A tensor whose gradient is needed.
struct Target<'m> {
    name: &'m String,
    value: ValueId,
}

/// The weights that may train, and the tensors whose gradients are anchored or tracked.
fn targets<'m>(model: &'m Model, request: &Request, training: &Training) -> Vec<Target<'m>> {
    let anchored = request.anchors.iter();
    let anchored: Vec<_> =
        anchored.filter_map(|anchor| anchor.name.strip_prefix(names::GRADIENT)).collect();

    let mut targets = Vec::new();
    let state_ports = model.program.state.iter().map(|slot| &slot.port);
    for port in model.program.feeds.iter().chain(state_ports) {
        let name = &port.name;
        let is_needed = model.trainable.contains(name)
            || anchored.contains(&name.as_str())
            || training.tracked().contains(name);
        if is_needed && !model.watched.contains_key(name) {
            targets.push(Target { name, value: port.value });
        }
    }
    targets.extend(model.watched.iter().map(|(name, &value)| Target { name, value }));
    // A hash map has no fixed order, and the program must be the same each time.
    targets.sort_by_key(|target| target.value);
    targets
}

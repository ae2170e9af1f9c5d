//! Joins a model, a loss and an optimiser into one program.
//!
//! The program is a single graph over named state: the weights, the optimiser's moments and a step
//! counter. Each of its [entries](EntryPoint) runs the slice of that graph that it needs.
//!
//! [`training_step`] builds it for one process, from [`attach_loss`] and a [`StepBuilder`].
//! `whaam-distributed` builds the programs for several processes from the same two pieces.

mod builder;
mod objective;
mod peers;

use whaam_ir::{Builder, Op, Origin, Phase, Program, Result, Unary, Val, ValueId};

pub use builder::{Gradients, StepBuilder, is_accumulated};
pub use objective::{ModelWithLoss, Objective, attach_loss};
pub use peers::{NoPeers, Peers};

use crate::{Loss, Optimizer};

/// The entries of a training program, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryPoint {
    /// Gives the model's outputs, with dropout off and BatchNorm on its running statistics.
    Run,
    /// Like [`Self::Run`], but also takes the labels. Gives the mean loss and its count, and for a
    /// classifier then the predicted classes and the right ones. DPO adds each row's log-probability.
    /// A regression gives its output and its labels in their place, and a formula what it has judged.
    Evaluate,
    /// Takes the inputs and the labels. Gives the gradient of each trained weight.
    Gradients,
    /// Takes the inputs, the labels and the [`HYPERPARAMETERS`]. Updates the state, with any
    /// gradients that have accumulated, and gives the mean loss and its count.
    Step,
    /// Like [`Self::Step`], but only adds to the accumulated gradients. It exists only if
    /// [`StepSettings::accumulates`].
    Accumulate,
}

/// The name of the step's input that holds [`Optimizer::hyperparameters`] for all groups in a row.
/// It cannot collide with a model's input, because ONNX allows no empty name there.
pub const HYPERPARAMETERS: &str = "";

/// All that a training step is built from, beside the model.
#[derive(Clone, Debug)]
pub struct StepSettings {
    /// What to minimise.
    pub loss: Loss,
    /// How many of the program's first inputs are the model's. Any others are a custom loss's.
    pub model_inputs: usize,
    /// Those of the model's inputs that the loss feeds from other values, so that no batch needs them.
    pub replaced_inputs: Vec<String>,
    /// Whether the model's last output holds its [divergences](crate::Matching::divergences) from a
    /// teacher. Training mixes those into the loss, and an evaluation does not.
    pub has_teacher: bool,
    /// The optimiser of each group of weights.
    pub groups: Vec<Optimizer>,
    /// The weights that may change.
    pub trainable: Vec<TrainableWeight>,
    /// Whether there is an entry that accumulates gradients.
    pub accumulates: bool,
    /// The largest norm of all gradients together, beyond which they are scaled down.
    pub clip_norm: Option<f64>,
}

/// A weight that may change.
#[derive(Clone, Copy, Debug)]
pub struct TrainableWeight {
    /// Its position in the program's state.
    pub slot: usize,
    /// The position of its optimiser in [`StepSettings::groups`].
    pub group: usize,
}

/// A training program.
pub struct TrainingStep {
    /// The program, whose state starts with the model's own.
    pub program: Program,
    /// The slots of the trainable weights that a gradient reaches.
    pub trained: Vec<usize>,
    /// How many values a label can take, if the loss is one for a fixed number of classes.
    pub class_count: Option<usize>,
}

/// Builds the program that trains `model`. See [`attach_loss`] for the form that `model` must have.
pub fn training_step(model: Program, settings: &StepSettings) -> Result<TrainingStep> {
    let ModelWithLoss { program, objective } = attach_loss(model, settings)?;
    let Program { graph, feeds, state, mut entries } = program;
    let b = Builder::extending(graph);
    b.set_origin(Origin::named("the loss", Phase::Forward));
    let mut step = StepBuilder { b: &b, settings, feeds, state };

    let mean = b.val(objective.mean);
    let count = b.val(objective.count);
    let checked_mean = finite(mean, "it");

    let mut gradients = step.differentiate(mean)?;
    entries.push(objective.entry(&gradients.values));

    // Batches may differ in their counts, so what accumulates is the gradient of the sum.
    if settings.accumulates {
        gradients = step.differentiate(b.val(objective.sum))?;
    }
    let trained = gradients.slots.clone();
    let mut common = objective.entry(&[checked_mean, count]);
    common.updates = objective.model_updates;
    entries.extend(step.updating_entries(gradients, count, common, &NoPeers));

    Ok(TrainingStep { program: step.finish(entries)?, trained, class_count: objective.class_count })
}

/// The message for a step that was refused because `what` is not finite.
pub fn diverged(what: &str) -> String {
    format!(
        "{what} is NaN or infinite, so the weights were left as they were. Try a lower learning \
         rate, and check the data for NaN and for very large values"
    )
}

/// `value`, behind a check that fails the step with [`diverged`] unless it is finite.
pub fn finite<'b>(value: Val<'b>, what: &str) -> Val<'b> {
    // NaN compares false, so this one comparison catches it too.
    let is_finite = value.apply(Unary::Abs).less(f64::INFINITY);
    value.builder.op(Op::Assert { diverged: true, message: diverged(what) }, &[value, is_finite])
}

/// The ids of `values`, which outlive their builder.
pub fn value_ids(values: &[Val<'_>]) -> Vec<ValueId> {
    values.iter().map(|value| value.id).collect()
}

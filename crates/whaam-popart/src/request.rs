//! What a session is asked to do, as `python/whaam/popart/_request.py` describes it in JSON.
//!
//! Python has already checked the options and dropped those that have no effect.

use std::collections::HashMap;

use serde::Deserialize;
use whaam_ir::{Result, error};

use crate::optimizer::Optimizer;

/// The names that PopART gives to the tensors which training adds.
pub(crate) mod names {
    /// Before a tensor's name, its gradient.
    pub const GRADIENT: &str = "Gradient___";
    /// Before a weight's name, its value after the update. Its plain name gives that too.
    pub const UPDATED: &str = "UpdatedVar___";
    /// Before a weight's name, the gradient that its micro-batches have accumulated.
    pub const ACCUMULATOR: &str = "Accum___";
    /// Before a weight's name, the velocity of the combined form of SGD.
    pub const VELOCITY: &str = "Accl___";
    /// Before a weight's name, the tensors of any other optimiser, such as Adam's two moments.
    pub const MOMENTS: [&str; 3] = ["Accl1___", "Accl2___", "Accl3___"];
    /// Before a weight's name, the number of its updates.
    pub const STEP_COUNT: &str = "Step___";
    /// The loss scale in use.
    pub const LOSS_SCALE: &str = "finalLossScale";
    /// What automatic loss scaling multiplies the stated scale by.
    pub const LOSS_SCALE_FACTOR: &str = "lossScaleUpdateFactor";

    /// Whether `name` is a tensor of the optimiser or of loss scaling.
    pub fn is_added_by_training(name: &str) -> bool {
        let mut prefixes = [ACCUMULATOR, VELOCITY, STEP_COUNT].into_iter().chain(MOMENTS);
        prefixes.any(|prefix| name.starts_with(prefix))
            || name == LOSS_SCALE
            || name == LOSS_SCALE_FACTOR
    }
}

pub(crate) fn from_json<'j, T: Deserialize<'j>>(json: &'j str) -> Result<T> {
    serde_json::from_str(json).map_err(|why| error!(Options, "an option has the wrong type: {why}"))
}

/// All that a session is built from, besides its model.
#[derive(Debug, Deserialize)]
pub(crate) struct Request {
    pub anchors: Vec<Anchor>,
    /// `None` for an inference session.
    pub training: Option<Training>,
    /// How many copies of the model run side by side, each on data of its own.
    pub replicas: usize,
    /// For each weight that differs between replicas, the group of each replica.
    pub replica_groups: HashMap<String, Vec<usize>>,
    /// Whether the host promises never to write the weights, so that they can be folded.
    pub has_constant_weights: bool,
    /// Whether a loss or an anchor that is not finite is a failure.
    pub checks_floats: bool,
    /// Whether GroupNormalization deals channels out to its groups in turn.
    pub strides_groups: bool,
    /// Whether activations are computed again for the backward pass, to save memory.
    pub recomputes: bool,
    /// Into how many parts a micro-batch is cut, to save memory.
    pub batch_parts: usize,
    /// PopART's names of the patterns that are switched off.
    pub disabled_patterns: Vec<String>,
    /// Where the random ops and stochastic rounding start.
    pub seed: i64,
}

/// A tensor that each micro-batch gives back to the host.
#[derive(Debug, Deserialize)]
pub(crate) struct Anchor {
    pub name: String,
    /// Whether it gives its sum over the run so far.
    pub is_summed: bool,
}

/// What an anchor's name stands for.
pub(crate) enum Anchored<'a> {
    /// This tensor of the model. For one that the micro-batch changes, that is the new value.
    Tensor(&'a str),
    /// The gradient of this tensor.
    GradientOf(&'a str),
    /// This tensor of the optimiser or of loss scaling.
    AddedByTraining(&'a str),
}

impl Anchor {
    pub fn anchored(&self) -> Anchored<'_> {
        let name = self.name.as_str();
        if let Some(tensor) = name.strip_prefix(names::GRADIENT) {
            Anchored::GradientOf(tensor)
        } else if names::is_added_by_training(name) {
            Anchored::AddedByTraining(name)
        } else {
            Anchored::Tensor(name.strip_prefix(names::UPDATED).unwrap_or(name))
        }
    }
}

/// What only a training session has.
#[derive(Debug, Deserialize)]
pub(crate) struct Training {
    /// The name of the loss.
    pub loss: String,
    pub optimizer: Optimizer,
    /// The number of micro-batches in one step, which ends with an update of the weights.
    pub accumulation: usize,
    pub reduction: GradientReduction,
    pub automatic_scaling: Option<AutomaticScaling>,
    /// Whether weights and optimiser state in f16 are rounded stochastically.
    pub rounds_stochastically: bool,
}

impl Training {
    /// Whether the loss scale can ever differ from 1.
    pub fn scales_loss(&self) -> bool {
        self.automatic_scaling.is_some() || !self.optimizer.loss_scaling.is_always(1.0)
    }

    /// The tensors whose gradients the user has chosen to decide the automatic loss scale.
    pub fn tracked(&self) -> &[String] {
        self.automatic_scaling.as_ref().map_or(&[], |scaling| &scaling.tracked)
    }
}

/// How the gradients of the micro-batches and the replicas become one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) enum GradientReduction {
    Sum,
    /// The accumulator holds the sum, which is divided at the end.
    Mean,
    /// The accumulator holds the mean so far, so that it cannot overflow a narrow type.
    RunningMean,
}

/// The settings of automatic loss scaling, which `step/loss_scaling.rs` explains.
#[derive(Debug, Deserialize)]
pub(crate) struct AutomaticScaling {
    /// From this fraction of the largest f16 on, an element counts as near overflow.
    pub edge: f64,
    /// The fraction of the elements that may be near overflow.
    pub threshold: f64,
    /// The number of updates between two changes of the scale.
    pub period: usize,
    /// If there are any, only the gradients of these tensors count.
    pub tracked: Vec<String>,
    /// Otherwise, whether only the gradients of matmuls and convolutions count.
    pub only_matmuls_and_convs: bool,
}

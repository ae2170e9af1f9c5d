//! What a session asks for.

use std::collections::HashMap;

use serde::Deserialize;

use super::Optimizer;

/// The start of the name of a tensor's gradient.
pub const GRADIENT: &str = "Gradient___";
/// The same for a weight after its update, which is also what its own name gives.
const UPDATED: &str = "UpdatedVar___";
pub(super) const ACCUMULATOR: &str = "Accum___";
const STATE: [&str; 6] = [ACCUMULATOR, "Accl___", "Accl1___", "Accl2___", "Accl3___", "Step___"];
/// The names of the loss scale, and of the state by which automatic scaling multiplies the stated one.
pub(super) const LOSS_SCALE: [&str; 2] = ["finalLossScale", "lossScaleUpdateFactor"];

/// A tensor that each micro-batch gives.
#[derive(Debug, Deserialize)]
pub struct Anchor {
    /// Its name.
    pub name: String,
    /// Whether it is added up over a run.
    pub is_summed: bool,
}

/// What an anchor shows.
pub enum Subject<'a> {
    /// A tensor of the model. Of one that changes, it shows the new value.
    Tensor(&'a str),
    /// The gradient of one.
    Gradient(&'a str),
    /// Something that training adds.
    Added(&'a str),
}

impl Anchor {
    /// What its name stands for.
    pub fn subject(&self) -> Subject<'_> {
        let name = self.name.as_str();
        match name.strip_prefix(GRADIENT) {
            Some(of) => Subject::Gradient(of),
            None if STATE.iter().any(|own| name.starts_with(own)) || LOSS_SCALE.contains(&name) => {
                Subject::Added(name)
            }
            None => Subject::Tensor(name.strip_prefix(UPDATED).unwrap_or(name)),
        }
    }
}

/// How the gradients of micro-batches and replicas are combined.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(super) enum Combination {
    Sum,
    /// The mean so far is kept, so that a narrow accumulator cannot overflow.
    RunningMean,
    /// The sum is divided at the end.
    Mean,
}

/// Halves the loss scale when too many gradients near overflow, and otherwise doubles it.
#[derive(Debug, Deserialize)]
pub(super) struct AutomaticScaling {
    /// Where nearness starts, as a share of the largest f16.
    pub edge: f64,
    /// The share of the gradients that may be near.
    pub threshold: f64,
    /// The number of updates between two changes.
    pub period: usize,
    /// Whether only the gradients of products and convolutions count.
    pub only_products: bool,
}

/// What only a training session has.
#[derive(Debug, Deserialize)]
pub struct Training {
    /// The name of the loss.
    pub loss: String,
    /// The first optimiser.
    pub optimizer: Optimizer,
    /// The micro-batches of one update.
    pub accumulation: usize,
    /// The tensors whose gradients alone decide an automatic loss scale.
    pub tracked: Vec<String>,
    pub(super) combination: Combination,
    pub(super) automatic_scaling: Option<AutomaticScaling>,
    pub(super) rounds_stochastically: bool,
}

/// A session.
#[derive(Debug, Deserialize)]
pub struct Request {
    /// The number of replicas.
    pub replicas: usize,
    /// What it gives.
    pub anchors: Vec<Anchor>,
    /// How it trains, if it does.
    pub training: Option<Training>,
    /// For the weights that differ between replicas, the group of each replica.
    pub(super) groups: HashMap<String, Vec<usize>>,
    /// Whether a loss or an anchor that is not finite is a failure.
    pub(super) checks_floats: bool,
}

impl Request {
    /// Whether replicas have different values of `weight`.
    pub fn differs(&self, weight: &str) -> bool {
        self.groups.contains_key(weight)
    }
}

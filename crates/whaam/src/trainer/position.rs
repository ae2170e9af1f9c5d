//! Where training stands. Checkpoints hold all of this as JSON, so a change needs a new format version.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Metrics;

/// The most points in a curve.
const CURVE_POINTS: usize = 400;

/// What a trainer counts outside its engine.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Clock {
    pub lr: f64,
    pub schedule: Option<whaam_train::Schedule>,
    pub updates: u64,
    /// The steps since the last update.
    pub accumulated: usize,
    /// It decides the order of the examples, and their flips and crops.
    pub seed: u64,
    /// The run of `fit` that took the last step.
    pub position: Option<Position>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Validation(#[serde(with = "crate::trainer::metrics::Stored")] pub Metrics);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    /// What must be the same for the run to go on.
    pub settings: BTreeMap<String, String>,
    /// The first update of the run, and their number.
    pub updates: (u64, u64),
    pub steps: usize,
    /// The sum and the count of the loss in the epoch that is not in the history yet.
    pub open: [f64; 2],
    pub history: Vec<(f64, Option<Validation>)>,
    /// The epoch with the lowest validation loss, from 1, if the run has patience.
    pub best: Option<usize>,
    /// The sums of the losses of equally many steps.
    pub curve: Vec<f64>,
}

impl Position {
    pub fn record(&mut self, loss: f64, total_steps: usize) {
        self.curve.resize(self.steps / total_steps.div_ceil(CURVE_POINTS) + 1, 0.0);
        self.curve.last_mut().into_iter().for_each(|sum| *sum += loss);
        self.steps += 1;
    }

    /// The last step of each point, and its mean loss.
    pub fn points(&self, total_steps: usize) -> Vec<(usize, f64)> {
        let each = total_steps.div_ceil(CURVE_POINTS);
        let point = |(at, sum): (usize, &f64)| {
            let end = self.steps.min((at + 1) * each);
            (end, sum / end.saturating_sub(at * each) as f64)
        };
        self.curve.iter().enumerate().map(point).collect()
    }
}

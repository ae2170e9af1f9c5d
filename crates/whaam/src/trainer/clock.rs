//! Where training stands: all that a trainer counts outside its engine.
//!
//! Checkpoints hold a [`Clock`] as JSON. Its keys are part of their format, which is why some fields
//! are renamed and some structs are stored as pairs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use whaam_train::{Schedule, UpdateSpan};

use crate::Scores;
use crate::task::scores::LossSum;

/// The most points in a loss curve, so that a checkpoint does not grow with the run.
const CURVE_POINTS: usize = 400;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Clock {
    /// The learning rate, before the schedule scales it.
    pub lr: f64,
    pub schedule: Option<Schedule>,
    /// How often the weights have been updated.
    pub updates: u64,
    /// The steps since the last update.
    pub accumulated: usize,
    /// It decides the order of the examples, and their flips and crops.
    pub seed: u64,
    /// The position in the run of `fit` that took the last step.
    pub position: Option<Position>,
}

/// How far one run over a data set has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    /// What must be the same for the run to go on from a checkpoint.
    pub settings: BTreeMap<String, String>,
    /// The run's first update, and how many it makes.
    updates: [u64; 2],
    pub steps: usize,
    /// The loss of the epoch that is not in the history yet.
    #[serde(rename = "open")]
    pub epoch_loss: LossSum,
    pub history: Vec<EpochRecord>,
    /// The epoch with the best validation, from 1, if the run keeps that.
    #[serde(rename = "best")]
    pub best_epoch: Option<usize>,
    /// How the model did before a job's run. The file that it began with may since have been overwritten.
    pub before: Option<Scores>,
    /// The sums of the losses of equally many steps.
    curve: Vec<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "(f64, Option<Scores>)", into = "(f64, Option<Scores>)")]
pub(crate) struct EpochRecord {
    pub loss: f64,
    pub validation: Option<Scores>,
}

/// The mean loss of some consecutive steps.
#[cfg(feature = "report")]
pub(crate) struct CurvePoint {
    pub last_step: usize,
    pub loss: f64,
}

impl Position {
    /// The start of a run that makes the updates in `span`.
    pub fn start(settings: BTreeMap<String, String>, span: UpdateSpan) -> Self {
        Self { settings, updates: [span.first, span.count], ..Self::default() }
    }

    pub fn span(&self) -> UpdateSpan {
        let [first, count] = self.updates;
        UpdateSpan { first, count }
    }

    /// Adds the loss of the step that is about to be counted, in a run of `total_steps`.
    pub fn add_to_curve(&mut self, loss: f64, total_steps: usize) {
        let point = self.steps / total_steps.div_ceil(CURVE_POINTS);
        self.curve.resize(point + 1, 0.0);
        self.curve[point] += loss;
    }

    #[cfg(feature = "report")]
    pub fn curve(&self, total_steps: usize) -> Vec<CurvePoint> {
        let steps_per_point = total_steps.div_ceil(CURVE_POINTS);
        let mut points = Vec::new();
        for (point, sum) in self.curve.iter().enumerate() {
            let steps_before = point * steps_per_point;
            let last_step = self.steps.min(steps_before + steps_per_point);
            let loss = sum / last_step.saturating_sub(steps_before) as f64;
            points.push(CurvePoint { last_step, loss });
        }
        points
    }
}

impl From<(f64, Option<Scores>)> for EpochRecord {
    fn from((loss, validation): (f64, Option<Scores>)) -> Self {
        Self { loss, validation }
    }
}

impl From<EpochRecord> for (f64, Option<Scores>) {
    fn from(epoch: EpochRecord) -> Self {
        (epoch.loss, epoch.validation)
    }
}

//! Training over whole data sets: the options of a run, and what it reports.
//!
//! The loop itself is [`FitLoop`](crate::FitLoop).

pub(crate) mod batches;
pub(super) mod features;
pub(crate) mod fit_loop;
mod partial;
mod weighting;

use std::path::{Path, PathBuf};

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::{Data, Metrics, Scores};

/// The options of [`Trainer::fit`](crate::Trainer::fit).
#[derive(Clone, Debug)]
#[must_use]
pub struct Fit {
    epochs: usize,
    batch_size: usize,
    shuffle: bool,
    validation: Option<Validation>,
    patience: Option<usize>,
    checkpoints: Option<RegularCheckpoints>,
    /// The run ends after this many steps, which must lie in its last epoch.
    pub(crate) max_steps: Option<usize>,
    /// The metric by which the best epoch is chosen, in place of the loss.
    pub(crate) best: Option<String>,
    /// Whether each class counts the same in training. The loss must take weights.
    pub(crate) balances_classes: bool,
}

/// What a run is judged on after each epoch.
#[derive(Clone, Debug)]
pub(crate) enum Validation {
    Data(Box<Data>),
    /// This share of the training data is held out.
    Share(f64),
}

#[derive(Clone, Debug)]
struct RegularCheckpoints {
    path: PathBuf,
    /// The number of steps from one to the next.
    interval: usize,
}

/// The result of one pass over the data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// Its number, from 1.
    pub epoch: usize,
    /// The mean loss of its steps.
    pub loss: f64,
    /// How the weights at its end do on the validation data.
    pub validation: Option<Metrics>,
}

/// Like an [`Epoch`], with all of the task's metrics as a list. It serialises as a flat object, with
/// the keys `epoch`, `loss`, `validation_loss`, `validation_accuracy` and so on.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EpochScores {
    /// Its number, from 1.
    pub epoch: usize,
    /// The mean loss of its steps.
    pub loss: f64,
    /// How the weights at its end do on the validation data.
    pub validation: Option<Scores>,
}

/// Where a run stands after a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The current epoch, from 1.
    pub epoch: usize,
    /// The number of steps taken.
    pub step: usize,
    /// The number of steps of the whole run, or 0 if that is not known.
    pub total_steps: usize,
    /// The loss of this step.
    pub loss: f64,
}

impl Epoch {
    pub(crate) fn new(scores: &EpochScores) -> Self {
        let validation = scores.validation.as_ref().map(Scores::to_metrics);
        Self { epoch: scores.epoch, loss: scores.loss, validation }
    }
}

impl Serialize for EpochScores {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("epoch", &self.epoch)?;
        object.serialize_entry("loss", &self.loss)?;
        if let Some(validation) = &self.validation {
            for (name, value) in validation.iter() {
                object.serialize_entry(&format!("validation_{name}"), &value)?;
            }
        }
        object.end()
    }
}

impl Default for Fit {
    fn default() -> Self {
        Self {
            epochs: 3,
            batch_size: 32,
            shuffle: true,
            validation: None,
            patience: None,
            checkpoints: None,
            max_steps: None,
            best: None,
            balances_classes: false,
        }
    }
}

impl Fit {
    /// Three epochs of shuffled batches of 32.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of passes over the data.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs, ..self }
    }

    /// The number of examples in a step. One batch of each epoch may be smaller.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Whether each epoch visits the examples in a new order, with texts grouped by length.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Data to evaluate on after each epoch.
    pub fn validation(self, data: Data) -> Self {
        Self { validation: Some(Validation::Data(data.into())), ..self }
    }

    /// Holds this share of the data out, to evaluate on after each epoch. The trainer's seed picks it.
    pub fn validation_share(self, share: f64) -> Self {
        Self { validation: Some(Validation::Share(share)), ..self }
    }

    /// Stops after this many epochs without a lower validation loss, and ends with the best weights.
    pub fn patience(self, epochs: usize) -> Self {
        Self { patience: Some(epochs), ..self }
    }

    /// Saves a checkpoint to `path` after each `every` steps, and at the end.
    pub fn checkpoint(self, path: impl AsRef<Path>, every: usize) -> Self {
        let checkpoints = RegularCheckpoints { path: path.as_ref().into(), interval: every };
        Self { checkpoints: Some(checkpoints), ..self }
    }
}

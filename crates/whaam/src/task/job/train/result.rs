//! What a run gives its caller, and the JSON that the command prints for it.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::{EpochScores, Scores};

/// What [`train`](crate::train) returns. It serialises as the object that `whaam train --json` prints.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Training {
    /// How the exported weights do on the validation data, or without any on the training data.
    pub scores: Scores,
    /// How the model did before training, on the same data or on about 1,000 of many training examples.
    pub before: Option<Scores>,
    /// Whether there was validation data.
    pub is_validated: bool,
    /// Each epoch that was run.
    pub history: Vec<EpochScores>,
    /// The number of steps that were taken.
    pub steps: usize,
    /// The epoch whose weights were exported, if the run kept the best.
    pub best_epoch: Option<usize>,
}

impl Serialize for Training {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        self.scores.serialize_into(&mut object)?;
        if let Some(before) = &self.before {
            object.serialize_entry("before", before)?;
        }
        object.serialize_entry("epochs", &self.history.len())?;
        object.serialize_entry("steps", &self.steps)?;
        if let Some(best_epoch) = self.best_epoch {
            object.serialize_entry("best_epoch", &best_epoch)?;
        }
        object.serialize_entry("history", &self.history)?;
        object.end()
    }
}

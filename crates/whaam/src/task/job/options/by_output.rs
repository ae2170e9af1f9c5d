//! The options that a model with several outputs has for each of them, written `OUTPUT=VALUE`.

use std::collections::BTreeMap;

use serde::Deserialize;
use whaam_ir::{ensure, error};
use whaam_train::LossKind;

use crate::options::json::{self, Object};
use crate::{Error, JobOptions, Result};

#[derive(Clone, Debug, Default)]
pub(crate) struct ByOutput {
    /// The outputs that train, if the user names several. Each may be `OUTPUT=TENSOR`.
    pub outputs: Vec<String>,
    /// The name of each one's loss.
    pub losses: BTreeMap<String, String>,
    pub weights: BTreeMap<String, f64>,
}

impl ByOutput {
    pub fn is_empty(&self) -> bool {
        self.outputs.is_empty() && self.losses.is_empty() && self.weights.is_empty()
    }

    /// The loss that the user names for `output`.
    pub fn loss(&self, output: &str) -> Result<Option<LossKind>> {
        let Some(name) = self.losses.get(output) else { return Ok(None) };
        name.parse().map(Some).map_err(|error: Error| error.within(format_args!("loss '{name}'")))
    }

    pub fn check(&self) -> Result<()> {
        for output in self.losses.keys() {
            self.loss(output)?;
        }
        for (output, weight) in &self.weights {
            ensure!(
                weight.is_finite() && *weight >= 0.0,
                Options,
                "the loss weight of '{output}' must be a finite number, at least 0; found {weight}"
            );
        }
        Ok(())
    }
}

/// The keys of a job's JSON that may hold one text or several.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Lists {
    #[serde(deserialize_with = "json::one_or_many")]
    output: Vec<String>,
    #[serde(deserialize_with = "json::one_or_many")]
    loss: Vec<String>,
    #[serde(deserialize_with = "json::one_or_many")]
    loss_weight: Vec<String>,
}

impl Lists {
    pub fn take_from(object: &mut Object) -> Result<Self> {
        let keys = ["output", "loss", "loss_weight"];
        json::read(keys.into_iter().filter_map(|key| object.remove_entry(key)).collect())
    }

    pub fn apply(self, job: JobOptions) -> Result<JobOptions> {
        let mut job = job.outputs(self.output);
        for name in self.loss {
            job = job.loss(name);
        }
        for text in self.loss_weight {
            let malformed =
                || error!(Options, "loss_weight cannot be '{text}': expected OUTPUT=NUMBER");
            let (output, weight) = text.rsplit_once('=').ok_or_else(malformed)?;
            job = job.loss_weight(output, weight.trim().parse().map_err(|_| malformed())?);
        }
        Ok(job)
    }
}

//! How the model does before training, which the result is then compared with.

use whaam_ir::{ErrorKind, bail};

use crate::data::examples::Examples;
use crate::task::judge::Evaluation;
use crate::trainer::fit::batches::Batches;
use crate::{Result, Trainer};

/// Without validation data, about this many training examples are judged, so that the run starts soon.
const MOST_EXAMPLES: usize = 1000;

pub(super) struct Baseline {
    pub evaluation: Evaluation,
    /// The examples that were judged, if they are only a sample of those that the result is judged on.
    pub sample: Option<Batches>,
}

impl Baseline {
    /// Judges the weights of `trainer` on `validation`, or else on `training`. There is none if the memory
    /// limit is too low: the first step will then name one that serves the whole run.
    pub fn new(
        trainer: &Trainer,
        training: &Examples,
        validation: Option<&Examples>,
        batch_size: usize,
    ) -> Result<Option<Self>> {
        // Some models take only whole batches.
        let sample_size = MOST_EXAMPLES.div_ceil(batch_size).saturating_mul(batch_size);
        let is_sampled = validation.is_none() && training.count()? > sample_size;
        let examples = if is_sampled {
            training.hold_out(sample_size, 0).held_out
        } else {
            validation.unwrap_or(training).clone()
        };
        let batches = Batches::new(trainer, examples, batch_size)?;
        match batches.evaluate(trainer) {
            Ok(evaluation) => Ok(Some(Self { evaluation, sample: is_sampled.then_some(batches) })),
            Err(error) if error.kind() == ErrorKind::Memory => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fails unless the task has a metric called `name`.
    pub fn check_metric(&self, name: &str) -> Result<()> {
        let scores = &self.evaluation.scores;
        if scores.get(name).is_some() {
            return Ok(());
        }
        let names: Vec<_> = scores.iter().map(|(name, _)| name).collect();
        bail!(Options, "best cannot be '{name}'; this run's metrics are {}", names.join(", "))
    }

    /// How the weights that `trainer` has now do on the sample, if there was one.
    pub fn judge_sample(&self, trainer: &Trainer) -> Result<Option<Evaluation>> {
        self.sample.as_ref().map(|batches| batches.evaluate(trainer)).transpose()
    }
}

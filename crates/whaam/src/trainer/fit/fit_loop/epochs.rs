//! Ends each epoch: validates it, adds it to the history, and keeps the weights of the best.

use std::sync::Mutex;

use whaam_ir::error;

use crate::task::judge::Evaluation;
use crate::trainer::clock::EpochRecord;
use crate::{Error, ErrorKind, FitLoop, Result, Scores, Trainer};

impl FitLoop {
    pub(super) fn validate(&self, trainer: &Trainer) -> Result<Option<Scores>> {
        let Some(validation) = &self.validation else { return Ok(None) };
        Ok(Some(validation.evaluate(trainer)?.scores.without_classes()))
    }

    /// Validates and ends the current epoch over the data set, if it has taken all its steps.
    pub(super) fn end_epoch_if_complete(&mut self, trainer: &mut Trainer) -> Result<()> {
        let Some(training) = &self.training else { return Ok(()) };
        let epoch = self.current_epoch();
        let last_step = training.count().saturating_mul(epoch).min(self.total_steps());
        if self.position.steps < last_step || epoch > self.options.epochs {
            return Ok(());
        }

        let mut validation = None;
        if let Some(batches) = &self.validation {
            let evaluation = batches.evaluate(trainer)?;
            if !evaluation.scores.loss().is_finite() {
                return Err(trainer.blame_weights(error!(
                    Diverged,
                    "the validation loss of epoch {epoch} is NaN or infinite. Try a lower learning rate"
                )));
            }
            validation = Some(evaluation.scores.without_classes());
            self.keep_if_best(trainer, evaluation)?;
        }
        self.add_to_history(validation);
        self.stream = Mutex::default();
        trainer.updates.clock.position = Some(self.position.clone());
        Ok(())
    }

    /// Keeps the `evaluation` of the epoch that ends, and its weights too if the run wants the best.
    fn keep_if_best(&mut self, trainer: &mut Trainer, evaluation: Evaluation) -> Result<()> {
        if self.options.patience.is_some() || self.options.best.is_some() {
            let metric = self.options.best.as_deref().unwrap_or("loss");
            let best = self.position.best_epoch.and_then(|best| self.epoch(best)?.validation);
            if best.is_some_and(|best| !evaluation.scores.is_better_than(&best, metric)) {
                return Ok(());
            }
            trainer.weights.keep_as_best(trainer.engine.as_ref())?;
            self.position.best_epoch = Some(self.current_epoch());
        }
        self.kept_evaluation = Some(evaluation);
        Ok(())
    }

    pub(super) fn add_to_history(&mut self, validation: Option<Scores>) {
        let loss = std::mem::take(&mut self.position.epoch_loss).mean();
        self.position.history.push(EpochRecord { loss, validation });
    }

    /// Replaces weights that have turned NaN or infinite by the best ones, if the run has kept any.
    pub(super) fn fall_back_to_best(&self, trainer: &mut Trainer, error: Error) -> Error {
        if error.kind() == ErrorKind::Diverged
            && let Some(epoch) = self.position.best_epoch
            && !trainer.weights.best.is_empty()
            && trainer.weights.check(trainer.engine.as_ref()).is_err()
            && trainer.weights.restore_best(trainer.engine.as_mut()).is_ok()
        {
            return error!(
                Diverged,
                "{error}. The trainer has the weights of epoch {epoch} again, which was the best"
            );
        }
        error
    }
}

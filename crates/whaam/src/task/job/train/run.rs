//! Takes the steps of a run, tells the caller and the log of each, and stops when the caller asks.

use whaam_ir::{bail, error};

use super::baseline::Baseline;
use super::checkpoints::Checkpoints;
use super::log::{Log, Record};
use super::settings::RunSettings;
use crate::task::job::event::Listener;
use crate::task::judge::Evaluation;
use crate::{ErrorKind, Event, FitLoop, Progress, Result, Trainer, Training};

/// A run that is ready for its next step.
pub(super) struct Run {
    pub trainer: Trainer,
    pub fit_loop: FitLoop,
    pub checkpoints: Checkpoints,
    pub settings: RunSettings,
    pub baseline: Option<Baseline>,
    /// Only the first rank has one.
    pub log: Option<Log>,
    /// What the judged output holds.
    #[cfg(feature = "report")]
    pub ending: whaam_edit::Ending,
}

pub(super) struct Finished {
    pub training: Training,
    /// That of the exported weights.
    pub evaluation: Evaluation,
}

impl Run {
    pub fn take_all_steps(&mut self, listener: &Listener) -> Result<()> {
        let wants_to_stop = listener.send(Event::Start {
            steps_taken: self.fit_loop.steps(),
            total_steps: self.fit_loop.total_steps(),
            epochs: self.settings.epochs,
            examples: self.settings.example_count,
            steps_per_epoch: self.settings.steps_per_epoch(),
        });
        if self.trainer.ranks().any(wants_to_stop) {
            bail!(Interrupted, "stopped before taking a step");
        }
        loop {
            let lr = self.fit_loop.next_lr(&self.trainer)?;
            let progress = match self.fit_loop.advance(&mut self.trainer) {
                Ok(Some(progress)) => progress,
                Ok(None) => return Ok(()),
                // Python's Ctrl-C stops a step halfway, which then has changed nothing.
                Err(error) if error.kind() == ErrorKind::Interrupted && self.can_save_alone() => {
                    return self.stop();
                }
                Err(error) => return Err(error),
            };
            let ended_epoch = self.fit_loop.epoch(progress.epoch);
            let validation = ended_epoch.as_ref().and_then(|epoch| epoch.validation.as_ref());
            let Progress { step, epoch, loss, .. } = progress;
            self.add_to_log(
                &Record { step, epoch, loss: Some(loss), lr: Some(lr), validation },
                listener,
            );
            let mut wants_to_stop = listener.send(Event::Step(&progress));
            if let Some(epoch) = &ended_epoch {
                wants_to_stop |= listener.send(Event::Epoch(epoch));
            }
            // A signal may reach only one rank, and all must stop after the same step.
            if self.trainer.ranks().any(wants_to_stop) {
                return self.stop();
            }
        }
    }

    /// A log that cannot be written is no reason to lose the run.
    fn add_to_log(&mut self, record: &Record<'_>, listener: &Listener) {
        if let Some(Err(error)) = self.log.as_mut().map(|log| log.add(record)) {
            listener.warn([format!("{error}; the log ends here, and training goes on")]);
            self.log = None;
        }
    }

    /// Whether there is progress to keep, and no other rank would have to join in saving it.
    fn can_save_alone(&self) -> bool {
        self.fit_loop.steps() > 0 && !self.trainer.ranks().are_many()
    }

    /// Saves a checkpoint, and fails with a message that says how to go on.
    fn stop(&self) -> Result<()> {
        let saved = self.checkpoints.save(&self.trainer);
        saved.map_err(|error| self.fit_loop.with_kept_checkpoint(error))?;
        bail!(
            Interrupted,
            "stopped after step {}, and saved '{}'; repeat the command with --resume to go on",
            self.fit_loop.steps(),
            self.checkpoints.path.display()
        )
    }

    /// Puts the best weights back, and scores them.
    pub fn finish(&mut self) -> Result<Finished> {
        let history = self.fit_loop.finish(&mut self.trainer)?;
        let best_epoch = self.fit_loop.best_epoch();
        let is_validated = history.iter().any(|epoch| epoch.validation.is_some());
        let evaluation = self.fit_loop.final_evaluation(&self.trainer)?;
        let scores = evaluation.scores.clone();
        // A step reports the loss from before its update, so the last update is still unchecked.
        if !scores.loss().is_finite() {
            return Err(self.fit_loop.with_kept_checkpoint(error!(
                Diverged,
                "the last step made the loss NaN or infinite. Try a lower learning rate"
            )));
        }
        let before = self.baseline.as_ref().map(|baseline| baseline.evaluation.scores.clone());
        let steps = self.fit_loop.steps();
        let training = Training { scores, before, is_validated, history, steps, best_epoch };
        Ok(Finished { training, evaluation })
    }
}

//! Tells one run from another by its settings, so that it goes on only from a checkpoint of its own.

use std::collections::BTreeMap;

use whaam_distributed::Fact;
use whaam_ir::ensure;

use crate::trainer::fit::batches::Batches;
use crate::{Fit, FitLoop, Result, Trainer};

/// The settings whose values are hashes. Checkpoints store these names.
const DATA_SETTING: &str = "data";
const VALIDATION_SETTING: &str = "validation data";
pub(crate) const EPOCHS_SETTING: &str = "epochs";
/// Every job records this setting, unless the first release began it.
pub(crate) const FIRST_WEIGHTS_SETTING: &str = "the model's weights";

/// What to do with a checkpoint that has just been loaded.
pub(crate) enum Resumption {
    /// Go on from it if it is from the middle of this very run. Otherwise start at the first epoch,
    /// with its weights.
    IfSameRun,
    /// Go on from it, and fail unless its run had the same data and also these settings.
    Required(BTreeMap<String, String>),
}

impl FitLoop {
    /// Moves to the position of a checkpoint that was just loaded, as far as `resumption` allows.
    pub(super) fn resume(&mut self, trainer: &mut Trainer, resumption: &Resumption) -> Result<()> {
        if trainer.is_resuming {
            let saved = trainer.updates.clock.position.clone().unwrap_or_default();
            let mut changed = Vec::new();
            for (name, value) in &self.position.settings {
                // A setting that is newer than the checkpoint was not used in its run.
                if saved.settings.get(name).map_or("", String::as_str) != value {
                    changed.push(name.as_str());
                }
            }
            let is_required = matches!(resumption, Resumption::Required(_));
            let may_be_corrected = !saved.settings.contains_key(FIRST_WEIGHTS_SETTING)
                && matches!(changed[..], [DATA_SETTING] | [DATA_SETTING, VALIDATION_SETTING]);
            ensure!(
                !may_be_corrected || !is_required,
                Options,
                "the checkpoint is from a run that differs in: {}. If the files are the same, release 0.1 read \
                 them wrongly, as it did some chats. Start afresh with another checkpoint, or take its \
                 weights with the library's load_checkpoint",
                changed.join(", ")
            );
            ensure!(
                changed.is_empty() || !is_required,
                Options,
                "the checkpoint is from a run that differs in: {}. Repeat that run's options, or start afresh with another checkpoint",
                changed.join(", ")
            );
            // After a finished run, calling `fit` again means to train some more.
            if changed.is_empty() && (is_required || !self.is_over(&saved)) {
                // Only a job is sure to save to the file that it has loaded.
                self.saved_step = is_required.then_some(saved.steps);
                self.position = saved;
                return Ok(());
            }

            let span = saved.span();
            let was_cut_short =
                trainer.updates.clock.updates < span.first.saturating_add(span.count);
            if was_cut_short && !self.is_over(&saved) {
                trainer.warnings.push(format!(
                    "the checkpoint is from the middle of a run that differs in: {}, so a new run \
                     starts from its weights",
                    changed.join(", ")
                ));
            }
        }
        trainer.weights.best.clear();
        Ok(())
    }

    pub(super) fn check_ranks_agree(&self, trainer: &Trainer) -> Result<()> {
        let mut facts = Vec::new();
        for (name, value) in &self.position.settings {
            let is_hash = name == DATA_SETTING || name == VALIDATION_SETTING;
            facts.push(if is_hash { Fact::hidden(name, value) } else { Fact::shown(name, value) });
        }
        facts.push(Fact::shown("the step to start from", self.position.steps.to_string()));
        trainer.ranks.agree("starting a run", &facts)
    }
}

/// What tells this run from another. Checkpoints store it, so names and values must not change.
pub(super) fn run_settings(
    training: &Batches,
    validation: Option<&Batches>,
    options: &Fit,
) -> BTreeMap<String, String> {
    let settings = [
        (DATA_SETTING, training.examples.digest()),
        (VALIDATION_SETTING, validation.map_or(0, |batches| batches.examples.digest())),
        (EPOCHS_SETTING, options.epochs as u64),
        ("batch size", options.batch_size as u64),
        ("shuffling", options.shuffle.into()),
        ("patience", options.patience.unwrap_or(0) as u64),
    ];
    settings.into_iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

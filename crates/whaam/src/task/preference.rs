//! Preference tuning: a language model learns to like one answer to each prompt more than another.

use whaam_train::LossKind;

use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::task::language_model::LanguageModel;
use crate::task::scores::Tally;
use crate::task::{Defaults, FEWEST_EPOCHS, Reason, RunSize, SMALL_MODEL, Task};
use crate::{Model, Result, Scores};

pub(super) struct Preference;

impl Task for Preference {
    fn name(&self) -> &'static str {
        "preference"
    }

    fn default_loss(&self) -> LossKind {
        LossKind::Dpo
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        *loss == LossKind::Dpo
    }

    /// The result is a language model like any other.
    fn recorded_loss(&self, _loss: &LossKind) -> LossKind {
        LanguageModel.default_loss()
    }

    fn claims_outright(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        Ok(source.holds_pairs(model)?.then_some("the data has chosen and rejected answers"))
    }

    fn encode(
        &self,
        source: Source<'_>,
        inputs: &ModelInputs<'_>,
        label_input: &str,
    ) -> Result<Examples> {
        source.encode(inputs, Targets::Pairs { input: label_input })
    }

    /// At the usual rates, or over many epochs, a pretrained model soon unlearns both answers.
    fn defaults(&self, run: &RunSize) -> Defaults {
        let usual = Defaults::for_size(run);
        if run.parameter_count < SMALL_MODEL {
            return usual;
        }
        Defaults { epochs: FEWEST_EPOCHS, lr: if run.uses_lora { 1e-4 } else { 1e-6 }, ..usual }
    }

    fn scores(&self, tally: &Tally) -> Scores {
        let scores = Scores::of_loss(tally.loss.mean());
        match tally.confusion.accuracy() {
            Some(accuracy) => scores.with("accuracy", accuracy),
            None => scores,
        }
    }
}

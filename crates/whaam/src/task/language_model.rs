//! Language modelling: each position of a text predicts the next token, so the data needs no labels.

use whaam_ir::bail;
use whaam_train::LossKind;

use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source, Targets};
#[cfg(feature = "text")]
use crate::generate::config::GenerationConfig;
#[cfg(feature = "text")]
use crate::model::metadata::{Key, to_json};
use crate::task::scores::{Outcome, Tally};
use crate::task::{Defaults, FEWEST_EPOCHS, Output, Reason, RunSize, SMALL_MODEL, Task};
use crate::{Model, Result, Scores};

pub(super) struct LanguageModel;

/// Whether `model` continues texts. A job without a loss, such as `run`, has only the model to go by.
#[cfg(feature = "text")]
pub(crate) fn is_language_model(model: &Model) -> Result<bool> {
    let recorded: Option<[String; 2]> = model.recorded(Key::Loss)?;
    if let Some([loss, _]) = recorded {
        return Ok(loss.parse().is_ok_and(|loss| LanguageModel.has_loss(&loss)));
    }
    let is_for_each_token = |output: &crate::TensorInfo| match output.shape.as_ref().map(Vec::len) {
        Some(3) => !is_hidden_state(&output.name),
        // The model may pick the tokens itself.
        Some(2) => output.dtype == Some(crate::DType::I64),
        _ => false,
    };
    Ok(model.classes().is_none() && model.outputs().iter().any(is_for_each_token))
}

/// An encoder's hidden states are [batch, sequence, width] like logits, and only their name tells.
pub(crate) fn is_hidden_state(output_name: &str) -> bool {
    output_name.contains("hidden") || output_name.contains("embedding")
}

impl Task for LanguageModel {
    fn name(&self) -> &'static str {
        "language-model"
    }

    fn default_loss(&self) -> LossKind {
        LossKind::NextToken
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        *loss == LossKind::NextToken
    }

    fn claims(
        &self,
        source: &Source<'_>,
        model: &Model,
        output: &Output,
    ) -> Result<Option<Reason>> {
        let scores_tokens = output.ty.rank() == 3 && !is_hidden_state(&output.name);
        let is_claimed = scores_tokens && source.lacks_labels(model)?;
        Ok(is_claimed.then_some("the data has no labels, and the output has a row for each token"))
    }

    fn encode(
        &self,
        source: Source<'_>,
        inputs: &ModelInputs<'_>,
        label_input: &str,
    ) -> Result<Examples> {
        #[cfg(feature = "text")]
        let config = GenerationConfig::of(inputs.model, source.data().tokenizer.as_deref());
        #[cfg_attr(not(feature = "text"), expect(unused_mut))]
        let mut examples = source.encode(inputs, Targets::Tokens { input: label_input })?;
        // An export as one file has no folder to name its end tokens. A fault in those is generation's
        // to report.
        #[cfg(feature = "text")]
        if let Ok(config @ GenerationConfig { end_tokens: Some(_), .. }) = config {
            examples.add_metadata(Key::Generation, to_json(&config));
        }
        Ok(examples)
    }

    /// Over more epochs, a pretrained model learns a few texts by heart.
    fn defaults(&self, run: &RunSize) -> Defaults {
        let usual = Defaults::for_size(run);
        if run.parameter_count < SMALL_MODEL {
            return usual;
        }
        Defaults { epochs: FEWEST_EPOCHS, ..usual }
    }

    /// A matrix over the whole vocabulary would be huge, so only right and wrong are counted.
    fn counted_as(&self, outcome: Outcome) -> Outcome {
        Outcome { label: 1, predicted: i64::from(outcome.is_right()) }
    }

    fn scores(&self, tally: &Tally) -> Scores {
        let loss = tally.loss.mean();
        let mut scores = Scores::of_loss(loss);
        if let Some(accuracy) = tally.confusion.accuracy() {
            scores = scores.with("accuracy", accuracy);
        }
        // JSON cannot hold an infinity.
        scores.with("perplexity", loss.exp().min(f64::MAX))
    }

    fn check_can_predict(&self) -> Result<()> {
        bail!(
            Unsupported,
            "a language model's prediction is text, which needs a table of prompts and a tokenizer; a Session gives its logits"
        )
    }
}

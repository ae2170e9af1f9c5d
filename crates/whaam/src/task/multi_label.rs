//! Multi-label classification: each output answers its own question with yes or no.
//!
//! A classifier of two classes that has a single logit is the case of one question.

use whaam_ir::{Program, TensorType};
use whaam_train::{LabelKind, LossKind};

use crate::data::labels::LabelSummary;
use crate::task::classes::{ClassDecoder, Exclusivity};
use crate::task::scores::Tally;
use crate::task::{Decoder, Task};
use crate::{Model, Result, Scores};

/// The label that means yes.
const POSITIVE: i64 = 1;

pub(super) struct MultiLabel;

impl Task for MultiLabel {
    fn default_loss(&self) -> LossKind {
        LossKind::BinaryCrossEntropy
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        loss.labels() == LabelKind::Probabilities
    }

    fn fits(&self, labels: &LabelSummary, output: Option<&TensorType>) -> bool {
        let has_label_per_output = match output {
            Some(output) => labels.are_as_wide_as(output),
            // For a single column of 0 and 1, a new head gets two classes.
            None => labels.per_example() != 1,
        };
        has_label_per_output && labels.are_binary
    }

    /// The F1 is that of the answer yes, over all outputs together, since most answers are no.
    fn scores(&self, tally: &Tally) -> Scores {
        let scores = Scores::of_loss(tally.loss.mean());
        let Some(accuracy) = tally.confusion.accuracy() else { return scores };
        let f1 = tally.confusion.f1_by_class().get(&POSITIVE).copied().unwrap_or(0.0);
        scores.with("accuracy", accuracy).with("f1", f1)
    }

    fn decoder(&self, model: &Model, program: &Program) -> Result<Option<Box<dyn Decoder>>> {
        ClassDecoder::boxed(model, program, Exclusivity::AnyNumber)
    }
}

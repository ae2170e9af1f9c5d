//! Regression: the model's outputs should equal the labels, which are any numbers.

use whaam_train::{LabelKind, LossKind};

use crate::data::examples::Examples;
use crate::data::labels::LabelSummary;
use crate::model::classes::ProblemType;
use crate::task::scores::Tally;
use crate::task::{Output, Reason, Task};
use crate::{Result, Scores};

pub(super) struct Regression;

impl Task for Regression {
    fn name(&self) -> &'static str {
        "regression"
    }

    fn default_loss(&self) -> LossKind {
        LossKind::Mse
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        loss.labels() == LabelKind::Values
    }

    fn fits(&self, labels: &LabelSummary, output: Option<&Output>) -> Result<Option<Reason>> {
        let Some(output) = output else {
            return Ok(Some("the labels are neither classes nor only 0 and 1"));
        };
        let reason = if labels.problem_type == Some(ProblemType::Regression) {
            "the model's config.json has the problem_type regression"
        } else {
            "the labels are as wide as the output, and not only 0 and 1"
        };
        Ok(labels.are_as_wide_as(&output.ty).then_some(reason))
    }

    fn adapt(&self, loss: &mut LossKind, examples: &mut Examples, output: &Output) -> Result<()> {
        if loss.applies_softmax() && LabelSummary::of(examples)?.are_distributions_for(output)? {
            examples.warnings.push(format!(
                "{}: the labels look like probabilities, but {} takes logits and applies a softmax to them; give their logarithms",
                examples.name,
                loss.name()
            ));
        }
        Ok(())
    }

    fn scores(&self, tally: &Tally) -> Scores {
        let scores = Scores::of_loss(tally.loss.mean());
        match tally.residuals.mae() {
            Some(mae) => scores.with("mae", mae).with("r2", tally.residuals.r2()),
            None => scores,
        }
    }
}

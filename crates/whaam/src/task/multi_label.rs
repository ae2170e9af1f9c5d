//! Multi-label classification: each output answers its own question with yes or no.
//!
//! A classifier of two classes that has a single logit is the case of one question.

use whaam_ir::Program;
use whaam_train::{LabelKind, LossKind};

use crate::data::examples::Examples;
use crate::data::labels::LabelSummary;
use crate::model::classes::ProblemType;
use crate::task::classes::{ClassDecoder, Exclusivity};
use crate::task::classification::head_for_classes;
use crate::task::figures::CountsByClass;
use crate::task::scores::Tally;
use crate::task::{Decoder, Output, Reason, Task};
use crate::{Head, Model, Result, Scores};

const ARE_LISTS: Reason = "each example has a list of classes";
/// The label that means yes.
const POSITIVE: i64 = 1;

pub(super) struct MultiLabel;

impl Task for MultiLabel {
    fn name(&self) -> &'static str {
        "multi-label"
    }

    fn default_loss(&self) -> LossKind {
        LossKind::BinaryCrossEntropy
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        loss.labels() == LabelKind::Probabilities
    }

    fn fits(&self, labels: &LabelSummary, output: Option<&Output>) -> Result<Option<Reason>> {
        let Some(output) = output else {
            if labels.are_lists(false) {
                return Ok(Some(ARE_LISTS));
            }
            // For a single column of 0 and 1, a new head gets two classes.
            let are_flags = labels.per_example() != 1 && labels.are_binary;
            return Ok(are_flags.then_some("each example has several labels of 0 and 1"));
        };

        let are_as_wide = labels.are_as_wide_as(&output.ty);
        // An output for each token of a text takes a list too, of each token's class.
        let has_one_row =
            output.ty.rank() == 2 || (output.class_axis() == 1 && output.row_length().is_some());
        if has_one_row && labels.are_lists(!are_as_wide) {
            return Ok(Some(ARE_LISTS));
        }
        if !are_as_wide || (output.ending.is_exclusive() && labels.are_one_hot_for(output)?) {
            return Ok(None);
        }
        Ok(match labels.problem_type {
            _ if labels.are_names => Some("the labels are names, and each has a single output"),
            Some(ProblemType::Regression) => None,
            _ if labels.are_binary => {
                Some("the labels are as wide as the output, and only 0 and 1")
            }
            Some(ProblemType::MultiLabel) if labels.are_shares => {
                Some("the model's config.json has the problem_type multi_label_classification")
            }
            _ => None,
        })
    }

    fn adapt(&self, _loss: &mut LossKind, examples: &mut Examples, output: &Output) -> Result<()> {
        if output.ending.is_exclusive() && !LabelSummary::of(examples)?.are_one_hot_for(output)? {
            examples.warnings.push(format!(
                "'{}' holds {}, so it cannot say yes to several classes, or no to all; --head auto gives it a layer that can",
                output.name,
                output.ending.describe()
            ));
        }
        Ok(())
    }

    fn head(&self, head: Head, examples: &mut Examples, labels: &LabelSummary) -> Result<Head> {
        if labels.are_lists(true) {
            return head_for_classes(head, examples, labels);
        }
        Ok(head.classes(labels.per_example()))
    }

    /// The F1 is that of the answer yes, over all outputs together, since most answers are no.
    fn scores(&self, tally: &Tally) -> Scores {
        let scores = Scores::of_loss(tally.loss.mean());
        let Some(accuracy) = tally.confusion.accuracy() else { return scores };
        let f1 = tally.confusion.f1_by_class().get(&POSITIVE).copied().unwrap_or(0.0);
        scores.with("accuracy", accuracy).with("f1", f1)
    }

    /// A single output tells two classes apart. Each of several is a class of its own.
    fn classes(&self, tally: &Tally) -> CountsByClass {
        if tally.flags.is_empty() { tally.confusion.by_class() } else { tally.flags.clone() }
    }

    fn decoder(
        &self,
        model: &Model,
        program: &Program,
        examples: &Examples,
    ) -> Result<Option<Box<dyn Decoder>>> {
        ClassDecoder::boxed(model, program, examples, Exclusivity::AnyNumber)
    }
}

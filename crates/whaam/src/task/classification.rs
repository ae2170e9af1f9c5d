//! Classification: each example belongs to one of several classes, and the model scores them all.

use whaam_ir::{IGNORED_LABEL, Program, TensorType, ensure};
use whaam_train::{LabelKind, LossKind};

use crate::data::examples::Examples;
use crate::data::labels::LabelSummary;
use crate::task::classes::{ClassDecoder, Exclusivity};
use crate::task::scores::Tally;
use crate::task::{Decoder, Task};
use crate::{Head, Model, Result, Scores};

pub(super) struct Classification;

impl Task for Classification {
    fn default_loss(&self) -> LossKind {
        LossKind::CROSS_ENTROPY
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        matches!(loss.labels(), LabelKind::Classes { .. })
    }

    /// Labels suit a classifier if they are names or whole numbers, one for each row of the output.
    fn fits(&self, labels: &LabelSummary, output: Option<&TensorType>) -> bool {
        let picks_one = match output {
            // An output of one number for each label leaves no classes to pick from.
            Some(output) => labels.per_row_of(output) == 1 && !labels.are_as_wide_as(output),
            None => labels.per_example() == 1,
        };
        picks_one && labels.are_whole
    }

    fn head(&self, head: Head, examples: &Examples, labels: &LabelSummary) -> Result<Head> {
        let names = examples.class_names()?;
        let mut numbers = labels.distinct.clone();
        numbers.remove(&IGNORED_LABEL);
        let class_count = names.as_ref().map_or(numbers.len(), Vec::len);
        ensure!(
            class_count > 1,
            Data,
            "{}: all labels are the same, and a classifier needs two classes",
            examples.name
        );
        if let Some(names) = names {
            return Ok(head.class_names(names));
        }

        // Numbers are the classes' positions if at least half of `0..=highest` occur: the data may
        // miss some, and the head is then at most twice as wide as needed. Others, such as -1 and 1,
        // or years, are names.
        if let (Some(&lowest), Some(&highest)) = (numbers.first(), numbers.last())
            && lowest >= 0
            && highest < 2 * class_count as i64
        {
            return Ok(head.classes(highest as usize + 1));
        }
        Ok(head.class_names(numbers.iter().map(ToString::to_string)))
    }

    /// The F1 is the mean over the classes that occur, so that a rare class counts as much as any.
    fn scores(&self, tally: &Tally) -> Scores {
        let scores = Scores::of_loss(tally.loss.mean());
        let Some(accuracy) = tally.confusion.accuracy() else { return scores };
        let f1_by_class = tally.confusion.f1_by_class();
        let f1 = f1_by_class.values().sum::<f64>() / f1_by_class.len() as f64;
        scores.with("accuracy", accuracy).with("f1", f1)
    }

    fn decoder(&self, model: &Model, program: &Program) -> Result<Option<Box<dyn Decoder>>> {
        ClassDecoder::boxed(model, program, Exclusivity::OneClass)
    }
}

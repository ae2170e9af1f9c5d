//! Classification: each example belongs to one of several classes, and the model scores them all.

use whaam_ir::{IGNORED_LABEL, Program, ensure};
use whaam_train::{LabelKind, LossKind};

use crate::data::examples::Examples;
use crate::data::labels::{ClassAxis, LabelSummary};
use crate::task::classes::{ClassDecoder, Exclusivity};
use crate::task::figures::CountsByClass;
#[cfg(feature = "images")]
use crate::task::judge::{Judge, Trial};
use crate::task::scores::Tally;
use crate::task::{Decoder, Output, Reason, Task};
use crate::{Head, Model, Result, Scores};

pub(super) struct Classification;

impl Task for Classification {
    fn name(&self) -> &'static str {
        "classification"
    }

    fn default_loss(&self) -> LossKind {
        LossKind::CROSS_ENTROPY
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        matches!(loss.labels(), LabelKind::Classes { .. })
    }

    /// Labels suit a classifier if they are names or whole numbers, one for each row of the output.
    fn fits(&self, labels: &LabelSummary, output: Option<&Output>) -> Result<Option<Reason>> {
        let picks_one = match output {
            Some(output) if output.ending.is_exclusive() && labels.are_one_hot_for(output)? => {
                return Ok(Some("the labels are one-hot, and the model ends in a softmax"));
            }
            // An output of one number for each label leaves no classes to pick from.
            Some(output) if labels.are_as_wide_as(&output.ty) => false,
            Some(output) => labels.class_axis(output).is_some(),
            None => labels.per_example() == 1,
        };
        if !picks_one || !labels.are_whole || (labels.are_names && labels.are_lists(true)) {
            return Ok(None);
        }
        Ok(Some(match output {
            _ if labels.are_names => "the labels are names",
            Some(_) => "the labels are whole numbers, and the output has several scores for each",
            None => "the labels are whole numbers; --loss mse takes them as amounts",
        }))
    }

    fn adapt(&self, loss: &mut LossKind, examples: &mut Examples, output: &Output) -> Result<()> {
        let labels = LabelSummary::of(examples)?;
        if labels.distinct.contains(&IGNORED_LABEL.into()) && labels.per_example() == 1 {
            examples.notes.push(format!("Examples with the label {IGNORED_LABEL} are ignored"));
        }
        let LossKind::CrossEntropy { axis, .. } = loss else { return Ok(()) };
        if output.ty.rank() <= 2 {
            return Ok(());
        }
        let found = if labels.are_one_hot_for(output)? {
            Some(ClassAxis {
                axis: output.class_axis(),
                reason: "the labels are one-hot along it".into(),
            })
        } else {
            labels.class_axis(output)
        };
        // Labels that fit no axis are refused with the first batch, by their shape.
        let Some(found) = found else { return Ok(()) };
        if found.axis != output.last_axis() {
            *axis = found.axis as i64;
        }
        let Output { name, ty, .. } = output;
        examples.notes.push(format!(
            "The classes of '{name}', {ty}, are on axis {}, since {}",
            found.axis, found.reason
        ));
        Ok(())
    }

    fn head(&self, head: Head, examples: &mut Examples, labels: &LabelSummary) -> Result<Head> {
        if labels.are_one_hot()? {
            return Ok(head.classes(labels.per_example()));
        }
        head_for_classes(head, examples, labels)
    }

    /// The F1 is the mean over the classes that occur, so that a rare class counts as much as any.
    fn scores(&self, tally: &Tally) -> Scores {
        let scores = Scores::of_loss(tally.loss.mean());
        let Some(accuracy) = tally.confusion.accuracy() else { return scores };
        let f1_by_class = tally.confusion.f1_by_class();
        let f1 = f1_by_class.values().sum::<f64>() / f1_by_class.len() as f64;
        scores.with("accuracy", accuracy).with("f1", f1)
    }

    #[cfg(feature = "images")]
    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        super::pictures::mistakes::judge(trial)
    }

    fn classes(&self, tally: &Tally) -> CountsByClass {
        tally.confusion.by_class()
    }

    fn decoder(
        &self,
        model: &Model,
        program: &Program,
        examples: &Examples,
    ) -> Result<Option<Box<dyn Decoder>>> {
        ClassDecoder::boxed(model, program, examples, Exclusivity::OneClass)
    }
}

/// `head` with an output for each class that the labels of `examples` name.
pub(super) fn head_for_classes(
    head: Head,
    examples: &mut Examples,
    labels: &LabelSummary,
) -> Result<Head> {
    let data = &examples.name;
    let names = examples.classes.as_ref().map(|classes| &classes.names);
    let numbers = labels.class_numbers();
    let class_count = names.map_or(numbers.len(), Vec::len);
    ensure!(
        class_count > 1,
        Data,
        "{data}: all labels are the same, and a classifier needs two classes"
    );
    if let Some(names) = names {
        return Ok(head.class_names(names));
    }
    ensure!(
        !labels.may_be_rounded,
        Data,
        "{data}: some labels have too many digits to be told apart as numbers; put a letter before each to make them names"
    );

    // Numbers are the classes' positions if at least half of `0..=highest` occur: the data may
    // miss some, and the head is then at most twice as wide as needed. Others, such as -1 and 1,
    // or years, are names.
    if let Some(&lowest) = numbers.first()
        && let Some(&highest) = numbers.last()
        && lowest >= 0
        && highest < 2 * class_count as i128
    {
        let width = highest as usize + 1;
        examples.notes.push(format!("The head has {width} outputs, for the labels 0 to {highest}"));
        return Ok(head.classes(width));
    }
    let note = "The labels are negative or far apart, so they count as names, in ascending order";
    examples.notes.push(note.into());
    Ok(head.class_names(numbers.iter().map(ToString::to_string)))
}

//! A run on data without labels, in which the teacher's outputs are all that the model learns from.

use whaam_edit::{Ending, Tail};
use whaam_ir::{Dim, TensorType, Val, bail, element_count};
use whaam_train::{Formula, LabelKind, LossInput, LossKind, LossTerms, Matching};

use super::call::compare_outputs;
use super::describe;
use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::data::source::{ModelInputs, Source};
use crate::model::batch::lifts_batch;
use crate::model::output::Output;
use crate::task::job::setup::{Setup, choose_output, report_reading};
use crate::task::scores::{Outcome, Tally};
use crate::task::{Reason, Task, choice};
use crate::trainer::setup::TrainingImport;
use crate::{Builder, Data, JobOptions, Loss, Model, Options, Result, Scores};

const NAME: &str = "distillation";

/// The start of such a run, unless the data has labels or, like a language model's, is its own.
pub(super) fn setup(
    model: &Model,
    teacher: &Model,
    data: &Data,
    job: &JobOptions,
    options: &Options,
) -> Result<Option<Setup>> {
    let source = Source::open(data)?;
    let mut task = job.named_task()?;
    if task.is_none() {
        task = choice::before_import(&source, model, job)?.map(|claim| claim.task);
    }
    if job.head.is_some() || task.is_some_and(|task| task.prepares()) || has_labels(&source, model)?
    {
        return Ok(None);
    }

    let name = choose_output(model, job)?;
    let mut options = options.clone().outputs([&name]);
    let output = TrainingImport::new(model, &name.as_str().into(), &options)?.first_output(&name);
    let mut stated = job.loss_kind()?.or_else(|| task.map(Task::default_loss));
    if stated.is_none() {
        stated = model.recorded_loss()?.map(|recorded| recorded.kind);
    }
    let learns_tokens = match &stated {
        Some(kind) => kind.labels() == LabelKind::Tokens,
        None => {
            choice::claiming(&source, model, &output)?.is_some()
                && model.document.has_input("input_ids")
        }
    };
    if learns_tokens {
        return Ok(None);
    }

    options.lifts_batch = lifts_batch(model, job, true)?;
    let (matching, reason) = choose_matching(stated, teacher, &output)?;
    let mut builder = Builder::new();
    let comparison = compare_outputs(&mut builder, model, teacher, &output, matching)?;
    job.listener.note(format_args!(
        "The data has no labels, so the loss is the {} the teacher's '{}', since {reason}",
        describe(matching),
        comparison.teachers_output
    ));
    let values = [&comparison.divergences, &comparison.student, &comparison.teacher];
    let tensors = values.map(String::from);
    let tensors = tensors.each_ref().map(String::as_str);
    let loss = Loss::formula(&tensors, Imitation { matching }).after(builder);

    let import = TrainingImport::new(model, &loss, &options)?;
    let defaults = import.default_inputs(&options)?;
    let inputs = ModelInputs { model, ports: import.inputs(), defaults: &defaults };
    let mut examples = Distillation.encode(source, &inputs, LABELS)?;
    report_reading(&mut examples, &job.listener);
    Ok(Some(Setup { import, options, examples, output, task: &Distillation, loss, teacher: None }))
}

fn has_labels(source: &Source<'_>, model: &Model) -> Result<bool> {
    let data = source.data();
    let Some(table) = source.table() else {
        return Ok(!data.labels.is_empty() || source.has(LABELS));
    };
    if !data.path().is_some_and(|path| path.is_dir()) {
        return Ok(!source.lacks_labels(model)?);
    }
    // A picture's label is the subfolder that it is in.
    let mut has_subfolders = false;
    table.scan(|_, cells| {
        has_subfolders |= cells.last().is_some_and(|label| !label.is_empty());
        Ok(())
    })?;
    Ok(has_subfolders)
}

/// How to compare outputs that no labels explain, and why. The `stated` loss settles it.
fn choose_matching(
    stated: Option<LossKind>,
    teacher: &Model,
    output: &Output,
) -> Result<(Matching, Reason)> {
    let softmax = Matching::Softmax { axis: output.class_axis() }.for_classes_of(&output.ty);
    let for_loss = |kind: LossKind| match kind {
        LossKind::CrossEntropy { .. } => Some(softmax),
        other => Matching::of(&other, &output.ty),
    };
    if let Some(matching) = stated.and_then(for_loss) {
        return Ok((matching, "that suits the model's task"));
    }
    if let Some(matching) = teacher.recorded_loss()?.and_then(|recorded| for_loss(recorded.kind)) {
        return Ok((matching, "that suits the teacher's task"));
    }

    let mut ending = output.ending;
    if ending == Ending::Logits
        && let Ok(usual) = teacher.default_output()
    {
        ending = Tail::read(&teacher.document, &usual.name).ending;
    }
    Ok(if ending.is_exclusive() {
        (softmax, "the output comes from a softmax")
    } else if ending.gives_probabilities() {
        (Matching::Sigmoid, "the output holds probabilities")
    } else if output.name == "logits" && output.ty.shape.get(output.class_axis()) != Some(&Dim::ONE)
    {
        (softmax, "the output is called logits; --task regression or multi-label says otherwise")
    } else {
        (Matching::Squared, "nothing shows that it holds classes; --task classification says so")
    })
}

/// The mean of the divergences, which is the first of its tensors. The others are the two outputs.
#[derive(Debug)]
struct Imitation {
    matching: Matching,
}

impl Formula for Imitation {
    fn name(&self) -> &'static str {
        NAME
    }

    fn targets(&self, _tensors: &[TensorType]) -> Result<Vec<LossInput<'_>>> {
        Ok(Vec::new())
    }

    fn build<'b>(&self, tensors: &[Val<'b>], _targets: &[Val<'b>]) -> Result<LossTerms<'b>> {
        let &[divergences, student, teacher] = tensors else {
            bail!(Internal, "distillation reads three tensors");
        };
        let count = divergences.builder.dim_value(element_count(&divergences.shape()));
        Ok(LossTerms {
            sum: divergences.sum_to(&[]),
            count: count.cast(divergences.dtype()),
            judged: self.matching.classes(student, teacher)?,
        })
    }
}

/// The task of such a run. No export records it, since the model stays what it was.
struct Distillation;

impl Task for Distillation {
    fn name(&self) -> &'static str {
        NAME
    }

    fn is_recorded(&self) -> bool {
        false
    }

    fn encode(
        &self,
        source: Source<'_>,
        inputs: &ModelInputs<'_>,
        _label_input: &str,
    ) -> Result<Examples> {
        self.encode_inputs(source, inputs)
    }

    /// There may be very many classes, so only agreement and its lack are counted.
    fn counted_as(&self, outcome: Outcome) -> Outcome {
        Outcome { label: 1, predicted: i64::from(outcome.is_right()) }
    }

    fn scores(&self, tally: &Tally) -> Scores {
        let scores = Scores::of_loss(tally.loss.mean());
        match tally.confusion.accuracy() {
            Some(agreement) => scores.with("agreement", agreement),
            None => scores,
        }
    }
}

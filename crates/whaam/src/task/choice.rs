//! Finds the task that a job is for, from the options, the data and the model.

use whaam_ir::bail;

use crate::data::examples::Examples;
use crate::data::labels::{LABELS, LabelSummary};
use crate::data::source::Source;
use crate::model::metadata::Key;
use crate::task::{self, Output, Reason, TASKS, Task, multi_output};
use crate::{JobOptions, Model, Result};

const WAS_TRAINED: Reason = "the model was trained for it";

/// A task that was chosen for the user.
pub(crate) struct Choice {
    pub task: &'static dyn Task,
    pub reason: Reason,
}

/// The task that `train` recorded in `model`. Exports of release 0.1 record only their loss.
pub(crate) fn recorded(model: &Model) -> Result<Option<&'static dyn Task>> {
    let name: Option<String> = model.recorded(Key::Task)?;
    if let Some(task) = name.and_then(|name| task::named(&name).ok()) {
        return Ok(Some(task));
    }
    Ok(model.recorded_loss()?.map(|recorded| task::with_loss(&recorded.kind)))
}

/// Whether `--loss` may say `name` for `task`.
pub(crate) fn takes_loss(task: &dyn Task, name: &str) -> bool {
    task.loss_names().contains(&name) || name.parse().is_ok_and(|loss| task.has_loss(&loss))
}

/// The names of the losses that tasks prepare.
pub(crate) fn prepared_loss_names() -> impl Iterator<Item = &'static str> {
    TASKS.iter().flat_map(|task| task.loss_names()).copied()
}

/// The task for a job that trains or evaluates, if it shows before the model is imported: the one that
/// claims the data, or else the one that the model was trained for, unless its loss tells that.
pub(crate) fn before_import(
    source: &Source<'_>,
    model: &Model,
    job: &JobOptions,
) -> Result<Option<Choice>> {
    if multi_output::is_asked_for(source, model, job) {
        let reason = "the options are given for each output";
        return Ok(Some(Choice { task: &multi_output::MultiOutput, reason }));
    }
    let suits_options = |task: &dyn Task| {
        job.loss_name().is_none_or(|name| takes_loss(task, name))
            && (job.head.is_none() || task.takes_head())
    };
    let recorded = recorded(model)?;
    // A model that has learnt from plain labels goes on with them, whatever other columns there are.
    let keeps_labels = recorded.is_some_and(|task| !task.prepares())
        && job.head.is_none()
        && has_plain_labels(source, model)?;
    let mut claims = Vec::new();
    for &task in TASKS {
        if suits_options(task)
            && !(keeps_labels && task.prepares())
            && job.output.as_ref().is_none_or(|output| task.claims_output(output))
            && let Some(reason) = task.claims_outright(source, model)?
        {
            claims.push(Choice { task, reason });
        }
    }
    if let Some(task) = recorded
        && claims.is_empty()
        && task.prepares()
        && job.head.is_none()
        && !(job.output.is_some() && multi_output::is(task))
        && suits_options(task)
    {
        return Ok(Some(Choice { task, reason: WAS_TRAINED }));
    }
    only_one(claims, recorded)
}

/// Whether the user names labels, or the data has those that `model` was trained on, or the usual ones.
fn has_plain_labels(source: &Source<'_>, model: &Model) -> Result<bool> {
    let recorded: Option<Vec<String>> = model.recorded(Key::Labels)?;
    Ok(!source.data().labels.is_empty()
        || recorded.is_some_and(|names| names.iter().all(|name| source.has(name)))
        || source.has("label")
        || source.has(LABELS))
}

/// The task that claims the data of a prediction by a model that records none.
pub(crate) fn answering(source: &Source<'_>, model: &Model) -> Result<Option<Choice>> {
    let mut claims = Vec::new();
    for &task in TASKS {
        if let Some(reason) = task.claims_to_answer(source, model)? {
            claims.push(Choice { task, reason });
        }
    }
    only_one(claims, None)
}

/// The only one of `claims`, or that of the `recorded` task.
fn only_one(mut claims: Vec<Choice>, recorded: Option<&dyn Task>) -> Result<Option<Choice>> {
    let is_recorded =
        |claim: &Choice| recorded.is_some_and(|task| task.name() == claim.task.name());
    if claims.iter().any(is_recorded) {
        claims.retain(is_recorded);
    }
    if let [first, second, ..] = &claims[..] {
        bail!(
            Options,
            "the task could be {}, since {}, or {}, since {}; choose one with --task",
            first.task.name(),
            first.reason,
            second.task.name(),
            second.reason
        );
    }
    Ok(claims.pop())
}

/// The task that recognises the data by its columns, if one does.
pub(crate) fn claiming(
    source: &Source<'_>,
    model: &Model,
    output: &Output,
) -> Result<Option<Choice>> {
    for &task in TASKS {
        if let Some(reason) = task.claims(source, model, output)? {
            return Ok(Some(Choice { task, reason }));
        }
    }
    Ok(None)
}

/// The task that the `labels` of `examples` call for, on `output` or else on a new head.
pub(crate) fn fitting(
    examples: &Examples,
    labels: &LabelSummary,
    output: Option<&Output>,
) -> Result<Choice> {
    for &task in TASKS {
        if let Some(reason) = task.fits(labels, output)? {
            return Ok(Choice { task, reason });
        }
    }
    let output = match output {
        Some(output) => format!("an output of {}", output.ty),
        None => "a new head".into(),
    };
    bail!(
        Data,
        "{}: labels of shape {:?} suit no loss on {output}; expected whole class numbers, class names, lists of either, or labels as wide as the output",
        examples.name,
        labels.shape
    )
}

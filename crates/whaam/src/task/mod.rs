//! Tasks: what a user is teaching a model, such as to tell classes apart or to continue a text.
//!
//! A [`Task`] decides all that differs from one such job to the next: how examples are encoded,
//! which head and loss they need, how the result is scored, the defaults of a run, and what a
//! prediction means. The jobs in [`job`] and the trainer ask it, and know no task by name.
//!
//! To add a task, implement the trait in a new file and put it in [`TASKS`].

pub(crate) mod classes;
mod classification;
pub(crate) mod job;
pub(crate) mod language_model;
mod multi_label;
mod preference;
mod regression;
pub(crate) mod scores;

use whaam_ir::{Program, bail};
use whaam_train::LossKind;

use crate::data::examples::Examples;
use crate::data::labels::LabelSummary;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::model::classes::ProblemType;
pub(crate) use crate::model::output::Output;
use crate::task::classes::{ClassDecoder, Exclusivity};
use crate::task::scores::{Outcome, Tally};
use crate::tensor::NamedTensor;
use crate::{Head, Model, Result, Scores};

/// Every task. Where several would suit a data set, the first is taken.
const TASKS: &[&dyn Task] = &[
    &preference::Preference,
    &language_model::LanguageModel,
    &multi_label::MultiLabel,
    &classification::Classification,
    &regression::Regression,
];

/// Models with more trainable values than this are nearly always pretrained.
const SMALL_MODEL: usize = 2_000_000;

/// One kind of job. The provided methods suit a task whose examples have plain labels.
pub(crate) trait Task: Sync {
    /// What `--task` calls it.
    fn name(&self) -> &'static str;

    /// The loss to train with, unless the user names another.
    fn default_loss(&self) -> LossKind;

    /// Whether a run with `loss` is a run of this task.
    fn has_loss(&self, loss: &LossKind) -> bool;

    /// What an export records for a run with `loss`. Later jobs on it start from that.
    fn recorded_loss(&self, loss: &LossKind) -> LossKind {
        loss.clone()
    }

    /// Why the data is for this task, whatever loss the model was trained with.
    fn claims_outright(&self, _source: &Source<'_>, _model: &Model) -> Result<Option<Reason>> {
        Ok(None)
    }

    /// Why the data is for this task, if its columns or arrays alone show that it is.
    fn claims(
        &self,
        _source: &Source<'_>,
        _model: &Model,
        _output: &Output,
    ) -> Result<Option<Reason>> {
        Ok(None)
    }

    /// Why `labels` are for this task, if they are. There is no `output` yet if a new head will be made.
    fn fits(&self, _labels: &LabelSummary, _output: Option<&Output>) -> Result<Option<Reason>> {
        Ok(None)
    }

    /// Sets those arguments of `loss` that follow from `output` and the labels of `examples`, and
    /// says in their notes and warnings what the user should know of that.
    fn adapt(
        &self,
        _loss: &mut LossKind,
        _examples: &mut Examples,
        _output: &Output,
    ) -> Result<()> {
        Ok(())
    }

    /// Reads the examples for `inputs`, with the targets for the loss's input `label_input`.
    fn encode(
        &self,
        source: Source<'_>,
        inputs: &ModelInputs<'_>,
        label_input: &str,
    ) -> Result<Examples> {
        source.encode(inputs, Targets::Labels { input: label_input })
    }

    /// `head` with the outputs that the labels of `examples` call for.
    fn head(&self, head: Head, _examples: &mut Examples, labels: &LabelSummary) -> Result<Head> {
        Ok(head.classes(labels.per_example()))
    }

    /// How long and how fast to train, unless the user says.
    fn defaults(&self, run: &RunSize) -> Defaults {
        Defaults::for_size(run)
    }

    /// The cell of the confusion matrix that counts `outcome`.
    fn counted_as(&self, outcome: Outcome) -> Outcome {
        outcome
    }

    /// The metrics of an evaluation, starting with the loss.
    fn scores(&self, tally: &Tally) -> Scores {
        Scores::of_loss(tally.loss.mean())
    }

    /// What turns the outputs of `program` into an answer, if they are none by themselves.
    fn decoder(
        &self,
        model: &Model,
        program: &Program,
        examples: &Examples,
    ) -> Result<Option<Box<dyn Decoder>>> {
        // A classifier stays one when it learns with another loss, as in distillation.
        let exclusivity = match examples.problem_type {
            Some(ProblemType::MultiLabel) => Exclusivity::AnyNumber,
            _ if examples.classes.is_some() => Exclusivity::OneClass,
            _ => return Ok(None),
        };
        ClassDecoder::boxed(model, program, examples, exclusivity)
    }

    /// Fails if one row of outputs for each example would not be this task's answer.
    fn check_can_predict(&self) -> Result<()> {
        Ok(())
    }
}

/// Turns a batch of a model's outputs into what users want to know, such as each example's class.
pub(crate) trait Decoder: Send + Sync {
    /// The columns to add to `outputs`, each with a row for each example.
    fn decode(&self, outputs: &[NamedTensor]) -> Result<Vec<NamedTensor>>;
}

/// Why a task was chosen, as a clause that can follow "since".
pub(crate) type Reason = &'static str;

/// A task that was chosen for the user.
pub(crate) struct Choice {
    pub task: &'static dyn Task,
    pub reason: Reason,
}

/// What the defaults of a run depend on.
pub(crate) struct RunSize {
    /// The number of values in the model's trainable parameters.
    pub parameter_count: usize,
    pub batches_per_epoch: usize,
    pub uses_lora: bool,
}

pub(crate) struct Defaults {
    pub epochs: usize,
    pub lr: f64,
    /// The rate of a new head, if it should learn faster than the rest.
    pub new_head_lr: Option<f64>,
}

impl Defaults {
    /// Weights that start from nothing need many fast steps. Pretrained ones need a few gentle ones.
    fn for_size(run: &RunSize) -> Self {
        const FEWEST_EPOCHS: usize = 3;
        const SMALL_MODEL_STEPS: usize = 1000;
        const FRESH_RATE: f64 = 1e-3;
        const GENTLE_RATE: f64 = 5e-5;

        if run.parameter_count < SMALL_MODEL {
            let epochs = SMALL_MODEL_STEPS.div_ceil(run.batches_per_epoch).max(FEWEST_EPOCHS);
            Self { epochs, lr: FRESH_RATE, new_head_lr: None }
        } else if run.uses_lora {
            Self { epochs: FEWEST_EPOCHS, lr: FRESH_RATE, new_head_lr: None }
        } else {
            Self { epochs: FEWEST_EPOCHS, lr: GENTLE_RATE, new_head_lr: Some(FRESH_RATE) }
        }
    }
}

/// The task that `loss` trains. Any loss that no other task has is scored as a regression is.
pub(crate) fn with_loss(loss: &LossKind) -> &'static dyn Task {
    TASKS.iter().copied().find(|task| task.has_loss(loss)).unwrap_or(&regression::Regression)
}

/// The task that `--task` calls `name`.
pub(crate) fn named(name: &str) -> Result<&'static dyn Task> {
    if let Some(&task) = TASKS.iter().find(|task| task.name() == name) {
        return Ok(task);
    }
    let names: Vec<_> = TASKS.iter().map(|task| task.name()).collect();
    bail!(Options, "there is no task '{name}'; expected one of {}", names.join(", "))
}

/// The task that the data is for even if the model was trained on another, if there is one.
pub(crate) fn claiming_outright(source: &Source<'_>, model: &Model) -> Result<Option<Choice>> {
    for &task in TASKS {
        if let Some(reason) = task.claims_outright(source, model)? {
            return Ok(Some(Choice { task, reason }));
        }
    }
    Ok(None)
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

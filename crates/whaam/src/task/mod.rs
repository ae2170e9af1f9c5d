//! Tasks: what a user is teaching a model, such as to tell classes apart or to continue a text.
//!
//! A [`Task`] decides all that differs from one such job to the next: how examples are encoded,
//! which head and loss they need, how the result is scored, the defaults of a run, and what a
//! prediction means. The jobs in [`job`] and the trainer ask it, and know no task by name.
//!
//! To add a task, implement the trait in a new file and put it in [`TASKS`]. One that learns
//! from plain labels with a built-in loss is known by that loss, and needs only a few methods. Any
//! other lists its [`loss_names`](Task::loss_names) and sets itself up in [`prepare`](Task::prepare).
//!
//! A task has no state. What a run decides goes into the model's metadata, where it is found again when
//! validation data is read, and by later jobs on the export.

pub(crate) mod answer;
pub(crate) mod choice;
pub(crate) mod classes;
mod classification;
mod defaults;
#[cfg(feature = "text")]
mod embedding;
pub(crate) mod figures;
pub(crate) mod job;
pub(crate) mod judge;
pub(crate) mod language_model;
mod multi_label;
pub(crate) mod multi_output;
#[cfg(feature = "images")]
mod pictures;
mod preference;
mod regression;
pub(crate) mod scores;
#[cfg(feature = "text")]
mod seq2seq;
#[cfg(feature = "audio")]
mod speech;
#[cfg(feature = "text")]
mod token_classification;
#[cfg(feature = "text")]
mod writing;

use whaam_data::Order;
use whaam_ir::{Program, bail};
use whaam_train::{LabelKind, LossKind};

use crate::data::examples::Examples;
use crate::data::labels::LabelSummary;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::model::classes::ProblemType;
pub(crate) use crate::model::output::Output;
use crate::task::answer::Answerer;
use crate::task::classes::{ClassDecoder, Exclusivity};
pub(crate) use crate::task::defaults::{Defaults, RunSize};
use crate::task::defaults::{FEWEST_EPOCHS, SMALL_MODEL};
use crate::task::figures::CountsByClass;
use crate::task::judge::{Judge, Trial};
use crate::task::scores::{Outcome, Tally};
use crate::tensor::NamedTensor;
use crate::{Head, JobOptions, Loss, Model, Options, Result, Scores};

/// Every task. Where several would suit a data set, the first is taken.
const TASKS: &[&dyn Task] = &[
    &preference::Preference,
    &language_model::LanguageModel,
    &multi_label::MultiLabel,
    &classification::Classification,
    &regression::Regression,
    #[cfg(feature = "text")]
    &embedding::Embedding,
    #[cfg(feature = "text")]
    &token_classification::TokenClassification,
    #[cfg(feature = "text")]
    &seq2seq::Seq2Seq,
    #[cfg(feature = "audio")]
    &speech::Speech,
    #[cfg(feature = "images")]
    &pictures::Segmentation,
    #[cfg(feature = "images")]
    &pictures::ImageToImage,
    #[cfg(feature = "images")]
    &pictures::Detection,
    &multi_output::MultiOutput,
];

/// One kind of job. The provided methods suit a task whose examples have plain labels.
pub(crate) trait Task: Sync {
    /// What `--task` calls it.
    fn name(&self) -> &'static str;

    /// The built-in loss to train with, unless the user names another or the task prepares one.
    fn default_loss(&self) -> LossKind {
        LossKind::Sum
    }

    /// Whether a run with `loss` is a run of this task, unless another is named, claimed or recorded.
    fn has_loss(&self, _loss: &LossKind) -> bool {
        false
    }

    /// What `--loss` may say, for a task that [prepares](Self::prepare) its loss. It has at least one.
    fn loss_names(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether `--head` may be given.
    fn takes_head(&self) -> bool {
        !matches!(self.default_loss().labels(), LabelKind::None | LabelKind::Tokens)
    }

    /// Whether `--pool` may be given without `--head`.
    fn takes_pool(&self) -> bool {
        false
    }

    /// The model and the loss for a job that trains or evaluates, before anything is imported.
    fn prepare(&self, _request: &Request<'_>) -> Result<Option<Prepared>> {
        Ok(None)
    }

    /// Whether an export records the task and its loss.
    fn is_recorded(&self) -> bool {
        true
    }

    /// What an export records for a run with `loss`. Later jobs on it start from that.
    fn recorded_loss(&self, loss: &LossKind) -> LossKind {
        loss.clone()
    }

    /// Why the data is for this task, whatever loss the model was trained with.
    fn claims_outright(&self, _source: &Source<'_>, _model: &Model) -> Result<Option<Reason>> {
        Ok(None)
    }

    /// Whether it may claim data outright where `--output` names this tensor.
    fn claims_output(&self, _name: &str) -> bool {
        true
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

    /// The number of examples in a batch, unless the user says.
    fn batch_size(&self, examples: &Examples) -> usize {
        examples.default_batch_size()
    }

    /// The batches of one pass from number `first` on, unless they are those of `order`. A whole pass
    /// must have as many as `order` would give, and none may be empty.
    fn batch_order(
        &self,
        _examples: &Examples,
        _order: Order,
        _first: usize,
    ) -> Result<Option<BatchOrder>> {
        Ok(None)
    }

    /// What computes the metrics, unless they are the [`scores`](Self::scores) of a confusion matrix.
    fn judge<'a>(&self, _trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        Ok(None)
    }

    /// The cell of the confusion matrix that counts `outcome`.
    fn counted_as(&self, outcome: Outcome) -> Outcome {
        outcome
    }

    /// The metrics of an evaluation, starting with the loss.
    fn scores(&self, tally: &Tally) -> Scores {
        Scores::of_loss(tally.loss.mean())
    }

    /// What the figures for each class are computed from, if the task has any.
    fn classes(&self, _tally: &Tally) -> CountsByClass {
        CountsByClass::new()
    }

    /// Why the data is for this task, in a prediction by a model that records none.
    fn claims_to_answer(&self, _source: &Source<'_>, _model: &Model) -> Result<Option<Reason>> {
        Ok(None)
    }

    /// Reads the examples for `inputs` without any targets, to compute the model's outputs.
    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        source.encode(inputs, Targets::None)
    }

    /// What makes the predictions, unless they are rows of the outputs and of a [`Decoder`]'s columns.
    fn answerer(
        &self,
        _model: &Model,
        _source: Source<'_>,
        _job: &JobOptions,
    ) -> Result<Option<Box<dyn Answerer>>> {
        Ok(None)
    }

    /// Whether each answer is a file, so that `--out` is a folder.
    fn answers_in_files(&self) -> bool {
        false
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

impl dyn Task {
    /// Whether it sets itself up, in place of being known by a built-in loss on plain labels.
    pub fn prepares(&self) -> bool {
        !self.loss_names().is_empty()
    }
}

/// What a task is asked to prepare for.
pub(crate) struct Request<'a> {
    pub model: &'a Model,
    pub source: &'a Source<'a>,
    pub job: &'a JobOptions,
    /// The trainer's options.
    pub options: &'a Options,
    /// Whether the job trains. One that evaluates must judge the model as it is.
    pub trains: bool,
}

/// What a task has prepared.
pub(crate) struct Prepared {
    /// The model that will be exported, with any new head.
    pub model: Model,
    /// The tensor that is judged. A trainer gives it, unless `options` ask for other outputs.
    pub output: String,
    /// Its nodes go into a working copy of the model, and are never exported.
    pub loss: Loss,
    pub options: Options,
}

/// The positions of the examples in each batch.
pub(crate) type BatchOrder = Box<dyn Iterator<Item = Vec<usize>> + Send>;

/// Turns a batch of a model's outputs into what users want to know, such as each example's class.
pub(crate) trait Decoder: Send + Sync {
    /// The columns to add to `outputs`, each with a row for each example.
    fn decode(&self, outputs: &[NamedTensor]) -> Result<Vec<NamedTensor>>;
}

/// Why a task was chosen, as a clause that can follow "since".
pub(crate) type Reason = &'static str;

/// The task that `loss` trains. Any loss that no other task has is scored as a regression is.
pub(crate) fn with_loss(loss: &LossKind) -> &'static dyn Task {
    TASKS.iter().copied().find(|task| task.has_loss(loss)).unwrap_or(&regression::Regression)
}

/// The task that `--task` calls `name`.
pub(crate) fn named(name: &str) -> Result<&'static dyn Task> {
    if let Some(&task) = TASKS.iter().find(|task| task.name() == name) {
        return Ok(task);
    }
    bail!(Options, "there is no task '{name}'; expected one of {}", names().join(", "))
}

pub(crate) fn names() -> Vec<&'static str> {
    TASKS.iter().map(|task| task.name()).collect()
}

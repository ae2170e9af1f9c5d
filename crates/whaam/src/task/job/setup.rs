//! What `train` and `evaluate` start from: a model, its examples, and the task and loss for both.
//!
//! A task that is named, claims the data or was recorded may prepare all of that itself. Otherwise the
//! loss is the one that the user names, or else the one that the model was trained with. Failing
//! both, the tasks are asked which of them the data is for.

use whaam_edit::{Ending, Tail};
use whaam_ir::ensure;
use whaam_train::{LabelKind, LossKind};

use crate::data::examples::Examples;
use crate::data::labels::{LABELS, LabelSummary};
use crate::data::source::{ModelInputs, Source, Targets};
use crate::model::batch::lifts_batch;
use crate::model::head::Backbone;
use crate::model::metadata::Key;
use crate::model::output::{DefaultOutput, RecordedLoss};
use crate::session::default_inputs::DefaultInputs;
use crate::task::choice::{self, Choice};
use crate::task::job::event::Listener;
use crate::task::{self, Output, Prepared, Request, Task, multi_output};
use crate::trainer::distributed::Ranks;
use crate::trainer::setup::TrainingImport;
use crate::{Data, Head, JobOptions, Loss, Model, Optimizer, Options, Result, Trainer};

/// The output of a new head.
const HEAD_OUTPUT: &str = "logits";

pub(super) struct Setup {
    pub import: TrainingImport,
    /// The trainer's options that it was imported with.
    pub options: Options,
    pub examples: Examples,
    pub output: Output,
    pub task: &'static dyn Task,
    pub loss: Loss,
    /// A hash of the weights of the teacher, if the run has one.
    pub teacher: Option<String>,
}

/// Whether a job changes the model.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Training,
    Evaluation,
}

impl Setup {
    pub fn new(
        model: &Model,
        data: &Data,
        job: &JobOptions,
        mut options: Options,
        purpose: Purpose,
    ) -> Result<Self> {
        let source = Source::open(data)?;
        let named = job.named_task()?;
        multi_output::check_task(named, &source, model, job)?;
        let claim =
            if named.is_none() { choice::before_import(&source, model, job)? } else { None };
        let trains = purpose == Purpose::Training;
        let task = named.or(claim.as_ref().map(|claim| claim.task));
        job.check_pool(task)?;
        if let Some(task) = task {
            if let Some(claim) = &claim
                && task.prepares()
            {
                announce_task(claim, &job.listener);
            }
            let request = Request { model, source: &source, job, options: &options, trains };
            if let Some(prepared) = task.prepare(&request)? {
                return Self::prepared_by(task, prepared, source, job);
            }
        }
        options.lifts_batch = lifts_batch(model, job, false)?;
        match job.new_head() {
            Some(head) if trains => Self::with_head(model, head, source, job, options),
            _ => Self::on_output(model, claim, source, job, options),
        }
    }

    fn prepared_by(
        task: &'static dyn Task,
        prepared: Prepared,
        source: Source<'_>,
        job: &JobOptions,
    ) -> Result<Self> {
        let Prepared { model, output, loss, mut options } = prepared;
        options.lifts_batch = lifts_batch(&model, job, true)?;
        let outputs = options.outputs.get_or_insert_default();
        if outputs.first() != Some(&output) {
            outputs.retain(|name| *name != output);
            outputs.insert(0, output.clone());
        }
        let import = TrainingImport::new(&model, &loss, &options)?;
        let output = import.first_output(&output);

        let defaults = import.default_inputs(&options)?;
        let inputs = ModelInputs { model: &model, ports: import.inputs(), defaults: &defaults };
        let mut examples = task.encode(source, &inputs, LABELS)?;
        report_reading(&mut examples, &job.listener);
        Ok(Self { import, options, examples, output, task, loss, teacher: None })
    }

    /// For a built-in loss on the model's own output.
    fn on_output(
        model: &Model,
        claim: Option<Choice>,
        source: Source<'_>,
        job: &JobOptions,
        options: Options,
    ) -> Result<Self> {
        let name = choose_output(model, job)?;
        let known_loss = known_loss(model, &name, claim, job)?;

        // Until the data has settled the loss, the output's sum stands in for it.
        let options = options.outputs([&name]);
        let first_loss = Loss::new(&name, known_loss.clone().unwrap_or(LossKind::Sum));
        let mut import = TrainingImport::new(model, &first_loss, &options)?;
        let output = import.first_output(&name);

        let defaults = import.default_inputs(&options)?;
        let inputs = ModelInputs { model, ports: import.inputs(), defaults: &defaults };
        let mut claim = None;
        if known_loss.is_none() {
            claim = choice::claiming(&source, model, &output)?;
        }
        let known_task = known_loss.as_ref().map(task::with_loss);
        let mut examples = match known_task.or(claim.as_ref().map(|claim| claim.task)) {
            Some(task) => task.encode(source, &inputs, LABELS)?,
            None => source.encode(&inputs, Targets::Labels { input: LABELS })?,
        };
        report_reading(&mut examples, &job.listener);

        let mut loss_kind = match (known_loss, claim) {
            (Some(loss), _) => loss,
            (None, Some(claim)) => announce(claim, &job.listener),
            (None, None) => announce(task_for_labels(&examples, &output)?, &job.listener),
        };
        let task = task::with_loss(&loss_kind);
        task.adapt(&mut loss_kind, &mut examples, &output)?;
        let loss = Loss::new(&name, loss_kind.clone());
        if loss_kind != first_loss.0.kind {
            import.set_loss(&loss, &options)?;
        }
        let takes_logits = loss_kind.classifies() || loss_kind.applies_softmax();
        if takes_logits && output.ending != Ending::Logits {
            let ending = output.ending.describe();
            examples
                .notes
                .push(format!("'{name}' holds {ending}, and the loss takes them as such"));
        } else if takes_logits && whaam_edit::Tail::read(&model.document, &name).is_doubtful {
            examples.warnings.push(format!(
                "'{name}' is a formula on a softmax or a sigmoid, but the loss takes it as logits and \
                 applies another; --output can name the tensor before the formula"
            ));
        }
        report_reading(&mut examples, &job.listener);
        Ok(Self { import, options, examples, output, task, loss, teacher: None })
    }

    /// For a new `head`, which gets the classes or the width that the data's labels have.
    fn with_head(
        model: &Model,
        head: Head,
        source: Source<'_>,
        job: &JobOptions,
        options: Options,
    ) -> Result<Self> {
        let backbone = Backbone::new(model, &head)?;
        for note in backbone.notes(job.pool) {
            job.listener.note(note);
        }
        job.listener.warn(backbone.warning());
        let defaults = DefaultInputs::new(&backbone.inputs, &options.fixed)?;
        // This has none of the old head's nodes, whose class names must not apply to the new labels.
        let without_classes = backbone.with_head(&head)?;
        let inputs =
            ModelInputs { model: &without_classes, ports: &backbone.inputs, defaults: &defaults };
        let mut examples = source.encode(&inputs, Targets::Labels { input: LABELS })?;
        report_reading(&mut examples, &job.listener);

        let labels = LabelSummary::of(&examples)?;
        let loss_kind = match (job.loss_kind()?, job.named_task()?) {
            (Some(loss), _) => loss,
            (None, Some(task)) => task.default_loss(),
            (None, None) => announce(choice::fitting(&examples, &labels, None)?, &job.listener),
        };
        let task = task::with_loss(&loss_kind);
        let head = task.head(head, &mut examples, &labels)?;
        report_reading(&mut examples, &job.listener);

        let options = options.outputs([HEAD_OUTPUT]);
        let loss = Loss::new(HEAD_OUTPUT, loss_kind);
        let import = TrainingImport::new(&backbone.with_head(&head)?, &loss, &options)?;
        let output = import.first_output(HEAD_OUTPUT);
        Ok(Self { import, options, examples, output, task, loss, teacher: None })
    }

    pub fn compile(
        self,
        ranks: Ranks,
        optimizer: &Optimizer,
        options: &Options,
    ) -> Result<Trainer> {
        let mut trainer = self.import.compile(ranks, optimizer, options)?;
        trainer.set_task(self.task);
        Ok(trainer)
    }

    /// The size that the user names, or else the task's.
    pub fn batch_size(&self, job: &JobOptions) -> usize {
        job.batch_size.unwrap_or_else(|| self.task.batch_size(&self.examples))
    }

    /// The model that will be exported.
    pub fn model(&self) -> &Model {
        &self.import.repaired.model
    }

    /// Records in that model how it is fed, and which task and loss it has.
    pub fn describe_in_model(&mut self) -> Result<()> {
        let model = &mut self.import.repaired.model;
        model.forget(Key::Pairs);
        self.examples.describe_in(model)?;
        if !self.task.is_recorded() {
            return Ok(());
        }
        let loss = self.task.recorded_loss(&self.loss.0.kind);
        let task = if loss == self.loss.0.kind { self.task } else { task::with_loss(&loss) };
        model.record(Key::Task, &task.name());
        model.record(Key::Loss, &[loss.name(), &self.output.name]);
        Ok(())
    }

    /// The number of scores that the loss picks among, if the model fixes it.
    pub fn class_count(&self) -> Option<usize> {
        let shape = &self.output.ty.shape;
        match self.loss.0.kind.labels() {
            LabelKind::Classes { axis: axis @ 0.. } => shape.get(axis as usize)?.size(),
            // Each of several names answers its own question, with one of two words.
            LabelKind::Probabilities if self.has_several_labels() => Some(2),
            _ => self.output.row_length().or_else(|| shape.last()?.size()),
        }
    }

    fn has_several_labels(&self) -> bool {
        let labels = self.examples.labels.as_ref();
        labels.is_some_and(|labels| labels.shape().iter().skip(1).any(|&len| len > 1))
    }

    /// A checkpoint stores this text.
    pub fn describe_loss(&self) -> Result<String> {
        if multi_output::is(self.task) {
            return multi_output::describe_losses(self.model());
        }
        Ok(format!("{} on '{}'", self.loss.0.kind.name(), self.output.name))
    }
}

/// The tensor that the user names, or else the model's default.
pub(crate) fn choose_output(model: &Model, job: &JobOptions) -> Result<String> {
    if let Some(name) = &job.output {
        return Ok(Tail::read(&model.document, name).scores);
    }
    let DefaultOutput { name, reason } = model.default_output()?;
    if let Some(reason) = reason {
        job.listener
            .note(format_args!("Of the model's outputs, '{name}' is judged, since {reason}"));
    }
    Ok(name)
}

/// The loss that the user names, or else that of a task that the data is surely for, or else the one
/// that the model was trained with on `output`.
fn known_loss(
    model: &Model,
    output: &str,
    claim: Option<Choice>,
    job: &JobOptions,
) -> Result<Option<LossKind>> {
    if let Some(named) = job.loss_kind()? {
        return Ok(Some(named));
    }
    let recorded = model.recorded_loss()?.filter(|recorded| recorded.output == output);
    if let Some(task) = job.named_task()? {
        let recorded = recorded.map(|recorded| recorded.kind).filter(|kind| task.has_loss(kind));
        return Ok(Some(recorded.unwrap_or_else(|| task.default_loss())));
    }
    if let Some(claim) = claim {
        return Ok(Some(announce(claim, &job.listener)));
    }
    let Some(RecordedLoss { kind, .. }) = recorded else { return Ok(None) };
    job.listener
        .note(format_args!("The loss is {}, since the model was trained with it", kind.name()));
    Ok(Some(kind))
}

pub(super) fn announce_task(choice: &Choice, listener: &Listener) {
    listener.note(format_args!("The task is {}, since {}", choice.task.name(), choice.reason));
}

/// The loss of a task that was chosen for the user, who is told why.
fn announce(choice: Choice, listener: &Listener) -> LossKind {
    let Choice { task, reason } = choice;
    let loss = task.default_loss();
    listener.note(format_args!(
        "The task is {}. The loss is {}, since {reason}",
        task.name(),
        loss.name()
    ));
    loss
}

fn task_for_labels(examples: &Examples, output: &Output) -> Result<Choice> {
    let labels = LabelSummary::of(examples)?;
    let Output { name, ty, .. } = output;
    let is_one_row_of_classes = output.class_axis() == 1 && output.row_length().is_some();
    let is_sequence = ty.rank() == 3 && ty.shape[1].size() != Some(1) && !is_one_row_of_classes;
    ensure!(
        !is_sequence || labels.per_example() != 1,
        Options,
        "'{name}' is {ty}, but the data has one label for each example; add --head auto"
    );
    choice::fitting(examples, &labels, Some(output))
}

/// Passes on what the reader has decided, and its warnings.
pub(crate) fn report_reading(examples: &mut Examples, listener: &Listener) {
    for note in std::mem::take(&mut examples.notes) {
        listener.note(note);
    }
    listener.warn(std::mem::take(&mut examples.warnings));
}

//! Training, one step at a time.
//!
//! A [`Trainer`] is an engine that runs the compiled step, and three parts around it: [`Feeds`]
//! completes each batch, [`Updates`] decides the rates, and [`Weights`] knows where each parameter
//! lives. [`setup`] makes them, [`steps`] runs them, [`files`] stores them, and [`fit`] drives them over a
//! data set.

pub(crate) mod checkpoint;
mod choice;
pub(crate) mod clock;
pub(crate) mod distributed;
pub(crate) mod divergence;
mod feeds;
mod files;
pub(crate) mod fit;
pub(crate) mod loss;
pub(crate) mod optim;
mod parts;
mod peft;
mod quantized;
pub(crate) mod selection;
pub(crate) mod setup;
mod steps;
pub(crate) mod training_model;
mod untrainable;
mod updates;
mod weights;

use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, PoisonError};

use whaam_compile::PlanInfo;
use whaam_runtime::Engine;
use whaam_train::{EntryPoint, LossKind};

use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::task::Task;
use crate::task::scores::Tally;
use crate::tensor::by_name;
use crate::trainer::choice::OtherChoice;
use crate::trainer::distributed::Ranks;
use crate::trainer::feeds::Feeds;
use crate::trainer::fit::batches::Batches;
use crate::trainer::steps::StepInRun;
use crate::trainer::updates::Updates;
use crate::trainer::weights::Weights;
use crate::{
    DType, Data, Epoch, Feed, Fit, FitLoop, Loss, Metrics, Model, Optimizer, Options, Plan,
    Progress, Result, Scores, Tensors,
};

/// A model compiled for training, with its current weights and its optimiser's state.
///
/// A batch holds the model's inputs and the loss's labels. A decoder's cache and positions may be
/// left out. A step that fails changes nothing.
pub struct Trainer {
    engine: Box<dyn Engine>,
    feeds: Feeds,
    updates: Updates,
    weights: Weights,
    ranks: Ranks,
    about: About,
    /// Whether a checkpoint was loaded since the last step, so that `fit` may go on from it.
    is_resuming: bool,
    warnings: Vec<String>,
    /// It has a lock because evaluating adds to it, and does not borrow the trainer mutably.
    reading: Mutex<Reading>,
}

/// What the user has yet to be told about how data sets were read.
#[derive(Default)]
struct Reading {
    notes: Vec<String>,
    warnings: Vec<String>,
}

/// What a trainer was made from. None of it changes.
struct About {
    loss: LossKind,
    /// The task whose scores an evaluation gives.
    task: &'static dyn Task,
    /// The task whose examples are read for `fit`. A custom loss has that of its labelled part.
    data_task: &'static dyn Task,
    /// The tensors that [`Trainer::run`] returns.
    outputs: Vec<String>,
    /// See [`Store::op_counts`].
    op_counts: String,
    repairs: Vec<String>,
    /// It is set if no gradient reaches a weight, as in a trainer that only evaluates.
    why_nothing_trains: Option<String>,
    other_choice: Option<OtherChoice>,
    #[cfg_attr(not(feature = "text"), expect(dead_code))]
    inference_options: Options,
    /// It is set if an adapter is on a layer that merges queries, keys and values.
    split_choice: Option<OtherChoice>,
}

impl Trainer {
    /// Compiles `model` with the default options.
    pub fn new(
        model: &Model,
        loss: impl Into<Loss>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Self> {
        Self::with_options(model, loss, optimizer, &Options::new())
    }

    /// Compiles `model`.
    pub fn with_options(
        model: &Model,
        loss: impl Into<Loss>,
        optimizer: impl Into<Optimizer>,
        options: &Options,
    ) -> Result<Self> {
        setup::trainer(model, &loss.into(), &optimizer.into(), options)
    }

    /// Updates the weights once, or accumulates towards that, and returns the loss from before.
    pub fn step(&mut self, batch: &Feed<'_>) -> Result<Metrics> {
        let loss = self.take_step(batch, StepInRun::default());
        let loss = loss.map_err(|error| self.with_limit_for(error, self.step_entries(), batch))?;
        Ok(Scores::of_loss(loss.mean()).to_metrics())
    }

    /// The loss and the other metrics, without an update, dropout or the statistics of the batch.
    pub fn evaluate(&self, batch: &Feed<'_>) -> Result<Metrics> {
        let mut tally = Tally::default();
        self.add_to_tally(batch, &mut tally)?;
        Ok(self.task().scores(&tally).to_metrics())
    }

    /// Like [`evaluate`](Self::evaluate), over a whole data set in batches of `batch_size`. The
    /// default is 32, or the size that the model fixes.
    pub fn evaluate_data(&self, data: &Data, batch_size: Option<usize>) -> Result<Scores> {
        let mut examples = self.read_examples(data)?;
        self.keep_messages(&mut examples);
        let batch_size = batch_size.unwrap_or_else(|| self.task().batch_size(&examples));
        Ok(Batches::new(self, examples, batch_size)?.evaluate(self)?.scores)
    }

    /// Trains on `data`, and returns the history. Class names, columns and preprocessing go into
    /// the export.
    pub fn fit(&mut self, data: &Data, options: &Fit) -> Result<Vec<Epoch>> {
        self.fit_with(data, options, |_| ControlFlow::Continue(()))
    }

    /// Like [`fit`](Self::fit), and calls `callback` after each step, which may stop the run.
    pub fn fit_with(
        &mut self,
        data: &Data,
        options: &Fit,
        mut callback: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Vec<Epoch>> {
        let mut fit_loop = FitLoop::new(self, data, options)?;
        while let Some(progress) = fit_loop.step(self)? {
            if callback(&progress).is_break() {
                break;
            }
        }
        Ok(fit_loop.finish(self)?.iter().map(Epoch::new).collect())
    }

    /// The model's outputs with the current weights. Labels are allowed and ignored.
    pub fn run(&self, inputs: &Feed<'_>) -> Result<Tensors> {
        let names = &self.about.outputs;
        let mut outputs = self.call(EntryPoint::Run, inputs)?;
        // A half-precision model is computed in f32.
        for (name, output) in names.iter().zip(&mut outputs) {
            let declared = self.weights.model.document.declared(name);
            if let Some(dtype @ (DType::F16 | DType::BF16)) = declared.and_then(|info| info.dtype) {
                *output = output.view().cast(dtype)?;
            }
        }
        Ok(by_name(names, outputs))
    }

    /// The gradient of the loss for each parameter that affects it, without an update.
    pub fn gradients(&self, batch: &Feed<'_>) -> Result<Tensors> {
        let state = &self.engine.program().state;
        let names = self.weights.trained_slots.iter().map(|&slot| &state[slot].port.name);
        Ok(by_name(names, self.call(EntryPoint::Gradients, batch)?))
    }

    /// Describes what [`step`](Self::step) would do, without running it.
    pub fn plan(&self, batch: &Feed<'_>) -> Result<Plan> {
        self.plan_step(batch)
            .map(Plan::new)
            .map_err(|error| self.with_limit_for(error, self.step_entries(), batch))
    }

    /// Updates the weights once at the unscheduled rate, and describes that with each kernel's time.
    #[doc(hidden)]
    pub fn profile(&mut self, batch: &Feed<'_>) -> Result<Plan> {
        let entry = EntryPoint::Step;
        let mut profile = PlanInfo::default();
        self.run_step(entry, batch, 1.0, Some(&mut profile))
            .map_err(|error| self.with_limit_for(error, &[entry], batch))?;
        self.updates.count_step(true);
        Ok(Plan::new(profile))
    }

    /// The learning rate, before any schedule scales it.
    pub fn lr(&self) -> f64 {
        self.updates.clock.lr
    }

    /// Sets the learning rate of the steps that follow. The groups' rates keep their ratio to it.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        self.updates.set_lr(lr)
    }

    /// This process's position among those that train together, from 0.
    pub fn rank(&self) -> usize {
        self.ranks.rank()
    }

    /// A line for each repair that was made to the model.
    pub fn repairs(&self) -> &[String] {
        &self.about.repairs
    }

    /// Takes what the user should know since the last call: parameters that no gradient reaches, and
    /// texts that were truncated.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let mut warnings = std::mem::take(&mut self.warnings);
        warnings.append(&mut self.reading().warnings);
        warnings
    }

    /// Takes the choices that were made in reading data sets since the last call, such as which
    /// columns feed the model and how the classes are numbered.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.reading().notes)
    }

    /// The current value of each trainable parameter. Those of half precision are f32, and so are the
    /// float copies of quantised ones.
    pub fn weights(&self) -> Result<Tensors> {
        self.weights.read_trainable(self.engine.as_ref())
    }

    /// Like [`weights`](Self::weights), with BatchNorm's running statistics and any other variables of
    /// the model. [`set_weights`](Self::set_weights) takes those too.
    pub fn weights_with_buffers(&self) -> Result<Tensors> {
        let mut values = self.weights.read_buffers(self.engine.as_ref())?;
        values.extend(self.weights()?);
        Ok(values)
    }

    /// Overwrites the named parameters, and leaves the optimiser's state as it is.
    pub fn set_weights(&mut self, weights: &Feed<'_>) -> Result<()> {
        self.weights.write(self.engine.as_mut(), weights)
    }
}

/// What the methods above, the fit loop and the jobs are built from.
impl Trainer {
    pub(crate) fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    /// The model that will be exported, whose metadata says how it is fed.
    pub(crate) fn model(&self) -> &Model {
        &self.weights.model
    }

    #[cfg(feature = "text")]
    pub(crate) fn inference_options(&self) -> Options {
        self.about.inference_options.clone()
    }

    pub(crate) fn trained_count(&self) -> usize {
        self.weights.trained_count(self.engine.as_ref())
    }

    /// Whether its predictions are classes, which a confusion matrix can show.
    fn classifies(&self) -> bool {
        self.about.loss.classifies()
    }

    #[cfg(feature = "report")]
    pub(crate) fn label_kind(&self) -> whaam_train::LabelKind {
        self.about.loss.labels()
    }

    /// Whether its loss compares the model with a reference.
    pub(crate) fn needs_reference(&self) -> bool {
        self.about.loss == LossKind::Dpo
    }

    /// Whether the run that a checkpoint has just restored recorded the setting of this name.
    pub(crate) fn resumes_with_setting(&self, name: &str) -> bool {
        let position = self.updates.clock.position.as_ref();
        position.is_some_and(|position| position.settings.contains_key(name))
    }

    /// Records in the model how `examples` feed it, so that other data is read in the same way.
    pub(crate) fn record_data(&mut self, examples: &Examples) -> Result<()> {
        examples.describe_in(&mut self.weights.model)
    }

    /// Encodes `data` for the inputs and the labels that the loss needs.
    pub(crate) fn read_examples(&self, data: &Data) -> Result<Examples> {
        let Feeds { inputs, defaults, labels, .. } = &self.feeds;
        let inputs = ModelInputs { model: self.model(), ports: inputs, defaults };
        let source = Source::open(data)?;
        match labels {
            Some(labels) => self.about.data_task.encode(source, &inputs, &labels.port.name),
            None if !self.task().prepares() => source.encode(&inputs, Targets::None),
            None => self.task().encode(source, &inputs, LABELS),
        }
    }

    /// Moves the notes and warnings of `examples` to those that wait to be taken. Each waits once.
    fn keep_messages(&self, examples: &mut Examples) {
        let Reading { notes, warnings } = &mut *self.reading();
        for (kept, new) in [(notes, &mut examples.notes), (warnings, &mut examples.warnings)] {
            for message in new.drain(..) {
                if !kept.contains(&message) {
                    kept.push(message);
                }
            }
        }
    }

    fn reading(&self) -> MutexGuard<'_, Reading> {
        self.reading.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The task whose scores an evaluation gives.
    pub(crate) fn task(&self) -> &'static dyn Task {
        self.about.task
    }

    /// Makes it read data and score it as `task` does, in place of the task that its loss implies.
    pub(crate) fn set_task(&mut self, task: &'static dyn Task) {
        self.about.task = task;
        self.about.data_task = task;
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("loss", &self.about.loss)
            .field("optimizer", &self.updates.groups())
            .finish_non_exhaustive()
    }
}

//! The options of whole jobs, which every front fills in.
//!
//! A new option is a field and a builder here, its use, and a flag of the command. Python's keywords
//! follow from the command's flags, and arrive as JSON under the field's name.

mod augment;
mod by_output;
mod meaning;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use whaam_train::LossKind;

pub use self::augment::Augment;
use self::by_output::ByOutput;
use crate::options::json;
use crate::task::job::event::Listener;
use crate::task::job::teacher::Teacher;
use crate::task::{self, choice};
use crate::trainer::fit::Validation;
use crate::{Data, Event, Model, Options, Pool, Result};

/// The options of [`train`](crate::train), [`evaluate`](crate::evaluate) and
/// [`predict`](crate::predict). They are those of the command.
///
/// Each job ignores the options that it has no use for, so one value can serve them all. What is not
/// set follows from the model and the data. How to read the data is set on the [`Data`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[must_use]
pub struct JobOptions {
    pub(crate) batch_size: Option<usize>,
    pub(crate) output: Option<String>,
    task: Option<String>,
    loss: Option<String>,
    #[serde(skip)]
    pub(crate) by_output: ByOutput,
    pub(crate) out: Option<PathBuf>,
    #[serde(deserialize_with = "validation_share")]
    pub(crate) validation: Option<Validation>,
    pub(crate) epochs: Option<usize>,
    pub(crate) max_steps: Option<usize>,
    pub(crate) weight_decay: Option<f64>,
    class_weight: Option<String>,
    pub(crate) sample_weight: Option<String>,
    pub(crate) best: Option<String>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) optimizer: Option<String>,
    pub(crate) schedule: Option<String>,
    pub(crate) warmup: Option<u64>,
    pub(crate) lr: Option<f64>,
    #[serde(deserialize_with = "augment::from_names")]
    pub(crate) augment: Vec<Augment>,
    pub(crate) patience: Option<usize>,
    pub(crate) report: Option<PathBuf>,
    pub(crate) teacher: Option<Teacher>,
    lora: Option<usize>,
    lora_alpha: Option<f64>,
    pub(crate) adapter_out: Option<PathBuf>,
    #[serde(deserialize_with = "json::one_or_many")]
    lora_targets: Vec<String>,
    pub(crate) head: Option<String>,
    #[serde(deserialize_with = "json::some_by_name")]
    pub(crate) pool: Option<Pool>,
    pub(crate) checkpoint: Option<PathBuf>,
    pub(crate) checkpoint_every: Option<usize>,
    pub(crate) resume: bool,
    pub(crate) training: bool,
    pub(crate) length: Option<usize>,
    #[serde(flatten, deserialize_with = "json::from_other_keys")]
    pub(crate) options: Options,
    #[serde(skip)]
    pub(crate) listener: Listener,
}

impl JobOptions {
    /// Leaves everything to the job.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a JSON object such as `{"epochs": 3, "validation": 0.1, "threads": 2}`. Its keys are the
    /// names of these builders and those of [`Options::from_json`]. `validation` is a share, and
    /// `output`, `loss` and `loss_weight` may be lists of what the command takes, such as `"price=l1"`.
    pub fn from_json(text: &str) -> Result<Self> {
        let mut object = json::object(text)?;
        let lists = by_output::Lists::take_from(&mut object)?;
        lists.apply(json::read(object)?)
    }

    /// Changes the options that a [`Trainer`](crate::Trainer) or a [`Session`](crate::Session) takes
    /// too, as in `.options(|options| options.threads(2))`. The job sets their outputs and schedule.
    pub fn options(self, change: impl FnOnce(Options) -> Options) -> Self {
        Self { options: change(self.options), ..self }
    }

    /// Calls `callback` with each note, warning, step and epoch. If it breaks at anything but a note
    /// or a warning, training fails with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted),
    /// after saving a checkpoint of any steps that it has taken.
    pub fn on_event(
        self,
        callback: impl Fn(Event<'_>) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self { listener: Listener(Some(Arc::new(callback))), ..self }
    }

    /// The number of examples in a batch. The default is 32, or the size that the model fixes.
    pub fn batch_size(self, examples: usize) -> Self {
        Self { batch_size: Some(examples), ..self }
    }

    /// The tensor that the loss is taken on. The default is the only output, or `logits`.
    pub fn output(self, name: impl Into<String>) -> Self {
        Self { output: Some(name.into()), ..self }
    }

    /// Trains several outputs, each with a loss of its own. One may be given as `OUTPUT=TENSOR`, to take
    /// its loss on that tensor. [`Data::label`] names an output's labels as `OUTPUT=COLUMN`.
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut names: Vec<String> = names.into_iter().map(Into::into).collect();
        self.output = if names.len() == 1 { names.pop() } else { None };
        self.by_output.outputs = names;
        self
    }

    /// What the model is taught, such as `classification`, `regression` or `language-model`. The
    /// names are those of `--task`. By default it follows from the model and the data.
    pub fn task(self, name: impl Into<String>) -> Self {
        Self { task: Some(name.into()), ..self }
    }

    /// A name that `--loss` takes, such as `cross-entropy` or `mse`. The default is the loss that the
    /// model was trained with, or else the one that the labels call for. `OUTPUT=NAME` sets the loss of
    /// one of several outputs.
    pub fn loss(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        match name.rsplit_once('=') {
            Some((output, loss)) => _ = self.by_output.losses.insert(output.into(), loss.into()),
            None => self.loss = Some(name),
        }
        self
    }

    /// What the loss of one of several outputs is multiplied by in their sum. The default is 1.
    pub fn loss_weight(mut self, output: impl Into<String>, weight: f64) -> Self {
        self.by_output.weights.insert(output.into(), weight);
        self
    }

    /// With `balanced`, each class counts the same in training, however few examples it has.
    pub fn class_weight(self, name: impl Into<String>) -> Self {
        Self { class_weight: Some(name.into()), ..self }
    }

    /// The column or array that says how much each example counts in training.
    pub fn sample_weight(self, name: impl Into<String>) -> Self {
        Self { sample_weight: Some(name.into()), ..self }
    }

    /// Where `train` writes the model, which it needs, or where `predict` writes what `whaam run` would.
    pub fn out(self, path: impl AsRef<Path>) -> Self {
        Self { out: Some(path.as_ref().into()), ..self }
    }

    /// Data to evaluate on after each epoch.
    pub fn validation(self, data: Data) -> Self {
        Self { validation: Some(Validation::Data(data.into())), ..self }
    }

    /// Holds this share of the data out, to evaluate on after each epoch.
    pub fn validation_share(self, share: f64) -> Self {
        Self { validation: Some(Validation::Share(share)), ..self }
    }

    /// The number of passes over the data. The default is 3, or more if that makes too few steps.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs: Some(epochs), ..self }
    }

    /// Ends the run after this many steps. Unless the epochs are set too, it takes as many as that needs.
    pub fn max_steps(self, steps: usize) -> Self {
        Self { max_steps: Some(steps), ..self }
    }

    /// How strongly weights are drawn towards 0. The default is the optimiser's.
    pub fn weight_decay(self, strength: f64) -> Self {
        Self { weight_decay: Some(strength), ..self }
    }

    /// The name of an optimiser's type in any letter case, such as `sgd`. The default is AdamW.
    pub fn optimizer(self, name: impl Into<String>) -> Self {
        Self { optimizer: Some(name.into()), ..self }
    }

    /// How the rate falls after its warm-up: `linear`, `cosine`, `step` or `constant`. The
    /// default is `linear`, and `step` falls to a tenth after each third of the run.
    pub fn schedule(self, name: impl Into<String>) -> Self {
        Self { schedule: Some(name.into()), ..self }
    }

    /// The number of updates over which the rate rises. The default is a twentieth of the run.
    pub fn warmup(self, updates: u64) -> Self {
        Self { warmup: Some(updates), ..self }
    }

    /// The peak learning rate. The default is 1e-3 for adapters, a new head and a model of under two
    /// million parameters, and else 5e-5.
    pub fn lr(self, lr: f64) -> Self {
        Self { lr: Some(lr), ..self }
    }

    /// Adds a random change to the images that train.
    pub fn augment(mut self, change: Augment) -> Self {
        self.augment.push(change);
        self
    }

    /// Stops after this many epochs without a better validation, and exports the best.
    pub fn patience(self, epochs: usize) -> Self {
        Self { patience: Some(epochs), ..self }
    }

    /// Exports the epoch with the best validation by this metric, such as `f1`. Patience then follows
    /// it too, in place of the loss.
    pub fn best(self, metric: impl Into<String>) -> Self {
        Self { best: Some(metric.into()), ..self }
    }

    /// Logs each step to a `.csv` or `.jsonl` file, or else to a folder of TensorBoard's events.
    pub fn log(self, path: impl AsRef<Path>) -> Self {
        Self { log: Some(path.as_ref().into()), ..self }
    }

    /// Writes an HTML page with the curves, the classes, the worst mistakes and the settings. It needs the
    /// feature `report`.
    pub fn report(self, path: impl AsRef<Path>) -> Self {
        Self { report: Some(path.as_ref().into()), ..self }
    }

    /// Trains adapters of this rank in place of the model's own weights.
    pub fn lora(self, rank: usize) -> Self {
        Self { lora: Some(rank), ..self }
    }

    /// Scales the adapters by `alpha / rank`. The default is the rank.
    pub fn lora_alpha(self, alpha: f64) -> Self {
        Self { lora_alpha: Some(alpha), ..self }
    }

    /// Where `train` also writes the adapters alone: as whaam's file if `path` ends in `.safetensors`,
    /// and else as a folder that PEFT loads.
    pub fn adapter_out(self, path: impl AsRef<Path>) -> Self {
        Self { adapter_out: Some(path.as_ref().into()), ..self }
    }

    /// Gives adapters only to the weights that match one of these globs.
    pub fn lora_targets(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { lora_targets: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Puts a new head on this tensor, with the data's classes. See [`Head::new`](crate::Head::new).
    pub fn head(self, tensor: impl Into<String>) -> Self {
        Self { head: Some(tensor.into()), ..self }
    }

    /// How a sequence becomes one vector. For a new head the default is the mean, and for the task
    /// `embedding` what the model's folder states.
    pub fn pool(self, pool: Pool) -> Self {
        Self { pool: Some(pool), ..self }
    }

    /// Keeps a checkpoint in this folder all along. Without it, one is saved only when the run is
    /// stopped, in a folder named after `out`.
    pub fn checkpoint(self, folder: impl AsRef<Path>) -> Self {
        Self { checkpoint: Some(folder.as_ref().into()), ..self }
    }

    /// The number of steps between checkpoints. The default is an epoch, or 500 if that is fewer.
    pub fn checkpoint_every(self, steps: usize) -> Self {
        Self { checkpoint_every: Some(steps), ..self }
    }

    /// Distils the model at `path`, a file or a folder, into the one that trains. Half of each step's
    /// loss is then the difference from its outputs, and on data without labels all of it is.
    pub fn teacher(self, path: impl AsRef<Path>) -> Self {
        Self { teacher: Some(Teacher::Path(path.as_ref().into())), ..self }
    }

    /// Whether to go on from the checkpoint, if there is one.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }
}

#[doc(hidden)]
impl JobOptions {
    /// Like [`teacher`](Self::teacher), for the Python package, whose models may be in memory.
    pub fn loaded_teacher(self, model: Model) -> Self {
        Self { teacher: Some(Teacher::Loaded(Box::new(model))), ..self }
    }

    /// Whether `profile` times a training step with AdamW instead of inference.
    pub fn training(self, training: bool) -> Self {
        Self { training, ..self }
    }

    /// The length that `profile` gives every open axis but the batch's. The default is 128.
    pub fn length(self, length: usize) -> Self {
        Self { length: Some(length), ..self }
    }

    /// The names of the tasks, for the command's help.
    pub fn task_names() -> Vec<&'static str> {
        let mut names = task::names();
        names.sort_unstable();
        names
    }

    /// The names of the losses that only some tasks have.
    pub fn task_loss_names() -> Vec<&'static str> {
        let mut names: Vec<_> = choice::prepared_loss_names().collect();
        names.retain(|name| name.parse::<LossKind>().is_err());
        names.sort_unstable();
        names.dedup();
        names
    }
}

fn validation_share<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Validation>, D::Error> {
    Ok(Some(Validation::Share(f64::deserialize(deserializer)?)))
}

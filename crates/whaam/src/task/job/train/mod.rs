//! The job that trains a model on a data set and writes the result.
//!
//! All that can fail is checked before the first step: the files to write, the room on the disk, and
//! every example. A run that is stopped leaves a checkpoint.

mod adapter_out;
mod checkpoints;
#[cfg(feature = "report")]
mod report;
mod settings;

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use whaam_data::destination::{check_destination, check_room, is_same_destination};
use whaam_distributed::launch;
use whaam_ir::{bail, ensure, error};

use crate::data::examples::Examples;
use crate::data::labels::SHOWN_CLASSES;
use crate::task::job::event::Listener;
use crate::task::job::options::Validation;
use crate::task::job::setup::{Purpose, Setup};
use crate::task::job::train::checkpoints::Checkpoints;
use crate::task::job::train::settings::RunSettings;
use crate::trainer::distributed::Ranks;
use crate::trainer::fit::batches::Batches;
use crate::trainer::setup::check_something_trains;
use crate::{
    Augment, Data, Distributed, EpochScores, Error, ErrorKind, Event, Fit, FitLoop, JobOptions,
    Model, Result, Scores, Trainer,
};

/// What [`train`] returns. It serialises as the object that `whaam train --json` prints.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Training {
    /// How the exported weights do on the validation data, or without any on the training data.
    pub scores: Scores,
    /// Whether there was validation data.
    pub is_validated: bool,
    /// Each epoch that was run.
    pub history: Vec<EpochScores>,
    /// The number of steps that were taken.
    pub steps: usize,
    /// The epoch whose weights were exported, if the run had patience.
    pub best_epoch: Option<usize>,
}

/// Trains `model` on `data`, and writes it to [`JobOptions::out`], as `whaam train` does.
///
/// The task, the loss, the rate and the number of epochs follow from the model and the data, unless
/// the options set them. Under `mpiexec` or `srun`, the processes share the work.
///
/// ```
/// use whaam::{Data, JobOptions, Model};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
/// # let folder = tempfile::tempdir()?;
/// # let tuned = folder.path().join("tuned.onnx");
/// let model = Model::load("examples/digits/model.onnx")?;
/// let data = Data::from_path("examples/digits/train.csv");
/// let options = JobOptions::new().out(&tuned).epochs(5).validation_share(0.1);
/// let training = whaam::train(model, &data, &options)?;
/// assert!(training.scores.get("accuracy") > Some(0.5));
///
/// let predictions = whaam::predict(Model::load(&tuned)?, &data, &JobOptions::new())?;
/// assert_eq!(predictions[0]["class"].strings()?.len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn train(model: Model, data: &Data, options: &JobOptions) -> Result<Training> {
    let started = Instant::now();
    #[cfg(feature = "images")]
    let options = &with_listed_validation(options, data);
    options.check()?;
    let out = options.out.as_deref();
    let out =
        out.ok_or_else(|| error!(Options, "train needs out, the file to write the model to"))?;
    check_destinations(&model, data, out, options)?;
    adapter_out::check_path(&model, data, out, options)?;

    let mut run = Run::prepare(model, data, out, options)?;
    let training = run.take_all_steps(&options.listener).and_then(|()| run.finish());
    let training = training.map_err(|error| with_untouched_out(error, out))?;
    run.trainer.export(out)?;
    options.listener.warn(run.trainer.take_warnings());
    adapter_out::write(&run.trainer, options)?;

    let epochs = training.history.len();
    let which_weights = match training.best_epoch {
        Some(best) => format!(" with the weights of epoch {best}, the best of {epochs},"),
        None => String::new(),
    };
    let seconds = started.elapsed().as_secs_f64();
    options
        .listener
        .note(format_args!("Wrote {}{which_weights} after {seconds:.1} s", out.display()));

    #[cfg(feature = "report")]
    if let Some(path) = &options.report {
        report::write(path, out, data, &run, &training)?;
        options.listener.note(format_args!("Wrote {}", path.display()));
    }
    Ok(training)
}

/// `options` with the validation data that the data's own file lists, unless they name some.
#[cfg(feature = "images")]
fn with_listed_validation(options: &JobOptions, data: &Data) -> JobOptions {
    let mut options = options.clone();
    if options.validation.is_none() {
        options.validation = data.listed_validation().map(Box::new).map(Validation::Data);
    }
    options
}

/// Tells a user whose run has diverged that its weights did not reach `out`.
fn with_untouched_out(error: Error, out: &Path) -> Error {
    if error.kind() != ErrorKind::Diverged {
        return error;
    }
    error!(Diverged, "{error}. Nothing was written to '{}'", out.display())
}

/// A run that is ready for its next step.
struct Run {
    trainer: Trainer,
    fit_loop: FitLoop,
    checkpoints: Checkpoints,
    settings: RunSettings,
}

impl Run {
    fn prepare(mut model: Model, data: &Data, out: &Path, options: &JobOptions) -> Result<Self> {
        let listener = &options.listener;
        let checkpoints = Checkpoints::new(&model, out, options)?;
        let augment = augmentations(data, options);
        let mut data = augmented(data, &augment);
        data.is_for_training = true;
        checkpoints.keep_first_reading(&mut model, &mut data, options);
        let setup = read_data(model, &data, options)?;
        let stored = setup.import.original.document.stored();
        check_room(out, stored.map(|(_, weight)| weight.bytes().len() as u64).sum())?;

        let mut split = split(&setup, options)?;
        let settings = RunSettings::new(&setup, split.training.len(), &augment, options)?;
        let mut trainer = compile(setup, &settings)?;
        adapter_out::check_format(&trainer, options)?;
        for repair in trainer.repairs() {
            listener.note(format_args!("Repair: {repair}"));
        }

        let mut fit = Fit::new().epochs(settings.epochs).batch_size(settings.batch_size);
        if let Some(patience) = options.patience {
            fit = fit.patience(patience);
        }
        if let Some(interval) = checkpoints.prepare(&trainer, settings.steps_per_epoch())? {
            fit = fit.checkpoint(&checkpoints.path, interval);
        }
        let mut validation = match &options.validation {
            Some(Validation::Data(data)) => Some(trainer.read_examples(data)?),
            Some(Validation::Share(_)) | None => split.held_out,
        };
        // The reference is the model as it starts, so this must come before a checkpoint is loaded.
        if trainer.needs_reference() {
            listener.note("Scoring each answer with the starting weights, which are the reference");
            for examples in std::iter::once(&mut split.training).chain(&mut validation) {
                Batches::add_reference(&trainer, examples, settings.batch_size)?;
            }
        }
        if checkpoints.resumes {
            trainer.load_checkpoint(&checkpoints.path)?;
            // The checkpoint brings its own metadata, but the columns may have been renamed since.
            trainer.record_data(&split.training)?;
        }
        let resumption = checkpoints.resumption(&trainer, settings.to_map());
        let fit_loop = FitLoop::start(&mut trainer, split.training, validation, &fit, resumption)?;
        listener.warn(trainer.take_warnings());

        let run = Self { trainer, fit_loop, checkpoints, settings };
        run.announce(listener);
        Ok(run)
    }

    fn announce(&self, listener: &Listener) {
        let Self { trainer, fit_loop, checkpoints, settings } = self;
        let trained = with_commas(trainer.trained_count());
        listener.note(format_args!("Training {trained} parameters on {}", settings.summary));
        if let Some(mode) = settings.options.distributed
            && trainer.ranks().are_many()
        {
            let mode = settings::lower_case(&mode);
            listener.note(format_args!("On {} ranks, in {mode} mode", trainer.ranks().count()));
        }
        match trainer.ranks().binding() {
            Some(binding) if binding.slows(settings.options.threads) => {
                listener.warn([binding.to_string()]);
            }
            Some(binding) => listener.note(binding),
            None => {}
        }
        if checkpoints.resumes {
            listener.note(format_args!("Resuming after step {}", fit_loop.steps()));
        }
    }

    fn take_all_steps(&mut self, listener: &Listener) -> Result<()> {
        let wants_to_stop = listener.send(Event::Start {
            steps_taken: self.fit_loop.steps(),
            total_steps: self.fit_loop.total_steps(),
            epochs: self.settings.epochs,
            examples: self.settings.example_count,
        });
        if self.trainer.ranks().any(wants_to_stop) {
            bail!(Interrupted, "stopped before taking a step");
        }
        loop {
            let progress = match self.fit_loop.advance(&mut self.trainer) {
                Ok(Some(progress)) => progress,
                Ok(None) => return Ok(()),
                // Python's Ctrl-C stops a step halfway, which then has changed nothing.
                Err(error) if error.kind() == ErrorKind::Interrupted && self.can_save_alone() => {
                    return self.stop();
                }
                Err(error) => return Err(error),
            };
            let mut wants_to_stop = listener.send(Event::Step(&progress));
            if let Some(epoch) = self.fit_loop.epoch(progress.epoch) {
                wants_to_stop |= listener.send(Event::Epoch(&epoch));
            }
            // A signal may reach only one rank, and all must stop after the same step.
            if self.trainer.ranks().any(wants_to_stop) {
                return self.stop();
            }
        }
    }

    /// Whether there is progress to keep, and no other rank would have to join in saving it.
    fn can_save_alone(&self) -> bool {
        self.fit_loop.steps() > 0 && !self.trainer.ranks().are_many()
    }

    /// Saves a checkpoint, and fails with a message that says how to go on.
    fn stop(&self) -> Result<()> {
        let saved = self.checkpoints.save(&self.trainer);
        saved.map_err(|error| self.fit_loop.with_kept_checkpoint(error))?;
        bail!(
            Interrupted,
            "stopped after step {}, and saved '{}'; repeat the command with --resume to go on",
            self.fit_loop.steps(),
            self.checkpoints.path.display()
        )
    }

    /// Puts the best weights back, and scores them.
    fn finish(&mut self) -> Result<Training> {
        let history = self.fit_loop.finish(&mut self.trainer)?;
        let best_epoch = self.fit_loop.best_epoch();
        let kept = self.fit_loop.epoch(best_epoch.unwrap_or(history.len()));
        let validation = kept.and_then(|epoch| epoch.validation);
        let is_validated = validation.is_some();
        let scores = match validation {
            Some(scores) => scores,
            None => self.fit_loop.judged_batches()?.evaluate(&self.trainer)?.scores,
        };
        // A step reports the loss from before its update, so the last update is still unchecked.
        if !scores.loss().is_finite() {
            return Err(self.fit_loop.with_kept_checkpoint(error!(
                Diverged,
                "the last step made the loss NaN or infinite. Try a lower learning rate"
            )));
        }
        Ok(Training { scores, is_validated, history, steps: self.fit_loop.steps(), best_epoch })
    }
}

/// The model itself may be overwritten, since it is in memory, but not by the report.
fn check_destinations(model: &Model, data: &Data, out: &Path, options: &JobOptions) -> Result<()> {
    let mut inputs = Vec::from_iter(data.path());
    if let Some(Validation::Data(validation)) = &options.validation {
        inputs.extend(validation.path());
    }
    inputs.extend(options.teacher.as_ref().and_then(|teacher| teacher.path()));
    if let Some(folder) = model.folder_to_write(out) {
        folder.check_destination(out)?;
    } else {
        check_destination(out, &inputs)?;
    }

    let Some(report) = &options.report else { return Ok(()) };
    ensure!(cfg!(feature = "report"), Unsupported, "a report needs the crate's feature 'report'");
    inputs.extend(model.path.as_deref());
    check_destination(report, &inputs)?;
    ensure!(!is_same_destination(report, out), Options, "--report and --out name the same file");
    Ok(())
}

/// Those that the options ask for, in their order, and then any that are set on the data.
fn augmentations(data: &Data, options: &JobOptions) -> Vec<Augment> {
    let mut augment = options.augment.clone();
    if data.flip && !augment.contains(&Augment::Flip) {
        augment.push(Augment::Flip);
    }
    if data.crop && !augment.contains(&Augment::Crop) {
        augment.push(Augment::Crop);
    }
    augment
}

fn augmented(data: &Data, augment: &[Augment]) -> Data {
    data.clone().flip(augment.contains(&Augment::Flip)).crop(augment.contains(&Augment::Crop))
}

/// Takes `model` by value, so that its first weights are not kept beside those that train.
fn read_data(model: Model, data: &Data, job: &JobOptions) -> Result<Setup> {
    let mut options = job.options_with_lora();
    if options.distributed.is_none() && launch::may_be_one_of_several() {
        options = options.distributed(Distributed::Data);
    }
    let mut setup = match &job.teacher {
        Some(teacher) => teacher.teach(model, data, job, options)?,
        None => Setup::new(&model, data, job, options, Purpose::Training)?,
    };
    setup.describe_in_model()?;
    if let Some(classes) = setup.model().classes() {
        report_classes(&classes, &job.listener);
    }
    Ok(setup)
}

/// Lists the classes, and warns of the first two that differ only in letter case.
fn report_classes(classes: &[String], listener: &Listener) {
    let mut by_lower_case = HashMap::new();
    for name in classes {
        if let Some(twin) = by_lower_case.insert(name.to_lowercase(), name) {
            listener.warn([format!("'{twin}' and '{name}' are different classes")]);
            break;
        }
    }
    let shown = classes[..classes.len().min(SHOWN_CLASSES)].join(", ");
    let more = if classes.len() > SHOWN_CLASSES { ", ..." } else { "" };
    listener.note(format_args!("{} classes: {shown}{more}", classes.len()));
}

struct TrainingSplit {
    training: Examples,
    held_out: Option<Examples>,
}

fn split(setup: &Setup, options: &JobOptions) -> Result<TrainingSplit> {
    let count = setup.examples.count()?;
    let Some(Validation::Share(share)) = options.validation else {
        return Ok(TrainingSplit { training: setup.examples.clone(), held_out: None });
    };
    let held_count = ((share * count as f64).round() as usize).max(1);
    ensure!(
        held_count < count,
        Data,
        "holding out {share} of {count} examples leaves none to train on"
    );
    let split = setup.examples.hold_out(held_count, setup.options.seed);
    Ok(TrainingSplit { training: split.rest, held_out: Some(split.held_out) })
}

fn compile(setup: Setup, settings: &RunSettings) -> Result<Trainer> {
    let RunSettings { optimizer, options, .. } = settings;
    let loss = setup.loss.clone();
    let ranks = Ranks::join(&setup.import.original, options, &loss, optimizer)?;
    let trainer = setup.compile(ranks, optimizer, options)?;
    check_something_trains(&trainer, &loss)?;
    Ok(trainer)
}

/// `count` with a comma between its groups of three digits.
fn with_commas(count: usize) -> String {
    if count < 1000 {
        return count.to_string();
    }
    format!("{},{:03}", with_commas(count / 1000), count % 1000)
}

impl Serialize for Training {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        for (name, value) in self.scores.iter() {
            object.serialize_entry(name, &value)?;
        }
        object.serialize_entry("epochs", &self.history.len())?;
        object.serialize_entry("steps", &self.steps)?;
        if let Some(best_epoch) = self.best_epoch {
            object.serialize_entry("best_epoch", &best_epoch)?;
        }
        object.serialize_entry("history", &self.history)?;
        object.end()
    }
}

//! The job that trains a model on a data set and writes the result.
//!
//! All that can fail is checked before the first step: the files to write, the room on the disk, and
//! every example. A run that is stopped leaves a checkpoint.

mod adapter_out;
mod baseline;
mod checkpoints;
mod log;
#[cfg(feature = "report")]
mod report;
mod result;
mod settings;
mod weighting;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use whaam_data::destination::{check_destination, check_room, is_same_destination};
use whaam_distributed::launch;
use whaam_ir::{bail, ensure, error};

use crate::data::examples::Examples;
use crate::data::labels::SHOWN_CLASSES;
use crate::task::job::event::Listener;
use crate::task::job::setup::{Purpose, Setup};
use crate::task::job::train::baseline::Baseline;
use crate::task::job::train::checkpoints::Checkpoints;
use crate::task::job::train::log::{Log, Record};
pub use crate::task::job::train::result::Training;
use crate::task::job::train::settings::RunSettings;
use crate::task::job::verdict;
use crate::task::judge::Evaluation;
use crate::trainer::distributed::Ranks;
use crate::trainer::fit::Validation;
use crate::trainer::fit::batches::Batches;
use crate::trainer::setup::check_something_trains;
use crate::{
    Augment, Data, Distributed, Error, ErrorKind, Event, Fit, FitLoop, JobOptions, Model, Progress,
    Result, Trainer,
};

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
    let finished = run.take_all_steps(&options.listener).and_then(|()| run.finish());
    let Finished { training, evaluation } =
        finished.map_err(|error| with_untouched_out(error, out))?;
    run.trainer.export(out)?;
    options.listener.warn(run.trainer.take_warnings());
    adapter_out::write(&run.trainer, options)?;

    // The model is safe by now, whatever goes wrong in judging it further.
    let on_sample = match &run.baseline {
        Some(baseline) => baseline.judge_sample(&run.trainer)?,
        None => None,
    };
    let comparable = on_sample.as_ref().unwrap_or(&evaluation);
    let listener = &options.listener;
    verdict::list_classes(&training.scores, listener);
    let could_balance = !options.balances_classes() && !run.trainer.task().prepares();
    listener.warn(verdict::unpredicted_classes(&training.scores, could_balance));
    if let Some(before) = &training.before {
        listener.warn(verdict::no_progress(before, &comparable.scores, options.best.as_deref()));
    }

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
        report::write(path, out, data, &run, &training, comparable)?;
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
    baseline: Option<Baseline>,
    /// Only the first rank has one.
    log: Option<Log>,
    /// What the judged output holds.
    #[cfg(feature = "report")]
    ending: whaam_edit::Ending,
}

struct Finished {
    training: Training,
    /// That of the exported weights.
    evaluation: Evaluation,
}

impl Run {
    fn prepare(mut model: Model, data: &Data, out: &Path, options: &JobOptions) -> Result<Self> {
        let listener = &options.listener;
        let checkpoints = Checkpoints::new(&model, out, options)?;
        let augment = augmentations(data, options);
        let mut data = augmented(data, &augment);
        data.is_for_training = true;
        checkpoints.keep_first_reading(&mut model, &mut data, options);
        let sample_weights = weighting::take_sample_weights(&mut data, options)?;
        let mut setup = read_data(model, &data, options)?;
        weighting::apply(&mut setup, sample_weights, options)?;
        let stored = setup.import.original.document.stored();
        check_room(out, stored.map(|(_, weight)| weight.bytes().len() as u64).sum())?;

        let mut split = split(&setup, options)?;
        let settings = RunSettings::new(
            &setup,
            split.training.len(),
            &augment,
            checkpoints.stored_epochs(),
            options,
        )?;
        #[cfg(feature = "report")]
        let ending = setup.output.ending;
        let mut trainer = compile(setup, &settings)?;
        adapter_out::check_format(&trainer, options)?;
        for repair in trainer.repairs() {
            listener.note(format_args!("Repair: {repair}"));
        }

        let mut fit = Fit::new().epochs(settings.epochs).batch_size(settings.batch_size);
        fit.max_steps = options.max_steps;
        fit.best.clone_from(&options.best);
        fit.balances_classes = options.balances_classes();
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
        let is_validated = validation.is_some();
        let mut baseline =
            Baseline::new(&trainer, &split.training, validation.as_ref(), settings.batch_size)?;
        if let (Some(baseline), Some(metric)) = (&baseline, &options.best) {
            baseline.check_metric(metric)?;
        }
        if checkpoints.resumes {
            trainer.load_checkpoint(&checkpoints.path)?;
            // The checkpoint brings its own metadata, but the columns may have been renamed since.
            trainer.record_data(&split.training)?;
        }
        let resumption = checkpoints.resumption(&trainer, settings.to_map());
        let mut fit_loop =
            FitLoop::start(&mut trainer, split.training, validation, &fit, resumption)?;
        if let Some(Baseline { evaluation, .. }) = &mut baseline {
            evaluation.scores = fit_loop.keep_first_scores(&evaluation.scores);
        }
        listener.warn(trainer.take_warnings());

        let mut log = None;
        if let Some(path) = &options.log
            && trainer.rank() == 0
        {
            let before = baseline.as_ref().map(|baseline| &baseline.evaluation.scores);
            log =
                Some(Log::open(path, fit_loop.steps(), if is_validated { before } else { None })?);
        }

        let run = Self {
            trainer,
            fit_loop,
            checkpoints,
            settings,
            baseline,
            log,
            #[cfg(feature = "report")]
            ending,
        };
        run.announce(listener);
        Ok(run)
    }

    fn announce(&self, listener: &Listener) {
        let Self { trainer, fit_loop, checkpoints, settings, baseline, .. } = self;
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
        if let Some(Baseline { evaluation, sample }) = baseline {
            let sample = sample.as_ref().map(|batches| with_commas(batches.examples.len()));
            let on =
                sample.map(|count| format!(", on {count} of the examples")).unwrap_or_default();
            listener.note(format_args!("Before training{on}: {}", evaluation.scores));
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
            steps_per_epoch: self.settings.steps_per_epoch(),
        });
        if self.trainer.ranks().any(wants_to_stop) {
            bail!(Interrupted, "stopped before taking a step");
        }
        loop {
            let lr = self.fit_loop.next_lr(&self.trainer)?;
            let progress = match self.fit_loop.advance(&mut self.trainer) {
                Ok(Some(progress)) => progress,
                Ok(None) => return Ok(()),
                // Python's Ctrl-C stops a step halfway, which then has changed nothing.
                Err(error) if error.kind() == ErrorKind::Interrupted && self.can_save_alone() => {
                    return self.stop();
                }
                Err(error) => return Err(error),
            };
            let ended_epoch = self.fit_loop.epoch(progress.epoch);
            let validation = ended_epoch.as_ref().and_then(|epoch| epoch.validation.as_ref());
            let Progress { step, epoch, loss, .. } = progress;
            self.add_to_log(
                &Record { step, epoch, loss: Some(loss), lr: Some(lr), validation },
                listener,
            );
            let mut wants_to_stop = listener.send(Event::Step(&progress));
            if let Some(epoch) = &ended_epoch {
                wants_to_stop |= listener.send(Event::Epoch(epoch));
            }
            // A signal may reach only one rank, and all must stop after the same step.
            if self.trainer.ranks().any(wants_to_stop) {
                return self.stop();
            }
        }
    }

    /// A log that cannot be written is no reason to lose the run.
    fn add_to_log(&mut self, record: &Record<'_>, listener: &Listener) {
        if let Some(Err(error)) = self.log.as_mut().map(|log| log.add(record)) {
            listener.warn([format!("{error}; the log ends here, and training goes on")]);
            self.log = None;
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
    fn finish(&mut self) -> Result<Finished> {
        let history = self.fit_loop.finish(&mut self.trainer)?;
        let best_epoch = self.fit_loop.best_epoch();
        let is_validated = history.iter().any(|epoch| epoch.validation.is_some());
        let evaluation = self.fit_loop.final_evaluation(&self.trainer)?;
        let scores = evaluation.scores.clone();
        // A step reports the loss from before its update, so the last update is still unchecked.
        if !scores.loss().is_finite() {
            return Err(self.fit_loop.with_kept_checkpoint(error!(
                Diverged,
                "the last step made the loss NaN or infinite. Try a lower learning rate"
            )));
        }
        let before = self.baseline.as_ref().map(|baseline| baseline.evaluation.scores.clone());
        let steps = self.fit_loop.steps();
        let training = Training { scores, before, is_validated, history, steps, best_epoch };
        Ok(Finished { training, evaluation })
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
    inputs.extend(model.path.as_deref());
    if let Some(path) = &options.log {
        let mut outputs = vec![out];
        outputs.extend(options.report.iter().chain(&options.adapter_out).map(PathBuf::as_path));
        log::check_path(path, &inputs, &outputs)?;
    }

    let Some(report) = &options.report else { return Ok(()) };
    ensure!(cfg!(feature = "report"), Unsupported, "a report needs the crate's feature 'report'");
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
    setup.examples.count()?;
    let Some(Validation::Share(share)) = options.validation else {
        return Ok(TrainingSplit { training: setup.examples.clone(), held_out: None });
    };
    let split = setup.examples.hold_out_share(share, setup.options.seed)?;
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

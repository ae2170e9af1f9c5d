//! Gets a run ready for its first step: reads the data, compiles the trainer, and loads any checkpoint.

use std::collections::HashMap;
use std::path::Path;

use whaam_data::destination::check_room;
use whaam_distributed::launch;

use super::baseline::Baseline;
use super::checkpoints::Checkpoints;
use super::log::Log;
use super::run::Run;
use super::settings::{self, RunSettings};
use super::{adapter_out, weighting, with_commas};
use crate::data::examples::Examples;
use crate::data::labels::SHOWN_CLASSES;
use crate::task::job::event::Listener;
use crate::task::job::setup::{Purpose, Setup};
use crate::trainer::distributed::Ranks;
use crate::trainer::fit::Validation;
use crate::trainer::fit::batches::Batches;
use crate::trainer::setup::check_something_trains;
use crate::{Augment, Data, Distributed, Fit, FitLoop, JobOptions, Model, Result, Trainer};

impl Run {
    pub fn prepare(
        mut model: Model,
        data: &Data,
        out: &Path,
        options: &JobOptions,
    ) -> Result<Self> {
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
            &checkpoints.earlier_start(),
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
        if let Some(baseline) = &baseline
            && let Some(metric) = &options.best
        {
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

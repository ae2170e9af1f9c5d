//! `whaam train`.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Instant;

use indicatif::HumanCount;
use serde_json::json;
use whaam::internal::ir::{bail, ensure};
use whaam::internal::{Fitting, Key};
use whaam::{Data, Fit, Head, Result, Trainer};

use crate::arguments::{Augment, Train, Validation};
use crate::output::{self, note};
use crate::progress::Display;
use crate::ranks;
use crate::report::Report;
use crate::safety::{Checkpoints, check_room, interrupt_flag};
use crate::settings::Settings;
use crate::task::{Task, metrics_json, metrics_text};

/// The data to train on, its number of examples, and the data to validate on.
fn split(task: &Task, arguments: &Train) -> Result<(Data, usize, Option<Data>)> {
    let (all, count) = (Data::from_examples(task.examples.clone()), task.examples.count()?);
    Ok(match arguments.validation {
        None => (all, count, None),
        Some(Validation::Path(ref path)) => (all, count, Some(arguments.task.common.data_at(path))),
        Some(Validation::Fraction(share)) => {
            let held = ((share * count as f64).round() as usize).max(1);
            ensure!(
                held < count,
                Data,
                "holding out {share} of {count} examples leaves none to train on"
            );
            let [rest, held_out] =
                task.examples.split(held, arguments.seed).map(Data::from_examples);
            (rest, count - held, Some(held_out))
        }
    })
}

fn check_destinations(arguments: &Train) -> Result<()> {
    let common = &arguments.task.common;
    let validation =
        if let Some(Validation::Path(path)) = &arguments.validation { path } else { &common.data };
    output::check_destination(&arguments.out, &[&common.data, validation])?;
    let Some(report) = &arguments.report else { return Ok(()) };
    output::check_destination(report, &[&common.data, validation, &common.model])?;
    let [report, out] = [report, &arguments.out]
        .map(|path| (output::folder_of(path).canonicalize().ok(), path.file_name()));
    ensure!(report != out, Options, "--report and --out name the same file");
    Ok(())
}

fn load(arguments: &Train) -> Result<Task> {
    let (common, has) = (&arguments.task.common, |own| arguments.augment.contains(&own));
    let data = common.data_at(&common.data).flip(has(Augment::Flip)).crop(has(Augment::Crop));
    let head =
        arguments.choice.head.as_ref().map(|tensor| Head::new(tensor).pool(arguments.choice.pool));
    let mut task = Task::load(&arguments.task, &data, head)?;
    task.examples.describe_in(&mut task.model)?;
    task.model.record(Key::Loss, &(task.loss.name(), &task.output));
    if let Some(classes) = task.model.classes() {
        let mut seen = HashMap::new();
        let twins =
            classes.iter().find_map(|name| Some((seen.insert(name.to_lowercase(), name)?, name)));
        output::warn(
            twins.map(|(one, other)| format!("'{one}' and '{other}' are different classes")),
        );
        let rest = if classes.len() > 20 { ", ..." } else { "" };
        note(format_args!(
            "{} classes: {}{rest}",
            classes.len(),
            classes[..classes.len().min(20)].join(", ")
        ));
    }
    check_room(
        &arguments.out,
        task.model.document().stored().map(|own| own.1.bytes().len() as u64).sum(),
    )?;
    Ok(task)
}

fn run_to_the_end(
    trainer: &mut Trainer,
    fitting: &mut Fitting,
    checkpoints: &Checkpoints,
    mut display: Display,
) -> Result<()> {
    let is_interrupted = interrupt_flag()?;
    while let Some(progress) = fitting.advance(trainer)? {
        display.step(&progress);
        fitting.epoch(progress.epoch).iter().for_each(|ended| display.epoch(ended));
        if ranks::any(is_interrupted.load(Ordering::Relaxed)) {
            checkpoints.save(trainer)?;
            let (step, path) = (progress.step, checkpoints.path.display());
            bail!(
                Interrupted,
                "stopped after step {step}, and saved '{path}'; repeat the command with --resume to go on"
            );
        }
    }
    Ok(())
}

pub(crate) fn train(arguments: &Train, json: bool) -> Result<()> {
    let start = Instant::now();
    check_destinations(arguments)?;
    let (checkpoints, task) = (Checkpoints::new(arguments)?, load(arguments)?);
    let (data, count, validation) = split(&task, arguments)?;
    let Settings { epochs, optimizer, options, mut listed, summary } =
        Settings::new(arguments, &task, count)?;
    let mut trainer = Trainer::with_options(&task.model, task.loss()?, optimizer, &options)?;
    trainer.repairs().iter().for_each(|repair| note(format_args!("Repair: {repair}")));
    let (batch_size, classes, has_classes) =
        (task.batch_size, task.model.classes(), task.loss.classifies());
    // The first weights need no longer be kept beside those that train.
    drop(task);

    let fit = Fit::new().epochs(epochs).batch_size(batch_size);
    let fit = fit.insisting_on(listed.iter().map(|own| (own.0.into(), own.1.clone())).collect());
    let fit = arguments
        .patience
        .map(usize::from)
        .into_iter()
        .fold(validation.into_iter().fold(fit, Fit::validation), Fit::patience);
    let every = checkpoints.prepare(&trainer, count.div_ceil(batch_size))?;
    let fit = every.into_iter().fold(fit, |fit, every| fit.checkpoint(&checkpoints.path, every));
    if checkpoints.resumes {
        trainer.load_checkpoint(&checkpoints.path)?;
    }
    let (mut fitting, trained) =
        (Fitting::new(&mut trainer, &data, &fit)?, HumanCount(trainer.trained_count() as u64));
    output::warn(trainer.take_warnings());
    note(format_args!("Training {trained} parameters on {summary}"));
    if let Some(mode) = ranks::mode(arguments).filter(|_| ranks::count() > 1) {
        note(format_args!(
            "On {} ranks, in {} mode",
            ranks::count(),
            format!("{mode:?}").to_lowercase()
        ));
    }
    if checkpoints.resumes {
        note(format_args!("Resuming after step {}", fitting.steps()));
    }
    let display = Display::new(fitting.steps(), fitting.total_steps(), epochs, count);
    run_to_the_end(&mut trainer, &mut fitting, &checkpoints, display)?;

    let history = fitting.finish(&mut trainer)?;
    let kept = fitting.best_epoch().unwrap_or(history.len());
    let validated = fitting.epoch(kept).and_then(|epoch| epoch.validation);
    let judged_on = if validated.is_some() { "validation" } else { "training" };
    let known = validated.filter(|_| arguments.report.is_none() || !has_classes);
    let (metrics, confusion) = known
        .map_or_else(|| fitting.evaluate(&trainer), |known| Ok((known, Default::default())))?;
    ensure!(
        metrics.loss.is_finite(),
        Diverged,
        "the last step made the loss NaN or infinite. Try a lower learning rate"
    );
    trainer.export(&arguments.out)?;
    let (out, seconds) = (arguments.out.display(), start.elapsed().as_secs_f64());
    let which = fitting
        .best_epoch()
        .map(|best| format!(" with the weights of epoch {best}, the best of {},", history.len()));
    note(format_args!("Wrote {out}{} after {seconds:.1} s", which.unwrap_or_default()));

    if let Some(path) = arguments.report.as_ref().filter(|_| ranks::leads()) {
        let common = &arguments.task.common;
        let about = [
            ("model", common.model.display().to_string()),
            ("data", common.data.display().to_string()),
            ("examples", HumanCount(count as u64).to_string()),
            ("parameters trained", trained.to_string()),
            ("epochs", epochs.to_string()),
            ("batch size", batch_size.to_string()),
        ];
        listed.splice(..0, about);
        let (confusion, curve, repairs) =
            (has_classes.then_some(confusion), fitting.curve(), trainer.repairs());
        Report {
            title: out.to_string(),
            judged_on,
            metrics,
            history: &history,
            kept,
            steps_in_epoch: count.div_ceil(batch_size),
            curve,
            confusion,
            classes,
            settings: listed,
            repairs,
        }
        .write(path)?;
        note(format_args!("Wrote {}", path.display()));
    }
    if !json {
        return output::print(format_args!("{judged_on} {}", metrics_text(metrics)));
    }
    let mut result = metrics_json(metrics);
    (result["epochs"], result["steps"]) = (json!(history.len()), json!(fitting.steps()));
    fitting.best_epoch().into_iter().for_each(|best| result["best_epoch"] = json!(best));
    output::print(result)
}

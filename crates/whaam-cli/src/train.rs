//! `whaam train`.

use std::time::Instant;

use indicatif::HumanCount;
use serde_json::json;
use whaam::internal::Fitting;
use whaam::internal::ir::ensure;
use whaam::{Adam, AdamW, Data, Fit, Metrics, Optimizer, Options, Result, SGD, Trainer};

use crate::arguments::{OptimizerChoice, Train, Validation};
use crate::inspect::trainable_count;
use crate::output::{self, note};
use crate::progress::Display;
use crate::task::{Task, metrics_json, metrics_text};

/// Larger models are nearly always pretrained, and want a gentler and shorter run.
const SMALL_MODEL: usize = 2_000_000;
const SMALL_MODEL_STEPS: usize = 1000;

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
            let mut order: Vec<_> = (0..count).collect();
            fastrand::Rng::with_seed(arguments.seed).shuffle(&mut order);
            let part = |positions| task.examples.select(positions).map(Data::from_examples);
            (part(&order[held..])?, count - held, Some(part(&order[..held])?))
        }
    })
}

fn optimizer(choice: OptimizerChoice, lr: f64) -> (Optimizer, &'static str) {
    match choice {
        OptimizerChoice::Sgd => (SGD::new().lr(lr).into(), "SGD"),
        OptimizerChoice::Adam => (Adam::new().lr(lr).into(), "Adam"),
        OptimizerChoice::Adamw => (AdamW::new().lr(lr).into(), "AdamW"),
    }
}

pub(crate) fn train(arguments: &Train, json: bool) -> Result<()> {
    let (start, common) = (Instant::now(), &arguments.task.common);
    let validation_path =
        if let Some(Validation::Path(path)) = &arguments.validation { path } else { &common.data };
    output::check_destination(&arguments.out, &[&common.data, validation_path])?;
    let mut task = Task::load(&arguments.task)?;
    task.examples.describe_in(&mut task.model);
    let (data, count, validation) = split(&task, arguments)?;

    let (parameters, batch_size, seed) =
        (trainable_count(&task.model), task.batch_size, arguments.seed);
    let is_small = parameters < SMALL_MODEL;
    let lr = arguments.lr.unwrap_or(if is_small { 1e-3 } else { 5e-5 });
    let fewest_epochs =
        if is_small { SMALL_MODEL_STEPS.div_ceil(count.div_ceil(batch_size)) } else { 0 };
    let epochs = arguments.epochs.map_or(fewest_epochs.max(3), usize::from);
    let (optimizer, optimizer_name) = optimizer(arguments.optimizer, lr);
    let options = common
        .machine
        .options()
        .seed(seed)
        .outputs([&task.output])
        .accumulate(arguments.accumulate.get());
    let options = arguments.clip_norm.into_iter().fold(options, Options::clip_norm);
    let mut trainer = Trainer::with_options(&task.model, task.loss(), optimizer, &options)?;
    let fit = validation
        .into_iter()
        .fold(Fit::new().epochs(epochs).batch_size(batch_size), Fit::validation);
    let mut fitting = Fitting::new(&mut trainer, &data, &fit.warm_up_and_decay())?;
    let steps = fitting.total_steps();
    note(format_args!(
        "Training {} parameters on {} examples with {}\n\
         {epochs} epochs of batches of {batch_size} ({steps} steps), seed {seed}\n\
         {optimizer_name} at a rate that warms up to {lr:e} and decays linearly",
        HumanCount(parameters as u64),
        HumanCount(count as u64),
        task.describe_loss(),
    ));
    // The first weights need no longer be kept beside those that train.
    drop(task);

    let metrics = run_to_the_end(&mut trainer, &mut fitting, Display::new(steps, epochs, count))?;
    let judged_on = if metrics.is_some() { "validation" } else { "training" };
    let metrics = metrics.map_or_else(|| trainer.evaluate_data(&data, batch_size), Ok)?;
    ensure!(
        metrics.loss.is_finite(),
        Diverged,
        "the last step made the loss NaN or infinite. Try a lower learning rate"
    );
    trainer.export(&arguments.out)?;

    let seconds = start.elapsed().as_secs_f64();
    note(format_args!("Wrote {} after {seconds:.1} s", arguments.out.display()));
    if !json {
        return output::print(format_args!("{judged_on} {}", metrics_text(metrics)));
    }
    let mut result = metrics_json(metrics);
    (result["epochs"], result["steps"]) = (json!(epochs), json!(steps));
    output::print(result)
}

/// Returns the last epoch's validation.
fn run_to_the_end(
    trainer: &mut Trainer,
    fitting: &mut Fitting,
    mut display: Display,
) -> Result<Option<Metrics>> {
    while let Some(progress) = fitting.advance(trainer)? {
        display.step(&progress);
        fitting.history.get(progress.epoch - 1).into_iter().for_each(|ended| display.epoch(ended));
    }
    Ok(fitting.history.last().and_then(|epoch| epoch.validation))
}

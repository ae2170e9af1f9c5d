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
mod run;
mod settings;
mod start;
mod weighting;

use std::path::{Path, PathBuf};
use std::time::Instant;

use whaam_data::destination::{check_destination, is_same_destination};
use whaam_ir::{ensure, error};

pub use self::result::Training;
use self::run::{Finished, Run};
use crate::task::job::verdict;
use crate::trainer::fit::Validation;
use crate::{Data, Error, ErrorKind, JobOptions, Model, Result};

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

/// `count` with a comma between its groups of three digits.
fn with_commas(count: usize) -> String {
    if count < 1000 {
        return count.to_string();
    }
    format!("{},{:03}", with_commas(count / 1000), count % 1000)
}

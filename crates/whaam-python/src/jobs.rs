//! The native side of `whaam.train`, `whaam.evaluate` and `whaam.predict`.
//!
//! What the command prints goes to the logger `whaam`, and its warnings become Python's.

use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::PyList;
use whaam::{Data, ErrorKind, Event, JobOptions, Model};

use crate::convert::config::{self, field};
use crate::convert::error::{compute, detached, raise, warn};
use crate::convert::tensor::{Input, Outputs, copies, outputs};
use crate::model::take_model;
use crate::training::trainer::{NamedScores, named_scores};

/// The keywords of the job that the subcommand called `command` does.
#[pyfunction]
pub(crate) fn option_names(command: &str) -> Vec<String> {
    whaam_cli::option_names(command)
}

/// Returns what `whaam train --json` prints.
#[pyfunction]
pub(crate) fn train(model: &Bound<'_, PyList>, job: &Bound<'_, PyAny>) -> PyResult<String> {
    let training = run_job(model, job, whaam::train)?;
    Ok(serde_json::json!(training).to_string())
}

/// The metrics do not travel as JSON, which has no NaN.
#[derive(IntoPyObject)]
pub(crate) struct Evaluation {
    metrics: NamedScores,
    /// The figures of each class, or null.
    classes_json: String,
}

#[pyfunction]
pub(crate) fn evaluate(model: &Bound<'_, PyList>, job: &Bound<'_, PyAny>) -> PyResult<Evaluation> {
    let scores = run_job(model, job, whaam::evaluate)?;
    let classes_json = serde_json::json!(scores)["classes"].to_string();
    Ok(Evaluation { metrics: named_scores(&scores), classes_json })
}

#[pyfunction]
pub(crate) fn predict(model: &Bound<'_, PyList>, job: &Bound<'_, PyAny>) -> PyResult<Vec<Outputs>> {
    Ok(run_job(model, job, whaam::predict)?.into_iter().map(outputs).collect())
}

/// Does `work` without the GIL, on a `Job` of `_jobs.py`.
fn run_job<T: Send>(
    model: &Bound<'_, PyList>,
    job: &Bound<'_, PyAny>,
    work: fn(Model, &Data, &JobOptions) -> whaam::Result<T>,
) -> PyResult<T> {
    let py = job.py();
    let options = job_options(job)?;
    let data = config::data(&job.getattr("data")?)?;
    let model = take_model(model)?;

    // Python may raise while it is told of an event: on Ctrl-C, or if warnings are errors.
    let raised = Arc::new(OnceLock::new());
    let raised_in_callback = Arc::clone(&raised);
    let options = options.on_event(move |event| {
        if let Err(exception) = Python::attach(|py| pass_on(py, event)) {
            raised_in_callback.get_or_init(|| exception);
        }
        if raised_in_callback.get().is_some() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });

    let result = detached(py, || work(model, &data, &options));
    let raised = raised.get().map(|exception| exception.clone_ref(py));
    let error = match result {
        Ok(result) => return raised.map_or(Ok(result), Err),
        Err(error) => error,
    };
    let exception = raised.unwrap_or_else(|| raise(py, &error));
    // A KeyboardInterrupt would not say where the checkpoint is.
    if error.kind() == ErrorKind::Interrupted {
        exception.add_note(py, error.to_string())?;
    }
    Err(exception)
}

fn job_options(job: &Bound<'_, PyAny>) -> PyResult<JobOptions> {
    let py = job.py();
    let json: String = field(job, "json")?;
    let mut options = JobOptions::from_json(&json).map_err(|error| raise(py, &error))?;
    if let Some(data) = field::<Option<Bound<'_, PyAny>>>(job, "validation")? {
        options = options.validation(config::data(&data)?);
    }
    if let Some(teacher) = field::<Option<PyRef<'_, crate::model::Model>>>(job, "teacher")? {
        options = options.loaded_teacher(teacher.0.clone());
    }
    let fixed: Vec<Input> = field(job, "fixed")?;
    for (name, value) in compute(py, || copies(&fixed))? {
        options = options.options(|options| options.fixed(name, value));
    }
    Ok(options)
}

fn pass_on(py: Python<'_>, event: Event<'_>) -> PyResult<()> {
    match event {
        Event::Note(text) => log(py, text),
        Event::Warning(text) => warn(py, [text.to_string()]),
        Event::Epoch(epoch) => {
            let mut line = format!("epoch {}: loss {:.4}", epoch.epoch, epoch.loss);
            if let Some(scores) = &epoch.validation {
                line += &format!("; validation {scores}");
            }
            log(py, &line)
        }
        _ => py.check_signals(),
    }
}

fn log(py: Python<'_>, line: &str) -> PyResult<()> {
    let logger = py.import("logging")?.call_method1("getLogger", ("whaam",))?;
    logger.call_method1("info", ("%s", whaam_cli::printable(line)))?;
    Ok(())
}

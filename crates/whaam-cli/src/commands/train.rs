//! `whaam train`: the library's job, with a progress bar, Ctrl-C, and an end for all ranks on an error.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use whaam::{Error, ErrorKind, Event, Model, Result, Training};
use whaam_distributed::{launch, mpi};

use crate::arguments::Train;
use crate::commands::Format;
use crate::output;
use crate::progress::ProgressDisplay;

pub(super) fn train(arguments: &Train, format: Format) -> Result<()> {
    // Joining first tells this process whether it is the one that prints.
    let is_launched = launch::may_be_one_of_several();
    let job =
        if is_launched || arguments.distributed.is_some() { Some(mpi::join()?) } else { None };

    let result = run_job(arguments).and_then(|training| print(&training, format));
    // Other ranks may be waiting for this one. After Ctrl-C, all stop together by themselves.
    if let Err(error) = &result
        && let Some(job) = job
        && job.size() > 1
        && error.kind() != ErrorKind::Interrupted
    {
        job.abort(error);
    }
    result
}

fn run_job(arguments: &Train) -> Result<Training> {
    let common = &arguments.eval.common;
    let model = Model::load(&common.model)?;
    let signals = StopSignals::register()?;
    let display = Mutex::new(ProgressDisplay::new());
    let options = arguments.job_options().on_event(move |event| {
        display.lock().unwrap_or_else(PoisonError::into_inner).show(event);
        if let Event::Start { .. } = event {
            signals.defer_next();
        }
        if signals.has_arrived() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    whaam::train(model, &common.data(), &options)
}

fn print(training: &Training, format: Format) -> Result<()> {
    let data = if training.is_validated { "validation" } else { "training" };
    match format {
        Format::Text => output::print(format_args!("{data} {}", training.scores)),
        Format::Json => output::print(json!(training)),
    }
}

/// Ctrl-C, and the SIGTERM with which a cluster's scheduler announces the end of a job.
///
/// Before training has started there is nothing to lose, so one ends the process at once. After that
/// the first only asks for a checkpoint, and a second ends the process.
struct StopSignals {
    ends_process: Arc<AtomicBool>,
    has_arrived: Arc<AtomicBool>,
}

impl StopSignals {
    fn register() -> Result<Self> {
        let signals = Self { ends_process: Arc::new(true.into()), has_arrived: Arc::default() };
        let failed = |why| Error::new(ErrorKind::Io, format_args!("cannot handle Ctrl-C: {why}"));
        for signal in [SIGINT, SIGTERM] {
            // Handlers run in this order, so a signal's own setting of the flag does not count.
            flag::register_conditional_default(signal, signals.ends_process.clone())
                .map_err(failed)?;
            flag::register(signal, signals.ends_process.clone()).map_err(failed)?;
            flag::register(signal, signals.has_arrived.clone()).map_err(failed)?;
        }
        Ok(signals)
    }

    fn defer_next(&self) {
        self.ends_process.store(false, Ordering::SeqCst);
    }

    fn has_arrived(&self) -> bool {
        self.has_arrived.load(Ordering::SeqCst)
    }
}

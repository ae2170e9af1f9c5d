//! Turns failures into subclasses of `whaam.Error`, and carries Python's own exceptions through Rust.
//!
//! Python code runs inside whaam as a custom op or a signal handler. What it raises is kept here
//! while whaam unwinds with an error of its own, and is then raised again or becomes the cause.

use std::cell::Cell;
use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{PyException, PyUserWarning};
use pyo3::prelude::*;
use whaam::{Error, ErrorKind};
use whaam_cli::printable;
use whaam_runtime::InterruptPoint;

thread_local! {
    /// What Python raised while whaam called it, until whaam's own error has come back.
    static CAUSE: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Keeps `cause` for [`raise`], and returns its message.
pub(crate) fn remember(cause: PyErr) -> String {
    let message = cause.to_string();
    CAUSE.set(Some(cause));
    message
}

/// The exception for `error`.
pub(crate) fn raise(py: Python<'_>, error: &Error) -> PyErr {
    let cause = match CAUSE.take() {
        // KeyboardInterrupt, SystemExit and what a signal handler raises must stay what they are.
        Some(cause)
            if error.kind() == ErrorKind::Interrupted
                || !cause.is_instance_of::<PyException>(py) =>
        {
            return cause;
        }
        cause => cause,
    };
    let kind = format!("{:?}", error.kind());
    let made = py
        .import("whaam._errors")
        .and_then(|module| module.call_method1("of_kind", (kind, printable(&error.to_string()))));
    let exception = match made {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    };
    if cause.is_some() {
        exception.set_cause(py, cause);
    }
    exception
}

/// Runs `work` without the GIL. A panic becomes an error too.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> whaam::Result<T> + Send,
) -> whaam::Result<T> {
    py.detach(|| catch_unwind(AssertUnwindSafe(work))).unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::Internal, "whaam has a bug, and printed where it stopped"))
    })
}

/// Runs `work` without the GIL, and raises its error.
pub(crate) fn compute<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> whaam::Result<T> + Send,
) -> PyResult<T> {
    detached(py, work).map_err(|error| raise(py, &error))
}

/// Warns whoever called the package's function, which is two levels up.
pub(crate) fn warn(py: Python<'_>, warnings: impl IntoIterator<Item = String>) -> PyResult<()> {
    let category = py.get_type::<PyUserWarning>();
    for warning in warnings {
        PyErr::warn(py, &category, &CString::new(printable(&warning))?, 2)?;
    }
    Ok(())
}

/// Runs Python's signal handlers in the middle of a computation, and says whether one raised.
pub(crate) fn is_interrupted(point: InterruptPoint) -> bool {
    Python::attach(|py| run_signal_handlers(py, point).map_err(remember).is_err())
}

fn run_signal_handlers(py: Python<'_>, point: InterruptPoint) -> PyResult<()> {
    // A handler of the user's may call the trainer, which is locked. A step that is about to commit
    // is sure to end, so such a handler waits for that.
    if matches!(point, InterruptPoint::Commit) && has_users_handler(py)? {
        return Ok(());
    }
    py.check_signals()
}

/// Whether any signal has a handler other than Python's own for Ctrl-C.
fn has_users_handler(py: Python<'_>) -> PyResult<bool> {
    // The wrappers in `signal` are Python code, during which handlers would run.
    let signal = py.import("_signal")?;
    let default_handler = signal.getattr("default_int_handler")?;
    for number in 1..signal.getattr("NSIG")?.extract::<i32>()? {
        let handler = signal.call_method1("getsignal", (number,))?;
        if handler.is_callable() && !handler.is(&default_handler) {
            return Ok(true);
        }
    }
    Ok(false)
}

//! Turns failures into subclasses of `whaam.Error`.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use whaam::internal::InterruptPoint;
use whaam::internal::ir::error;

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

/// Whether Python's own handler of Ctrl-C is the only one that could run.
fn has_plain_handlers(py: Python<'_>) -> PyResult<bool> {
    // The wrappers in `signal` are Python code, during which handlers would run.
    let signal = py.import("_signal")?;
    let plain = signal.getattr("default_int_handler")?;
    (1..signal.getattr("NSIG")?.extract::<i32>()?).try_fold(true, |all, number| {
        let handler = signal.call_method1("getsignal", (number,))?;
        Ok(all && (!handler.is_callable() || handler.is(&plain)))
    })
}

/// Runs Python's signal handlers, and says whether one raised. A handler of the user's may call the
/// trainer, which is locked, so it waits for a step that is sure to end.
pub(crate) fn is_interrupted(moment: InterruptPoint) -> bool {
    let handle = |py: Python<'_>| match moment {
        InterruptPoint::Commit if !has_plain_handlers(py)? => Ok(()),
        _ => py.check_signals(),
    };
    Python::attach(|py| handle(py).map_err(remember).is_err())
}

pub(crate) fn raise(py: Python<'_>, error: &whaam::Error) -> PyErr {
    let is_own = |cause: &PyErr| {
        error.kind() == whaam::ErrorKind::Interrupted || !cause.is_instance_of::<PyException>(py)
    };
    let cause = match CAUSE.take() {
        Some(cause) if is_own(&cause) => return cause,
        cause => cause,
    };
    let arguments = (format!("{:?}", error.kind()), error.to_string());
    let made =
        py.import("whaam._errors").and_then(|module| module.call_method1("of_kind", arguments));
    let raised = made.map_or_else(|failure| failure, PyErr::from_value);
    cause.into_iter().for_each(|cause| raised.set_cause(py, Some(cause)));
    raised
}

/// Runs `work` without the GIL.
pub(crate) fn compute<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> whaam::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(|| catch_unwind(AssertUnwindSafe(work)));
    let panicked = |_| Err(error!(Internal, "whaam has a bug, and printed where it stopped"));
    result.unwrap_or_else(panicked).map_err(|error| raise(py, &error))
}

/// Warns the caller of the package's function, which is two levels up.
pub(crate) fn warn(py: Python<'_>, warnings: impl IntoIterator<Item = String>) -> PyResult<()> {
    let category = py.get_type::<pyo3::exceptions::PyUserWarning>();
    warnings
        .into_iter()
        .try_for_each(|warning| PyErr::warn(py, &category, &std::ffi::CString::new(warning)?, 2))
}

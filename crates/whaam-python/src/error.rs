//! Turns failures into subclasses of `whaam.Error`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;
use whaam::internal::ir::error;

pub(crate) fn raise(py: Python<'_>, error: &whaam::Error) -> PyErr {
    let arguments = (format!("{:?}", error.kind()), error.to_string());
    let made =
        py.import("whaam._errors").and_then(|module| module.call_method1("of_kind", arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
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

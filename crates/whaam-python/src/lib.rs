//! The native module of the Python package. `python/whaam` gives it its public, typed form.

mod builder;
mod config;
mod custom;
mod error;
mod model;
mod popart;
mod session;
mod tensor;
mod trainer;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `whaam` command and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| whaam_cli::main(arguments))
}

/// Waits for the other ranks, if there are any.
#[pyfunction]
fn leave_job(py: Python<'_>) {
    py.detach(whaam::internal::mpi::leave);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    whaam::internal::set_interrupt_check(error::is_interrupted);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    let sys = module.py().import("sys")?;
    whaam::internal::mpi::set_prefix(sys.getattr("prefix")?.extract()?);
    let folders = sys.getattr("path")?.try_iter()?.filter_map(|entry| entry.ok()?.extract().ok());
    whaam::internal::set_package_folders(folders.collect());
    // Python's exit handlers run before mpi4py finalises MPI.
    module
        .py()
        .import("atexit")?
        .call_method1("register", (wrap_pyfunction!(leave_job, module)?,))?;
    module.add_class::<builder::Builder>()?;
    module.add_class::<model::Model>()?;
    module.add_function(wrap_pyfunction!(popart::infer, module)?)?;
    module.add_function(wrap_pyfunction!(popart::supported, module)?)?;
    module.add_function(wrap_pyfunction!(popart::write_atomically, module)?)?;
    module.add_class::<popart::PopartSession>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<trainer::Trainer>()?;
    module.add_class::<trainer::Fitting>()?;
    module.add_class::<tensor::Tensor>()
}

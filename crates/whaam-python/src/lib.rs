//! The native module of the Python package. `python/whaam` gives it its public, typed form.

mod convert;
mod generator;
mod jobs;
mod model;
mod popart;
mod session;
mod training;

use std::ffi::OsString;

use pyo3::prelude::*;
use whaam_distributed::mpi;

use crate::convert::{error, tensor};
use crate::training::{builder, fit, trainer};

/// Runs the `whaam` command and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| whaam_cli::main(arguments))
}

/// Waits for the other ranks, if there are any.
#[pyfunction]
fn leave_job(py: Python<'_>) {
    py.detach(mpi::leave);
}

/// Connects whaam to this Python: to its signals, its installed packages and its exit.
fn install_hooks(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    whaam_runtime::set_interrupt_check(error::is_interrupted);

    // Pip can install MPI and NVIDIA's libraries, in places where the system's loader does not look.
    let sys = py.import("sys")?;
    mpi::set_prefix(sys.getattr("prefix")?.extract()?);
    let folders = sys.getattr("path")?.try_iter()?.filter_map(|entry| entry.ok()?.extract().ok());
    whaam_cuda::set_package_folders(folders.collect());

    // Python's exit handlers run before mpi4py finalises MPI.
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(leave_job, module)?,))?;
    Ok(())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    install_hooks(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(jobs::option_names, module)?)?;
    module.add_function(wrap_pyfunction!(jobs::train, module)?)?;
    module.add_function(wrap_pyfunction!(jobs::evaluate, module)?)?;
    module.add_function(wrap_pyfunction!(jobs::predict, module)?)?;
    module.add_class::<builder::Builder>()?;
    module.add_class::<builder::BuilderValue>()?;
    module.add_class::<builder::CustomLoss>()?;
    module.add_class::<generator::Generator>()?;
    module.add_class::<generator::Stream>()?;
    module.add_class::<model::Model>()?;
    module.add_function(wrap_pyfunction!(popart::infer, module)?)?;
    module.add_function(wrap_pyfunction!(popart::supported, module)?)?;
    module.add_function(wrap_pyfunction!(popart::write_atomically, module)?)?;
    module.add_class::<popart::PopartSession>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<trainer::Trainer>()?;
    module.add_class::<fit::FitLoop>()?;
    module.add_class::<tensor::Tensor>()
}

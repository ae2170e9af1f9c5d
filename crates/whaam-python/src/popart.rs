//! What `whaam.popart` runs on.

use std::io::Write;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use whaam_ir::{self as ir, bail};

use crate::error::compute;
use crate::session::Plan;
use crate::tensor::{Input, Tensor, Value};

/// An element type, and the lengths that do not depend on data.
type Info = (&'static str, Vec<Option<usize>>);

fn info(ty: &ir::TensorType) -> Info {
    (ty.dtype.name(), ty.shape.iter().map(|dim| dim.size()).collect())
}

fn views(inputs: &[Input]) -> whaam::Result<Vec<(&str, ir::TensorView<'_>)>> {
    inputs.iter().map(|input| Ok((input.name.as_str(), view(&input.value)?))).collect()
}

fn view(value: &Value) -> whaam::Result<ir::TensorView<'_>> {
    let Value::Numbers(numbers) = value else {
        bail!(Unsupported, "PopART's tensors hold numbers, not strings or sequences");
    };
    ir::TensorView::from_bytes(numbers.dtype, &numbers.shape, numbers.bytes()?)
}

/// Copies one of the compiler's tensors for Python.
fn result(tensor: &ir::Tensor) -> whaam::Result<Tensor> {
    whaam::Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes()).map(Tensor)
}

fn owned(inputs: &[Input]) -> whaam::Result<Vec<(String, ir::Tensor)>> {
    views(inputs)?.into_iter().map(|(name, view)| Ok((name.into(), view.to_tensor()?))).collect()
}

#[pyfunction]
pub(crate) fn infer(
    py: Python<'_>,
    graph: &[u8],
    constants: Vec<Input>,
    replicas: usize,
) -> PyResult<Vec<(Info, Option<Tensor>)>> {
    compute(py, || {
        let mut outputs = Vec::new();
        for (ty, value) in whaam_popart::infer(graph, owned(&constants)?, replicas)? {
            let numbers = value.filter(|value| !value.dtype().is_object());
            outputs.push((info(&ty), numbers.as_ref().map(result).transpose()?));
        }
        Ok(outputs)
    })
}

#[pyfunction]
pub(crate) fn supported() -> Vec<(&'static str, &'static str, i64)> {
    whaam_onnx::supported().collect()
}

#[pyfunction]
pub(crate) fn write_atomically(
    py: Python<'_>,
    path: PathBuf,
    parts: Vec<PyBackedBytes>,
) -> PyResult<()> {
    compute(py, || {
        whaam_onnx::write_atomically(&path, |file| {
            parts.iter().try_for_each(|part| file.write_all(part))
        })
    })
}

#[pyclass(module = "whaam._native")]
pub(crate) struct PopartSession(whaam_popart::Session);

#[pymethods]
impl PopartSession {
    #[new]
    fn new(py: Python<'_>, graph: &[u8], weights: Vec<Input>, setup: &str) -> PyResult<Self> {
        compute(py, || whaam_popart::Session::new(graph, owned(&weights)?, setup).map(Self))
    }

    fn types(&self) -> Vec<(&str, Info)> {
        self.0.types().iter().map(|(name, ty)| (name.as_str(), info(ty))).collect()
    }

    fn inputs(&self) -> Vec<String> {
        self.0.inputs()
    }

    fn prepare(&self, py: Python<'_>) -> PyResult<()> {
        compute(py, || self.0.prepare())
    }

    fn state_names(&self) -> Vec<String> {
        self.0.state_names()
    }

    fn run(&self, py: Python<'_>, inputs: Vec<Input>, index: usize) -> PyResult<Vec<Tensor>> {
        compute(py, || self.0.run(&views(&inputs)?, index)?.iter().map(result).collect())
    }

    fn plan(&self, py: Python<'_>, inputs: Vec<Input>, index: usize) -> PyResult<Plan> {
        compute(py, || self.0.plan(&views(&inputs)?, index).map(Plan::from))
    }

    fn abandon_step(&self, py: Python<'_>) -> PyResult<()> {
        compute(py, || self.0.abandon_step())
    }

    fn set_optimizer(&mut self, py: Python<'_>, optimizer: &str) -> PyResult<()> {
        compute(py, || self.0.set_optimizer(optimizer))
    }

    fn read(&self, py: Python<'_>, name: &str, replica: usize) -> PyResult<Tensor> {
        compute(py, || result(&self.0.read(name, replica)?))
    }

    fn write(&self, py: Python<'_>, values: Vec<(String, Vec<usize>, Value)>) -> PyResult<()> {
        let copied = |(name, replicas, value): &(String, Vec<usize>, Value)| {
            Ok((name.clone(), replicas.clone(), view(value)?.to_tensor()?))
        };
        compute(py, || self.0.write(values.iter().map(copied).collect::<whaam::Result<_>>()?))
    }

    fn random_state(&self, py: Python<'_>) -> PyResult<Vec<i64>> {
        compute(py, || self.0.random_state())
    }

    fn set_random_state(&self, py: Python<'_>, state: Vec<i64>) -> PyResult<()> {
        compute(py, || self.0.set_random_state(&state))
    }
}

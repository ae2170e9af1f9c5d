//! The native half of `whaam.popart`: thin bindings of the crate `whaam-popart`.
//!
//! Only types are converted here. Everything that may take long runs without the interpreter's lock.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use whaam_ir::{self as ir, Result, bail};
use whaam_popart::StateWrite;

use crate::convert::error::compute;
use crate::convert::tensor::{Input, Tensor, Value};
use crate::session::Plan;

/// A tensor's type, which Python gets as a dict.
#[derive(IntoPyObject)]
pub(crate) struct TensorType {
    dtype: &'static str,
    /// A length that depends on data is `None`.
    shape: Vec<Option<usize>>,
}

impl From<&ir::TensorType> for TensorType {
    fn from(ty: &ir::TensorType) -> Self {
        Self { dtype: ty.dtype.name(), shape: ty.shape.iter().map(|dim| dim.size()).collect() }
    }
}

/// One of Python's arrays, where it lies.
fn view(value: &Value) -> Result<ir::TensorView<'_>> {
    let Value::Numbers(numbers) = value else {
        bail!(Unsupported, "PopART's tensors hold numbers, not strings or sequences");
    };
    ir::TensorView::from_bytes(numbers.dtype, &numbers.shape, numbers.bytes()?)
}

/// Copies one of the compiler's tensors for Python.
fn to_python(tensor: &ir::Tensor) -> Result<Tensor> {
    whaam::Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes()).map(Tensor)
}

/// Python's arrays with their names, where they lie.
fn borrow(inputs: &[Input]) -> Result<Vec<(&str, ir::TensorView<'_>)>> {
    inputs.iter().map(|input| Ok((input.name.as_str(), view(&input.value)?))).collect()
}

/// Copies of a model's initializers, with their names. Unlike its inputs, they may hold strings.
fn copy(initializers: &[Input]) -> Result<Vec<(String, ir::Tensor)>> {
    let mut copies = Vec::new();
    for Input { name, value } in initializers {
        let tensor = match value {
            Value::Numbers(_) => view(value)?.to_tensor()?,
            Value::Owned(tensor) => ir::Tensor::from_texts(tensor.shape(), tensor.strings()?)?,
        };
        copies.push((name.clone(), tensor));
    }
    Ok(copies)
}

/// The type of each output of the ONNX model `graph`, and its value if that is a small constant.
#[pyfunction]
pub(crate) fn infer(
    py: Python<'_>,
    graph: &[u8],
    constants: Vec<Input>,
    replicas: usize,
) -> PyResult<Vec<(TensorType, Option<Tensor>)>> {
    compute(py, || {
        let mut outputs = Vec::new();
        for output in whaam_popart::infer(graph, copy(&constants)?, replicas)? {
            let numbers = output.value.filter(|value| !value.dtype().is_object());
            outputs.push(((&output.ty).into(), numbers.as_ref().map(to_python).transpose()?));
        }
        Ok(outputs)
    })
}

/// The domain and the name of each op, with the first version that has it.
#[pyfunction]
pub(crate) fn supported() -> Vec<(&'static str, &'static str, i64)> {
    whaam_onnx::supported().collect()
}

/// Writes `parts` one after the other, to a file that appears whole or not at all.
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

/// Each method is the one of that name on [`whaam_popart::Session`].
#[pyclass(module = "whaam._native")]
pub(crate) struct PopartSession(whaam_popart::Session);

#[pymethods]
impl PopartSession {
    #[new]
    fn new(py: Python<'_>, graph: &[u8], weights: Vec<Input>, request: &str) -> PyResult<Self> {
        compute(py, || whaam_popart::Session::new(graph, copy(&weights)?, request).map(Self))
    }

    fn types(&self) -> HashMap<&str, TensorType> {
        self.0.types().iter().map(|(name, ty)| (name.as_str(), ty.into())).collect()
    }

    fn inputs(&self) -> Vec<String> {
        self.0.inputs()
    }

    fn prepare(&self, py: Python<'_>) -> PyResult<()> {
        compute(py, || self.0.prepare())
    }

    fn run(&self, py: Python<'_>, inputs: Vec<Input>, index: usize) -> PyResult<Vec<Tensor>> {
        compute(py, || self.0.run(&borrow(&inputs)?, index)?.iter().map(to_python).collect())
    }

    fn plan(&self, py: Python<'_>, inputs: Vec<Input>, index: usize) -> PyResult<Plan> {
        compute(py, || self.0.plan(&borrow(&inputs)?, index).map(Plan::from))
    }

    fn abandon_step(&self, py: Python<'_>) -> PyResult<()> {
        compute(py, || self.0.abandon_step())
    }

    fn set_optimizer(&mut self, py: Python<'_>, optimizer: &str) -> PyResult<()> {
        compute(py, || self.0.set_optimizer(optimizer))
    }

    fn state_names(&self) -> Vec<String> {
        self.0.state_names()
    }

    fn read(&self, py: Python<'_>, name: &str, replica: usize) -> PyResult<Tensor> {
        compute(py, || to_python(&self.0.read(name, replica)?))
    }

    /// Each of `values` is a name, the replicas that take the value, and the value.
    fn write(&self, py: Python<'_>, values: Vec<(String, Vec<usize>, Value)>) -> PyResult<()> {
        compute(py, || {
            let mut writes = Vec::new();
            // By reference, since Python's buffers are best released while its lock is held.
            for (name, replicas, value) in &values {
                let value = view(value)?.to_tensor()?;
                writes.push(StateWrite { name: name.clone(), replicas: replicas.clone(), value });
            }
            self.0.write(writes)
        })
    }

    fn random_state(&self, py: Python<'_>) -> PyResult<Vec<i64>> {
        compute(py, || self.0.random_state())
    }

    fn set_random_state(&self, py: Python<'_>, state: Vec<i64>) -> PyResult<()> {
        compute(py, || self.0.set_random_state(&state))
    }
}

//! Tensors cross the boundary as a type name, a shape and their elements.
//!
//! `python/whaam/_arrays.py` is the other side. The numbers of an input stay in NumPy's memory, and
//! NumPy takes over those of a result, so neither is copied.

use std::ffi::c_int;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::ffi;
use pyo3::prelude::*;
use whaam::{DType, Error, ErrorKind, Result, TensorView};

use crate::convert::error::raise;

/// A value that Python gives.
pub(crate) enum Value {
    Numbers(Numbers),
    /// Strings and containers are copied.
    Owned(whaam::Tensor),
}

/// Numbers in Python's memory.
pub(crate) struct Numbers {
    pub dtype: DType,
    pub shape: Vec<usize>,
    buffer: PyUntypedBuffer,
}

impl FromPyObject<'_, '_> for Value {
    type Error = PyErr;

    /// Takes `(dtype, shape, elements)`, where those are bytes, strings or a container's items.
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (name, shape, elements): (String, Vec<usize>, Bound<'_, PyAny>) = object.extract()?;
        let tensor = match DType::from_name(&name) {
            None => {
                Err(Error::new(ErrorKind::Input, format!("arrays of {name} are not supported")))
            }
            Some(DType::String) => {
                whaam::Tensor::from_strings(elements.extract::<Vec<String>>()?, &shape)
            }
            Some(dtype @ (DType::Sequence | DType::Optional | DType::Map)) => {
                container(dtype, &elements.extract::<Vec<Self>>()?)
            }
            Some(dtype) => {
                let buffer = PyUntypedBuffer::get(&elements)?;
                return Ok(Self::Numbers(Numbers { dtype, shape, buffer }));
            }
        };
        tensor.map(Self::Owned).map_err(|error| raise(object.py(), &error))
    }
}

fn container(dtype: DType, items: &[Value]) -> Result<whaam::Tensor> {
    match (dtype, items) {
        (DType::Map, [keys, values]) => whaam::Tensor::map(keys.to_tensor()?, values.to_tensor()?),
        (DType::Optional, _) => {
            Ok(whaam::Tensor::optional(items.first().map(Value::to_tensor).transpose()?))
        }
        _ => Ok(whaam::Tensor::sequence(
            items.iter().map(Value::to_tensor).collect::<Result<Vec<_>>>()?,
        )),
    }
}

impl Numbers {
    pub fn bytes(&self) -> Result<&[u8]> {
        if !self.buffer.is_c_contiguous() {
            return Err(Error::new(ErrorKind::Internal, "an array is not contiguous"));
        }
        let len = self.buffer.len_bytes();
        // The pointer of an empty buffer may be null.
        if len == 0 {
            return Ok(&[]);
        }
        // SAFETY: the buffer is contiguous, and its exporter keeps it in place until `self` is
        // dropped. As with NumPy's own functions, the caller must not write to it meanwhile.
        Ok(unsafe { std::slice::from_raw_parts(self.buffer.buf_ptr().cast::<u8>(), len) })
    }
}

impl Value {
    fn view(&self) -> Result<TensorView<'_>> {
        match self {
            Self::Numbers(numbers) => {
                TensorView::from_bytes(numbers.dtype, &numbers.shape, numbers.bytes()?)
            }
            Self::Owned(tensor) => Ok(tensor.view()),
        }
    }

    pub fn to_tensor(&self) -> Result<whaam::Tensor> {
        match self {
            Self::Numbers(numbers) => {
                whaam::Tensor::from_bytes(numbers.dtype, &numbers.shape, numbers.bytes()?)
            }
            Self::Owned(tensor) => Ok(tensor.clone()),
        }
    }
}

/// A value with its name.
pub(crate) struct Input {
    pub name: String,
    pub value: Value,
}

impl FromPyObject<'_, '_> for Input {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (name, value) = object.extract()?;
        Ok(Self { name, value })
    }
}

/// Borrows `inputs` for a session or a trainer.
pub(crate) fn feed(inputs: &[Input]) -> Result<Vec<(&str, TensorView<'_>)>> {
    inputs.iter().map(|input| Ok((input.name.as_str(), input.value.view()?))).collect()
}

/// Copies `inputs`, for what keeps them after the call.
pub(crate) fn copies(inputs: &[Input]) -> Result<Vec<(&str, whaam::Tensor)>> {
    inputs.iter().map(|input| Ok((input.name.as_str(), input.value.to_tensor()?))).collect()
}

/// A result, whose bytes NumPy takes over without a copy.
#[pyclass(module = "whaam._native")]
pub(crate) struct Tensor(pub whaam::Tensor);

#[pymethods]
impl Tensor {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    fn strings(&self, py: Python<'_>) -> PyResult<Vec<&str>> {
        self.0.strings().map_err(|error| raise(py, &error))
    }

    fn items(&self, py: Python<'_>) -> PyResult<Vec<Self>> {
        let items = self.0.items().map_err(|error| raise(py, &error))?;
        Ok(items.into_iter().map(Self).collect())
    }

    /// An array made from this keeps it alive. Bytes that a weight still shares are copied first, and
    /// nothing else can reach them afterwards.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let py = this.py();
        let mut tensor = this.try_borrow_mut()?;
        let bytes = tensor.0.as_bytes_mut().map_err(|error| raise(py, &error))?;
        let len = bytes.len() as ffi::Py_ssize_t;
        let start = bytes.as_mut_ptr().cast();
        let is_read_only = 0;
        // SAFETY: Python passes a view to fill. It then holds a reference to this object, whose bytes
        // are no longer shared, and so never move again.
        let status =
            unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, is_read_only, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(py)) }
    }
}

/// Results by name, which become a list of pairs.
pub(crate) type Outputs = Vec<(String, Tensor)>;

pub(crate) fn outputs(tensors: whaam::Tensors) -> Outputs {
    tensors.into_iter().map(|(name, tensor)| (name, Tensor(tensor))).collect()
}

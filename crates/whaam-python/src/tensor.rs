//! Tensors cross the boundary as a type name, a shape and their elements.

use pyo3::buffer::PyBuffer;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use whaam::internal::ir::{self, ensure, error};
use whaam::{DType, Result, TensorView};

/// Numbers stay where they are, and all else is copied.
pub(crate) enum Value {
    Borrowed(DType, Vec<usize>, PyBuffer<u8>),
    Owned(ir::Tensor),
}

impl FromPyObject<'_, '_> for Value {
    type Error = PyErr;

    /// Takes `(dtype, shape, elements)`, where those are bytes, strings or a container's items.
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (name, shape, elements): (String, Vec<usize>, Bound<'_, PyAny>) = object.extract()?;
        let made = match DType::from_name(&name) {
            None => Err(error!(Input, "arrays of {name} are not supported")),
            Some(DType::String) => {
                ir::Tensor::from_texts(&shape, elements.extract::<Vec<String>>()?)
            }
            Some(dtype) if dtype.is_container() => {
                let items: Result<Vec<_>> =
                    elements.extract::<Vec<Self>>()?.iter().map(Self::to_tensor).collect();
                items
                    .map(|items| ir::Tensor::container(dtype, items.into_iter().map(|item| item.0)))
            }
            Some(dtype) => return Ok(Self::Borrowed(dtype, shape, elements.extract()?)),
        };
        made.map(Self::Owned).map_err(|error| crate::error::raise(object.py(), &error))
    }
}

impl Value {
    fn view(&self) -> Result<ir::TensorView<'_>> {
        let (dtype, shape, buffer) = match self {
            Self::Borrowed(dtype, shape, buffer) => (*dtype, shape, buffer),
            Self::Owned(tensor) => return Ok(tensor.view()),
        };
        ensure!(buffer.is_c_contiguous(), Internal, "an array is not contiguous");
        let bytes = match buffer.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous, and its exporter keeps it in place until `self` is
            // dropped. As with NumPy's own functions, the caller must not write to it meanwhile.
            len => unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast::<u8>(), len) },
        };
        ir::TensorView::from_bytes(dtype, shape, bytes)
    }

    pub fn to_tensor(&self) -> Result<whaam::Tensor> {
        self.view()?.to_tensor().map(whaam::Tensor)
    }
}

/// A value with its name.
#[derive(FromPyObject)]
pub(crate) struct Input(String, Value);

impl Input {
    pub fn view(&self) -> Result<(&str, TensorView<'_>)> {
        Ok((&self.0, TensorView(self.1.view()?)))
    }
}

pub(crate) fn feed(inputs: &[Input]) -> Result<Vec<(&str, TensorView<'_>)>> {
    inputs.iter().map(Input::view).collect()
}

/// The bytes of a result, which NumPy takes over without a copy.
#[pyclass(module = "whaam._native")]
pub(crate) struct Tensor(pub ir::Tensor);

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

    fn strings(&self) -> Vec<&str> {
        self.0.texts().collect()
    }

    fn items(&self) -> Vec<Self> {
        self.0.items().iter().flatten().map(|item| Self(ir::Tensor::clone(item))).collect()
    }

    /// An array made from this keeps it alive. Bytes that a weight still shares are copied first, and
    /// nothing else can reach them afterwards.
    #[getter]
    fn __array_interface__<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let bytes = self.0.bytes_mut().map_err(|error| crate::error::raise(py, &error))?;
        let interface = PyDict::new(py);
        interface.set_item(intern!(py, "version"), 3)?;
        interface.set_item(intern!(py, "typestr"), intern!(py, "|u1"))?;
        interface.set_item(intern!(py, "shape"), (bytes.len(),))?;
        interface.set_item(intern!(py, "data"), (bytes.as_mut_ptr().expose_provenance(), false))?;
        Ok(interface)
    }
}

pub(crate) type Outputs = Vec<(String, Tensor)>;

pub(crate) fn outputs(tensors: whaam::Tensors) -> Outputs {
    tensors.into_iter().map(|(name, tensor)| (name, Tensor(tensor.0))).collect()
}

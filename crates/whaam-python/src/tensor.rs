//! Tensors cross the boundary as a type name, a shape and a buffer of bytes.

use pyo3::buffer::PyBuffer;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use whaam::internal::ir::{self, ensure, error};
use whaam::{DType, Result, TensorView};

/// A named array: `(name, dtype, shape, bytes)`.
#[derive(FromPyObject)]
pub(crate) struct Input(String, String, Vec<usize>, PyBuffer<u8>);

impl Input {
    pub fn view(&self) -> Result<(&str, TensorView<'_>)> {
        let Self(name, dtype, shape, buffer) = self;
        let dtype = DType::from_name(dtype)
            .ok_or_else(|| error!(Input, "input '{name}': arrays of {dtype} are not supported"))?;
        ensure!(buffer.is_c_contiguous(), Internal, "input '{name}' is not contiguous");
        let bytes = match buffer.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous, and its exporter keeps it in place until `self` is
            // dropped. As with NumPy's own functions, the caller must not write to it meanwhile.
            len => unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast::<u8>(), len) },
        };
        Ok((name, TensorView(ir::TensorView::from_bytes(dtype, shape, bytes)?)))
    }
}

pub(crate) fn feed(inputs: &[Input]) -> Result<Vec<(&str, TensorView<'_>)>> {
    inputs.iter().map(Input::view).collect()
}

/// The bytes of a result, which NumPy takes over without a copy.
#[pyclass(module = "whaam._native")]
pub(crate) struct Tensor(ir::Tensor);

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

//! Makes a Rust [`CustomOp`] of a Python `whaam.CustomOp`.
//!
//! Each of the op's functions calls a private method of the Python object, in `_custom.py`, which
//! converts tensors to NumPy's arrays and back around the user's own function.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use whaam::{Attribute, Attributes, CustomOp, DType, Failure, TensorType};

use crate::convert::config::field;
use crate::convert::error::remember;
use crate::convert::tensor::{Tensor, Value};
use crate::model::Axis;

/// The op that calls the functions of `object`, which is a `whaam.CustomOp`.
pub(crate) fn op(object: Bound<'_, PyAny>) -> PyResult<CustomOp> {
    let domain: String = field(&object, "domain")?;
    let name: String = field(&object, "name")?;
    let has_gradient = !object.getattr("gradient")?.is_none();
    let python_op = Arc::new(PythonOp { object: object.unbind() });

    let for_compute = Arc::clone(&python_op);
    let for_shape = Arc::clone(&python_op);
    let mut op = CustomOp::new(domain, name, move |inputs, attributes| {
        for_compute.compute(inputs, attributes)
    })
    .shape(move |inputs, attributes| for_shape.infer(inputs, attributes));
    if has_gradient {
        op = op.gradient(move |inputs, outputs, output_gradients, attributes| {
            python_op.gradient(inputs, outputs, output_gradients, attributes)
        });
    }
    Ok(op)
}

/// A `whaam.CustomOp`.
struct PythonOp {
    object: Py<PyAny>,
}

/// A tensor's type as Python has it: the name of its element type, and its axes.
type PythonType = (String, Vec<Option<Axis>>);

impl PythonOp {
    fn infer(
        &self,
        inputs: &[TensorType],
        attributes: &Attributes,
    ) -> Result<Vec<TensorType>, Failure> {
        let mut input_types: Vec<PythonType> = Vec::new();
        for (dtype, shape) in inputs {
            input_types.push((dtype.name().into(), shape.iter().cloned().map(Axis::of).collect()));
        }
        let inferred: Vec<PythonType> =
            self.call("_infer", (input_types, python_attributes(attributes)))?;

        let mut outputs = Vec::new();
        for (name, shape) in inferred {
            let dtype =
                DType::from_name(&name).ok_or_else(|| format!("{name} is not supported"))?;
            outputs.push((dtype, shape.into_iter().map(Axis::dimension).collect()));
        }
        Ok(outputs)
    }

    fn compute(
        &self,
        inputs: &[whaam::Tensor],
        attributes: &Attributes,
    ) -> Result<Vec<whaam::Tensor>, Failure> {
        let outputs: Vec<Value> =
            self.call("_compute", (python_tensors(inputs), python_attributes(attributes)))?;
        outputs.iter().map(|output| Ok(output.to_tensor()?)).collect()
    }

    fn gradient(
        &self,
        inputs: &[whaam::Tensor],
        outputs: &[whaam::Tensor],
        output_gradients: &[whaam::Tensor],
        attributes: &Attributes,
    ) -> Result<Vec<Option<whaam::Tensor>>, Failure> {
        let arguments = (
            python_tensors(inputs),
            python_tensors(outputs),
            python_tensors(output_gradients),
            python_attributes(attributes),
        );
        let returned: Vec<Option<Value>> = self.call("_gradient", arguments)?;

        let mut gradients = Vec::new();
        for gradient in &returned {
            gradients.push(gradient.as_ref().map(Value::to_tensor).transpose()?);
        }
        Ok(gradients)
    }

    /// Calls one of the object's methods. An exception is remembered, so that it can be given as the
    /// cause of the error that ends the run.
    fn call<T: for<'py> FromPyObjectOwned<'py>>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<T, Failure> {
        let result: PyResult<T> = Python::attach(|py| {
            let returned = self.object.bind(py).call_method1(method, arguments)?;
            returned.extract().map_err(Into::into)
        });
        result.map_err(|cause| remember(cause).into())
    }
}

/// The value of an attribute, in a form that converts to a Python object.
#[derive(IntoPyObject)]
enum PythonAttribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    Tensor(Tensor),
}

impl PythonAttribute {
    fn of(attribute: &Attribute) -> Option<Self> {
        Some(match attribute.clone() {
            Attribute::Int(value) => Self::Int(value),
            Attribute::Ints(values) => Self::Ints(values),
            Attribute::Float(value) => Self::Float(value),
            Attribute::Floats(values) => Self::Floats(values),
            Attribute::String(text) => Self::String(text),
            Attribute::Strings(texts) => Self::Strings(texts),
            Attribute::Tensor(tensor) => Self::Tensor(Tensor(tensor)),
            // The enum is open to more variants, but has no others.
            _ => return None,
        })
    }
}

fn python_attributes(attributes: &Attributes) -> BTreeMap<String, Option<PythonAttribute>> {
    attributes.iter().map(|(name, value)| (name.clone(), PythonAttribute::of(value))).collect()
}

fn python_tensors(tensors: &[whaam::Tensor]) -> Vec<Tensor> {
    tensors.iter().cloned().map(Tensor).collect()
}

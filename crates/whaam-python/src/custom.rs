//! `whaam.CustomOp`.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use whaam::{Attribute, Attributes, CustomOp, DType, Failure, TensorType};

use crate::config::field;
use crate::error::remember;
use crate::model::Axis;
use crate::tensor::{Tensor, Value};

#[derive(IntoPyObject)]
enum Setting {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    Tensor(Tensor),
}

fn settings(attributes: &Attributes) -> BTreeMap<String, Option<Setting>> {
    let setting = |attribute| match attribute {
        Attribute::Int(value) => Some(Setting::Int(value)),
        Attribute::Ints(values) => Some(Setting::Ints(values)),
        Attribute::Float(value) => Some(Setting::Float(value)),
        Attribute::Floats(values) => Some(Setting::Floats(values)),
        Attribute::String(text) => Some(Setting::String(text)),
        Attribute::Strings(texts) => Some(Setting::Strings(texts)),
        Attribute::Tensor(tensor) => Some(Setting::Tensor(Tensor(tensor))),
        _ => None,
    };
    attributes.iter().map(|(name, value)| (name.clone(), setting(value.clone()))).collect()
}

fn tensors(tensors: &[whaam::Tensor]) -> Vec<Tensor> {
    tensors.iter().map(|tensor| Tensor(tensor.clone())).collect()
}

fn call<T: for<'py> FromPyObjectOwned<'py>>(
    op: &Py<PyAny>,
    method: &str,
    arguments: impl for<'py> PyCallArgs<'py>,
) -> Result<T, Failure> {
    let result = Python::attach(|py| {
        op.bind(py).call_method1(method, arguments)?.extract().map_err(Into::<PyErr>::into)
    });
    result.map_err(|cause| remember(cause).into())
}

fn infer(
    op: &Py<PyAny>,
    inputs: &[TensorType],
    attributes: &Attributes,
) -> Result<Vec<TensorType>, Failure> {
    let inputs: Vec<(_, Vec<_>)> = inputs
        .iter()
        .map(|ty| (ty.0.name(), ty.1.iter().cloned().map(Axis::of).collect()))
        .collect();
    let outputs: Vec<(String, Vec<Option<Axis>>)> =
        call(op, "_infer", (inputs, settings(attributes)))?;
    let ty = |(dtype, shape): (String, Vec<_>)| {
        Ok((
            DType::from_name(&dtype).ok_or(format!("{dtype} is not supported"))?,
            shape.into_iter().map(Axis::dimension).collect(),
        ))
    };
    outputs.into_iter().map(ty).collect()
}

pub(crate) fn op(object: Bound<'_, PyAny>) -> PyResult<CustomOp> {
    let (domain, name): (String, String) = (field(&object, "domain")?, field(&object, "name")?);
    let has_gradient = !object.getattr("gradient")?.is_none();
    let [forward, shape, backward] = std::array::from_fn({
        let shared = Arc::new(object.unbind());
        move |_| Arc::clone(&shared)
    });
    let op = CustomOp::new(domain, name, move |inputs, attributes| {
        let outputs: Vec<Value> =
            call(&forward, "_compute", (tensors(inputs), settings(attributes)))?;
        outputs.iter().map(|output| Ok(output.to_tensor()?)).collect()
    });
    let op = op.shape(move |inputs, attributes| infer(&shape, inputs, attributes));
    Ok(match has_gradient {
        true => op.gradient(move |inputs, outputs, seeds, attributes| {
            let gradients: Vec<Option<Value>> = call(
                &backward,
                "_gradient",
                ([inputs, outputs, seeds].map(tensors), settings(attributes)),
            )?;
            gradients
                .iter()
                .map(|gradient| Ok(gradient.as_ref().map(Value::to_tensor).transpose()?))
                .collect()
        }),
        false => op,
    })
}

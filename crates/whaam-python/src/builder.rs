//! `whaam.Builder`. Values cross as their names.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use whaam::{Attribute, DType, Value};
use whaam_ir::error;

use crate::config;
use crate::error::{compute, raise};
use crate::model::{Axis, Model};
use crate::tensor;

#[pyclass(module = "whaam._native")]
pub(crate) struct Builder(pub whaam::Builder);

#[derive(FromPyObject)]
enum Setting {
    Int(i64),
    Float(f32),
    String(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Tensor(tensor::Value),
}

impl Setting {
    fn attribute(self) -> whaam::Result<Attribute> {
        Ok(match self {
            Self::Int(value) => Attribute::Int(value),
            Self::Float(value) => Attribute::Float(value),
            Self::String(text) => Attribute::String(text),
            Self::Ints(values) => Attribute::Ints(values),
            Self::Floats(values) => Attribute::Floats(values),
            Self::Strings(texts) => Attribute::Strings(texts),
            Self::Tensor(value) => Attribute::Tensor(value.to_tensor()?),
        })
    }
}

#[pymethods]
impl Builder {
    #[new]
    fn new() -> Self {
        Self(whaam::Builder::new())
    }

    fn call(&mut self, model: &Model, prefix: &str) -> BTreeMap<String, String> {
        self.0
            .call(&model.0, prefix)
            .into_iter()
            .map(|(name, value)| (name, (&value).into()))
            .collect()
    }

    fn input(
        &mut self,
        py: Python<'_>,
        name: &str,
        dtype: &str,
        shape: Vec<Option<Axis>>,
    ) -> PyResult<String> {
        let dtype = DType::from_name(dtype)
            .ok_or_else(|| raise(py, &error!(Options, "inputs of {dtype} are not supported")))?;
        Ok((&self.0.input(name, dtype, &Vec::from_iter(shape.into_iter().map(Axis::dimension))))
            .into())
    }

    fn constant(&mut self, py: Python<'_>, value: tensor::Value) -> PyResult<String> {
        compute(py, || Ok((&self.0.constant(value.to_tensor()?)).into()))
    }

    fn op(
        &mut self,
        py: Python<'_>,
        op_type: &str,
        inputs: Vec<String>,
        attributes: Vec<(String, Setting)>,
        outputs: usize,
    ) -> PyResult<Vec<String>> {
        let (names, settings): (Vec<_>, Vec<_>) = attributes.into_iter().unzip();
        let values = compute(py, || {
            settings.into_iter().map(Setting::attribute).collect::<whaam::Result<Vec<_>>>()
        })?;
        let attributes: Vec<_> = names.iter().map(String::as_str).zip(values).collect();
        let inputs: Vec<_> = inputs.into_iter().map(Value::named).collect();
        Ok(self
            .0
            .op_with_outputs(op_type, &Vec::from_iter(&inputs), &attributes, outputs)
            .iter()
            .map(String::from)
            .collect())
    }

    fn loss(&mut self, loss: &Bound<'_, PyAny>) -> PyResult<String> {
        Ok((&self.0.loss(config::loss(loss)?)).into())
    }
}

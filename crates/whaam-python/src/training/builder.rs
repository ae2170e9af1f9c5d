//! The native half of `whaam.Builder`, which records a custom loss.
//!
//! `_builder.py` makes constants of numbers and arrays, and wraps each value so that it has Python's
//! operators. These methods only convert their arguments and pass them on.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use whaam::{Attribute, Call, DType};
use whaam_ir::error;

use crate::convert::error::{compute, raise};
use crate::convert::{config, tensor};
use crate::model::{Axis, Model, TensorInfo};

#[pyclass(module = "whaam._native")]
pub(crate) struct Builder(whaam::Builder);

/// All that a [`Builder`] has recorded, as a trainer takes it.
#[pyclass(module = "whaam._native", frozen)]
pub(crate) struct CustomLoss(pub whaam::Loss);

/// A tensor in a [`Builder`]. Python can only hand it back.
#[pyclass(module = "whaam._native", frozen)]
pub(crate) struct BuilderValue(pub whaam::Value);

/// The value of an op's attribute, as Python gives it. The first variant that fits is taken, so
/// integers come before floats.
#[derive(FromPyObject)]
enum GivenAttribute {
    Int(i64),
    Float(f32),
    String(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Tensor(tensor::Value),
}

impl GivenAttribute {
    fn into_attribute(self) -> whaam::Result<Attribute> {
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

    fn call(
        &mut self,
        model: &Model,
        prefix: &str,
        inputs: BTreeMap<String, PyRef<'_, BuilderValue>>,
        outputs: Option<Vec<String>>,
    ) -> BTreeMap<String, BuilderValue> {
        let mut call = Call::new().prefix(prefix);
        for (name, value) in inputs {
            call = call.input(name, &value.0);
        }
        if let Some(names) = outputs {
            call = call.outputs(names);
        }
        let results = self.0.call_with(&model.0, call);
        results.into_iter().map(|(name, value)| (name, BuilderValue(value))).collect()
    }

    fn parameter(&mut self, name: &str) -> BuilderValue {
        BuilderValue(self.0.parameter(name))
    }

    fn grad(&mut self, of: &BuilderValue, wrt: &BuilderValue) -> BuilderValue {
        BuilderValue(self.0.grad(&of.0, &wrt.0))
    }

    fn as_number(&mut self, value: &BuilderValue) -> BuilderValue {
        BuilderValue(self.0.as_number(&value.0))
    }

    fn as_float(&mut self, value: &BuilderValue) -> BuilderValue {
        BuilderValue(self.0.as_float(&value.0))
    }

    fn promoted(&mut self, value: &BuilderValue, other: &BuilderValue) -> BuilderValue {
        BuilderValue(self.0.promoted(&value.0, &other.0))
    }

    fn floor_divide(&mut self, dividend: &BuilderValue, divisor: &BuilderValue) -> BuilderValue {
        BuilderValue(self.0.floor_divide(&dividend.0, &divisor.0))
    }

    fn type_of(
        &self,
        py: Python<'_>,
        value: &BuilderValue,
        model: &Model,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<TensorInfo> {
        let options = config::options(options)?;
        compute(py, || self.0.type_of(&value.0, &model.0, &options).map(TensorInfo::from))
    }

    fn input(
        &mut self,
        py: Python<'_>,
        name: &str,
        dtype: &str,
        shape: Vec<Option<Axis>>,
    ) -> PyResult<BuilderValue> {
        let Some(dtype) = DType::from_name(dtype) else {
            return Err(raise(py, &error!(Options, "inputs of {dtype} are not supported")));
        };
        let shape: Vec<_> = shape.into_iter().map(Axis::dimension).collect();
        Ok(BuilderValue(self.0.input(name, dtype, &shape)))
    }

    fn constant(&mut self, py: Python<'_>, value: tensor::Value) -> PyResult<BuilderValue> {
        let tensor = compute(py, || value.to_tensor())?;
        Ok(BuilderValue(self.0.constant(tensor)))
    }

    fn op(
        &mut self,
        py: Python<'_>,
        op_type: &str,
        inputs: Vec<PyRef<'_, BuilderValue>>,
        attributes: Vec<(String, GivenAttribute)>,
        output_count: usize,
    ) -> PyResult<Vec<BuilderValue>> {
        let (names, given): (Vec<_>, Vec<_>) = attributes.into_iter().unzip();
        let values: Vec<_> =
            compute(py, || given.into_iter().map(GivenAttribute::into_attribute).collect())?;
        let attributes: Vec<_> = names.iter().map(String::as_str).zip(values).collect();

        let inputs: Vec<_> = inputs.iter().map(|input| &input.0).collect();
        let outputs = self.0.op_with_outputs(op_type, &inputs, &attributes, output_count);
        Ok(outputs.into_iter().map(BuilderValue).collect())
    }

    fn loss(&mut self, loss: &Bound<'_, PyAny>) -> PyResult<BuilderValue> {
        Ok(BuilderValue(self.0.loss(config::loss(loss)?)))
    }

    fn finish(&self, result: &BuilderValue) -> CustomLoss {
        CustomLoss(self.0.clone().finish(&result.0))
    }
}

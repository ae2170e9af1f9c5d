//! The native side of `whaam.Model`. What it describes crosses as dicts.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyList;
use whaam::{DType, Dimension, Grad, Head};

use crate::convert::config;
use crate::convert::error::{compute, warn};

#[pyclass(frozen, module = "whaam._native")]
pub(crate) struct Model(pub whaam::Model);

/// Takes the model out of a list of one. An argument would keep it alive until the call returns, but
/// this way its weights can be freed as they are compiled, if nothing else refers to it.
pub(crate) fn take_model(list: &Bound<'_, PyList>) -> PyResult<whaam::Model> {
    Ok(list.call_method0("pop")?.cast::<Model>()?.get().0.clone())
}

/// The length of an axis, as an int or a str. `None` stands for an open one without a name.
#[derive(FromPyObject, IntoPyObject)]
pub(crate) enum Axis {
    Fixed(usize),
    Named(String),
}

impl Axis {
    pub fn dimension(axis: Option<Self>) -> Dimension {
        match axis {
            Some(Self::Fixed(len)) => Dimension::Fixed(len),
            Some(Self::Named(name)) => Dimension::Named(name),
            None => Dimension::Unnamed,
        }
    }

    pub fn of(dimension: Dimension) -> Option<Self> {
        match dimension {
            Dimension::Fixed(len) => Some(Self::Fixed(len)),
            Dimension::Named(name) => Some(Self::Named(name)),
            _ => None,
        }
    }
}

#[derive(FromPyObject)]
enum Classes {
    Count(usize),
    Names(Vec<String>),
}

#[derive(IntoPyObject)]
pub(crate) struct TensorInfo {
    name: String,
    dtype: Option<&'static str>,
    shape: Option<Vec<Option<Axis>>>,
    holds: Vec<&'static str>,
}

impl From<whaam::TensorInfo> for TensorInfo {
    fn from(info: whaam::TensorInfo) -> Self {
        Self {
            name: info.name,
            dtype: info.dtype.map(DType::name),
            shape: info.shape.map(|shape| shape.into_iter().map(Axis::of).collect()),
            holds: info.holds.into_iter().map(DType::name).collect(),
        }
    }
}

#[derive(IntoPyObject)]
struct Parameter {
    name: String,
    origin: Option<String>,
    shape: Vec<usize>,
    dtype: &'static str,
    trainable: bool,
    reason: String,
}

impl From<whaam::Parameter> for Parameter {
    fn from(parameter: whaam::Parameter) -> Self {
        let whaam::Parameter { name, origin, shape, dtype, trainable, reason, .. } = parameter;
        Self { name, origin, shape, dtype: dtype.name(), trainable, reason }
    }
}

impl Model {
    /// The model as it is written, after any warning about that.
    fn exported(&self, py: Python<'_>) -> PyResult<whaam::Model> {
        let export = compute(py, || self.0.to_export())?;
        warn(py, export.warning)?;
        Ok(export.model)
    }
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        compute(py, || whaam::Model::load(path).map(Self))
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: &[u8]) -> PyResult<Self> {
        compute(py, || whaam::Model::from_bytes(bytes).map(Self))
    }

    fn grad(
        &self,
        py: Python<'_>,
        of: &Bound<'_, PyAny>,
        wrt: Vec<String>,
        cotangent: Option<String>,
    ) -> PyResult<Self> {
        let mut gradients = Grad::new(config::loss(of)?, wrt);
        if let Some(name) = cotangent {
            gradients = gradients.cotangent(name);
        }
        compute(py, || whaam::grad(&self.0, &gradients).map(Self))
    }

    fn jacobian(&self, py: Python<'_>, of: &Bound<'_, PyAny>, wrt: Vec<String>) -> PyResult<Self> {
        let gradients = Grad::new(config::loss(of)?, wrt);
        compute(py, || whaam::jacobian(&self.0, &gradients).map(Self))
    }

    fn with_head(
        &self,
        py: Python<'_>,
        tensor: String,
        classes: Option<Classes>,
        pool: &str,
        mask: Option<String>,
    ) -> PyResult<Self> {
        let mut head = match classes {
            Some(Classes::Count(count)) => Head::new(tensor).classes(count),
            Some(Classes::Names(names)) => Head::new(tensor).class_names(names),
            None => Head::new(tensor),
        };
        if let Some(name) = mask {
            head = head.mask(name);
        }
        compute(py, || self.0.with_head(&head.pool(pool.parse()?)).map(Self))
    }

    fn inputs(&self) -> Vec<TensorInfo> {
        self.0.inputs().into_iter().map(TensorInfo::from).collect()
    }

    fn outputs(&self) -> Vec<TensorInfo> {
        self.0.outputs().into_iter().map(TensorInfo::from).collect()
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.0.parameters().into_iter().map(Parameter::from).collect()
    }

    fn classes(&self) -> Option<Vec<String>> {
        self.0.classes()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let model = self.exported(py)?;
        compute(py, || model.save(path))
    }

    fn to_bytes(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let model = self.exported(py)?;
        compute(py, || model.to_bytes())
    }
}

//! `whaam.Model`.

use std::path::PathBuf;

use pyo3::prelude::*;
use whaam::{Dimension, Grad, Head, TensorInfo};

use crate::error::{compute, warn};

#[pyclass(frozen, module = "whaam._native")]
pub(crate) struct Model(pub whaam::Model);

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

type Info = (String, Option<&'static str>, Option<Vec<Option<Axis>>>);
type Parameter = (String, Option<String>, Vec<usize>, &'static str, bool, String);

fn info(TensorInfo { name, dtype, shape, .. }: TensorInfo) -> Info {
    (
        name,
        dtype.map(whaam::DType::name),
        shape.map(|shape| shape.into_iter().map(Axis::of).collect()),
    )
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
        let gradients =
            cotangent.into_iter().fold(Grad::new(crate::config::loss(of)?, wrt), Grad::cotangent);
        compute(py, || whaam::grad(&self.0, &gradients).map(Self))
    }

    fn with_head(
        &self,
        py: Python<'_>,
        tensor: String,
        classes: Option<Classes>,
        pool: &str,
        mask: Option<String>,
    ) -> PyResult<Self> {
        let head = mask.into_iter().fold(Head::new(tensor), Head::mask);
        let head = match classes {
            Some(Classes::Count(count)) => head.classes(count),
            Some(Classes::Names(names)) => head.class_names(names),
            None => head,
        };
        compute(py, || self.0.with_head(&head.pool(pool.parse()?)).map(Self))
    }

    fn inputs(&self) -> Vec<Info> {
        self.0.inputs().into_iter().map(info).collect()
    }

    /// For each input that is a container, its type and those inside it.
    fn containers(&self) -> Vec<(String, Vec<&'static str>)> {
        let inputs = self.0.document().inputs().into_iter().filter(|input| !input.holds.is_empty());
        inputs
            .map(|input| {
                (
                    input.name,
                    input.dtype.into_iter().chain(input.holds).map(whaam::DType::name).collect(),
                )
            })
            .collect()
    }

    fn outputs(&self) -> Vec<Info> {
        self.0.outputs().into_iter().map(info).collect()
    }

    fn parameters(&self) -> Vec<Parameter> {
        let fields = |p: whaam::Parameter| {
            (p.name, p.origin, p.shape, p.dtype.name(), p.trainable, p.reason)
        };
        self.0.parameters().into_iter().map(fields).collect()
    }

    fn classes(&self) -> Option<Vec<String>> {
        self.0.classes()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let (document, warning) = compute(py, || self.0.to_write())?;
        warn(py, warning)?;
        compute(py, || document.save(&path))
    }

    fn to_bytes(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let (document, warning) = compute(py, || self.0.to_write())?;
        warn(py, warning)?;
        compute(py, || document.to_bytes())
    }
}

//! The native side of `whaam.Session`, and plans, which cross as dicts.

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::convert::config;
use crate::convert::error::compute;
use crate::convert::tensor::{Input, Outputs, feed, outputs};
use crate::model::take_model;

#[derive(IntoPyObject)]
struct Kernel {
    name: String,
    nodes: Vec<String>,
    flops: u64,
    bytes: usize,
    seconds: Option<f64>,
}

#[derive(IntoPyObject)]
pub(crate) struct Plan {
    state_bytes: usize,
    workspace_bytes: usize,
    kernels: Vec<Kernel>,
}

impl From<whaam::Plan> for Plan {
    fn from(plan: whaam::Plan) -> Self {
        let describe = |kernel: whaam::Kernel| Kernel {
            name: kernel.name,
            nodes: kernel.nodes,
            flops: kernel.flops,
            bytes: kernel.bytes,
            seconds: kernel.time.map(|time| time.as_secs_f64()),
        };
        Self {
            state_bytes: plan.state_bytes,
            workspace_bytes: plan.workspace_bytes,
            kernels: plan.kernels.into_iter().map(describe).collect(),
        }
    }
}

impl From<whaam_compile::PlanInfo> for Plan {
    fn from(plan: whaam_compile::PlanInfo) -> Self {
        let describe = |kernel: whaam_compile::KernelInfo| {
            let onnx_nodes = kernel.sources.iter().filter(|source| source.op_type.is_some());
            Kernel {
                nodes: onnx_nodes.map(|source| source.name.clone()).collect(),
                name: kernel.name,
                flops: kernel.flops,
                bytes: kernel.bytes,
                seconds: kernel.time.map(|time| time.as_secs_f64()),
            }
        };
        Self {
            state_bytes: plan.state_bytes,
            workspace_bytes: plan.workspace_bytes,
            kernels: plan.kernels.into_iter().map(describe).collect(),
        }
    }
}

#[pyclass(frozen, module = "whaam._native")]
pub(crate) struct Session(whaam::Session);

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        model: &Bound<'_, PyList>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let model = take_model(model)?;
        let options = config::options(options)?;
        compute(py, || whaam::Session::from_model(model, &options).map(Self))
    }

    fn run(&self, py: Python<'_>, inputs: Vec<Input>) -> PyResult<Outputs> {
        compute(py, || self.0.run(&feed(&inputs)?).map(outputs))
    }

    fn plan(&self, py: Python<'_>, inputs: Vec<Input>) -> PyResult<Plan> {
        compute(py, || self.0.plan(&feed(&inputs)?).map(Plan::from))
    }

    fn profile(&self, py: Python<'_>, inputs: Vec<Input>) -> PyResult<Plan> {
        compute(py, || self.0.profile(&feed(&inputs)?).map(Plan::from))
    }
}

//! The CPU back end.
//!
//! Binding walks a schedule once. Views become strides, each other node becomes kernels, and every
//! buffer gets an offset in one arena. Running then only calls the kernels.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

mod binder;
mod frame;
mod lower;
mod machine;
mod plan;
mod tiled;
mod view;

use std::time::Duration;

use whaam_compile::{AxisOrder, Backend, KernelSet, PlanInfo, Proposal, Schedule, State};
use whaam_ir::{DType, Graph, Node, Result, Tensor, TensorView, error, inverse_permutation};
pub use whaam_kernels::Isa;

use crate::machine::Machine;
pub use crate::plan::Plan;
use crate::view::View;

/// Runs programs on this machine's cores.
pub struct CpuBackend {
    machine: Machine,
}

impl CpuBackend {
    /// A back end on the best instruction set, by default with a thread for each available core.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        Self::with_isa(Isa::detect().map_err(|message| error!(Options, "{message}"))?, threads)
    }

    /// A back end on a given instruction set.
    pub fn with_isa(isa: Isa, threads: Option<usize>) -> Result<Self> {
        Ok(Self { machine: Machine::new(isa, threads)? })
    }

    /// `tensor` with its axes in memory in the order `axes`.
    fn permuted(&self, tensor: Tensor, axes: &[usize]) -> Result<Tensor> {
        let source = View::row_major(0, tensor.dtype(), tensor.shape()).permuted(axes);
        if source.is_row_major() {
            return tensor.reshaped(&source.shape);
        }
        let mut result = Tensor::zeros(tensor.dtype(), &source.shape)?;
        let (from, to) = (source.walk(), View::row_major(0, tensor.dtype(), &source.shape).walk());
        let bytes = result.bytes_mut()?;
        self.machine.run(0, false, |_, team| {
            from.copy(team, tensor.dtype().size(), tensor.bytes(), &to, bytes);
            Ok(())
        })?;
        Ok(result)
    }
}

impl KernelSet for CpuBackend {
    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool {
        lower::has_kernel(graph, node)
    }

    fn preferred_order(&self, graph: &Graph, node: &Node, position: usize) -> Option<Proposal> {
        lower::preferred_order(graph, node, position)
    }
}

impl Backend for CpuBackend {
    /// A row-major tensor whose axes are the logical ones in their order in memory.
    type Buffer = Tensor;
    type Plan = Plan;

    fn zeros(&self, dtype: DType, shape: &[usize], order: &AxisOrder) -> Result<Tensor> {
        Tensor::zeros(dtype, &order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())
    }

    fn upload(&self, tensor: Tensor, order: &AxisOrder) -> Result<Tensor> {
        self.permuted(tensor, order)
    }

    fn download(&self, buffer: &Tensor, order: &AxisOrder) -> Result<Tensor> {
        self.permuted(buffer.clone(), &inverse_permutation(order))
    }

    fn bind(&self, schedule: Schedule, orders: &[AxisOrder]) -> Result<Plan> {
        binder::bind(&schedule, orders, self.machine.isa, self.machine.threads)
    }

    fn describe(&self, plan: &Plan) -> PlanInfo {
        plan.describe()
    }

    fn run(
        &self,
        plan: &Plan,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        plan.run(&self.machine, feeds, state, timings)
    }
}

//! The CPU back end.
//!
//! Binding walks a schedule once. Views become strides, each other node becomes kernels, and every
//! buffer gets an offset in one arena. Running then only calls the kernels.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

mod binder;
mod epilogue;
mod frame;
mod lower;
mod machine;
mod plan;
mod tiled;
mod view;

use std::time::Duration;

use whaam_compile::{
    Backend, KernelSet, Layout, LayoutProposal, PackedUse, PlanInfo, Schedule, State,
};
use whaam_ir::{
    DType, Graph, Node, Result, Tensor, TensorView, ensure, error, inverse_permutation,
};
pub use whaam_kernels::Isa;

use crate::machine::{Machine, PARALLEL_BYTES};
pub use crate::plan::Plan;
use crate::view::{InMemory, View};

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

    /// Makes large products round their operands to bf16, if this processor can.
    pub fn with_bf16(mut self) -> Self {
        self.machine.isa = self.machine.isa.with_bf16().unwrap_or(self.machine.isa);
        self
    }

    /// The instruction set that it uses.
    pub fn isa(&self) -> Isa {
        self.machine.isa
    }

    /// `tensor` as the matrix of `order`, packed.
    fn packed(&self, mut tensor: Tensor, order: &[usize]) -> Result<Tensor> {
        let matrix = lower::prepacked::matrix(tensor.shape(), order);
        let source = View::row_major(0, tensor.dtype(), tensor.shape()).permuted(order);
        let strides = match source.reshaped(&[matrix.depth, matrix.columns]) {
            Some(view) => [0, 1].map(|axis| view.strides[axis] as usize),
            None => {
                tensor = self.permuted(tensor, order)?;
                [matrix.columns, 1]
            }
        };
        let mut result = Tensor::zeros(DType::F32, &[matrix.len(self.machine.isa)])?;
        let target = bytemuck::cast_slice_mut(result.bytes_mut()?);
        self.machine.run(0, tensor.bytes().len() >= PARALLEL_BYTES, |_, workers| {
            matrix.pack(workers, tensor.as_slice()?, strides, target);
            Ok(())
        })?;
        Ok(result)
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
        self.machine.run(0, bytes.len() >= PARALLEL_BYTES, |_, workers| {
            from.copy(workers, tensor.dtype().size(), tensor.bytes(), &to, bytes);
            Ok(())
        })?;
        Ok(result)
    }
}

impl KernelSet for CpuBackend {
    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool {
        lower::has_kernel(graph, node)
    }

    fn updates_rows(&self) -> bool {
        true
    }

    fn preferred_order(
        &self,
        graph: &Graph,
        node: &Node,
        position: usize,
    ) -> Option<LayoutProposal> {
        lower::preferred_order(graph, node, position)
    }

    fn packed_use(&self, graph: &Graph, node: &Node, position: usize) -> Option<PackedUse> {
        lower::prepacked::packed_use(graph, node, position)
    }
}

impl Backend for CpuBackend {
    /// A row-major tensor whose axes are the logical ones in their order in memory, or a packed one.
    type Buffer = Tensor;
    type Plan = Plan;

    fn zeros(&self, dtype: DType, shape: &[usize], layout: &Layout) -> Result<Tensor> {
        Tensor::zeros(dtype, &layout.order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())
    }

    fn upload(&self, tensor: Tensor, layout: &Layout) -> Result<Tensor> {
        if layout.is_packed {
            self.packed(tensor, &layout.order)
        } else {
            self.permuted(tensor, &layout.order)
        }
    }

    fn download(&self, buffer: &Tensor, layout: &Layout) -> Result<Tensor> {
        ensure!(!layout.is_packed, Internal, "frozen state cannot be read back");
        self.permuted(buffer.clone(), &inverse_permutation(&layout.order))
    }

    fn bind(&self, schedule: Schedule, layouts: &[Layout]) -> Result<Plan> {
        binder::bind(&schedule, layouts, self.machine.isa, self.machine.threads)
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

//! What the runtime sees of the CPU: it stores weights in the layouts that the kernels want, makes
//! plans and runs them.

use std::sync::Arc;

use whaam_compile::bind::View;
use whaam_compile::{
    Backend, KernelSet, KernelTime, Layout, LayoutProposal, PackedUse, PausedRun, Pausing,
    PlanInfo, Schedule, State,
};
use whaam_ir::{
    DType, Graph, Node, Result, Source, Tensor, TensorView, ensure, error, inverse_permutation,
};
use whaam_kernels::Isa;
use whaam_kernels::gemm::RoundedMatMul;

use crate::lower::{self, narrow, prepacked};
use crate::machine::{Machine, Threading};
use crate::plan::CpuPlan;
use crate::view::InMemory;

/// Runs programs on this machine's cores.
pub struct CpuBackend {
    machine: Machine,
}

impl CpuBackend {
    /// A back end on the best instruction set, by default with a thread for each available core.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let isa = Isa::detect().map_err(|message| error!(Options, "{message}"))?;
        Self::with_isa(isa, threads)
    }

    /// A back end on a given instruction set.
    pub fn with_isa(isa: Isa, threads: Option<usize>) -> Result<Self> {
        Ok(Self { machine: Machine::new(isa, threads)? })
    }

    /// Makes large matmuls round their operands to bf16, if this processor has instructions for that.
    pub fn with_bf16(mut self) -> Self {
        if let Some(isa) = self.machine.isa.with_bf16() {
            self.machine.isa = isa;
        }
        self
    }

    /// The instruction set that it uses.
    pub fn isa(&self) -> Isa {
        self.machine.isa
    }

    /// Packs `tensor` for the matmul kernel, as a matrix whose columns are the last axis of `order`.
    fn packed(&self, mut tensor: Tensor, order: &[usize]) -> Result<Tensor> {
        let matrix = prepacked::matrix(tensor.shape(), order);
        let reordered = row_major_view(tensor.dtype(), tensor.shape()).permuted(order);
        let strides = match reordered.reshaped(&[matrix.depth, matrix.columns]) {
            Some(view) => [view.strides[0] as usize, view.strides[1] as usize],
            // No single stride steps through the other axes, so the elements must be moved first.
            None => {
                tensor = self.permuted(tensor, order)?;
                [matrix.columns, 1]
            }
        };

        let mut packed = Tensor::zeros(DType::F32, &[matrix.len(self.machine.isa)])?;
        let target = bytemuck::cast_slice_mut(packed.bytes_mut()?);
        self.machine.run(0, Threading::for_work(0, tensor.bytes().len()), |_, workers| {
            matrix.pack(workers, tensor.as_slice()?, strides, target);
            Ok(())
        })?;
        Ok(packed)
    }

    /// `tensor` with its axes in the order `axes`. It is copied only if that moves an element.
    fn permuted(&self, tensor: Tensor, axes: &[usize]) -> Result<Tensor> {
        let dtype = tensor.dtype();
        let source = row_major_view(dtype, tensor.shape()).permuted(axes);
        if source.is_row_major() {
            return tensor.reshaped(&source.shape);
        }

        let mut permuted = Tensor::zeros(dtype, &source.shape)?;
        let source_walk = source.walk();
        let target_walk = row_major_view(dtype, &source.shape).walk();
        let target = permuted.bytes_mut()?;
        self.machine.run(0, Threading::for_work(0, target.len()), |_, workers| {
            source_walk.copy(workers, dtype.size(), tensor.bytes(), &target_walk, target);
            Ok(())
        })?;
        Ok(permuted)
    }
}

/// A view that serves only to compute strides, so its buffer's number means nothing.
fn row_major_view(dtype: DType, shape: &[usize]) -> View {
    View::row_major(0, dtype, shape)
}

impl KernelSet for CpuBackend {
    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool {
        lower::has_kernel(graph, node)
    }

    fn updates_rows(&self) -> bool {
        true
    }

    fn widens_on_load(&self) -> bool {
        true
    }

    fn reads_narrow(&self, graph: &Graph, node: &Node, position: usize) -> bool {
        narrow::reads_narrow(graph, node, position)
    }

    fn writes_narrow(&self, graph: &Graph, node: &Node) -> bool {
        narrow::writes_narrow(graph, node)
    }

    fn rounded_tile_width(&self) -> Option<usize> {
        Some(RoundedMatMul::tile_width(self.machine.isa))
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
        prepacked::packed_use(graph, node, position)
    }
}

impl Backend for CpuBackend {
    /// A row-major tensor whose axes are the logical ones in their order in memory. For a packed
    /// weight, it is a flat list of floats.
    type Buffer = Tensor;
    type Plan = CpuPlan;

    fn zeros(&self, dtype: DType, shape: &[usize], layout: &Layout) -> Result<Tensor> {
        let stored_shape: Vec<_> = layout.order.iter().map(|&axis| shape[axis]).collect();
        Tensor::zeros(dtype, &stored_shape)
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

    fn bind(&self, schedule: Schedule, layouts: &[Layout]) -> Result<CpuPlan> {
        CpuPlan::new(&schedule, layouts, &self.machine)
    }

    fn describe(&self, plan: &CpuPlan) -> PlanInfo {
        plan.describe()
    }

    fn run(
        &self,
        plan: &CpuPlan,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<Tensor>> {
        plan.run(&self.machine, feeds, state, timings)
    }

    fn pausing(&self) -> Option<&dyn Pausing<Tensor, CpuPlan>> {
        Some(self)
    }
}

impl Pausing<Tensor, CpuPlan> for CpuBackend {
    fn run_until(
        &self,
        plan: &CpuPlan,
        feeds: &[TensorView<'_>],
        state: &[Tensor],
        stop: &Arc<Source>,
    ) -> Result<Option<PausedRun>> {
        plan.run_until(&self.machine, feeds, state, stop)
    }

    fn resume(
        &self,
        plan: &CpuPlan,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        run: PausedRun,
    ) -> Result<Vec<Tensor>> {
        plan.finish(&self.machine, feeds, state, run, None)
    }
}

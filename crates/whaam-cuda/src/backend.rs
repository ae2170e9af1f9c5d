//! What the runtime sees of the GPU: it moves weights to and from the device, makes plans and runs
//! them.

use std::sync::{Arc, Mutex};

use whaam_compile::{
    Backend, KernelSet, KernelTime, Layout, LayoutProposal, PlanInfo, Schedule, SeparateMemory,
    StageFeed, StageOutput, State,
};
use whaam_ir::{DType, Graph, Node, Result, Tensor, TensorView, bail, inverse_permutation};

use crate::device::{Gpu, Memory, Stream, lock};
use crate::lower;
use crate::plan::CudaPlan;
use crate::run::{RoundedCopy, Workspace};

/// Ampere, the first architecture whose tensor cores take TF32 and bf16.
const FIRST_ARCHITECTURE_WITH_BF16: i32 = 80;

/// How matmuls treat their f32 operands. All of them sum in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// The operands are used as they are.
    F32,
    /// They are rounded to 10 bits of fraction, and multiplied on tensor cores.
    Tf32,
    /// They are rounded to bf16, and multiplied on tensor cores.
    Bf16,
}

impl Arithmetic {
    /// Whether this process's GPU has instructions for it.
    pub fn is_native(self) -> Result<bool> {
        Ok(self == Self::F32 || Gpu::get()?.architecture >= FIRST_ARCHITECTURE_WITH_BF16)
    }
}

/// The name of this process's GPU, or an error that says what is missing for it to be used.
pub fn gpu_name() -> Result<&'static str> {
    Ok(&Gpu::get()?.name)
}

/// A tensor that stays on the device between runs, such as a weight or an optimiser's moment.
#[derive(Clone)]
pub struct Buffer {
    pub(crate) memory: Arc<Memory>,
    dtype: DType,
    /// The lengths of its axes, in their order in memory.
    stored_shape: Vec<usize>,
    /// Strings and lists, which no kernel reads, stay on the host. `memory` is then empty.
    host_objects: Option<Tensor>,
    /// Its copy in bf16, once a plan has needed one.
    pub(crate) rounded: Arc<Mutex<Option<RoundedCopy>>>,
}

impl Buffer {
    /// A tensor of plain elements that fills `memory`.
    pub(crate) fn new(memory: Arc<Memory>, dtype: DType, stored_shape: Vec<usize>) -> Self {
        Self { memory, dtype, stored_shape, host_objects: None, rounded: Arc::default() }
    }
}

/// Runs programs on this process's GPU. Runs from several threads take turns.
pub struct CudaBackend {
    arithmetic: Arithmetic,
    /// The type of its matmuls, if cuBLASLt's ReLU passes a NaN on in that.
    relu_keeps_nan_in: Option<DType>,
    stream: Arc<Stream>,
    workspace: Mutex<Workspace>,
}

impl CudaBackend {
    /// Opens the GPU and creates a stream on it. A GPU that lacks `arithmetic` computes in f32.
    pub fn new(arithmetic: Arithmetic) -> Result<Self> {
        let arithmetic = if arithmetic.is_native()? { arithmetic } else { Arithmetic::F32 };
        let stream = Arc::new(Stream::new(Gpu::get()?)?);
        let workspace = Workspace::new(&stream)?;
        let dtype = if arithmetic == Arithmetic::Bf16 { DType::BF16 } else { DType::F32 };
        // A library that refuses the epilogue can still do all else.
        let relu_keeps_nan_in = workspace.relu_keeps_nan(dtype).unwrap_or(false).then_some(dtype);
        Ok(Self { arithmetic, relu_keeps_nan_in, stream, workspace: Mutex::new(workspace) })
    }

    /// A buffer whose `bytes` are not initialised.
    fn allocate(&self, dtype: DType, stored_shape: Vec<usize>, bytes: usize) -> Result<Buffer> {
        Ok(Buffer::new(Arc::new(Memory::new(&self.stream, bytes)?), dtype, stored_shape))
    }
}

/// Permutes the axes on the host, without a copy if they are in order already.
fn permuted(tensor: Tensor, axes: &[usize]) -> Result<Tensor> {
    if axes.is_sorted() { Ok(tensor) } else { whaam_reference::permute(&tensor, axes) }
}

impl KernelSet for CudaBackend {
    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool {
        lower::has_kernel(graph, node)
    }

    fn widens_on_load(&self) -> bool {
        true
    }

    fn reads_narrow(&self, graph: &Graph, node: &Node, position: usize) -> bool {
        lower::reads_narrow(graph, node, position)
    }

    fn writes_narrow(&self, graph: &Graph, node: &Node) -> bool {
        lower::writes_narrow(graph, node)
    }

    fn multiplies_in_library(&self) -> bool {
        true
    }

    fn generates_kernels(&self) -> bool {
        true
    }

    fn recomputes_norms(&self) -> bool {
        // It would add a twenty-fifth to a transformer's traffic, which is what bounds its speed here.
        false
    }

    fn widest_fused_row(&self) -> usize {
        // One block works on a row, so a few very long rows are better left to a parallel reduction.
        1 << 15
    }

    fn preferred_order(
        &self,
        graph: &Graph,
        node: &Node,
        position: usize,
    ) -> Option<LayoutProposal> {
        lower::preferred_order(graph, node, position)
    }
}

impl Backend for CudaBackend {
    type Buffer = Buffer;
    type Plan = CudaPlan;

    fn zeros(&self, dtype: DType, shape: &[usize], layout: &Layout) -> Result<Buffer> {
        if dtype.is_object() {
            return self.upload(Tensor::zeros(dtype, shape)?, layout);
        }
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let stored_shape = layout.order.iter().map(|&axis| shape[axis]).collect();
        let buffer = self.allocate(dtype, stored_shape, bytes)?;
        self.stream.clear(buffer.memory.whole())?;
        Ok(buffer)
    }

    fn upload(&self, tensor: Tensor, layout: &Layout) -> Result<Buffer> {
        if tensor.dtype().is_object() {
            let mut buffer = self.allocate(tensor.dtype(), Vec::new(), 0)?;
            buffer.host_objects = Some(tensor);
            return Ok(buffer);
        }
        let stored = permuted(tensor, &layout.order)?;
        let buffer = self.allocate(stored.dtype(), stored.shape().into(), stored.bytes().len())?;
        self.stream.write(buffer.memory.whole(), stored.bytes())?;
        Ok(buffer)
    }

    fn download(&self, buffer: &Buffer, layout: &Layout) -> Result<Tensor> {
        if let Some(objects) = &buffer.host_objects {
            return Ok(objects.clone());
        }
        let mut stored = Tensor::zeros(buffer.dtype, &buffer.stored_shape)?;
        self.stream.read(buffer.memory.whole(), stored.bytes_mut()?)?;
        permuted(stored, &inverse_permutation(&layout.order))
    }

    fn bind(&self, schedule: Schedule, layouts: &[Layout]) -> Result<CudaPlan> {
        CudaPlan::new(&schedule, layouts, self.arithmetic, self.relu_keeps_nan_in)
    }

    fn describe(&self, plan: &CudaPlan) -> PlanInfo {
        plan.describe()
    }

    fn run(
        &self,
        plan: &CudaPlan,
        feeds: &[TensorView<'_>],
        state: State<'_, Buffer>,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<Tensor>> {
        let feeds: Vec<_> = feeds.iter().cloned().map(StageFeed::Host).collect();
        let stays = vec![false; plan.outputs.len()];
        let mut tensors = Vec::new();
        for output in self.run_stage(plan, &feeds, &stays, state, timings)? {
            let StageOutput::Host(tensor) = output else { bail!(Internal, "an output has stayed") };
            tensors.push(tensor);
        }
        Ok(tensors)
    }

    fn separate_memory(&self) -> Option<&dyn SeparateMemory<Buffer, CudaPlan>> {
        Some(self)
    }
}

impl SeparateMemory<Buffer, CudaPlan> for CudaBackend {
    fn run_stage(
        &self,
        plan: &CudaPlan,
        feeds: &[StageFeed<'_, Buffer>],
        stays: &[bool],
        state: State<'_, Buffer>,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<StageOutput<Buffer>>> {
        // Kernels write state through device addresses, so the host needs no mutable borrow.
        lock(&self.workspace).run(plan, feeds, stays, state.buffers(), timings)
    }

    fn copy(&self, source: &Buffer, len: usize, target: &mut Buffer, offset: usize) -> Result<()> {
        let source = source.memory.whole().slice(0..len);
        self.stream.copy(source, target.memory.whole().slice(offset..offset + len))
    }
}

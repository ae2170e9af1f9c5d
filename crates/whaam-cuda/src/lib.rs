//! The back end for NVIDIA GPUs. It loads the driver and NVIDIA's libraries at run time.
//!
//! Binding turns a schedule into generated kernels and calls of cuBLASLt. The first run compiles
//! them and records them as a CUDA graph, which each later run launches.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

mod code;
mod device;
mod lower;
mod plan;
mod run;
mod work;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use whaam_compile::{Backend, KernelSet, Layout, LayoutProposal, PlanInfo, Schedule, State};
use whaam_ir::{DType, Graph, Node, Result, Tensor, TensorView, inverse_permutation};

use crate::device::{Gpu, Memory, Stream};
pub use crate::device::{join, set_package_folders};
pub use crate::plan::Plan;
use crate::run::Workspace;

/// How products treat their f32 operands. All sum in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// As they are.
    F32,
    /// Rounded to 10 bits of fraction, on tensor cores.
    Tf32,
    /// Rounded to bf16, on tensor cores.
    Bf16,
}

impl Arithmetic {
    /// Whether this process's GPU has instructions for it.
    pub fn is_native(self) -> Result<bool> {
        Ok(self == Self::F32 || Gpu::get()?.architecture >= 80)
    }
}

/// The name of this process's GPU, or what is missing for it to be used.
pub fn gpu_name() -> Result<&'static str> {
    Ok(&Gpu::get()?.name)
}

/// Runs programs on this process's GPU. Runs take turns.
pub struct CudaBackend {
    arithmetic: Arithmetic,
    stream: Arc<Stream>,
    workspace: Mutex<Workspace>,
}

/// A tensor of state.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<Memory>,
    dtype: DType,
    /// The lengths of its axes, in their order in memory.
    shape: Vec<usize>,
    /// Strings and lists, which no kernel reads, stay on the host.
    objects: Option<Tensor>,
}

fn permuted(tensor: Tensor, axes: &[usize]) -> Result<Tensor> {
    if axes.is_sorted() { Ok(tensor) } else { whaam_reference::permute(&tensor, axes) }
}

impl CudaBackend {
    /// A back end with a stream of its own.
    pub fn new(arithmetic: Arithmetic) -> Result<Self> {
        let arithmetic = if arithmetic.is_native()? { arithmetic } else { Arithmetic::F32 };
        let stream = Arc::new(Stream::new(Gpu::get()?)?);
        Ok(Self { arithmetic, workspace: Workspace::new(&stream)?.into(), stream })
    }

    fn allocate(&self, dtype: DType, shape: Vec<usize>, bytes: usize) -> Result<Buffer> {
        Ok(Buffer { memory: Memory::new(&self.stream, bytes)?.into(), dtype, shape, objects: None })
    }
}

impl KernelSet for CudaBackend {
    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool {
        lower::has_kernel(graph, node)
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
    type Plan = Plan;

    fn zeros(&self, dtype: DType, shape: &[usize], layout: &Layout) -> Result<Buffer> {
        if dtype.is_object() {
            return self.upload(Tensor::zeros(dtype, shape)?, layout);
        }
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let buffer =
            self.allocate(dtype, layout.order.iter().map(|&axis| shape[axis]).collect(), bytes)?;
        self.stream.clear(buffer.memory.whole()).map(|()| buffer)
    }

    fn upload(&self, tensor: Tensor, layout: &Layout) -> Result<Buffer> {
        if tensor.dtype().is_object() {
            return Ok(Buffer {
                objects: Some(tensor.clone()),
                ..self.allocate(tensor.dtype(), Vec::new(), 0)?
            });
        }
        let tensor = permuted(tensor, &layout.order)?;
        let buffer = self.allocate(tensor.dtype(), tensor.shape().into(), tensor.bytes().len())?;
        self.stream.write(buffer.memory.whole(), tensor.bytes()).map(|()| buffer)
    }

    fn download(&self, buffer: &Buffer, layout: &Layout) -> Result<Tensor> {
        if let Some(objects) = &buffer.objects {
            return Ok(objects.clone());
        }
        let mut tensor = Tensor::zeros(buffer.dtype, &buffer.shape)?;
        self.stream.read(buffer.memory.whole(), tensor.bytes_mut()?)?;
        permuted(tensor, &inverse_permutation(&layout.order))
    }

    fn bind(&self, schedule: Schedule, layouts: &[Layout]) -> Result<Plan> {
        Plan::new(&schedule, layouts, self.arithmetic)
    }

    fn describe(&self, plan: &Plan) -> PlanInfo {
        plan.describe()
    }

    fn run(
        &self,
        plan: &Plan,
        feeds: &[TensorView<'_>],
        state: State<'_, Buffer>,
        timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        let state: &[Buffer] = match state {
            State::Shared(state) => state,
            State::Exclusive(state) => state,
        };
        self.workspace
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .run(plan, feeds, state, timings)
    }
}

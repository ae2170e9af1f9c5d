//! The interface between the compiler and a device.
//!
//! A device implements two traits. [`KernelSet`] answers the passes' questions before any shape is
//! known. [`Backend`] holds tensors, turns a schedule with known shapes into a plan, and runs it.

use std::sync::Arc;
use std::time::Duration;

use whaam_ir::{DType, Graph, Node, Op, Phase, Result, Source, Tensor, TensorView};

use crate::{
    Layout, LayoutProposal, MAX_FUSED_WIDTH, PackedUse, Pausing, Schedule, SeparateMemory,
};

/// What the passes need to know about a device's kernels. Answers may not depend on sizes.
pub trait KernelSet {
    /// Whether `node` has a tuned kernel. A composite without one is decomposed, and a core op
    /// without one runs on the reference interpreter.
    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool;

    /// Whether the device can update an embedding table from the gradients of only the rows that were
    /// looked up. That takes a kernel for `SparseAdam`, and saves building the whole gradient.
    fn updates_rows(&self) -> bool {
        false
    }

    /// Whether the device takes [`Op::Widen`]. It then makes a widened copy for each kernel that does
    /// not [read narrow values](Self::reads_narrow).
    fn widens_on_load(&self) -> bool {
        false
    }

    /// Whether the kernel of `node` can read its input at `position` from 16-bit floats.
    fn reads_narrow(&self, _graph: &Graph, _node: &Node, _position: usize) -> bool {
        false
    }

    /// Whether the kernel of `node` can take over a Cast of its result to bf16.
    fn writes_narrow(&self, _graph: &Graph, _node: &Node) -> bool {
        false
    }

    /// Whether matmuls are calls of a library. Such a call cannot round its operands as it reads
    /// them, nor apply any elementwise op to its result before it stores it.
    fn multiplies_in_library(&self) -> bool {
        false
    }

    /// Whether it generates a kernel for each fused group. A group may then have several results,
    /// hold norms, and end in sums.
    fn generates_kernels(&self) -> bool {
        false
    }

    /// Whether computing a norm's result again costs so little that it need not be kept.
    fn recomputes_norms(&self) -> bool {
        true
    }

    /// The longest rows that the kernel of a fused group can reduce.
    fn widest_fused_row(&self) -> usize {
        MAX_FUSED_WIDTH
    }

    /// The columns in a tile of the weight of a `RoundedMatMul`, if the device has that kernel.
    fn rounded_tile_width(&self) -> Option<usize> {
        None
    }

    /// The layout in which the kernel of `node` would like its input at `position`.
    fn preferred_order(
        &self,
        _graph: &Graph,
        _node: &Node,
        _position: usize,
    ) -> Option<LayoutProposal> {
        None
    }

    /// Whether the kernel of `node` could read its input at `position` in a packed form.
    fn packed_use(&self, _graph: &Graph, _node: &Node, _position: usize) -> Option<PackedUse> {
        None
    }
}

/// A program's state during one run: its weights, the optimiser's moments and its variables.
pub enum State<'a, Buffer> {
    /// For a call that only reads the state, as inference does. Several may run at once.
    Shared(&'a [Buffer]),
    /// For a call that overwrites some of it, as a training step does.
    Exclusive(&'a mut [Buffer]),
}

impl<Buffer> State<'_, Buffer> {
    /// The buffer of each slot, for reading.
    pub fn buffers(&self) -> &[Buffer] {
        match self {
            Self::Shared(buffers) => buffers,
            Self::Exclusive(buffers) => buffers,
        }
    }
}

/// A device that runs schedules.
pub trait Backend: KernelSet + Send + Sync + 'static {
    /// A tensor of state in the device's memory. A clone shares that memory.
    type Buffer: Clone + Send + Sync;
    /// Kernels and memory offsets for one set of input shapes.
    type Plan: Send + Sync;

    /// Allocates zeros.
    fn zeros(&self, dtype: DType, shape: &[usize], layout: &Layout) -> Result<Self::Buffer>;

    /// Moves a tensor to the device.
    fn upload(&self, tensor: Tensor, layout: &Layout) -> Result<Self::Buffer>;

    /// The inverse of [`upload`](Self::upload). Later updates do not change the result.
    fn download(&self, buffer: &Self::Buffer, layout: &Layout) -> Result<Tensor>;

    /// Chooses kernels and offsets for a schedule whose dimensions are all known.
    fn bind(&self, schedule: Schedule, layouts: &[Layout]) -> Result<Self::Plan>;

    /// Describes a plan without running it.
    fn describe(&self, plan: &Self::Plan) -> PlanInfo;

    /// Runs a plan, and appends each kernel's time to `timings`. A failure leaves `state` as it was.
    fn run(
        &self,
        plan: &Self::Plan,
        feeds: &[TensorView<'_>],
        state: State<'_, Self::Buffer>,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<Tensor>>;

    /// The methods that keep values on the device, unless the host's tensors are there already.
    fn separate_memory(&self) -> Option<&dyn SeparateMemory<Self::Buffer, Self::Plan>> {
        None
    }

    /// The methods that stop a run halfway and go on with it, if the device can do that.
    fn pausing(&self) -> Option<&dyn Pausing<Self::Buffer, Self::Plan>> {
        None
    }
}

/// What a plan runs and how much memory it takes.
#[derive(Clone, Debug, Default)]
pub struct PlanInfo {
    /// The size of the weights and the optimiser's state.
    pub state_bytes: usize,
    /// The size of everything else that one run needs.
    pub workspace_bytes: usize,
    /// The kernels, in order.
    pub kernels: Vec<KernelInfo>,
}

/// One measurement of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct KernelTime {
    /// How long it took.
    pub elapsed: Duration,
    /// The share of the back end's threads' time in which they worked, if it has threads.
    pub balance: Option<f64>,
}

impl From<Duration> for KernelTime {
    fn from(elapsed: Duration) -> Self {
        Self { elapsed, balance: None }
    }
}

/// One kernel of a plan.
#[derive(Clone, Debug)]
pub struct KernelInfo {
    /// What it does. Without a tuned kernel, it is the op's name after `reference:` or `host:`.
    pub name: String,
    /// The user's nodes that it computes a part of.
    pub sources: Vec<Arc<Source>>,
    /// The part of the step that it belongs to.
    pub phase: Phase,
    /// The floating-point operations of its matmuls and convolutions.
    pub flops: u64,
    /// How many bytes it reads and writes.
    pub bytes: usize,
    /// How much of the workspace is in use while it runs.
    pub live_bytes: usize,
    /// How long it took, in a profile.
    pub time: Option<Duration>,
    /// Its [`KernelTime::balance`] over all that time.
    pub balance: Option<f64>,
}

impl KernelInfo {
    /// Describes a kernel that computes `node`, or a step towards it.
    pub fn new(name: impl Into<String>, node: &Node) -> Self {
        Self {
            name: name.into(),
            sources: node.sources(),
            phase: node.origin.phase,
            flops: 0,
            bytes: 0,
            live_bytes: 0,
            time: None,
            balance: None,
        }
    }

    /// Adds the work of `other`, which has become a part of this kernel.
    pub fn absorb(&mut self, other: Self) {
        self.flops += other.flops;
        self.bytes += other.bytes;
        for source in other.sources {
            if !self.sources.iter().any(|known| Arc::ptr_eq(known, &source)) {
                self.sources.push(source);
            }
        }
    }

    /// Counts one more run of the kernel. In a loop it has many.
    pub fn add_time(&mut self, run: KernelTime) {
        let total = self.time.unwrap_or_default() + run.elapsed;
        self.time = Some(total);
        self.balance = match (self.balance, run.balance) {
            (Some(so_far), Some(latest)) if !total.is_zero() => {
                Some(so_far + (latest - so_far) * run.elapsed.div_duration_f64(total))
            }
            _ => run.balance,
        };
    }

    /// Describes a node that has no tuned kernel: a host op, or one that the reference interpreter runs.
    pub fn reference(node: &Node) -> Self {
        let place = if matches!(node.op, Op::Host(_)) { "host" } else { "reference" };
        Self::new(format!("{place}:{}", node.op.name()), node)
    }
}

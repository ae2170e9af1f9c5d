//! Descriptions of compiled programs, for users who want to know where time and memory go.

use std::time::Duration;

use whaam_compile::{KernelInfo, PlanInfo};
use whaam_ir::Phase;

/// What a run does for one set of input shapes, and how much memory it takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The size of the weights and of the optimiser's state.
    pub state_bytes: usize,
    /// The size of all other tensors of one run.
    pub workspace_bytes: usize,
    /// The kernels, in order.
    pub kernels: Vec<Kernel>,
}

/// One kernel of a [`Plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// What it does. It starts with `reference:` if the op has no tuned kernel. Names may change
    /// between releases.
    pub name: String,
    /// The names of the ONNX nodes that it computes a part of.
    pub nodes: Vec<String>,
    /// Like `nodes`, with the loss and the optimiser too.
    #[doc(hidden)]
    pub sources: Vec<String>,
    /// Its part of a training step: `forward`, `recompute`, `backward` or `update`.
    #[doc(hidden)]
    pub phase: &'static str,
    /// The floating-point operations of its matmuls and convolutions.
    pub flops: u64,
    /// The size of its operands and results.
    pub bytes: usize,
    /// How much of the workspace is in use while it runs.
    #[doc(hidden)]
    pub live_bytes: usize,
    /// How long it took, in a profile.
    #[doc(hidden)]
    pub time: Option<Duration>,
    /// In a profile on the CPU, the share of all threads' time in which they worked on it, up to 1. A
    /// kernel that keeps one of four threads busy has 0.25.
    #[doc(hidden)]
    pub balance: Option<f64>,
}

impl Plan {
    pub(crate) fn new(info: PlanInfo) -> Self {
        Self {
            state_bytes: info.state_bytes,
            workspace_bytes: info.workspace_bytes,
            kernels: info.kernels.into_iter().map(Kernel::new).collect(),
        }
    }
}

impl Kernel {
    fn new(info: KernelInfo) -> Self {
        let onnx_nodes = info.sources.iter().filter(|source| source.op_type.is_some());
        let phase = match info.phase {
            Phase::Forward => "forward",
            Phase::Recompute => "recompute",
            Phase::Backward => "backward",
            Phase::Update => "update",
        };
        Self {
            nodes: onnx_nodes.map(|source| source.name.clone()).collect(),
            sources: info.sources.iter().map(|source| source.name.clone()).collect(),
            name: info.name,
            phase,
            flops: info.flops,
            bytes: info.bytes,
            live_bytes: info.live_bytes,
            time: info.time,
            balance: info.balance,
        }
    }
}

//! Descriptions of compiled programs.

use whaam_compile::{KernelInfo, PlanInfo};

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
    #[doc(hidden)]
    pub info: KernelInfo,
}

impl Plan {
    pub(crate) fn new(info: PlanInfo) -> Self {
        let kernel = |info: KernelInfo| {
            let nodes = info.sources.iter().filter(|source| source.op_type.is_some());
            let nodes = nodes.map(|source| source.name.clone()).collect();
            Kernel { name: info.name.clone(), nodes, info }
        };
        let kernels = info.kernels.into_iter().map(kernel).collect();
        Self { state_bytes: info.state_bytes, workspace_bytes: info.workspace_bytes, kernels }
    }
}

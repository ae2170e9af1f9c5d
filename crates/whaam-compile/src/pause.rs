//! What a back end adds if it can stop a run between two kernels, and go on with it later.
//!
//! A stage of a pipeline stops after its forward pass, until the next stage has sent gradients. The
//! activations meanwhile stay where they were computed, and other runs take other workspaces.

use std::sync::Arc;

use whaam_ir::{Result, Source, Tensor, TensorView};

use crate::State;

/// A run that has stopped, with all that it has computed so far.
pub struct PausedRun {
    /// The position of the kernel that it goes on with.
    pub next_kernel: usize,
    /// The memory of its temporaries.
    pub workspace: whaam_ir::Buffer,
    /// The tensors for the caller, which are not all filled yet.
    pub outputs: Vec<Tensor>,
}

/// The methods of a [`Backend`](crate::Backend) that can pause a run.
pub trait Pausing<Buffer, Plan> {
    /// Runs `plan` up to its first kernel that comes from `stop`, which must lie before the commit
    /// point. If there is no such kernel, nothing runs.
    fn run_until(
        &self,
        plan: &Plan,
        feeds: &[TensorView<'_>],
        state: &[Buffer],
        stop: &Arc<Source>,
    ) -> Result<Option<PausedRun>>;

    /// Runs the rest of `plan`, on the same feeds.
    fn resume(
        &self,
        plan: &Plan,
        feeds: &[TensorView<'_>],
        state: State<'_, Buffer>,
        run: PausedRun,
    ) -> Result<Vec<Tensor>>;
}

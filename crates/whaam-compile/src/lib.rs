//! The compiler's middle: from a program's graph to an ordered list of kernels with planned memory.
//!
//! One entry of a program goes through the folders in this order:
//!
//! 1. `passes` simplify the graph and rewrite it for a device.
//! 2. `fusion` groups elementwise nodes into single kernels.
//! 3. `schedule` orders the nodes. Dimensions may still be symbols, so one [`Schedule`] serves all
//!    input shapes.
//! 4. [`bind`] runs once for each set of input shapes. It gives each value its strides and its
//!    place in memory, and asks a [`Backend`] for the kernels.
//!
//! Nothing here runs a kernel. That is the job of `whaam-runtime` and the back ends.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod analysis;
mod backend;
pub mod bind;
mod fusion;
mod passes;
mod pause;
mod schedule;
mod separate_memory;

pub use analysis::first_capture;
pub use backend::{Backend, KernelInfo, KernelSet, KernelTime, PlanInfo, State};
pub use bind::layout::{
    AxisOrder, Layout, LayoutProposal, PackedUse, drops_first_axis, state_layouts,
};
pub use fusion::{MAX_FUSED_INPUTS, MAX_FUSED_NODES, MAX_FUSED_WIDTH, MAX_WIDTH_BESIDE_SUMS};
pub use passes::{
    BF16_STORAGE, BindOptions, CachingDecoder, DecoderInputs, FOLD_FROZEN, FROZEN_PREFIX,
    FrozenPrefix, KvCache, Passes, ROUND_ACTIVATIONS, SMALLEST_ROUNDED_SIZE, SPLIT_BATCHES,
    TableSizes, fold_frozen, per_example_values, round_activations, split_frozen_prefix,
};
pub use pause::{PausedRun, Pausing};
pub use schedule::budget::{Fitting, MemoryBudget, MemoryStrategy, Recompute};
pub use schedule::{Schedule, Sinks, is_cut};
pub use separate_memory::{DeviceTensor, SeparateMemory, StageFeed, StageOutput};

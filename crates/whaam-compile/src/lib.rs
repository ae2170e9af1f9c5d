//! Turns a program into schedules, and binds them to shapes.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod backend;
pub mod bind;
mod fusion;
mod passes;
mod schedule;
mod sizes;

pub use backend::{Backend, KernelInfo, KernelSet, PlanInfo, State};
pub use bind::layout::{AxisOrder, Layout, LayoutProposal, PackedUse, state_layouts};
pub use fusion::{MAX_FUSED_INPUTS, MAX_FUSED_NODES, MAX_FUSED_WIDTH};
pub use passes::{BindOptions, FOLD_FROZEN, PREPACK_WEIGHTS, Passes, fold_frozen};
pub use schedule::budget::{MemoryBudget, MemoryStrategy, Recompute};
pub use schedule::{Schedule, Sinks, is_cut};

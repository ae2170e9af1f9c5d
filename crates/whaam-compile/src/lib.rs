//! Turns a program into schedules, binds them to shapes and runs them on a back end.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod backend;
pub mod binder;
mod cache;
mod dead;
mod decompose;
mod feeds;
mod frozen;
mod fuse;
mod interrupt;
mod layout;
pub mod memory;
mod passes;
mod patterns;
mod recompute;
mod reference;
mod runtime;
mod savings;
mod schedule;
mod sizes;
mod sparse;
mod split;
mod stages;
mod tile;

pub use backend::{Backend, KernelInfo, KernelSet, PlanInfo, State};
pub use cache::Recent;
pub use fuse::{MAX_FUSED_INPUTS, MAX_FUSED_NODES, MAX_FUSED_WIDTH};
pub use interrupt::{Moment, Watch, set_interrupt_check};
pub use layout::{AxisOrder, Layout, PackedUse, Proposal};
pub use passes::{Passes, Techniques};
pub use reference::ReferenceBackend;
pub use runtime::{Engine, Runtime};
pub use savings::{Budget, Recompute, Savings};
pub use schedule::Schedule;

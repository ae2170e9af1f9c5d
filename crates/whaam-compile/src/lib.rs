//! Turns a program into schedules, binds them to shapes and runs them on a back end.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod backend;
mod feeds;
mod fuse;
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
mod split;
mod tile;

pub use backend::{Backend, KernelInfo, KernelSet, PlanInfo, State};
pub use fuse::{MAX_FUSED_INPUTS, MAX_FUSED_NODES};
pub use layout::{AxisOrder, Proposal};
pub use passes::Passes;
pub use reference::ReferenceBackend;
pub use runtime::{Engine, Runtime};
pub use savings::{Budget, Recompute, Savings};
pub use schedule::Schedule;

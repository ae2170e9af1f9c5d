//! Runs a program on a back end, and holds its state there.
//!
//! A [`Runtime`] takes a program from `whaam-ir` and a back end such as the CPU's. It uploads the
//! weights, has `whaam-compile` schedule each entry when that is first called, and binds a plan for
//! each new set of input shapes. Callers use it through the trait [`Engine`], which hides the
//! device. A graph with branches, loops or shapes that depend on data runs in `stages`.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod cache;
mod engine;
mod feeds;
mod interrupt;
mod memory;
mod reference;
mod runtime;
mod stages;

pub use cache::LruCache;
pub use engine::Engine;
pub use interrupt::{InterruptPoint, InterruptPoller, set_interrupt_check};
pub use memory::{MemoryNeed, with_working_limit};
pub use reference::ReferenceBackend;
pub use runtime::Runtime;

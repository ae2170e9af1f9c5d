//! Runs a program on a back end, and holds its state there.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod cache;
mod engine;
mod feeds;
mod interrupt;
mod reference;
mod stages;

pub use cache::LruCache;
pub use engine::{Engine, Runtime};
pub use interrupt::{InterruptPoint, InterruptPoller, set_interrupt_check};
pub use reference::ReferenceBackend;

//! The CPU back end.
//!
//! All decisions are made once for each set of input shapes. `lower` walks over a schedule, and turns
//! each node into a view or into closures that call `whaam-kernels`. The result is a `plan`, in which
//! every temporary has its offset in one arena. A run borrows that arena and the threads from the
//! `machine`, and calls each closure with a `frame`, through which it reaches its buffers.
//!
//! Fused groups of elementwise ops have no fixed kernel. `tiled` is a small interpreter for them.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

mod backend;
mod frame;
mod lower;
mod machine;
mod plan;
mod tiled;
mod view;

pub use whaam_kernels::Isa;

pub use crate::backend::CpuBackend;
pub use crate::plan::CpuPlan;

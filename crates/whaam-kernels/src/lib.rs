//! SIMD kernels over slices. They know nothing of graphs and never allocate while they run.
//!
//! A result never depends on the number of threads: whatever decides the order of a sum follows
//! from shapes alone. Slices that are too short for their shapes are a bug, and cause a panic.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#[macro_use]
mod isa;

pub mod adam;
pub mod attention;
pub mod conv;
mod crew;
mod disjoint;
pub mod elementwise;
pub mod epilogue;
pub mod gather;
pub mod gemm;
pub mod layer_norm;

mod math;
pub mod peak;
pub mod recurrent;
pub mod reduce;
pub mod sequential;
pub mod softmax;
mod team;
mod walk;
pub mod window;

pub use crew::Crew;
pub use disjoint::Disjoint;
pub use isa::Isa;
pub use team::{SCRATCH_LEN, Team};
pub use walk::Walk;

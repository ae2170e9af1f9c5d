//! SIMD kernels over slices. They know nothing of graphs and never allocate while they run.
//!
//! A result never depends on the number of threads: whatever decides the order of a sum follows
//! from shapes alone. Slices that are too short for their shapes are a bug, and cause a panic.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#[macro_use]
mod simd;

pub mod attention;
mod axis_split;
pub mod conv;
pub mod elementwise;
pub mod gemm;
pub mod movement;
pub mod nn;
mod parallel;
pub mod recurrent;
pub mod reduce;

pub use axis_split::AxisSplit;
pub use movement::walk::Walk;
pub use parallel::{Disjoint, SCRATCH_LEN, ThreadPool, Workers};
pub use simd::isa::Isa;
pub use simd::peak;

//! The CPU's kernels: SIMD routines over slices, which know nothing of graphs.
//!
//! Most kernels come in two steps. A plan, such as [`gemm::MatMul`], is made once from the sizes and
//! says how much temporary memory it needs. Running it takes the slices and the [`Workers`], and
//! never allocates.
//!
//! All kernels keep three rules:
//!
//! - A result never depends on the number of threads. Whatever decides the order of a sum follows
//!   from the shapes and the instruction set alone.
//! - A slice that is too short for its shape is the caller's bug, and causes a panic.
//! - Each is written once, generic over an instruction set, and [`Isa`] picks a copy at run time.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#[macro_use]
mod simd;

pub mod attention;
pub mod conv;
pub mod elementwise;
mod floats;
pub mod gemm;
pub mod movement;
pub mod nn;
mod parallel;
pub mod recurrent;
pub mod reduce;
mod shape;

pub use floats::{Floats, FloatsMut, NarrowType, from_bf16, to_bf16};
pub use movement::walk::Walk;
pub use parallel::{Disjoint, SCRATCH_LEN, ThreadPool, Workers};
pub use shape::AxisSplit;
pub use simd::isa::Isa;
pub use simd::peak;

//! Instruction sets, and the vector maths that is written once for all of them.

#[macro_use]
pub(crate) mod isa;
pub(crate) mod math;
pub mod peak;

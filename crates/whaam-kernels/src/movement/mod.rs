//! Kernels that move elements: strided copies, gathers, scatters and dynamic windows.
//!
//! Those that only copy work on bytes and an element's size, so that one copy serves every type.

pub mod gather;
pub(crate) mod walk;
pub mod window;

//! Kernels that move elements: strided copies, gathers, scatters and dynamic windows.

pub mod gather;
pub(crate) mod walk;
pub mod window;

//! The back end for NVIDIA GPUs. It loads the driver and NVIDIA's libraries at run time, so building
//! it needs no CUDA toolkit.
//!
//! A schedule passes through the folders in this order:
//!
//! 1. `lower` turns each node into generated kernels and calls of cuBLASLt. `codegen` helps it to
//!    write their CUDA source, which may call the device functions in `../kernels`.
//! 2. `plan` holds the result, for one set of input shapes. Nothing so far runs on the GPU.
//! 3. `run` compiles the kernels on a plan's first run and records them as a CUDA graph, which each
//!    later run launches. It reaches the GPU through the wrappers in `device`.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

mod backend;
mod codegen;
mod device;
mod lower;
mod plan;
mod run;

pub use crate::backend::{Arithmetic, Buffer, CudaBackend, gpu_name};
pub use crate::device::{join, library_versions, set_package_folders};
pub use crate::plan::CudaPlan;

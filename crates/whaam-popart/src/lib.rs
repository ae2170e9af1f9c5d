//! What the Python module `whaam.popart` runs on: the sessions of PopART, Graphcore's runtime for ONNX.
//!
//! They use whaam's importer, autodiff and runtime, but build a training step of their own, because
//! PopART has other optimisers, and lets a program read any tensor or gradient as an *anchor*.
//!
//! Python sends a model and a `request`. The module `import` lowers the model in PopART's `dialect`,
//! `step` adds the gradients, the replicas and the `optimizer`, and a [`Session`] runs the result.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod dialect;
mod import;
mod optimizer;
mod parameters;
mod request;
mod session;
mod step;

pub use import::{Inferred, infer};
pub use session::{Session, StateWrite};

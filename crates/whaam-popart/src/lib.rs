//! What the Python module `whaam.popart` runs on.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod dialect;
mod parameters;
mod session;
mod step;

pub use session::{Inferred, Session, infer};

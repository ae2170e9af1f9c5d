//! Training on several processes.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#[cfg(feature = "mpi")]
pub mod mpi;
mod transport;

pub use transport::{Job, Pending, Transport};

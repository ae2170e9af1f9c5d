//! Training on several processes, which are called ranks.
//!
//! Every rank runs the same user program on the same batches, and compiles its own part of
//! the training step. To a trainer, all ranks together are one [`DistributedEngine`] with the state
//! of a single process, so checkpoints, export and the fit loop need not know the [`Mode`].
//!
//! From the bottom up:
//!
//! - `launch` finds out how this process was started.
//! - `transport` and `mpi` move bytes between ranks, and `agreement` checks that all do the same.
//! - `collectives` wraps such transfers as ops, so that they can be part of a graph.
//! - `model` and `statistics` make a model treat a share of a batch as it would the whole.
//! - `data_parallel` and `pipeline` each build one rank's program, and run it.
//! - `engine` puts either of those behind the interface of a single process.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

mod agreement;
mod collectives;
mod context;
mod data_parallel;
mod engine;
pub mod launch;
mod model;
#[cfg(feature = "mpi")]
pub mod mpi;
mod pipeline;
mod share;
mod statistics;
mod transport;

pub use agreement::Fact;
pub use context::{CollectiveSite, RankContext};
pub use engine::{BatchNeeds, DistributedEngine, FINGERPRINTS, Mode, has_open_rows};
pub use model::adapt_to_shares;
pub use statistics::sum_over_shares;
pub use transport::{Job, Pending, Transport};

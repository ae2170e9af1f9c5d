//! Data parallelism: each rank runs the whole model on its share of the batch.
//!
//! The ranks sum their gradients, so all make the same update and their weights stay equal. In the
//! sharded variant (ZeRO; Rajbhandari et al., 2020), each rank gets the sums for only a shard of each
//! weight, keeps the optimiser's moments only for that, and gathers the updated shards afterwards.

mod run;
mod step;
mod whole_batch;

pub(crate) use run::{plan, raise_need, run};
pub(crate) use step::build;

//! Training on many ranks. To a trainer they are one engine that runs the whole step.

mod engine;
mod messages;
mod pipeline;
mod replicas;

use std::str::FromStr;

use whaam_data::Column;
use whaam_distributed::Job;
use whaam_ir::bail;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use engine::Ranks;

use crate::{Error, Model, Options, Result, Trainer};

/// How the processes that an MPI launcher started share the work of a [`Trainer`].
///
/// Each makes the same calls with the same, whole batches, and gets the same results. Rank 0 alone
/// writes files. An error that only some ranks have prints its message and ends the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distributed {
    /// Each rank has the whole model, and takes its share of a batch's first axis.
    #[default]
    Data,
    /// Like [`Self::Data`], but each keeps the optimiser's state for only its share of each weight.
    Sharded,
    /// Each rank has some layers, and batches pass through them in parts.
    Pipeline,
}

impl FromStr for Distributed {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "data" => Ok(Self::Data),
            "sharded" => Ok(Self::Sharded),
            "pipeline" => Ok(Self::Pipeline),
            _ => bail!(
                Options,
                "there is no distributed mode '{name}'; expected data, sharded or pipeline"
            ),
        }
    }
}

#[cfg(feature = "mpi")]
use whaam_distributed::mpi::join;

#[cfg(not(feature = "mpi"))]
fn join() -> Result<Job> {
    bail!(Unsupported, "distributed training needs the feature `mpi` of the crate whaam")
}

/// A fact for [`agree`](whaam_distributed::Transport) that messages leave out.
fn digest(parts: impl IntoIterator<Item = u64>) -> String {
    format!("#{}", parts.into_iter().fold(0, |all, own| xxh3_64_with_seed(&own.to_le_bytes(), all)))
}

impl Options {
    /// The job, if there is to be one and it has other ranks, once all agree on what they train.
    pub(crate) fn job(&self, model: &Model, facts: &[(&str, String)]) -> Result<Option<Job>> {
        let Some(job) = self.distributed.map(|_| join()).transpose()?.filter(|job| job.size() > 1)
        else {
            return Ok(None);
        };
        let ops = model.document.op_counts();
        let ops = ops.iter().map(|(op, &count)| xxh3_64_with_seed(op.as_bytes(), count as u64));
        let model = digest(model.document.stored().map(|own| own.1.digest()).chain(ops));
        let fixed = digest(self.fixed.iter().map(|own| own.1.digest()));
        let own = [
            ("model", model),
            ("fixed inputs", fixed),
            ("version", env!("CARGO_PKG_VERSION").into()),
        ];
        job.agree("making a trainer", &[&own[..], &self.facts(), facts].concat())
            .map(|()| Some(job))
    }

    /// These options for one rank, which by default gets its share of the cores that it may use.
    fn for_rank_of(&self, job: Job) -> Self {
        let places = job.gather(job.place().as_bytes());
        let sharers = places.iter().filter(|place| **place == places[job.rank()]).count();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.clone().threads(self.target.threads.unwrap_or((cores / sharers).max(1)))
    }
}

impl Trainer {
    /// This process's position among those that train together, from 0.
    pub fn rank(&self) -> usize {
        self.job.map_or(0, |job| job.rank())
    }

    /// Fails on all ranks unless all are `doing` the same, with the same facts.
    pub(crate) fn agree(&self, doing: &str, facts: &[(&str, String)]) -> Result<()> {
        self.job.map_or(Ok(()), |job| job.agree(doing, facts))
    }

    /// Lets rank 0 `write` a file while the others `help` by reading the same state in the same
    /// order. When it returns, on any rank, the file is whole.
    pub(crate) fn write_once(
        &self,
        write: impl FnOnce() -> Result<()>,
        help: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(job) = self.job else { return write() };
        job.agree("writing a file", &[])?;
        if job.rank() == 0 { write() } else { help() }.unwrap_or_else(|error| job.abort(&error));
        job.agree("ending a file", &[])
    }
}

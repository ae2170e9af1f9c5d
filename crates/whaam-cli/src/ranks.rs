//! The command as one of several processes under a launcher.

use whaam::internal::mpi;
use whaam::{Distributed, ErrorKind, Result};

use crate::arguments::Train;

pub(crate) fn mode(arguments: &Train) -> Option<Distributed> {
    let is_launched = mpi::launched_count().is_some_and(|count| count > 1);
    arguments.distributed.or(is_launched.then_some(Distributed::Data))
}

/// Whether this is the process that prints and writes.
pub(crate) fn leads() -> bool {
    mpi::joined().is_none_or(|job| job.rank() == 0)
}

/// The number of ranks.
pub(crate) fn count() -> usize {
    mpi::joined().map_or(1, |job| job.size())
}

/// Whether `own` is true on any rank.
pub(crate) fn any(own: bool) -> bool {
    mpi::joined().map_or(own, |job| job.gather_numbers(own.into()).contains(&1))
}

/// Trains, and ends the whole job on an error, since other ranks may be waiting for this one.
pub(crate) fn train(arguments: &Train, json: bool) -> Result<()> {
    let job = mode(arguments).map(|_| mpi::join()).transpose()?.filter(|job| job.size() > 1);
    crate::train::train(arguments, json).inspect_err(|error| {
        job.filter(|_| error.kind() != ErrorKind::Interrupted).inspect(|job| job.abort(error));
    })
}

//! Collectives on MPICH or Open MPI, whichever started this process. Neither is needed to build.

#[cfg(unix)]
mod abi;
#[cfg(unix)]
mod library;
#[cfg(unix)]
mod world;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use whaam_ir::Result;

use crate::Job;

/// The job, and the process that joined it: a forked child is no member.
static JOINED: OnceLock<Result<(Job, u32)>> = OnceLock::new();
static PREFIX: OnceLock<PathBuf> = OnceLock::new();

/// Names a Python environment, in whose `lib` an MPI may be installed.
pub fn set_prefix(prefix: PathBuf) {
    PREFIX.get_or_init(|| prefix);
}

/// The number of processes that a launcher says it has started, if it started this one.
pub fn launched_count() -> Option<usize> {
    let names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
    names.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// Loads and starts MPI, once.
pub fn join() -> Result<Job> {
    #[cfg(unix)]
    let start = world::start;
    #[cfg(not(unix))]
    let start = || Err(whaam_ir::error!(Unsupported, "distributed training needs Linux or macOS"));
    JOINED.get_or_init(|| Ok((start()?, std::process::id()))).clone().map(|joined| joined.0)
}

/// The job, if this process has joined one.
pub fn joined() -> Option<Job> {
    let &(job, process) = JOINED.get()?.as_ref().ok()?;
    (process == std::process::id()).then_some(job)
}

/// Waits for all ranks to leave. If one is still at work it would wait for ever, so the job ends.
pub fn leave() {
    static HAS_LEFT: AtomicBool = AtomicBool::new(false);
    if let Some(job) = joined().filter(|_| !HAS_LEFT.swap(true, Ordering::Relaxed)) {
        job.agree("exiting", &[]).unwrap_or_else(|error| job.abort(&error));
    }
}

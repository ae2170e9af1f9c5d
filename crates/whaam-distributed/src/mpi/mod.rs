//! The [`Transport`](crate::Transport) on MPI: MPICH or Open MPI, whichever started this process.
//!
//! The families differ in their binary interface, and a user may have any or none. So nothing
//! is linked at build time: `library` finds and loads one at run time, `abi` declares its functions
//! and constants, and `world` runs transfers on it. This file holds the process's one membership.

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
#[cfg(unix)]
use world::start;

use crate::{Job, launch};

#[derive(Clone, Copy)]
struct Membership {
    job: Job,
    /// The process that joined. A forked child inherits this memory, but is no member.
    process: u32,
}

/// The outcome of the one attempt to start MPI that the standard allows.
static MEMBERSHIP: OnceLock<Result<Membership>> = OnceLock::new();
static PYTHON_PREFIX: OnceLock<PathBuf> = OnceLock::new();

#[cfg(not(unix))]
fn start() -> Result<Job> {
    whaam_ir::bail!(Unsupported, "distributed training needs Linux or macOS")
}

/// Names a Python environment, in whose folder `lib` pip may have installed an MPI.
pub fn set_prefix(prefix: PathBuf) {
    PYTHON_PREFIX.get_or_init(|| prefix);
}

/// This process's job. The first call loads and starts MPI.
pub fn join() -> Result<Job> {
    launch::check_can_join()?;
    let membership =
        MEMBERSHIP.get_or_init(|| Ok(Membership { job: start()?, process: std::process::id() }));
    Ok(membership.clone()?.job)
}

/// The job, if this process has joined one.
pub fn joined() -> Option<Job> {
    let membership = MEMBERSHIP.get()?.as_ref().ok()?;
    (membership.process == std::process::id()).then_some(membership.job)
}

/// Waits for all ranks to leave. If another is still at work, it would wait for this one for ever, so
/// then the job is ended with an error. Only the first call does anything.
pub fn leave() {
    static HAS_LEFT: AtomicBool = AtomicBool::new(false);
    let Some(job) = joined() else { return };
    if HAS_LEFT.swap(true, Ordering::Relaxed) {
        return;
    }
    if let Err(error) = job.agree("exiting", &[]) {
        job.abort(&error);
    }
}

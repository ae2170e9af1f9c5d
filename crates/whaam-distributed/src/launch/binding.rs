//! Tells whether Open MPI has bound this rank to a part of the machine, as it does unless told not to.
//!
//! That suits a program with one thread. A rank of whaam has a thread for each core that it may use,
//! so two ranks that are bound to a core each leave the rest of a large machine idle.

use std::fmt;

use super::processes::Process;
use super::{Launch, Launcher};
use crate::Job;

/// A rank that may use fewer cores than its launcher.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    rank_cores: usize,
    launcher_cores: usize,
    ranks_on_machine: usize,
}

impl Binding {
    /// The binding of this rank of `job`, or of a process that is alone. All ranks must call it.
    pub fn find(job: Option<Job>) -> Option<Self> {
        if Launch::find()?.launcher != Launcher::OpenMpi {
            return None;
        }
        let mut ranks_on_machine = 1;
        if let Some(job) = job {
            let hosts = job.gather(job.host().as_bytes());
            ranks_on_machine = hosts.iter().filter(|host| **host == hosts[job.rank()]).count();
        }
        let rank_cores = Process::current().core_count()?;
        let launcher_cores = Process::launchers().first()?.core_count()?;
        (rank_cores < launcher_cores).then_some(Self {
            rank_cores,
            launcher_cores,
            ranks_on_machine,
        })
    }

    /// Whether it makes a rank slower that has been told to use `threads`, or else takes its share.
    pub fn slows(&self, threads: Option<usize>) -> bool {
        threads.unwrap_or(self.launcher_cores / self.ranks_on_machine) > self.rank_cores
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Open MPI has bound this rank to {} of the machine's {} cores; give the launcher \
             `--bind-to none` to let the ranks share them all",
            self.rank_cores, self.launcher_cores
        )
    }
}

//! Finds out from the environment whether a launcher started this process, and with how many others.
//!
//! This is the one place that knows the launchers' variables. Some give the number of processes.
//! Others give only a way to reach the launcher, and then MPI has to be asked.

mod binding;
pub(crate) mod processes;

use std::env;

pub use binding::Binding;
use whaam_ir::{Result, bail, ensure};

/// A family of programs that start one command many times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    /// Open MPI's `mpiexec`, or `prterun`, which that runs.
    OpenMpi,
    /// One that speaks PMI, as the `mpiexec` of MPICH and of Intel MPI do.
    Pmi,
    /// `srun`, or another that suits any MPI.
    Scheduler,
}

/// What a launcher puts in the environment of its processes.
struct Convention {
    launcher: Launcher,
    /// The variable that shows it.
    sign: &'static str,
    /// The one with the number of processes, if it has one.
    count: Option<&'static str>,
    /// The one with this process's position.
    rank: &'static str,
}

impl Convention {
    const fn with_count(launcher: Launcher, count: &'static str, rank: &'static str) -> Self {
        Self { launcher, sign: count, count: Some(count), rank }
    }

    const fn without_count(launcher: Launcher, sign: &'static str, rank: &'static str) -> Self {
        Self { launcher, sign, count: None, rank }
    }
}

/// The first that matches counts. An MPI's own launcher starts its daemons through `srun`, so its
/// processes inherit Slurm's variables too, which then count the daemons.
const CONVENTIONS: [Convention; 8] = [
    Convention::with_count(Launcher::OpenMpi, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    Convention::without_count(Launcher::OpenMpi, "PRTE_LAUNCHED", "PMIX_RANK"),
    // Hydra with `-pmi-port`.
    Convention::without_count(Launcher::Pmi, "PMI_PORT", "PMI_ID"),
    Convention::with_count(Launcher::Pmi, "PMI_SIZE", "PMI_RANK"),
    Convention::with_count(Launcher::Scheduler, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    Convention::without_count(Launcher::Scheduler, "PMIX_RANK", "PMIX_RANK"),
    Convention::without_count(Launcher::Pmi, "PMI_RANK", "PMI_RANK"),
    // HPE Cray's launcher.
    Convention::without_count(Launcher::Pmi, "PALS_RANKID", "PALS_RANKID"),
];

/// Hydra's count of the processes on this machine, which it gives even with `-pmi-port`.
const HYDRA_LOCAL_COUNT: &str = "MPI_LOCALNRANKS";

// What `torchrun` sets. The launchers that imitate it leave out the last.
const TORCH_COUNT: &str = "WORLD_SIZE";
const TORCH_RANK: &str = "RANK";
const TORCH_RUN: &str = "TORCHELASTIC_RUN_ID";

/// How an MPI launcher has started this process.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// Which one it was.
    pub launcher: Launcher,
    /// The variable that shows it.
    pub sign: &'static str,
    /// The number of processes, if the launcher tells.
    count: Option<usize>,
    /// The fewest processes that there can be.
    least_count: usize,
}

impl Launch {
    /// The launch of this process, if there was one.
    pub fn find() -> Option<Self> {
        let convention = CONVENTIONS.iter().find(|convention| is_set(convention.sign))?;
        let count = convention.count.and_then(number_in);
        let least_count = count.unwrap_or_else(|| {
            let up_to_this = number_in(convention.rank).map_or(1, |rank| rank.saturating_add(1));
            up_to_this.max(number_in(HYDRA_LOCAL_COUNT).unwrap_or(1))
        });
        Some(Self { launcher: convention.launcher, sign: convention.sign, count, least_count })
    }

    /// Fails if MPI, which has found `size` ranks, has not reached the launcher.
    pub fn check_joined(&self, size: usize) -> Result<()> {
        ensure!(
            size > 1 || self.least_count <= 1,
            Options,
            "the launcher started {}{} processes, but MPI sees one, so the library does not suit \
             the launcher. Set WHAAM_MPI_LIBRARY to the right one, or give srun its --mpi option",
            if self.count.is_some() { "" } else { "at least " },
            self.least_count
        );
        Ok(())
    }
}

/// Whether a launcher may have started other processes beside this one.
pub fn may_be_one_of_several() -> bool {
    let has_mpi_peers =
        Launch::find().is_some_and(|launch| launch.count.is_none_or(|count| count > 1));
    has_mpi_peers || torch_count().is_some()
}

/// Fails under PyTorch's launchers, whose processes MPI cannot connect.
pub fn check_can_join() -> Result<()> {
    let Some(count) = torch_count() else { return Ok(()) };
    // Job scripts often copy MPI's numbers into PyTorch's variables, which does no harm.
    let mpi_may_connect = Launch::find().is_some_and(|launch| launch.count != Some(1));
    if mpi_may_connect && !is_set(TORCH_RUN) {
        return Ok(());
    }
    bail!(
        Options,
        "torchrun or a launcher like it started {count} processes, and whaam joins only those of \
         MPI. Start them with `mpiexec -n {count}`, or unset {TORCH_COUNT} to train in this one alone"
    )
}

/// The number of processes that one of PyTorch's launchers has started, if there are several.
fn torch_count() -> Option<usize> {
    if !is_set(TORCH_RANK) {
        return None;
    }
    number_in(TORCH_COUNT).filter(|&count| count > 1)
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

fn number_in(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.parse().ok()
}

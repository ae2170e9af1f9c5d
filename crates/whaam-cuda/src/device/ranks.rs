//! Gives each rank of a distributed job its GPU, and links the GPUs through NCCL where it can.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use whaam_distributed::Job;
use whaam_ir::Result;

use super::nccl::Nccl;
use super::{Gpu, LOCAL_RANK};

/// Makes the ranks on one host take its GPUs in turn, and returns whether NCCL connects them. Every
/// rank must call this. A failure ends the job, since the other ranks would wait for ever.
pub fn join(job: Job) -> bool {
    static IS_CONNECTED: OnceLock<bool> = OnceLock::new();
    *IS_CONNECTED.get_or_init(|| {
        LOCAL_RANK.store(local_rank(job), Ordering::Relaxed);
        connect(job).unwrap_or_else(|error| job.abort(&error))
    })
}

/// How many lower ranks are on this rank's host.
fn local_rank(job: Job) -> usize {
    let hosts = job.gather(job.host().as_bytes());
    let this_host = &hosts[job.rank()];
    hosts[..job.rank()].iter().filter(|&host| host == this_host).count()
}

/// Connects the ranks if all of them have NCCL, and each has a GPU to itself, as NCCL demands.
fn connect(job: Job) -> Result<bool> {
    let gpu = Gpu::get()?;
    let library = Nccl::load();

    // All ranks take part in both gathers, and so come to the same decision.
    let all_have_library = !job.gather_numbers(library.is_some().into()).contains(&0);
    let distinct_gpus: HashSet<_> = job.gather(&gpu.uuid).into_iter().collect();
    match library {
        Some(nccl) if all_have_library && distinct_gpus.len() == job.size() => {
            nccl.connect(gpu, job)?;
            Ok(true)
        }
        _ => Ok(false),
    }
}

//! Gives each rank of a job its GPU.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use whaam_distributed::Job;

use super::nccl::Nccl;
use super::{CHOICE, Gpu};

/// Makes the ranks on one host take its GPUs in turn, and returns whether NCCL connects them: all
/// must have the library, and a GPU to themselves. A failure ends the job.
pub fn join(job: Job) -> bool {
    static IS_CONNECTED: OnceLock<bool> = OnceLock::new();
    *IS_CONNECTED.get_or_init(|| {
        let hosts = job.gather(job.host().as_bytes());
        let earlier = hosts[..job.rank()].iter().filter(|host| **host == hosts[job.rank()]);
        CHOICE.store(earlier.count(), Ordering::Relaxed);
        let (gpu, library) = (Gpu::get().unwrap_or_else(|error| job.abort(&error)), Nccl::load());
        let all_have_it = !job.gather_numbers(library.is_some().into()).contains(&0);
        let are_apart = HashSet::<_>::from_iter(job.gather(&gpu.uuid)).len() == job.size();
        let library = library.filter(|_| all_have_it && are_apart);
        library
            .map(|nccl| nccl.connect(gpu, job).unwrap_or_else(|error| job.abort(&error)))
            .is_some()
    })
}

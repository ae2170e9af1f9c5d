//! The threads and the memory that runs borrow.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use whaam_ir::{Buffer, Result, ensure, error};
use whaam_kernels::{Isa, SCRATCH_LEN, ThreadPool, Workers};

const MAX_THREADS: usize = 1024;

/// Below this many operations and bytes, a job is over before it pays to share it.
pub(crate) const PARALLEL_FLOPS: u64 = 2 << 20;
pub(crate) const PARALLEL_BYTES: usize = 1 << 20;

pub(crate) struct Machine {
    pub isa: Isa,
    pub threads: usize,
    /// The helpers, with the process that they live in.
    pool: Mutex<Option<(u32, Arc<ThreadPool>)>>,
    /// One for each run that has ever been under way at the same time.
    idle_workspaces: Mutex<Vec<Buffer>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Machine {
    pub fn new(isa: Isa, threads: Option<usize>) -> Result<Self> {
        let threads =
            threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        let valid = (1..=MAX_THREADS).contains(&threads);
        ensure!(valid, Options, "threads must be from 1 to {MAX_THREADS}, found {threads}");
        Ok(Self { isa, threads, pool: Mutex::default(), idle_workspaces: Mutex::default() })
    }

    /// Calls `job` with an arena of `arena_bytes` and workers, which include a thread pool if it is `parallel`.
    pub fn run(
        &self,
        arena_bytes: usize,
        parallel: bool,
        job: impl FnOnce(&mut [u8], &mut Workers<'_>) -> Result<()>,
    ) -> Result<()> {
        let worker_count = if parallel { self.threads } else { 1 };
        let scratch_bytes = worker_count * SCRATCH_LEN * size_of::<f32>();
        let needed = arena_bytes.saturating_add(scratch_bytes);
        // One that is too small goes back to the system before a larger one is asked for.
        let idle = lock(&self.idle_workspaces).pop().filter(|workspace| workspace.len() >= needed);
        let mut workspace = idle.map_or_else(|| Buffer::zeroed(needed), Ok)?;
        let (scratch, arena) = workspace.split_at_mut(scratch_bytes);
        let pool = (worker_count > 1).then(|| self.pool()).transpose()?;
        let result = job(
            arena,
            &mut Workers::new(self.isa, bytemuck::cast_slice_mut(scratch), pool.as_deref()),
        );
        lock(&self.idle_workspaces).push(workspace);
        result
    }

    fn pool(&self) -> Result<Arc<ThreadPool>> {
        let mut slot = lock(&self.pool);
        abandon_if_inherited(&mut slot);
        if let Some((_, pool)) = &*slot {
            return Ok(Arc::clone(pool));
        }
        let pool = ThreadPool::new(self.threads)
            .map_err(|why| error!(Memory, "cannot start {} threads: {why}", self.threads))?;
        Ok(Arc::clone(&slot.insert((std::process::id(), Arc::new(pool))).1))
    }
}

/// After a fork the helpers are gone and their locks may be held, so they are not even dropped.
fn abandon_if_inherited(slot: &mut Option<(u32, Arc<ThreadPool>)>) {
    std::mem::forget(slot.take_if(|(process, _)| *process != std::process::id()));
}

impl Drop for Machine {
    fn drop(&mut self) {
        abandon_if_inherited(&mut lock(&self.pool));
    }
}

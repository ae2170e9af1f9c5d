//! The thread pool and the memory that a back end keeps between runs, and lends to each.
//!
//! Starting threads and touching fresh pages both take longer than a small model's step, so neither
//! is done twice.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use whaam_ir::{Buffer, Result, ensure, error};
use whaam_kernels::{Isa, SCRATCH_LEN, ThreadPool, Workers};

const MAX_THREADS: usize = 1024;

// With fewer operations and fewer bytes than these, a job is over before other threads have woken.
const MIN_PARALLEL_FLOPS: u64 = 2 << 20;
const MIN_PARALLEL_BYTES: usize = 1 << 20;

/// Which threads work on a job. It never changes a result.
#[derive(Clone, Copy)]
pub(crate) enum Threading {
    CallerOnly,
    WithPool,
}

impl Threading {
    /// What suits a job that does so many operations on so much memory.
    pub fn for_work(flops: u64, bytes: usize) -> Self {
        if flops >= MIN_PARALLEL_FLOPS || bytes >= MIN_PARALLEL_BYTES {
            Self::WithPool
        } else {
            Self::CallerOnly
        }
    }
}

/// A processor's instruction set, threads and memory. Several runs may use it at once.
pub(crate) struct Machine {
    pub isa: Isa,
    /// The caller counts as one.
    pub threads: usize,
    /// It is started by the first job that needs it.
    pool: Mutex<Option<StartedPool>>,
    /// Each holds the threads' scratch memory, and then an arena. There are at most as many as runs
    /// have been under way at once.
    idle_workspaces: Mutex<Vec<Buffer>>,
}

struct StartedPool {
    threads: Arc<ThreadPool>,
    /// The process that the threads live in.
    process_id: u32,
}

/// Locks `mutex`, also if a thread has panicked while it held the lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Machine {
    /// By default it has a thread for each available core.
    pub fn new(isa: Isa, threads: Option<usize>) -> Result<Self> {
        let threads =
            threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        let is_valid = (1..=MAX_THREADS).contains(&threads);
        ensure!(is_valid, Options, "threads must be from 1 to {MAX_THREADS}, found {threads}");
        Ok(Self { isa, threads, pool: Mutex::default(), idle_workspaces: Mutex::default() })
    }

    /// Calls `job` with an arena of at least `arena_bytes`, and with workers. The arena holds whatever
    /// an earlier job left there.
    pub fn run(
        &self,
        arena_bytes: usize,
        threading: Threading,
        job: impl FnOnce(&mut [u8], &mut Workers<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut workspace = self.take_workspace(arena_bytes, threading)?;
        let result = self.run_in(&mut workspace, threading, job);
        self.return_workspace(workspace);
        result
    }

    /// Like [`run`](Self::run), in a workspace that was taken for the same `threading`.
    pub fn run_in(
        &self,
        workspace: &mut Buffer,
        threading: Threading,
        job: impl FnOnce(&mut [u8], &mut Workers<'_>) -> Result<()>,
    ) -> Result<()> {
        let (scratch, arena) = workspace.split_at_mut(self.scratch_bytes(threading));
        let pool = if self.worker_count(threading) > 1 { Some(self.thread_pool()?) } else { None };
        let scratch = bytemuck::cast_slice_mut(scratch);
        job(arena, &mut Workers::new(self.isa, scratch, pool.as_deref()))
    }

    /// Memory for the workers' scratch and an arena of at least `arena_bytes`.
    pub fn take_workspace(&self, arena_bytes: usize, threading: Threading) -> Result<Buffer> {
        let bytes = arena_bytes.saturating_add(self.scratch_bytes(threading));
        let mut idle = lock(&self.idle_workspaces);
        if let Some(position) = idle.iter().rposition(|workspace| workspace.len() >= bytes) {
            return Ok(idle.remove(position));
        }
        // The small ones go back to the system first, because all at once might not fit.
        idle.clear();
        drop(idle);
        Buffer::zeroed(bytes)
    }

    pub fn return_workspace(&self, workspace: Buffer) {
        lock(&self.idle_workspaces).push(workspace);
    }

    fn worker_count(&self, threading: Threading) -> usize {
        match threading {
            Threading::CallerOnly => 1,
            Threading::WithPool => self.threads,
        }
    }

    fn scratch_bytes(&self, threading: Threading) -> usize {
        self.worker_count(threading) * SCRATCH_LEN * size_of::<f32>()
    }

    fn thread_pool(&self) -> Result<Arc<ThreadPool>> {
        let mut pool = lock(&self.pool);
        forget_if_forked(&mut pool);
        if let Some(started) = &*pool {
            return Ok(Arc::clone(&started.threads));
        }
        let threads = ThreadPool::new(self.threads)
            .map_err(|reason| error!(Memory, "cannot start {} threads: {reason}", self.threads))?;
        let threads = Arc::new(threads);
        *pool = Some(StartedPool { threads: Arc::clone(&threads), process_id: std::process::id() });
        Ok(threads)
    }
}

/// A child of `fork` inherits the pool but not its threads, which may have held its locks. Dropping it
/// would wait for them for ever, so it is leaked.
fn forget_if_forked(pool: &mut Option<StartedPool>) {
    let inherited = pool.take_if(|started| started.process_id != std::process::id());
    std::mem::forget(inherited);
}

impl Drop for Machine {
    fn drop(&mut self) {
        forget_if_forked(&mut lock(&self.pool));
    }
}

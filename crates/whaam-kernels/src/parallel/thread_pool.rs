//! A thread pool for many short parallel loops, one after the other.
//!
//! A training step is hundreds of kernels that may each take only microseconds, which is less than
//! it takes to wake a thread. So the helper threads spin between jobs, and the caller works too.
//! Nobody waits for a helper that has not started: its tasks are simply taken by the others.
//!
//! A job lives on its caller's stack. The caller publishes a pointer to it, works, withdraws the
//! pointer, and then waits until no helper can still be using it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::shape::part_range;

/// How long an idle helper stays awake. It bridges the gap between two calls from Python.
const IDLE_BEFORE_SLEEP: Duration = Duration::from_micros(500);

/// A counter on a cache line of its own, so that writing it does not slow the readers of another.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

impl std::ops::Deref for Counter {
    type Target = AtomicUsize;

    fn deref(&self) -> &AtomicUsize {
        &self.0
    }
}

/// One parallel loop.
struct Job<'a> {
    task_count: usize,
    /// The workers that may take part. Worker 0 is the caller.
    worker_count: usize,
    /// Takes the index of the worker, and that of the task.
    task: &'a (dyn Fn(usize, usize) + Sync),
}

/// Waits in a loop: it spins at first and then yields, so that more threads than cores still make
/// progress.
#[derive(Default)]
struct Backoff {
    rounds: u32,
}

impl Backoff {
    fn pause(&mut self) {
        self.rounds = self.rounds.saturating_add(1);
        if self.rounds < 256 { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

/// What the caller and the helpers share.
#[derive(Default)]
struct Shared {
    /// The job under way, or null. It does not really live for ever; see `job_users`.
    job: AtomicPtr<Job<'static>>,
    /// Counts the jobs and the shutdown. Idle helpers watch it for a change.
    epoch: Counter,
    /// The number of helpers that may be looking at `job`.
    job_users: Counter,
    /// The number of helpers that are asleep, or about to be.
    sleepers: Counter,
    /// The tasks are cut into one share for each worker. This is the next task of each share.
    next_tasks: Vec<Counter>,
    helper_panicked: AtomicBool,
    is_shut_down: AtomicBool,
}

impl Shared {
    /// Runs tasks until none is left.
    ///
    /// A worker starts with its own share, and so tends to meet the same data in every kernel, which
    /// is then in its cache. After that it steals from the shares of the others.
    fn work(&self, job: &Job<'_>, worker: usize) {
        for share in (worker..job.worker_count).chain(0..worker) {
            let next_task = &self.next_tasks[share];
            let end = part_range(share, job.worker_count, job.task_count).end;
            // The plain load spares a finished share's cache line a write from every worker.
            while next_task.load(Relaxed) < end {
                let index = next_task.fetch_add(1, Relaxed);
                if index >= end {
                    break;
                }
                (job.task)(worker, index);
            }
        }
    }

    /// Returns once the epoch is no longer `seen_epoch`.
    fn wait_for_next_epoch(&self, seen_epoch: usize) {
        let idle_since = Instant::now();
        let mut backoff = Backoff::default();
        while self.epoch.load(SeqCst) == seen_epoch {
            backoff.pause();
            // Reading the clock takes longer than a round, so it is done only now and then.
            if backoff.rounds % 16 == 0 && idle_since.elapsed() > IDLE_BEFORE_SLEEP {
                // A caller changes the epoch and then looks for sleepers. Doing the two in the other
                // order here means that at least one side sees the other, so no wake-up is lost.
                self.sleepers.fetch_add(1, SeqCst);
                if self.epoch.load(SeqCst) == seen_epoch {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    /// The whole life of a helper thread.
    fn run_helper(&self, worker: usize) {
        loop {
            let seen_epoch = self.epoch.load(SeqCst);
            if self.is_shut_down.load(SeqCst) {
                return;
            }

            self.job_users.fetch_add(1, SeqCst);
            // SAFETY: `ThreadPool::run` keeps a job alive until it has withdrawn it and then seen no
            // user. This thread counts as a user from before it loads the pointer.
            let job = unsafe { self.job.load(SeqCst).as_ref() };
            if let Some(job) = job
                && worker < job.worker_count
            {
                let outcome = catch_unwind(AssertUnwindSafe(|| self.work(job, worker)));
                if outcome.is_err() {
                    self.helper_panicked.store(true, SeqCst);
                }
            }
            self.job_users.fetch_sub(1, SeqCst);

            self.wait_for_next_epoch(seen_epoch);
        }
    }
}

/// The helper threads. They end when this is dropped.
pub struct ThreadPool {
    shared: Arc<Shared>,
    helpers: Vec<Thread>,
    /// Held by the caller whose job is under way.
    in_use: Mutex<()>,
}

impl ThreadPool {
    /// Starts one thread fewer than `workers`, since the caller is one of them.
    pub fn new(workers: usize) -> std::io::Result<Self> {
        let next_tasks = (0..workers).map(|_| Counter::default()).collect();
        let shared = Arc::new(Shared { next_tasks, ..Shared::default() });
        // If a thread cannot be started, dropping the pool ends those that were.
        let mut pool = Self { shared, helpers: Vec::new(), in_use: Mutex::default() };
        for worker in 1..workers {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("whaam-{worker}"));
            let helper = builder.spawn(move || shared.run_helper(worker))?;
            pool.helpers.push(helper.thread().clone());
        }
        Ok(pool)
    }

    /// Calls `task(worker, index)` for each index below `task_count`, with a worker below
    /// `worker_count`. No two calls at one time have the same worker.
    ///
    /// If the pool is busy with another caller's job, this caller works alone.
    pub(crate) fn run(
        &self,
        worker_count: usize,
        task_count: usize,
        task: &(dyn Fn(usize, usize) + Sync),
    ) {
        let Ok(in_use) = self.in_use.try_lock() else {
            for index in 0..task_count {
                task(0, index);
            }
            return;
        };
        let shared = &*self.shared;
        let job = Job { task_count, worker_count, task };

        for (share, next_task) in shared.next_tasks[..worker_count].iter().enumerate() {
            next_task.store(part_range(share, worker_count, task_count).start, Relaxed);
        }
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        shared.epoch.fetch_add(1, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            for helper in &self.helpers[..worker_count - 1] {
                helper.unpark();
            }
        }

        // A panic must not unwind past the job while helpers still use it.
        let outcome = catch_unwind(AssertUnwindSafe(|| shared.work(&job, 0)));
        shared.job.store(std::ptr::null_mut(), SeqCst);
        let mut backoff = Backoff::default();
        while shared.job_users.load(SeqCst) > 0 {
            backoff.pause();
        }

        let helper_panicked = shared.helper_panicked.swap(false, SeqCst);
        // The lock is released first, since a panic would poison it.
        drop(in_use);
        if let Err(panic) = outcome {
            resume_unwind(panic);
        }
        assert!(!helper_panicked, "a kernel panicked on a helper thread");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.is_shut_down.store(true, SeqCst);
        self.shared.epoch.fetch_add(1, SeqCst);
        for helper in &self.helpers {
            helper.unpark();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs one job, and checks that each task ran once and that no worker had two at a time.
    fn check_job(pool: &ThreadPool, task_count: usize) {
        let run_counts: Vec<_> = (0..task_count).map(|_| AtomicUsize::new(0)).collect();
        let is_busy = [const { AtomicBool::new(false) }; 3];
        pool.run(is_busy.len(), task_count, &|worker, index| {
            assert!(!is_busy[worker].swap(true, SeqCst));
            run_counts[index].fetch_add(1, SeqCst);
            is_busy[worker].store(false, SeqCst);
        });
        assert!(run_counts.iter().all(|count| count.load(SeqCst) == 1));
    }

    #[test]
    fn each_task_runs_once_with_several_callers() {
        let pool = ThreadPool::new(4).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for round in 0..2000 {
                        check_job(&pool, round % 37);
                    }
                });
            }
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = ThreadPool::new(2).unwrap();
        let fail = || pool.run(2, 8, &|_, index| assert_ne!(index, 6));
        assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());

        let run_count = AtomicUsize::new(0);
        pool.run(2, 8, &|_, _| {
            run_count.fetch_add(1, SeqCst);
        });
        assert_eq!(run_count.into_inner(), 8);
    }
}

//! A thread pool for many short parallel loops, one after the other.
//!
//! A training step is hundreds of kernels that may each take only microseconds, which is less than
//! it takes to wake a thread. So the helper threads spin between jobs, and the caller works too.
//! Nobody waits for a helper that has not started: its tasks are simply taken by the others.
//!
//! A job lives on its caller's stack. The caller posts a pointer to it in each helper's *mailbox*,
//! works, and then either takes each post back or waits for the helper that accepted it. Handing over
//! costs what it takes to move cache lines between cores, so a mailbox is one line, and helpers write
//! to no common one.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize, fence};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::shape::part_range;

/// How long an idle helper stays awake. It bridges the gap between two calls from Python.
const IDLE_BEFORE_SLEEP: Duration = Duration::from_micros(500);

// The states of a mailbox.
const EMPTY: u8 = 0;
const POSTED: u8 = 1;
const ACCEPTED: u8 = 2;
const SHUT_DOWN: u8 = 3;

/// What belongs to one worker. It has its cache line to itself, and the one that is fetched with it.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    state: AtomicU8,
    /// The job that is posted or accepted. It does not really live for ever.
    job: AtomicPtr<Job<'static>>,
    /// The next task of this worker's share that anyone may take.
    next_task: AtomicUsize,
}

impl Mailbox {
    /// Changes the state from `POSTED` to `next`, unless the other side has changed it first.
    fn take_post(&self, next: u8) -> bool {
        self.state.compare_exchange(POSTED, next, Acquire, Relaxed).is_ok()
    }
}

/// One parallel loop.
struct Job<'a> {
    task_count: usize,
    /// The workers that may take part, each with at least one task. Worker 0 is the caller.
    worker_count: usize,
    /// Takes the index of the worker, and that of the task.
    task: &'a (dyn Fn(usize, usize) + Sync),
}

impl Job<'_> {
    /// The tasks that `worker` starts with. The first is for whoever takes the post in its mailbox.
    fn share(&self, worker: usize) -> Range<usize> {
        part_range(worker, self.worker_count, self.task_count)
    }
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
    /// One for each worker. Nothing is posted in the caller's.
    mailboxes: Vec<Mailbox>,
    /// The number of helpers that are asleep, or about to be.
    sleepers: AtomicUsize,
    helper_panicked: AtomicBool,
}

impl Shared {
    /// Runs tasks until none is left.
    ///
    /// A worker starts with its own share, and so tends to meet the same data in every kernel, which
    /// is then in its cache. After that it steals from the shares of the others.
    fn work(&self, job: &Job<'_>, worker: usize) {
        (job.task)(worker, job.share(worker).start);
        for owner in (worker..job.worker_count).chain(0..worker) {
            let share = job.share(owner);
            let next_task = &self.mailboxes[owner].next_task;
            // The tests spare a share that has nothing to steal a read or a write from every worker.
            while share.len() > 1 && next_task.load(Relaxed) < share.end {
                let index = next_task.fetch_add(1, Relaxed);
                if index >= share.end {
                    break;
                }
                (job.task)(worker, index);
            }
        }
    }

    /// The caller's part: it works, and then stands in for each helper that has not started.
    fn lead(&self, job: &Job<'_>) {
        self.work(job, 0);
        for helper in 1..job.worker_count {
            let mailbox = &self.mailboxes[helper];
            if mailbox.state.load(Relaxed) == POSTED && mailbox.take_post(EMPTY) {
                (job.task)(0, job.share(helper).start);
            }
        }
    }

    /// Returns once no helper uses `job`, or ever will.
    fn withdraw(&self, job: &Job<'_>) {
        for mailbox in &self.mailboxes[1..job.worker_count] {
            let mut backoff = Backoff::default();
            loop {
                match mailbox.state.load(Acquire) {
                    EMPTY => break,
                    // A post is left only if the caller has panicked.
                    POSTED if mailbox.take_post(EMPTY) => break,
                    _ => backoff.pause(),
                }
            }
        }
    }

    /// Returns when `mailbox` is no longer empty, or after a sleep.
    fn wait_for_post(&self, mailbox: &Mailbox) {
        let idle_since = Instant::now();
        let mut backoff = Backoff::default();
        while mailbox.state.load(Relaxed) == EMPTY {
            backoff.pause();
            // Reading the clock takes longer than a round, so it is done only now and then.
            if backoff.rounds % 16 == 0 && idle_since.elapsed() > IDLE_BEFORE_SLEEP {
                // A caller posts and then looks for sleepers. Doing the two in the other order here
                // means that at least one side sees the other, so no wake-up is lost.
                self.sleepers.fetch_add(1, Relaxed);
                fence(SeqCst);
                if mailbox.state.load(Relaxed) == EMPTY {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, Relaxed);
                // Even if that job is over by now, the helper should be awake for the next.
                return;
            }
        }
    }

    /// The whole life of a helper thread.
    fn run_helper(&self, worker: usize) {
        let mailbox = &self.mailboxes[worker];
        loop {
            self.wait_for_post(mailbox);
            if mailbox.take_post(ACCEPTED) {
                // SAFETY: `ThreadPool::run` stores the pointer before it posts, and keeps the job alive
                // until the mailbox is empty again.
                let job = unsafe { &*mailbox.job.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| self.work(job, worker))).is_err() {
                    self.helper_panicked.store(true, Relaxed);
                }
                mailbox.state.store(EMPTY, Release);
            } else if mailbox.state.load(Relaxed) == SHUT_DOWN {
                return;
            }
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
        let mailboxes = (0..workers).map(|_| Mailbox::default()).collect();
        let shared = Arc::new(Shared { mailboxes, ..Shared::default() });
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
        let worker_count = worker_count.min(task_count);
        let in_use = if worker_count > 1 { self.in_use.try_lock().ok() } else { None };
        let Some(in_use) = in_use else {
            for index in 0..task_count {
                task(0, index);
            }
            return;
        };
        let shared = &*self.shared;
        let job = Job { task_count, worker_count, task };

        // A helper may steal from any share as soon as it has its post.
        let mailboxes = &shared.mailboxes[..worker_count];
        for (worker, mailbox) in mailboxes.iter().enumerate() {
            mailbox.next_task.store(job.share(worker).start + 1, Relaxed);
        }
        for mailbox in &mailboxes[1..] {
            mailbox.job.store((&raw const job).cast_mut().cast(), Relaxed);
            mailbox.state.store(POSTED, Release);
        }
        fence(SeqCst);
        if shared.sleepers.load(Relaxed) > 0 {
            for helper in &self.helpers[..worker_count - 1] {
                helper.unpark();
            }
        }

        // A panic must not unwind past the job while helpers still use it.
        let outcome = catch_unwind(AssertUnwindSafe(|| shared.lead(&job)));
        shared.withdraw(&job);

        let helper_panicked = shared.helper_panicked.load(Relaxed);
        if helper_panicked {
            shared.helper_panicked.store(false, Relaxed);
        }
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
        for mailbox in &self.shared.mailboxes {
            mailbox.state.store(SHUT_DOWN, SeqCst);
        }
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
    fn a_helper_that_has_gone_to_sleep_wakes_for_the_next_job() {
        let pool = ThreadPool::new(2).unwrap();
        for _ in 0..3 {
            thread::sleep(20 * IDLE_BEFORE_SLEEP);
            // Each task waits for the other, so the caller cannot do both.
            let both_started = std::sync::Barrier::new(2);
            pool.run(2, 2, &|worker, index| {
                both_started.wait();
                assert_eq!(worker, index);
            });
        }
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

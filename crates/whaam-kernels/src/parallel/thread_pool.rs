//! Threads that help the caller with one batch of tasks at a time.
//!
//! A step is hundreds of short kernels, so helpers spin between batches and the caller works too.
//! Nobody waits for a helper that has not started: its tasks are simply taken by the others.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long an idle helper stays awake. It bridges the gap between two calls from Python.
const LINGER: Duration = Duration::from_micros(500);

/// A counter on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

struct Batch<'a> {
    count: usize,
    workers: usize,
    /// Takes the numbers of the worker and of the task.
    task: &'a (dyn Fn(usize, usize) + Sync),
}

#[derive(Default)]
struct Board {
    /// The batch under way, or null.
    batch: AtomicPtr<Batch<'static>>,
    /// The number of batches so far.
    posted: Counter,
    /// The number of helpers that may be looking at `batch`.
    visitors: Counter,
    sleepers: Counter,
    /// The next task of each worker's share.
    next: Vec<Counter>,
    has_panicked: AtomicBool,
    is_dismissed: AtomicBool,
}

/// Spins briefly and then yields, so that more threads than cores still make progress.
fn pause(round: &mut u32) {
    *round = round.saturating_add(1);
    if *round < 256 { std::hint::spin_loop() } else { thread::yield_now() }
}

impl Board {
    /// A worker starts with its own share, and so tends to meet the same data in every kernel.
    fn work(&self, &Batch { count, workers, task }: &Batch<'_>, worker: usize) {
        for share in (worker..workers).chain(0..worker) {
            let (next, end) = (&self.next[share].0, count * (share + 1) / workers);
            while next.load(Relaxed) < end {
                match next.fetch_add(1, Relaxed) {
                    index if index < end => task(worker, index),
                    _ => break,
                }
            }
        }
    }

    fn wait_for_news(&self, seen: usize) {
        let (idle_since, mut round) = (Instant::now(), 0);
        while self.posted.0.load(SeqCst) == seen {
            pause(&mut round);
            if round % 16 == 0 && idle_since.elapsed() > LINGER {
                self.sleepers.0.fetch_add(1, SeqCst);
                if self.posted.0.load(SeqCst) == seen {
                    thread::park();
                }
                self.sleepers.0.fetch_sub(1, SeqCst);
            }
        }
    }

    fn help(&self, worker: usize) {
        loop {
            let seen = self.posted.0.load(SeqCst);
            if self.is_dismissed.load(SeqCst) {
                return;
            }
            self.visitors.0.fetch_add(1, SeqCst);
            // SAFETY: `ThreadPool::run` keeps a batch alive until it has withdrawn it and seen no visitor.
            if let Some(batch) = unsafe { self.batch.load(SeqCst).as_ref() }
                && worker < batch.workers
                && catch_unwind(AssertUnwindSafe(|| self.work(batch, worker))).is_err()
            {
                self.has_panicked.store(true, SeqCst);
            }
            self.visitors.0.fetch_sub(1, SeqCst);
            self.wait_for_news(seen);
        }
    }
}

/// The helper threads. They end when this is dropped.
pub struct ThreadPool {
    board: Arc<Board>,
    helpers: Vec<Thread>,
    leader: Mutex<()>,
}

impl ThreadPool {
    /// Starts one thread fewer than `workers`, since the caller is one of them.
    pub fn new(workers: usize) -> std::io::Result<Self> {
        let next = (0..workers).map(|_| Counter::default()).collect();
        let board = Arc::new(Board { next, ..Board::default() });
        let mut pool = Self { board, helpers: Vec::new(), leader: Mutex::default() };
        for worker in 1..workers {
            let (board, name) = (Arc::clone(&pool.board), format!("whaam-{worker}"));
            let helper = thread::Builder::new().name(name).spawn(move || board.help(worker))?;
            pool.helpers.push(helper.thread().clone());
        }
        Ok(pool)
    }

    /// Calls `task` with the number of a worker, below `workers`, and each number below `count`. No
    /// two calls at one time have the same worker. While the pool is busy, the caller works alone.
    pub(crate) fn run(&self, workers: usize, count: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        let Ok(leader) = self.leader.try_lock() else {
            return (0..count).for_each(|index| task(0, index));
        };
        let (board, batch) = (&*self.board, Batch { count, workers, task });
        for (share, next) in board.next[..workers].iter().enumerate() {
            next.0.store(count * share / workers, Relaxed);
        }
        board.batch.store((&raw const batch).cast_mut().cast(), SeqCst);
        board.posted.0.fetch_add(1, SeqCst);
        if board.sleepers.0.load(SeqCst) > 0 {
            self.helpers[..workers - 1].iter().for_each(Thread::unpark);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| board.work(&batch, 0)));
        board.batch.store(std::ptr::null_mut(), SeqCst);
        let mut round = 0;
        while board.visitors.0.load(SeqCst) > 0 {
            pause(&mut round);
        }
        let helper_panicked = board.has_panicked.swap(false, SeqCst);
        drop(leader);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!helper_panicked, "a kernel panicked on a helper thread");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.board.is_dismissed.store(true, SeqCst);
        self.board.posted.0.fetch_add(1, SeqCst);
        self.helpers.iter().for_each(Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_with_several_callers() {
        let pool = ThreadPool::new(4).unwrap();
        let call = || {
            for count in (0..2000).map(|round| round % 37) {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                let busy = [(); 3].map(|()| AtomicBool::new(false));
                pool.run(3, count, &|worker, index| {
                    assert!(!busy[worker].swap(true, SeqCst));
                    runs[index].fetch_add(1, SeqCst);
                    busy[worker].store(false, SeqCst);
                });
                assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
            }
        };
        thread::scope(|scope| [(); 3].map(|()| scope.spawn(call)).len());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let (pool, runs) = (ThreadPool::new(2).unwrap(), AtomicUsize::new(0));
        let fail = || pool.run(2, 8, &|_, index| assert_ne!(index, 6));
        assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());
        pool.run(2, 8, &|_, _| _ = runs.fetch_add(1, SeqCst));
        assert_eq!(runs.into_inner(), 8);
    }
}

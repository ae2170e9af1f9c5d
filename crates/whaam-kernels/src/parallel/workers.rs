//! The parallel loops that kernels are written with.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::shape::chunk_range;
use crate::{Disjoint, Isa, ThreadPool};

/// The number of floats of scratch memory that each worker has.
pub const SCRATCH_LEN: usize = 512 * 1024;

/// Elementwise tasks have about this many elements, which outweighs handing one to another thread.
pub(crate) const TASK_ELEMENTS: usize = 16 * 1024;

/// A long sum is cut into at most this many parts, which different threads may compute. The limit
/// is fixed, rather than the number of threads, because the parts decide how the sum is rounded.
pub(crate) const MAX_PARTS: usize = 64;

/// What a kernel runs on: an instruction set, and threads that each have scratch memory.
pub struct Workers<'a> {
    /// The instruction set that kernels use.
    pub isa: Isa,
    scratch: &'a mut [f32],
    pool: Option<&'a ThreadPool>,
    /// It is kept only while [`Workers::timed`] runs.
    loop_times: Option<LoopTimes>,
}

/// What the loops took that were shared among threads.
#[derive(Default)]
struct LoopTimes {
    elapsed: Duration,
    /// The sum over all their tasks.
    in_tasks: Duration,
}

impl LoopTimes {
    /// Like [`ThreadPool::run`], and adds the loop's times.
    fn run_loop(
        &mut self,
        pool: &ThreadPool,
        worker_count: usize,
        task_count: usize,
        task: &(dyn Fn(usize, usize) + Sync),
    ) {
        let task_nanoseconds = AtomicU64::new(0);
        let start = Instant::now();
        pool.run(worker_count, task_count, &|worker, index| {
            let task_start = Instant::now();
            task(worker, index);
            task_nanoseconds.fetch_add(task_start.elapsed().as_nanos() as u64, Relaxed);
        });
        self.elapsed += start.elapsed();
        self.in_tasks += Duration::from_nanos(task_nanoseconds.into_inner());
    }
}

/// How long some work took.
pub struct WorkTime {
    /// From its start to its end.
    pub elapsed: Duration,
    /// The sum over all threads of the time in which they worked, and did not wait.
    busy: Duration,
}

impl WorkTime {
    /// The share of the time of so many `threads` in which they worked.
    pub fn balance(&self, threads: usize) -> f64 {
        // Work that is too short for the clock has run on the caller alone.
        let mean_workers =
            if self.elapsed.is_zero() { 1.0 } else { self.busy.div_duration_f64(self.elapsed) };
        mean_workers / threads as f64
    }
}

/// The body of a parallel loop. It takes the index of a task, and a worker's scratch memory.
type LoopBody<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;

impl<'a> Workers<'a> {
    /// Makes one worker for each [`SCRATCH_LEN`] floats of `scratch`. The pool must be at least that
    /// large. Without one, the calling thread does all the work.
    pub fn new(isa: Isa, scratch: &'a mut [f32], pool: Option<&'a ThreadPool>) -> Self {
        assert!(scratch.len() >= SCRATCH_LEN);
        Self { isa, scratch, pool, loop_times: None }
    }

    /// Calls `work`, and times it and each task that it shares out.
    pub fn timed(&mut self, work: impl FnOnce(&mut Self)) -> WorkTime {
        self.loop_times = Some(LoopTimes::default());
        let start = Instant::now();
        work(self);
        let elapsed = start.elapsed();
        let loops = self.loop_times.take().unwrap_or_default();
        // Outside those loops, the caller has worked alone.
        WorkTime { elapsed, busy: elapsed.saturating_sub(loops.elapsed) + loops.in_tasks }
    }

    /// The number of workers. It may decide who does what, but never the order of a sum.
    pub(crate) fn count(&self) -> usize {
        self.scratch.len() / SCRATCH_LEN
    }

    /// Calls `task` once with each index below `count`, and with a worker's scratch memory. The calls
    /// may overlap and come in any order, and all have ended when this returns.
    pub fn for_each(&mut self, count: usize, task: &LoopBody<'_>) {
        let worker_count = count.min(self.count());
        if let Some(pool) = self.pool
            && worker_count > 1
        {
            let scratch = Disjoint::new(self.scratch);
            let run_task = |worker: usize, index: usize| {
                // SAFETY: no two tasks at one time have the same worker.
                task(index, unsafe { scratch.part(worker * SCRATCH_LEN, SCRATCH_LEN) });
            };
            match &mut self.loop_times {
                None => pool.run(worker_count, count, &run_task),
                Some(times) => times.run_loop(pool, worker_count, count, &run_task),
            }
        } else {
            for index in 0..count {
                task(index, &mut self.scratch[..SCRATCH_LEN]);
            }
        }
    }

    /// Calls `task` with the offset and the elements of each chunk of `out`.
    pub fn for_chunks<T: Send>(
        &mut self,
        out: &mut [T],
        chunk_len: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let chunk_len = chunk_len.max(1);
        let out = Disjoint::new(out);
        self.for_each(out.len().div_ceil(chunk_len), &|index, _| {
            let chunk = chunk_range(index, chunk_len, out.len());
            // SAFETY: each chunk belongs to one task.
            task(chunk.start, unsafe { out.part(chunk.start, chunk.len()) });
        });
    }

    /// Calls `task` with the index and the elements of each row of `out`. Short rows are grouped, so
    /// that each thread gets enough work at a time.
    pub fn for_rows<T: Send>(
        &mut self,
        out: &mut [T],
        width: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let width = width.max(1);
        self.for_chunks(out, TASK_ELEMENTS.div_ceil(width) * width, |offset, rows| {
            let first_row = offset / width;
            for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                task(first_row + index, row);
            }
        });
    }
}

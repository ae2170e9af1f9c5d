//! Spreads a kernel's tasks over threads.

use crate::{Disjoint, Isa, ThreadPool};

/// The number of floats of scratch memory that each worker has.
pub const SCRATCH_LEN: usize = 320 * 1024;

/// Elementwise tasks have about this many elements, which outweighs handing one to another thread.
pub(crate) const TASK_ELEMENTS: usize = 16 * 1024;

/// Sums are split into at most this many parts, so that as many cores can share one.
pub(crate) const MAX_PARTS: usize = 64;

/// The workers of one run: their instruction set and their scratch memory.
pub struct Workers<'a> {
    /// The instruction set that kernels use.
    pub isa: Isa,
    scratch: &'a mut [f32],
    pool: Option<&'a ThreadPool>,
}

type Task<'t> = dyn Fn(usize, &mut [f32]) + Sync + 't;

impl<'a> Workers<'a> {
    /// A workers with one worker for each [`SCRATCH_LEN`] floats. More than one need a pool that large.
    pub fn new(isa: Isa, scratch: &'a mut [f32], pool: Option<&'a ThreadPool>) -> Self {
        assert!(scratch.len() >= SCRATCH_LEN);
        Self { isa, scratch, pool }
    }

    /// The number of workers. It may decide who does what, but never the order of a sum.
    pub(crate) fn count(&self) -> usize {
        self.scratch.len() / SCRATCH_LEN
    }

    /// Calls `task` once with each number below `count`, and with a worker's scratch memory.
    pub fn for_each(&mut self, count: usize, task: &Task<'_>) {
        let worker_count = count.min(self.count());
        let Some(pool) = self.pool.filter(|_| worker_count > 1) else {
            return (0..count).for_each(|index| task(index, &mut self.scratch[..SCRATCH_LEN]));
        };
        let scratch = Disjoint::new(self.scratch);
        pool.run(worker_count, count, &|worker, index| {
            // SAFETY: no two tasks at one time have the same worker.
            task(index, unsafe { scratch.part(worker * SCRATCH_LEN, SCRATCH_LEN) });
        });
    }

    /// Calls `task` with the start and the elements of each chunk of `out`.
    pub fn for_chunks<T: Send>(
        &mut self,
        out: &mut [T],
        chunk: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let (len, chunk, out) = (out.len(), chunk.max(1), Disjoint::new(out));
        self.for_each(len.div_ceil(chunk), &|index, _| {
            let at = index * chunk;
            // SAFETY: each chunk belongs to one task.
            task(at, unsafe { out.part(at, chunk.min(len - at)) });
        });
    }

    /// Calls `task` with the index and the elements of each row of `out`.
    pub fn for_rows<T: Send>(
        &mut self,
        out: &mut [T],
        width: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let width = width.max(1);
        self.for_chunks(out, TASK_ELEMENTS.div_ceil(width) * width, |at, rows| {
            rows.chunks_exact_mut(width)
                .zip(at / width..)
                .for_each(|(row, index)| task(index, row));
        });
    }
}

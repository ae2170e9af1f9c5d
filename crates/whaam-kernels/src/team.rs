//! Spreads a kernel's tasks over the threads of the current pool.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Disjoint, Isa};

/// The number of floats of scratch memory that each worker has.
pub const SCRATCH_LEN: usize = 160 * 1024;

/// Elementwise tasks have about this many elements, which outweighs handing one to another thread.
pub(crate) const TASK_ELEMENTS: usize = 16 * 1024;

/// Sums are split into at most this many parts, so that as many cores can share one.
pub(crate) const MAX_PARTS: usize = 64;

/// The workers of one run: their instruction set and their scratch memory.
pub struct Team<'a> {
    /// The instruction set that kernels use.
    pub isa: Isa,
    scratch: &'a mut [f32],
}

type Task<'t> = dyn Fn(usize, &mut [f32]) + Sync + 't;

impl<'a> Team<'a> {
    /// A team with one worker for each [`SCRATCH_LEN`] floats. With more than one, it should be
    /// used from inside a rayon pool.
    pub fn new(isa: Isa, scratch: &'a mut [f32]) -> Self {
        assert!(scratch.len() >= SCRATCH_LEN);
        Self { isa, scratch }
    }

    /// Calls `task` once with each number below `count`, and with a worker's scratch memory.
    pub fn for_each(&mut self, count: usize, task: &Task<'_>) {
        let workers = count.min(self.scratch.len() / SCRATCH_LEN);
        if workers > 0 {
            work(&mut self.scratch[..workers * SCRATCH_LEN], &AtomicUsize::new(0), count, task);
        }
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

/// Splits into one worker for each share of `scratch`. Each takes tasks until none is left, so a
/// thread that is slow or starts late holds nobody up.
fn work(scratch: &mut [f32], next: &AtomicUsize, count: usize, task: &Task<'_>) {
    let workers = scratch.len() / SCRATCH_LEN;
    if workers > 1 {
        let (left, right) = scratch.split_at_mut(workers / 2 * SCRATCH_LEN);
        rayon::join(|| work(left, next, count, task), || work(right, next, count, task));
        return;
    }
    loop {
        match next.fetch_add(1, Ordering::Relaxed) {
            index if index < count => task(index, scratch),
            _ => return,
        }
    }
}

//! Fetches what a product needs next, a little at a time between its multiplications.
//!
//! A core has few misses under way at once, so a burst of prefetches would stall it as loads do.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::pack::{Matrix, Packed};
use crate::Isa;
use crate::simd::isa::prefetch_far;

const FLOAT: usize = size_of::<f32>();
const LINE: usize = 64;

/// Evenly spaced stretches of memory, in bytes. They are never read, so they need not be valid.
#[derive(Clone, Copy, Default)]
pub(crate) struct Runs {
    start: usize,
    stride: usize,
    count: usize,
    len: usize,
}

impl Runs {
    /// The first `rows` and `columns` of a matrix, if either are contiguous.
    pub fn of(matrix: Matrix<'_>, [rows, columns]: [usize; 2]) -> Self {
        let (stride, count, len) = match (matrix.row_stride, matrix.column_stride) {
            (stride, 1) => (stride, rows, columns),
            (1, stride) => (stride, columns, rows),
            _ => return Self::default(),
        };
        Self { start: matrix.data.as_ptr().addr(), stride: stride * FLOAT, count, len: len * FLOAT }
    }

    /// The same for a packed matrix.
    pub fn of_packed(isa: Isa, packed: Packed<'_>, [rows, columns]: [usize; 2]) -> Self {
        let (tiles, width) =
            (Matrix::row_major(packed.data, packed.tile_stride), isa.tile_columns());
        Self::of(tiles, [columns.div_ceil(width), rows * width])
    }
}

/// Hands out runs in pieces as wide as a task, an equal number to each of its panels.
#[derive(Default)]
pub(crate) struct Backlog {
    runs: Runs,
    /// How much of the first run has been handed out.
    done: usize,
    width: usize,
    quota: usize,
}

impl Backlog {
    pub fn new(runs: Runs, columns: usize, panels: usize) -> Self {
        let width = (columns * FLOAT).max(LINE);
        let quota = (runs.count * runs.len.div_ceil(width)).div_ceil(panels.max(1));
        Self { runs, done: 0, width, quota }
    }

    /// Adds one panel's share to `ahead`, until that has `most` streams.
    #[inline(always)]
    pub fn hand_to(&mut self, ahead: &mut Ahead, most: usize) {
        let end = (ahead.0.len() + self.quota).min(most).min(ahead.0.capacity());
        while ahead.0.len() < end && self.runs.count > 0 {
            let Runs { start, stride, len, .. } = self.runs;
            ahead.0.push(start + self.done..start + len);
            self.done += self.width;
            if self.done >= len {
                (self.runs.start, self.done) = (start + stride, 0);
                self.runs.count -= 1;
            }
        }
    }
}

/// The addresses that one panel fetches. Each tile takes the part of each stream at its own columns.
#[derive(Default)]
pub(crate) struct Ahead(ArrayVec<Range<usize>, 96>);

impl Ahead {
    pub fn streams(&self) -> &[Range<usize>] {
        &self.0
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds a row that is as wide as the panel, if there is room.
    #[inline(always)]
    pub fn add_row(&mut self, start: usize) {
        let _ = self.0.try_push(start..usize::MAX);
    }
}

/// The streams that one tile has yet to fetch.
pub(super) struct Fetcher<'a> {
    streams: std::slice::Iter<'a, Range<usize>>,
    offset: usize,
    /// One stream is due whenever the step has none of these bits.
    mask: usize,
}

impl<'a> Fetcher<'a> {
    /// For a tile that calls [`at_step`](Self::at_step) for every fourth of `steps`. Streams that
    /// would get no turn are fetched at once.
    #[inline(always)]
    pub fn new(streams: &'a [Range<usize>], columns: Range<usize>, steps: usize) -> Self {
        let gap = (streams.len() * 8 <= steps) as usize + (streams.len() * 16 <= steps) as usize;
        let mut fetcher =
            Self { streams: streams.iter(), offset: columns.start * FLOAT, mask: (4 << gap) - 1 };
        (steps / 4..streams.len()).for_each(|_| fetcher.at_step(0, columns.len()));
        fetcher
    }

    #[inline(always)]
    pub fn at_step(&mut self, step: usize, columns: usize) {
        if step & self.mask == 0
            && let Some(stream) = self.streams.next()
            && let start = stream.start.wrapping_add(self.offset)
            && start < stream.end
        {
            for line in 0..(columns * FLOAT).div_ceil(LINE) {
                prefetch_far(start.wrapping_add(line * LINE));
            }
        }
    }
}

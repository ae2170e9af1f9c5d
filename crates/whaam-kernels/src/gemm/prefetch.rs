//! Prefetches what a matmul needs next, a little at a time between its multiplications.
//!
//! A core can have only a few cache misses under way at once, so a burst of prefetches would stall it
//! just as loads do. The work is therefore spread thinly, in two stages:
//!
//! 1. A [`PrefetchQueue`] cuts a [`Region`], such as the next block of an operand, into *streams* of as
//!    many cache lines as the task's rows. It gives each panel an equal share, in a [`PrefetchList`].
//! 2. As the panel's tiles go from left to right, each has a [`TilePrefetcher`], which fetches the
//!    part of every stream at that tile's columns, one stream every few steps.
//!
//! Addresses here are plain numbers. They are never read, so they need not be valid.
//!
//! A *task* is one thread's rectangle of the result. A *panel* is up to six rows of the left operand,
//! and a *tile* is a few vectors of those rows of the result. A *step* is one term of each sum.

use arrayvec::ArrayVec;

use super::matrix::Matrix;
use super::microkernel::PANEL_ROWS;
use super::pack::Packed;
use crate::Floats;
use crate::simd::{LINE_FLOATS, prefetch_to_l2};

const FLOAT_BYTES: usize = size_of::<f32>();
const LINE_BYTES: usize = LINE_FLOATS * FLOAT_BYTES;
/// The most streams that one panel prefetches.
const MAX_STREAMS: usize = 96;

/// Evenly spaced runs of memory, measured in bytes. The default is empty.
#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    start: usize,
    run_count: usize,
    run_len: usize,
    run_stride: usize,
}

impl Region {
    /// The memory of a matrix whose rows or columns are contiguous. Any other gives an empty region.
    pub fn of_matrix<T: Copy>(matrix: Matrix<'_, T>) -> Self {
        let runs = if matrix.column_stride == 1 { matrix } else { matrix.transposed() };
        if runs.column_stride != 1 {
            return Self::default();
        }
        Self {
            start: runs.data.as_ptr().addr(),
            run_count: runs.rows,
            run_len: runs.columns * size_of::<T>(),
            run_stride: runs.row_stride * size_of::<T>(),
        }
    }

    /// The memory of a packed matrix, in which each tile is one run.
    pub fn of_packed(packed: Packed<'_>) -> Self {
        Self::of_matrix(packed.tiles_as_rows())
    }
}

/// Evenly spaced cache lines, one for each 16 columns of a panel.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    start: usize,
    end: usize,
    line_stride: usize,
}

/// The part of a region that has not been given to a panel yet.
#[derive(Default)]
pub(super) struct PrefetchQueue {
    region: Region,
    /// How many bytes of the region's first run have been given out.
    done: usize,
    /// The runs that a stream crosses, and the bytes of each that it covers.
    stream_runs: usize,
    stream_len: usize,
    streams_per_panel: usize,
}

impl PrefetchQueue {
    /// Spreads `region` over the panels that compute this many `columns` and `rows`.
    pub fn new(mut region: Region, columns: usize, rows: usize) -> Self {
        let line_count = columns.div_ceil(LINE_FLOATS).max(1);
        let mut stream_runs = 1;
        let mut stream_len = line_count * LINE_BYTES;
        // Along a short run, most of a stream's tiles would have nothing to fetch.
        if 2 * region.run_len <= stream_len && region.run_count >= line_count {
            stream_runs = line_count;
            stream_len = LINE_BYTES;
            region.run_len += region.start % LINE_BYTES;
            region.start -= region.start % LINE_BYTES;
        }
        let stream_count =
            region.run_count.div_ceil(stream_runs) * region.run_len.div_ceil(stream_len);
        let streams_per_panel = stream_count.div_ceil(rows.div_ceil(PANEL_ROWS).max(1));
        Self { region, done: 0, stream_runs, stream_len, streams_per_panel }
    }

    /// Adds one panel's share to `list`, but stops when that has `limit` streams.
    #[inline(always)]
    pub fn move_share_to(&mut self, list: &mut PrefetchList, limit: usize) {
        let target_len = (list.streams.len() + self.streams_per_panel).min(limit).min(MAX_STREAMS);
        let region = &mut self.region;
        while list.streams.len() < target_len && region.run_count > 0 {
            let runs = self.stream_runs.min(region.run_count);
            list.streams.push(Stream {
                start: region.start + self.done,
                end: region.start + (runs - 1) * region.run_stride + region.run_len,
                line_stride: if self.stream_runs == 1 { LINE_BYTES } else { region.run_stride },
            });
            self.done += self.stream_len;
            if self.done >= region.run_len {
                region.start += runs * region.run_stride;
                region.run_count -= runs;
                self.done = 0;
            }
        }
    }
}

/// Where a tensor in the result's layout lies.
#[derive(Clone, Copy)]
pub(crate) struct TensorMemory {
    pub start: usize,
    pub element_size: usize,
}

impl TensorMemory {
    pub fn at<T>(start: *const T) -> Self {
        Self { start: start.addr(), element_size: size_of::<T>() }
    }

    pub fn of(tensor: Floats<'_>) -> Self {
        match tensor {
            Floats::F32(floats) => Self::at(floats.as_ptr()),
            Floats::Narrow(_, bits) => Self::at(bits.as_ptr()),
        }
    }
}

/// The streams that one panel prefetches.
#[derive(Default)]
pub(crate) struct PrefetchList {
    streams: ArrayVec<Stream, MAX_STREAMS>,
}

impl PrefetchList {
    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    pub fn clear(&mut self) {
        self.streams.clear();
    }

    /// Adds the row that is `offset` elements into `tensor`, unless the list is full. It is as wide as
    /// the panel, so it needs no end.
    #[inline(always)]
    pub fn add_row(&mut self, tensor: TensorMemory, offset: usize) {
        let start = tensor.start + offset * tensor.element_size;
        let line_stride = LINE_FLOATS * tensor.element_size;
        let _ = self.streams.try_push(Stream { start, end: usize::MAX, line_stride });
    }

    #[inline(always)]
    pub fn add_rows(&mut self, tensor: TensorMemory, offsets: &[usize]) {
        for &offset in offsets {
            self.add_row(tensor, offset);
        }
    }
}

/// Prefetches one tile's part of each stream.
pub(super) struct TilePrefetcher<'a> {
    streams: std::slice::Iter<'a, Stream>,
    /// Where the tile's part starts among the lines of a stream.
    first_line: usize,
    /// The cache lines in the tile's part.
    line_count: usize,
    /// A stream is due at each step that has none of these bits.
    step_mask: usize,
}

impl<'a> TilePrefetcher<'a> {
    /// For the tile of `width` columns from `column`, which will call [`at_step`](Self::at_step) for
    /// every fourth of `steps`. The streams that would get no turn are prefetched at once.
    #[inline(always)]
    pub fn new(streams: &'a [Stream], column: usize, width: usize, steps: usize) -> Self {
        // Few streams are spread further apart: 8 or 16 steps rather than 4.
        let doublings =
            usize::from(streams.len() * 8 <= steps) + usize::from(streams.len() * 16 <= steps);
        let mut prefetcher = Self {
            streams: streams.iter(),
            first_line: column / LINE_FLOATS,
            line_count: width.div_ceil(LINE_FLOATS),
            step_mask: (4 << doublings) - 1,
        };
        for _ in steps / 4..streams.len() {
            prefetcher.at_step(0);
        }
        prefetcher
    }

    #[inline(always)]
    pub fn at_step(&mut self, step: usize) {
        if step & self.step_mask == 0
            && let Some(stream) = self.streams.next()
        {
            let start = stream.start.wrapping_add(self.first_line * stream.line_stride);
            if start < stream.end {
                for line in 0..self.line_count {
                    prefetch_to_l2(start.wrapping_add(line * stream.line_stride));
                }
            }
        }
    }
}

//! A block of one head's keys or values, in the forms that attention's products read.

use std::ops::Range;

use super::Attention;
use super::buffer::{Buffer, ROWS_AHEAD};
use super::heads::{FloatHeads, Head, Row};
use super::product::{Output, multiply};
use crate::gemm::matrix::Matrix;
use crate::simd::MAX_LANES;
use crate::simd::row::dot;
use crate::{Floats, Isa};

/// Up to this many queries for each head of keys, as in generation, it does not pay to copy the keys.
const FEW_QUERIES: usize = 6;

pub(super) struct KeyBlock<'a> {
    isa: Isa,
    source: FloatHeads<'a>,
    has_few_queries: bool,
    /// The positions that the block holds.
    keys: Range<usize>,
    head: Head,
    /// Their rows in `source`, if those are read there and `copy` is not used.
    in_place: Option<Matrix<'a>>,
    copy: Buffer<'a>,
    /// What is left to prefetch of the block that will follow.
    upcoming_head: Head,
    upcoming_keys: Range<usize>,
    /// Only a block that is for [`dots`](Self::dots) with many queries has one.
    transposed: Option<Buffer<'a>>,
}

impl<'a> KeyBlock<'a> {
    /// An empty block with room for `capacity` rows of `source`.
    pub fn new(
        isa: Isa,
        sizes: &Attention,
        source: FloatHeads<'a>,
        [capacity, width]: [usize; 2],
        scratch: &mut &'a mut [f32],
    ) -> Self {
        Self {
            isa,
            source,
            has_few_queries: sizes.queries_per_key_head() <= FEW_QUERIES,
            keys: 0..0,
            head: Head::default(),
            upcoming_head: Head::default(),
            upcoming_keys: 0..0,
            in_place: None,
            copy: Buffer::take(scratch, capacity, width),
            transposed: None,
        }
    }

    /// Makes this a block for [`dots`](Self::dots).
    pub fn for_dots(mut self, scratch: &mut &'a mut [f32]) -> Self {
        if !self.has_few_queries {
            let capacity = self.copy.data.len() / self.copy.stride;
            let rows = self.copy.columns.next_multiple_of(MAX_LANES);
            self.transposed = Some(Buffer::take(scratch, rows, capacity));
        }
        self
    }

    /// Takes in these `keys` of `head`. The next call is likely to start at `upcoming`.
    pub fn load(&mut self, head: Head, keys: Range<usize>, upcoming: Row) {
        self.head = head;
        self.upcoming_head = upcoming.head;
        self.upcoming_keys = upcoming.position..upcoming.position + keys.len();
        let width = self.copy.columns;
        self.keys = keys.clone();
        if let Floats::F32(floats) = self.source.data
            && self.has_few_queries
            && width.is_multiple_of(MAX_LANES)
        {
            let data = &floats[head.row(keys.start).offset(self.source.strides)..];
            self.in_place =
                Some(Matrix::with_row_stride(data, keys.len(), width, self.source.strides[2]));
            return;
        }
        self.copy.copy_from(self.isa, self.source, head, keys.clone());
        if let Some(transposed) = &mut self.transposed {
            transposed.transpose_from(self.isa, self.copy.rows(0..keys.len()));
        }
    }

    /// Starts to load one more row of the next block. Calls should be spread among the arithmetic.
    #[inline(always)]
    pub fn prefetch_upcoming(&mut self) {
        if let Some(position) = self.upcoming_keys.next() {
            self.source.prefetch(self.upcoming_head.row(position), self.copy.columns);
        }
    }

    /// The rows of these of the block's `keys`.
    pub fn rows(&self, keys: &Range<usize>) -> Matrix<'_> {
        let rows = keys.start - self.keys.start..keys.end - self.keys.start;
        match self.in_place {
            Some(matrix) => matrix.row_block(rows),
            None => self.copy.rows(rows),
        }
    }

    /// Writes the dot product of each row of `left` with each of these of the block's `keys`. They must
    /// start a multiple of [`MAX_LANES`] into the block. The block `next` will be read afterwards.
    pub fn dots(&self, left: Matrix<'_>, keys: &Range<usize>, next: &Self, out: &mut Buffer<'_>) {
        if let Some(transposed) = &self.transposed {
            let columns = keys.start - self.keys.start..keys.end - self.keys.start;
            let right = transposed.rows(0..left.columns).block(0..left.columns, columns);
            return multiply(self.isa, left, right, Output::Replace, out);
        }
        let right = self.rows(keys);
        vectorized!(self.isa, |simd| for key in 0..right.rows {
            let row = self.head.row(keys.start + key);
            self.source.prefetch(self.head.row(row.position + 2 * ROWS_AHEAD), right.columns);
            next.source.prefetch(row, next.copy.columns);
            for row in 0..left.rows {
                out.row_mut(row)[key] = dot(simd, left.row(row), right.row(key));
            }
        });
    }
}

//! Attention, `softmax(q k^T * scale + mask) v`, and its gradient, in the manner of FlashAttention.
//!
//! The scores of all queries and keys are never stored, since they grow with the square of the length.
//! Both directions compute one block of them at a time, in cache. The forward pass keeps two
//! *statistics* for each query, its largest score and the inverse of its sum of weights, from which
//! the backward pass computes any block of weights again.
//!
//! Keys that the mask rules out for all queries of a block are skipped, whether the mask is causal, a
//! window or padding.

mod backward;
mod forward;
mod live_keys;
mod mask;

use std::ops::Range;

pub use backward::{GradientInputs, Gradients};
pub use mask::{Boundaries, Mask};

use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::microkernel::{MatrixAddend, multiply_cached};
use crate::gemm::pack::Packed;
use crate::shape::multiply_add_flops;
use crate::simd::LINE_FLOATS;
use crate::{Disjoint, Isa, SCRATCH_LEN};

/// The widest head that fits a worker's scratch memory.
pub const MAX_WIDTH: usize = 256;
/// A key whose mask is this far below its row's largest gets a weight of exactly zero.
pub const RULED_OUT: f32 = 1e30;

/// The most keys in a block of scores.
const KEY_BLOCK: usize = 256;
/// The most queries in a block of scores.
const QUERY_BLOCK: usize = 48;
/// The queries of one task, which share the cost of packing the keys.
const TASK_QUERIES: usize = 6 * QUERY_BLOCK;
/// The distance between rows of scores. The extra line keeps them from all falling into the same sets
/// of the cache. It also lets a row's last vector be stored whole.
const SCORE_STRIDE: usize = KEY_BLOCK + LINE_FLOATS;
/// The floats of scratch memory for one block of scores.
const SCORES_LEN: usize = QUERY_BLOCK * SCORE_STRIDE;

// The backward pass needs the most scratch memory.
const _: () =
    assert!((3 * KEY_BLOCK + 2 * QUERY_BLOCK) * MAX_WIDTH + 2 * SCORES_LEN <= SCRATCH_LEN);

/// One head of one example.
#[derive(Clone, Copy)]
struct Head {
    example: usize,
    index: usize,
}

impl Head {
    /// Head number `flat_index`, counting through examples that each have `heads`.
    fn nth(flat_index: usize, heads: usize) -> Self {
        Self { example: flat_index / heads, index: flat_index % heads }
    }
}

/// A tensor `[batch, heads, positions, width]` whose last axis is contiguous.
#[derive(Clone, Copy)]
pub struct Heads<'a, T = f32> {
    /// The elements, from the first on.
    pub data: &'a [T],
    /// The strides of the other three axes. Zero repeats the tensor along an axis.
    pub strides: [usize; 3],
}

impl<'a, T> Heads<'a, T> {
    /// The elements from the start of one row on.
    #[inline]
    fn starting_at(self, head: Head, position: usize) -> &'a [T] {
        let [example_stride, head_stride, position_stride] = self.strides;
        let start =
            head.example * example_stride + head.index * head_stride + position * position_stride;
        &self.data[start..]
    }
}

impl<'a> Heads<'a> {
    /// These positions and columns of one head.
    #[inline]
    fn block(self, head: Head, positions: Range<usize>, columns: Range<usize>) -> Matrix<'a> {
        let data = &self.starting_at(head, positions.start)[columns.start..];
        Matrix::with_row_stride(data, positions.len(), columns.len(), self.strides[2])
    }
}

/// A result `[batch, positions, heads, width]`, of which different tasks write different heads.
struct HeadsMut<'a> {
    data: Disjoint<'a, f32>,
    positions: usize,
    heads: usize,
    width: usize,
}

impl<'a> HeadsMut<'a> {
    fn new(data: &'a mut [f32], positions: usize, heads: usize, width: usize) -> Self {
        Self { data: Disjoint::new(data), positions, heads, width }
    }

    /// These positions of one head.
    ///
    /// # Safety
    ///
    /// Nothing else may use them while the result lives.
    unsafe fn block(&self, head: Head, positions: Range<usize>) -> MatrixMut<'a> {
        let row_stride = self.heads * self.width;
        let first_row = head.example * self.positions + positions.start;
        let start = first_row * row_stride + head.index * self.width;
        // SAFETY: the caller has these rows to itself.
        unsafe { MatrixMut::in_shared(&self.data, start, positions.len(), self.width, row_stride) }
    }
}

/// What the forward pass keeps of one query.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Statistics {
    largest_score: f32,
    /// `1 / sum(exp(score - largest_score))`, or zero if the guard has zeroed this query.
    inverse_sum: f32,
}

/// What both directions read.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// The queries.
    pub q: Heads<'a>,
    /// The keys.
    pub k: Heads<'a>,
    /// The values.
    pub v: Heads<'a>,
    /// What changes the scores.
    pub mask: Mask<'a>,
}

/// The sizes of an attention. Results are laid out `[batch, positions, heads, width]`, and the
/// statistics `[batch, heads, queries, 2]`.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The number of examples.
    pub batch: usize,
    /// The heads of the queries.
    pub query_heads: usize,
    /// The heads of the keys and values. Each serves a group of neighbouring heads of the queries.
    pub key_heads: usize,
    /// The number of queries.
    pub queries: usize,
    /// The number of keys.
    pub keys: usize,
    /// The width of queries and keys.
    pub key_width: usize,
    /// The width of values.
    pub value_width: usize,
    /// The factor of the dot products of queries and keys.
    pub scale: f32,
    /// Whether a query whose weights would be NaN gets zeros.
    pub is_guarded: bool,
}

impl Attention {
    /// The number of floating-point operations of the forward matmuls, if no key is skipped.
    pub fn flops(&self) -> u64 {
        let widths = self.key_width + self.value_width;
        multiply_add_flops(&[self.batch, self.query_heads, self.queries, self.keys, widths])
    }

    /// The number of floats of temporary memory that either direction needs. It depends
    /// only on the strides of `mask`, whose data may be empty.
    pub fn temporary_len(&self, mask: Mask<'_>) -> usize {
        live_keys::temporary_len(self, mask)
    }

    /// The heads of the queries that share one head of keys.
    fn group_size(&self) -> usize {
        self.query_heads / self.key_heads
    }
}

/// Writes `left * right` to `scores`, with its rows [`SCORE_STRIDE`] apart.
fn multiply_into_scores(isa: Isa, left: Matrix<'_>, right: Packed<'_>, scores: &mut [f32]) {
    let out = MatrixMut::new(scores, left.rows, right.columns, SCORE_STRIDE);
    multiply_cached(isa, left, right, MatrixAddend::Zero, out);
}

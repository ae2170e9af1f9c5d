//! Attention, `softmax(q k^T * scale + mask) v`, and its gradient, in the manner of FlashAttention.
//!
//! The scores of all queries and keys are never stored, since they grow with the square of the length.
//! Both directions compute one block of them at a time, in cache. The forward pass keeps two
//! *statistics* for each query, its largest score and the inverse of its sum of weights, from which
//! the backward pass computes any block of weights again.
//!
//! Keys that the mask rules out for all queries of a block are skipped, whether the mask is causal, a
//! window, padding or segments. Heads that share their keys also share blocks, so that the keys are
//! copied once for all of them.

mod backward;
mod buffer;
mod dropout;
mod forward;
mod heads;
mod key_block;
mod live_keys;
mod mask;
mod product;
mod rotary;
mod weights;

use std::ops::Range;

pub use backward::{GradientInputs, Gradients};
pub use dropout::Dropout;
pub use heads::{FloatHeads, Heads};
use heads::{Head, Row};
pub use mask::{Boundaries, Mask};
pub use rotary::Rotary;

use crate::shape::multiply_add_flops;
use crate::simd::MAX_LANES;

/// The widest head that fits a worker's scratch memory.
pub const MAX_WIDTH: usize = 256;
/// A key whose mask is this far below its row's largest gets a weight of exactly zero.
pub const RULED_OUT: f32 = 1e30;

/// The most keys in a block of scores.
const KEY_BLOCK: usize = 256;
/// The widest head for which that many keys, in all their forms, stay in the L2 cache.
const NARROW_WIDTH: usize = 64;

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
    pub q: FloatHeads<'a>,
    /// The keys.
    pub k: FloatHeads<'a>,
    /// The values.
    pub v: FloatHeads<'a>,
    /// What changes the scores.
    pub mask: Mask<'a>,
    /// What changes the weights.
    pub dropout: Option<Dropout<'a>>,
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

    /// The number of floats of temporary memory that the forward pass needs. It depends only on the
    /// strides of `mask`, whose data may be empty.
    pub fn temporary_len(&self, mask: Mask<'_>) -> usize {
        live_keys::temporary_len(self, mask)
    }

    /// The heads of the queries that share one head of keys.
    fn group_size(&self) -> usize {
        self.query_heads / self.key_heads
    }

    fn queries_per_key_head(&self) -> usize {
        self.group_size() * self.queries
    }

    /// These of the queries that attend to `key_head`. Those at one position count as neighbours, since
    /// they mostly need the same keys.
    #[inline(always)]
    fn query_rows(&self, key_head: Head, indices: Range<usize>) -> impl Iterator<Item = Row> {
        let group_size = self.group_size();
        let mut position = indices.start / group_size;
        let mut member = indices.start % group_size;
        indices.map(move |_| {
            let row =
                Head { index: key_head.index * group_size + member, ..key_head }.row(position);
            member += 1;
            if member == group_size {
                member = 0;
                position += 1;
            }
            row
        })
    }

    /// Where `query` stands in a tensor `[batch, heads, queries]`.
    #[inline(always)]
    fn flat_index(&self, query: Row) -> usize {
        query.offset([self.query_heads * self.queries, self.queries, 1])
    }

    fn widest(&self) -> usize {
        self.key_width.max(self.value_width)
    }

    /// The number of keys in a block. It is a multiple of the widest vector, and leaves no short block
    /// at the end.
    fn key_block(&self) -> usize {
        let limit = if self.widest() <= NARROW_WIDTH { KEY_BLOCK } else { KEY_BLOCK / 2 };
        self.keys.div_ceil(self.keys.div_ceil(limit)).next_multiple_of(MAX_LANES)
    }
}

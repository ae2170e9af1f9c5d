//! Lays several tensors out in one buffer, so that a single transfer moves them all.
//!
//! A reduce-scatter or an all-gather works on a buffer of equal blocks, one for each rank. Block `r`
//! holds shard `r` of every tensor, each padded to that tensor's longest shard. With two ranks, and
//! tensors `a` of three elements and `b` of four:
//!
//! ```text
//! | a0 a1 b0 b1 | a2 __ b2 b3 |
//! ```
//!
//! An all-reduce is the case of a single block.

use std::ops::Range;

use whaam_ir::{DType, TensorType};

use super::element_count;
use crate::share::shard;

/// Where tensors of one element type lie in a buffer of blocks.
#[derive(Clone)]
pub(super) struct BlockLayout {
    element_counts: Vec<usize>,
    pub dtype: DType,
    pub block_count: usize,
}

/// Bytes that are in a tensor, and also in a block. The two ranges are equally long.
pub(super) struct Piece {
    pub in_tensor: Range<usize>,
    pub in_block: Range<usize>,
}

impl BlockLayout {
    pub fn new(tensors: &[TensorType], block_count: usize) -> Self {
        let element_counts = tensors.iter().map(element_count).collect();
        Self { element_counts, dtype: tensors[0].dtype, block_count }
    }

    /// The room that a tensor of `element_count` takes in each block.
    fn padded_shard_bytes(&self, element_count: usize) -> usize {
        element_count.div_ceil(self.block_count) * self.dtype.size()
    }

    pub fn block_bytes(&self) -> usize {
        self.element_counts.iter().map(|&count| self.padded_shard_bytes(count)).sum()
    }

    /// For each tensor, the piece of it that is in block number `block`.
    pub fn pieces(&self, block: usize) -> impl Iterator<Item = Piece> {
        let size = self.dtype.size();
        let mut offset = 0;
        self.element_counts.iter().map(move |&count| {
            let elements = shard(count, block, self.block_count);
            let in_tensor = elements.start * size..elements.end * size;
            let in_block = offset..offset + in_tensor.len();
            offset += self.padded_shard_bytes(count);
            Piece { in_tensor, in_block }
        })
    }
}

impl Piece {
    /// The part of this piece that lies in `window`, a range of the block. In the result, the window
    /// takes the place of the block.
    pub fn within(&self, window: &Range<usize>) -> Option<Self> {
        let start = self.in_block.start.max(window.start);
        let end = self.in_block.end.min(window.end);
        if start >= end {
            return None;
        }
        let tensor_start = self.in_tensor.start + (start - self.in_block.start);
        Some(Self {
            in_tensor: tensor_start..tensor_start + (end - start),
            in_block: start - window.start..end - window.start,
        })
    }
}

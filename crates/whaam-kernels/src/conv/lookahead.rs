//! Loads memory that a task will soon need, a few lines at a time, while it is busy multiplying.
//!
//! A transform or an epilogue has too little arithmetic to hide a load from main memory behind. So
//! the matmuls before it do the waiting.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::rarely;
use crate::gemm::Addend;
use crate::gemm::epilogue::Epilogue;
use crate::gemm::matrix::Matrix;
use crate::gemm::prefetch::TensorMemory;
use crate::simd::{LINE_FLOATS, prefetch_to_l2};
use crate::{Disjoint, Floats};

const LINE_BYTES: usize = LINE_FLOATS * size_of::<f32>();
/// Enough for the nine taps of a weight, its gradient and two moments, and a few more. Further regions are ignored.
const MAX_REGIONS: usize = 48;

/// Evenly spaced rows of memory, in bytes.
#[derive(Clone, Copy, Default)]
struct Region {
    address: usize,
    rows: usize,
    row_lines: usize,
    row_stride: usize,
}

/// A list of regions, and how much of it has been prefetched.
#[derive(Default)]
pub(super) struct Lookahead {
    /// The last is taken first.
    regions: ArrayVec<Region, MAX_REGIONS>,
    /// The next line of the current row, and how many that has left.
    address: usize,
    lines_left: usize,
    /// The lines that are prefetched at a time.
    share: usize,
}

impl Lookahead {
    fn add(&mut self, TensorMemory { start, element_size }: TensorMemory, block: Block) {
        let region = Region {
            address: start + block.offset * element_size,
            rows: block.rows,
            row_lines: (block.columns * element_size).div_ceil(LINE_BYTES),
            row_stride: block.row_stride * element_size,
        };
        if region.rows > 0 && region.row_lines > 0 && !self.regions.is_full() {
            self.regions.push(region);
        }
    }

    /// Adds those `elements` of `tensor` that exist.
    pub fn add_range(&mut self, tensor: Floats<'_>, elements: Range<usize>) {
        self.add(
            TensorMemory::of(tensor),
            Block::from(elements.start..elements.end.min(tensor.len())),
        );
    }

    /// Adds a matrix whose rows or whose columns are contiguous.
    pub fn add_matrix(&mut self, matrix: Matrix<'_>) {
        let Matrix { data, rows, columns, row_stride, .. } =
            if matrix.column_stride == 1 { matrix } else { matrix.transposed() };
        self.add(TensorMemory::at(data.as_ptr()), Block { offset: 0, rows, columns, row_stride });
    }

    /// Adds a block of the output, and of the addend if that is a tensor.
    pub fn add_output(&mut self, out: &Disjoint<'_, f32>, addend: Addend<'_>, block: Block) {
        self.add(TensorMemory::at(out.as_ptr()), block);
        if let Addend::Tensor(tensor) = addend {
            self.add(TensorMemory::at(tensor.as_ptr()), block);
        }
    }

    /// Adds what `epilogue` will touch for a block of the output.
    pub fn add_epilogue(&mut self, out: &Disjoint<'_, f32>, epilogue: &Epilogue<'_>, block: Block) {
        for tensor in epilogue.tensors(out.len()) {
            self.add(tensor, block);
        }
    }

    /// Cuts all that was added into that many `shares`.
    pub fn share_out(&mut self, shares: usize) {
        let lines: usize = self.regions.iter().map(|region| region.rows * region.row_lines).sum();
        self.share = lines.div_ceil(shares.max(1));
    }

    #[inline(always)]
    pub fn prefetch_share(&mut self) {
        let mut wanted = self.share;
        while wanted > self.lines_left {
            rarely();
            wanted -= self.lines_left;
            self.prefetch_lines(self.lines_left);
            let Some(region) = self.regions.last_mut() else {
                self.share = 0;
                return;
            };
            self.address = region.address;
            self.lines_left = region.row_lines;
            region.address += region.row_stride;
            region.rows -= 1;
            if region.rows == 0 {
                self.regions.pop();
            }
        }
        self.prefetch_lines(wanted);
    }

    #[inline(always)]
    fn prefetch_lines(&mut self, lines: usize) {
        let mut address = self.address;
        self.address += lines * LINE_BYTES;
        self.lines_left -= lines;
        while address < self.address {
            prefetch_to_l2(address);
            address += LINE_BYTES;
        }
    }
}

/// Evenly spaced rows of a tensor, in elements.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub offset: usize,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
}

impl From<Range<usize>> for Block {
    fn from(elements: Range<usize>) -> Self {
        Self { offset: elements.start, rows: 1, columns: elements.len(), row_stride: 0 }
    }
}

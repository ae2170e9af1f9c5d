//! Matrix products.

pub(crate) mod ahead;
pub(crate) mod bf16;
pub(crate) mod blocked;
mod dots;
pub mod epilogue;
mod integer;
pub(crate) mod pack;
mod prepack;
mod quantized;
mod sparse;
mod task;
pub(crate) mod tile;

use std::ops::Range;

use ahead::Runs;
pub use blocked::Sizes;
use blocked::{Blocking, Operands};
use pack::{Matrix, Packed, Strip};
pub use prepack::Prepacked;
pub use quantized::{BlockStrides, Coding, QuantizedMatMul};
pub use sparse::Skip;

use crate::gemm::epilogue::Epilogue;
use crate::{Isa, Walk, Workers};

/// What a product is added to.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    /// Nothing.
    Zero,
    /// One number for each column or channel.
    Bias(&'a [f32]),
    /// A tensor in the output's layout.
    Tensor(&'a [f32]),
    /// What the output already holds.
    Output,
}

/// Where a product or a convolution goes: `out = epilogue(product + addend)`.
pub struct Output<'a> {
    /// What the product is added to.
    pub addend: Addend<'a>,
    /// What is done to the sum.
    pub epilogue: Epilogue<'a>,
    /// As much memory as the plan asks for.
    pub temporary: &'a mut [f32],
    /// The result.
    pub out: &'a mut [f32],
}

/// Where the matrices of one operand are.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The offset of each matrix.
    pub batches: Walk,
    /// The distance between rows.
    pub row_stride: usize,
    /// The distance between columns.
    pub column_stride: usize,
}

/// A batch of products of strided matrices, whose result is dense and row-major.
#[derive(Clone, Debug)]
pub struct MatMul {
    blocking: Blocking,
    layouts: [Layout; 2],
    /// The distance between two results.
    result_stride: usize,
    is_prepacked: bool,
}

impl MatMul {
    /// Plans the products for `threads`. The right operands may be [`Prepacked`].
    pub fn new(
        sizes: Sizes,
        layouts: [Layout; 2],
        is_prepacked: bool,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let blocking = Blocking::new(
            sizes,
            isa,
            threads,
            [layouts[0].column_stride != 1, !is_prepacked],
            true,
        );
        Self { blocking, layouts, result_stride: sizes.rows * sizes.columns, is_prepacked }
    }

    /// The same for packed right operands, with gaps between the results and no temporary memory.
    pub(crate) fn spaced(
        sizes: Sizes,
        layouts: [Layout; 2],
        result_stride: usize,
        isa: Isa,
        threads: usize,
    ) -> Self {
        assert!(result_stride >= sizes.rows * sizes.columns);
        let blocking =
            Blocking::new(sizes, isa, threads, [layouts[0].column_stride != 1, false], false);
        Self { blocking, layouts, result_stride, is_prepacked: true }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        self.blocking.temporary_len()
    }

    /// Multiplies the left operand by the right one.
    pub fn run(&self, workers: &mut Workers<'_>, operands: [&[f32]; 2], output: Output<'_>) {
        let operands = Strided { plan: self, operands };
        if operands.suits_dots() {
            operands.run_dots(workers, output)
        } else {
            self.blocking.run(workers, &operands, output)
        }
    }
}

#[derive(Clone, Copy)]
struct Strided<'a> {
    plan: &'a MatMul,
    operands: [&'a [f32]; 2],
}

impl<'a> Strided<'a> {
    fn matrix(&self, side: usize, batch: usize) -> Matrix<'a> {
        let Layout { ref batches, row_stride, column_stride } = self.plan.layouts[side];
        Matrix {
            data: self.operands[side].get(batches.offset(batch)..).unwrap_or_default(),
            row_stride,
            column_stride,
        }
    }

    fn prepacked(&self, isa: Isa, batch: usize) -> Option<Packed<'a>> {
        self.plan
            .is_prepacked
            .then(|| Packed::new(isa, self.matrix(1, batch).data, self.plan.blocking.sizes.depth))
    }
}

// SAFETY: the rows of the result follow one another.
unsafe impl Operands for Strided<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        depth: Range<usize>,
        room: &'s mut [f32],
    ) -> Strip<'s> {
        Strip::of(
            isa,
            self.matrix(0, batch).from(rows.start, depth.start),
            [rows.len(), depth.len()],
            room,
        )
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        room: &'s mut [f32],
    ) -> Packed<'s> {
        match self.prepacked(isa, batch) {
            Some(packed) => packed.from(isa, depth.start, columns.start),
            None => Packed::of(
                isa,
                self.matrix(1, batch).from(depth.start, columns.start),
                [depth.len(), columns.len()],
                room,
            ),
        }
    }

    fn left_source(&self, batch: usize, rows: Range<usize>, depth: Range<usize>) -> Runs {
        Runs::of(self.matrix(0, batch).from(rows.start, depth.start), [rows.len(), depth.len()])
    }

    fn right_source(
        &self,
        isa: Isa,
        batch: usize,
        depth: Range<usize>,
        columns: Range<usize>,
    ) -> Runs {
        let sizes = [depth.len(), columns.len()];
        match self.prepacked(isa, batch) {
            Some(packed) => {
                Runs::of_packed(isa, packed.from(isa, depth.start, columns.start), sizes)
            }
            None => Runs::of(self.matrix(1, batch).from(depth.start, columns.start), sizes),
        }
    }

    fn row_offset(&self, batch: usize, row: usize) -> usize {
        batch * self.plan.result_stride + row * self.plan.blocking.sizes.columns
    }
}

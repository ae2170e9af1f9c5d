//! Matrix products.

pub(crate) mod blocked;
pub(crate) mod pack;
pub(crate) mod tile;

use std::ops::Range;

pub use blocked::Sizes;
use blocked::{Blocking, Operands};
use pack::{Matrix, Strip};

use crate::{Isa, Team, Walk};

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

impl Layout {
    fn matrix<'a>(&self, data: &'a [f32], batch: usize) -> Matrix<'a> {
        let data = data.get(self.batches.offset(batch)..).unwrap_or_default();
        Matrix { data, row_stride: self.row_stride, column_stride: self.column_stride }
    }
}

/// A batch of products of strided matrices, whose result is dense and row-major.
#[derive(Clone, Debug)]
pub struct MatMul {
    blocking: Blocking,
    layouts: [Layout; 2],
}

impl MatMul {
    /// Plans the products for a team of `threads`.
    pub fn new(sizes: Sizes, layouts: [Layout; 2], isa: Isa, threads: usize) -> Self {
        let copies_left = layouts[0].column_stride != 1;
        Self { blocking: Blocking::new(sizes, isa, threads, copies_left, true), layouts }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        self.blocking.temporary_len()
    }

    /// `out = left * right + addend`.
    pub fn run(
        &self,
        team: &mut Team<'_>,
        operands: [&[f32]; 2],
        addend: Addend<'_>,
        temporary: &mut [f32],
        out: &mut [f32],
    ) {
        self.blocking.run(team, &Strided { plan: self, operands }, addend, temporary, out);
    }
}

struct Strided<'a> {
    plan: &'a MatMul,
    operands: [&'a [f32]; 2],
}

// SAFETY: the rows of the result follow one another.
unsafe impl Operands for Strided<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        batch: usize,
        rows: Range<usize>,
        depth: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        let matrix = self.plan.layouts[0].matrix(self.operands[0], batch);
        Strip::of(isa, matrix.from(rows.start, depth.start), rows.len(), depth.len(), scratch)
    }

    fn pack_right(
        &self,
        isa: Isa,
        batch: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        packed: &mut [f32],
    ) {
        let matrix =
            self.plan.layouts[1].matrix(self.operands[1], batch).from(depth.start, columns.start);
        pack::pack_right(isa, matrix, [depth.len(), columns.len()], depth.len(), packed);
    }

    fn row_offset(&self, batch: usize, row: usize) -> usize {
        let sizes = &self.plan.blocking.sizes;
        (batch * sizes.rows + row) * sizes.columns
    }
}

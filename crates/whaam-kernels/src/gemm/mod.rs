//! Matrix multiplication, which dense layers, convolutions, attention and recurrent layers all use.
//!
//! A matmul does many multiply-adds for each element that it reads, so it can run at the speed of the
//! arithmetic, but only if each level of memory hands its data on many times. As in BLIS, the work is
//! therefore cut up once for each level:
//!
//! | Piece | What it is | Why | Module |
//! |---|---|---|---|
//! | Task | A rectangle of the result | One thread's work | `blocking` |
//! | Block | Up to 256 rows of the task's right operand, packed | Stays in the L2 cache | `task`, `pack` |
//! | Strip | Up to 96 rows of the left operand | Copied together, if need be | `task`, `pack` |
//! | Panel | Up to 6 rows of a strip | Stays in the L1 cache | `microkernel` |
//! | Tile | A panel's rows by 2 or 4 vectors of the result | Stays in registers | `microkernel` |
//!
//! The left operand is `[rows, depth]` and the right one `[depth, columns]`. A *step* is one position
//! along the depth, which is one term of each sum.
//!
//! The tasks get their operands through the trait `Operands`. That is how strided matrices
//! ([`MatMul`]), chosen rows ([`Skip`]), quantised weights ([`QuantizedMatMul`]) and the patches of an
//! image all share this code.

mod bf16;
pub(crate) mod blocking;
mod blockwise;
mod dots;
pub mod epilogue;
mod integer;
mod matmul;
pub(crate) mod matrix;
mod matrix_vector;
pub(crate) mod microkernel;
pub(crate) mod operands;
pub(crate) mod pack;
pub(crate) mod prefetch;
mod prepack;
mod quantized;
mod rounded;
mod sparse;
mod task;

pub use blockwise::{BlockwiseCoding, BlockwiseMatMul, BlockwiseWeight, SkippedRows, SumOver};
use epilogue::Epilogue;
pub use matmul::{Choices, Layout, MatMul};
pub use prepack::Prepacked;
pub use quantized::{BlockStrides, Coding, QuantizedMatMul};
pub use rounded::{RoundedMatMul, TiledWeight};
pub use sparse::Skip;

use crate::shape::multiply_add_flops;

/// The sizes of a batch of matmuls.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The number of matmuls.
    pub batches: usize,
    /// The rows of each result.
    pub rows: usize,
    /// The columns of each result.
    pub columns: usize,
    /// The length of each sum.
    pub depth: usize,
}

impl Sizes {
    /// The number of floating-point operations.
    pub fn flops(&self) -> u64 {
        multiply_add_flops(&[self.batches, self.rows, self.columns, self.depth])
    }
}

/// What a matmul or a convolution is added to.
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

/// Where a matmul or a convolution goes: `out = epilogue(result + addend)`.
pub struct Output<'a> {
    /// What the result is added to.
    pub addend: Addend<'a>,
    /// What is done to the sum.
    pub epilogue: Epilogue<'a>,
    /// As much memory as the plan asks for.
    pub temporary: &'a mut [f32],
    /// Where the sum is written. It may be empty if the epilogue consumes the result and the plan
    /// [allows that](MatMul::can_drop_result).
    pub out: &'a mut [f32],
}

impl Output<'_> {
    /// Lends this to one of several matmuls that each write a part of it.
    pub(crate) fn reborrow(&mut self) -> Output<'_> {
        Output {
            addend: self.addend,
            epilogue: self.epilogue.reborrow(),
            temporary: self.temporary,
            out: self.out,
        }
    }
}

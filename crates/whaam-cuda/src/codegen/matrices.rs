//! Passes views to hand-written kernels, as the structs of `matrix.cu`.

use whaam_compile::bind::View;

use super::{Code, scalar};
use crate::plan::Address;

/// The number of threads in a block that uses tensor cores. `tensor_cores.cu` has the same constant.
pub(crate) const TENSOR_THREADS: usize = 128;
/// How many terms of a dot product the tensor cores take at a time.
pub(crate) const DEPTH: usize = 16;

/// The most bytes that one instruction moves. Their address must be a multiple of this too.
const CHUNK_BYTES: usize = 16;
/// How many elements of a row a thread takes at a time.
pub(crate) const CHUNK: usize = 8;

/// Whether a kernel may move the rows of `view` in whole chunks.
pub(crate) fn is_aligned(view: &View) -> bool {
    let keeps_alignment = |(len, stride): (usize, isize)| {
        len == 1 || (stride.unsigned_abs() * view.dtype.size()).is_multiple_of(CHUNK_BYTES)
    };
    view.strides.last() == Some(&1)
        && view.width().is_multiple_of(CHUNK)
        && Address::of(view).byte_offset.is_multiple_of(CHUNK_BYTES)
        && view.axes().rev().skip(1).all(keeps_alignment)
}

/// How a kernel moves the elements of a matrix.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Moves {
    /// One at a time. The kernel's source then does not change with the alignment.
    Elements,
    /// In chunks, if the matrix is aligned.
    Chunks,
}

impl Code {
    /// A `MatrixOf` for the last two axes of `view`, which the kernel only reads.
    pub fn matrix(&mut self, view: &View, moves: Moves) -> String {
        let data = self.pointer(view);
        self.matrix_at(&data, view, moves)
    }

    /// A `MatrixOf` for the last two axes of `view`, which the kernel writes.
    pub fn matrix_mut(&mut self, view: &View, moves: Moves) -> String {
        let data = self.pointer_mut(view);
        self.matrix_at(&data, view, moves)
    }

    /// A `HeadsOf` for the four axes of `view`, which the kernel only reads.
    pub fn heads(&mut self, view: &View, moves: Moves) -> String {
        let data = self.pointer(view);
        self.heads_at(&data, view, moves)
    }

    /// A `HeadsOf` for the four axes of `view`, which the kernel writes.
    pub fn heads_mut(&mut self, view: &View, moves: Moves) -> String {
        let data = self.pointer_mut(view);
        self.heads_at(&data, view, moves)
    }

    /// Like [`heads`](Self::heads), for an operand that may be missing.
    pub fn optional_heads(&mut self, view: Option<&View>) -> String {
        view.map_or_else(|| "{}".into(), |view| self.heads(view, Moves::Elements))
    }

    fn heads_at(&mut self, data: &str, view: &View, moves: Moves) -> String {
        let first = self.matrix_at(data, view, moves);
        let count = self.pass_int(view.shape[1]);
        let example_stride = self.pass_int(view.strides[0]);
        let head_stride = self.pass_int(view.strides[1]);
        let ty = scalar::type_name(view.dtype);
        format!("HeadsOf<{ty}>{{{first}, {count}, {example_stride}, {head_stride}}}")
    }

    /// A `MatrixOf` for the last two axes of `view`, whose pointer is `data`.
    fn matrix_at(&mut self, data: &str, view: &View, moves: Moves) -> String {
        let row_axis = view.rank() - 2;
        let rows = self.pass_int(view.shape[row_axis]);
        let columns = self.pass_int(view.width());
        // A literal saves a repeated load, or a multiplication, in the innermost loops.
        let row_stride = match view.strides[row_axis] {
            0 => "0".into(),
            stride => self.pass_int(stride),
        };
        let column_stride = match view.strides[row_axis + 1] {
            stride @ (0 | 1) => stride.to_string(),
            stride => self.pass_int(stride),
        };
        let is_aligned = moves == Moves::Chunks && is_aligned(view);
        let ty = scalar::type_name(view.dtype);
        format!(
            "MatrixOf<{ty}>{{{data}, {rows}, {columns}, {row_stride}, {column_stride}, true, {is_aligned}}}"
        )
    }
}

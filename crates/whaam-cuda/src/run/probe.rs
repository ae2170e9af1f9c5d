//! Asks cuBLASLt, by trying it, what its documentation leaves open.

use whaam_ir::{DType, Result, Tensor};

use super::Workspace;
use crate::device::Memory;
use crate::plan::{Addend, Address, Epilogue, MatMul, Matrices};

/// The size of the square matrices, at which the library takes its kernels for tensor cores.
const SIZE: usize = 64;

impl Workspace {
    /// Whether the ReLU epilogue passes a NaN on, for matrices of `dtype`. One that gave 0 would hide
    /// bad data from the check of the loss, and the gradients would then ruin the weights.
    pub fn relu_keeps_nan(&self, dtype: DType) -> Result<bool> {
        let mut tensor = Tensor::from_floats(dtype, &[SIZE * SIZE], [f64::NAN; SIZE * SIZE])?;
        let stream = &self.stream;
        let bytes = tensor.bytes().len();
        let buffers = [Memory::new(stream, bytes)?, Memory::new(stream, bytes)?];
        stream.write(buffers[0].whole(), tensor.bytes())?;
        stream.clear(buffers[1].whole())?;

        let square = |buffer| Matrices {
            start: Address { buffer, byte_offset: 0 },
            dtype,
            stored_rows: SIZE,
            stored_columns: SIZE,
            is_transposed: false,
            row_stride: SIZE,
            batch_stride: 0,
        };
        let matmul = MatMul {
            batches: 1,
            left: square(0),
            right: square(0),
            addend: Addend::Zero,
            result: square(1),
            epilogue: Some(Epilogue::Relu),
            allows_tf32: false,
        };
        let resolve = |address: Address| buffers[address.buffer].whole().start();
        // SAFETY: each matrix is one whole buffer, and freeing those waits for the stream.
        unsafe { self.blas.enqueue_matmul(stream, &matmul, &resolve)? };
        stream.read(buffers[1].whole(), tensor.bytes_mut()?)?;
        Ok(tensor.floats().iter().all(|value| value.is_nan()))
    }
}

//! Matmuls through cuBLASLt, which computes `D = alpha A B + beta C` on column-major matrices.
//!
//! whaam's matrices are row-major, and a row-major matrix read as column-major is its transpose.
//! Since `(left right)' = right' left'`, giving the library the right operand as A and the left one
//! as B makes it write the row-major result.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use whaam_ir::{DType, Result, bail, ensure};

use super::functions::cublaslt::{
    self as sys, cublasComputeType_t, cublasStatus_t, cudaDataType_t,
};
use super::{Memory, Stream};
use crate::plan::{Addend, Address, Epilogue, MatMul, Matrices};

/// The library's scratch memory: what NVIDIA recommends for Hopper, and more than earlier GPUs use.
const WORKSPACE_BYTES: usize = 32 << 20;
/// No algorithm asks for a higher alignment.
const HIGHEST_ALIGNMENT: u64 = 256;

fn check(status: cublasStatus_t) -> Result<()> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => {
            bail!(Memory, "the GPU has too little memory left for cuBLASLt; use a smaller batch")
        }
        _ => bail!(Unsupported, "cuBLASLt failed: {status:?}"),
    }
}

/// An object of the library that describes part of a call. It is destroyed when dropped.
struct Descriptor<T> {
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> cublasStatus_t,
}

type LayoutDescriptor = Descriptor<sys::cublasLtMatrixLayoutOpaque_t>;
type OperationDescriptor = Descriptor<sys::cublasLtMatmulDescOpaque_t>;
type PreferenceDescriptor = Descriptor<sys::cublasLtMatmulPreferenceOpaque_t>;

impl<T> Descriptor<T> {
    /// Takes the object that `create` writes to its argument, and that `destroy` will free.
    fn new(
        destroy: unsafe fn(*mut T) -> cublasStatus_t,
        create: impl FnOnce(*mut *mut T) -> cublasStatus_t,
    ) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&raw mut raw))?;
        Ok(Self { raw, destroy })
    }

    /// Sets an attribute with the library's `setter` for this kind of descriptor.
    fn set<Name, Value>(
        &self,
        setter: unsafe fn(*mut T, Name, *const c_void, usize) -> cublasStatus_t,
        name: Name,
        value: Value,
    ) -> Result<()> {
        // SAFETY: the library copies that many bytes, and refuses a size that is not the attribute's.
        check(unsafe { setter(self.raw, name, (&raw const value).cast(), size_of::<Value>()) })
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: the object was made by the function that goes with `destroy`.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// One of A, B, C and D, as the library takes it.
struct Operand {
    data: *mut c_void,
    layout: LayoutDescriptor,
    /// The largest power of two that divides the address of every row.
    alignment: u32,
}

impl Operand {
    fn new(matrices: &Matrices, batches: usize, resolve: &dyn Fn(Address) -> u64) -> Result<Self> {
        let address = resolve(matrices.start);
        // The lowest set bit of all these numbers together is the highest power of two in each.
        let stride_bits = (matrices.row_stride | matrices.batch_stride) * matrices.dtype.size();
        let alignment = 1 << (address | stride_bits as u64 | HIGHEST_ALIGNMENT).trailing_zeros();
        Ok(Self { data: address as *mut c_void, layout: layout(matrices, batches)?, alignment })
    }
}

fn layout(matrices: &Matrices, batches: usize) -> Result<LayoutDescriptor> {
    let dtype = match matrices.dtype {
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        _ => cudaDataType_t::CUDA_R_32F,
    };
    // The library sees the transpose.
    let rows = matrices.stored_columns as u64;
    let columns = matrices.stored_rows as u64;
    let column_stride = matrices.row_stride as i64;
    // SAFETY: the call writes one handle.
    let layout = Descriptor::new(sys::cublasLtMatrixLayoutDestroy, |raw| unsafe {
        sys::cublasLtMatrixLayoutCreate(raw, dtype, rows, columns, column_stride)
    })?;

    let setter = sys::cublasLtMatrixLayoutSetAttribute;
    let batch_stride = matrices.batch_stride as i64;
    layout.set(setter, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches as i32)?;
    layout.set(setter, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride)?;
    Ok(layout)
}

/// Describes the precision, the transposes and the epilogue.
fn operation(matmul: &MatMul, resolve: &dyn Fn(Address) -> u64) -> Result<OperationDescriptor> {
    let compute_type = if matmul.allows_tf32 && matmul.left.dtype == DType::F32 {
        cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
    } else {
        cublasComputeType_t::CUBLAS_COMPUTE_32F
    };
    // SAFETY: the call writes one handle.
    let operation = Descriptor::new(sys::cublasLtMatmulDescDestroy, |raw| unsafe {
        sys::cublasLtMatmulDescCreate(raw, compute_type, cudaDataType_t::CUDA_R_32F)
    })?;

    let setter = sys::cublasLtMatmulDescSetAttribute;
    // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
    operation.set(setter, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(matmul.right.is_transposed))?;
    operation.set(setter, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(matmul.left.is_transposed))?;
    operation.set(setter, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue(matmul))?;
    if let Addend::Bias(bias) = matmul.addend {
        operation.set(setter, CUBLASLT_MATMUL_DESC_BIAS_POINTER, resolve(bias))?;
    }
    if let Some(Epilogue::Gelu { saved_input: Some(saved) }) = matmul.epilogue {
        operation.set(setter, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, resolve(saved.start))?;
        operation.set(setter, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, saved.row_stride as i64)?;
    }
    Ok(operation)
}

fn epilogue(matmul: &MatMul) -> sys::cublasLtEpilogue_t {
    use sys::cublasLtEpilogue_t::*;
    let [without_bias, with_bias] = match matmul.epilogue {
        None => [CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS],
        Some(Epilogue::Relu) => [CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_RELU_BIAS],
        Some(Epilogue::Gelu { saved_input: None }) => {
            [CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS]
        }
        Some(Epilogue::Gelu { .. }) => {
            [CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX_BIAS]
        }
    };
    if matches!(matmul.addend, Addend::Bias(_)) { with_bias } else { without_bias }
}

/// Describes which algorithms the library may choose from.
fn preference([a, b, c, d]: &[Operand; 4]) -> Result<PreferenceDescriptor> {
    // SAFETY: the call writes one handle.
    let preference = Descriptor::new(sys::cublasLtMatmulPreferenceDestroy, |raw| unsafe {
        sys::cublasLtMatmulPreferenceCreate(raw)
    })?;

    let setter = sys::cublasLtMatmulPreferenceSetAttribute;
    preference.set(setter, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
    // An algorithm that sums in place would add in no fixed order, so runs would differ.
    let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    preference.set(setter, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
    preference.set(setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a.alignment)?;
    preference.set(setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b.alignment)?;
    preference.set(setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment)?;
    preference.set(setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d.alignment)?;
    Ok(preference)
}

/// A handle of the library, with the scratch memory that one stream's matmuls share.
pub(crate) struct Blas {
    handle: sys::cublasLtHandle_t,
    stream: Arc<Stream>,
    workspace: Memory,
}

// SAFETY: a handle belongs to no thread.
unsafe impl Send for Blas {}

impl Blas {
    /// A handle for matmuls that will run on `stream`.
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let workspace = Memory::new(stream, WORKSPACE_BYTES)?;
        let mut handle = null_mut();
        // SAFETY: the library was found when the GPU was opened, and the call writes one handle.
        stream.gpu().with_context(|| check(unsafe { sys::cublasLtCreate(&raw mut handle) }))?;
        Ok(Self { handle, stream: Arc::clone(stream), workspace })
    }

    /// Adds `matmul` to the work of `stream`. `resolve` gives the device's address for each of its
    /// matrices.
    ///
    /// # Safety
    /// The matrices must lie within live allocations whenever that work runs.
    pub unsafe fn enqueue_matmul(
        &self,
        stream: &Stream,
        matmul: &MatMul,
        resolve: &dyn Fn(Address) -> u64,
    ) -> Result<()> {
        let alpha = 1.0_f32;
        // The library needs a C even where it does not read one.
        let (addend, beta) = match &matmul.addend {
            Addend::Matrices(addend) => (addend, 1.0_f32),
            Addend::Zero | Addend::Bias(_) => (&matmul.result, 0.0),
        };
        let operands = [
            Operand::new(&matmul.right, matmul.batches, resolve)?,
            Operand::new(&matmul.left, matmul.batches, resolve)?,
            Operand::new(addend, matmul.batches, resolve)?,
            Operand::new(&matmul.result, matmul.batches, resolve)?,
        ];
        let operation = operation(matmul, resolve)?;

        stream.gpu().with_context(|| {
            let algorithm = self.choose_algorithm(&operation, &operands)?;
            let [a, b, c, d] = &operands;
            // SAFETY: the descriptors outlive the call, which reads alpha and beta at once. The caller
            // vouches for the matrices, and the workspace has the size that is given.
            check(unsafe {
                sys::cublasLtMatmul(
                    self.handle,
                    operation.raw,
                    (&raw const alpha).cast(),
                    a.data,
                    a.layout.raw,
                    b.data,
                    b.layout.raw,
                    (&raw const beta).cast(),
                    c.data,
                    c.layout.raw,
                    d.data,
                    d.layout.raw,
                    &raw const algorithm,
                    self.workspace.whole().start() as *mut c_void,
                    WORKSPACE_BYTES,
                    stream.raw().cast(),
                )
            })
        })
    }

    /// The algorithm that the library expects to be fastest. It goes by shapes and alignments and
    /// times nothing, so each run gets the same one. The GPU's context must be current.
    fn choose_algorithm(
        &self,
        operation: &OperationDescriptor,
        operands: &[Operand; 4],
    ) -> Result<sys::cublasLtMatmulAlgo_t> {
        let preference = preference(operands)?;
        let [a, b, c, d] = operands;
        // SAFETY: all zeros are a valid value of this C struct.
        let mut best: sys::cublasLtMatmulHeuristicResult_t = unsafe { std::mem::zeroed() };
        let wanted_count = 1;
        let mut found_count = 0;
        // SAFETY: the descriptors are alive, and the call writes one count and at most one result.
        check(unsafe {
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                operation.raw,
                a.layout.raw,
                b.layout.raw,
                c.layout.raw,
                d.layout.raw,
                preference.raw,
                wanted_count,
                &raw mut best,
                &raw mut found_count,
            )
        })?;
        ensure!(
            found_count > 0,
            Unsupported,
            "cuBLASLt has no algorithm for this matmul. It may have one with the pass 'fuse-epilogues' off"
        );
        Ok(best.algo)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.stream.synchronize().is_ok() {
            // SAFETY: the handle is ours, and no matmul is left to run.
            let destroy = || check(unsafe { sys::cublasLtDestroy(self.handle) });
            let _ = self.stream.gpu().with_context(destroy);
        }
    }
}

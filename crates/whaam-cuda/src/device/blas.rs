//! Calls cuBLASLt. Its matrices are column-major, so it computes the transpose of each product, with
//! the operands exchanged.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cublasStatus_t, cudaDataType_t};
use whaam_ir::{DType, Result, bail, ensure};

use super::{Memory, Stream};
use crate::work::{Addend, Address, Matrices, Product};

/// What NVIDIA recommends for Hopper, and more than earlier GPUs use.
const WORKSPACE_BYTES: usize = 32 << 20;

fn check(status: cublasStatus_t) -> Result<()> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => {
            bail!(Memory, "the GPU has too little memory left for cuBLASLt; use a smaller batch")
        }
        _ => bail!(Unsupported, "cuBLASLt failed: {status:?}"),
    }
}

/// An object of the library.
struct Owned<T> {
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> cublasStatus_t,
}

impl<T> Owned<T> {
    fn new(
        destroy: unsafe fn(*mut T) -> cublasStatus_t,
        create: impl FnOnce(*mut *mut T) -> cublasStatus_t,
    ) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&raw mut raw)).map(|()| Self { raw, destroy })
    }

    fn set<Name, V>(
        &self,
        setter: unsafe fn(*mut T, Name, *const c_void, usize) -> cublasStatus_t,
        name: Name,
        value: V,
    ) -> Result<()> {
        // SAFETY: the library copies that many bytes, and refuses a size that is not the attribute's.
        check(unsafe { setter(self.raw, name, (&raw const value).cast(), size_of::<V>()) })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object was made by the function that goes with `destroy`.
        unsafe { (self.destroy)(self.raw) };
    }
}

fn layout(matrices: &Matrices, batches: usize) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let dtype = if matrices.dtype == DType::BF16 {
        cudaDataType_t::CUDA_R_16BF
    } else {
        cudaDataType_t::CUDA_R_32F
    };
    let ([rows, columns], stride) =
        (matrices.stored.map(|len| len as u64), matrices.row_stride as i64);
    // SAFETY: the call writes one handle.
    let layout = Owned::new(sys::cublasLtMatrixLayoutDestroy, |raw| unsafe {
        sys::cublasLtMatrixLayoutCreate(raw, dtype, columns, rows, stride)
    })?;
    let setter = sys::cublasLtMatrixLayoutSetAttribute;
    layout.set(setter, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches as i32)?;
    layout.set(
        setter,
        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        matrices.batch_stride as i64,
    )?;
    Ok(layout)
}

/// The largest power of two, up to 256, that divides the address of every row.
fn alignment(matrices: &Matrices, address: u64) -> u32 {
    let strides = (matrices.row_stride | matrices.batch_stride) * matrices.dtype.size();
    1 << (address | strides as u64 | 256).trailing_zeros()
}

fn operation(
    product: &Product,
    locate: &dyn Fn(Address) -> u64,
) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    let rounds = product.allows_tf32 && product.left.dtype == DType::F32;
    let compute = if rounds {
        cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
    } else {
        cublasComputeType_t::CUBLAS_COMPUTE_32F
    };
    // SAFETY: the call writes one handle.
    let operation = Owned::new(sys::cublasLtMatmulDescDestroy, |raw| unsafe {
        sys::cublasLtMatmulDescCreate(raw, compute, cudaDataType_t::CUDA_R_32F)
    })?;
    let setter = sys::cublasLtMatmulDescSetAttribute;
    // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
    operation.set(setter, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(product.right.is_transposed))?;
    operation.set(setter, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(product.left.is_transposed))?;
    if let Addend::Bias(bias) = product.addend {
        operation.set(
            setter,
            CUBLASLT_MATMUL_DESC_EPILOGUE,
            sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
        )?;
        operation.set(setter, CUBLASLT_MATMUL_DESC_BIAS_POINTER, locate(bias))?;
    }
    Ok(operation)
}

/// A handle of the library, and the workspace of one stream's products.
pub(crate) struct Blas {
    handle: sys::cublasLtHandle_t,
    stream: Arc<Stream>,
    workspace: Memory,
}

// SAFETY: a handle belongs to no thread.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let (mut handle, workspace) = (null_mut(), Memory::new(stream, WORKSPACE_BYTES)?);
        // SAFETY: the library was found when the GPU was opened, and the call writes one handle.
        stream.gpu().within(|| check(unsafe { sys::cublasLtCreate(&raw mut handle) }))?;
        Ok(Self { handle, stream: Arc::clone(stream), workspace })
    }

    /// Starts a product.
    ///
    /// # Safety
    /// The matrices must lie within their memory.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        product: &Product,
        locate: &dyn Fn(Address) -> u64,
    ) -> Result<()> {
        let (addend, beta) = match &product.addend {
            Addend::Matrices(addend) => (addend, 1.0_f32),
            _ => (&product.result, 0.0),
        };
        let all = [&product.right, &product.left, addend, &product.result];
        let layouts =
            all.iter().map(|own| layout(own, product.batches)).collect::<Result<Vec<_>>>()?;
        let (operation, addresses) =
            (operation(product, locate)?, all.map(|own| locate(own.first)));
        // SAFETY: the call writes one handle.
        let wishes = Owned::new(sys::cublasLtMatmulPreferenceDestroy, |raw| unsafe {
            sys::cublasLtMatmulPreferenceCreate(raw)
        })?;
        let setter = sys::cublasLtMatmulPreferenceSetAttribute;
        wishes.set(setter, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // An algorithm that sums in place would add in no fixed order.
        wishes.set(
            setter,
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
        )?;
        let names = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        (0..4)
            .try_for_each(|at| wishes.set(setter, names[at], alignment(all[at], addresses[at])))?;
        let ([a, b, c, d], [on_a, on_b, on_c, on_d]) =
            (addresses.map(|own| own as *mut c_void), [0, 1, 2, 3].map(|at| layouts[at].raw));
        let (alpha, workspace) = (1.0_f32, self.workspace.whole().start as *mut c_void);
        // SAFETY: the descriptors outlive the calls, which read the two factors at once. All zeros are
        // a valid result of the search, which fills in at most one.
        stream.gpu().within(|| unsafe {
            let (mut best, mut found) =
                (std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(), 0);
            check(sys::cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                operation.raw,
                on_a,
                on_b,
                on_c,
                on_d,
                wishes.raw,
                1,
                &raw mut best,
                &raw mut found,
            ))?;
            ensure!(found > 0, Unsupported, "cuBLASLt has no algorithm for this product");
            let [alpha, beta] = [&raw const alpha, &raw const beta].map(|factor| factor.cast());
            let (algorithm, stream) = (&raw const best.algo, stream.raw().cast());
            check(sys::cublasLtMatmul(
                self.handle,
                operation.raw,
                alpha,
                a,
                on_a,
                b,
                on_b,
                beta,
                c,
                on_c,
                d,
                on_d,
                algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream,
            ))
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no product is left.
        let destroy = || check(unsafe { sys::cublasLtDestroy(self.handle) });
        let _ = self.stream.finish().and_then(|()| self.stream.gpu().within(destroy));
    }
}

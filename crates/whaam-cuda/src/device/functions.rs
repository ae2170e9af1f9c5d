//! The functions that whaam calls in NVRTC, cuBLASLt and cuDNN.
//!
//! The types and constants are cudarc's, which it generates from NVIDIA's headers. Its functions are
//! not used, because they choose a library for themselves and panic if it lacks a symbol.

/// Defines a function for each declaration, which calls that of the installed `Functions`. The build
/// fails unless `$bindings` declares the same parameters.
macro_rules! functions {
    ($bindings:path; $(fn $name:ident($($parameter:ident: $ty:ty),*) $(-> $result:ty)?;)*) => {
        use $bindings as bindings;

        /// The addresses of the functions in one library.
        pub struct Functions {
            $($name: unsafe extern "C" fn($($ty),*) $(-> $result)?,)*
            _library: libloading::Library,
        }

        static INSTALLED: std::sync::OnceLock<Functions> = std::sync::OnceLock::new();

        impl Functions {
            /// Looks them all up, or says which is missing.
            pub fn find(library: libloading::Library) -> Result<Self, String> {
                $(let _: unsafe fn($($ty),*) -> _ = bindings::$name;)*
                // SAFETY: the types are those of the header, and the addresses stay with the library.
                unsafe {
                    Ok(Self {
                        $($name: *library
                            .get(stringify!($name))
                            .map_err(|_| concat!("it has no ", stringify!($name)))?,)*
                        _library: library,
                    })
                }
            }

            /// Makes these the functions that are called, until the process ends.
            pub fn install(self) {
                INSTALLED.get_or_init(|| self);
            }
        }

        $(pub unsafe fn $name($($parameter: $ty),*) $(-> $result)? {
            let functions = INSTALLED.get().expect("a library is loaded before its first call");
            // SAFETY: the caller keeps to the library's rules.
            unsafe { (functions.$name)($($parameter),*) }
        })*
    };
}

#[expect(non_snake_case)]
pub(super) mod nvrtc {
    use std::ffi::{c_char, c_int};

    pub use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

    functions! {
        cudarc::nvrtc::sys;
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> nvrtcResult;
        fn nvrtcCreateProgram(
            program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char
        ) -> nvrtcResult;
        fn nvrtcDestroyProgram(program: *mut nvrtcProgram) -> nvrtcResult;
        fn nvrtcCompileProgram(
            program: nvrtcProgram, option_count: c_int, options: *const *const c_char
        ) -> nvrtcResult;
        fn nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize) -> nvrtcResult;
        fn nvrtcGetCUBIN(program: nvrtcProgram, binary: *mut c_char) -> nvrtcResult;
        fn nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize) -> nvrtcResult;
        fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char) -> nvrtcResult;
    }
}

#[expect(non_snake_case, clippy::too_many_arguments)]
pub(super) mod cublaslt {
    use std::ffi::{c_int, c_void};

    pub use cudarc::cublaslt::sys::{
        cublasComputeType_t, cublasLtEpilogue_t, cublasLtHandle_t, cublasLtMatmulAlgo_t,
        cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, cublasLtMatmulDescOpaque_t,
        cublasLtMatmulHeuristicResult_t, cublasLtMatmulPreference_t,
        cublasLtMatmulPreferenceAttributes_t, cublasLtMatmulPreferenceOpaque_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, cublasLtMatrixLayoutOpaque_t,
        cublasLtReductionScheme_t, cublasStatus_t, cudaDataType_t, cudaStream_t,
    };

    functions! {
        cudarc::cublaslt::sys;
        fn cublasLtGetVersion() -> usize;
        fn cublasLtCreate(handle: *mut cublasLtHandle_t) -> cublasStatus_t;
        fn cublasLtDestroy(handle: cublasLtHandle_t) -> cublasStatus_t;
        fn cublasLtMatrixLayoutCreate(
            layout: *mut cublasLtMatrixLayout_t, dtype: cudaDataType_t, rows: u64, columns: u64,
            column_stride: i64
        ) -> cublasStatus_t;
        fn cublasLtMatrixLayoutDestroy(layout: cublasLtMatrixLayout_t) -> cublasStatus_t;
        fn cublasLtMatrixLayoutSetAttribute(
            layout: cublasLtMatrixLayout_t, name: cublasLtMatrixLayoutAttribute_t,
            value: *const c_void, bytes: usize
        ) -> cublasStatus_t;
        fn cublasLtMatmulDescCreate(
            operation: *mut cublasLtMatmulDesc_t, compute_type: cublasComputeType_t,
            scale_type: cudaDataType_t
        ) -> cublasStatus_t;
        fn cublasLtMatmulDescDestroy(operation: cublasLtMatmulDesc_t) -> cublasStatus_t;
        fn cublasLtMatmulDescSetAttribute(
            operation: cublasLtMatmulDesc_t, name: cublasLtMatmulDescAttributes_t,
            value: *const c_void, bytes: usize
        ) -> cublasStatus_t;
        fn cublasLtMatmulPreferenceCreate(
            preference: *mut cublasLtMatmulPreference_t
        ) -> cublasStatus_t;
        fn cublasLtMatmulPreferenceDestroy(
            preference: cublasLtMatmulPreference_t
        ) -> cublasStatus_t;
        fn cublasLtMatmulPreferenceSetAttribute(
            preference: cublasLtMatmulPreference_t, name: cublasLtMatmulPreferenceAttributes_t,
            value: *const c_void, bytes: usize
        ) -> cublasStatus_t;
        fn cublasLtMatmulAlgoGetHeuristic(
            handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t,
            a_layout: cublasLtMatrixLayout_t, b_layout: cublasLtMatrixLayout_t,
            c_layout: cublasLtMatrixLayout_t, d_layout: cublasLtMatrixLayout_t,
            preference: cublasLtMatmulPreference_t, wanted_count: c_int,
            results: *mut cublasLtMatmulHeuristicResult_t, found_count: *mut c_int
        ) -> cublasStatus_t;
        fn cublasLtMatmul(
            handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t, alpha: *const c_void,
            a: *const c_void, a_layout: cublasLtMatrixLayout_t,
            b: *const c_void, b_layout: cublasLtMatrixLayout_t, beta: *const c_void,
            c: *const c_void, c_layout: cublasLtMatrixLayout_t,
            d: *mut c_void, d_layout: cublasLtMatrixLayout_t,
            algorithm: *const cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_bytes: usize,
            stream: cudaStream_t
        ) -> cublasStatus_t;
    }
}

/// A status is a plain number here, since each release of cuDNN adds some that no enum would list.
#[expect(non_snake_case)]
pub(super) mod cudnn {
    use std::ffi::{c_char, c_int, c_void};

    pub use cudarc::cudnn::sys::{
        cudaStream_t, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t,
        cudnnBackendDescriptor_t, cudnnBackendDescriptorType_t, cudnnHandle_t,
    };

    functions! {
        cudarc::cudnn::sys;
        fn cudnnGetVersion() -> usize;
        fn cudnnGetCudartVersion() -> usize;
        fn cudnnGetLastErrorString(message: *mut c_char, capacity: usize);
        fn cudnnCreate(handle: *mut cudnnHandle_t) -> c_int;
        fn cudnnSetStream(handle: cudnnHandle_t, stream: cudaStream_t) -> c_int;
        fn cudnnBackendCreateDescriptor(
            kind: cudnnBackendDescriptorType_t, descriptor: *mut cudnnBackendDescriptor_t
        ) -> c_int;
        fn cudnnBackendDestroyDescriptor(descriptor: cudnnBackendDescriptor_t) -> c_int;
        fn cudnnBackendSetAttribute(
            descriptor: cudnnBackendDescriptor_t, name: cudnnBackendAttributeName_t,
            ty: cudnnBackendAttributeType_t, count: i64, values: *const c_void
        ) -> c_int;
        fn cudnnBackendFinalize(descriptor: cudnnBackendDescriptor_t) -> c_int;
        fn cudnnBackendGetAttribute(
            descriptor: cudnnBackendDescriptor_t, name: cudnnBackendAttributeName_t,
            ty: cudnnBackendAttributeType_t, capacity: i64, count: *mut i64, values: *mut c_void
        ) -> c_int;
        fn cudnnBackendExecute(
            handle: cudnnHandle_t, plan: cudnnBackendDescriptor_t, pointers: cudnnBackendDescriptor_t
        ) -> c_int;
    }
}

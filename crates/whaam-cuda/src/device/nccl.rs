//! Collectives on NCCL, NVIDIA's library for sums and gathers across GPUs.
//!
//! It is optional: without it, the ranks' data pass through the host and MPI. So its few functions
//! are looked up at run time, with the types that `nccl.h` gives them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use whaam_distributed::Job;
use whaam_ir::{DType, Result, Transfer, bail, error};

use super::libraries::LibraryName;
use super::{DeviceSlice, Gpu, Stream};

/// The packages for CUDA 12 and 13 install the same files. Either brings all that it needs.
const NCCL: LibraryName = LibraryName {
    linux_folder: "nccl/lib",
    linux_file: "libnccl.so.2",
    windows_folder: "nccl/bin",
    windows_file: "nccl.dll",
};

const NCCL_SUCCESS: c_int = 0;
const NCCL_SUM: c_int = 0;
const NCCL_UINT8: c_int = 1;
const NCCL_FLOAT32: c_int = 7;
const NCCL_FLOAT64: c_int = 8;

/// The name under which the ranks of one job find each other.
#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

type Communicator = *mut c_void;

type InitRankFn = unsafe extern "C" fn(
    communicator: *mut Communicator,
    rank_count: c_int,
    id: UniqueId,
    rank: c_int,
) -> c_int;

type ReduceFn = unsafe extern "C" fn(
    source: u64,
    target: u64,
    target_count: usize,
    dtype: c_int,
    operation: c_int,
    communicator: Communicator,
    stream: CUstream,
) -> c_int;

type GatherFn = unsafe extern "C" fn(
    source: u64,
    target: u64,
    source_count: usize,
    dtype: c_int,
    communicator: Communicator,
    stream: CUstream,
) -> c_int;

/// The library's functions, and this rank's link to the others.
pub(super) struct Nccl {
    get_unique_id: unsafe extern "C" fn(id: *mut UniqueId) -> c_int,
    init_rank: InitRankFn,
    all_reduce: ReduceFn,
    reduce_scatter: ReduceFn,
    all_gather: GatherFn,
    get_error_string: unsafe extern "C" fn(status: c_int) -> *const c_char,
    /// Null until it is connected.
    communicator: Communicator,
}

// SAFETY: a communicator belongs to no thread.
unsafe impl Send for Nccl {}
// SAFETY: a rank's collectives take turns, as they must to keep one order on all ranks.
unsafe impl Sync for Nccl {}

static CONNECTED: OnceLock<Nccl> = OnceLock::new();

impl Nccl {
    /// The library, if it is installed.
    pub fn load() -> Option<Self> {
        let library = Box::leak(Box::new(NCCL.open().ok()?));
        // SAFETY: these are the functions' types in nccl.h, and the library is never unloaded.
        unsafe {
            Some(Self {
                get_unique_id: *library.get("ncclGetUniqueId").ok()?,
                init_rank: *library.get("ncclCommInitRank").ok()?,
                all_reduce: *library.get("ncclAllReduce").ok()?,
                reduce_scatter: *library.get("ncclReduceScatter").ok()?,
                all_gather: *library.get("ncclAllGather").ok()?,
                get_error_string: *library.get("ncclGetErrorString").ok()?,
                communicator: null_mut(),
            })
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == NCCL_SUCCESS {
            return Ok(());
        }
        // SAFETY: the library gives a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
        bail!(Unsupported, "NCCL failed: {reason}. Set NCCL_DEBUG=WARN to see why")
    }

    /// Links all ranks of `job`, each of which must call this. Afterwards [`enqueue`] works.
    pub fn connect(mut self, gpu: &Gpu, job: Job) -> Result<()> {
        // The first rank draws an id, and MPI brings it to the others.
        let mut id = UniqueId([0; 128]);
        if job.rank() == 0 {
            // SAFETY: the call writes one id.
            self.check(unsafe { (self.get_unique_id)(&raw mut id) })?;
        }
        let shared_id = job.transfer(Transfer::Broadcast(0), id.0.into());
        id.0.copy_from_slice(&shared_id);

        let rank_count = job.size() as c_int;
        let rank = job.rank() as c_int;
        let mut communicator = null_mut();
        gpu.with_context(|| {
            // SAFETY: the call writes one handle, for the GPU whose context is current.
            self.check(unsafe { (self.init_rank)(&raw mut communicator, rank_count, id, rank) })
        })?;
        self.communicator = communicator;
        CONNECTED.get_or_init(|| self);
        Ok(())
    }

    /// Starts a sum with `reduce`, which is `all_reduce` or `reduce_scatter`.
    fn sum(
        &self,
        reduce: ReduceFn,
        dtype: DType,
        source: DeviceSlice,
        target: DeviceSlice,
        stream: &Stream,
    ) -> Result<()> {
        let count = target.len() / dtype.size();
        let dtype = if dtype == DType::F64 { NCCL_FLOAT64 } else { NCCL_FLOAT32 };
        let source = source.start();
        let target = target.start();
        // SAFETY: no memory of the host is touched, and the op's types give the slices their sizes.
        self.check(unsafe {
            reduce(source, target, count, dtype, NCCL_SUM, self.communicator, stream.raw())
        })
    }

    /// Starts to put the `source` of each rank into `target`, one after another.
    fn gather(&self, source: DeviceSlice, target: DeviceSlice, stream: &Stream) -> Result<()> {
        let count = source.len();
        let source = source.start();
        let target = target.start();
        // SAFETY: no memory of the host is touched, and the op's types give the slices their sizes.
        self.check(unsafe {
            (self.all_gather)(source, target, count, NCCL_UINT8, self.communicator, stream.raw())
        })
    }
}

/// Adds a collective to the work of `stream`. All ranks must make the same calls in the same order.
pub(crate) fn enqueue(
    stream: &Stream,
    transfer: Transfer,
    source: DeviceSlice,
    target: DeviceSlice,
) -> Result<()> {
    let nccl = CONNECTED.get().ok_or_else(|| error!(Internal, "NCCL is not connected"))?;
    stream.gpu().with_context(|| match transfer {
        Transfer::Sum(dtype) => nccl.sum(nccl.all_reduce, dtype, source, target, stream),
        Transfer::SumBlocks(dtype) => nccl.sum(nccl.reduce_scatter, dtype, source, target, stream),
        Transfer::GatherBlocks => nccl.gather(source, target, stream),
        _ => bail!(Internal, "{transfer:?} is no collective"),
    })
}

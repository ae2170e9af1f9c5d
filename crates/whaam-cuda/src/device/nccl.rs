//! Collectives on NCCL, which is optional.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use whaam_distributed::Job;
use whaam_ir::{DType, Result, Transfer, bail, error};

use super::{Extent, Gpu, Stream, libraries};

/// The values of `ncclSum`, `ncclUint8`, `ncclFloat32` and `ncclFloat64`.
const SUM: c_int = 0;
const BYTES: c_int = 1;
const FLOATS: c_int = 7;
const DOUBLES: c_int = 8;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

type Reduce = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, *mut c_void, CUstream) -> c_int;

pub(super) struct Nccl {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut *mut c_void, c_int, UniqueId, c_int) -> c_int,
    all_reduce: Reduce,
    reduce_scatter: Reduce,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, *mut c_void, CUstream) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    communicator: *mut c_void,
}

// SAFETY: a communicator belongs to no thread.
unsafe impl Send for Nccl {}
// SAFETY: the calls of a job's ranks take turns, as they must to keep one order.
unsafe impl Sync for Nccl {}

static CONNECTED: OnceLock<Nccl> = OnceLock::new();

impl Nccl {
    pub fn load() -> Option<Self> {
        let library = libraries::load("nccl", ["libnccl.so.2", "nccl.dll"])?;
        // SAFETY: these are the functions' types in nccl.h, and the library is never unloaded.
        unsafe {
            Some(Self {
                unique_id: *library.get("ncclGetUniqueId").ok()?,
                init_rank: *library.get("ncclCommInitRank").ok()?,
                all_reduce: *library.get("ncclAllReduce").ok()?,
                reduce_scatter: *library.get("ncclReduceScatter").ok()?,
                all_gather: *library.get("ncclAllGather").ok()?,
                error_string: *library.get("ncclGetErrorString").ok()?,
                communicator: null_mut(),
            })
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library gives a static string for any status.
        let why = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        bail!(Unsupported, "NCCL failed: {why}. Set NCCL_DEBUG=WARN to see why")
    }

    /// Joins all ranks of `job`, each of which must call this.
    pub fn connect(mut self, gpu: &Gpu, job: Job) -> Result<()> {
        let mut id = UniqueId([0; 128]);
        if job.rank() == 0 {
            // SAFETY: the call writes one id.
            self.check(unsafe { (self.unique_id)(&raw mut id) })?;
        }
        let shared = job.transfer(Transfer::Broadcast(0), id.0.into());
        id.0.copy_from_slice(&shared);
        let mut communicator = null_mut();
        gpu.within(|| {
            // SAFETY: the call writes one handle, for the GPU whose context is current.
            self.check(unsafe {
                (self.init_rank)(
                    &raw mut communicator,
                    job.size() as c_int,
                    id,
                    job.rank() as c_int,
                )
            })
        })?;
        self.communicator = communicator;
        CONNECTED.get_or_init(|| self);
        Ok(())
    }
}

/// Starts a collective on `stream`. A block is all of `to` in a sum, and all of `from` in a gather.
pub(crate) fn start(stream: &Stream, transfer: Transfer, from: Extent, to: Extent) -> Result<()> {
    let nccl = CONNECTED.get().ok_or_else(|| error!(Internal, "NCCL is not connected"))?;
    let (all, raw) = (nccl.communicator, stream.raw());
    // SAFETY: no memory of the host is touched, and the op's types give the extents their sizes.
    let sum = |reduce: Reduce, dtype: DType| unsafe {
        reduce(
            from.start,
            to.start,
            to.len / dtype.size(),
            if dtype == DType::F64 { DOUBLES } else { FLOATS },
            SUM,
            all,
            raw,
        )
    };
    stream.gpu().within(|| {
        nccl.check(match transfer {
            Transfer::Sum(dtype) => sum(nccl.all_reduce, dtype),
            Transfer::SumBlocks(dtype) => sum(nccl.reduce_scatter, dtype),
            // SAFETY: as above.
            Transfer::GatherBlocks => unsafe {
                (nccl.all_gather)(from.start, to.start, from.len, BYTES, all, raw)
            },
            _ => bail!(Internal, "{transfer:?} is no collective"),
        })
    })
}

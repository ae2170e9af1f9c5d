//! NVIDIA's driver and libraries, behind types that free what they hold and turn statuses into
//! errors. All calls into foreign code are in this folder. This file opens the GPU.

mod blas;
pub(crate) mod cudnn;
mod functions;
mod libraries;
mod memory;
pub(crate) mod nccl;
mod nvrtc;
mod ranks;
mod stream;

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute, CUresult};
use whaam_ir::{Result, bail, ensure};

pub(crate) use self::blas::Blas;
pub use self::libraries::set_package_folders;
pub(crate) use self::memory::{DeviceSlice, Memory, PinnedMemory};
pub(crate) use self::nvrtc::Function;
pub use self::ranks::join;
pub(crate) use self::stream::{CudaGraph, Event, Stream};

/// Calls a function of the driver with a GPU's context current, and checks its status.
macro_rules! call {
    ($gpu:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $gpu.with_context(|| {
            $crate::device::check(stringify!($function), sys::$function($($argument),*))
        })
    };
}
pub(crate) use call;

/// This process's place among the ranks on its host, which decides the GPU that it takes.
static LOCAL_RANK: AtomicUsize = AtomicUsize::new(0);
/// A process may use a GPU before it joins a job, and another one afterwards.
static OPENED_GPUS: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());

/// CUDA 12.0, as the driver counts versions.
const OLDEST_CUDA_VERSION: i32 = 12_000;
const NEEDS_DRIVER: &str = "the device cuda needs NVIDIA's driver, version 525 or later";

/// A GPU with its primary context, which is kept until the process ends.
pub(crate) struct Gpu {
    pub name: String,
    /// The compute capability, as in `sm_80`.
    pub architecture: i32,
    uuid: [u8; 16],
    context: sys::CUcontext,
    /// The value of [`LOCAL_RANK`] that it was opened for.
    local_rank: usize,
    /// The process that opened it. A context does not survive `fork`.
    process_id: u32,
    /// The loaded kernels, by the digest of their source.
    functions: Mutex<HashMap<u128, Function>>,
    /// Once it has been asked for, cuDNN or why that cannot be used.
    cudnn: OnceLock<Result<Mutex<cudnn::Cudnn>, String>>,
}

// SAFETY: any number of threads may use a context at once.
unsafe impl Sync for Gpu {}

/// Locks `mutex`, also if a thread has panicked while it held the lock.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns the `status` that the driver's `function` returned into a result.
pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        bail!(Memory, "{function}: the GPU is out of memory; stop other programs that use it");
    }
    let reason = describe(status).to_string_lossy();
    if function == "cuInit" {
        bail!(
            Unsupported,
            "NVIDIA's driver cannot start: {reason}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or \
             use the device cpu"
        );
    }
    bail!(Unsupported, "NVIDIA's driver failed in {function}: {reason}")
}

fn describe(status: CUresult) -> &'static CStr {
    let mut text = null();
    // SAFETY: the driver gives a static string, or null for a status that it does not know.
    unsafe {
        sys::cuGetErrorString(status, &raw mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    }
}

/// The newest CUDA that the driver supports, such as 12040 for 12.4.
fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the driver is installed, and the call writes one integer.
    check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&raw mut version) })?;
    Ok(version)
}

/// A version as cuBLASLt and cuDNN count them, such as 120901, in the form 12.9.1.
fn dotted(version: usize) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}

/// The version of each of NVIDIA's libraries that this process uses, by name. For the driver, that is
/// the newest CUDA that it supports.
pub fn library_versions() -> Result<BTreeMap<String, String>> {
    let gpu = Gpu::get()?;
    let driver = driver_version()?;
    // SAFETY: the library was loaded when the GPU was opened.
    let cublaslt = unsafe { functions::cublaslt::cublasLtGetVersion() };
    Ok(BTreeMap::from([
        ("CUDA driver".into(), format!("{}.{}", driver / 1000, driver % 1000 / 10)),
        ("NVRTC".into(), nvrtc::version()),
        ("cuBLASLt".into(), dotted(cublaslt)),
        ("cuDNN".into(), cudnn::version(gpu).unwrap_or_else(|why| format!("not used ({why})"))),
    ]))
}

/// Starts the driver, and returns the number of visible GPUs.
fn start_driver() -> Result<usize> {
    // SAFETY: this loads NVIDIA's driver as the user installed it, whose initialisers need nothing.
    let is_installed = unsafe { sys::is_culib_present() };
    ensure!(
        is_installed,
        Unsupported,
        "{NEEDS_DRIVER}, and none was found. Install it, or use the device cpu"
    );
    ensure!(
        driver_version()? >= OLDEST_CUDA_VERSION,
        Unsupported,
        "{NEEDS_DRIVER}, and this one is older. Update it, or use the device cpu"
    );

    let mut gpu_count = 0;
    // SAFETY: the driver is installed, and the second call writes one integer.
    unsafe {
        check("cuInit", sys::cuInit(0))?;
        check("cuDeviceGetCount", sys::cuDeviceGetCount(&raw mut gpu_count))?;
    }
    ensure!(
        gpu_count > 0,
        Unsupported,
        "NVIDIA's driver finds no GPU. Check CUDA_VISIBLE_DEVICES, or use the device cpu"
    );
    Ok(gpu_count as usize)
}

fn attribute(device: CUdevice, name: CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the driver has started, and the call writes one integer.
    let status = unsafe { sys::cuDeviceGetAttribute(&raw mut value, name, device) };
    check("cuDeviceGetAttribute", status)?;
    Ok(value)
}

impl Gpu {
    /// This process's GPU, which the first call opens.
    pub fn get() -> Result<&'static Self> {
        let local_rank = LOCAL_RANK.load(Ordering::Relaxed);
        let mut opened = lock(&OPENED_GPUS);
        if let Some(gpu) = opened.iter().find(|gpu| gpu.local_rank == local_rank) {
            return Ok(gpu);
        }
        let gpu_count = start_driver()?;
        let gpu = Box::leak(Box::new(Self::open(local_rank, gpu_count)?));
        opened.push(gpu);
        Ok(gpu)
    }

    fn open(local_rank: usize, gpu_count: usize) -> Result<Self> {
        // Where a host has more ranks than GPUs, they share.
        let ordinal = (local_rank % gpu_count) as i32;
        let mut device = 0;
        // The last byte stays 0, and so ends a name that is too long.
        let mut name = [0_u8; 256];
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the driver has started, and each call gets room for its result.
        unsafe {
            check("cuDeviceGet", sys::cuDeviceGet(&raw mut device, ordinal))?;
            check("cuDeviceGetName", sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            check("cuDeviceGetUuid", sys::cuDeviceGetUuid_v2(&raw mut uuid, device))?;
        }
        let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let architecture = 10 * major + minor;
        libraries::load_toolkit(driver_version()? / 1000, architecture)?;

        let mut context = null_mut();
        // SAFETY: the call writes one handle.
        let status = unsafe { sys::cuDevicePrimaryCtxRetain(&raw mut context, device) };
        check("cuDevicePrimaryCtxRetain", status)?;

        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            architecture,
            // C's `char` is signed on some platforms only.
            uuid: uuid.bytes.map(|byte| byte.to_ne_bytes()[0]),
            context,
            local_rank,
            process_id: std::process::id(),
            functions: Mutex::default(),
            cudnn: OnceLock::new(),
        })
    }

    /// Makes the GPU's context current for `work`. Afterwards the thread has the context that it had
    /// before, which another library in the process may rely on.
    pub fn with_context<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.push_context()?;
        let result = work();
        let mut popped = null_mut();
        // SAFETY: this takes off the thread's stack what was put there above.
        unsafe { sys::cuCtxPopCurrent_v2(&raw mut popped) };
        result
    }

    fn push_context(&self) -> Result<()> {
        ensure!(
            self.process_id == std::process::id(),
            Unsupported,
            "a process cannot use the GPU once it has been forked from one that did; start it with \
             `spawn`"
        );
        // SAFETY: the context is never released.
        check("cuCtxPushCurrent", unsafe { sys::cuCtxPushCurrent_v2(self.context) })
    }
}

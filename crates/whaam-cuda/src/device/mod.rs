//! The driver and NVIDIA's libraries, behind safe types.

mod blas;
mod compiler;
mod libraries;
mod memory;
pub(crate) mod nccl;
mod ranks;
mod stream;

use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use whaam_ir::{Result, bail, ensure};

pub(crate) use self::blas::Blas;
pub(crate) use self::compiler::Function;
pub use self::libraries::set_package_folders;
pub(crate) use self::memory::{Extent, Memory, Pinned};
pub use self::ranks::join;
pub(crate) use self::stream::{Event, Graph, Stream};

/// Calls a function of the driver in a GPU's context.
macro_rules! call {
    ($gpu:expr, $function:ident($($argument:expr),*)) => {
        $gpu.within(|| $crate::device::check(stringify!($function), sys::$function($($argument),*)))
    };
}
pub(crate) use call;

/// Which of the visible GPUs this process takes, counted round and round.
static CHOICE: AtomicUsize = AtomicUsize::new(0);
static OPENED: Mutex<Vec<(usize, &Gpu)>> = Mutex::new(Vec::new());

const NO_DRIVER: &str = "the device cuda needs NVIDIA's driver, version 525 or later";

/// A GPU with its primary context, which is kept until the process ends.
pub(crate) struct Gpu {
    pub name: String,
    /// The compute capability, as in `sm_80`.
    pub architecture: i32,
    uuid: [u8; 16],
    context: sys::CUcontext,
    process: u32,
    /// The loaded kernels, by the digest of their source.
    functions: Mutex<HashMap<u128, Function>>,
}

// SAFETY: any number of threads may use a context at once.
unsafe impl Sync for Gpu {}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver gives a static string, or null for a status that it does not know.
    let why = unsafe {
        sys::cuGetErrorString(status, &raw mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
    };
    match (status, function) {
        (CUresult::CUDA_ERROR_OUT_OF_MEMORY, _) => {
            bail!(Memory, "{function}: the GPU is out of memory; stop other programs that use it")
        }
        (_, "cuInit") => bail!(
            Unsupported,
            "NVIDIA's driver cannot start: {why}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device cpu"
        ),
        _ => bail!(Unsupported, "NVIDIA's driver failed in {function}: {why}"),
    }
}

/// Starts the driver, and returns the number of visible GPUs.
fn start_driver() -> Result<usize> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: the driver is loaded before any call, and writes one integer for each.
    unsafe {
        ensure!(
            sys::is_culib_present(),
            Unsupported,
            "{NO_DRIVER}, and none was found. Install it, or use the device cpu"
        );
        check("cuDriverGetVersion", sys::cuDriverGetVersion(&raw mut version))?;
        ensure!(
            version >= 12_000,
            Unsupported,
            "{NO_DRIVER}, and this one is older. Update it, or use the device cpu"
        );
        check("cuInit", sys::cuInit(0))?;
        check("cuDeviceGetCount", sys::cuDeviceGetCount(&raw mut count))?;
    }
    ensure!(
        count > 0,
        Unsupported,
        "NVIDIA's driver finds no GPU. Check CUDA_VISIBLE_DEVICES, or use the device cpu"
    );
    Ok(count as usize)
}

impl Gpu {
    /// This process's GPU.
    pub fn get() -> Result<&'static Self> {
        let (choice, mut opened) = (CHOICE.load(Ordering::Relaxed), lock(&OPENED));
        if let Some(&(_, gpu)) = opened.iter().find(|own| own.0 == choice) {
            return Ok(gpu);
        }
        let ordinal = choice % start_driver()?;
        libraries::load_required()?;
        let gpu = Box::leak(Box::new(Self::open(ordinal)?));
        opened.push((choice, gpu));
        Ok(gpu)
    }

    fn open(ordinal: usize) -> Result<Self> {
        use CUdevice_attribute::*;
        let (mut device, mut context, [mut major, mut minor]) = (0, null_mut(), [0; 2]);
        let (mut name, mut uuid) = ([0_u8; 256], sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the driver has started, and each call gets room for its result.
        unsafe {
            check("cuDeviceGet", sys::cuDeviceGet(&raw mut device, ordinal as i32))?;
            check("cuDeviceGetName", sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            check("cuDeviceGetUuid", sys::cuDeviceGetUuid_v2(&raw mut uuid, device))?;
            for (value, attribute) in [
                (&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                check("cuDeviceGetAttribute", sys::cuDeviceGetAttribute(value, attribute, device))?;
            }
            check(
                "cuDevicePrimaryCtxRetain",
                sys::cuDevicePrimaryCtxRetain(&raw mut context, device),
            )?;
        }
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            architecture: 10 * major + minor,
            uuid: uuid.bytes.map(|byte| byte.to_ne_bytes()[0]),
            context,
            process: std::process::id(),
            functions: Mutex::default(),
        })
    }

    /// Makes the context current for `work`, and then leaves the thread as other libraries had it.
    pub fn within<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        ensure!(
            self.process == std::process::id(),
            Unsupported,
            "a process cannot use the GPU once it has been forked from one that did; start it with `spawn`"
        );
        // SAFETY: the context is never released.
        check("cuCtxPushCurrent", unsafe { sys::cuCtxPushCurrent_v2(self.context) })?;
        let (result, mut popped) = (work(), null_mut());
        // SAFETY: this takes off the stack what was put there above.
        unsafe { sys::cuCtxPopCurrent_v2(&raw mut popped) };
        result
    }
}

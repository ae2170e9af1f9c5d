//! Convolutions through the graph API of cuDNN 9. The library is optional, and is loaded when the
//! first convolution is planned.

mod choice;
mod descriptor;
mod operations;

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR;
use whaam_compile::bind::View;
use whaam_ir::{Result, error};

pub(crate) use self::choice::Algorithm;
use self::descriptor::{Descriptor, DevicePointer, check};
use self::operations::TensorId;
use super::functions::cudnn as sys;
use super::libraries::{self, LibraryName};
use super::{Gpu, Stream, dotted, lock};
use crate::plan::{Address, Convolution, Problem};

/// The packages for CUDA 12 and 13 install the same files.
const CUDNN: LibraryName = LibraryName {
    linux_folder: "cudnn/lib",
    linux_file: "libcudnn.so.9",
    windows_folder: "cudnn/bin",
    windows_file: "cudnn64_9.dll",
};
/// The parts that it loads by name. Windows would not look for them in its folder.
const WINDOWS_PARTS: [&str; 4] = [
    "cudnn_graph64_9.dll",
    "cudnn_engines_precompiled64_9.dll",
    "cudnn_engines_runtime_compiled64_9.dll",
    "cudnn_heuristic64_9.dll",
];

/// cuDNN on one GPU. It is kept until the process ends.
pub(super) struct Cudnn {
    /// It serves one thread at a time.
    handle: sys::cudnnHandle_t,
    /// The answer for each problem so far. A CUDA graph may need its algorithms while it runs, which
    /// can be after its plan has gone, so they are never destroyed.
    algorithms: HashMap<Problem, Option<&'static Algorithm>>,
}

// SAFETY: a handle belongs to no thread.
unsafe impl Send for Cudnn {}

/// Loads the library once. Returns its version, or why it cannot be used.
fn load() -> Result<String, String> {
    static LOADED: OnceLock<Result<String, String>> = OnceLock::new();
    let outcome = LOADED.get_or_init(|| {
        if cfg!(windows) {
            for windows_file in WINDOWS_PARTS {
                std::mem::forget(LibraryName { windows_file, ..CUDNN }.open()?);
            }
        }
        sys::Functions::find(CUDNN.open()?)?.install();
        // SAFETY: the library has been loaded, and neither call needs a GPU.
        let [version, cuda] = unsafe { [sys::cudnnGetVersion(), sys::cudnnGetCudartVersion()] };
        let built_for = (cuda / 1000) as i32;
        let in_use = libraries::toolkit().major;
        if built_for != in_use {
            return Err(format!("{} is for CUDA {built_for}, not {in_use}", dotted(version)));
        }
        Ok(dotted(version))
    });
    outcome.clone()
}

/// The library on `gpu`, or why it cannot be used there.
fn open(gpu: &Gpu) -> Result<&Mutex<Cudnn>, &String> {
    let opened = gpu.cudnn.get_or_init(|| {
        load()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle, for the device of the current context.
        let create = || check(unsafe { sys::cudnnCreate(&raw mut handle) });
        gpu.with_context(create).map_err(|error| error.to_string())?;
        Ok(Mutex::new(Cudnn { handle, algorithms: HashMap::new() }))
    });
    opened.as_ref()
}

/// cuDNN's version, or why convolutions on `gpu` go without it.
pub(super) fn version(gpu: &Gpu) -> Result<String, String> {
    open(gpu)?;
    load()
}

/// The algorithm for `problem` on this process's GPU, if cuDNN is installed and has one.
pub(crate) fn algorithm(problem: &Problem) -> Result<Option<&'static Algorithm>> {
    let gpu = Gpu::get()?;
    let Ok(cudnn) = open(gpu) else { return Ok(None) };
    let mut cudnn = lock(cudnn);
    if let Some(&known) = cudnn.algorithms.get(problem) {
        return Ok(known);
    }
    let chosen = gpu.with_context(|| choice::choose(cudnn.handle, problem))?;
    let chosen = chosen.map(|algorithm| &*Box::leak(Box::new(algorithm)));
    cudnn.algorithms.insert(problem.clone(), chosen);
    Ok(chosen)
}

/// Adds `convolution` to the work of `stream`. `resolve` gives the device's address for each tensor.
///
/// # Safety
/// The tensors must lie within live allocations whenever that work runs.
pub(crate) unsafe fn enqueue(
    stream: &Stream,
    convolution: &Convolution,
    resolve: &dyn Fn(Address) -> u64,
) -> Result<()> {
    let pointers = pointers(convolution, resolve)?;
    let algorithm = &convolution.algorithm.descriptor;
    let gpu = stream.gpu();
    let cudnn = lock(open(gpu).map_err(|reason| error!(Unsupported, "cuDNN: {reason}"))?);
    // SAFETY: the descriptors outlive the calls, and the caller vouches for the memory.
    let outcome = gpu.with_context(|| unsafe {
        check(sys::cudnnSetStream(cudnn.handle, stream.raw().cast()))?;
        let executed =
            check(sys::cudnnBackendExecute(cudnn.handle, algorithm.raw(), pointers.raw()));
        // The handle outlives the stream.
        executed.and(check(sys::cudnnSetStream(cudnn.handle, null_mut())))
    });
    outcome.map_err(|error| error.within("with the pass 'cudnn' on"))
}

/// What cuDNN calls a variant pack: the address of each tensor, and of the workspace.
fn pointers(convolution: &Convolution, resolve: &dyn Fn(Address) -> u64) -> Result<Descriptor> {
    let pointer_to = |view: &View| DevicePointer(resolve(Address::of(view)));
    let mut ids = Vec::new();
    let mut pointers = Vec::new();
    for (id, view) in [
        (TensorId::X, Some(&convolution.x)),
        (TensorId::Weight, Some(&convolution.weight)),
        (TensorId::Y, Some(&convolution.y)),
        (TensorId::Residual, convolution.residual.as_ref()),
        (TensorId::Bias, convolution.bias.as_ref()),
    ] {
        if let Some(view) = view {
            ids.push(id as i64);
            pointers.push(pointer_to(view));
        }
    }
    let workspace = convolution.workspace.as_ref().map_or(DevicePointer(0), pointer_to);
    Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
        .with(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
        .with(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &pointers)?
        .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &[workspace])?
        .finalized()
}

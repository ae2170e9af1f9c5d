//! Finds NVIDIA's libraries: first in its Python packages, which `pip install 'whaam[cuda]'` brings,
//! and then wherever the system's loader looks.

use std::path::PathBuf;
use std::sync::Mutex;

use libloading::Library;
use whaam_ir::{Result, ensure};

use super::lock;

/// What one of NVIDIA's libraries is called.
pub(super) struct LibraryName {
    /// Its folder under `site-packages/nvidia`.
    package: &'static str,
    linux_file: &'static str,
    windows_file: &'static str,
}

const NVRTC: LibraryName = LibraryName {
    package: "cuda_nvrtc",
    linux_file: "libnvrtc.so.12",
    windows_file: "nvrtc64_120_0.dll",
};
const CUBLAS_LT: LibraryName = LibraryName {
    package: "cublas",
    linux_file: "libcublasLt.so.12",
    windows_file: "cublasLt64_12.dll",
};
pub(super) const NCCL: LibraryName =
    LibraryName { package: "nccl", linux_file: "libnccl.so.2", windows_file: "nccl.dll" };

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names the folders in which Python looks for packages.
pub fn set_package_folders(folders: Vec<PathBuf>) {
    *lock(&PACKAGE_FOLDERS) = folders;
}

/// The paths at which to try a library, in order.
fn candidate_paths(name: &LibraryName) -> Vec<PathBuf> {
    let subfolder = if cfg!(windows) { "bin" } else { "lib" };
    let file = if cfg!(windows) { name.windows_file } else { name.linux_file };
    let mut paths = Vec::new();
    for root in lock(&PACKAGE_FOLDERS).iter() {
        // The current folder may be on Python's path, and is no place to load code from.
        if root.is_absolute() {
            paths.push(root.join("nvidia").join(name.package).join(subfolder).join(file));
        }
    }
    // A bare name leaves the search to the system's loader.
    paths.push(file.into());
    paths
}

/// Loads a library until the process ends.
pub(super) fn load(name: &LibraryName) -> Option<&'static Library> {
    for path in candidate_paths(name) {
        // SAFETY: these are NVIDIA's libraries as the user installed them, whose initialisers need
        // nothing.
        if let Ok(library) = unsafe { Library::new(path) } {
            return Some(Box::leak(Box::new(library)));
        }
    }
    None
}

/// Fails unless the calls of NVRTC and cuBLASLt will find their libraries.
pub(super) fn load_required() -> Result<()> {
    // cudarc asks the loader by bare name, which also finds a library that is loaded already.
    load(&NVRTC);
    load(&CUBLAS_LT);

    let mut missing = Vec::new();
    // SAFETY: as in `load`.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        missing.push("NVRTC");
    }
    // SAFETY: as in `load`.
    if !unsafe { cudarc::cublaslt::sys::is_culib_present() } {
        missing.push("cuBLASLt");
    }
    ensure!(
        missing.is_empty(),
        Unsupported,
        "the device cuda cannot find NVIDIA's {}. Run `pip install 'whaam[cuda]'`, or put the \
         libraries of CUDA 12 on the loader's path",
        missing.join(" and ")
    );
    Ok(())
}

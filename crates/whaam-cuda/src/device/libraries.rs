//! Finds NVIDIA's libraries: in its Python packages, or else wherever the system's loader looks.

use std::path::PathBuf;
use std::sync::Mutex;

use libloading::Library;
use whaam_ir::{Result, ensure};

use super::lock;

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names the folders in which Python looks for packages.
pub fn set_package_folders(folders: Vec<PathBuf>) {
    *lock(&PACKAGE_FOLDERS) = folders;
}

/// Loads a library for good, so that the loader finds it again by its bare name.
pub(super) fn load(package: &str, [linux, windows]: [&str; 2]) -> Option<&'static Library> {
    let (folder, file) = if cfg!(windows) { ("bin", windows) } else { ("lib", linux) };
    let roots = lock(&PACKAGE_FOLDERS).clone();
    // The current folder may be on Python's path, and is no place to load code from.
    let in_packages = roots
        .iter()
        .filter(|root| root.is_absolute())
        .map(|root| root.join("nvidia").join(package).join(folder).join(file));
    // SAFETY: these are NVIDIA's libraries as the user installed them, whose initialisers need nothing.
    let library =
        in_packages.chain([file.into()]).find_map(|path| unsafe { Library::new(path) }.ok())?;
    Some(Box::leak(Box::new(library)))
}

/// Fails unless the calls of NVRTC and cuBLASLt will find their libraries.
pub(super) fn load_required() -> Result<()> {
    load("cuda_nvrtc", ["libnvrtc.so.12", "nvrtc64_120_0.dll"]);
    load("cublas", ["libcublasLt.so.12", "cublasLt64_12.dll"]);
    // SAFETY: as in `load`.
    let found = unsafe {
        [
            ("NVRTC", cudarc::nvrtc::sys::is_culib_present()),
            ("cuBLASLt", cudarc::cublaslt::sys::is_culib_present()),
        ]
    };
    let missing = Vec::from_iter(found.iter().filter(|own| !own.1).map(|own| own.0));
    ensure!(
        missing.is_empty(),
        Unsupported,
        "the device cuda cannot find NVIDIA's {}. Run `pip install 'whaam[cuda]'`, or put the libraries of CUDA 12 on the loader's path",
        missing.join(" and ")
    );
    Ok(())
}

//! Finds NVIDIA's libraries: first in its Python packages, which the extras `cuda` and `cuda13` bring,
//! and then wherever the system's loader looks. All come from one major version of CUDA.

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use libloading::Library;
use whaam_ir::{Result, bail};

use super::functions::{cublaslt, nvrtc};
use super::lock;

/// Where one of NVIDIA's libraries is. Folders are under `site-packages/nvidia`, and files have their
/// version in their name, so that the loader cannot offer another.
pub(super) struct LibraryName {
    pub linux_folder: &'static str,
    pub linux_file: &'static str,
    pub windows_folder: &'static str,
    pub windows_file: &'static str,
}

/// A major version of CUDA.
pub(super) struct Toolkit {
    pub major: i32,
    /// The lowest compute capability that its NVRTC compiles for.
    oldest_architecture: i32,
    /// The extra of whaam's Python package that installs it.
    extra: &'static str,
    pub nvrtc_package: &'static str,
    nvrtc: LibraryName,
    cublaslt: LibraryName,
}

/// From the newest to the oldest.
const TOOLKITS: &[Toolkit] = &[
    Toolkit {
        major: 13,
        oldest_architecture: 75,
        extra: "cuda13",
        nvrtc_package: "nvidia-cuda-nvrtc",
        nvrtc: LibraryName {
            linux_folder: "cu13/lib",
            linux_file: "libnvrtc.so.13",
            windows_folder: "cu13/bin/x86_64",
            windows_file: "nvrtc64_130_0.dll",
        },
        cublaslt: LibraryName {
            linux_folder: "cu13/lib",
            linux_file: "libcublasLt.so.13",
            windows_folder: "cu13/bin/x86_64",
            windows_file: "cublasLt64_13.dll",
        },
    },
    Toolkit {
        major: 12,
        oldest_architecture: 50,
        extra: "cuda",
        nvrtc_package: "nvidia-cuda-nvrtc-cu12",
        nvrtc: LibraryName {
            linux_folder: "cuda_nvrtc/lib",
            linux_file: "libnvrtc.so.12",
            windows_folder: "cuda_nvrtc/bin",
            windows_file: "nvrtc64_120_0.dll",
        },
        cublaslt: LibraryName {
            linux_folder: "cublas/lib",
            linux_file: "libcublasLt.so.12",
            windows_folder: "cublas/bin",
            windows_file: "cublasLt64_12.dll",
        },
    },
];

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
static LOADED_TOOLKIT: OnceLock<&Toolkit> = OnceLock::new();

/// Names the folders in which Python looks for packages.
pub fn set_package_folders(folders: Vec<PathBuf>) {
    *lock(&PACKAGE_FOLDERS) = folders;
}

impl LibraryName {
    fn file(&self) -> &'static str {
        if cfg!(windows) { self.windows_file } else { self.linux_file }
    }

    /// Its path in the first of Python's folders that has it.
    fn packaged_path(&self) -> Option<PathBuf> {
        let folder = if cfg!(windows) { self.windows_folder } else { self.linux_folder };
        for root in lock(&PACKAGE_FOLDERS).iter() {
            let path = root.join("nvidia").join(folder).join(self.file());
            // The current folder may be on Python's path, and is no place to load code from.
            if root.is_absolute() && path.is_file() {
                return Some(path);
            }
        }
        None
    }

    /// Loads the packaged library, or if there is none, the one that the system's loader finds.
    pub fn open(&self) -> Result<Library, String> {
        let path = self.packaged_path().unwrap_or_else(|| self.file().into());
        // SAFETY: these are NVIDIA's libraries as the user installed them, whose initialisers need
        // nothing.
        unsafe { Library::new(&path) }.map_err(|error| match std::error::Error::source(&error) {
            Some(cause) => cause.to_string(),
            None => error.to_string(),
        })
    }
}

impl Toolkit {
    fn is_packaged(&self) -> bool {
        self.nvrtc.packaged_path().is_some() && self.cublaslt.packaged_path().is_some()
    }

    /// Makes its libraries the ones that are called, or says why one of them cannot be used.
    fn load(&self) -> Result<(), String> {
        let compiler = self.nvrtc.open().and_then(nvrtc::Functions::find);
        let matmuls = self.cublaslt.open().and_then(cublaslt::Functions::find);
        let compiler = compiler.map_err(|reason| format!("NVRTC ({reason})"));
        let matmuls = matmuls.map_err(|reason| format!("cuBLASLt ({reason})"));
        match (compiler, matmuls) {
            (Ok(compiler), Ok(matmuls)) => {
                compiler.install();
                matmuls.install();
                Ok(())
            }
            (Err(first), Err(second)) => Err(format!("{first} and {second}")),
            (Err(missing), Ok(_)) | (Ok(_), Err(missing)) => Err(missing),
        }
    }
}

/// The toolkit that [`load_toolkit`] has chosen.
pub(super) fn toolkit() -> &'static Toolkit {
    LOADED_TOOLKIT.get().expect("it is loaded when the GPU is opened")
}

/// Loads NVRTC and cuBLASLt of the newest CUDA that is installed and that both the driver and the GPU
/// support, unless that has been done. Python's packages go before the system's libraries.
pub(super) fn load_toolkit(driver_major: i32, architecture: i32) -> Result<()> {
    if LOADED_TOOLKIT.get().is_some() {
        return Ok(());
    }
    let (mut supported, unsupported): (Vec<_>, Vec<_>) = TOOLKITS.iter().partition(|toolkit| {
        toolkit.major <= driver_major && toolkit.oldest_architecture <= architecture
    });
    let Some(&newest) = supported.first() else {
        bail!(Unsupported, "this GPU is too old for CUDA 12; use the device cpu");
    };
    supported.sort_by_key(|toolkit| !toolkit.is_packaged());

    let mut reasons = Vec::new();
    for toolkit in supported {
        match toolkit.load() {
            Ok(()) => {
                LOADED_TOOLKIT.get_or_init(|| toolkit);
                return Ok(());
            }
            Err(missing) => {
                reasons.push(format!("It cannot load CUDA {}'s {missing}", toolkit.major))
            }
        }
    }
    for toolkit in unsupported.iter().filter(|toolkit| toolkit.is_packaged()) {
        let part = if toolkit.major > driver_major { "driver" } else { "GPU" };
        reasons
            .push(format!("CUDA {} is installed, but the {part} is too old for it", toolkit.major));
    }
    bail!(
        Unsupported,
        "the device cuda needs NVIDIA's NVRTC and cuBLASLt. Run `pip install 'whaam[{}]'`, or put \
         the libraries of CUDA {} on the loader's path. {}",
        newest.extra,
        newest.major,
        reasons.join(". ")
    )
}

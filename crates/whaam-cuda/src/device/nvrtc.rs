//! Turns CUDA source into loaded kernels, with NVRTC, NVIDIA's run-time compiler.
//!
//! A model has dozens of kernels and each is slow to compile, so there are two caches. A process
//! loads each source once, and the binaries are kept on disk for later processes.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use cudarc::driver::sys;
use etcetera::BaseStrategy;
use whaam_ir::{Result, bail, error};
use xxhash_rust::xxh3::xxh3_128;

use super::functions::nvrtc::{self, nvrtcProgram, nvrtcResult};
use super::{Gpu, call, libraries, lock};

/// A loaded kernel. Its module stays until the process ends.
#[derive(Clone, Copy)]
pub(crate) struct Function(sys::CUfunction);

// SAFETY: any thread may launch a kernel.
unsafe impl Send for Function {}

impl Function {
    pub(super) fn raw(self) -> sys::CUfunction {
        self.0
    }

    /// The kernel of each source, and `None` for each `None`.
    pub fn load_all(
        gpu: &Gpu,
        sources: impl Iterator<Item = Option<String>>,
    ) -> Result<Vec<Option<Self>>> {
        let mut loaded = lock(&gpu.functions);
        let mut digests = Vec::new();
        let mut missing = HashMap::new();
        for source in sources {
            let Some(source) = source else {
                digests.push(None);
                continue;
            };
            let digest = xxh3_128(source.as_bytes());
            digests.push(Some(digest));
            if !loaded.contains_key(&digest) {
                missing.insert(digest, source);
            }
        }

        for (digest, binary) in compile_in_parallel(gpu.architecture, missing) {
            loaded.insert(digest, Self::load(gpu, &binary?)?);
        }
        Ok(digests.iter().map(|digest| digest.map(|digest| loaded[&digest])).collect())
    }

    fn load(gpu: &Gpu, binary: &[u8]) -> Result<Self> {
        let mut module = null_mut();
        let mut function = null_mut();
        // SAFETY: the image is whole, as NVRTC gave it, and each call writes one handle.
        unsafe {
            call!(gpu, cuModuleLoadData(&raw mut module, binary.as_ptr().cast()))?;
            call!(gpu, cuModuleGetFunction(&raw mut function, module, c"whaam".as_ptr()))?;
        }
        Ok(Self(function))
    }
}

/// Gets the binary of each source on all cores. Both maps are keyed by the source's digest.
fn compile_in_parallel(
    architecture: i32,
    sources: HashMap<u128, String>,
) -> HashMap<u128, Result<Vec<u8>>> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let thread_count = cores.min(sources.len());
    let queue = Mutex::new(sources.into_iter());
    let binaries = Mutex::new(HashMap::new());

    // As a closure, this releases the lock before the source is compiled.
    let next_source = || lock(&queue).next();
    let compile_until_done = || {
        while let Some((digest, source)) = next_source() {
            let binary = cached_binary(architecture, &source);
            lock(&binaries).insert(digest, binary);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..thread_count {
            scope.spawn(compile_until_done);
        }
    });
    std::mem::take(&mut lock(&binaries))
}

/// The binary of `source` from the cache on disk, or else newly compiled and stored there.
fn cached_binary(architecture: i32, source: &str) -> Result<Vec<u8>> {
    let target = format!("--gpu-architecture=sm_{architecture}");
    // With fused multiply-adds, `x * scale - max(x * scale)` would not be 0 for the largest x.
    let options = [&target, "--std=c++17", "--fmad=false"];
    let Some(folder) = cache_folder() else { return compile(source, &options) };

    let name = cache_entry_name(source, &options);
    if let Some(binary) = read_cache_entry(&folder.join(&name)) {
        return Ok(binary);
    }
    let binary = compile(source, &options)?;
    // Where nothing can be written, the next process compiles again.
    let _ = write_cache_entry(&folder, &name, &binary);
    Ok(binary)
}

fn cache_folder() -> Option<PathBuf> {
    let root = match std::env::var_os("WHAAM_CACHE").filter(|chosen| !chosen.is_empty()) {
        Some(chosen) => PathBuf::from(chosen),
        None => etcetera::choose_base_strategy().ok()?.cache_dir().join("whaam"),
    };
    Some(root.join("kernels"))
}

/// NVRTC's version, such as 12.9.
pub(super) fn version() -> String {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the library was found when the GPU was opened, and the call writes two integers.
    unsafe { nvrtc::nvrtcVersion(&raw mut major, &raw mut minor) };
    format!("{major}.{minor}")
}

/// A digest of all that decides the binary.
fn cache_entry_name(source: &str, options: &[&str]) -> String {
    let key = format!("{} {options:?} {source}", version());
    format!("{:032x}", xxh3_128(key.as_bytes()))
}

/// An entry is a checksum followed by the binary. A damaged one counts as missing.
fn read_cache_entry(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (checksum, binary) = bytes.split_first_chunk()?;
    if u128::from_le_bytes(*checksum) != xxh3_128(binary) {
        return None;
    }
    Some(binary.to_vec())
}

fn write_cache_entry(folder: &Path, name: &str, binary: &[u8]) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    // The file gets its name only once it is whole, since other processes may be reading the cache.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&xxh3_128(binary).to_le_bytes())?;
    file.write_all(binary)?;
    file.persist(folder.join(name))?;
    Ok(())
}

/// Compiles `source` to a binary for the GPU. The first of the `options` names the architecture.
fn compile(source: &str, options: &[&str]) -> Result<Vec<u8>> {
    let program = Program::new(source);
    match program.compile(options) {
        nvrtcResult::NVRTC_SUCCESS => program.read(nvrtc::nvrtcGetCUBINSize, nvrtc::nvrtcGetCUBIN),
        // The only option that NVRTC might not know is the architecture of a newer GPU.
        nvrtcResult::NVRTC_ERROR_INVALID_OPTION => bail!(
            Unsupported,
            "this NVRTC cannot compile for the GPU ({}). Run `pip install --upgrade {}`",
            options[0],
            libraries::toolkit().nvrtc_package
        ),
        status => {
            let log = program.read(nvrtc::nvrtcGetProgramLogSize, nvrtc::nvrtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log);
            bail!(Internal, "NVRTC refused a kernel ({status:?}): {}", log.trim_end_matches('\0'))
        }
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("generated text has no NUL")
}

/// NVRTC's object for one source. It is null if creating it failed, and every call then refuses it.
struct Program(nvrtcProgram);

impl Program {
    fn new(source: &str) -> Self {
        let source = c_string(source);
        let name = c"kernel.cu";
        let mut raw = null_mut();
        // SAFETY: both strings end in NUL and are copied by the call. There are no headers.
        unsafe {
            nvrtc::nvrtcCreateProgram(
                &raw mut raw,
                source.as_ptr(),
                name.as_ptr(),
                0,
                null(),
                null(),
            )
        };
        Self(raw)
    }

    fn compile(&self, options: &[&str]) -> nvrtcResult {
        let options: Vec<_> = options.iter().map(|option| c_string(option)).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the options end in NUL and outlive the call.
        unsafe { nvrtc::nvrtcCompileProgram(self.0, pointers.len() as i32, pointers.as_ptr()) }
    }

    /// Reads the binary or the log, with NVRTC's pair of functions for it.
    fn read(
        &self,
        get_size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get_bytes: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let failure = |reason| error!(Internal, "NVRTC failed: {reason:?}");
        let mut len = 0;
        // SAFETY: the call writes one size.
        unsafe { get_size(self.0, &raw mut len) }.result().map_err(failure)?;
        let mut bytes = vec![0_u8; len];
        // SAFETY: the call gets the room that the first one asked for.
        unsafe { get_bytes(self.0, bytes.as_mut_ptr().cast()) }.result().map_err(failure)?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, or null, which the call refuses.
        unsafe { nvrtc::nvrtcDestroyProgram(&raw mut self.0) };
    }
}

//! Compiles kernels with NVRTC, once for each machine.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use cudarc::driver::sys;
use cudarc::nvrtc::sys::{self as nvrtc, nvrtcProgram, nvrtcResult};
use etcetera::BaseStrategy;
use whaam_ir::{Result, bail, error};
use xxhash_rust::xxh3::xxh3_128;

use super::{Gpu, call, lock};

/// A loaded kernel. Its module stays until the process ends.
#[derive(Clone, Copy)]
pub(crate) struct Function(sys::CUfunction);

// SAFETY: any thread may launch a kernel.
unsafe impl Send for Function {}

impl Function {
    pub(super) fn raw(self) -> sys::CUfunction {
        self.0
    }

    /// The kernel of each source. New ones are compiled on all cores.
    pub fn all(
        gpu: &Gpu,
        sources: impl Iterator<Item = Option<String>>,
    ) -> Result<Vec<Option<Self>>> {
        let (mut functions, mut missing) = (lock(&gpu.functions), HashMap::new());
        let digests = Vec::from_iter(sources.map(|source| {
            let digest = xxh3_128(source.as_ref()?.as_bytes());
            missing.extend(
                source.filter(|_| !functions.contains_key(&digest)).map(|source| (digest, source)),
            );
            Some(digest)
        }));
        let threads =
            std::thread::available_parallelism().map_or(1, usize::from).min(missing.len());
        let (queue, compiled) = (Mutex::new(missing.into_iter()), Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    for (digest, source) in std::iter::from_fn(|| lock(&queue).next()) {
                        let binary = cached_binary(gpu.architecture, &source);
                        lock(&compiled).push((digest, binary));
                    }
                });
            }
        });
        for (digest, binary) in lock(&compiled).drain(..) {
            functions.insert(digest, Self::load(gpu, &binary?)?);
        }
        Ok(digests.into_iter().map(|digest| Some(functions[&digest?])).collect())
    }

    fn load(gpu: &Gpu, binary: &[u8]) -> Result<Self> {
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the image is whole, as NVRTC gave it, and each call writes one handle.
        unsafe {
            call!(gpu, cuModuleLoadData(&raw mut module, binary.as_ptr().cast()))?;
            call!(gpu, cuModuleGetFunction(&raw mut function, module, c"whaam".as_ptr()))?;
        }
        Ok(Self(function))
    }
}

fn cache_folder() -> Option<PathBuf> {
    let usual = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("whaam"));
    Some(std::env::var_os("WHAAM_CACHE").map(PathBuf::from).or_else(usual)?.join("kernels"))
}

/// A file of the cache is a digest and a binary, so that a damaged one is compiled again.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (digest, binary) = bytes.split_first_chunk()?;
    (u128::from_le_bytes(*digest) == xxh3_128(binary)).then(|| binary.into())
}

fn write_entry(folder: &Path, name: &str, binary: &[u8]) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&xxh3_128(binary).to_le_bytes(), binary].concat())?;
    file.persist(folder.join(name)).map(drop).map_err(Into::into)
}

fn cached_binary(architecture: i32, source: &str) -> Result<Vec<u8>> {
    // With fused multiply-adds, `x * scale - max(x * scale)` would not be 0 for the largest x.
    let options = [&format!("--gpu-architecture=sm_{architecture}"), "--std=c++17", "--fmad=false"];
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library was found when the GPU was opened, and the call writes two integers.
    unsafe { nvrtc::nvrtcVersion(&raw mut major, &raw mut minor) };
    let name =
        format!("{:032x}", xxh3_128(format!("{major}.{minor} {options:?} {source}").as_bytes()));
    let folder = cache_folder();
    if let Some(binary) = folder.as_ref().and_then(|folder| read_entry(&folder.join(&name))) {
        return Ok(binary);
    }
    let binary = compile(source, &options)?;
    // Where nothing can be written, the next process compiles again.
    let _ = folder.map(|folder| write_entry(&folder, &name, &binary));
    Ok(binary)
}

struct Program(nvrtcProgram);

impl Program {
    /// What `read` gives, whose size `measure` gives.
    fn part(
        &self,
        measure: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        read: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let (mut len, failure) = (0, |why| error!(Internal, "NVRTC failed: {why:?}"));
        // SAFETY: the program is alive, and the second call gets the room that the first asks for.
        unsafe {
            measure(self.0, &raw mut len).result().map_err(failure)?;
            let mut bytes = vec![0_u8; len];
            read(self.0, bytes.as_mut_ptr().cast()).result().map_err(failure).map(|()| bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, or null, which the call refuses.
        unsafe { nvrtc::nvrtcDestroyProgram(&raw mut self.0) };
    }
}

fn compile(source: &str, options: &[&str]) -> Result<Vec<u8>> {
    let terminated = |text: &str| CString::new(text).expect("generated text has no NUL");
    let (text, own) = (terminated(source), Vec::from_iter(options.iter().copied().map(terminated)));
    let (mut program, pointers) =
        (Program(null_mut()), Vec::from_iter(own.iter().map(|option| option.as_ptr())));
    // SAFETY: all strings end in NUL and outlive the calls. The second refuses a null program.
    let status = unsafe {
        nvrtc::nvrtcCreateProgram(
            &raw mut program.0,
            text.as_ptr(),
            c"kernel.cu".as_ptr(),
            0,
            null(),
            null(),
        );
        nvrtc::nvrtcCompileProgram(program.0, pointers.len() as i32, pointers.as_ptr())
    };
    match status {
        nvrtcResult::NVRTC_SUCCESS => program.part(nvrtc::nvrtcGetCUBINSize, nvrtc::nvrtcGetCUBIN),
        nvrtcResult::NVRTC_ERROR_INVALID_OPTION => bail!(
            Unsupported,
            "this NVRTC cannot compile for the GPU ({}). Run `pip install --upgrade nvidia-cuda-nvrtc-cu12`",
            options[0]
        ),
        _ => {
            let log = program.part(nvrtc::nvrtcGetProgramLogSize, nvrtc::nvrtcGetProgramLog)?;
            bail!(
                Internal,
                "NVRTC refused a kernel ({status:?}): {}",
                String::from_utf8_lossy(&log).trim_end_matches('\0')
            )
        }
    }
}

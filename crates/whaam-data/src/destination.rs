//! Checks that a file can be written, before the work that makes its contents has begun.

use std::io::ErrorKind;
use std::path::{Path, is_separator};

use whaam_ir::{Result, ensure, error};

/// The folder that the file at `path` is in.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Fails if `path` cannot be written, or is one of the job's `inputs`.
pub fn check_destination(path: &Path, inputs: &[&Path]) -> Result<()> {
    let shown = path.display();
    let is_new_file = !path.exists() && !path.to_string_lossy().ends_with(is_separator);
    ensure!(path.is_file() || is_new_file, Io, "cannot write '{shown}': it is not a regular file");

    if let Ok(existing) = path.canonicalize() {
        let is_input =
            inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == existing));
        ensure!(!is_input, Options, "cannot write '{shown}': that would overwrite an input");
    }

    // Only trying tells, since permissions are not all that can forbid it.
    let folder = folder_of(path);
    match tempfile::tempfile_in(folder) {
        Ok(_) => Ok(()),
        Err(why) if why.kind() == ErrorKind::NotFound => {
            Err(error!(Io, "cannot write '{shown}': there is no folder '{}'", folder.display()))
        }
        Err(why) => Err(error!(Io, "cannot write '{shown}': {}", why.kind())),
    }
}

/// Whether two paths name the same file, which need not exist yet.
pub fn is_same_destination(first: &Path, second: &Path) -> bool {
    first.file_name() == second.file_name()
        && folder_of(first).canonicalize().ok() == folder_of(second).canonicalize().ok()
}

/// Fails if the disk that `path` is on has fewer than `bytes` free.
pub fn check_room(path: &Path, bytes: u64) -> Result<()> {
    const MIB: f64 = (1 << 20) as f64;

    // A file system that does not say is given the benefit of the doubt.
    #[cfg(not(target_family = "wasm"))]
    let free = fs4::available_space(folder_of(path)).unwrap_or(u64::MAX);
    #[cfg(target_family = "wasm")]
    let free = u64::MAX;
    ensure!(
        free >= bytes,
        Io,
        "cannot write '{}': the disk has {:.2} MiB free, and the run needs about {:.2} MiB",
        path.display(),
        free as f64 / MIB,
        bytes as f64 / MIB
    );
    Ok(())
}

//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use whaam::Result;
use whaam::internal::ir::{ensure, error};

/// A closed standard error is no reason to stop.
pub(crate) fn note(message: impl Display) {
    if crate::ranks::leads() {
        let _ = writeln!(io::stderr(), "{message}");
    }
}

pub(crate) fn warn(warnings: impl IntoIterator<Item = String>) {
    warnings.into_iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes a result. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn write_result(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(why) if why.kind() != io::ErrorKind::BrokenPipe => {
            Err(error!(Io, "cannot write the result: {why}"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn print(result: impl Display) -> Result<()> {
    if crate::ranks::leads() { write_result(|out| writeln!(out, "{result}")) } else { Ok(()) }
}

/// Fails before any work is done if `path` cannot be written, or is one of the files in `kept`.
pub(crate) fn check_destination(path: &Path, kept: &[&Path]) -> Result<()> {
    let shown = path.display();
    let names_a_file = path.is_file()
        || !(path.exists() || path.to_string_lossy().ends_with(std::path::is_separator));
    ensure!(names_a_file, Io, "cannot write '{shown}': it is not a regular file");
    let is_same = |other: &&Path| {
        path.canonicalize().is_ok_and(|own| other.canonicalize().is_ok_and(|other| own == other))
    };
    ensure!(
        !kept.iter().any(is_same),
        Options,
        "cannot write '{shown}': that would overwrite an input"
    );
    tempfile::tempfile_in(folder_of(path))
        .map(drop)
        .map_err(|why| error!(Io, "cannot write '{shown}': {}", why.kind()))
}

//! Where text goes: results to standard output, and everything else to standard error.
//!
//! Any of it may quote a user's file, so control codes are spelled out on the way.
//!
//! Under an MPI launcher every process runs the command, and only the first prints.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::ops::ControlFlow;

use whaam::{Error, ErrorKind, Event, Result};
use whaam_distributed::mpi;

use crate::printable;

pub(crate) fn is_printing_rank() -> bool {
    mpi::joined().is_none_or(|job| job.rank() == 0)
}

pub(crate) fn note(message: impl Display) {
    if is_printing_rank() {
        // A closed standard error is no reason to stop.
        let _ = writeln!(io::stderr(), "{}", printable(&message.to_string()));
    }
}

pub(crate) fn warn(warning: impl Display) {
    note(format_args!("warning: {warning}"));
}

/// Prints a job's notes and warnings.
pub(crate) fn show_event(event: Event<'_>) -> ControlFlow<()> {
    match event {
        Event::Note(text) => note(text),
        Event::Warning(text) => warn(text),
        _ => {}
    }
    ControlFlow::Continue(())
}

/// Prints a result, and a line break after it.
pub(crate) fn print(result: impl Display) -> Result<()> {
    if !is_printing_rank() {
        return Ok(());
    }
    stream_result(|out| writeln!(out, "{result}").map_err(cannot_write))
}

/// Lets `write` write a result.
pub(crate) fn stream_result(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    stream_exactly(|out| {
        let mut lines = PrintableLines { out, pending: Vec::new() };
        write(&mut lines)?;
        lines.pass_on().map_err(cannot_write)
    })
}

/// Lets `write` write a table. A file or another program gets its cells exactly as they are.
pub(crate) fn stream_table(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    if io::stdout().is_terminal() { stream_result(write) } else { stream_exactly(write) }
}

/// Passes on whole lines, since a write may end in the middle of a character.
struct PrintableLines<'a> {
    out: &'a mut dyn Write,
    pending: Vec<u8>,
}

impl PrintableLines<'_> {
    fn pass_on(&mut self) -> io::Result<()> {
        let line = printable(&String::from_utf8_lossy(&self.pending));
        self.pending.clear();
        self.out.write_all(line.as_bytes())
    }
}

impl Write for PrintableLines<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.pending.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                self.pass_on()?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn stream_exactly(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = Stdout { buffer: BufWriter::new(io::stdout().lock()), is_closed: false };
    let written = write(&mut out).and_then(|()| out.flush().map_err(cannot_write));
    if out.is_closed { Ok(()) } else { written }
}

pub(crate) fn cannot_write(why: io::Error) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot write the result: {why}"))
}

/// Standard output, which remembers whether its reader has gone.
struct Stdout {
    buffer: BufWriter<StdoutLock<'static>>,
    is_closed: bool,
}

impl Stdout {
    fn watch<T>(&mut self, result: io::Result<T>) -> io::Result<T> {
        self.is_closed |= result.as_ref().is_err_and(|why| why.kind() == io::ErrorKind::BrokenPipe);
        result
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let result = self.buffer.write(bytes);
        self.watch(result)
    }

    fn flush(&mut self) -> io::Result<()> {
        let result = self.buffer.flush();
        self.watch(result)
    }
}

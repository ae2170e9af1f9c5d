//! Makes the error for a memory limit name a limit that works.
//!
//! A call that is refused knows only what it needed so far. But a step may be followed by one that
//! updates, a batch by a longer one, and a stage by a larger one. So whoever knows all the calls of a
//! piece of work measures them, and replaces the error.

use whaam_compile::MemoryBudget;
use whaam_ir::{Error, ErrorKind, Result, error};

/// The smallest memory limit under which some calls would all run.
#[derive(Clone, Copy, Debug)]
pub struct MemoryNeed {
    /// For state and workspace together.
    pub bytes: usize,
    /// Whether values decided a size, a branch or a loop, so that equal shapes may need more.
    pub depends_on_data: bool,
}

/// If `error` is a refusal of the memory `limit`, one that names a limit for all the calls
/// which `measure` passes to [`Engine::raise_need`](crate::Engine::raise_need). Any other error stays.
pub fn with_working_limit(
    error: Error,
    limit: Option<usize>,
    measure: &mut dyn FnMut(&mut MemoryNeed) -> Result<()>,
) -> Error {
    let Some(limit) = limit else { return error };
    if error.kind() != ErrorKind::Memory {
        return error;
    }

    let mut need = MemoryNeed { bytes: limit, depends_on_data: false };
    match measure(&mut need) {
        Err(failure) if failure.kind() == ErrorKind::Interrupted => failure,
        // The need is too large to measure, or the calls have another fault, which will come again.
        Err(_) => error,
        // The limit is enough, so it was the machine that had no memory left.
        Ok(()) if need.bytes == limit => error,
        Ok(()) if need.depends_on_data => error!(
            Memory,
            "{}. Values decide some of this model's sizes, so other data or weights may need more",
            MemoryBudget::refusal(limit, need.bytes)
        ),
        Ok(()) => MemoryBudget::refusal(limit, need.bytes),
    }
}

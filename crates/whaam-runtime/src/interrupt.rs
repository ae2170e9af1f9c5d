//! Lets Ctrl-C stop a long run, at a point where that still changes nothing.
//!
//! Python handles the signal by setting a flag that only its interpreter looks at, so a native call
//! would run to its end. A program like that registers a function with [`set_interrupt_check`], and
//! runs call it now and then through an [`InterruptPoller`].

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use whaam_ir::{Result, ensure};

/// The least time between two checks. Python's check takes the interpreter's lock, which a short
/// step cannot afford to wait for.
const INTERVAL: Duration = Duration::from_millis(50);

static IS_INTERRUPTED: OnceLock<fn(InterruptPoint) -> bool> = OnceLock::new();

/// Where a run asks whether to stop.
#[derive(Clone, Copy)]
pub enum InterruptPoint {
    /// In a loop, which may never end.
    Loop,
    /// Just before the first write to state. If it goes on, it runs to its end.
    Commit,
}

/// Sets the function that runs ask, on the calling thread, whether to stop. The first one stays.
pub fn set_interrupt_check(is_interrupted: fn(InterruptPoint) -> bool) {
    IS_INTERRUPTED.get_or_init(|| is_interrupted);
}

/// Checks for an interrupt on behalf of one run, but not too often.
pub struct InterruptPoller {
    /// The clock is read only if there is a function to ask. WebAssembly has neither.
    last_check: Option<Instant>,
}

impl InterruptPoller {
    /// For a run that starts now.
    pub fn start() -> Self {
        Self { last_check: IS_INTERRUPTED.get().map(|_| Instant::now()) }
    }

    /// Fails if the user wants the run to stop. A short run does not ask.
    pub fn check(&mut self, point: InterruptPoint) -> Result<()> {
        let Some(is_interrupted) = IS_INTERRUPTED.get() else { return Ok(()) };
        if self.last_check.is_none_or(|last_check| last_check.elapsed() >= INTERVAL) {
            ensure!(!is_interrupted(point), Interrupted, "the run was interrupted");
            self.last_check = Some(Instant::now());
        }
        Ok(())
    }
}

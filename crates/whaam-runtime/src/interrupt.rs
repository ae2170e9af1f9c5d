//! Lets a program that handles Ctrl-C itself stop a run while that still changes nothing.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use whaam_ir::{Result, ensure};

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

/// When one run last asked.
pub struct InterruptPoller(Instant);

impl InterruptPoller {
    /// For a run that starts now.
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// Fails if the user wants the run to stop. A short run does not ask.
    pub fn check(&mut self, moment: InterruptPoint) -> Result<()> {
        if let Some(is_interrupted) = IS_INTERRUPTED.get().filter(|_| self.0.elapsed() >= INTERVAL)
        {
            ensure!(!is_interrupted(moment), Interrupted, "the run was interrupted");
            self.0 = Instant::now();
        }
        Ok(())
    }
}

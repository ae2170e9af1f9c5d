//! Lets a program that handles Ctrl-C itself stop a long loop.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use whaam_ir::{Result, ensure};

const INTERVAL: Duration = Duration::from_millis(50);

static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// Sets the function that loops ask, on the calling thread, whether to stop. The first one stays.
pub fn set_interrupt_check(is_interrupted: fn() -> bool) {
    IS_INTERRUPTED.get_or_init(|| is_interrupted);
}

/// When one run last asked.
pub(crate) struct Watch(Instant);

impl Watch {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn check(&mut self) -> Result<()> {
        if let Some(is_interrupted) = IS_INTERRUPTED.get().filter(|_| self.0.elapsed() >= INTERVAL)
        {
            ensure!(!is_interrupted(), Interrupted, "the run was interrupted");
            self.0 = Instant::now();
        }
        Ok(())
    }
}

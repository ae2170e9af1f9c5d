//! How the learning rate changes from update to update.

use serde::{Deserialize, Serialize};
use whaam_ir::{Result, ensure, error};

/// What follows the warm-up. Checkpoints hold it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decay {
    /// A straight line to 0.
    Linear,
    /// Half a cosine to 0.
    Cosine,
    /// Stairs.
    Step {
        /// The number of updates on one stair.
        every: u64,
        /// What each stair multiplies by.
        gamma: f64,
    },
}

/// A factor on the learning rate. Checkpoints hold it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// What follows the warm-up.
    pub decay: Decay,
    /// The number of updates over which the factor rises to 1.
    pub warmup: u64,
    /// The number of updates after which a decay has reached 0, if that is not the run's length.
    pub steps: Option<u64>,
}

impl Schedule {
    /// Fails if a number is out of range.
    pub fn validate(&self) -> Result<()> {
        if let Decay::Step { every, gamma } = self.decay {
            let is_valid = every > 0 && gamma >= 0.0 && gamma.is_finite();
            ensure!(
                is_valid,
                Options,
                "a schedule needs every of at least 1 and gamma of at least 0"
            );
        }
        ensure!(self.steps != Some(0), Options, "a schedule needs at least 1 step");
        Ok(())
    }

    /// The factor after `done` updates. `run` is the first update and the length of the current run.
    pub fn factor(&self, done: u64, run: Option<(u64, u64)>) -> Result<f64> {
        let (first, total) = match (self.decay, self.steps.map(|steps| (0, steps)).or(run)) {
            (Decay::Step { .. }, _) => (0, 0),
            (_, span) => span.ok_or_else(|| {
                error!(Options, "the schedule needs steps, unless fit can count them")
            })?,
        };
        let done = done.saturating_sub(first);
        let Some(past) = done.checked_sub(self.warmup) else {
            return Ok((done + 1) as f64 / self.warmup as f64);
        };
        let share = (past as f64 / total.saturating_sub(self.warmup).max(1) as f64).min(1.0);
        Ok(match self.decay {
            Decay::Linear => 1.0 - share,
            Decay::Cosine => (1.0 + (share * std::f64::consts::PI).cos()) / 2.0,
            Decay::Step { every, gamma } => gamma.powf((past / every) as f64),
        })
    }
}

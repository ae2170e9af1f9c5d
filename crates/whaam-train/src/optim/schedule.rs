//! Schedules: how the learning rate changes from update to update.
//!
//! A schedule is a factor on the rate. It rises to 1 during a warm-up, and then decays. It is plain
//! arithmetic on the host, whose result goes into the step's hyperparameters. Checkpoints store
//! these types as JSON, so the names of their fields and variants must never change.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};
use whaam_ir::{Result, bail, ensure};

/// What follows the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decay {
    /// A straight line to 0.
    Linear,
    /// Half a cosine to 0.
    Cosine,
    /// A staircase.
    Step {
        /// The number of updates on one stair.
        every: u64,
        /// What each stair multiplies the factor by.
        gamma: f64,
    },
}

/// A factor on the learning rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// What follows the warm-up.
    pub decay: Decay,
    /// The number of updates over which the factor rises to 1.
    pub warmup: u64,
    /// The number of updates after which a decay has reached 0. Without it, the schedule starts
    /// again with each run, and is as long as that.
    pub steps: Option<u64>,
}

/// The updates that one run of training makes. It is stored as the pair `[first, count]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct UpdateSpan {
    /// The number of updates that were made before the run.
    pub first: u64,
    /// The number that it makes.
    pub count: u64,
}

impl From<(u64, u64)> for UpdateSpan {
    fn from((first, count): (u64, u64)) -> Self {
        Self { first, count }
    }
}

impl From<UpdateSpan> for (u64, u64) {
    fn from(span: UpdateSpan) -> Self {
        (span.first, span.count)
    }
}

impl Schedule {
    /// Fails if a number is out of range.
    pub fn validate(&self) -> Result<()> {
        if let Decay::Step { every, gamma } = self.decay {
            ensure!(
                every > 0 && gamma >= 0.0 && gamma.is_finite(),
                Options,
                "a schedule needs every of at least 1 and gamma of at least 0"
            );
        }
        ensure!(self.steps != Some(0), Options, "a schedule needs at least 1 step");
        Ok(())
    }

    /// The factor for the update that follows `done` earlier ones, which may be part of a `run`.
    pub fn factor(&self, done: u64, run: Option<UpdateSpan>) -> Result<f64> {
        let span = match (self.decay, self.steps, run) {
            // A staircase has no end, and goes on from run to run.
            (Decay::Step { .. }, _, _) => UpdateSpan::default(),
            (_, Some(count), _) => UpdateSpan { first: 0, count },
            (_, None, Some(run)) => run,
            (_, None, None) => {
                bail!(Options, "the schedule needs steps, unless fit can count them")
            }
        };
        let done = done.saturating_sub(span.first);
        if done < self.warmup {
            // Counting from 1 keeps the first update from being wasted at a rate of 0.
            return Ok((done + 1) as f64 / self.warmup as f64);
        }

        let since_warmup = done - self.warmup;
        let decay_length = span.count.saturating_sub(self.warmup).max(1);
        let progress = (since_warmup as f64 / decay_length as f64).min(1.0);
        Ok(match self.decay {
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => (1.0 + (progress * PI).cos()) / 2.0,
            Decay::Step { every, gamma } => gamma.powf((since_warmup / every) as f64),
        })
    }
}

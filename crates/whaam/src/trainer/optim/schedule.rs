//! Schedules of the learning rate.

use whaam_train::Decay;

/// A factor on the learning rate. It counts updates, of which accumulation makes fewer than steps.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule(pub(crate) whaam_train::Schedule);

impl Schedule {
    fn of(decay: Decay) -> Self {
        Self(whaam_train::Schedule { decay, warmup: 0, steps: None })
    }

    /// Falls to 0 in a straight line.
    pub fn linear() -> Self {
        Self::of(Decay::Linear)
    }

    /// Falls to 0 along half a cosine.
    pub fn cosine() -> Self {
        Self::of(Decay::Cosine)
    }

    /// Is multiplied by `gamma` after each `every` updates.
    pub fn step(every: u64, gamma: f64) -> Self {
        Self::of(Decay::Step { every, gamma })
    }

    /// First rises to 1 over this many updates.
    pub fn warmup(self, warmup: u64) -> Self {
        Self(whaam_train::Schedule { warmup, ..self.0 })
    }

    /// The number of updates after which it has fallen to 0. Without it, each run of
    /// [`fit`](crate::Trainer::fit) is that long, and single steps are refused.
    pub fn steps(self, steps: u64) -> Self {
        Self(whaam_train::Schedule { steps: Some(steps), ..self.0 })
    }
}

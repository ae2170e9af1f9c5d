//! The public type for schedules of the learning rate, and the names by which fronts choose one.
//!
//! The arithmetic is in `whaam_train::Schedule`, which checkpoints store.

use whaam_ir::error;
use whaam_train::Decay;

use crate::Result;

/// A schedule that can be chosen by name.
struct NamedSchedule {
    name: &'static str,
    /// Makes it from the arguments of [`Schedule::step`], which most have no use for.
    make: fn(every: u64, gamma: f64) -> Schedule,
    /// What the rate does after the warm-up of a [`RunSchedule`], in words.
    decay_in_a_run: &'static str,
}

const NAMED: &[NamedSchedule] = &[
    NamedSchedule {
        name: "linear",
        make: |_, _| Schedule::linear(),
        decay_in_a_run: "decays linearly",
    },
    NamedSchedule {
        name: "cosine",
        make: |_, _| Schedule::cosine(),
        decay_in_a_run: "decays along a cosine",
    },
    NamedSchedule {
        name: "step",
        make: Schedule::step,
        decay_in_a_run: "falls to a tenth after each third",
    },
    NamedSchedule {
        name: "constant",
        make: |_, _| Schedule::step(1, 1.0),
        decay_in_a_run: "stays",
    },
];

fn find(name: &str) -> Result<&'static NamedSchedule> {
    let found = NAMED.iter().find(|named| named.name.eq_ignore_ascii_case(name));
    found.ok_or_else(|| error!(Options, "expected one of {}", Schedule::names().join(", ")))
}

/// A factor on the learning rate. It counts updates, of which accumulation makes fewer than steps.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule(pub(crate) whaam_train::Schedule);

impl Schedule {
    fn with_decay(decay: Decay) -> Self {
        Self(whaam_train::Schedule { decay, warmup: 0, steps: None })
    }

    /// The names that [`from_name`](Self::from_name) takes.
    #[doc(hidden)]
    pub fn names() -> Vec<&'static str> {
        NAMED.iter().map(|named| named.name).collect()
    }

    /// The schedule with one of the [`names`](Self::names), in any letter case. Only
    /// [`step`](Self::step) uses `every` and `gamma`.
    #[doc(hidden)]
    pub fn from_name(name: &str, every: u64, gamma: f64) -> Result<Self> {
        Ok((find(name)?.make)(every, gamma))
    }

    /// Falls to 0 in a straight line.
    pub fn linear() -> Self {
        Self::with_decay(Decay::Linear)
    }

    /// Falls to 0 along half a cosine.
    pub fn cosine() -> Self {
        Self::with_decay(Decay::Cosine)
    }

    /// Is multiplied by `gamma` after each `every` updates.
    pub fn step(every: u64, gamma: f64) -> Self {
        Self::with_decay(Decay::Step { every, gamma })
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

/// A schedule for which the user has given only a name, fitted to the length of a run.
pub struct RunSchedule {
    /// The schedule.
    pub schedule: Schedule,
    /// What the rate does after the warm-up, to complete "the rate ...".
    pub decay: &'static str,
}

impl RunSchedule {
    /// For a run of `updates`, of which the first `warmup` warm up.
    pub fn new(name: &str, warmup: u64, updates: u64) -> Result<Self> {
        let named = find(name)?;
        let third_of_rest = updates.saturating_sub(warmup).div_ceil(3).max(1);
        let schedule = (named.make)(third_of_rest, 0.1).warmup(warmup);
        Ok(Self { schedule, decay: named.decay_in_a_run })
    }
}

//! Decides which steps update the weights, and with which learning rates.
//!
//! The rates are an input of the compiled step, so changing them compiles nothing.

use whaam_ir::{DType, Tensor};
use whaam_train::{Optimizer, Rule, Schedule, UpdateSpan};

use crate::Result;
use crate::trainer::clock::Clock;

pub(crate) struct Updates {
    /// The optimiser of each group of weights, and last that of all other weights.
    groups: Vec<Optimizer>,
    /// How many steps make one update.
    steps_per_update: usize,
    pub clock: Clock,
}

impl Updates {
    pub fn new(
        groups: Vec<Optimizer>,
        steps_per_update: usize,
        schedule: Option<Schedule>,
        seed: u64,
    ) -> Self {
        let clock = Clock { schedule, seed, ..Clock::default() };
        let mut updates = Self { groups, steps_per_update, clock };
        updates.clock.lr = updates.default_group().get("lr");
        updates
    }

    pub fn groups(&self) -> &[Optimizer] {
        &self.groups
    }

    fn default_group(&self) -> &Optimizer {
        &self.groups[self.groups.len() - 1]
    }

    pub fn rule(&self) -> Rule {
        self.default_group().rule
    }

    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        // The optimiser knows which rates are valid.
        self.default_group().clone().set("lr", lr)?;
        self.clock.lr = lr;
        Ok(())
    }

    /// The updates that the next `steps` steps will make.
    pub fn span_of(&self, steps: usize) -> UpdateSpan {
        let count = steps.saturating_add(self.clock.accumulated).div_ceil(self.steps_per_update);
        UpdateSpan { first: self.clock.updates, count: count as u64 }
    }

    /// Whether some steps only add to the gradients.
    pub fn accumulates(&self) -> bool {
        self.steps_per_update > 1
    }

    /// Whether the next step completes an update.
    pub fn is_due(&self) -> bool {
        self.clock.accumulated + 1 >= self.steps_per_update
    }

    /// What the schedule scales the next update's rate by, in a run that makes the updates in `span`.
    pub fn lr_factor(&self, span: Option<UpdateSpan>) -> Result<f64> {
        match self.clock.schedule {
            Some(schedule) => schedule.factor(self.clock.updates, span),
            None => Ok(1.0),
        }
    }

    /// Counts a step that has succeeded.
    pub fn count_step(&mut self, has_updated: bool) {
        if has_updated {
            self.clock.updates += 1;
            self.clock.accumulated = 0;
        } else {
            self.clock.accumulated += 1;
        }
    }

    /// The step's input that holds the arguments of every group's optimiser.
    pub fn hyperparameters(&self, lr_factor: f64) -> Result<Tensor> {
        let mut values = Vec::new();
        for group in &self.groups {
            values.extend(group.hyperparameters(self.current_lr(group) * lr_factor));
        }
        Tensor::from_floats(DType::F32, &[values.len()], values)
    }

    /// The rate of `group`, which keeps the ratio to the default group's that it started with.
    fn current_lr(&self, group: &Optimizer) -> f64 {
        let initial = group.get("lr");
        let default_initial = self.default_group().get("lr");
        if initial == default_initial {
            self.clock.lr
        } else if default_initial == 0.0 {
            // There is no ratio to keep.
            initial
        } else {
            initial * (self.clock.lr / default_initial)
        }
    }
}

//! Optimisers, as builders of graph nodes, and schedules of the learning rate.
//!
//! An [`Optimizer`] is a [`Rule`] with a value for each of its arguments. Those values are inputs of
//! the compiled step and not constants in it, so a schedule can change the learning rate without a
//! new compilation. Only whether an argument is 0 shapes the graph: SGD without momentum keeps none.

mod rule;
mod schedule;
mod update;

use whaam_ir::{Result, bail, ensure};

pub use rule::Rule;
pub use schedule::{Decay, Schedule, UpdateSpan};
pub(crate) use update::GroupUpdate;
pub use update::flushed;

/// One of an optimiser's arguments, under PyTorch's name for it.
#[derive(Clone, Copy, Debug)]
struct Argument {
    name: &'static str,
    /// A switch is 0 or 1.
    value: f64,
    /// Whether it is the share of a moving average that is kept from step to step, like Adam's
    /// betas. Such a value must be below 1.
    is_decay_rate: bool,
}

impl Argument {
    fn new(name: &'static str, value: f64) -> Self {
        Self { name, value, is_decay_rate: false }
    }

    fn decay_rate(name: &'static str, value: f64) -> Self {
        Self { name, value, is_decay_rate: true }
    }
}

/// A rule with a value for each of its arguments.
#[derive(Clone, Debug)]
pub struct Optimizer {
    /// The rule.
    pub rule: Rule,
    arguments: Vec<Argument>,
}

impl Optimizer {
    /// The rule with its default arguments.
    pub fn new(rule: Rule) -> Self {
        Self { rule, arguments: rule.default_arguments() }
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.arguments.iter().position(|argument| argument.name == name)
    }

    /// The value of an argument, or 0 if the rule has none of that name.
    pub fn get(&self, name: &str) -> f64 {
        self.position(name).map_or(0.0, |position| self.arguments[position].value)
    }

    /// Sets an argument. Fails if the rule has none of that name, or the value is out of range.
    pub fn set(&mut self, name: &str, value: f64) -> Result<()> {
        let Some(position) = self.position(name) else {
            bail!(Options, "{} has no argument '{name}'", self.rule.name());
        };
        let argument = &mut self.arguments[position];
        let shown = match name {
            "lr" => "the learning rate",
            "beta1" | "beta2" => "betas",
            _ => name,
        };

        // The step takes its hyperparameters in single precision.
        let is_valid = value >= 0.0 && (value as f32).is_finite();
        ensure!(is_valid, Options, "{shown} must be a finite number, at least 0; found {value}");
        if argument.is_decay_rate {
            ensure!(value < 1.0, Options, "{shown} must be below 1; found {value}");
        }
        argument.value = value;
        Ok(())
    }

    /// Whether the rule has this argument, and it is not 0.
    fn uses(&self, name: &str) -> bool {
        self.get(name) != 0.0
    }

    /// Fails if the arguments contradict each other.
    pub(crate) fn validate(&self) -> Result<()> {
        if self.uses("nesterov") {
            let is_valid = self.uses("momentum") && !self.uses("dampening");
            ensure!(is_valid, Options, "nesterov needs a momentum and no dampening");
        }
        Ok(())
    }

    /// How many numbers [`Self::hyperparameters`] gives.
    pub(crate) fn hyperparameter_count(&self) -> usize {
        self.arguments.len()
    }

    /// The numbers that a step at the learning rate `lr` takes as an input, one for each argument.
    ///
    /// A decay rate comes as its distance from 1: single precision holds 0.001 far better than 0.999.
    pub fn hyperparameters(&self, lr: f64) -> impl Iterator<Item = f64> {
        self.arguments.iter().map(move |argument| {
            if argument.name == "lr" {
                lr
            } else if argument.is_decay_rate {
                1.0 - argument.value
            } else {
                argument.value
            }
        })
    }
}

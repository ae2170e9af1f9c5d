//! Optimisers' arguments, with PyTorch's names and defaults. Every number is a run-time input.

pub(crate) mod schedule;
pub(crate) mod update;

use whaam_ir::{Result, ensure, error};

/// How gradients change the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants are PyTorch's optimisers, and Lamb")]
pub enum Rule {
    Sgd,
    Adam,
    AdamW,
    Adamax,
    RmsProp,
    Adagrad,
    Adadelta,
    Lamb,
}

/// Checkpoints hold the rules' names.
const RULES: [(Rule, &str); 8] = [
    (Rule::Sgd, "SGD"),
    (Rule::Adam, "Adam"),
    (Rule::AdamW, "AdamW"),
    (Rule::Adamax, "Adamax"),
    (Rule::RmsProp, "RMSprop"),
    (Rule::Adagrad, "Adagrad"),
    (Rule::Adadelta, "Adadelta"),
    (Rule::Lamb, "Lamb"),
];

/// The arguments that say how much of a running mean is kept.
const KEPT_SHARES: [&str; 4] = ["beta1", "beta2", "alpha", "rho"];

impl std::str::FromStr for Rule {
    type Err = whaam_ir::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = RULES.iter().find(|own| own.1.eq_ignore_ascii_case(name));
        let names = || RULES.map(|own| own.1.to_lowercase()).join(", ");
        found.map(|own| own.0).ok_or_else(|| error!(Options, "expected one of {}", names()))
    }
}

impl Rule {
    /// The name of its class.
    pub fn name(self) -> &'static str {
        RULES[self as usize].1
    }

    /// Each argument with its default. A switch is 0 or 1.
    #[rustfmt::skip]
    fn defaults(self) -> Vec<(&'static str, f64)> {
        let betas = [("beta1", 0.9), ("beta2", 0.999)];
        let (lr, weight_decay, others): (_, _, &[_]) = match self {
            Self::Sgd => (1e-3, 0.0, &[("momentum", 0.0), ("dampening", 0.0), ("nesterov", 0.0)]),
            Self::Adam => (1e-3, 0.0, &[betas[0], betas[1], ("eps", 1e-8), ("amsgrad", 0.0)]),
            Self::AdamW => (1e-3, 1e-2, &[betas[0], betas[1], ("eps", 1e-8), ("amsgrad", 0.0)]),
            Self::Adamax => (2e-3, 0.0, &[betas[0], betas[1], ("eps", 1e-8)]),
            Self::RmsProp => (1e-2, 0.0, &[("alpha", 0.99), ("eps", 1e-8), ("momentum", 0.0), ("centered", 0.0)]),
            Self::Adagrad => (1e-2, 0.0, &[("lr_decay", 0.0), ("initial_accumulator_value", 0.0), ("eps", 1e-10)]),
            Self::Adadelta => (1.0, 0.0, &[("rho", 0.9), ("eps", 1e-6)]),
            Self::Lamb => (1e-3, 1e-2, &[betas[0], betas[1], ("eps", 1e-6)]),
        };
        [&[("lr", lr), ("weight_decay", weight_decay)], others].concat()
    }
}

/// A rule with a value for each of its arguments.
#[derive(Clone, Debug)]
pub struct Optimizer {
    /// The rule.
    pub rule: Rule,
    pub(crate) arguments: Vec<(&'static str, f64)>,
}

impl Optimizer {
    /// The rule with its defaults.
    pub fn new(rule: Rule) -> Self {
        Self { rule, arguments: rule.defaults() }
    }

    /// The value of an argument, or 0 if the rule has no such one.
    pub fn get(&self, name: &str) -> f64 {
        self.arguments.iter().find(|own| own.0 == name).map_or(0.0, |own| own.1)
    }

    /// Sets an argument, which must be in its range.
    pub fn set(&mut self, name: &str, value: f64) -> Result<()> {
        let (rule, is_share) = (self.rule.name(), KEPT_SHARES.contains(&name));
        let argument = self.arguments.iter_mut().find(|own| own.0 == name);
        let argument =
            argument.ok_or_else(|| error!(Options, "{rule} has no argument '{name}'"))?;
        let shown = match name {
            "lr" => "the learning rate",
            "beta1" | "beta2" => "betas",
            _ => name,
        };
        let is_valid = value >= 0.0 && (value as f32).is_finite();
        ensure!(is_valid, Options, "{shown} must be a finite number, at least 0; found {value}");
        ensure!(!is_share || value < 1.0, Options, "{shown} must be below 1; found {value}");
        argument.1 = value;
        Ok(())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.get(name) != 0.0
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let is_valid = !self.has("nesterov") || (self.has("momentum") && !self.has("dampening"));
        ensure!(is_valid, Options, "nesterov needs a momentum and no dampening");
        Ok(())
    }

    /// The run-time inputs for a step at the rate `lr`. A kept share comes as its distance from 1,
    /// which single precision holds far better.
    pub fn hyperparameters(&self, lr: f64) -> impl Iterator<Item = f64> {
        self.arguments.iter().map(move |&(name, value)| match name {
            "lr" => lr,
            _ if KEPT_SHARES.contains(&name) => 1.0 - value,
            _ => value,
        })
    }
}

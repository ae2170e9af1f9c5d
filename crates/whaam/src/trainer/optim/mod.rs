//! The public types that choose an optimiser, with PyTorch's argument names, defaults and formulas.
//!
//! Each optimiser has a type of its own, such as [`AdamW`], with a method for each of its arguments,
//! and converts into an [`Optimizer`]. These only record what the user sets: formulas, names and
//! defaults are in `whaam_train::Rule`. The crate's root exports all that is public here.

pub(crate) mod schedule;

pub use schedule::Schedule;
use whaam_train::Rule;

use crate::Result;

/// Any optimiser.
#[derive(Clone, Debug)]
pub struct Optimizer {
    rule: Rule,
    arguments: Vec<Argument>,
    groups: Vec<Group>,
}

/// An argument that the user has set. A later one overrides an earlier one of the same name.
#[derive(Clone, Debug)]
struct Argument {
    name: String,
    value: f64,
}

/// Arguments that hold only for the parameters that match a pattern.
#[derive(Clone, Debug)]
struct Group {
    pattern: String,
    arguments: Vec<Argument>,
}

impl Optimizer {
    pub(crate) fn new(rule: Rule) -> Self {
        Self { rule, arguments: Vec::new(), groups: Vec::new() }
    }

    /// The names of the optimisers, which are those of their types, such as `AdamW`.
    #[doc(hidden)]
    pub fn names() -> Vec<&'static str> {
        Rule::ALL.iter().map(|rule| rule.name()).collect()
    }

    /// The optimiser with one of the [`names`](Self::names), in any letter case, with its defaults.
    #[doc(hidden)]
    pub fn from_name(name: &str) -> Result<Self> {
        Ok(Self::new(name.parse()?))
    }

    /// Which of the [`names`](Self::names) it has.
    #[doc(hidden)]
    pub fn name(&self) -> &'static str {
        self.rule.name()
    }

    /// Sets the argument called `name`, such as `lr`. A switch is 0 or 1, and the betas are `beta1`
    /// and `beta2`. The name and the range are checked when a trainer is made.
    #[doc(hidden)]
    #[must_use]
    pub fn argument(mut self, name: impl Into<String>, value: f64) -> Self {
        self.arguments.push(Argument { name: name.into(), value });
        self
    }

    /// Gives the parameters that match `pattern` the arguments that are set on `settings`.
    /// The first group that matches a parameter wins.
    #[doc(hidden)]
    #[must_use]
    pub fn group(mut self, pattern: impl Into<String>, settings: Self) -> Self {
        self.groups.push(Group { pattern: pattern.into(), arguments: settings.arguments });
        self
    }

    /// The pattern of each group.
    pub(crate) fn group_patterns(&self) -> Vec<&str> {
        self.groups.iter().map(|group| group.pattern.as_str()).collect()
    }

    /// The optimiser of each group, and last that of all other parameters, with every argument filled in.
    pub(crate) fn resolved(&self) -> Result<Vec<whaam_train::Optimizer>> {
        let mut optimizers = Vec::new();
        for group in &self.groups {
            optimizers.push(self.resolved_with(&group.arguments)?);
        }
        optimizers.push(self.resolved_with(&[])?);
        Ok(optimizers)
    }

    fn resolved_with(&self, overrides: &[Argument]) -> Result<whaam_train::Optimizer> {
        let mut optimizer = whaam_train::Optimizer::new(self.rule);
        for argument in self.arguments.iter().chain(overrides) {
            optimizer.set(&argument.name, argument.value)?;
        }
        Ok(optimizer)
    }
}

/// Declares the method that sets an argument. Several optimisers share each, so the first rules hold
/// each argument's type and documentation, and hand them to the last.
macro_rules! setter {
    (lr) => { setter!(lr: f64, "The learning rate."); };
    (weight_decay) => { setter!(weight_decay: f64, "How strongly weights are drawn towards 0."); };
    (eps) => { setter!(eps: f64, "What is added to the denominator."); };
    (momentum) => { setter!(momentum: f64, "How much of the last step's direction is kept."); };
    (dampening) => {
        setter!(dampening: f64, "The share of each gradient that is left out of the momentum.");
    };
    (nesterov) => { setter!(nesterov: bool, "Whether to use Nesterov's momentum."); };
    (amsgrad) => {
        setter!(amsgrad: bool, "Whether to divide by the largest second moment so far.");
    };
    (alpha) => { setter!(alpha: f64, "How much of the mean square is kept from step to step."); };
    (rho) => { setter!(rho: f64, "How much of the mean squares is kept from step to step."); };
    (centered) => {
        setter!(centered: bool, "Whether to divide by the variance instead of the mean square.");
    };
    (lr_decay) => { setter!(lr_decay: f64, "What each step adds to the divisor of the rate."); };
    (initial_accumulator_value) => {
        setter!(initial_accumulator_value: f64, "Where the sums of squares start.");
    };
    (betas) => {
        /// How much of each moment is kept from step to step. The default is `(0.9, 0.999)`.
        pub fn betas(self, betas: (f64, f64)) -> Self {
            let (beta1, beta2) = betas;
            Self(self.0.argument("beta1", beta1).argument("beta2", beta2))
        }
    };
    ($name:ident: $ty:ty, $doc:literal) => {
        #[doc = $doc]
        pub fn $name(self, value: $ty) -> Self {
            Self(self.0.argument(stringify!($name), f64::from(value)))
        }
    };
}

/// Declares a type for each row `Type = Rule(its arguments beside lr and weight_decay);`.
macro_rules! optimizers {
    ($($(#[$doc:meta])* $name:ident = $rule:ident($($argument:ident),*);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name(Optimizer);

        impl $name {
            /// The optimiser with its defaults.
            pub fn new() -> Self {
                Self(Optimizer::new(Rule::$rule))
            }

            /// Gives the parameters that match `pattern` the arguments that are set on `settings`.
            /// The first group that matches a parameter wins.
            pub fn group(self, pattern: impl Into<String>, settings: Self) -> Self {
                Self(self.0.group(pattern, settings.0))
            }

            setter!(lr);
            setter!(weight_decay);
            $(setter!($argument);)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl From<$name> for Optimizer {
            fn from(optimizer: $name) -> Self {
                optimizer.0
            }
        }
    )+};
}

optimizers! {
    /// Stochastic gradient descent, by default at a rate of 1e-3.
    SGD = Sgd(momentum, dampening, nesterov);
    /// Adam, by default at a rate of 1e-3. Its weight decay is added to the gradient.
    Adam = Adam(betas, eps, amsgrad);
    /// Adam with decoupled weight decay, by default of 1e-2 and at a rate of 1e-3.
    AdamW = AdamW(betas, eps, amsgrad);
    /// Adam with the infinity norm, by default at a rate of 2e-3.
    Adamax = Adamax(betas, eps);
    /// RMSprop, by default at a rate of 1e-2.
    RMSprop = RmsProp(alpha, eps, momentum, centered);
    /// Adagrad, by default at a rate of 1e-2.
    Adagrad = Adagrad(lr_decay, initial_accumulator_value, eps);
    /// Adadelta, by default at a rate of 1.
    Adadelta = Adadelta(rho, eps);
    /// Lamb (You et al., 2020), by default at a rate of 1e-3, with a decay of 1e-2 and `eps` of 1e-6.
    Lamb = Lamb(betas, eps);
}

//! Optimisers, with PyTorch's argument names, defaults and formulas.

pub(crate) mod schedule;

use whaam_train::Rule;

use crate::Result;

/// The arguments that differ from the defaults.
type Settings = Vec<(String, f64)>;

/// Any optimiser.
#[derive(Clone, Debug)]
pub struct Optimizer {
    rule: Rule,
    settings: Settings,
    /// Each with the pattern of its parameters.
    pub(crate) groups: Vec<(String, Settings)>,
}

impl Optimizer {
    #[doc(hidden)]
    pub fn of(rule: Rule, settings: Settings, groups: Vec<(String, Settings)>) -> Self {
        Self { rule, settings, groups }
    }

    /// The optimiser of each group, and last that of all other parameters.
    pub(crate) fn resolved(&self) -> Result<Vec<whaam_train::Optimizer>> {
        let resolve = |own: &[(String, f64)]| {
            let mut optimizer = whaam_train::Optimizer::new(self.rule);
            self.settings
                .iter()
                .chain(own)
                .try_for_each(|(name, value)| optimizer.set(name, *value))?;
            Ok(optimizer)
        };
        self.groups.iter().map(|group| &group.1[..]).chain([&[][..]]).map(resolve).collect()
    }
}

macro_rules! argument {
    (betas) => {
        /// How much of each moment is kept from step to step. The default is `(0.9, 0.999)`.
        pub fn betas(mut self, betas: (f64, f64)) -> Self {
            self.0.settings.extend([("beta1".into(), betas.0), ("beta2".into(), betas.1)]);
            self
        }
    };
    (lr) => { argument!(lr: f64, "The learning rate."); };
    (weight_decay) => { argument!(weight_decay: f64, "How strongly weights are drawn towards 0."); };
    (eps) => { argument!(eps: f64, "What is added to the denominator."); };
    (momentum) => { argument!(momentum: f64, "How much of the last step's direction is kept."); };
    (dampening) => { argument!(dampening: f64, "The share of each gradient that is left out of the momentum."); };
    (nesterov) => { argument!(nesterov: bool, "Whether to use Nesterov's momentum."); };
    (amsgrad) => { argument!(amsgrad: bool, "Whether to divide by the largest second moment so far."); };
    (alpha) => { argument!(alpha: f64, "How much of the mean square is kept from step to step."); };
    (rho) => { argument!(rho: f64, "How much of the mean squares is kept from step to step."); };
    (centered) => { argument!(centered: bool, "Whether to divide by the variance instead of the mean square."); };
    (lr_decay) => { argument!(lr_decay: f64, "What each step adds to the divisor of the rate."); };
    (initial_accumulator_value) => { argument!(initial_accumulator_value: f64, "Where the sums of squares start."); };
    ($name:ident: $ty:ty, $doc:literal) => {
        #[doc = $doc]
        pub fn $name(mut self, value: $ty) -> Self {
            self.0.settings.push((stringify!($name).into(), f64::from(value)));
            self
        }
    };
}

macro_rules! optimizers {
    ($($(#[$doc:meta])* $name:ident = $rule:ident($($argument:ident),*);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name(Optimizer);

        impl $name {
            /// The optimiser with its defaults.
            pub fn new() -> Self {
                Self(Optimizer::of(Rule::$rule, Vec::new(), Vec::new()))
            }

            /// Gives the parameters that match `pattern` the arguments that are set on `settings`.
            /// The first group that matches a parameter wins.
            pub fn group(mut self, pattern: impl Into<String>, settings: Self) -> Self {
                self.0.groups.push((pattern.into(), settings.0.settings));
                self
            }

            argument!(lr);
            argument!(weight_decay);
            $(argument!($argument);)*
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

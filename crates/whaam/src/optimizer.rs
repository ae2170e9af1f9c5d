//! Optimisers, with PyTorch's argument names, defaults and formulas.

use whaam_train::Optimizer as Inner;

/// Any optimiser.
#[derive(Clone, Copy, Debug)]
pub struct Optimizer(pub(crate) Inner);

macro_rules! optimizer {
    ($(#[$doc:meta])* $name:ident, $variant:ident { $($fixed:ident: $value:expr)? },
        $($(#[$field_doc:meta])* $field:ident: $ty:ty = $default:expr),+) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[must_use]
        pub struct $name {
            $($field: $ty),+
        }

        impl $name {
            /// The optimiser with its defaults.
            pub fn new() -> Self {
                Self { $($field: $default),+ }
            }

            $(
                $(#[$field_doc])*
                #[doc = concat!("The default is `", stringify!($default), "`.")]
                pub fn $field(self, $field: $ty) -> Self {
                    Self { $field, ..self }
                }
            )+
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl From<$name> for Optimizer {
            fn from($name { $($field),+ }: $name) -> Self {
                Self(Inner::$variant { $($field,)+ $($fixed: $value)? })
            }
        }
    };
}

optimizer! {
    /// Stochastic gradient descent.
    SGD, Sgd {},
    /// The learning rate.
    lr: f64 = 1e-3,
    /// How much of the last step's direction is kept.
    momentum: f64 = 0.0,
    /// The share of each gradient that is left out of the momentum.
    dampening: f64 = 0.0,
    /// How much of each weight is added to its gradient.
    weight_decay: f64 = 0.0,
    /// Whether to use Nesterov's momentum.
    nesterov: bool = false
}

optimizer! {
    /// Adam.
    Adam, Adam { decoupled: false },
    /// The learning rate.
    lr: f64 = 1e-3,
    /// How much of each moment is kept from step to step.
    betas: (f64, f64) = (0.9, 0.999),
    /// What is added to the denominator.
    eps: f64 = 1e-8,
    /// How much of each weight is added to its gradient.
    weight_decay: f64 = 0.0
}

optimizer! {
    /// Adam with decoupled weight decay.
    AdamW, Adam { decoupled: true },
    /// The learning rate.
    lr: f64 = 1e-3,
    /// How much of each moment is kept from step to step.
    betas: (f64, f64) = (0.9, 0.999),
    /// What is added to the denominator.
    eps: f64 = 1e-8,
    /// The share of each weight that a step removes, for each unit of learning rate.
    weight_decay: f64 = 1e-2
}

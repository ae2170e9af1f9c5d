//! The built-in optimisers: each one's name, arguments, state and formula.
//!
//! Names, defaults and formulas are PyTorch's; Lamb follows You et al. (2020). No other Rust code
//! lists the rules: the command, the Python package and checkpoints find one by its name. To add an
//! optimiser, add a variant, put it in [`Rule::ALL`], and fill in the matches that fail to compile.

use std::str::FromStr;

use whaam_ir::{Error, Result, Val, error};

use super::update::{WeightUpdate, flushed};
use super::{Argument, Optimizer};

/// How gradients change the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Stochastic gradient descent, with or without momentum.
    Sgd,
    /// The mean of recent gradients, divided by their root mean square.
    Adam,
    /// Adam with decoupled weight decay.
    AdamW,
    /// Adam that divides by the largest recent gradient.
    Adamax,
    /// The gradient, divided by the root mean square of recent ones.
    RmsProp,
    /// The gradient, divided by the root of the sum of all squared gradients so far.
    Adagrad,
    /// RMSprop whose step size follows that of recent steps.
    Adadelta,
    /// AdamW whose step is scaled to the norm of each weight.
    Lamb,
}

// The moments: tensors in the shape of a weight, which a rule keeps from step to step. Checkpoints
// store them under these names, which must never change.
const MOMENTUM: &str = "momentum";
const FIRST_MOMENT: &str = "first_moment";
const SECOND_MOMENT: &str = "second_moment";
const LARGEST_SECOND_MOMENT: &str = "largest_second_moment";
const SECOND_MOMENT_OF_STEPS: &str = "second_moment_of_steps";
const INFINITY_NORM: &str = "infinity_norm";
const SUM_OF_SQUARES: &str = "sum_of_squares";

impl Rule {
    /// Every rule.
    pub const ALL: &[Self] = &[
        Self::Sgd,
        Self::Adam,
        Self::AdamW,
        Self::Adamax,
        Self::RmsProp,
        Self::Adagrad,
        Self::Adadelta,
        Self::Lamb,
    ];

    /// The name of its class. Checkpoints store it, so it must never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sgd => "SGD",
            Self::Adam => "Adam",
            Self::AdamW => "AdamW",
            Self::Adamax => "Adamax",
            Self::RmsProp => "RMSprop",
            Self::Adagrad => "Adagrad",
            Self::Adadelta => "Adadelta",
            Self::Lamb => "Lamb",
        }
    }

    /// Whether it finds the size of its steps itself, so that its learning rate is best left at 1.
    pub fn finds_step_size(self) -> bool {
        self == Self::Adadelta
    }

    /// Whether weight decay shrinks the weight directly. Otherwise it is added to the gradient.
    pub(super) fn decouples_weight_decay(self) -> bool {
        matches!(self, Self::AdamW | Self::Lamb)
    }

    /// Its arguments with their defaults, in the order in which the step takes them.
    pub(super) fn default_arguments(self) -> Vec<Argument> {
        let lr = |value| Argument::new("lr", value);
        let weight_decay = |value| Argument::new("weight_decay", value);
        let eps = |value| Argument::new("eps", value);
        let off = |name| Argument::new(name, 0.0);
        let beta1 = Argument::decay_rate("beta1", 0.9);
        let beta2 = Argument::decay_rate("beta2", 0.999);

        match self {
            Self::Sgd => {
                vec![
                    lr(1e-3),
                    weight_decay(0.0),
                    off("momentum"),
                    off("dampening"),
                    off("nesterov"),
                ]
            }
            Self::Adam => {
                vec![lr(1e-3), weight_decay(0.0), beta1, beta2, eps(1e-8), off("amsgrad")]
            }
            Self::AdamW => {
                vec![lr(1e-3), weight_decay(1e-2), beta1, beta2, eps(1e-8), off("amsgrad")]
            }
            Self::Adamax => vec![lr(2e-3), weight_decay(0.0), beta1, beta2, eps(1e-8)],
            Self::RmsProp => vec![
                lr(1e-2),
                weight_decay(0.0),
                Argument::decay_rate("alpha", 0.99),
                eps(1e-8),
                off("momentum"),
                off("centered"),
            ],
            Self::Adagrad => vec![
                lr(1e-2),
                weight_decay(0.0),
                off("lr_decay"),
                off("initial_accumulator_value"),
                eps(1e-10),
            ],
            Self::Adadelta => {
                vec![lr(1.0), weight_decay(0.0), Argument::decay_rate("rho", 0.9), eps(1e-6)]
            }
            Self::Lamb => vec![lr(1e-3), weight_decay(1e-2), beta1, beta2, eps(1e-6)],
        }
    }

    /// Advances the moments in `update`, and returns the direction of the step: the weight then
    /// becomes `weight - direction * lr`.
    pub(super) fn direction<'b>(self, update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
        match self {
            Self::Sgd => sgd(update),
            Self::Adam => adam(update),
            Self::AdamW => adamw(update),
            Self::Adamax => adamax(update),
            Self::RmsProp => rmsprop(update),
            Self::Adagrad => adagrad(update),
            Self::Adadelta => adadelta(update),
            Self::Lamb => lamb(update),
        }
    }
}

impl Optimizer {
    /// The names of the moments that it keeps for each weight. All start as zeros.
    pub(crate) fn moments(&self) -> Vec<&'static str> {
        let mut moments = match self.rule {
            Rule::Sgd => vec![],
            Rule::Adam | Rule::AdamW | Rule::Lamb => vec![FIRST_MOMENT, SECOND_MOMENT],
            Rule::Adamax => vec![FIRST_MOMENT, INFINITY_NORM],
            Rule::RmsProp => vec![SECOND_MOMENT],
            Rule::Adagrad => vec![SUM_OF_SQUARES],
            Rule::Adadelta => vec![SECOND_MOMENT, SECOND_MOMENT_OF_STEPS],
        };
        if self.uses("amsgrad") {
            moments.push(LARGEST_SECOND_MOMENT);
        }
        if self.uses("centered") {
            moments.push(FIRST_MOMENT);
        }
        if self.uses("momentum") {
            moments.push(MOMENTUM);
        }
        moments
    }

    /// Whether the IR's Adam op, which has a fused kernel, does the whole update instead of
    /// [`Rule::direction`].
    pub(super) fn is_fused_adam(&self) -> bool {
        matches!(self.rule, Rule::Adam | Rule::AdamW) && !self.uses("amsgrad")
    }
}

impl FromStr for Rule {
    type Err = Error;

    /// Letter case does not matter.
    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|rule| rule.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|rule| rule.name().to_lowercase()).collect();
            error!(Options, "expected one of {}", names.join(", "))
        })
    }
}

fn sgd<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    let gradient = update.gradient;
    if !update.uses("momentum") {
        return gradient;
    }

    // PyTorch does not dampen the first gradient.
    let is_past_first = update.step.greater(1.0);
    let share = is_past_first.select(1.0 - update.argument("dampening"), 1.0);
    let kept = update.moment(MOMENTUM) * update.argument("momentum");
    let momentum = update.set_moment(MOMENTUM, flushed(kept + gradient * share));

    if update.uses("nesterov") {
        gradient + momentum * update.argument("momentum")
    } else {
        momentum
    }
}

fn adam<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    let gradient = update.gradient;
    let mean = update.average_into(FIRST_MOMENT, gradient, "beta1");
    let mut mean_square = update.average_into(SECOND_MOMENT, gradient * gradient, "beta2");
    if update.uses("amsgrad") {
        let largest = update.moment(LARGEST_SECOND_MOMENT).max(mean_square);
        mean_square = update.set_moment(LARGEST_SECOND_MOMENT, largest);
    }

    let root_mean_square = (mean_square / update.bias_correction("beta2")).sqrt();
    let denominator = root_mean_square + update.argument("eps");
    mean / update.bias_correction("beta1") / denominator
}

fn adamw<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    adam(update) + update.weight * update.argument("weight_decay")
}

fn lamb<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    let direction = adamw(update);
    let [weight_norm, direction_norm] = update.norms([update.weight, direction]);
    let are_nonzero = weight_norm.greater(0.0) & direction_norm.greater(0.0);
    let trust_ratio = are_nonzero.select(weight_norm / direction_norm, 1.0);
    direction * trust_ratio
}

fn adamax<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    let gradient = update.gradient;
    let mean = update.average_into(FIRST_MOMENT, gradient, "beta1");
    let decayed = update.moment(INFINITY_NORM) * update.decay_rate("beta2");
    let largest = decayed.max(gradient.abs() + update.argument("eps"));
    update.set_moment(INFINITY_NORM, largest);
    mean / update.bias_correction("beta1") / largest
}

fn rmsprop<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    let gradient = update.gradient;
    let mut variance = update.average_into(SECOND_MOMENT, gradient * gradient, "alpha");
    if update.uses("centered") {
        let mean = update.average_into(FIRST_MOMENT, gradient, "alpha");
        // Rounding can leave the difference below 0, whose root would be NaN.
        variance = (variance - mean * mean).max(0.0);
    }

    let scaled = gradient / (variance.sqrt() + update.argument("eps"));
    if !update.uses("momentum") {
        return scaled;
    }
    let kept = update.moment(MOMENTUM) * update.argument("momentum");
    update.set_moment(MOMENTUM, flushed(kept + scaled))
}

fn adagrad<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    let gradient = update.gradient;
    let squares = update.moment(SUM_OF_SQUARES) + gradient * gradient;
    update.set_moment(SUM_OF_SQUARES, squares);

    // The stored sum starts at 0 like every moment, so its initial value is added here.
    let total = squares + update.argument("initial_accumulator_value");
    let scaled = gradient / (total.sqrt() + update.argument("eps"));
    scaled / ((update.step - 1.0) * update.argument("lr_decay") + 1.0)
}

fn adadelta<'b>(update: &mut WeightUpdate<'_, 'b>) -> Val<'b> {
    let gradient = update.gradient;
    let mean_square = update.average_into(SECOND_MOMENT, gradient * gradient, "rho");
    let recent_step = (update.moment(SECOND_MOMENT_OF_STEPS) + update.argument("eps")).sqrt();
    let direction = gradient * recent_step / (mean_square + update.argument("eps")).sqrt();
    update.average_into(SECOND_MOMENT_OF_STEPS, direction * direction, "rho");
    direction
}

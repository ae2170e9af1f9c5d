//! Adds one optimiser step to a graph.
//!
//! This is the part that all rules share: reading hyperparameters, weight decay, moving averages,
//! bias correction and the final `weight - direction * lr`. Each rule's formula is in `rule.rs`.

use whaam_ir::{Composite, Unary, Val};

use super::{Optimizer, Rule};
use crate::Peers;

/// `moment`, with zeros where it is nearly denormal. A moment whose gradient stays 0 would decay
/// into that range, where arithmetic is many times slower.
pub fn flushed(moment: Val<'_>) -> Val<'_> {
    let is_tiny = moment.abs().less(1e-36);
    (!is_tiny).select(moment, 0.0)
}

/// The step of one group of weights, which share an optimiser.
pub(crate) struct GroupUpdate<'a, 'b> {
    pub optimizer: &'a Optimizer,
    /// A scalar for each number of [`Optimizer::hyperparameters`].
    hyperparameters: Vec<Val<'b>>,
    /// The number of this step. The first is 1.
    step: Val<'b>,
    /// The last operand of [`Composite::Adam`], if that op does the update.
    fused_adam: Option<Val<'b>>,
}

/// The next values of a weight and of its moments.
pub(crate) struct Updated<'b> {
    pub weight: Val<'b>,
    pub moments: Vec<Val<'b>>,
}

impl<'a, 'b> GroupUpdate<'a, 'b> {
    pub fn new(optimizer: &'a Optimizer, hyperparameters: Vec<Val<'b>>, step: Val<'b>) -> Self {
        let mut group = Self { optimizer, hyperparameters, step, fused_adam: None };
        if optimizer.is_fused_adam() {
            group.fused_adam = Some(group.fused_adam_settings());
        }
        group
    }

    /// The argument called `name`. For a decay rate, that is 1 minus its value.
    fn hyperparameter(&self, name: &str) -> Val<'b> {
        let position = self.optimizer.position(name);
        self.hyperparameters[position.expect("a formula reads only its own rule's arguments")]
    }

    /// `1 - beta^step`, computed from `1 - beta` without the cancellation of the plain formula.
    fn bias_correction(&self, beta: &str) -> Val<'b> {
        let log_beta = (-self.hyperparameter(beta)).apply(Unary::Log1p);
        -(self.step * log_beta).apply(Unary::Expm1)
    }

    /// The vector of scalars that [`Composite::Adam`] takes. It is computed once for all weights.
    fn fused_adam_settings(&self) -> Val<'b> {
        let lr = self.hyperparameter("lr");
        let is_decoupled = f64::from(self.optimizer.rule == Rule::AdamW);
        let weight_factor = 1.0 - lr * self.hyperparameter("weight_decay") * is_decoupled;
        let first_correction = self.bias_correction("beta1");
        let second_correction = self.bias_correction("beta2");
        let settings = [
            self.hyperparameter("beta1"),
            self.hyperparameter("beta2"),
            self.hyperparameter("eps"),
            lr / first_correction,
            1.0 / second_correction.sqrt(),
            weight_factor,
        ];
        self.step.builder.concat(&settings.map(|scalar| scalar.unsqueeze(0)), 0)
    }

    /// Updates one weight. `moments` are those that [`Optimizer::moments`] names, in that order.
    pub fn apply(
        &self,
        weight: Val<'b>,
        moments: Vec<Val<'b>>,
        mut gradient: Val<'b>,
        peers: &dyn Peers<'b>,
    ) -> Updated<'b> {
        let rule = self.optimizer.rule;
        let dtype = weight.dtype();
        if self.optimizer.uses("weight_decay") && !rule.decouples_weight_decay() {
            gradient = gradient + weight * self.hyperparameter("weight_decay").cast(dtype);
        }

        if let Some(settings) = self.fused_adam {
            let operands = [weight, moments[0], moments[1], gradient, settings.cast(dtype)];
            let [weight, first, second] = weight.builder.ops(Composite::Adam, &operands);
            return Updated { weight, moments: vec![first, second] };
        }

        let step = self.step.cast(dtype);
        let mut update = WeightUpdate { group: self, peers, weight, gradient, step, moments };
        let direction = rule.direction(&mut update);
        Updated { weight: weight - direction * update.argument("lr"), moments: update.moments }
    }
}

/// What a rule's formula works with, for one weight. All of it has that weight's element type.
pub(super) struct WeightUpdate<'a, 'b> {
    group: &'a GroupUpdate<'a, 'b>,
    peers: &'a dyn Peers<'b>,
    pub weight: Val<'b>,
    /// It includes weight decay, unless the rule decouples that.
    pub gradient: Val<'b>,
    /// The number of this step. The first is 1.
    pub step: Val<'b>,
    moments: Vec<Val<'b>>,
}

impl<'b> WeightUpdate<'_, 'b> {
    /// Whether the rule has this argument, and it is not 0.
    pub fn uses(&self, argument: &str) -> bool {
        self.group.optimizer.uses(argument)
    }

    /// The value of an argument that is no decay rate.
    pub fn argument(&self, name: &str) -> Val<'b> {
        self.group.hyperparameter(name).cast(self.weight.dtype())
    }

    /// The value of a decay rate, such as `beta1`.
    pub fn decay_rate(&self, name: &str) -> Val<'b> {
        1.0 - self.argument(name)
    }

    /// What a moving average with this decay rate is divided by, to make up for starting at 0.
    pub fn bias_correction(&self, decay_rate: &str) -> Val<'b> {
        self.group.bias_correction(decay_rate).cast(self.weight.dtype())
    }

    fn moment_position(&self, name: &str) -> usize {
        let position = self.group.optimizer.moments().iter().position(|&moment| moment == name);
        position.expect("a formula reads only its own rule's moments")
    }

    pub fn moment(&self, name: &str) -> Val<'b> {
        self.moments[self.moment_position(name)]
    }

    /// Makes `value` the moment's next value, and returns it.
    pub fn set_moment(&mut self, name: &str, value: Val<'b>) -> Val<'b> {
        let position = self.moment_position(name);
        self.moments[position] = value;
        value
    }

    /// Moves the moving average `moment` towards `sample`, and returns its next value.
    pub fn average_into(&mut self, moment: &str, sample: Val<'b>, decay_rate: &str) -> Val<'b> {
        let average = self.moment(moment);
        let gap = sample - average;
        // The hyperparameter is 1 minus the decay rate, which is just the share of the new sample.
        let next = average + gap * self.argument(decay_rate);
        self.set_moment(moment, flushed(next))
    }

    /// The Euclidean norms of two tensors that go with the weight. They cover the whole weight, even
    /// if this rank has only a shard of it.
    pub fn norms(&self, tensors: [Val<'b>; 2]) -> [Val<'b>; 2] {
        let squares = tensors.map(|tensor| (tensor * tensor).sum_to(&[]));
        self.peers.sum_over_weight(squares).map(Val::sqrt)
    }
}

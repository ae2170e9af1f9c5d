//! The optimisers' formulas: PyTorch's, and for Lamb that of You et al. (2020).

use whaam_ir::{Composite, Unary, Val};

use crate::distributed::Peers;
use crate::{Optimizer, Rule};

/// One step of one optimiser, in a graph.
pub(crate) struct Update<'o, 'b> {
    optimizer: &'o Optimizer,
    /// The scalars of [`Optimizer::hyperparameters`].
    scalars: Vec<Val<'b>>,
    /// The first is 1.
    step: Val<'b>,
    /// What [`Composite::Adam`] takes, if that does the whole update.
    fused: Option<Val<'b>>,
}

/// Zeroes what is nearly denormal, since a moment that decays into that range slows every step.
pub fn flushed(moment: Val<'_>) -> Val<'_> {
    (!moment.abs().less(1e-36)).select(moment, 0.0)
}

impl<'o, 'b> Update<'o, 'b> {
    pub fn new(optimizer: &'o Optimizer, scalars: Vec<Val<'b>>, step: Val<'b>) -> Self {
        let mut update = Self { optimizer, scalars, step, fused: None };
        if matches!(optimizer.rule, Rule::Adam | Rule::AdamW) && !optimizer.has("amsgrad") {
            let [lr, decay, rate1, rate2, eps] =
                ["lr", "weight_decay", "beta1", "beta2", "eps"].map(|name| update.scalar(name));
            let kept = 1.0 - lr * decay * f64::from(optimizer.rule == Rule::AdamW);
            let (first, second) = (update.correction("beta1"), update.correction("beta2"));
            let packed = [rate1, rate2, eps, lr / first, 1.0 / second.sqrt(), kept];
            update.fused = Some(step.builder.concat(&packed.map(|x| x.unsqueeze(0)), 0));
        }
        update
    }

    fn scalar(&self, name: &str) -> Val<'b> {
        let position = self.optimizer.arguments.iter().position(|own| own.0 == name);
        self.scalars[position.expect("a formula reads only its own rule's arguments")]
    }

    /// `1 - beta^step`.
    fn correction(&self, beta: &str) -> Val<'b> {
        -(self.step * (-self.scalar(beta)).apply(Unary::Log1p)).apply(Unary::Expm1)
    }

    /// The names of the tensors that it keeps for each weight. Checkpoints hold them.
    pub fn moments(&self) -> Vec<&'static str> {
        let always: &[_] = match self.optimizer.rule {
            Rule::Sgd => &[],
            Rule::Adam | Rule::AdamW | Rule::Lamb => &["first_moment", "second_moment"],
            Rule::Adamax => &["first_moment", "infinity_norm"],
            Rule::RmsProp => &["second_moment"],
            Rule::Adagrad => &["sum_of_squares"],
            Rule::Adadelta => &["second_moment", "second_moment_of_steps"],
        };
        let optional = [
            ("amsgrad", "largest_second_moment"),
            ("centered", "first_moment"),
            ("momentum", "momentum"),
        ];
        let optional = optional.into_iter().filter(|own| self.optimizer.has(own.0));
        always.iter().copied().chain(optional.map(|own| own.1)).collect()
    }

    /// The next values of `state`, which is a weight followed by its moments.
    pub fn apply(
        &self,
        state: &[Val<'b>],
        gradient: Val<'b>,
        peers: Peers<'_, 'b>,
    ) -> Vec<Val<'b>> {
        let (w, optimizer) = (state[0], self.optimizer);
        let h = |name| self.scalar(name).cast(w.dtype());
        let correction = |beta| self.correction(beta).cast(w.dtype());
        let blend = |mean: Val<'b>, new: Val<'b>, share| flushed(mean + (new - mean) * h(share));
        let is_coupled = !matches!(optimizer.rule, Rule::AdamW | Rule::Lamb);
        let g = match is_coupled && optimizer.has("weight_decay") {
            true => gradient + w * h("weight_decay"),
            false => gradient,
        };
        if let Some(packed) = self.fused {
            let inputs = [state, &[g, packed.cast(w.dtype())]].concat();
            return w.builder.ops::<3>(Composite::Adam, &inputs).to_vec();
        }
        let (step, mut next) = (self.step.cast(w.dtype()), state.to_vec());
        let direction = match optimizer.rule {
            Rule::Sgd if !optimizer.has("momentum") => g,
            Rule::Sgd => {
                // The first gradient is not dampened.
                let share = step.greater(1.0).select(1.0 - h("dampening"), 1.0);
                next[1] = flushed(state[1] * h("momentum") + g * share);
                if optimizer.has("nesterov") { g + next[1] * h("momentum") } else { next[1] }
            }
            Rule::Adam | Rule::AdamW | Rule::Lamb => {
                (next[1], next[2]) = (blend(state[1], g, "beta1"), blend(state[2], g * g, "beta2"));
                if optimizer.has("amsgrad") {
                    next[3] = state[3].max(next[2]);
                }
                let spread = (next[next.len() - 1] / correction("beta2")).sqrt() + h("eps");
                let adam = next[1] / correction("beta1") / spread;
                let decayed = if is_coupled { adam } else { adam + w * h("weight_decay") };
                if optimizer.rule == Rule::Lamb {
                    decayed * trust(w, decayed, peers)
                } else {
                    decayed
                }
            }
            Rule::Adamax => {
                next[1] = blend(state[1], g, "beta1");
                next[2] = (state[2] * (1.0 - h("beta2"))).max(g.abs() + h("eps"));
                next[1] / correction("beta1") / next[2]
            }
            Rule::RmsProp => {
                next[1] = blend(state[1], g * g, "alpha");
                let mut variance = next[1];
                if optimizer.has("centered") {
                    next[2] = blend(state[2], g, "alpha");
                    variance = (variance - next[2] * next[2]).max(0.0);
                }
                let (scaled, last) = (g / (variance.sqrt() + h("eps")), state.len() - 1);
                if optimizer.has("momentum") {
                    next[last] = flushed(state[last] * h("momentum") + scaled);
                }
                if optimizer.has("momentum") { next[last] } else { scaled }
            }
            Rule::Adagrad => {
                next[1] = state[1] + g * g;
                let spread = (next[1] + h("initial_accumulator_value")).sqrt() + h("eps");
                g / spread / ((step - 1.0) * h("lr_decay") + 1.0)
            }
            Rule::Adadelta => {
                next[1] = blend(state[1], g * g, "rho");
                let change = g * (state[2] + h("eps")).sqrt() / (next[1] + h("eps")).sqrt();
                next[2] = blend(state[2], change * change, "rho");
                change
            }
        };
        next[0] = w - direction * h("lr");
        next
    }
}

/// The ratio of the two norms, or 1 where either is 0.
fn trust<'b>(weight: Val<'b>, direction: Val<'b>, peers: Peers<'_, 'b>) -> Val<'b> {
    let [own, step] =
        peers.over_weight([weight, direction].map(|x| (x * x).sum_to(&[]))).map(Val::sqrt);
    (own.greater(0.0) & step.greater(0.0)).select(own / step, 1.0)
}

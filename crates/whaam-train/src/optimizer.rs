//! Optimisers, with PyTorch's formulas. Every hyperparameter is a run-time input.

use whaam_ir::{Composite, Result, Unary, Val, ensure};

/// How gradients change the weights.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are PyTorch's arguments")]
pub enum Optimizer {
    /// Stochastic gradient descent.
    Sgd { lr: f64, momentum: f64, dampening: f64, weight_decay: f64, nesterov: bool },
    /// Adam, or AdamW if the weight decay is `decoupled` from the gradient.
    Adam { lr: f64, betas: (f64, f64), eps: f64, weight_decay: f64, decoupled: bool },
}

impl Optimizer {
    /// The learning rate.
    pub fn lr_mut(&mut self) -> &mut f64 {
        match self {
            Self::Sgd { lr, .. } | Self::Adam { lr, .. } => lr,
        }
    }

    /// The values of the run-time inputs. Each beta comes as its distance from 1, which single
    /// precision holds far better.
    pub fn hyperparameters(&self) -> Vec<f64> {
        match *self {
            Self::Sgd { lr, momentum, dampening, weight_decay, .. } => {
                vec![lr, weight_decay, momentum, dampening]
            }
            Self::Adam { lr, betas, eps, weight_decay, .. } => {
                vec![lr, weight_decay, 1.0 - betas.0, 1.0 - betas.1, eps]
            }
        }
    }

    /// Fails if a hyperparameter is out of range.
    pub fn validate(&self) -> Result<()> {
        let at_least_zero = |name: &str, value: f64| {
            let valid = value >= 0.0 && (value as f32).is_finite();
            ensure!(valid, Options, "{name} must be a finite number, at least 0; found {value}");
            Ok(())
        };
        let (Self::Sgd { lr, weight_decay, .. } | Self::Adam { lr, weight_decay, .. }) = *self;
        at_least_zero("the learning rate", lr)?;
        at_least_zero("weight_decay", weight_decay)?;
        match *self {
            Self::Sgd { momentum, dampening, nesterov, .. } => {
                let valid = !nesterov || (momentum > 0.0 && dampening == 0.0);
                ensure!(valid, Options, "nesterov needs a momentum and no dampening");
                at_least_zero("momentum", momentum).and(at_least_zero("dampening", dampening))
            }
            Self::Adam { betas, eps, .. } => {
                let valid = (0.0..1.0).contains(&betas.0) && (0.0..1.0).contains(&betas.1);
                ensure!(valid, Options, "betas must be at least 0 and below 1; found {betas:?}");
                at_least_zero("eps", eps)
            }
        }
    }

    /// The names of the tensors that it keeps for each weight.
    pub(crate) fn moments(&self) -> &'static [&'static str] {
        match self {
            Self::Sgd { momentum: 0.0, .. } => &[],
            Self::Sgd { .. } => &["momentum"],
            Self::Adam { .. } => &["first_moment", "second_moment"],
        }
    }

    /// The scalars that all updates of one step share. The first `step` is 1.
    pub(crate) fn coefficients<'b>(
        &self,
        hyperparameters: &[Val<'b>],
        step: Val<'b>,
    ) -> Vec<Val<'b>> {
        match (self, hyperparameters) {
            (&Self::Adam { decoupled, .. }, &[lr, weight_decay, rate1, rate2, eps]) => {
                let correction =
                    |rate: Val<'b>| -(step * (-rate).apply(Unary::Log1p)).apply(Unary::Expm1);
                let decay = 1.0 - lr * weight_decay * f64::from(decoupled);
                let second = 1.0 / correction(rate2).apply(Unary::Sqrt);
                let packed = [rate1, rate2, eps, lr / correction(rate1), second, decay];
                vec![step.builder.concat(&packed.map(|x| x.unsqueeze(0)), 0), weight_decay]
            }
            _ => [hyperparameters, &[step]].concat(),
        }
    }

    /// The next values of `state`, which is a weight followed by its moments.
    pub(crate) fn update<'b>(
        &self,
        state: &[Val<'b>],
        gradient: Val<'b>,
        coefficients: &[Val<'b>],
    ) -> Vec<Val<'b>> {
        let w = state[0];
        let coefficient = |index: usize| coefficients[index].cast(w.dtype());
        let gradient = match *self {
            Self::Adam { decoupled: true, .. }
            | Self::Adam { weight_decay: 0.0, .. }
            | Self::Sgd { weight_decay: 0.0, .. } => gradient,
            _ => gradient + w * coefficient(1),
        };
        match (*self, state) {
            (Self::Adam { .. }, _) => {
                let inputs = [state, &[gradient, coefficient(0)]].concat();
                w.builder.ops::<3>(Composite::Adam, &inputs).to_vec()
            }
            (Self::Sgd { nesterov, .. }, &[_, velocity]) => {
                let [lr, momentum, dampening, step] = [0, 2, 3, 4].map(coefficient);
                // The first gradient is not dampened.
                let share = step.greater(1.0).select(1.0 - dampening, 1.0);
                let velocity = velocity * momentum + gradient * share;
                let direction = if nesterov { gradient + velocity * momentum } else { velocity };
                vec![w - direction * lr, velocity]
            }
            _ => vec![w - gradient * coefficient(0)],
        }
    }
}

//! The formulas of PopART's optimisers.

use whaam_ir::{Composite, DType, Result, Unary, Val};
use whaam_train::flushed;

use super::optimizer::{Form, Optimizer, Rule, Values};

/// A tensor that an optimiser keeps for a weight.
pub(super) struct Kept {
    /// What its name starts with.
    pub prefix: &'static str,
    /// `None` for a count of the steps.
    pub dtype: Option<DType>,
    pub starts_at_one: bool,
}

/// The update of one weight.
pub(super) struct Update<'o, 'b> {
    form: &'o Form,
    values: &'o Values,
    /// The hyperparameters from this weight's first on.
    numbers: Val<'b>,
    loss_scale: Val<'b>,
}

impl<'o, 'b> Update<'o, 'b> {
    pub fn new(
        optimizer: &'o Optimizer,
        weight: &str,
        hyperparameters: Val<'b>,
        loss_scale: Val<'b>,
    ) -> Self {
        let (values, first) = optimizer.values(weight);
        let numbers = hyperparameters.narrow(0, first, values.len());
        Self { form: &optimizer.form, values, numbers, loss_scale }
    }

    fn has(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| !value.is_always(0.0))
    }

    fn number(&self, name: &str, like: Val<'b>) -> Val<'b> {
        let position = self.values.keys().position(|own| own == name);
        let missing =
            || like.builder.fail(whaam_ir::error!(Internal, "the optimiser lacks {name}"));
        position.map_or_else(missing, |at| self.numbers.layer(0, at).cast(like.dtype()))
    }

    fn is_corrected(&self) -> bool {
        matches!(self.form.rule, Rule::Adam | Rule::AdaMax | Rule::Lamb)
    }

    /// What is kept for a weight of this type.
    pub fn kept(&self, weight: DType) -> Result<Vec<Kept>> {
        use Rule::{AdaDelta, AdaGrad, CenteredRmsProp, CombinedSgd, RmsProp, SeparateSgd};
        let (rule, has_momentum) = (self.form.rule, self.has("momentum"));
        let is_there = match rule {
            CombinedSgd | SeparateSgd => [has_momentum, false, false],
            AdaGrad | RmsProp => [true, false, has_momentum],
            CenteredRmsProp | AdaDelta => [true, true, has_momentum],
            _ => [true, true, false],
        };
        let prefixes =
            [if rule == CombinedSgd { "Accl___" } else { "Accl1___" }, "Accl2___", "Accl3___"];
        let tensor = |at: usize| {
            let dtype = Some(self.form.dtype(at + 1, weight)?);
            Ok(Kept { prefix: prefixes[at], dtype, starts_at_one: at == 0 && self.form.is_tf })
        };
        let count = self.is_corrected().then_some(Ok(Kept {
            prefix: "Step___",
            dtype: None,
            starts_at_one: false,
        }));
        (0..3).filter(|&at| is_there[at]).map(tensor).chain(count).collect()
    }

    /// The next values of `state`, which is a weight and what is kept for it, all of the gradient's type.
    pub fn apply(&self, state: &[Val<'b>], gradient: Val<'b>) -> Vec<Val<'b>> {
        let decay =
            self.has("weightDecay").then(|| state[0] * self.number("weightDecay", gradient));
        let is_sgd = matches!(self.form.rule, Rule::CombinedSgd | Rule::SeparateSgd);
        let (g, decay) = match decay {
            Some(decay) if is_sgd || self.form.is_l2 => (gradient + decay, None),
            _ => (gradient, decay),
        };
        match self.form.rule {
            _ if is_sgd => self.sgd(state, g),
            Rule::AdaGrad | Rule::RmsProp | Rule::CenteredRmsProp | Rule::AdaDelta => {
                self.adaptive(state, g, decay)
            }
            _ => self.adam(state, g, decay),
        }
    }

    fn sgd(&self, state: &[Val<'b>], g: Val<'b>) -> Vec<Val<'b>> {
        let (w, h) = (state[0], |name| self.number(name, g));
        let Some(&velocity) = state.get(1) else {
            let share = h("nesterov")
                .greater(0.0)
                .select(g.builder.scalar(g.dtype(), 1.0), 1.0 - h("dampening"));
            return vec![w - g * (h("learningRate") * share)];
        };
        let scale = h("velocityScaling");
        let velocity = flushed(velocity * h("momentum") + g * (scale * (1.0 - h("dampening"))));
        let mut direction = velocity / scale;
        if self.has("nesterov") {
            direction = h("nesterov").greater(0.0).select(g + direction * h("momentum"), direction);
        }
        vec![w - direction * h("learningRate"), velocity]
    }

    fn adam(&self, state: &[Val<'b>], g: Val<'b>, decay: Option<Val<'b>>) -> Vec<Val<'b>> {
        let (w, rule, h) = (state[0], self.form.rule, |name| self.number(name, g));
        let (step, one) = (state.get(3).map(|&step| step + 1.0), g.builder.scalar(g.dtype(), 1.0));
        let correction = |beta| {
            step.map_or(one, |step| -(step * (-h(beta)).apply(Unary::Log1p)).apply(Unary::Expm1))
        };
        let scale = self.form.is_scaled.then(|| self.loss_scale.cast(g.dtype()));
        let scales = [scale, scale.map(|own| if rule == Rule::AdaMax { own } else { own * own })];
        let [m, v] =
            [0, 1].map(|at| scales[at].map_or(state[1 + at], |scale| state[1 + at] / scale));
        let mut next = if matches!(rule, Rule::Adam | Rule::AdamNoBias) {
            let lr = h("learningRate");
            let kept = if decay.is_some() { 1.0 - lr * h("weightDecay") } else { one };
            let packed = [
                h("beta1"),
                h("beta2"),
                h("eps"),
                lr / correction("beta1"),
                1.0 / correction("beta2").sqrt(),
                kept,
            ];
            let packed = g.builder.concat(&packed.map(|x| x.unsqueeze(0)), 0);
            g.builder.ops(Composite::Adam, &[w, m, v, g, packed])
        } else {
            let m = flushed(m + (g - m) * h("beta1"));
            let v = flushed(if rule == Rule::AdaMax {
                (v * (1.0 - h("beta2"))).max(g.abs())
            } else {
                v + (g * g - v) * h("beta2")
            });
            let spread = if rule == Rule::AdaMax { v } else { (v / correction("beta2")).sqrt() };
            let u = m / correction("beta1") / (spread + h("eps"));
            let u = decay.map_or(u, |decay| u + decay);
            let trust = || {
                let [own, change] = [w, u].map(|x| (x * x).sum_to(&[]).sqrt());
                let own = own.min(h("maxWeightNorm"));
                (own.greater(0.0) & change.greater(0.0)).select(own / change, 1.0)
            };
            [w - u * (h("learningRate") * if rule == Rule::AdaMax { one } else { trust() }), m, v]
        };
        (0..2).for_each(|at| {
            next[1 + at] = scales[at].map_or(next[1 + at], |scale| next[1 + at] * scale)
        });
        next.into_iter().chain(step).collect()
    }

    fn adaptive(&self, state: &[Val<'b>], g: Val<'b>, decay: Option<Val<'b>>) -> Vec<Val<'b>> {
        let (w, mut next, h) = (state[0], state.to_vec(), |name| self.number(name, g));
        let average = |mean: Val<'b>, new: Val<'b>| flushed(mean + (new - mean) * h("alpha"));
        let root =
            |x: Val<'b>| if self.form.is_tf { (x + h("eps")).sqrt() } else { x.sqrt() + h("eps") };
        next[1] = if self.form.rule == Rule::AdaGrad {
            state[1] + g * g
        } else {
            average(state[1], g * g)
        };
        let mut u = match self.form.rule {
            Rule::CenteredRmsProp => {
                next[2] = average(state[2], g);
                g / root((next[1] - next[2] * next[2]).max(0.0))
            }
            Rule::AdaDelta => {
                let u = g * (state[2] + h("eps")).sqrt() / (next[1] + h("eps")).sqrt();
                next[2] = average(state[2], u * u);
                u
            }
            _ => g / root(next[1]),
        };
        let (last, mut lr) = (state.len() - 1, Some(h("learningRate")));
        if self.has("momentum") {
            let early = lr.take_if(|_| self.form.is_tf);
            u = flushed(state[last] * h("momentum") + early.map_or(u, |lr| u * lr));
            next[last] = u;
        }
        let u = decay.map_or(u, |decay| u + decay);
        next[0] = w - lr.map_or(u, |lr| u * lr);
        next
    }
}

//! The formulas by which PopART's optimisers update one weight.
//!
//! They differ from PyTorch's, and so from whaam's own, in details such as where epsilon goes. Here `g`
//! is the gradient, and a *moment* is any tensor of the weight's shape that the optimiser keeps.

use whaam_ir::{Composite, DType, Result, Tensor, TensorType, Unary, Val, error};
use whaam_train::flushed;

use super::{Hyperparameters, Optimizer, Rule, Structure};
use crate::request::names;

/// A tensor that an optimiser keeps for a weight.
pub(crate) struct StateTensor {
    /// Its name is this and then the weight's.
    pub prefix: &'static str,
    pub ty: TensorType,
    /// `None` stands for zeros.
    pub initial: Option<Tensor>,
}

/// The optimiser as it applies to one weight.
pub(crate) struct WeightUpdate<'o, 'b> {
    structure: &'o Structure,
    /// The weight's numbers when the program is built, which tell the terms that are always zero.
    stated: &'o Hyperparameters,
    /// The same numbers at run time, as a vector.
    numbers: Val<'b>,
    loss_scale: Val<'b>,
    /// The gradient's type, in which everything is computed.
    dtype: DType,
}

impl<'o, 'b> WeightUpdate<'o, 'b> {
    /// `input_vector` holds all of the optimiser's numbers at run time.
    pub fn new(
        optimizer: &'o Optimizer,
        weight_name: &str,
        input_vector: Val<'b>,
        loss_scale: Val<'b>,
        dtype: DType,
    ) -> Self {
        let (stated, start) = optimizer.numbers_of(weight_name);
        let numbers = input_vector.narrow(0, start, stated.len());
        Self { structure: &optimizer.structure, stated, numbers, loss_scale, dtype }
    }

    /// What the optimiser keeps for a weight of this type: its moments, and then any count of steps.
    pub fn state_tensors(&self, weight: &TensorType) -> Result<Vec<StateTensor>> {
        let rule = self.structure.rule;
        let has_momentum = self.may_be_nonzero("momentum");
        let has_moment = match rule {
            Rule::CombinedSgd | Rule::SeparateSgd => [has_momentum, false, false],
            Rule::AdaGrad | Rule::RmsProp => [true, false, has_momentum],
            Rule::CenteredRmsProp | Rule::AdaDelta => [true, true, has_momentum],
            Rule::Adam | Rule::AdamNoBias | Rule::AdaMax | Rule::Lamb | Rule::LambNoBias => {
                [true, true, false]
            }
        };

        let mut tensors = Vec::new();
        for moment in (0..has_moment.len()).filter(|&moment| has_moment[moment]) {
            let prefix =
                if rule == Rule::CombinedSgd { names::VELOCITY } else { names::MOMENTS[moment] };
            let dtype = self.structure.moment_dtype(moment, weight.dtype)?;
            let ty = TensorType::new(dtype, weight.shape.clone());
            // TensorFlow starts the mean of the squares at 1.
            let starts_at_one = moment == 0 && self.structure.is_tensorflow_variant;
            let initial = if starts_at_one { Some(ones(&ty)?) } else { None };
            tensors.push(StateTensor { prefix, ty, initial });
        }
        // Only the correction of the moments' bias needs the count.
        if matches!(rule, Rule::Adam | Rule::AdaMax | Rule::Lamb) {
            let ty = TensorType::new(DType::F32, []);
            tensors.push(StateTensor { prefix: names::STEP_COUNT, ty, initial: None });
        }
        Ok(tensors)
    }

    /// The next weight, followed by the next value of each of the [`state_tensors`](Self::state_tensors).
    pub fn apply(&self, weight: Val<'b>, state: &[Val<'b>], mut g: Val<'b>) -> Vec<Val<'b>> {
        let rule = self.structure.rule;
        let is_sgd = matches!(rule, Rule::CombinedSgd | Rule::SeparateSgd);
        // What is left here is added to the direction after the moments have seen the gradient.
        let mut decay = None;
        if self.may_be_nonzero("weightDecay") {
            let term = weight * self.number("weightDecay");
            if is_sgd || self.structure.adds_decay_to_gradient {
                g = g + term;
            } else {
                decay = Some(term);
            }
        }
        match rule {
            Rule::CombinedSgd | Rule::SeparateSgd => match state.first() {
                Some(&velocity) => self.sgd_with_momentum(weight, velocity, g),
                None => vec![self.sgd(weight, g)],
            },
            Rule::AdaGrad | Rule::RmsProp | Rule::CenteredRmsProp | Rule::AdaDelta => {
                self.adaptive(weight, state, g, decay)
            }
            Rule::Adam | Rule::AdamNoBias | Rule::AdaMax | Rule::Lamb | Rule::LambNoBias => {
                self.adam_family(weight, state, g, decay)
            }
        }
    }

    fn may_be_nonzero(&self, name: &str) -> bool {
        self.stated.get(name).is_some_and(|number| !number.is_always(0.0))
    }

    /// The scalar that has the number called `name` at run time.
    fn number(&self, name: &str) -> Val<'b> {
        match self.stated.keys().position(|key| key == name) {
            Some(position) => self.numbers.layer(0, position).cast(self.dtype),
            None => self.numbers.builder.fail(error!(Internal, "the optimiser lacks {name}")),
        }
    }

    /// 1 minus one of the [`DECAY_RATES`](super::DECAY_RATES), which is how the program gets those.
    fn one_minus(&self, decay_rate: &str) -> Val<'b> {
        self.number(decay_rate)
    }

    fn one(&self) -> Val<'b> {
        self.numbers.builder.scalar(self.dtype, 1.0)
    }
}

/// SGD.
impl<'b> WeightUpdate<'_, 'b> {
    /// The same as with a momentum of zero, but without a velocity to store.
    fn sgd(&self, weight: Val<'b>, g: Val<'b>) -> Val<'b> {
        // Nesterov's direction starts with the gradient itself, which is not dampened.
        let is_nesterov = self.number("nesterov").greater(0.0);
        let undampened = is_nesterov.select(self.one(), 1.0 - self.number("dampening"));
        weight - g * (self.number("learningRate") * undampened)
    }

    fn sgd_with_momentum(&self, weight: Val<'b>, velocity: Val<'b>, g: Val<'b>) -> Vec<Val<'b>> {
        // The velocity is stored times this scale, so that it fits f16.
        let scale = self.number("velocityScaling");
        let kept = velocity * self.number("momentum");
        let velocity = flushed(kept + g * (scale * (1.0 - self.number("dampening"))));
        let mut direction = velocity / scale;
        if self.may_be_nonzero("nesterov") {
            let is_nesterov = self.number("nesterov").greater(0.0);
            direction = is_nesterov.select(g + direction * self.number("momentum"), direction);
        }
        vec![weight - direction * self.number("learningRate"), velocity]
    }
}

/// The operands of an update of the Adam family.
struct AdamOperands<'b> {
    weight: Val<'b>,
    g: Val<'b>,
    /// The moving average of the gradient.
    mean: Val<'b>,
    /// The moving average of its square. In AdaMax, the decaying maximum of its magnitude.
    variance: Val<'b>,
    /// The number of this step, from 1, if the averages' bias is corrected.
    step: Option<Val<'b>>,
    /// Weight decay that is not in the gradient.
    decay: Option<Val<'b>>,
    /// The scalar 1.
    one: Val<'b>,
}

/// Adam, AdaMax and Lamb.
impl<'b> WeightUpdate<'_, 'b> {
    fn adam_family(
        &self,
        weight: Val<'b>,
        state: &[Val<'b>],
        g: Val<'b>,
        decay: Option<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let step = state.get(2).map(|&count| count + 1.0);
        let one = self.one();
        let scales = self.moment_scales();
        let [mean, variance] = match scales {
            Some([mean_scale, variance_scale]) => {
                [state[0] / mean_scale, state[1] / variance_scale]
            }
            None => [state[0], state[1]],
        };

        let operands = AdamOperands { weight, g, mean, variance, step, decay, one };
        let [weight, mut mean, mut variance] = match self.structure.rule {
            Rule::Adam | Rule::AdamNoBias => self.adam(&operands),
            _ => self.adamax_or_lamb(&operands),
        };

        if let Some([mean_scale, variance_scale]) = scales {
            mean = mean * mean_scale;
            variance = variance * variance_scale;
        }
        [weight, mean, variance].into_iter().chain(step).collect()
    }

    /// The factors that the two moments are stored with, if they keep the loss scale.
    fn moment_scales(&self) -> Option<[Val<'b>; 2]> {
        if !self.structure.scales_moments {
            return None;
        }
        let scale = self.loss_scale.cast(self.dtype);
        Some([scale, if self.structure.rule == Rule::AdaMax { scale } else { scale * scale }])
    }

    /// `1 - beta ^ step`, which an average that started at zero is divided by.
    fn bias_correction(&self, operands: &AdamOperands<'b>, beta: &str) -> Val<'b> {
        let Some(step) = operands.step else { return operands.one };
        // Written so that it stays precise for a beta near 1.
        let log_beta = (-self.one_minus(beta)).apply(Unary::Log1p);
        -(step * log_beta).apply(Unary::Expm1)
    }

    /// The next weight and moments, by whaam's own composite, which has a fused kernel.
    fn adam(&self, operands: &AdamOperands<'b>) -> [Val<'b>; 3] {
        let &AdamOperands { weight, g, mean, variance, decay, one, .. } = operands;
        let rate = self.number("learningRate");
        let weight_factor =
            if decay.is_some() { 1.0 - rate * self.number("weightDecay") } else { one };
        let scalars = [
            self.one_minus("beta1"),
            self.one_minus("beta2"),
            self.number("eps"),
            rate / self.bias_correction(operands, "beta1"),
            1.0 / self.bias_correction(operands, "beta2").sqrt(),
            weight_factor,
        ];
        let packed = g.builder.concat(&scalars.map(|scalar| scalar.unsqueeze(0)), 0);
        g.builder.ops(Composite::Adam, &[weight, mean, variance, g, packed])
    }

    /// The next weight and moments.
    fn adamax_or_lamb(&self, operands: &AdamOperands<'b>) -> [Val<'b>; 3] {
        let &AdamOperands { weight, g, mean, variance, decay, one, .. } = operands;
        let is_adamax = self.structure.rule == Rule::AdaMax;
        let mean = flushed(mean + (g - mean) * self.one_minus("beta1"));
        let variance = flushed(if is_adamax {
            (variance * (1.0 - self.one_minus("beta2"))).max(g.abs())
        } else {
            variance + (g * g - variance) * self.one_minus("beta2")
        });
        let magnitude = if is_adamax {
            variance
        } else {
            (variance / self.bias_correction(operands, "beta2")).sqrt()
        };

        let corrected_mean = mean / self.bias_correction(operands, "beta1");
        let mut direction = corrected_mean / (magnitude + self.number("eps"));
        if let Some(decay) = decay {
            direction = direction + decay;
        }
        let rate = self.number("learningRate");
        let trust = if is_adamax { one } else { self.trust_ratio(weight, direction) };
        [weight - direction * (rate * trust), mean, variance]
    }

    /// Lamb's factor, which gives the direction the norm of the weight, up to `maxWeightNorm`.
    fn trust_ratio(&self, weight: Val<'b>, direction: Val<'b>) -> Val<'b> {
        let [weight_norm, direction_norm] = [weight, direction].map(|x| (x * x).sum_to(&[]).sqrt());
        let weight_norm = weight_norm.min(self.number("maxWeightNorm"));
        let is_defined = weight_norm.greater(0.0) & direction_norm.greater(0.0);
        is_defined.select(weight_norm / direction_norm, 1.0)
    }
}

/// AdaGrad, RMSProp and AdaDelta.
impl<'b> WeightUpdate<'_, 'b> {
    /// The state is the gradient's squares, then for two of the rules a second average, and then the
    /// velocity if there is momentum.
    fn adaptive(
        &self,
        weight: Val<'b>,
        state: &[Val<'b>],
        g: Val<'b>,
        decay: Option<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let rule = self.structure.rule;
        let squares =
            if rule == Rule::AdaGrad { state[0] + g * g } else { self.average(state[0], g * g) };
        let mut next_state = vec![squares];
        let mut direction = match rule {
            Rule::CenteredRmsProp => {
                let mean = self.average(state[1], g);
                next_state.push(mean);
                // Rounding can make the variance slightly negative.
                g / self.root_with_epsilon((squares - mean * mean).max(0.0))
            }
            Rule::AdaDelta => {
                let squared_deltas = state[1];
                let scaled = g * (squared_deltas + self.number("eps")).sqrt();
                let delta = scaled / (squares + self.number("eps")).sqrt();
                next_state.push(self.average(squared_deltas, delta * delta));
                delta
            }
            _ => g / self.root_with_epsilon(squares),
        };

        let rate = self.number("learningRate");
        let has_momentum = self.may_be_nonzero("momentum");
        // TensorFlow's velocity has the learning rate in it.
        let velocity_has_rate = has_momentum && self.structure.is_tensorflow_variant;
        if has_momentum {
            let kept = state[state.len() - 1] * self.number("momentum");
            let added = if velocity_has_rate { direction * rate } else { direction };
            direction = flushed(kept + added);
            next_state.push(direction);
        }
        if let Some(decay) = decay {
            direction = direction + decay;
        }
        let change = if velocity_has_rate { direction } else { direction * rate };
        [vec![weight - change], next_state].concat()
    }

    /// The next value of a moving average with the decay rate `alpha`.
    fn average(&self, average: Val<'b>, sample: Val<'b>) -> Val<'b> {
        flushed(average + (sample - average) * self.one_minus("alpha"))
    }

    /// A square root that is kept from zero. TensorFlow adds epsilon under the root.
    fn root_with_epsilon(&self, x: Val<'b>) -> Val<'b> {
        if self.structure.is_tensorflow_variant {
            (x + self.number("eps")).sqrt()
        } else {
            x.sqrt() + self.number("eps")
        }
    }
}

fn ones(ty: &TensorType) -> Result<Tensor> {
    let shape = ty.sizes()?;
    Tensor::from_floats(ty.dtype, &shape, std::iter::repeat_n(1.0, shape.iter().product()))
}

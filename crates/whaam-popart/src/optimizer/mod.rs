//! The settings of PopART's optimisers: SGD, the Adam family and the adaptive ones.
//!
//! An optimiser has a [`Structure`], which the program is built around, and numbers such as the learning
//! rate. The numbers reach the program as one input vector, so they can change without a new compilation.
//! The [`formulas`] turn both into the update of a weight.

pub(crate) mod formulas;

use std::collections::BTreeMap;

use serde::Deserialize;
use whaam_ir::{DType, Result, ensure, error};

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Optimizer {
    pub structure: Structure,
    pub loss_scaling: Hyperparameter,
    /// The numbers of the weights that have none of their own.
    defaults: Hyperparameters,
    /// The numbers of the others, by the weight's name. Each lists all numbers.
    specifics: BTreeMap<String, Hyperparameters>,
}

/// All that cannot change during a session.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct Structure {
    pub rule: Rule,
    /// Whether weight decay is added to the gradient, as L2 regularisation. Otherwise it is applied to
    /// the weight, as in AdamW.
    pub adds_decay_to_gradient: bool,
    /// Whether RMSProp is TensorFlow's variant.
    pub is_tensorflow_variant: bool,
    /// Whether Adam's moments are stored with the loss scale in them, so that they fit f16.
    pub scales_moments: bool,
    /// The name of the gradient accumulator's type, unless that is the weight's.
    accumulator_type: Option<String>,
    /// The same for each of the up to three moments.
    moment_types: [Option<String>; 3],
    /// They apply one after the other.
    pub clips: Vec<NormClip>,
}

/// The formula of the update. The names are those of PopART's modes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) enum Rule {
    /// PopART's two forms of SGD differ here only in the name of the velocity.
    CombinedSgd,
    SeparateSgd,
    Adam,
    AdamNoBias,
    AdaMax,
    Lamb,
    LambNoBias,
    AdaGrad,
    #[serde(rename = "RMSProp")]
    RmsProp,
    #[serde(rename = "CenteredRMSProp")]
    CenteredRmsProp,
    AdaDelta,
}

/// Bounds the joint norm of some weights' gradients.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct NormClip {
    /// `None` stands for all weights that train.
    pub weights: Option<Vec<String>>,
    pub max_norm: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Hyperparameter {
    value: f64,
    /// Whether the user promises never to change it. A term that is always zero can then be left out.
    is_constant: bool,
}

impl Hyperparameter {
    pub fn is_always(self, value: f64) -> bool {
        self.is_constant && self.value == value
    }
}

/// One weight's numbers, by PopART's names such as `learningRate`. The input vector has them in this
/// map's order.
type Hyperparameters = BTreeMap<String, Hyperparameter>;

/// The decay rates of moving averages. They reach the program as their distance from 1, because single
/// precision holds 0.001 far better than 0.999.
const DECAY_RATES: [&str; 3] = ["beta1", "beta2", "alpha"];

impl Optimizer {
    /// All numbers with their names, in the order of the input vector: the loss scale, the defaults,
    /// and each weight's own.
    fn named_numbers(&self) -> Vec<(&str, Hyperparameter)> {
        let mut numbers = vec![("lossScaling", self.loss_scaling)];
        for set in std::iter::once(&self.defaults).chain(self.specifics.values()) {
            numbers.extend(set.iter().map(|(name, &number)| (name.as_str(), number)));
        }
        numbers
    }

    /// The elements of the input vector.
    pub fn input_vector(&self) -> Vec<f64> {
        let mut vector = Vec::new();
        for (name, Hyperparameter { value, .. }) in self.named_numbers() {
            vector.push(if DECAY_RATES.contains(&name) { 1.0 - value } else { value });
        }
        vector
    }

    /// The numbers of `weight`, and where they start in the input vector.
    fn numbers_of(&self, weight: &str) -> (&Hyperparameters, usize) {
        const DEFAULTS_START: usize = 1;

        let mut start = DEFAULTS_START + self.defaults.len();
        for (name, numbers) in &self.specifics {
            if name == weight {
                return (numbers, start);
            }
            start += numbers.len();
        }
        (&self.defaults, DEFAULTS_START)
    }

    /// Fails unless a program that was built for this optimiser can go on with `next`.
    pub fn check_replaceable_by(&self, next: &Self) -> Result<()> {
        ensure!(
            self.structure == next.structure,
            Options,
            "the new optimiser differs in its kind, its modes, its types or its clipping"
        );
        let old_weights: Vec<_> = self.specifics.keys().collect();
        let new_weights: Vec<_> = next.specifics.keys().collect();
        ensure!(
            old_weights == new_weights,
            Options,
            "the new optimiser must have specific values for {old_weights:?}, but has them for {new_weights:?}"
        );
        for ((name, old), (_, new)) in self.named_numbers().into_iter().zip(next.named_numbers()) {
            ensure!(
                old.is_constant == new.is_constant,
                Options,
                "{name} cannot become constant, or cease to be"
            );
            ensure!(
                !old.is_constant || old.value == new.value,
                Options,
                "{name} is constant, so it cannot change from {} to {}",
                old.value,
                new.value
            );
        }
        Ok(())
    }
}

impl Structure {
    /// The type in which the gradients of a weight of type `weight` accumulate.
    pub fn accumulator_dtype(&self, weight: DType) -> Result<DType> {
        state_dtype(self.accumulator_type.as_deref(), weight)
    }

    /// The type of one of the moments of a weight of type `weight`.
    fn moment_dtype(&self, moment: usize, weight: DType) -> Result<DType> {
        state_dtype(self.moment_types[moment].as_deref(), weight)
    }
}

fn state_dtype(stated: Option<&str>, weight: DType) -> Result<DType> {
    let Some(name) = stated else { return Ok(weight) };
    let dtype = DType::from_name(name).filter(|dtype| dtype.is_float() && dtype.size() > 1);
    dtype.ok_or_else(|| error!(Options, "an optimiser cannot keep its state in {name}"))
}

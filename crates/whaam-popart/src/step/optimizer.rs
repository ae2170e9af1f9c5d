//! The settings of PopART's optimisers.

use std::collections::BTreeMap;

use serde::Deserialize;
use whaam_ir::{DType, Result, ensure, error};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(super) enum Rule {
    /// With the two names that PopART gives its velocity, whose updates are the same.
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

/// A number, and whether it can never change.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(super) struct Value(pub f64, pub bool);

impl Value {
    pub fn is_always(self, number: f64) -> bool {
        self == Self(number, true)
    }
}

/// One weight's numbers, by PopART's names.
pub(super) type Values = BTreeMap<String, Value>;

/// Bounds the joint norm of some weights' gradients, or of all.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Clip {
    pub weights: Option<Vec<String>>,
    pub largest: f64,
}

/// All that the program is built around.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Form {
    pub rule: Rule,
    /// Whether weight decay is added to the gradient.
    pub is_l2: bool,
    /// Whether RMSProp is TensorFlow's.
    pub is_tf: bool,
    /// Whether Adam's moments keep the loss scale.
    pub is_scaled: bool,
    /// The types of the accumulator and of three more tensors, where not the weight's.
    types: [Option<String>; 4],
    pub clips: Vec<Clip>,
}

impl Form {
    pub fn dtype(&self, which: usize, weight: DType) -> Result<DType> {
        let Some(name) = &self.types[which] else { return Ok(weight) };
        let found = DType::from_name(name).filter(|own| own.is_float() && own.size() > 1);
        found.ok_or_else(|| error!(Options, "an optimiser cannot keep its state in {name}"))
    }
}

/// One of PopART's optimisers.
#[derive(Clone, Debug, Deserialize)]
pub struct Optimizer {
    pub(super) form: Form,
    pub(super) loss_scaling: Value,
    defaults: Values,
    pub(super) specifics: BTreeMap<String, Values>,
}

impl Optimizer {
    fn all(&self) -> impl Iterator<Item = (&str, Value)> {
        let own = [&self.defaults].into_iter().chain(self.specifics.values()).flatten();
        [("lossScaling", self.loss_scaling)]
            .into_iter()
            .chain(own.map(|(name, value)| (name.as_str(), *value)))
    }

    /// The run-time inputs, starting with the loss scale. A kept share comes as its distance from 1,
    /// which single precision holds far better.
    pub fn hyperparameters(&self) -> impl Iterator<Item = f64> {
        self.all().map(|(name, Value(number, _))| match name {
            "beta1" | "beta2" | "alpha" => 1.0 - number,
            _ => number,
        })
    }

    /// The numbers of `weight`, and where they start among the hyperparameters.
    pub(super) fn values(&self, weight: &str) -> (&Values, usize) {
        let mut first = 1 + self.defaults.len();
        for (name, values) in &self.specifics {
            if name == weight {
                return (values, first);
            }
            first += values.len();
        }
        (&self.defaults, 1)
    }

    /// Fails unless a program that was built for this can go on with `next`.
    pub fn admits(&self, next: &Self) -> Result<()> {
        ensure!(
            self.form == next.form,
            Options,
            "the new optimiser differs in its kind, its modes, its types or its clipping"
        );
        let names = |own: &Self| own.specifics.keys().cloned().collect::<Vec<_>>();
        ensure!(
            names(self) == names(next),
            Options,
            "the new optimiser must have specific values for {:?}, but has them for {:?}",
            names(self),
            names(next)
        );
        for ((name, old), (_, new)) in self.all().zip(next.all()) {
            ensure!(old.1 == new.1, Options, "{name} cannot become constant, or cease to be");
            ensure!(
                !old.1 || old.0 == new.0,
                Options,
                "{name} is constant, so it cannot change from {} to {}",
                old.0,
                new.0
            );
        }
        Ok(())
    }
}

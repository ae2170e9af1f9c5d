//! Chooses which weights train, from the options `train`, `freeze` and `lora`.
//!
//! By default every parameter that can train does. With `train` or `lora`, only the named ones, the
//! adapters and a new head do. `freeze` has the last word. Weights are named by globs, such as
//! `encoder.*.bias`, which may match the name in the file or the one in the source model.

use whaam_edit::{Adapter, Layer};
use whaam_ir::ensure;
use whaam_onnx::Parameter;

use crate::model::metadata::Key;
use crate::{Model, Options, Result};

/// How many names an error shows as examples of what a pattern could match.
const EXAMPLE_COUNT: usize = 6;

/// Low-rank adapters on linear layers. An export adds them to float weights, and keeps them as a
/// side branch beside quantised ones.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoRA {
    pub(crate) rank: usize,
    pub(crate) alpha: Option<f64>,
    pub(crate) targets: Vec<String>,
}

impl LoRA {
    /// Adapters of this rank on every linear layer but those that give an output.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: None, targets: Vec::new() }
    }

    /// Scales the adapters by `alpha / rank`. The default is the rank.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha: Some(alpha), ..self }
    }

    /// Adapts only the weights whose name or origin matches this glob or an earlier one.
    pub fn target(mut self, pattern: impl Into<String>) -> Self {
        self.targets.push(pattern.into());
        self
    }

    /// A new adapter for each targeted layer of `model`.
    pub(crate) fn adapters(&self, model: &Model, seed: u64) -> Result<Vec<Adapter>> {
        let scale = self.alpha.map_or(1.0, |alpha| alpha / self.rank as f64);
        let is_valid = self.rank > 0 && scale > 0.0 && scale.is_finite();
        ensure!(is_valid, Options, "LoRA needs a rank and an alpha above 0");

        // A new head trains in full, so it needs no adapter.
        let head_weights = model.untrained()?;
        let mut layers = whaam_edit::linear_layers(&model.document);
        layers.retain(|layer| !head_weights.contains(&layer.name));
        ensure!(!layers.is_empty(), Options, "LoRA needs linear layers, and the model has none");

        let is_target = self.targets_among(&layers)?;
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut adapters = Vec::new();
        for (layer, is_target) in layers.into_iter().zip(is_target) {
            if is_target {
                adapters.push(Adapter::new(layer, self.rank, scale, &mut rng)?);
            }
        }
        Ok(adapters)
    }

    /// For each of `layers`, whether it gets an adapter.
    fn targets_among(&self, layers: &[Layer]) -> Result<Vec<bool>> {
        if self.targets.is_empty() {
            // The last layers are left alone, unless the model has no others.
            let all_are_last = layers.iter().all(|layer| layer.is_last);
            return Ok(layers.iter().map(|layer| all_are_last || !layer.is_last).collect());
        }

        let names: Vec<_> = layers.iter().map(WeightNames::of_layer).collect();
        let mut is_target = vec![false; layers.len()];
        for pattern in &self.targets {
            for position in matching(pattern, "weight of a linear layer", &names)? {
                is_target[position] = true;
            }
        }
        Ok(is_target)
    }
}

impl Model {
    /// The names of the weights of a new head.
    pub(crate) fn untrained(&self) -> Result<Vec<String>> {
        Ok(self.recorded(Key::Untrained)?.unwrap_or_default())
    }

    /// Adds the parameters of `adapters`, and marks those that `options` select as trainable.
    pub(crate) fn select(&mut self, options: &Options, adapters: Vec<Parameter>) -> Result<()> {
        let head_weights = self.untrained()?;
        let trains_all = options.train.is_empty() && options.lora.is_none();
        let parameters = &mut self.table.parameters;
        let mut trains = Vec::new();
        for parameter in parameters.iter() {
            let is_selected = trains_all || head_weights.contains(&parameter.name);
            trains.push(parameter.trainable && is_selected);
        }
        parameters.extend(adapters);
        trains.resize(parameters.len(), true);

        for pattern in &options.train {
            for position in trained_by(pattern, parameters)? {
                trains[position] = true;
            }
        }
        for pattern in &options.freeze {
            for position in parameters_matching(pattern, parameters)? {
                trains[position] = false;
            }
        }

        for (parameter, trains) in parameters.iter_mut().zip(trains) {
            parameter.trainable = trains;
        }
        Ok(())
    }
}

/// The positions of the parameters that one pattern of the option `train` selects.
///
/// A broad pattern such as `encoder.*` also matches constants, which must stay as they are. But one
/// that matches only such tensors can mean nothing else, so it makes them train.
fn trained_by(pattern: &str, parameters: &[Parameter]) -> Result<Vec<usize>> {
    let mut found = parameters_matching(pattern, parameters)?;
    if found.iter().any(|&position| parameters[position].trainable) {
        found.retain(|&position| parameters[position].trainable);
        return Ok(found);
    }
    for &position in &found {
        let Parameter { name, ty, is_variable, reason, .. } = &parameters[position];
        // The graph itself updates a variable, and floats of one byte are too coarse for updates.
        let can_train = !is_variable && ty.dtype.size() >= 2;
        ensure!(can_train, Options, "'{name}' cannot train: {reason}");
    }
    Ok(found)
}

/// The positions of the parameters that the glob `pattern` matches. There must be one.
pub(crate) fn parameters_matching(pattern: &str, parameters: &[Parameter]) -> Result<Vec<usize>> {
    let names: Vec<_> = parameters.iter().map(WeightNames::of_parameter).collect();
    matching(pattern, "parameter", &names)
}

/// The names by which a pattern may match a weight.
struct WeightNames<'n> {
    /// The name in the file, such as `onnx::MatMul_812`.
    name: &'n str,
    /// The name in the source model, such as `encoder.query.weight`.
    origin: Option<&'n str>,
}

impl<'n> WeightNames<'n> {
    fn of_parameter(parameter: &'n Parameter) -> Self {
        Self { name: &parameter.name, origin: parameter.origin.as_deref() }
    }

    fn of_layer(layer: &'n Layer) -> Self {
        Self { name: &layer.name, origin: layer.origin.as_deref() }
    }
}

/// The positions of the `weights` that the glob `pattern` matches. It is an error if there is none,
/// in which such a weight is called `what`.
fn matching(pattern: &str, what: &str, weights: &[WeightNames<'_>]) -> Result<Vec<usize>> {
    // A name with brackets in it is no glob for itself, so equal names match too.
    let glob = globset::Glob::new(pattern).map(|glob| glob.compile_matcher());
    let matches =
        |name: &str| name == pattern || glob.as_ref().is_ok_and(|glob| glob.is_match(name));

    let mut found = Vec::new();
    for (position, weight) in weights.iter().enumerate() {
        if matches(weight.name) || weight.origin.is_some_and(matches) {
            found.push(position);
        }
    }
    let examples = weights.iter().take(EXAMPLE_COUNT);
    let examples: Vec<_> = examples.map(|weight| weight.origin.unwrap_or(weight.name)).collect();
    ensure!(
        !found.is_empty(),
        Options,
        "the pattern '{pattern}' matches no {what}. It must match a whole name, and the first are {examples:?}"
    );
    Ok(found)
}

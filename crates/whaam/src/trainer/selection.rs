//! Chooses what trains.

use whaam_edit::Adapter;
use whaam_ir::{ensure, error};
use whaam_onnx::Parameter;

use crate::model::metadata::Key;
use crate::{Model, Options, Result};

/// Low-rank adapters on linear layers. An export adds them to float weights, and keeps them as a
/// side branch beside quantised ones.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoRA {
    pub(crate) rank: usize,
    pub(crate) alpha: Option<f64>,
    pub(crate) targets: Vec<String>,
}

/// The positions of those `named` whose name or origin matches the glob `pattern`. There must be one.
pub(crate) fn matching<'n>(
    pattern: &str,
    what: &str,
    named: impl Iterator<Item = (&'n String, &'n Option<String>)> + Clone,
) -> Result<Vec<usize>> {
    let glob = globset::Glob::new(pattern).map(|glob| glob.compile_matcher());
    let matches =
        |name: &String| name == pattern || glob.as_ref().is_ok_and(|glob| glob.is_match(name));
    let found = named
        .clone()
        .enumerate()
        .filter(|(_, (name, origin))| matches(name) || origin.iter().any(matches));
    let found: Vec<_> = found.map(|own| own.0).collect();
    let some = || {
        named
            .clone()
            .take(6)
            .map(|(name, origin)| origin.as_ref().unwrap_or(name))
            .collect::<Vec<_>>()
    };
    ensure!(
        !found.is_empty(),
        Options,
        "the pattern '{pattern}' matches no {what}. It must match a whole name, and the first are {:?}",
        some()
    );
    Ok(found)
}

pub(crate) fn parameters_matching(pattern: &str, parameters: &[Parameter]) -> Result<Vec<usize>> {
    matching(pattern, "parameter", parameters.iter().map(|own| (&own.name, &own.origin)))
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

    pub(crate) fn adapters(&self, model: &Model, seed: u64) -> Result<Vec<Adapter>> {
        let scale = self.alpha.map_or(1.0, |alpha| alpha / self.rank as f64);
        ensure!(
            self.rank > 0 && scale > 0.0 && scale.is_finite(),
            Options,
            "LoRA needs a rank and an alpha above 0"
        );
        let (mut layers, new) = (whaam_edit::linear_layers(&model.document), model.untrained()?);
        layers.retain(|layer| !new.contains(&layer.name));
        let all_are_last = layers.iter().all(|layer| layer.is_last);
        let mut is_chosen: Vec<_> = layers
            .iter()
            .map(|layer| self.targets.is_empty() && (all_are_last || !layer.is_last))
            .collect();
        is_chosen
            .first()
            .ok_or_else(|| error!(Options, "LoRA needs linear layers, and the model has none"))?;
        for pattern in &self.targets {
            let named = layers.iter().map(|layer| (&layer.name, &layer.origin));
            matching(pattern, "weight of a linear layer", named)?
                .into_iter()
                .for_each(|at| is_chosen[at] = true);
        }
        let mut rng = fastrand::Rng::with_seed(seed);
        let chosen = layers.into_iter().zip(is_chosen).filter(|own| own.1);
        chosen.map(|(layer, _)| Adapter::new(layer, self.rank, scale, &mut rng)).collect()
    }
}

impl Model {
    /// The names of the weights of a new head.
    #[doc(hidden)]
    pub fn untrained(&self) -> Result<Vec<String>> {
        Ok(self.recorded(Key::Untrained)?.unwrap_or_default())
    }

    /// Adds the parameters of `adapters`, and marks those that `options` select as trainable.
    pub(crate) fn select(&mut self, options: &Options, adapters: Vec<Parameter>) -> Result<()> {
        let (new, parameters) = (self.untrained()?, &mut self.table.parameters);
        let by_default = options.train.is_empty() && options.lora.is_none();
        let mut trains: Vec<_> = parameters
            .iter()
            .map(|own| own.trainable && (by_default || new.contains(&own.name)))
            .collect();
        parameters.extend(adapters);
        trains.resize(parameters.len(), true);
        for pattern in &options.train {
            let found = parameters_matching(pattern, parameters)?;
            let overrides = found.iter().all(|&at| !parameters[at].trainable);
            for at in found {
                let Parameter { name, ty, trainable, is_variable, reason, .. } = &parameters[at];
                ensure!(
                    !overrides || (!is_variable && ty.dtype.size() >= 2),
                    Options,
                    "'{name}' cannot train: {reason}"
                );
                trains[at] |= overrides || *trainable;
            }
        }
        for pattern in &options.freeze {
            parameters_matching(pattern, parameters)?.into_iter().for_each(|at| trains[at] = false);
        }
        parameters
            .iter_mut()
            .zip(trains)
            .for_each(|(parameter, trains)| parameter.trainable = trains);
        Ok(())
    }
}

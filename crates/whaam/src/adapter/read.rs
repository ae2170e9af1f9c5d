//! Reads PEFT's folder, and finds the layer of a model for each of its modules.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use whaam_edit::{Adapter, Layer, Reach};
use whaam_ir::{DType, Tensor, bail, ensure};

use super::config::{Config, ends_with_path};
use super::{CONFIG_FILE, FACTOR_SUFFIXES, MODULE_PREFIX, OTHER_MODEL, TENSOR_FILE};
use crate::model::folder::read_settings;
use crate::trainer::checkpoint::read_file;
use crate::{Model, Result};

/// The contents of PEFT's folder.
pub(crate) struct PeftAdapter {
    config: Config,
    /// A and B in f32, by the name of their module.
    modules: BTreeMap<String, [Tensor; 2]>,
}

impl PeftAdapter {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let settings = read_settings(folder, CONFIG_FILE)?;
        ensure!(!settings.is_null(), Data, "the folder has no {CONFIG_FILE}, so it is not PEFT's");
        let config = Config::new(&settings).map_err(|error| error.within(CONFIG_FILE))?;
        let path = folder.join(TENSOR_FILE);
        ensure!(
            path.exists() || !folder.join("adapter_model.bin").exists(),
            Unsupported,
            "adapter_model.bin is a Python pickle; save it again with safe_serialization=True"
        );
        let tensors = read_file(&path).map_err(|error| error.within(TENSOR_FILE))?.tensors;

        let mut modules = BTreeMap::new();
        for name in tensors.keys() {
            // With an adapter on the head, PEFT also saves the head's own weights, which it never trains.
            if name.contains(".base_layer.") {
                continue;
            }
            let Some(stem) = FACTOR_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix))
            else {
                bail!(
                    Unsupported,
                    "it has '{name}', and whaam reads only adapters of linear layers"
                );
            };
            let factor = |suffix: &str| {
                let Some(tensor) = tensors.get(&format!("{stem}{suffix}")) else {
                    bail!(Data, "it has '{name}', but no '{stem}{suffix}'");
                };
                let is_matrix = tensor.shape().len() == 2 && tensor.dtype().is_float();
                ensure!(is_matrix, Unsupported, "'{stem}' is not the adapter of a linear layer");
                let floats = tensor.view().cast(DType::F32)?;
                let is_finite = floats.as_slice::<f32>()?.iter().all(|value| value.is_finite());
                ensure!(is_finite, Data, "'{stem}{suffix}' holds NaN or an infinity");
                Ok(floats)
            };
            let module = stem.strip_prefix(MODULE_PREFIX).unwrap_or(stem);
            if !modules.contains_key(module) {
                let factors = [factor(FACTOR_SUFFIXES[0])?, factor(FACTOR_SUFFIXES[1])?];
                modules.insert(module.to_string(), factors);
            }
        }
        ensure!(!modules.is_empty(), Data, "{TENSOR_FILE} holds no adapters");
        Ok(Self { config, modules })
    }

    /// Its modules as adapters on the layers of the repaired `model`, or on parts of those.
    pub fn adapters_for(&self, model: &Model) -> Result<Vec<Adapter>> {
        let mut layers = whaam_edit::linear_layers(&model.document, Reach::All);
        layers.extend(layers.iter().flat_map(Layer::parts).collect::<Vec<_>>());

        let mut adapters = Vec::new();
        let mut taken = HashSet::new();
        for (module, [a, b]) in &self.modules {
            let scale = self.config.scale(module, a.shape()[0])?;
            let positions = layers_of(module, &layers)?;
            let outputs: usize = positions.iter().map(|&at| layers[at].out_features).sum();
            let inputs = layers[positions[0]].in_features;
            ensure!(
                a.shape()[1] == inputs && b.shape()[0] == outputs,
                Data,
                "{OTHER_MODEL}: its '{module}' has {} inputs and {} outputs, and this model's {inputs} and {outputs}",
                a.shape()[1],
                b.shape()[0]
            );

            let mut first_row = 0;
            for position in positions {
                ensure!(taken.insert(position), Data, "{OTHER_MODEL}: '{module}' is there twice");
                let layer = layers[position].clone();
                let rows = first_row..first_row + layer.out_features;
                first_row = rows.end;
                let factors = [a.clone(), whaam_edit::rows_of(b, rows)?];
                let adapter = Adapter::with_factors(layer, scale, factors);
                adapters.push(adapter.map_err(|error| error.within(module))?);
            }
        }

        // An adapter of a shallower model of the same width would fit but for this.
        for (position, layer) in layers.iter().enumerate() {
            let name = layer.standard_name.as_deref().unwrap_or(layer.module_name());
            let is_in_a_block = name.split('.').any(|part| part.parse::<usize>().is_ok());
            ensure!(
                taken.contains(&position) || !is_in_a_block || !self.config.targets(name),
                Data,
                "{OTHER_MODEL}: its target_modules take in this model's '{name}', for which it has nothing"
            );
        }
        Ok(with_parts_joined(adapters, &layers))
    }
}

/// Undoes the splitting of whaam's own adapters on those `layers` that merge queries, keys and values.
fn with_parts_joined(mut adapters: Vec<Adapter>, layers: &[Layer]) -> Vec<Adapter> {
    for layer in layers.iter().filter(|layer| layer.part.is_none()) {
        let is_part =
            |adapter: &Adapter| adapter.layer.name == layer.name && adapter.layer.part.is_some();
        let mut parts: Vec<_> = adapters.iter().filter(|adapter| is_part(adapter)).collect();
        parts.sort_by_key(|adapter| adapter.layer.part.map(|part| part.start));
        if let Some(whole) = Adapter::joined(layer, &parts) {
            adapters.retain(|adapter| !is_part(adapter));
            adapters.push(whole);
        }
    }
    adapters
}

/// The positions of the `layers` that compute the outputs of `module`, in their order.
fn layers_of(module: &str, layers: &[Layer]) -> Result<Vec<usize>> {
    let by_standard_name =
        |name: &str| layers.iter().position(|layer| layer.standard_name.as_deref() == Some(name));
    let source_name = |position: usize| layers[position].origin.as_deref()?.strip_suffix(".weight");
    let exact = (0..layers.len()).find(|&position| source_name(position) == Some(module));
    if let Some(position) = exact.or_else(|| by_standard_name(module)) {
        return Ok(vec![position]);
    }
    // GenAI's builder takes this layer of Phi-3 apart.
    if let Some(mlp) = module.strip_suffix("gate_up_proj")
        && let Some(gate) = by_standard_name(&format!("{mlp}gate_proj"))
        && let Some(up) = by_standard_name(&format!("{mlp}up_proj"))
    {
        return Ok(vec![gate, up]);
    }

    // The model may have been exported inside a wrapper, or without its head.
    let mut positions = Vec::from_iter(0..layers.len());
    positions.retain(|&position| {
        source_name(position)
            .is_some_and(|name| ends_with_path(name, module) || ends_with_path(module, name))
    });
    match positions[..] {
        [_] => Ok(positions),
        [first, second, ..] => bail!(
            Data,
            "its '{module}' could be this model's '{}' or '{}'",
            layers[first].module_name(),
            layers[second].module_name()
        ),
        [] if layers.iter().all(|layer| layer.origin.is_none()) => bail!(
            Data,
            "{OTHER_MODEL}, or the model's file has lost the names of its layers: none is known as '{module}'"
        ),
        [] => bail!(Data, "{OTHER_MODEL}: this one has no linear layer '{module}'"),
    }
}

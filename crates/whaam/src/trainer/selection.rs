//! Chooses which weights train, from the options `train`, `freeze` and `lora`.
//!
//! By default every parameter that can train does. With `train` or `lora`, only the named ones, the
//! adapters and a new head do. `freeze` has the last word. Weights are named by globs, such as
//! `encoder.*.bias`, which may match the name in the file or the one in the source model.
//!
//! Weights in Constant nodes are no parameters until they have been made initializers. That happens
//! to all of them in a model without other weights, and else only to those that a pattern asks for.
//! Quantised weights are chosen by the same rule, and come first.

use std::collections::HashSet;

use whaam_edit::{Adapter, ByteWeight, ConstantKind, FloatConstant, Layer, Reach};
use whaam_ir::{bail, ensure, error};
use whaam_onnx::{Parameter, Pattern};

use crate::model::metadata::Key;
use crate::model::{Repaired, trainable_count};
use crate::trainer::quantized::{fixed_weights, why_fixed};
use crate::{BatchNorm, Error, Model, Options, Repair, Result};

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
    /// Whether merged queries, keys and values get an adapter each.
    splits_merged_layers: bool,
}

impl LoRA {
    /// Adapters of this rank on every linear layer but those that give an output.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: None, targets: Vec::new(), splits_merged_layers: false }
    }

    /// Scales the adapters by `alpha / rank`. The default is the rank.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha: Some(alpha), ..self }
    }

    /// Adapts only the weights whose name or origin matches this glob or an earlier one. Where the file
    /// has lost a transformer's names, Llama's stand in for them, such as `*q_proj*`.
    pub fn target(mut self, pattern: impl Into<String>) -> Self {
        self.targets.push(pattern.into());
        self
    }

    pub(crate) fn splitting_merged_layers(self) -> Self {
        Self { splits_merged_layers: true, ..self }
    }

    /// A new adapter for each targeted layer of `model`.
    pub(crate) fn adapters(&self, model: &Model, reach: Reach, seed: u64) -> Result<Vec<Adapter>> {
        let scale = self.alpha.map_or(1.0, |alpha| alpha / self.rank as f64);
        let is_valid = self.rank > 0 && scale > 0.0 && scale.is_finite();
        ensure!(is_valid, Options, "LoRA needs a rank and an alpha above 0");

        let mut rng = fastrand::Rng::with_seed(seed);
        let layers = self.layers(model, reach)?.into_iter();
        layers.map(|layer| Adapter::new(layer, self.rank, scale, &mut rng)).collect()
    }

    /// The targeted layers of `model`.
    pub(crate) fn layers(&self, model: &Model, reach: Reach) -> Result<Vec<Layer>> {
        // A new head trains in full, so it needs no adapter.
        let head_weights = model.untrained()?;
        let mut layers = whaam_edit::linear_layers(&model.document, reach);
        layers.retain(|layer| !head_weights.contains(&layer.name));
        ensure!(
            !layers.is_empty(),
            Options,
            "LoRA needs linear layers, and the model has none: no matmul is by a stored matrix"
        );
        if self.targets.is_empty() && layers.iter().any(|layer| !layer.is_last_resort) {
            layers.retain(|layer| !layer.is_last_resort);
        }

        if self.targets.is_empty() {
            // The last layers are left alone, unless the model has no others.
            if layers.iter().any(|layer| !layer.is_last) {
                layers.retain(|layer| !layer.is_last);
            }
        } else {
            layers = self.targets_among(&layers)?;
        }
        if self.splits_merged_layers {
            layers = layers.iter().flat_map(parts_or_whole).collect();
        }
        Ok(layers)
    }

    /// Those of `layers`, or of their parts, that the patterns choose.
    fn targets_among(&self, layers: &[Layer]) -> Result<Vec<Layer>> {
        let names: Vec<_> = layers.iter().map(WeightNames::of_layer).collect();
        let mut chosen = Vec::new();
        // Patterns that all match the file's own names choose what they always have.
        if self.targets.iter().all(|pattern| !matches_of(pattern, &names).is_empty()) {
            for pattern in &self.targets {
                chosen.extend(matches_of(pattern, &names));
            }
            return Ok(at_positions(layers, chosen));
        }

        let parts: Vec<_> = layers.iter().flat_map(parts_or_whole).collect();
        let standard: Vec<_> = parts.iter().map(standard_weight_name).collect();
        let mut part_names = Vec::new();
        for (part, standard) in parts.iter().zip(&standard) {
            let names = WeightNames::of_layer(part);
            // The name of a merged layer, qkv_proj, would make `*v_proj*` choose all three parts.
            let name = if part.part.is_some() { part.module_name() } else { names.name };
            part_names.push(WeightNames { name, origin: standard.as_deref().or(names.origin) });
        }
        for pattern in &self.targets {
            let mut found = matches_of(pattern, &part_names);
            if found.is_empty() {
                let wholes = matches_of(pattern, &names);
                let is_chosen =
                    |part: &Layer| wholes.iter().any(|&whole| layers[whole].name == part.name);
                found.extend((0..parts.len()).filter(|&position| is_chosen(&parts[position])));
            }
            if found.is_empty() {
                return Err(no_match(pattern, "weight of a linear layer", &part_names));
            }
            chosen.extend(found);
        }
        Ok(at_positions(&parts, chosen))
    }
}

fn parts_or_whole(layer: &Layer) -> Vec<Layer> {
    let parts = layer.parts();
    if parts.is_empty() { vec![layer.clone()] } else { parts }
}

fn standard_weight_name(layer: &Layer) -> Option<String> {
    layer.standard_name.as_ref().map(|module| format!("{module}.weight"))
}

/// The `layers` at these `positions`, in their own order and each once.
fn at_positions(layers: &[Layer], mut positions: Vec<usize>) -> Vec<Layer> {
    positions.sort_unstable();
    positions.dedup();
    positions.into_iter().map(|position| layers[position].clone()).collect()
}

impl Model {
    /// The names of the weights of a new head.
    pub(crate) fn untrained(&self) -> Result<Vec<String>> {
        Ok(self.recorded(Key::Untrained)?.unwrap_or_default())
    }

    /// Adds the parameters of `adapters`, and marks those that `options` select as trainable.
    pub(crate) fn select(
        &mut self,
        options: &Options,
        reach: Reach,
        adapters: Vec<Parameter>,
    ) -> Result<()> {
        let head_weights = self.untrained()?;
        let trains_all = options.train.is_empty() && options.lora.is_none();
        let mut trains = Vec::new();
        for parameter in &self.table.parameters {
            let is_selected = trains_all || head_weights.contains(&parameter.name);
            trains.push(parameter.trainable && is_selected);
        }
        self.table.parameters.extend(adapters);
        let parameters = &self.table.parameters;
        trains.resize(parameters.len(), true);

        for pattern in &options.train {
            for position in self.trained_by(pattern, reach)? {
                trains[position] = true;
            }
        }
        let mut frozen = HashSet::new();
        for pattern in &options.freeze {
            frozen.extend(parameters_matching(pattern, parameters)?);
        }
        for &position in &frozen {
            trains[position] = false;
        }
        if trains_all && options.repair != Repair::None && !trains.contains(&true) {
            for (position, parameter) in parameters.iter().enumerate() {
                trains[position] =
                    parameter.quantization().is_some() && !frozen.contains(&position);
            }
        }

        for (parameter, trains) in self.table.parameters.iter_mut().zip(trains) {
            parameter.trainable = trains;
        }
        self.keep_scales_positive()
    }

    /// The positions of the parameters that one pattern of the option `train` selects.
    ///
    /// A broad pattern such as `encoder.*` also matches constants, which must stay as they are. But one
    /// that matches only such tensors can mean nothing else, so it makes them train.
    fn trained_by(&self, pattern: &str, reach: Reach) -> Result<Vec<usize>> {
        let parameters = &self.table.parameters;
        let names: Vec<_> = parameters.iter().map(WeightNames::of_parameter).collect();
        let mut found = matches_of(pattern, &names);
        let is_weight = |position: &usize| {
            parameters[*position].trainable || parameters[*position].quantization().is_some()
        };
        if found.iter().any(is_weight) {
            found.retain(is_weight);
            return Ok(found);
        }

        // A pattern that matches the weights of QLinearConv means those, and not the scales beside them.
        let mut fixed = fixed_weights(self);
        if !found.is_empty() {
            fixed.retain(|weight| weight.op_type.starts_with('Q') && reach == Reach::All);
        }
        let fixed_names: Vec<_> = fixed.iter().map(WeightNames::of_bytes).collect();
        if let Some(&position) = matches_of(pattern, &fixed_names).first() {
            let why = why_fixed(self, &fixed[position]);
            bail!(Options, "the pattern '{pattern}' matches no weight that can train. {why}");
        }
        if found.is_empty() {
            return Err(no_match(pattern, "parameter", &names));
        }

        for &position in &found {
            let Parameter { name, ty, is_variable, reason, .. } = &parameters[position];
            // The graph itself updates a variable, and floats of one byte are too coarse for updates.
            let can_train = !is_variable && ty.dtype.size() >= 2;
            ensure!(can_train, Options, "'{name}' cannot train: {reason}");
        }
        Ok(found)
    }
}

/// A model that is repaired for training, with the Constant nodes that options choose.
pub(crate) struct ChosenConstants {
    pub repaired: Repaired,
    /// The names of those that have become initializers.
    pub names: HashSet<String>,
    /// Tells the user if most of the model's weights stay in Constant nodes, without having been asked to.
    pub warning: Option<String>,
}

impl ChosenConstants {
    pub fn new(model: &Model, options: &Options, reach: Reach) -> Result<Self> {
        let repair = |names: &HashSet<String>| -> Result<Repaired> {
            let made = whaam_edit::repair_with_constants(&model.document, options.repair, names)?;
            Ok(Repaired { model: model.derived(made.document, made.table), repairs: made.repairs })
        };
        let mut repaired = repair(&HashSet::new())?;
        if reach == Reach::FirstRelease {
            repaired.model.table.parameters.retain(|parameter| parameter.quantization().is_none());
            for parameter in &mut repaired.model.table.parameters {
                parameter.trainable |= parameter.reason == whaam_edit::DETECTOR_DECODING;
            }
            return Ok(Self { repaired, names: HashSet::new(), warning: None });
        }

        let mut constants = whaam_edit::float_constants(&model.document);
        let names = constants_to_train(&repaired.model, &constants, options)?;
        if !names.is_empty() {
            repaired = repair(&names)?;
        }
        constants.retain(|constant| !names.contains(&constant.name));
        let warning = idle_constants_warning(&repaired.model, &constants, options);
        Ok(Self { repaired, names, warning })
    }
}

/// The weights of a head that whaam has added, whether or not it has been trained since.
fn head_weights(model: &Model) -> Result<Vec<String>> {
    if let Some(weights) = whaam_edit::new_head_weights(&model.document) {
        return Ok(weights.map(String::from).into());
    }
    model.untrained()
}

/// The names of those `constants` of `model` that must be initializers for what `options` choose.
fn constants_to_train(
    model: &Model,
    constants: &[FloatConstant],
    options: &Options,
) -> Result<HashSet<String>> {
    let head_weights = head_weights(model)?;
    let parameters = &model.table.parameters;
    let has_other_weights = parameters
        .iter()
        .any(|parameter| parameter.trainable && !head_weights.contains(&parameter.name));
    let constant_names: Vec<_> = constants.iter().map(WeightNames::of_constant).collect();
    let is_weight = |position: &usize| constants[*position].kind == ConstantKind::Weight;

    let mut names = HashSet::new();
    if !has_other_weights {
        let is_default = head_weights.is_empty() && options.repair != Repair::None;
        let mut matches = options.train.iter().flat_map(|glob| matches_of(glob, &constant_names));
        if is_default || options.lora.is_some() || matches.any(|position| is_weight(&position)) {
            names = whaam_edit::weights_and_statistics(constants);
        }
    }

    // A pattern that matches no parameter can only mean Constant nodes.
    let mut known: Vec<_> = parameters.iter().map(WeightNames::of_parameter).collect();
    known.extend(names.iter().map(|name| WeightNames { name, origin: None }));
    let mut named = Vec::new();
    for pattern in options.train.iter().chain(&options.freeze) {
        if matches_of(pattern, &known).is_empty() {
            let mut found = matches_of(pattern, &constant_names);
            if found.iter().any(is_weight) {
                found.retain(|&position| constants[position].kind != ConstantKind::Other);
            }
            named.extend(found.into_iter().map(|position| constants[position].name.clone()));
        }
    }
    names.extend(named);

    for constant in constants {
        if constant.kind == ConstantKind::Statistic && options.batch_norm == BatchNorm::Update {
            names.insert(constant.name.clone());
        }
    }
    Ok(names)
}

fn idle_constants_warning(
    model: &Model,
    constants: &[FloatConstant],
    options: &Options,
) -> Option<String> {
    let weights: Vec<_> =
        constants.iter().filter(|constant| constant.kind == ConstantKind::Weight).collect();
    let idle_count: usize = weights.iter().map(|weight| weight.count).sum();
    let trained_count = trainable_count(&model.stored_parameters());
    // A pattern that matches them and parameters too chooses only the parameters.
    let names: Vec<_> = weights.iter().map(|weight| WeightNames::of_constant(weight)).collect();
    let is_expected = options.train.is_empty()
        || options.train.iter().any(|pattern| !matches_of(pattern, &names).is_empty());
    if !is_expected || options.lora.is_some() || idle_count <= trained_count {
        return None;
    }
    Some(format!(
        "most weights are in Constant nodes, such as '{}', and stay as they are unless --train names them",
        weights[0].name
    ))
}

/// The positions of the parameters that the glob `pattern` matches. There must be one.
pub(crate) fn parameters_matching(pattern: &str, parameters: &[Parameter]) -> Result<Vec<usize>> {
    let names: Vec<_> = parameters.iter().map(WeightNames::of_parameter).collect();
    matching(pattern, "parameter", &names)
}

/// The parameter with exactly this `name`, or else the only one with that origin.
pub(crate) fn parameter_named<'p>(
    name: &str,
    parameters: &'p [Parameter],
) -> Result<&'p Parameter> {
    if let Some(named) = parameters.iter().find(|parameter| parameter.name == name) {
        return Ok(named);
    }
    let found: Vec<_> =
        parameters.iter().filter(|parameter| parameter.origin.as_deref() == Some(name)).collect();
    if let [only] = found[..] {
        return Ok(only);
    }
    if found.is_empty() {
        let names: Vec<_> = parameters.iter().map(WeightNames::of_parameter).collect();
        bail!(Options, "there is no parameter '{name}'; the first are {:?}", examples(&names));
    }
    let names: Vec<_> = found.iter().map(|parameter| &parameter.name).collect();
    bail!(Options, "several parameters come from '{name}'; name one of {names:?}")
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

    fn of_constant(constant: &'n FloatConstant) -> Self {
        Self { name: &constant.name, origin: None }
    }

    fn of_bytes(weight: &'n ByteWeight<'_>) -> Self {
        Self { name: weight.name, origin: weight.origin.as_deref() }
    }

    fn of_layer(layer: &'n Layer) -> Self {
        Self { name: &layer.name, origin: layer.origin.as_deref() }
    }
}

/// The positions of the `weights` that the glob `pattern` matches.
fn matches_of(pattern: &str, weights: &[WeightNames<'_>]) -> Vec<usize> {
    // A name with brackets in it is no glob for itself, so equal names match too.
    let glob = globset::Glob::new(pattern).ok();
    let regex = glob.and_then(|glob| Pattern::new(&format!("(?s){}", glob.regex())).ok());
    let matches =
        |name: &str| name == pattern || regex.as_ref().is_some_and(|regex| regex.is_match(name));

    let mut found = Vec::new();
    for (position, weight) in weights.iter().enumerate() {
        if matches(weight.name) || weight.origin.is_some_and(matches) {
            found.push(position);
        }
    }
    found
}

/// Like [`matches_of`]. It is an error if there is none, in which such a weight is called `what`.
fn matching(pattern: &str, what: &str, weights: &[WeightNames<'_>]) -> Result<Vec<usize>> {
    let found = matches_of(pattern, weights);
    if found.is_empty() { Err(no_match(pattern, what, weights)) } else { Ok(found) }
}

fn no_match(pattern: &str, what: &str, weights: &[WeightNames<'_>]) -> Error {
    error!(
        Options,
        "the pattern '{pattern}' matches no {what}. It must match a whole name, and the first are {:?}",
        examples(weights)
    )
}

fn examples<'n>(weights: &[WeightNames<'n>]) -> Vec<&'n str> {
    weights.iter().take(EXAMPLE_COUNT).map(|weight| weight.origin.unwrap_or(weight.name)).collect()
}

//! The working copy of a model to which training adds its own nodes.
//!
//! LoRA's adapters, a custom loss and the updates of BatchNorm's running statistics are all edits of
//! the ONNX graph. Only the importer sees them. An export starts from the model without them.

use std::collections::HashSet;

use whaam_edit::{Adapter, Editor, Reach};
use whaam_ir::{Bindings, Tensor};

use crate::session::default_inputs::{CACHE_SWITCH, converted, repeated};
use crate::tensor::NamedTensor;
use crate::trainer::loss::replay::{AddedLoss, LabelledLoss};
use crate::{DType, Loss, Model, Options, Result};

/// A model that is ready to be imported for training.
pub(crate) struct TrainingModel {
    /// With adapters, a custom loss, and the updates of running statistics.
    pub model: Model,
    /// The built-in loss on one of that model's tensors which training minimises.
    pub loss: whaam_train::Loss,
    /// The term of a custom loss that takes the labels.
    pub labelled: Option<LabelledLoss>,
    /// See [`AddedLoss::replaced_inputs`].
    pub replaced_inputs: Vec<String>,
    /// See [`AddedLoss::divergences`].
    pub divergences: Option<String>,
    pub adapters: Vec<Adapter>,
    /// The inputs that have become constants.
    pub baked: Vec<NamedTensor>,
    /// Whether a step updates the running statistics of a BatchNorm.
    pub tracks_statistics: bool,
}

impl TrainingModel {
    /// Starts from the `repaired` form of the user's `original`.
    pub fn new(
        original: &Model,
        repaired: &Model,
        loss: &Loss,
        options: &Options,
        reach: Reach,
    ) -> Result<Self> {
        let mut model =
            if options.lifts_batch { repaired.with_open_batch(options)? } else { repaired.clone() };
        // Values that feed the model may hold any number of examples. If it cannot take them, an
        // error comes with the first such batch.
        if loss.1.as_ref().is_some_and(|builder| builder.feeds(original)) {
            model = model.with_open_batch(options).unwrap_or(model);
        }
        // A custom loss that calls the original means this model.
        model.identity = original.identity.clone();

        let adapters = match &options.lora {
            Some(lora) => lora.adapters(repaired, reach, options.seed)?,
            None => Vec::new(),
        };
        let mut editor = Editor::new(model.document);
        let adapter_parameters = editor.adapt(&adapters)?;
        model.document = editor.document;
        model.select(options, reach, adapter_parameters)?;

        let AddedLoss { loss, labelled, replaced_inputs, divergences } =
            loss.add_to(&mut model, options)?;

        // These come after the loss, whose calls of the model copy its BatchNorms and its branches.
        let mut editor = Editor::new(model.document);
        let statistics = editor.track_statistics(options.batch_norm, &loss.tensors())?;
        let baked = bake_switches(&mut editor, &options.fixed)?;
        model.document = editor.document;
        mark_as_variables(&mut model, &statistics);

        let tracks_statistics = !statistics.is_empty();
        Ok(Self {
            model,
            loss,
            labelled,
            replaced_inputs,
            divergences,
            adapters,
            baked,
            tracks_statistics,
        })
    }
}

/// Says of the parameters with these `names` that the graph updates them, and not the optimiser.
fn mark_as_variables(model: &mut Model, names: &HashSet<String>) {
    for parameter in &mut model.table.parameters {
        if names.contains(&parameter.name) {
            parameter.is_variable = true;
            parameter.trainable = false;
        }
    }
}

/// Makes constants of the `fixed` inputs that pick a branch, so that only that one is compiled.
/// Returns them with their values.
fn bake_switches(editor: &mut Editor, fixed: &[NamedTensor]) -> Result<Vec<NamedTensor>> {
    let mut baked = Vec::new();
    for input in editor.document.inputs() {
        let Some(ty) = input.ty() else { continue };
        let is_switch = ty.dtype == DType::Bool && ty.sizes().is_ok();
        if !is_switch {
            continue;
        }
        let value = match fixed.iter().rfind(|given| given.name == input.name) {
            Some(given) => converted(&input.name, &given.tensor, ty.dtype)?,
            // Training never uses a decoder's KV cache.
            None if input.name.ends_with(CACHE_SWITCH) => Tensor::new(&[false], &[])?,
            None => continue,
        };
        let value = repeated(&input.name, &value, &ty, &mut Bindings::default())?;
        editor.store(&input.name, value.clone());
        baked.push(NamedTensor::new(input.name, value));
    }
    Ok(baked)
}

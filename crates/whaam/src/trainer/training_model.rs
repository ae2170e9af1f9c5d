//! The copy of a model that training adds to. Only the importer sees it.

use whaam_edit::{Adapter, Editor};
use whaam_ir::{Bindings, Tensor};

use crate::session::default_inputs::{CACHE_SWITCH, converted, repeated};
use crate::tensor::NamedTensor;
use crate::trainer::loss::custom::Labelled;
use crate::{DType, Loss, Model, Options, Result};

pub(crate) struct TrainingModel {
    /// With adapters, a custom loss, and the updates of running statistics.
    pub model: Model,
    pub loss: whaam_train::Loss,
    /// The part of a custom loss that takes the labels.
    pub labelled: Option<Labelled>,
    pub adapters: Vec<Adapter>,
    /// The inputs that have become constants.
    pub baked: Vec<NamedTensor>,
    pub tracks_statistics: bool,
}

impl TrainingModel {
    /// Starts from the `repaired` form of the user's `original`.
    pub fn new(original: &Model, repaired: &Model, loss: &Loss, options: &Options) -> Result<Self> {
        let mut model = repaired.clone();
        model.identity = original.identity.clone();
        let adapters = options.lora.as_ref().map(|lora| lora.adapters(repaired, options.seed));
        let (adapters, mut editor) =
            (adapters.transpose()?.unwrap_or_default(), Editor::new(model.document));
        let factors = editor.adapt(&adapters)?;
        model.document = editor.document;
        model.select(options, factors)?;
        let (loss, labelled) = loss.added_to(&mut model, options)?;

        let mut editor = Editor::new(model.document);
        let statistics = editor.track_statistics(options.batch_norm, &loss.output)?;
        let baked = bake_switches(&mut editor, &options.fixed)?;
        model.document = editor.document;
        for own in model.table.parameters.iter_mut().filter(|own| statistics.contains(&own.name)) {
            (own.is_variable, own.trainable) = (true, false);
        }
        Ok(Self {
            model,
            loss,
            labelled,
            adapters,
            baked,
            tracks_statistics: !statistics.is_empty(),
        })
    }
}

/// Makes constants of the fixed inputs that pick a branch, so that only that one is compiled.
fn bake_switches(editor: &mut Editor, fixed: &[NamedTensor]) -> Result<Vec<NamedTensor>> {
    let mut baked = Vec::new();
    for input in editor.document.inputs() {
        let given = fixed.iter().rfind(|own| own.name == input.name).map(|own| own.tensor.clone());
        let value = given.or(input
            .name
            .ends_with(CACHE_SWITCH)
            .then(|| Tensor::new(&[false], &[]))
            .transpose()?);
        if let Some((value, ty)) =
            value.zip(input.ty().filter(|ty| ty.dtype == DType::Bool && ty.sizes().is_ok()))
        {
            let value = repeated(
                &input.name,
                &converted(&input.name, &value, ty.dtype)?,
                &ty,
                &mut Bindings::default(),
            )?;
            editor.store(&input.name, value.clone());
            baked.push(NamedTensor::new(input.name, value));
        }
    }
    Ok(baked)
}

//! What is particular to choosing the weights of a quantised model, and what to tell the user of it.
//!
//! Only weights behind DequantizeLinear, as in the QDQ form, can train. `whaam_edit` finds those.

use std::collections::HashSet;

use whaam_edit::{ByteWeight, Reach, byte_weights, is_scale};
use whaam_ir::{DType, ensure};
use whaam_onnx::{Parameter, Place};

use crate::{Model, Options, Result};

/// Whether `parameter` is a quantised weight that trains.
pub(crate) fn trains_rounded(parameter: &Parameter) -> bool {
    parameter.trainable && parameter.quantization().is_some()
}

/// The quantised weights of `model` that cannot train, whatever the options say.
pub(super) fn fixed_weights(model: &Model) -> Vec<ByteWeight<'_>> {
    let parameters = model.table.parameters.iter();
    let can_train: HashSet<_> = parameters.map(|parameter| parameter.name.as_str()).collect();
    let mut weights = byte_weights(&model.document);
    weights.retain(|weight| !can_train.contains(weight.name));
    weights
}

/// Why `weight` cannot train and what can, in sentences without the last full stop.
pub(super) fn why_fixed(model: &Model, weight: &ByteWeight<'_>) -> String {
    let ByteWeight { name, op_type, .. } = weight;
    let has_layers = !whaam_edit::linear_layers(&model.document, Reach::All).is_empty();
    let additions = if has_layers { "LoRA (--lora) or a new head" } else { "a new head" };
    let why = if *op_type == "DequantizeLinear" {
        format!("'{name}' has scales for blocks, scales that are not stored, or other readers")
    } else {
        format!("'{name}' is read by {op_type}")
    };
    format!(
        "Quantised weights train only in the QDQ form, with a scale for the tensor or for each \
         channel, and {why}. Quantise the float model to that form, or add {additions} (--head)"
    )
}

impl Model {
    /// Keeps the quantisation scales that train above zero.
    pub(super) fn keep_scales_positive(&mut self) -> Result<()> {
        let parameters = &mut self.table.parameters;
        let weights: Vec<_> = parameters.iter().filter(|weight| trains_rounded(weight)).collect();
        let mut fixed_scales = HashSet::new();
        for node in &self.document.graph().node {
            if weights.iter().any(|weight| weight.name == node.operand(0)) {
                fixed_scales.insert(node.operand(1));
            }
        }

        for scale in parameters.iter_mut().filter(|found| found.trainable && is_scale(found)) {
            ensure!(
                !fixed_scales.contains(scale.name.as_str()),
                Options,
                "the scale '{}' cannot train together with its weight, which is rounded to it",
                scale.name
            );
            // Some formats of 4 bits keep a block's sign in its scale.
            let is_positive = self.document.read(scale)?.floats().iter().all(|&value| value > 0.0);
            for site in &mut scale.sites {
                if is_positive && let Place::Initializer(position) = site.place {
                    site.place = Place::Scale(position);
                }
            }
        }
        Ok(())
    }
}

/// What the user may not expect of the weights that `options` have chosen in `model`.
pub(super) fn warning(model: &Model, options: &Options) -> Result<Option<String>> {
    let parameters = &model.table.parameters;
    let trained: Vec<_> = parameters.iter().filter(|parameter| parameter.trainable).collect();
    let mut quantizations = parameters.iter().filter_map(Parameter::quantization);
    if quantizations.any(|quantization| quantization.dtype == DType::I32)
        && let Some(scale) = trained.iter().find(|parameter| is_scale(parameter))
    {
        return Ok(Some(format!(
            "the scale '{}' trains. Integer kernels take a bias's scale to be the product of the \
             input's and the weight's, so other runtimes may give other results",
            scale.name
        )));
    }

    let is_whole_model = options.train.is_empty()
        && options.lora.is_none()
        && model.untrained()?.is_empty()
        && !trained.iter().any(|parameter| trains_rounded(parameter));
    if trained.is_empty() || !is_whole_model {
        return Ok(None);
    }
    let weights = byte_weights(&model.document);
    let idle_count: usize = weights.iter().map(|weight| weight.count).sum();
    let trained_count: usize = trained.iter().map(|parameter| value_count(parameter)).sum();
    if idle_count <= trained_count {
        return Ok(None);
    }
    let start = "most weights are quantised, and stay as they are";
    Ok(Some(match fixed_weights(model).first() {
        Some(weight) => format!("{start}. {}", why_fixed(model, weight)),
        None => format!("{start} unless --train names them, as --train '*' does"),
    }))
}

pub(super) fn value_count(parameter: &Parameter) -> usize {
    parameter.ty.sizes().unwrap_or_default().iter().product()
}

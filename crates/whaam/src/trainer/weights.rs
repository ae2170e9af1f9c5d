//! A trainer's weights: reading, writing and exporting them.

use std::path::Path;

use whaam_edit::Editor;
use whaam_ir::{ensure, error};

use crate::model::metadata::Key;
use crate::{DType, Feed, Model, Result, Tensor, Tensors, Trainer};

/// Whether `weight` has a NaN, or a number beyond what `dtype` holds.
fn has_diverged(weight: &whaam_ir::Tensor, dtype: DType) -> bool {
    let overflows =
        |value: f32| dtype == DType::F16 && value.is_finite() && value.abs() >= 65_520.0;
    match weight.as_slice::<f32>() {
        Ok(values) => values.iter().any(|&value| value.is_nan() || overflows(value)),
        Err(_) => weight.floats().into_iter().any(f64::is_nan),
    }
}

impl Trainer {
    /// The current value of each trainable parameter. Those of half precision are f32.
    pub fn weights(&self) -> Result<Tensors> {
        let trainable = self.weights.iter().filter(|own| own.0.trainable);
        trainable
            .map(|(parameter, slot)| {
                Ok((parameter.name.clone(), Tensor(self.engine.read_state(*slot)?)))
            })
            .collect()
    }

    /// The number of values that a gradient reaches.
    #[doc(hidden)]
    pub fn trained_count(&self) -> usize {
        let sizes = self
            .trained
            .iter()
            .filter_map(|&slot| self.engine.program().state[slot].port.ty.sizes().ok());
        sizes.map(|shape| shape.iter().product::<usize>()).sum()
    }

    /// Overwrites the named parameters, and leaves the optimiser's state as it is.
    pub fn set_weights(&mut self, weights: &Feed<'_>) -> Result<()> {
        let values = weights.iter().map(|(name, value)| {
            let found = self.weights.iter().find(|own| own.0.name == *name);
            let (parameter, slot) =
                found.ok_or_else(|| error!(Input, "there is no trainable parameter '{name}'"))?;
            let is_as_filed = value.0.dtype() == parameter.ty.dtype;
            let dtype = if is_as_filed {
                self.engine.program().state[*slot].port.ty.dtype
            } else {
                value.0.dtype()
            };
            Ok((*slot, value.0.cast(dtype)?))
        });
        self.engine.write_state(values.collect::<Result<_>>()?)
    }

    /// The user's own graph, repaired, with the current weights. Fails if one has turned NaN.
    pub fn to_model(&self) -> Result<Model> {
        let (mut document, mut adapters) = (self.model.document.clone(), self.adapters.clone());
        for (parameter, slot) in &self.weights {
            let (name, weight) = (&parameter.name, self.engine.read_state(*slot)?);
            ensure!(
                parameter.is_variable || !has_diverged(&weight, parameter.ty.dtype),
                Diverged,
                "the weight '{name}' has turned NaN or too large. Try a lower learning rate"
            );
            match self.factors.get(slot) {
                Some(factor) => adapters[factor / 2].factors[factor % 2] = weight,
                None => document.write(parameter, &weight)?,
            }
        }
        let (plain, others): (Vec<_>, Vec<_>) =
            adapters.into_iter().partition(|own| own.layer.is_plain);
        plain.iter().try_for_each(|adapter| adapter.merge_into(&mut document))?;
        if !others.is_empty() {
            let mut editor = Editor::new(document);
            editor.adapt(&others)?;
            document = editor.document;
        }
        let table = whaam_edit::find_parameters(&document);
        let mut model = self.model.derived(document, table);
        model.forget(Key::Untrained);
        Ok(model)
    }

    /// Saves [`to_model`](Self::to_model) atomically.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        self.ranks.write_once(
            || self.to_model()?.save(path),
            || self.weights.iter().try_for_each(|own| self.engine.read_state(own.1).map(drop)),
        )
    }
}

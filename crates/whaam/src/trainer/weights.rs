//! A trainer's weights: reading them, writing them, and putting them back into the user's graph.
//!
//! Their current values live only in the engine, each in a slot of its state. The graph is kept
//! beside that without them, so that no weight is in memory twice.

use std::collections::HashMap;

use whaam_edit::Adapter;
use whaam_ir::{self as ir, ensure, error};
use whaam_onnx::Parameter;
use whaam_runtime::Engine;

use crate::adapter::{Merging, with_adapters};
use crate::model::metadata::Key;
use crate::trainer::divergence::{Exempt, diverged};
use crate::{DType, Feed, Model, Result, Tensor, Tensors};

/// Numbers from this one on round to infinity in f16.
const F16_OVERFLOW: f32 = 65_520.0;

pub(crate) struct Weights {
    /// The repaired model, without the values of those parameters that change.
    pub model: Model,
    /// The parameters that change: those that train, and running statistics.
    pub changing: Vec<Weight>,
    /// The slots that a gradient reaches, in ascending order.
    pub trained_slots: Vec<usize>,
    pub adapters: Vec<Adapter>,
    /// The values of `changing` after the best epoch of a run with patience, or none.
    pub best: Vec<ir::Tensor>,
}

pub(crate) struct Weight {
    pub parameter: Parameter,
    /// Its position in the engine's state.
    pub slot: usize,
    /// Which factor of which adapter it is, unless it is a parameter of the model itself.
    pub factor: Option<AdapterFactor>,
    pub exempt: Exempt,
}

impl Weight {
    /// Fails if `value` shows that training has made this weight NaN or infinite.
    pub fn check(&self, value: &ir::Tensor) -> Result<()> {
        if self.exempt.admits(value) {
            return Ok(());
        }
        let what = if self.parameter.is_variable { "the running statistic" } else { "the weight" };
        Err(diverged(what, &self.parameter.name))
    }

    /// The current value, if it is still finite.
    fn read_checked(&self, engine: &dyn Engine) -> Result<ir::Tensor> {
        let value = engine.read_state(self.slot)?;
        self.check(&value)?;
        Ok(value)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct AdapterFactor {
    pub adapter: usize,
    /// 0 or 1.
    pub side: usize,
}

impl Weights {
    /// The current value of each trainable parameter.
    pub fn read_trainable(&self, engine: &dyn Engine) -> Result<Tensors> {
        let mut values = Tensors::new();
        for weight in self.changing.iter().filter(|weight| weight.parameter.trainable) {
            values.insert(weight.parameter.name.clone(), Tensor(engine.read_state(weight.slot)?));
        }
        Ok(values)
    }

    /// The current value of each buffer: what the model overwrites itself, and BatchNorm's running
    /// statistics even where they are frozen.
    pub fn read_buffers(&self, engine: &dyn Engine) -> Result<Tensors> {
        let mut values = Tensors::new();
        for (name, value) in self.frozen_statistics() {
            values.insert(name.into(), Tensor(value.clone()));
        }
        for weight in self.changing.iter().filter(|weight| weight.parameter.is_variable) {
            values.insert(weight.parameter.name.clone(), Tensor(engine.read_state(weight.slot)?));
        }
        Ok(values)
    }

    /// The running statistics that no step changes, by name. Those that change have been released.
    fn frozen_statistics(&self) -> HashMap<&str, &ir::Tensor> {
        let document = &self.model.document;
        let statistics = whaam_edit::running_statistics(document);
        document.stored().filter(|(name, _)| statistics.contains(name)).collect()
    }

    /// Overwrites the named parameters, or none of them if one does not fit.
    pub fn write(&mut self, engine: &mut dyn Engine, values: &Feed<'_>) -> Result<()> {
        let frozen_statistics = self.frozen_statistics();
        let mut slots = Vec::new();
        for (name, value) in values {
            if let Some(&stored) = frozen_statistics.get(name) {
                ensure!(
                    value.0.cast(stored.dtype())? == *stored,
                    Input,
                    "the running statistic '{name}' is a constant in this trainer, and cannot take \
                     another value; make the trainer with batch_norm set to update"
                );
                continue;
            }
            let weight = self.changing.iter().find(|weight| weight.parameter.name == *name);
            let weight =
                weight.ok_or_else(|| error!(Input, "there is no trainable parameter '{name}'"))?;
            // A half-precision weight trains in f32, and may be given in either type. The engine
            // refuses any other.
            let mut dtype = value.0.dtype();
            if dtype == weight.parameter.ty.dtype {
                dtype = engine.program().state[weight.slot].port.ty.dtype;
            }
            slots.push((weight.slot, value.0.cast(dtype)?));
        }
        self.write_given(engine, slots)
    }

    /// Overwrites slots of state with values from the user, who may have masked some elements.
    pub fn write_given(
        &mut self,
        engine: &mut dyn Engine,
        values: Vec<(usize, ir::Tensor)>,
    ) -> Result<()> {
        let by_slot: HashMap<_, _> = values.iter().map(|(slot, value)| (*slot, value)).collect();
        let mut exemptions = Vec::new();
        for weight in &self.changing {
            let mut exempt = weight.exempt.clone();
            if let Some(value) = by_slot.get(&weight.slot) {
                exempt.add_masked(value);
            }
            exemptions.push(exempt);
        }

        engine.write_state(values)?;
        for (weight, exempt) in self.changing.iter_mut().zip(exemptions) {
            weight.exempt = exempt;
        }
        Ok(())
    }

    /// Fails if training has made a weight NaN or infinite. All ranks must call it, and fail alike.
    pub fn check(&self, engine: &dyn Engine) -> Result<()> {
        for weight in &self.changing {
            weight.read_checked(engine)?;
        }
        Ok(())
    }

    /// The number of values that a gradient reaches.
    pub fn trained_count(&self, engine: &dyn Engine) -> usize {
        let state = &engine.program().state;
        let shapes = self.trained_slots.iter().filter_map(|&slot| state[slot].port.ty.sizes().ok());
        shapes.map(|shape| shape.iter().product::<usize>()).sum()
    }

    /// A warning, if some trainable parameters do not affect the loss.
    pub fn unreached_warning(&self) -> Option<String> {
        let mut names = Vec::new();
        for weight in self.changing.iter().filter(|weight| weight.parameter.trainable) {
            if self.trained_slots.binary_search(&weight.slot).is_err() {
                names.push(weight.parameter.name.as_str());
            }
        }
        if names.is_empty() {
            return None;
        }
        Some(format!("no gradient reaches {}, so they stay as they are", names.join(", ")))
    }

    /// Keeps a copy of the current values, for [`restore_best`](Self::restore_best), if they are finite.
    pub fn keep_as_best(&mut self, engine: &dyn Engine) -> Result<()> {
        let values = self.changing.iter().map(|weight| weight.read_checked(engine));
        self.best = values.collect::<Result<_>>()?;
        Ok(())
    }

    /// Puts the kept values back, if there are any.
    pub fn restore_best(&self, engine: &mut dyn Engine) -> Result<()> {
        let slots = self.changing.iter().map(|weight| weight.slot);
        engine.write_state(slots.zip(self.best.iter().cloned()).collect())
    }

    /// Reads what [`to_model`](Self::to_model) reads and drops it. Ranks that write no file do
    /// this, since reading a weight that is spread over ranks takes all of them.
    pub fn read_and_discard(&self, engine: &dyn Engine) -> Result<()> {
        for weight in &self.changing {
            engine.read_state(weight.slot)?;
        }
        Ok(())
    }

    /// The adapters with their current factors.
    pub fn current_adapters(&self, engine: &dyn Engine) -> Result<Vec<Adapter>> {
        let mut adapters = self.adapters.clone();
        for weight in &self.changing {
            if let Some(factor) = weight.factor {
                adapters[factor.adapter].factors[factor.side] = weight.read_checked(engine)?;
            }
        }
        Ok(adapters)
    }

    /// The user's graph with the current weights.
    pub fn to_model(&self, engine: &dyn Engine, merging: Merging) -> Result<Model> {
        let mut document = self.model.document.clone();
        let mut adapters = self.adapters.clone();
        for weight in &self.changing {
            let Weight { parameter, factor, exempt, .. } = weight;
            let value = weight.read_checked(engine)?;
            ensure!(
                matches!(exempt, Exempt::All) || !overflows(&value, parameter.ty.dtype),
                Diverged,
                "the weight '{}' has turned too large for float16. Try a lower learning rate",
                parameter.name
            );
            match factor {
                Some(factor) => adapters[factor.adapter].factors[factor.side] = value,
                None => document.write(parameter, &value)?,
            }
        }

        let document = with_adapters(document, adapters, merging)?;
        let table = whaam_edit::find_parameters(&document);
        let mut model = self.model.derived(document, table);
        model.forget(Key::Untrained);
        Ok(model)
    }
}

/// Whether `weight` has a finite number that becomes infinite in the file's `dtype`.
fn overflows(weight: &ir::Tensor, dtype: DType) -> bool {
    let is_too_large = |value: &f32| value.is_finite() && value.abs() >= F16_OVERFLOW;
    dtype == DType::F16
        && weight.as_slice::<f32>().is_ok_and(|values| values.iter().any(is_too_large))
}

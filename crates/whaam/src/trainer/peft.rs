//! Moves a trainer's adapters to and from PEFT's folders.

use std::collections::HashMap;
use std::path::Path;

use whaam_edit::Adapter;
use whaam_ir::{DType, Tensor, bail, ensure};
use whaam_train::LabelKind;

use crate::adapter::read::PeftAdapter;
use crate::adapter::write::PeftFolder;
use crate::trainer::files::not_written;
use crate::{Result, Trainer};

impl Trainer {
    /// Writes the adapters as a folder that the PEFT library loads on the source model. It fails if
    /// anything else trains, or if the model's file does not show what its layers were called.
    pub fn save_peft_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let peft = self.to_peft().map_err(|error| not_written(error, folder))?;
        self.ranks.write_once(|| peft.write(folder), || Ok(()))
    }

    /// All ranks must call it, and fail alike.
    pub(crate) fn to_peft(&self) -> Result<PeftFolder> {
        self.check_has_adapters()?;
        if let Some(other) = self.weights.changing.iter().find(|weight| weight.factor.is_none()) {
            bail!(
                Unsupported,
                "whaam writes only adapters in PEFT's format, and '{}' changes too; save the \
                 adapter in whaam's format",
                other.parameter.name
            );
        }
        let adapters = self.weights.current_adapters(self.engine.as_ref())?;
        PeftFolder::new(self.model(), &adapters, self.about.loss.labels() == LabelKind::Tokens)
    }

    /// Makes the adapters compute what those of `peft` do, or else changes nothing.
    pub(super) fn load_peft(&mut self, peft: &PeftAdapter) -> Result<()> {
        let given = peft.adapters_for(self.model())?;
        let is_merged_here = |part: &Adapter| {
            let mut layers = self.weights.adapters.iter().map(|adapter| &adapter.layer);
            layers.any(|layer| layer.name == part.layer.name && layer.part.is_none())
        };
        if given.iter().any(|adapter| adapter.layer.part.is_some() && is_merged_here(adapter)) {
            let mut split = self.with_merged_layers_split()?;
            split.take_adapters(given)?;
            *self = split;
            return Ok(());
        }
        self.take_adapters(given)
    }

    fn take_adapters(&mut self, given: Vec<Adapter>) -> Result<()> {
        let mut adapters = self.weights.adapters.clone();
        let mut positions = HashMap::new();
        for (position, adapter) in self.weights.adapters.iter().enumerate() {
            positions.insert((adapter.layer.name.as_str(), adapter.layer.part), position);
        }

        // The others start again, from where they change nothing.
        let mut other_scale = None;
        for whole in given {
            let is_whole_here = positions.contains_key(&(&whole.layer.name, whole.layer.part));
            for source in if is_whole_here { vec![whole] } else { whole.split()? } {
                let layer = &source.layer;
                let name = layer.standard_name.as_deref().unwrap_or(layer.module_name());
                let Some(&position) = positions.get(&(&layer.name, layer.part)) else {
                    bail!(
                        Data,
                        "it adapts '{name}', which is not among the targets of this trainer's LoRA"
                    );
                };
                let target = &mut adapters[position];
                ensure!(
                    source.rank() <= target.rank(),
                    Data,
                    "its '{name}' has the rank {}, and this trainer's LoRA only {}",
                    source.rank(),
                    target.rank()
                );
                if source.scale != target.scale {
                    other_scale = Some(source.scale);
                }
                target.factors = widened(&source, target)?;
            }
        }

        let mut values = Vec::new();
        for weight in &self.weights.changing {
            if let Some(factor) = weight.factor {
                let dtype = self.engine.program().state[weight.slot].port.ty.dtype;
                let value = adapters[factor.adapter].factors[factor.side].view().cast(dtype)?;
                values.push((weight.slot, value));
            }
        }
        let is_whole = values.len() == 2 * adapters.len();
        ensure!(
            is_whole,
            Options,
            "some of this trainer's adapters are frozen, and so cannot be set"
        );
        self.weights.write_given(self.engine.as_mut(), values)?;
        if let Some(scale) = other_scale {
            self.warnings.push(format!(
                "the adapter has alpha / rank = {scale}, and this trainer's LoRA {}. Its matrices B \
                 are scaled to give the same results, and so train at another pace",
                adapters[0].scale
            ));
        }
        Ok(())
    }
}

/// The factors with which the untrained `target` computes what `source` does.
fn widened(source: &Adapter, target: &Adapter) -> Result<[Tensor; 2]> {
    // The spare rows of A stay random. With zeros on both sides they could never train.
    let mut a = source.factors[0].floats();
    a.extend(&target.factors[0].floats()[a.len()..]);
    let mut b = Vec::new();
    for row in source.factors[1].floats().chunks(source.rank()) {
        b.extend(row.iter().map(|value| value * (source.scale / target.scale)));
        b.resize(b.len() + target.rank() - source.rank(), 0.0);
    }
    Ok([
        Tensor::from_floats(DType::F32, target.factors[0].shape(), a)?,
        Tensor::from_floats(DType::F32, target.factors[1].shape(), b)?,
    ])
}

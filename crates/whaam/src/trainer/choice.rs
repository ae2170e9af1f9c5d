//! Keeps the choice of weights that a stored checkpoint or adapter was made with.
//!
//! Release 0.1 saw no weights in Constant nodes and fewer kinds of linear layers, and put some new
//! heads elsewhere. So for some models the same options chose other weights then. A trainer for such a
//! model keeps what it was made from. If it is given a file with the other choice, it is compiled
//! again with that.
//!
//! So is a trainer with one adapter on merged queries, keys and values, if it is given a file that has
//! one for each.

use whaam_data::safetensors::Contents;
use whaam_edit::{Adapter, Reach};
use whaam_ir::bail;

use crate::trainer::checkpoint::{FileKind, has_first_choice};
use crate::trainer::setup::TrainingImport;
use crate::trainer::weights::Weight;
use crate::{Loss, Model, Optimizer, Options, Result, Trainer};

/// All that makes the trainer with the other choice of weights.
#[derive(Clone)]
pub(super) struct OtherChoice {
    pub reach: Reach,
    pub model: Model,
    pub loss: Loss,
    pub optimizer: Optimizer,
    pub options: Options,
}

/// Whether the first release could train `model` with `options`, and so may have stored a file.
pub(super) fn had_weights(model: &Model, options: &Options) -> bool {
    match &options.lora {
        Some(lora) => lora.layers(model, Reach::FirstRelease).is_ok(),
        None => !model.table.parameters.is_empty(),
    }
}

/// Whether the first release gave adapters to other layers of the `repaired` model than `adapters` are on.
pub(super) fn had_other_layers(repaired: &Model, adapters: &[Adapter], options: &Options) -> bool {
    let Some(lora) = &options.lora else { return false };
    let Ok(earlier) = lora.layers(repaired, Reach::FirstRelease) else { return false };
    let current = adapters.iter().map(|adapter| &adapter.layer.name);
    !earlier.iter().map(|layer| &layer.name).eq(current)
}

impl Trainer {
    /// Takes the state in `file`, and the choice of weights that it was stored with.
    pub(super) fn restore(&mut self, kind: FileKind, file: Contents) -> Result<()> {
        if self.lacks_parts_in(&file) {
            let mut split = self.with_merged_layers_split()?;
            split.restore(kind, file)?;
            *self = split;
            return Ok(());
        }
        let Some(choice) = &self.about.other_choice else {
            return self.restore_as_it_is(kind, file);
        };
        // Shapes cannot tell: a head that pools another axis may have the same ones.
        if has_first_choice(&file, kind)? == self.keeps_first_choice() {
            return self.restore_as_it_is(kind, file);
        }

        // Tensors share their memory, so this copies no values.
        let copy = Contents { metadata: file.metadata.clone(), tensors: file.tensors.clone() };
        // The user does not know of the other choice, so an error is always that of this one.
        let Ok(mut other) = self.compile_with(choice) else {
            return self.restore_as_it_is(kind, file);
        };
        if other.restore_as_it_is(kind, copy).is_err() {
            return self.restore_as_it_is(kind, file);
        }
        let warning = format!(
            "the file holds another choice of weights than these options make now, and training goes on with its {} parameters",
            other.trained_count()
        );
        other.warnings.push(warning);
        *self = other;
        Ok(())
    }

    /// Whether `file` has an adapter on a part of a layer that this trainer adapts whole.
    fn lacks_parts_in(&self, file: &Contents) -> bool {
        let mut parts = self.weights.adapters.iter().flat_map(|adapter| adapter.layer.parts());
        parts.any(|part| {
            let factor = format!("{}.lora_A.weight", part.module_name());
            file.tensors.keys().any(|name| name.ends_with(&factor))
        })
    }

    /// This trainer with new adapters, of which merged queries, keys and values each have their own.
    pub(super) fn with_merged_layers_split(&self) -> Result<Self> {
        let Some(OtherChoice { reach, model, loss, optimizer, options }) = &self.about.split_choice
        else {
            bail!(Internal, "no adapter is on a merged layer");
        };
        let import = TrainingImport::reaching(*reach, model, loss, options)?;
        let mut split = import.compile(self.ranks.clone(), optimizer, options)?;
        split.weights.model.document.added_metadata = self.model().document.added_metadata.clone();
        split.about.task = self.about.task;
        split.about.data_task = self.about.data_task;
        split.updates.clock = self.updates.clock.clone();

        let mut values = Vec::new();
        let is_of_model = |weight: &&Weight| weight.factor.is_none();
        let old = self.weights.changing.iter().filter(is_of_model);
        for (old, new) in old.zip(split.weights.changing.iter().filter(is_of_model)) {
            values.push((new.slot, self.engine.read_state(old.slot)?));
        }
        split.weights.write_given(split.engine.as_mut(), values)?;
        Ok(split)
    }

    /// Whether a file has made this trainer turn to the first release's choice.
    pub(super) fn keeps_first_choice(&self) -> bool {
        self.about.other_choice.as_ref().is_some_and(|other| other.reach == Reach::All)
    }

    /// A trainer that can take this one's place.
    fn compile_with(&self, choice: &OtherChoice) -> Result<Self> {
        let OtherChoice { reach, model, loss, optimizer, options } = choice;
        let mut chosen = model.clone();
        if *reach == Reach::FirstRelease
            && let Some(earlier) = &model.with_earlier_head
        {
            // A custom loss that calls the model means this one.
            chosen = Model { identity: model.identity.clone(), ..Model::clone(earlier) };
        }
        let import = TrainingImport::reaching(*reach, &chosen, loss, options)?;
        let mut other = import.compile(self.ranks.clone(), optimizer, options)?;

        let reach = if *reach == Reach::All { Reach::FirstRelease } else { Reach::All };
        other.about.other_choice = Some(OtherChoice { reach, ..choice.clone() });
        // A job has recorded there how the model is fed.
        other.weights.model.document.added_metadata = self.model().document.added_metadata.clone();
        other.about.task = self.about.task;
        other.about.data_task = self.about.data_task;
        other.updates.clock.lr = self.updates.clock.lr;
        Ok(other)
    }
}

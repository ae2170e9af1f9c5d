//! Turns the batch that a user gives into the inputs that the compiled step takes.

use whaam_compile::FrozenPrefix;
use whaam_distributed::BatchNeeds;
use whaam_ir::{Port, Program, Tensor, TensorView, ensure};
use whaam_train::{EntryPoint, HYPERPARAMETERS};

use crate::data::labels::LabelInput;
use crate::session::default_inputs::DefaultInputs;
use crate::session::optionals::{self, OptionalInputs};
use crate::tensor::{EngineFeed, NamedTensor, as_engine_feed};
use crate::{Feed, Result};

pub(crate) struct Feeds {
    /// What the loss needs, beside its labels.
    pub inputs: Vec<Port>,
    pub labels: Option<LabelInput>,
    pub optionals: OptionalInputs,
    pub defaults: DefaultInputs,
    /// The inputs that were compiled in as constants.
    pub baked: Vec<NamedTensor>,
    pub frozen_prefix: Option<FrozenPrefix>,
    /// Whether a batch of texts runs in parts.
    pub splits_batches: bool,
    /// What this rank reads of a batch, if there are several.
    pub needs: Option<BatchNeeds>,
}

impl Feeds {
    /// The position of the program's entry that does the job of `entry` for `batch`. A batch that holds
    /// the features of the frozen prefix, in place of the inputs, goes to an entry that starts from them.
    pub fn entry_for(&self, entry: EntryPoint, batch: &Feed<'_>) -> usize {
        let entry = entry as usize;
        if let Some(prefix) = &self.frozen_prefix
            && batch.iter().any(|(name, _)| prefix.features.iter().any(|feature| feature == name))
            && let Some(&copy) = prefix.copies.get(&entry)
        {
            return copy;
        }
        entry
    }

    /// Calls `run` with all that `entry` of `program` takes: `batch` with its labels in the loss's
    /// type, the inputs that it may lack, and the `hyperparameters` of a step.
    pub fn complete<R>(
        &self,
        program: &Program,
        entry: usize,
        batch: &Feed<'_>,
        hyperparameters: Option<Tensor>,
        run: impl FnOnce(&EngineFeed<'_>) -> Result<R>,
    ) -> Result<R> {
        let wrapped = self.optionals.wrap(batch)?;
        let mut given = optionals::replace(batch, &wrapped);
        self.remove_baked(&mut given)?;

        let entry_feeds = &program.entries[entry].feeds;
        let is_needed =
            |name: &str| entry_feeds.iter().any(|&feed| program.feeds[feed].name == name);
        if entry == EntryPoint::Run as usize {
            // Labels are ignored here. An unknown name stays, for the engine to refuse.
            let is_known = |name: &str| program.feeds.iter().any(|port| port.name == name);
            given.retain(|(name, _)| is_needed(name) || !is_known(name));
        }

        let mut added = self.defaults.missing(&given, &is_needed)?;
        if let Some(input) = &self.labels
            && let Some(labels) = remove_input(&mut given, &input.port.name)
        {
            added.push(NamedTensor::new(&input.port.name, input.conform(&labels)?));
        }
        if let Some(hyperparameters) = hyperparameters {
            added.push(NamedTensor::new(HYPERPARAMETERS, hyperparameters));
        }
        run(&[given, as_engine_feed(&added)].concat())
    }

    /// A batch may still hold an input that was compiled in, if it has the same value.
    fn remove_baked(&self, feed: &mut Vec<(&str, TensorView<'_>)>) -> Result<()> {
        for NamedTensor { name, tensor } in &self.baked {
            let Some(given) = remove_input(feed, name) else { continue };
            ensure!(
                given.bytes() == tensor.bytes(),
                Input,
                "input '{name}' is fixed in this trainer, and cannot take another value"
            );
        }
        Ok(())
    }
}

fn remove_input<'a>(feed: &mut Vec<(&str, TensorView<'a>)>, name: &str) -> Option<TensorView<'a>> {
    let position = feed.iter().position(|(given, _)| *given == name)?;
    let (_, value) = feed.remove(position);
    Some(value)
}

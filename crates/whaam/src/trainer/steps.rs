//! Runs the entries of a trainer's compiled program on one batch, and explains their failures.

use whaam_ir as ir;
use whaam_runtime::{MemoryNeed, with_working_limit};
use whaam_train::{EntryPoint, UpdateSpan};

use crate::task::scores::{LossSum, Tally};
use crate::tensor::{EngineFeed, as_feed};
use crate::{Error, ErrorKind, Feed, Result, Trainer};

/// The place of a step in a run of known length.
#[derive(Clone, Copy, Default)]
pub(super) struct StepInRun {
    /// The updates that the run makes, over which a schedule falls.
    pub span: Option<UpdateSpan>,
    /// The last step updates with whatever has accumulated.
    pub is_last: bool,
}

impl Trainer {
    pub(super) fn add_to_tally(&self, batch: &Feed<'_>, tally: &mut Tally) -> Result<()> {
        let parts = self.parts_of(batch)?;
        if parts.is_empty() {
            tally.add(&self.call(EntryPoint::Evaluate, batch)?, self.task());
        }
        for part in &parts {
            tally.add(&self.call(EntryPoint::Evaluate, &as_feed(part))?, self.task());
        }
        Ok(())
    }

    /// One step, which updates the weights or only accumulates gradients.
    pub(super) fn take_step(&mut self, batch: &Feed<'_>, place: StepInRun) -> Result<LossSum> {
        let updates_weights = place.is_last || self.updates.is_due();
        let entry = if updates_weights { EntryPoint::Step } else { EntryPoint::Accumulate };
        let lr_factor = self.updates.lr_factor(place.span)?;
        let loss = self.run_step(entry, batch, lr_factor, None);
        let loss = loss.map_err(|error| self.blame_weights(error))?;

        self.updates.count_step(updates_weights);
        // A fit loop over a data set stores its new position after this.
        self.updates.clock.position = None;
        self.is_resuming = false;
        Ok(loss)
    }

    /// If a step has diverged because an earlier one ruined the weights, says that instead.
    pub(super) fn blame_weights(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Diverged {
            return error;
        }
        self.weights.check(self.engine.as_ref()).err().unwrap_or(error)
    }

    /// The entry points that steps go through.
    pub(super) fn step_entries(&self) -> &'static [EntryPoint] {
        if self.updates.accumulates() {
            &[EntryPoint::Step, EntryPoint::Accumulate]
        } else {
            &[EntryPoint::Step]
        }
    }

    /// Raises `need` to a memory limit under which each of `entries` takes `batch`.
    pub(super) fn raise_need(
        &self,
        entries: &[EntryPoint],
        batch: &Feed<'_>,
        need: &mut MemoryNeed,
    ) -> Result<()> {
        for &entry in entries {
            self.with_feed(entry, batch, 1.0, |entry, feed| {
                self.engine.raise_need(entry, feed, need)
            })?;
        }
        Ok(())
    }

    /// Makes a refusal of the memory limit name one under which each of `entries` takes `batch`.
    pub(super) fn with_limit_for(
        &self,
        error: Error,
        entries: &[EntryPoint],
        batch: &Feed<'_>,
    ) -> Error {
        with_working_limit(error, self.engine.memory_limit(), &mut |need| {
            self.raise_need(entries, batch, need)
        })
    }

    /// Runs an entry point that changes nothing.
    pub(super) fn call(&self, entry: EntryPoint, batch: &Feed<'_>) -> Result<Vec<ir::Tensor>> {
        self.with_feed(entry, batch, 1.0, |entry, feed| self.engine.run(entry, feed, None))
            .map_err(|error| self.with_limit_for(error, &[entry], batch))
    }

    /// Like [`run`](Self::run) while the other ranks do something else, if the engine allows that.
    #[cfg(feature = "audio")]
    pub(crate) fn run_alone(&self, inputs: &Feed<'_>) -> Result<crate::Tensors> {
        let outputs = self.with_feed(EntryPoint::Run, inputs, 1.0, |entry, feed| {
            self.engine.run_alone(entry, feed)
        })?;
        Ok(crate::tensor::by_name(&self.about.outputs, outputs))
    }

    /// Whether there are several ranks, each of which can [`run_alone`](Self::run_alone).
    #[cfg(feature = "audio")]
    pub(crate) fn ranks_can_run_alone(&self) -> bool {
        self.ranks.are_many() && self.engine.can_run_alone()
    }

    pub(super) fn with_feed<R>(
        &self,
        entry: EntryPoint,
        batch: &Feed<'_>,
        lr_factor: f64,
        run: impl FnOnce(usize, &EngineFeed<'_>) -> Result<R>,
    ) -> Result<R> {
        let hyperparameters = match entry {
            EntryPoint::Step => Some(self.updates.hyperparameters(lr_factor)?),
            _ => None,
        };
        let position = self.feeds.entry_for(entry, batch);
        self.feeds.complete(self.engine.program(), position, batch, hyperparameters, |feed| {
            run(position, feed)
        })
    }
}

//! Turns a loss into updates, which is the second half of building a training step.
//!
//! [`StepBuilder`] differentiates the loss, accumulates and clips the gradients, and applies the
//! optimiser. On the way it adds the state that those need. Checkpoints store that state under the
//! names given here, such as `first_moment/layer.weight`, so those must never change.

use std::collections::HashMap;

use whaam_ir::{
    Builder, DType, Entry, Origin, Phase, Port, Program, Result, Span, StateSlot, StateUpdate,
    TensorType, Val,
};

use super::{HYPERPARAMETERS, Peers, StepSettings, finite};
use crate::optim::GroupUpdate;
use crate::{Optimizer, backpropagate, divisor};

const ACCUMULATOR: &str = "accumulator";
const ACCUMULATED_COUNT: &str = "accumulated_count";

/// Whether the state of this name is a running total of gradients, or of their count.
pub fn is_accumulated(name: &str) -> bool {
    name == ACCUMULATED_COUNT || name.split_once('/').is_some_and(|(role, _)| role == ACCUMULATOR)
}

/// The port through which a program fills the graph input `input`.
pub(super) fn port(name: String, input: Val<'_>) -> Port {
    Port { name, ty: input.ty(), value: input.id }
}

/// A training program while it is being built.
pub struct StepBuilder<'b> {
    /// The graph so far.
    pub b: &'b Builder,
    /// What is to be built.
    pub settings: &'b StepSettings,
    /// The inputs so far.
    pub feeds: Vec<Port>,
    /// The state so far.
    pub state: Vec<StateSlot>,
}

/// The gradients of some weights.
#[derive(Default)]
pub struct Gradients<'b> {
    /// The positions of the weights in the program's state.
    pub slots: Vec<usize>,
    /// The gradient for each of those.
    pub values: Vec<Val<'b>>,
}

/// Running totals of gradients, with those of the current batch added.
struct Accumulated<'b> {
    /// The gradients of the mean loss over all batches since the last update.
    means: Vec<Val<'b>>,
    /// Stores the totals, for a batch that is not the last before an update.
    keep: Vec<StateUpdate>,
    /// Sets them to 0, for one that is.
    clear: Vec<StateUpdate>,
}

impl<'b> StepBuilder<'b> {
    /// The value that `slot` has when a call starts.
    pub fn read(&self, slot: usize) -> Val<'b> {
        self.b.val(self.state[slot].port.value)
    }

    /// Adds an input to the graph, which callers of `entry` must give.
    pub fn add_input(&mut self, entry: &mut Entry, name: String, ty: TensorType) -> Val<'b> {
        let input = self.b.input(ty);
        entry.feeds.push(self.feeds.len());
        self.feeds.push(port(name, input));
        input
    }

    /// Adds state that starts as zeros, and returns its slot.
    fn add_state(&mut self, name: String, ty: TensorType, layout_of: Option<usize>) -> usize {
        let port = port(name, self.b.input(ty));
        self.state.push(StateSlot { port, initial: None, layout_of, is_frozen: false });
        self.state.len() - 1
    }

    /// Adds zeros in the shape of this rank's part of the weight in slot `weight`, under the name
    /// `role/weight`, and returns their slot.
    pub fn add_state_for(&mut self, weight: usize, role: &str, peers: &dyn Peers<'b>) -> usize {
        let name = format!("{role}/{}", self.state[weight].port.name);
        let ty = peers.local_part(self.read(weight)).ty();
        // In the weight's memory layout, an update is one pass over both. A flat shard has none.
        let layout_of = if peers.is_sharded() { None } else { Some(weight) };
        self.add_state(name, ty, layout_of)
    }

    /// The gradients of the scalar `loss` for the trainable weights that it depends on.
    pub fn differentiate(&self, loss: Val<'b>) -> Result<Gradients<'b>> {
        let trainable = &self.settings.trainable;
        let weights: Vec<_> = trainable.iter().map(|weight| self.read(weight.slot)).collect();
        let seed = self.b.scalar(loss.dtype(), 1.0);
        let found = backpropagate(self.b, &[(loss, seed)], &weights)?;

        let mut gradients = Gradients::default();
        for (weight, gradient) in trainable.iter().zip(found) {
            if let Some(gradient) = gradient {
                gradients.slots.push(weight.slot);
                gradients.values.push(gradient);
            }
        }
        Ok(gradients)
    }

    /// The entry that updates the weights, followed by the one that accumulates if the settings ask
    /// for it. Each also does what `common` does.
    ///
    /// `gradients` are those of the mean loss. With accumulation they are those of the loss's sum,
    /// and `count` is what that sum is divided by.
    pub fn updating_entries(
        &mut self,
        mut gradients: Gradients<'b>,
        count: Val<'b>,
        common: Entry,
        peers: &dyn Peers<'b>,
    ) -> Vec<Entry> {
        self.b.set_origin(Origin::named("the optimiser", Phase::Update));
        let mut step = common.clone();
        let mut accumulate = None;

        if self.settings.accumulates {
            let Accumulated { means, keep, clear } = self.accumulate(&gradients, count, peers);
            gradients.values = means;
            step.updates.extend(clear);
            accumulate = Some(Entry { updates: [keep, common.updates].concat(), ..common });
        }

        if let Some(largest_norm) = self.settings.clip_norm {
            let norm = self.clip(&mut gradients, largest_norm, peers);
            // On a rank without weights nothing reads the norm, so it would be dropped as dead
            // code, while the other ranks wait for this one's part of the sum.
            if peers.may_lack_weights() {
                step.outputs.push(norm.id);
            }
        }

        let len = self.settings.groups.iter().map(Optimizer::hyperparameter_count).sum();
        let ty = TensorType::known(DType::F32, &[len]);
        let hyperparameters = self.add_input(&mut step, HYPERPARAMETERS.into(), ty);
        step.updates.extend(self.optimize(&gradients, hyperparameters, peers));

        let mut entries = vec![step];
        entries.extend(accumulate);
        entries
    }

    /// Adds the `gradients` of a loss's sum, and that loss's `count`, to running totals in new state.
    fn accumulate(
        &mut self,
        gradients: &Gradients<'b>,
        count: Val<'b>,
        peers: &dyn Peers<'b>,
    ) -> Accumulated<'b> {
        // In both lists the count comes last, after the gradients.
        let mut slots = Vec::new();
        for &weight in &gradients.slots {
            slots.push(self.add_state_for(weight, ACCUMULATOR, peers));
        }
        slots.push(self.add_state(ACCUMULATED_COUNT.into(), count.ty(), None));
        let mut totals = Vec::new();
        for (&slot, &term) in slots.iter().zip(gradients.values.iter().chain([&count])) {
            totals.push(self.read(slot) + term);
        }

        let (&total_count, sums) = totals.split_last().expect("the count is among the totals");
        let total_count = divisor(total_count);
        let means = sums.iter().map(|&sum| sum / total_count.cast(sum.dtype())).collect();

        let mut keep = Vec::new();
        let mut clear = Vec::new();
        for (&slot, total) in slots.iter().zip(&totals) {
            keep.push(StateUpdate { slot, value: total.id });
            clear.push(StateUpdate { slot, value: total.zeros_like().id });
        }
        Accumulated { means, keep, clear }
    }

    /// Scales all gradients by one factor, so that their joint norm is at most `largest_norm`, like
    /// PyTorch's `clip_grad_norm_`. Returns the norm from before.
    fn clip(
        &self,
        gradients: &mut Gradients<'b>,
        largest_norm: f64,
        peers: &dyn Peers<'b>,
    ) -> Val<'b> {
        let mut sum_of_squares = self.b.scalar(DType::F32, 0.0);
        for (&slot, &gradient) in gradients.slots.iter().zip(&gradients.values) {
            let squares = (gradient * gradient).sum_to(&[]).cast(DType::F32);
            if peers.counts_weight(slot) {
                sum_of_squares = sum_of_squares + squares;
            }
        }
        let norm = peers.sum_over_model(sum_of_squares).sqrt();
        let norm = finite(norm, "the norm of the gradients");

        let factor = (largest_norm / (norm + 1e-6)).min(1.0);
        for gradient in &mut gradients.values {
            *gradient = *gradient * factor.cast(gradient.dtype());
        }
        norm
    }

    /// Adds the optimiser's state, and returns the updates of that and of the weights.
    fn optimize(
        &mut self,
        gradients: &Gradients<'b>,
        hyperparameters: Val<'b>,
        peers: &dyn Peers<'b>,
    ) -> Vec<StateUpdate> {
        let counter = self.add_state("step".into(), TensorType::new(DType::I64, []), None);
        let step = self.read(counter) + 1.0;
        let mut updates = vec![StateUpdate { slot: counter, value: step.id }];

        let groups = self.group_updates(hyperparameters, step);
        let group_of_slot: HashMap<usize, usize> =
            self.settings.trainable.iter().map(|weight| (weight.slot, weight.group)).collect();

        let mut next_parts = Vec::new();
        for (&weight, &gradient) in gradients.slots.iter().zip(&gradients.values) {
            let group = &groups[group_of_slot[&weight]];
            let mut moment_slots = Vec::new();
            for name in group.optimizer.moments() {
                moment_slots.push(self.add_state_for(weight, name, peers));
            }
            let moments = moment_slots.iter().map(|&slot| self.read(slot)).collect();
            let next = group.apply(peers.local_part(self.read(weight)), moments, gradient, peers);

            next_parts.push(next.weight);
            for (slot, moment) in moment_slots.into_iter().zip(next.moments) {
                updates.push(StateUpdate { slot, value: moment.id });
            }
        }

        let types: Vec<_> = gradients.slots.iter().map(|&slot| self.read(slot).ty()).collect();
        for (&slot, weight) in gradients.slots.iter().zip(peers.join_parts(next_parts, &types)) {
            updates.push(StateUpdate { slot, value: weight.id });
        }
        updates
    }

    /// Hands each group its scalars from the vector `hyperparameters`.
    fn group_updates(&self, hyperparameters: Val<'b>, step: Val<'b>) -> Vec<GroupUpdate<'b, 'b>> {
        let mut groups = Vec::new();
        let mut start = 0;
        for optimizer in &self.settings.groups {
            let end = start + optimizer.hyperparameter_count();
            let scalars = (start..end)
                .map(|index| hyperparameters.slice(Span::new(0, index, 1)).reshape(&[]))
                .collect();
            groups.push(GroupUpdate::new(optimizer, scalars, step.cast(DType::F32)));
            start = end;
        }
        groups
    }

    /// The finished program, with these entries.
    pub fn finish(self, entries: Vec<Entry>) -> Result<Program> {
        Ok(Program { graph: self.b.finish(&[])?, feeds: self.feeds, state: self.state, entries })
    }
}

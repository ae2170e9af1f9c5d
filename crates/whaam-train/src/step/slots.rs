//! Adds the state that turns gradients into updates: accumulators, and the optimiser's moments.

use std::collections::HashMap;

use whaam_ir::{
    Builder, DType, Entry, Origin, Phase, Port, Program, Result, Span, StateSlot, TensorType, Val,
};

use crate::distributed::Peers;
use crate::loss::divisor;
use crate::optim::update::Update;
use crate::step::{finite, ids};
use crate::{HYPERPARAMETERS, Optimizer, Updating};

pub(crate) fn port(name: impl Into<String>, value: Val<'_>) -> Port {
    Port { name: name.into(), ty: value.ty(), value: value.id }
}

/// The inputs of a program while it is being built.
pub(crate) struct Slots<'b> {
    pub b: &'b Builder,
    pub feeds: Vec<Port>,
    pub state: Vec<StateSlot>,
}

pub(crate) type Updates = Vec<whaam_ir::StateUpdate>;

impl<'b> Slots<'b> {
    pub fn read(&self, slot: usize) -> Val<'b> {
        self.b.val(self.state[slot].port.value)
    }

    fn add(&mut self, name: String, ty: TensorType, layout_of: Option<usize>) -> usize {
        self.state.push(StateSlot {
            port: port(name, self.b.input(ty)),
            initial: None,
            layout_of,
            is_frozen: false,
        });
        self.state.len() - 1
    }

    /// Adds zeros that go with this rank's part of a weight.
    pub fn add_beside(&mut self, weight: usize, role: &str, peers: Peers<'_, 'b>) -> usize {
        let (name, ty) = (&self.state[weight].port.name, peers.part(self.read(weight)).ty());
        self.add(
            format!("{role}/{name}"),
            ty,
            (!matches!(peers, Peers::Shards(_))).then_some(weight),
        )
    }

    /// Adds `gradients` of a sum and its `count` to running totals. Returns the mean gradients, the
    /// updates that keep the totals, and those that clear them.
    fn accumulate(
        &mut self,
        weights: &[usize],
        gradients: &[Val<'b>],
        count: Val<'b>,
        peers: Peers<'_, 'b>,
    ) -> (Vec<Val<'b>>, [Updates; 2]) {
        let mut slots: Vec<_> =
            weights.iter().map(|&weight| self.add_beside(weight, "accumulator", peers)).collect();
        slots.push(self.add("accumulated_count".into(), count.ty(), None));
        let terms = gradients.iter().chain([&count]);
        let totals: Vec<_> =
            slots.iter().zip(terms).map(|(&slot, &term)| self.read(slot) + term).collect();
        let count = divisor(totals[weights.len()]);
        let means = totals[..weights.len()]
            .iter()
            .map(|&total| total / count.cast(total.dtype()))
            .collect();
        let updates = |next: fn(Val<'b>) -> Val<'b>| {
            slots
                .iter()
                .zip(&totals)
                .map(|(&slot, &total)| whaam_ir::StateUpdate { slot, value: next(total).id })
                .collect()
        };
        (means, [updates(|total| total), updates(Val::zeros_like)])
    }

    /// Adds the optimiser's own state, and returns the next value of every slot that it changes.
    fn optimize(
        &mut self,
        updating: &Updating,
        hyperparameters: Val<'b>,
        weights: &[usize],
        gradients: &[Val<'b>],
        peers: Peers<'_, 'b>,
    ) -> Updates {
        let counter = self.add("step".into(), TensorType::new(DType::I64, []), None);
        let step = self.read(counter) + 1.0;
        let mut scalars =
            (0_usize..).map(|index| hyperparameters.slice(Span::new(0, index, 1)).reshape(&[]));
        let prepare = |group| {
            let own = scalars.by_ref().take(Optimizer::hyperparameters(group, 0.0).count());
            Update::new(group, own.collect(), step.cast(DType::F32))
        };
        let groups: Vec<_> = updating.groups.iter().map(prepare).collect();
        let group_of: HashMap<_, _> = updating.trainable.iter().copied().collect();
        let (mut updates, mut parts) = (vec![(counter, step.id)], Vec::new());
        for (&weight, &gradient) in weights.iter().zip(gradients) {
            let group = &groups[group_of[&weight]];
            let moments =
                group.moments().into_iter().map(|moment| self.add_beside(weight, moment, peers));
            let moments: Vec<_> = moments.collect();
            let current = moments.iter().map(|&slot| self.read(slot));
            let current: Vec<_> =
                std::iter::once(peers.part(self.read(weight))).chain(current).collect();
            let next = group.apply(&current, gradient, peers);
            parts.push(next[0]);
            updates.extend(moments.into_iter().zip(ids(&next[1..])));
        }
        let types: Vec<_> = weights.iter().map(|&weight| self.read(weight).ty()).collect();
        updates.extend(weights.iter().copied().zip(ids(&peers.joined(parts, &types))));
        updates.into_iter().map(|(slot, value)| whaam_ir::StateUpdate { slot, value }).collect()
    }

    /// The entry that updates `weights`, and on request the one that accumulates. Each also does
    /// what `common` does. The gradients are those of the mean loss, or to accumulate those of its sum.
    pub fn updating_entries(
        &mut self,
        updating: &Updating,
        weights: &[usize],
        (mut gradients, count): (Vec<Val<'b>>, Val<'b>),
        common: Entry,
        peers: Peers<'_, 'b>,
    ) -> Vec<Entry> {
        self.b.set_origin(Origin::named("the optimiser", Phase::Update));
        let (mut step, mut accumulation) = (common.clone(), None);
        if updating.accumulates {
            let (means, [kept, cleared]) = self.accumulate(weights, &gradients, count, peers);
            step.updates.extend(cleared);
            accumulation = Some(Entry { updates: [kept, common.updates].concat(), ..common });
            gradients = means;
        }
        // All gradients get one factor, as from PyTorch's `clip_grad_norm_`.
        if let Some(largest) = updating.clip_norm {
            let squares = gradients.iter().map(|&g| (g * g).sum_to(&[]).cast(DType::F32));
            let norm = peers.over_model(self.b, weights.iter().copied().zip(squares)).sqrt();
            let norm = finite(norm, "the norm of the gradients");
            // A stage without weights must take part too.
            step.outputs.extend(matches!(peers, Peers::Stages(..)).then_some(norm.id));
            let factor = (largest / (norm + 1e-6)).min(1.0);
            gradients.iter_mut().for_each(|g| *g = *g * factor.cast(g.dtype()));
        }
        let count = updating.groups.iter().flat_map(|group| group.hyperparameters(0.0)).count();
        let hyperparameters = self.b.input(TensorType::known(DType::F32, &[count]));
        step.feeds.push(self.feeds.len());
        self.feeds.push(port(HYPERPARAMETERS, hyperparameters));
        step.updates.extend(self.optimize(updating, hyperparameters, weights, &gradients, peers));
        std::iter::once(step).chain(accumulation).collect()
    }

    pub fn finish(self, entries: Vec<Entry>) -> Result<Program> {
        Ok(Program { graph: self.b.finish(&[])?, feeds: self.feeds, state: self.state, entries })
    }
}

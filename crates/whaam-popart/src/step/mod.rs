//! Builds the program of a session: the model's replicas, the optimiser and the anchors, in one graph.
//!
//! One call of the program runs one *micro-batch* on all replicas. A *step* is as many micro-batches as
//! accumulate their gradients for one update of the weights. If that is more than one, the program has
//! two entries: the first only accumulates, and the second ends a step. Otherwise it has one entry. Every
//! entry gives the anchors. With several replicas, inputs and anchors have a first axis for them.

mod anchors;
mod backward;
pub(crate) mod controls;
mod integer_loss;
mod loss_scaling;
mod replicas;
mod rounding;
mod state;
mod update;

use std::collections::HashMap;

use whaam_ir::{
    Binary, Builder, DType, Dim, Entry, Graph, Op, Origin, Phase, Port, Program, Result,
    StateUpdate, Tensor, Val,
};

use self::anchors::Anchors;
use self::backward::ReplicaGraph;
use self::controls::Controls;
use self::loss_scaling::LossScaler;
use self::state::{State, Updates};
use self::update::{ReplicaGradients, TrainingUpdates, Updater};
use crate::import::Model;
use crate::request::{Request, Training, names};

pub(crate) struct StepProgram {
    pub program: Program,
    pub slots: StateSlots,
}

/// Where the host finds things in the program's state.
pub(crate) struct StateSlots {
    /// For each weight, variable and tensor of the optimiser, the slot of each replica.
    pub by_name: HashMap<String, Vec<usize>>,
    /// The slot of the seed and the count of micro-batches.
    pub random: usize,
    /// The gradient accumulators, which are zero between two steps.
    pub accumulators: Vec<usize>,
}

/// Builds the program that does what `request` asks with `model`.
pub(crate) fn build(mut model: Model, request: &Request) -> Result<StepProgram> {
    let replica_graph = ReplicaGraph::build(&model, request)?;
    let training = request.training.as_ref();
    let b = Builder::default();
    let mut step = StepBuilder::declare(&b, &mut model, request)?;

    b.set_origin(Origin::named("the optimiser", Phase::Update));
    let scaler = match training.and_then(|training| training.automatic_scaling.as_ref()) {
        Some(settings) => Some(LossScaler::declare(settings, &mut step.state, request.replicas)?),
        None => None,
    };
    let loss_scale = step.loss_scale(scaler.as_ref());
    let scale_or_one = loss_scale.unwrap_or_else(|| b.scalar(DType::F32, 1.0));

    b.set_origin(Origin::named("the replicas", Phase::Forward));
    let replicas = step.run_replicas(replica_graph, scale_or_one)?;

    b.set_origin(Origin::named("the optimiser", Phase::Update));
    let model_updates = step.model_updates(&replicas, model.random_slot);
    let mut updates = match training {
        Some(training) => step.train(training, &replicas, loss_scale)?,
        None => TrainingUpdates::default(),
    };
    let accumulated = updates.within_step.clone();
    if let Some(scaler) = &scaler {
        step.adjust_loss_scale(scaler, &replicas, scale_or_one, &mut updates);
    }

    b.set_origin(Origin::named("the anchors", Phase::Update));
    let mut updates_by_entry = Vec::new();
    if training.is_some_and(|training| training.accumulation > 1) {
        updates_by_entry.push(updates.within_step);
    }
    updates_by_entry.push(updates.at_step_end);
    for entry_updates in &mut updates_by_entry {
        entry_updates.extend(&model_updates);
    }
    let anchors = Anchors {
        request,
        replicas: &replicas,
        controls: step.controls,
        loss_scale: scale_or_one,
        accumulated: &accumulated,
    };
    let entries = step.entries(&anchors, updates_by_entry)?;
    step.finish(entries, accumulated.into_keys().collect())
}

/// The copies of the model in the program.
struct Replicas<'b> {
    graph: ReplicaGraph,
    /// For each replica, the outputs of its copy of the graph.
    outputs: Vec<Vec<Val<'b>>>,
}

impl<'b> Replicas<'b> {
    /// Each replica's value of the graph's output at `position`.
    fn output_of_each(&self, position: usize) -> Vec<Val<'b>> {
        self.outputs.iter().map(|outputs| outputs[position]).collect()
    }

    /// One replica's value of a tensor or a gradient, if it computes one of that name.
    fn named_output(&self, replica: usize, name: &str) -> Option<Val<'b>> {
        Some(self.outputs[replica][*self.graph.outputs.get(name)?])
    }
}

/// The program under construction.
struct StepBuilder<'r, 'b> {
    b: &'b Builder,
    request: &'r Request,
    /// The model's inputs.
    feeds: Vec<Port>,
    controls: Controls<'b>,
    state: State<'b>,
    /// The slot of the seed and the count of micro-batches.
    random_slot: usize,
    /// For each slot of the model's own program, the slot that each replica has for it here.
    model_slots: Vec<Vec<usize>>,
}

impl<'r, 'b> StepBuilder<'r, 'b> {
    /// Declares the program's inputs, and takes over the model's state.
    fn declare(b: &'b Builder, model: &mut Model, request: &'r Request) -> Result<Self> {
        let mut feeds = Vec::new();
        for port in &model.program.feeds {
            let mut ty = port.ty.clone();
            if request.replicas > 1 {
                ty.shape.insert(0, request.replicas.into());
            }
            feeds.push(Port { name: port.name.clone(), value: b.input(ty.clone()).id, ty });
        }
        let optimizer = request.training.as_ref().map(|training| &training.optimizer);
        let controls = Controls::declare(b, optimizer);

        let mut state = State::new(b);
        let random = Tensor::new(&[request.seed, 0], &[2])?;
        let random_slot = state.add("random", random.ty(), Some(random));
        let mut step =
            Self { b, request, feeds, controls, state, random_slot, model_slots: Vec::new() };
        step.take_model_state(model);
        Ok(step)
    }

    /// Adds a slot for each of the model's own, and for each group of replicas that shares its value.
    fn take_model_state(&mut self, model: &mut Model) {
        let replicas = self.request.replicas;
        let updates = &model.program.entries[0].updates;
        for (index, original) in std::mem::take(&mut model.program.state).into_iter().enumerate() {
            if Some(index) == model.random_slot {
                self.model_slots.push(vec![self.random_slot; replicas]);
                continue;
            }
            let Port { name, ty, .. } = original.port;
            // What the model overwrites itself soon differs in each replica.
            let is_variable = updates.iter().any(|update| update.slot == index);
            let groups = self.request.replica_groups.get(&name);

            let mut slot_of_group = HashMap::new();
            let mut slots = Vec::new();
            for replica in 0..replicas {
                let group =
                    if is_variable { replica } else { groups.map_or(0, |groups| groups[replica]) };
                let add_slot = || self.state.add(&name, ty.clone(), original.initial.clone());
                slots.push(*slot_of_group.entry(group).or_insert_with(add_slot));
            }

            // The compiler may fold a frozen slot away, so the host cannot have its name.
            if original.is_frozen && groups.is_none() {
                self.state.slots[slots[0]].is_frozen = true;
            } else {
                self.state.by_name.insert(name, slots.clone());
            }
            self.model_slots.push(slots);
        }
    }

    /// The loss scale of this micro-batch, or `None` if it is always 1.
    fn loss_scale(&self, scaler: Option<&LossScaler<'_>>) -> Option<Val<'b>> {
        if !self.request.training.as_ref()?.scales_loss() {
            return None;
        }
        let stated = self.controls.stated_loss_scale();
        Some(scaler.map_or(stated, |scaler| stated * self.state.read(scaler.factor_slot)))
    }

    fn run_replicas(&self, graph: ReplicaGraph, loss_scale: Val<'b>) -> Result<Replicas<'b>> {
        let inputs: Vec<_> = (0..self.request.replicas)
            .map(|replica| self.replica_inputs(replica, loss_scale))
            .collect();
        let outputs = replicas::replicate(self.b, &graph.graph, &inputs)?;
        Ok(Replicas { graph, outputs })
    }

    /// The inputs of one replica's copy of the [`ReplicaGraph`].
    fn replica_inputs(&self, replica: usize, loss_scale: Val<'b>) -> Vec<Val<'b>> {
        let mut inputs = Vec::new();
        for feed in &self.feeds {
            let given = self.b.val(feed.value);
            inputs.push(if self.request.replicas > 1 { given.layer(0, replica) } else { given });
        }
        for slots in &self.model_slots {
            let stored = self.state.read(slots[replica]);
            if slots[replica] == self.random_slot {
                // Each replica derives a seed of its own, so that it draws other numbers.
                let seed = stored.narrow(0, 0, 1).binary(Binary::Philox, Dim::from(replica));
                inputs.push(self.b.concat(&[seed, stored.narrow(0, 1, 1)], 0));
            } else {
                inputs.push(stored);
            }
        }
        inputs.push(loss_scale);
        inputs
    }

    /// What every micro-batch does to the state: it writes the model's variables, and is counted.
    fn model_updates(&self, replicas: &Replicas<'b>, models_random: Option<usize>) -> Updates<'b> {
        let mut updates = Updates::new();
        for update in &replicas.graph.updates {
            if Some(update.slot) != models_random {
                let slots = self.model_slots[update.slot].iter().copied();
                updates.extend(slots.zip(replicas.output_of_each(update.output)));
            }
        }

        // Every entry updates the count, so the effects that it waits for run whatever the anchors are.
        let mut random = self.state.read(self.random_slot);
        for effects in replicas.output_of_each(replicas.graph.effects) {
            let has_effects = !matches!(effects.definition(), Some((Op::Const(_), _)));
            if has_effects {
                random = random.provided(effects, "a check failed");
            }
        }
        // Adding `[0, 1]` keeps the seed and counts the micro-batch.
        updates.insert(self.random_slot, random + self.b.iota(2));
        updates
    }

    /// Adds the accumulation of the gradients and the optimiser.
    fn train(
        &mut self,
        training: &Training,
        replicas: &Replicas<'b>,
        loss_scale: Option<Val<'b>>,
    ) -> Result<TrainingUpdates<'b>> {
        let mut weights = Vec::new();
        for weight in &replicas.graph.trained {
            let output = replicas.graph.outputs[&format!("{}{weight}", names::GRADIENT)];
            weights.push(ReplicaGradients { weight, gradients: replicas.output_of_each(output) });
        }
        // The replicas' seeds come from counters from 0 up, so rounding takes the negative ones.
        let random = self.state.read(self.random_slot);
        let key = random.layer(0, 0).binary(Binary::Philox, -1.0 - random.layer(0, 1));
        let updater = Updater {
            training,
            state: &mut self.state,
            position: self.controls.position(),
            optimizer_numbers: self.controls.optimizer_numbers(),
            loss_scale,
            rounding_key: training.rounds_stochastically.then_some(key),
        };
        updater.build(&weights)
    }

    /// Adds what automatic loss scaling does to `updates`.
    fn adjust_loss_scale(
        &self,
        scaler: &LossScaler<'_>,
        replicas: &Replicas<'b>,
        loss_scale: Val<'b>,
        updates: &mut TrainingUpdates<'b>,
    ) {
        let Some(output) = replicas.graph.histogram else { return };
        let mut histogram = self.state.read(scaler.histogram_slot);
        for counts in replicas.output_of_each(output) {
            histogram = histogram + counts;
        }
        let is_finite = updates.is_finite.unwrap_or_else(|| self.b.scalar(DType::Bool, 1.0));
        updates.within_step.insert(scaler.histogram_slot, histogram);
        updates.at_step_end.extend(scaler.adjust(&self.state, histogram, loss_scale, is_finite));
    }

    /// An entry for each set of updates, with the anchors as its outputs. Its feeds are still open.
    fn entries(
        &mut self,
        anchors: &Anchors<'_, 'b>,
        updates_by_entry: Vec<Updates<'b>>,
    ) -> Result<Vec<Entry>> {
        let totals = anchors.declare_totals(&mut self.state, &updates_by_entry[0])?;
        let mut entries = Vec::new();
        for mut updates in updates_by_entry {
            let outputs = anchors.outputs(&self.state, &totals, &mut updates)?;
            let updates = updates
                .iter()
                .map(|(&slot, value)| StateUpdate { slot, value: value.id })
                .collect();
            entries.push(Entry { outputs, updates, ..Entry::default() });
        }
        Ok(entries)
    }

    fn finish(self, mut entries: Vec<Entry>, accumulators: Vec<usize>) -> Result<StepProgram> {
        // Finishing empties the builder, which knows the port's type.
        let controls = self.controls.port();
        let graph = self.b.finish(&[])?;
        let mut feeds = self.feeds;
        let mut asked_for = needed_feeds(&graph, &feeds, &entries);
        asked_for.push(feeds.len());
        feeds.push(controls);
        for entry in &mut entries {
            entry.feeds = asked_for.clone();
        }

        let State { slots, by_name, .. } = self.state;
        Ok(StepProgram {
            program: Program { graph, feeds, state: slots, entries },
            slots: StateSlots { by_name, random: self.random_slot, accumulators },
        })
    }
}

/// The positions of the feeds that any entry reads. Like PopART, a session does not ask for the others.
fn needed_feeds(graph: &Graph, feeds: &[Port], entries: &[Entry]) -> Vec<usize> {
    let mut results = Vec::new();
    for entry in entries {
        results.extend(entry.updates.iter().map(|update| update.value));
        results.extend(&entry.outputs);
    }
    let is_needed = graph.needed(&results);
    (0..feeds.len()).filter(|&feed| is_needed[feeds[feed].value.index()]).collect()
}

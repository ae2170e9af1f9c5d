//! Builds the program of one stage of a pipeline, with the entries of [`StageEntry`].
//!
//! The stage starts from the graph of the whole model and its loss. For each forward entry it adds a
//! copy of that graph in which wires stand for the values from the stage before. Slicing then drops
//! the other stages' nodes.
//!
//! The backward pass is built twice. The pausing entry keeps the activations of each micro-batch that
//! is under way. The backward entry computes them again, which costs a third more arithmetic, and
//! serves where a run cannot pause or memory is short.

use std::collections::HashMap;
use std::sync::Arc;

use whaam_ir::{
    Builder, DType, Dim, Entry, Graph, Origin, Phase, Port, Program, Result, StateSlot,
    StateUpdate, TensorType, Val, ValueId, ensure,
};
use whaam_train::{
    EntryPoint, Gradients, ModelWithLoss, NoPeers, Objective, Peers, StepBuilder, StepSettings,
    attach_loss, backpropagate, divisor, value_ids, varying_values,
};

use super::partition::Partition;
use super::{Balance, Handover, StageLayout};
use crate::collectives::Chain;
use crate::engine::RankProgram;
use crate::share::LossScaling;
use crate::{RankContext, statistics};

/// This rank's stage of the step that [`whaam_train::training_step`] builds, in which gradients
/// reach the slots `trained`.
pub(crate) fn build(
    model: Program,
    settings: &StepSettings,
    context: &Arc<RankContext>,
    trained: Vec<usize>,
    balance: Balance,
) -> Result<RankProgram> {
    let rank = context.job.rank();
    let ranks = context.job.size();
    let cuts_batch = !statistics::has_sums(&model.graph);
    let first_loss_node = model.graph.nodes().len();
    let ModelWithLoss { program, objective } = attach_loss(model, settings)?;
    let scaling = LossScaling::of(&settings.loss, &objective);

    let partition = Partition::new(&program, &trained, first_loss_node, ranks, balance);
    let passes = forward_targets(&program, &objective)
        .map(|targets| partition.boundaries(&program.graph, &targets));
    let holders = slot_holders(&program, &objective, &passes, ranks);
    let [run_pass, evaluate_pass, training_pass] = &passes;

    let Program { graph, feeds, state, mut entries } = program;
    let b = Builder::extending(graph.clone());
    let step = StepBuilder { b: &b, settings, feeds, state };
    let mut stage =
        StageBuilder { step, context, whole: graph, holders: &holders, wires: Vec::new() };

    // Only what depends on a trained weight has a gradient to send back.
    let varying = varying_values(&b, stage.whole.nodes(), &stage.read_all(&trained));
    let have_gradients = |values: &[ValueId]| -> Vec<bool> {
        values.iter().map(|value| varying.contains(value)).collect()
    };
    let sends_gradient = have_gradients(&training_pass[rank]);
    let gets_gradient = have_gradients(&training_pass[rank + 1]);

    stage.add_forward_pass(&mut entries[EntryPoint::Run as usize], run_pass)?;
    stage.add_forward_pass(&mut entries[EntryPoint::Evaluate as usize], evaluate_pass)?;
    let mut forward = objective.entry(&[]);
    let activations = stage.add_forward_pass(&mut forward, training_pass)?;

    let activations = selected(activations, &sends_gradient);
    let local_weights = trained.iter().copied().filter(|&slot| holders[slot].contains(&rank));
    let accumulators = stage.add_accumulators(local_weights);

    b.set_origin(Origin::named("the other stages", Phase::Backward));
    let mut backward = forward.clone();
    let seeds = stage.add_seeds(&mut backward, &gets_gradient, scaling)?;
    stage.add_backward_pass(&mut backward, &seeds, &activations, &accumulators)?;

    let handover = Handover::new();
    let mut pausing = Entry::default();
    if rank + 1 < ranks {
        pausing.feeds.clone_from(&forward.feeds);
        let seeds = stage.seeds_after_pause(&forward, &gets_gradient, &handover);
        stage.add_backward_pass(&mut pausing, &seeds, &activations, &accumulators)?;
    }

    b.set_origin(Origin::named("the other stages", Phase::Update));
    entries.extend([forward, backward, pausing, stage.clearing_entry(&accumulators)]);
    let chain = Chain::new(&b, context);
    let sums = stage.stored_gradients(&accumulators, &chain);
    let count_dtype = stage.whole.ty(objective.count).dtype;
    entries.extend(stage.final_entries(sums, count_dtype, &chain)?);

    let wires = stage.wires.clone();
    let program = stage.finish(entries)?;
    let layout = StageLayout { holders, trained, wires, gets_gradient, handover, cuts_batch };
    Ok(RankProgram { program, scaling, stage: Some(layout) })
}

/// Those of `items` for which `is_selected` is true.
pub(super) fn selected<T>(items: Vec<T>, is_selected: &[bool]) -> Vec<T> {
    let mut kept = Vec::new();
    for (item, &is_selected) in items.into_iter().zip(is_selected) {
        if is_selected {
            kept.push(item);
        }
    }
    kept
}

/// What the last stage gives in each of the three forward passes: running, evaluating and training.
fn forward_targets(program: &Program, objective: &Objective) -> [Vec<ValueId>; 3] {
    let outputs = |entry: EntryPoint| program.entries[entry as usize].outputs.clone();
    let mut training = vec![objective.sum, objective.count];
    training.extend(objective.model_updates.iter().map(|update| update.value));
    [outputs(EntryPoint::Run), outputs(EntryPoint::Evaluate), training]
}

/// For each of the model's slots, the ranks that hold it: those that read it in any of the `passes`,
/// each of which is given by its [`Partition::boundaries`].
fn slot_holders(
    program: &Program,
    objective: &Objective,
    passes: &[Vec<Vec<ValueId>>],
    ranks: usize,
) -> Vec<Vec<usize>> {
    let mut holders = vec![Vec::new(); program.state.len()];
    let mut graph = program.graph.clone();
    for rank in 0..ranks {
        for boundaries in passes {
            // With the incoming values as inputs, the search stops at the stage before.
            graph.inputs = [&program.graph.inputs[..], &boundaries[rank]].concat();
            let is_needed = graph.needed(&boundaries[rank + 1]);
            for (slot, holders) in program.state.iter().zip(&mut holders) {
                if is_needed[slot.port.value.index()] && !holders.contains(&rank) {
                    holders.push(rank);
                }
            }
        }
    }

    // A weight that nothing reads must still be kept for checkpoints and the export.
    for holders in &mut holders {
        if holders.is_empty() {
            holders.push(0);
        }
    }
    // After a step, all ranks store what the last stage has computed for these.
    for update in &objective.model_updates {
        holders[update.slot] = (0..ranks).collect();
    }
    holders
}

/// The state in which the micro-batches add up one weight's gradient.
struct Accumulator {
    weight: usize,
    slot: usize,
}

/// A stage's program while it is being built.
struct StageBuilder<'a, 'b> {
    step: StepBuilder<'b>,
    context: &'a Arc<RankContext>,
    /// The whole model with its loss. The stage's graph starts as a copy, so the two share their ids.
    whole: Graph,
    holders: &'a [Vec<usize>],
    /// The positions of the wires among the program's inputs.
    wires: Vec<usize>,
}

impl<'b> StageBuilder<'_, 'b> {
    fn read_all(&self, slots: &[usize]) -> Vec<Val<'b>> {
        slots.iter().map(|&slot| self.step.read(slot)).collect()
    }

    /// Adds a wire to `entry`, for a value of type `ty`.
    fn add_wire(&mut self, entry: &mut Entry, ty: &TensorType) -> Result<Val<'b>> {
        ensure!(
            ty.dtype.is_plain(),
            Unsupported,
            "a value of {ty} cannot pass between the stages of a pipeline"
        );
        let position = self.step.feeds.len();
        self.wires.push(position);
        // The NUL only keeps the name apart from those of the model's inputs.
        let name = format!("\0{position}");

        // An input's open sizes must be plain symbols, and those of `ty` may be formulas.
        let mut shape = Vec::new();
        for (axis, dim) in ty.shape.iter().enumerate() {
            shape.push(match dim.size() {
                Some(size) => Dim::from(size),
                None => Dim::symbol(&format!("{name}.{axis}")),
            });
        }
        Ok(self.step.add_input(entry, name, ty.with_shape(shape)))
    }

    /// Makes `entry` compute this stage's part of the pass with these `boundaries`. Returns the wires
    /// that bring the activations of the stage before.
    fn add_forward_pass(
        &mut self,
        entry: &mut Entry,
        boundaries: &[Vec<ValueId>],
    ) -> Result<Vec<Val<'b>>> {
        let b = self.step.b;
        let rank = self.context.job.rank();
        let mut wires = Vec::new();
        let mut wire_for = HashMap::new();
        for &value in &boundaries[rank] {
            let ty = self.whole.ty(value).clone();
            let wire = self.add_wire(entry, &ty)?;
            wires.push(wire);
            wire_for.insert(value, wire);
        }

        self.whole.outputs.clone_from(&boundaries[rank + 1]);
        let inputs: Vec<_> = self.whole.inputs.iter().map(|&input| b.val(input)).collect();
        let outputs = b.replay(&self.whole, &inputs, |node, inputs| {
            let mut results = b.copy(node, inputs);
            for (result, original) in results.iter_mut().zip(&node.outputs) {
                if let Some(wire) = wire_for.get(original) {
                    // The reshape gives the wire the symbolic sizes that later nodes expect.
                    *result = wire.reshape(&result.shape());
                }
            }
            Ok(results)
        })?;
        entry.outputs = value_ids(&outputs);
        Ok(wires)
    }

    /// Where backpropagation starts: results of the forward pass, each with its gradient.
    ///
    /// `backward` comes in as a copy of the forward entry. Of its outputs it keeps those that the
    /// last stage must give, and none in any other stage.
    fn add_seeds(
        &mut self,
        backward: &mut Entry,
        gets_gradient: &[bool],
        scaling: LossScaling,
    ) -> Result<Vec<(Val<'b>, Val<'b>)>> {
        let b = self.step.b;
        let job = self.context.job;
        let results: Vec<_> = backward.outputs.iter().map(|&output| b.val(output)).collect();

        if job.rank() + 1 == job.size() {
            let [sum, count] = self.context.scaled_loss([results[0], results[1]], scaling);
            backward.outputs[0] = sum.id;
            backward.outputs[1] = count.id;
            return Ok(vec![(sum, b.scalar(sum.dtype(), 1.0))]);
        }

        backward.outputs.clear();
        let mut seeds = Vec::new();
        for result in selected(results, gets_gradient) {
            let gradient = self.add_wire(backward, &result.ty())?.reshape(&result.shape());
            seeds.push((result, gradient));
        }
        Ok(seeds)
    }

    /// Like [`add_seeds`](Self::add_seeds), where the results of `forward` and their gradients go
    /// through the `handover`.
    fn seeds_after_pause(
        &self,
        forward: &Entry,
        gets_gradient: &[bool],
        handover: &Handover,
    ) -> Vec<(Val<'b>, Val<'b>)> {
        let b = self.step.b;
        let results: Vec<_> = forward.outputs.iter().map(|&output| b.val(output)).collect();
        let differentiated = selected(results.clone(), gets_gradient);
        let types = differentiated.iter().map(|result| result.ty()).collect();
        differentiated.into_iter().zip(handover.exchange(b, &results, types)).collect()
    }

    fn add_accumulators(&mut self, weights: impl Iterator<Item = usize>) -> Vec<Accumulator> {
        let mut accumulators = Vec::new();
        for weight in weights {
            let slot = self.step.add_state_for(weight, "gradient", &NoPeers);
            accumulators.push(Accumulator { weight, slot });
        }
        accumulators
    }

    /// Makes `entry` backpropagate from `seeds`. The gradients of `activations` become its first
    /// outputs, and those of the weights are added to their `accumulators`.
    fn add_backward_pass(
        &self,
        entry: &mut Entry,
        seeds: &[(Val<'b>, Val<'b>)],
        activations: &[Val<'b>],
        accumulators: &[Accumulator],
    ) -> Result<()> {
        let b = self.step.b;
        let mut targets = activations.to_vec();
        targets.extend(accumulators.iter().map(|accumulator| self.step.read(accumulator.weight)));
        let mut of_activations = backpropagate(b, seeds, &targets)?;
        let of_weights = of_activations.split_off(activations.len());

        // The stage before counts on a gradient, even where none arises in this one.
        let mut for_previous_stage = Vec::new();
        for (gradient, activation) in of_activations.iter().zip(activations) {
            for_previous_stage.push(gradient.unwrap_or_else(|| activation.zeros_like()).id);
        }
        entry.outputs.splice(..0, for_previous_stage);

        // An update is scheduled as soon as it can run, which frees its gradient.
        let outer_origin = b.origin();
        b.set_origin(Origin { phase: Phase::Update, ..outer_origin.clone() });
        for (gradient, &Accumulator { slot, .. }) in of_weights.into_iter().zip(accumulators) {
            if let Some(gradient) = gradient {
                let sum = self.step.read(slot) + gradient;
                entry.updates.push(StateUpdate { slot, value: sum.id });
            }
        }
        b.set_origin(outer_origin);
        Ok(())
    }

    fn clearing_entry(&self, accumulators: &[Accumulator]) -> Entry {
        let mut entry = Entry::default();
        for &Accumulator { slot, .. } in accumulators {
            entry.updates.push(StateUpdate { slot, value: self.step.read(slot).zeros_like().id });
        }
        entry
    }

    /// What the `accumulators` hold, summed over the stages that share a weight.
    fn stored_gradients(&self, accumulators: &[Accumulator], chain: &Chain<'b>) -> Gradients<'b> {
        let mut gradients = Gradients::default();
        for &Accumulator { weight, slot } in accumulators {
            gradients.slots.push(weight);
            gradients.values.push(chain.sum_among(&self.holders[weight], self.step.read(slot)));
        }
        gradients
    }

    /// The entries that follow a batch's backward passes: Gradients, Step and perhaps Accumulate.
    /// `gradients` are those of the loss's sum.
    fn final_entries(
        &mut self,
        mut gradients: Gradients<'b>,
        count_dtype: DType,
        chain: &Chain<'b>,
    ) -> Result<Vec<Entry>> {
        let mut common = Entry::default();
        let count = self.add_wire(&mut common, &TensorType::new(DType::F64, []))?.cast(count_dtype);
        let mut means = Vec::new();
        for &sum in &gradients.values {
            means.push(sum / divisor(count).cast(sum.dtype()));
        }
        let mut entries = vec![Entry { outputs: value_ids(&means), ..common.clone() }];

        if !self.step.settings.accumulates {
            gradients.values = means;
        }
        let peers = StagePeers { chain, holders: self.holders };
        entries.extend(self.step.updating_entries(gradients, count, common, &peers));
        Ok(entries)
    }

    /// The finished program, without the other stages' nodes and weights.
    fn finish(mut self, entries: Vec<Entry>) -> Result<Program> {
        // Their slots stay, as empty tensors, so that all slots keep the model's numbers.
        for (slot, holders) in self.step.state.iter_mut().zip(self.holders) {
            if !holders.contains(&self.context.job.rank()) {
                let ty = TensorType::known(DType::F32, &[0]);
                let value = self.step.b.input(ty.clone()).id;
                let port = Port { name: slot.port.name.clone(), ty, value };
                *slot = StateSlot { port, initial: None, layout_of: None, is_frozen: false };
            }
        }

        let mut program = self.step.finish(entries)?;
        let ports = program.feeds.iter().chain(program.state.iter().map(|slot| &slot.port));
        program.graph.inputs = ports.map(|port| port.value).collect();
        // A rewrite that changes nothing still drops the nodes that no entry needs.
        program.rewritten(Ok)
    }
}

/// The other stages, each of which updates the weights that it holds.
struct StagePeers<'a, 'b> {
    chain: &'a Chain<'b>,
    holders: &'a [Vec<usize>],
}

impl<'b> Peers<'b> for StagePeers<'_, 'b> {
    fn counts_weight(&self, slot: usize) -> bool {
        self.holders[slot][0] == self.chain.context.job.rank()
    }

    fn sum_over_model(&self, sum: Val<'b>) -> Val<'b> {
        self.chain.sum_scalars(&[sum])[0]
    }

    fn may_lack_weights(&self) -> bool {
        true
    }
}

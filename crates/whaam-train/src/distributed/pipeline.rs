//! One stage of a pipeline as a program. Its backward entry computes the forward pass again, so that
//! a micro-batch under way costs only what came into the stage.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use whaam_ir::{
    Builder, DType, Dim, Entry, Graph, Origin, Phase, Program, Result, StateSlot, TensorType, Val,
    ValueId, ensure,
};

use super::collectives::Chain;
use super::cuts::Cuts;
use super::{Link, Peers};
use crate::autodiff::varying_values;
use crate::loss::divisor;
use crate::step::slots::{Slots, port};
use crate::step::{ids, judged};
use crate::{Loss, Updating, backpropagate};

/// Starts the name of each input that comes from the pipeline, and not from the batch.
pub const WIRE: char = '\0';

/// The entries of a stage, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StageEntry {
    /// This and the next two take the results of the stage before, and give those for the next.
    /// The last stage gives the model's outputs.
    Run,
    /// The last stage gives the metrics.
    Evaluate,
    /// The last stage does not need it.
    Forward,
    /// Takes what [`Self::Forward`] took, the gradients from the next stage, and whether to add to
    /// the weights' gradients or to start them. Gives the gradients for the stage before. The last
    /// stage also gives the loss's sum and count, and the next values of the variables.
    Backward,
    /// This and the next two take the count of the whole batch. Gives those of the weights here.
    Gradients,
    /// Also takes the hyperparameters, and updates the weights here.
    Step,
    /// Only adds to the accumulated gradients. It exists only on request.
    Accumulate,
}

/// A rank's part of a model.
pub struct Stage {
    /// Its state starts with the model's slots, which are empty where they are held elsewhere.
    pub program: Program,
    /// For each of the model's slots, the ranks that hold it.
    pub holders: Vec<Vec<usize>>,
    /// Which results of [`StageEntry::Forward`] get a gradient back.
    pub returning: Vec<bool>,
    /// What [`Share::weights`](super::Share::weights) takes.
    pub nature: [bool; 2],
}

/// For each slot, the stages that read it in any of the `passes`.
fn holders(program: &Program, passes: &[Vec<Vec<ValueId>>]) -> Vec<BTreeSet<usize>> {
    let (mut holders, mut graph) =
        (vec![BTreeSet::new(); program.state.len()], program.graph.clone());
    for (stage, ends) in passes.iter().flat_map(|pass| pass.windows(2).enumerate()) {
        graph.inputs = [&program.graph.inputs[..], &ends[0]].concat();
        let needed = graph.needed(&ends[1]);
        let slots = program.state.iter().zip(&mut holders);
        slots
            .filter(|own| needed[own.0.port.value.index()])
            .for_each(|own| _ = own.1.insert(stage));
    }
    holders
}

impl<'b> Slots<'b> {
    /// Adds an input like `ty` to `entry`. Its sizes are symbols of their own, which it binds.
    fn wire(&mut self, entry: &mut Entry, ty: &TensorType) -> Result<Val<'b>> {
        ensure!(
            ty.dtype.is_plain(),
            Unsupported,
            "a value of {ty} cannot pass between the stages of a pipeline"
        );
        let name = format!("{WIRE}{}", self.feeds.len());
        let own = |(axis, dim): (usize, &Dim)| {
            dim.size().map_or_else(|| Dim::symbol(&format!("{name}.{axis}")), Dim::from)
        };
        let input =
            self.b.input(ty.with_shape(Vec::from_iter(ty.shape.iter().enumerate().map(own))));
        entry.feeds.push(self.feeds.len());
        self.feeds.push(port(name, input));
        Ok(input)
    }

    /// Computes `ends[1]` of `graph` once more, with `ends[0]` as new inputs of `entry`, which it returns.
    fn between(
        &mut self,
        graph: &mut Graph,
        ends: &[Vec<ValueId>],
        entry: &mut Entry,
    ) -> Result<Vec<Val<'b>>> {
        let (b, wires) = (self.b, ends[0].iter().map(|&value| self.wire(entry, graph.ty(value))));
        let wires = wires.collect::<Result<Vec<_>>>()?;
        let given: HashMap<_, _> = ends[0].iter().zip(&wires).collect();
        graph.outputs.clone_from(&ends[1]);
        let inputs: Vec<_> = graph.inputs.iter().map(|&input| b.val(input)).collect();
        entry.outputs = ids(&b.replay(graph, &inputs, |node, inputs| {
            let own = b.copy(node, inputs).into_iter().zip(&node.outputs);
            Ok(own
                .map(|(own, id)| given.get(id).map_or(own, |wire| wire.reshape(&own.shape())))
                .collect())
        })?);
        Ok(wires)
    }
}

/// This rank's stage of the step that [`training_step`](crate::training_step) would build, in which
/// gradients reach the slots `trained`.
pub fn stage(
    model: Program,
    own_feeds: usize,
    (loss, updating): (&Loss, &Updating),
    link: &Arc<Link>,
    trained: &[usize],
) -> Result<Stage> {
    let (first_of_loss, rank, ranks) =
        (model.graph.nodes().len(), link.job.rank(), link.job.size());
    let (whole, judged) = judged(model, own_feeds, loss, updating)?;
    let (cuts, nature) =
        (Cuts::new(&whole, trained, first_of_loss, ranks), judged.nature(&loss.kind));
    let results =
        [judged.sum, judged.count].into_iter().chain(judged.variables.iter().map(|own| own.value));
    let targets =
        [whole.entries[0].outputs.clone(), whole.entries[1].outputs.clone(), results.collect()];
    let passes = targets.map(|targets| cuts.crossing(&whole.graph, &targets));
    let mut holders: Vec<_> = holders(&whole, &passes).into_iter().map(Vec::from_iter).collect();
    holders.iter_mut().filter(|own| own.is_empty()).for_each(|own| own.push(0));
    judged.variables.iter().for_each(|own| holders[own.slot] = (0..ranks).collect());

    let Program { mut graph, feeds, state, mut entries } = whole;
    let b = Builder::extending(graph.clone());
    let mut slots = Slots { b: &b, feeds, state };
    let weights = |slots: &Slots<'_>, own: &[usize]| {
        Vec::from_iter(own.iter().map(|&slot| b.val(slots.read(slot).id)))
    };
    let varying = varying_values(&b, graph.nodes(), &weights(&slots, trained));
    let [taken, given] = [rank, rank + 1]
        .map(|at| Vec::from_iter(passes[2][at].iter().map(|own| varying.contains(own))));
    entries.push(judged.with_labels.clone());
    let mut wires = Vec::new();
    for (entry, pass) in entries.iter_mut().zip(&passes) {
        wires = slots.between(&mut graph, &pass[rank..rank + 2], entry)?;
    }

    b.set_origin(Origin::named("the other stages", Phase::Backward));
    let mut backward = entries[StageEntry::Forward as usize].clone();
    let mut results: Vec<_> = backward.outputs.iter().map(|&id| b.val(id)).collect();
    let mut seeds = Vec::new();
    if rank + 1 == ranks {
        results.splice(..2, link.weighted([results[0], results[1]], nature));
        seeds.push((results[0], b.scalar(results[0].dtype(), 1.0)));
    } else {
        for (result, _) in results.drain(..).zip(&given).filter(|own| *own.1) {
            seeds.push((result, slots.wire(&mut backward, &result.ty())?.reshape(&result.shape())));
        }
    }
    let trained: Vec<_> =
        trained.iter().copied().filter(|&slot| holders[slot].contains(&rank)).collect();
    let wires = wires.into_iter().zip(taken).filter_map(|(wire, varies)| varies.then_some(wire));
    let wrt: Vec<_> = weights(&slots, &trained).into_iter().chain(wires).collect();
    let gradients = backpropagate(&b, &seeds, &wrt)?.into_iter().zip(&wrt);
    let gradients: Vec<_> =
        gradients.map(|(gradient, of)| gradient.unwrap_or_else(|| of.zeros_like())).collect();
    backward.outputs = ids(&[&gradients[trained.len()..], &results].concat());

    b.set_origin(Origin::named("the other stages", Phase::Update));
    let (adds, chain) =
        (slots.wire(&mut backward, &TensorType::new(DType::Bool, []))?, Chain::new(&b, link));
    let mut sums = Vec::new();
    for (&weight, gradient) in trained.iter().zip(gradients) {
        let slot = slots.add_beside(weight, "gradient", Peers::Whole);
        backward.updates.push(whaam_ir::StateUpdate {
            slot,
            value: (adds.select(slots.read(slot), 0.0) + gradient).id,
        });
        sums.push(chain.sum_among(&holders[weight], slots.read(slot)));
    }
    let mut step = Entry::default();
    let count =
        slots.wire(&mut step, &TensorType::new(DType::F64, []))?.cast(graph.ty(judged.count).dtype);
    let means: Vec<_> = sums.iter().map(|&sum| sum / divisor(count).cast(sum.dtype())).collect();
    entries.extend([backward, Entry { outputs: ids(&means), ..step.clone() }]);
    let gradients = if updating.accumulates { sums } else { means };
    let peers = Peers::Stages(&chain, &holders);
    entries.extend(slots.updating_entries(updating, &trained, (gradients, count), step, peers));

    for (slot, _) in slots.state.iter_mut().zip(&holders).filter(|own| !own.1.contains(&rank)) {
        let empty = port(slot.port.name.clone(), b.input(TensorType::known(DType::F32, &[0])));
        *slot = StateSlot { port: empty, initial: None, layout_of: None, is_frozen: false };
    }
    let mut program = slots.finish(entries)?;
    let ports = program.feeds.iter().chain(program.state.iter().map(|slot| &slot.port));
    program.graph.inputs = ports.map(|port| port.value).collect();
    Ok(Stage { program: program.rewritten(Ok)?, holders, returning: given, nature })
}

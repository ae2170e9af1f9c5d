//! Joins the replicas of a model, its training and its anchors into one program.

use std::collections::{HashMap, HashSet};

use whaam_ir::{
    Binary, Builder, DType, Dim, Entry, Graph, Op, Origin, Phase, Port, Program, Result, Tensor,
    TensorType, Val, ValueId, error,
};
use whaam_train::finite;

use super::backward::Replica;
use super::replicas::replicated;
use super::request::{Anchor, GRADIENT, LOSS_SCALE, Request, Subject};
use super::state::{State, Updates, ids};
use super::training::{Outcome, Scalars};

/// The name of the last input. It holds how many micro-batches have accumulated, whether this is the
/// first of a run, and then the hyperparameters.
pub const CONTROLS: &str = "";

/// An imported model.
pub struct Model<'a> {
    /// Its one entry gives `outputs`, and then a truth value that stands for its effects.
    pub program: Program,
    /// The names of the loss and of the anchored tensors.
    pub outputs: &'a [String],
    /// The tensors, other than inputs and weights, whose gradients are needed.
    pub watched: HashMap<String, ValueId>,
    /// The names of the state that may train.
    pub trainable: HashSet<String>,
    /// The slot of its random ops.
    pub random: Option<usize>,
}

/// The program of a session. Its first entry runs a micro-batch, and its last also updates the
/// weights. Both give the anchors. With several replicas, inputs and anchors have an axis for them.
pub struct Step {
    /// The program.
    pub program: Program,
    /// For each weight, variable and tensor of the optimiser, the slot of each replica.
    pub named: HashMap<String, Vec<usize>>,
    /// The slot of the seed and the count of micro-batches.
    pub random: usize,
    /// The slots that are zero between two steps.
    pub accumulators: Vec<usize>,
}

/// The program under construction.
struct Assembly<'r, 'b> {
    b: &'b Builder,
    request: &'r Request,
    state: State<'b>,
    controls: Val<'b>,
    /// What every micro-batch does.
    always: Updates<'b>,
}

impl<'b> Assembly<'_, 'b> {
    /// Adds the model's state, and returns the slot of each replica for each of the model's own.
    fn add_state(&mut self, model: &mut Model<'_>, random: usize) -> Vec<Vec<usize>> {
        let (replicas, mut all) = (self.request.replicas, Vec::new());
        for (index, own) in std::mem::take(&mut model.program.state).into_iter().enumerate() {
            if Some(index) == model.random {
                all.push(vec![random; replicas]);
                continue;
            }
            let is_variable =
                model.program.entries[0].updates.iter().any(|update| update.slot == index);
            let (groups, mut slots) = (self.request.groups.get(&own.port.name), HashMap::new());
            let slot = |replica: usize| {
                let group =
                    if is_variable { replica } else { groups.map_or(0, |groups| groups[replica]) };
                *slots.entry(group).or_insert_with(|| {
                    self.state.add(&own.port.name, own.port.ty.clone(), own.initial.clone())
                })
            };
            let slots: Vec<_> = (0..replicas).map(slot).collect();
            if own.is_frozen && groups.is_none() {
                self.state.slots[slots[0]].is_frozen = true;
            } else {
                self.state.named.insert(own.port.name, slots.clone());
            }
            all.push(slots);
        }
        all
    }

    /// The slots of automatic loss scaling: its factor, its census, and its count of updates.
    fn add_scaling_state(&mut self) -> Result<[usize; 3]> {
        let slots = [
            (LOSS_SCALE[1], &[][..], Some(Tensor::new(&[1_f32], &[])?)),
            ("census", &[2], None),
            ("updates", &[], None),
        ]
        .map(|(name, shape, initial)| {
            self.state.add(name, TensorType::known(DType::F32, shape), initial)
        });
        self.state.named.insert(LOSS_SCALE[1].into(), vec![slots[0]; self.request.replicas]);
        Ok(slots)
    }

    /// The anchors, and the next totals of those that are summed. `of` gives one replica's value.
    fn anchors(
        &self,
        totals: &[Option<usize>],
        of: &dyn Fn(&Anchor, usize) -> Option<Val<'b>>,
        updates: &mut Updates<'b>,
    ) -> Result<Vec<ValueId>> {
        let shown = |(anchor, total): (&Anchor, &Option<usize>)| {
            let mut value = self.stacked(anchor, of)?;
            if let Some(slot) = *total {
                value =
                    self.controls.layer(0, 1).equal(0.0).select(self.state.read(slot), 0.0) + value;
                updates.insert(slot, value);
            }
            Ok(value.id)
        };
        self.request.anchors.iter().zip(totals).map(shown).collect()
    }

    /// All replicas' values. Like PopART, it gives integers in 32 bits.
    fn stacked(
        &self,
        anchor: &Anchor,
        of: &dyn Fn(&Anchor, usize) -> Option<Val<'b>>,
    ) -> Result<Val<'b>> {
        let parts: Option<Vec<_>> =
            (0..self.request.replicas).map(|replica| of(anchor, replica)).collect();
        let value = match parts
            .ok_or_else(|| error!(Options, "there is no tensor '{}' to anchor", anchor.name))?[..]
        {
            [only] => only,
            ref parts => {
                self.b.concat(&Vec::from_iter(parts.iter().map(|own| own.unsqueeze(0))), 0)
            }
        };
        let narrowed = |dtype| {
            let fits = value.cast(dtype).cast(value.dtype()).equal(value);
            value
                .cast(dtype)
                .provided(fits, format!("the anchor '{}' does not fit 32 bits", anchor.name))
        };
        Ok(match value.dtype() {
            DType::I64 => narrowed(DType::I32),
            DType::U64 => narrowed(DType::U32),
            dtype if dtype.is_float() && self.request.checks_floats => {
                finite(value, &format!("'{}'", anchor.name))
            }
            _ => value,
        })
    }
}

/// Like PopART, a session does not ask for inputs that nothing needs.
fn ask_for_needed(graph: &Graph, feeds: &[Port], entries: &mut [Entry]) {
    let results = entries
        .iter()
        .flat_map(|own| own.updates.iter().map(|update| update.value).chain(own.outputs.clone()));
    let is_needed = graph.needed(&results.collect::<Vec<_>>());
    let needed =
        (0..feeds.len()).filter(|&at| at + 1 == feeds.len() || is_needed[feeds[at].value.index()]);
    entries.iter_mut().for_each(|entry| entry.feeds = needed.clone().collect());
}

/// Builds the program of a session.
pub fn step(mut model: Model<'_>, request: &Request, seed: i64) -> Result<Step> {
    let (replica, b, replicas) =
        (Replica::of(&model, request)?, Builder::default(), request.replicas);
    let training = request.training.as_ref();
    let feed = |own: &Port| {
        let leading = (replicas > 1).then_some(Dim::from(replicas));
        let ty =
            own.ty.with_shape(leading.into_iter().chain(own.ty.shape.clone()).collect::<Vec<_>>());
        Port { name: own.name.clone(), value: b.input(ty.clone()).id, ty }
    };
    let mut feeds: Vec<_> = model.program.feeds.iter().map(feed).collect();
    let count = training.map_or(0, |own| own.optimizer.hyperparameters().count());
    let controls = b.input(TensorType::known(DType::F32, &[2 + count]));
    let mut all =
        Assembly { b: &b, request, state: State::new(&b), controls, always: Updates::new() };
    let random = all.state.add(
        "random",
        TensorType::known(DType::I64, &[2]),
        Some(Tensor::new(&[seed, 0], &[2])?),
    );
    let (keys, slots) = (all.state.read(random), all.add_state(&mut model, random));

    b.set_origin(Origin::named("the optimiser", Phase::Update));
    let scaling = training.and_then(|own| own.automatic_scaling.as_ref());
    let scaling_slots = scaling.map(|_| all.add_scaling_state()).transpose()?;
    let stated = training.filter(|own| own.is_scaled()).map(|_| controls.layer(0, 2));
    let loss_scale =
        stated.map(|own| scaling_slots.map_or(own, |[factor, ..]| own * all.state.read(factor)));
    let scale = loss_scale.unwrap_or_else(|| b.scalar(DType::F32, 1.0));

    b.set_origin(Origin::named("the replicas", Phase::Forward));
    let inputs = |at: usize| {
        let given = feeds
            .iter()
            .map(|own| if replicas > 1 { b.val(own.value).layer(0, at) } else { b.val(own.value) });
        let own_keys = || {
            b.concat(
                &[keys.narrow(0, 0, 1).binary(Binary::Philox, Dim::from(at)), keys.narrow(0, 1, 1)],
                0,
            )
        };
        let stored = slots
            .iter()
            .map(|own| if own[at] == random { own_keys() } else { all.state.read(own[at]) });
        given.chain(stored).chain([scale]).collect()
    };
    let results = replicated(&b, &replica.graph, &(0..replicas).map(inputs).collect::<Vec<_>>())?;
    for &(own, at) in replica.updates.iter().filter(|update| Some(update.0) != model.random) {
        all.always
            .extend(slots[own].iter().zip(&results).map(|(&slot, outputs)| (slot, outputs[at])));
    }

    b.set_origin(Origin::named("the optimiser", Phase::Update));
    let column = |at: usize| results.iter().map(|outputs| outputs[at]).collect::<Vec<_>>();
    let is_certain = |own: &Val<'_>| matches!(own.definition(), Some((Op::Const(_), _)));
    let effects = column(replica.effects).into_iter().filter(|own| !is_certain(own));
    all.always.insert(
        random,
        effects.fold(keys, |keys, own| keys.provided(own, "a check failed")) + b.iota(2),
    );
    let mut outcome = Outcome::default();
    if let Some(training) = training {
        let key = keys.layer(0, 0).binary(Binary::Philox, -1.0 - keys.layer(0, 1));
        let scalars = Scalars {
            position: controls.layer(0, 0),
            hyperparameters: controls.narrow(0, 2, count),
            loss_scale,
            key: training.rounds_stochastically.then_some(key),
        };
        let gradients = replica
            .trained
            .iter()
            .map(|name| (name.as_str(), column(replica.outputs[&format!("{GRADIENT}{name}")])));
        outcome = training.advance(&mut all.state, scalars, &gradients.collect::<Vec<_>>())?;
    }
    let accumulators = outcome.accumulated.keys().copied().collect();
    let shown = outcome.accumulated.clone();
    if let (Some(scaling), Some(at), Some([factor, census, updates])) =
        (scaling, replica.census, scaling_slots)
    {
        let counted = column(at).into_iter().fold(all.state.read(census), |sum, term| sum + term);
        let is_finite = outcome.is_finite.unwrap_or_else(|| b.scalar(DType::Bool, 1.0));
        let next = scaling.adjusted(
            [all.state.read(factor), counted, all.state.read(updates)],
            scale,
            is_finite,
        );
        outcome.accumulated.insert(census, counted);
        outcome.updated.extend([factor, census, updates].into_iter().zip(next));
    }

    b.set_origin(Origin::named("the anchors", Phase::Update));
    let accumulates = training.is_some_and(|own| own.accumulation > 1);
    let (mut entries, mut totals) = (Vec::new(), Vec::new());
    for mut updates in
        [accumulates.then_some(outcome.accumulated), Some(outcome.updated)].into_iter().flatten()
    {
        updates.extend(all.always.clone());
        let (next, named) = (updates.clone(), all.state.named.clone());
        let current: Vec<_> = (0..all.state.slots.len()).map(|slot| all.state.read(slot)).collect();
        let of = |anchor: &Anchor, at: usize| match anchor.subject() {
            Subject::Tensor(name) | Subject::Added(name) if named.contains_key(name) => {
                let slot = named[name][at];
                Some(*shown.get(&slot).or(next.get(&slot)).unwrap_or(&current[slot]))
            }
            Subject::Added(name) => (name == LOSS_SCALE[0]).then_some(scale),
            Subject::Tensor(name) => Some(results[at][*replica.outputs.get(name)?]),
            Subject::Gradient(_) => Some(results[at][*replica.outputs.get(&anchor.name)?]),
        };
        for anchor in &request.anchors[totals.len()..] {
            let ty = all.stacked(anchor, &of)?.ty();
            totals.push(anchor.is_summed.then(|| all.state.add(&anchor.name, ty, None)));
        }
        let outputs = all.anchors(&totals, &of, &mut updates)?;
        entries.push(Entry { outputs, updates: ids(&updates), ..Entry::default() });
    }
    feeds.push(Port { name: CONTROLS.into(), ty: controls.ty(), value: controls.id });
    let graph = b.finish(&[])?;
    ask_for_needed(&graph, &feeds, &mut entries);
    let program = Program { graph, feeds, state: all.state.slots, entries };
    Ok(Step { program, named: all.state.named, random, accumulators })
}

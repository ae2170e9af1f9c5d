//! Splits off the *frozen prefix* of a training step: the layers before the first weight that trains.
//!
//! For one example, those give the same *features* in every epoch. So a program can get an entry that
//! computes only the features, and copies of its other entries that start from them.
//!
//! That is right only if an example's features depend on nothing else: not on the other examples, nor
//! on its place in the batch, nor on the batch's size. The rules that split a batch into parts show
//! the first, and this file checks the other two.

use std::collections::HashMap;

use whaam_ir::{
    Bindings, Builder, Composite, Dim, Entry, Graph, Node, Op, Port, Program, Result, ValueId,
    element_count,
};

use super::tile::rules::{self, Partition};
use crate::analysis::{ValueTable, dependents};

/// The batch size at which the graph is examined, since the rules need numbers.
const SAMPLE_BATCH: usize = 7;
/// Keeping the features pays if they take at least this share of a step's arithmetic.
const LEAST_SHARE: f64 = 0.3;

/// The entries and the feeds that [`split_frozen_prefix`] has added.
#[derive(Clone, Debug)]
pub struct FrozenPrefix {
    /// The entry that gives the features.
    pub entry: usize,
    /// The names of the feeds that take them, with the examples on the first axis.
    pub features: Vec<String>,
    /// For each of the entries that were named, the copy that takes the features in place of the inputs.
    pub copies: HashMap<usize, usize>,
}

/// What a value depends on.
#[derive(Clone, Copy, PartialEq)]
enum Dependence {
    /// Nothing that ever changes.
    Fixed,
    /// Only on the batch's size, for how often it repeats one fixed value along this axis.
    Repeated(usize),
    /// Each part along this axis follows from one example alone.
    PerExample(usize),
    Other,
}

/// Adds a [`FrozenPrefix`] to `program`, if it has one that is worth keeping.
///
/// `inputs` are the positions of the feeds that hold the examples. `entries` are those that get a copy,
/// of which the first is the one that trains.
pub fn split_frozen_prefix(
    program: &mut Program,
    inputs: &[usize],
    entries: &[usize],
) -> Result<Option<FrozenPrefix>> {
    let Some(cut) = Cut::find(program, inputs, entries) else { return Ok(None) };
    cut.add_entries(program, inputs, entries).map(Some)
}

/// The values whose first axis runs over `batch` examples, each part following from one example alone.
pub fn per_example_values(program: &Program, batch: Dim) -> Vec<ValueId> {
    let feeds = program.feeds.iter().filter(|feed| feed.ty.shape.first() == Some(&batch));
    let mut values: Vec<_> = feeds.map(|feed| feed.value).collect();
    let Some(dependences) = find_dependences(program, &values, batch) else { return Vec::new() };
    values.extend(program.graph.nodes().iter().flat_map(|node| &node.outputs));
    values.retain(|&value| dependences[value] == Dependence::PerExample(0));
    values
}

/// Where the prefix ends.
struct Cut {
    is_in_prefix: ValueTable<bool>,
    /// The values of the prefix that the rest reads.
    features: Vec<ValueId>,
}

impl Cut {
    fn find(program: &Program, inputs: &[usize], entries: &[usize]) -> Option<Self> {
        let step = *entries.first()?;
        let graph = &program.graph;
        let input_values: Vec<_> = inputs.iter().map(|&feed| program.feeds[feed].value).collect();
        let batch = *graph.ty(*input_values.first()?).shape.first()?;
        let has_frozen_state = program.state.iter().any(|slot| slot.is_frozen);
        let all_are_batched =
            input_values.iter().all(|&input| graph.ty(input).shape.first() == Some(&batch));
        if !has_frozen_state || !all_are_batched || graph.measures() {
            return None;
        }
        if !may_be_worth_keeping(program, &input_values, step) {
            return None;
        }

        let dependences = find_dependences(program, &input_values, batch)?;
        let mut is_in_prefix = ValueTable::new(graph, false);
        is_in_prefix.set_all(&input_values, true);
        for node in graph.nodes() {
            let is_per_example = matches!(dependences[node.outputs[0]], Dependence::PerExample(_));
            is_in_prefix.set_all(&node.outputs, is_per_example);
        }

        let mut features = Vec::new();
        for &entry in entries {
            features.extend(entry_results(&program.entries[entry]));
        }
        let is_needed = graph.needed(&features);
        for node in graph.nodes().iter().filter(|node| !is_in_prefix[node.outputs[0]]) {
            if node.outputs.iter().any(|output| is_needed[output.index()]) {
                features.extend(&node.inputs);
            }
        }
        features.retain(|&value| is_in_prefix[value]);

        let is_storable = |feature: ValueId| {
            let ty = graph.ty(feature);
            dependences[feature] == Dependence::PerExample(0)
                && ty.dtype.is_plain()
                && ty.shape[0] == batch
                && element_count(&ty.shape[1..]).known().is_some()
        };
        let mut cut = Self { is_in_prefix, features };
        cut.move_before_views(graph, &is_storable);

        let is_usable = cut.features.iter().all(|&feature| is_storable(feature))
            && cut.rest_knows_its_sizes(program, inputs, &is_needed, batch)
            && share_of_work(program, step, &|node| cut.is_in_prefix[node.outputs[0]])
                >= LEAST_SHARE;
        is_usable.then_some(cut)
    }

    /// Leaves the reshapes and transposes at the prefix's end to the rest. The backward pass reads the
    /// transpose of what the forward pass reads, and the two need only be stored once.
    fn move_before_views(&mut self, graph: &Graph, is_storable: &dyn Fn(ValueId) -> bool) {
        for feature in &mut self.features {
            let mut views = Vec::new();
            let mut source = *feature;
            while let Some(node) = graph.producer(source)
                && matches!(node.op, Op::Reshape(_) | Op::Permute(_))
            {
                views.push(source);
                source = node.inputs[0];
                if is_storable(source) {
                    *feature = source;
                    self.is_in_prefix.set_all(&views, false);
                }
            }
        }
        self.features.sort();
        self.features.dedup();
    }

    /// Whether the features and the other feeds give a value to every symbol that the rest mentions.
    fn rest_knows_its_sizes(
        &self,
        program: &Program,
        inputs: &[usize],
        is_needed: &[bool],
        batch: Dim,
    ) -> bool {
        let input_dims = inputs.iter().flat_map(|&feed| program.feeds[feed].ty.shape.clone());
        let mut lost = Dim::symbols_in(input_dims);
        lost.retain(|&symbol| symbol != batch);

        let mut dims = Vec::new();
        for node in program.graph.nodes() {
            let is_live = node.outputs.iter().any(|output| is_needed[output.index()]);
            if is_live && !self.is_in_prefix[node.outputs[0]] {
                dims.extend(node.dims());
            }
        }
        Dim::symbols_in(dims).iter().all(|symbol| !lost.contains(symbol))
    }

    fn add_entries(
        &self,
        program: &mut Program,
        inputs: &[usize],
        entries: &[usize],
    ) -> Result<FrozenPrefix> {
        let original = program.graph.clone();
        let builder = Builder::extending(std::mem::take(&mut program.graph));

        // Each value that follows from the features gets a copy that follows from the new feeds.
        let mut copies = ValueTable::new(&original, None);
        let mut feature_feeds = Vec::new();
        let mut names = Vec::new();
        for (position, &feature) in self.features.iter().enumerate() {
            let ty = original.ty(feature).clone();
            let value = builder.input(ty.clone()).id;
            let mut name = format!("frozen features {position}");
            while program.feeds.iter().any(|feed| feed.name == name) {
                name.push('_');
            }
            copies[feature] = Some(value);
            feature_feeds.push(program.feeds.len());
            names.push(name.clone());
            program.feeds.push(Port { name, ty, value });
        }
        for node in original.nodes() {
            let reads_a_copy = node.inputs.iter().any(|&input| copies[input].is_some());
            if reads_a_copy && !self.is_in_prefix[node.outputs[0]] {
                let operands = node.inputs.iter().map(|&input| copies[input].unwrap_or(input));
                let operands: Vec<_> = operands.map(|operand| builder.val(operand)).collect();
                builder.set_origin(node.origin.clone());
                for (&output, copy) in node.outputs.iter().zip(builder.copy(node, &operands)) {
                    copies[output] = Some(copy.id);
                }
            }
        }
        let outputs: Vec<_> = original.outputs.iter().map(|&output| builder.val(output)).collect();
        program.graph = builder.finish(&outputs)?;

        let mut entry_copies = HashMap::new();
        for &position in entries {
            let mut entry = program.entries[position].clone();
            entry.feeds.retain(|feed| !inputs.contains(feed));
            entry.feeds.extend(&feature_feeds);
            let updates = entry.updates.iter_mut().map(|update| &mut update.value);
            for result in entry.outputs.iter_mut().chain(updates) {
                *result = copies[*result].unwrap_or(*result);
            }
            entry_copies.insert(position, program.entries.len());
            program.entries.push(entry);
        }

        let entry = program.entries.len();
        let outputs = self.features.clone();
        program.entries.push(Entry { feeds: inputs.to_vec(), outputs, ..Entry::default() });
        Ok(FrozenPrefix { entry, features: names, copies: entry_copies })
    }
}

fn entry_results(entry: &Entry) -> Vec<ValueId> {
    let updates = entry.updates.iter().map(|update| update.value);
    entry.outputs.iter().copied().chain(updates).collect()
}

/// A quick test, which spares most programs the rest: whether enough of the step's work comes before
/// all state that changes.
fn may_be_worth_keeping(program: &Program, inputs: &[ValueId], step: usize) -> bool {
    let changing_slots = program.state.iter().filter(|slot| !slot.is_frozen);
    let changing: Vec<_> = changing_slots.map(|slot| slot.port.value).collect();
    let follows_changing = dependents(&program.graph, &changing);
    let follows_inputs = dependents(&program.graph, inputs);
    let comes_first =
        |node: &Node| follows_inputs[node.outputs[0]] && !follows_changing[node.outputs[0]];
    share_of_work(program, step, &comes_first) >= LEAST_SHARE
}

/// The share of the multiplications in the entry `step` that the nodes which are `chosen` do.
fn share_of_work(program: &Program, step: usize, chosen: &dyn Fn(&Node) -> bool) -> f64 {
    let graph = &program.graph;
    let is_needed = graph.needed(&entry_results(&program.entries[step]));
    let mut bindings = Bindings::assuming(SAMPLE_BATCH as i64);
    let mut count = |dims: &[Dim]| {
        let count = bindings.eval(element_count(dims)).ok().and_then(Dim::size);
        count.unwrap_or(0) as f64
    };

    let mut chosen_work = 0.0;
    let mut all_work = 0.0;
    for node in graph.nodes().iter().filter(|node| is_needed[node.outputs[0].index()]) {
        let operand_shape = |position: usize| &graph.ty(node.inputs[position]).shape[..];
        let result_shape = &graph.ty(node.outputs[0]).shape[..];
        let work = match &node.op {
            Op::MatMul(_)
            | Op::Composite(Composite::LiveMatMul | Composite::QuantizedMatMul(_)) => {
                count(operand_shape(0)) * count(&result_shape[result_shape.len() - 1..])
            }
            Op::Conv { .. } => count(result_shape) * count(&operand_shape(1)[1..]),
            Op::ConvInputGrad { .. } => count(operand_shape(0)) * count(&operand_shape(1)[1..]),
            Op::ConvWeightGrad { .. } => count(operand_shape(1)) * count(&result_shape[1..]),
            _ => 0.0,
        };
        all_work += work;
        if chosen(node) {
            chosen_work += work;
        }
    }
    chosen_work / all_work.max(1.0)
}

/// What each value of the program depends on, unless the graph has no valid sizes to examine it at.
fn find_dependences(
    program: &Program,
    inputs: &[ValueId],
    batch: Dim,
) -> Option<ValueTable<Dependence>> {
    let graph = &program.graph;
    if !batch.is_symbol() && batch.size().is_none() {
        return None;
    }
    let batch_size = batch.size().unwrap_or(SAMPLE_BATCH);
    // Open sizes, such as a picture's, must be large enough for every window in the model.
    let mut bindings = Bindings::assuming(256);
    if batch.is_symbol() {
        bindings.bind(batch, batch_size as i64);
    }
    let sized = graph.bound(&mut bindings).ok()?;

    let mut dependences = ValueTable::new(graph, Dependence::Other);
    dependences.set_all(inputs, Dependence::PerExample(0));
    for slot in program.state.iter().filter(|slot| slot.is_frozen) {
        dependences[slot.port.value] = Dependence::Fixed;
    }

    for (node, sized_node) in graph.nodes().iter().zip(sized.nodes()) {
        let operands: Vec<_> = node.inputs.iter().map(|&input| dependences[input]).collect();
        let mentions_batch = Dim::symbols_in(node.dims()).contains(&batch);
        let may_vary = matches!(node.op, Op::IsTraining | Op::Host(_)) || !node.regions.is_empty();
        if may_vary || operands.contains(&Dependence::Other) {
            continue;
        }

        if operands.iter().all(|&operand| operand == Dependence::Fixed) {
            let repeated_axis = repeated_axis(graph, node, batch);
            let dependence = match repeated_axis {
                Some(axis) => Dependence::Repeated(axis),
                None if mentions_batch => Dependence::Other,
                None => Dependence::Fixed,
            };
            dependences.set_all(&node.outputs, dependence);
            continue;
        }
        // Elsewhere than in a shape, the batch's size would change the values.
        if mentions_batch && !matches!(node.op, Op::Reshape(_) | Op::Broadcast(_)) {
            continue;
        }
        let Some(axes) = result_axes(&sized, sized_node, &operands, batch_size) else { continue };
        let reads_examples =
            operands.iter().any(|operand| matches!(operand, Dependence::PerExample(_)));
        for (&output, axis) in node.outputs.iter().zip(axes) {
            dependences[output] = if reads_examples {
                Dependence::PerExample(axis)
            } else {
                Dependence::Repeated(axis)
            };
        }
    }
    Some(dependences)
}

/// The axis along which `node` repeats its operand once for each example, if it is such a broadcast.
fn repeated_axis(graph: &Graph, node: &Node, batch: Dim) -> Option<usize> {
    let Op::Broadcast(shape) = &node.op else { return None };
    let source = &graph.ty(node.inputs[0]).shape;
    let axis = shape.iter().position(|&len| len == batch)?;
    let source_len = (axis + source.len()).checked_sub(shape.len()).map(|from| source[from]);
    let is_only_one = !Dim::symbols_in(shape[axis + 1..].iter().copied()).contains(&batch);
    (source_len.is_none_or(|len| len == Dim::ONE) && is_only_one).then_some(axis)
}

/// For each output of `node`, the axis that runs over the examples, if the node keeps them apart.
fn result_axes(
    sized: &Graph,
    node: &Node,
    operands: &[Dependence],
    batch_size: usize,
) -> Option<Vec<usize>> {
    let axis_of = |operand: &Dependence| match *operand {
        Dependence::Repeated(axis) | Dependence::PerExample(axis) => Some(axis),
        _ => None,
    };
    let axes: Vec<_> = operands.iter().map(axis_of).collect();
    let position = axes.iter().position(Option::is_some)?;
    let rule = rules::find(sized, node, position, axes[position]?, batch_size)?;

    // A fixed operand that the rule would split gives each place in the batch its own values.
    if rule.inputs != axes {
        return None;
    }
    let along = |partition| match partition {
        Partition::Along(axis) => Some(axis),
        Partition::Summed => None,
    };
    rule.outputs.into_iter().map(along).collect()
}

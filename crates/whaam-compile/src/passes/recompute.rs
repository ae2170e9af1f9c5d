//! Drops activations after the forward pass, and computes them again when a gradient needs them.

use std::collections::{BTreeSet, HashMap};

use whaam_ir::{Builder, Composite, Graph, Node, Op, Origin, Phase, Result, Val, ValueId};

use crate::sizes::{Sizes, dependents};

/// The most blocks that a forward pass is cut into.
const MOST_BLOCKS: u64 = 48;

/// The forward nodes whose results depend on both the feeds and the state.
struct Activations<'g> {
    graph: &'g Graph,
    sizes: Sizes,
    nodes: Vec<&'g Node>,
    /// Whether a value is a result of one of `nodes`.
    contains: Vec<bool>,
    /// Whether a value's memory is read after the forward pass.
    saved: Vec<bool>,
    /// For each value, the position in `nodes` of the last that reads its memory.
    last_read: Vec<usize>,
}

impl<'g> Activations<'g> {
    fn of(graph: &'g Graph, feed_count: usize) -> Self {
        let (feeds, state) = graph.inputs.split_at(feed_count);
        let (sizes, on_feeds, on_state) =
            (Sizes::of(graph), dependents(graph, feeds), dependents(graph, state));
        let is_activation = |node: &&Node| {
            let output = node.outputs[0].index();
            node.origin.phase == Phase::Forward
                && on_feeds[output]
                && on_state[output]
                && !node.op.is_check()
                && node.op.measures().is_empty()
        };
        let nodes: Vec<_> = graph.nodes().iter().filter(is_activation).collect();
        let (mut contains, mut last_read) =
            (vec![false; graph.value_count()], vec![0; graph.value_count()]);
        let mut saved = contains.clone();
        for (position, node) in nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| contains[output.index()] = true);
            node.inputs.iter().for_each(|&input| last_read[sizes.owner(input).index()] = position);
        }
        for node in graph.nodes().iter().filter(|node| node.origin.phase != Phase::Forward) {
            node.inputs.iter().for_each(|&input| saved[sizes.owner(input).index()] = true);
        }
        Self { graph, sizes, nodes, contains, saved, last_read }
    }

    fn owned_outputs(&self, node: &'g Node) -> impl Iterator<Item = ValueId> {
        node.outputs.iter().copied().filter(|&output| self.sizes.owner(output) == output)
    }

    /// After each node: the bytes saved so far, and the bytes that later forward nodes still read.
    fn profile(&self) -> Vec<(u64, u64)> {
        // Logits are left out. No cut helps with them, and beside them every block would look small.
        let is_loss = |node: &&&Node| node.op == Op::Composite(Composite::CrossEntropy);
        let logits: Vec<_> = self
            .nodes
            .iter()
            .filter(is_loss)
            .map(|loss| self.sizes.owner(loss.inputs[0]))
            .collect();
        let (mut saved, mut live, mut dying) = (0_u64, 0_u64, vec![0_u64; self.nodes.len()]);
        let after = |(position, node): (usize, &&'g Node)| {
            for output in self.owned_outputs(node) {
                // Capped, so that sums of absurd sizes cannot overflow.
                let bytes = self.sizes.bytes(output).min(1 << 40);
                saved +=
                    if self.saved[output.index()] && !logits.contains(&output) { bytes } else { 0 };
                live += bytes;
                dying[self.last_read[output.index()].max(position)] += bytes;
            }
            live -= dying[position];
            (saved, live)
        };
        self.nodes.iter().enumerate().map(after).collect()
    }

    /// The last node of each block but the last. Blocks save about equally much and end where
    /// little is live. Their number minimises the block inputs plus the largest block.
    fn cuts(&self) -> Vec<usize> {
        let profile = self.profile();
        let total = profile.last().map_or(0, |last| last.0);
        let cut_into = |blocks: u64| {
            let narrowest = |block: u64| {
                let edge = |halves: u64| {
                    profile.partition_point(|at| at.0 < total / (2 * blocks) * halves)
                };
                let ideal = total / blocks * block;
                (edge(2 * block - 1)..edge(2 * block + 1))
                    .min_by_key(|&at| (profile[at].1, profile[at].0.abs_diff(ideal)))
            };
            (1..blocks).filter_map(narrowest).collect::<Vec<_>>()
        };
        let peak = |cuts: &Vec<usize>| {
            let edges: Vec<_> = [0]
                .into_iter()
                .chain(cuts.iter().map(|&cut| profile[cut].0))
                .chain([total])
                .collect();
            let largest = edges.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
            // A block's gradients take about as much again as what it saved.
            2 * largest + cuts.iter().map(|&cut| profile[cut].1).sum::<u64>()
        };
        (1..=MOST_BLOCKS).map(cut_into).min_by_key(peak).unwrap_or_default()
    }

    /// Which values the backward pass computes again: all inside the blocks that end at `cuts`, and
    /// after those, the results of cheap ops on values that are at hand.
    fn dropped(&self, cuts: &[usize], is_cheap: fn(&Op) -> bool) -> Vec<bool> {
        let mut dropped = vec![false; self.graph.value_count()];
        for (position, node) in self.nodes.iter().enumerate() {
            let is_at_hand = |input: &ValueId| {
                let owner = self.sizes.owner(*input).index();
                !self.contains[owner] || self.saved[owner] || dropped[owner]
            };
            let block_end = cuts.get(cuts.partition_point(|&cut| cut < position));
            let asked = node.origin.hints().and_then(|hints| hints.recomputes);
            let is_dropped = match block_end {
                _ if node.op.is_view() => dropped[node.inputs[0].index()],
                _ if asked.is_some() => asked == Some(true),
                Some(&end) => {
                    self.owned_outputs(node).all(|output| self.last_read[output.index()] <= end)
                }
                None => is_cheap(&node.op) && node.inputs.iter().all(is_at_hand),
            };
            node.outputs.iter().for_each(|output| dropped[output.index()] = is_dropped);
        }
        dropped
    }
}

fn is_norm(op: &Op) -> bool {
    matches!(op, Op::Composite(Composite::LayerNorm { .. }))
}

/// Whether the op costs about one pass over memory.
fn is_cheap(op: &Op) -> bool {
    op.is_elementwise()
        || is_norm(op)
        || matches!(op, Op::Composite(Composite::Softmax | Composite::GuardedSoftmax))
}

/// A norm's gradient keeps its input anyway. Keeping its result too would take a tenth of a
/// transformer's workspace to save a few thousandths of its time.
pub(crate) fn recompute_norms(graph: &Graph, feed_count: usize) -> Result<Graph> {
    repeat(graph, &Activations::of(graph, feed_count).dropped(&[], is_norm))
}

/// Recomputes this many eighths of the blocks, and cheap results in the others.
pub(crate) fn recompute_blocks(graph: &Graph, eighths: usize, feed_count: usize) -> Result<Graph> {
    let activations = Activations::of(graph, feed_count);
    let cuts = activations.cuts();
    repeat(graph, &activations.dropped(&cuts[..(cuts.len() * eighths).div_ceil(8)], is_cheap))
}

fn repeat(graph: &Graph, dropped: &[bool]) -> Result<Graph> {
    let b = Builder::default();
    let (mut first, mut again) =
        (HashMap::<ValueId, Val<'_>>::new(), HashMap::<ValueId, Val<'_>>::new());
    let outputs = b.replay(graph, &b.inputs_like(graph), |node, inputs| {
        first.extend(node.inputs.iter().copied().zip(inputs.iter().copied()));
        if node.origin.phase == Phase::Forward {
            return Ok(b.copy(node, inputs));
        }
        // The nodes behind the dropped operands go right before their first reader, in their order.
        let (mut missing, mut unvisited) = (BTreeSet::new(), node.inputs.clone());
        while let Some(value) = unvisited.pop() {
            let producer = graph
                .producer_index(value)
                .filter(|_| dropped[value.index()] && !again.contains_key(&value));
            if let Some(producer) = producer.filter(|&producer| missing.insert(producer)) {
                unvisited.extend(&graph.nodes()[producer].inputs);
            }
        }
        let latest = |again: &HashMap<_, _>, values: &[ValueId]| {
            values
                .iter()
                .map(|value| *again.get(value).unwrap_or_else(|| &first[value]))
                .collect::<Vec<_>>()
        };
        for repeated in missing.into_iter().map(|index| &graph.nodes()[index]) {
            b.set_origin(Origin { phase: Phase::Recompute, ..repeated.origin.clone() });
            let outputs = b.copy(repeated, &latest(&again, &repeated.inputs));
            again.extend(repeated.outputs.iter().copied().zip(outputs));
        }
        b.set_origin(node.origin.clone());
        Ok(b.copy(node, &latest(&again, &node.inputs)))
    })?;
    b.finish(&outputs)
}

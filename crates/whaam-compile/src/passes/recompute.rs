//! Recomputation, also called gradient checkpointing: drops activations after the forward pass, and
//! computes them again when a gradient needs them.
//!
//! It has two steps. The first chooses the values to drop. The second copies the nodes that make
//! them to just before their first reader in the backward pass, so that the originals die early.
//!
//! To choose, the forward pass is cut into blocks where little is live, as between a transformer's
//! layers. A recomputed block keeps only the values that cross its ends.

use std::collections::{BTreeSet, HashMap};

use whaam_ir::{Binary, Builder, Composite, Graph, Node, Op, Origin, Phase, Result, Val, ValueId};

use crate::analysis::{MemoryEstimate, ValueTable, dependents};

/// The most blocks that a forward pass is cut into.
const MOST_BLOCKS: u64 = 48;

/// A value counts as at most this large, so that sums of absurd sizes cannot overflow.
const LARGEST_COUNTED_BYTES: u64 = 1 << 40;

/// The pass `recompute-norms`, which recomputes only the results of layer norms and of gates.
///
/// A norm's gradient keeps its input anyway. Keeping its result too would take a tenth of a
/// transformer's workspace to save a few thousandths of its time. A gate is `silu(a) * b`, as in
/// Llama. Its gradient keeps `a` and `b`, and its two results would take another third.
pub(super) fn recompute_norms(graph: &Graph, feed_count: usize) -> Result<Graph> {
    let mut is_gate = ValueTable::new(graph, false);
    for node in graph.nodes().iter().filter(|node| node.op == Op::Binary(Binary::Mul)) {
        let made_by = |input: ValueId| graph.producer(input).map(|producer| &producer.op);
        let is_activated = |&input: &ValueId| matches!(made_by(input), Some(Op::Composite(Composite::Activation(function))) if !function.saves_output());
        let is_scaling =
            node.inputs.iter().any(|&input| matches!(made_by(input), Some(Op::Broadcast(_))));
        if let Some(activated) = node.inputs.iter().copied().find(is_activated)
            && node.origin.phase == Phase::Forward
            && !is_scaling
        {
            is_gate.set_all(&[activated, node.outputs[0]], true);
        }
    }
    let is_cheap = |node: &Node| is_norm(&node.op) || is_gate[node.outputs[0]];
    let dropped = ForwardPass::of(graph, feed_count).values_to_drop(&[], &is_cheap);
    insert_recomputation(graph, &dropped)
}

/// Recomputes this many eighths of the blocks, and cheap results in the others.
///
/// The first blocks are chosen, because their activations would be kept the longest.
pub(super) fn recompute_blocks(graph: &Graph, eighths: usize, feed_count: usize) -> Result<Graph> {
    let forward = ForwardPass::of(graph, feed_count);
    let block_ends = best_block_ends(&forward.memory_profile());
    let recomputed = (block_ends.len() * eighths).div_ceil(8);
    let dropped = forward.values_to_drop(&block_ends[..recomputed], &is_one_pass_over_memory);
    insert_recomputation(graph, &dropped)
}

fn is_norm(op: &Op) -> bool {
    matches!(op, Op::Composite(Composite::LayerNorm { .. }))
}

fn is_one_pass_over_memory(node: &Node) -> bool {
    let op = &node.op;
    op.is_elementwise()
        || is_norm(op)
        || matches!(op, Op::Composite(Composite::Softmax | Composite::GuardedSoftmax))
}

/// The nodes that compute activations: forward values that depend on both the feeds and the state.
/// Other forward values, such as masks and transposed weights, are always kept.
struct ForwardPass<'g> {
    graph: &'g Graph,
    memory: MemoryEstimate,
    nodes: Vec<&'g Node>,
    /// Whether a value is a result of one of `nodes`.
    is_activation: ValueTable<bool>,
    /// Whether a value's memory is read after the forward pass.
    is_saved: ValueTable<bool>,
    /// For each value, the position in `nodes` of the last that reads its memory.
    last_read: ValueTable<usize>,
}

/// The memory after one node of the forward pass.
struct MemoryPoint {
    /// The bytes that have been saved for the backward pass so far.
    saved: u64,
    /// The bytes that later forward nodes still read. A block that ended here would keep these.
    live: u64,
}

impl<'g> ForwardPass<'g> {
    fn of(graph: &'g Graph, feed_count: usize) -> Self {
        let (feeds, state) = graph.inputs.split_at(feed_count);
        let depends_on_feeds = dependents(graph, feeds);
        let depends_on_state = dependents(graph, state);
        let memory = MemoryEstimate::of(graph);

        let mut nodes = Vec::new();
        let mut is_activation = ValueTable::new(graph, false);
        let mut is_saved = ValueTable::new(graph, false);
        let mut last_read = ValueTable::new(graph, 0);
        for node in graph.nodes() {
            if node.origin.phase != Phase::Forward {
                for &input in &node.inputs {
                    is_saved[memory.owner(input)] = true;
                }
                continue;
            }

            // A repeated check would move the commit point into the backward pass, and a symbol
            // can be measured only once. A host op may wait for other ranks, which need not repeat it.
            let can_repeat = !node.op.is_check()
                && node.op.measures().is_empty()
                && !matches!(node.op, Op::Host(_));
            let result = node.outputs[0];
            if can_repeat && depends_on_feeds[result] && depends_on_state[result] {
                is_activation.set_all(&node.outputs, true);
                for &input in &node.inputs {
                    last_read[memory.owner(input)] = nodes.len();
                }
                nodes.push(node);
            }
        }
        Self { graph, memory, nodes, is_activation, is_saved, last_read }
    }

    /// The outputs of `node` that are not views.
    fn stored_outputs(&self, node: &'g Node) -> impl Iterator<Item = ValueId> {
        node.outputs.iter().copied().filter(|&output| self.memory.owner(output) == output)
    }

    /// The memory after each of `nodes`.
    fn memory_profile(&self) -> Vec<MemoryPoint> {
        // Logits do not count as saved. No cut helps with them, and beside them every block would
        // look small.
        let losses =
            self.nodes.iter().filter(|node| node.op == Op::Composite(Composite::CrossEntropy));
        let logits: Vec<_> = losses.map(|loss| self.memory.owner(loss.inputs[0])).collect();

        let mut profile = Vec::new();
        let mut saved = 0;
        let mut live = 0;
        let mut freed_at = vec![0; self.nodes.len()];
        for (position, node) in self.nodes.iter().enumerate() {
            for output in self.stored_outputs(node) {
                let bytes = self.memory.bytes(output).min(LARGEST_COUNTED_BYTES);
                if self.is_saved[output] && !logits.contains(&output) {
                    saved += bytes;
                }
                live += bytes;
                freed_at[self.last_read[output].max(position)] += bytes;
            }
            live -= freed_at[position];
            profile.push(MemoryPoint { saved, live });
        }
        profile
    }

    /// Which values the backward pass computes again: all inside the blocks that end at
    /// `block_ends`, and after those, the results of cheap ops on values that are at hand anyway.
    fn values_to_drop(
        &self,
        block_ends: &[usize],
        is_cheap: &dyn Fn(&Node) -> bool,
    ) -> ValueTable<bool> {
        let mut dropped = ValueTable::new(self.graph, false);
        for (position, node) in self.nodes.iter().enumerate() {
            let is_at_hand = |&input: &ValueId| {
                let owner = self.memory.owner(input);
                !self.is_activation[owner] || self.is_saved[owner] || dropped[owner]
            };
            let block = block_ends.partition_point(|&end| end < position);

            let is_dropped = if node.op.is_view() {
                // A view that was kept would keep its source alive.
                dropped[node.inputs[0]]
            } else if let Some(asked) = node.origin.hints().and_then(|hints| hints.recomputes) {
                asked
            } else if let Some(&end) = block_ends.get(block) {
                // What a later block reads is that block's checkpoint.
                self.stored_outputs(node).all(|output| self.last_read[output] <= end)
            } else {
                is_cheap(node) && node.inputs.iter().all(is_at_hand)
            };
            dropped.set_all(&node.outputs, is_dropped);
        }
        dropped
    }
}

/// The position of the last node of each block, for the number of blocks with the lowest peak.
///
/// The final block has no end here. It is never recomputed, since its gradients follow at once.
fn best_block_ends(profile: &[MemoryPoint]) -> Vec<usize> {
    let candidates = (1..=MOST_BLOCKS).map(|block_count| block_ends(profile, block_count));
    candidates.min_by_key(|ends| estimated_peak(profile, ends)).unwrap_or_default()
}

fn total_saved(profile: &[MemoryPoint]) -> u64 {
    profile.last().map_or(0, |last| last.saved)
}

/// Ends for `block_count` blocks that save about equally much. Each lies where least is live,
/// within half a block of its ideal place.
fn block_ends(profile: &[MemoryPoint], block_count: u64) -> Vec<usize> {
    let total = total_saved(profile);
    let half_block = total / (2 * block_count);
    let first_to_save = |bytes: u64| profile.partition_point(|point| point.saved < bytes);

    let mut ends = Vec::new();
    for block in 1..block_count {
        let ideal = total / block_count * block;
        let from = first_to_save(half_block * (2 * block - 1));
        let to = first_to_save(half_block * (2 * block + 1));
        let narrowest = (from..to).min_by_key(|&position| {
            let point = &profile[position];
            (point.live, point.saved.abs_diff(ideal))
        });
        ends.extend(narrowest);
    }
    ends
}

/// The memory that the backward pass needs: all checkpoints, and one block at a time.
fn estimated_peak(profile: &[MemoryPoint], block_ends: &[usize]) -> u64 {
    let mut checkpoints = 0;
    let mut largest_block = 0;
    let mut saved_before = 0;
    for &end in block_ends {
        checkpoints += profile[end].live;
        largest_block = largest_block.max(profile[end].saved - saved_before);
        saved_before = profile[end].saved;
    }
    largest_block = largest_block.max(total_saved(profile) - saved_before);

    // A block's gradients take about as much again as what it saved.
    2 * largest_block + checkpoints
}

/// What each value of the old graph has become in the new one.
#[derive(Default)]
struct Versions<'b> {
    original: HashMap<ValueId, Val<'b>>,
    recomputed: HashMap<ValueId, Val<'b>>,
}

impl<'b> Versions<'b> {
    /// The recomputed version of each of `values`, or the original where there is none.
    fn latest(&self, values: &[ValueId]) -> Vec<Val<'b>> {
        let latest = |value| *self.recomputed.get(value).unwrap_or_else(|| &self.original[value]);
        values.iter().map(latest).collect()
    }
}

/// Makes every node after the forward pass read new copies of the `dropped` values.
fn insert_recomputation(graph: &Graph, dropped: &ValueTable<bool>) -> Result<Graph> {
    let builder = Builder::default();
    let mut versions = Versions::default();

    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        versions.original.extend(node.inputs.iter().copied().zip(inputs.iter().copied()));
        if node.origin.phase == Phase::Forward {
            return Ok(builder.copy(node, inputs));
        }

        for index in nodes_to_repeat(graph, node, dropped, &versions) {
            let repeated = &graph.nodes()[index];
            builder.set_origin(Origin { phase: Phase::Recompute, ..repeated.origin.clone() });
            let outputs = builder.copy(repeated, &versions.latest(&repeated.inputs));
            versions.recomputed.extend(repeated.outputs.iter().copied().zip(outputs));
        }
        builder.set_origin(node.origin.clone());
        Ok(builder.copy(node, &versions.latest(&node.inputs)))
    })?;
    builder.finish(&outputs)
}

/// The forward nodes that must run again before `reader` and have not yet, in their order.
fn nodes_to_repeat(
    graph: &Graph,
    reader: &Node,
    dropped: &ValueTable<bool>,
    versions: &Versions<'_>,
) -> BTreeSet<usize> {
    let mut nodes = BTreeSet::new();
    let mut needed = reader.inputs.clone();
    while let Some(value) = needed.pop() {
        let is_missing = dropped[value] && !versions.recomputed.contains_key(&value);
        if is_missing
            && let Some(producer) = graph.producer_index(value)
            && nodes.insert(producer)
        {
            needed.extend(&graph.nodes()[producer].inputs);
        }
    }
    nodes
}

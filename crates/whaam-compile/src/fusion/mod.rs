//! Elementwise fusion: groups nodes into one kernel, so that the values between them never reach
//! memory.
//!
//! `Relu(x * scale + bias)` becomes one `Fused` node, whose region holds the three ops. A group may
//! also sum or take the maximum of short rows and broadcast the result back, so that a norm which no
//! pattern recognised is still one pass.
//!
//! Groups grow backwards from their last node, the root. A node joins a group when all that reads
//! it is in that group. So a group has one result, computes nothing twice, and cannot be part of a
//! cycle. Where the device can write several results, a node may also join the first group that reads
//! it, as long as all other readers come after that group.
//!
//! Fusing a group into the matmul before it needs strides, and is left to the back end.

mod merge;

use std::collections::HashMap;

use whaam_ir::{Builder, DType, Dim, Graph, Node, Op, Reduction, Result, Val, ValueId};

pub use self::merge::MAX_WIDTH_BESIDE_SUMS;
pub(crate) use self::merge::merge_groups;
use crate::KernelSet;
use crate::analysis::ValueTable;

/// The most nodes in one group.
pub const MAX_FUSED_NODES: usize = 32;
/// The most inputs of one group.
pub const MAX_FUSED_INPUTS: usize = 16;
/// The most results of one group.
const MAX_FUSED_OUTPUTS: usize = 4;
/// The longest rows that a group reduces, unless the device says otherwise.
pub const MAX_FUSED_WIDTH: usize = 1024;

/// Replaces each group of two or more nodes by one `Fused` node.
pub(crate) fn fuse_elementwise(graph: &Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    let groups = find_groups(graph, kernels);
    let builder = Builder::default();
    let mut new_values = HashMap::<ValueId, Val<'_>>::new();
    // The further results of groups, whose members have been copied already.
    let mut replaced = HashMap::<ValueId, Val<'_>>::new();

    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        let mut inputs = inputs.to_vec();
        for (old, new) in node.inputs.iter().zip(&mut inputs) {
            *new = replaced.get(old).copied().unwrap_or(*new);
            // By the time of a root, its members have recorded all of the group's inputs here.
            new_values.insert(*old, *new);
        }

        let index = graph.producer_index(node.outputs[0]);
        let Some(group) = index.and_then(|root| groups.get(&root)) else {
            // The other members are copied too, and later removed as dead code.
            return Ok(builder.copy(node, &inputs));
        };
        let members: Vec<_> = group.members.iter().rev().copied().collect();
        let results = [&node.outputs[..], &group.further_outputs].concat();
        let body = graph.extract(&group.inputs, &members, &results);
        let group_inputs: Vec<_> = group
            .inputs
            .iter()
            .map(|input| *replaced.get(input).unwrap_or(&new_values[input]))
            .collect();
        let outputs = builder.node(Op::Fused, &group_inputs, vec![body.into()]);
        replaced.extend(results.into_iter().zip(outputs.iter().copied()).skip(1));
        Ok(outputs)
    })?;

    let pairs = graph.outputs.iter().zip(outputs);
    let outputs: Vec<_> = pairs.map(|(old, new)| *replaced.get(old).unwrap_or(&new)).collect();
    builder.finish(&outputs)
}

/// For each value, whether fusion would keep it from ever reaching memory.
pub(crate) fn values_inside_groups(graph: &Graph, kernels: &dyn KernelSet) -> ValueTable<bool> {
    let mut is_inside = ValueTable::new(graph, false);
    for group in find_groups(graph, kernels).values() {
        for &member in &group.members[1..] {
            is_inside.set_all(&graph.nodes()[member].outputs, true);
        }
        is_inside.set_all(&group.further_outputs, false);
    }
    is_inside
}

#[derive(Default)]
struct Group {
    /// The indices of its nodes, from the root to the first.
    members: Vec<usize>,
    /// The values from outside that the members read.
    inputs: Vec<ValueId>,
    /// The values that it stores beside the root's.
    further_outputs: Vec<ValueId>,
    /// The length of the rows that it reduces, if it does. A kernel handles only one.
    row_width: Option<usize>,
}

impl Group {
    /// Adds the node at `index` unless that would exceed a limit, and says whether it did.
    fn try_add(&mut self, graph: &Graph, index: usize) -> bool {
        let node = &graph.nodes()[index];
        let mut inputs: Vec<_> = self.inputs.iter().chain(&node.inputs).copied().collect();
        inputs.retain(|input| !node.outputs.contains(input));
        inputs.sort();
        inputs.dedup();

        let width = row_width(graph, node);
        let widths_differ = width.is_some() && self.row_width.is_some() && width != self.row_width;
        let is_full = self.members.len() >= MAX_FUSED_NODES || inputs.len() > MAX_FUSED_INPUTS;
        if widths_differ || is_full || (width.is_some() && !self.further_outputs.is_empty()) {
            return false;
        }

        self.members.push(index);
        self.inputs = inputs;
        self.row_width = self.row_width.or(width);
        true
    }

    /// Like [`try_add`](Self::try_add), for an elementwise node whose result is also stored.
    fn try_add_with_output(&mut self, graph: &Graph, index: usize) -> bool {
        let node = &graph.nodes()[index];
        let root = &graph.nodes()[self.members[0]];
        // Across phases, the node would wait for a much later one, and keep its operands alive.
        let fits = node.op.is_elementwise()
            && node.origin.phase == root.origin.phase
            && self.row_width.is_none()
            && self.further_outputs.len() + 1 < MAX_FUSED_OUTPUTS;
        if fits && self.try_add(graph, index) {
            self.further_outputs.push(node.outputs[0]);
            return true;
        }
        false
    }
}

/// Who reads a value, among the nodes that the backward walk has passed.
#[derive(Clone, Copy)]
struct Readers {
    /// When the first reader runs: a member of a group runs with its root.
    first: usize,
    /// Whether there is more than one group, or something outside any group.
    are_mixed: bool,
}

/// The groups of more than one node, by the index of their root.
fn find_groups(graph: &Graph, kernels: &dyn KernelSet) -> HashMap<usize, Group> {
    let is_row_op = find_row_ops(graph, kernels.widest_fused_row());
    let mut groups = HashMap::new();
    let mut readers = ValueTable::new(graph, None);
    readers.set_all(&graph.outputs, Some(Readers { first: usize::MAX, are_mixed: true }));

    for (index, node) in graph.nodes().iter().enumerate().rev() {
        let mut root = None;
        if (node.op.is_elementwise() || is_row_op[index]) && kernels.has_kernel(graph, node) {
            root =
                join_or_start_group(&mut groups, graph, kernels, index, readers[node.outputs[0]]);
        }

        let runs_at = root.unwrap_or(index);
        for &input in &node.inputs {
            let later = readers[input].unwrap_or(Readers { first: runs_at, are_mixed: false });
            let are_mixed = later.are_mixed || root != Some(later.first);
            readers[input] = Some(Readers { first: later.first.min(runs_at), are_mixed });
        }
    }

    groups.retain(|_, group| group.members.len() > 1);
    groups
}

/// Puts the node at `index` into the group of its `readers`, or else into a new one. Returns that
/// group's root.
fn join_or_start_group(
    groups: &mut HashMap<usize, Group>,
    graph: &Graph,
    kernels: &dyn KernelSet,
    index: usize,
    readers: Option<Readers>,
) -> Option<usize> {
    if let Some(Readers { first, are_mixed }) = readers
        && let Some(group) = groups.get_mut(&first)
    {
        let has_joined = if are_mixed {
            kernels.generates_kernels() && group.try_add_with_output(graph, index)
        } else {
            group.try_add(graph, index)
        };
        if has_joined {
            return Some(first);
        }
    }

    // A broadcast is free as a view. As a root it would be written out in full.
    let is_view = graph.nodes()[index].op.is_view();
    if !is_view && groups.entry(index).or_default().try_add(graph, index) {
        return Some(index);
    }
    None
}

/// For each node, whether it reduces rows, or broadcasts what follows from such a reduction back
/// over the rows. Any other broadcast stays outside, where it is a view.
fn find_row_ops(graph: &Graph, widest: usize) -> Vec<bool> {
    let mut is_row_op = Vec::new();
    // Whether a value is a row reduction, or an elementwise function of one.
    let mut is_reduced = ValueTable::new(graph, false);
    for node in graph.nodes() {
        let reads_reduced = is_reduced.any(&node.inputs);
        let has_rows = row_width(graph, node).is_some_and(|width| width <= widest);
        let reduces = has_rows && !matches!(node.op, Op::Broadcast(_));

        is_reduced[node.outputs[0]] = reduces || (reads_reduced && node.op.is_elementwise());
        is_row_op.push(reduces || (has_rows && reads_reduced));
    }
    is_row_op
}

/// The width of the rows that `node` reduces to one element each, or fills from one element each,
/// if a group can do that.
fn row_width(graph: &Graph, node: &Node) -> Option<usize> {
    let input = graph.ty(*node.inputs.first()?);
    let output = graph.ty(node.outputs[0]);
    let (wide, narrow) = match node.op {
        Op::Reduce(Reduction::Sum | Reduction::Max, _) | Op::SumTo(_) => (input, output),
        Op::Broadcast(_) => (output, input),
        _ => return None,
    };

    let (width, leading_axes) = wide.shape.split_last()?;
    if wide.dtype != DType::F32 || narrow.shape != [leading_axes, &[Dim::ONE]].concat() {
        return None;
    }
    width.size().filter(|&width| width >= 2)
}

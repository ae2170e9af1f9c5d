//! Elementwise fusion: groups nodes into one kernel, so that the values between them never reach
//! memory.
//!
//! `Relu(x * scale + bias)` becomes one `Fused` node, whose region holds the three ops. A group may
//! also sum or take the maximum of short rows and broadcast the result back, so that a norm which no
//! pattern recognised is still one pass.
//!
//! Groups grow backwards from their last node, the root. A node joins a group when all that reads
//! it is in that group. So a group has one result, computes nothing twice, and cannot be part of a
//! cycle.
//!
//! Fusing a group into the matmul before it needs strides, and is left to the back end.

use std::collections::HashMap;

use whaam_ir::{Builder, DType, Dim, Graph, Node, Op, Reduction, Result, Val, ValueId};

use crate::KernelSet;
use crate::analysis::ValueTable;

/// The most nodes in one group.
pub const MAX_FUSED_NODES: usize = 32;
/// The most inputs of one group.
pub const MAX_FUSED_INPUTS: usize = 16;
/// The longest rows that a group reduces.
pub const MAX_FUSED_WIDTH: usize = 1024;

/// Replaces each group of two or more nodes by one `Fused` node.
pub(crate) fn fuse_elementwise(graph: &Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    let groups = find_groups(graph, kernels);
    let builder = Builder::default();
    let mut new_values = HashMap::<ValueId, Val<'_>>::new();

    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        // By the time of a root, its members have recorded all of the group's inputs here.
        new_values.extend(node.inputs.iter().copied().zip(inputs.iter().copied()));

        let index = graph.producer_index(node.outputs[0]);
        let Some(group) = index.and_then(|root| groups.get(&root)) else {
            // The other members are copied too, and later removed as dead code.
            return Ok(builder.copy(node, inputs));
        };
        let members: Vec<_> = group.members.iter().rev().copied().collect();
        let body = graph.extract(&group.inputs, &members, &node.outputs);
        let group_inputs: Vec<_> = group.inputs.iter().map(|input| new_values[input]).collect();
        Ok(builder.node(Op::Fused, &group_inputs, vec![body.into()]))
    })?;
    builder.finish(&outputs)
}

/// For each value, whether fusion would keep it from ever reaching memory.
pub(crate) fn values_inside_groups(graph: &Graph, kernels: &dyn KernelSet) -> ValueTable<bool> {
    let mut is_inside = ValueTable::new(graph, false);
    for group in find_groups(graph, kernels).values() {
        for &member in &group.members[1..] {
            is_inside.set_all(&graph.nodes()[member].outputs, true);
        }
    }
    is_inside
}

#[derive(Default)]
struct Group {
    /// The indices of its nodes, from the root to the first.
    members: Vec<usize>,
    /// The values from outside that the members read.
    inputs: Vec<ValueId>,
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
        if widths_differ || self.members.len() >= MAX_FUSED_NODES || inputs.len() > MAX_FUSED_INPUTS
        {
            return false;
        }

        self.members.push(index);
        self.inputs = inputs;
        self.row_width = self.row_width.or(width);
        true
    }
}

/// Who reads a value, among the nodes that the backward walk has passed.
#[derive(Clone, Copy, PartialEq)]
enum Readers {
    Nobody,
    /// Only members of the group with this root.
    Group(usize),
    /// Several groups, or something outside any group. The value must be stored.
    Mixed,
}

/// The groups of more than one node, by the index of their root.
fn find_groups(graph: &Graph, kernels: &dyn KernelSet) -> HashMap<usize, Group> {
    let is_row_op = find_row_ops(graph);
    let mut groups = HashMap::new();
    let mut readers = ValueTable::new(graph, Readers::Nobody);
    readers.set_all(&graph.outputs, Readers::Mixed);

    for (index, node) in graph.nodes().iter().enumerate().rev() {
        let can_fuse =
            (node.op.is_elementwise() || is_row_op[index]) && kernels.has_kernel(graph, node);
        let root = if can_fuse {
            join_or_start_group(&mut groups, graph, index, readers[node.outputs[0]])
        } else {
            None
        };

        let this_reader = root.map_or(Readers::Mixed, Readers::Group);
        for &input in &node.inputs {
            let is_alone = readers[input] == Readers::Nobody || readers[input] == this_reader;
            readers[input] = if is_alone { this_reader } else { Readers::Mixed };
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
    index: usize,
    readers: Readers,
) -> Option<usize> {
    if let Readers::Group(root) = readers
        && groups.entry(root).or_default().try_add(graph, index)
    {
        return Some(root);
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
fn find_row_ops(graph: &Graph) -> Vec<bool> {
    let mut is_row_op = Vec::new();
    // Whether a value is a row reduction, or an elementwise function of one.
    let mut is_reduced = ValueTable::new(graph, false);
    for node in graph.nodes() {
        let reads_reduced = is_reduced.any(&node.inputs);
        let has_rows = row_width(graph, node).is_some();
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
    width.size().filter(|width| (2..=MAX_FUSED_WIDTH).contains(width))
}

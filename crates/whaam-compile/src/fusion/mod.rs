//! Groups elementwise nodes and reductions of short rows, so that the values between them never reach memory.
//!
//! A node joins a group when all that reads it is in that group. So a group has one result and
//! cannot be part of a cycle.

use std::collections::HashMap;

use whaam_ir::{Builder, DType, Dim, Graph, Node, Op, Reduction, Result, Val, ValueId};

use crate::KernelSet;

/// The most nodes in one group.
pub const MAX_FUSED_NODES: usize = 32;
/// The most inputs of one group.
pub const MAX_FUSED_INPUTS: usize = 16;

/// The longest rows that a group reduces.
pub const MAX_FUSED_WIDTH: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Readers {
    None,
    /// All are in the group with this last node.
    Group(usize),
    Mixed,
}

#[derive(Default)]
struct Group {
    /// From the last node to the first.
    members: Vec<usize>,
    inputs: Vec<ValueId>,
    width: Option<usize>,
}

impl Group {
    fn try_add(&mut self, graph: &Graph, index: usize) -> bool {
        let node = &graph.nodes()[index];
        let mut inputs: Vec<_> = self.inputs.iter().chain(&node.inputs).copied().collect();
        inputs.retain(|input| !node.outputs.contains(input));
        inputs.sort();
        inputs.dedup();
        let width = row_width(graph, node);
        let fits = self.members.len() < MAX_FUSED_NODES
            && inputs.len() <= MAX_FUSED_INPUTS
            && width.zip(self.width).is_none_or(|(new, old)| new == old);
        if fits {
            self.width = self.width.or(width);
            self.members.push(index);
            self.inputs = inputs;
        }
        fits
    }
}

/// The width of the rows that `node` reduces to one element each, or fills from one each.
fn row_width(graph: &Graph, node: &Node) -> Option<usize> {
    let (from, to) = (graph.ty(*node.inputs.first()?), graph.ty(node.outputs[0]));
    let (wide, narrow) = match node.op {
        Op::Reduce(Reduction::Sum | Reduction::Max, _) | Op::SumTo(_) => (from, to),
        Op::Broadcast(_) => (to, from),
        _ => return None,
    };
    let (width, rows) = wide.shape.split_last()?;
    let fits = wide.dtype == DType::F32 && narrow.shape == [rows, &[Dim::ONE]].concat();
    width.size().filter(|width| fits && (2..=MAX_FUSED_WIDTH).contains(width))
}

/// For each node, whether it is a row reduction, or fills rows with what follows from one.
fn row_nodes(graph: &Graph) -> Vec<bool> {
    let mut is_reduced = vec![false; graph.value_count()];
    let classify = |node: &Node| {
        let follows = node.inputs.iter().any(|input| is_reduced[input.index()]);
        let (has_rows, fills) =
            (row_width(graph, node).is_some(), matches!(node.op, Op::Broadcast(_)));
        is_reduced[node.outputs[0].index()] =
            (has_rows && !fills) || (follows && node.op.is_elementwise());
        has_rows && (follows || !fills)
    };
    graph.nodes().iter().map(classify).collect()
}

/// The groups of more than one node, by their last node.
fn find_groups(graph: &Graph, kernels: &dyn KernelSet) -> HashMap<usize, Group> {
    let (mut groups, has_rows) = (HashMap::<usize, Group>::new(), row_nodes(graph));
    let mut readers = vec![Readers::None; graph.value_count()];
    graph.outputs.iter().for_each(|output| readers[output.index()] = Readers::Mixed);
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        let mut own = Readers::Mixed;
        if (node.op.is_elementwise() || has_rows[index]) && kernels.has_kernel(graph, node) {
            own = readers[node.outputs[0].index()];
            let mut join = |last: usize| groups.entry(last).or_default().try_add(graph, index);
            if !matches!(own, Readers::Group(last) if join(last)) {
                // On its own, a broadcast is free.
                own = if !node.op.is_view() && join(index) {
                    Readers::Group(index)
                } else {
                    Readers::Mixed
                };
            }
        }
        for input in &node.inputs {
            let seen = &mut readers[input.index()];
            *seen = if *seen == Readers::None || *seen == own { own } else { Readers::Mixed };
        }
    }
    groups.retain(|_, group| group.members.len() > 1);
    groups
}

pub(crate) fn fuse_elementwise(graph: &Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    let groups = find_groups(graph, kernels);
    let b = Builder::default();
    let mut renamed = HashMap::<ValueId, Val<'_>>::new();
    // Members are copied too, and then removed as dead code.
    let outputs = b.replay(graph, &b.inputs_like(graph), |node, inputs| {
        renamed.extend(node.inputs.iter().copied().zip(inputs.iter().copied()));
        let Some(group) = graph.producer_index(node.outputs[0]).and_then(|last| groups.get(&last))
        else {
            return Ok(b.copy(node, inputs));
        };
        let members: Vec<_> = group.members.iter().rev().copied().collect();
        let body = graph.extract(&group.inputs, &members, &node.outputs);
        let inputs: Vec<_> = group.inputs.iter().map(|input| renamed[input]).collect();
        Ok(b.node(Op::Fused, &inputs, vec![body.into()]))
    })?;
    b.finish(&outputs)
}

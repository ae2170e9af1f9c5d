//! Groups elementwise nodes, so that the values between them never reach memory.
//!
//! A node joins a group when all that reads it is in that group. So a group has one result and
//! cannot be part of a cycle.

use std::collections::HashMap;

use whaam_ir::{Builder, Graph, Op, Result, Val, ValueId};

use crate::KernelSet;

/// The most nodes in one group.
pub const MAX_FUSED_NODES: usize = 32;
/// The most inputs of one group.
pub const MAX_FUSED_INPUTS: usize = 16;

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
}

impl Group {
    fn try_add(&mut self, graph: &Graph, index: usize) -> bool {
        let node = &graph.nodes()[index];
        let mut inputs: Vec<_> = self.inputs.iter().chain(&node.inputs).copied().collect();
        inputs.retain(|input| !node.outputs.contains(input));
        inputs.sort();
        inputs.dedup();
        let fits = self.members.len() < MAX_FUSED_NODES && inputs.len() <= MAX_FUSED_INPUTS;
        if fits {
            self.members.push(index);
            self.inputs = inputs;
        }
        fits
    }
}

/// The groups of more than one node, by their last node.
fn find_groups(graph: &Graph, kernels: &dyn KernelSet) -> HashMap<usize, Group> {
    let mut groups = HashMap::<usize, Group>::new();
    let mut readers = vec![Readers::None; graph.value_count()];
    graph.outputs.iter().for_each(|output| readers[output.index()] = Readers::Mixed);
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        let mut own = Readers::Mixed;
        if node.op.is_elementwise() && kernels.has_kernel(graph, node) {
            own = readers[node.outputs[0].index()];
            let mut join = |last: usize| groups.entry(last).or_default().try_add(graph, index);
            if !matches!(own, Readers::Group(last) if join(last)) {
                join(index);
                own = Readers::Group(index);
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

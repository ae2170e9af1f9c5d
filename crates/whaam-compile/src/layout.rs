//! Chooses the one layout in which each tensor of state lives.

use std::collections::HashMap;

use whaam_ir::{Op, Program};

use crate::KernelSet;

/// A tensor's axes from the outermost in memory to the innermost.
pub type AxisOrder = Vec<usize>;

/// A layout that a kernel would like an operand to have.
#[derive(Clone, Debug)]
pub struct Proposal {
    /// The layout. An empty one asks for a tensor of state to stay as it is stored.
    pub order: AxisOrder,
    /// The highest wins, and of equal ones the first.
    pub priority: i32,
}

/// Each slot gets the best proposal for it or for a transpose of it. Moments follow their weight.
pub(crate) fn state_orders(program: &Program, kernels: &dyn KernelSet) -> Vec<AxisOrder> {
    let graph = &program.graph;
    let mut proposals = HashMap::<_, Proposal>::new();
    for node in graph.nodes().iter().rev() {
        for (position, &input) in node.inputs.iter().enumerate() {
            let proposal = match (&node.op, proposals.get(&node.outputs[0])) {
                (Op::Permute(axes), Some(Proposal { order, priority })) => Some(Proposal {
                    order: order.iter().map(|&axis| axes[axis]).collect(),
                    priority: *priority,
                }),
                _ => kernels.preferred_order(graph, node, position),
            };
            let wins = |new: &Proposal| {
                proposals.get(&input).is_none_or(|old| new.priority >= old.priority)
            };
            if let Some(proposal) = proposal.filter(wins) {
                proposals.insert(input, proposal);
            }
        }
    }
    let order = |slot: usize| {
        let port = &program.state[program.state[slot].layout_of.unwrap_or(slot)].port;
        let best = proposals.get(&port.value).filter(|best| !best.order.is_empty());
        best.map_or_else(|| (0..port.ty.rank()).collect(), |best| best.order.clone())
    };
    (0..program.state.len()).map(order).collect()
}

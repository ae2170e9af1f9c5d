//! Chooses the one layout in which each tensor of state lives.

use std::collections::HashMap;

use whaam_ir::{Op, Program, StateSlot};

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

/// How a kernel could read an operand that is kept only in the back end's own packed form.
#[derive(Clone, Debug)]
pub struct PackedUse {
    /// The layout that the packed form stands for.
    pub order: AxisOrder,
    /// Whether the kernel is faster for it, and does not merely put up with it.
    pub gains: bool,
}

/// How a tensor of state lies in memory.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The order of its axes.
    pub order: AxisOrder,
    /// Whether it is then packed. Only frozen state is, and it cannot be read back.
    pub is_packed: bool,
}

/// A frozen slot is packed if all its readers agree on one form, and one of them gains.
pub(crate) fn state_layouts(
    program: &Program,
    kernels: &dyn KernelSet,
    packs: bool,
) -> Vec<Layout> {
    let (graph, mut uses) = (&program.graph, HashMap::<_, Option<PackedUse>>::new());
    let packs = packs && program.state.iter().any(|slot| slot.is_frozen);
    uses.extend(graph.outputs.iter().map(|&output| (output, None)));
    for node in graph.nodes().iter().rev().filter(|_| packs) {
        for (position, &input) in node.inputs.iter().enumerate() {
            let wanted = match (&node.op, uses.get(&node.outputs[0])) {
                (Op::Permute(axes), Some(Some(PackedUse { order, gains }))) => Some(PackedUse {
                    order: order.iter().map(|&axis| axes[axis]).collect(),
                    gains: *gains,
                }),
                _ => kernels.packed_use(graph, node, position),
            };
            let agreed = uses.entry(input).or_insert_with(|| wanted.clone());
            let both = agreed.take().zip(wanted).filter(|(old, new)| old.order == new.order);
            *agreed = both.map(|(old, new)| PackedUse { gains: old.gains || new.gains, ..old });
        }
    }
    let layout = |(slot, order): (&StateSlot, _)| match uses.remove(&slot.port.value).flatten() {
        Some(PackedUse { order, gains: true }) if slot.is_frozen => {
            Layout { order, is_packed: true }
        }
        _ => Layout { order, is_packed: false },
    };
    program.state.iter().zip(state_orders(program, kernels)).map(layout).collect()
}

/// Each slot gets the best proposal for it or for a transpose of it. Moments follow their weight.
fn state_orders(program: &Program, kernels: &dyn KernelSet) -> Vec<AxisOrder> {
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

//! Chooses the one layout in which each tensor of state lives.

use std::collections::HashMap;

use whaam_ir::{Graph, Node, Op, Program, StateSlot, ValueId};

use crate::KernelSet;

/// A tensor's axes from the outermost in memory to the innermost.
pub type AxisOrder = Vec<usize>;

/// A layout that a kernel would like an operand to have.
#[derive(Clone, Debug)]
pub struct LayoutProposal {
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
    pub is_faster: bool,
}

/// How a tensor of state lies in memory.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The order of its axes.
    pub order: AxisOrder,
    /// Whether it is then packed. Only frozen state is, and it cannot be read back.
    pub is_packed: bool,
}

/// For each input of `node` that its regions capture, what each of them says of it in `tables`.
fn captured<'n, T>(
    node: &'n Node,
    tables: &'n [HashMap<ValueId, T>],
    position: usize,
) -> impl Iterator<Item = &'n T> {
    let first = match node.op {
        Op::Loop { carried, .. } | Op::While { carried, .. } => carried,
        _ => 1,
    };
    let inner = node.regions.iter().zip(tables).filter(move |_| position >= first);
    inner.filter_map(move |(region, table)| {
        table.get(&region.inputs[region.inputs.len() + position - node.inputs.len()])
    })
}

fn agreed(old: Option<PackedUse>, new: Option<PackedUse>) -> Option<PackedUse> {
    let (old, new) = old.zip(new).filter(|(old, new)| old.order == new.order)?;
    Some(PackedUse { is_faster: old.is_faster || new.is_faster, ..old })
}

/// The packed form that all readers of each value agree on.
fn packed_uses(graph: &Graph, kernels: &dyn KernelSet) -> HashMap<ValueId, Option<PackedUse>> {
    let mut uses: HashMap<_, Option<PackedUse>> =
        graph.outputs.iter().map(|&output| (output, None)).collect();
    for node in graph.nodes().iter().rev() {
        let inner: Vec<_> =
            node.regions.iter().map(|region| packed_uses(region, kernels)).collect();
        for (position, &input) in node.inputs.iter().enumerate() {
            let wanted = match (&node.op, uses.get(&node.outputs[0])) {
                (Op::Permute(axes), Some(Some(PackedUse { order, is_faster }))) => {
                    Some(PackedUse {
                        order: order.iter().map(|&axis| axes[axis]).collect(),
                        is_faster: *is_faster,
                    })
                }
                _ if !inner.is_empty() => {
                    captured(node, &inner, position).cloned().reduce(agreed).flatten()
                }
                _ => kernels.packed_use(graph, node, position),
            };
            let own = uses.entry(input).or_insert_with(|| wanted.clone());
            *own = agreed(own.take(), wanted);
        }
    }
    uses
}

/// A frozen slot is packed if all its readers agree on one form, and one of them gains.
pub fn state_layouts(program: &Program, kernels: &dyn KernelSet, packs: bool) -> Vec<Layout> {
    let packs = packs && program.state.iter().any(|slot| slot.is_frozen);
    let mut uses = if packs { packed_uses(&program.graph, kernels) } else { HashMap::new() };
    let layout = |(slot, order): (&StateSlot, _)| match uses.remove(&slot.port.value).flatten() {
        Some(PackedUse { order, is_faster: true }) if slot.is_frozen => {
            Layout { order, is_packed: true }
        }
        _ => Layout { order, is_packed: false },
    };
    program.state.iter().zip(state_orders(program, kernels)).map(layout).collect()
}

/// The best proposal for each value, or for a transpose of it.
fn proposals(graph: &Graph, kernels: &dyn KernelSet) -> HashMap<ValueId, LayoutProposal> {
    let mut best = HashMap::<_, LayoutProposal>::new();
    for node in graph.nodes().iter().rev() {
        let inner: Vec<_> = node.regions.iter().map(|region| proposals(region, kernels)).collect();
        for (position, &input) in node.inputs.iter().enumerate() {
            let proposal = match (&node.op, best.get(&node.outputs[0])) {
                (Op::Permute(axes), Some(LayoutProposal { order, priority })) => {
                    Some(LayoutProposal {
                        order: order.iter().map(|&axis| axes[axis]).collect(),
                        priority: *priority,
                    })
                }
                // Blocks of quantised codes are stored along an axis of their own.
                (Op::Reshape(shape), Some(LayoutProposal { order, priority }))
                    if order == &[1, 0] && graph.ty(input).shape.first() == shape.first() =>
                {
                    Some(LayoutProposal {
                        order: (1..graph.ty(input).rank()).chain([0]).collect(),
                        priority: *priority,
                    })
                }
                _ if !inner.is_empty() => {
                    captured(node, &inner, position).max_by_key(|own| own.priority).cloned()
                }
                _ => kernels.preferred_order(graph, node, position),
            };
            let wins = |new: &LayoutProposal| {
                best.get(&input).is_none_or(|old| new.priority >= old.priority)
            };
            if let Some(proposal) = proposal.filter(wins) {
                best.insert(input, proposal);
            }
        }
    }
    best
}

/// Moments follow their weight.
fn state_orders(program: &Program, kernels: &dyn KernelSet) -> Vec<AxisOrder> {
    let proposals = proposals(&program.graph, kernels);
    let order = |slot: usize| {
        let port = &program.state[program.state[slot].layout_of.unwrap_or(slot)].port;
        let best = proposals.get(&port.value).filter(|best| !best.order.is_empty());
        best.map_or_else(|| (0..port.ty.rank()).collect(), |best| best.order.clone())
    };
    (0..program.state.len()).map(order).collect()
}

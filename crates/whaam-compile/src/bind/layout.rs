//! Chooses the layout in which each tensor of state lives on the device.
//!
//! A weight has one resident copy, which all entries and all input shapes share. So its layout is
//! chosen once for the whole program: each kernel that reads it makes a proposal, and the highest
//! priority wins. A kernel that loses gets a strided view, or a copy in each run.
//!
//! A frozen weight may also be *packed*: stored only in the blocked form that a matmul or
//! convolution kernel would otherwise make in every run.

use std::collections::HashMap;

use whaam_ir::{Dim, Graph, Node, Op, Program, ValueId};

use super::row_major;
use crate::passes::PREPACK_WEIGHTS;
use crate::{KernelSet, Passes, first_capture};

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

impl Layout {
    /// The layout of a plain tensor with so many axes.
    pub fn row_major(rank: usize) -> Self {
        Self { order: row_major(rank), is_packed: false }
    }
}

/// The layout of each slot of the program's state.
pub fn state_layouts(program: &Program, kernels: &dyn KernelSet, passes: &Passes) -> Vec<Layout> {
    let proposals = best_proposals(&program.graph, kernels);
    let may_pack =
        passes.enabled(PREPACK_WEIGHTS) && program.state.iter().any(|slot| slot.is_frozen);
    let mut packed_uses =
        if may_pack { agreed_packed_uses(&program.graph, kernels) } else { HashMap::new() };

    let mut layouts = Vec::new();
    for slot in &program.state {
        // Packing needs all readers to agree on one form, and pays only if one of them gains.
        if let Some(packed) = packed_uses.remove(&slot.port.value).flatten()
            && packed.is_faster
            && slot.is_frozen
        {
            layouts.push(Layout { order: packed.order, is_packed: true });
            continue;
        }

        // An optimiser's moments follow their weight, so that the update is one linear sweep.
        let leader = match slot.layout_of {
            Some(weight) => &program.state[weight].port,
            None => &slot.port,
        };
        let order = match proposals.get(&leader.value) {
            Some(proposal) if !proposal.order.is_empty() => proposal.order.clone(),
            _ => row_major(leader.ty.rank()),
        };
        layouts.push(Layout { order, is_packed: false });
    }
    layouts
}

/// The winning proposal for each value that has one.
///
/// The walk goes backwards, so that a wish for a view's layout can be passed on to its source.
fn best_proposals(graph: &Graph, kernels: &dyn KernelSet) -> HashMap<ValueId, LayoutProposal> {
    let mut best = HashMap::<ValueId, LayoutProposal>::new();
    for node in graph.nodes().iter().rev() {
        let in_regions: Vec<_> =
            node.regions.iter().map(|region| best_proposals(region, kernels)).collect();

        for (position, &input) in node.inputs.iter().enumerate() {
            let for_result = best.get(&node.outputs[0]);
            let through_view = for_result.and_then(|wish| proposal_for_source(graph, node, wish));
            let proposal = if through_view.is_some() {
                through_view
            } else if node.regions.is_empty() {
                kernels.preferred_order(graph, node, position)
            } else {
                let inner = entries_for_capture(node, &in_regions, position);
                inner.into_iter().max_by_key(|proposal| proposal.priority).cloned()
            };

            // Going backwards, a tie goes to the node that comes first.
            if let Some(proposal) = proposal
                && best.get(&input).is_none_or(|old| proposal.priority >= old.priority)
            {
                best.insert(input, proposal);
            }
        }
    }
    best
}

/// If `node` is a view that passes layouts on: the proposal for its input that meets `wish` for its
/// result.
fn proposal_for_source(
    graph: &Graph,
    node: &Node,
    wish: &LayoutProposal,
) -> Option<LayoutProposal> {
    let source = graph.ty(node.inputs[0]);
    let order = match &node.op {
        Op::Permute(axes) => order_before_permute(axes, &wish.order),
        // Quantised codes are stored as `[rows, blocks, block]` and read as a matrix. That matrix is
        // column-major if the rows are the innermost axis of the stored tensor.
        Op::Reshape(shape) if wish.order == [1, 0] && source.shape.first() == shape.first() => {
            (1..source.rank()).chain([0]).collect()
        }
        _ => return None,
    };
    Some(LayoutProposal { order, priority: wish.priority })
}

/// For each value that is read, the packed form that all its readers agree on, or `None`.
fn agreed_packed_uses(
    graph: &Graph,
    kernels: &dyn KernelSet,
) -> HashMap<ValueId, Option<PackedUse>> {
    // Whoever receives an output cannot read a packed form.
    let mut uses: HashMap<ValueId, Option<PackedUse>> =
        graph.outputs.iter().map(|&output| (output, None)).collect();

    for node in graph.nodes().iter().rev() {
        let in_regions: Vec<_> =
            node.regions.iter().map(|region| agreed_packed_uses(region, kernels)).collect();

        for (position, &input) in node.inputs.iter().enumerate() {
            let wanted = if let Op::Permute(axes) = &node.op
                && let Some(Some(of_result)) = uses.get(&node.outputs[0])
            {
                let order = order_before_permute(axes, &of_result.order);
                Some(PackedUse { order, is_faster: of_result.is_faster })
            } else if drops_first_axis(graph, node)
                && let Some(Some(of_result)) = uses.get(&node.outputs[0])
            {
                let mut order = vec![0];
                order.extend(of_result.order.iter().map(|axis| axis + 1));
                Some(PackedUse { order, is_faster: of_result.is_faster })
            } else if node.regions.is_empty() {
                kernels.packed_use(graph, node, position)
            } else {
                let inner = entries_for_capture(node, &in_regions, position);
                inner.into_iter().cloned().reduce(common_use).flatten()
            };

            let agreed = match uses.remove(&input) {
                Some(of_later_readers) => common_use(of_later_readers, wanted),
                None => wanted,
            };
            uses.insert(input, agreed);
        }
    }
    uses
}

/// Whether `node` only removes a first axis of length 1, as a recurrent layer's weight has for its one
/// direction.
pub fn drops_first_axis(graph: &Graph, node: &Node) -> bool {
    let Op::Reshape(shape) = &node.op else { return false };
    graph.ty(node.inputs[0]).shape.split_first() == Some((&Dim::ONE, shape))
}

/// The packed form that serves two readers, if both can read the same one.
fn common_use(first: Option<PackedUse>, second: Option<PackedUse>) -> Option<PackedUse> {
    let first = first?;
    let second = second?;
    if first.order != second.order {
        return None;
    }
    Some(PackedUse { order: first.order, is_faster: first.is_faster || second.is_faster })
}

/// The layout that a tensor must have for its `Permute(axes)` to have the layout `order`.
fn order_before_permute(axes: &[usize], order: &[usize]) -> AxisOrder {
    order.iter().map(|&axis| axes[axis]).collect()
}

/// What the regions of a branch or a loop say about its input at `position`, given one table for
/// each region. An input that is not a capture has no entries.
fn entries_for_capture<'t, T>(
    node: &Node,
    tables: &'t [HashMap<ValueId, T>],
    position: usize,
) -> Vec<&'t T> {
    let mut entries = Vec::new();
    if position >= first_capture(node) {
        // The captures are the last inputs both of the node and of each region.
        let from_end = node.inputs.len() - position;
        for (region, table) in node.regions.iter().zip(tables) {
            entries.extend(table.get(&region.inputs[region.inputs.len() - from_end]));
        }
    }
    entries
}

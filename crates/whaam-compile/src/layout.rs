//! Chooses the one layout in which each tensor of state lives.

use std::collections::HashMap;

use whaam_ir::Program;

use crate::KernelSet;

/// A tensor's axes from the outermost in memory to the innermost.
pub type AxisOrder = Vec<usize>;

/// The first kernel that proposes a layout for a slot gets it. Moments follow their weight.
pub(crate) fn state_orders(program: &Program, kernels: &dyn KernelSet) -> Vec<AxisOrder> {
    let graph = &program.graph;
    let mut proposals = HashMap::new();
    for node in graph.nodes() {
        for (position, &input) in node.inputs.iter().enumerate() {
            if let Some(order) = kernels.preferred_order(graph, node, position) {
                proposals.entry(input).or_insert(order);
            }
        }
    }
    let order = |slot: usize| {
        let port = &program.state[program.state[slot].layout_of.unwrap_or(slot)].port;
        proposals.get(&port.value).cloned().unwrap_or_else(|| (0..port.ty.rank()).collect())
    };
    (0..program.state.len()).map(order).collect()
}

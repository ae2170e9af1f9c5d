//! Copies a part of a graph: the nodes that some outputs need, or chosen nodes in a chosen order.
//!
//! This is how dead code is removed, how each entry of a program gets its own graph, and how a
//! schedule becomes a graph. The copy's values are numbered afresh.

use std::collections::{HashMap, HashSet};

use super::{Graph, Node, ValueId};

/// Stands for a value that the copy reads but does not define, for the verifier to report.
const UNDEFINED: ValueId = ValueId(u32::MAX);

/// What some outputs depend on.
struct Dependencies {
    /// The positions of the nodes, in ascending order.
    nodes: Vec<usize>,
    /// For each value, whether it is read on the way to those outputs.
    is_needed: Vec<bool>,
}

impl Graph {
    /// For each value, whether `outputs` need it.
    pub fn needed(&self, outputs: &[ValueId]) -> Vec<bool> {
        self.dependencies(outputs).is_needed
    }

    /// The part of this graph that `outputs` need. All inputs stay, even unused ones. An input that
    /// a node defines cuts the graph there: the node is not needed for it.
    pub fn sliced(&self, outputs: &[ValueId]) -> Self {
        self.reordered(&self.dependencies(outputs).nodes, outputs)
    }

    /// A graph of the nodes at the positions in `order`, which must be a topological order.
    pub fn reordered(&self, order: &[usize], outputs: &[ValueId]) -> Self {
        self.extract(&self.inputs, order, outputs)
    }

    /// Like [`reordered`](Self::reordered), with any values as the inputs.
    pub fn extract(&self, inputs: &[ValueId], order: &[usize], outputs: &[ValueId]) -> Self {
        let mut copy = Self::default();
        let mut new_ids = HashMap::with_capacity(inputs.len() + order.len());
        for &input in inputs {
            new_ids.insert(input, copy.push_input(self.ty(input).clone()));
        }

        for &index in order {
            let node = &self.nodes[index];
            let types = node.outputs.iter().map(|&output| self.ty(output).clone()).collect();
            let new_node = Node { inputs: renumbered(&node.inputs, &new_ids), ..node.clone() };
            for (&old, &new) in node.outputs.iter().zip(copy.push_node(new_node, types)) {
                new_ids.insert(old, new);
            }
        }

        copy.outputs = renumbered(outputs, &new_ids);
        copy
    }

    /// Walks backwards, so that all readers of a value are seen before its producer.
    fn dependencies(&self, outputs: &[ValueId]) -> Dependencies {
        let is_input = self.membership(&self.inputs);
        let mut is_needed = self.membership(outputs);
        let has_measurements = self.measures();
        // The measured symbols that needed nodes mention, and whose node has not been reached yet.
        let mut needed_symbols = HashSet::new();

        let mut nodes = Vec::new();
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let mut is_live = false;
            for symbol in node.op.measures() {
                is_live |= needed_symbols.remove(symbol);
            }
            for output in &node.outputs {
                is_live |= is_needed[output.index()] && !is_input[output.index()];
            }
            if !is_live {
                continue;
            }

            if has_measurements {
                needed_symbols.extend(node.measurements());
            }
            for input in &node.inputs {
                is_needed[input.index()] = true;
            }
            nodes.push(index);
        }
        nodes.reverse();
        Dependencies { nodes, is_needed }
    }

    /// For each value, whether it is among `values`.
    fn membership(&self, values: &[ValueId]) -> Vec<bool> {
        let mut is_member = vec![false; self.value_count()];
        for value in values {
            is_member[value.index()] = true;
        }
        is_member
    }
}

fn renumbered(values: &[ValueId], new_ids: &HashMap<ValueId, ValueId>) -> Vec<ValueId> {
    values.iter().map(|old| new_ids.get(old).copied().unwrap_or(UNDEFINED)).collect()
}

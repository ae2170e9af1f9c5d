//! Finds the nodes that some tensors need, in an order in which they can run.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use whaam_ir::{Result, bail, ensure};

use crate::import::{annotations, gradient};
use crate::proto::{GraphProto, NodeProto, text};

impl NodeProto {
    /// The node's name, or else that of its first output.
    pub fn label(&self) -> &str {
        match text(&self.name) {
            "" => self.result(),
            name => name,
        }
    }

    /// The names that the node's subgraphs read from outside.
    pub fn captures(&self) -> BTreeSet<&str> {
        // PopART lists what a branch reads from outside as its inputs.
        self.subgraphs().flat_map(|graph| free_names(graph, !self.is("If"))).collect()
    }

    /// All names that the node reads.
    pub fn reads(&self) -> impl Iterator<Item = &str> {
        let named = self.captures().into_iter().chain(gradient::names(self, "y"));
        self.input.iter().map(String::as_str).chain(named).filter(|name| !name.is_empty())
    }
}

fn free_names(graph: &GraphProto, binds_inputs: bool) -> BTreeSet<&str> {
    let outputs = graph.output.iter().map(|output| text(&output.name));
    let mut names: BTreeSet<_> =
        graph.node.iter().flat_map(NodeProto::reads).chain(outputs).collect();
    let inputs = graph.input.iter().filter(|_| binds_inputs).map(|input| text(&input.name));
    let stored = graph.stored_names();
    let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    inputs.chain(stored).chain(computed).for_each(|name| _ = names.remove(name));
    names
}

/// The nodes that `wanted` need and those with effects, by priority and then in the file's order, as
/// far as that is a valid one.
pub fn needed_nodes<'g>(nodes: &'g [NodeProto], wanted: &[&str]) -> Result<Vec<&'g NodeProto>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            ensure!(
                producers.insert(name.as_str(), index).is_none(),
                Model,
                "two nodes both define '{name}'"
            );
        }
    }
    // For each needed node, how many of its reads are of nodes that have not run.
    let mut waiting: Vec<Option<usize>> = vec![None; nodes.len()];
    let mut readers = vec![Vec::new(); nodes.len()];
    let mut unvisited: Vec<usize> =
        wanted.iter().filter_map(|name| producers.get(name).copied()).collect();
    unvisited.extend((0..nodes.len()).filter(|&index| annotations::has_effects(&nodes[index])));
    while let Some(index) = unvisited.pop() {
        if waiting[index].is_none() {
            let sources: Vec<_> =
                nodes[index].reads().filter_map(|name| producers.get(name).copied()).collect();
            sources.iter().for_each(|&source| readers[source].push(index));
            waiting[index] = Some(sources.len());
            unvisited.extend(sources);
        }
    }
    let rank = |index: usize| (annotations::priority(&nodes[index]), Reverse(index));
    let mut ready: BinaryHeap<_> =
        (0..waiting.len()).filter(|&index| waiting[index] == Some(0)).map(rank).collect();
    let mut order = Vec::new();
    while let Some((_, Reverse(index))) = ready.pop() {
        order.push(&nodes[index]);
        for &reader in &readers[index] {
            waiting[reader] = waiting[reader].map(|count| count - 1);
            ready.extend((waiting[reader] == Some(0)).then(|| rank(reader)));
        }
    }
    match waiting.iter().position(|count| count.is_some_and(|count| count > 0)) {
        Some(stuck) => {
            bail!(Model, "the graph has a cycle, so node '{}' can never run", nodes[stuck].label())
        }
        None => Ok(order),
    }
}

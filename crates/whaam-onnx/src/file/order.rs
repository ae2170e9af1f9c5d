//! Finds the nodes that some tensors need, and an order in which they can run.
//!
//! ONNX asks for a graph's nodes to be sorted, but some exporters do not sort them. Lowering only
//! the needed nodes also means that an unsupported op does no harm where nothing reads its result.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use whaam_ir::{Result, bail, ensure};

use crate::import::{annotations, gradient};
use crate::proto::{GraphProto, NodeProto, text};

impl NodeProto {
    /// The names that the node's subgraphs read from outside.
    pub fn captures(&self) -> BTreeSet<&str> {
        let mut captures = BTreeSet::new();
        for subgraph in self.subgraphs() {
            let mut names = names_not_defined_in(subgraph);
            // A standard If's branches have no inputs. PopART lists their captures as inputs.
            if !self.is("If") {
                for input in &subgraph.input {
                    names.remove(text(&input.name));
                }
            }
            captures.extend(names);
        }
        captures
    }

    /// All names that the node reads: as inputs, from its subgraphs, or in a Gradient's attribute.
    pub fn reads(&self) -> impl Iterator<Item = &str> {
        let inputs = self.input.iter().map(String::as_str);
        let all = inputs.chain(self.captures()).chain(gradient::names(self, "y"));
        all.filter(|name| !name.is_empty())
    }
}

/// The names that `graph` reads, but neither stores nor computes.
fn names_not_defined_in(graph: &GraphProto) -> BTreeSet<&str> {
    let mut names: BTreeSet<_> = graph.node.iter().flat_map(NodeProto::reads).collect();
    names.extend(graph.output_names());
    for name in graph.stored_names() {
        names.remove(name);
    }
    for name in graph.node.iter().flat_map(|node| &node.output) {
        names.remove(name.as_str());
    }
    names
}

/// The nodes that the tensors called `wanted` need, and those with side effects, each after all
/// that it reads. Of the nodes that are ready, the one with the highest priority comes first, and
/// then the first in the file.
pub fn needed_nodes<'g>(nodes: &'g [NodeProto], wanted: &[&str]) -> Result<Vec<&'g NodeProto>> {
    let Dependencies { is_needed, mut pending_reads, readers } = Dependencies::of(nodes, wanted)?;
    let urgency = |index: usize| (annotations::priority(&nodes[index]), Reverse(index));

    let mut ready = BinaryHeap::new();
    for index in 0..nodes.len() {
        if is_needed[index] && pending_reads[index] == 0 {
            ready.push(urgency(index));
        }
    }
    let mut order = Vec::new();
    while let Some((_, Reverse(index))) = ready.pop() {
        order.push(&nodes[index]);
        for &reader in &readers[index] {
            pending_reads[reader] -= 1;
            if pending_reads[reader] == 0 {
                ready.push(urgency(reader));
            }
        }
    }

    if let Some(stuck) = pending_reads.iter().position(|&count| count > 0) {
        bail!(Model, "the graph has a cycle, so node '{}' can never run", nodes[stuck].label());
    }
    Ok(order)
}

/// The edges between the needed nodes. Each list has an entry for every node.
struct Dependencies {
    is_needed: Vec<bool>,
    /// How many of a node's reads are of other nodes' results.
    pending_reads: Vec<usize>,
    /// The nodes that read a node's results, once for each read.
    readers: Vec<Vec<usize>>,
}

impl Dependencies {
    /// Walks backwards from the producers of `wanted`, and from the nodes with side effects.
    fn of(nodes: &[NodeProto], wanted: &[&str]) -> Result<Self> {
        let mut producers = HashMap::new();
        let mut to_visit = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            for name in node.output.iter().filter(|name| !name.is_empty()) {
                let earlier = producers.insert(name.as_str(), index);
                ensure!(earlier.is_none(), Model, "two nodes both define '{name}'");
            }
            if annotations::has_effects(node) {
                to_visit.push(index);
            }
        }
        to_visit.extend(wanted.iter().filter_map(|name| producers.get(name)));

        let mut is_needed = vec![false; nodes.len()];
        let mut pending_reads = vec![0; nodes.len()];
        let mut readers = vec![Vec::new(); nodes.len()];
        while let Some(index) = to_visit.pop() {
            if is_needed[index] {
                continue;
            }
            is_needed[index] = true;
            for name in nodes[index].reads() {
                if let Some(&producer) = producers.get(name) {
                    readers[producer].push(index);
                    pending_reads[index] += 1;
                    to_visit.push(producer);
                }
            }
        }
        Ok(Self { is_needed, pending_reads, readers })
    }
}

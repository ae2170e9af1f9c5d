//! Runs passes on text. `cargo insta test --accept` rewrites the expected text of all tests.

#![allow(dead_code, reason = "each test binary uses a part")]

use whaam_compile::{KernelSet, MemoryStrategy, Passes};
use whaam_ir::{Entry, Graph, Node, Port, Program, StateSlot};

pub struct Everything;

impl KernelSet for Everything {
    fn has_kernel(&self, _: &Graph, node: &Node) -> bool {
        node.op.name() != "Silu"
    }
}

/// The last `updated` inputs are state, and the last `updated` outputs their next values.
pub fn program(text: &str, updated: usize) -> Program {
    let graph: Graph = text.parse().unwrap();
    let port = |&value| Port { name: format!("{value:?}"), ty: graph.ty(value).clone(), value };
    let (feeds, state) = graph.inputs.split_at(graph.inputs.len() - updated);
    let (outputs, updates) = graph.outputs.split_at(graph.outputs.len() - updated);
    let updates = updates
        .iter()
        .copied()
        .enumerate()
        .map(|(slot, value)| whaam_ir::StateUpdate { slot, value })
        .collect();
    Program {
        entries: vec![Entry {
            feeds: (0..feeds.len()).collect(),
            outputs: outputs.to_vec(),
            updates,
            evaluates: false,
        }],
        feeds: feeds.iter().map(port).collect(),
        state: state
            .iter()
            .map(|value| StateSlot {
                port: port(value),
                initial: None,
                layout_of: None,
                is_frozen: false,
            })
            .collect(),
        graph,
    }
}

/// The nodes that are left, without their types.
pub fn nodes(graph: &Graph) -> String {
    let text = graph.to_string();
    let lines = text.lines().filter(|line| !line.starts_with("input"));
    lines.map(|line| line.split(" : ").next().unwrap()).collect::<Vec<_>>().join("\n")
}

pub fn only(names: &[&str]) -> Passes {
    let mut passes = Passes::none();
    names.iter().for_each(|name| passes.set(name, true).unwrap());
    passes
}

pub fn before_autodiff(names: &[&str], text: &str) -> String {
    nodes(&only(names).prepare(program(text, 0)).unwrap().graph)
}

pub fn after_autodiff(names: &[&str], text: &str) -> String {
    nodes(
        &only(names)
            .lower(&text.parse().unwrap(), &Everything, &MemoryStrategy::default(), 0)
            .unwrap(),
    )
}

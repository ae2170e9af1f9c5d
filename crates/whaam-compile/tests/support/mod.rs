//! Runs passes on graphs in the IR's text form, and prints the result for a snapshot.
//!
//! `cargo insta test --accept` rewrites the expected text of all tests.

#![allow(dead_code, reason = "each test binary uses a part")]

use whaam_compile::{KernelSet, MemoryStrategy, Passes, Schedule};
use whaam_ir::{Entry, Graph, Node, Port, Program, StateSlot, StateUpdate, ValueId};

/// A device with a kernel for everything but Silu, which is left to test decomposition with.
pub struct AllButSilu;

impl KernelSet for AllButSilu {
    fn has_kernel(&self, _: &Graph, node: &Node) -> bool {
        node.op.name() != "Silu"
    }
}

/// A program with one entry. The last `state_count` inputs of `text` are state, and as many of its
/// last outputs are their next values.
pub fn program(text: &str, state_count: usize) -> Program {
    let graph: Graph = text.parse().unwrap();
    let (feeds, state) = graph.inputs.split_at(graph.inputs.len() - state_count);
    let (outputs, next_state) = graph.outputs.split_at(graph.outputs.len() - state_count);

    let port =
        |&value: &ValueId| Port { name: format!("{value:?}"), ty: graph.ty(value).clone(), value };
    let state_slot =
        |value| StateSlot { port: port(value), initial: None, layout_of: None, is_frozen: false };
    let updates = next_state.iter().enumerate().map(|(slot, &value)| StateUpdate { slot, value });
    let entry = Entry {
        feeds: (0..feeds.len()).collect(),
        outputs: outputs.to_vec(),
        updates: updates.collect(),
        evaluates: false,
    };
    Program {
        entries: vec![entry],
        feeds: feeds.iter().map(port).collect(),
        state: state.iter().map(state_slot).collect(),
        graph,
    }
}

/// The graph's text without its inputs and without types.
pub fn nodes(graph: &Graph) -> String {
    let text = graph.to_string();
    let lines = text.lines().filter(|line| !line.starts_with("input"));
    let without_types: Vec<_> = lines.map(|line| line.split(" : ").next().unwrap()).collect();
    without_types.join("\n")
}

/// The mandatory passes and those with these `names`.
pub fn only(names: &[&str]) -> Passes {
    let mut passes = Passes::none();
    for name in names {
        passes.set(name, true).unwrap();
    }
    passes
}

/// The nodes after running the passes with these `names` as on a model.
pub fn before_autodiff(names: &[&str], text: &str) -> String {
    nodes(&only(names).prepare(program(text, 0)).unwrap().graph)
}

/// The nodes after running the passes with these `names` as on an entry.
pub fn after_autodiff(names: &[&str], text: &str) -> String {
    lowered(&text.parse().unwrap(), names, MemoryStrategy::default(), 0)
}

/// The same for a graph whose first `feed_count` inputs are feeds, with a strategy to save memory.
pub fn lowered(
    graph: &Graph,
    names: &[&str],
    strategy: MemoryStrategy,
    feed_count: usize,
) -> String {
    nodes(&only(names).lower(graph, &AllButSilu, &strategy, feed_count).unwrap())
}

/// The schedule of [`program`], with no optional pass.
pub fn scheduled(text: &str, state_count: usize) -> Schedule {
    let source = Schedule::for_entry(&program(text, state_count), 0).unwrap();
    source.compiled(&Passes::none(), &AllButSilu, &MemoryStrategy::default()).unwrap()
}

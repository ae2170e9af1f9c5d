//! A graph over named state, with its entry points.

use std::collections::HashMap;

use crate::{Graph, Result, Tensor, TensorType, ValueId};

/// A named input.
#[derive(Clone, Debug)]
pub struct Port {
    /// The name.
    pub name: String,
    /// The type.
    pub ty: TensorType,
    /// The graph input that receives it.
    pub value: ValueId,
}

/// A tensor that lives from one run to the next: a weight, a moment or a counter.
#[derive(Clone, Debug)]
pub struct StateSlot {
    /// Its name, type and the graph input that reads it.
    pub port: Port,
    /// Its first value, or `None` for zeros.
    pub initial: Option<Tensor>,
    /// The earlier slot whose memory layout it shares, as a moment does its weight's.
    pub layout_of: Option<usize>,
    /// Whether it keeps its first value and is never read back, so that it may be kept in any form.
    pub is_frozen: bool,
}

/// The next value of one slot of a program's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateUpdate {
    /// The position of the slot in [`Program::state`].
    pub slot: usize,
    /// What the slot holds after the call.
    pub value: ValueId,
}

/// One way to call a program.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// The positions in [`Program::feeds`] of the inputs that the caller must give.
    pub feeds: Vec<usize>,
    /// The values that the caller gets.
    pub outputs: Vec<ValueId>,
    /// The state that a call overwrites.
    pub updates: Vec<StateUpdate>,
    /// Whether [`Op::IsTraining`](crate::Op::IsTraining) is false here.
    pub evaluates: bool,
}

/// A model, or a whole training step, as one graph. Each entry runs the slice of it that it needs.
#[derive(Clone, Debug)]
pub struct Program {
    /// The graph, whose inputs are the feeds and the state.
    pub graph: Graph,
    /// The inputs that callers give.
    pub feeds: Vec<Port>,
    /// The inputs that the program keeps.
    pub state: Vec<StateSlot>,
    /// The ways to call it.
    pub entries: Vec<Entry>,
}

impl Program {
    /// All that the entries give and update.
    fn results_mut(&mut self) -> impl Iterator<Item = &mut ValueId> {
        self.entries.iter_mut().flat_map(|entry| {
            entry.outputs.iter_mut().chain(entry.updates.iter_mut().map(|update| &mut update.value))
        })
    }

    /// Lets `rewrite` replace the part of the graph that the entries need, with their results as its outputs.
    pub fn rewritten(mut self, rewrite: impl FnOnce(Graph) -> Result<Graph>) -> Result<Self> {
        let results: Vec<_> = self.results_mut().map(|value| *value).collect();
        let graph = rewrite(self.graph.sliced(&results))?;
        Ok(self.with_graph(graph))
    }

    /// This program on a graph with the same inputs, whose outputs are the entries' results.
    pub fn with_graph(mut self, graph: Graph) -> Self {
        self.results_mut().zip(&graph.outputs).for_each(|(old, &new)| *old = new);
        let renamed: HashMap<_, _> = self.graph.inputs.iter().zip(&graph.inputs).collect();
        let state = self.state.iter_mut().map(|slot| &mut slot.port);
        self.feeds.iter_mut().chain(state).for_each(|port| port.value = *renamed[&port.value]);
        Self { graph, ..self }
    }
}

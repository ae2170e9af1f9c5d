//! Programs: a graph together with the state that it keeps and the ways to call it.
//!
//! A graph is pure, so a program says which of its inputs are fed by the caller, which are state,
//! and which of its values become the next state. A training step is one program: its state is the
//! weights and the optimiser's moments, and its entries evaluate, give gradients or update.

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
    /// Whether the model runs as in evaluation, with [`Op::IsTraining`](crate::Op::IsTraining) false.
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
    /// Lets `rewrite` replace the graph. It gets the part that the entries need, with their results
    /// as its outputs, and must keep the order of the inputs and of the outputs.
    pub fn rewritten(mut self, rewrite: impl FnOnce(Graph) -> Result<Graph>) -> Result<Self> {
        let graph = rewrite(self.needed_graph())?;
        Ok(self.with_graph(graph))
    }

    /// This program on another graph, which has the same inputs in the same order, and the entries'
    /// results as its outputs: for each entry in turn, its outputs and then its updates.
    pub fn with_graph(mut self, graph: Graph) -> Self {
        for (result, &output) in self.results_mut().into_iter().zip(&graph.outputs) {
            *result = output;
        }

        let mut new_inputs = HashMap::new();
        for (&old, &new) in self.graph.inputs.iter().zip(&graph.inputs) {
            new_inputs.insert(old, new);
        }
        for feed in &mut self.feeds {
            feed.value = new_inputs[&feed.value];
        }
        for slot in &mut self.state {
            slot.port.value = new_inputs[&slot.port.value];
        }
        Self { graph, ..self }
    }

    fn needed_graph(&mut self) -> Graph {
        let results: Vec<_> = self.results_mut().into_iter().map(|result| *result).collect();
        self.graph.sliced(&results)
    }

    /// Every value that an entry returns or stores.
    fn results_mut(&mut self) -> Vec<&mut ValueId> {
        let mut results = Vec::new();
        for entry in &mut self.entries {
            results.extend(&mut entry.outputs);
            for update in &mut entry.updates {
                results.push(&mut update.value);
            }
        }
        results
    }
}

//! A graph over named state, with its entry points.

use crate::{Graph, Tensor, TensorType, ValueId};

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
}

/// One way to call a program.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// The positions in [`Program::feeds`] of the inputs that the caller must give.
    pub feeds: Vec<usize>,
    /// The values that the caller gets.
    pub outputs: Vec<ValueId>,
    /// Positions in [`Program::state`], each with its next value.
    pub updates: Vec<(usize, ValueId)>,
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

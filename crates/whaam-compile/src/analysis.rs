//! Facts about a graph that several passes and the scheduler need: how much memory each value
//! takes, and which values depend on which.

use std::ops::{Index, IndexMut};

use whaam_ir::{Bindings, Graph, Node, Op, ValueId, element_count};

/// What a symbolic dimension counts as. It only has to rank activations against weights.
const ASSUMED_LENGTH: i64 = 32;

/// One `T` for each value of a graph.
pub(crate) struct ValueTable<T>(Vec<T>);

impl<T: Clone> ValueTable<T> {
    /// A table that holds `initial` for every value of `graph`.
    pub fn new(graph: &Graph, initial: T) -> Self {
        Self(vec![initial; graph.value_count()])
    }

    /// Gives all of `values` the same entry.
    pub fn set_all(&mut self, values: &[ValueId], entry: T) {
        for &value in values {
            self[value] = entry.clone();
        }
    }
}

impl ValueTable<bool> {
    /// Whether the flag is set for at least one of `values`.
    pub fn any(&self, values: &[ValueId]) -> bool {
        values.iter().any(|&value| self[value])
    }
}

impl<T> Index<ValueId> for ValueTable<T> {
    type Output = T;

    fn index(&self, value: ValueId) -> &T {
        &self.0[value.index()]
    }
}

impl<T> IndexMut<ValueId> for ValueTable<T> {
    fn index_mut(&mut self, value: ValueId) -> &mut T {
        &mut self.0[value.index()]
    }
}

/// An estimate of the memory behind each value, from before shapes are known.
///
/// A view, such as a reshape or a slice, has no memory of its own. It keeps its *owner* alive: the
/// value at the start of the chain of views.
pub(crate) struct MemoryEstimate {
    owners: ValueTable<ValueId>,
    bytes: ValueTable<u64>,
}

impl MemoryEstimate {
    pub fn of(graph: &Graph) -> Self {
        // Values are numbered without gaps, so in this list each stands at its own index.
        let mut values = graph.inputs.clone();
        values.extend(graph.nodes().iter().flat_map(|node| &node.outputs));
        values.sort();

        let mut bindings = Bindings::assuming(ASSUMED_LENGTH);
        let mut bytes = Vec::with_capacity(values.len());
        for &value in &values {
            let ty = graph.ty(value);
            let shape: Vec<_> =
                ty.shape.iter().filter_map(|&dim| bindings.eval(dim).ok()).collect();
            let size = element_count(&shape) * ty.dtype.size();
            bytes.push(size.size().unwrap_or(0) as u64);
        }

        let mut owners = ValueTable(values);
        for node in graph.nodes() {
            if node.op.is_view() {
                owners[node.outputs[0]] = owners[node.inputs[0]];
            }
        }
        Self { owners, bytes: ValueTable(bytes) }
    }

    /// The value whose memory `value` is a view of, which may be itself.
    pub fn owner(&self, value: ValueId) -> ValueId {
        self.owners[value]
    }

    /// The size of `value`, as if it were written out in full.
    pub fn bytes(&self, value: ValueId) -> u64 {
        self.bytes[value]
    }

    /// The sum of the sizes of `values`, which saturates.
    pub fn total_bytes(&self, values: impl Iterator<Item = ValueId>) -> u64 {
        values.map(|value| self.bytes(value)).fold(0, u64::saturating_add)
    }
}

/// For each value, whether it is one of the graph's inputs `sources` or is computed from one.
pub(crate) fn dependents(graph: &Graph, sources: &[ValueId]) -> ValueTable<bool> {
    let mut depends = ValueTable::new(graph, false);
    depends.set_all(sources, true);
    for node in graph.nodes() {
        let reads_a_dependent = depends.any(&node.inputs);
        depends.set_all(&node.outputs, reads_a_dependent);
    }
    depends
}

/// The position of the first input of a branch or a loop that is a capture: a value that its
/// regions read unchanged, as their own last inputs.
///
/// Before the captures come a loop's carried values, or a branch's condition.
pub fn first_capture(node: &Node) -> usize {
    match node.op {
        Op::Loop { carried, .. } | Op::While { carried, .. } => carried,
        _ => 1,
    }
}

//! How much memory each value stands for, before a back end has placed it.

use whaam_ir::{Bindings, Graph, ValueId, element_count};

/// What a symbolic dimension counts as. It only has to rank activations against weights.
const ASSUMED_LENGTH: i64 = 32;

pub(crate) struct Sizes {
    owners: Vec<ValueId>,
    bytes: Vec<u64>,
}

impl Sizes {
    pub fn of(graph: &Graph) -> Self {
        let mut bindings = Bindings::assuming(ASSUMED_LENGTH);
        let mut values = graph.inputs.clone();
        values.extend(graph.nodes().iter().flat_map(|node| &node.outputs));
        values.sort();
        let mut estimate = |&value: &ValueId| {
            let ty = graph.ty(value);
            let shape: Vec<_> =
                ty.shape.iter().filter_map(|&dim| bindings.eval(dim).ok()).collect();
            (element_count(&shape) * ty.dtype.size()).size().unwrap_or(0) as u64
        };
        let mut sizes = Self { bytes: values.iter().map(&mut estimate).collect(), owners: values };
        for node in graph.nodes().iter().filter(|node| node.op.is_view()) {
            sizes.owners[node.outputs[0].index()] = sizes.owner(node.inputs[0]);
        }
        sizes
    }

    /// The value whose memory `value` is a view of, which may be itself.
    pub fn owner(&self, value: ValueId) -> ValueId {
        self.owners[value.index()]
    }

    pub fn bytes(&self, value: ValueId) -> u64 {
        self.bytes[value.index()]
    }

    pub fn total(&self, values: impl Iterator<Item = ValueId>) -> u64 {
        values.map(|value| self.bytes(value)).fold(0, u64::saturating_add)
    }
}

/// For each value, whether it depends on one of `sources`.
pub(crate) fn dependents(graph: &Graph, sources: &[ValueId]) -> Vec<bool> {
    let mut depends = vec![false; graph.value_count()];
    sources.iter().for_each(|source| depends[source.index()] = true);
    for node in graph.nodes() {
        let any = node.inputs.iter().any(|input| depends[input.index()]);
        node.outputs.iter().for_each(|output| depends[output.index()] = any);
    }
    depends
}

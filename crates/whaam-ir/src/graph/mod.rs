//! Graphs: lists of nodes in topological order, each of which applies one op to earlier values.
//!
//! Values are in SSA form: each is defined once and never changes. A value is a small index, so an
//! analysis keeps its facts in a plain vector of [`Graph::value_count`] entries. Passes do not edit
//! a graph in place, but build a new one with a [`Builder`](crate::Builder).
//!
//! `verify.rs` lists the invariants that every graph keeps.

mod origin;
mod program;
mod slice;
mod specialize;
mod verify;

use std::collections::HashSet;
use std::sync::Arc;

pub use self::origin::{Hints, Origin, Phase, Source};
pub use self::program::{Entry, Port, Program, StateSlot, StateUpdate};
use crate::{Dim, Op, Result, TensorType};

/// A value in one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    /// The position of this value in side tables of [`Graph::value_count`] entries.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A graph nested in a node: a branch, a loop's body or a fused group. It sees nothing but its own
/// inputs, so whatever it captures is an operand of the node.
pub type Region = Arc<Graph>;

/// One application of an op.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// The values that it reads.
    pub inputs: Vec<ValueId>,
    /// The values that it defines.
    pub outputs: Vec<ValueId>,
    /// The graphs nested in it.
    pub regions: Vec<Region>,
    /// Where it came from.
    pub origin: Origin,
}

impl Node {
    /// The dimensions among the attributes of this node and of the nodes nested in it.
    pub fn dims(&self) -> Vec<Dim> {
        let mut dims = Vec::new();
        for dim in self.op.clone().dims_mut() {
            dims.push(*dim);
        }
        for nested in self.nested_nodes() {
            dims.append(&mut nested.dims());
        }
        dims
    }

    /// The [measured](Dim::measured) symbols that it mentions. It depends on the nodes that measure
    /// them just as it does on those that define its inputs.
    pub fn measurements(&self) -> Vec<Dim> {
        let is_measured = |dim: &Dim| dim.newest_measurement().is_some();
        let mut dims = self.dims();
        dims.retain(is_measured);
        let mut symbols = Dim::symbols_in(dims);
        symbols.retain(is_measured);
        symbols
    }

    /// The distinct sources of the nodes nested in this node, and of the node itself.
    pub fn sources(&self) -> Vec<Arc<Source>> {
        let mut sources = Vec::new();
        for nested in self.nested_nodes() {
            sources.append(&mut nested.sources());
        }
        if let Some(source) = &self.origin.source {
            sources.push(Arc::clone(source));
        }

        // Two ONNX nodes may have one name, so sources are told apart by their addresses.
        let mut seen = HashSet::new();
        sources.retain(|source| seen.insert(Arc::as_ptr(source)));
        sources
    }

    /// The nodes of its regions, one level down.
    fn nested_nodes(&self) -> impl Iterator<Item = &Self> {
        self.regions.iter().flat_map(|region| region.nodes())
    }
}

#[derive(Clone, Debug)]
struct Value {
    ty: TensorType,
    /// The position of the node that defines it, unless it is an input.
    producer: Option<u32>,
}

/// A pure function from inputs to outputs.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    values: Vec<Value>,
    nodes: Vec<Node>,
    /// The values that the caller gives.
    pub inputs: Vec<ValueId>,
    /// The values that the caller gets.
    pub outputs: Vec<ValueId>,
}

impl Graph {
    /// The nodes, each after all that it reads from.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The length of a side table with one entry per value.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The type of `value`.
    pub fn ty(&self, value: ValueId) -> &TensorType {
        &self.values[value.index()].ty
    }

    /// The position of the node that defines `value`, unless it is an input.
    pub fn producer_index(&self, value: ValueId) -> Option<usize> {
        self.values[value.index()].producer.map(|index| index as usize)
    }

    /// The node that defines `value`, unless it is an input.
    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        self.producer_index(value).map(|index| &self.nodes[index])
    }

    /// Whether `value` is a result of `op`, or a [view](Op::is_view) of one.
    pub fn comes_from(&self, mut value: ValueId, op: &Op) -> bool {
        while let Some(node) = self.producer(value) {
            if !node.op.is_view() {
                return node.op == *op;
            }
            value = node.inputs[0];
        }
        false
    }

    /// How often each value is read, by a node or as an output.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.value_count()];
        for node in &self.nodes {
            for input in &node.inputs {
                counts[input.index()] += 1;
            }
        }
        for output in &self.outputs {
            counts[output.index()] += 1;
        }
        counts
    }

    /// Whether a node outside its regions [measures](Op::measures) a symbol.
    pub fn measures(&self) -> bool {
        self.nodes.iter().any(|node| !node.op.measures().is_empty())
    }

    /// This graph with `rewrite` applied to its branches and loop bodies, one level down. Fused
    /// groups are left alone, since each is already one kernel.
    pub fn with_bodies(mut self, mut rewrite: impl FnMut(Self) -> Result<Self>) -> Result<Self> {
        self.rewrite_bodies(&mut rewrite)?;
        Ok(self)
    }

    fn rewrite_bodies(&mut self, rewrite: &mut dyn FnMut(Self) -> Result<Self>) -> Result<()> {
        for node in &mut self.nodes {
            if node.op == Op::Fused {
                continue;
            }
            for region in &mut node.regions {
                *region = Arc::new(rewrite(Self::clone(region))?);
            }
        }
        Ok(())
    }

    pub(crate) fn push_input(&mut self, ty: TensorType) -> ValueId {
        let value = self.push_value(ty, None);
        self.inputs.push(value);
        value
    }

    /// Appends `node` with fresh outputs of the given types, and returns those.
    pub(crate) fn push_node(&mut self, mut node: Node, types: Vec<TensorType>) -> &[ValueId] {
        let index = self.nodes.len();
        node.outputs.clear();
        for ty in types {
            node.outputs.push(self.push_value(ty, Some(index as u32)));
        }
        self.nodes.push(node);
        &self.nodes[index].outputs
    }

    fn push_value(&mut self, ty: TensorType, producer: Option<u32>) -> ValueId {
        let value = ValueId(self.values.len() as u32);
        self.values.push(Value { ty, producer });
        value
    }
}

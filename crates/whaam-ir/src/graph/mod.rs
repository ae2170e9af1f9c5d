//! Graphs: SSA values defined by nodes in topological order.

pub(crate) mod program;
mod verify;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use crate::{Bindings, Builder, Dim, Error, Op, Result, TensorType};

/// A value in one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    /// The position of this value in side tables of [`Graph::value_count`] entries.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A graph nested in a node. It sees nothing but its own inputs, so captures are explicit.
pub type Region = Arc<Graph>;

/// The part of a training step that a node belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// The model and its loss.
    #[default]
    Forward,
    /// Parts of the model that are computed again, so that their results need not be kept.
    Recompute,
    /// The gradients.
    Backward,
    /// The optimiser.
    Update,
}

/// Something that the user knows by name: an ONNX node, the loss or the optimiser.
#[derive(Debug, PartialEq, Eq)]
pub struct Source {
    /// The name.
    pub name: String,
    /// The ONNX op type, if this is an ONNX node.
    pub op_type: Option<String>,
    /// What its annotations ask of the compiler.
    pub hints: Hints,
}

/// Wishes that do not change results.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// Whether the backward pass computes the results again, or keeps them.
    pub recomputes: Option<bool>,
    /// Its stage in a pipeline.
    pub stage: Option<i64>,
    /// The patterns that leave the node alone.
    pub excluded_patterns: Vec<String>,
}

/// Where a node came from. Rewrites and gradients inherit it.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// What the node computes a part of.
    pub source: Option<Arc<Source>>,
    /// The part of the step.
    pub phase: Phase,
}

impl Origin {
    /// The origin of nodes that come from no ONNX node.
    pub fn named(name: &str, phase: Phase) -> Self {
        let source = Source { name: name.into(), op_type: None, hints: Hints::default() };
        Self { source: Some(Arc::new(source)), phase }
    }

    /// The hints of its source.
    pub fn hints(&self) -> Option<&Hints> {
        self.source.as_ref().map(|source| &source.hints)
    }

    /// Adds this origin to the message of `error`.
    pub fn blame(&self, error: Error) -> Error {
        match &self.source {
            Some(source) => error.within(source),
            None => error,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.op_type {
            Some(op_type) => write!(f, "node '{}' ({op_type})", self.name),
            None => f.write_str(&self.name),
        }
    }
}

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
        let mut dims: Vec<_> = self.op.clone().dims_mut().into_iter().map(|dim| *dim).collect();
        dims.extend(self.regions.iter().flat_map(|region| region.nodes()).flat_map(Self::dims));
        dims
    }

    /// The measured symbols that it mentions. It depends on their nodes as it does on its inputs.
    pub fn measurements(&self) -> Vec<Dim> {
        let is_measured = |dim: &Dim| dim.newest_measurement().is_some();
        Dim::symbols_in(self.dims().into_iter().filter(is_measured))
            .into_iter()
            .filter(is_measured)
            .collect()
    }

    /// The distinct sources of this node and of the nodes nested in it.
    pub fn sources(&self) -> Vec<Arc<Source>> {
        let nested = self.regions.iter().flat_map(|region| region.nodes()).flat_map(Self::sources);
        let mut seen = HashSet::new();
        nested
            .chain(self.origin.source.clone())
            .filter(|source| seen.insert(Arc::as_ptr(source)))
            .collect()
    }
}

#[derive(Clone, Debug)]
struct Value {
    ty: TensorType,
    producer: Option<u32>,
}

/// A pure function from inputs to outputs. Nothing in it mutates.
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

    /// Whether `value` is a result of `op`, or a view of one.
    pub fn comes_from(&self, value: ValueId, op: &Op) -> bool {
        let mut nodes = std::iter::successors(self.producer(value), |node| {
            self.producer(*node.inputs.first()?)
        });
        nodes.find(|node| !node.op.is_view()).is_some_and(|node| node.op == *op)
    }

    /// How often each value is read, by a node or as an output.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.value_count()];
        for value in self.nodes.iter().flat_map(|node| &node.inputs).chain(&self.outputs) {
            counts[value.index()] += 1;
        }
        counts
    }

    /// Whether one of its own nodes measures a symbol.
    pub fn measures(&self) -> bool {
        self.nodes.iter().any(|node| !node.op.measures().is_empty())
    }

    /// This graph with `rewrite` applied to the branches and loop bodies of its own nodes.
    pub fn with_bodies(mut self, mut rewrite: impl FnMut(Self) -> Result<Self>) -> Result<Self> {
        for region in self
            .nodes
            .iter_mut()
            .filter(|node| node.op != Op::Fused)
            .flat_map(|node| &mut node.regions)
        {
            *region = rewrite(Self::clone(region))?.into();
        }
        Ok(self)
    }

    /// This graph with [`Op::IsTraining`] as a constant, in its regions too.
    pub fn with_mode(mut self, is_training: bool) -> Result<Self> {
        for node in self.nodes.iter_mut().filter(|node| node.op == Op::IsTraining) {
            node.op = Op::Const(crate::Tensor::new(&[is_training], &[])?);
        }
        self.with_bodies(|body| body.with_mode(is_training))
    }

    /// The positions of the nodes that `outputs` need, and for each value whether they do.
    fn requirements(&self, outputs: &[ValueId]) -> (Vec<usize>, Vec<bool>) {
        let (mut needed, mut is_input) =
            (vec![false; self.value_count()], vec![false; self.value_count()]);
        outputs.iter().for_each(|output| needed[output.index()] = true);
        self.inputs.iter().for_each(|input| is_input[input.index()] = true);
        let (mut order, mut symbols, measures) = (Vec::new(), HashSet::new(), self.measures());
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let supplies =
                node.op.measures().iter().filter(|&symbol| symbols.remove(symbol)).count() > 0;
            if supplies
                || node
                    .outputs
                    .iter()
                    .any(|output| needed[output.index()] && !is_input[output.index()])
            {
                symbols.extend(measures.then(|| node.measurements()).into_iter().flatten());
                node.inputs.iter().for_each(|input| needed[input.index()] = true);
                order.push(index);
            }
        }
        order.reverse();
        (order, needed)
    }

    /// For each value, whether `outputs` need it.
    pub fn needed(&self, outputs: &[ValueId]) -> Vec<bool> {
        self.requirements(outputs).1
    }

    /// The part of this graph that `outputs` need. All inputs stay, even those that a node defines.
    pub fn sliced(&self, outputs: &[ValueId]) -> Self {
        self.reordered(&self.requirements(outputs).0, outputs)
    }

    /// A graph of the nodes at these positions, which must be in a topological order.
    pub fn reordered(&self, order: &[usize], outputs: &[ValueId]) -> Self {
        self.extract(&self.inputs, order, outputs)
    }

    /// Like [`reordered`](Self::reordered), with any values as the inputs.
    pub fn extract(&self, inputs: &[ValueId], order: &[usize], outputs: &[ValueId]) -> Self {
        let mut graph = Self::default();
        let mut renamed = HashMap::with_capacity(inputs.len() + order.len());
        // A value that is not defined stays so, for the verifier to report.
        let look_up = |renamed: &HashMap<ValueId, ValueId>, values: &[ValueId]| {
            values
                .iter()
                .map(|old| renamed.get(old).copied().unwrap_or(ValueId(u32::MAX)))
                .collect()
        };
        for &input in inputs {
            renamed.insert(input, graph.push_input(self.ty(input).clone()));
        }
        for node in order.iter().map(|&index| &self.nodes[index]) {
            let types = node.outputs.iter().map(|&output| self.ty(output).clone()).collect();
            let copy = Node { inputs: look_up(&renamed, &node.inputs), ..node.clone() };
            let outputs = graph.push_node(copy, types);
            renamed.extend(node.outputs.iter().copied().zip(outputs.iter().copied()));
        }
        graph.outputs = look_up(&renamed, outputs);
        graph
    }

    /// This graph with a number for every dimension, checked again by the type rules.
    pub fn bound(&self, bindings: &mut Bindings) -> Result<Self> {
        let builder = Builder::default();
        let mut inputs = Vec::new();
        for &input in &self.inputs {
            let mut ty = self.ty(input).clone();
            for dim in &mut ty.shape {
                *dim = bindings.eval(*dim)?;
            }
            inputs.push(builder.input(ty));
        }
        let outputs = builder.replay(self, &inputs, |node, inputs| {
            let mut op = node.op.clone();
            for dim in op.dims_mut() {
                *dim = bindings.eval(*dim)?;
            }
            let regions = node.regions.iter().map(|region| region.bound(bindings).map(Arc::new));
            Ok(builder.node(op, inputs, regions.collect::<Result<_>>()?))
        });
        outputs.and_then(|outputs| builder.finish(&outputs)).map_err(Error::blaming_inputs)
    }

    pub(crate) fn push_input(&mut self, ty: TensorType) -> ValueId {
        let value = self.push_value(ty, None);
        self.inputs.push(value);
        value
    }

    /// Appends `node` with fresh outputs of the given types.
    pub(crate) fn push_node(&mut self, mut node: Node, types: Vec<TensorType>) -> &[ValueId] {
        let index = self.nodes.len();
        node.outputs =
            types.into_iter().map(|ty| self.push_value(ty, Some(index as u32))).collect();
        self.nodes.push(node);
        &self.nodes[index].outputs
    }

    fn push_value(&mut self, ty: TensorType, producer: Option<u32>) -> ValueId {
        self.values.push(Value { ty, producer });
        ValueId(self.values.len() as u32 - 1)
    }
}

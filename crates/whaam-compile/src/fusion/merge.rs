//! The pass `merge-groups`, for a device that generates its kernels. It joins a fused group with the
//! norms, sums and other groups that read its results or its operands, so that these cost no pass over
//! memory:
//!
//! ```text
//! sum = Add(x, residual)                  dx, dscale, dbias = LayerNormGrad(..., dy)
//! y   = LayerNorm(sum, ...)               dprevious_bias    = SumTo(dx)
//! ```
//!
//! Clusters grow forwards, and are numbered as they start. A value's *rank* is the highest number of
//! any cluster that it depends on. A node joins a cluster only if all its other inputs have a lower
//! rank, so a cluster depends only on earlier ones, and none can be part of a cycle.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use whaam_ir::{
    Builder, Composite, DType, Dim, Graph, Node, Op, Phase, Reduction, Result, Shape, Val, ValueId,
    element_count,
};

use super::{MAX_FUSED_INPUTS, MAX_FUSED_NODES};
use crate::KernelSet;
use crate::analysis::ValueTable;

/// The longest rows that a kernel can both reduce and add to the sums of their columns.
pub const MAX_WIDTH_BESIDE_SUMS: usize = 4096;
/// The most ops in one cluster.
const MAX_OPS: usize = 2 * MAX_FUSED_NODES;

/// What a kernel does, as far as that decides what else it can do.
#[derive(Clone)]
struct Form {
    /// It visits each position of this shape.
    shape: Shape,
    /// Whether it reduces along the last axis, and goes on with the result.
    reduces_rows: bool,
    /// If it ends in sums, their shape.
    sum_shape: Option<Shape>,
    op_count: usize,
    input_count: usize,
}

impl Form {
    /// The form of `node` alone, if it can be in a cluster.
    fn of(graph: &Graph, kernels: &dyn KernelSet, node: &Node) -> Option<Self> {
        let first_input = graph.ty(*node.inputs.first()?);
        let output = graph.ty(node.outputs[0]);
        let mut form = Self {
            shape: first_input.shape.clone(),
            reduces_rows: false,
            sum_shape: None,
            op_count: 1,
            input_count: node.inputs.len(),
        };
        match &node.op {
            Op::Fused => {
                let body = &node.regions[0];
                let reduction = body.nodes().iter().find(|node| is_reduction(&node.op));
                let widest = reduction.map_or(body.outputs[0], |reduction| reduction.inputs[0]);
                form.shape = body.ty(widest).shape.clone();
                form.reduces_rows = reduction.is_some();
                form.op_count = body.nodes().len();
            }
            Op::Composite(Composite::LayerNorm { .. }) => form.reduces_rows = true,
            Op::Composite(Composite::LayerNormGrad { .. }) => {
                form.reduces_rows = true;
                form.sum_shape = Some(graph.ty(node.outputs[1]).shape.clone());
            }
            // A sum of each row is left to the first pass.
            Op::SumTo(_) | Op::Reduce(Reduction::Sum, _)
                if output.dtype == DType::F32 && !keeps_rows(&form.shape, &output.shape) =>
            {
                form.sum_shape = Some(output.shape.clone());
            }
            op if op.is_elementwise() => {}
            _ => return None,
        }
        (kernels.has_kernel(graph, node) && form.fits(kernels)).then_some(form)
    }

    fn fits(&self, kernels: &dyn KernelSet) -> bool {
        if self.op_count > MAX_OPS || self.input_count > 2 * MAX_FUSED_INPUTS {
            return false;
        }
        if !self.reduces_rows {
            return true;
        }
        let last_axis = self.shape.len() - 1;
        let Some(width) = self.shape[last_axis].size().filter(|&width| width >= 2) else {
            return false;
        };
        match &self.sum_shape {
            Some(shape) => {
                let is_one_row =
                    shape.last() == self.shape.last() && element_count(shape) == width.into();
                is_one_row && width <= MAX_WIDTH_BESIDE_SUMS
            }
            None => width <= kernels.widest_fused_row(),
        }
    }

    /// The form of one kernel that does the work of both, if there is one.
    fn with(&self, other: &Self, kernels: &dyn KernelSet) -> Option<Self> {
        let both_sum = self.sum_shape.is_some() && other.sum_shape.is_some();
        if self.shape != other.shape || (both_sum && self.sum_shape != other.sum_shape) {
            return None;
        }
        let joined = Self {
            shape: self.shape.clone(),
            reduces_rows: self.reduces_rows || other.reduces_rows,
            sum_shape: self.sum_shape.clone().or(other.sum_shape.clone()),
            op_count: self.op_count + other.op_count,
            input_count: self.input_count + other.input_count,
        };
        joined.fits(kernels).then_some(joined)
    }
}

fn is_reduction(op: &Op) -> bool {
    matches!(op, Op::Reduce(..) | Op::SumTo(_))
}

/// Whether a sum from `shape` to `target` keeps all axes before the last.
fn keeps_rows(shape: &[Dim], target: &[Dim]) -> bool {
    let leading = shape.len().saturating_sub(1);
    target.len() == shape.len() && target[..leading] == shape[..leading]
}

struct Cluster {
    /// The indices of its nodes, in order.
    members: Vec<usize>,
    form: Form,
    phase: Phase,
}

/// The stored value that `value` is the widened form of, or else itself.
fn unwidened(graph: &Graph, value: ValueId) -> ValueId {
    match graph.producer(value) {
        Some(node) if node.op == Op::Widen => node.inputs[0],
        _ => value,
    }
}

/// The walk that puts nodes into clusters.
struct Finder<'g> {
    graph: &'g Graph,
    kernels: &'g dyn KernelSet,
    clusters: Vec<Cluster>,
    ranks: ValueTable<Option<usize>>,
    /// Whether the cluster of a value's rank computes it, at each position that it visits.
    is_at_hand: ValueTable<bool>,
    /// For each stored value, the latest cluster that reads it.
    last_reader: ValueTable<Option<usize>>,
}

impl<'g> Finder<'g> {
    /// The clusters of more than one node.
    fn run(graph: &'g Graph, kernels: &'g dyn KernelSet) -> Vec<Cluster> {
        let mut finder = Self {
            graph,
            kernels,
            clusters: Vec::new(),
            ranks: ValueTable::new(graph, None),
            is_at_hand: ValueTable::new(graph, false),
            last_reader: ValueTable::new(graph, None),
        };
        for (index, node) in graph.nodes().iter().enumerate() {
            let rank = node.inputs.iter().map(|&input| finder.ranks[input]).max().flatten();
            let number = finder.place(index, rank);
            finder.ranks.set_all(&node.outputs, number.or(rank));
            let Some(number) = number else { continue };

            for &output in &node.outputs {
                finder.is_at_hand[output] = !is_reduction(&node.op)
                    && graph.ty(output).shape == finder.clusters[number].form.shape;
            }
            for &input in &node.inputs {
                finder.last_reader[unwidened(graph, input)] = Some(number);
            }
        }
        finder.clusters.retain(|cluster| cluster.members.len() > 1);
        finder.clusters
    }

    /// Puts the node at `index`, whose inputs have at most this `rank`, into a cluster if it can be in
    /// one, and returns that cluster's number.
    fn place(&mut self, index: usize, rank: Option<usize>) -> Option<usize> {
        let node = &self.graph.nodes()[index];
        let form = Form::of(self.graph, self.kernels, node)?;
        let phase = node.origin.phase;

        // An update is best left alone, to overwrite its state as soon as it may.
        if phase != Phase::Update || is_reduction(&node.op) {
            let candidates = [self.producer_of(node, rank), self.sibling_of(node, rank)];
            for number in candidates.into_iter().flatten() {
                let cluster = &mut self.clusters[number];
                if cluster.phase == phase
                    && let Some(joined) = cluster.form.with(&form, self.kernels)
                {
                    cluster.form = joined;
                    cluster.members.push(index);
                    return Some(number);
                }
            }
        }
        // Alone, this Cast may become a part of the kernel before it.
        if node.op == Op::Cast(DType::BF16) {
            return None;
        }
        self.clusters.push(Cluster { members: vec![index], form, phase });
        Some(self.clusters.len() - 1)
    }

    /// The cluster of `rank`, if `node` needs nothing of it but what it has at hand.
    fn producer_of(&self, node: &Node, rank: Option<usize>) -> Option<usize> {
        let is_ready = |&input: &ValueId| {
            self.ranks[input] < rank || self.is_at_hand[unwidened(self.graph, input)]
        };
        if node.inputs.iter().all(is_ready) { rank } else { None }
    }

    /// A cluster that loads a tensor which `node` loads too, and that would not have to wait for it.
    fn sibling_of(&self, node: &Node, rank: Option<usize>) -> Option<usize> {
        let graph = self.graph;
        let stored: Vec<_> = node.inputs.iter().map(|&input| unwidened(graph, input)).collect();
        let is_computed =
            |value: ValueId| graph.producer(value).is_some_and(|node| !node.op.is_view());
        let computed = stored.iter().filter(|&&value| is_computed(value));
        let number = computed.filter_map(|&value| self.last_reader[value]).max()?;

        let start = Some(self.clusters[number].members[0]);
        let exist_already = stored.iter().all(|&value| graph.producer_index(value) < start);
        (rank < Some(number) && exist_already && node.op != Op::Cast(DType::BF16)).then_some(number)
    }
}

/// Replaces each cluster by one `Fused` node.
pub(crate) fn merge_groups(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    // A node that waits for its cluster could end up after one that needs a size which it measures.
    if graph.measures() {
        return Ok(graph);
    }
    let clusters = Finder::run(&graph, kernels);
    let units = Units::new(&graph, &clusters);

    let builder = Builder::default();
    let mut new_values: HashMap<ValueId, Val<'_>> =
        graph.inputs.iter().copied().zip(builder.inputs_like(&graph)).collect();
    let cluster_at: HashMap<usize, &Cluster> =
        clusters.iter().map(|cluster| (cluster.members[0], cluster)).collect();
    for unit in units.in_order() {
        let node = &graph.nodes()[unit];
        builder.set_origin(node.origin.clone());
        if let Some(cluster) = cluster_at.get(&unit) {
            let Body { graph: body, inputs, outputs } = units.body_of(cluster)?;
            let inputs: Vec<_> = inputs.iter().map(|input| new_values[input]).collect();
            let results = builder.node(Op::Fused, &inputs, vec![body.into()]);
            new_values.extend(outputs.into_iter().zip(results));
        } else if node.op != Op::Widen || new_values.contains_key(&node.inputs[0]) {
            // The Widen that is left out had readers only in its operand's cluster.
            let inputs: Vec<_> = node.inputs.iter().map(|input| new_values[input]).collect();
            new_values.extend(node.outputs.iter().copied().zip(builder.copy(node, &inputs)));
        }
        builder.check()?;
    }
    let outputs: Vec<_> = graph.outputs.iter().map(|output| new_values[output]).collect();
    builder.finish(&outputs)
}

/// A cluster as a graph, with the outer values that it takes and gives.
struct Body {
    graph: Graph,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

/// A graph in which each cluster counts as one node, a *unit*, with the index of its first member.
struct Units<'g> {
    graph: &'g Graph,
    /// For each node, its unit.
    unit_of: Vec<usize>,
    /// Whether a value is read outside the unit that makes it.
    is_exported: ValueTable<bool>,
}

impl<'g> Units<'g> {
    fn new(graph: &'g Graph, clusters: &[Cluster]) -> Self {
        let mut unit_of: Vec<usize> = (0..graph.nodes().len()).collect();
        for cluster in clusters {
            for &member in &cluster.members {
                unit_of[member] = cluster.members[0];
            }
        }
        let mut units = Self { graph, unit_of, is_exported: ValueTable::new(graph, false) };

        for &output in &graph.outputs {
            units.is_exported[unwidened(graph, output)] = true;
        }
        for (index, node) in graph.nodes().iter().enumerate() {
            for &input in &node.inputs {
                let is_read_here = node.op != Op::Widen;
                if is_read_here && !units.is_made_in(units.unit_of[index], input) {
                    units.is_exported[unwidened(graph, input)] = true;
                }
            }
        }
        units
    }

    fn is_made_in(&self, unit: usize, value: ValueId) -> bool {
        let producer = self.graph.producer_index(unwidened(self.graph, value));
        producer.is_some_and(|producer| self.unit_of[producer] == unit)
    }

    /// All units, each after those that it reads, and otherwise in the graph's order.
    fn in_order(&self) -> Vec<usize> {
        let node_count = self.unit_of.len();
        let mut readers = vec![Vec::new(); node_count];
        let mut waiting_for = vec![0; node_count];
        for (node, &unit) in self.graph.nodes().iter().zip(&self.unit_of) {
            for &input in &node.inputs {
                if let Some(producer) = self.graph.producer_index(input)
                    && !self.is_made_in(unit, input)
                {
                    readers[self.unit_of[producer]].push(unit);
                    waiting_for[unit] += 1;
                }
            }
        }

        let is_ready = |&index: &usize| self.unit_of[index] == index && waiting_for[index] == 0;
        let mut ready: BinaryHeap<_> = (0..node_count).filter(is_ready).map(Reverse).collect();
        let mut order = Vec::new();
        while let Some(Reverse(unit)) = ready.pop() {
            order.push(unit);
            for &reader in &readers[unit] {
                waiting_for[reader] -= 1;
                if waiting_for[reader] == 0 {
                    ready.push(Reverse(reader));
                }
            }
        }
        order
    }

    fn body_of(&self, cluster: &Cluster) -> Result<Body> {
        let graph = self.graph;
        let mut nodes = cluster.members.clone();
        let mut inputs = Vec::new();
        let mut outputs: Vec<ValueId> = Vec::new();
        for &member in &cluster.members {
            let node = &graph.nodes()[member];
            for &input in &node.inputs {
                if self.is_made_in(cluster.members[0], input) {
                    // This brings in a Widen between two members.
                    nodes.extend(graph.producer_index(input));
                } else if !inputs.contains(&input) {
                    inputs.push(input);
                }
            }
            outputs.extend(node.outputs.iter().filter(|&&output| self.is_exported[output]));
        }
        nodes.sort();
        nodes.dedup();
        // The first result decides the layout of the others.
        outputs.sort_by_key(|&output| graph.ty(output).shape != cluster.form.shape);

        let nested = graph.extract(&inputs, &nodes, &outputs);
        let builder = Builder::default();
        let results = builder.replay(&nested, &builder.inputs_like(&nested), |node, inputs| {
            if node.op == Op::Fused {
                builder.inline(&node.regions[0], inputs)
            } else {
                Ok(builder.copy(node, inputs))
            }
        })?;
        Ok(Body { graph: builder.finish(&results)?, inputs, outputs })
    }
}

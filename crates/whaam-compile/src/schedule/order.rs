//! The scheduler, which chooses the order of a graph's nodes.
//!
//! It is a list scheduler: of the nodes whose inputs exist, it runs the one with the best
//! [`Priority`], and of equal ones the one that was built first. The order of building is a good
//! default, since autodiff emits the backward pass in the reverse order of the forward pass. It is
//! left for three reasons:
//!
//! - **Memory.** A node that frees more than it allocates runs as soon as it can. So does the update
//!   of each weight, which frees the weight's gradient. In the order of building, all gradients
//!   would be live at once.
//! - **Updates in place.** The graph has no mutation: a weight's next value is just another value.
//!   To be computed straight into the weight's memory, it must wait for all readers of the old value
//!   (`dx = dy · wᵀ` before `w -= rate · dw`), and for every node that can fail.
//! - **Epilogues.** A back end can apply an elementwise op to each tile of a matmul's result while
//!   that is in the cache, but only if no other kernel comes between the two.
//!
//! Only the dependencies on data are needed for right results. The binder checks each write in
//! place for itself, and falls back on a temporary where the order does not allow it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use whaam_ir::{Composite, Graph, Node, Op, Phase, ValueId};

use super::Schedule;
use crate::analysis::{MemoryEstimate, ValueTable};

/// The position of the gradient among Adam's inputs, after the weight and its two moments.
const ADAM_GRADIENT: usize = 3;

/// The indices of the schedule's nodes, in the order in which they should run. `fallible` says for
/// each node whether it can fail.
pub(super) fn order_nodes(schedule: &Schedule, fallible: &[bool]) -> Vec<usize> {
    Scheduler::new(schedule, fallible).run()
}

/// How soon a node whose inputs exist should run, from the soonest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    /// It needs no kernel, or it can be the epilogue of the matmul that just ran.
    Immediate,
    /// It frees memory, or belongs to the optimiser's update.
    Eager,
    /// Nothing speaks for running it ahead of its turn.
    InOrder,
    /// It would overwrite state too early. If nothing else is left it runs all the same, as when
    /// two updates each read the other's old value. Its result then goes through a temporary.
    Held,
}

/// An entry of the queue of ready nodes. The least runs first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    priority: Priority,
    node: usize,
}

/// Edges of the form "this node runs before that one", which are removed as nodes run.
struct Dependencies {
    /// For each node, the nodes that wait for it.
    successors: Vec<Vec<usize>>,
    /// For each node, the number of its edges from nodes that have not run.
    waiting_for: Vec<usize>,
}

impl Dependencies {
    fn new(node_count: usize) -> Self {
        Self { successors: vec![Vec::new(); node_count], waiting_for: vec![0; node_count] }
    }

    fn add(&mut self, before: usize, after: usize) {
        // An update reads the state that it overwrites, and must not wait for itself.
        if before != after {
            self.successors[before].push(after);
            self.waiting_for[after] += 1;
        }
    }

    fn are_met(&self, node: usize) -> bool {
        self.waiting_for[node] == 0
    }

    /// Removes the edges from `node`, and returns the nodes that they led to.
    fn release(&mut self, node: usize) -> Vec<usize> {
        let successors = std::mem::take(&mut self.successors[node]);
        for &successor in &successors {
            self.waiting_for[successor] -= 1;
        }
        successors
    }
}

/// Each node waits for the producers of its inputs.
fn data_dependencies(graph: &Graph) -> Dependencies {
    let mut dependencies = Dependencies::new(graph.nodes().len());
    let mut measured_by = HashMap::new();
    for (index, node) in graph.nodes().iter().enumerate() {
        // A node may also mention a dimension that an earlier one measures from data. Looking for
        // those is slow, and most graphs have none.
        if !measured_by.is_empty() {
            for symbol in node.measurements() {
                if let Some(&measurer) = measured_by.get(&symbol) {
                    dependencies.add(measurer, index);
                }
            }
        }
        for &symbol in node.op.measures() {
            measured_by.insert(symbol, index);
        }

        for &input in &node.inputs {
            if let Some(producer) = graph.producer_index(input) {
                dependencies.add(producer, index);
            }
        }
    }
    dependencies
}

/// A node that computes the next value of a slot of state.
#[derive(Clone, Copy)]
struct StateWriter {
    node: usize,
    /// The matmul that computes the gradient, if the update can be its epilogue.
    gradient_matmul: Option<usize>,
}

impl StateWriter {
    fn wait_for(self, predecessor: usize, dependencies: &mut Dependencies) {
        dependencies.add(predecessor, self.node);
        // The matmul waits as long as the update, so that the two become ready together. Fused,
        // they never store the gradient.
        if let Some(matmul) = self.gradient_matmul
            && predecessor != self.node
        {
            dependencies.add(predecessor, matmul);
        }
    }
}

/// Each update of state waits for the readers of the old value, and for the commit point.
///
/// The commit point is an extra node after the graph's own, which waits for all that can fail.
/// These edges are derived here, after the passes, so no rewrite has to carry them along.
fn state_dependencies(
    schedule: &Schedule,
    memory: &MemoryEstimate,
    fallible: &[bool],
) -> Dependencies {
    let graph = &schedule.graph;
    let nodes = graph.nodes();
    let commit = nodes.len();
    let mut dependencies = Dependencies::new(nodes.len() + 1);

    let use_counts = graph.use_counts();
    let gradient_matmul = |update: &Node| {
        if update.op != Op::Composite(Composite::Adam) || !schedule.options.fuse_epilogues {
            return None;
        }
        let gradient = memory.owner(update.inputs[ADAM_GRADIENT]);
        let producer = graph.producer_index(gradient)?;
        let is_read_once = use_counts[gradient.index()] == 1;
        (nodes[producer].op.is_matmul_like() && !fallible[producer] && is_read_once)
            .then_some(producer)
    };

    // For each value of state, and each view of one, the node that overwrites its memory.
    let mut writers = HashMap::<ValueId, StateWriter>::new();
    let any_fallible = fallible.contains(&true);
    for update in schedule.updates() {
        let Some(node) = graph.producer_index(update.value) else { continue };
        let writer = StateWriter { node, gradient_matmul: gradient_matmul(&nodes[node]) };
        writers.insert(schedule.state()[update.slot], writer);
        // A writer that can fail is itself one of those that the commit point waits for.
        if any_fallible && !fallible[node] {
            writer.wait_for(commit, &mut dependencies);
        }
    }

    for (index, node) in nodes.iter().enumerate() {
        for input in &node.inputs {
            if let Some(writer) = writers.get(input) {
                writer.wait_for(index, &mut dependencies);
            }
        }
        if node.op.is_view()
            && let Some(&writer) = writers.get(&node.inputs[0])
        {
            writers.insert(node.outputs[0], writer);
        }
        if fallible[index] {
            dependencies.add(index, commit);
        }
    }
    dependencies
}

/// For each value that owns memory, the nodes that read it or a view of it, from the last.
fn readers_of_memory(graph: &Graph, memory: &MemoryEstimate) -> ValueTable<Vec<usize>> {
    let mut readers = ValueTable::new(graph, Vec::new());

    // Inputs and outputs are never freed, so they get a reader that never runs.
    let never = graph.nodes().len();
    for &value in graph.inputs.iter().chain(&graph.outputs) {
        readers[memory.owner(value)].push(never);
    }

    // Nodes mostly run from the first, so this order lets them be removed from the end of a list.
    // A view touches no memory. Those that read the view do.
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if !node.op.is_view() {
            for &input in &node.inputs {
                readers[memory.owner(input)].push(index);
            }
        }
    }
    readers
}

/// Whether `node` is a constant, or a view of a constant or of an input, and so needs no kernel.
fn is_free(graph: &Graph, memory: &MemoryEstimate, node: &Node) -> bool {
    let is_constant = |source: &Node| source.inputs.is_empty() && source.regions.is_empty();
    let source = graph.producer(memory.owner(node.outputs[0]));
    !node.op.is_check() && source.is_none_or(is_constant)
}

/// Whether the op may be part of an epilogue.
fn fits_in_epilogue(op: &Op) -> bool {
    op.is_elementwise()
        || matches!(
            op,
            Op::Fused
                | Op::Reshape(_)
                | Op::Permute(_)
                | Op::Widen
                | Op::Composite(Composite::Adam)
        )
}

struct Scheduler<'a> {
    graph: &'a Graph,
    memory: MemoryEstimate,
    fuses_epilogues: bool,
    /// What a node must wait for.
    data: Dependencies,
    /// What a node should wait for, to update state in place.
    state: Dependencies,
    /// For each value that owns memory, the nodes still to run that read it or a view of it.
    readers: ValueTable<Vec<usize>>,
    /// A node is queued again whenever its priority may have improved, which is cheaper than
    /// updating its entry. Entries of nodes that have run are skipped.
    ready: BinaryHeap<Reverse<Candidate>>,
    has_run: Vec<bool>,
    /// Whether the latest nodes are a matmul and nothing but possible parts of its epilogue.
    epilogue_is_open: bool,
    /// Whether that matmul is the input's gradient of a convolution, whose kernel may sum its result.
    epilogue_may_sum: bool,
}

impl<'a> Scheduler<'a> {
    fn new(schedule: &'a Schedule, fallible: &[bool]) -> Self {
        let graph = &schedule.graph;
        let memory = MemoryEstimate::of(graph);
        Self {
            graph,
            fuses_epilogues: schedule.options.fuse_epilogues,
            data: data_dependencies(graph),
            state: state_dependencies(schedule, &memory, fallible),
            readers: readers_of_memory(graph, &memory),
            memory,
            ready: BinaryHeap::new(),
            has_run: vec![false; graph.nodes().len()],
            epilogue_is_open: false,
            epilogue_may_sum: false,
        }
    }

    fn run(mut self) -> Vec<usize> {
        for node in 0..self.graph.nodes().len() {
            self.enqueue_if_ready(node);
        }

        let mut order = Vec::new();
        while let Some(Reverse(Candidate { node, .. })) = self.ready.pop() {
            if !self.has_run[node] {
                self.has_run[node] = true;
                order.push(node);
                self.enqueue_after(node);
            }
        }
        order
    }

    /// Records that `node` has run, and queues the nodes that this makes ready or more urgent.
    fn enqueue_after(&mut self, node: usize) {
        let mut affected = self.data.release(node);
        self.extend_epilogue(node, &affected);
        affected.extend(self.state.release(node));
        affected.extend(self.finish_reads(node));

        // The commit point is not a real node. It passes as soon as it can.
        let commit = self.graph.nodes().len();
        affected.retain(|&other| other != commit);
        if self.state.are_met(commit) {
            affected.extend(self.state.release(commit));
        }

        for other in affected {
            self.enqueue_if_ready(other);
        }
    }

    /// If `node` starts or continues an epilogue, puts those of its `consumers` that could go on
    /// with it at the front of the queue.
    fn extend_epilogue(&mut self, node: usize, consumers: &[usize]) {
        let nodes = self.graph.nodes();
        let op = &nodes[node].op;
        let continues = self.epilogue_is_open && fits_in_epilogue(op);
        self.epilogue_is_open = self.fuses_epilogues && (op.is_matmul_like() || continues);
        if !self.epilogue_is_open {
            return;
        }

        if op.is_matmul_like() {
            self.epilogue_may_sum = matches!(op, Op::ConvInputGrad { .. });
        }
        // A sum ends the epilogue, so it must not take the place of an op that could go on with it.
        let takes_sum = self.epilogue_may_sum
            && !consumers.iter().any(|&consumer| fits_in_epilogue(&nodes[consumer].op));

        for &consumer in consumers {
            let consumer_op = &nodes[consumer].op;
            // Repeated this early, a result would be kept just as long as the original.
            if nodes[consumer].origin.phase == Phase::Recompute
                && nodes[node].origin.phase == Phase::Forward
            {
                continue;
            }
            if (fits_in_epilogue(consumer_op) || (takes_sum && matches!(consumer_op, Op::SumTo(_))))
                && self.data.are_met(consumer)
                && self.state.are_met(consumer)
            {
                let candidate = Candidate { priority: Priority::Immediate, node: consumer };
                self.ready.push(Reverse(candidate));
            }
        }
    }

    /// Marks the reads of `node` as done. Returns the nodes that are now the last to read some
    /// memory, and so may have become worth running early.
    fn finish_reads(&mut self, node: usize) -> Vec<usize> {
        let mut last_readers = Vec::new();
        for &input in &self.graph.nodes()[node].inputs {
            let readers = &mut self.readers[self.memory.owner(input)];
            let Some(position) = readers.iter().rposition(|&reader| reader == node) else {
                continue;
            };
            readers.remove(position);

            // One node may read a value several times. The list is sorted, so its ends tell.
            if readers.first() == readers.last() {
                last_readers.extend(readers.last());
            }
        }
        last_readers
    }

    fn enqueue_if_ready(&mut self, node: usize) {
        if self.data.are_met(node) {
            let priority = self.priority(node);
            self.ready.push(Reverse(Candidate { priority, node }));
        }
    }

    fn priority(&self, index: usize) -> Priority {
        let node = &self.graph.nodes()[index];
        if !self.state.are_met(index) {
            Priority::Held
        } else if self.fuses_epilogues && is_free(self.graph, &self.memory, node) {
            // An epilogue's other operands, such as a broadcast bias, must be ready when the matmul
            // ends. Running them at the very start costs nothing.
            Priority::Immediate
        } else if node.origin.phase == Phase::Update || self.frees_memory(index) {
            Priority::Eager
        } else {
            Priority::InOrder
        }
    }

    /// Whether the memory that the node is the last to read exceeds that of its outputs.
    fn frees_memory(&self, index: usize) -> bool {
        let node = &self.graph.nodes()[index];
        if node.op.is_view() {
            return false;
        }

        let mut freed = BTreeSet::new();
        for &input in &node.inputs {
            let owner = self.memory.owner(input);
            if self.readers[owner].iter().all(|&reader| reader == index) {
                freed.insert(owner);
            }
        }
        let allocated_bytes = self.memory.total_bytes(node.outputs.iter().copied());
        self.memory.total_bytes(freed.into_iter()) > allocated_bytes
    }
}

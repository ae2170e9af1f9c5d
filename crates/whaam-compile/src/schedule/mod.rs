//! Orders the nodes of one entry.
//!
//! Nodes keep the order in which they were built, with three exceptions.
//! A node that frees more than it allocates runs as soon as it can. So does each update of state:
//! after the commit point, and after every reader of the value that it overwrites. And what can
//! be the epilogue of a product runs right after it.

pub(crate) mod budget;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use whaam_ir::{Bindings, Composite, Graph, Node, Op, Origin, Phase, Program, Result, ValueId};

use crate::sizes::Sizes;
use crate::{BindOptions, KernelSet, MemoryStrategy, Passes};

/// Whether `node` is a cut.
pub fn is_cut(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::Measure(_) | Op::If | Op::Loop { .. } | Op::While { .. })
        || node.inputs.iter().chain(&node.outputs).any(|&value| !graph.ty(value).dtype.is_plain())
}

/// Two nodes outside the graph, which stand for whoever reads its results.
pub struct Sinks {
    /// Reads the outputs that go to the caller.
    pub outputs: Node,
    /// Reads the next values of state.
    pub updates: Node,
}

/// One entry of a program, with its nodes in the order in which they run.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// Takes the entry's feeds and then all state. Gives its outputs and then the updates.
    pub graph: Graph,
    /// The number of feeds.
    pub feed_count: usize,
    /// The slot of state that each update overwrites.
    pub updated: Vec<usize>,
    /// The commit point: no node from here on can fail, and none before it may write to state.
    pub commit: usize,
    /// What the back end may do when it binds.
    pub options: BindOptions,
}

impl Schedule {
    /// The part of `program` that `entry` needs, yet to be [`compiled`](Self::compiled).
    pub fn for_entry(program: &Program, entry: usize) -> Result<Self> {
        let entry = &program.entries[entry];
        let (updated, updates): (Vec<usize>, Vec<ValueId>) =
            entry.updates.iter().map(|update| (update.slot, update.value)).unzip();
        let mut graph = program.graph.clone();
        let feeds = entry.feeds.iter().map(|&feed| &program.feeds[feed]);
        let ports = feeds.chain(program.state.iter().map(|slot| &slot.port));
        graph.inputs = ports.map(|port| port.value).collect();
        let graph = graph.sliced(&[&entry.outputs[..], &updates].concat());
        Ok(Self::new(graph.with_mode(!entry.evaluates)?, entry.feeds.len(), updated))
    }

    /// `graph` in the order in which it was built.
    pub fn new(graph: Graph, feed_count: usize, updated: Vec<usize>) -> Self {
        Self {
            commit: graph.nodes().len(),
            graph,
            feed_count,
            updated,
            options: BindOptions::default(),
        }
    }

    /// Runs the passes, and orders the result.
    pub fn compiled(
        &self,
        passes: &Passes,
        kernels: &dyn KernelSet,
        savings: &MemoryStrategy,
    ) -> Result<Self> {
        let graph = passes.lower(&self.graph, kernels, savings, self.feed_count)?;
        Self { graph, updated: self.updated.clone(), options: passes.bind_options(), ..*self }
            .ordered(kernels)
    }

    /// Orders the nodes, and finds the commit point.
    pub fn ordered(self, kernels: &dyn KernelSet) -> Result<Self> {
        let mut schedule = self;
        let graph = &schedule.graph;
        // The reference interpreter allocates, so it can fail too.
        let can_fail = |node: &Node| {
            node.op.is_check() || !kernels.has_kernel(graph, node) || is_cut(graph, node)
        };
        let fallible: Vec<bool> = graph.nodes().iter().map(can_fail).collect();
        let order = Scheduler::new(&schedule, &fallible).run();
        schedule.commit = order.iter().rposition(|&node| fallible[node]).map_or(0, |last| last + 1);
        schedule.graph = graph.reordered(&order, &graph.outputs);
        if cfg!(debug_assertions) {
            schedule.graph.verify()?;
        }
        Ok(schedule)
    }

    /// The number of outputs that go to the caller.
    pub fn output_count(&self) -> usize {
        self.graph.outputs.len() - self.updated.len()
    }

    /// Each updated slot with its next value.
    pub fn updates(&self) -> impl Iterator<Item = (usize, ValueId)> {
        self.updated.iter().copied().zip(self.graph.outputs[self.output_count()..].iter().copied())
    }

    /// The nodes that read this schedule's results.
    pub fn sinks(&self) -> Sinks {
        let (outputs, updates) = self.graph.outputs.split_at(self.output_count());
        let reader = |values: &[ValueId]| Node {
            op: Op::Fused,
            inputs: values.into(),
            outputs: Vec::new(),
            regions: Vec::new(),
            origin: Origin { source: None, phase: Phase::Update },
        };
        Sinks { outputs: reader(outputs), updates: reader(updates) }
    }

    /// This schedule with a number for every dimension.
    pub fn bound(&self, bindings: &mut Bindings) -> Result<Self> {
        Ok(Self { graph: self.graph.bound(bindings)?, updated: self.updated.clone(), ..*self })
    }
}

/// For each node, the nodes that wait for it, and the number that it waits for.
struct Edges {
    followers: Vec<Vec<usize>>,
    waiting: Vec<usize>,
}

impl Edges {
    fn new(count: usize) -> Self {
        Self { followers: vec![Vec::new(); count], waiting: vec![0; count] }
    }

    fn add(&mut self, before: usize, after: usize) {
        if before != after {
            self.followers[before].push(after);
            self.waiting[after] += 1;
        }
    }

    /// Marks `node` as done, and returns the nodes that waited for it.
    fn release(&mut self, node: usize) -> Vec<usize> {
        let followers = std::mem::take(&mut self.followers[node]);
        followers.iter().for_each(|&follower| self.waiting[follower] -= 1);
        followers
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// It costs nothing, or the product before it may take it over.
    Immediate,
    Eager,
    InOrder,
    /// It would overwrite state too early. If nothing else is left it runs all the same, and the
    /// back end sends its result through a temporary.
    Held,
}

fn is_product(op: &Op) -> bool {
    matches!(
        op,
        Op::MatMul(_)
            | Op::Conv { .. }
            | Op::ConvInputGrad { .. }
            | Op::ConvWeightGrad { .. }
            | Op::Composite(Composite::LiveMatMul | Composite::QuantizedMatMul(_))
    )
}

/// Whether the op may be part of an epilogue.
fn may_follow(op: &Op) -> bool {
    op.is_elementwise()
        || matches!(
            op,
            Op::Fused | Op::Reshape(_) | Op::Permute(_) | Op::Composite(Composite::Adam)
        )
}

struct Scheduler<'a> {
    nodes: &'a [Node],
    sizes: Sizes,
    /// Whether each node is a constant or a view of one or of an input, if epilogues need those early.
    is_free: Vec<bool>,
    /// Whether the node that ran last is a product, or a possible part of one's epilogue.
    is_open: bool,
    fuses: bool,
    /// For each value that owns memory, the nodes still to run that read it or a view of it.
    readers: Vec<Vec<usize>>,
    data: Edges,
    /// Has one more node than the graph, which stands for the commit point.
    ordering: Edges,
}

impl<'a> Scheduler<'a> {
    fn new(schedule: &'a Schedule, fallible: &[bool]) -> Self {
        let (graph, nodes) = (&schedule.graph, schedule.graph.nodes());
        let (mut data, mut ordering) = (Edges::new(nodes.len()), Edges::new(nodes.len() + 1));
        let (commit, any_fallible) = (nodes.len(), fallible.contains(&true));
        let (sizes, reads) = (Sizes::of(graph), graph.use_counts());
        // The product of a weight's gradient waits as long as the update that will be its epilogue.
        let wait_for = |ordering: &mut Edges, before: usize, writer: usize| {
            ordering.add(before, writer);
            if nodes[writer].op == Op::Composite(Composite::Adam)
                && schedule.options.fuse_epilogues
                && before != writer
            {
                let gradient = sizes.owner(nodes[writer].inputs[3]);
                let product = graph
                    .producer_index(gradient)
                    .filter(|&at| is_product(&nodes[at].op) && !fallible[at]);
                product
                    .filter(|_| reads[gradient.index()] == 1)
                    .into_iter()
                    .for_each(|at| ordering.add(before, at));
            }
        };
        // The node that overwrites the memory of each value of state, and of each view of one.
        let mut overwriter = HashMap::new();
        for (slot, update) in schedule.updates() {
            if let Some(writer) = graph.producer_index(update) {
                overwriter.insert(graph.inputs[schedule.feed_count + slot], writer);
                if any_fallible && !fallible[writer] {
                    wait_for(&mut ordering, commit, writer);
                }
            }
        }
        let mut measurers = HashMap::new();
        for (index, node) in nodes.iter().enumerate() {
            if !measurers.is_empty() {
                node.measurements()
                    .iter()
                    .filter_map(|symbol| measurers.get(symbol))
                    .for_each(|&from| data.add(from, index));
            }
            measurers.extend(node.op.measures().iter().map(|&symbol| (symbol, index)));
            for input in &node.inputs {
                graph.producer_index(*input).into_iter().for_each(|from| data.add(from, index));
                overwriter
                    .get(input)
                    .into_iter()
                    .for_each(|&writer| wait_for(&mut ordering, index, writer));
            }
            if let Some(&writer) = node.inputs.first().and_then(|input| overwriter.get(input))
                && node.op.is_view()
            {
                overwriter.insert(node.outputs[0], writer);
            }
            if fallible[index] {
                ordering.add(index, commit);
            }
        }
        let is_free = |node: &Node| {
            let source = graph.producer(sizes.owner(node.outputs[0]));
            schedule.options.fuse_epilogues
                && !node.op.is_check()
                && source.is_none_or(|source| source.inputs.is_empty() && source.regions.is_empty())
        };
        let is_free = nodes.iter().map(is_free).collect();
        let mut readers = vec![Vec::new(); graph.value_count()];
        let reads = nodes.iter().enumerate().filter(|(_, node)| !node.op.is_view());
        let reads =
            reads.flat_map(|(index, node)| node.inputs.iter().map(move |&input| (index, input)));
        // Inputs and outputs get a reader that never runs.
        for (index, value) in
            reads.chain(graph.inputs.iter().chain(&graph.outputs).map(|&value| (commit, value)))
        {
            readers[sizes.owner(value).index()].push(index);
        }
        readers.iter_mut().for_each(|readers| readers.reverse());
        Self {
            nodes,
            sizes,
            is_free,
            is_open: false,
            fuses: schedule.options.fuse_epilogues,
            readers,
            data,
            ordering,
        }
    }

    fn frees_memory(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        let owners: BTreeSet<_> =
            node.inputs.iter().map(|&input| self.sizes.owner(input)).collect();
        let is_last_read =
            |owner: &ValueId| self.readers[owner.index()].iter().all(|&reader| reader == index);
        !node.op.is_view()
            && self.sizes.total(owners.into_iter().filter(is_last_read))
                > self.sizes.total(node.outputs.iter().copied())
    }

    /// Marks the reads of `index` as done, and returns the nodes that are now the last to read something.
    fn finish_reads(&mut self, index: usize) -> Vec<usize> {
        let finish = |&input: &ValueId| {
            let readers = &mut self.readers[self.sizes.owner(input).index()];
            readers.remove(readers.iter().rposition(|&reader| reader == index)?);
            readers.last().copied().filter(|last| readers.first() == Some(last))
        };
        self.nodes[index].inputs.iter().filter_map(finish).collect()
    }

    fn urgency(&self, node: usize) -> Urgency {
        match (self.ordering.waiting[node], self.nodes[node].origin.phase) {
            (1.., _) => Urgency::Held,
            (0, _) if self.is_free[node] => Urgency::Immediate,
            (0, Phase::Update) => Urgency::Eager,
            (0, _) if self.frees_memory(node) => Urgency::Eager,
            (0, _) => Urgency::InOrder,
        }
    }

    fn run(mut self) -> Vec<usize> {
        let commit = self.nodes.len();
        let mut done = vec![false; self.nodes.len()];
        let (mut order, mut ready) = (Vec::new(), BinaryHeap::new());
        let mut woken: Vec<usize> = (0..self.nodes.len()).collect();
        loop {
            for node in woken.into_iter().filter(|&node| self.data.waiting[node] == 0) {
                ready.push(Reverse((self.urgency(node), node)));
            }
            let Some(node) =
                std::iter::from_fn(|| ready.pop()).map(|top| top.0.1).find(|&n| !done[n])
            else {
                return order;
            };
            done[node] = true;
            order.push(node);
            let followers = self.data.release(node);
            self.is_open = self.fuses
                && (is_product(&self.nodes[node].op)
                    || (self.is_open && may_follow(&self.nodes[node].op)));
            for &follower in followers
                .iter()
                .filter(|&&follower| self.is_open && may_follow(&self.nodes[follower].op))
            {
                if self.data.waiting[follower] == 0 && self.ordering.waiting[follower] == 0 {
                    ready.push(Reverse((Urgency::Immediate, follower)));
                }
            }
            woken = [followers, self.ordering.release(node), self.finish_reads(node)].concat();
            woken.retain(|&node| node != commit);
            if self.ordering.waiting[commit] == 0 {
                woken.extend(self.ordering.release(commit));
            }
        }
    }
}

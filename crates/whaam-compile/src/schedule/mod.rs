//! A [`Schedule`] is one entry of a program, such as "run a training step", with its nodes in the
//! order in which they run.
//!
//! It is made once for all input shapes: [`Schedule::for_entry`] cuts the entry out of the program,
//! and [`Schedule::compiled`] runs the passes and orders the nodes (`order.rs`). For each set of
//! shapes, [`Schedule::bound`] then gives the copy that a back end binds. If that plan takes too
//! much memory, `budget.rs` searches for one that fits.

pub(crate) mod budget;
mod order;

use whaam_ir::{Bindings, Graph, Node, Op, Origin, Phase, Program, Result, StateUpdate, ValueId};

use crate::{BindOptions, KernelSet, MemoryStrategy, Passes};

/// Whether `node` cannot be part of a plan that is fixed before the run, so that the runtime must
/// cut the schedule there and run it on the host.
///
/// That holds where data decides the next shapes or the next nodes, and for strings and
/// containers, which have no fixed size.
pub fn is_cut(graph: &Graph, node: &Node) -> bool {
    let depends_on_data =
        matches!(node.op, Op::Measure(_) | Op::If | Op::Loop { .. } | Op::While { .. });
    let mut operands = node.inputs.iter().chain(&node.outputs);
    depends_on_data || operands.any(|&value| !graph.ty(value).dtype.is_plain())
}

/// Two nodes outside the graph, which stand for whoever reads its results. With them the binder
/// treats the delivery of results like any other node.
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
    /// So a run that fails changes nothing.
    pub commit: usize,
    /// What the back end may do when it binds.
    pub options: BindOptions,
}

impl Schedule {
    /// The part of `program` that `entry` needs, yet to be [`compiled`](Self::compiled).
    pub fn for_entry(program: &Program, entry: usize) -> Result<Self> {
        let entry = &program.entries[entry];

        let mut graph = program.graph.clone();
        graph.inputs = entry.feeds.iter().map(|&feed| program.feeds[feed].value).collect();
        graph.inputs.extend(program.state.iter().map(|slot| slot.port.value));

        let mut results = entry.outputs.clone();
        results.extend(entry.updates.iter().map(|update| update.value));
        let is_training = !entry.evaluates;
        let graph = graph.sliced(&results).with_mode(is_training)?;

        let updated = entry.updates.iter().map(|update| update.slot).collect();
        Ok(Self::new(graph, entry.feeds.len(), updated))
    }

    /// `graph` in the order in which it was built, with the commit point at its end.
    pub fn new(graph: Graph, feed_count: usize, updated: Vec<usize>) -> Self {
        let commit = graph.nodes().len();
        Self { graph, feed_count, updated, commit, options: BindOptions::default() }
    }

    /// Runs the passes, and orders the result.
    pub fn compiled(
        &self,
        passes: &Passes,
        kernels: &dyn KernelSet,
        strategy: &MemoryStrategy,
    ) -> Result<Self> {
        let graph = passes.lower(&self.graph, kernels, strategy, self.feed_count)?;
        let mut schedule = Self::new(graph, self.feed_count, self.updated.clone());
        schedule.options = passes.bind_options();
        schedule.ordered(kernels)
    }

    /// Orders the nodes, and finds the commit point.
    pub fn ordered(mut self, kernels: &dyn KernelSet) -> Result<Self> {
        let graph = &self.graph;
        // A node without a kernel runs on the reference interpreter, which allocates and so can fail.
        let can_fail = |node: &Node| {
            node.op.is_check() || !kernels.has_kernel(graph, node) || is_cut(graph, node)
        };
        let fallible: Vec<bool> = graph.nodes().iter().map(can_fail).collect();
        let order = order::order_nodes(&self, &fallible);

        let last_fallible = order.iter().rposition(|&node| fallible[node]);
        self.commit = last_fallible.map_or(0, |position| position + 1);
        self.graph = graph.reordered(&order, &graph.outputs);
        if cfg!(debug_assertions) {
            self.graph.verify()?;
        }
        Ok(self)
    }

    /// This schedule with a number for every dimension. It fails if the type rules reject those.
    pub fn bound(&self, bindings: &mut Bindings) -> Result<Self> {
        Ok(Self { graph: self.graph.bound(bindings)?, updated: self.updated.clone(), ..*self })
    }

    /// The graph's inputs that the caller gives.
    pub fn feeds(&self) -> &[ValueId] {
        &self.graph.inputs[..self.feed_count]
    }

    /// The graph's inputs that are state, by slot.
    pub fn state(&self) -> &[ValueId] {
        &self.graph.inputs[self.feed_count..]
    }

    /// The number of outputs that go to the caller.
    pub fn output_count(&self) -> usize {
        self.graph.outputs.len() - self.updated.len()
    }

    /// The graph's outputs that go to the caller.
    pub fn outputs(&self) -> &[ValueId] {
        &self.graph.outputs[..self.output_count()]
    }

    /// The graph's outputs that are the next values of the [`updated`](Self::updated) slots.
    pub fn next_state(&self) -> &[ValueId] {
        &self.graph.outputs[self.output_count()..]
    }

    /// Each updated slot with its next value.
    pub fn updates(&self) -> impl Iterator<Item = StateUpdate> {
        let pairs = self.updated.iter().zip(self.next_state());
        pairs.map(|(&slot, &value)| StateUpdate { slot, value })
    }

    /// The nodes that read this schedule's results.
    pub fn sinks(&self) -> Sinks {
        let reader_of = |values: &[ValueId]| Node {
            // Any op would do, since a sink is never lowered by its op.
            op: Op::Fused,
            inputs: values.into(),
            outputs: Vec::new(),
            regions: Vec::new(),
            origin: Origin { source: None, phase: Phase::Update },
        };
        Sinks { outputs: reader_of(self.outputs()), updates: reader_of(self.next_state()) }
    }
}

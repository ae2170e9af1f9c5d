//! Cuts a schedule where its next sizes or its next nodes depend on data.
//!
//! Between two cuts lies a segment, which a back end binds and runs like any schedule. The nodes at
//! the cuts run on the host: measurements, branches, loops, and all that touches strings or lists.

mod run;

use std::collections::{BTreeSet, HashMap};

use whaam_ir::{Dim, Graph, Node, Op, Result, Tensor, ValueId};

pub(crate) use self::run::{Device, Report};
use crate::cache::Plans;
use whaam_compile::{KernelSet, MemoryStrategy, Passes, Schedule, is_cut};

/// Whether a back end cannot run `graph` in one piece.
pub(crate) fn needs_stages(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| is_cut(graph, node))
        || graph.inputs.iter().any(|&input| !graph.ty(input).dtype.is_plain())
}

/// A segment's plan for these values of its symbols.
struct Bound<Plan> {
    values: Vec<i64>,
    shapes: Vec<Vec<usize>>,
    plan: Plan,
}

struct Segment<Plan> {
    schedule: Schedule,
    /// The slots of state that its schedule takes after its feeds.
    slots: Vec<usize>,
    plans: Plans<Bound<Plan>>,
}

enum Work<Plan> {
    Segment(Box<Segment<Plan>>),
    /// The node at this position, and its regions.
    Cut(usize, Vec<Routine<Plan>>),
}

struct Stage<Plan> {
    work: Work<Plan>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    symbols: Vec<Dim>,
    /// The values that no later stage reads.
    spent: Vec<ValueId>,
}

/// A graph as a list of stages.
pub(crate) struct Routine<Plan> {
    graph: Graph,
    /// The inputs that are state, which stays on the device.
    slots: HashMap<ValueId, usize>,
    constants: Vec<(ValueId, Tensor)>,
    stages: Vec<Stage<Plan>>,
    results: Vec<ValueId>,
}

/// The nodes of a stage, and the values that it takes from others.
#[derive(Default)]
struct Part {
    own: Vec<usize>,
    /// Views and constants of other segments, which cost less to make again than to copy.
    repeated: BTreeSet<usize>,
    reads: BTreeSet<ValueId>,
}

impl Part {
    fn segment(graph: &Graph, own: Vec<usize>, also_reads: &[ValueId]) -> Self {
        let mut pending: Vec<_> = own
            .iter()
            .flat_map(|&index| &graph.nodes()[index].inputs)
            .chain(also_reads)
            .copied()
            .collect();
        let mut part = Self { own, ..Self::default() };
        while let Some(value) = pending.pop() {
            let is_free = |node: &Node| {
                (node.op.is_view() || node.inputs.is_empty())
                    && !node.op.is_check()
                    && !is_cut(graph, node)
            };
            match graph.producer_index(value) {
                Some(index) if part.own.first().is_some_and(|&first| index >= first) => {}
                Some(index) if is_free(&graph.nodes()[index]) => {
                    if part.repeated.insert(index) {
                        pending.extend(&graph.nodes()[index].inputs);
                    }
                }
                _ => _ = part.reads.insert(value),
            }
        }
        part
    }
}

/// What cutting needs to know.
#[derive(Clone, Copy)]
pub(crate) struct Cutter<'a> {
    pub passes: &'a Passes,
    pub kernels: &'a dyn KernelSet,
}

impl Cutter<'_> {
    /// The routine of a whole entry. Only its last stage writes to state.
    pub fn entry<Plan>(self, schedule: Schedule) -> Result<Routine<Plan>> {
        let slots = schedule.graph.inputs[schedule.feed_count..].iter().copied().zip(0..).collect();
        self.routine(schedule, slots)
    }

    fn regions<Plan>(
        self,
        node: &Node,
        slots: &HashMap<ValueId, usize>,
    ) -> Result<Vec<Routine<Plan>>> {
        let varying = if let Op::Loop { carried, .. } | Op::While { carried, .. } = node.op {
            carried
        } else {
            1
        };
        let compile = |region: &whaam_ir::Region| {
            let schedule = Schedule::new(Graph::clone(region), region.inputs.len(), Vec::new())
                .compiled(self.passes, self.kernels, &MemoryStrategy::default())?;
            let captures =
                schedule.graph.inputs.iter().rev().zip(node.inputs[varying..].iter().rev());
            let slots =
                captures.filter_map(|(&inner, outer)| Some((inner, *slots.get(outer)?))).collect();
            self.routine(schedule, slots)
        };
        node.regions.iter().map(compile).collect()
    }

    fn routine<Plan>(
        self,
        schedule: Schedule,
        slots: HashMap<ValueId, usize>,
    ) -> Result<Routine<Plan>> {
        let graph = &schedule.graph;
        let (results, updates) = graph.outputs.split_at(schedule.output_count());
        // Segments and cuts alternate.
        let (mut parts, mut own) = (Vec::new(), Vec::new());
        for (index, node) in graph.nodes().iter().enumerate() {
            if is_cut(graph, node) {
                parts.push(Part::segment(graph, std::mem::take(&mut own), &[]));
                parts.push(Part {
                    own: vec![index],
                    reads: node.inputs.iter().copied().collect(),
                    ..Part::default()
                });
            } else {
                own.push(index);
            }
        }
        parts.push(Part::segment(graph, own, updates));

        let mut crossing: BTreeSet<_> =
            parts.iter().flat_map(|part| &part.reads).chain(results).copied().collect();
        let constant = |&value: &ValueId| match &graph.producer(value)?.op {
            Op::Const(tensor) => Some((value, tensor.clone())),
            _ => None,
        };
        let constants: Vec<_> = crossing.iter().filter_map(constant).collect();
        constants.iter().for_each(|constant| _ = crossing.remove(&constant.0));
        let mut stages = Vec::new();
        for (position, part) in parts.iter().enumerate() {
            let outputs = part.own.iter().flat_map(|&index| &graph.nodes()[index].outputs);
            let outputs: Vec<_> =
                outputs.filter(|&output| crossing.contains(output)).copied().collect();
            let writes = position + 1 == parts.len() && !updates.is_empty();
            if position % 2 == 1 {
                let node = &graph.nodes()[part.own[0]];
                let shapes = node.outputs.iter().flat_map(|&output| graph.ty(output).shape.clone());
                let own: Vec<_> = node.op.clone().dims_mut().into_iter().map(|dim| *dim).collect();
                let (work, symbols) = (
                    Work::Cut(part.own[0], self.regions(node, &slots)?),
                    Dim::symbols_in(shapes.chain(own)),
                );
                stages.push(Stage {
                    work,
                    inputs: node.inputs.clone(),
                    outputs: node.outputs.clone(),
                    symbols,
                    spent: Vec::new(),
                });
            } else if writes || !outputs.is_empty() {
                stages.push(self.segment(&schedule, &slots, part, outputs, writes)?);
            }
        }
        let mut seen: BTreeSet<_> = results.iter().copied().collect();
        for stage in stages.iter_mut().rev() {
            stage.spent = stage
                .inputs
                .iter()
                .chain(&stage.outputs)
                .copied()
                .filter(|&value| seen.insert(value))
                .collect();
        }
        Ok(Routine { results: results.to_vec(), graph: schedule.graph, slots, constants, stages })
    }

    fn segment<Plan>(
        self,
        whole: &Schedule,
        slots: &HashMap<ValueId, usize>,
        part: &Part,
        outputs: Vec<ValueId>,
        writes: bool,
    ) -> Result<Stage<Plan>> {
        let (mut state, inputs): (Vec<ValueId>, Vec<_>) =
            part.reads.iter().partition(|&value| slots.contains_key(value));
        let (mut results, mut updated) = (outputs.clone(), Vec::new());
        if writes {
            state = whole.graph.inputs[whole.feed_count..].to_vec();
            results.extend(&whole.graph.outputs[whole.output_count()..]);
            updated.clone_from(&whole.updated);
        }
        let order: Vec<_> = part.repeated.iter().chain(&part.own).copied().collect();
        let graph = whole.graph.extract(&[&inputs[..], &state].concat(), &order, &results);
        let graph = graph.sliced(&graph.outputs);
        let shapes = graph.inputs.iter().flat_map(|&input| graph.ty(input).shape.clone());
        let symbols = Dim::symbols_in(shapes.chain(graph.nodes().iter().flat_map(Node::dims)));
        let schedule =
            Schedule { options: whole.options, ..Schedule::new(graph, inputs.len(), updated) }
                .ordered(self.kernels)?;
        let segment = Segment {
            schedule,
            slots: state.iter().map(|value| slots[value]).collect(),
            plans: Plans::default(),
        };
        Ok(Stage {
            work: Work::Segment(segment.into()),
            inputs,
            outputs,
            symbols,
            spent: Vec::new(),
        })
    }
}

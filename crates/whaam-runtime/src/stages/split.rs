//! Splits a schedule into stages, and works out which values pass between them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use whaam_compile::{KernelSet, MemoryStrategy, Passes, Schedule, first_capture, is_cut};
use whaam_ir::{Dim, Graph, Node, Op, Result, ValueId};

use super::placement::Readers;
use super::{Cut, Segment, Stage, StageKind, StagedGraph, StateSlots};

/// Splits one entry, and the regions in it.
pub(super) struct Splitter<'a> {
    pub passes: &'a Passes,
    pub kernels: &'a dyn KernelSet,
    /// The number of stages so far, which is the next one's id.
    pub stage_count: usize,
}

/// The nodes that will become one stage.
enum Section {
    Segment(SegmentNodes),
    Cut { node: usize },
}

struct SegmentNodes {
    /// The positions between two cuts, of which there may be none.
    nodes: Range<usize>,
    /// Views and constants of earlier segments. Making them again here is free, while passing them
    /// on would write out every broadcast and copy every transposed weight.
    repeated: BTreeSet<usize>,
    /// What it takes from earlier stages and from the graph's inputs.
    reads: BTreeSet<ValueId>,
    /// Whether it also writes the next values of state.
    updates_state: bool,
}

impl SegmentNodes {
    /// The segment of `nodes`, which also writes the values `next_state`, if there are any.
    fn new(graph: &Graph, nodes: Range<usize>, next_state: &[ValueId]) -> Self {
        let mut needed = next_state.to_vec();
        for node in &graph.nodes()[nodes.clone()] {
            needed.extend(&node.inputs);
        }

        let mut repeated = BTreeSet::new();
        let mut reads = BTreeSet::new();
        while let Some(value) = needed.pop() {
            match graph.producer_index(value) {
                Some(producer) if nodes.contains(&producer) => {}
                Some(producer) if is_free_to_repeat(graph, &graph.nodes()[producer]) => {
                    if repeated.insert(producer) {
                        needed.extend(&graph.nodes()[producer].inputs);
                    }
                }
                _ => {
                    reads.insert(value);
                }
            }
        }
        Self { nodes, repeated, reads, updates_state: !next_state.is_empty() }
    }
}

fn is_free_to_repeat(graph: &Graph, node: &Node) -> bool {
    let needs_no_kernel = node.op.is_view() || node.inputs.is_empty();
    needs_no_kernel && !node.op.is_check() && !is_cut(graph, node)
}

/// The schedule's nodes as segments and cuts in turn, with a segment at each end.
fn sections(schedule: &Schedule) -> Vec<Section> {
    let graph = &schedule.graph;
    let mut sections = Vec::new();
    let mut start = 0;
    for (index, node) in graph.nodes().iter().enumerate() {
        if is_cut(graph, node) {
            sections.push(Section::Segment(SegmentNodes::new(graph, start..index, &[])));
            sections.push(Section::Cut { node: index });
            start = index + 1;
        }
    }
    let last = SegmentNodes::new(graph, start..graph.nodes().len(), schedule.next_state());
    sections.push(Section::Segment(last));
    sections
}

/// The values that are read outside the stage that makes them.
fn crossing_values(schedule: &Schedule, sections: &[Section]) -> BTreeSet<ValueId> {
    let mut crossing: BTreeSet<_> = schedule.outputs().iter().copied().collect();
    for section in sections {
        match section {
            Section::Segment(segment) => crossing.extend(&segment.reads),
            Section::Cut { node } => crossing.extend(&schedule.graph.nodes()[*node].inputs),
        }
    }
    crossing
}

/// Fills in each stage's [`Stage::last_uses`].
fn mark_last_uses(stages: &mut [Stage], results: &[ValueId]) {
    let mut used_later: BTreeSet<_> = results.iter().copied().collect();
    for stage in stages.iter_mut().rev() {
        for &value in stage.inputs.iter().chain(&stage.outputs) {
            if used_later.insert(value) {
                stage.last_uses.push(value);
            }
        }
    }
}

impl Splitter<'_> {
    pub fn split_entry(&mut self, schedule: Schedule) -> Result<StagedGraph> {
        let state_slots = schedule.state().iter().copied().zip(0..).collect();
        let host_result_count = schedule.output_count();
        self.split(schedule, state_slots, host_result_count)
    }

    /// The host reads the first `host_result_count` of the schedule's outputs.
    fn split(
        &mut self,
        schedule: Schedule,
        state_slots: StateSlots,
        host_result_count: usize,
    ) -> Result<StagedGraph> {
        let graph = &schedule.graph;
        let sections = sections(&schedule);
        let crossing = crossing_values(&schedule, &sections);

        // The host has constants at hand, so no segment needs to run for them.
        let mut constants = HashMap::new();
        for &value in &crossing {
            if let Some(Node { op: Op::Const(tensor), .. }) = graph.producer(value) {
                constants.insert(value, tensor.clone());
            }
        }

        let mut stages = Vec::new();
        for section in &sections {
            match section {
                &Section::Cut { node } => stages.push(self.cut_stage(graph, node, &state_slots)?),
                Section::Segment(segment) => {
                    let nodes = &graph.nodes()[segment.nodes.clone()];
                    let mut outputs: Vec<_> =
                        nodes.iter().flat_map(|node| &node.outputs).copied().collect();
                    outputs
                        .retain(|value| crossing.contains(value) && !constants.contains_key(value));
                    if segment.updates_state || !outputs.is_empty() {
                        stages.push(self.segment_stage(
                            &schedule,
                            segment,
                            outputs,
                            &state_slots,
                        )?);
                    }
                }
            }
        }

        let results = schedule.outputs().to_vec();
        mark_last_uses(&mut stages, &results);
        let readers = Readers::new(graph, &stages, &results, host_result_count);
        for stage in &mut stages {
            if let StageKind::Segment(segment) = &mut stage.kind {
                segment.stays = stage.outputs.iter().map(|&output| readers.stays(output)).collect();
            }
        }
        Ok(StagedGraph { graph: schedule.graph, state_slots, constants, stages, results, readers })
    }

    fn cut_stage(
        &mut self,
        graph: &Graph,
        index: usize,
        state_slots: &StateSlots,
    ) -> Result<Stage> {
        let node = &graph.nodes()[index];
        let mut regions = Vec::new();
        for region in &node.regions {
            regions.push(self.split_region(node, region, state_slots)?);
        }

        // The symbols inside its regions are the business of their own stages.
        let mut dims = Vec::new();
        for &output in &node.outputs {
            dims.extend(&graph.ty(output).shape);
        }
        dims.extend(node.op.clone().dims_mut().into_iter().map(|dim| *dim));

        Ok(Stage {
            id: self.next_id(),
            kind: StageKind::Cut(Cut { node: index, regions }),
            inputs: node.inputs.clone(),
            outputs: node.outputs.clone(),
            symbols: Dim::symbols_in(dims),
            last_uses: Vec::new(),
        })
    }

    /// Compiles and splits a region of `node`, whose own graph has the state `outer_slots`.
    fn split_region(
        &mut self,
        node: &Node,
        region: &Graph,
        outer_slots: &StateSlots,
    ) -> Result<StagedGraph> {
        // The passes have not looked into regions yet.
        let source = Schedule::new(region.clone(), region.inputs.len(), Vec::new());
        let schedule = source.compiled(self.passes, self.kernels, &MemoryStrategy::default())?;

        // A weight that the region captures is still state inside it, and so stays on the device
        // through all iterations. The captures are the last inputs of both.
        let captures = &node.inputs[first_capture(node)..];
        let mut state_slots = StateSlots::new();
        for (&inner, outer) in schedule.graph.inputs.iter().rev().zip(captures.iter().rev()) {
            if let Some(&slot) = outer_slots.get(outer) {
                state_slots.insert(inner, slot);
            }
        }
        // A While's first result says whether it goes on.
        let host_result_count = usize::from(matches!(node.op, Op::While { .. }));
        self.split(schedule, state_slots, host_result_count)
    }

    /// Makes a schedule of its own out of a `segment` of `whole`, which gives `outputs`.
    fn segment_stage(
        &mut self,
        whole: &Schedule,
        segment: &SegmentNodes,
        outputs: Vec<ValueId>,
        state_slots: &StateSlots,
    ) -> Result<Stage> {
        let (mut state, feeds): (Vec<ValueId>, Vec<ValueId>) =
            segment.reads.iter().partition(|&value| state_slots.contains_key(value));
        let mut results = outputs.clone();
        let mut updated = Vec::new();
        if segment.updates_state {
            // It is run on the real list of buffers, so it must take all slots, in their order.
            state = whole.state().to_vec();
            results.extend(whole.next_state());
            updated.clone_from(&whole.updated);
        }

        let inputs = [&feeds[..], &state].concat();
        let nodes: Vec<_> = segment.repeated.iter().copied().chain(segment.nodes.clone()).collect();
        let graph = whole.graph.extract(&inputs, &nodes, &results);
        let graph = graph.sliced(&graph.outputs);

        let mut dims = Vec::new();
        for &input in &graph.inputs {
            dims.extend(&graph.ty(input).shape);
        }
        dims.extend(graph.nodes().iter().flat_map(Node::dims));

        let mut schedule = Schedule::new(graph, feeds.len(), updated);
        schedule.options = whole.options;
        let schedule = schedule.ordered(self.kernels)?;
        let slots = state.iter().map(|value| state_slots[value]).collect();
        Ok(Stage {
            id: self.next_id(),
            kind: StageKind::Segment(Box::new(Segment { schedule, slots, stays: Vec::new() })),
            inputs: feeds,
            outputs,
            symbols: Dim::symbols_in(dims),
            last_uses: Vec::new(),
        })
    }

    fn next_id(&mut self) -> usize {
        self.stage_count += 1;
        self.stage_count - 1
    }
}

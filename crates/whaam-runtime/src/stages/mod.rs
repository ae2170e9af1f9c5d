//! Runs a graph whose shapes or whose next nodes depend on data.
//!
//! A back end plans all kernels and memory before a run, which it cannot do past a branch, a loop,
//! or a shape that is measured from a tensor. So the schedule is cut at each such node, and at each
//! that touches strings or containers. That gives two kinds of stage:
//!
//! - A *cut* is one of those nodes, and runs on the host (`cuts.rs`).
//! - A *segment* is the nodes between two cuts. A back end binds and runs it like any schedule, when
//!   its shapes are known (`segments.rs`).
//!
//! NonZero, for example, is a segment that counts, a cut that gives a symbol that count, and a
//! segment that is bound for it. The body of a loop or a branch is a list of stages in turn.
//!
//! `split.rs` makes the stages, and `run.rs` goes through them. State stays on the device, and so do the
//! values between stages (`values.rs`), unless only the host reads them (`placement.rs`). `peak.rs` works
//! out the memory that a run takes.

mod cuts;
mod peak;
mod placement;
mod run;
mod segments;
mod split;
mod stack;
mod values;

use std::collections::HashMap;

use whaam_compile::{KernelSet, Passes, Schedule, is_cut};
use whaam_ir::{Dim, Graph, Result, Tensor, ValueId};

use self::placement::Readers;
pub(crate) use self::run::{Device, Report};
use self::segments::SegmentPlan;
use self::split::Splitter;
use crate::cache::PlanCache;

/// Whether a back end cannot run `graph` in one piece.
pub(crate) fn needs_stages(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| is_cut(graph, node))
        || graph.inputs.iter().any(|&input| !graph.ty(input).dtype.is_plain())
}

/// An entry as stages, with the plans that its segments have been bound to.
pub(crate) struct StagedEntry<Plan> {
    graph: StagedGraph,
    /// By [`Stage::id`]. Those of cuts stay empty.
    plans: Vec<PlanCache<SegmentPlan<Plan>>>,
}

impl<Plan> StagedEntry<Plan> {
    /// Cuts a compiled schedule into stages, and compiles the regions of its branches and loops.
    pub fn new(schedule: Schedule, passes: &Passes, kernels: &dyn KernelSet) -> Result<Self> {
        let mut splitter = Splitter { passes, kernels, stage_count: 0 };
        let graph = splitter.split_entry(schedule)?;
        let plans = (0..splitter.stage_count).map(|_| PlanCache::default()).collect();
        Ok(Self { graph, plans })
    }
}

/// For each input of a graph that is state, its slot.
type StateSlots = HashMap<ValueId, usize>;

/// An entry or a region as a list of stages.
struct StagedGraph {
    graph: Graph,
    state_slots: StateSlots,
    /// The constants that a cut or the caller reads, which no segment has to compute.
    constants: HashMap<ValueId, Tensor>,
    stages: Vec<Stage>,
    /// The graph's outputs, without the next values of state.
    results: Vec<ValueId>,
    readers: Readers,
}

struct Stage {
    /// Its number among all stages of the entry, those in regions included.
    id: usize,
    kind: StageKind,
    /// What it reads. The state that a segment reads is not among these.
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    /// The symbols in its shapes and attributes.
    symbols: Vec<Dim>,
    /// Its inputs and outputs that no later stage reads, and that can be freed after it.
    last_uses: Vec<ValueId>,
}

enum StageKind {
    Segment(Box<Segment>),
    Cut(Cut),
}

struct Segment {
    schedule: Schedule,
    /// The slots of state that its schedule takes after its feeds.
    slots: Vec<usize>,
    /// For each output, whether it is left on the device.
    stays: Vec<bool>,
}

impl Segment {
    /// Only an entry's last stage does, so that a failure in any other changes nothing.
    fn updates_state(&self) -> bool {
        !self.schedule.updated.is_empty()
    }
}

struct Cut {
    /// The node's position in its graph.
    node: usize,
    /// The two branches of an If, or the body of a loop.
    regions: Vec<StagedGraph>,
}

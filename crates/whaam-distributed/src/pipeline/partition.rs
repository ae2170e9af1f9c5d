//! Decides which nodes of a graph belong to which stage of a pipeline.
//!
//! Only a node that depends on both the batch and weights is *staged*: it belongs to one stage, and
//! its result is sent to later ones. Any other node is computed by each stage that needs it. So an
//! attention mask never travels, and a weight that two stages read is simply held by both.

use std::collections::BTreeSet;

use whaam_ir::{Composite, Graph, Node, Op, Program, TensorType, ValueId};

/// State of up to this many elements is a setting and not a weight, unless it trains.
const SMALL_STATE: f64 = 16.0;
/// What an unknown dimension is taken for, to estimate costs.
const TYPICAL_LEN: usize = 32;
/// Other ops are bound by memory, and take about as long as this many multiply-adds for an element.
const WORK_PER_ELEMENT: f64 = 8.0;
/// The size that is given to strings and containers. They cannot be sent, so no cut should cross them.
const UNSENDABLE: f64 = 1e12;
/// To be off by this much of a stage's fair share is as bad as to send twice as many elements.
const TOLERATED_IMBALANCE: f64 = 1.0 / 30.0;

/// What the stages should have equally much of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Balance {
    /// Arithmetic, since the slowest stage sets the pace.
    Time,
    /// Arithmetic and weights, which count for half each.
    TimeAndMemory,
}

/// The stage of each node that has one.
pub(super) struct Partition {
    stage_of_node: Vec<Option<usize>>,
    stage_count: usize,
}

/// A node that depends on both the batch and weights.
struct StagedNode {
    /// Its position in the graph.
    index: usize,
    /// About how many multiply-adds it takes, with its gradients.
    work: f64,
    /// The size of the largest weight that it reads.
    weight_bytes: f64,
}

impl Partition {
    /// Cuts `program` into `stage_count` stages. `trained` are its slots that train, in order. The
    /// nodes from `first_loss_node` on are the loss's, and go to the last stage.
    pub fn new(
        program: &Program,
        trained: &[usize],
        first_loss_node: usize,
        stage_count: usize,
        balance: Balance,
    ) -> Self {
        let graph = &program.graph;
        let nodes = graph.nodes();
        let staged = staged_nodes(program, trained);
        let wishes = annotated_stages(graph, &staged, stage_count)
            .unwrap_or_else(|| balanced_stages(graph, &staged, stage_count, balance));

        // A size that one stage measures in its activations would be unknown to the next, so the
        // last stage also takes everything from the first such measurement on.
        let measuring = staged.iter().find(|node| !nodes[node.index].op.measures().is_empty());
        let first_of_last_stage =
            measuring.map_or(first_loss_node, |node| node.index.min(first_loss_node));

        let mut partition = Self { stage_of_node: vec![None; nodes.len()], stage_count };
        for (node, wish) in staged.iter().zip(wishes) {
            let mut stage = if node.index < first_of_last_stage { wish } else { stage_count - 1 };
            // Activations only travel forward.
            for &input in &nodes[node.index].inputs {
                stage = stage.max(partition.stage_of(graph, input).unwrap_or(0));
            }
            partition.stage_of_node[node.index] = Some(stage);
        }
        partition
    }

    fn stage_of(&self, graph: &Graph, value: ValueId) -> Option<usize> {
        self.stage_of_node[graph.producer_index(value)?]
    }

    /// The values that cross each boundary between stages, on the way to `targets`.
    ///
    /// Stage `s` takes list `s` and gives list `s + 1`. So the first is empty, and the last is
    /// `targets`. A value that skips stages is passed on by each of them.
    pub fn boundaries(&self, graph: &Graph, targets: &[ValueId]) -> Vec<Vec<ValueId>> {
        let mut incoming = vec![BTreeSet::new(); self.stage_count];
        let mut deliver = |values: &[ValueId], reader: usize| {
            for &value in values {
                let writer = self.stage_of(graph, value).unwrap_or(reader);
                for values in incoming.iter_mut().take(reader + 1).skip(writer + 1) {
                    values.insert(value);
                }
            }
        };

        let is_needed = graph.needed(targets);
        for (node, stage) in graph.nodes().iter().zip(&self.stage_of_node) {
            let Some(stage) = *stage else { continue };
            // A measurement may be needed only through the sizes that it defines.
            let measures = !node.op.measures().is_empty();
            if measures || node.outputs.iter().any(|output| is_needed[output.index()]) {
                deliver(&node.inputs, stage);
            }
        }
        deliver(targets, self.stage_count - 1);

        let mut boundaries: Vec<_> = incoming.into_iter().map(Vec::from_iter).collect();
        boundaries.push(targets.to_vec());
        boundaries
    }
}

/// The nodes that depend on both the batch and weights, in the graph's order.
fn staged_nodes(program: &Program, trained: &[usize]) -> Vec<StagedNode> {
    let graph = &program.graph;
    let mut depends_on_batch = vec![false; graph.value_count()];
    for feed in &program.feeds {
        depends_on_batch[feed.value.index()] = true;
    }

    // For a value that depends on weights, the bytes that the staged node which reads it is charged.
    // They follow a weight through its transposes and casts, and are 0 for an activation.
    let mut weight_bytes = vec![None; graph.value_count()];
    for (position, slot) in program.state.iter().enumerate() {
        let elements = estimated_elements(&slot.port.ty);
        if elements > SMALL_STATE || trained.binary_search(&position).is_ok() {
            let bytes = elements * slot.port.ty.dtype.size() as f64;
            weight_bytes[slot.port.value.index()] = Some(bytes);
        }
    }

    let mut has_gradient = vec![false; graph.value_count()];
    for &slot in trained {
        has_gradient[program.state[slot].port.value.index()] = true;
    }

    let mut staged = Vec::new();
    for (index, node) in graph.nodes().iter().enumerate() {
        let gradient_count = node.inputs.iter().filter(|input| has_gradient[input.index()]).count();
        let reads_batch = node.inputs.iter().any(|input| depends_on_batch[input.index()]);
        let mut bytes =
            node.inputs.iter().filter_map(|input| weight_bytes[input.index()]).reduce(f64::max);
        if reads_batch && let Some(weight_bytes) = bytes {
            // The gradient of each of a matmul's two factors takes as long as the matmul does.
            let work = estimated_work(graph, node) * (1 + gradient_count.min(2)) as f64;
            staged.push(StagedNode { index, work, weight_bytes });
            bytes = Some(0.0);
        }
        for output in &node.outputs {
            depends_on_batch[output.index()] = reads_batch;
            weight_bytes[output.index()] = bytes;
            has_gradient[output.index()] = gradient_count > 0;
        }
    }
    staged
}

fn estimated_elements(ty: &TensorType) -> f64 {
    ty.shape.iter().map(|dim| dim.size().unwrap_or(TYPICAL_LEN) as f64).product()
}

fn estimated_len(ty: &TensorType, axis: usize) -> f64 {
    ty.shape[axis].size().unwrap_or(TYPICAL_LEN).max(1) as f64
}

/// About how many multiply-adds `node` takes.
fn estimated_work(graph: &Graph, node: &Node) -> f64 {
    let results = estimated_elements(graph.ty(node.outputs[0]));
    match &node.op {
        Op::MatMul(_) | Op::Composite(Composite::LiveMatMul | Composite::QuantizedMatMul(_)) => {
            let left = graph.ty(node.inputs[0]);
            results * estimated_len(left, left.rank() - 1)
        }
        Op::Conv { .. } => {
            let filters = graph.ty(node.inputs[1]);
            results * estimated_elements(filters) / estimated_len(filters, 0)
        }
        // The keys are `[batch, heads, tokens, width]`. Each is read for a score and for a value.
        Op::Composite(Composite::Attention(_)) => {
            results * 2.0 * estimated_len(graph.ty(node.inputs[1]), 2)
        }
        // Each element of the hidden state takes a row of the recurrent weight for each gate.
        Op::Composite(Composite::Lstm | Composite::Gru) => {
            let gates = if node.op == Op::Composite(Composite::Lstm) { 4.0 } else { 3.0 };
            let hidden = graph.ty(node.outputs[0]);
            results * gates * estimated_len(hidden, hidden.rank() - 1)
        }
        op if op.is_view() => 0.0,
        _ => results * WORK_PER_ELEMENT,
    }
}

/// The stage that the model's annotations ask for, for each of `staged`, if it has any.
///
/// The stages that it names are spread evenly over those that there are. A node without an
/// annotation gets 0, and so ends up in the latest stage of its inputs.
fn annotated_stages(
    graph: &Graph,
    staged: &[StagedNode],
    stage_count: usize,
) -> Option<Vec<usize>> {
    let annotation = |node: &StagedNode| graph.nodes()[node.index].origin.hints()?.stage;
    let mut named: Vec<_> = staged.iter().filter_map(annotation).collect();
    named.sort_unstable();
    named.dedup();
    if named.is_empty() {
        return None;
    }

    let spread = |stage| named.partition_point(|&other| other < stage) * stage_count / named.len();
    Some(staged.iter().map(|node| annotation(node).map_or(0, spread)).collect())
}

/// What a cut right before one of the staged nodes would mean.
#[derive(Clone, Copy, Default)]
struct Cut {
    /// The cost of all nodes before it, in units of one stage's fair share.
    cost_before: f64,
    /// The number of elements that would be sent across it.
    traffic: f64,
}

impl Cut {
    /// How bad it is as the start of `stage`.
    fn badness(self, stage: usize) -> f64 {
        if self.traffic >= UNSENDABLE {
            return f64::INFINITY;
        }
        let imbalance = (self.cost_before - stage as f64) / TOLERATED_IMBALANCE;
        imbalance.powi(2) + self.traffic.max(1.0).log2()
    }
}

/// A stage for each of `staged`, such that all cost about the same and little passes between them.
fn balanced_stages(
    graph: &Graph,
    staged: &[StagedNode],
    stage_count: usize,
    balance: Balance,
) -> Vec<usize> {
    let cuts = possible_cuts(graph, staged, stage_count, balance);
    let mut stages = vec![0; staged.len()];
    for stage in 1..stage_count {
        let badness = |position: usize| cuts[position].badness(stage);
        let best = (1..cuts.len()).min_by(|&left, &right| badness(left).total_cmp(&badness(right)));
        let Some(best) = best else { break };
        for later in &mut stages[best..] {
            *later += 1;
        }
    }
    stages
}

/// The cut before each of `staged`.
fn possible_cuts(
    graph: &Graph,
    staged: &[StagedNode],
    stage_count: usize,
    balance: Balance,
) -> Vec<Cut> {
    let total_work = staged.iter().map(|node| node.work).sum::<f64>().max(1.0);
    let total_bytes = staged.iter().map(|node| node.weight_bytes).sum::<f64>().max(1.0);

    // Positions here are those in `staged`.
    let mut last_reader = vec![0; graph.value_count()];
    for (position, node) in staged.iter().enumerate() {
        for input in &graph.nodes()[node.index].inputs {
            last_reader[input.index()] = position;
        }
    }

    let mut cuts = Vec::new();
    let mut cut = Cut::default();
    let mut elements_last_read_at = vec![0.0; staged.len()];
    for (position, node) in staged.iter().enumerate() {
        cuts.push(cut);
        for &output in &graph.nodes()[node.index].outputs {
            let reader = last_reader[output.index()];
            if reader > position {
                let ty = graph.ty(output);
                let elements =
                    if ty.dtype.is_plain() { estimated_elements(ty) } else { UNSENDABLE };
                cut.traffic += elements;
                elements_last_read_at[reader] += elements;
            }
        }
        cut.traffic -= elements_last_read_at[position];

        let share_of_work = node.work / total_work;
        let share_of_cost = match balance {
            Balance::Time => share_of_work,
            Balance::TimeAndMemory => share_of_work.midpoint(node.weight_bytes / total_bytes),
        };
        cut.cost_before += share_of_cost * stage_count as f64;
    }
    cuts
}

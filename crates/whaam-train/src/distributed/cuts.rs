//! Cuts a graph into the stages of a pipeline.
//!
//! A node that depends on both the batch and weights belongs to one stage. Any other is computed by
//! each stage that needs it, which is how masks reach all stages and a weight comes to be tied.

use std::collections::BTreeSet;

use whaam_ir::{Graph, Node, Op, Program, TensorType, ValueId};

/// State up to this many elements is a setting, unless it trains.
const SMALL_STATE: f64 = 16.0;
/// What an unknown dimension is taken for.
const TYPICAL_LEN: usize = 32;

fn elements(ty: &TensorType) -> f64 {
    ty.shape.iter().map(|dim| dim.size().unwrap_or(TYPICAL_LEN) as f64).product()
}

/// About how many multiply-adds `node` takes.
fn work(graph: &Graph, node: &Node) -> f64 {
    let result = elements(graph.ty(node.outputs[0]));
    let input = |position: usize| graph.ty(node.inputs[position]);
    let len =
        |ty: &TensorType, axis: usize| ty.shape[axis].size().unwrap_or(TYPICAL_LEN).max(1) as f64;
    match &node.op {
        Op::MatMul(_)
        | Op::Composite(
            whaam_ir::Composite::LiveMatMul | whaam_ir::Composite::QuantizedMatMul(_),
        ) => result * len(input(0), input(0).rank() - 1),
        Op::Conv { .. } => result * elements(input(1)) / len(input(1), 0),
        op if op.is_view() => 0.0,
        _ => result * 8.0,
    }
}

/// The stage of each node that has one.
pub(super) struct Cuts {
    stages: Vec<Option<usize>>,
    count: usize,
}

impl Cuts {
    /// Cuts `program` into `count` stages. The nodes from `first_of_loss` on go to the last.
    pub fn new(program: &Program, trained: &[usize], first_of_loss: usize, count: usize) -> Self {
        let (graph, nodes) = (&program.graph, program.graph.nodes());
        let mut sees_batch = vec![false; graph.value_count()];
        // For a value that depends on weights, the bytes of those that no stage has paid for.
        let mut weight_bytes = vec![None; graph.value_count()];
        program.feeds.iter().for_each(|feed| sees_batch[feed.value.index()] = true);
        for (at, slot) in program.state.iter().enumerate() {
            let size = elements(&slot.port.ty);
            let is_weight = size > SMALL_STATE || trained.binary_search(&at).is_ok();
            weight_bytes[slot.port.value.index()] =
                is_weight.then(|| size * slot.port.ty.dtype.size() as f64);
        }
        let (mut staged, mut costs) = (Vec::new(), Vec::new());
        for (index, node) in nodes.iter().enumerate() {
            let sees = node.inputs.iter().any(|input| sees_batch[input.index()]);
            let bytes =
                node.inputs.iter().filter_map(|input| weight_bytes[input.index()]).reduce(f64::max);
            if let Some(bytes) = bytes.filter(|_| sees) {
                staged.push(index);
                costs.push([work(graph, node), bytes]);
            }
            for output in &node.outputs {
                sees_batch[output.index()] = sees;
                weight_bytes[output.index()] = bytes.map(|bytes| if sees { 0.0 } else { bytes });
            }
        }
        let mut cuts = Self { stages: vec![None; nodes.len()], count };
        let wishes = annotated(graph, &staged, count)
            .unwrap_or_else(|| balanced(graph, &staged, &costs, count));
        // A size that one stage measures in its activations would be unknown to the next.
        let measures = staged.iter().copied().find(|&index| !nodes[index].op.measures().is_empty());
        let first_of_last = measures.unwrap_or(usize::MAX).min(first_of_loss);
        for (&index, wish) in staged.iter().zip(wishes) {
            let sources = nodes[index].inputs.iter().filter_map(|&input| cuts.of(graph, input));
            cuts.stages[index] = Some(if index < first_of_last {
                sources.fold(wish, usize::max)
            } else {
                count - 1
            });
        }
        cuts
    }

    fn of(&self, graph: &Graph, value: ValueId) -> Option<usize> {
        self.stages[graph.producer_index(value)?]
    }

    /// What each stage gets from the one before, on the way to `targets`. Last come those.
    pub fn crossing(&self, graph: &Graph, targets: &[ValueId]) -> Vec<Vec<ValueId>> {
        let (needed, mut crossing) = (graph.needed(targets), vec![BTreeSet::new(); self.count]);
        let reads = graph.nodes().iter().zip(&self.stages).filter_map(|(node, stage)| {
            let is_needed = node.outputs.iter().any(|output| needed[output.index()]);
            stage
                .filter(|_| is_needed || !node.op.measures().is_empty())
                .map(|stage| (&node.inputs[..], stage))
        });
        for (values, reader) in reads.chain([(targets, self.count - 1)]) {
            for &value in values {
                let writer = self.of(graph, value).unwrap_or(reader);
                (writer + 1..=reader).for_each(|stage| _ = crossing[stage].insert(value));
            }
        }
        crossing.into_iter().map(Vec::from_iter).chain([targets.to_vec()]).collect()
    }
}

/// The stages that the model asks for, spread evenly over the ranks. Other nodes get 0, and so
/// follow their inputs.
fn annotated(graph: &Graph, staged: &[usize], count: usize) -> Option<Vec<usize>> {
    let wish = |&index: &usize| graph.nodes()[index].origin.hints()?.stage;
    let named = Vec::from_iter(BTreeSet::from_iter(staged.iter().filter_map(wish)));
    let spread = |stage| named.partition_point(|&other| other < stage) * count / named.len();
    (!named.is_empty()).then(|| staged.iter().map(|index| wish(index).map_or(0, spread)).collect())
}

/// Stages of about equal cost, in which work and weights count alike, cut where little crosses.
fn balanced(graph: &Graph, staged: &[usize], costs: &[[f64; 2]], count: usize) -> Vec<usize> {
    let totals = [0, 1].map(|kind| costs.iter().map(|cost| cost[kind]).sum::<f64>().max(1.0));
    let mut last_read = vec![0; graph.value_count()];
    for (position, &index) in staged.iter().enumerate() {
        graph.nodes()[index].inputs.iter().for_each(|input| last_read[input.index()] = position);
    }
    // Before each node: the cost so far in stages, and the elements that are live.
    let (mut places, mut freed, mut here) = (Vec::new(), vec![0.0; staged.len()], [0.0, 0.0]);
    for (position, &index) in staged.iter().enumerate() {
        places.push(here);
        for &output in
            graph.nodes()[index].outputs.iter().filter(|own| last_read[own.index()] > position)
        {
            let ty = graph.ty(output);
            let size = if ty.dtype.is_plain() { elements(ty) } else { 1e12 };
            (here[1], freed[last_read[output.index()]]) =
                (here[1] + size, freed[last_read[output.index()]] + size);
        }
        let cost = (costs[position][0] / totals[0] + costs[position][1] / totals[1]) / 2.0;
        here = [here[0] + cost * count as f64, here[1] - freed[position]];
    }
    let cut = |stage: usize| {
        // Half the traffic is worth a tenth of a stage, and it takes a 500th to be worth three.
        let badness = |&[cost, live]: &[f64; 2]| {
            ((cost - stage as f64) * 10.0).powi(2) + live.max(1.0).log2()
        };
        (1..places.len())
            .min_by(|&one, &other| badness(&places[one]).total_cmp(&badness(&places[other])))
    };
    let cuts: Vec<_> = (1..count).filter_map(cut).collect();
    (0..staged.len()).map(|position| cuts.iter().filter(|&&cut| cut <= position).count()).collect()
}

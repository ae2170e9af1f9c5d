//! The pass `bf16-storage`, which keeps activations and their gradients in bf16 between kernels.
//!
//! Every op still computes in f32. A value that is stored narrow is rounded once, by a Cast that
//! joins the kernel before it, and its readers widen it as they load it:
//!
//! ```text
//! h = Gelu(x)           h = Cast[bf16](Gelu(x))
//! y = MatMul(h, w)  ->  y = MatMul(Widen(h), w)
//! ```
//!
//! Only large tensors that lie between two matmuls or convolutions count. So weights and their
//! gradients, masks, the statistics of norms, the model's outputs and the loss stay in f32. A library's
//! matmul cannot round as it reads, so its other computed operands get a rounded copy that only it reads.

use std::collections::HashMap;

use whaam_ir::{Builder, Composite, DType, Dim, Graph, Node, Op, Phase, Result, Val, ValueId};

use crate::analysis::{MemoryEstimate, ValueTable, dependents};
use crate::{KernelSet, fusion};

/// A smaller tensor stays in cache, so rounding it would save nothing.
const MIN_BYTES: u64 = 16 << 10;
/// A library multiplies f32 operands as they are if the matmul is smaller than this along any axis.
pub const SMALLEST_ROUNDED_SIZE: usize = 32;

pub(super) fn store_in_bf16(
    graph: &Graph,
    kernels: &dyn KernelSet,
    feed_count: usize,
) -> Result<Graph> {
    let is_narrowed = narrowed_values(graph, kernels, feed_count);
    let has_copy = copied_operands(graph, kernels, feed_count);
    let builder = Builder::default();
    let mut rounded = Rounded { graph, kernels, stored: HashMap::new(), widened: HashMap::new() };

    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        let mut inputs = inputs.to_vec();
        if !is_strided_view(&node.op) {
            for (position, input) in inputs.iter_mut().enumerate() {
                let source = source_of(graph, node.inputs[position]);
                let reads_copy = has_copy[source] && is_rounded_factor(graph, node, position);
                if reads_copy
                    || (is_narrowed[source]
                        && reads_rounded(graph, kernels, node, position, source))
                {
                    *input = rounded.read(node.inputs[position], node.origin.phase);
                }
            }
        }
        let results = builder.copy(node, &inputs);
        for (&output, result) in node.outputs.iter().zip(&results) {
            if is_narrowed[output] || has_copy[output] {
                rounded.stored.insert(output, result.cast(DType::BF16));
            }
        }
        Ok(results)
    })?;
    builder.finish(&outputs)
}

/// The rounded versions of the old graph's values.
struct Rounded<'g, 'b> {
    graph: &'g Graph,
    kernels: &'g dyn KernelSet,
    /// In bf16.
    stored: HashMap<ValueId, Val<'b>>,
    /// In f32 again, by whether the forward pass reads them. Where widening takes a copy, the forward
    /// pass's must not live on until the backward pass.
    widened: HashMap<(ValueId, bool), Val<'b>>,
}

impl<'b> Rounded<'_, 'b> {
    /// `value`, which is a narrowed value or a view of one, for a reader in `phase`.
    fn read(&mut self, value: ValueId, phase: Phase) -> Val<'b> {
        let key = (value, phase == Phase::Forward);
        if let Some(&widened) = self.widened.get(&key) {
            return widened;
        }
        let widened = match (self.stored.get(&value), self.graph.producer(value)) {
            (Some(stored), _) if self.kernels.widens_on_load() => stored.apply(Op::Widen),
            (Some(stored), _) => stored.cast(DType::F32),
            (None, Some(view)) => self.read(view.inputs[0], phase).apply(view.op.clone()),
            (None, None) => unreachable!("no input is narrowed"),
        };
        self.widened.insert(key, widened);
        widened
    }
}

fn is_strided_view(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_))
}

/// The value that `value` is a view of, which may be itself.
fn source_of(graph: &Graph, mut value: ValueId) -> ValueId {
    while let Some(node) = graph.producer(value)
        && is_strided_view(&node.op)
    {
        value = node.inputs[0];
    }
    value
}

/// Whether `reader` comes after the forward pass, which has made `value`.
fn reads_saved(graph: &Graph, reader: &Node, value: ValueId) -> bool {
    let is_forward = |node: &Node| node.origin.phase == Phase::Forward;
    graph.producer(value).is_some_and(is_forward) && !is_forward(reader)
}

/// Whether `node` takes the rounded version of `source`, which its input at `position` is a view of.
/// A kernel that would need a widened copy takes the original, as long as that is still at hand.
fn reads_rounded(
    graph: &Graph,
    kernels: &dyn KernelSet,
    node: &Node,
    position: usize,
    source: ValueId,
) -> bool {
    // Attention's gradient computes the scores again, and they must be the very same.
    let is_attention =
        matches!(node.op, Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)));
    is_attention || reads_saved(graph, node, source) || kernels.reads_narrow(graph, node, position)
}

/// What the readers of a value and of its views have in common.
#[derive(Clone, Copy)]
struct Readers {
    count: usize,
    any_reads_saved: bool,
    any_is_recurrent: bool,
    all_read_narrow: bool,
    all_multiply: bool,
    all_are_elementwise: bool,
}

fn readers_of(graph: &Graph, kernels: &dyn KernelSet) -> ValueTable<Readers> {
    let nobody = Readers {
        count: 0,
        any_reads_saved: false,
        any_is_recurrent: false,
        all_read_narrow: true,
        all_multiply: true,
        all_are_elementwise: true,
    };
    let mut table = ValueTable::new(graph, nobody);
    for node in graph.nodes().iter().filter(|node| !is_strided_view(&node.op)) {
        for (position, &input) in node.inputs.iter().enumerate() {
            let source = source_of(graph, input);
            let readers = &mut table[source];
            readers.count += 1;
            readers.any_reads_saved |= reads_saved(graph, node, source);
            readers.any_is_recurrent |=
                matches!(node.op, Op::Composite(Composite::LstmGrad | Composite::GruGrad));
            readers.all_read_narrow &= kernels.reads_narrow(graph, node, position);
            readers.all_multiply &= node.op.is_matmul_like();
            readers.all_are_elementwise &= node.op.is_elementwise();
        }
    }
    table
}

fn is_projected_loss(op: &Op) -> bool {
    matches!(op, Op::Composite(Composite::ProjectedLoss(_)))
}

fn multiplies(op: &Op) -> bool {
    op.is_matmul_like() || is_projected_loss(op)
}

/// Whether each value is computed from the feeds by way of a matmul, and goes on into another. For a
/// value of the forward pass, that must be of the forward pass too.
fn between_matmuls(graph: &Graph, feed_count: usize) -> ValueTable<bool> {
    let depends_on_feeds = dependents(graph, &graph.inputs[..feed_count]);
    let mut follows = ValueTable::new(graph, false);
    for node in graph.nodes() {
        let starts = multiplies(&node.op) && depends_on_feeds.any(&node.inputs);
        follows.set_all(&node.outputs, starts || follows.any(&node.inputs));
    }

    let mut precedes = ValueTable::new(graph, false);
    for node in graph.nodes().iter().rev() {
        let leads_to_matmul = multiplies(&node.op) || precedes.any(&node.outputs);
        // An optimiser may multiply gradients, as Muon does.
        if leads_to_matmul && node.origin.phase != Phase::Update {
            for &input in &node.inputs {
                let is_forward_matmul = is_projected_loss(&node.op) && input == node.inputs[0];
                precedes[input] |=
                    follows[input] && (is_forward_matmul || !reads_saved(graph, node, input));
            }
        }
    }
    precedes
}

/// The values to store in bf16: those that wait for the backward pass, and others where rounding
/// takes no pass over memory or saves one.
fn narrowed_values(graph: &Graph, kernels: &dyn KernelSet, feed_count: usize) -> ValueTable<bool> {
    let memory = MemoryEstimate::of(graph);
    let readers = readers_of(graph, kernels);
    let is_activation = between_matmuls(graph, feed_count);
    let is_inside_group = fusion::values_inside_groups(graph, kernels);

    let mut is_narrowed = ValueTable::new(graph, false);
    for node in graph.nodes().iter().filter(|node| !node.op.is_view()) {
        for &value in &node.outputs {
            let ty = graph.ty(value);
            let is_large = memory.bytes(value) >= MIN_BYTES && ty.shape.last() != Some(&Dim::ONE);
            let Readers { count, all_read_narrow, all_multiply, .. } = readers[value];
            let is_read_by_epilogue = node.op.is_matmul_like()
                && count == 1
                && readers[value].all_are_elementwise
                && !kernels.multiplies_in_library();
            let stays_in_cache = is_inside_group[value] || is_read_by_epilogue;
            let is_free = all_read_narrow && (all_multiply || kernels.writes_narrow(graph, node));

            is_narrowed[value] = ty.dtype == DType::F32
                && is_activation[value]
                && is_large
                && !is_statistic(node, value)
                && !readers[value].any_is_recurrent
                && (readers[value].any_reads_saved || (is_free && !stays_in_cache));
        }
    }
    for &output in &graph.outputs {
        is_narrowed[source_of(graph, output)] = false;
    }
    is_narrowed
}

/// Whether the input of `node` at `position` is a factor of a matmul that is worth rounding.
fn is_rounded_factor(graph: &Graph, node: &Node, position: usize) -> bool {
    let is_large = |factor: &ValueId| {
        let mut matrix_axes = graph.ty(*factor).shape.iter().rev().take(2);
        matrix_axes.all(|len| len.size().is_none_or(|len| len >= SMALLEST_ROUNDED_SIZE))
    };
    (matches!(node.op, Op::MatMul(_)) || is_projected_loss(&node.op))
        && position < 2
        && node.origin.phase != Phase::Update
        && node.inputs[..2].iter().all(is_large)
}

/// The values that are computed from the feeds, and that a library's matmul reads in bf16.
fn copied_operands(graph: &Graph, kernels: &dyn KernelSet, feed_count: usize) -> ValueTable<bool> {
    let mut has_copy = ValueTable::new(graph, false);
    if !kernels.multiplies_in_library() {
        return has_copy;
    }
    let depends_on_feeds = dependents(graph, &graph.inputs[..feed_count]);
    for node in graph.nodes() {
        for (position, &input) in node.inputs.iter().enumerate() {
            let source = source_of(graph, input);
            has_copy[source] |= is_rounded_factor(graph, node, position)
                && kernels.reads_narrow(graph, node, position)
                && depends_on_feeds[source]
                && graph.producer(source).is_some_and(|producer| !producer.op.is_view());
        }
    }
    has_copy
}

/// Whether `value` is a further output of `node`, beside its result, that later kernels need exactly.
fn is_statistic(node: &Node, value: ValueId) -> bool {
    value != node.outputs[0] && !matches!(node.op, Op::Composite(Composite::AttentionGrad(_)))
}

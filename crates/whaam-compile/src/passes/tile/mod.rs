//! Runs a part of a graph several times on slices of its data, so that only one slice's values are
//! live at a time.
//!
//! This serves two ways to save memory. *Micro-batches* split all that follows from the batch. A
//! *chunked loss* splits only what touches a cross-entropy's logits.
//!
//! Both start from an axis of some values, and follow it through the graph with the rules of
//! `rules.rs`. With the rows of `x` and `dy` in two parts:
//!
//! ```text
//! y  = MatMul(x, w)      y  is  MatMul(x1, w)  above  MatMul(x2, w)
//! dw = MatMul(xᵀ, dy)    dw is  MatMul(x1ᵀ, dy1)  +  MatMul(x2ᵀ, dy2)
//! ```
//!
//! A node without a rule, such as a softmax across the batch, runs whole after the parts, and so
//! does all that follows from it. A model whose examples interact stays right, and only saves less.

pub(super) mod rules;
mod tiling;

use whaam_ir::{Composite, Graph, Node, Op, Phase, Result, ValueId};

use self::tiling::Tiling;
use crate::analysis::{MemoryEstimate, ValueTable, dependents};

/// Runs the batch in `part_count` parts, if its size is known.
///
/// The batch is the first axis of the first feed, and of each other feed that has the same length.
pub(super) fn micro_batches(graph: Graph, part_count: usize, feed_count: usize) -> Result<Graph> {
    let (feeds, state) = graph.inputs.split_at(feed_count);
    let first_axis = |feed: ValueId| graph.ty(feed).shape.first()?.size();
    let batch_size = feeds.first().and_then(|&feed| first_axis(feed)).unwrap_or(0);
    if part_count < 2 || batch_size < 2 {
        return Ok(graph);
    }

    let mut batched_feeds = feeds.to_vec();
    batched_feeds.retain(|&feed| first_axis(feed) == Some(batch_size));

    // What depends on no state, such as a mask or the count of the labels, is small. It is computed
    // whole, before the parts, so that each part can divide by the count of the whole batch.
    let depends_on_state = dependents(&graph, state);
    let may_tile =
        |node: &Node| depends_on_state[node.outputs[0]] && node.origin.phase != Phase::Update;
    Tiling::new(&graph, &batched_feeds, 0, batch_size, &may_tile).apply(part_count)
}

/// Computes the logits of each cross-entropy, their loss and their gradient in `part_count` parts.
pub(super) fn chunk_losses(mut graph: Graph, part_count: usize) -> Result<Graph> {
    if part_count < 2 {
        return Ok(graph);
    }

    // Chunking turns one loss into several. Going from the last, those that are still whole keep
    // their positions among the losses.
    let loss_count = cross_entropies(&graph).count();
    for position in (0..loss_count).rev() {
        let loss = cross_entropies(&graph).nth(position);
        if let Some(tiling) = loss.and_then(|loss| loss_tiling(&graph, loss)) {
            graph = tiling.apply(part_count)?;
        }
    }
    Ok(graph)
}

fn cross_entropies(graph: &Graph) -> impl Iterator<Item = &Node> {
    graph.nodes().iter().filter(|node| node.op == Op::Composite(Composite::CrossEntropy))
}

/// The tiling that splits the logits of `loss`, if a matmul makes them.
fn loss_tiling<'g>(graph: &'g Graph, loss: &Node) -> Option<Tiling<'g>> {
    // Look past a bias, a temperature or a reshape for the output projection.
    let logits = loss.inputs[0];
    let mut projection = graph.producer(logits)?;
    while projection.op.is_elementwise() || projection.op.is_view() {
        projection = graph.producer(*projection.inputs.first()?)?;
    }
    let Op::MatMul(_) = projection.op else { return None };
    let [hidden, _weight] = projection.inputs[..] else { return None };

    // With a batch of one, the tokens are split.
    let shape = graph.ty(hidden).sizes().ok()?;
    let axis = shape[..shape.len() - 1].iter().position(|&len| len > 1)?;

    // The values to avoid: the logits, and all that is as large and follows from them without a
    // matmul in between. The matmuls that read those reduce them to the gradients of the projection.
    let memory = MemoryEstimate::of(graph);
    let mut is_like_logits = ValueTable::new(graph, false);
    is_like_logits[projection.outputs[0]] = true;
    for node in graph.nodes().iter().filter(|node| !matches!(node.op, Op::MatMul(_))) {
        let is_as_large = memory.bytes(node.outputs[0]) == memory.bytes(logits);
        is_like_logits[node.outputs[0]] = is_as_large && is_like_logits.any(&node.inputs);
    }

    let may_tile =
        |node: &Node| is_like_logits.any(&node.inputs) || is_like_logits.any(&node.outputs);
    Some(Tiling::new(graph, &[hidden], axis, shape[axis], &may_tile))
}

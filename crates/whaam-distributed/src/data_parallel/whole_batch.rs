//! Gives a loss that compares examples with each other, as in-batch negatives do, the whole batch.
//!
//! Each rank runs the model on its share, gathers the other ranks' results, and computes the same
//! loss as they do. Its own rows of that loss's gradient are all that it needs, so the backward pass
//! sends nothing. The loss's targets are not split, and so tell the program the size of the whole batch.

use std::sync::Arc;

use whaam_ir::{Builder, DType, Dim, HostOp, Origin, Phase, Program, Result, Tensor, Val};

use crate::RankContext;

/// `model` with all ranks' rows of its last `count` outputs, which are the tensors that the loss reads.
pub(super) fn with_gathered_outputs(
    model: Program,
    count: usize,
    context: &Arc<RankContext>,
) -> Result<Program> {
    let Program { graph, feeds, state, mut entries } = model;
    let b = Builder::extending(graph);
    b.set_origin(Origin::named("the other ranks", Phase::Forward));
    let outputs = &mut entries[0].outputs;
    let first = outputs.len() - count;
    // Each gather waits for the one before, so that all ranks run them in the same order.
    let mut previous = None;
    for output in &mut outputs[first..] {
        let whole = gathered(context, b.val(*output), previous);
        *output = whole.id;
        previous = Some(whole);
    }
    Ok(Program { graph: b.finish(&[])?, feeds, state, entries })
}

fn gathered<'b>(context: &Arc<RankContext>, rows: Val<'b>, previous: Option<Val<'b>>) -> Val<'b> {
    // A model that fixes the size of its batch gets all of it on every rank.
    if rows.dim(0).size().is_some() {
        return rows;
    }
    let ty = rows.ty().with_shape(rows.shape_with(0, Dim::symbol("the whole batch")));
    let for_run = Arc::clone(context);
    let mut op = HostOp::new("GatherBatch", ty, move |inputs| gather_rows(&for_run, &inputs[0]));
    let for_gradient = Arc::clone(context);
    op.gradient = Some(Arc::new(move |[inputs, _, gradients]| {
        let mut results = vec![None; inputs.len()];
        results[0] = Some(own_gradient(&for_gradient, inputs[0], gradients[0]));
        results
    }));
    let inputs: Vec<_> = [rows].into_iter().chain(previous).collect();
    op.apply(rows.builder, &inputs)
}

fn gather_rows(context: &RankContext, rows: &Tensor) -> Result<Tensor> {
    let share = context.share();
    let shape = [&[share.batch_size], &rows.shape()[1..]].concat();
    let mut whole = Tensor::zeros(rows.dtype(), &shape)?;
    if context.is_planning() {
        return Ok(whole);
    }

    // An empty share has a stand-in, which is not sent.
    let row_bytes = rows.bytes().len() / rows.shape()[0];
    let parts = context.job.gather(&rows.bytes()[..share.rows.len() * row_bytes]);
    let first_rows = context.job.gather_numbers(share.rows.start);
    let bytes = whole.bytes_mut()?;
    for (part, first_row) in parts.iter().zip(first_rows) {
        bytes[first_row * row_bytes..][..part.len()].copy_from_slice(part);
    }
    Ok(whole)
}

/// The part of the whole batch's `gradient` that belongs to this rank's `rows`.
fn own_gradient<'b>(context: &Arc<RankContext>, rows: Val<'b>, gradient: Val<'b>) -> Val<'b> {
    let b = rows.builder;
    let first_row = context.share_scalar(b, DType::I64, |share| share.rows.start as f64);
    // So that the ranks' losses add up to one, each was scaled by the fraction that its share is.
    // But no other rank adds to the gradient of these rows, so that is undone.
    let factor = context.share_scalar(b, gradient.dtype(), |share| {
        if share.rows.is_empty() { 0.0 } else { share.fraction().recip() }
    });
    gradient.gather(0, b.iota(rows.dim(0)) + first_row) * factor
}

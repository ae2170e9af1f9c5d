//! Rewrites a model so that it behaves, on a share of each batch, as it would on the whole.
//!
//! Three things change. Dropout must give each example the random numbers that it would get in one
//! process, so the random generator's counters are offset by the share's first row. The stand-in of an
//! empty share must not count in BatchNorm's statistics. And collective ops that the model itself
//! contains are connected to the ranks.

use std::sync::Arc;

use whaam_ir::{
    Binary, Builder, DType, Dim, Group, HostOp, Op, Program, Result, Tensor, Val, element_count,
    ensure,
};

use crate::share::Share;
use crate::{RankContext, statistics};

/// `model`, for a rank that sees only a share of each batch.
pub fn adapt_to_shares(model: Program, context: &Arc<RankContext>) -> Result<Program> {
    let leading_dims = model.feeds.iter().filter_map(|feed| feed.ty.shape.first().copied());
    let batch_dims: Vec<_> = leading_dims.filter(|dim| dim.is_symbol()).collect();

    model.rewritten(|graph| {
        let b = Builder::default();
        let inputs = b.inputs_like(&graph);
        let first_row = context.share_scalar(&b, DType::I64, |share| share.rows.start as f64);
        let presence = context.share_scalar(&b, DType::F64, Share::presence);
        let outputs = b.replay(&graph, &inputs, |node, inputs| {
            Ok(match (&node.op, inputs) {
                (&Op::AllGather(group), &[x]) => vec![all_gather(context, group, x)],
                (&Op::ReduceScatter(group), &[x]) => vec![reduce_scatter(context, group, x)],
                (Op::Binary(Binary::Philox), &[key, counters]) => {
                    b.copy(node, &[key, offset_counters(counters, first_row, &batch_dims)])
                }
                (_, &[terms]) if statistics::is_sum(node) => b.copy(node, &[terms * presence]),
                _ => b.copy(node, inputs),
            })
        })?;
        b.finish(&outputs)
    })
}

/// The random generator's `counters`, moved past those of the examples before `first_row`. They stay
/// as they are if their first axis has nothing to do with the batch.
fn offset_counters<'b>(counters: Val<'b>, first_row: Val<'b>, batch_dims: &[Dim]) -> Val<'b> {
    let shape = counters.shape();
    let leading_symbols = Dim::symbols_in(shape.first().copied());
    match batch_dims.iter().find(|batch| leading_symbols.contains(batch)) {
        Some(&batch) => counters + first_row * element_count(&shape).floor_div(batch),
        None => counters,
    }
}

/// [`Op::AllGather`]: `x` of each rank in this one's group, stacked along a new first axis.
fn all_gather<'b>(context: &Arc<RankContext>, group: Group, x: Val<'b>) -> Val<'b> {
    let mut shape = x.shape();
    shape.insert(0, group.size.into());

    let for_run = Arc::clone(context);
    let mut op = HostOp::new("AllGather", x.ty().with_shape(shape), move |inputs| {
        gather_tensors(&for_run, group, &inputs[0])
    });
    let for_gradient = Arc::clone(context);
    op.gradient = Some(Arc::new(move |[_, _, gradients]| {
        vec![Some(reduce_scatter(&for_gradient, group, gradients[0]))]
    }));
    op.apply(x.builder, &[x])
}

fn gather_tensors(context: &RankContext, group: Group, x: &Tensor) -> Result<Tensor> {
    let job = context.job;
    // The transport has no groups, so all ranks gather from all, and each picks its group's parts.
    let of_all_ranks = if context.is_planning() {
        vec![x.bytes().into(); job.size()]
    } else {
        job.gather(x.bytes())
    };
    let parts: Vec<_> = group.members(job.rank()).map(|rank| &of_all_ranks[rank][..]).collect();
    ensure!(
        parts.iter().all(|part| part.len() == x.bytes().len()),
        Input,
        "the ranks' tensors differ in size; use batches that divide evenly among the ranks"
    );
    Tensor::from_bytes(x.dtype(), &[&[group.size], x.shape()].concat(), &parts.concat())
}

/// [`Op::ReduceScatter`]: the sum over the group of this rank's slice of `x`'s first axis.
fn reduce_scatter<'b>(context: &Arc<RankContext>, group: Group, x: Val<'b>) -> Val<'b> {
    let position = group.position(context.job.rank());
    let terms = all_gather(context, group, x).layer(1, position);
    terms.sum(&[0]).squeeze(&[0])
}

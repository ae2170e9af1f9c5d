//! What changes in the model itself when it sees only a share of each batch.

use std::sync::Arc;

use whaam_ir::{
    Binary, Builder, DType, Dim, Group, HostOp, Op, Program, Result, Tensor, Val, element_count,
    ensure,
};

use super::Link;

/// [`Op::AllGather`] over the ranks.
fn all_gather<'b>(link: &Arc<Link>, group: Group, x: Val<'b>) -> Val<'b> {
    let (own, ty) =
        (Arc::clone(link), x.ty().with_shape([&[group.size.into()], &x.shape()[..]].concat()));
    let mut op = HostOp::new("AllGather", ty, move |inputs| {
        let (x, job) = (&inputs[0], own.job);
        let all = if own.only_plans() {
            vec![x.bytes().into(); job.size()]
        } else {
            job.gather(x.bytes())
        };
        let parts: Vec<_> = group.members(job.rank()).map(|rank| &all[rank][..]).collect();
        ensure!(
            parts.iter().all(|part| part.len() == x.bytes().len()),
            Input,
            "the ranks' tensors differ in size; use batches that divide evenly among the ranks"
        );
        Tensor::from_bytes(x.dtype(), &[&[group.size], x.shape()].concat(), &parts.concat())
    });
    let link = Arc::clone(link);
    op.gradient = Some(Arc::new(move |[_, _, gradients]| {
        vec![Some(reduce_scatter(&link, group, gradients[0]))]
    }));
    op.apply(x.builder, &[x])
}

fn reduce_scatter<'b>(link: &Arc<Link>, group: Group, x: Val<'b>) -> Val<'b> {
    let own = all_gather(link, group, x).layer(1, group.position(link.job.rank()));
    own.sum(&[0]).squeeze(&[0])
}

/// Connects the model's own collectives to the ranks, and makes each example draw the random
/// numbers that it would in the whole batch.
pub fn on_a_share(model: Program, link: &Arc<Link>) -> Result<Program> {
    let leading = model.feeds.iter().filter_map(|feed| feed.ty.shape.first().copied());
    let batches: Vec<_> = leading.filter(|dim| dim.is_symbol()).collect();
    let per_example = |shape: &[Dim]| {
        let symbols = Dim::symbols_in(shape.first().copied());
        Some(element_count(shape).floor_div(*batches.iter().find(|batch| symbols.contains(batch))?))
    };
    model.rewritten(|graph| {
        let b = Builder::default();
        let inputs = b.inputs_like(&graph);
        let first = link.value(&b, DType::I64, |share| share.rows.start as f64);
        let outputs = b.replay(&graph, &inputs, |node, inputs| {
            Ok(match (&node.op, inputs) {
                (&Op::AllGather(group), &[x]) => vec![all_gather(link, group, x)],
                (&Op::ReduceScatter(group), &[x]) => vec![reduce_scatter(link, group, x)],
                (Op::Binary(Binary::Philox), &[key, counters]) => {
                    let moved = per_example(&counters.shape()).map(|each| counters + first * each);
                    b.copy(node, &[key, moved.unwrap_or(counters)])
                }
                _ => b.copy(node, inputs),
            })
        })?;
        b.finish(&outputs)
    })
}

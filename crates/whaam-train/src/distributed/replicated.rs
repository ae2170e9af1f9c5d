//! Data parallelism: each rank runs the whole model on its share of the batch.

use std::collections::VecDeque;
use std::sync::Arc;

use whaam_ir::{Builder, DType, Entry, Origin, Phase, Program, Result, Val};

use super::collectives::{Chain, buckets};
use super::rows::looked_up;
use super::{Link, Peers};
use crate::loss::divisor;
use crate::step::slots::Slots;
use crate::step::{differentiate, finite, ids, judged};
use crate::{Loss, Updating};

/// How many buckets travel while the backward pass goes on. More would only take memory.
const UNDER_WAY: usize = 3;

/// Sums a loss's `totals` and `gradients` over the ranks, the latter in buckets in the order in
/// which they are ready. Returns the mean loss, its count, and the sums or their shards, which
/// are divided by that count unless they are to be accumulated.
fn summed<'b>(
    chain: &Chain<'b>,
    totals: [Val<'b>; 2],
    gradients: &[Val<'b>],
    [is_sharded, accumulates]: [bool; 2],
) -> ([Val<'b>; 2], Vec<Val<'b>>) {
    let travels_as_rows =
        |&at: &usize| !chain.link.is_on_device && looked_up(gradients[at]).is_some();
    let (tables, mut dense): (Vec<_>, Vec<_>) = (0..gradients.len()).partition(travels_as_rows);
    dense.sort_by_key(|&at| chain.b.graph().producer_index(gradients[at].id));
    let tensors: Vec<_> = dense.iter().map(|&at| gradients[at]).collect();
    let mut waiting = buckets(&Vec::from_iter(tensors.iter().map(|own| own.ty()))).into_iter();

    let finish_totals = chain.start_sum(&totals, false);
    let mut start = || waiting.next().map(|bucket| chain.start_sum(&tensors[bucket], is_sharded));
    let mut started: VecDeque<_> = std::iter::from_fn(&mut start).take(UNDER_WAY).collect();
    let one = chain.b.scalar(DType::F32, 1.0);
    let totals = finish_totals(chain, one);
    let count = if accumulates { one } else { divisor(totals[1]) };
    let mean = finite(totals[0] / divisor(totals[1]), "it");
    chain.after(mean);
    let (mut sums, mut dense) = (gradients.to_vec(), dense.into_iter());
    while let Some(finish) = started.pop_front() {
        finish(chain, count).into_iter().zip(&mut dense).for_each(|(sum, at)| sums[at] = sum);
        started.extend(start());
    }
    for at in tables {
        let [indices, rows] = looked_up(gradients[at]).expect("it is a table's");
        sums[at] =
            chain.sum_rows(gradients[at], [indices, rows / count.cast(rows.dtype())], is_sharded);
    }
    ([mean, totals[1]], sums)
}

/// Like [`training_step`](crate::training_step) for one rank, with what [`Share::weights`](super::Share::weights)
/// takes. Only the entries that update involve the other ranks.
pub fn replica(
    model: Program,
    own_feeds: usize,
    (loss, updating): (&Loss, &Updating),
    link: &Arc<Link>,
    is_sharded: bool,
) -> Result<(Program, [bool; 2])> {
    let (Program { graph, feeds, state, mut entries }, judged) =
        judged(model, own_feeds, loss, updating)?;
    let (b, nature) = (Builder::extending(graph), judged.nature(&loss.kind));
    b.set_origin(Origin::named("the loss", Phase::Forward));
    let (mut slots, chain) = (Slots { b: &b, feeds, state }, Chain::new(&b, link));
    let totals = link.weighted([b.val(judged.sum), b.val(judged.count)], nature);
    let (trained, own) = differentiate(&slots, updating, totals[0])?;
    let is_wide = |own: &Val<'_>| matches!(own.dtype(), DType::F32 | DType::F64);
    whaam_ir::ensure!(
        own.iter().chain(&totals).all(is_wide),
        Unsupported,
        "ranks can share only a loss and gradients of float32 or float64"
    );
    let means: Vec<_> = own.iter().map(|&sum| sum / divisor(totals[1]).cast(sum.dtype())).collect();
    entries.push(Entry { outputs: ids(&means), ..judged.with_labels.clone() });

    b.set_origin(Origin::named("the other ranks", Phase::Update));
    let (totals, gradients) = summed(&chain, totals, &own, [is_sharded, updating.accumulates]);
    let step = Entry { outputs: ids(&totals), updates: judged.variables, ..judged.with_labels };
    let peers = if is_sharded { Peers::Shards(&chain) } else { Peers::Whole };
    entries.extend(slots.updating_entries(updating, &trained, (gradients, totals[1]), step, peers));
    Ok((slots.finish(entries)?, nature))
}

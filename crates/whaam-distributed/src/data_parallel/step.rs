//! Builds one rank's training program for data parallelism.
//!
//! It has the entries of a single process's program, and only those that update involve the other
//! ranks. Each rank differentiates the *sum* of its losses, and divides by the count of the whole
//! batch afterwards. So no rank waits for another between the forward and the backward pass, unless
//! a BatchNorm needs their statistics.

use std::collections::VecDeque;
use std::sync::Arc;

use whaam_ir::{Builder, DType, Origin, Phase, Program, Result, TensorType, Val, ensure};
use whaam_train::{
    ModelWithLoss, NoPeers, Peers, StepBuilder, StepSettings, attach_loss, divisor, finite,
};

use crate::collectives::{Chain, Reduction, TableGradient, buckets};
use crate::data_parallel::whole_batch::with_gathered_outputs;
use crate::engine::RankProgram;
use crate::share::{LossScaling, compares_examples};
use crate::{RankContext, statistics};

/// How many buckets of gradients travel while the backward pass goes on. More would only take memory.
const BUCKETS_IN_FLIGHT: usize = 3;

/// Like [`whaam_train::training_step`], for one rank. With [`Reduction::ReduceScatter`], the
/// optimiser's state is sharded.
pub(crate) fn build(
    mut model: Program,
    settings: &StepSettings,
    context: &Arc<RankContext>,
    reduction: Reduction,
) -> Result<RankProgram> {
    if compares_examples(&settings.loss) {
        model = with_gathered_outputs(model, settings.loss.tensors().len(), context)?;
    }
    let ModelWithLoss { program, objective } = attach_loss(model, settings)?;
    let Program { graph, feeds, state, mut entries } = program;
    let scaling = LossScaling::of(&settings.loss, &objective);
    let b = Builder::extending(graph);
    b.set_origin(Origin::named("the loss", Phase::Forward));
    let mut step = StepBuilder { b: &b, settings, feeds, state };

    let [sum, count] = context.scaled_loss([b.val(objective.sum), b.val(objective.count)], scaling);
    let mut gradients = step.differentiate(sum)?;
    let can_be_summed = |value: &Val<'_>| matches!(value.dtype(), DType::F32 | DType::F64);
    ensure!(
        gradients.values.iter().chain([&sum, &count]).all(can_be_summed),
        Unsupported,
        "ranks can share only a loss and gradients of float32 or float64"
    );

    // The entry that returns gradients runs on the whole batch, and so needs no sum of them.
    let mut means = Vec::new();
    for &gradient in &gradients.values {
        means.push(gradient / divisor(count).cast(gradient.dtype()));
    }
    entries.push(objective.entry(&means));

    b.set_origin(Origin::named("the other ranks", Phase::Update));
    let chain = Chain::new(&b, context);
    // BatchNorm's sums are collectives too, and must not be overtaken on only some ranks.
    let last_statistics = statistics::last_sum(&b.graph());
    if let Some(sum) = last_statistics {
        chain.wait_for(b.val(sum));
    }
    let total = sum_over_ranks(&chain, [sum, count], &gradients.values, reduction, settings);
    gradients.values = total.gradients;

    let mut common = objective.entry(&[total.mean_loss, total.count]);
    common.updates = objective.model_updates;
    let peers: &dyn Peers<'_> = match reduction {
        Reduction::AllReduce => &NoPeers,
        Reduction::ReduceScatter => &ShardPeers { chain: &chain },
    };
    entries.extend(step.updating_entries(gradients, total.count, common, peers));
    let program = statistics::connect(step.finish(entries)?, context)?;
    Ok(RankProgram { program, scaling, stage: None })
}

/// The results for the whole batch.
struct BatchTotal<'b> {
    mean_loss: Val<'b>,
    count: Val<'b>,
    /// Those of the mean loss, or with accumulation those of its sum. They may be shards.
    gradients: Vec<Val<'b>>,
}

/// Sums a loss's `[sum, count]` and the `gradients` of that sum over the ranks.
fn sum_over_ranks<'b>(
    chain: &Chain<'b>,
    loss: [Val<'b>; 2],
    gradients: &[Val<'b>],
    reduction: Reduction,
    settings: &StepSettings,
) -> BatchTotal<'b> {
    // Both lists refer to positions in `gradients`.
    let mut tables = Vec::new();
    let mut dense = Vec::new();
    for (position, &gradient) in gradients.iter().enumerate() {
        match TableGradient::recognize(gradient) {
            Some(table) if !chain.is_on_device() => tables.push((position, table)),
            _ => dense.push(position),
        }
    }

    // Dense gradients travel in the order in which the backward pass makes them, so that the first
    // buckets are under way while it computes the rest.
    dense.sort_by_key(|&position| chain.b.graph().producer_index(gradients[position].id));
    let tensors: Vec<_> = dense.iter().map(|&position| gradients[position]).collect();
    let types: Vec<_> = tensors.iter().map(|tensor| tensor.ty()).collect();
    let mut waiting = buckets(&types).into_iter();

    let started_loss = chain.start_sum(&loss, Reduction::AllReduce);
    let mut in_flight = VecDeque::new();
    for bucket in waiting.by_ref().take(BUCKETS_IN_FLIGHT) {
        in_flight.push_back(chain.start_sum(&tensors[bucket], reduction));
    }

    let one = chain.b.scalar(DType::F32, 1.0);
    let loss = chain.finish_sum(started_loss, one);
    let count = loss[1];
    let gradient_divisor = if settings.accumulates { one } else { divisor(count) };
    let mean_loss = finite(loss[0] / divisor(count), "it");
    chain.wait_for(mean_loss);

    let mut dense_sums = Vec::new();
    while let Some(started) = in_flight.pop_front() {
        dense_sums.extend(chain.finish_sum(started, gradient_divisor));
        if let Some(bucket) = waiting.next() {
            in_flight.push_back(chain.start_sum(&tensors[bucket], reduction));
        }
    }

    let mut sums = gradients.to_vec();
    for (position, sum) in dense.into_iter().zip(dense_sums) {
        sums[position] = sum;
    }
    for (position, table) in tables {
        sums[position] = chain.sum_table(table, gradient_divisor, reduction);
    }
    BatchTotal { mean_loss, count, gradients: sums }
}

/// The other ranks, each of which updates its own flat shard of every weight.
struct ShardPeers<'c, 'b> {
    chain: &'c Chain<'b>,
}

impl<'b> Peers<'b> for ShardPeers<'_, 'b> {
    fn is_sharded(&self) -> bool {
        true
    }

    fn local_part(&self, weight: Val<'b>) -> Val<'b> {
        let shard = self.chain.local_shard(weight);
        weight.ravel().narrow(0, shard.start, shard.len())
    }

    fn join_parts(&self, parts: Vec<Val<'b>>, types: &[TensorType]) -> Vec<Val<'b>> {
        self.chain.gather_shards(&parts, types)
    }

    fn sum_over_weight(&self, sums: [Val<'b>; 2]) -> [Val<'b>; 2] {
        let totals = self.chain.sum_scalars(&sums);
        [totals[0], totals[1]]
    }

    fn sum_over_model(&self, sum: Val<'b>) -> Val<'b> {
        self.chain.sum_scalars(&[sum])[0]
    }
}

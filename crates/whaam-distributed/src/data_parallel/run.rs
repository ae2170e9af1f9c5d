//! Runs one rank's program for data parallelism.
//!
//! The sums of gradients are inside that program. What is left for here is to cut this rank's share
//! out of the batch, and to combine the ranks' metrics and variables afterwards.

use whaam_compile::PlanInfo;
use whaam_ir::{DType, ErrorKind, Result, Tensor, Transfer};
use whaam_runtime::MemoryNeed;
use whaam_train::EntryPoint;

use crate::context::Purpose;
use crate::engine::{Batch, Rank, decode, encode, merge_metrics};
use crate::share::{LossScaling, Share};

/// The results of `entry` for the whole `batch`. They are the same on all ranks.
pub(crate) fn run(
    rank: &Rank,
    entry: EntryPoint,
    batch: &Batch<'_>,
    profile: Option<&mut PlanInfo>,
) -> Result<Vec<Tensor>> {
    let job = rank.context.job;
    let share = &share_for(rank, entry, batch);
    rank.context.begin_call(share, Purpose::Run);
    let outputs = rank.engine.run(entry as usize, &batch.feed(share)?, profile)?;

    match entry {
        EntryPoint::Run | EntryPoint::Gradients => Ok(outputs),
        EntryPoint::Step | EntryPoint::Accumulate => {
            average_variables(rank, share)?;
            Ok(outputs)
        }
        EntryPoint::Evaluate if rank.scaling == LossScaling::WholeBatch => Ok(outputs),
        EntryPoint::Evaluate => {
            let mut metrics = Vec::new();
            for message in job.gather(&encode(&outputs)?) {
                metrics.push(decode(&message)?);
            }
            merge_metrics(&metrics, &batch.shares(job.size()), rank.scaling)
        }
    }
}

/// The part of `batch` that this rank runs `entry` on.
fn share_for(rank: &Rank, entry: EntryPoint, batch: &Batch<'_>) -> Share {
    let job = rank.context.job;
    match entry {
        // Not every output has a row for each example, so these are not split, but done by all.
        EntryPoint::Run | EntryPoint::Gradients => batch.whole(),
        EntryPoint::Evaluate | EntryPoint::Step | EntryPoint::Accumulate => {
            batch.shares(job.size()).swap_remove(job.rank())
        }
    }
}

/// Raises `need` to the memory that this rank takes for its part of `entry`. It sends nothing.
pub(crate) fn raise_need(
    rank: &Rank,
    entry: EntryPoint,
    batch: &Batch<'_>,
    need: &mut MemoryNeed,
) -> Result<()> {
    let share = share_for(rank, entry, batch);
    rank.context.begin_call(&share, Purpose::Plan);
    match rank.engine.raise_need(entry as usize, &batch.feed(&share)?, need) {
        // Only this rank has seen that. The real call finds it on all ranks together.
        Err(error) if error.kind() == ErrorKind::Diverged => Ok(()),
        outcome => outcome,
    }
}

/// Describes what this rank would do for its share of `batch`.
pub(crate) fn plan(rank: &Rank, entry: usize, batch: &Batch<'_>) -> Result<PlanInfo> {
    let job = rank.context.job;
    let share = &batch.shares(job.size())[job.rank()];
    rank.context.begin_call(share, Purpose::Plan);
    rank.engine.plan(entry, &batch.feed(share)?)
}

/// A model may update a variable from what it sees of the batch, such as a running mean. This makes
/// those equal again: each becomes the mean over the ranks, weighted by the size of their shares.
fn average_variables(rank: &Rank, share: &Share) -> Result<()> {
    let state = &rank.engine.program().state;
    let mut variables = Vec::new();
    let mut terms = Vec::new();
    for &slot in &rank.model_updated_slots {
        // Integers are counters, which are equal already.
        if !state[slot].port.ty.dtype.is_float() {
            continue;
        }
        let tensor = rank.engine.read_state(slot)?;
        for value in tensor.floats() {
            terms.extend((value * share.fraction()).to_ne_bytes());
        }
        variables.push((slot, tensor));
    }

    let sums = rank.context.job.transfer(Transfer::Sum(DType::F64), terms);
    let mut means = sums.as_chunks().0.iter().map(|&bytes| f64::from_ne_bytes(bytes));
    for (_, tensor) in &mut variables {
        let values = means.by_ref().take(tensor.count());
        *tensor = Tensor::from_floats(tensor.dtype(), tensor.shape(), values)?;
    }
    rank.engine.write_state(variables)
}

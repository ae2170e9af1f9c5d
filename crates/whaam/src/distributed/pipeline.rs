//! Runs one stage of a pipeline, on the one-forward-one-backward schedule.

use std::collections::VecDeque;

use whaam_compile::PlanInfo;
use whaam_distributed::Pending;
use whaam_ir::{Tensor, TensorView, error};
use whaam_train::distributed::{Share, StageEntry, WIRE};
use whaam_train::{EntryPoint, diverged};

use super::Ranks;
use super::messages::{Batch, broadcast, merged_metrics, receive, send};
use crate::Result;
use crate::trainer::metrics::mean;

/// With this many micro-batches for each stage, the stages wait for under a fifth of a step.
const PARTS_PER_STAGE: usize = 4;

fn wait(sent: impl IntoIterator<Item = Pending>) {
    sent.into_iter().for_each(|sent| drop(sent()));
}

/// Adds `fraction` of `next` to `total`. A counter is the same after every micro-batch.
fn blend(total: Option<&Tensor>, next: &Tensor, fraction: f64) -> Result<Tensor> {
    if !next.dtype().is_float() {
        return Ok(next.clone());
    }
    let before =
        total.map(Tensor::floats).unwrap_or_default().into_iter().chain(std::iter::repeat(0.0));
    let sums = next.floats().into_iter().zip(before).map(|(next, before)| before + next * fraction);
    Tensor::from_floats(next.dtype(), next.shape(), sums)
}

impl Ranks {
    fn before(&self) -> Option<usize> {
        self.job().rank().checked_sub(1)
    }

    fn after(&self) -> Option<usize> {
        Some(self.job().rank() + 1).filter(|&next| next < self.job().size())
    }

    fn shares(&self, batch: &Batch<'_>) -> Vec<Share> {
        let parts = batch.count.min(PARTS_PER_STAGE * self.job().size());
        (0..parts).map(|index| Share::new(batch.count, index, parts)).collect()
    }

    /// The feed of `entry`: what it needs of `share`, and `wires` for its other inputs.
    fn stage_feed<'a>(
        &'a self,
        entry: StageEntry,
        batch: &Batch<'a>,
        share: &Share,
        wires: &'a [Tensor],
    ) -> Result<Vec<(&'a str, TensorView<'a>)>> {
        let program = self.local.program();
        let names =
            program.entries[entry as usize].feeds.iter().map(|&at| program.feeds[at].name.as_str());
        let mut feed = batch.feed(share)?;
        // An input that the whole step lacks too stays, to be reported.
        feed.retain(|input| {
            names.clone().any(|name| name == input.0)
                || self.whole.feeds.iter().all(|own| own.name != input.0)
        });
        feed.extend(
            names.filter(|name| name.starts_with(WIRE)).zip(wires.iter().map(Tensor::view)),
        );
        self.link.announce(share.clone(), false);
        Ok(feed)
    }

    fn call(
        &self,
        entry: StageEntry,
        batch: &Batch<'_>,
        share: &Share,
        wires: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        self.local.run(entry as usize, &self.stage_feed(entry, batch, share, wires)?, None)
    }

    /// Passes each share through the stages, and returns the results of the last on all.
    fn relay(
        &self,
        entry: StageEntry,
        batch: &Batch<'_>,
        shares: &[Share],
    ) -> Result<Vec<Vec<Tensor>>> {
        let (job, mut results, mut sent) = (self.job(), Vec::new(), None);
        for share in shares {
            let outputs = self.call(entry, batch, share, &receive(job, self.before())?)?;
            match self.after() {
                Some(next) => wait(sent.replace(send(job, next, &outputs)?)),
                None => results.push(outputs),
            }
        }
        wait(sent);
        results.resize(shares.len(), Vec::new());
        results.into_iter().map(|own| broadcast(job, job.size() - 1, own)).collect()
    }

    /// Leaves the gradients of the loss's sum in each stage's state. Returns that sum, its count,
    /// and the next values of the variables.
    fn forward_and_backward(&self, batch: &Batch<'_>) -> Result<Vec<Tensor>> {
        let (job, shares) = (self.job(), self.shares(batch));
        let lead = job.size() - 1 - job.rank();
        let (mut kept, mut sent, mut totals) = (VecDeque::new(), VecDeque::new(), Vec::new());
        for time in 0..shares.len() + lead {
            if let Some(share) = shares.get(time) {
                let inputs = receive(job, self.before())?;
                if let Some(next) = self.after() {
                    sent.push_back(send(
                        job,
                        next,
                        &self.call(StageEntry::Forward, batch, share, &inputs)?,
                    )?);
                }
                kept.push_back(inputs);
            }
            let Some((index, inputs)) =
                time.checked_sub(lead).and_then(|index| Some((index, kept.pop_front()?)))
            else {
                continue;
            };
            let wires =
                [inputs, receive(job, self.after())?, vec![Tensor::new(&[index > 0], &[])?]]
                    .concat();
            let mut gradients = self.call(StageEntry::Backward, batch, &shares[index], &wires)?;
            if self.after().is_none() {
                let results = gradients.split_off(gradients.len() - 2 - self.variables.len());
                let fraction = |at| if at < 2 { 1.0 } else { shares[index].fraction() };
                let next = results
                    .iter()
                    .enumerate()
                    .map(|(at, own)| blend(totals.get(at), own, fraction(at)));
                totals = next.collect::<Result<_>>()?;
            }
            sent.extend(self.before().map(|to| send(job, to, &gradients)).transpose()?);
            // These are so old that the neighbours have asked for them.
            wait(sent.drain(..sent.len().saturating_sub(2 * (lead + 2))));
        }
        wait(sent);
        broadcast(job, job.size() - 1, totals)
    }

    fn all_gradients(&self, own: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut own = own.into_iter();
        let of = |&slot: &usize| {
            let (root, is_held) = self.holder(slot);
            let held = Vec::from_iter(is_held.then(|| own.next()).flatten());
            broadcast(self.job(), root, held)?
                .pop()
                .ok_or_else(|| error!(Internal, "a stage lacks a gradient"))
        };
        self.trained.iter().map(of).collect()
    }

    pub(super) fn run_stage(&self, entry: EntryPoint, batch: &Batch<'_>) -> Result<Vec<Tensor>> {
        let whole = Share::new(batch.count, 0, 1);
        let last = match entry {
            EntryPoint::Run => return Ok(self.relay(StageEntry::Run, batch, &[whole])?.remove(0)),
            EntryPoint::Evaluate => {
                let shares = self.shares(batch);
                let weights = shares.iter().map(|share| share.weights(self.nature));
                return merged_metrics(&Vec::from_iter(
                    self.relay(StageEntry::Evaluate, batch, &shares)?.into_iter().zip(weights),
                ));
            }
            EntryPoint::Gradients => StageEntry::Gradients,
            EntryPoint::Step => StageEntry::Step,
            EntryPoint::Accumulate => StageEntry::Accumulate,
        };
        let mut totals = self.forward_and_backward(batch)?;
        let [sum, count] = [0, 1].map(|at| totals[at].floats()[0]);
        if !sum.is_finite() && last != StageEntry::Gradients {
            return Err(error!(Diverged, "{}", diverged("it")).within("the loss"));
        }
        let [loss, count] = [mean(sum, count), count].map(|own| Tensor::new(&[own], &[]));
        let metrics = vec![loss?, count?];
        let outputs = self.call(last, batch, &whole, &metrics[1..])?;
        if last == StageEntry::Gradients {
            return self.all_gradients(outputs);
        }
        self.local
            .write_state(self.variables.iter().copied().zip(totals.split_off(2)).collect())?;
        Ok(metrics)
    }

    /// Describes the backward entry, which needs the most memory, on the largest micro-batch.
    pub(super) fn plan_stage(&self, batch: &Batch<'_>, returning: &[bool]) -> Result<PlanInfo> {
        let share = self.shares(batch).pop().unwrap_or_else(|| Share::new(1, 0, 1));
        let mut wires = receive(self.job(), self.before())?;
        if let Some(next) = self.after() {
            let outputs = self.call(StageEntry::Forward, batch, &share, &wires)?;
            wait([send(self.job(), next, &outputs)?]);
            wires.extend(
                outputs
                    .into_iter()
                    .zip(returning)
                    .filter_map(|(own, returns)| returns.then_some(own)),
            );
        }
        wires.push(Tensor::new(&[false], &[])?);
        self.local.plan(
            StageEntry::Backward as usize,
            &self.stage_feed(StageEntry::Backward, batch, &share, &wires)?,
        )
    }
}

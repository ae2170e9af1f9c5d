//! Runs one stage of a pipeline on a batch, and exchanges its results with the neighbouring stages.
//!
//! Training follows the one-forward-one-backward schedule (Narayanan et al., 2021). A stage starts with
//! a few forward passes, and from then on alternates. With three stages:
//!
//! ```text
//! stage 0:  F0 F1 F2 F3 B0 F4 B1 B2 B3 B4
//! stage 1:  F0 F1 F2 B0 F3 B1 F4 B2 B3 B4
//! stage 2:  F0 B0 F1 B1 F2 B2 F3 B3 F4 B4
//! ```
//!
//! So the micro-batches that it holds are at most one more than there are stages, whatever the batch.

use std::collections::VecDeque;

use whaam_compile::{PausedRun, PlanInfo};
use whaam_ir::{Port, Result, Tensor, TensorView, Transfer, error};
use whaam_train::{EntryPoint, diverged};

use super::stage::selected;
use super::{StageEntry, StageLayout};
use crate::Job;
use crate::context::Purpose;
use crate::engine::{
    Batch, Rank, broadcast, decode, encode, loss_metrics, merge_metrics, receive, send,
};
use crate::share::Share;
use crate::transport::wait_for_all;

/// With this many micro-batches for each stage, the stages wait for under a ninth of a step.
const MICRO_BATCHES_PER_STAGE: usize = 8;

/// One stage at work on one batch.
pub(crate) struct StageRunner<'a> {
    pub rank: &'a Rank,
    pub layout: &'a StageLayout,
    /// The inputs of the whole training step.
    pub step_inputs: &'a [Port],
    pub batch: &'a Batch<'a>,
}

/// A micro-batch between its forward and its backward pass.
struct InFlight {
    /// What the stage before has sent.
    inputs: Vec<Tensor>,
    /// The run that holds its activations. Without one, the backward pass computes them again.
    paused: Option<PausedRun>,
}

/// What a stage's forward pass gives.
struct ForwardPass {
    /// The activations for the next stage, if there is one.
    message: Vec<u8>,
    in_flight: InFlight,
}

/// What the last stage finds out about a batch, beside gradients.
#[derive(Default)]
struct BatchTotals {
    /// The loss's sum and its count, and then the next values of the slots that the model updates.
    tensors: Vec<Tensor>,
}

impl BatchTotals {
    /// How many of the tensors are the loss's.
    const OF_LOSS: usize = 2;

    /// Adds the `results` of one micro-batch, which are in the same order.
    fn add(&mut self, results: &[Tensor], micro_batch: &Share) -> Result<()> {
        let mut totals = Vec::new();
        for (position, result) in results.iter().enumerate() {
            // An integer is a counter, which is the same after every micro-batch.
            if !result.dtype().is_float() {
                totals.push(result.clone());
                continue;
            }
            // The loss is already scaled to add up. The model's variables become a weighted mean.
            let factor = if position < Self::OF_LOSS { 1.0 } else { micro_batch.fraction() };
            let mut sums = match self.tensors.get(position) {
                Some(total) => total.floats(),
                None => vec![0.0; result.count()],
            };
            for (sum, term) in sums.iter_mut().zip(result.floats()) {
                *sum += term * factor;
            }
            totals.push(Tensor::from_floats(result.dtype(), result.shape(), sums)?);
        }
        self.tensors = totals;
        Ok(())
    }
}

impl StageRunner<'_> {
    /// The results of a single process's `entry`. They are the same on all ranks.
    pub fn run(&self, entry: EntryPoint) -> Result<Vec<Tensor>> {
        match entry {
            // Not every output has a row for each example, so this batch is not split.
            EntryPoint::Run => Ok(self.infer(StageEntry::Run, &[self.batch.whole()])?.remove(0)),
            EntryPoint::Evaluate => {
                let micro_batches = self.batch.shares(self.most_micro_batches());
                let metrics = self.infer(StageEntry::Evaluate, &micro_batches)?;
                merge_metrics(&metrics, &micro_batches, self.rank.scaling)
            }
            EntryPoint::Gradients => self.gradients(),
            EntryPoint::Step => self.step(StageEntry::Step),
            EntryPoint::Accumulate => self.step(StageEntry::Accumulate),
        }
    }

    /// Describes the largest micro-batch's way through this stage. The workspace is that of all
    /// micro-batches that are in flight at once.
    pub fn plan(&self) -> Result<PlanInfo> {
        let largest = self.micro_batches().pop().expect("a batch has a size of at least 1");

        // Only a real forward pass tells the shapes of the wires.
        let ForwardPass { message, in_flight } =
            self.forward(&largest, self.receive_from(self.previous())?)?;
        if let Some(next) = self.next() {
            wait_for_all([self.job().send_with_length(Transfer::Send(next), message.clone())]);
        }

        let mut wires = in_flight.inputs;
        if in_flight.paused.is_some() {
            let feed = self.begin_call(StageEntry::Pausing, &largest, &wires)?;
            let mut plan = self.rank.engine.plan(StageEntry::Pausing as usize, &feed)?;
            plan.workspace_bytes *= self.most_in_flight();
            return Ok(plan);
        }
        if self.next().is_some() {
            // The results stand in for their gradients, which have the same shapes.
            wires.extend(selected(decode(&message)?, &self.layout.gets_gradient));
        }
        let feed = self.begin_call(StageEntry::Backward, &largest, &wires)?;
        self.rank.engine.plan(StageEntry::Backward as usize, &feed)
    }

    fn job(&self) -> Job {
        self.rank.context.job
    }

    fn previous(&self) -> Option<usize> {
        self.job().rank().checked_sub(1)
    }

    fn next(&self) -> Option<usize> {
        let next = self.job().rank() + 1;
        (next <= self.last()).then_some(next)
    }

    fn last(&self) -> usize {
        self.job().size() - 1
    }

    /// What a neighbour sends, or nothing at an end of the pipeline.
    fn receive_from(&self, neighbour: Option<usize>) -> Result<Vec<Tensor>> {
        match neighbour {
            Some(rank) => receive(self.job(), rank),
            None => Ok(Vec::new()),
        }
    }

    fn most_micro_batches(&self) -> usize {
        self.batch.size.min(MICRO_BATCHES_PER_STAGE * self.job().size())
    }

    /// The micro-batches of training.
    fn micro_batches(&self) -> Vec<Share> {
        self.batch.shares(if self.layout.cuts_batch { self.most_micro_batches() } else { 1 })
    }

    /// How many micro-batches the forward passes are ahead of the backward passes. One for each later
    /// stage would keep all busy only if sending took no time, and all micro-batches equally long.
    fn lead(&self) -> usize {
        if self.next().is_some() { self.last() - self.job().rank() + 1 } else { 0 }
    }

    fn most_in_flight(&self) -> usize {
        (self.lead() + 1).min(self.micro_batches().len())
    }

    /// Announces a call of `entry`, and returns its inputs: what it needs of `share`, and `wires`.
    fn begin_call<'f>(
        &'f self,
        entry: StageEntry,
        share: &Share,
        wires: &'f [Tensor],
    ) -> Result<Vec<(&'f str, TensorView<'f>)>> {
        let program = self.rank.engine.program();
        let wanted = &program.entries[entry as usize].feeds;

        let mut feed = self.batch.feed(share)?;
        feed.retain(|&(name, _)| {
            let is_wanted = wanted.iter().any(|&position| program.feeds[position].name == name);
            // An unknown input stays, so that the engine reports it as it would in one process.
            is_wanted || self.step_inputs.iter().all(|port| port.name != name)
        });

        let wire_positions = wanted.iter().filter(|position| self.layout.wires.contains(position));
        for (&position, wire) in wire_positions.zip(wires) {
            feed.push((&program.feeds[position].name, wire.view()));
        }
        self.rank.context.begin_call(share, Purpose::Run);
        Ok(feed)
    }

    fn call(&self, entry: StageEntry, share: &Share, wires: &[Tensor]) -> Result<Vec<Tensor>> {
        let feed = self.begin_call(entry, share, wires)?;
        self.rank.engine.run(entry as usize, &feed, None)
    }

    /// Passes each of `shares` forward through the stages. Returns the last stage's results for each.
    fn infer(&self, entry: StageEntry, shares: &[Share]) -> Result<Vec<Vec<Tensor>>> {
        let mut results = vec![Vec::new(); shares.len()];
        let mut last_send = None;
        for (share, result) in shares.iter().zip(&mut results) {
            let outputs = self.call(entry, share, &self.receive_from(self.previous())?)?;
            if let Some(next) = self.next() {
                // One send stays under way while this stage computes.
                let send_before = last_send.replace(send(self.job(), next, &outputs)?);
                wait_for_all(send_before);
            } else {
                *result = outputs;
            }
        }
        wait_for_all(last_send);
        results.into_iter().map(|result| broadcast(self.job(), self.last(), result)).collect()
    }

    /// The forward pass of training. The last stage leaves it to the backward pass, which follows at once.
    fn forward(&self, micro_batch: &Share, inputs: Vec<Tensor>) -> Result<ForwardPass> {
        let mut message = Vec::new();
        let mut paused = None;
        if self.next().is_some() {
            let handover = &self.layout.handover;
            let entry = StageEntry::Pausing;
            let feed = self.begin_call(entry, micro_batch, &inputs)?;
            let engine = &self.rank.engine;
            paused =
                engine.run_until(entry as usize, &feed, &handover.pause, self.most_in_flight())?;
            message = match paused {
                Some(_) => handover.take_activations()?,
                None => encode(&self.call(StageEntry::Forward, micro_batch, &inputs)?)?,
            };
        }
        Ok(ForwardPass { message, in_flight: InFlight { inputs, paused } })
    }

    /// Waits for the next stage's gradients, and returns the results of [`StageEntry::Backward`].
    fn backward(&self, micro_batch: &Share, in_flight: InFlight) -> Result<Vec<Tensor>> {
        let InFlight { inputs, paused } = in_flight;
        let Some((run, next)) = paused.zip(self.next()) else {
            let wires = [inputs, self.receive_from(self.next())?].concat();
            return self.call(StageEntry::Backward, micro_batch, &wires);
        };
        let gradients = self.job().receive_with_length(Transfer::Receive(next));
        self.layout.handover.put_gradients(gradients)?;
        let feed = self.begin_call(StageEntry::Pausing, micro_batch, &inputs)?;
        self.rank.engine.resume(StageEntry::Pausing as usize, &feed, run)
    }

    /// Runs all micro-batches forward and backward, which leaves the gradients of the loss's sum in
    /// each stage's state.
    fn forward_and_backward(&self) -> Result<BatchTotals> {
        let job = self.job();
        let micro_batches = self.micro_batches();
        let lead = self.lead();
        let mut waiting = VecDeque::new();
        let mut sends = VecDeque::new();
        let mut totals = BatchTotals::default();
        // All wait for the first stage's first micro-batch, and have time to clear their gradients.
        let time_to_clear = if self.previous().is_some() { 0 } else { 1 };

        for time in 0..micro_batches.len() + lead {
            if time == time_to_clear {
                self.rank.engine.run(StageEntry::Clear as usize, &[], None)?;
            }
            if let Some(micro_batch) = micro_batches.get(time) {
                let pass = self.forward(micro_batch, self.receive_from(self.previous())?)?;
                if let Some(next) = self.next() {
                    sends.push_back(job.send_with_length(Transfer::Send(next), pass.message));
                }
                waiting.push_back(pass.in_flight);
            }

            let Some(index) = time.checked_sub(lead) else { continue };
            let in_flight = waiting.pop_front().expect("its forward pass has run");
            let mut outputs = self.backward(&micro_batches[index], in_flight)?;

            if self.next().is_none() {
                let result_count = BatchTotals::OF_LOSS + self.rank.model_updated_slots.len();
                let results = outputs.split_off(outputs.len() - result_count);
                totals.add(&results, &micro_batches[index])?;
            }
            if let Some(previous) = self.previous() {
                sends.push_back(send(job, previous, &outputs)?);
            }

            // Waiting frees a send's buffer, but would deadlock if its receiver were waiting for this
            // stage. These are so old that the neighbours have already asked for them.
            let old_sends = sends.len().saturating_sub(2 * (lead + 2));
            wait_for_all(sends.drain(..old_sends));
        }

        wait_for_all(sends);
        Ok(BatchTotals { tensors: broadcast(job, self.last(), totals.tensors)? })
    }

    /// Trains on the batch, and ends with `entry`, which updates or accumulates.
    fn step(&self, entry: StageEntry) -> Result<Vec<Tensor>> {
        let mut totals = self.forward_and_backward()?.tensors;
        let sum = totals[0].floats()[0];
        let count = totals[1].floats()[0];
        if !sum.is_finite() {
            return Err(error!(Diverged, "{}", diverged("it")).within("the loss"));
        }
        self.call(entry, &self.batch.whole(), &[Tensor::new(&[count], &[])?])?;

        let slots = self.rank.model_updated_slots.iter().copied();
        let next_values = totals.split_off(BatchTotals::OF_LOSS);
        self.rank.engine.write_state(slots.zip(next_values).collect())?;
        loss_metrics(sum, count)
    }

    /// The gradients of all stages' weights.
    fn gradients(&self) -> Result<Vec<Tensor>> {
        let count = self.forward_and_backward()?.tensors[1].floats()[0];
        let wires = [Tensor::new(&[count], &[])?];
        let mut local = self.call(StageEntry::Gradients, &self.batch.whole(), &wires)?.into_iter();

        let mut gradients = Vec::new();
        for &slot in &self.layout.trained {
            let holders = &self.layout.holders[slot];
            let mut held = Vec::new();
            if holders.contains(&self.job().rank()) {
                held.extend(local.next());
            }
            let gradient = broadcast(self.job(), holders[0], held)?.pop();
            gradients.push(gradient.ok_or_else(|| error!(Internal, "a stage lacks a gradient"))?);
        }
        Ok(gradients)
    }
}

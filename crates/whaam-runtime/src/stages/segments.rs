//! Runs a segment, the nodes between two cuts, on the device.
//!
//! A segment is bound when it is reached, since only then are its shapes known. Its plans are
//! cached by the values of its symbols, so a loop whose shapes do not change binds its body once.

use std::sync::Arc;

use whaam_compile::{Backend, KernelTime, StageFeed, State};
use whaam_ir::{Result, TensorView, bail, ensure};

use super::run::Run;
use super::values::Value;
use super::{Segment, Stage};

/// A segment's plan for one set of values of its symbols.
pub(super) struct SegmentPlan<Plan> {
    symbol_values: Vec<i64>,
    feed_shapes: Vec<Vec<usize>>,
    pub plan: Plan,
}

impl<'a, B: Backend> Run<'a, B> {
    /// Runs a segment and returns its outputs, or `None` if a dry run must not run it.
    pub(super) fn run_segment(
        &mut self,
        stage: &Stage,
        segment: &Segment,
        inputs: &[Value<'_, B::Buffer>],
    ) -> Result<Option<Vec<Value<'a, B::Buffer>>>> {
        let cached = self.plan_of(stage, segment)?;
        let plan = &cached.plan;
        let feeds = checked_feeds(inputs, &cached.feed_shapes)?;
        self.account_for_workspace(plan)?;

        let backend = self.device.backend;
        let mut timings = Vec::new();
        let wanted_timings = self.report.is_some().then_some(&mut timings);
        let outputs = if !segment.updates_state() {
            // A clone of a buffer shares its memory.
            let buffers = self.device.state.buffers();
            let state: Vec<_> = segment.slots.iter().map(|&slot| buffers[slot].clone()).collect();
            Some(run_plan(backend, plan, segment, feeds, State::Shared(&state), wanted_timings)?)
        } else if let State::Exclusive(state) = &mut self.device.state {
            Some(run_plan(backend, plan, segment, feeds, State::Exclusive(state), wanted_timings)?)
        } else {
            // An entry with updates has the state shared only in a dry run.
            None
        };

        self.record(stage, &|| backend.describe(plan).kernels, &timings);
        Ok(outputs)
    }

    /// The segment's plan for the present values of its symbols.
    pub(super) fn plan_of(
        &self,
        stage: &Stage,
        segment: &Segment,
    ) -> Result<Arc<SegmentPlan<B::Plan>>> {
        let symbol_values: Vec<_> =
            stage.symbols.iter().filter_map(|&symbol| self.symbols.get(symbol)).collect();
        self.entry.plans[stage.id].get_or_insert_with(
            |cached| cached.symbol_values == symbol_values,
            || self.bind_segment(stage, segment, &symbol_values),
        )
    }

    fn bind_segment(
        &self,
        stage: &Stage,
        segment: &Segment,
        symbol_values: &[i64],
    ) -> Result<SegmentPlan<B::Plan>> {
        let schedule = segment.schedule.bound(&mut self.bindings_for(stage))?;
        let feed_shapes = schedule.feeds().iter().map(|&feed| schedule.graph.ty(feed).sizes());
        let feed_shapes = feed_shapes.collect::<Result<_>>()?;
        let layouts: Vec<_> =
            segment.slots.iter().map(|&slot| self.device.layouts[slot].clone()).collect();
        let plan = self.device.backend.bind(schedule, &layouts)?;
        Ok(SegmentPlan { symbol_values: symbol_values.to_vec(), feed_shapes, plan })
    }

    /// Checks the memory that running `plan` takes against the limit, and reports the peak.
    fn account_for_workspace(&mut self, plan: &B::Plan) -> Result<()> {
        let device = &self.device;
        // Describing a plan is too slow to do for nothing in each iteration of a loop.
        if device.budget.limit.is_none() && self.report.is_none() {
            return Ok(());
        }

        let workspace =
            device.backend.describe(plan).workspace_bytes.saturating_add(self.held_bytes);
        device.budget.check_stage(device.state_bytes.saturating_add(workspace))?;
        if let Some(report) = &mut self.report {
            report.info.workspace_bytes = report.info.workspace_bytes.max(workspace);
        }
        Ok(())
    }
}

fn run_plan<'v, B: Backend>(
    backend: &B,
    plan: &B::Plan,
    segment: &Segment,
    feeds: Vec<StageFeed<'_, B::Buffer>>,
    state: State<'_, B::Buffer>,
    timings: Option<&mut Vec<KernelTime>>,
) -> Result<Vec<Value<'v, B::Buffer>>> {
    if let Some(memory) = backend.separate_memory() {
        let outputs = memory.run_stage(plan, &feeds, &segment.stays, state, timings)?;
        return Ok(outputs.into_iter().map(Value::from).collect());
    }
    let mut views = Vec::with_capacity(feeds.len());
    for feed in feeds {
        let StageFeed::Host(view) = feed else { bail!(Internal, "a value has left the host") };
        views.push(view);
    }
    Ok(backend.run(plan, &views, state, timings)?.into_iter().map(Value::Tensor).collect())
}

/// `inputs` as feeds, if they have the `shapes` that the plan was bound for.
///
/// Kernels trust those shapes, but a model's branch or loop may give another than it declares.
fn checked_feeds<'v, Buffer>(
    inputs: &'v [Value<'_, Buffer>],
    shapes: &[Vec<usize>],
) -> Result<Vec<StageFeed<'v, Buffer>>> {
    let mut feeds = Vec::new();
    for (input, shape) in inputs.iter().zip(shapes) {
        let (feed, found) = match input {
            Value::Tensor(tensor) => (StageFeed::Host(tensor.view()), tensor.shape()),
            Value::Feed(feed) => (StageFeed::Host(TensorView::clone(feed)), feed.shape()),
            Value::Device(tensor) => (StageFeed::Device(&tensor.buffer), &tensor.shape[..]),
            Value::Invariant(tensor) => (StageFeed::Invariant(&tensor.buffer), &tensor.shape[..]),
            Value::State { .. } => bail!(Internal, "state was taken for a feed"),
        };
        ensure!(
            found == shape,
            Input,
            "a branch or a loop should give shape {shape:?}, but gave {found:?}"
        );
        feeds.push(feed);
    }
    Ok(feeds)
}

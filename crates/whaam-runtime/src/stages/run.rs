//! One run of a staged entry: goes through the stages, and holds the values that pass between them.

use std::collections::HashMap;
use std::ops::Range;

use whaam_compile::{Backend, KernelInfo, KernelTime, Layout, MemoryBudget, PlanInfo, State};
use whaam_ir::{Bindings, Result, Tensor, TensorView, ValueId, error};

use super::values::Value;
use super::{Stage, StageKind, StagedEntry, StagedGraph};
use crate::interrupt::InterruptPoller;

/// Where a run describes itself, for a plan or a profile.
pub(crate) struct Report<'a> {
    /// Gets each kernel once, however often it ran, with the sum of its times.
    pub info: &'a mut PlanInfo,
    /// Whether only the plan is wanted. Then there are no times, and no state is written.
    pub is_dry_run: bool,
}

/// The back end that runs the segments, with the program's state.
pub(crate) struct Device<'a, B: Backend> {
    pub backend: &'a B,
    pub layouts: &'a [Layout],
    pub state: State<'a, B::Buffer>,
    pub state_bytes: usize,
    pub budget: MemoryBudget,
}

/// The values of one graph, while it runs.
struct Values<'a, Buffer>(Vec<Option<Value<'a, Buffer>>>);

impl<'a, Buffer: Clone> Values<'a, Buffer> {
    fn get(&self, id: ValueId) -> Result<Value<'a, Buffer>> {
        self.0[id.index()].clone().ok_or_else(|| error!(Internal, "%{} has no value", id.index()))
    }

    fn set(&mut self, id: ValueId, value: Value<'a, Buffer>) {
        self.0[id.index()] = Some(value);
    }

    fn free(&mut self, id: ValueId) {
        self.0[id.index()] = None;
    }
}

pub(super) struct Run<'a, B: Backend> {
    pub entry: &'a StagedEntry<B::Plan>,
    pub device: Device<'a, B>,
    /// The latest value of each symbol. One that is measured in a loop changes with each iteration.
    pub symbols: Bindings,
    pub interrupts: InterruptPoller,
    pub report: Option<Report<'a>>,
    /// The size of the values that stages have made and that are still held, which counts as
    /// workspace.
    pub held_bytes: usize,
    /// For each stage that has run, by its id, where its kernels are in the report.
    reported: HashMap<usize, Range<usize>>,
}

impl<Plan> StagedEntry<Plan> {
    /// Runs the entry. `symbols` has the values that follow from the shapes of the `feeds`.
    pub fn run<B: Backend<Plan = Plan>>(
        &self,
        device: Device<'_, B>,
        feeds: &[TensorView<'_>],
        symbols: Bindings,
        report: Option<Report<'_>>,
    ) -> Result<Vec<Tensor>> {
        let mut arguments: Vec<_> = feeds.iter().map(Value::Feed).collect();
        arguments.extend((0..self.graph.state_slots.len()).map(|slot| Value::State { slot }));

        let mut run = Run::new(self, device, symbols, report);
        let results = run.run_graph(&self.graph, arguments)?;
        results.iter().map(|result| run.device.to_tensor(result)).collect()
    }
}

impl<'a, B: Backend> Run<'a, B> {
    pub fn new(
        entry: &'a StagedEntry<B::Plan>,
        device: Device<'a, B>,
        symbols: Bindings,
        report: Option<Report<'a>>,
    ) -> Self {
        let interrupts = InterruptPoller::start();
        Self { entry, device, symbols, interrupts, report, held_bytes: 0, reported: HashMap::new() }
    }

    /// Runs the entry or one of its regions, and returns its results.
    pub fn run_graph(
        &mut self,
        staged: &StagedGraph,
        arguments: Vec<Value<'a, B::Buffer>>,
    ) -> Result<Vec<Value<'a, B::Buffer>>> {
        let mut values = self.initial_values(staged, arguments)?;
        let held_outside = self.held_bytes;
        // What each value adds to `held_bytes`. Arguments are counted by whoever made them.
        let mut counted_bytes = vec![0; staged.graph.value_count()];

        for stage in &staged.stages {
            let inputs = stage.inputs.iter().map(|&input| values.get(input));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let outputs = match &stage.kind {
                StageKind::Segment(segment) => match self.run_segment(stage, segment, &inputs)? {
                    Some(outputs) => outputs,
                    // A dry run ends at the last stage, and has no results.
                    None => return Ok(Vec::new()),
                },
                StageKind::Cut(cut) => self.run_cut(&staged.graph, stage, cut, inputs)?,
            };

            for (&output, value) in stage.outputs.iter().zip(outputs) {
                counted_bytes[output.index()] = value.bytes();
                self.held_bytes += value.bytes();
                values.set(output, value);
            }
            for &value in &stage.last_uses {
                self.held_bytes -= counted_bytes[value.index()];
                values.free(value);
            }
        }

        self.held_bytes = held_outside;
        staged.results.iter().map(|&result| self.device.as_feed(values.get(result)?)).collect()
    }

    /// The graph's inputs and constants.
    fn initial_values(
        &self,
        staged: &StagedGraph,
        arguments: Vec<Value<'a, B::Buffer>>,
    ) -> Result<Values<'a, B::Buffer>> {
        let mut values = Values(vec![None; staged.graph.value_count()]);
        for (&input, mut argument) in staged.graph.inputs.iter().zip(arguments) {
            // A loop's carried value may start as a weight. The body takes it as a feed, because in
            // later iterations it is one.
            if !staged.state_slots.contains_key(&input) {
                argument = self.device.as_feed(argument)?;
            }
            values.set(input, argument);
        }
        for (&constant, tensor) in &staged.constants {
            values.set(constant, Value::Tensor(tensor.clone()));
        }
        Ok(values)
    }

    /// The present values of the stage's symbols.
    ///
    /// They are a fresh copy, because bindings remember the dimensions that they have evaluated,
    /// and those may be out of date in a loop's next iteration.
    pub fn bindings_for(&self, stage: &Stage) -> Bindings {
        let mut bindings = Bindings::default();
        for &symbol in &stage.symbols {
            if let Some(value) = self.symbols.get(symbol) {
                bindings.bind(symbol, value);
            }
        }
        bindings
    }

    /// Whether the run has a report. Without one it reads no clock.
    pub fn is_reported(&self) -> bool {
        self.report.is_some()
    }

    /// Adds the stage's `timings` to the report, if there is one. The first time, that also adds
    /// the kernels, which `describe` gives.
    pub fn record(
        &mut self,
        stage: &Stage,
        describe: &dyn Fn() -> Vec<KernelInfo>,
        timings: &[KernelTime],
    ) {
        let Some(Report { info, is_dry_run }) = &mut self.report else { return };
        let positions = self.reported.entry(stage.id).or_insert_with(|| {
            let first = info.kernels.len();
            info.kernels.extend(describe());
            first..info.kernels.len()
        });

        if !*is_dry_run {
            for (kernel, &time) in info.kernels[positions.clone()].iter_mut().zip(timings) {
                kernel.add_time(time);
            }
        }
    }
}

//! The kernels and the buffers of a program for one set of input shapes, and the loop that runs them.
//!
//! A plan is a list of closures. Each has all its sizes and strides built in, so a run only finds the
//! buffers and calls one closure after another. It allocates nothing but the outputs and a few lists.

use std::ops::Range;
use std::sync::Arc;

use whaam_compile::bind::{BoundKernel, BoundSchedule, Storage, View};
use whaam_compile::{KernelTime, Layout, PausedRun, PlanInfo, Schedule, State};
use whaam_ir::{Result, Source, Tensor, TensorView};
use whaam_kernels::Workers;
use whaam_runtime::{InterruptPoint, InterruptPoller};

use crate::frame::Frame;
use crate::lower::{Binder, CpuLowering};
use crate::machine::{Machine, Threading};

/// One piece of work. It finds its buffers in the frame, and may share its work among the workers.
pub(crate) type Kernel = Box<dyn Fn(&Frame<'_>, &mut Workers<'_>) -> Result<()> + Send + Sync>;

/// Kernels and buffers for one set of input shapes.
pub struct CpuPlan {
    kernels: Vec<BoundKernel<Kernel>>,
    /// The position of the first kernel that may write to state, if the plan writes any.
    commit: Option<usize>,
    buffers: Vec<Storage>,
    arena_bytes: usize,
    /// These give the type and the shape of each tensor that goes to the caller.
    outputs: Vec<View>,
    /// For each slot of state, whether the plan writes it.
    is_updated: Vec<bool>,
    threading: Threading,
}

impl CpuPlan {
    /// Lowers `schedule`, whose dimensions are all known, for state that is stored in `layouts`.
    pub(crate) fn new(schedule: &Schedule, layouts: &[Layout], machine: &Machine) -> Result<Self> {
        let sinks = schedule.sinks();
        let lowering = CpuLowering::new(schedule, layouts, machine)?;
        let mut binder = Binder::new(schedule, &sinks, layouts, lowering)?;
        binder.lower_nodes(0..schedule.graph.nodes().len())?;
        let outputs = binder.visit_outputs(|binder| {
            (0..schedule.output_count()).map(|position| binder.deliver(position)).collect()
        });
        let BoundSchedule { kernels, buffers, arena_bytes, kernels_before_commit, total_bytes } =
            binder.finish();

        let mut is_updated = vec![false; schedule.graph.inputs.len() - schedule.feed_count];
        for &slot in &schedule.updated {
            is_updated[slot] = true;
        }
        let commit = if schedule.updated.is_empty() { None } else { Some(kernels_before_commit) };

        let mut flops: u64 = 0;
        for kernel in &kernels {
            flops = flops.saturating_add(kernel.info.flops);
        }
        let threading = Threading::for_work(flops, total_bytes);
        Ok(Self { kernels, commit, buffers, arena_bytes, outputs, is_updated, threading })
    }

    pub(crate) fn describe(&self) -> PlanInfo {
        let mut workspace_bytes = self.arena_bytes;
        for output in &self.outputs {
            workspace_bytes = workspace_bytes.saturating_add(output.bytes());
        }
        let kernels = self.kernels.iter().map(|kernel| kernel.info.clone()).collect();
        PlanInfo { workspace_bytes, kernels, ..PlanInfo::default() }
    }

    /// Runs the plan and returns its outputs. `timings` gets the duration of each kernel.
    pub(crate) fn run(
        &self,
        machine: &Machine,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<Tensor>> {
        self.finish(machine, feeds, state, self.begin(machine)?, timings)
    }

    /// Runs the kernels before the first that comes from `stop`, if there is such a kernel.
    pub(crate) fn run_until(
        &self,
        machine: &Machine,
        feeds: &[TensorView<'_>],
        state: &[Tensor],
        stop: &Arc<Source>,
    ) -> Result<Option<PausedRun>> {
        let is_stop = |bound: &BoundKernel<Kernel>| {
            bound.origin.source.as_ref().is_some_and(|source| Arc::ptr_eq(source, stop))
        };
        let Some(end) = self.kernels.iter().position(is_stop) else { return Ok(None) };
        let mut run = self.begin(machine)?;
        self.advance(machine, feeds, State::Shared(state), &mut run, end, None)?;
        Ok(Some(run))
    }

    /// Takes `run` to its end, and returns its outputs.
    pub(crate) fn finish(
        &self,
        machine: &Machine,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        mut run: PausedRun,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<Tensor>> {
        let outcome = self.advance(machine, feeds, state, &mut run, self.kernels.len(), timings);
        machine.return_workspace(run.workspace);
        outcome?;
        Ok(run.outputs)
    }

    /// A run before its first kernel. It has all its memory, so a shortage leaves the state as it was.
    fn begin(&self, machine: &Machine) -> Result<PausedRun> {
        let mut outputs = Vec::with_capacity(self.outputs.len());
        for output in &self.outputs {
            outputs.push(Tensor::zeros(output.dtype, &output.shape)?);
        }
        let workspace = machine.take_workspace(self.arena_bytes, self.threading)?;
        Ok(PausedRun { next_kernel: 0, workspace, outputs })
    }

    /// Goes on with `run`, up to the kernel at the position `end`.
    fn advance(
        &self,
        machine: &Machine,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        run: &mut PausedRun,
        end: usize,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<()> {
        let positions = run.next_kernel..end;
        run.next_kernel = end;
        machine.run_in(&mut run.workspace, self.threading, |arena, workers| {
            let mut frame = self.frame(arena, feeds, state, &mut run.outputs)?;
            self.run_kernels(machine, &mut frame, workers, positions, timings)
        })
    }

    fn run_kernels(
        &self,
        machine: &Machine,
        frame: &mut Frame<'_>,
        workers: &mut Workers<'_>,
        positions: Range<usize>,
        mut timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<()> {
        let mut interrupts = InterruptPoller::start();
        for position in positions {
            let bound = &self.kernels[position];
            // This is the last moment at which stopping changes nothing.
            if self.commit == Some(position) {
                interrupts.check(InterruptPoint::Commit)?;
            }
            // Reading the clock takes as long as a small kernel does, so only a timed run reads it.
            let outcome = match timings.as_deref_mut() {
                None => (bound.kernel)(frame, workers),
                Some(timings) => {
                    let mut outcome = Ok(());
                    let time = workers.timed(|workers| outcome = (bound.kernel)(frame, workers));
                    let balance = Some(time.balance(machine.threads));
                    timings.push(KernelTime { elapsed: time.elapsed, balance });
                    outcome
                }
            };
            outcome.map_err(|error| bound.origin.blame(error))?;
            frame.end_loans();
        }
        Ok(())
    }

    /// Finds each buffer. The binder numbers the feeds first, the state next, and all others after.
    fn frame<'m>(
        &'m self,
        arena: &'m mut [u8],
        feeds: &[TensorView<'m>],
        state: State<'m, Tensor>,
        outputs: &'m mut [Tensor],
    ) -> Result<Frame<'m>> {
        let mut frame = Frame::new(arena, self.buffers.len());
        for feed in feeds {
            frame.push(feed.bytes());
        }

        match state {
            State::Shared(state) => {
                for tensor in state {
                    frame.push(tensor.bytes());
                }
            }
            State::Exclusive(state) => {
                for (tensor, &is_updated) in state.iter_mut().zip(&self.is_updated) {
                    if is_updated {
                        // A weight that a model or a caller still shares is copied here, once.
                        frame.push_mut(tensor.bytes_mut()?);
                    } else {
                        frame.push(tensor.bytes());
                    }
                }
            }
        }

        let mut outputs = outputs.iter_mut().map(Tensor::bytes_mut).collect::<Result<Vec<_>>>()?;
        for storage in &self.buffers {
            match *storage {
                Storage::Feed | Storage::State => {}
                Storage::Constant(ref tensor) => frame.push(tensor.bytes()),
                Storage::Arena { offset, bytes } => frame.push_part(offset, bytes),
                Storage::Output(position) => frame.push_mut(std::mem::take(&mut outputs[position])),
            }
        }
        Ok(frame)
    }
}

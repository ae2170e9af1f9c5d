//! Kernels and buffers for one set of input shapes, and how they run.

use std::time::{Duration, Instant};

use whaam_compile::bind::{BoundKernel, Storage};
use whaam_compile::{PlanInfo, State};
use whaam_ir::{DType, Result, Tensor, TensorView};
use whaam_kernels::Workers;
use whaam_runtime::{InterruptPoint, InterruptPoller};

use crate::frame::Frame;
use crate::machine::Machine;

pub(crate) type Kernel = Box<dyn Fn(&Frame<'_>, &mut Workers<'_>) -> Result<()> + Send + Sync>;

/// Kernels and buffers for one set of input shapes.
pub struct Plan {
    pub(crate) steps: Vec<BoundKernel<Kernel>>,
    /// The first step that may write to state, if any does.
    pub(crate) commit: Option<usize>,
    pub(crate) buffers: Vec<Storage>,
    pub(crate) arena_bytes: usize,
    pub(crate) outputs: Vec<(DType, Vec<usize>)>,
    /// Whether each slot of state is written.
    pub(crate) updated: Vec<bool>,
    /// Whether there is enough work to pay for waking other threads.
    pub(crate) parallel: bool,
}

impl Plan {
    pub(crate) fn describe(&self) -> PlanInfo {
        let outputs = self
            .outputs
            .iter()
            .map(|(dtype, shape)| dtype.size() * shape.iter().product::<usize>());
        PlanInfo {
            workspace_bytes: outputs.fold(self.arena_bytes, usize::saturating_add),
            kernels: self.steps.iter().map(|step| step.info.clone()).collect(),
            ..PlanInfo::default()
        }
    }

    pub(crate) fn run(
        &self,
        machine: &Machine,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        mut timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        let outputs = self.outputs.iter().map(|(dtype, shape)| Tensor::zeros(*dtype, shape));
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
        machine.run(self.arena_bytes, self.parallel, |arena, workers| {
            let mut frame = self.frame(arena, feeds, state, &mut outputs)?;
            let mut watch = InterruptPoller::start();
            for (position, step) in self.steps.iter().enumerate() {
                if self.commit == Some(position) {
                    watch.check(InterruptPoint::Commit)?;
                }
                let start = timings.is_some().then(Instant::now);
                (step.kernel)(&frame, workers).map_err(|error| step.origin.blame(error))?;
                frame.end_loans();
                if let Some((timings, start)) = timings.as_mut().zip(start) {
                    timings.push(start.elapsed());
                }
            }
            Ok(())
        })?;
        Ok(outputs)
    }

    fn frame<'m>(
        &'m self,
        arena: &'m mut [u8],
        feeds: &[TensorView<'m>],
        state: State<'m, Tensor>,
        outputs: &'m mut [Tensor],
    ) -> Result<Frame<'m>> {
        let mut frame = Frame::new(arena, self.buffers.len());
        feeds.iter().for_each(|feed| frame.push(feed.bytes()));
        match state {
            State::Shared(state) => state.iter().for_each(|tensor| frame.push(tensor.bytes())),
            State::Exclusive(state) => {
                for (tensor, &updated) in state.iter_mut().zip(&self.updated) {
                    // A weight that a model or a caller still shares is copied here, once.
                    if updated {
                        frame.push_mut(tensor.bytes_mut()?)
                    } else {
                        frame.push(tensor.bytes())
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

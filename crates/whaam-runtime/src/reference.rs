//! The reference interpreter as a device.

use std::time::{Duration, Instant};

use whaam_ir::{DType, Graph, Node, Result, Tensor, TensorView};

use whaam_compile::{Backend, KernelInfo, KernelSet, Layout, PlanInfo, Schedule, State};

/// Runs whole schedules on the reference interpreter. It proposes no layout, so all are row-major.
pub struct ReferenceBackend;

impl KernelSet for ReferenceBackend {
    fn has_kernel(&self, _: &Graph, _: &Node) -> bool {
        false
    }
}

impl Backend for ReferenceBackend {
    type Buffer = Tensor;
    type Plan = Schedule;

    fn zeros(&self, dtype: DType, shape: &[usize], _: &Layout) -> Result<Tensor> {
        Tensor::zeros(dtype, shape)
    }

    fn upload(&self, tensor: Tensor, _: &Layout) -> Result<Tensor> {
        Ok(tensor)
    }

    fn download(&self, buffer: &Tensor, _: &Layout) -> Result<Tensor> {
        Ok(buffer.clone())
    }

    fn bind(&self, schedule: Schedule, _: &[Layout]) -> Result<Schedule> {
        Ok(schedule)
    }

    fn describe(&self, plan: &Schedule) -> PlanInfo {
        let kernels = plan.graph.nodes().iter().map(KernelInfo::reference).collect();
        PlanInfo { kernels, ..PlanInfo::default() }
    }

    fn run(
        &self,
        plan: &Schedule,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        mut timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        let mut inputs = feeds.iter().map(TensorView::to_tensor).collect::<Result<Vec<_>>>()?;
        inputs.extend_from_slice(match &state {
            State::Shared(state) => state,
            State::Exclusive(state) => state,
        });
        let mut last = Instant::now();
        let mut outputs = whaam_reference::run_observed(&plan.graph, &inputs, &mut || {
            if let Some(timings) = &mut timings {
                timings.push(std::mem::replace(&mut last, Instant::now()).elapsed());
            }
        })?;
        let updates = outputs.split_off(plan.output_count());
        if let State::Exclusive(state) = state {
            plan.updated.iter().zip(updates).for_each(|(&slot, next)| state[slot] = next);
        }
        Ok(outputs)
    }
}

//! The reference interpreter as a back end, so that a whole session or trainer can run on it and be
//! compared with a real device.
//!
//! It has no kernels, so nothing is fused, and every composite op, such as a softmax, is decomposed
//! into core ops. Its plan is just the schedule: the graph, with its nodes in running order. Its
//! buffers are plain row-major tensors.

use std::time::Instant;

use whaam_compile::{
    Backend, KernelInfo, KernelSet, KernelTime, Layout, PlanInfo, Schedule, State,
};
use whaam_ir::{DType, Graph, Node, Result, Tensor, TensorView};

/// Runs whole schedules on the reference interpreter.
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
        mut timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<Tensor>> {
        let mut inputs = feeds.iter().map(TensorView::to_tensor).collect::<Result<Vec<_>>>()?;
        inputs.extend_from_slice(state.buffers());

        let mut node_start = timings.is_some().then(Instant::now);
        let mut after_each_node = || {
            if let Some(timings) = &mut timings
                && let Some(start) = node_start.replace(Instant::now())
            {
                timings.push(start.elapsed().into());
            }
        };
        let mut outputs =
            whaam_reference::run_observed(&plan.graph, &inputs, &mut after_each_node)?;

        // The state changes only now, when nothing can fail any more.
        let next_state = outputs.split_off(plan.output_count());
        if let State::Exclusive(buffers) = state {
            for (&slot, tensor) in plan.updated.iter().zip(next_state) {
                buffers[slot] = tensor;
            }
        }
        Ok(outputs)
    }
}

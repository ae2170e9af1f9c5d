//! The work and the memory for one set of input shapes. Making a plan needs no device.

use std::ops::Range;
use std::sync::Mutex;

use whaam_compile::bind::{BoundKernel, BoundSchedule, Lowering, Storage, View};
use whaam_compile::{KernelInfo, Layout, PlanInfo, Schedule};
use whaam_ir::{Error, Node, Op, Result, error};

use crate::Arithmetic;
use crate::lower::{Binder, Cuda};
use crate::run::Prepared;
use crate::work::Work;

/// The number of the first check that failed, from 1, and the value that it refused.
pub(crate) const STATUS_BYTES: usize = 16;

/// Kernels and buffers for one set of input shapes.
pub struct Plan {
    pub(crate) steps: Vec<BoundKernel<Work>>,
    pub(crate) buffers: Vec<Storage>,
    pub(crate) arena_bytes: usize,
    /// Where the feeds lie in the one block that goes to the device.
    pub(crate) feeds: Block,
    /// The same for the outputs, which come back.
    pub(crate) results: Block,
    pub(crate) outputs: Vec<View>,
    checks: Vec<Node>,
    pub(crate) prepared: Mutex<Option<Prepared>>,
}

/// Tensors side by side, after the status.
pub(crate) struct Block {
    pub parts: Vec<Range<usize>>,
    pub bytes: usize,
}

impl Block {
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let mut bytes = STATUS_BYTES.next_multiple_of(Cuda::ALIGNMENT);
        let place = |size: usize| {
            let start = bytes;
            bytes += size.next_multiple_of(Cuda::ALIGNMENT);
            start..start + size
        };
        Self { parts: sizes.into_iter().map(place).collect(), bytes }
    }
}

impl Plan {
    pub(crate) fn new(
        schedule: &Schedule,
        layouts: &[Layout],
        arithmetic: Arithmetic,
    ) -> Result<Self> {
        let (graph, sinks) = (&schedule.graph, schedule.sinks());
        let mut b =
            Binder::new(schedule, &sinks, layouts, Cuda { arithmetic, checks: Vec::new() })?;
        b.push(KernelInfo::new("Receive", &sinks.outputs), Work::Receive);
        // The caller gets its outputs as soon as they are certain, and prepares the next batch while
        // the updates run.
        let producers =
            sinks.outputs.inputs.iter().filter_map(|&output| graph.producer_index(output));
        let certain = producers.fold(schedule.commit, |end, producer| end.max(producer + 1));
        b.lower_nodes(0..certain)?;
        let outputs = b.visit_outputs(|b| {
            let outputs = Vec::from_iter((0..schedule.output_count()).map(|at| b.dense_input(at)));
            b.push(KernelInfo::new("Deliver", b.node), Work::Deliver);
            outputs
        });
        b.lower_nodes(certain..graph.nodes().len())?;
        let checks = std::mem::take(&mut b.device.checks);
        let BoundSchedule { kernels: mut steps, buffers, arena_bytes, .. } = b.finish();
        for BoundKernel { kernel, origin, .. } in &mut steps {
            let Work::Launch(launch) = kernel else { continue };
            launch.is_guarded =
                launch.written.iter().any(|&buffer| buffers[buffer] == Storage::State);
            if launch.overflows {
                return Err(origin.blame(error!(
                    Unsupported,
                    "on a GPU a tensor must have fewer than 2^31 elements; use a smaller batch, or the device cpu"
                )));
            }
        }
        let feeds = graph.inputs[..schedule.feed_count].iter().map(|&feed| graph.ty(feed));
        let feeds = feeds.map(|ty| Ok(ty.sizes()?.iter().product::<usize>() * ty.dtype.size()));
        Ok(Self {
            steps,
            buffers,
            arena_bytes,
            feeds: Block::new(feeds.collect::<Result<Vec<_>>>()?),
            results: Block::new(outputs.iter().map(View::bytes)),
            outputs,
            checks,
            prepared: Mutex::default(),
        })
    }

    pub(crate) fn describe(&self) -> PlanInfo {
        PlanInfo {
            workspace_bytes: self.arena_bytes.saturating_add(2 * self.feeds.bytes),
            kernels: self.steps.iter().map(|step| step.info.clone()).collect(),
            ..PlanInfo::default()
        }
    }

    /// Fails as the check that `status` names would have on the host.
    pub(crate) fn verdict(&self, status: &[u8]) -> Result<()> {
        let [check, value] = [0, 1].map(|word| i64::from_ne_bytes(status.as_chunks().0[word]));
        let Some(position) = (check as usize).checked_sub(1) else { return Ok(()) };
        let unknown = || error!(Internal, "the GPU reported a failure of no check");
        let node = self.checks.get(position).ok_or_else(unknown)?;
        let failure: Option<Error> = match &node.op {
            Op::Assert { diverged, message } => Some(Op::assertion_failure(*diverged, message)),
            Op::CheckIndex { len, kind } => kind.resolve(value, len.bound()?).err(),
            _ => None,
        };
        Err(node.origin.blame(failure.unwrap_or_else(unknown)))
    }
}

//! The steps and the memory of a program, for one set of input shapes. Making a plan runs nothing.
//!
//! A check that fails on the device, such as that of an index, cannot stop the run. It writes the
//! *status* instead: two words, which hold the check's number counted from 1, and the value that it
//! refused. Kernels that write state do nothing once the status is set, and the host turns it into an
//! error when the outputs arrive.

mod convolution;
mod directions;
mod jobs;
mod merge;
mod rounding;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Mutex;

use whaam_compile::bind::{BoundKernel, BoundSchedule, Lowering, Storage, View};
use whaam_compile::{KernelInfo, Layout, PlanInfo, Schedule};
use whaam_ir::{DType, Node, Op, Result, ValueId, error};

pub(crate) use self::convolution::{Convolution, Pass, Problem};
pub(crate) use self::rounding::Rounding;
pub(crate) use self::work::{
    Access, Addend, Address, Argument, Block, Epilogue, Launch, MatMul, Matrices, Work,
};
use crate::Arithmetic;
use crate::lower::{Binder, CudaLowering};
use crate::run::LoadedPlan;

/// The size of the status.
pub(crate) const STATUS_BYTES: usize = 2 * size_of::<u64>();

type Step = BoundKernel<Work>;

/// Kernels and buffers for one set of input shapes.
pub struct CudaPlan {
    pub(crate) steps: Vec<Step>,
    pub(crate) buffers: Vec<Storage>,
    pub(crate) arena_bytes: usize,
    /// Where the feeds lie in the one block of memory that goes to the device.
    pub(crate) feed_packing: Packing,
    /// Where the outputs lie in the one block that comes back.
    pub(crate) output_packing: Packing,
    pub(crate) outputs: Vec<View>,
    /// The bf16 copies of weights that it reads, which last from run to run.
    pub(crate) kept_roundings: Vec<Rounding>,
    /// The slots of state that it writes without keeping a copy of them up to date.
    pub(crate) outdated_slots: Vec<usize>,
    /// The nodes that may fail on the device, in the order of their numbers.
    checks: Vec<Node>,
    /// What the plan has on the device, from its first run on.
    pub(crate) loaded: Mutex<Option<LoadedPlan>>,
}

/// The places of several tensors in one block of memory, so that a single copy moves them all. The
/// block starts with room for the status.
pub(crate) struct Packing {
    /// The bytes of each tensor.
    pub ranges: Vec<Range<usize>>,
    pub total_bytes: usize,
}

impl Packing {
    /// Places tensors of these sizes in bytes one after another, each aligned.
    pub fn new(sizes: &[usize]) -> Self {
        let mut end = STATUS_BYTES.next_multiple_of(CudaLowering::ALIGNMENT);
        let mut ranges = Vec::new();
        for size in sizes {
            ranges.push(end..end + size);
            end += size.next_multiple_of(CudaLowering::ALIGNMENT);
        }
        Self { ranges, total_bytes: end }
    }

    /// The fewest ranges that cover the status and the tensors whose position `is_chosen`, and no others.
    pub fn runs(&self, is_chosen: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        let mut open_run = Some(0..STATUS_BYTES);
        for (position, range) in self.ranges.iter().enumerate() {
            if range.is_empty() {
                continue;
            }
            if is_chosen(position) {
                open_run.get_or_insert(range.clone()).end = range.end;
            } else {
                runs.extend(open_run.take());
            }
        }
        runs.extend(open_run);
        runs
    }
}

impl CudaPlan {
    /// Lowers `schedule`, whose dimensions are all known, for state that is stored in `layouts`.
    pub(crate) fn new(
        schedule: &Schedule,
        layouts: &[Layout],
        arithmetic: Arithmetic,
        relu_keeps_nan_in: Option<DType>,
    ) -> Result<Self> {
        let sinks = schedule.sinks();
        let options = schedule.options;
        let lowering = CudaLowering {
            arithmetic,
            checks: Vec::new(),
            last_depthwise: None,
            wide_loads: options.wide_loads,
            relu_keeps_nan_in,
            roundings: BTreeMap::new(),
        };
        let mut binder = Binder::new(schedule, &sinks, layouts, lowering)?;
        binder.push(KernelInfo::new("Receive", &sinks.outputs), Work::Receive);

        // The caller gets its outputs as soon as they are certain, and can prepare the next batch
        // while the weights are being updated.
        let delivery = delivery_point(schedule, &sinks.outputs.inputs);
        binder.lower_nodes(0..delivery)?;
        let outputs = binder.visit_outputs(|binder| deliver(binder, schedule.output_count()));
        binder.lower_nodes(delivery..schedule.graph.nodes().len())?;

        let checks = std::mem::take(&mut binder.device.checks);
        let roundings = std::mem::take(&mut binder.device.roundings);
        let kept = roundings.values().filter(|rounding| rounding.is_kept);
        let kept_copies: BTreeSet<usize> = kept.map(|rounding| rounding.copy.buffer).collect();
        let rearrange = |steps, buffers: &[Storage]| {
            let mut steps = rounding::fill_copies(steps, &roundings);
            protect_state(&mut steps, buffers);
            for step in &mut steps {
                step.info.bytes = step.kernel.accesses().iter().map(|access| access.bytes).sum();
            }
            if options.merge_launches {
                steps = directions::pair_directions(steps);
                steps = merge::merge_launches(steps, buffers, &kept_copies);
            }
            steps
        };
        // A kept copy has its own memory, and so no place in the arena.
        let touched = |work: &Work| {
            let buffers = work.accesses().into_iter().map(|access| access.start.buffer);
            buffers.filter(|buffer| !kept_copies.contains(buffer)).collect()
        };
        let BoundSchedule { kernels: steps, buffers, arena_bytes, .. } =
            binder.finish_rearranged(rearrange, touched);

        let kept_roundings: Vec<_> =
            roundings.into_values().filter(|rounding| rounding.is_kept).collect();
        refuse_overflows(&steps, &kept_roundings)?;
        let mut outdated = written_state(&steps, &buffers);
        for rounding in &kept_roundings {
            outdated.remove(&rounding.source);
        }

        let output_sizes: Vec<_> = outputs.iter().map(View::bytes).collect();
        Ok(Self {
            steps,
            buffers,
            arena_bytes,
            feed_packing: Packing::new(&feed_sizes(schedule)?),
            output_packing: Packing::new(&output_sizes),
            outputs,
            kept_roundings,
            outdated_slots: outdated
                .into_iter()
                .map(|buffer| buffer - schedule.feed_count)
                .collect(),
            checks,
            loaded: Mutex::default(),
        })
    }

    pub(crate) fn describe(&self) -> PlanInfo {
        // The feeds are on the device twice: in the inbox, and where kernels read them.
        let feed_bytes = 2 * self.feed_packing.total_bytes;
        let copies = self.kept_roundings.iter().map(|rounding| rounding.copy.bytes());
        PlanInfo {
            workspace_bytes: self.arena_bytes.saturating_add(feed_bytes + copies.sum::<usize>()),
            kernels: self.steps.iter().map(|step| step.info.clone()).collect(),
            ..PlanInfo::default()
        }
    }

    /// The slot of state that is the buffer of this number. Only the feeds come before those.
    pub(crate) fn slot_of(&self, buffer: usize) -> usize {
        buffer - self.feed_packing.ranges.len()
    }

    /// If the status at the start of `bytes` names a failed check, returns the error that this check
    /// would have given on the CPU.
    pub(crate) fn check_status(&self, bytes: &[u8]) -> Result<()> {
        let (words, _) = bytes.as_chunks();
        let check_number = u64::from_ne_bytes(words[0]) as usize;
        let refused_value = i64::from_ne_bytes(words[1]);
        if check_number == 0 {
            return Ok(());
        }

        let unexplained = || error!(Internal, "the GPU reported a failure of no check");
        let node = self.checks.get(check_number - 1).ok_or_else(unexplained)?;
        let failure = match &node.op {
            Op::Assert { diverged, message } => Some(Op::assertion_failure(*diverged, message)),
            Op::CheckIndex { len, kind } => kind.resolve(refused_value, len.bound()?).err(),
            _ => None,
        };
        Err(node.origin.blame(failure.unwrap_or_else(unexplained)))
    }
}

/// How many nodes must run until all outputs exist and no check is left that could fail.
fn delivery_point(schedule: &Schedule, outputs: &[ValueId]) -> usize {
    let graph = &schedule.graph;
    let mut point = schedule.commit;
    for &output in outputs {
        if let Some(producer) = graph.producer_index(output) {
            point = point.max(producer + 1);
        }
    }
    point
}

/// Adds the step that sends the outputs to the host, and returns their row-major views.
fn deliver(binder: &mut Binder<'_>, output_count: usize) -> Vec<View> {
    let outputs: Vec<_> = (0..output_count).map(|position| binder.dense_input(position)).collect();
    let work = Work::Deliver(outputs.iter().map(Access::read).collect());
    binder.push(KernelInfo::new("Deliver", binder.node), work);
    outputs
}

fn refuse_overflows(steps: &[Step], kept_roundings: &[Rounding]) -> Result<()> {
    let too_large = || {
        error!(
            Unsupported,
            "on a GPU a tensor must have fewer than 2^31 elements; use a smaller batch, or the \
             device cpu"
        )
    };
    for step in steps {
        if matches!(&step.kernel, Work::Launch(launch) if launch.overflows) {
            return Err(step.origin.blame(too_large()));
        }
    }
    if kept_roundings.iter().any(|rounding| rounding.launch.overflows) {
        return Err(too_large());
    }
    Ok(())
}

/// Makes each kernel that writes state do nothing after a failed check.
fn protect_state(steps: &mut [Step], buffers: &[Storage]) {
    for step in steps {
        if let Work::Launch(launch) = &mut step.kernel {
            let writes_state =
                |access: &Access| access.writes && buffers[access.start.buffer] == Storage::State;
            launch.skips_after_failure = launch.accesses.iter().any(writes_state);
        }
    }
}

/// The buffers of state that `steps` write.
fn written_state(steps: &[Step], buffers: &[Storage]) -> BTreeSet<usize> {
    let accesses = steps.iter().flat_map(|step| step.kernel.accesses());
    let written = accesses.filter(|access| access.writes).map(|access| access.start.buffer);
    written.filter(|&buffer| buffers[buffer] == Storage::State).collect()
}

/// The size of each feed in bytes.
fn feed_sizes(schedule: &Schedule) -> Result<Vec<usize>> {
    let mut sizes = Vec::new();
    for &feed in &schedule.graph.inputs[..schedule.feed_count] {
        let ty = schedule.graph.ty(feed);
        sizes.push(ty.sizes()?.iter().product::<usize>() * ty.dtype.size());
    }
    Ok(sizes)
}

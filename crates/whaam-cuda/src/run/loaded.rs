//! The part of a plan that lives on the device: its compiled kernels, its constants, and the CUDA
//! graphs that its steps were recorded in. It is made on the plan's first run.

use std::sync::Arc;

use whaam_compile::StageFeed;
use whaam_compile::bind::{Storage, View};
use whaam_ir::Result;

use crate::Buffer;
use crate::device::{CudaGraph, DeviceSlice, Function, Memory, Stream};
use crate::plan::{Address, Argument, CudaPlan, Packing, Work};

/// What a plan has on the device.
pub(crate) struct LoadedPlan {
    /// For each step, its kernel if it is a launch.
    pub(super) functions: Vec<Option<Function>>,
    /// The kernel of each of the plan's kept roundings.
    pub(super) rounding_functions: Vec<Function>,
    /// For each step that has several jobs, the memory of their table, which is filled when it is recorded.
    pub(super) job_tables: Vec<Option<DeviceSlice>>,
    _table_memory: Memory,
    constants: Memory,
    constant_packing: Packing,
    /// All steps, in order.
    pub(super) sections: Vec<Section>,
    /// What the sections were recorded for. A run that differs must record them again.
    pub(super) recorded_for: Option<RecordingKey>,
}

/// Steps that the host starts with one call.
pub(super) enum Section {
    /// Consecutive steps, recorded as one graph.
    Graph(CudaGraph),
    /// The step at this position, which cannot be in a graph.
    HostStep(usize),
}

/// All that a recording depends on, other than its plan.
#[derive(PartialEq)]
pub(super) struct RecordingKey {
    /// The ids of the allocations whose addresses the graphs hold.
    pub allocations: Vec<u64>,
    /// For each feed that is read where it lies, the id of its allocation.
    pub invariant_feeds: Vec<Option<u64>>,
    /// For each output, whether it is not sent to the host.
    pub stays: Vec<bool>,
    /// Whether each step has a separate graph, so that it can be timed.
    pub is_timed: bool,
}

/// Where each of a plan's buffers is during one run.
pub(super) struct BufferTable {
    slices: Vec<DeviceSlice>,
}

impl BufferTable {
    /// The device's address for `address`.
    pub fn resolve(&self, address: Address) -> u64 {
        self.slices[address.buffer].start() + address.byte_offset as u64
    }

    /// The 64 bits that a kernel gets for `argument`.
    pub fn word(&self, argument: Argument) -> u64 {
        match argument {
            Argument::Bits(bits) => bits,
            Argument::Address(address) => self.resolve(address),
        }
    }

    /// The memory of a row-major view.
    pub fn slice(&self, view: &View) -> DeviceSlice {
        // An empty view's offset may lie outside its buffer.
        let start = if view.count() == 0 { 0 } else { Address::of(view).byte_offset };
        self.slices[view.buffer].slice(start..start + view.bytes())
    }
}

impl LoadedPlan {
    /// Compiles the plan's kernels and uploads its constants. Nothing is recorded yet.
    pub(super) fn new(plan: &CudaPlan, stream: &Arc<Stream>) -> Result<Self> {
        let sources = plan.steps.iter().map(|step| match &step.kernel {
            Work::Launch(launch) => Some(launch.source()),
            _ => None,
        });
        let functions = Function::load_all(stream.gpu(), sources)?;

        let sources = plan.kept_roundings.iter().map(|rounding| Some(rounding.launch.source()));
        let rounding_functions =
            Function::load_all(stream.gpu(), sources)?.into_iter().flatten().collect();

        let table_bytes = |work: &Work| match work {
            Work::Launch(launch) => launch.job_table().words.len() * size_of::<u64>(),
            _ => 0,
        };
        let sizes: Vec<_> = plan.steps.iter().map(|step| table_bytes(&step.kernel)).collect();
        let table_packing = Packing::new(&sizes);
        let table_memory = Memory::new(stream, table_packing.total_bytes)?;
        let mut job_tables = Vec::new();
        for range in table_packing.ranges {
            job_tables.push((!range.is_empty()).then(|| table_memory.whole().slice(range)));
        }

        let mut constant_bytes = Vec::new();
        for storage in &plan.buffers {
            if let Storage::Constant(tensor) = storage {
                constant_bytes.push(tensor.bytes());
            }
        }
        let sizes: Vec<_> = constant_bytes.iter().map(|bytes| bytes.len()).collect();
        let constant_packing = Packing::new(&sizes);
        let constants = Memory::new(stream, constant_packing.total_bytes)?;
        let mut packed = vec![0; constant_packing.total_bytes];
        for (range, bytes) in constant_packing.ranges.iter().zip(constant_bytes) {
            packed[range.clone()].copy_from_slice(bytes);
        }
        stream.write(constants.whole(), &packed)?;

        Ok(Self {
            functions,
            rounding_functions,
            job_tables,
            _table_memory: table_memory,
            constants,
            constant_packing,
            sections: Vec::new(),
            recorded_for: None,
        })
    }

    /// Finds each buffer of `plan`. `main_memory` holds the status and the feeds, and then the arena.
    pub(super) fn buffer_table(
        &self,
        plan: &CudaPlan,
        main_memory: DeviceSlice,
        feeds: &[StageFeed<'_, Buffer>],
        state: &[Buffer],
        kept_copies: &[Arc<Memory>],
    ) -> BufferTable {
        // The binder numbers the feeds first, the state next, and all other buffers after them.
        let mut slices = Vec::with_capacity(plan.buffers.len());
        for (range, feed) in plan.feed_packing.ranges.iter().zip(feeds) {
            slices.push(match feed {
                StageFeed::Invariant(buffer) => buffer.memory.whole(),
                StageFeed::Host(_) | StageFeed::Device(_) => main_memory.slice(range.clone()),
            });
        }
        for buffer in state {
            slices.push(buffer.memory.whole());
        }

        let arena_start = plan.feed_packing.total_bytes;
        let mut constant_ranges = self.constant_packing.ranges.iter().cloned();
        for storage in &plan.buffers {
            match *storage {
                Storage::Constant(_) => {
                    let range = constant_ranges.next().expect("each one was packed");
                    slices.push(self.constants.whole().slice(range));
                }
                Storage::Arena { offset, bytes } => {
                    let start = arena_start + offset;
                    slices.push(main_memory.slice(start..start + bytes));
                }
                _ => {}
            }
        }
        for (rounding, memory) in plan.kept_roundings.iter().zip(kept_copies) {
            slices[rounding.copy.buffer] = memory.whole();
        }
        BufferTable { slices }
    }
}

//! The CPU's part of binding: packed weights, and products that take over the nodes after them.

use std::collections::HashMap;
use std::sync::Arc;

use whaam_compile::bind::{BoundSchedule, Lowering};
use whaam_compile::{KernelInfo, Layout, Schedule};
use whaam_ir::{DType, Result};
use whaam_kernels::gemm::Prepacked;
use whaam_kernels::gemm::epilogue::Epilogue;
use whaam_kernels::{Isa, Workers};

use crate::epilogue::{FunctionSlots, OpenProduct};
use crate::frame::{Frame, Slot};
use crate::lower::{self, prepacked};
use crate::machine::{PARALLEL_BYTES, PARALLEL_FLOPS};
use crate::plan::{Kernel, Plan};
use crate::view::{InMemory, View};

pub(crate) type Binder<'s> = whaam_compile::bind::Binder<'s, Cpu>;

pub(crate) struct Cpu {
    pub isa: Isa,
    pub threads: usize,
    pub open_product: Option<OpenProduct>,
    /// The sizes of the buffers that are packed. Their views describe what they stand for.
    packed: HashMap<usize, Prepacked>,
}

/// Chooses the kernels and the memory for a schedule whose dimensions are all known.
pub(crate) fn bind(
    schedule: &Schedule,
    layouts: &[Layout],
    isa: Isa,
    threads: usize,
) -> Result<Plan> {
    let (graph, sinks, mut packed) = (&schedule.graph, schedule.sinks(), HashMap::new());
    for (buffer, layout) in
        (schedule.feed_count..graph.inputs.len()).zip(layouts).filter(|own| own.1.is_packed)
    {
        packed.insert(
            buffer,
            prepacked::matrix(&graph.ty(graph.inputs[buffer]).sizes()?, &layout.order),
        );
    }
    let mut b =
        Binder::new(schedule, &sinks, layouts, Cpu { isa, threads, open_product: None, packed })?;
    b.lower_nodes(0..graph.nodes().len())?;
    let outputs = b.visit_outputs(|b| {
        (0..schedule.output_count())
            .map(|at| b.deliver(at))
            .map(|view| (view.dtype, view.shape))
            .collect()
    });
    let BoundSchedule { kernels: steps, buffers, arena_bytes, kernels_before_commit, total_bytes } =
        b.finish();
    let mut updated = vec![false; graph.inputs.len() - schedule.feed_count];
    schedule.updated.iter().for_each(|&slot| updated[slot] = true);
    let flops = steps.iter().fold(0, |sum: u64, step| sum.saturating_add(step.info.flops));
    let parallel = flops >= PARALLEL_FLOPS || total_bytes >= PARALLEL_BYTES;
    let commit = updated.contains(&true).then_some(kernels_before_commit);
    Ok(Plan { steps, commit, buffers, arena_bytes, outputs, updated, parallel })
}

impl Lowering for Cpu {
    type Kernel = Kernel;

    fn copy(&mut self, source: &View, target: &View) -> Kernel {
        self.open_product = None;
        let (order, size) = (target.order(), source.dtype.size());
        let (from, to) = (source.permuted(&order).walk(), target.permuted(&order).walk());
        let (source, target) = (source.whole_buffer(), target.whole_buffer());
        Box::new(move |frame, workers| {
            from.copy(workers, size, frame.read(source), &to, frame.write(target));
            Ok(())
        })
    }

    fn lower(b: &mut Binder<'_>) -> Result<Vec<View>> {
        lower::lower(b)
    }

    /// A plain copy of a packed weight. Layouts are chosen so that only a late rewrite needs one.
    fn substitute(b: &mut Binder<'_>, position: usize) -> Option<View> {
        let packed =
            b.packed(position).filter(|&packed| !prepacked::reads_packed(b, position, packed))?;
        let (view, plain) = (b.input(position), b.temporary(packed.depth * packed.columns));
        let source = view.whole_buffer();
        b.emit("Unpack", 0, move |frame, workers| {
            packed.unpack(workers, frame.read(source), frame.write(plain))
        });
        Some(View { buffer: plain.buffer, ..view })
    }
}

/// What lowering a node for the CPU may ask for.
pub(crate) trait Emit {
    /// The sizes of an input that is a packed weight.
    fn packed(&self, position: usize) -> Option<Prepacked>;

    /// Floats that live only while this node runs.
    fn temporary(&mut self, len: usize) -> Slot;

    /// Adds a product that reads the node's inputs and `operands`, and leaves it open for an epilogue.
    fn emit_product<const N: usize>(
        &mut self,
        name: &str,
        flops: u64,
        operands_and_result: ([Slot; N], &View),
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>, Epilogue<'_>) + Send + Sync + 'static,
    );

    /// Makes the current node part of the open product. Its result goes to `target`, which is new, or
    /// else over the running value.
    fn extend_product(&mut self, name: &str, functions: &[FunctionSlots], target: Option<&View>);

    /// Adds a kernel that cannot fail.
    fn emit(
        &mut self,
        name: &str,
        flops: u64,
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>) + Send + Sync + 'static,
    );

    fn emit_fallible(
        &mut self,
        info: KernelInfo,
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>) -> Result<()> + Send + Sync + 'static,
    );
}

impl Emit for Binder<'_> {
    fn packed(&self, position: usize) -> Option<Prepacked> {
        self.device.packed.get(&self.input(position).buffer).copied()
    }

    fn temporary(&mut self, len: usize) -> Slot {
        self.allocate(DType::F32, &[len], &[0]).slot()
    }

    fn emit_product<const N: usize>(
        &mut self,
        name: &str,
        flops: u64,
        (operands, result): ([Slot; N], &View),
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>, Epilogue<'_>) + Send + Sync + 'static,
    ) {
        let inputs = self.inputs().into_iter().map(|view| view.buffer);
        let product = OpenProduct {
            kernel: Arc::new(kernel),
            result: result.clone(),
            stages: Vec::new(),
            read: inputs.chain(operands.map(|slot| slot.buffer)).collect(),
            written: vec![result.buffer],
        };
        self.push(KernelInfo { flops, ..KernelInfo::new(name, self.node) }, product.to_kernel());
        self.device.open_product = Some(product).filter(|_| self.options.fuse_epilogues);
    }

    fn extend_product(&mut self, name: &str, functions: &[FunctionSlots], target: Option<&View>) {
        let (inputs, mut sources) = (self.inputs(), self.node.sources());
        let product = self.device.open_product.as_mut().expect("a product is open");
        let mut slot = target.map(View::slot);
        product.stages.extend(functions.iter().map(|&function| (function, slot.take())));
        product.read.extend(inputs.iter().map(|view| view.buffer));
        if let Some(target) = target {
            product.written.push(target.buffer);
            product.result = target.clone();
        }
        let kernel = product.to_kernel();
        let step = self.extend_last_kernel(target);
        step.kernel = kernel;
        step.info.name = format!("{}+{name}", step.info.name);
        sources.retain(|source| !step.info.sources.contains(source));
        step.info.sources.extend(sources);
        // What the update writes must not be read by a later stage.
        self.device.open_product.take_if(|_| matches!(functions, [FunctionSlots::Adam { .. }]));
    }

    fn emit(
        &mut self,
        name: &str,
        flops: u64,
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>) + Send + Sync + 'static,
    ) {
        let info = KernelInfo { flops, ..KernelInfo::new(name, self.node) };
        self.emit_fallible(info, move |frame, workers| {
            kernel(frame, workers);
            Ok(())
        });
    }

    fn emit_fallible(
        &mut self,
        info: KernelInfo,
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>) -> Result<()> + Send + Sync + 'static,
    ) {
        self.device.open_product = None;
        self.push(info, Box::new(kernel));
    }
}

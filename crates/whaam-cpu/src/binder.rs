//! Gives each value a view of a buffer, and decides which buffers are overwritten in place.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use whaam_compile::memory::{self, Lifetime};
use whaam_compile::{KernelInfo, Layout, Schedule, Techniques};
use whaam_ir::{DType, Graph, Node, Op, Origin, Phase, Result, Tensor, ValueId, ensure};
use whaam_kernels::epilogue::Epilogue;
use whaam_kernels::gemm::Prepacked;
use whaam_kernels::{Isa, Team};

use crate::epilogue::{FunctionSlots, OpenProduct};
use crate::frame::{Frame, Slot};
use crate::lower;
use crate::machine::{PARALLEL_BYTES, PARALLEL_FLOPS};
use crate::plan::{Plan, Step, Storage};
use crate::view::{View, row_major};

/// No tensor may be larger, which also keeps all arithmetic on offsets from overflowing.
const LARGEST_TENSOR_BYTES: f64 = (1_u64 << 46) as f64;

struct Buffer {
    storage: Storage,
    lifetime: Lifetime,
    /// How many reads of views of it are still to come, the current node's included.
    reads_left: usize,
    /// Its sizes if it is packed, in which case its views describe what it stands for.
    packed: Option<Prepacked>,
}

/// The state of binding, as lowering one node sees it.
pub(crate) struct Binder<'s> {
    pub graph: &'s Graph,
    pub node: &'s Node,
    pub isa: Isa,
    pub threads: usize,
    pub techniques: Techniques,
    views: Vec<Option<View>>,
    use_counts: Vec<usize>,
    buffers: Vec<Buffer>,
    steps: Vec<Step>,
    /// For each next value of state, where the state lives.
    destinations: HashMap<ValueId, View>,
    committed: bool,
    open_product: Option<OpenProduct>,
}

/// Chooses the kernels and the memory for a schedule whose dimensions are all known.
pub(crate) fn bind(
    schedule: &Schedule,
    layouts: &[Layout],
    isa: Isa,
    threads: usize,
) -> Result<Plan> {
    let graph = &schedule.graph;
    let origin = Origin { source: None, phase: Phase::Update };
    let epilogue = Node {
        op: Op::Fused,
        inputs: graph.outputs.clone(),
        outputs: Vec::new(),
        regions: Vec::new(),
        origin,
    };
    let mut binder = Binder {
        graph,
        node: &epilogue,
        isa,
        threads,
        techniques: schedule.techniques,
        open_product: None,
        views: vec![None; graph.value_count()],
        use_counts: graph.use_counts(),
        buffers: Vec::new(),
        steps: Vec::new(),
        destinations: HashMap::new(),
        committed: false,
    };
    let state = binder.bind_inputs(schedule.feed_count, layouts)?;
    binder.destinations =
        schedule.updates().map(|(slot, value)| (value, state[slot].clone())).collect();
    for (index, node) in graph.nodes().iter().enumerate() {
        binder.committed = index >= schedule.commit;
        binder.visit(node, |binder| binder.lower()).map_err(|error| node.origin.blame(error))?;
    }
    let mut outputs = Vec::new();
    binder.visit(&epilogue, |binder| {
        outputs = (0..schedule.output_count()).map(|position| binder.deliver(position)).collect();
        binder.write_back(schedule.updates().map(|(slot, value)| (value, state[slot].clone())));
        Ok(())
    })?;
    let mut updated = vec![false; state.len()];
    schedule.updated.iter().for_each(|&slot| updated[slot] = true);
    Ok(binder.finish(outputs, updated))
}

/// The walk over a schedule.
impl<'s> Binder<'s> {
    /// Returns where each slot of state lives.
    fn bind_inputs(&mut self, feed_count: usize, layouts: &[Layout]) -> Result<Vec<View>> {
        let mut views = Vec::new();
        for (position, &input) in self.graph.inputs.iter().enumerate() {
            let ty = self.graph.ty(input);
            let (storage, order) = match position.checked_sub(feed_count) {
                Some(slot) => (Storage::State, layouts[slot].order.clone()),
                None => (Storage::Feed, row_major(ty.rank())),
            };
            let view = self.add_buffer(storage, ty.dtype, &ty.sizes()?, &order);
            if position.checked_sub(feed_count).is_some_and(|slot| layouts[slot].is_packed) {
                self.buffers[view.buffer].packed =
                    Some(lower::prepacked::matrix(&view.shape, &order));
            }
            views.push(view.clone());
            self.assign(input, view);
        }
        Ok(views.split_off(feed_count))
    }

    /// Keeps the node's inputs, and all that it allocates, alive for all of its kernels.
    fn visit(&mut self, node: &'s Node, lower: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.node = node;
        let (first_new, first_step) = (self.buffers.len(), self.steps.len());
        let unpacked = self.unpack_inputs();
        lower(self)?;
        unpacked.into_iter().for_each(|(value, view)| self.views[value.index()] = Some(view));
        let touched = node.inputs.iter().chain(&node.outputs).map(|&value| self.view(value));
        let bytes = touched.filter(|view| !view.is_broadcast()).map(|view| view.bytes()).sum();
        self.steps[first_step..].last_mut().into_iter().for_each(|step| step.info.bytes = bytes);
        let read: Vec<_> = self.inputs().iter().map(|view| view.buffer).collect();
        read.iter().for_each(|&buffer| self.buffers[buffer].reads_left -= 1);
        for buffer in read.into_iter().chain(first_new..self.buffers.len()) {
            let lifetime = &mut self.buffers[buffer].lifetime;
            lifetime.last = lifetime.last.max(self.steps.len().saturating_sub(1));
        }
        Ok(())
    }

    /// Gives the node a plain copy of each packed weight that it cannot read, and returns the views
    /// that those stand in for. Layouts are chosen so that only a late rewrite makes this necessary.
    fn unpack_inputs(&mut self) -> Vec<(ValueId, View)> {
        let mut replaced = Vec::new();
        for (position, &value) in self.node.inputs.iter().enumerate() {
            let Some(packed) = self
                .packed(position)
                .filter(|&packed| !lower::prepacked::reads_packed(self, position, packed))
            else {
                continue;
            };
            let (view, plain) = (self.view(value), self.temporary(packed.depth * packed.columns));
            let source = view.whole_buffer();
            self.emit("Unpack", 0, move |frame, team| {
                packed.unpack(team, frame.read(source), frame.write(plain))
            });
            self.views[value.index()] = Some(View { buffer: plain.buffer, ..view.clone() });
            replaced.push((value, view));
        }
        replaced
    }

    fn lower(&mut self) -> Result<()> {
        for &output in &self.node.outputs {
            let ty = self.graph.ty(output);
            let lens = ty.sizes()?.into_iter().map(|len| len.max(1) as f64);
            let bytes = lens.product::<f64>() * ty.dtype.size() as f64;
            ensure!(bytes <= LARGEST_TENSOR_BYTES, Memory, "{ty} is too large for any memory");
        }
        let results = lower::lower(self)?;
        self.node.outputs.iter().zip(results).for_each(|(&output, view)| self.assign(output, view));
        Ok(())
    }

    fn assign(&mut self, value: ValueId, view: View) {
        self.buffers[view.buffer].reads_left += self.use_counts[value.index()];
        self.views[value.index()] = Some(view);
    }

    /// Gets an output into a tensor of the caller's: by computing it there, or else by copying.
    fn deliver(&mut self, position: usize) -> (DType, Vec<usize>) {
        let view = self.input(position);
        if self.owns(&view) && view.is_row_major() {
            self.buffers[view.buffer].storage = Storage::Output(position);
        } else {
            let target = self.add_buffer(
                Storage::Output(position),
                view.dtype,
                &view.shape,
                &row_major(view.rank()),
            );
            self.copy(&view, &target);
        }
        (view.dtype, view.shape)
    }

    /// Copies the next values of state that were not computed in place. One goes through a
    /// temporary only if it is a view of state that one of these copies overwrites.
    fn write_back(&mut self, updates: impl Iterator<Item = (ValueId, View)>) {
        let mut copies: Vec<_> =
            updates.map(|(value, target)| (self.view(value), target)).collect();
        copies.retain(|(source, target)| !source.coincides(target));
        let overwritten: HashSet<_> = copies.iter().map(|(_, target)| target.buffer).collect();
        for (source, target) in
            copies.iter_mut().filter(|(source, _)| overwritten.contains(&source.buffer))
        {
            *source = self.copied(source, &target.order());
        }
        copies.iter().for_each(|(source, target)| self.copy(source, target));
    }

    fn finish(mut self, outputs: Vec<(DType, Vec<usize>)>, updated: Vec<bool>) -> Plan {
        let flops = self.steps.iter().fold(0, |sum: u64, step| sum.saturating_add(step.info.flops));
        let bytes = self
            .buffers
            .iter()
            .fold(0, |sum: usize, buffer| sum.saturating_add(buffer.lifetime.bytes));
        let mut in_arena: Vec<_> = self
            .buffers
            .iter_mut()
            .filter(|b| matches!(b.storage, Storage::Arena { .. }))
            .collect();
        let lifetimes: Vec<_> = in_arena.iter().map(|buffer| buffer.lifetime).collect();
        let (arena, live) =
            (memory::pack(&lifetimes), memory::live_bytes(&lifetimes, self.steps.len()));
        self.steps.iter_mut().zip(live).for_each(|(step, live)| step.info.live_bytes = live);
        for (buffer, offset) in in_arena.iter_mut().zip(arena.offsets) {
            buffer.storage = Storage::Arena { offset, bytes: buffer.lifetime.bytes };
        }
        Plan {
            steps: self.steps,
            buffers: self.buffers.into_iter().map(|buffer| buffer.storage).collect(),
            arena_bytes: arena.bytes,
            outputs,
            updated,
            parallel: flops >= PARALLEL_FLOPS || bytes >= PARALLEL_BYTES,
        }
    }

    fn add_buffer(
        &mut self,
        storage: Storage,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> View {
        let view = View::dense(self.buffers.len(), dtype, shape, order);
        let lifetime =
            Lifetime { bytes: view.bytes(), first: self.steps.len(), last: self.steps.len() };
        self.buffers.push(Buffer { storage, lifetime, reads_left: 0, packed: None });
        view
    }

    fn view(&self, value: ValueId) -> View {
        self.views[value.index()].clone().expect("nodes are in topological order")
    }

    /// Whether `view` is all of a buffer in the arena, each element once.
    fn owns(&self, view: &View) -> bool {
        let buffer = &self.buffers[view.buffer];
        matches!(buffer.storage, Storage::Arena { .. })
            && buffer.lifetime.bytes == view.bytes()
            && view.is_dense_in(&view.order())
    }
}

/// What lowering a node may ask for.
impl Binder<'_> {
    pub fn input(&self, position: usize) -> View {
        self.view(self.node.inputs[position])
    }

    pub fn inputs(&self) -> Vec<View> {
        self.node.inputs.iter().map(|&input| self.view(input)).collect()
    }

    /// The sizes of an input that is a packed weight.
    pub fn packed(&self, position: usize) -> Option<Prepacked> {
        self.buffers[self.views[self.node.inputs[position].index()].as_ref()?.buffer].packed
    }

    pub fn output_shape(&self, position: usize) -> Vec<usize> {
        let ty = self.graph.ty(self.node.outputs[position]);
        ty.sizes().expect("sizes are checked before a node is lowered")
    }

    pub fn constant(&mut self, tensor: Tensor) -> View {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        self.add_buffer(Storage::Constant(tensor), dtype, &shape, &row_major(shape.len()))
    }

    pub fn allocate(&mut self, dtype: DType, shape: &[usize], order: &[usize]) -> View {
        self.add_buffer(Storage::Arena { offset: 0, bytes: 0 }, dtype, shape, order)
    }

    /// Floats that live only while this node runs.
    pub fn temporary(&mut self, len: usize) -> Slot {
        self.allocate(DType::F32, &[len], &[0]).slot()
    }

    /// Memory for an output in the layout `order`: the state that it updates, or else new.
    pub fn output_in(&mut self, position: usize, order: &[usize]) -> View {
        let dtype = self.graph.ty(self.node.outputs[position]).dtype;
        let destination = self.free_destination(position, order);
        destination.unwrap_or_else(|| self.allocate(dtype, &self.output_shape(position), order))
    }

    /// Row-major memory for an output.
    pub fn output(&mut self, position: usize) -> View {
        self.output_in(position, &row_major(self.output_shape(position).len()))
    }

    /// Where the state lives whose next value this output is.
    pub fn destination(&self, output: usize) -> Option<&View> {
        self.destinations.get(&self.node.outputs[output])
    }

    /// That state, if it has the layout `order` and may be written because nothing reads it any more.
    pub fn free_destination(&self, output: usize, order: &[usize]) -> Option<View> {
        let is_free = |state: &&View| self.committed && self.buffers[state.buffer].reads_left == 0;
        self.destination(output).filter(is_free).filter(|state| state.is_dense_in(order)).cloned()
    }

    /// An input's view, if the output may overwrite it in the layout `order`. Nothing else may read
    /// its buffer any more, and state is only overwritten by its own next value, after the commit.
    pub fn overwritable(&self, input: usize, output: usize, order: &[usize]) -> Option<View> {
        let view = self.input(input);
        let same_type =
            self.graph.ty(self.node.inputs[input]) == self.graph.ty(self.node.outputs[output]);
        let is_own_state =
            self.committed && self.destination(output).is_some_and(|state| state.coincides(&view));
        let is_free =
            self.buffers[view.buffer].reads_left == 1 && (is_own_state || self.owns(&view));
        (same_type && is_free && view.is_dense_in(order)).then_some(view)
    }

    /// Memory for an output that starts out holding an input: the input's own, or a copy.
    pub fn output_holding(&mut self, input: usize, output: usize, order: &[usize]) -> View {
        self.overwritable(input, output, order)
            .unwrap_or_else(|| self.copied(&self.input(input), order))
    }

    /// `view` without gaps in the layout `order`, copied if it must be.
    pub fn dense(&mut self, view: &View, order: &[usize]) -> View {
        if view.is_dense_in(order) { view.clone() } else { self.copied(view, order) }
    }

    /// An input in row-major layout.
    pub fn dense_input(&mut self, position: usize) -> View {
        let view = self.input(position);
        self.dense(&view, &row_major(view.rank()))
    }

    pub fn copied(&mut self, view: &View, order: &[usize]) -> View {
        let copy = self.allocate(view.dtype, &view.shape, order);
        self.copy(view, &copy);
        copy
    }

    pub fn copy(&mut self, source: &View, target: &View) {
        if source.count() == 0 {
            return;
        }
        let (order, size) = (target.order(), source.dtype.size());
        let (from, to) = (source.permuted(&order).walk(), target.permuted(&order).walk());
        let (source, target) = (source.whole_buffer(), target.whole_buffer());
        self.emit("Copy", 0, move |frame, team| {
            from.copy(team, size, frame.read(source), &to, frame.write(target));
        });
    }

    /// Adds a product that reads the node's inputs and `operands`, and leaves it open for an epilogue.
    pub fn emit_product<const N: usize>(
        &mut self,
        name: &str,
        flops: u64,
        (operands, result): ([Slot; N], &View),
        kernel: impl Fn(&Frame<'_>, &mut Team<'_>, &Epilogue<'_>) + Send + Sync + 'static,
    ) {
        let read = self
            .inputs()
            .into_iter()
            .map(|view| view.buffer)
            .chain(operands.map(|slot| slot.buffer))
            .collect();
        let product = OpenProduct {
            kernel: Arc::new(kernel),
            result: result.clone(),
            stages: Vec::new(),
            read,
            written: vec![result.buffer],
        };
        let info = KernelInfo { flops, ..KernelInfo::new(name, self.node) };
        self.steps.push(Step {
            info,
            origin: self.node.origin.clone(),
            kernel: product.to_kernel(),
        });
        self.open_product = Some(product).filter(|_| self.techniques.epilogues);
    }

    pub fn open_product(&self) -> Option<&OpenProduct> {
        self.open_product.as_ref()
    }

    /// Makes the current node part of the open product. Its result goes to `target`, which is new, or
    /// else over the running value.
    pub fn extend_product(
        &mut self,
        name: &str,
        functions: &[FunctionSlots],
        target: Option<&View>,
    ) {
        let (inputs, last) = (self.inputs(), self.steps.len() - 1);
        let (product, step) =
            (self.open_product.as_mut().expect("a product is open"), &mut self.steps[last]);
        let mut slot = target.map(View::slot);
        product.stages.extend(functions.iter().map(|&function| (function, slot.take())));
        product.read.extend(inputs.iter().map(|view| view.buffer));
        if let Some(target) = target {
            product.written.push(target.buffer);
            product.result = target.clone();
            self.buffers[target.buffer].lifetime.first = last;
            self.buffers[target.buffer].lifetime.last = last;
        }
        step.kernel = product.to_kernel();
        step.info.name = format!("{}+{name}", step.info.name);
        step.info.sources.extend(
            self.node
                .sources()
                .into_iter()
                .filter(|source| !step.info.sources.contains(source))
                .collect::<Vec<_>>(),
        );
        // What the update writes must not be read by a later stage.
        self.open_product.take_if(|_| matches!(functions, [FunctionSlots::Adam { .. }]));
    }

    /// Adds a kernel that cannot fail.
    pub fn emit(
        &mut self,
        name: &str,
        flops: u64,
        kernel: impl Fn(&Frame<'_>, &mut Team<'_>) + Send + Sync + 'static,
    ) {
        self.emit_fallible(
            KernelInfo { flops, ..KernelInfo::new(name, self.node) },
            move |frame, team| {
                kernel(frame, team);
                Ok(())
            },
        );
    }

    pub fn emit_fallible(
        &mut self,
        info: KernelInfo,
        kernel: impl Fn(&Frame<'_>, &mut Team<'_>) -> Result<()> + Send + Sync + 'static,
    ) {
        self.open_product = None;
        self.steps.push(Step { info, origin: self.node.origin.clone(), kernel: Box::new(kernel) });
    }
}

//! Binding: turns a schedule whose dimensions are all numbers into kernels and a memory plan.
//!
//! The [`Binder`] visits the nodes in order. For each it calls the device's [`Lowering`], which
//! asks the binder where the inputs are and where the outputs may go (`requests.rs`), and adds
//! kernels. Every value thus becomes a [`View`] of a buffer. A reshape, transpose, broadcast or
//! slice is usually another view of the same buffer, and needs no kernel.
//!
//! The binder keeps two facts about each buffer:
//!
//! - How many reads of it are still to come. When the current node is its last reader, an output
//!   may overwrite it. In `y = Relu(MatMul(x, w))`, Relu runs in place on the matmul's result.
//! - The first and last kernel that touch it. At the end, [`arena`] lets buffers whose lifetimes do
//!   not overlap share memory.
//!
//! These choices wait until binding because only numbers tell whether a reshape is free or a
//! broadcast does nothing. They are shared by all devices, so that the rules which keep a write in
//! place safe exist once.

pub mod arena;
mod group;
pub(crate) mod layout;
mod requests;
mod view;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use whaam_ir::{DType, Graph, Node, Op, Origin, Result, Tensor, ValueId, ensure};

use self::arena::Lifetime;
pub use self::group::{group_name, group_of};
pub use self::requests::DenseOperands;
pub use self::view::{View, channels_last, leading_order, row_major, rows_first};
use crate::analysis::ValueTable;
use crate::{BindOptions, KernelInfo, Layout, Schedule, Sinks};

/// No tensor may be larger, which also keeps all arithmetic on offsets from overflowing.
const LARGEST_TENSOR_BYTES: f64 = ((1_u64 << 46) as f64).min(isize::MAX as f64);

/// The part of binding that differs between devices.
pub trait Lowering: Sized {
    /// What the device runs: a closure on the CPU, a launch on the GPU.
    type Kernel;

    /// Offsets in the arena are multiples of this.
    const ALIGNMENT: usize = arena::ALIGNMENT;

    /// A kernel that copies between two views of one shape, whatever their strides.
    fn copy(&mut self, source: &View, target: &View) -> Self::Kernel;

    /// Adds the kernels of the binder's current node, and returns where its outputs are.
    fn lower(binder: &mut Binder<'_, Self>) -> Result<Vec<View>>;

    /// What the current node must read in place of its input at `position`, if it cannot read that.
    /// The CPU unpacks a prepacked weight here for a kernel that needs the plain one.
    fn substitute(_binder: &mut Binder<'_, Self>, _position: usize) -> Option<View> {
        None
    }
}

/// A device's kernel, with what profiles and error messages say about it.
pub struct BoundKernel<Kernel> {
    /// Its line in a plan or a profile.
    pub info: KernelInfo,
    /// The user's node that is blamed if it fails.
    pub origin: Origin,
    /// What the device runs.
    pub kernel: Kernel,
}

type Kernels<L> = Vec<BoundKernel<<L as Lowering>::Kernel>>;

/// Where a buffer's memory comes from. The feeds are the first buffers, and the state the next.
#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    /// An input from the caller, which is never written.
    Feed,
    /// A slot of state, which is written only after the commit point.
    State,
    /// A tensor that is part of the plan.
    Constant(Tensor),
    /// A temporary in the run's workspace. The fields are zero until [`Binder::finish`].
    Arena {
        /// Where it starts, in bytes.
        offset: usize,
        /// Its size, without padding.
        bytes: usize,
    },
    /// A tensor that goes to the caller, by position.
    Output(usize),
}

/// The result of binding.
pub struct BoundSchedule<Kernel> {
    /// The kernels, in the order in which they run.
    pub kernels: Vec<BoundKernel<Kernel>>,
    /// The memory behind each [`View::buffer`].
    pub buffers: Vec<Storage>,
    /// The size of the workspace.
    pub arena_bytes: usize,
    /// How many kernels come before the commit point, and so write no state.
    pub kernels_before_commit: usize,
    /// The size of all buffers together.
    pub total_bytes: usize,
}

struct Buffer {
    storage: Storage,
    lifetime: Lifetime,
    /// How many reads of views of it are still to come, the current node's included.
    reads_left: usize,
    /// Whether its life has ended before the last kernel of the node that allocated it.
    is_released: bool,
}

impl Buffer {
    fn is_temporary(&self) -> bool {
        matches!(self.storage, Storage::Arena { .. })
    }
}

/// What the binder remembers from the start of a node's visit until its end.
struct Visit {
    first_new_buffer: usize,
    first_new_kernel: usize,
    substitutions: Vec<Substitution>,
}

/// An input that [`Lowering::substitute`] replaced for the current node only.
struct Substitution {
    value: ValueId,
    original: Option<View>,
}

/// A copy of a state's next value into that state.
struct WriteBack {
    source: View,
    target: View,
}

/// The walk over a schedule whose dimensions are all known.
///
/// A back end calls [`new`](Self::new), [`lower_nodes`](Self::lower_nodes),
/// [`visit_outputs`](Self::visit_outputs) and [`finish`](Self::finish).
pub struct Binder<'s, L: Lowering> {
    /// The schedule's graph.
    pub graph: &'s Graph,
    /// The node that is being lowered.
    pub node: &'s Node,
    /// Which optional techniques the device may use.
    pub options: BindOptions,
    /// What the device keeps from node to node.
    pub device: L,
    schedule: &'s Schedule,
    sinks: &'s Sinks,
    /// Where each value is, once its node has been lowered.
    views: ValueTable<Option<View>>,
    use_counts: Vec<usize>,
    /// Whether a Cast to bf16 reads each value.
    is_cast_to_bf16: ValueTable<bool>,
    buffers: Vec<Buffer>,
    kernels: Vec<BoundKernel<L::Kernel>>,
    /// For each next value of state, where the state lives.
    destinations: HashMap<ValueId, View>,
    /// Whether the current node comes after the commit point, and so may write to state.
    committed: bool,
    kernels_before_commit: usize,
}

impl<'s, L: Lowering> Binder<'s, L> {
    /// Starts with the feeds and the state in place. The `sinks` are [`Schedule::sinks`], and
    /// `layouts` has one layout for each slot of state.
    pub fn new(
        schedule: &'s Schedule,
        sinks: &'s Sinks,
        layouts: &[Layout],
        device: L,
    ) -> Result<Self> {
        let graph = &schedule.graph;
        let mut is_cast_to_bf16 = ValueTable::new(graph, false);
        for node in graph.nodes() {
            if node.op == Op::Cast(DType::BF16) {
                is_cast_to_bf16[node.inputs[0]] = true;
            }
        }
        let mut binder = Self {
            graph,
            node: &sinks.outputs,
            options: schedule.options,
            device,
            schedule,
            sinks,
            views: ValueTable::new(graph, None),
            use_counts: graph.use_counts(),
            is_cast_to_bf16,
            buffers: Vec::new(),
            kernels: Vec::new(),
            destinations: HashMap::new(),
            committed: false,
            kernels_before_commit: 0,
        };

        for &feed in schedule.feeds() {
            binder.add_input(feed, Storage::Feed, &row_major(graph.ty(feed).rank()))?;
        }
        for (slot, &state) in schedule.state().iter().enumerate() {
            binder.add_input(state, Storage::State, &layouts[slot].order)?;
        }
        for update in schedule.updates() {
            binder.destinations.insert(update.value, binder.state_view(update.slot));
        }
        Ok(binder)
    }

    /// Lowers the nodes at these positions of the schedule.
    pub fn lower_nodes(&mut self, positions: Range<usize>) -> Result<()> {
        for position in positions {
            let node = &self.graph.nodes()[position];
            self.committed = position >= self.schedule.commit;

            let visit = self.begin_visit(node);
            self.lower_current_node().map_err(|error| node.origin.blame(error))?;
            self.end_visit(visit);

            if !self.committed {
                self.kernels_before_commit = self.kernels.len();
            }
        }
        Ok(())
    }

    /// Calls `deliver` for a node whose inputs are the outputs that go to the caller.
    pub fn visit_outputs<R>(&mut self, deliver: impl FnOnce(&mut Self) -> R) -> R {
        let visit = self.begin_visit(&self.sinks.outputs);
        let result = deliver(self);
        self.end_visit(visit);
        result
    }

    /// Within [`visit_outputs`](Self::visit_outputs), gets the output at `position` into a tensor of
    /// the caller's. Returns a view with the output's type and shape.
    pub fn deliver(&mut self, position: usize) -> View {
        let view = self.input(position);
        let storage = Storage::Output(position);
        if self.covers_a_temporary(&view) && view.is_row_major() {
            // Kernels refer to buffers by number, so those that are already bound now compute
            // straight into the caller's tensor.
            self.buffers[view.buffer].storage = storage;
        } else {
            let target = self.add_buffer(storage, view.dtype, &view.shape, &row_major(view.rank()));
            self.copy(&view, &target);
        }
        view
    }

    /// Completes the updates of state, and gives each temporary its offset in the arena.
    pub fn finish(mut self) -> BoundSchedule<L::Kernel> {
        self.complete_updates();
        self.into_schedule()
    }

    /// Like [`finish`](Self::finish), for a device that knows which temporaries each of its kernels
    /// touches. So it may first `rearrange` the kernels, and a temporary lives no longer than it must.
    pub fn finish_rearranged(
        mut self,
        rearrange: impl FnOnce(Kernels<L>, &[Storage]) -> Kernels<L>,
        touched: impl Fn(&L::Kernel) -> Vec<usize>,
    ) -> BoundSchedule<L::Kernel> {
        self.complete_updates();
        let storages: Vec<_> = self.buffers.iter().map(|buffer| buffer.storage.clone()).collect();
        self.kernels = rearrange(std::mem::take(&mut self.kernels), &storages);

        let mut is_touched = vec![false; self.buffers.len()];
        for (position, kernel) in self.kernels.iter().enumerate() {
            for buffer in touched(&kernel.kernel) {
                let lifetime = &mut self.buffers[buffer].lifetime;
                if !is_touched[buffer] {
                    is_touched[buffer] = true;
                    lifetime.first = position;
                }
                lifetime.last = position;
            }
        }
        for (buffer, is_touched) in self.buffers.iter_mut().zip(is_touched) {
            if !is_touched && buffer.is_temporary() {
                buffer.lifetime = Lifetime { bytes: 0, first: 0, last: 0 };
            }
        }
        self.into_schedule()
    }

    fn complete_updates(&mut self) {
        let visit = self.begin_visit(&self.sinks.updates);
        self.write_back_state();
        self.end_visit(visit);
    }

    fn into_schedule(mut self) -> BoundSchedule<L::Kernel> {
        let arena_bytes = self.place_temporaries();
        let sizes = self.buffers.iter().map(|buffer| buffer.lifetime.bytes);
        let total_bytes = sizes.fold(0, usize::saturating_add);
        BoundSchedule {
            kernels: self.kernels,
            buffers: self.buffers.into_iter().map(|buffer| buffer.storage).collect(),
            arena_bytes,
            kernels_before_commit: self.kernels_before_commit,
            total_bytes,
        }
    }

    /// Makes `node` the current node, and lets the device substitute its inputs.
    fn begin_visit(&mut self, node: &'s Node) -> Visit {
        self.node = node;
        let mut visit = Visit {
            first_new_buffer: self.buffers.len(),
            first_new_kernel: self.kernels.len(),
            substitutions: Vec::new(),
        };
        for (position, &value) in node.inputs.iter().enumerate() {
            if let Some(substitute) = L::substitute(self, position) {
                let original = self.views[value].replace(substitute);
                visit.substitutions.push(Substitution { value, original });
            }
        }
        visit
    }

    /// Counts the current node's reads as done, and extends the lifetimes of what it used.
    fn end_visit(&mut self, visit: Visit) {
        for Substitution { value, original } in visit.substitutions {
            self.views[value] = original;
        }

        let traffic = self.operand_bytes();
        if let Some(kernel) = self.kernels[visit.first_new_kernel..].last_mut() {
            kernel.info.bytes = traffic;
        }

        // A node may have several kernels, and the binder does not know which of them touches
        // what. So its inputs, and all that it allocated, stay alive until the last of them.
        let last_kernel = self.kernels.len().saturating_sub(1);
        for input in self.inputs() {
            let buffer = &mut self.buffers[input.buffer];
            buffer.reads_left -= 1;
            buffer.lifetime.extend_to(last_kernel);
        }
        for buffer in &mut self.buffers[visit.first_new_buffer..] {
            if !buffer.is_released {
                buffer.lifetime.extend_to(last_kernel);
            }
        }
    }

    /// The size of the current node's inputs and outputs, as an estimate of its memory traffic.
    /// A broadcast is left out, since the little that it stores stays in the cache.
    fn operand_bytes(&self) -> usize {
        let operands = self.node.inputs.iter().chain(&self.node.outputs);
        let views = operands.filter_map(|&value| self.views[value].as_ref());
        views.filter(|view| !view.is_broadcast()).map(View::bytes).sum()
    }

    fn lower_current_node(&mut self) -> Result<()> {
        for &output in &self.node.outputs {
            let ty = self.graph.ty(output);
            // Floats cannot overflow. An empty axis counts as 1, because the strides of an empty
            // tensor are still products of its other lengths.
            let lengths = ty.sizes()?.into_iter().map(|length| length.max(1) as f64);
            let bytes = lengths.product::<f64>() * ty.dtype.size() as f64;
            ensure!(bytes <= LARGEST_TENSOR_BYTES, Memory, "{ty} is too large for any memory");
        }

        let results = L::lower(self)?;
        for (&output, view) in self.node.outputs.iter().zip(results) {
            self.assign(output, view);
        }
        Ok(())
    }

    /// Copies the next values of state that were not computed in place.
    fn write_back_state(&mut self) {
        let mut copies = Vec::new();
        for update in self.schedule.updates() {
            let source = self.view(update.value);
            let target = self.state_view(update.slot);
            if !source.coincides(&target) {
                copies.push(WriteBack { source, target });
            }
        }

        // All updates take effect at once. If a next value is a view of state that one of these
        // copies overwrites, as when two variables swap, it is saved in a temporary first.
        let overwritten: HashSet<_> = copies.iter().map(|copy| copy.target.buffer).collect();
        for copy in &mut copies {
            if overwritten.contains(&copy.source.buffer) {
                copy.source = self.copied(&copy.source, &copy.target.order());
            }
        }

        for WriteBack { source, target } in &copies {
            self.copy(source, target);
        }
    }

    /// Packs the temporaries into the arena, and returns its size.
    fn place_temporaries(&mut self) -> usize {
        let mut temporaries = Vec::new();
        let mut lifetimes = Vec::new();
        for buffer in &mut self.buffers {
            if buffer.is_temporary() {
                let bytes = buffer.lifetime.bytes.next_multiple_of(L::ALIGNMENT);
                lifetimes.push(Lifetime { bytes, ..buffer.lifetime });
                temporaries.push(buffer);
            }
        }

        let arena = arena::pack(&lifetimes);
        for (buffer, offset) in temporaries.into_iter().zip(arena.offsets) {
            buffer.storage = Storage::Arena { offset, bytes: buffer.lifetime.bytes };
        }

        let live_bytes = arena::live_bytes(&lifetimes, self.kernels.len());
        for (kernel, bytes) in self.kernels.iter_mut().zip(live_bytes) {
            kernel.info.live_bytes = bytes;
        }
        arena.bytes
    }

    fn add_input(&mut self, value: ValueId, storage: Storage, order: &[usize]) -> Result<()> {
        let ty = self.graph.ty(value);
        let view = self.add_buffer(storage, ty.dtype, &ty.sizes()?, order);
        self.assign(value, view);
        Ok(())
    }

    /// A new buffer, which lives from the next kernel on.
    fn add_buffer(
        &mut self,
        storage: Storage,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> View {
        let view = View::dense(self.buffers.len(), dtype, shape, order);
        let next_kernel = self.kernels.len();
        let lifetime = Lifetime { bytes: view.bytes(), first: next_kernel, last: next_kernel };
        self.buffers.push(Buffer { storage, lifetime, reads_left: 0, is_released: false });
        view
    }

    /// Records where `value` is.
    ///
    /// Its reads are charged to the buffer, not to the value. So a buffer is not overwritten while
    /// any view of it, such as a transpose that the backward pass needs, has a reader left.
    fn assign(&mut self, value: ValueId, view: View) {
        self.buffers[view.buffer].reads_left += self.use_counts[value.index()];
        self.views[value] = Some(view);
    }

    fn view(&self, value: ValueId) -> View {
        self.views[value].clone().expect("nodes are in topological order")
    }

    fn state_view(&self, slot: usize) -> View {
        self.view(self.schedule.state()[slot])
    }

    /// Whether `view` is all of a temporary, each element once.
    ///
    /// Only then may the buffer be taken over. Through a broadcast several results would go to one
    /// address, and a slice would keep all of a larger buffer alive.
    fn covers_a_temporary(&self, view: &View) -> bool {
        let buffer = &self.buffers[view.buffer];
        buffer.is_temporary()
            && buffer.lifetime.bytes == view.bytes()
            && view.is_dense_in(&view.order())
    }
}

//! Gives each value a view of a buffer, and decides which buffers are overwritten in place.

#![expect(missing_docs, reason = "short accessors of an interface between back sinks")]

pub mod arena;
mod group;
pub(crate) mod layout;
mod requests;
mod view;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use whaam_ir::{DType, Graph, Node, Origin, Result, Tensor, ValueId, ensure};

use self::arena::Lifetime;
pub use self::group::{group_name, group_of};
pub use self::requests::DenseOperands;
pub use self::view::{View, channels_last, leading_order, row_major, rows_first};
use crate::{BindOptions, KernelInfo, Layout, Schedule, Sinks};

/// No tensor may be larger, which also keeps all arithmetic on offsets from overflowing.
const LARGEST_TENSOR_BYTES: f64 = (1_u64 << 46) as f64;

/// The part of binding that is a device's own.
pub trait Lowering: Sized {
    type Kernel;
    /// Offsets in the arena are multiples of this.
    const ALIGNMENT: usize = arena::ALIGNMENT;

    fn copy(&mut self, source: &View, target: &View) -> Self::Kernel;

    /// Adds the kernels of the binder's current node, and returns where its outputs are.
    fn lower(b: &mut Binder<'_, Self>) -> Result<Vec<View>>;

    /// What the current node must read in place of its input at `position`, if it cannot read that.
    fn substitute(_b: &mut Binder<'_, Self>, _position: usize) -> Option<View> {
        None
    }
}

pub struct BoundKernel<Kernel> {
    pub info: KernelInfo,
    pub origin: Origin,
    pub kernel: Kernel,
}

/// Where a buffer's memory comes from. The feeds are the first buffers, and the state the next.
#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    Feed,
    State,
    Constant(Tensor),
    Arena {
        offset: usize,
        bytes: usize,
    },
    /// A tensor that goes to the caller, by position.
    Output(usize),
}

/// The result of binding.
pub struct BoundSchedule<Kernel> {
    pub kernels: Vec<BoundKernel<Kernel>>,
    pub buffers: Vec<Storage>,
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
}

/// The walk over a schedule whose dimensions are all known.
pub struct Binder<'s, L: Lowering> {
    pub graph: &'s Graph,
    pub node: &'s Node,
    pub options: BindOptions,
    pub device: L,
    schedule: &'s Schedule,
    views: Vec<Option<View>>,
    use_counts: Vec<usize>,
    buffers: Vec<Buffer>,
    kernels: Vec<BoundKernel<L::Kernel>>,
    /// For each next value of state, where the state lives.
    destinations: HashMap<ValueId, View>,
    sinks: &'s Sinks,
    committed: bool,
    kernels_before_commit: usize,
}

impl<'s, L: Lowering> Binder<'s, L> {
    /// Starts with the feeds and the state in place. The `sinks` are [`Schedule::sinks`].
    pub fn new(
        schedule: &'s Schedule,
        sinks: &'s Sinks,
        layouts: &[Layout],
        device: L,
    ) -> Result<Self> {
        let graph = &schedule.graph;
        let mut b = Self {
            graph,
            node: &sinks.outputs,
            options: schedule.options,
            device,
            schedule,
            views: vec![None; graph.value_count()],
            use_counts: graph.use_counts(),
            buffers: Vec::new(),
            kernels: Vec::new(),
            destinations: HashMap::new(),
            sinks,
            committed: false,
            kernels_before_commit: 0,
        };
        for (position, &input) in graph.inputs.iter().enumerate() {
            let ty = graph.ty(input);
            let (storage, order) = match position.checked_sub(schedule.feed_count) {
                Some(slot) => (Storage::State, layouts[slot].order.clone()),
                None => (Storage::Feed, row_major(ty.rank())),
            };
            let view = b.add_buffer(storage, ty.dtype, &ty.sizes()?, &order);
            b.assign(input, view);
        }
        b.destinations = schedule.updates().map(|(slot, value)| (value, b.state(slot))).collect();
        Ok(b)
    }

    /// Lowers the nodes at these positions.
    pub fn lower_nodes(&mut self, positions: Range<usize>) -> Result<()> {
        for position in positions {
            let node = &self.graph.nodes()[position];
            self.committed = position >= self.schedule.commit;
            self.visit(node, Self::lower).map_err(|error| node.origin.blame(error))?;
            if !self.committed {
                self.kernels_before_commit = self.kernels.len();
            }
        }
        Ok(())
    }

    /// Calls `deliver` for a node whose inputs are the outputs that go to the caller.
    pub fn visit_outputs<R>(&mut self, deliver: impl FnOnce(&mut Self) -> R) -> R {
        self.visit(&self.sinks.outputs, deliver)
    }

    fn state(&self, slot: usize) -> View {
        self.view(self.graph.inputs[self.schedule.feed_count + slot])
    }

    /// Keeps the node's inputs, and all that it allocates, alive for all of its kernels.
    fn visit<R>(&mut self, node: &'s Node, lower: impl FnOnce(&mut Self) -> R) -> R {
        self.node = node;
        let (first_new, first_step) = (self.buffers.len(), self.kernels.len());
        let mut replaced = Vec::new();
        for (position, &value) in node.inputs.iter().enumerate() {
            if let Some(view) = L::substitute(self, position) {
                replaced.push((value, self.views[value.index()].replace(view)));
            }
        }
        let result = lower(self);
        replaced.into_iter().for_each(|(value, view)| self.views[value.index()] = view);
        let touched =
            node.inputs.iter().chain(&node.outputs).flat_map(|value| &self.views[value.index()]);
        let bytes = touched.filter(|view| !view.is_broadcast()).map(|view| view.bytes()).sum();
        self.kernels[first_step..].last_mut().into_iter().for_each(|step| step.info.bytes = bytes);
        let read: Vec<_> = self.inputs().iter().map(|view| view.buffer).collect();
        read.iter().for_each(|&buffer| self.buffers[buffer].reads_left -= 1);
        for buffer in read.into_iter().chain(first_new..self.buffers.len()) {
            let lifetime = &mut self.buffers[buffer].lifetime;
            lifetime.last = lifetime.last.max(self.kernels.len().saturating_sub(1));
        }
        result
    }

    fn lower(&mut self) -> Result<()> {
        for &output in &self.node.outputs {
            let ty = self.graph.ty(output);
            let lens = ty.sizes()?.into_iter().map(|len| len.max(1) as f64);
            let bytes = lens.product::<f64>() * ty.dtype.size() as f64;
            ensure!(bytes <= LARGEST_TENSOR_BYTES, Memory, "{ty} is too large for any memory");
        }
        let results = L::lower(self)?;
        self.node.outputs.iter().zip(results).for_each(|(&output, view)| self.assign(output, view));
        Ok(())
    }

    fn assign(&mut self, value: ValueId, view: View) {
        self.buffers[view.buffer].reads_left += self.use_counts[value.index()];
        self.views[value.index()] = Some(view);
    }

    /// Gets an output into a tensor of the caller's: by computing it there, or else by copying.
    pub fn deliver(&mut self, position: usize) -> View {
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
        view
    }

    /// Copies the next values of state that were not computed in place. One goes through a
    /// temporary only if it is a view of state that one of these copies overwrites.
    fn write_back(&mut self) {
        let mut copies: Vec<_> = self
            .schedule
            .updates()
            .map(|(slot, value)| (self.view(value), self.state(slot)))
            .collect();
        copies.retain(|(source, target)| !source.coincides(target));
        let overwritten: HashSet<_> = copies.iter().map(|(_, target)| target.buffer).collect();
        for (source, target) in
            copies.iter_mut().filter(|(source, _)| overwritten.contains(&source.buffer))
        {
            *source = self.copied(source, &target.order());
        }
        copies.iter().for_each(|(source, target)| self.copy(source, target));
    }

    /// Completes the updates, and gives each buffer in the arena its offset.
    pub fn finish(mut self) -> BoundSchedule<L::Kernel> {
        self.visit(&self.sinks.updates, Self::write_back);
        let total_bytes = self
            .buffers
            .iter()
            .fold(0, |sum: usize, buffer| sum.saturating_add(buffer.lifetime.bytes));
        let mut in_arena: Vec<_> = self
            .buffers
            .iter_mut()
            .filter(|b| matches!(b.storage, Storage::Arena { .. }))
            .collect();
        let padded =
            |own: Lifetime| Lifetime { bytes: own.bytes.next_multiple_of(L::ALIGNMENT), ..own };
        let lifetimes: Vec<_> = in_arena.iter().map(|buffer| padded(buffer.lifetime)).collect();
        let (arena, live) =
            (arena::pack(&lifetimes), arena::live_bytes(&lifetimes, self.kernels.len()));
        self.kernels.iter_mut().zip(live).for_each(|(step, live)| step.info.live_bytes = live);
        for (buffer, offset) in in_arena.iter_mut().zip(arena.offsets) {
            buffer.storage = Storage::Arena { offset, bytes: buffer.lifetime.bytes };
        }
        let buffers = self.buffers.into_iter().map(|buffer| buffer.storage).collect();
        BoundSchedule {
            kernels: self.kernels,
            buffers,
            arena_bytes: arena.bytes,
            kernels_before_commit: self.kernels_before_commit,
            total_bytes,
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
            Lifetime { bytes: view.bytes(), first: self.kernels.len(), last: self.kernels.len() };
        self.buffers.push(Buffer { storage, lifetime, reads_left: 0 });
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

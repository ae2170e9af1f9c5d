//! A program with its state on one device.
//!
//! Work is done as late as it must be, and then kept:
//!
//! | When | What |
//! |---|---|
//! | [`Runtime::new`] | Folds what depends only on frozen weights, chooses layouts, uploads the state |
//! | An entry's first call | Runs the passes and the scheduler |
//! | The first call with new shapes | Binds a plan, and fits it to the memory limit |
//! | Each call | Checks the inputs, finds the plan, and runs it |

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use whaam_compile::{
    Backend, FOLD_FROZEN, Fitting, Layout, MemoryBudget, MemoryStrategy, Passes, PausedRun,
    PlanInfo, ROUND_ACTIVATIONS, Schedule, State, fold_frozen, round_activations, state_layouts,
};
use whaam_ir::{Bindings, Graph, Port, Program, Result, Source, Tensor, TensorView, bail, ensure};

use crate::cache::PlanCache;
use crate::stages::{Device, Report, StagedEntry, needs_stages};
use crate::{Engine, MemoryNeed, feeds};

/// Where data decides sizes, only a run shows what they need. It may pass the limit by this much.
const MEASURING_ALLOWANCE: usize = 256 << 20;

/// An immutable program plus its state. Use it as an [`Engine`].
pub struct Runtime<B: Backend> {
    backend: B,
    program: Program,
    passes: Passes,
    budget: MemoryBudget,
    state: RwLock<Vec<B::Buffer>>,
    state_bytes: usize,
    /// The layout of each slot of state.
    layouts: Vec<Layout>,
    /// Each entry that has been used, or the error that compiling it gave.
    entries: Vec<OnceLock<Result<CompiledEntry<B::Plan>>>>,
    /// The plans of the entries that run whole.
    plans: PlanCache<CachedPlan<B::Plan>>,
    /// Under a memory limit, the most bytes of workspace that any of those has taken.
    largest_workspace: AtomicUsize,
}

/// An entry after its passes.
enum CompiledEntry<Plan> {
    /// The inputs decide all shapes and kernels, so one plan runs all of it.
    Whole(Schedule),
    /// It has control flow, or shapes that depend on values that it computes.
    Staged(StagedEntry<Plan>),
}

struct CachedPlan<Plan> {
    key: PlanKey,
    /// A refusal is kept too, since the search that ends in one is slow.
    fitting: Fitting<Plan>,
}

/// What a call must have in common with the one that a plan was bound for.
struct PlanKey {
    entry: usize,
    shapes: Vec<Vec<usize>>,
    guards: Vec<Guard>,
}

/// A feed whose elements decided a shape, such as the target of a Reshape.
struct Guard {
    position: usize,
    bytes: Vec<u8>,
}

impl PlanKey {
    /// `bindings` must be those that the plan was bound with, since they record what that read.
    fn new(entry: usize, ports: &[&Port], feeds: &[TensorView<'_>], bindings: &Bindings) -> Self {
        let mut guards = Vec::new();
        for (position, port) in ports.iter().enumerate() {
            if bindings.elements_read().iter().any(|(name, _)| *name == port.name) {
                guards.push(Guard { position, bytes: feeds[position].bytes().to_vec() });
            }
        }
        let shapes = feeds.iter().map(|feed| feed.shape().to_vec()).collect();
        Self { entry, shapes, guards }
    }

    fn matches(&self, entry: usize, feeds: &[TensorView<'_>]) -> bool {
        self.entry == entry
            && self.shapes.iter().zip(feeds).all(|(shape, feed)| shape == feed.shape())
            && self.guards.iter().all(|guard| guard.bytes == feeds[guard.position].bytes())
    }
}

/// A run's hold on the state.
enum StateLock<'a, Buffer> {
    Read(RwLockReadGuard<'a, Vec<Buffer>>),
    Write(RwLockWriteGuard<'a, Vec<Buffer>>),
}

impl<Buffer> StateLock<'_, Buffer> {
    fn state(&mut self) -> State<'_, Buffer> {
        match self {
            Self::Read(buffers) => State::Shared(buffers),
            Self::Write(buffers) => State::Exclusive(buffers),
        }
    }
}

impl<B: Backend> Runtime<B> {
    /// Moves the state of `program` to the device. A slot without a first value starts as zeros.
    pub fn new(
        backend: B,
        mut program: Program,
        passes: Passes,
        budget: MemoryBudget,
    ) -> Result<Self> {
        let folds_frozen = passes.enabled(FOLD_FROZEN);
        if folds_frozen {
            let evaluate = |graph, inputs: &[Tensor]| run_once(&backend, &passes, graph, inputs);
            program = fold_frozen(program, &evaluate)?;
        }
        let rounds_activations = passes.enabled(ROUND_ACTIVATIONS);
        if rounds_activations {
            program = round_activations(program, &backend)?;
        }
        let layouts = state_layouts(&program, &backend, &passes);

        let use_counts = program.graph.use_counts();
        let mut state = Vec::new();
        let mut state_bytes = 0;
        for (slot, layout) in program.state.iter_mut().zip(&layouts) {
            let dtype = slot.port.ty.dtype;
            let mut shape = slot.port.ty.sizes()?;
            let mut initial = slot.initial.take();

            // A weight that was folded into others keeps its slot, but gives up its memory.
            let is_unused = slot.is_frozen && use_counts[slot.port.value.index()] == 0;
            if is_unused && (folds_frozen || rounds_activations) {
                shape.fill(0);
                initial = None;
            }

            state_bytes += shape.iter().product::<usize>() * dtype.size();
            state.push(match initial {
                Some(tensor) => backend.upload(tensor, layout)?,
                None => backend.zeros(dtype, &shape, layout)?,
            });
        }

        let entries = program.entries.iter().map(|_| OnceLock::new()).collect();
        Ok(Self {
            backend,
            program,
            passes,
            budget,
            state: RwLock::new(state),
            state_bytes,
            layouts,
            entries,
            plans: PlanCache::default(),
            largest_workspace: AtomicUsize::new(0),
        })
    }

    /// Runs an entry, or only plans it if `report` asks for a dry run.
    fn call(
        &self,
        entry: usize,
        named_feeds: &[(&str, TensorView<'_>)],
        report: Option<Report<'_>>,
    ) -> Result<Vec<Tensor>> {
        let feeds = feeds::arrange(&self.feed_ports(entry), named_feeds)?;
        match self.compiled(entry)? {
            CompiledEntry::Whole(schedule) => self.call_whole(entry, schedule, &feeds, report),
            CompiledEntry::Staged(staged) => {
                self.call_staged(entry, staged, &feeds, self.budget, report)
            }
        }
    }

    fn call_whole(
        &self,
        entry: usize,
        schedule: &Schedule,
        feeds: &[TensorView<'_>],
        report: Option<Report<'_>>,
    ) -> Result<Vec<Tensor>> {
        let cached = self.cached_plan(entry, schedule, feeds)?;
        let plan = match &cached.fitting {
            Fitting::Plan(plan) => plan,
            &Fitting::Refused { smallest_limit } => {
                let limit = self.budget.limit.unwrap_or(usize::MAX);
                return Err(MemoryBudget::refusal(limit, smallest_limit));
            }
        };

        let Some(Report { info, is_dry_run }) = report else {
            return self.backend.run(plan, feeds, self.lock_for(entry).state(), None);
        };

        let mut outputs = Vec::new();
        let mut timings = Vec::new();
        if !is_dry_run {
            let mut lock = self.lock_for(entry);
            outputs = self.backend.run(plan, feeds, lock.state(), Some(&mut timings))?;
        }
        *info = PlanInfo { state_bytes: self.state_bytes, ..self.backend.describe(plan) };
        for (kernel, time) in info.kernels.iter_mut().zip(timings) {
            kernel.add_time(time);
        }
        Ok(outputs)
    }

    fn call_staged(
        &self,
        entry: usize,
        staged: &StagedEntry<B::Plan>,
        feeds: &[TensorView<'_>],
        budget: MemoryBudget,
        report: Option<Report<'_>>,
    ) -> Result<Vec<Tensor>> {
        let symbols = feeds::bind_symbols(&self.feed_ports(entry), feeds)?;
        let is_dry_run = report.as_ref().is_some_and(|report| report.is_dry_run);
        let mut lock =
            if is_dry_run { StateLock::Read(self.read_lock()) } else { self.lock_for(entry) };
        staged.run(self.device(lock.state(), budget), feeds, symbols, report)
    }

    fn device<'a>(&'a self, state: State<'a, B::Buffer>, budget: MemoryBudget) -> Device<'a, B> {
        let Self { backend, layouts, state_bytes, .. } = self;
        Device { backend, layouts, state, state_bytes: *state_bytes, budget }
    }

    /// What a run of stages needs, which is its peak.
    fn need_of_staged(
        &self,
        entry: usize,
        staged: &StagedEntry<B::Plan>,
        feeds: &[TensorView<'_>],
    ) -> Result<MemoryNeed> {
        let symbols = feeds::bind_symbols(&self.feed_ports(entry), feeds)?;
        let device = self.device(State::Shared(&[]), self.budget);
        if let Some(workspace) = staged.peak_from_shapes(device, symbols)? {
            let bytes = self.state_bytes.saturating_add(workspace);
            return Ok(MemoryNeed { bytes, depends_on_data: false });
        }

        let limit = self.budget.limit.map(|limit| {
            // The state is in memory already, even if it alone is over the limit.
            limit.max(self.state_bytes).saturating_add(MEASURING_ALLOWANCE)
        });
        let mut info = PlanInfo::default();
        let report = Report { info: &mut info, is_dry_run: true };
        self.call_staged(
            entry,
            staged,
            feeds,
            MemoryBudget { limit, ..self.budget },
            Some(report),
        )?;
        let bytes = self.state_bytes.saturating_add(info.workspace_bytes);
        Ok(MemoryNeed { bytes, depends_on_data: true })
    }

    /// The entry after its passes, which run on the first call.
    fn compiled(&self, entry: usize) -> Result<&CompiledEntry<B::Plan>> {
        let compiled = self.entries[entry].get_or_init(|| self.compile(entry));
        compiled.as_ref().map_err(Clone::clone)
    }

    fn compile(&self, entry: usize) -> Result<CompiledEntry<B::Plan>> {
        let strategy = self.budget.requested_strategy();
        let source = Schedule::for_entry(&self.program, entry)?;
        let schedule = source.compiled(&self.passes, &self.backend, &strategy)?;
        if needs_stages(&schedule.graph) {
            Ok(CompiledEntry::Staged(StagedEntry::new(schedule, &self.passes, &self.backend)?))
        } else {
            Ok(CompiledEntry::Whole(schedule))
        }
    }

    fn cached_plan(
        &self,
        entry: usize,
        schedule: &Schedule,
        feeds: &[TensorView<'_>],
    ) -> Result<Arc<CachedPlan<B::Plan>>> {
        self.plans.get_or_insert_with(
            |cached| cached.key.matches(entry, feeds),
            || self.bind(entry, schedule, feeds),
        )
    }

    /// Makes the plan of an entry for the shapes of `feeds`.
    fn bind(
        &self,
        entry: usize,
        schedule: &Schedule,
        feeds: &[TensorView<'_>],
    ) -> Result<CachedPlan<B::Plan>> {
        let ports = self.feed_ports(entry);
        let mut bindings = feeds::bind_symbols(&ports, feeds)?;
        let plan = self.backend.bind(schedule.bound(&mut bindings)?, &self.layouts)?;

        let fitting = if self.budget.allows(self.state_bytes, || self.backend.describe(&plan)) {
            Fitting::Plan(plan)
        } else {
            // The passes that split a batch need its size. So here the sizes come before the passes,
            // which run again for each strategy.
            let source = Schedule::for_entry(&self.program, entry)?.bound(&mut bindings)?;
            let build = |strategy: &MemoryStrategy| {
                let schedule = source.compiled(&self.passes, &self.backend, strategy)?;
                self.backend.bind(schedule, &self.layouts)
            };
            self.budget.cheapest_fit(&self.backend, self.state_bytes, &source, &build)?
        };
        if self.budget.limit.is_some()
            && let Fitting::Plan(plan) = &fitting
        {
            let bytes = self.backend.describe(plan).workspace_bytes;
            self.largest_workspace.fetch_max(bytes, Ordering::Relaxed);
        }
        Ok(CachedPlan { key: PlanKey::new(entry, &ports, feeds, &bindings), fitting })
    }

    /// Whether the memory limit has room for so many runs at once. Plans hand their workspaces on to
    /// each other, so any run may be holding the largest.
    fn has_room_for(&self, runs: usize) -> bool {
        let workspaces = self.largest_workspace.load(Ordering::Relaxed).saturating_mul(runs);
        self.budget.limit.is_none_or(|limit| self.state_bytes.saturating_add(workspaces) <= limit)
    }

    fn feed_ports(&self, entry: usize) -> Vec<&Port> {
        self.program.entries[entry].feeds.iter().map(|&feed| &self.program.feeds[feed]).collect()
    }

    /// Locks the state as a run of `entry` needs it.
    fn lock_for(&self, entry: usize) -> StateLock<'_, B::Buffer> {
        if self.program.entries[entry].updates.is_empty() {
            StateLock::Read(self.read_lock())
        } else {
            StateLock::Write(self.write_lock())
        }
    }

    fn read_lock(&self) -> RwLockReadGuard<'_, Vec<B::Buffer>> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_lock(&self) -> RwLockWriteGuard<'_, Vec<B::Buffer>> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Compiles and runs a graph that has no state and whose sizes are all known.
fn run_once(
    backend: &impl Backend,
    passes: &Passes,
    graph: Graph,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let source = Schedule::new(graph, inputs.len(), Vec::new());
    let schedule = source.compiled(passes, backend, &MemoryStrategy::default())?;
    let feeds: Vec<_> = inputs.iter().map(Tensor::view).collect();
    let device = Device {
        backend,
        layouts: &[],
        state: State::Shared(&[]),
        state_bytes: 0,
        budget: MemoryBudget::default(),
    };
    StagedEntry::new(schedule, passes, backend)?.run(device, &feeds, Bindings::default(), None)
}

impl<B: Backend> Engine for Runtime<B> {
    fn program(&self) -> &Program {
        &self.program
    }

    fn run(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        profile: Option<&mut PlanInfo>,
    ) -> Result<Vec<Tensor>> {
        let Some(info) = profile else { return self.call(entry, feeds, None) };
        *info = PlanInfo { state_bytes: self.state_bytes, ..PlanInfo::default() };
        self.call(entry, feeds, Some(Report { info, is_dry_run: false }))
    }

    fn run_until(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        stop: &Arc<Source>,
        overlapping_runs: usize,
    ) -> Result<Option<PausedRun>> {
        let Some(backend) = self.backend.pausing() else { return Ok(None) };
        if self.budget.recompute || !self.has_room_for(overlapping_runs) {
            return Ok(None);
        }
        let CompiledEntry::Whole(schedule) = self.compiled(entry)? else { return Ok(None) };
        let feeds = feeds::arrange(&self.feed_ports(entry), feeds)?;
        match &self.cached_plan(entry, schedule, &feeds)?.fitting {
            // The plan may be new, and larger than all before it.
            Fitting::Plan(plan) if self.has_room_for(overlapping_runs) => {
                backend.run_until(plan, &feeds, &self.read_lock(), stop)
            }
            _ => Ok(None),
        }
    }

    fn resume(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        run: PausedRun,
    ) -> Result<Vec<Tensor>> {
        let feeds = feeds::arrange(&self.feed_ports(entry), feeds)?;
        if let Some(backend) = self.backend.pausing()
            && let CompiledEntry::Whole(schedule) = self.compiled(entry)?
            && let Fitting::Plan(plan) = &self.cached_plan(entry, schedule, &feeds)?.fitting
        {
            return backend.resume(plan, &feeds, self.lock_for(entry).state(), run);
        }
        bail!(Internal, "this run cannot have been paused")
    }

    fn plan(&self, entry: usize, feeds: &[(&str, TensorView<'_>)]) -> Result<PlanInfo> {
        let mut info = PlanInfo { state_bytes: self.state_bytes, ..PlanInfo::default() };
        self.call(entry, feeds, Some(Report { info: &mut info, is_dry_run: true }))?;
        Ok(info)
    }

    fn memory_limit(&self) -> Option<usize> {
        self.budget.limit
    }

    fn raise_need(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        need: &mut MemoryNeed,
    ) -> Result<()> {
        let feeds = feeds::arrange(&self.feed_ports(entry), feeds)?;
        match self.compiled(entry)? {
            CompiledEntry::Whole(schedule) => {
                let cached = self.cached_plan(entry, schedule, &feeds)?;
                if let Fitting::Refused { smallest_limit } = cached.fitting {
                    need.bytes = need.bytes.max(smallest_limit);
                }
            }
            CompiledEntry::Staged(staged) => {
                let found = self.need_of_staged(entry, staged, &feeds)?;
                need.bytes = need.bytes.max(found.bytes);
                need.depends_on_data |= found.depends_on_data;
            }
        }
        Ok(())
    }

    fn prepare(&self, entry: usize) -> Result<()> {
        self.compiled(entry)?;
        Ok(())
    }

    fn read_state(&self, slot: usize) -> Result<Tensor> {
        self.backend.download(&self.read_lock()[slot], &self.layouts[slot])
    }

    fn write_state(&self, values: Vec<(usize, Tensor)>) -> Result<()> {
        // All that can fail comes before the first slot changes.
        let mut slots = Vec::new();
        let mut buffers = Vec::new();
        for (slot, tensor) in values {
            let Port { name, ty, .. } = &self.program.state[slot].port;
            ensure!(tensor.ty() == *ty, Input, "'{name}': expected {ty}, found {}", tensor.ty());
            slots.push(slot);
            buffers.push(self.backend.upload(tensor, &self.layouts[slot])?);
        }

        let mut state = self.write_lock();
        for (slot, buffer) in slots.into_iter().zip(buffers) {
            state[slot] = buffer;
        }
        Ok(())
    }
}

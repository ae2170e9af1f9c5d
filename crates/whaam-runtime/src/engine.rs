//! A compiled program with its state on a device.

use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use whaam_ir::{Graph, Port, Program, Result, Tensor, TensorView, ensure};

use crate::cache::Plans;
use crate::feeds;
use crate::stages::{Cutter, Device, Report, Routine, needs_stages};
use whaam_compile::{
    Backend, FOLD_FROZEN, Layout, MemoryBudget, MemoryStrategy, PREPACK_WEIGHTS, Passes, PlanInfo,
    Schedule, State, fold_frozen, state_layouts,
};

/// A [`Runtime`] on any device.
pub trait Engine: Send + Sync {
    /// The program, without the first values of its state.
    fn program(&self) -> &Program;

    /// Runs an entry, and describes that in `profile` with each kernel's time. Calls that update the
    /// state take turns; others run side by side.
    fn run(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        profile: Option<&mut PlanInfo>,
    ) -> Result<Vec<Tensor>>;

    /// Describes what [`run`](Self::run) would do. Where that depends on data, it runs all but updates.
    fn plan(&self, entry: usize, feeds: &[(&str, TensorView<'_>)]) -> Result<PlanInfo>;

    /// Runs an entry's passes now, and not when it is first used.
    fn prepare(&self, entry: usize) -> Result<()>;

    /// The value of a slot of state.
    fn read_state(&self, slot: usize) -> Result<Tensor>;

    /// Overwrites slots of state: all of them, or after a failure none.
    fn write_state(&self, values: Vec<(usize, Tensor)>) -> Result<()>;
}

/// A plan, and what must hold for it to be used.
struct CachedPlan<Plan> {
    entry: usize,
    shapes: Vec<Vec<usize>>,
    /// The inputs whose values decided a shape, by position.
    guards: Vec<(usize, Vec<u8>)>,
    plan: Plan,
}

type Runner<'r, Buffer> = dyn FnMut(State<'_, Buffer>) -> Result<Vec<Tensor>> + 'r;

/// An entry after its passes.
enum Compiled<Plan> {
    Whole(Schedule),
    Staged(Routine<Plan>),
}

impl<Plan> CachedPlan<Plan> {
    fn fits(&self, entry: usize, feeds: &[TensorView<'_>]) -> bool {
        self.entry == entry
            && self.shapes.iter().zip(feeds).all(|(shape, feed)| shape == feed.shape())
            && self.guards.iter().all(|(position, bytes)| bytes == feeds[*position].bytes())
    }
}

/// Runs `graph`, whose sizes are all known, once.
fn evaluate(
    backend: &impl Backend,
    passes: &Passes,
    graph: Graph,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let schedule = Schedule::new(graph, inputs.len(), Vec::new()).compiled(
        passes,
        backend,
        &MemoryStrategy::default(),
    )?;
    let feeds: Vec<_> = inputs.iter().map(Tensor::view).collect();
    let device = Device {
        backend,
        layouts: &[],
        state: State::Shared(&[]),
        state_bytes: 0,
        budget: MemoryBudget::default(),
    };
    Cutter { passes, kernels: backend }.entry(schedule)?.run(
        device,
        &feeds,
        Default::default(),
        None,
    )
}

/// An immutable program plus its state. Each entry is compiled when it is first used.
pub struct Runtime<B: Backend> {
    backend: B,
    program: Program,
    passes: Passes,
    budget: MemoryBudget,
    state_bytes: usize,
    layouts: Vec<Layout>,
    entries: Vec<OnceLock<Result<Compiled<B::Plan>>>>,
    plans: Plans<CachedPlan<B::Plan>>,
    state: RwLock<Vec<B::Buffer>>,
}

impl<B: Backend> Runtime<B> {
    /// Moves the state of `program` to the device.
    pub fn new(
        backend: B,
        mut program: Program,
        passes: Passes,
        budget: MemoryBudget,
    ) -> Result<Self> {
        if passes.enabled(FOLD_FROZEN) {
            program =
                fold_frozen(program, |graph, inputs| evaluate(&backend, &passes, graph, inputs))?;
        }
        let layouts = state_layouts(&program, &backend, passes.enabled(PREPACK_WEIGHTS));
        let (reads, mut state, mut state_bytes) = (program.graph.use_counts(), Vec::new(), 0);
        for (slot, layout) in program.state.iter_mut().zip(&layouts) {
            let (dtype, mut shape) = (slot.port.ty.dtype, slot.port.ty.sizes()?);
            // What was folded into something else is let go.
            let is_spent = slot.is_frozen
                && passes.enabled(FOLD_FROZEN)
                && reads[slot.port.value.index()] == 0;
            shape.iter_mut().filter(|_| is_spent).for_each(|len| *len = 0);
            state_bytes += shape.iter().product::<usize>() * dtype.size();
            state.push(match slot.initial.take().filter(|_| !is_spent) {
                Some(tensor) => backend.upload(tensor, layout)?,
                None => backend.zeros(dtype, &shape, layout)?,
            });
        }
        let state = RwLock::new(state);
        let entries = program.entries.iter().map(|_| OnceLock::new()).collect();
        Ok(Self {
            backend,
            program,
            passes,
            budget,
            state_bytes,
            layouts,
            entries,
            plans: Plans::default(),
            state,
        })
    }

    fn state(&self) -> RwLockReadGuard<'_, Vec<B::Buffer>> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn state_mut(&self) -> RwLockWriteGuard<'_, Vec<B::Buffer>> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn ports(&self, entry: usize) -> Vec<&Port> {
        self.program.entries[entry].feeds.iter().map(|&feed| &self.program.feeds[feed]).collect()
    }

    fn compiled(&self, entry: usize) -> Result<&Compiled<B::Plan>> {
        let compile = || {
            let schedule = Schedule::for_entry(&self.program, entry)?.compiled(
                &self.passes,
                &self.backend,
                &self.budget.least_savings(),
            )?;
            match needs_stages(&schedule.graph) {
                true => Cutter { passes: &self.passes, kernels: &self.backend }
                    .entry(schedule)
                    .map(Compiled::Staged),
                false => Ok(Compiled::Whole(schedule)),
            }
        };
        self.entries[entry].get_or_init(compile).as_ref().map_err(Clone::clone)
    }

    fn cached_plan(
        &self,
        entry: usize,
        schedule: &Schedule,
        feeds: &[TensorView<'_>],
    ) -> Result<Arc<CachedPlan<B::Plan>>> {
        self.plans.get_or_insert_with(
            |cached| cached.fits(entry, feeds),
            || self.bind(entry, schedule, feeds),
        )
    }

    fn call(
        &self,
        entry: usize,
        given: &[(&str, TensorView<'_>)],
        mut report: Option<Report<'_>>,
    ) -> Result<Vec<Tensor>> {
        let feeds = feeds::arrange(&self.ports(entry), given)?;
        let (compiled, is_dry) =
            (self.compiled(entry)?, report.as_ref().is_some_and(|report| report.is_dry));
        let with_state = |run: &mut Runner<'_, B::Buffer>| match is_dry
            || self.program.entries[entry].updates.is_empty()
        {
            true => run(State::Shared(&self.state())),
            false => run(State::Exclusive(&mut self.state_mut())),
        };
        let schedule = match compiled {
            Compiled::Whole(schedule) => schedule,
            Compiled::Staged(routine) => {
                let Self { ref backend, ref layouts, state_bytes, budget, .. } = *self;
                return with_state(&mut |state| {
                    let report = report.as_mut().map(|report| Report { info: report.info, is_dry });
                    routine.run(
                        Device { backend, layouts, state, state_bytes, budget },
                        &feeds,
                        feeds::bind(&self.ports(entry), &feeds)?,
                        report,
                    )
                });
            }
        };
        let (cached, mut timings) = (self.cached_plan(entry, schedule, &feeds)?, Vec::new());
        let outputs = match is_dry {
            true => Vec::new(),
            false => with_state(&mut |state| {
                self.backend.run(
                    &cached.plan,
                    &feeds,
                    state,
                    report.is_some().then_some(&mut timings),
                )
            })?,
        };
        if let Some(Report { info, .. }) = report {
            *info =
                PlanInfo { state_bytes: info.state_bytes, ..self.backend.describe(&cached.plan) };
            info.kernels
                .iter_mut()
                .zip(timings)
                .for_each(|(kernel, time)| kernel.time = Some(time));
        }
        Ok(outputs)
    }

    fn bind(
        &self,
        entry: usize,
        schedule: &Schedule,
        feeds: &[TensorView<'_>],
    ) -> Result<CachedPlan<B::Plan>> {
        let ports = &self.ports(entry);
        let mut bindings = feeds::bind(ports, feeds)?;
        let mut plan = self.backend.bind(schedule.bound(&mut bindings)?, &self.layouts)?;
        if !self.budget.allows(self.state_bytes, || self.backend.describe(&plan)) {
            let source = Schedule::for_entry(&self.program, entry)?.bound(&mut bindings)?;
            plan = self.budget.cheapest_fit(self.state_bytes, &source, |savings| {
                let plan = self
                    .backend
                    .bind(source.compiled(&self.passes, &self.backend, savings)?, &self.layouts)?;
                Ok((self.backend.describe(&plan), plan))
            })?;
        }
        let was_read =
            |port: &Port| bindings.elements_read().iter().any(|read| read.0 == port.name);
        let guards = (0..feeds.len()).filter(|&position| was_read(ports[position]));
        Ok(CachedPlan {
            entry,
            shapes: feeds.iter().map(|feed| feed.shape().to_vec()).collect(),
            guards: guards.map(|position| (position, feeds[position].bytes().to_vec())).collect(),
            plan,
        })
    }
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
        let report = profile.map(|info| {
            *info = PlanInfo { state_bytes: self.state_bytes, ..PlanInfo::default() };
            Report { info, is_dry: false }
        });
        self.call(entry, feeds, report)
    }

    fn plan(&self, entry: usize, feeds: &[(&str, TensorView<'_>)]) -> Result<PlanInfo> {
        let mut info = PlanInfo { state_bytes: self.state_bytes, ..PlanInfo::default() };
        self.call(entry, feeds, Some(Report { info: &mut info, is_dry: true })).map(|_| info)
    }

    fn prepare(&self, entry: usize) -> Result<()> {
        self.compiled(entry).map(drop)
    }

    fn read_state(&self, slot: usize) -> Result<Tensor> {
        self.backend.download(&self.state()[slot], &self.layouts[slot])
    }

    fn write_state(&self, values: Vec<(usize, Tensor)>) -> Result<()> {
        let mut uploaded = Vec::new();
        for (slot, tensor) in values {
            let Port { name, ty, .. } = &self.program.state[slot].port;
            ensure!(tensor.ty() == *ty, Input, "'{name}': expected {ty}, found {}", tensor.ty());
            uploaded.push((slot, self.backend.upload(tensor, &self.layouts[slot])?));
        }
        let mut state = self.state_mut();
        uploaded.into_iter().for_each(|(slot, buffer)| state[slot] = buffer);
        Ok(())
    }
}

//! A compiled program with its state on a device.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use whaam_ir::{Graph, Port, Program, Result, Tensor, TensorView, ensure};

use crate::passes::{FOLD_FROZEN, PREPACK_WEIGHTS};
use crate::{
    Backend, Budget, Layout, Passes, PlanInfo, Savings, Schedule, State, feeds, frozen, layout,
};

/// How many sets of input shapes keep their plans.
const CACHED_PLANS: usize = 64;

/// A [`Runtime`] on any device.
pub trait Engine: Send + Sync {
    /// The program, without the first values of its state.
    fn program(&self) -> &Program;

    /// Runs an entry. Calls that update the state take turns; others run side by side.
    fn run(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>>;

    /// Describes what [`run`](Self::run) would do.
    fn plan(&self, entry: usize, feeds: &[(&str, TensorView<'_>)]) -> Result<PlanInfo>;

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
    plan: Arc<Plan>,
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
        &Savings::default(),
    )?;
    let feeds: Vec<_> = inputs.iter().map(Tensor::view).collect();
    backend.run(&backend.bind(schedule, &[])?, &feeds, State::Shared(&[]), None)
}

/// An immutable program plus its state. Each entry is compiled when it is first used.
pub struct Runtime<B: Backend> {
    backend: B,
    program: Program,
    passes: Passes,
    budget: Budget,
    state_bytes: usize,
    layouts: Vec<Layout>,
    schedules: Vec<OnceLock<Result<Schedule>>>,
    /// The most recently used is last.
    plans: Mutex<Vec<CachedPlan<B::Plan>>>,
    state: RwLock<Vec<B::Buffer>>,
}

impl<B: Backend> Runtime<B> {
    /// Moves the state of `program` to the device.
    pub fn new(backend: B, mut program: Program, passes: Passes, budget: Budget) -> Result<Self> {
        if passes.enabled(FOLD_FROZEN) {
            program = frozen::fold_frozen(program, |graph, inputs| {
                evaluate(&backend, &passes, graph, inputs)
            })?;
        }
        let layouts = layout::state_layouts(&program, &backend, passes.enabled(PREPACK_WEIGHTS));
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
        let schedules = program.entries.iter().map(|_| OnceLock::new()).collect();
        Ok(Self {
            backend,
            program,
            passes,
            budget,
            state_bytes,
            layouts,
            schedules,
            plans: Mutex::default(),
            state,
        })
    }

    fn state(&self) -> RwLockReadGuard<'_, Vec<B::Buffer>> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn state_mut(&self) -> RwLockWriteGuard<'_, Vec<B::Buffer>> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn prepare<'a>(
        &self,
        entry: usize,
        given: &[(&str, TensorView<'a>)],
    ) -> Result<(Arc<B::Plan>, Vec<TensorView<'a>>)> {
        let ports = self.program.entries[entry].feeds.iter().map(|&feed| &self.program.feeds[feed]);
        let ports: Vec<_> = ports.collect();
        let feeds = feeds::arrange(&ports, given)?;
        let lock = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let mut plans = lock();
        let cached = match plans.iter().rposition(|cached| cached.fits(entry, &feeds)) {
            Some(position) => plans.remove(position),
            None => {
                // Runs with other shapes go on meanwhile.
                drop(plans);
                let bound = self.bind(entry, &ports, &feeds)?;
                plans = lock();
                plans.retain(|cached| !cached.fits(entry, &feeds));
                bound
            }
        };
        if plans.len() == CACHED_PLANS {
            plans.remove(0);
        }
        let plan = Arc::clone(&cached.plan);
        plans.push(cached);
        Ok((plan, feeds))
    }

    fn bind(
        &self,
        entry: usize,
        ports: &[&Port],
        feeds: &[TensorView<'_>],
    ) -> Result<CachedPlan<B::Plan>> {
        let compile = || {
            Schedule::of(&self.program, entry).compiled(
                &self.passes,
                &self.backend,
                &self.budget.least_savings(),
            )
        };
        let schedule = self.schedules[entry].get_or_init(compile).as_ref().map_err(Clone::clone)?;
        let mut bindings = feeds::bind(ports, feeds)?;
        let mut plan = self.backend.bind(schedule.bound(&mut bindings)?, &self.layouts)?;
        if !self.budget.allows(self.state_bytes, || self.backend.describe(&plan)) {
            let source = Schedule::of(&self.program, entry).bound(&mut bindings)?;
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
            plan: Arc::new(plan),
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
        timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        let (plan, feeds) = self.prepare(entry, feeds)?;
        match self.program.entries[entry].updates.is_empty() {
            true => self.backend.run(&plan, &feeds, State::Shared(&self.state()), timings),
            false => {
                self.backend.run(&plan, &feeds, State::Exclusive(&mut self.state_mut()), timings)
            }
        }
    }

    fn plan(&self, entry: usize, feeds: &[(&str, TensorView<'_>)]) -> Result<PlanInfo> {
        Ok(PlanInfo {
            state_bytes: self.state_bytes,
            ..self.backend.describe(&self.prepare(entry, feeds)?.0)
        })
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

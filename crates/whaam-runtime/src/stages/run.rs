//! Runs a routine: segments on the device, and what lies between them on the host.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use whaam_ir::{
    Bindings, Dim, Node, Object, Op, Result, Tensor, TensorType, TensorView, ValueId, ensure, error,
};

use super::{Bound, Routine, Segment, Stage, Work};
use crate::interrupt::{InterruptPoint, InterruptPoller};
use whaam_compile::{Backend, KernelInfo, Layout, MemoryBudget, PlanInfo, State};

/// A value between stages.
#[derive(Clone)]
enum Held<'a> {
    Owned(Tensor),
    Feed(&'a TensorView<'a>),
    State(usize),
}

/// What a run says about itself.
pub(crate) struct Report<'a> {
    /// Gets each kernel once, however often it ran, with the sum of its times.
    pub info: &'a mut PlanInfo,
    /// Whether to leave out the times, and the stage that writes to state.
    pub is_dry: bool,
}

/// Where a routine runs.
pub(crate) struct Device<'a, B: Backend> {
    pub backend: &'a B,
    pub layouts: &'a [Layout],
    pub state: State<'a, B::Buffer>,
    pub state_bytes: usize,
    pub budget: MemoryBudget,
}

struct Run<'a, B: Backend> {
    device: Device<'a, B>,
    symbols: Bindings,
    watch: InterruptPoller,
    report: Option<Report<'a>>,
    /// For each stage that has run, by its address, where its kernels are in the report.
    reported: HashMap<usize, std::ops::Range<usize>>,
    /// The size of the values between stages.
    held_bytes: usize,
}

/// The layers that a loop has given so far.
#[derive(Clone, Default)]
struct Stack {
    bytes: Vec<u8>,
    objects: Vec<Object>,
}

impl Stack {
    fn push(&mut self, layer: &Tensor) -> Result<()> {
        let reserved = self
            .bytes
            .try_reserve(layer.bytes().len())
            .and(self.objects.try_reserve(layer.objects().len()));
        reserved
            .map_err(|_| error!(Memory, "there is no memory left for the results of a loop"))?;
        self.bytes.extend_from_slice(layer.bytes());
        self.objects.extend_from_slice(layer.objects());
        Ok(())
    }

    fn finish(self, ty: &TensorType) -> Result<Tensor> {
        match ty.dtype.is_object() {
            true => Tensor::from_objects(ty.dtype, &ty.sizes()?, self.objects.into()),
            false => Tensor::from_bytes(ty.dtype, &ty.sizes()?, &self.bytes),
        }
    }
}

impl<Plan> Routine<Plan> {
    /// Runs an entry, whose inputs' `symbols` are bound.
    pub fn run<'a, B: Backend<Plan = Plan>>(
        &self,
        device: Device<'a, B>,
        feeds: &'a [TensorView<'a>],
        symbols: Bindings,
        report: Option<Report<'a>>,
    ) -> Result<Vec<Tensor>> {
        let mut run = Run {
            device,
            symbols,
            watch: InterruptPoller::start(),
            report,
            reported: HashMap::new(),
            held_bytes: 0,
        };
        run.routine(
            self,
            feeds.iter().map(Held::Feed).chain((0..self.slots.len()).map(Held::State)).collect(),
        )
    }
}

fn owned_bytes(value: Option<&Held<'_>>) -> usize {
    if let Some(Held::Owned(tensor)) = value { tensor.bytes().len() } else { 0 }
}

impl<'a, B: Backend> Run<'a, B> {
    fn buffers(&self) -> &[B::Buffer] {
        match &self.device.state {
            State::Shared(buffers) => buffers,
            State::Exclusive(buffers) => buffers,
        }
    }

    fn tensor(&self, value: &Held<'_>) -> Result<Tensor> {
        match *value {
            Held::Owned(ref tensor) => Ok(tensor.clone()),
            Held::Feed(feed) => feed.to_tensor(),
            Held::State(slot) => {
                self.device.backend.download(&self.buffers()[slot], &self.device.layouts[slot])
            }
        }
    }

    /// Fresh bindings, which remember nothing of an earlier iteration.
    fn bindings(&self, symbols: &[Dim]) -> Bindings {
        let mut bindings = Bindings::default();
        symbols
            .iter()
            .filter_map(|&symbol| Some((symbol, self.symbols.get(symbol)?)))
            .for_each(|(symbol, value)| bindings.bind(symbol, value));
        bindings
    }

    fn routine(
        &mut self,
        routine: &Routine<B::Plan>,
        arguments: Vec<Held<'a>>,
    ) -> Result<Vec<Tensor>> {
        let (mut values, outer_bytes) = (vec![None; routine.graph.value_count()], self.held_bytes);
        for (input, argument) in routine.graph.inputs.iter().zip(arguments) {
            let must_leave_device =
                matches!(argument, Held::State(_)) && !routine.slots.contains_key(input);
            values[input.index()] = Some(if must_leave_device {
                Held::Owned(self.tensor(&argument)?)
            } else {
                argument
            });
        }
        routine
            .constants
            .iter()
            .for_each(|(value, tensor)| values[value.index()] = Some(Held::Owned(tensor.clone())));
        let read = |values: &[Option<Held<'a>>], id: &ValueId| {
            values[id.index()]
                .clone()
                .ok_or_else(|| error!(Internal, "%{} has no value", id.index()))
        };
        let mut counted = vec![0; values.len()];
        for stage in &routine.stages {
            let inputs = stage
                .inputs
                .iter()
                .map(|input| read(&values, input))
                .collect::<Result<Vec<_>>>()?;
            let outputs = match &stage.work {
                Work::Segment(segment) if self.is_dry() && !segment.schedule.updated.is_empty() => {
                    return self.segment(stage, segment, &inputs);
                }
                Work::Segment(segment) => self.segment(stage, segment, &inputs)?,
                Work::Cut(index, regions) => {
                    self.cut(routine, stage, (&routine.graph.nodes()[*index], regions), inputs)?
                }
            };
            for (output, tensor) in stage.outputs.iter().zip(outputs) {
                values[output.index()] = Some(Held::Owned(tensor));
                counted[output.index()] = owned_bytes(values[output.index()].as_ref());
                self.held_bytes += counted[output.index()];
            }
            for value in &stage.spent {
                (values[value.index()], self.held_bytes) =
                    (None, self.held_bytes - counted[value.index()]);
            }
        }
        self.held_bytes = outer_bytes;
        routine.results.iter().map(|result| self.tensor(&read(&values, result)?)).collect()
    }

    fn is_dry(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.is_dry)
    }

    fn record(
        &mut self,
        stage: &Stage<B::Plan>,
        kernels: impl FnOnce() -> Vec<KernelInfo>,
        timings: &[Duration],
    ) {
        let Some(Report { info, is_dry }) = &mut self.report else { return };
        let own = self.reported.entry(std::ptr::from_ref(stage).addr()).or_insert_with(|| {
            let first = info.kernels.len();
            info.kernels.extend(kernels());
            first..info.kernels.len()
        });
        for (kernel, &time) in
            info.kernels[own.clone()].iter_mut().zip(timings).filter(|_| !*is_dry)
        {
            *kernel.time.get_or_insert_default() += time;
        }
    }

    fn segment(
        &mut self,
        stage: &Stage<B::Plan>,
        segment: &Segment<B::Plan>,
        inputs: &[Held<'a>],
    ) -> Result<Vec<Tensor>> {
        let (Device { backend, layouts, state_bytes, budget, .. }, schedule) =
            (&self.device, &segment.schedule);
        let (backend, values): (&B, Vec<_>) = (
            backend,
            stage.symbols.iter().filter_map(|&symbol| self.symbols.get(symbol)).collect(),
        );
        let bound = segment.plans.get_or_insert_with(
            |bound| bound.values == values,
            || {
                let schedule = schedule.bound(&mut self.bindings(&stage.symbols))?;
                let shapes = schedule.graph.inputs[..schedule.feed_count]
                    .iter()
                    .map(|&input| schedule.graph.ty(input).sizes())
                    .collect::<Result<_>>()?;
                let layouts: Vec<_> =
                    segment.slots.iter().map(|&slot| layouts[slot].clone()).collect();
                Ok(Bound {
                    values: values.clone(),
                    shapes,
                    plan: backend.bind(schedule, &layouts)?,
                })
            },
        )?;
        let mut feeds = Vec::new();
        for (input, shape) in inputs.iter().zip(&bound.shapes) {
            let feed = match input {
                Held::Owned(tensor) => tensor.view(),
                Held::Feed(feed) => TensorView::clone(feed),
                Held::State(_) => return Err(error!(Internal, "state was taken for a feed")),
            };
            ensure!(
                feed.shape() == shape,
                Input,
                "a branch or a loop should give shape {shape:?}, but gave {}",
                feed.ty()
            );
            feeds.push(feed);
        }
        if budget.limit.is_some() || self.report.is_some() {
            let workspace =
                backend.describe(&bound.plan).workspace_bytes.saturating_add(self.held_bytes);
            budget.admit(state_bytes.saturating_add(workspace))?;
            self.report.iter_mut().for_each(|report| {
                report.info.workspace_bytes = report.info.workspace_bytes.max(workspace)
            });
        }
        let (mut timings, is_timed) = (Vec::new(), self.report.is_some());
        let outputs = match (schedule.updated.is_empty(), self.is_dry(), &mut self.device.state) {
            (false, false, State::Exclusive(state)) => backend.run(
                &bound.plan,
                &feeds,
                State::Exclusive(state),
                is_timed.then_some(&mut timings),
            )?,
            (false, ..) => Vec::new(),
            (true, ..) => {
                let state: Vec<_> =
                    segment.slots.iter().map(|&slot| self.buffers()[slot].clone()).collect();
                backend.run(
                    &bound.plan,
                    &feeds,
                    State::Shared(&state),
                    is_timed.then_some(&mut timings),
                )?
            }
        };
        self.record(stage, || backend.describe(&bound.plan).kernels, &timings);
        Ok(outputs)
    }

    fn cut(
        &mut self,
        routine: &Routine<B::Plan>,
        stage: &Stage<B::Plan>,
        (node, regions): (&Node, &[Routine<B::Plan>]),
        mut inputs: Vec<Held<'a>>,
    ) -> Result<Vec<Tensor>> {
        match node.op {
            Op::If => {
                let holds = self.tensor(&inputs.remove(0))?.bytes()[0] != 0;
                self.routine(&regions[usize::from(!holds)], inputs)
            }
            Op::Loop { carried, .. } | Op::While { carried, .. } => {
                let (mut results, stacks) = self.repeat(stage, node, &regions[0], inputs)?;
                let mut bindings = self.bindings(&stage.symbols);
                for (stack, &output) in stacks.into_iter().zip(&node.outputs[carried..]) {
                    let ty = routine.graph.ty(output);
                    let shape = ty
                        .shape
                        .iter()
                        .map(|&dim| bindings.eval(dim))
                        .collect::<Result<Vec<_>>>()?;
                    results.push(
                        stack
                            .finish(&ty.with_shape(shape))
                            .map_err(|error| node.origin.blame(error))?,
                    );
                }
                Ok(results)
            }
            _ => {
                let start = Instant::now();
                let outputs = self
                    .on_host(stage, node, &inputs)
                    .map_err(|error| node.origin.blame(error.blaming_inputs()))?;
                self.record(
                    stage,
                    || vec![KernelInfo::new(format!("host:{}", node.op.name()), node)],
                    &[start.elapsed()],
                );
                Ok(outputs)
            }
        }
    }

    fn on_host(
        &mut self,
        stage: &Stage<B::Plan>,
        node: &Node,
        inputs: &[Held<'a>],
    ) -> Result<Vec<Tensor>> {
        let inputs = inputs.iter().map(|input| self.tensor(input)).collect::<Result<Vec<_>>>()?;
        if let Op::Measure(symbols) = &node.op {
            for (&symbol, &value) in symbols.iter().zip(inputs[0].as_slice::<i64>()?) {
                ensure!(symbol.admits(value), Input, "{value} cannot be the length of an axis");
                self.symbols.bind(symbol, value);
            }
            return Ok(inputs);
        }
        let (mut op, mut bindings) = (node.op.clone(), self.bindings(&stage.symbols));
        for dim in op.dims_mut() {
            *dim = bindings.eval(*dim)?;
        }
        whaam_reference::evaluate(&op, &[], &inputs)
    }

    /// Returns the last carried values, and what was stacked.
    fn repeat(
        &mut self,
        stage: &Stage<B::Plan>,
        node: &Node,
        body: &Routine<B::Plan>,
        mut state: Vec<Held<'a>>,
    ) -> Result<(Vec<Tensor>, Vec<Stack>)> {
        let (limit, carried) = match node.op {
            Op::Loop { count, carried } => {
                (Some(self.bindings(&stage.symbols).eval(count)?.bound()?), carried)
            }
            Op::While { carried, .. } => (None, carried),
            _ => return Err(error!(Internal, "{} is no loop", node.op.name())),
        };
        let (captures, outer_bytes) = (state.split_off(carried), self.held_bytes);
        let (mut stacks, mut iteration) = (vec![Stack::default(); node.outputs.len() - carried], 0);
        while limit.map_or_else(
            || self.tensor(&state[0]).map(|go| go.bytes()[0] != 0),
            |limit| Ok(iteration < limit),
        )? {
            self.watch.check(InterruptPoint::Loop).map_err(|error| node.origin.blame(error))?;
            let counter = Held::Owned(Tensor::new(&[iteration], &[])?);
            let mut results = self.routine(
                body,
                [counter].into_iter().chain(state).chain(captures.iter().cloned()).collect(),
            )?;
            for (stack, layer) in stacks.iter_mut().zip(results.split_off(carried)) {
                stack.push(&layer)?;
                self.held_bytes += layer.bytes().len();
            }
            (state, iteration) = (results.into_iter().map(Held::Owned).collect(), iteration + 1);
        }
        self.held_bytes = outer_bytes;
        node.op.measures().iter().for_each(|&count| self.symbols.bind(count, iteration));
        Ok((state.iter().map(|value| self.tensor(value)).collect::<Result<_>>()?, stacks))
    }
}

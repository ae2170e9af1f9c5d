//! Training, one step at a time.

pub(crate) mod checkpoint;
pub(crate) mod distributed;
pub(crate) mod fit;
pub(crate) mod labels;
pub(crate) mod loss;
pub(crate) mod metrics;
pub(crate) mod optim;
pub(crate) mod position;
pub(crate) mod selection;
pub(crate) mod setup;
pub(crate) mod training_model;
pub(crate) mod weights;

use std::collections::HashMap;
use std::fmt;

use whaam_compile::PlanInfo;
use whaam_edit::Adapter;
use whaam_ir::{Port, ensure};
use whaam_onnx::Parameter;
use whaam_runtime::Engine;
use whaam_train::{EntryPoint, HYPERPARAMETERS, LossKind};

use crate::session::default_inputs::Filler;
use crate::tensor::{InnerFeed, Optionals, named};
use crate::trainer::distributed::Ranks;
use crate::trainer::labels::LabelInput;
use crate::trainer::metrics::Tally;
use crate::trainer::position::Clock;
use crate::{DType, Feed, Metrics, Model, Plan, Result, Tensors};

/// A model compiled for training, with its current weights and its optimiser's state.
///
/// A batch holds the model's inputs and the loss's labels. A decoder's cache and positions may be
/// left out. A step that fails changes nothing.
pub struct Trainer {
    pub(crate) engine: Box<dyn Engine>,
    /// The ranks that train together.
    pub(crate) ranks: Ranks,
    /// The repaired model without the weights that change, which live in the engine.
    pub(crate) model: Model,
    /// Part of what tells the user's model from others.
    pub(crate) op_counts: String,
    pub(crate) kind: LossKind,
    /// The optimiser of each group, and last that of all other weights.
    pub(crate) groups: Vec<whaam_train::Optimizer>,
    /// What the loss needs, beside its labels.
    pub(crate) inputs: Vec<Port>,
    pub(crate) labels: Option<LabelInput>,
    pub(crate) optionals: Optionals,
    pub(crate) filler: Filler,
    /// The inputs that were compiled in.
    pub(crate) baked: Vec<(String, whaam_ir::Tensor)>,
    pub(crate) outputs: Vec<String>,
    /// The parameters that change, each with its slot of state.
    pub(crate) weights: Vec<(Parameter, usize)>,
    /// The slots that a gradient reaches.
    pub(crate) trained: Vec<usize>,
    pub(crate) adapters: Vec<Adapter>,
    /// For the slots of adapters, the position among all their factors.
    pub(crate) factors: HashMap<usize, usize>,
    /// How many steps make one update.
    pub(crate) accumulate: usize,
    pub(crate) clock: Clock,
    /// The values of `weights` at the best epoch of a run with patience.
    pub(crate) best: Vec<whaam_ir::Tensor>,
    /// Whether a checkpoint was loaded since the last step.
    pub(crate) resumes: bool,
    pub(crate) repairs: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

impl Trainer {
    /// Updates the weights once, or accumulates towards that, and returns the loss from before.
    pub fn step(&mut self, batch: &Feed<'_>) -> Result<Metrics> {
        self.step_within(batch, None)
    }

    /// Like [`step`](Self::step), in a run that has a first update and a number of them.
    #[doc(hidden)]
    pub fn step_within(&mut self, batch: &Feed<'_>, run: Option<(u64, u64)>) -> Result<Metrics> {
        let tally = self.advance(batch, run, false)?;
        self.clock.position = None;
        Ok(tally.metrics(&LossKind::Sum))
    }

    /// The next update, and how many of them `steps` more steps make.
    #[doc(hidden)]
    pub fn run_of(&self, steps: usize) -> (u64, u64) {
        (
            self.clock.updates,
            steps.saturating_add(self.clock.accumulated).div_ceil(self.accumulate) as u64,
        )
    }

    /// The loss and the other metrics, without an update, dropout or the statistics of the batch.
    pub fn evaluate(&self, batch: &Feed<'_>) -> Result<Metrics> {
        let mut tally = Tally::default();
        self.tally(batch, &mut tally).map(|()| tally.metrics(&self.kind))
    }

    /// The model's outputs with the current weights. Labels are allowed and ignored.
    pub fn run(&self, inputs: &Feed<'_>) -> Result<Tensors> {
        let outputs = self.call(EntryPoint::Run, inputs, 1.0, None)?;
        // A half-precision model is computed in f32.
        let narrowed = |(name, output): (&String, whaam_ir::Tensor)| match self
            .model
            .document
            .declared(name)
            .and_then(|own| own.dtype)
        {
            Some(dtype @ (DType::F16 | DType::BF16)) => output.view().cast(dtype),
            _ => Ok(output),
        };
        Ok(named(
            &self.outputs,
            self.outputs.iter().zip(outputs).map(narrowed).collect::<Result<_>>()?,
        ))
    }

    /// The gradient of the loss for each parameter that affects it, without an update.
    pub fn gradients(&self, batch: &Feed<'_>) -> Result<Tensors> {
        let gradients = self.call(EntryPoint::Gradients, batch, 1.0, None)?;
        Ok(named(
            self.trained.iter().map(|&slot| &self.engine.program().state[slot].port.name),
            gradients,
        ))
    }

    /// Describes what [`step`](Self::step) would do, without running it.
    pub fn plan(&self, batch: &Feed<'_>) -> Result<Plan> {
        self.with_feed(EntryPoint::Step, batch, 1.0, |feed| {
            self.engine.plan(EntryPoint::Step as usize, feed)
        })
        .map(Plan::new)
    }

    /// Takes a step, and describes it with each kernel's time.
    #[doc(hidden)]
    pub fn profile(&mut self, batch: &Feed<'_>) -> Result<Plan> {
        let mut info = PlanInfo::default();
        self.call(EntryPoint::Step, batch, 1.0, Some(&mut info))?;
        Ok(Plan::new(info))
    }

    /// This process's position among those that train together, from 0.
    pub fn rank(&self) -> usize {
        self.ranks.rank()
    }

    /// The learning rate, before any schedule scales it.
    pub fn lr(&self) -> f64 {
        self.clock.lr
    }

    /// Sets the learning rate of the steps that follow. The groups' rates keep their ratio to it.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        self.groups[0].clone().set("lr", lr).map(|()| self.clock.lr = lr)
    }

    /// A line for each repair that was made to the model.
    pub fn repairs(&self) -> &[String] {
        &self.repairs
    }

    /// Takes what the user should know since the last call: parameters that no gradient reaches, and
    /// texts that were truncated.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    pub(crate) fn tally(&self, batch: &Feed<'_>, tally: &mut Tally) -> Result<()> {
        self.call(EntryPoint::Evaluate, batch, 1.0, None)
            .map(|outputs| tally.add(&outputs, &self.kind))
    }

    /// One step. The last of a run updates with whatever has accumulated.
    pub(crate) fn advance(
        &mut self,
        batch: &Feed<'_>,
        run: Option<(u64, u64)>,
        is_last: bool,
    ) -> Result<Tally> {
        let updates = is_last || self.clock.accumulated + 1 >= self.accumulate;
        let factor = self
            .clock
            .schedule
            .map_or(Ok(1.0), |schedule| schedule.factor(self.clock.updates, run.map(Into::into)))?;
        let outputs = self.call(
            if updates { EntryPoint::Step } else { EntryPoint::Accumulate },
            batch,
            factor,
            None,
        )?;
        self.clock.accumulated = if updates { 0 } else { self.clock.accumulated + 1 };
        (self.clock.updates, self.resumes) = (self.clock.updates + u64::from(updates), false);
        let mut tally = Tally::default();
        tally.add(&outputs, &self.kind);
        Ok(tally)
    }

    fn call(
        &self,
        entry: EntryPoint,
        batch: &Feed<'_>,
        lr_factor: f64,
        profile: Option<&mut PlanInfo>,
    ) -> Result<Vec<whaam_ir::Tensor>> {
        self.with_feed(entry, batch, lr_factor, |feed| {
            self.engine.run(entry as usize, feed, profile)
        })
    }

    fn hyperparameters(&self, lr_factor: f64) -> Result<whaam_ir::Tensor> {
        let first = self.groups[self.groups.len() - 1].get("lr");
        let rate = |own: f64| match own {
            _ if own == first => self.clock.lr,
            _ if first == 0.0 => own,
            _ => own * (self.clock.lr / first),
        };
        let values: Vec<_> = self
            .groups
            .iter()
            .flat_map(|group| group.hyperparameters(rate(group.get("lr")) * lr_factor))
            .collect();
        whaam_ir::Tensor::from_floats(DType::F32, &[values.len()], values)
    }

    /// Completes `batch` for `entry`: labels get the loss's type, and a step its hyperparameters.
    fn with_feed<R>(
        &self,
        entry: EntryPoint,
        batch: &Feed<'_>,
        lr_factor: f64,
        consume: impl FnOnce(&InnerFeed<'_>) -> Result<R>,
    ) -> Result<R> {
        let (program, optionals) = (self.engine.program(), self.optionals.wrap(batch)?);
        let mut feed = Optionals::merge(batch, &optionals);
        for (name, value) in &self.baked {
            let given = feed.iter().position(|input| input.0 == name).map(|at| feed.remove(at).1);
            ensure!(
                given.is_none_or(|given| given.bytes() == value.bytes()),
                Input,
                "input '{name}' is fixed in this trainer, and cannot take another value"
            );
        }
        let is_wanted = |name: &str| {
            program.entries[entry as usize].feeds.iter().any(|&at| program.feeds[at].name == name)
        };
        if entry == EntryPoint::Run {
            feed.retain(|input| {
                is_wanted(input.0) || program.feeds.iter().all(|port| port.name != input.0)
            });
        }
        let mut added = self.filler.missing(&feed, is_wanted)?;
        if let Some(labels) = &self.labels
            && let Some(at) = feed.iter().position(|input| input.0 == labels.port.name)
        {
            added.push((&labels.port.name, labels.conform(&feed.remove(at).1)?));
        }
        if entry == EntryPoint::Step {
            added.push((HYPERPARAMETERS, self.hyperparameters(lr_factor)?));
        }
        let mut feed: Vec<_> = feed;
        feed.extend(added.iter().map(|(name, value)| (*name, value.view())));
        consume(&feed)
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("loss", &self.kind)
            .field("optimizer", &self.groups)
            .finish_non_exhaustive()
    }
}

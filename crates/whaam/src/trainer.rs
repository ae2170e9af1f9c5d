//! Training, one step at a time.

use std::fmt;
use std::path::Path;

use whaam_compile::{Engine, PlanInfo};
use whaam_ir::{Port, Program, ensure, error};
use whaam_onnx::Foresight;
use whaam_train::{EntryPoint, HYPERPARAMETERS, LossKind, Updating, training_step};

use crate::tensor::{InnerFeed, Optionals, named};
use crate::{DType, Feed, Loss, Model, Optimizer, Options, Plan, Result, Tensor, Tensors, labels};

/// A model compiled for training, with its current weights and its optimiser's state.
///
/// A batch holds the model's inputs and the loss's labels. A step that fails changes nothing.
pub struct Trainer {
    pub(crate) engine: Box<dyn Engine>,
    /// The model without the weights that train, which live in the engine.
    pub(crate) model: Model,
    pub(crate) loss: whaam_train::Loss,
    optimizer: whaam_train::Optimizer,
    optionals: Optionals,
    outputs: Vec<String>,
    /// The slots of state of the trainable parameters, and of those that a gradient reaches.
    trainable: Vec<usize>,
    trained: Vec<usize>,
    /// How many values a label can take, if the loss is one for classes.
    pub(crate) class_count: Option<usize>,
    pub(crate) shuffler: fastrand::Rng,
    /// How many steps make one update, and how many have been taken since the last.
    accumulate: usize,
    accumulated: usize,
}

/// How well a model did on some examples.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The mean loss.
    pub loss: f64,
    /// The share of right predictions, when a classifier is evaluated.
    pub accuracy: Option<f64>,
}

/// What [`Metrics`] are computed from, in a form that adds up over batches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    loss_sum: f64,
    loss_count: f64,
    right: f64,
    predictions: f64,
}

impl Tally {
    fn of(outputs: &[whaam_ir::Tensor]) -> Self {
        let number =
            |position: usize| outputs.get(position).map_or(0.0, |tensor| tensor.floats()[0]);
        Self {
            loss_sum: number(0) * number(1),
            loss_count: number(1),
            right: number(2),
            predictions: number(3),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.loss_sum += other.loss_sum;
        self.loss_count += other.loss_count;
        self.right += other.right;
        self.predictions += other.predictions;
    }

    pub fn metrics(self) -> Metrics {
        let loss =
            if self.loss_count > 0.0 { self.loss_sum / self.loss_count } else { self.loss_sum };
        Metrics { loss, accuracy: (self.predictions > 0.0).then(|| self.right / self.predictions) }
    }
}

/// The parameters that training gives new values, each with its slot. Both are in the same order.
fn changing<'m>(model: &'m Model, program: &Program) -> Vec<(&'m whaam_onnx::Parameter, usize)> {
    let mut slots = program.state.iter().enumerate();
    let parameters = model.table.parameters.iter().filter(|parameter| parameter.changes());
    parameters
        .filter_map(|parameter| {
            Some((parameter, slots.find(|slot| slot.1.port.name == parameter.name)?.0))
        })
        .collect()
}

impl Trainer {
    /// Compiles `model` with the default options.
    pub fn new(
        model: &Model,
        loss: impl Into<Loss>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Self> {
        Self::with_options(model, loss, optimizer, &Options::new())
    }

    /// Compiles `model`.
    pub fn with_options(
        model: &Model,
        loss: impl Into<Loss>,
        optimizer: impl Into<Optimizer>,
        options: &Options,
    ) -> Result<Self> {
        let trainer = Self::for_evaluation(model, loss.into(), optimizer.into(), options)?;
        let output = &trainer.loss.output;
        ensure!(
            !trainer.trained.is_empty(),
            Options,
            "there is nothing to train: no trainable parameter affects '{output}'"
        );
        Ok(trainer)
    }

    /// Like [`with_options`](Self::with_options), but the model may have nothing to train.
    #[doc(hidden)]
    pub fn for_evaluation(
        model: &Model,
        Loss(loss): Loss,
        Optimizer(optimizer): Optimizer,
        options: &Options,
    ) -> Result<Self> {
        let (outputs, mut skeleton) = (options.output_names(model), model.clone());
        let (mut trainable, mut trained, mut class_count) = (Vec::new(), Vec::new(), None);
        let accumulate = options.accumulate.unwrap_or(1);
        ensure!(accumulate > 0, Options, "accumulate must be at least 1");
        let updating =
            Updating { optimizer, accumulates: accumulate > 1, clip_norm: options.clip_norm };
        let needed = [&outputs[..], std::slice::from_ref(&loss.output)].concat();
        let program = options.import(model, &needed, Foresight::Typical)?.program;
        let engine = options.engine(program, |program: Program| {
            for (parameter, slot) in changing(model, &program) {
                trainable.extend(parameter.trainable.then_some(slot));
                skeleton.document.release(parameter);
            }
            let step = training_step(program, &trainable, &loss, &updating)?;
            (trained, class_count) = (step.trained, step.class_count);
            Ok(step.program)
        })?;
        let shuffler = fastrand::Rng::with_seed(options.seed);
        Ok(Self {
            engine,
            model: skeleton,
            loss,
            optimizer,
            optionals: Optionals::of(model),
            outputs,
            trainable,
            trained,
            class_count,
            shuffler,
            accumulate,
            accumulated: 0,
        })
    }

    /// Updates the weights once, or accumulates towards that, and returns the loss from before.
    pub fn step(&mut self, batch: &Feed<'_>) -> Result<Metrics> {
        Ok(self.advance(batch, 1.0, false)?.metrics())
    }

    /// The loss, and for classes the accuracy, without an update.
    pub fn evaluate(&self, batch: &Feed<'_>) -> Result<Metrics> {
        Ok(self.tally(batch)?.metrics())
    }

    /// The model's outputs with the current weights. Labels are allowed and ignored.
    pub fn run(&self, inputs: &Feed<'_>) -> Result<Tensors> {
        let optionals = self.optionals.wrap(inputs)?;
        let mut feed = Optionals::merge(inputs, &optionals);
        feed.retain(|(name, _)| self.labels_port().is_none_or(|labels| labels.name != *name));
        Ok(named(&self.outputs, self.engine.run(EntryPoint::Run as usize, &feed, None)?))
    }

    /// The gradient of the loss for each parameter that affects it, without an update.
    pub fn gradients(&self, batch: &Feed<'_>) -> Result<Tensors> {
        let gradients = self.call(EntryPoint::Gradients, batch, 1.0, None)?;
        Ok(named(self.trained.iter().map(|&slot| self.slot_name(slot)), gradients))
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

    /// The learning rate.
    pub fn lr(&self) -> f64 {
        *{ self.optimizer }.lr_mut()
    }

    /// Sets the learning rate of the steps that follow.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        let mut optimizer = self.optimizer;
        *optimizer.lr_mut() = lr;
        optimizer.validate().map(|()| self.optimizer = optimizer)
    }

    /// The current value of each trainable parameter.
    pub fn weights(&self) -> Result<Tensors> {
        let read = |&slot: &usize| {
            Ok((self.slot_name(slot).clone(), Tensor(self.engine.read_state(slot)?)))
        };
        self.trainable.iter().map(read).collect()
    }

    /// Overwrites the named parameters, and leaves the optimiser's state as it is.
    pub fn set_weights(&mut self, weights: &Feed<'_>) -> Result<()> {
        let values = weights.iter().map(|(name, value)| {
            let slot = self.trainable.iter().find(|&&slot| self.slot_name(slot) == name);
            Ok((
                *slot.ok_or_else(|| error!(Input, "there is no trainable parameter '{name}'"))?,
                value.0.to_tensor()?,
            ))
        });
        self.engine.write_state(values.collect::<Result<_>>()?)
    }

    /// The user's own graph with the current weights. Fails if training has made one NaN.
    pub fn to_model(&self) -> Result<Model> {
        let mut model = self.model.clone();
        for (parameter, slot) in changing(&self.model, self.engine.program()) {
            let weight = self.engine.read_state(slot)?;
            let has_nan = match weight.as_slice::<f32>() {
                Ok(values) => values.iter().any(|value| value.is_nan()),
                Err(_) => weight.floats().into_iter().any(f64::is_nan),
            };
            ensure!(
                !has_nan || parameter.is_variable,
                Diverged,
                "the weight '{}' has turned NaN. Try a lower learning rate",
                parameter.name
            );
            model.document.write(parameter, &weight)?;
        }
        Ok(model)
    }

    /// Saves [`to_model`](Self::to_model) atomically.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        self.to_model()?.save(path)
    }

    fn slot_name(&self, slot: usize) -> &String {
        &self.engine.program().state[slot].port.name
    }

    /// The model's own inputs.
    pub(crate) fn input_ports(&self) -> &[Port] {
        let program = self.engine.program();
        &program.feeds[..program.entries[EntryPoint::Run as usize].feeds.len()]
    }

    pub(crate) fn labels_port(&self) -> Option<&Port> {
        let has_labels = !matches!(self.loss.kind, LossKind::Sum);
        has_labels.then(|| &self.engine.program().feeds[self.input_ports().len()])
    }

    pub(crate) fn tally(&self, batch: &Feed<'_>) -> Result<Tally> {
        Ok(Tally::of(&self.call(EntryPoint::Evaluate, batch, 1.0, None)?))
    }

    /// One step, whose rate is scaled by `lr_factor`. The last of a run updates with whatever has
    /// accumulated.
    pub(crate) fn advance(
        &mut self,
        batch: &Feed<'_>,
        lr_factor: f64,
        is_last: bool,
    ) -> Result<Tally> {
        let updates = is_last || self.accumulated + 1 == self.accumulate;
        let outputs = self.call(
            if updates { EntryPoint::Step } else { EntryPoint::Accumulate },
            batch,
            lr_factor,
            None,
        )?;
        self.accumulated = if updates { 0 } else { self.accumulated + 1 };
        Ok(Tally::of(&outputs))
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

    /// Completes `batch` for `entry`: labels get the loss's type, and a step its hyperparameters.
    fn with_feed<R>(
        &self,
        entry: EntryPoint,
        batch: &Feed<'_>,
        lr_factor: f64,
        consume: impl FnOnce(&InnerFeed<'_>) -> Result<R>,
    ) -> Result<R> {
        let optionals = self.optionals.wrap(batch)?;
        let mut feed = Optionals::merge(batch, &optionals);
        let given = self
            .labels_port()
            .and_then(|port| Some((port, feed.iter().position(|input| input.0 == port.name)?)));
        let labels = given
            .map(|(port, at)| labels::conform(&feed[at].1, port).map(|labels| (at, labels)))
            .transpose()?;
        let mut optimizer = self.optimizer;
        *optimizer.lr_mut() *= lr_factor;
        let values = optimizer.hyperparameters();
        let hyperparameters = whaam_ir::Tensor::from_floats(DType::F32, &[values.len()], values)?;
        if let Some((position, labels)) = &labels {
            feed[*position].1 = labels.view();
        }
        if matches!(entry, EntryPoint::Step) {
            feed.push((HYPERPARAMETERS, hyperparameters.view()));
        }
        consume(&feed)
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("loss", &self.loss)
            .field("optimizer", &self.optimizer)
            .finish_non_exhaustive()
    }
}

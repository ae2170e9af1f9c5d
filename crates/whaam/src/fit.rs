//! Training over whole data sets.

use std::ops::ControlFlow;

use whaam_ir::{Tensor, ensure};

use crate::examples::{Examples, select_rows};
use crate::trainer::Tally;
use crate::{Data, Feed, Metrics, Result, TensorView, Trainer};

/// The options of [`Trainer::fit`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Fit {
    epochs: usize,
    batch_size: usize,
    shuffle: bool,
    validation: Option<Data>,
    decays: bool,
}

/// The result of one pass over the data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// Its number, from 1.
    pub epoch: usize,
    /// The mean loss of its steps.
    pub loss: f64,
    /// How the weights at its end do on the validation data.
    pub validation: Option<Metrics>,
}

/// Where a run stands after a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The current epoch, from 1.
    pub epoch: usize,
    /// The number of steps taken.
    pub step: usize,
    /// The number of steps of the whole run.
    pub total_steps: usize,
    /// The loss of this step.
    pub loss: f64,
}

impl Default for Fit {
    fn default() -> Self {
        Self { epochs: 3, batch_size: 32, shuffle: true, validation: None, decays: false }
    }
}

impl Fit {
    /// Three epochs of shuffled batches of 32.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of passes over the data.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs, ..self }
    }

    /// The number of examples in a step. An epoch's last batch may be smaller.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Whether each epoch visits the examples in a new order.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Data to evaluate on after each epoch.
    pub fn validation(self, data: Data) -> Self {
        Self { validation: Some(data), ..self }
    }

    /// Makes the rate rise over the first twentieth of the run, and then fall linearly.
    #[doc(hidden)]
    pub fn warm_up_and_decay(self) -> Self {
        Self { decays: true, ..self }
    }
}

/// Examples that are ready to be cut into batches.
struct Batches {
    arrays: Vec<(String, Tensor)>,
    order: Vec<usize>,
    size: usize,
}

impl Batches {
    fn new(trainer: &Trainer, examples: &Examples, size: usize) -> Result<Self> {
        let (count, mut arrays) = (examples.count()?, examples.inputs.clone());
        ensure!(size > 0, Options, "the batch size must be at least 1");
        if let Some((port, fixed)) = trainer
            .input_ports()
            .iter()
            .find_map(|port| Some((port, port.ty.shape.first()?.size()?)))
        {
            let (name, place) = (&port.name, &examples.place);
            ensure!(
                size == fixed,
                Options,
                "input '{name}' takes only batches of {fixed}, not {size}"
            );
            ensure!(
                count % size == 0,
                Data,
                "{place}: {count} examples do not make whole batches of {fixed}, which input '{name}' needs"
            );
        }
        if let Some(port) = trainer.labels_port() {
            let labels = examples.numeric_labels(
                port.ty.dtype,
                trainer.model.classes().as_deref(),
                trainer.class_count,
            )?;
            arrays.push((port.name.clone(), labels));
        }
        Ok(Self { arrays, order: (0..count).collect(), size })
    }

    fn count(&self) -> usize {
        self.order.len().div_ceil(self.size)
    }

    fn with_batch(
        &self,
        batch: usize,
        consume: impl FnOnce(&Feed<'_>) -> Result<Tally>,
    ) -> Result<Tally> {
        let positions = self.order.chunks(self.size).nth(batch).unwrap_or_default();
        let rows = self
            .arrays
            .iter()
            .map(|(_, array)| select_rows(array, positions))
            .collect::<Result<Vec<_>>>()?;
        let feed: Vec<_> = self
            .arrays
            .iter()
            .zip(&rows)
            .map(|((name, _), rows)| (name.as_str(), TensorView(rows.view())))
            .collect();
        consume(&feed)
    }

    fn evaluate(&self, trainer: &Trainer) -> Result<Metrics> {
        let mut total = Tally::default();
        for batch in 0..self.count() {
            total.add(self.with_batch(batch, |feed| trainer.tally(feed))?);
        }
        Ok(total.metrics())
    }
}

/// A run of [`Trainer::fit`] that its owner advances a step at a time.
pub struct Fitting {
    options: Fit,
    training: Batches,
    validation: Option<Batches>,
    steps_taken: usize,
    /// The steps of the current epoch, unless it has been added to the history.
    open_epoch: Option<Tally>,
    /// The epochs that have ended.
    pub history: Vec<Epoch>,
}

impl Fitting {
    /// Reads and checks all data.
    pub fn new(trainer: &mut Trainer, data: &Data, options: &Fit) -> Result<Self> {
        let (examples, before) = (trainer.load(data)?, trainer.model.clone());
        examples.describe_in(&mut trainer.model);
        let batches = Batches::new(trainer, &examples, options.batch_size).and_then(|training| {
            let validation = options
                .validation
                .as_ref()
                .map(|data| Batches::new(trainer, &*trainer.load(data)?, options.batch_size));
            Ok((training, validation.transpose()?))
        });
        let (training, validation) = batches.inspect_err(|_| trainer.model = before)?;
        Ok(Self {
            options: options.clone(),
            training,
            validation,
            steps_taken: 0,
            open_epoch: None,
            history: Vec::new(),
        })
    }

    /// The number of steps of the whole run.
    pub fn total_steps(&self) -> usize {
        self.training.count().saturating_mul(self.options.epochs)
    }

    fn lr_factor(&self) -> f64 {
        let (step, total) = (self.steps_taken as f64, self.total_steps() as f64);
        let warm_up = (total / 20.0).ceil();
        if self.options.decays {
            ((step + 1.0) / warm_up).min((total - step) / (total - warm_up + 1.0))
        } else {
            1.0
        }
    }

    /// Takes the next step, unless the run is over.
    pub fn advance(&mut self, trainer: &mut Trainer) -> Result<Option<Progress>> {
        if self.steps_taken == self.total_steps() {
            return Ok(None);
        }
        let (epoch, batch) = (self.history.len() + 1, self.steps_taken % self.training.count());
        if batch == 0 && self.options.shuffle {
            trainer.shuffler.shuffle(&mut self.training.order);
        }
        let step = self.steps_taken + 1;
        let tally = self.training.with_batch(batch, |feed| {
            trainer.advance(feed, self.lr_factor(), step == self.total_steps())
        });
        let tally = tally.map_err(|error| error.within(format_args!("step {step}")))?;
        self.open_epoch.get_or_insert_default().add(tally);
        self.steps_taken = step;
        if batch + 1 == self.training.count() {
            self.end_epoch(trainer)?;
        }
        Ok(Some(Progress {
            epoch,
            step,
            total_steps: self.total_steps(),
            loss: tally.metrics().loss,
        }))
    }

    /// Adds the current epoch to the history, if it has taken a step.
    pub fn end_epoch(&mut self, trainer: &Trainer) -> Result<()> {
        if let Some(tally) = self.open_epoch.take() {
            let validation =
                self.validation.as_ref().map(|batches| batches.evaluate(trainer)).transpose()?;
            self.history.push(Epoch {
                epoch: self.history.len() + 1,
                loss: tally.metrics().loss,
                validation,
            });
        }
        Ok(())
    }
}

impl Trainer {
    /// Trains on `data`, and returns the history. Class names and columns go into the export.
    pub fn fit(&mut self, data: &Data, options: &Fit) -> Result<Vec<Epoch>> {
        self.fit_with(data, options, |_| ControlFlow::Continue(()))
    }

    /// Like [`fit`](Self::fit), and calls `callback` after each step, which may stop the run.
    pub fn fit_with(
        &mut self,
        data: &Data,
        options: &Fit,
        mut callback: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Vec<Epoch>> {
        let mut fitting = Fitting::new(self, data, options)?;
        while fitting.advance(self)?.is_some_and(|progress| callback(&progress).is_continue()) {}
        fitting.end_epoch(self)?;
        Ok(fitting.history)
    }

    /// Evaluates on a whole data set.
    #[doc(hidden)]
    pub fn evaluate_data(&self, data: &Data, batch_size: usize) -> Result<Metrics> {
        Batches::new(self, &*self.load(data)?, batch_size)?.evaluate(self)
    }

    fn load(&self, data: &Data) -> Result<std::sync::Arc<Examples>> {
        data.load(
            &self.model,
            self.input_ports(),
            self.labels_port().map(|port| port.name.as_str()),
        )
    }
}

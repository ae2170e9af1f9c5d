//! Training over whole data sets.

pub(crate) mod batches;
pub(crate) mod run;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::trainer::fit::batches::Batches;
use crate::trainer::fit::run::Fitting;
use crate::{Data, Metrics, Result, Trainer};

/// The options of [`Trainer::fit`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Fit {
    pub(crate) epochs: usize,
    pub(crate) batch_size: usize,
    pub(crate) shuffle: bool,
    pub(crate) validation: Option<Data>,
    pub(crate) patience: Option<usize>,
    pub(crate) checkpoint: Option<(PathBuf, usize)>,
    /// What else a checkpoint's run must share with this one, if another run's is an error.
    pub(crate) insists_on: Option<BTreeMap<String, String>>,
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
        Self {
            epochs: 3,
            batch_size: 32,
            shuffle: true,
            validation: None,
            patience: None,
            checkpoint: None,
            insists_on: None,
        }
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

    /// The number of examples in a step. One batch of each epoch may be smaller.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Whether each epoch visits the examples in a new order, with texts grouped by length.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Data to evaluate on after each epoch.
    pub fn validation(self, data: Data) -> Self {
        Self { validation: Some(data), ..self }
    }

    /// Stops after this many epochs without a lower validation loss, and ends with the best weights.
    pub fn patience(self, epochs: usize) -> Self {
        Self { patience: Some(epochs), ..self }
    }

    /// Saves a checkpoint to `path` after each `every` steps, and at the end.
    pub fn checkpoint(self, path: impl AsRef<Path>, every: usize) -> Self {
        Self { checkpoint: Some((path.as_ref().into(), every)), ..self }
    }

    #[doc(hidden)]
    pub fn insisting_on(self, settings: BTreeMap<String, String>) -> Self {
        Self { insists_on: Some(settings), ..self }
    }
}

impl Trainer {
    /// Trains on `data`, and returns the history. Class names, columns and preprocessing go into
    /// the export.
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
        fitting.finish(self)
    }

    /// Evaluates on a whole data set.
    #[doc(hidden)]
    pub fn evaluate_data(&self, data: &Data, batch_size: usize) -> Result<Metrics> {
        Ok(Batches::new(self, self.examples(data)?, batch_size)?.evaluate(self)?.0)
    }
}

//! `whaam.Trainer`.

use std::path::PathBuf;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use pyo3::prelude::*;
use whaam::{Fit, Metrics};

use crate::config;
use crate::error::compute;
use crate::model::Model;
use crate::session::Plan;
use crate::tensor::{Input, Outputs, feed, outputs};

/// Python threads that update it take turns. The lock is only ever taken without the GIL.
#[pyclass(frozen, module = "whaam._native")]
pub(crate) struct Trainer(RwLock<whaam::Trainer>);

/// The loss and the accuracy.
type Scores = (f64, Option<f64>);

fn scores(metrics: Metrics) -> Scores {
    (metrics.loss, metrics.accuracy)
}

impl Trainer {
    fn read(&self) -> RwLockReadGuard<'_, whaam::Trainer> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, whaam::Trainer> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        py: Python<'_>,
        model: &Model,
        loss: &Bound<'_, PyAny>,
        optimizer: &Bound<'_, PyAny>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (loss, optimizer, options) =
            (config::loss(loss)?, config::optimizer(optimizer)?, config::options(options)?);
        compute(py, || {
            Ok(Self(whaam::Trainer::with_options(&model.0, loss, optimizer, &options)?.into()))
        })
    }

    fn step(&self, py: Python<'_>, batch: Vec<Input>) -> PyResult<Scores> {
        compute(py, || self.write().step(&feed(&batch)?).map(scores))
    }

    fn evaluate(&self, py: Python<'_>, batch: Vec<Input>) -> PyResult<Scores> {
        compute(py, || self.read().evaluate(&feed(&batch)?).map(scores))
    }

    fn evaluate_data(
        &self,
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        batch_size: usize,
    ) -> PyResult<Scores> {
        let data = config::data(data)?;
        compute(py, || self.read().evaluate_data(&data, batch_size).map(scores))
    }

    fn run(&self, py: Python<'_>, inputs: Vec<Input>) -> PyResult<Outputs> {
        compute(py, || self.read().run(&feed(&inputs)?).map(outputs))
    }

    fn gradients(&self, py: Python<'_>, batch: Vec<Input>) -> PyResult<Outputs> {
        compute(py, || self.read().gradients(&feed(&batch)?).map(outputs))
    }

    fn plan(&self, py: Python<'_>, batch: Vec<Input>) -> PyResult<Plan> {
        compute(py, || self.read().plan(&feed(&batch)?).map(Plan::from))
    }

    fn profile(&self, py: Python<'_>, batch: Vec<Input>) -> PyResult<Plan> {
        compute(py, || self.write().profile(&feed(&batch)?).map(Plan::from))
    }

    fn lr(&self, py: Python<'_>) -> f64 {
        py.detach(|| self.read().lr())
    }

    fn set_lr(&self, py: Python<'_>, lr: f64) -> PyResult<()> {
        compute(py, || self.write().set_lr(lr))
    }

    fn weights(&self, py: Python<'_>) -> PyResult<Outputs> {
        compute(py, || self.read().weights().map(outputs))
    }

    fn set_weights(&self, py: Python<'_>, weights: Vec<Input>) -> PyResult<()> {
        compute(py, || self.write().set_weights(&feed(&weights)?))
    }

    fn export(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.read().export(path))
    }
}

/// Python advances it a step at a time, so that callbacks and Ctrl-C need no special handling.
#[pyclass(module = "whaam._native")]
pub(crate) struct Fitting(whaam::internal::Fitting);

#[pymethods]
impl Fitting {
    #[new]
    fn new(
        trainer: &Trainer,
        data: &Bound<'_, PyAny>,
        epochs: usize,
        batch_size: usize,
        shuffle: bool,
        validation: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let options = Fit::new().epochs(epochs).batch_size(batch_size).shuffle(shuffle);
        let options =
            validation.map(config::data).transpose()?.into_iter().fold(options, Fit::validation);
        let (py, data) = (data.py(), config::data(data)?);
        compute(py, || {
            whaam::internal::Fitting::new(&mut trainer.write(), &data, &options).map(Self)
        })
    }

    /// The epoch, the step and its loss, or `None` at the end.
    fn advance(
        &mut self,
        py: Python<'_>,
        trainer: &Trainer,
    ) -> PyResult<Option<(usize, usize, f64)>> {
        let progress = compute(py, || self.0.advance(&mut trainer.write()))?;
        Ok(progress.map(|progress| (progress.epoch, progress.step, progress.loss)))
    }

    /// Each epoch's loss and validation.
    fn finish(
        &mut self,
        py: Python<'_>,
        trainer: &Trainer,
    ) -> PyResult<Vec<(f64, Option<Scores>)>> {
        compute(py, || self.0.end_epoch(&trainer.read()))?;
        Ok(self.0.history.iter().map(|epoch| (epoch.loss, epoch.validation.map(scores))).collect())
    }
}

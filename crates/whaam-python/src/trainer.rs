//! `whaam.Trainer`.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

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

/// Each metric that there is, by name.
type Scores = Vec<(&'static str, f64)>;

fn scores(metrics: Metrics) -> Scores {
    let all = [
        ("loss", Some(metrics.loss)),
        ("accuracy", metrics.accuracy),
        ("f1", metrics.f1),
        ("perplexity", metrics.perplexity),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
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
        training: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (loss, optimizer, options) = (
            config::loss(loss)?,
            config::optimizer(optimizer)?,
            config::training(training, config::options(options)?)?,
        );
        compute(py, || {
            Ok(Self(whaam::Trainer::with_options(&model.0, loss, optimizer, &options)?.into()))
        })
    }

    fn repairs(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.read().repairs().into())
    }

    fn take_warnings(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.write().take_warnings())
    }

    fn run_of(&self, py: Python<'_>, steps: usize) -> (u64, u64) {
        py.detach(|| self.read().run_of(steps))
    }

    fn step(&self, py: Python<'_>, batch: Vec<Input>, run: Option<(u64, u64)>) -> PyResult<f64> {
        compute(py, || Ok(self.write().step_within(&feed(&batch)?, run)?.loss))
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

    fn rank(&self, py: Python<'_>) -> usize {
        py.detach(|| self.read().rank())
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

    fn save_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.read().save_checkpoint(path))
    }

    fn load_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.write().load_checkpoint(path))
    }

    fn save_adapter(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.read().save_adapter(path))
    }

    fn load_adapter(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.write().load_adapter(path))
    }

    fn save_weights(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.read().save_weights(path))
    }

    fn load_weights(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.write().load_weights(path))
    }
}

/// Python advances it a step at a time, so that callbacks and Ctrl-C need no special handling.
#[pyclass(module = "whaam._native")]
pub(crate) struct Fitting(Mutex<whaam::internal::Fitting>);

impl Fitting {
    fn inner(&mut self) -> &mut whaam::internal::Fitting {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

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
        patience: Option<usize>,
    ) -> PyResult<Self> {
        let options = Fit::new().epochs(epochs).batch_size(batch_size).shuffle(shuffle);
        let options = patience.into_iter().fold(options, Fit::patience);
        let options =
            validation.map(config::data).transpose()?.into_iter().fold(options, Fit::validation);
        let (py, data) = (data.py(), config::data(data)?);
        compute(py, || {
            whaam::internal::Fitting::new(&mut trainer.write(), &data, &options)
                .map(|own| Self(own.into()))
        })
    }

    /// The epoch, the step and its loss, or `None` at the end.
    fn advance(
        &mut self,
        py: Python<'_>,
        trainer: &Trainer,
    ) -> PyResult<Option<(usize, usize, f64)>> {
        let progress = compute(py, || self.inner().advance(&mut trainer.write()))?;
        Ok(progress.map(|progress| (progress.epoch, progress.step, progress.loss)))
    }

    /// Each epoch's loss and validation.
    fn finish(
        &mut self,
        py: Python<'_>,
        trainer: &Trainer,
    ) -> PyResult<Vec<(f64, Option<Scores>)>> {
        Ok(compute(py, || self.inner().finish(&mut trainer.write()))?
            .iter()
            .map(|epoch| (epoch.loss, epoch.validation.map(scores)))
            .collect())
    }
}

//! The native side of `whaam.Trainer`.

use std::path::PathBuf;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use pyo3::prelude::*;
use whaam::Scores;

use crate::convert::config;
use crate::convert::error::compute;
use crate::convert::tensor::{Input, Outputs, feed, outputs};
use crate::model::Model;
use crate::session::Plan;

/// Python threads that update it take turns. The lock is only ever taken without the GIL.
#[pyclass(frozen, module = "whaam._native")]
pub(crate) struct Trainer(RwLock<whaam::Trainer>);

/// The name and the value of each metric.
pub(crate) type NamedScores = Vec<(String, f64)>;

pub(crate) fn named_scores(scores: &Scores) -> NamedScores {
    scores.iter().map(|(name, value)| (name.to_string(), value)).collect()
}

// A panic has been reported where it happened, and a step that fails changes nothing.
impl Trainer {
    pub fn read(&self) -> RwLockReadGuard<'_, whaam::Trainer> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, whaam::Trainer> {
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
        let loss = config::loss(loss)?;
        let optimizer = config::optimizer(optimizer)?;
        let options = config::options(options)?;
        let trainer =
            compute(py, || whaam::Trainer::with_options(&model.0, loss, optimizer, &options))?;
        Ok(Self(RwLock::new(trainer)))
    }

    fn repairs(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.read().repairs().into())
    }

    fn take_warnings(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.write().take_warnings())
    }

    fn take_notes(&self, py: Python<'_>) -> Vec<String> {
        let notes = py.detach(|| self.write().take_notes());
        notes.iter().map(|note| whaam_cli::printable(note).to_string()).collect()
    }

    fn step(&self, py: Python<'_>, batch: Vec<Input>) -> PyResult<f64> {
        compute(py, || Ok(self.write().step(&feed(&batch)?)?.loss))
    }

    fn evaluate(&self, py: Python<'_>, batch: Vec<Input>) -> PyResult<NamedScores> {
        let metrics = compute(py, || self.read().evaluate(&feed(&batch)?))?;
        Ok(named_scores(&metrics.into()))
    }

    fn evaluate_data(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<NamedScores> {
        let data = config::data(data)?;
        Ok(named_scores(&compute(py, || self.read().evaluate_data(&data, None))?))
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

    fn weights_with_buffers(&self, py: Python<'_>) -> PyResult<Outputs> {
        compute(py, || self.read().weights_with_buffers().map(outputs))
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

    fn save_peft_adapter(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        compute(py, || self.read().save_peft_adapter(path))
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

//! The loop of `Trainer.fit`. Python advances it a step at a time, so that callbacks and Ctrl-C need
//! no special handling, and a callback may use the trainer.

use pyo3::prelude::*;
use whaam::{EpochScores, Fit};

use crate::convert::config::{self, field};
use crate::convert::error::compute;
use crate::convert::tensor::{Input, feed};
use crate::training::trainer::{NamedScores, Trainer, named_scores};

#[pyclass(module = "whaam._native")]
pub(crate) struct FitLoop(whaam::FitLoop);

/// What a callback gets.
#[derive(IntoPyObject)]
struct Progress {
    epoch: usize,
    step: usize,
    loss: f64,
}

impl From<whaam::Progress> for Progress {
    fn from(progress: whaam::Progress) -> Self {
        Self { epoch: progress.epoch, step: progress.step, loss: progress.loss }
    }
}

#[derive(IntoPyObject)]
struct Epoch {
    epoch: usize,
    loss: f64,
    validation: NamedScores,
}

impl From<EpochScores> for Epoch {
    fn from(epoch: EpochScores) -> Self {
        let validation = epoch.validation.as_ref().map(named_scores).unwrap_or_default();
        Self { epoch: epoch.epoch, loss: epoch.loss, validation }
    }
}

/// Takes a `FitOptions` of `_options.py`.
fn fit_options(object: &Bound<'_, PyAny>) -> PyResult<Fit> {
    let mut fit = Fit::new()
        .epochs(field(object, "epochs")?)
        .batch_size(field(object, "batch_size")?)
        .shuffle(field(object, "shuffle")?);
    if let Some(epochs) = field(object, "patience")? {
        fit = fit.patience(epochs);
    }
    if let Some(data) = field::<Option<Bound<'_, PyAny>>>(object, "validation")? {
        fit = fit.validation(config::data(&data)?);
    }
    if let Some(share) = field(object, "validation_share")? {
        fit = fit.validation_share(share);
    }
    Ok(fit)
}

#[pymethods]
impl FitLoop {
    #[new]
    fn new(
        py: Python<'_>,
        trainer: &Trainer,
        data: &Bound<'_, PyAny>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let options = fit_options(options)?;
        let data = config::data(data)?;
        compute(py, || whaam::FitLoop::new(&mut trainer.write(), &data, &options).map(Self))
    }

    #[staticmethod]
    fn over_batches(
        py: Python<'_>,
        trainer: &Trainer,
        batches_per_epoch: Option<usize>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let options = fit_options(options)?;
        compute(py, || {
            whaam::FitLoop::over_batches(&trainer.read(), batches_per_epoch, &options).map(Self)
        })
    }

    fn step(&mut self, py: Python<'_>, trainer: &Trainer) -> PyResult<Option<Progress>> {
        Ok(compute(py, || self.0.step(&mut trainer.write()))?.map(Progress::from))
    }

    fn step_on(
        &mut self,
        py: Python<'_>,
        trainer: &Trainer,
        batch: Vec<Input>,
    ) -> PyResult<Progress> {
        compute(py, || self.0.step_on(&mut trainer.write(), &feed(&batch)?)).map(Progress::from)
    }

    fn end_epoch(&mut self, py: Python<'_>, trainer: &Trainer) -> PyResult<()> {
        compute(py, || self.0.end_epoch(&trainer.read()))
    }

    fn finish(&mut self, py: Python<'_>, trainer: &Trainer) -> PyResult<Vec<Epoch>> {
        let history = compute(py, || self.0.finish(&mut trainer.write()))?;
        Ok(history.into_iter().map(Epoch::from).collect())
    }
}

//! The functions of `whaam_trainer` that make one, and that compute.

mod state;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{PoisonError, RwLock};

use whaam::{AdamW, Data, Fit, FitLoop, Model, Result, Scores, Trainer};
use whaam_ir::ensure;

use crate::ffi::{
    Callback, Function, Inputs, Out, OwnedBytes, OwnedTensors, RawTensor, Status, Text, giving,
    giving_if_wanted, guarded, required, warn,
};
use crate::options::{self, Keywords};

/// A `whaam_trainer`. A poisoned lock is taken all the same, since a step that fails changes nothing.
type Shared = RwLock<Trainer>;

fn reading<R>(trainer: Option<&Shared>, work: impl FnOnce(&Trainer) -> Result<R>) -> Result<R> {
    work(&required(trainer, "trainer")?.read().unwrap_or_else(PoisonError::into_inner))
}

/// Does `work`, and passes on the warnings that the trainer has gathered.
fn changing<R>(
    trainer: Option<&Shared>,
    work: impl FnOnce(&mut Trainer) -> Result<R>,
) -> Result<R> {
    let mut trainer = required(trainer, "trainer")?.write().unwrap_or_else(PoisonError::into_inner);
    let result = work(&mut trainer);
    warn(trainer.take_warnings());
    result
}

#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_new(
    model: Option<&Model>,
    options: Text<'_>,
    trainer: Out<'_, Shared>,
) -> Status {
    giving(trainer, || {
        let model = required(model, "model")?;
        let mut keywords = Keywords::read(options)?;
        let loss = options::loss("loss", keywords.require("loss")?)?;
        let optimizer = keywords.take("optimizer")?.map(options::optimizer).transpose()?;
        let schedule = keywords.take("schedule")?;
        let lora = keywords.take("lora")?;

        let mut trainer_options = keywords.into_options()?;
        if let Some(schedule) = schedule {
            trainer_options = trainer_options.schedule(options::schedule(schedule)?);
        }
        if let Some(lora) = lora {
            trainer_options = trainer_options.lora(options::lora(lora)?);
        }
        let optimizer = optimizer.unwrap_or_else(|| AdamW::new().into());
        let mut trainer = Trainer::with_options(model, loss, optimizer, &trainer_options)?;
        warn(trainer.take_warnings());
        Ok(Shared::new(trainer))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_trainer_step(
    trainer: Option<&Shared>,
    batch: *const RawTensor<'_>,
    count: usize,
    loss: Option<&mut MaybeUninit<f64>>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller guarantees the tensors.
        let batch = unsafe { Inputs::new(batch, count)? };
        let metrics = changing(trainer, |trainer| trainer.step(&batch.feed()))?;
        if let Some(loss) = loss {
            loss.write(metrics.loss);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_trainer_fit(
    trainer: Option<&Shared>,
    data: *const RawTensor<'_>,
    count: usize,
    options: Text<'_>,
    function: Function,
    context: *mut c_void,
    history: Out<'_, OwnedBytes>,
) -> Status {
    giving_if_wanted(history, || {
        // SAFETY: the caller guarantees the tensors.
        let data = Data::from_tensors(unsafe { Inputs::new(data, count)? }.copies()?);
        let options = fit_options(Keywords::read(options)?)?;
        let callback = Callback::new(function, context);

        // The trainer is free between steps, for the callback and for other threads.
        let mut fit = changing(trainer, |trainer| FitLoop::new(trainer, &data, &options))?;
        let mut is_cancelled = false;
        while !is_cancelled && let Some(progress) = changing(trainer, |trainer| fit.step(trainer))?
        {
            is_cancelled = callback.tell_step(&progress).is_break();
        }
        let epochs = changing(trainer, |trainer| fit.finish(trainer))?;
        ensure!(!is_cancelled, Interrupted, "the callback has cancelled the training");
        OwnedBytes::json(epochs)
    })
}

fn fit_options(mut keywords: Keywords) -> Result<Fit> {
    let mut fit = Fit::new();
    if let Some(epochs) = keywords.take("epochs")? {
        fit = fit.epochs(epochs);
    }
    if let Some(examples) = keywords.take("batch_size")? {
        fit = fit.batch_size(examples);
    }
    if let Some(shuffles) = keywords.take("shuffle")? {
        fit = fit.shuffle(shuffles);
    }
    keywords.finish()?;
    Ok(fit)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_trainer_evaluate(
    trainer: Option<&Shared>,
    batch: *const RawTensor<'_>,
    count: usize,
    json: Out<'_, OwnedBytes>,
) -> Status {
    giving(json, || {
        // SAFETY: the caller guarantees the tensors.
        let batch = unsafe { Inputs::new(batch, count)? };
        OwnedBytes::json(Scores::from(reading(trainer, |trainer| trainer.evaluate(&batch.feed()))?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_trainer_run(
    trainer: Option<&Shared>,
    inputs: *const RawTensor<'_>,
    count: usize,
    outputs: Out<'_, OwnedTensors>,
) -> Status {
    giving(outputs, || {
        // SAFETY: the caller guarantees the tensors.
        let inputs = unsafe { Inputs::new(inputs, count)? };
        OwnedTensors::new(reading(trainer, |trainer| trainer.run(&inputs.feed()))?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_trainer_gradients(
    trainer: Option<&Shared>,
    batch: *const RawTensor<'_>,
    count: usize,
    gradients: Out<'_, OwnedTensors>,
) -> Status {
    giving(gradients, || {
        // SAFETY: the caller guarantees the tensors.
        let batch = unsafe { Inputs::new(batch, count)? };
        OwnedTensors::new(reading(trainer, |trainer| trainer.gradients(&batch.feed()))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_free(_trainer: Option<Box<Shared>>) {}

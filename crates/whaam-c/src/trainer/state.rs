//! The functions of `whaam_trainer` that get, set and store what it has learnt.

use std::mem::MaybeUninit;

use whaam::{Model, Result, Trainer};
use whaam_ir::bail;

use super::{Shared, changing, reading};
use crate::ffi::{
    Inputs, Out, OwnedBytes, OwnedTensors, RawTensor, Status, Text, giving, guarded, required,
    slice,
};
use crate::options::Keywords;

/// A `whaam_state`.
enum State {
    Checkpoint,
    Adapter,
}

impl State {
    fn numbered(number: i32) -> Result<Self> {
        match number {
            0 => Ok(Self::Checkpoint),
            1 => Ok(Self::Adapter),
            _ => bail!(
                Options,
                "state is {number}; expected WHAAM_STATE_CHECKPOINT or WHAAM_STATE_ADAPTER"
            ),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_weights(
    trainer: Option<&Shared>,
    options: Text<'_>,
    weights: Out<'_, OwnedTensors>,
) -> Status {
    giving(weights, || {
        let mut keywords = Keywords::read(options)?;
        let wants_buffers = keywords.take("buffers")?.unwrap_or(false);
        keywords.finish()?;
        let read = if wants_buffers { Trainer::weights_with_buffers } else { Trainer::weights };
        OwnedTensors::new(reading(trainer, read)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_trainer_set_weights(
    trainer: Option<&Shared>,
    weights: *const RawTensor<'_>,
    count: usize,
) -> Status {
    guarded(|| {
        // SAFETY: the caller guarantees the tensors.
        let weights = unsafe { Inputs::new(weights, count)? };
        changing(trainer, |trainer| trainer.set_weights(&weights.feed()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_lr(
    trainer: Option<&Shared>,
    lr: Option<&mut MaybeUninit<f64>>,
) -> Status {
    guarded(|| {
        required(lr, "lr")?.write(reading(trainer, |trainer| Ok(trainer.lr()))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_set_lr(trainer: Option<&Shared>, lr: f64) -> Status {
    guarded(|| changing(trainer, |trainer| trainer.set_lr(lr)))
}

#[cfg(not(target_family = "wasm"))]
#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_export(trainer: Option<&Shared>, path: Text<'_>) -> Status {
    guarded(|| changing(trainer, |trainer| trainer.export(path.required("path")?)))
}

#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_to_model(trainer: Option<&Shared>, model: Out<'_, Model>) -> Status {
    giving(model, || changing(trainer, |trainer| trainer.to_model()))
}

#[cfg(not(target_family = "wasm"))]
#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_save_state(
    trainer: Option<&Shared>,
    state: i32,
    path: Text<'_>,
) -> Status {
    guarded(|| {
        let path = path.required("path")?;
        reading(trainer, |trainer| match State::numbered(state)? {
            State::Checkpoint => trainer.save_checkpoint(path),
            State::Adapter => trainer.save_adapter(path),
        })
    })
}

#[cfg(not(target_family = "wasm"))]
#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_restore_state(
    trainer: Option<&Shared>,
    state: i32,
    path: Text<'_>,
) -> Status {
    guarded(|| {
        let path = path.required("path")?;
        changing(trainer, |trainer| match State::numbered(state)? {
            State::Checkpoint => trainer.load_checkpoint(path),
            State::Adapter => trainer.load_adapter(path),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_trainer_state_to_bytes(
    trainer: Option<&Shared>,
    state: i32,
    bytes: Out<'_, OwnedBytes>,
) -> Status {
    giving(bytes, || {
        let stored = reading(trainer, |trainer| match State::numbered(state)? {
            State::Checkpoint => trainer.checkpoint_bytes(),
            State::Adapter => trainer.adapter_bytes(),
        })?;
        OwnedBytes::new(stored)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_trainer_restore_state_from_bytes(
    trainer: Option<&Shared>,
    state: i32,
    data: *const u8,
    size: usize,
) -> Status {
    guarded(|| {
        // SAFETY: the caller guarantees the bytes.
        let bytes = unsafe { slice(data, size, "data")? };
        changing(trainer, |trainer| match State::numbered(state)? {
            State::Checkpoint => trainer.load_checkpoint_bytes(bytes),
            State::Adapter => trainer.load_adapter_bytes(bytes),
        })
    })
}

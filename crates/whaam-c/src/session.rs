//! The functions of `whaam_session`.

use whaam::{Model, Session};

use crate::ffi::{Inputs, Out, OwnedTensors, RawTensor, Status, Text, giving, required};
use crate::options::Keywords;

#[unsafe(no_mangle)]
extern "C" fn whaam_session_new(
    model: Option<&Model>,
    options: Text<'_>,
    session: Out<'_, Session>,
) -> Status {
    giving(session, || {
        Session::with_options(
            required(model, "model")?,
            &Keywords::read(options)?.into_session_options()?,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_session_run(
    session: Option<&Session>,
    inputs: *const RawTensor<'_>,
    count: usize,
    outputs: Out<'_, OwnedTensors>,
) -> Status {
    giving(outputs, || {
        // SAFETY: the caller guarantees the tensors.
        let inputs = unsafe { Inputs::new(inputs, count)? };
        OwnedTensors::new(required(session, "session")?.run(&inputs.feed())?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_session_free(_session: Option<Box<Session>>) {}

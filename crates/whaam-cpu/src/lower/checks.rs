//! The kernels that can stop a run: assertions, and checks of indices. The schedule puts them before
//! the commit point, so a failure leaves the weights as they were.

use whaam_compile::bind::View;
use whaam_ir::{Error, IndexKind};

use super::Binder;
use super::emit::Emit;
use crate::view::InMemory;

/// Fails with `failure` unless all of the second input is true. The output is the first input.
pub(super) fn assert(binder: &mut Binder<'_>, failure: Error) -> View {
    let conditions = binder.row_major_input(1);
    binder.emit_fallible("Assert", move |frame| {
        let any_is_false = frame.read::<u8>(conditions).contains(&0);
        if any_is_false { Err(failure.clone()) } else { Ok(()) }
    });
    binder.input(0)
}

/// Fails unless each index lies within an axis of `len`. The output has them counted from its start.
pub(super) fn check_index(binder: &mut Binder<'_>, len: i64, kind: IndexKind) -> View {
    let indices = binder.row_major_input(0);
    let output = binder.output(0);
    let results = output.slot();
    binder.emit_fallible("CheckIndex", move |frame| {
        for (result, &index) in frame.write(results).iter_mut().zip(frame.read(indices)) {
            *result = kind.resolve(index, len)?;
        }
        Ok(())
    });
    output
}

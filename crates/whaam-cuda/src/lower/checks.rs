//! The ops that can fail on the device: assertions, and checks of indices.
//!
//! A kernel cannot stop the run. It reports the number of its check in the run's status, and the plan
//! later turns that into the error.

use whaam_compile::bind::View;
use whaam_ir::{Dim, IGNORED_LABEL, IndexKind, Result};

use super::{Binder, emit};
use crate::codegen::{Code, cuda};

/// Lists the current node among the checks, and passes its number to the kernel.
fn register_check(binder: &mut Binder<'_>, code: &mut Code) -> String {
    let number = binder.device.checks.len();
    binder.device.checks.push(binder.node.clone());
    code.pass_int(number)
}

/// Fails unless all of the second input is true. The output is the first input.
pub(super) fn assert(binder: &mut Binder<'_>) -> View {
    let conditions = binder.input(1);
    if conditions.count() > 0 {
        let mut code = Code::default();
        let position = code.thread_per_position(&conditions.shape, &conditions.order());
        let condition = code.element(&conditions, &position);
        let check = register_check(binder, &mut code);
        cuda!(code, "if (!{condition}) report_failure(status, {check}, 0);");
        emit(binder, "Assert", code);
    }
    binder.input(0)
}

/// Fails unless each index lies within an axis of `len`. The output has them counted from its start.
pub(super) fn check_index(binder: &mut Binder<'_>, len: Dim, kind: IndexKind) -> Result<View> {
    let indices = binder.input(0);
    let output = binder.output(0);
    if indices.count() == 0 {
        return Ok(output);
    }

    let mut code = Code::default();
    let position = code.thread_per_position(&output.shape, &output.order());
    let len = code.pass_i64(len.bound()?);
    let given = code.element(&indices, &position);
    cuda!(
        code,
        "i64 given = {given};
         i64 index = given;"
    );
    if kind == IndexKind::Position {
        cuda!(code, "if (index < 0) index += {len};");
    }
    cuda!(code, "bool is_valid = 0 <= index && index < {len};");
    if kind == IndexKind::Label {
        cuda!(code, "is_valid |= index == {IGNORED_LABEL};");
    }

    let check = register_check(binder, &mut code);
    let result = code.element_mut(&output, &position);
    cuda!(
        code,
        "if (!is_valid) report_failure(status, {check}, given);
         {result} = index;"
    );
    emit(binder, "CheckIndex", code);
    Ok(output)
}

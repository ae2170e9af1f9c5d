//! The cross-entropy of rows of logits, and its gradient.

use whaam_compile::bind::{View, row_major};

use super::{Binder, emit, narrow};
use crate::codegen::{Code, Vectors, cuda};

const LIBRARY: &str = include_str!("../../kernels/cross_entropy.cu");

/// The operands of a kernel. All have one row for each label.
struct Rows<'a> {
    logits: &'a View,
    labels: &'a View,
    losses: Option<&'a View>,
    gradient: Option<Gradient<'a>>,
}

struct Gradient<'a> {
    dlosses: &'a View,
    /// It has the strides of the logits, and may be the same memory.
    dlogits: &'a View,
}

/// Lowers CrossEntropy.
pub(super) fn loss(binder: &mut Binder<'_>) -> View {
    let logits = &dense_matrix(binder, 0);
    let labels = &binder.dense_input(1);
    let losses = binder.output(0);
    emit_rows(
        binder,
        "CrossEntropy",
        Rows { logits, labels, losses: Some(&losses), gradient: None },
    );
    losses
}

/// Lowers CrossEntropyGrad.
pub(super) fn gradient(binder: &mut Binder<'_>) -> View {
    let logits = &dense_matrix(binder, 0);
    let labels = &binder.dense_input(1);
    let dlosses = &binder.input(2);
    let output = narrow::output_over(binder, 0, 0, &row_major(dlosses.rank()));
    let dlogits = &binder.reshaped(&output, &logits.shape);
    let gradient = Some(Gradient { dlosses, dlogits });
    emit_rows(binder, "CrossEntropyGrad", Rows { logits, labels, losses: None, gradient });
    output
}

/// An input as one row-major matrix.
fn dense_matrix(binder: &mut Binder<'_>, position: usize) -> View {
    let view = binder.dense_input(position);
    binder.reshaped(&view, &[view.count() / view.width(), view.width()])
}

fn emit_rows(binder: &mut Binder<'_>, name: &str, rows: Rows<'_>) {
    let Rows { logits, labels, losses, gradient } = rows;
    let row_count = logits.shape[0];
    let row_stride = if row_count == 1 { logits.width() } else { logits.strides[0] as usize };
    // A power of two divides both numbers if it divides this.
    let run_len = row_stride | logits.offset;
    let len =
        Vectors::along(1, run_len, std::slice::from_ref(logits), binder.device.wide_loads).len;

    let mut code = Code::with_library(LIBRARY);
    let position = [code.lanes_per_row(row_count, logits.width())];
    let row_offset = format!("{} * {}", position[0], code.pass_int(row_stride));
    let row_of_logits = format!("{} + {row_offset}", code.pointer(logits));
    let label = code.element(&binder.reshaped(labels, &[row_count]), &position);
    let sharing = format!("{}, lane, lanes", code.pass_int(logits.width()));
    let call = match gradient {
        Some(Gradient { dlosses, dlogits }) => {
            let dloss = code.element(&binder.reshaped(dlosses, &[row_count]), &position);
            let target = format!("{} + {row_offset}", code.pointer_mut(dlogits));
            format!(
                "cross_entropy_and_grad<{len}>({row_of_logits}, {label}, {dloss}, {target}, {sharing})"
            )
        }
        None => format!("cross_entropy<{len}>({row_of_logits}, {label}, {sharing})"),
    };
    let loss = code.declare("float", &call);
    if let Some(losses) = losses {
        let element = code.element_mut(&binder.reshaped(losses, &[row_count]), &position);
        cuda!(code, "if (lane == 0) {element} = {loss};");
    }
    emit(binder, name, code);
}

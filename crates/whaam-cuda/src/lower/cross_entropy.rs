//! The cross-entropy of rows of logits, and its gradient, alone or with the projection that gives them.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, HeadGradients};

use super::matmul::{MatMulViews, ROW_ALIGNMENT, emit_matmul, operand_type, transposed};
use super::{Binder, emit, narrow};
use crate::codegen::{Code, Vectors, cuda};

const LIBRARY: &str = include_str!("../../kernels/cross_entropy.cu");
/// A block's logits take no more than this. Each further block reads the weight twice more, and adds
/// to its gradient, so blocks must be large.
const MOST_BLOCK_BYTES: usize = 1 << 30;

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

/// Lowers ProjectedLoss, a block of rows at a time. The logits stay in f32, as the loss does.
pub(super) fn projected(binder: &mut Binder<'_>, gradients: HeadGradients) -> Vec<View> {
    let as_batch = |matrix: &View| matrix.broadcast(&[&[1], &matrix.shape[..]].concat());
    let weight = as_batch(&binder.input(1));
    let [labels, dlosses] = [2, 3].map(|position| binder.input(position));
    let row_count = labels.count();
    let classes = weight.width();
    let dtype = operand_type(binder, [row_count, weight.shape[1], classes]);
    let x = as_batch(&narrow::converted(binder, &binder.input(0), dtype));

    let mut outputs = vec![binder.output(0), narrow::output_in(binder, 1, &row_major(2))];
    if gradients != HeadGradients::Input {
        outputs.push(binder.output(2));
    }

    let most_rows = (MOST_BLOCK_BYTES / size_of::<f32>() / classes).max(1);
    let block_rows = row_count.div_ceil(row_count.div_ceil(most_rows));
    let padded_shape = [block_rows, classes.next_multiple_of(ROW_ALIGNMENT / dtype.size())];
    let mut allocate =
        |dtype| binder.allocate(dtype, &padded_shape, &row_major(2)).sliced(1, 0, classes, 1);
    let all_logits = allocate(DType::F32);
    let all_dlogits = if dtype == DType::F32 { all_logits.clone() } else { allocate(dtype) };

    for first_row in (0..row_count).step_by(block_rows) {
        let len = block_rows.min(row_count - first_row);
        let block = |view: &View| view.sliced(view.rank() - 2, first_row, len, 1);
        let x = &block(&x);
        let logits = &all_logits.sliced(0, 0, len, 1);
        let dlogits = &all_dlogits.sliced(0, 0, len, 1);

        let result = &as_batch(logits);
        emit_matmul(binder, dtype, MatMulViews { left: x, right: &weight, addend: None, result });
        let gradient = Some(Gradient { dlosses: &block(&dlosses), dlogits });
        let losses = Some(&block(&outputs[0]));
        let rows = Rows { logits, labels: &block(&labels), losses, gradient };
        emit_rows(binder, "CrossEntropy+CrossEntropyGrad", rows);

        let dlogits = &as_batch(dlogits);
        let right = &transposed(&weight);
        let result = &as_batch(&block(&outputs[1]));
        emit_matmul(binder, dtype, MatMulViews { left: dlogits, right, addend: None, result });

        if let Some(dweight) = outputs.get(2) {
            let [left, right] =
                if gradients == HeadGradients::Weight { [x, dlogits] } else { [dlogits, x] };
            let result = &as_batch(dweight);
            let addend = (first_row > 0).then_some(result);
            emit_matmul(
                binder,
                dtype,
                MatMulViews { left: &transposed(left), right, addend, result },
            );
        }
    }
    outputs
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

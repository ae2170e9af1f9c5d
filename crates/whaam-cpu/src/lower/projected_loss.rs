//! The output projection with its cross-entropy and their gradients, a block of rows at a time.
//!
//! Blocks of the vocabulary would need the logits twice, once for each row's sum and once for the
//! gradient, which is a fourth matmul. A block of rows needs them once. Rows without a label are
//! skipped by all three matmuls.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, ProjectedLoss};
use whaam_kernels::nn::softmax;

use super::Binder;
use super::emit::Emit;
use super::matmul::{MatMulViews, Sparsity, emit_plain_matmul};
use crate::view::InMemory;

/// A block's logits should take no more than this.
const MOST_BLOCK_BYTES: usize = 128 << 20;
/// Each block packs the whole weight twice, so it needs rows enough to pay for that.
const FEWEST_BLOCK_ROWS: usize = 512;

pub(super) fn lower(binder: &mut Binder<'_>, form: ProjectedLoss) -> Vec<View> {
    let x = binder.dense_input(0);
    let weight = binder.input(1);
    let labels = binder.dense_input(2);
    let dlosses = binder.dense_input(3);
    let losses = binder.output(0);
    let dx = binder.output(1);
    // It gets its memory only when it is first written.
    let mut dweight = None;

    let rows = x.shape[0];
    let classes = weight.shape[1];
    let most_rows = (MOST_BLOCK_BYTES / size_of::<f32>() / classes).max(FEWEST_BLOCK_ROWS);
    let block_rows = rows.div_ceil(rows.div_ceil(most_rows));

    for first_row in (0..rows).step_by(block_rows) {
        let len = block_rows.min(rows - first_row);
        let block = |view: &View| view.sliced(0, first_row, len, 1);
        let logits = binder.allocate(DType::F32, &[len, classes], &row_major(2));
        let is_labelled = binder.allocate(DType::Bool, &[len], &[0]);
        let x = block(&x);

        flag_labelled_rows(binder, classes, &block(&labels), &is_labelled);
        let projection = MatMulViews { left: &x, right: &weight, result: &logits, adds: false };
        emit_plain_matmul(binder, projection, Some(Sparsity::DeadRows(is_labelled.slot())));
        let per_row = [&labels, &dlosses, &losses].map(block);
        let dlogits = &loss_and_gradient(binder, logits, per_row);

        let dx = block(&dx);
        let input_grad =
            MatMulViews { left: dlogits, right: &transposed(&weight), result: &dx, adds: false };
        emit_plain_matmul(binder, input_grad, None);

        if form != ProjectedLoss::Frozen {
            let [left, right] =
                if form == ProjectedLoss::Trained { [&x, dlogits] } else { [dlogits, &x] };
            let left = &transposed(left);
            let result = dweight.get_or_insert_with(|| binder.output(2));
            emit_plain_matmul(
                binder,
                MatMulViews { left, right, result, adds: first_row > 0 },
                None,
            );
        }
        binder.release(dlogits);
    }
    [losses, dx].into_iter().chain(dweight).collect()
}

fn transposed(matrix: &View) -> View {
    matrix.permuted(&[1, 0])
}

fn flag_labelled_rows(binder: &mut Binder<'_>, classes: usize, labels: &View, flags: &View) {
    let labels = labels.slot();
    let flags = flags.slot();
    binder.emit("IsLabelled", move |frame, _| {
        for (flag, label) in frame.write::<u8>(flags).iter_mut().zip(frame.read::<i64>(labels)) {
            *flag = u8::from((0..classes as i64).contains(label));
        }
    });
}

/// Writes the losses, and returns the logits' gradient, which takes their place.
fn loss_and_gradient(binder: &mut Binder<'_>, logits: View, per_row: [View; 3]) -> View {
    let classes = logits.width();
    let mut rounded = None;
    if binder.options.stores_bf16 {
        rounded = Some(binder.allocate(DType::BF16, &logits.shape, &row_major(2)));
    }

    let logit_slot = logits.slot();
    let rounded_slot = rounded.as_ref().map(View::slot);
    let [labels, dlosses, losses] = per_row.each_ref().map(View::slot);
    binder.emit("CrossEntropy+CrossEntropyGrad", move |frame, workers| {
        let rows = softmax::LossRows {
            labels: frame.read(labels),
            dlosses: frame.read(dlosses),
            losses: frame.write(losses),
        };
        let rounded = rounded_slot.map(|slot| frame.write(slot));
        softmax::cross_entropy_and_grad(workers, classes, frame.write(logit_slot), rounded, rows);
    });

    let Some(rounded) = rounded else { return logits };
    binder.release(&logits);
    rounded
}

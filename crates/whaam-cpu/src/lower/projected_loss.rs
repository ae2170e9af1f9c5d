//! The output projection with its cross-entropy and their gradients, a block of rows at a time.
//!
//! Blocks of the vocabulary would need the logits twice, once for each row's sum and once for the
//! gradient, which is a fourth matmul. A block of rows needs them once. Rows without a label are
//! skipped by all three matmuls.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, HeadGradients, ProjectedLoss};
use whaam_kernels::gemm::SumOver;
use whaam_kernels::nn::softmax;
use whaam_kernels::reduce;

use super::Binder;
use super::blockwise::{Multiplication, QuantizedWeight};
use super::emit::Emit;
use super::matmul::{AddendSlot, MatMulViews, OutputSlots, Sparsity, emit_plain_matmul};
use crate::frame::Slot;
use crate::view::InMemory;

/// A block's logits should take no more than this.
const MOST_BLOCK_BYTES: usize = 64 << 20;
/// Each block packs the whole weight twice, so it needs rows enough to pay for that.
const FEWEST_BLOCK_ROWS: usize = 512;
/// Decoding a quantised weight reads far less memory than packing one of floats.
const FEWEST_QUANTIZED_BLOCK_ROWS: usize = 128;

/// The weight of the projection.
enum Weight {
    Floats(View),
    Quantized(Box<QuantizedWeight>),
}

pub(super) fn lower(binder: &mut Binder<'_>, form: ProjectedLoss) -> Vec<View> {
    let at = form.positions();
    let x = binder.dense_input(at.x);
    let weight = match (form.format, at.scales, at.zero_points) {
        (Some(format), Some(scales), Some(zero_points)) => {
            let positions = [at.weight, scales, zero_points];
            Weight::Quantized(QuantizedWeight::new(binder, format, positions).into())
        }
        _ => Weight::Floats(binder.input(at.weight)),
    };
    let bias = at.bias.map(|position| binder.row_major_input(position));
    let labels = binder.dense_input(at.labels);
    let dlosses = at.dloss.map(|position| binder.dense_input(position));
    let losses = binder.output(0);
    let dx = dlosses.is_some().then(|| binder.output(1));
    let predicted = form.predicts.then(|| binder.output(1));
    // It gets its memory only when it is first written.
    let mut dweight = None;

    let rows = x.shape[0];
    let classes = weight.classes();
    let block_rows = rows.div_ceil(rows.div_ceil(weight.most_block_rows()));
    for first_row in (0..rows).step_by(block_rows) {
        let len = block_rows.min(rows - first_row);
        let block = |view: &View| view.sliced(0, first_row, len, 1);
        let logits = binder.allocate(DType::F32, &[len, classes], &row_major(2));
        let x = block(&x);

        // A row without a label still has a prediction.
        let mut sparsity = None;
        if !form.predicts {
            let is_labelled = binder.allocate(DType::Bool, &[len], &[0]);
            flag_labelled_rows(binder, classes, &block(&labels), &is_labelled);
            sparsity = Some(Sparsity::DeadRows(is_labelled.slot()));
        }
        weight.project(binder, &x, bias, sparsity, &logits);

        let [Some(dlosses), Some(dx)] = [&dlosses, &dx] else {
            let predicted = predicted.as_ref().map(block);
            score(binder, &logits, [&labels, &losses].map(block), predicted);
            binder.release(&logits);
            continue;
        };
        let per_row = [&labels, dlosses, &losses].map(block);
        let may_round = binder.options.stores_bf16 && form.format.is_none();
        let dlogits = &loss_and_gradient(binder, logits, per_row, may_round);
        weight.input_gradient(binder, dlogits, &block(dx));

        if form.gradients != HeadGradients::Input {
            let is_transposed = form.gradients == HeadGradients::TransposedWeight;
            let [left, right] = if is_transposed { [dlogits, &x] } else { [&x, dlogits] };
            let left = &transposed(left);
            let result = dweight.get_or_insert_with(|| binder.output(2));
            let addend = if first_row > 0 { AddendSlot::Output } else { AddendSlot::Zero };
            emit_plain_matmul(binder, MatMulViews { left, right, result, addend }, None);
        }
        binder.release(dlogits);
    }
    [Some(losses), dx, dweight, predicted].into_iter().flatten().collect()
}

impl Weight {
    fn classes(&self) -> usize {
        match self {
            Self::Floats(weight) => weight.shape[1],
            Self::Quantized(weight) => weight.outputs(),
        }
    }

    fn most_block_rows(&self) -> usize {
        let fitting = MOST_BLOCK_BYTES / size_of::<f32>() / self.classes();
        match self {
            Self::Floats(_) => fitting.max(FEWEST_BLOCK_ROWS),
            Self::Quantized(_) => fitting.max(FEWEST_QUANTIZED_BLOCK_ROWS),
        }
    }

    fn project(
        &self,
        binder: &mut Binder<'_>,
        x: &View,
        bias: Option<Slot>,
        sparsity: Option<Sparsity>,
        logits: &View,
    ) {
        match self {
            Self::Floats(right) => {
                let addend = bias.map_or(AddendSlot::Zero, AddendSlot::Bias);
                let views = MatMulViews { left: x, right, result: logits, addend };
                emit_plain_matmul(binder, views, sparsity);
            }
            Self::Quantized(weight) => {
                let job = Multiplication {
                    left: x,
                    sum_over: SumOver::Inputs,
                    columns: logits.width(),
                    slots: OutputSlots::overwriting(binder, logits, bias),
                    sparsity,
                };
                weight.emit_plain(binder, job);
            }
        }
    }

    fn input_gradient(&self, binder: &mut Binder<'_>, dlogits: &View, dx: &View) {
        match self {
            Self::Floats(weight) => {
                let right = &transposed(weight);
                let views =
                    MatMulViews { left: dlogits, right, result: dx, addend: AddendSlot::Zero };
                emit_plain_matmul(binder, views, None);
            }
            Self::Quantized(weight) => {
                let job = Multiplication {
                    left: dlogits,
                    sum_over: SumOver::Outputs,
                    columns: dx.width(),
                    slots: OutputSlots::overwriting(binder, dx, None),
                    sparsity: Some(Sparsity::ZeroRows),
                };
                weight.emit_plain(binder, job);
            }
        }
    }
}

/// Writes the losses of `logits`, and the classes that they predict if those are wanted.
fn score(binder: &mut Binder<'_>, logits: &View, per_row: [View; 2], predicted: Option<View>) {
    let classes = logits.width();
    let logits = logits.slot();
    let [labels, losses] = per_row.each_ref().map(View::slot);
    let predicted = predicted.as_ref().map(View::slot);
    binder.emit("CrossEntropy of a block", move |frame, workers| {
        let logits = frame.read(logits);
        softmax::cross_entropy(workers, classes, logits, frame.read(labels), frame.write(losses));
        if let Some(predicted) = predicted {
            reduce::arg_max(workers, logits, classes, frame.write(predicted));
        }
    });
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
fn loss_and_gradient(
    binder: &mut Binder<'_>,
    logits: View,
    per_row: [View; 3],
    may_round: bool,
) -> View {
    let classes = logits.width();
    let mut rounded = None;
    if may_round {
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

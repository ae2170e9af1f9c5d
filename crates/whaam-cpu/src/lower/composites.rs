//! Chooses the kernel of each composite, and binds those that work on whole rows: softmax,
//! cross-entropy and the norms. The variants of `Composite` list each one's inputs and outputs.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{Composite, DType, Result, bail};
use whaam_kernels::nn::{layer_norm, softmax};

use super::emit::Emit;
use super::narrow::{self, FloatSlot};
use super::{Binder, adam, attention, conv, recurrent};
use crate::frame::Slot;
use crate::view::InMemory;

/// Adds the kernels of the current node, which is `composite`, and returns where its outputs are.
pub(super) fn lower(binder: &mut Binder<'_>, composite: &Composite) -> Result<Vec<View>> {
    Ok(match composite {
        Composite::Softmax | Composite::GuardedSoftmax => vec![softmax(binder, composite)],
        Composite::SoftmaxGrad => vec![softmax_grad(binder)],
        Composite::CrossEntropy => vec![cross_entropy(binder)],
        Composite::CrossEntropyGrad => vec![cross_entropy_grad(binder)],
        &Composite::LayerNorm { epsilon, centred } => {
            let settings = layer_norm::Settings { epsilon: epsilon.0 as f32, is_centred: centred };
            layer_norm(binder, settings)
        }
        &Composite::LayerNormGrad { centred } => layer_norm_grad(binder, centred),
        &Composite::Attention(op) => attention::forward(binder, op),
        &Composite::AttentionGrad(op) => attention::backward(binder, op),
        &Composite::Rotary(op) => vec![attention::rotary(binder, op)],
        Composite::MaxPool(window) => conv::max_pool(binder, window)?,
        Composite::MaxPoolGrad { window, .. } => vec![conv::max_pool_grad(binder, window)?],
        &Composite::ProjectedLoss(form) => super::projected_loss::lower(binder, form),
        Composite::Lstm => recurrent::lstm(binder),
        Composite::LstmGrad => recurrent::lstm_grad(binder),
        Composite::Gru => recurrent::gru(binder),
        Composite::GruGrad => recurrent::gru_grad(binder),
        Composite::Adam => adam::dense(binder),
        Composite::SparseAdam => adam::sparse(binder),
        _ => bail!(Internal, "{composite:?} has no kernel"),
    })
}

/// An input and the first output, for a kernel that can work in place. Both are row-major.
struct MaybeInPlace {
    /// `None` if the output's memory holds the input when the kernel starts.
    input: Option<Slot>,
    output: View,
}

impl MaybeInPlace {
    fn new(binder: &mut Binder<'_>, position: usize) -> Self {
        let input = binder.input(position);
        let order = row_major(input.rank());
        // An input in another layout must be copied anyway, and the copy can be overwritten.
        if binder.overwritable(position, 0, &order).is_some() || !input.is_row_major() {
            Self { input: None, output: binder.output_holding(position, 0, &order) }
        } else {
            Self { input: Some(input.slot()), output: binder.output(0) }
        }
    }
}

fn softmax(binder: &mut Binder<'_>, composite: &Composite) -> View {
    let is_guarded = *composite == Composite::GuardedSoftmax;
    let MaybeInPlace { input: x, output } = MaybeInPlace::new(binder, 0);
    let width = output.width();
    let y = output.slot();
    binder.emit("Softmax", move |frame, workers| {
        let x = x.map(|slot| frame.read(slot));
        softmax::softmax(workers, width, is_guarded, x, frame.write(y));
    });
    output
}

fn softmax_grad(binder: &mut Binder<'_>) -> View {
    let y = binder.row_major_input(0);
    let MaybeInPlace { input: dy, output } = MaybeInPlace::new(binder, 1);
    let width = output.width();
    let dx = output.slot();
    binder.emit("SoftmaxGrad", move |frame, workers| {
        let dy = dy.map(|slot| frame.read(slot));
        softmax::softmax_grad(workers, width, frame.read(y), dy, frame.write(dx));
    });
    output
}

fn cross_entropy(binder: &mut Binder<'_>) -> View {
    let classes = binder.input(0).width();
    let [logits, labels] = binder.row_major_inputs();
    let output = binder.output(0);
    let losses = output.slot();
    binder.emit("CrossEntropy", move |frame, workers| {
        let logits = frame.read(logits);
        softmax::cross_entropy(workers, classes, logits, frame.read(labels), frame.write(losses));
    });
    output
}

/// The logits are often a model's largest tensor, so their gradient takes their memory if it can.
fn cross_entropy_grad(binder: &mut Binder<'_>) -> View {
    let labels = binder.row_major_input(1);
    let dlosses = binder.row_major_input(2);
    let MaybeInPlace { input: logits, output } = MaybeInPlace::new(binder, 0);
    let classes = output.width();
    let dlogits = output.slot();
    binder.emit("CrossEntropyGrad", move |frame, workers| {
        let logits = logits.map(|slot| frame.read(slot));
        let labels = frame.read(labels);
        let dlosses = frame.read(dlosses);
        softmax::cross_entropy_grad(
            workers,
            classes,
            logits,
            labels,
            dlosses,
            frame.write(dlogits),
        );
    });
    output
}

/// Row-major memory for a norm's result. It is of bf16 if that saves the Cast after the norm its work.
fn norm_result(binder: &mut Binder<'_>) -> View {
    if binder.is_only_cast_to_bf16(0) && narrow::writes_narrow(binder.graph, binder.node) {
        let shape = binder.output_shape(0);
        return binder.allocate(DType::BF16, &shape, &row_major(shape.len()));
    }
    binder.output(0)
}

fn layer_norm(binder: &mut Binder<'_>, settings: layer_norm::Settings) -> Vec<View> {
    let x = FloatSlot::of(&binder.dense_input(0));
    let weights = [1, 2].map(|position| binder.row_major_input(position));
    let outputs = vec![norm_result(binder), binder.output(1), binder.output(2)];

    let y = FloatSlot::of(&outputs[0]);
    let statistics = [outputs[1].slot(), outputs[2].slot()];
    binder.emit("LayerNorm", move |frame, workers| {
        let [scale, bias] = weights.map(|slot| frame.read(slot));
        let [means, inverse_deviations] = statistics.map(|slot| frame.write(slot));
        let inputs = layer_norm::Inputs { x: x.read(frame), scale, bias };
        let outputs = layer_norm::Outputs { y: y.write(frame), means, inverse_deviations };
        layer_norm::forward(workers, settings, inputs, outputs);
    });
    outputs
}

fn layer_norm_grad(binder: &mut Binder<'_>, is_centred: bool) -> Vec<View> {
    const DY: usize = 4;
    let x = FloatSlot::of(&binder.dense_input(0));
    let saved = [1, 2, 3].map(|position| binder.row_major_input(position));
    let mut dy = None;
    let result = if binder.input(DY).dtype == DType::F32 && !binder.is_only_cast_to_bf16(0) {
        let MaybeInPlace { input, output } = MaybeInPlace::new(binder, DY);
        if input.is_some() {
            dy = Some(FloatSlot::of(&binder.input(DY)));
        }
        output
    } else {
        dy = Some(FloatSlot::of(&binder.dense_input(DY)));
        norm_result(binder)
    };
    let rows = result.count() / result.width();
    let temporary = binder.temporary(layer_norm::temporary_len(rows, result.width()));
    let outputs = vec![result, binder.output(1), binder.output(2)];

    let dx = FloatSlot::of(&outputs[0]);
    let sums = [outputs[1].slot(), outputs[2].slot()];
    binder.emit("LayerNormGrad", move |frame, workers| {
        let [scale, means, inverse_deviations] = saved.map(|slot| frame.read(slot));
        let dy = dy.map(|dy| dy.read(frame));
        let [dscale, dbias] = sums.map(|slot| frame.write(slot));
        let saved = layer_norm::Saved { x: x.read(frame), scale, means, inverse_deviations };
        let gradients = layer_norm::Gradients { dx: dx.write(frame), dscale, dbias };
        layer_norm::backward(workers, is_centred, saved, dy, frame.write(temporary), gradients);
    });
    outputs
}

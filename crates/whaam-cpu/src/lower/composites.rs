//! Composites that have kernels of their own.

use whaam_ir::{Composite, Result, bail};
use whaam_kernels::nn::{adam, layer_norm, softmax};
use whaam_kernels::recurrent::{self, Cell, Recurrent};

use super::{attention, conv, epilogue};
use crate::binder::{Binder, Emit};
use crate::frame::Slot;
use crate::view::{InMemory, View, row_major};

/// The first `N` inputs, row-major.
fn inputs<const N: usize>(b: &mut Binder<'_>) -> [Slot; N] {
    std::array::from_fn(|position| b.dense_input(position).slot())
}

/// Row-major memory for `N` outputs.
fn outputs<const N: usize>(b: &mut Binder<'_>) -> (Vec<View>, [Slot; N]) {
    let views: [View; N] = std::array::from_fn(|position| b.output(position));
    (views.to_vec(), views.each_ref().map(View::slot))
}

/// The memory of the first output, and where the input at `position` is unless it is that memory.
fn in_place(b: &mut Binder<'_>, position: usize) -> (Option<Slot>, View) {
    let order = row_major(b.input(position).rank());
    match b.overwritable(position, 0, &order).is_some() || !b.input(position).is_row_major() {
        true => (None, b.output_holding(position, 0, &order)),
        false => (Some(b.input(position).slot()), b.output(0)),
    }
}

pub(super) fn lower(b: &mut Binder<'_>, composite: &Composite) -> Result<Vec<View>> {
    Ok(match composite {
        Composite::Softmax => vec![softmax(b, false)],
        Composite::GuardedSoftmax => vec![softmax(b, true)],
        Composite::SoftmaxGrad => vec![softmax_grad(b)],
        Composite::CrossEntropy => cross_entropy(b),
        Composite::CrossEntropyGrad => vec![cross_entropy_grad(b)],
        &Composite::LayerNorm { epsilon, centred } => {
            layer_norm(b, layer_norm::Settings { epsilon: epsilon.0 as f32, is_centred: centred })
        }
        &Composite::LayerNormGrad { centred } => layer_norm_grad(b, centred),
        &Composite::Attention(form) => attention::forward(b, form),
        &Composite::AttentionGrad(form) => attention::backward(b, form),
        Composite::MaxPool(window) => conv::max_pool(b, window)?,
        Composite::MaxPoolGrad { window, .. } => vec![conv::max_pool_grad(b, window)?],
        Composite::Lstm => lstm(b),
        Composite::LstmGrad => lstm_grad(b),
        Composite::Gru => gru(b),
        Composite::GruGrad => gru_grad(b),
        Composite::Adam => epilogue::adam(b).unwrap_or_else(|| adam(b)),
        Composite::SparseAdam => sparse_adam(b),
        _ => bail!(Internal, "{composite:?} has no kernel"),
    })
}

fn softmax(b: &mut Binder<'_>, is_guarded: bool) -> View {
    let (x, output) = in_place(b, 0);
    let (width, out) = (output.width(), output.slot());
    b.emit("Softmax", 0, move |frame, workers| {
        softmax::softmax(workers, width, is_guarded, x.map(|x| frame.read(x)), frame.write(out));
    });
    output
}

fn softmax_grad(b: &mut Binder<'_>) -> View {
    let ([y], (dy, output)) = (inputs(b), in_place(b, 1));
    let (width, out) = (output.width(), output.slot());
    b.emit("SoftmaxGrad", 0, move |frame, workers| {
        softmax::softmax_grad(
            workers,
            width,
            frame.read(y),
            dy.map(|dy| frame.read(dy)),
            frame.write(out),
        );
    });
    output
}

fn cross_entropy(b: &mut Binder<'_>) -> Vec<View> {
    let (width, [logits, labels], (views, [out])) = (b.input(0).width(), inputs(b), outputs(b));
    b.emit("CrossEntropy", 0, move |frame, workers| {
        softmax::cross_entropy(
            workers,
            width,
            frame.read(logits),
            frame.read(labels),
            frame.write(out),
        );
    });
    views
}

fn cross_entropy_grad(b: &mut Binder<'_>) -> View {
    let (labels, dloss) = (b.dense_input(1).slot(), b.dense_input(2).slot());
    let (logits, output) = in_place(b, 0);
    let (width, out) = (output.width(), output.slot());
    b.emit("CrossEntropyGrad", 0, move |frame, workers| {
        let logits = logits.map(|logits| frame.read(logits));
        softmax::cross_entropy_grad(
            workers,
            width,
            logits,
            frame.read(labels),
            frame.read(dloss),
            frame.write(out),
        );
    });
    output
}

fn layer_norm(b: &mut Binder<'_>, settings: layer_norm::Settings) -> Vec<View> {
    let (operands, (views, results)) = (inputs(b), outputs(b));
    b.emit("LayerNorm", 0, move |frame, workers| {
        let [x, scale, bias] = operands.map(|slot| frame.read(slot));
        let [y, means, inverse_deviations] = results.map(|slot| frame.write(slot));
        let inputs = layer_norm::Inputs { x, scale, bias };
        let outputs = layer_norm::Outputs { y, means, inverse_deviations };
        layer_norm::forward(workers, settings, inputs, outputs);
    });
    views
}

fn layer_norm_grad(b: &mut Binder<'_>, is_centred: bool) -> Vec<View> {
    let (operands, (dy, dx)) = (inputs(b), in_place(b, 4));
    let temporary = b.temporary(layer_norm::temporary_len(dx.count() / dx.width(), dx.width()));
    let views = [dx, b.output(1), b.output(2)];
    let results = views.each_ref().map(View::slot);
    b.emit("LayerNormGrad", 0, move |frame, workers| {
        let [x, scale, means, inverse_deviations] = operands.map(|slot| frame.read(slot));
        let dy = dy.map(|dy| frame.read(dy));
        let [dx, dscale, dbias] = results.map(|slot| frame.write(slot));
        let saved = layer_norm::Saved { x, scale, means, inverse_deviations };
        let gradients = layer_norm::Gradients { dx, dscale, dbias };
        layer_norm::backward(workers, is_centred, saved, dy, frame.write(temporary), gradients);
    });
    views.to_vec()
}

fn recurrent(b: &mut Binder<'_>, cell: Cell, states: &[usize]) -> (Recurrent, Slot) {
    let plan = Recurrent { cell, steps: states[0], batch: states[1], hidden: states[2] };
    (plan, b.temporary(plan.temporary_len()))
}

fn lstm(b: &mut Binder<'_>) -> Vec<View> {
    let (operands, (views, results)) = (inputs(b), outputs(b));
    let (plan, temporary) = recurrent(b, Cell::Lstm, &views[0].shape);
    b.emit("Lstm", plan.flops(), move |frame, workers| {
        let [x, recurrence, h0, c0] = operands.map(|slot| frame.read(slot));
        let [hs, cs, gates] = results.map(|slot| frame.write(slot));
        let inputs = recurrent::Inputs { x, recurrence, h0, c0 };
        let outputs = recurrent::Outputs { hs, cs, gates };
        plan.forward(workers, inputs, frame.write(temporary), outputs);
    });
    views
}

fn lstm_grad(b: &mut Binder<'_>) -> Vec<View> {
    let (operands, (views, results)) = (inputs(b), outputs(b));
    let (plan, temporary) = recurrent(b, Cell::Lstm, &b.input(0).shape);
    b.emit("LstmGrad", plan.flops(), move |frame, workers| {
        let [dhs, dcs, gates, states, initial_state, recurrence] =
            operands.map(|slot| frame.read(slot));
        let [dx, dh0, dc0] = results.map(|slot| frame.write(slot));
        let inputs =
            recurrent::GradientInputs { dhs, dcs, gates, states, initial_state, recurrence };
        let gradients = recurrent::Gradients { dx, dh0, dc0 };
        plan.backward(workers, inputs, frame.write(temporary), gradients);
    });
    views
}

fn gru(b: &mut Binder<'_>) -> Vec<View> {
    let (operands, (views, results)) = (inputs(b), outputs(b));
    let (plan, temporary) = recurrent(b, Cell::Gru, &views[0].shape);
    b.emit("Gru", plan.flops(), move |frame, workers| {
        let [x, recurrence, h0] = operands.map(|slot| frame.read(slot));
        let [hs, gates] = results.map(|slot| frame.write(slot));
        let inputs = recurrent::Inputs { x, recurrence, h0, c0: &[] };
        let outputs = recurrent::Outputs { hs, cs: &mut [], gates };
        plan.forward(workers, inputs, frame.write(temporary), outputs);
    });
    views
}

fn gru_grad(b: &mut Binder<'_>) -> Vec<View> {
    let (operands, (views, results)) = (inputs(b), outputs(b));
    let (plan, temporary) = recurrent(b, Cell::Gru, &b.input(0).shape);
    b.emit("GruGrad", plan.flops(), move |frame, workers| {
        let [dhs, gates, states, initial_state, recurrence] = operands.map(|slot| frame.read(slot));
        let [dx, dh0] = results.map(|slot| frame.write(slot));
        let inputs =
            recurrent::GradientInputs { dhs, dcs: &[], gates, states, initial_state, recurrence };
        let gradients = recurrent::Gradients { dx, dh0, dc0: &mut [] };
        plan.backward(workers, inputs, frame.write(temporary), gradients);
    });
    views
}

fn sparse_adam(b: &mut Binder<'_>) -> Vec<View> {
    let ([indices, rows, coefficients], table) =
        ([3, 4, 5].map(|position| b.dense_input(position).slot()), b.input(0));
    let (width, order) = (table.count() / table.shape[0], b.temporary(b.input(3).count()));
    let views =
        [0, 1, 2].map(|position| b.output_holding(position, position, &row_major(table.rank())));
    let state = views.each_ref().map(View::slot);
    b.emit("SparseAdam", 0, move |frame, workers| {
        let gradient =
            adam::SparseGradient { indices: frame.read(indices), rows: frame.read(rows), width };
        adam::update_rows(
            workers,
            frame.read(coefficients)[0],
            gradient,
            frame.write(order),
            state.map(|slot| frame.write(slot)).into(),
        );
    });
    views.to_vec()
}

fn adam(b: &mut Binder<'_>) -> Vec<View> {
    let order = b.input(0).order();
    let (gradient, coefficients) = (b.dense(&b.input(3), &order).slot(), b.dense_input(4).slot());
    let views = [0, 1, 2].map(|position| b.output_holding(position, position, &order));
    let state = views.each_ref().map(View::slot);
    b.emit("Adam", 0, move |frame, workers| {
        adam::update(
            workers,
            frame.read(coefficients)[0],
            frame.read(gradient),
            state.map(|slot| frame.write(slot)).into(),
        );
    });
    views.to_vec()
}

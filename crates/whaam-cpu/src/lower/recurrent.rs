//! LSTM and GRU layers and their gradients. One kernel runs all time steps of a layer.
//!
//! Both cells share that kernel. A GRU has no cell state, and passes empty slices in its place.

use whaam_compile::bind::View;
use whaam_kernels::recurrent::{Cell, GradientInputs, Gradients, Inputs, Outputs, Recurrent};

use super::Binder;
use super::emit::Emit;
use crate::view::InMemory;

/// The sizes of a layer whose sequence of states is `[steps, examples, hidden]`.
fn plan(cell: Cell, states: &View) -> Recurrent {
    Recurrent { cell, steps: states.shape[0], batch: states.shape[1], hidden: states.shape[2] }
}

/// Row-major memory for the first `N` outputs.
fn outputs<const N: usize>(binder: &mut Binder<'_>) -> [View; N] {
    std::array::from_fn(|position| binder.output(position))
}

pub(super) fn lstm(binder: &mut Binder<'_>) -> Vec<View> {
    let operands = binder.row_major_inputs();
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Lstm, &outputs[0]);
    let temporary = binder.temporary(plan.temporary_len());

    binder.emit_with_flops("Lstm", plan.flops(), move |frame, workers| {
        let [x, recurrence, h0, c0] = operands.map(|slot| frame.read(slot));
        let [hs, cs, gates] = results.map(|slot| frame.write(slot));
        let inputs = Inputs { x, recurrence, h0, c0 };
        plan.forward(workers, inputs, frame.write(temporary), Outputs { hs, cs, gates });
    });
    outputs.into()
}

pub(super) fn lstm_grad(binder: &mut Binder<'_>) -> Vec<View> {
    let operands = binder.row_major_inputs();
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Lstm, &binder.input(0));
    let temporary = binder.temporary(plan.temporary_len());

    binder.emit_with_flops("LstmGrad", plan.flops(), move |frame, workers| {
        let [dhs, dcs, gates, states, initial_state, recurrence] =
            operands.map(|slot| frame.read(slot));
        let [dx, dh0, dc0] = results.map(|slot| frame.write(slot));
        let inputs = GradientInputs { dhs, dcs, gates, states, initial_state, recurrence };
        plan.backward(workers, inputs, frame.write(temporary), Gradients { dx, dh0, dc0 });
    });
    outputs.into()
}

pub(super) fn gru(binder: &mut Binder<'_>) -> Vec<View> {
    let operands = binder.row_major_inputs();
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Gru, &outputs[0]);
    let temporary = binder.temporary(plan.temporary_len());

    binder.emit_with_flops("Gru", plan.flops(), move |frame, workers| {
        let [x, recurrence, h0] = operands.map(|slot| frame.read(slot));
        let [hs, gates] = results.map(|slot| frame.write(slot));
        let inputs = Inputs { x, recurrence, h0, c0: &[] };
        plan.forward(workers, inputs, frame.write(temporary), Outputs { hs, cs: &mut [], gates });
    });
    outputs.into()
}

pub(super) fn gru_grad(binder: &mut Binder<'_>) -> Vec<View> {
    let operands = binder.row_major_inputs();
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Gru, &binder.input(0));
    let temporary = binder.temporary(plan.temporary_len());

    binder.emit_with_flops("GruGrad", plan.flops(), move |frame, workers| {
        let [dhs, gates, states, initial_state, recurrence] = operands.map(|slot| frame.read(slot));
        let [dx, dh0] = results.map(|slot| frame.write(slot));
        let inputs = GradientInputs { dhs, dcs: &[], gates, states, initial_state, recurrence };
        plan.backward(workers, inputs, frame.write(temporary), Gradients { dx, dh0, dc0: &mut [] });
    });
    outputs.into()
}

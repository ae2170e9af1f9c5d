//! LSTM and GRU layers and their gradients. One kernel runs all time steps of a layer.
//!
//! Both cells share that kernel. A GRU has no cell state, and passes empty slices in its place.

use whaam_compile::bind::View;
use whaam_kernels::recurrent::{
    Cell, GradientInputs, Gradients, Inputs, Outputs, Recurrent, StridedStates, Weight,
};

use super::emit::Emit;
use super::{Binder, prepacked};
use crate::frame::{Frame, Slot};
use crate::view::{InMemory, has_negative_stride};

/// The position of the recurrent weight among a forward pass's inputs.
pub(super) const WEIGHT: usize = 1;

/// Where a forward pass finds its recurrent weight.
#[derive(Clone, Copy)]
enum WeightSlots {
    RowMajor { weight: Slot, temporary: Slot },
    Packed(Slot),
}

impl WeightSlots {
    fn new(binder: &mut Binder<'_>, plan: &Recurrent) -> Self {
        if prepacked::packed_input(binder, WEIGHT).is_some() {
            return Self::Packed(binder.input(WEIGHT).whole_buffer());
        }
        let weight = binder.row_major_input(WEIGHT);
        Self::RowMajor { weight, temporary: binder.temporary(plan.temporary_len()) }
    }

    fn lend<'f>(self, frame: &'f Frame<'_>) -> Weight<'f> {
        match self {
            Self::RowMajor { weight, temporary } => {
                Weight::RowMajor { weight: frame.read(weight), temporary: frame.write(temporary) }
            }
            Self::Packed(packed) => Weight::Packed(frame.read(packed)),
        }
    }
}

/// Where a backward pass finds the gradient of a sequence of states.
#[derive(Clone, Copy)]
struct GradientSlot {
    buffer: Slot,
    offset: usize,
    step_stride: usize,
    sequence_stride: usize,
}

impl GradientSlot {
    /// The input at `position`, copied only if its rows are not contiguous. A row that it repeats is
    /// copied once, so the zeros for an unused output are never written out in full.
    fn new(binder: &mut Binder<'_>, position: usize) -> Self {
        let mut view = binder.input(position);
        if view.strides[2] != 1 || has_negative_stride(&view) {
            let mut distinct = view.clone();
            for axis in 0..2 {
                if view.strides[axis] == 0 {
                    distinct = distinct.sliced(axis, 0, 1, 1);
                }
            }
            view = binder.copied(&distinct, &[0, 1, 2]).broadcast(&view.shape);
        }
        Self {
            buffer: view.whole_buffer(),
            offset: view.offset,
            step_stride: view.strides[0] as usize,
            sequence_stride: view.strides[1] as usize,
        }
    }

    fn lend<'f>(self, frame: &'f Frame<'_>) -> StridedStates<'f> {
        let Self { buffer, offset, step_stride, sequence_stride } = self;
        StridedStates { data: &frame.read(buffer)[offset..], step_stride, sequence_stride }
    }
}

/// The sizes of a layer whose sequence of states is `[steps, examples, hidden]`.
fn plan(cell: Cell, states: &View) -> Recurrent {
    Recurrent { cell, steps: states.shape[0], batch: states.shape[1], hidden: states.shape[2] }
}

/// Row-major memory for the first `N` outputs.
fn outputs<const N: usize>(binder: &mut Binder<'_>) -> [View; N] {
    std::array::from_fn(|position| binder.output(position))
}

pub(super) fn lstm(binder: &mut Binder<'_>) -> Vec<View> {
    let operands = [0, 2, 3].map(|position| binder.row_major_input(position));
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Lstm, &outputs[0]);
    let weight = WeightSlots::new(binder, &plan);

    binder.emit_with_flops("Lstm", plan.flops(), move |frame, workers| {
        let recurrence = weight.lend(frame);
        let [x, h0, c0] = operands.map(|slot| frame.read(slot));
        let [hs, cs, gates] = results.map(|slot| frame.write(slot));
        let inputs = Inputs { x, recurrence, h0, c0 };
        plan.forward(workers, inputs, Outputs { hs, cs, gates });
    });
    outputs.into()
}

pub(super) fn lstm_grad(binder: &mut Binder<'_>) -> Vec<View> {
    let gradients = [0, 1].map(|position| GradientSlot::new(binder, position));
    let operands = [2, 3, 4, 5].map(|position| binder.row_major_input(position));
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Lstm, &binder.input(0));
    let temporary = binder.temporary(plan.temporary_len());

    binder.emit_with_flops("LstmGrad", plan.flops(), move |frame, workers| {
        let [dhs, dcs] = gradients.map(|gradient| gradient.lend(frame));
        let [gates, states, initial_state, recurrence] = operands.map(|slot| frame.read(slot));
        let [dx, dh0, dc0] = results.map(|slot| frame.write(slot));
        let inputs = GradientInputs { dhs, dcs, gates, states, initial_state, recurrence };
        plan.backward(workers, inputs, frame.write(temporary), Gradients { dx, dh0, dc0 });
    });
    outputs.into()
}

pub(super) fn gru(binder: &mut Binder<'_>) -> Vec<View> {
    let operands = [0, 2].map(|position| binder.row_major_input(position));
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Gru, &outputs[0]);
    let weight = WeightSlots::new(binder, &plan);

    binder.emit_with_flops("Gru", plan.flops(), move |frame, workers| {
        let recurrence = weight.lend(frame);
        let [x, h0] = operands.map(|slot| frame.read(slot));
        let [hs, gates] = results.map(|slot| frame.write(slot));
        let inputs = Inputs { x, recurrence, h0, c0: &[] };
        plan.forward(workers, inputs, Outputs { hs, cs: &mut [], gates });
    });
    outputs.into()
}

pub(super) fn gru_grad(binder: &mut Binder<'_>) -> Vec<View> {
    let gradient = GradientSlot::new(binder, 0);
    let operands = [1, 2, 3, 4].map(|position| binder.row_major_input(position));
    let outputs = outputs(binder);
    let results = outputs.each_ref().map(View::slot);
    let plan = plan(Cell::Gru, &binder.input(0));
    let temporary = binder.temporary(plan.temporary_len());

    binder.emit_with_flops("GruGrad", plan.flops(), move |frame, workers| {
        let dhs = gradient.lend(frame);
        let dcs = StridedStates::default();
        let [gates, states, initial_state, recurrence] = operands.map(|slot| frame.read(slot));
        let [dx, dh0] = results.map(|slot| frame.write(slot));
        let inputs = GradientInputs { dhs, dcs, gates, states, initial_state, recurrence };
        plan.backward(workers, inputs, frame.write(temporary), Gradients { dx, dh0, dc0: &mut [] });
    });
    outputs.into()
}

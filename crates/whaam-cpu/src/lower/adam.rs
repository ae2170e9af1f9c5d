//! Adam's update of a weight and its two moments, which are the first three inputs and the outputs.
//! The kernels always work in place: on the state itself, or on a copy if that must be kept.

use whaam_compile::bind::{View, row_major};
use whaam_kernels::nn::adam;

use super::emit::Emit;
use super::{Binder, epilogue};
use crate::view::InMemory;

// The positions of the other inputs of the dense form.
pub(super) const GRADIENT: usize = 3;
pub(super) const COEFFICIENTS: usize = 4;

/// Memory that holds the weight and its moments in the layout `order`, and may be overwritten.
fn state(binder: &mut Binder<'_>, order: &[usize]) -> [View; 3] {
    [0, 1, 2].map(|position| binder.output_holding(position, position, order))
}

/// The update for a gradient that has the weight's shape.
pub(super) fn dense(binder: &mut Binder<'_>) -> Vec<View> {
    if let Some(outputs) = epilogue::try_append_adam(binder) {
        return outputs;
    }
    // The update is elementwise, so any layout will do if all four tensors share it.
    let order = binder.input(0).order();
    let gradient = binder.dense(&binder.input(GRADIENT), &order).slot();
    let coefficients = binder.row_major_input(COEFFICIENTS);
    let outputs = state(binder, &order);

    let state = outputs.each_ref().map(View::slot);
    binder.emit("Adam", move |frame, workers| {
        let state = state.map(|slot| frame.write(slot)).into();
        adam::update(workers, frame.read(coefficients)[0], frame.read(gradient), state);
    });
    outputs.into()
}

/// The update of an embedding table, whose gradient is given as indices and a row for each.
pub(super) fn sparse(binder: &mut Binder<'_>) -> Vec<View> {
    let indices = binder.row_major_input(3);
    let rows = binder.row_major_input(4);
    let coefficients = binder.row_major_input(5);
    let table = binder.input(0);
    let width = table.count() / table.shape[0];
    // The kernel sorts the gradient's rows by index here.
    let sorted_rows = binder.temporary(binder.input(3).count());
    let outputs = state(binder, &row_major(table.rank()));

    let state = outputs.each_ref().map(View::slot);
    binder.emit("SparseAdam", move |frame, workers| {
        let coefficients = frame.read(coefficients)[0];
        let gradient =
            adam::SparseGradient { indices: frame.read(indices), rows: frame.read(rows), width };
        let state = state.map(|slot| frame.write(slot)).into();
        adam::update_rows(workers, coefficients, gradient, frame.write(sorted_rows), state);
    });
    outputs.into()
}

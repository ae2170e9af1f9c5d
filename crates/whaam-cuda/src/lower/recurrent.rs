//! LSTM and GRU layers and their gradients. Each time step takes one matmul with the recurrent
//! weights, and one kernel that is generated from the cell's formulas in `whaam_ir::cell`.
//!
//! Sequences are `[steps, examples, width]`. One step keeps the first axis at length 1, so it is also
//! a batch of one matrix. Gates lie side by side in the last axis.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, Result, Val, cell};

use super::Binder;
use super::fusion::emit_formula;
use super::matmul::{MatMulViews, emit_matmul, transposed, zeros};

/// The step of `sequence` at `time`.
fn step(sequence: &View, time: usize) -> View {
    sequence.sliced(0, time, 1, 1)
}

/// The state before the step at `time`, which for the first step is `initial`.
fn state_before(states: &View, initial: &View, time: usize) -> View {
    if time == 0 { as_step(initial) } else { step(states, time - 1) }
}

/// A matrix as a sequence of one step.
fn as_step(matrix: &View) -> View {
    matrix.broadcast(&[&[1], &matrix.shape[..]].concat())
}

/// Cuts the last axis of a step into `count` gates.
fn split_gates(gates: &View, count: usize) -> Vec<View> {
    let width = gates.width() / count;
    (0..count).map(|gate| gates.sliced(2, gate * width, width, 1)).collect()
}

fn inputs<const N: usize>(binder: &Binder<'_>) -> [View; N] {
    std::array::from_fn(|position| binder.input(position))
}

fn outputs<const N: usize>(binder: &mut Binder<'_>) -> [View; N] {
    std::array::from_fn(|position| binder.output(position))
}

/// The operands of a formula as an array, so that a pattern can name them.
fn named<'b, const N: usize>(operands: &[Val<'b>]) -> [Val<'b>; N] {
    operands.try_into().expect("a formula gets one value for each operand")
}

/// `result = left * right + addend`. It stays in f32, since errors would add up over the steps.
fn multiply(
    binder: &mut Binder<'_>,
    left: &View,
    right: &View,
    addend: Option<&View>,
    result: &View,
) {
    emit_matmul(binder, DType::F32, MatMulViews { left, right, addend, result });
}

pub(super) fn lstm(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [input_sums, recurrence, h0, c0] = inputs(binder);
    let [hs, cs, all_gates] = outputs(binder);
    let weights = transposed(&as_step(&recurrence));

    for time in 0..input_sums.shape[0] {
        // The gates' sums go where the gates will be, and the cell activates them in place.
        let gates = step(&all_gates, time);
        let previous_h = state_before(&hs, &h0, time);
        multiply(binder, &previous_h, &weights, Some(&step(&input_sums, time)), &gates);

        let mut operands = split_gates(&gates, 4);
        operands.push(state_before(&cs, &c0, time));
        let mut targets = vec![step(&hs, time), step(&cs, time)];
        targets.extend(split_gates(&gates, 4));
        emit_formula(binder, "Lstm", &operands, &targets, &|_, operands| {
            Ok(cell::lstm(named(operands)).into())
        })?;
    }
    Ok(vec![hs, cs, all_gates])
}

pub(super) fn lstm_grad(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [dhs, dcs, all_gates, cs, c0, recurrence] = inputs(binder);
    let [dsums, dh0, dc0] = outputs(binder);
    // The gradients that pass from step to step live in dh0 and dc0, which they are in the end.
    let carried_dh = as_step(&dh0);
    let carried_dc = as_step(&dc0);
    let no_gradient = zeros(binder, &carried_dh.shape)?;
    let mut from_later_steps = [no_gradient.clone(), no_gradient];

    for time in (0..all_gates.shape[0]).rev() {
        let step_dsums = step(&dsums, time);
        let mut operands = from_later_steps.to_vec();
        operands.extend([step(&dhs, time), step(&dcs, time)]);
        operands.extend([step(&cs, time), state_before(&cs, &c0, time)]);
        operands.extend(split_gates(&step(&all_gates, time), 4));
        let mut targets = split_gates(&step_dsums, 4);
        targets.push(carried_dc.clone());
        emit_formula(binder, "LstmGrad", &operands, &targets, &|_, operands| {
            let [later_dh, later_dc, dh, dc, c, previous_c, gates @ ..] = named::<10>(operands);
            Ok(cell::lstm_grad([later_dh + dh, later_dc + dc], [c, previous_c], gates).into())
        })?;

        multiply(binder, &step_dsums, &as_step(&recurrence), None, &carried_dh);
        from_later_steps = [carried_dh.clone(), carried_dc.clone()];
    }
    Ok(vec![dsums, dh0, dc0])
}

pub(super) fn gru(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [input_sums, recurrence, h0] = inputs(binder);
    let [hs, saved_terms] = outputs(binder);
    let weights = transposed(&as_step(&recurrence));
    let recurrent_shape = [1, input_sums.shape[1], recurrence.shape[0]];
    let recurrent_sums = binder.allocate(DType::F32, &recurrent_shape, &row_major(3));

    for time in 0..input_sums.shape[0] {
        let previous_h = state_before(&hs, &h0, time);
        multiply(binder, &previous_h, &weights, None, &recurrent_sums);

        let mut operands = split_gates(&step(&input_sums, time), 4);
        operands.extend(split_gates(&recurrent_sums, 3));
        operands.push(previous_h);
        let mut targets = vec![step(&hs, time)];
        targets.extend(split_gates(&step(&saved_terms, time), 4));
        emit_formula(binder, "Gru", &operands, &targets, &|_, operands| {
            let from_input = named(&operands[..4]);
            let from_state = named(&operands[4..7]);
            let previous_h = operands[7];
            Ok(cell::gru(from_input, from_state, previous_h).into())
        })?;
    }
    Ok(vec![hs, saved_terms])
}

pub(super) fn gru_grad(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [dhs, saved_terms, hs, h0, recurrence] = inputs(binder);
    let [dsums, dh0] = outputs(binder);
    // The gradient that passes from step to step lives in dh0, which it is in the end.
    let carried_dh = as_step(&dh0);
    let mut from_later_steps = zeros(binder, &carried_dh.shape)?;

    for time in (0..saved_terms.shape[0]).rev() {
        let step_dsums = step(&dsums, time);
        let mut operands = vec![from_later_steps, step(&dhs, time), state_before(&hs, &h0, time)];
        operands.extend(split_gates(&step(&saved_terms, time), 4));
        let mut targets = split_gates(&step_dsums, 4);
        targets.push(carried_dh.clone());
        emit_formula(binder, "GruGrad", &operands, &targets, &|_, operands| {
            let [later_dh, dh, previous_h, terms @ ..] = named::<7>(operands);
            Ok(cell::gru_grad(later_dh + dh, previous_h, terms).into())
        })?;

        // Only the first three of the four terms depend on the recurrent weights.
        let recurrent_dsums = step_dsums.sliced(2, 0, recurrence.shape[0], 1);
        multiply(binder, &recurrent_dsums, &as_step(&recurrence), Some(&carried_dh), &carried_dh);
        from_later_steps = carried_dh.clone();
    }
    Ok(vec![dsums, dh0])
}

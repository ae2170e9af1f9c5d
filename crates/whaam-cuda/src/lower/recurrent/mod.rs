//! LSTM and GRU layers and their gradients, as time steps over the cells' formulas in
//! `whaam_ir::cell`.
//!
//! Sequences are `[steps, examples, width]`. One step keeps the first axis at length 1, so it is also
//! a batch of one matrix. Gates lie side by side in the last axis.

mod time_loop;

use whaam_compile::bind::{View, row_major};
use whaam_ir::{Result, Val, cell};

use self::time_loop::{Cell, TimeLoop};
use super::matmul::{transposed, zeros};
use super::{Binder, narrow};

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

/// The operands of a formula as an array, so that a pattern can name them.
fn named<'b, const N: usize>(operands: &[Val<'b>]) -> [Val<'b>; N] {
    operands.try_into().expect("a formula gets one value for each operand")
}

pub(super) fn lstm(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [input_sums, recurrence, h0, c0] = inputs(binder);
    let hs = narrow::output_in(binder, 0, &row_major(3));
    let cs = binder.output(1);
    let mut time_loop = TimeLoop::new(binder, &as_step(&recurrence), &as_step(&h0))?;
    let all_gates = time_loop.saved_gates(binder, 2);
    time_loop.start_from(binder, &as_step(&h0))?;

    for time in 0..input_sums.shape[0] {
        let mut operands = split_gates(&step(&input_sums, time), 4);
        operands.push(state_before(&cs, &c0, time));
        let mut targets = vec![step(&hs, time), step(&cs, time)];
        targets.extend(split_gates(&step(&all_gates, time), 4));
        let cell = Cell {
            operands,
            targets,
            formula: &|from_state, operands| {
                let [i, o, f, g] = [0, 1, 2, 3].map(|gate| operands[gate] + from_state[gate]);
                let previous_c = operands[4];
                cell::lstm([i, o, f, g, previous_c]).into()
            },
        };
        time_loop.step(binder, cell, step(&hs, time))?;
    }
    Ok(vec![hs, cs, all_gates])
}

pub(super) fn lstm_grad(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [dhs, dcs, all_gates, cs, c0, recurrence] = inputs(binder);
    let dsums = narrow::output_in(binder, 0, &row_major(3));
    let dh0 = binder.output(1);
    let dc0 = binder.output(2);
    // The gradient of the cell passes from step to step in dc0, which it is in the end.
    let carried_dc = as_step(&dc0);
    let mut later_dc = zeros(binder, &carried_dc.shape)?;
    let mut time_loop = TimeLoop::new(binder, &transposed(&as_step(&recurrence)), &carried_dc)?;

    for time in (0..all_gates.shape[0]).rev() {
        let mut operands = vec![later_dc, step(&dhs, time), step(&dcs, time)];
        operands.extend([step(&cs, time), state_before(&cs, &c0, time)]);
        operands.extend(split_gates(&step(&all_gates, time), 4));
        let mut targets = split_gates(&step(&dsums, time), 4);
        targets.push(carried_dc.clone());
        let cell = Cell {
            operands,
            targets,
            formula: &|later_dh, operands| {
                let [later_dc, dh, dc, c, previous_c, gates @ ..] = named::<9>(operands);
                cell::lstm_grad([later_dh[0] + dh, later_dc + dc], [c, previous_c], gates).into()
            },
        };
        time_loop.step(binder, cell, step(&dsums, time))?;
        later_dc = carried_dc.clone();
    }
    if binder.is_read(1) {
        time_loop.finish(binder, None, &as_step(&dh0));
    }
    Ok(vec![dsums, dh0, dc0])
}

pub(super) fn gru(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [input_sums, recurrence, h0] = inputs(binder);
    // Each output is mixed into the next, so it stays in f32.
    let hs = binder.output(0);
    let mut time_loop = TimeLoop::new(binder, &as_step(&recurrence), &as_step(&h0))?;
    let saved_terms = time_loop.saved_gates(binder, 1);
    time_loop.start_from(binder, &as_step(&h0))?;

    for time in 0..input_sums.shape[0] {
        let mut operands = split_gates(&step(&input_sums, time), 4);
        operands.push(state_before(&hs, &h0, time));
        let mut targets = vec![step(&hs, time)];
        targets.extend(split_gates(&step(&saved_terms, time), 4));
        let cell = Cell {
            operands,
            targets,
            formula: &|from_state, operands| {
                let [from_input @ .., previous_h] = named::<5>(operands);
                cell::gru(from_input, named(from_state), previous_h).into()
            },
        };
        time_loop.step(binder, cell, step(&hs, time))?;
    }
    Ok(vec![hs, saved_terms])
}

pub(super) fn gru_grad(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let [dhs, saved_terms, hs, h0, recurrence] = inputs(binder);
    let dsums = narrow::output_in(binder, 0, &row_major(3));
    let dh0 = binder.output(1);
    // The part of the gradient that bypasses the matmul passes from step to step in dh0.
    let carried_dh = as_step(&dh0);
    let mut later_dh = zeros(binder, &carried_dh.shape)?;
    let mut time_loop = TimeLoop::new(binder, &transposed(&as_step(&recurrence)), &carried_dh)?;

    for time in (0..saved_terms.shape[0]).rev() {
        let mut operands = vec![later_dh, step(&dhs, time), state_before(&hs, &h0, time)];
        operands.extend(split_gates(&step(&saved_terms, time), 4));
        let mut targets = split_gates(&step(&dsums, time), 4);
        targets.push(carried_dh.clone());
        let cell = Cell {
            operands,
            targets,
            formula: &|through_matmul, operands| {
                let [bypassing, dh, previous_h, terms @ ..] = named::<7>(operands);
                cell::gru_grad(through_matmul[0] + bypassing + dh, previous_h, terms).into()
            },
        };
        // Only the first three of the four terms depend on the recurrent weights.
        let recurrent_dsums = step(&dsums, time).sliced(2, 0, recurrence.shape[0], 1);
        time_loop.step(binder, cell, recurrent_dsums)?;
        later_dh = carried_dh.clone();
    }
    if binder.is_read(1) {
        time_loop.finish(binder, Some(&carried_dh), &carried_dh);
    }
    Ok(vec![dsums, dh0])
}

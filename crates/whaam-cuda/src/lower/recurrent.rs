//! Recurrent layers: for each step one product, and one kernel for the cell.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, Result, cell};

use super::Binder;
use super::group::compute;
use super::product::{multiply, zeros};

fn step(sequence: &View, at: usize) -> View {
    sequence.sliced(0, at, 1, 1)
}

/// The state before the step `at`.
fn earlier(sequence: &View, first: &View, at: usize) -> View {
    at.checked_sub(1).map_or_else(|| lifted(first), |at| step(sequence, at))
}

/// A matrix as a sequence of one step.
fn lifted(matrix: &View) -> View {
    matrix.broadcast(&[&[1], &matrix.shape[..]].concat())
}

fn chunks(view: &View, count: usize) -> Vec<View> {
    let width = view.width() / count;
    (0..count).map(|part| view.sliced(2, part * width, width, 1)).collect()
}

fn outputs<const N: usize>(b: &mut Binder<'_>) -> [View; N] {
    std::array::from_fn(|position| b.output(position))
}

fn inputs<const N: usize>(b: &Binder<'_>) -> [View; N] {
    std::array::from_fn(|position| b.input(position))
}

fn array<T: Copy, const N: usize>(values: &[T]) -> [T; N] {
    std::array::from_fn(|at| values[at])
}

pub(super) fn lstm(b: &mut Binder<'_>) -> Result<Vec<View>> {
    let ([x, recurrence, h0, c0], [hs, cs, gates]) = (inputs(b), outputs(b));
    let recurrence = lifted(&recurrence).permuted(&[0, 2, 1]);
    for at in 0..x.shape[0] {
        let own = step(&gates, at);
        multiply(b, DType::F32, [&earlier(&hs, &h0, at), &recurrence], Some(&step(&x, at)), &own);
        let operands = [chunks(&own, 4), vec![earlier(&cs, &c0, at)]].concat();
        let targets = [vec![step(&hs, at), step(&cs, at)], chunks(&own, 4)].concat();
        compute(b, "Lstm", [&operands, &targets], |_, x| Ok(cell::lstm(array(x)).into()))?;
    }
    Ok(vec![hs, cs, gates])
}

pub(super) fn lstm_grad(b: &mut Binder<'_>) -> Result<Vec<View>> {
    let ([dhs, dcs, gates, cs, c0, recurrence], [dx, dh0, dc0]) = (inputs(b), outputs(b));
    let carried = [lifted(&dh0), lifted(&dc0)];
    let mut later = vec![zeros(b, &carried[0].shape)?; 2];
    for at in (0..gates.shape[0]).rev() {
        let own = vec![step(&dhs, at), step(&dcs, at), step(&cs, at), earlier(&cs, &c0, at)];
        let operands = [later, own, chunks(&step(&gates, at), 4)].concat();
        let targets = [chunks(&step(&dx, at), 4), vec![carried[1].clone()]].concat();
        compute(b, "LstmGrad", [&operands, &targets], |_, x| {
            Ok(cell::lstm_grad([x[0] + x[2], x[1] + x[3]], [x[4], x[5]], array(&x[6..])).into())
        })?;
        multiply(b, DType::F32, [&step(&dx, at), &lifted(&recurrence)], None, &carried[0]);
        later = carried.to_vec();
    }
    Ok(vec![dx, dh0, dc0])
}

pub(super) fn gru(b: &mut Binder<'_>) -> Result<Vec<View>> {
    let ([x, recurrence, h0], [hs, terms]) = (inputs(b), outputs(b));
    let products = b.allocate(DType::F32, &[1, x.shape[1], recurrence.shape[0]], &row_major(3));
    for at in 0..x.shape[0] {
        let h = earlier(&hs, &h0, at);
        multiply(b, DType::F32, [&h, &lifted(&recurrence).permuted(&[0, 2, 1])], None, &products);
        let operands = [chunks(&step(&x, at), 4), chunks(&products, 3), vec![h]].concat();
        let targets = [vec![step(&hs, at)], chunks(&step(&terms, at), 4)].concat();
        compute(b, "Gru", [&operands, &targets], |_, x| {
            Ok(cell::gru(array(x), array(&x[4..]), x[7]).into())
        })?;
    }
    Ok(vec![hs, terms])
}

pub(super) fn gru_grad(b: &mut Binder<'_>) -> Result<Vec<View>> {
    let ([dhs, terms, hs, h0, recurrence], [dx, dh0]) = (inputs(b), outputs(b));
    let carried = lifted(&dh0);
    let mut later = zeros(b, &carried.shape)?;
    for at in (0..terms.shape[0]).rev() {
        let operands =
            [vec![later, step(&dhs, at), earlier(&hs, &h0, at)], chunks(&step(&terms, at), 4)]
                .concat();
        let targets = [chunks(&step(&dx, at), 4), vec![carried.clone()]].concat();
        compute(b, "GruGrad", [&operands, &targets], |_, x| {
            Ok(cell::gru_grad(x[0] + x[1], x[2], array(&x[3..])).into())
        })?;
        let multiplied = step(&dx, at).sliced(2, 0, recurrence.shape[0], 1);
        multiply(b, DType::F32, [&multiplied, &lifted(&recurrence)], Some(&carried), &carried);
        later = carried.clone();
    }
    Ok(vec![dx, dh0])
}

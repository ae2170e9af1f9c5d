//! The type rules of ops that move elements: views, joins, gathers, scatters and windows.
//!
//! An op that writes elements back, such as a scatter, takes just what its reading twin gives. So
//! its rule is that of the twin, applied to the destination.

use super::{expect_axis, expect_type, is_too_short, replace_axis};
use crate::op::window::{output_shape, tap_count};
use crate::{DType, Dim, Result, Shape, Span, TensorType, Window, element_count, ensure};

pub(super) fn reshape(x: &TensorType, shape: &[Dim]) -> Result<TensorType> {
    let clashes = element_count(shape).contradicts(element_count(&x.shape));
    ensure!(!clashes, Model, "cannot reshape {:?} to {shape:?}", x.shape);
    Ok(x.with_shape(shape))
}

pub(super) fn permute(x: &TensorType, axes: &[usize]) -> Result<TensorType> {
    let is_permutation = axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis));
    ensure!(is_permutation, Model, "{axes:?} is no permutation of the axes of {x}");
    Ok(x.with_shape(axes.iter().map(|&axis| x.shape[axis]).collect::<Shape>()))
}

pub(super) fn slice(x: &TensorType, span: &Span) -> Result<TensorType> {
    let axis = span.axis;
    let result = replace_axis(x, axis, &[span.len])?;
    let last = span.start + (span.len - 1) * span.step;
    // An empty span reads nothing, so it may start anywhere.
    if let Some(1..) = span.len.known()
        && let Some(first) = span.start.known()
        && let Some(last) = last.known()
        && let Some(len) = x.shape[axis].known()
    {
        let is_inside = (0..len).contains(&first) && (0..len).contains(&last);
        ensure!(is_inside, Model, "positions {first} to {last} are outside axis {axis} of {x}");
    }
    Ok(result)
}

/// There is at least one part.
pub(super) fn concat(parts: &[&TensorType], axis: usize) -> Result<TensorType> {
    let first = parts[0];
    let mut total = Dim::ZERO;
    for part in parts {
        expect_axis(part, axis)?;
        let len = part.shape[axis];
        expect_type(part, &replace_axis(first, axis, &[len])?)?;
        total = total + len;
    }
    replace_axis(first, axis, &[total])
}

pub(super) fn dynamic_slice(
    x: &TensorType,
    starts: &TensorType,
    axes: &[usize],
    sizes: &[Dim],
) -> Result<TensorType> {
    expect_type(starts, &TensorType::known(DType::I64, &[axes.len()]))?;
    let are_distinct = (0..axes.len()).all(|index| !axes[..index].contains(&axes[index]));
    ensure!(
        are_distinct && sizes.len() == axes.len(),
        Model,
        "expected distinct axes and a size for each"
    );

    let mut window = x.clone();
    for (&axis, &size) in axes.iter().zip(sizes) {
        window = replace_axis(&window, axis, &[size])?;
        let fits = !is_too_short(x.shape[axis], size);
        ensure!(fits, Model, "a window of {size} does not fit axis {axis} of {x}");
    }
    Ok(window)
}

pub(super) fn dynamic_update(
    x: &TensorType,
    starts: &TensorType,
    axes: &[usize],
    update: &TensorType,
) -> Result<TensorType> {
    // An axis that the update lacks leaves too few sizes, which the slice's rule reports.
    let sizes: Shape = axes.iter().filter_map(|&axis| update.shape.get(axis).copied()).collect();
    expect_type(update, &dynamic_slice(x, starts, axes, &sizes)?)?;
    Ok(x.clone())
}

pub(super) fn gather(x: &TensorType, indices: &TensorType, axis: usize) -> Result<TensorType> {
    ensure!(indices.dtype == DType::I64, Model, "expected int64 indices, found {indices}");
    replace_axis(x, axis, &indices.shape)
}

pub(super) fn scatter(
    x: &TensorType,
    indices: &TensorType,
    updates: &TensorType,
    axis: usize,
) -> Result<TensorType> {
    expect_type(updates, &gather(x, indices, axis)?)?;
    Ok(x.clone())
}

pub(super) fn unfold(x: &TensorType, window: &Window) -> Result<TensorType> {
    let mut shape = output_shape(window, &x.shape)?;
    shape.insert(2, tap_count(window));
    Ok(x.with_shape(shape))
}

pub(super) fn fold(taps: &TensorType, window: &Window, shape: &[Dim]) -> Result<TensorType> {
    let result = taps.with_shape(shape);
    expect_type(taps, &unfold(&result, window)?)?;
    Ok(result)
}

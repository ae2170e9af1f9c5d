//! Ops that move elements without looking at them. They copy bytes, so one function serves every type.
//!
//! Each op is a rule for offsets, handed to one of two loops. [`read_from`] fetches each element of
//! the result from an operand, and [`write_into`] sends each element of an operand to the result.

use whaam_ir::{
    Binary, Combine, DType, Dim, IndexKind, Result, Span, Tensor, Window, inverse_permutation,
};

use super::elementwise;
use crate::index::{self, GatherMap, WindowMap, for_each_index};

fn copy_element(target: &mut [u8], to: usize, source: &Tensor, from: usize) {
    let size = source.dtype().size();
    target[to * size..][..size].copy_from_slice(&source.bytes()[from * size..][..size]);
}

/// Overwrites each element of `result` with the element of `source` that `source_offset` gives for
/// its index. Where that is `None`, the element stays.
fn read_from(
    source: &Tensor,
    mut result: Tensor,
    source_offset: &dyn Fn(&[usize]) -> Option<usize>,
) -> Result<Tensor> {
    let shape = result.shape().to_vec();
    let bytes = result.bytes_mut()?;
    for_each_index(&shape, |offset, index| {
        if let Some(from) = source_offset(index) {
            copy_element(bytes, offset, source, from);
        }
    });
    Ok(result)
}

/// Writes each element of `source` to the offset in `result` that `target_offset` gives for its index.
fn write_into(
    mut result: Tensor,
    source: &Tensor,
    target_offset: &dyn Fn(&[usize]) -> usize,
) -> Result<Tensor> {
    let bytes = result.bytes_mut()?;
    for_each_index(source.shape(), |offset, index| {
        copy_element(bytes, target_offset(index), source, offset);
    });
    Ok(result)
}

/// A tensor whose axis `i` is axis `axes[i]` of `x`.
pub fn permute(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let shape: Vec<_> = axes.iter().map(|&axis| x.shape()[axis]).collect();
    let inverse = inverse_permutation(axes);
    read_from(x, Tensor::zeros(x.dtype(), &shape)?, &|index| {
        Some(index::offset_by(x.shape(), |axis| index[inverse[axis]]))
    })
}

pub(super) fn broadcast(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let zeros = Tensor::zeros(x.dtype(), shape)?;
    read_from(x, zeros, &|index| Some(index::broadcast_offset(x.shape(), index)))
}

pub(super) fn concat(parts: &[Tensor], axis: usize, shape: &[usize]) -> Result<Tensor> {
    let mut result = Tensor::zeros(parts[0].dtype(), shape)?;
    let mut start = 0;
    for part in parts {
        result = write_into(result, part, &|index| {
            index::offset_with(shape, index, axis, start + index[axis])
        })?;
        start += part.shape()[axis];
    }
    Ok(result)
}

/// The offset in a tensor of `shape` of the element at `index` of `span`, which begins at `start`.
fn span_offset(shape: &[usize], span: &Span, start: i64, index: &[usize]) -> usize {
    let position = start + index[span.axis] as i64 * span.step;
    index::offset_with(shape, index, span.axis, position as usize)
}

pub(super) fn slice(x: &Tensor, span: &Span, shape: &[usize]) -> Result<Tensor> {
    let start = span.start.bound()?;
    let zeros = Tensor::zeros(x.dtype(), shape)?;
    read_from(x, zeros, &|index| Some(span_offset(x.shape(), span, start, index)))
}

pub(super) fn update_slice(
    x: &Tensor,
    span: &Span,
    combine: Combine,
    update: &Tensor,
) -> Result<Tensor> {
    let replacement = match combine {
        Combine::Replace => update.clone(),
        Combine::Add => add(&slice(x, span, update.shape())?, update)?,
    };
    let start = span.start.bound()?;
    write_into(x.clone(), &replacement, &|index| span_offset(x.shape(), span, start, index))
}

/// Where a dynamic window starts on every axis of `x`, given its `starts` on the listed `axes`.
fn window_origin(x: &Tensor, axes: &[usize], starts: &Tensor) -> Vec<i128> {
    let mut origin = vec![0; x.shape().len()];
    for (&axis, start) in axes.iter().zip(starts.integers()) {
        origin[axis] = start;
    }
    origin
}

/// The offset in a tensor of `shape` of the element at `index` of a window that wraps around.
fn window_offset(shape: &[usize], origin: &[i128], index: &[usize]) -> usize {
    index::offset_by(shape, |axis| {
        (origin[axis] + index[axis] as i128).rem_euclid(shape[axis] as i128) as usize
    })
}

pub(super) fn dynamic_slice(
    x: &Tensor,
    axes: &[usize],
    starts: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    let origin = window_origin(x, axes, starts);
    let zeros = Tensor::zeros(x.dtype(), shape)?;
    read_from(x, zeros, &|index| Some(window_offset(x.shape(), &origin, index)))
}

pub(super) fn dynamic_update(
    x: &Tensor,
    axes: &[usize],
    starts: &Tensor,
    combine: Combine,
    update: &Tensor,
) -> Result<Tensor> {
    let replacement = match combine {
        Combine::Replace => update.clone(),
        Combine::Add => add(&dynamic_slice(x, axes, starts, update.shape())?, update)?,
    };
    let origin = window_origin(x, axes, starts);
    write_into(x.clone(), &replacement, &|index| window_offset(x.shape(), &origin, index))
}

fn add(old: &Tensor, update: &Tensor) -> Result<Tensor> {
    elementwise::binary(Binary::Add, old, update, update.dtype())
}

/// Fails on an index that `kind` does not allow on an axis of `len`. Negative positions count from the
/// end, and come back as plain ones.
pub(super) fn check_index(indices: &Tensor, len: Dim, kind: IndexKind) -> Result<Tensor> {
    let len = len.bound()?;
    let mut resolved = Vec::with_capacity(indices.count());
    for &index in indices.as_slice::<i64>()? {
        resolved.push(kind.resolve(index, len)?);
    }
    Tensor::new(&resolved, indices.shape())
}

pub(super) fn gather(x: &Tensor, axis: usize, indices: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let map = GatherMap::new(x, axis, indices);
    read_from(x, Tensor::zeros(x.dtype(), shape)?, &|index| map.source_offset(index))
}

/// Copies out what `window` covers at each position, with `fill` in the padding.
pub(super) fn unfold(x: &Tensor, window: &Window, fill: f64, shape: &[usize]) -> Result<Tensor> {
    // The result is `[batch, channels, taps, positions...]`, where a tap is one place in the window.
    let map = WindowMap::new(window, x.shape(), &shape[3..])?;
    let fill = Tensor::from_floats(DType::F64, &[], [fill])?.view().cast(x.dtype())?;
    read_from(x, broadcast(&fill, shape)?, &|index| map.input_offset(index))
}

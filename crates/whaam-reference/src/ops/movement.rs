//! Ops that move elements without looking at them.

use whaam_ir::{
    Binary, Combine, DType, Dim, IndexKind, Result, Span, Tensor, Window, inverse_permutation,
};

use super::elementwise;
use crate::index::{self, for_each};

fn copy_element(target: &mut [u8], to: usize, source: &Tensor, from: usize) {
    let size = source.dtype().size();
    target[to * size..][..size].copy_from_slice(&source.bytes()[from * size..][..size]);
}

/// `result` with each element for which `source` gives an offset replaced by that element of `x`.
fn pick(
    mut result: Tensor,
    x: &Tensor,
    mut source: impl FnMut(&[usize]) -> Option<usize>,
) -> Result<Tensor> {
    let shape = result.shape().to_vec();
    let bytes = result.bytes_mut()?;
    for_each(&shape, |to, index| {
        if let Some(from) = source(index) {
            copy_element(bytes, to, x, from);
        }
    });
    Ok(result)
}

/// `result` with `x` written to the positions `first, first + step, ...` of `axis`.
fn place(mut result: Tensor, x: &Tensor, axis: usize, first: i64, step: i64) -> Result<Tensor> {
    let shape = result.shape().to_vec();
    let bytes = result.bytes_mut()?;
    for_each(x.shape(), |from, index| {
        let position = (first + index[axis] as i64 * step) as usize;
        copy_element(bytes, index::offset_with(&shape, index, axis, position), x, from);
    });
    Ok(result)
}

/// A tensor whose axis `i` is axis `axes[i]` of `x`.
pub fn permute(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let shape: Vec<_> = axes.iter().map(|&axis| x.shape()[axis]).collect();
    let inverse = inverse_permutation(axes);
    pick(Tensor::zeros(x.dtype(), &shape)?, x, |index| {
        Some(index::offset(x.shape(), inverse.iter().map(|&axis| index[axis])))
    })
}

pub(crate) fn broadcast(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    pick(Tensor::zeros(x.dtype(), shape)?, x, |index| {
        Some(index::broadcast_offset(x.shape(), index))
    })
}

pub(crate) fn slice(x: &Tensor, span: &Span, shape: &[usize]) -> Result<Tensor> {
    let start = span.start.bound()?;
    pick(Tensor::zeros(x.dtype(), shape)?, x, |index| {
        let position = start + index[span.axis] as i64 * span.step;
        Some(index::offset_with(x.shape(), index, span.axis, position as usize))
    })
}

pub(crate) fn concat(parts: &[Tensor], axis: usize, shape: &[usize]) -> Result<Tensor> {
    let mut result = Tensor::zeros(parts[0].dtype(), shape)?;
    let mut first = 0;
    for part in parts {
        result = place(result, part, axis, first, 1)?;
        first += part.shape()[axis] as i64;
    }
    Ok(result)
}

fn combined(
    combine: Combine,
    old: impl FnOnce() -> Result<Tensor>,
    update: &Tensor,
) -> Result<Tensor> {
    match combine {
        Combine::Replace => Ok(update.clone()),
        Combine::Add => elementwise::binary(Binary::Add, &old()?, update, update.dtype()),
    }
}

pub(crate) fn update_slice(
    x: &Tensor,
    span: &Span,
    combine: Combine,
    update: &Tensor,
) -> Result<Tensor> {
    let update = combined(combine, || slice(x, span, update.shape()), update)?;
    place(x.clone(), &update, span.axis, span.start.bound()?, span.step)
}

/// The offset in a tensor of `shape` of the element at `index` of a window that wraps around.
fn window_offset(shape: &[usize], axes: &[usize], starts: &[i128], index: &[usize]) -> usize {
    let start = |axis| axes.iter().position(|&listed| listed == axis).map_or(0, |at| starts[at]);
    let position =
        |axis: usize| (start(axis) + index[axis] as i128).rem_euclid(shape[axis] as i128) as usize;
    index::offset(shape, (0..shape.len()).map(position))
}

pub(crate) fn dynamic_slice(
    x: &Tensor,
    axes: &[usize],
    starts: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    let starts = starts.integers();
    pick(Tensor::zeros(x.dtype(), shape)?, x, |index| {
        Some(window_offset(x.shape(), axes, &starts, index))
    })
}

pub(crate) fn dynamic_update(
    x: &Tensor,
    axes: &[usize],
    starts: &Tensor,
    combine: Combine,
    update: &Tensor,
) -> Result<Tensor> {
    let update = combined(combine, || dynamic_slice(x, axes, starts, update.shape()), update)?;
    let (mut result, starts) = (x.clone(), starts.integers());
    let bytes = result.bytes_mut()?;
    for_each(update.shape(), |from, index| {
        copy_element(bytes, window_offset(x.shape(), axes, &starts, index), &update, from)
    });
    Ok(result)
}

pub(crate) fn check_index(indices: &Tensor, len: Dim, kind: IndexKind) -> Result<Tensor> {
    let len = len.bound()?;
    let resolved = indices.as_slice::<i64>()?.iter().map(|&index| kind.resolve(index, len));
    Tensor::new(&resolved.collect::<Result<Vec<_>>>()?, indices.shape())
}

pub(crate) fn gather(x: &Tensor, axis: usize, indices: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let positions = indices.integers();
    pick(Tensor::zeros(x.dtype(), shape)?, x, |index| {
        index::gather_offset(x.shape(), axis, (indices.shape(), &positions), index)
    })
}

pub(crate) fn unfold(x: &Tensor, window: &Window, fill: f64, shape: &[usize]) -> Result<Tensor> {
    let reads = index::window_reads(window, &x.shape()[2..], &shape[3..])?;
    let fill = Tensor::from_floats(DType::F64, &[], [fill])?.view().cast(x.dtype())?;
    let area = index::count(&x.shape()[2..]);
    pick(broadcast(&fill, shape)?, x, |index| {
        let read = reads[index[2]][index::offset(&shape[3..], index[3..].iter().copied())]?;
        Some((index[0] * shape[1] + index[1]) * area + read)
    })
}

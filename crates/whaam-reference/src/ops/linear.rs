//! Products, and the transposes of gathers.

use whaam_ir::{Result, Tensor, Window};

use crate::index::{self, count, for_each};
use crate::number::Number;

fn start_from<T: Number>(addend: Option<&Tensor>, shape: &[usize]) -> Vec<T> {
    addend.map_or_else(|| vec![T::default(); count(shape)], T::read)
}

pub(crate) fn scatter_add<T: Number>(
    x: &Tensor,
    axis: usize,
    indices: &Tensor,
    updates: &Tensor,
) -> Vec<T> {
    let (mut sums, values, positions) = (T::read(x), T::read(updates), indices.integers());
    for_each(updates.shape(), |from, index| {
        if let Some(to) =
            index::gather_offset(x.shape(), axis, (indices.shape(), &positions), index)
        {
            sums[to] += values[from];
        }
    });
    sums
}

pub(crate) fn fold<T: Number>(taps: &Tensor, window: &Window, shape: &[usize]) -> Result<Vec<T>> {
    let positions = &taps.shape()[3..];
    let reads = index::window_reads(window, &shape[2..], positions)?;
    let (values, mut sums) = (T::read(taps), start_from(None, shape));
    for_each(taps.shape(), |from, index| {
        if let Some(read) = reads[index[2]][index::offset(positions, index[3..].iter().copied())] {
            sums[(index[0] * shape[1] + index[1]) * count(&shape[2..]) + read] += values[from];
        }
    });
    Ok(sums)
}

pub(crate) fn matmul<T: Number>(
    a: &Tensor,
    b: &Tensor,
    addend: Option<&Tensor>,
    shape: &[usize],
) -> Vec<T> {
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    let (rows, columns, depth) = (matrix[0], matrix[1], a.shape()[shape.len() - 1]);
    let (left, right, mut sums) = (T::read(a), T::read(b), start_from(addend, shape));
    for row in 0..count(batch) * rows {
        let first_right_row = if b.shape().len() == 2 { 0 } else { row / rows * depth };
        for k in 0..depth {
            for column in 0..columns {
                sums[row * columns + column] +=
                    left[row * depth + k] * right[(first_right_row + k) * columns + column];
            }
        }
    }
    sums
}

/// Calls `visit` with the offsets in x, w and y of every term `y += x * w` of a convolution.
fn for_each_term(
    window: &Window,
    groups: usize,
    [x, w, y]: [&[usize]; 3],
    mut visit: impl FnMut(usize, usize, usize),
) -> Result<()> {
    let reads = index::window_reads(window, &x[2..], &y[2..])?;
    let (x_area, y_area) = (count(&x[2..]), count(&y[2..]));
    for_each(&[x[0], w[0], w[1], reads.len()], |_, index| {
        let (image, out_channel, group_channel, tap) = (index[0], index[1], index[2], index[3]);
        let in_channel = out_channel / (w[0] / groups) * w[1] + group_channel;
        for (position, read) in reads[tap].iter().enumerate() {
            if let Some(read) = read {
                visit(
                    (image * x[1] + in_channel) * x_area + read,
                    (out_channel * w[1] + group_channel) * reads.len() + tap,
                    (image * y[1] + out_channel) * y_area + position,
                );
            }
        }
    });
    Ok(())
}

pub(crate) fn conv<T: Number>(
    window: &Window,
    groups: usize,
    x: &Tensor,
    w: &Tensor,
    addend: Option<&Tensor>,
    shape: &[usize],
) -> Result<Vec<T>> {
    let shapes = [x.shape(), w.shape(), shape];
    let (x, w, mut y) = (T::read(x), T::read(w), start_from(addend, shape));
    for_each_term(window, groups, shapes, |in_x, in_w, in_y| y[in_y] += x[in_x] * w[in_w])?;
    Ok(y)
}

pub(crate) fn conv_input_grad<T: Number>(
    window: &Window,
    groups: usize,
    dy: &Tensor,
    w: &Tensor,
    addend: Option<&Tensor>,
    shape: &[usize],
) -> Result<Vec<T>> {
    let shapes = [shape, w.shape(), dy.shape()];
    let (dy, w, mut dx) = (T::read(dy), T::read(w), start_from(addend, shape));
    for_each_term(window, groups, shapes, |in_x, in_w, in_y| dx[in_x] += dy[in_y] * w[in_w])?;
    Ok(dx)
}

pub(crate) fn conv_weight_grad<T: Number>(
    window: &Window,
    groups: usize,
    x: &Tensor,
    dy: &Tensor,
    shape: &[usize],
) -> Result<Vec<T>> {
    let shapes = [x.shape(), shape, dy.shape()];
    let (x, dy, mut dw) = (T::read(x), T::read(dy), start_from(None, shape));
    for_each_term(window, groups, shapes, |in_x, in_w, in_y| dw[in_w] += x[in_x] * dy[in_y])?;
    Ok(dw)
}

//! Ops whose every result is a sum of terms: matmuls, convolutions and their gradients, and the
//! ops that add back what a gather or an unfold has read.

use whaam_ir::{Result, Tensor, Window};

use crate::index::{GatherMap, WindowMap, element_count, for_each_index};
use crate::number::Number;

/// What the sums start from: the op's addend, or zeros.
fn initial_sums<T: Number>(addend: Option<&Tensor>, shape: &[usize]) -> Vec<T> {
    match addend {
        Some(addend) => T::read(addend),
        None => vec![T::ZERO; element_count(shape)],
    }
}

pub(super) fn scatter_add<T: Number>(
    x: &Tensor,
    axis: usize,
    indices: &Tensor,
    updates: &Tensor,
) -> Vec<T> {
    let map = GatherMap::new(x, axis, indices);
    let values = T::read(updates);
    let mut sums = T::read(x);
    for_each_index(updates.shape(), |offset, index| {
        if let Some(target) = map.source_offset(index) {
            sums[target] += values[offset];
        }
    });
    sums
}

pub(super) fn fold<T: Number>(taps: &Tensor, window: &Window, shape: &[usize]) -> Result<Vec<T>> {
    let map = WindowMap::new(window, shape, &taps.shape()[3..])?;
    let values = T::read(taps);
    let mut sums = initial_sums(None, shape);
    for_each_index(taps.shape(), |offset, index| {
        if let Some(target) = map.input_offset(index) {
            sums[target] += values[offset];
        }
    });
    Ok(sums)
}

pub(super) fn matmul<T: Number>(
    left: &Tensor,
    right: &Tensor,
    addend: Option<&Tensor>,
    shape: &[usize],
) -> Vec<T> {
    let rank = shape.len();
    let rows = shape[rank - 2];
    let columns = shape[rank - 1];
    let depth = left.shape()[rank - 1];
    let is_right_shared = right.shape().len() == 2;

    let left = T::read(left);
    let right = T::read(right);
    let mut sums = initial_sums(addend, shape);
    // The rows of all matrices in the batch are counted through.
    for row in 0..element_count(&shape[..rank - 1]) {
        let right_matrix = if is_right_shared { 0 } else { row / rows };
        for step in 0..depth {
            let right_row = right_matrix * depth + step;
            for column in 0..columns {
                sums[row * columns + column] +=
                    left[row * depth + step] * right[right_row * columns + column];
            }
        }
    }
    sums
}

/// The shapes of a convolution's input `x`, weight `w` and output `y`.
struct ConvShapes<'a> {
    x: &'a [usize],
    w: &'a [usize],
    y: &'a [usize],
}

/// One term `y += x * w` of a convolution, as an offset into each of the three.
struct Term {
    x: usize,
    w: usize,
    y: usize,
}

/// Calls `visit` with every term of a convolution. Its gradients sum over the very same terms.
fn for_each_term(
    window: &Window,
    groups: usize,
    shapes: &ConvShapes<'_>,
    mut visit: impl FnMut(Term),
) -> Result<()> {
    let map = WindowMap::new(window, shapes.x, &shapes.y[2..])?;
    let taps = map.reads.len();
    let images = shapes.x[0];
    let in_channels = shapes.x[1];
    let out_channels = shapes.w[0];
    let channels_per_group = shapes.w[1];
    let x_area = element_count(&shapes.x[2..]);
    let y_area = element_count(&shapes.y[2..]);

    for_each_index(&[images, out_channels, channels_per_group, taps], |_, index| {
        let &[image, out_channel, channel_in_group, tap] = index else { unreachable!() };
        let group = out_channel / (out_channels / groups);
        let in_channel = group * channels_per_group + channel_in_group;
        let x_start = (image * in_channels + in_channel) * x_area;
        let y_start = (image * out_channels + out_channel) * y_area;
        let w = (out_channel * channels_per_group + channel_in_group) * taps + tap;
        for (position, read) in map.reads[tap].iter().enumerate() {
            if let Some(read) = read {
                visit(Term { x: x_start + read, w, y: y_start + position });
            }
        }
    });
    Ok(())
}

pub(super) fn conv<T: Number>(
    window: &Window,
    groups: usize,
    x: &Tensor,
    w: &Tensor,
    addend: Option<&Tensor>,
    shape: &[usize],
) -> Result<Vec<T>> {
    let shapes = ConvShapes { x: x.shape(), w: w.shape(), y: shape };
    let x = T::read(x);
    let w = T::read(w);
    let mut y = initial_sums(addend, shape);
    for_each_term(window, groups, &shapes, |term| y[term.y] += x[term.x] * w[term.w])?;
    Ok(y)
}

pub(super) fn conv_input_grad<T: Number>(
    window: &Window,
    groups: usize,
    dy: &Tensor,
    w: &Tensor,
    addend: Option<&Tensor>,
    shape: &[usize],
) -> Result<Vec<T>> {
    let shapes = ConvShapes { x: shape, w: w.shape(), y: dy.shape() };
    let dy = T::read(dy);
    let w = T::read(w);
    let mut dx = initial_sums(addend, shape);
    for_each_term(window, groups, &shapes, |term| dx[term.x] += dy[term.y] * w[term.w])?;
    Ok(dx)
}

pub(super) fn conv_weight_grad<T: Number>(
    window: &Window,
    groups: usize,
    x: &Tensor,
    dy: &Tensor,
    shape: &[usize],
) -> Result<Vec<T>> {
    let shapes = ConvShapes { x: x.shape(), w: shape, y: dy.shape() };
    let x = T::read(x);
    let dy = T::read(dy);
    let mut dw = initial_sums(None, shape);
    for_each_term(window, groups, &shapes, |term| dw[term.w] += x[term.x] * dy[term.y])?;
    Ok(dw)
}

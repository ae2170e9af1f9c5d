//! Pools.

use whaam_ir::{Composite, DType, Dim, Reduction, Result, Val, Window, element_count, ensure};

use super::conv::{by_layers, convolve};
use super::reduce::lp_norm;
use super::scatter::overwrite;
use super::window::{coordinates, per_axis, pixel, sliding};
use crate::import::node::{Node, checked_indices, required};

operators! { n:
    "MaxPool" 1 Exact => max_pool(n)?;
    "MaxUnpool" 9 Exact => unpool(n)?;
    "AveragePool" 1 Exact Wide => average(n, n.input_with_min_rank(0, 3)?)?;
    "LpPool" 1 Exact Wide => {
        let (x, window) = (n.input_with_min_rank(0, 3)?, pool_windows(n, n.input_with_min_rank(0, 3)?)?.1);
        lp_norm(x, order(n)?, |powers| sum_pool(powers, window))
    };
    "GlobalMaxPool" 1 Exact => image(n).map(|(x, axes)| x.reduce(Reduction::Max, &axes))?;
    "GlobalAveragePool" 1 Exact Wide => image(n).map(|(x, axes)| x.mean(&axes))?;
    "GlobalLpPool" 1 Exact Wide => image(n).and_then(|(x, axes)| Ok(lp_norm(x, order(n)?, |powers| powers.sum(&axes))))?;
}

fn image<'b>(n: &Node<'_, 'b>) -> Result<(Val<'b>, Vec<usize>)> {
    n.input_with_min_rank(0, 2).map(|x| (x, (2..x.rank()).collect()))
}

fn order(n: &Node<'_, '_>) -> Result<f64> {
    if n.opset >= 2 { n.count("p", Some(2)).map(|p| p as f64) } else { n.float("p", 2.0) }
}

/// A pool's window with the pads that the file states, and with those that `ceil_mode` adds.
fn pool_windows(n: &Node<'_, '_>, x: Val<'_>) -> Result<(Window, Window)> {
    required(n.ints("kernel_shape")?, "kernel_shape")?;
    let stated = sliding(n, &x.dims_from(2), &per_axis(n, "kernel_shape", x.rank() - 2, 1)?)?;
    let mut extended = stated.clone();
    if n.flag("ceil_mode", false)? {
        for (axis, &len) in extended.iter_mut().zip(&x.dims_from(2)) {
            let (reach, stride) = (len + axis.pads.before, axis.stride as i64);
            // A window may overhang the end, but must not start in the padding there.
            let last = (reach + axis.pads.after - axis.extent())
                .ceil_div(stride)
                .minimum(reach.ceil_div(stride) - 1);
            axis.pads.after = last * stride + axis.extent() - reach;
        }
    }
    Ok((stated, extended))
}

/// The largest in a box is the largest over its layers of each layer's largest.
fn largest(x: Val<'_>, window: Window) -> Val<'_> {
    let [depth, height, width] = window[..] else { return x.apply(Composite::MaxPool(window)) };
    let layers = by_layers(x, |x| largest(x, vec![height, width]));
    let single =
        whaam_ir::WindowAxis { size: 1, stride: 1, dilation: 1, pads: whaam_ir::Pads::NONE };
    let area = &layers.dims_from(3);
    largest(layers.regroup(3, 2, &[element_count(area)]), vec![depth, single]).regroup(3, 1, area)
}

fn max_pool<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (given, is_column_major) = (n.input_with_min_rank(0, 3)?, n.flag("storage_order", false)?);
    let (x, window) = (
        if given.dtype().is_float() { given } else { n.as_floats(given) },
        pool_windows(n, given)?.1,
    );
    let restored =
        |y: Val<'b>| if given.dtype().is_float() { y } else { n.as_integers(y, given.dtype()) };
    if !n.wants_output(1) {
        return Ok(vec![restored(largest(x, window))]);
    }
    let mut lens = x.dims_from(2);
    let mut places = coordinates(n.b, &window, &lens);
    if is_column_major {
        places.reverse();
        lens.reverse();
    }
    let [y, taps] = n.b.ops(Composite::MaxPool(window), &[x]);
    let (shape, b) = (y.shape(), n.b);
    let indices: Vec<_> = [taps.cast(DType::I64)]
        .into_iter()
        .chain((2..y.rank()).map(|axis| b.positions(&shape, axis)))
        .collect();
    let whaam_ir::FlatIndex { rows: pixels, indices: chosen } =
        pixel(b, &places, &lens).indexed_by(&indices, &shape);
    let channel = b.positions(&shape, 0) * y.dim(1) + b.positions(&shape, 1);
    Ok(vec![restored(y), channel * element_count(&lens) + pixels.gather(0, chosen)])
}

fn unpool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 3)?;
    let window = pool_windows(n, x)?.0;
    let lens = window
        .iter()
        .zip(&x.dims_from(2))
        .map(|(axis, &len)| {
            (len - 1) * axis.stride + axis.extent() - axis.pads.before - axis.pads.after
        })
        .collect::<Vec<_>>();
    let shape =
        n.optional(2).map_or_else(|| Ok([&x.shape()[..2], &lens].concat()), |_| n.dims(2))?;
    ensure!(shape.len() == x.rank(), Model, "output_shape needs {} numbers", x.rank());
    let count = element_count(&shape);
    Ok(overwrite(n.b.filled(x.dtype(), &[count], 0.0), checked_indices(n.integers(1)?, count), x)
        .reshape(&shape))
}

/// A depthwise convolution with ones.
fn sum_pool(x: Val<'_>, window: Window) -> Val<'_> {
    let Some(channels) = x.dim(1).size().filter(|&channels| channels > 0) else {
        let (own, merged) = (&[x.dim(0), x.dim(1)], [x.dim(0) * x.dim(1), Dim::ONE]);
        return sum_pool(x.regroup(0, 2, &merged), window).regroup(0, 2, own);
    };
    let shape: Vec<_> = [channels, 1]
        .into_iter()
        .chain(window.iter().map(|axis| axis.size))
        .map(Dim::from)
        .collect();
    convolve(x, x.builder.filled(x.dtype(), &shape, 1.0), window, channels)
}

/// The sum, divided by how many elements each window covers.
fn average<'b>(n: &Node<'_, 'b>, x: Val<'b>) -> Result<Val<'b>> {
    let (stated, extended) = pool_windows(n, x)?;
    let (mut counted, mut counting) = (x.dims_from(2), extended.clone());
    if n.flag("count_include_pad", false)? {
        for ((len, axis), stated) in counted.iter_mut().zip(&mut counting).zip(stated) {
            *len = *len + stated.pads.before + stated.pads.after;
            axis.pads = whaam_ir::Pads::new(Dim::ZERO, axis.pads.after - stated.pads.after);
        }
    }
    Ok(sum_pool(x, extended)
        / sum_pool(n.b.filled(x.dtype(), &[vec![Dim::ONE; 2], counted].concat(), 1.0), counting))
}

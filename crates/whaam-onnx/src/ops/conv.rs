//! Convolutions.

use whaam_ir::{Combine, Dim, Op, Result, Span, Val, Window, WindowAxis, ensure};

use super::window::{per_axis, sliding};
use crate::import::node::Node;

operators! { n:
    "Conv" 1 Exact Wide => with_bias(conv(n, n.input(0)?, n.input(1)?)?, n.optional(2));
    "ConvTranspose" 1 Exact Wide => with_bias(transposed(n)?, n.optional(2));
}

/// Kernels have two axes at most. Up to this many taps on a third become one convolution each.
const MOST_LAYERS: usize = 32;

pub(super) fn with_bias<'b>(y: Val<'b>, bias: Option<Val<'b>>) -> Val<'b> {
    bias.map_or(y, |bias| y + bias.reshape(&[y.dim(1)]).along(1, y.rank()))
}

/// The sizes of the weight's taps, and the number of groups.
pub(super) fn kernel(n: &Node<'_, '_>, x: Val<'_>, w: Val<'_>) -> Result<(Vec<i64>, usize)> {
    ensure!(
        x.rank() >= 3 && w.rank() == x.rank(),
        Model,
        "the weight {} does not fit an input of {}",
        w.ty(),
        x.ty()
    );
    let own = || {
        w.dims_from(2)
            .iter()
            .map(|&size| n.scope.specialize(size, "the size of the kernel"))
            .collect()
    };
    let sizes: Vec<i64> = n.ints("kernel_shape")?.map_or_else(own, Ok)?;
    let fits = sizes.len() + 2 == w.rank()
        && sizes.iter().zip(&w.dims_from(2)).all(|(&size, own)| !own.contradicts(size.into()));
    ensure!(fits, Model, "kernel_shape differs from the weight {}", w.ty());
    Ok((sizes, n.count("group", Some(1))? as usize))
}

/// Applies `function` to each layer of a volume, as to a batch of images.
pub(super) fn by_layers<'b>(x: Val<'b>, function: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    let layers = [x.dim(0), x.dim(2)];
    function(x.move_axis(2, 1).regroup(0, 2, &[layers[0] * layers[1]]))
        .regroup(0, 1, &layers)
        .move_axis(1, 2)
}

/// The layers of a padded volume that one tap meets.
fn layers_met(depth: &WindowAxis, tap: usize, len: Dim) -> Span {
    Span { axis: 2, start: (tap * depth.dilation).into(), len, step: depth.stride as i64 }
}

pub(super) fn convolve<'b>(x: Val<'b>, w: Val<'b>, window: Window, groups: usize) -> Val<'b> {
    match window[..] {
        [depth, height, width] if depth.size <= MOST_LAYERS => {
            let (padded, len) = (x.pad(2, depth.pads.into(), 0.0), depth.positions(x.dim(2)));
            let term = |tap| {
                by_layers(padded.slice(layers_met(&depth, tap, len)), |x| {
                    convolve(x, w.layer(2, tap), vec![height, width], groups)
                })
            };
            (1..depth.size).map(term).fold(term(0), |sum, term| sum + term)
        }
        _ => x.builder.op(Op::Conv { window, groups }, &[x, w]),
    }
}

/// The transpose of [`convolve`], whose result has `shape`.
fn spread<'b>(
    x: Val<'b>,
    w: Val<'b>,
    window: Window,
    groups: usize,
    mut shape: Vec<Dim>,
) -> Val<'b> {
    match window[..] {
        [depth, height, width] if depth.size <= MOST_LAYERS => {
            shape[2] = shape[2] + depth.pads.before + depth.pads.after;
            let add = |sum: Val<'b>, tap| {
                let images = |x: Val<'b>| {
                    spread(
                        x,
                        w.layer(2, tap),
                        vec![height, width],
                        groups,
                        vec![x.dim(0), shape[1], shape[3], shape[4]],
                    )
                };
                sum.update_slice(
                    layers_met(&depth, tap, x.dim(2)),
                    Combine::Add,
                    by_layers(x, images),
                )
            };
            (0..depth.size).fold(x.builder.filled(x.dtype(), &shape, 0.0), add).pad(
                2,
                [depth.pads.before * -1, depth.pads.after * -1],
                0.0,
            )
        }
        _ => x.builder.op(Op::ConvInputGrad { window, groups, shape }, &[x, w]),
    }
}

/// The convolution that the node's attributes describe.
pub(super) fn conv<'b>(n: &Node<'_, 'b>, x: Val<'b>, w: Val<'b>) -> Result<Val<'b>> {
    let (sizes, groups) = kernel(n, x, w)?;
    Ok(convolve(x, w, sliding(n, &x.dims_from(2), &sizes)?, groups))
}

fn transposed<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, w) = (n.input(0)?, n.input(1)?);
    let (sizes, groups) = kernel(n, x, w)?;
    let (mut window, extra) =
        (sliding(n, &x.dims_from(2), &sizes)?, per_axis(n, "output_padding", sizes.len(), 0)?);
    let (mode, asked) = (n.string("auto_pad")?.unwrap_or_default(), n.ints("output_shape")?);
    let asked = asked.as_ref().map(|asked| &asked[asked.len().saturating_sub(sizes.len())..]);
    ensure!(
        asked.is_none_or(|asked| asked.len() == sizes.len()),
        Model,
        "output_shape needs {} numbers",
        sizes.len()
    );
    let mut shape = vec![x.dim(0), w.dim(1) * groups];
    for (at, axis) in window.iter_mut().enumerate() {
        let full = (x.dim(2 + at) - 1) * axis.stride + axis.extent();
        let stated = asked
            .map(|asked| asked[at].into())
            .or(mode.starts_with("SAME").then(|| x.dim(2 + at) * axis.stride));
        let len = stated.unwrap_or(full + extra[at] - axis.pads.before - axis.pads.after);
        if stated.is_some() {
            let total = (full + extra[at] - len).maximum(Dim::ZERO);
            axis.pads.before =
                if mode == "SAME_UPPER" { total.floor_div(2.into()) } else { total.ceil_div(2) };
        }
        axis.pads.after = full - len - axis.pads.before;
        shape.push(len);
    }
    Ok(spread(x, w, window, groups, shape))
}

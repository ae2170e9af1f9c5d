//! Ops that read an image at computed coordinates.

use whaam_ir::{DType, Dim, Result, Unary, Val, element_count, ensure};

use super::activations::clamp;
use super::conv::{kernel, with_bias};
use super::window::{coordinates, pixel, sliding};
use crate::import::node::Node;

operators! { n:
    "GridSample" 16 Exact Wide => grid_sample(n)?;
    "AffineGrid" 20 Exact Wide => affine_grid(n)?;
    "DeformConv" 19 Exact Wide => deformable_conv(n)?;
}

/// The most pixels that one sample may blend, each of which is a gather.
const MOST_CORNERS: usize = 256;

/// Keys' cubic kernel at a distance that is not negative.
pub(super) fn cubic(distance: Val<'_>, a: f64) -> Val<'_> {
    let near = (distance * (a + 2.0) - (a + 3.0)) * distance * distance + 1.0;
    let far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a;
    distance.at_most(1.0).select(near, distance.less(2.0).select(far, 0.0))
}

/// The pixels along one axis that a sample blends, each with its weight.
pub(super) type Taps<'b> = Vec<(Val<'b>, Val<'b>)>;

pub(super) fn linear_taps(at: Val<'_>) -> Taps<'_> {
    vec![(at.floor(), at.floor() - at + 1.0), (at.floor() + 1.0, at - at.floor())]
}

/// Each choice of one tap for each axis, as its weighted pixels `[samples..., channels]` of `images`.
/// `which` is each sample's image. Outside the image there are zeros.
pub(super) fn corners<'b>(images: Val<'b>, which: Val<'b>, taps: &[Taps<'b>]) -> Vec<Val<'b>> {
    let (b, lens) = (images.builder, &images.dims_from(2));
    let rows = images.move_axis(1, images.last_axis()).flatten(images.last_axis());
    let mut choices = vec![(Vec::new(), b.scalar(images.dtype(), 1.0))];
    for axis in taps {
        let extend = |(places, weight): &(Vec<_>, Val<'b>)| {
            axis.iter()
                .map(|&(place, own)| {
                    ([&places[..], &[place.cast(DType::I64)]].concat(), *weight * own)
                })
                .collect::<Vec<_>>()
        };
        choices = choices.iter().flat_map(extend).collect();
    }
    let read = |(places, weight): (Vec<_>, Val<'b>)| {
        let pixel = pixel(b, &places, lens);
        rows.gather(0, pixel.at_least(0.0).select(which * element_count(lens) + pixel, -1.0))
            * weight.unsqueeze(weight.rank())
    };
    choices.into_iter().map(read).collect()
}

pub(super) fn blend<'b>(images: Val<'b>, which: Val<'b>, taps: &[Taps<'b>]) -> Val<'b> {
    corners(images, which, taps).into_iter().reduce(|sum, term| sum + term).unwrap_or(images)
}

fn grid_sample<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (given, aligns) = (n.input_with_min_rank(0, 3)?, n.flag("align_corners", false)?);
    let x = if given.dtype().is_float() { given } else { given.cast(DType::F32) };
    let (grid, rank) = (n.input(1)?.cast(x.dtype()), x.rank() - 2);
    let mode = n.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = n.choice("padding_mode", &["zeros", "border", "reflection"])?;
    ensure!(
        grid.rank() == x.rank() && !grid.dim(rank + 1).contradicts(rank.into()),
        Model,
        "the grid {} does not fit {}",
        grid.ty(),
        x.ty()
    );
    let width: usize = if mode.ends_with("cubic") {
        4
    } else if mode == "nearest" {
        1
    } else {
        2
    };
    ensure!(
        width.checked_pow(rank as u32).is_some_and(|count| count <= MOST_CORNERS),
        Unsupported,
        "{mode} sampling in {rank} axes is not supported"
    );
    let taps = |axis: usize| {
        let (len, normal) = (x.dim(2 + axis), grid.layer(rank + 1, rank - 1 - axis) + 1.0);
        let (at, low, span) = if aligns {
            (normal * 0.5 * (len - 1), 0.0, len - 1)
        } else {
            ((normal * len - 1.0) * 0.5, -0.5, len)
        };
        let padded = |at: Val<'b>| match padding {
            "zeros" => at,
            "border" => at.min(len - 1).max(0.0),
            _ => (((at - low + span).modulo((span * 2).maximum(Dim::ONE)) - span).abs() + low)
                .min(len - 1)
                .max(0.0),
        };
        // Far outside, positions would no longer fit an integer.
        let at = clamp(at, -1e9, 1e9);
        match width {
            1 => vec![(padded(at).apply(Unary::Round), n.b.scalar(x.dtype(), 1.0))],
            2 => linear_taps(padded(at)),
            _ => [-1.0, 0.0, 1.0, 2.0]
                .map(|step| {
                    (
                        padded(at.floor() + step),
                        cubic(
                            (at.floor() + step - at) * if step > 0.0 { 1.0 } else { -1.0 },
                            -0.75,
                        ),
                    )
                })
                .into(),
        }
    };
    let images = n.b.positions(&grid.shape()[..=rank], 0);
    Ok(blend(x, images, &(0..rank).map(taps).collect::<Vec<_>>())
        .move_axis(rank + 1, 1)
        .cast(given.dtype()))
}

fn affine_grid<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ((theta, _), size, aligns) =
        (n.shaped::<3>(0)?, n.dims(1)?, n.flag("align_corners", false)?);
    ensure!(size.len() >= 3, Model, "expected the size of a batch of images, found {size:?}");
    let lens = &size[2..];
    let normal = |axis: usize| {
        let (positions, len) = (n.b.positions(lens, axis).cast(theta.dtype()) * 2.0, lens[axis]);
        if aligns {
            positions / (len - 1).maximum(Dim::ONE) - 1.0
        } else {
            (positions + 1.0) / len - 1.0
        }
    };
    let columns = (0..lens.len()).rev().map(normal).chain([n.b.scalar(theta.dtype(), 1.0)]);
    let points = n.b.concat(
        &columns.map(|column| column.broadcast(lens).ravel().unsqueeze(0)).collect::<Vec<_>>(),
        0,
    );
    Ok(theta.matmul(points).transpose().regroup(1, 1, lens))
}

fn deformable_conv<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, w) = (n.input(0)?, n.input(1)?);
    let (sizes, groups) = kernel(n, x, w)?;
    ensure!(
        1 << sizes.len().min(16) <= MOST_CORNERS,
        Unsupported,
        "{} axes are not supported",
        sizes.len()
    );
    let (lens, shifts, groups) =
        (&x.dims_from(2), Dim::from(n.count("offset_group", Some(1))?), Dim::from(groups));
    let places = coordinates(n.b, &sliding(n, lens, &sizes)?, lens);
    let (batch, taps, positions) = (x.dim(0), places[0].dim(0), &places[0].dims_from(1));
    // Each group of channels that shares its offsets is an image of its own.
    let samples = [batch * shifts, taps, element_count(positions)];
    let offsets = n.input(2)?.reshape(&[samples[0], taps, sizes.len().into(), samples[2]]);
    let moved = |(axis, place): (usize, &Val<'b>)| {
        linear_taps(place.flatten(1).cast(x.dtype()) + offsets.layer(2, axis))
    };
    let images = x.regroup(0, 2, &[samples[0], x.dim(1).floor_div(shifts)]);
    let patches = blend(
        images,
        n.b.positions(&samples, 0),
        &places.iter().enumerate().map(moved).collect::<Vec<_>>(),
    );
    let patches =
        n.optional(4).map_or(patches, |mask| patches * mask.reshape(&samples).unsqueeze(3));
    let matrices = [w.dim(0).floor_div(groups), w.dim(1) * taps];
    let y = w.reshape(&[groups, matrices[0], matrices[1]]).broadcast(&[
        batch,
        groups,
        matrices[0],
        matrices[1],
    ]);
    let y = y.matmul(patches.move_axis(3, 1).reshape(&[batch, groups, matrices[1], samples[2]]));
    Ok(with_bias(y.reshape(&[&[batch, w.dim(0)], &positions[..]].concat()), n.optional(3)))
}

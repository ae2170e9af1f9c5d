//! Ops that read an image at computed coordinates: GridSample, AffineGrid and DeformConv.
//!
//! A sample between pixels is a weighted sum of the pixels around it. Along each axis these are its
//! *taps*: two for linear interpolation, four for cubic. Each choice of one tap for every axis is a
//! *corner*, and becomes one gather for all samples at once. The weights are formulas of the
//! coordinates, so gradients reach the coordinates too.

use whaam_ir::{DType, Dim, Result, Unary, Val, element_count, ensure};

use super::activations::clamp;
use super::conv::{group_count, kernel_sizes, with_bias};
use super::window::{flat_pixel, sliding, tap_coordinates};
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "GridSample" 16 Exact Wide => grid_sample(n)?;
    "AffineGrid" 20 Exact Wide => affine_grid(n)?;
    "DeformConv" 19 Exact Wide => deformable_conv(n)?;
}

/// The most corners that one sample may have.
const MAX_CORNERS: usize = 256;

/// One of the pixels along an axis that go into a sample.
#[derive(Clone, Copy)]
pub(super) struct Tap<'b> {
    /// A whole number, as a float.
    position: Val<'b>,
    weight: Val<'b>,
}

/// The pixels on both sides of `coordinate`.
pub(super) fn linear_taps(coordinate: Val<'_>) -> Vec<Tap<'_>> {
    let below = coordinate.floor();
    vec![
        Tap { position: below, weight: below - coordinate + 1.0 },
        Tap { position: below + 1.0, weight: coordinate - below },
    ]
}

/// The weight of a tap in cubic interpolation, at a `distance` that is not negative. It is the kernel
/// from Keys, "Cubic convolution interpolation for digital image processing", with its parameter `a`.
pub(super) fn cubic_weight(distance: Val<'_>, a: f64) -> Val<'_> {
    let near = (distance * (a + 2.0) - (a + 3.0)) * distance * distance + 1.0;
    let far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a;
    distance.at_most(1.0).select(near, distance.less(2.0).select(far, 0.0))
}

/// A choice of one tap for each axis.
struct Corner<'b> {
    coordinates: Vec<Val<'b>>,
    weight: Val<'b>,
}

/// For each corner, its pixels times its weights, as `[samples..., channels]`.
///
/// `taps` has a list for each axis of an image, and `image_indices` says which of the `images` each
/// sample is from. Outside the image there are zeros.
pub(super) fn weighted_corners<'b>(
    images: Val<'b>,
    image_indices: Val<'b>,
    taps: &[Vec<Tap<'b>>],
) -> Vec<Val<'b>> {
    let b = images.builder;
    let lens = images.dims_from(2);
    // A row for each pixel of each image.
    let rows = images.move_axis(1, images.last_axis()).flatten(images.last_axis());

    let mut corners =
        vec![Corner { coordinates: Vec::new(), weight: b.scalar(images.dtype(), 1.0) }];
    for axis_taps in taps {
        for corner in std::mem::take(&mut corners) {
            for tap in axis_taps {
                let mut coordinates = corner.coordinates.clone();
                coordinates.push(tap.position.cast(DType::I64));
                corners.push(Corner { coordinates, weight: corner.weight * tap.weight });
            }
        }
    }

    let mut terms = Vec::new();
    for Corner { coordinates, weight } in corners {
        let pixel = flat_pixel(b, &coordinates, &lens);
        // A gather gives zeros for the index -1.
        let row = pixel.at_least(0.0).select(image_indices * element_count(&lens) + pixel, -1.0);
        terms.push(rows.gather(0, row) * weight.unsqueeze(weight.rank()));
    }
    terms
}

/// The samples `[samples..., channels]`: the sum of the [`weighted_corners`].
pub(super) fn interpolate<'b>(
    images: Val<'b>,
    image_indices: Val<'b>,
    taps: &[Vec<Tap<'b>>],
) -> Val<'b> {
    // Even without any axis there is one corner.
    let corners = weighted_corners(images, image_indices, taps);
    let mut sum = corners[0];
    for &corner in &corners[1..] {
        sum = sum + corner;
    }
    sum
}

#[derive(Clone, Copy)]
enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

impl Interpolation {
    fn tap_count(self) -> usize {
        match self {
            Self::Nearest => 1,
            Self::Linear => 2,
            Self::Cubic => 4,
        }
    }
}

/// What lies outside the image.
#[derive(Clone, Copy)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

/// How GridSample reads one axis of the image.
struct GridAxis {
    len: Dim,
    /// Whether -1 and 1 in the grid are the centres of the outer pixels, instead of their outer edges.
    aligns_corners: bool,
    interpolation: Interpolation,
    padding: Padding,
}

impl GridAxis {
    /// The taps for the grid's coordinates, which run from -1 to 1 across the image.
    fn taps<'b>(&self, normalized: Val<'b>) -> Vec<Tap<'b>> {
        let from_zero = normalized + 1.0;
        let coordinate = if self.aligns_corners {
            from_zero * 0.5 * (self.len - 1)
        } else {
            (from_zero * self.len - 1.0) * 0.5
        };
        // Far outside, positions would no longer fit an integer.
        let coordinate = clamp(coordinate, -1e9, 1e9);
        match self.interpolation {
            Interpolation::Nearest => vec![Tap {
                position: self.padded(coordinate).apply(Unary::Round),
                weight: coordinate.builder.scalar(coordinate.dtype(), 1.0),
            }],
            Interpolation::Linear => linear_taps(self.padded(coordinate)),
            Interpolation::Cubic => {
                [-1.0, 0.0, 1.0, 2.0].map(|offset| self.cubic_tap(coordinate, offset)).into()
            }
        }
    }

    /// The tap that is `offset` pixels after the one below `coordinate`.
    fn cubic_tap<'b>(&self, coordinate: Val<'b>, offset: f64) -> Tap<'b> {
        let pixel = coordinate.floor() + offset;
        let position = self.padded(pixel);
        // The side of a tap is known. An `abs` would have no gradient for a sample right on it.
        let side = if offset > 0.0 { 1.0 } else { -1.0 };
        Tap { position, weight: cubic_weight((pixel - coordinate) * side, -0.75) }
    }

    /// Moves a coordinate outside the image to the one inside that stands for it, if there is one.
    fn padded<'b>(&self, coordinate: Val<'b>) -> Val<'b> {
        let moved = match self.padding {
            Padding::Zeros => return coordinate,
            Padding::Border => coordinate,
            Padding::Reflection => {
                // The mirrors stand at `low` and `low + span`.
                let low = if self.aligns_corners { 0.0 } else { -0.5 };
                let span = if self.aligns_corners { self.len - 1 } else { self.len };
                let period = (span * 2).maximum(Dim::ONE);
                ((coordinate - low + span).modulo(period) - span).abs() + low
            }
        };
        moved.min(self.len - 1).max(0.0)
    }
}

fn grid_sample<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let input = n.input_with_min_rank(0, 3)?;
    let image_rank = input.rank() - 2;
    let aligns_corners = n.flag("align_corners", false)?;
    let images = if input.dtype().is_float() { input } else { input.cast(DType::F32) };
    let grid = n.input(1)?.cast(images.dtype());
    let mode = n.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let interpolation = match mode {
        "nearest" => Interpolation::Nearest,
        "cubic" | "bicubic" => Interpolation::Cubic,
        _ => Interpolation::Linear,
    };
    let padding = n.choose(
        "padding_mode",
        &[
            ("zeros", Padding::Zeros),
            ("border", Padding::Border),
            ("reflection", Padding::Reflection),
        ],
    )?;

    // The grid is `[batch, positions..., coordinates]`.
    let coordinate_axis = image_rank + 1;
    let fits = grid.rank() == input.rank() && !grid.last_dim().contradicts(image_rank.into());
    ensure!(fits, Model, "the grid {} does not fit {}", grid.ty(), images.ty());
    let corner_count = interpolation.tap_count().checked_pow(image_rank as u32);
    ensure!(
        corner_count.is_some_and(|count| count <= MAX_CORNERS),
        Unsupported,
        "{mode} sampling in {image_rank} axes is not supported"
    );

    let image_indices = n.b.positions(&grid.dims_before(coordinate_axis), 0);
    let mut taps = Vec::new();
    for axis in 0..image_rank {
        // The grid lists the innermost coordinate first: x, and then y.
        let coordinates = grid.layer(coordinate_axis, image_rank - 1 - axis);
        let reader = GridAxis { len: images.dim(2 + axis), aligns_corners, interpolation, padding };
        taps.push(reader.taps(coordinates));
    }
    let samples = interpolate(images, image_indices, &taps);
    Ok(samples.move_axis(coordinate_axis, 1).cast(input.dtype()))
}

/// A grid for GridSample: the matrices `theta` applied to the homogeneous coordinates of each pixel.
fn affine_grid<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let theta = n.input_with_rank(0, 3)?;
    let size = n.dims(1)?;
    let aligns_corners = n.flag("align_corners", false)?;
    ensure!(size.len() >= 3, Model, "expected the size of a batch of images, found {size:?}");
    let lens = &size[2..];

    let one = n.b.scalar(theta.dtype(), 1.0);
    let as_row = |values: Val<'b>| values.broadcast(lens).ravel().unsqueeze(0);
    let mut rows = Vec::new();
    for (axis, &len) in lens.iter().enumerate().rev() {
        let doubled = n.b.positions(lens, axis).cast(theta.dtype()) * 2.0;
        let from_zero = if aligns_corners {
            doubled / (len - 1).maximum(Dim::ONE)
        } else {
            (doubled + 1.0) / len
        };
        rows.push(as_row(from_zero - 1.0));
    }
    rows.push(as_row(one));
    let points = n.b.concat(&rows, 0);
    Ok(theta.matmul(points).transpose().regroup(1, 1, lens))
}

/// A convolution whose taps are moved by learnt offsets. The patches are sampled, and then multiplied
/// by the weight as a matrix.
fn deformable_conv<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let weight = n.input(1)?;
    let sizes = kernel_sizes(n, x, weight)?;
    let groups = Dim::from(group_count(n)?);
    let image_rank = sizes.len();
    let is_supported = image_rank <= MAX_CORNERS.ilog2() as usize;
    ensure!(is_supported, Unsupported, "{image_rank} axes are not supported");
    let offset_groups = Dim::from(n.count("offset_group", Some(1))?);

    let lens = x.dims_from(2);
    let coordinates = tap_coordinates(n.b, &sliding(n, &lens, &sizes)?, &lens);
    let batch = x.dim(0);
    let tap_count = coordinates[0].dim(0);
    let output_lens = coordinates[0].dims_from(1);
    let positions = element_count(&output_lens);

    // Each group of channels that shares its offsets counts as one image.
    let image_count = batch * offset_groups;
    let sample_shape = [image_count, tap_count, positions];
    let offsets = n.input(2)?.reshape(&[image_count, tap_count, image_rank.into(), positions]);
    let images = x.regroup(0, 2, &[image_count, x.dim(1).floor_div(offset_groups)]);
    let image_indices = n.b.positions(&sample_shape, 0);
    let mut taps = Vec::new();
    for (axis, unmoved) in coordinates.iter().enumerate() {
        taps.push(linear_taps(unmoved.flatten(1).cast(x.dtype()) + offsets.layer(2, axis)));
    }
    let mut patches = interpolate(images, image_indices, &taps);
    if let Some(mask) = n.optional(4) {
        patches = patches * mask.reshape(&sample_shape).unsqueeze(3);
    }

    let filters = weight.dim(0).floor_div(groups);
    let depth = weight.dim(1) * tap_count;
    let matrices =
        weight.reshape(&[groups, filters, depth]).broadcast(&[batch, groups, filters, depth]);
    let y = matrices.matmul(patches.move_axis(3, 1).reshape(&[batch, groups, depth, positions]));
    let y = y.reshape(&[vec![batch, weight.dim(0)], output_lens].concat());
    Ok(with_bias(y, n.optional(3)))
}

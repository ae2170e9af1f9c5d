//! RoiAlign and MaxRoiPool, which turn regions of interest of any size into grids of one size.
//!
//! Each region is cut into bins, and each bin gives one output pixel. The regions' sizes are data, so
//! both ops are loops in the graph, which differentiate like any other.

use whaam_ir::{Binary, DType, Dim, Reduction, Result, Unary, Val, ensure};

use super::sampling::{interpolate, linear_taps, weighted_corners};
use crate::import::node::{Node, checked_labels};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "RoiAlign" 10 Exact Wide => roi_align(n)?;
    "MaxRoiPool" 1 Exact Wide => max_roi_pool(n)?;
}

/// How RoiAlign combines the samples of a bin.
#[derive(Clone, Copy, PartialEq)]
enum Pooling {
    Average,
    Max,
}

/// How the regions are cut along one axis of the image. Each field broadcasts as `[regions, 1, 1]`.
#[derive(Clone, Copy)]
struct Bins<'b> {
    /// Where the first bin starts.
    start: Val<'b>,
    /// The length of a bin.
    size: Val<'b>,
    /// The number of samples in a bin.
    samples: Val<'b>,
}

/// What the loop of RoiAlign reads from outside.
struct AlignOperands<'b> {
    images: Val<'b>,
    /// The image that each region lies in.
    image_indices: Val<'b>,
    /// The bins along the height and along the width.
    bins: [Bins<'b>; 2],
}

impl<'b> AlignOperands<'b> {
    fn to_captures(&self) -> Vec<Val<'b>> {
        let mut captures = vec![self.images, self.image_indices];
        for bins in self.bins {
            captures.extend([bins.start, bins.size, bins.samples]);
        }
        captures
    }

    fn from_captures(captures: &[Val<'b>]) -> Self {
        let bins = [2, 5].map(|first| Bins {
            start: captures[first],
            size: captures[first + 1],
            samples: captures[first + 2],
        });
        Self { images: captures[0], image_indices: captures[1], bins }
    }
}

/// Loops over the samples within a bin, each time for all bins of all regions.
fn roi_align<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (images, [batch, channels, _, _]) = n.shaped(0)?;
    let (boxes, [regions, _]) = n.shaped(1)?;
    let dtype = images.dtype();
    // The default, which comes first, changed in opset 16.
    let modes = match n.opset {
        16.. => ["half_pixel", "output_half_pixel"],
        _ => ["output_half_pixel", "half_pixel"],
    };
    let is_half_pixel = n.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
    let pooling = n.choose("mode", &[("avg", Pooling::Average), ("max", Pooling::Max)])?;
    let sampling_ratio = n.int("sampling_ratio", 0)?;
    let output_height = Dim::from(n.count("output_height", Some(1))?);
    let output_width = Dim::from(n.count("output_width", Some(1))?);

    let shift = if is_half_pixel { 0.5 } else { 0.0 };
    let boxes = boxes.cast(dtype) * n.float("spatial_scale", 1.0)? - shift;
    let boxes = boxes.reshape(&[regions, 4.into()]);
    let image_indices = checked_labels(n.integers(2)?.reshape(&[regions]), batch).along(0, 3);

    let cut = |[start_column, end_column]: [usize; 2], bin_count: Dim| {
        let start = boxes.layer(1, start_column).along(0, 3);
        let end = boxes.layer(1, end_column).along(0, 3);
        // In the older mode a region is at least one pixel long.
        let extent = if is_half_pixel { end - start } else { (end - start).max(1.0) };
        let size = extent / bin_count;
        let samples = match sampling_ratio {
            1.. => n.b.scalar(dtype, sampling_ratio as f64),
            _ => size.apply(Unary::Ceil),
        };
        Bins { start, size, samples }
    };
    // The loop runs as often as the region with the most samples needs.
    let most_samples =
        |bins: Bins<'b>| n.scope.length(bins.samples.ravel().reduce(Reduction::Max, &[0]).max(0.0));
    // A box is `[x1, y1, x2, y2]`.
    let vertical = cut([1, 3], output_height);
    let sample_rows = most_samples(vertical)?;
    let horizontal = cut([0, 2], output_width);
    let sample_columns = most_samples(horizontal)?;

    let captures =
        AlignOperands { images, image_indices, bins: [vertical, horizontal] }.to_captures();
    let neutral = if pooling == Pooling::Average { 0.0 } else { f64::NEG_INFINITY };
    let first = n.b.filled(dtype, &[regions, output_height, output_width, channels], neutral);
    let steps = sample_rows * sample_columns;
    let outputs = n.b.repeat(steps, &[first], &captures, |step, carried, captures| {
        let sample = [step / sample_columns, step.binary(Binary::Rem, sample_columns)];
        Ok(vec![add_sample(carried[0], sample, &AlignOperands::from_captures(captures), pooling)])
    })?;

    let total = outputs[0];
    let y = match pooling {
        Pooling::Average => {
            let samples = vertical.samples * horizontal.samples;
            total / samples.max(1.0).unsqueeze(samples.rank())
        }
        Pooling::Max => zero_if_empty(total),
    };
    Ok(y.move_axis(3, 1))
}

/// Takes one more sample into `total`, which is `[regions, height, width, channels]`. `sample` is its
/// row and its column within each bin.
fn add_sample<'r>(
    total: Val<'r>,
    sample: [Val<'r>; 2],
    &AlignOperands { images, image_indices, bins }: &AlignOperands<'r>,
    pooling: Pooling,
) -> Val<'r> {
    let b = total.builder;
    // A region with fewer samples skips this one. A sample outside the image counts, as zero.
    let mut is_taken = b.scalar(DType::Bool, 1.0);
    let mut is_inside = b.scalar(DType::Bool, 1.0);
    let mut taps = Vec::new();
    for (axis, Bins { start, size, samples }) in bins.into_iter().enumerate() {
        let index = sample[axis].cast(images.dtype());
        let len = images.dim(2 + axis);
        let bin_start =
            start + b.positions(&total.dims_before(3), 1 + axis).cast(images.dtype()) * size;
        let coordinate = bin_start + (index + 0.5) * size / samples.max(1.0);
        is_taken = is_taken & index.less(samples);
        is_inside = is_inside & coordinate.at_least(-1.0) & coordinate.at_most(len);
        taps.push(linear_taps(coordinate.max(0.0).min(len - 1)));
    }
    let is_taken = is_taken.unsqueeze(is_taken.rank());
    let is_inside = is_inside.unsqueeze(is_inside.rank());

    if pooling == Pooling::Average {
        return total
            + (is_taken & is_inside).select(interpolate(images, image_indices, &taps), 0.0);
    }
    // ONNX takes the largest of the weighted corners, not of their sums.
    let mut largest = total;
    for corner in weighted_corners(images, image_indices, &taps) {
        largest = is_taken.select(largest.max(is_inside.select(corner, 0.0)), largest);
    }
    largest
}

/// The maximum over a bin without pixels is zero.
fn zero_if_empty(largest: Val<'_>) -> Val<'_> {
    largest.greater(f64::NEG_INFINITY).select(largest, 0.0)
}

/// Loops over the regions, each of which is `[image, x1, y1, x2, y2]`.
fn max_roi_pool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let images = n.input_with_rank(0, 4)?;
    let (boxes, [regions, _]) = n.shaped(1)?;
    let scale = n.float("spatial_scale", 1.0)?;
    let bin_counts = n.required_ints("pooled_shape")?;
    let fits = bin_counts.len() == 2 && bin_counts.iter().all(|&count| count > 0);
    ensure!(fits, Model, "pooled_shape needs two positive numbers");

    let captures = [images, boxes.reshape(&[regions, 5.into()]).detach()];
    let outputs = n.b.repeat(regions, &[], &captures, |step, _, captures| {
        let images = captures[0];
        let region = captures[1].gather(0, step);
        let image_index = checked_labels(region.layer(0, 0).cast(DType::I64), images.dim(0));
        let mut y = images.gather(0, image_index);
        // The maximum over a bin is taken along the height, and then along the width.
        for (columns, &bin_count) in [[2, 4], [1, 3]].into_iter().zip(&bin_counts) {
            let bounds = columns.map(|column| (region.layer(0, column) * scale + 0.5).floor());
            y = max_over_bins(y, bounds, bin_count);
        }
        Ok(vec![zero_if_empty(y)])
    })?;
    Ok(outputs[0])
}

/// Pools axis 1 of `[channels, len, other]`, from pixel `first` to pixel `last`, and gives
/// `[channels, other, bin_count]`. Doing so twice restores the order of the axes.
fn max_over_bins<'r>(x: Val<'r>, [first, last]: [Val<'r>; 2], bin_count: i64) -> Val<'r> {
    let b = x.builder;
    let edge_numbers = b.iota(bin_count.saturating_add(1)).cast(x.dtype()).unsqueeze(1);
    let bin_size = (last - first + 1.0).max(1.0) / bin_count as f64;
    let edges = edge_numbers * bin_size;
    let pixels = b.iota(x.dim(1)).cast(x.dtype()) - first;
    let is_in_bin = pixels.at_least(edges.narrow(0, 0, bin_count).floor())
        & pixels.less(edges.narrow(0, 1, bin_count).apply(Unary::Ceil));
    let candidates = is_in_bin.select(x.transpose().unsqueeze(2), f64::NEG_INFINITY);
    candidates.reduce(Reduction::Max, &[3]).squeeze(&[3])
}

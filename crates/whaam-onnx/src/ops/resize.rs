//! Resize, and its predecessor Upsample.
//!
//! Axes are resized one at a time. Each new position maps to a *source*, a coordinate on the old axis.
//! Its value is that of the nearest old position, or a weighted sum of a few *taps* around the source.
//! So each axis takes a few gathers, and all variants differ only in the formulas for their indices
//! and weights.

use whaam_ir::{DType, Dim, Result, Tensor, Unary, Val, bail, element_count, ensure};

use super::activations::clamp;
use super::sampling::cubic_weight;
use crate::import::node::{Node, axes, first_axes, required};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Resize" 10 Exact Wide => resize(n)?;
    "Upsample" 1 Exact Wide => resize(n)?;
}

/// The most taps that are written as a sum of gathers, which needs no tensor that many times larger.
const MAX_UNROLLED_TAPS: usize = 4;

/// The input of Resize that has the new lengths.
const SIZES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

/// How a new position maps to its source. [`Method::sources`] has the formulas.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixelForNearest,
    TfCropAndResize,
}

/// Which old position is the nearest to a source.
#[derive(Clone, Copy)]
enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
    /// Down when enlarging and up when shrinking, as ONNX Runtime has it before opset 11.
    ByScale,
}

/// The value of `nearest_mode`.
#[derive(Clone, Copy)]
enum NearestMode {
    Unstated,
    Stated(Rounding),
    /// Files from PopART may have this one, which is not in the standard.
    Pytorch,
}

/// What the node's attributes say.
struct Method {
    interpolation: Interpolation,
    mapping: Mapping,
    rounding: Rounding,
    cubic_coefficient: f64,
    /// Whether taps outside the input have no weight. Otherwise they read its edge.
    excludes_outside: bool,
    /// Whether shrinking widens the filter, so that every old position counts.
    antialias: bool,
    /// The value where a crop reaches outside the input.
    extrapolation: f64,
}

/// What happens to one axis. The values are scalars of the type that coordinates are computed in.
struct AxisResize<'b> {
    axis: usize,
    old_len: Dim,
    new_len: Dim,
    scale: Val<'b>,
    /// Where a crop starts and ends, as fractions of the old axis.
    crop: [Val<'b>; 2],
}

/// The new length of an axis, with the scale that maps positions to sources. Because of rounding, that
/// need not be the ratio of the lengths.
struct Target<'b> {
    len: Dim,
    scale: Val<'b>,
}

/// The taps of each new position. Both fields are `[new_len, taps]`.
struct Taps<'b> {
    positions: Val<'b>,
    weights: Val<'b>,
}

fn resize<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let input = n.input(0)?;
    let method = Method::of(n)?;
    let float_type = if input.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let mut y = input;
    if method.interpolation != Interpolation::Nearest {
        y = n.shadow(input).unwrap_or(input).cast(float_type);
    }

    let crops = method.mapping == Mapping::TfCropAndResize;
    let mut inside_masks = Vec::new();
    for change in axis_resizes(n, input, float_type)? {
        if crops {
            let sources = method.sources(&change);
            let is_inside = sources.at_least(0.0) & sources.at_most(change.old_len - 1);
            inside_masks.push(is_inside.along(change.axis, input.rank()));
        }
        if crops || !leaves_axis_alone(n, &change)? {
            y = method.resize_axis(n, y, &change)?;
        }
    }
    for is_inside in inside_masks {
        y = is_inside.select(y, method.extrapolation);
    }

    if y.dtype() == input.dtype() {
        return Ok(y);
    }
    // Integers were interpolated as floats, and a cubic can overshoot their range.
    let (low, high) = input.dtype().integer_range();
    if n.shadow(input).is_some() && input.dtype().size() <= 2 {
        return Ok(n.quantize(y, None, input.dtype()));
    }
    Ok(clamp(y.apply(Unary::Round), low as f64, high as f64).cast(input.dtype()))
}

/// Whether the length is certain to stay and the scale to be 1, as for the batch and the channels.
fn leaves_axis_alone<'b>(n: &Node<'_, 'b>, change: &AxisResize<'b>) -> Result<bool> {
    let policy = n.string("keep_aspect_ratio_policy")?;
    let scale_is_ratio_of_lengths =
        n.optional(SIZES).is_some() && policy.is_none_or(|policy| policy == "stretch");
    Ok(change.new_len == change.old_len
        && n.scope
            .constant_number(change.scale)
            .map_or(scale_is_ratio_of_lengths, |scale| scale == 1.0))
}

/// Whether the node is a Resize of opset 11 or later, which has the crop, the sizes and the modes.
fn is_modern(n: &Node<'_, '_>) -> bool {
    n.opset >= 11 && n.op_type() == "Resize"
}

/// An optional input. Exporters also leave one out by making it empty.
fn non_empty_input<'b>(n: &Node<'_, 'b>, position: usize) -> Option<Val<'b>> {
    n.optional(position).filter(|input| element_count(&input.shape()) != Dim::ZERO)
}

/// The scales, from wherever the node's version has them.
fn stated_scales<'b>(n: &Node<'_, 'b>) -> Result<Option<Val<'b>>> {
    let scales = match n.opset {
        9.. => return Ok(non_empty_input(n, if is_modern(n) { 2 } else { 1 })),
        7.. => required(n.floats("scales")?, "scales")?.to_vec(),
        _ => vec![
            1.0,
            1.0,
            n.float("height_scale", 1.0)? as f32,
            n.float("width_scale", 1.0)? as f32,
        ],
    };
    Ok(Some(n.b.constant(Tensor::new(&scales, &[scales.len()])?)))
}

fn axis_resizes<'b>(
    n: &Node<'_, 'b>,
    x: Val<'b>,
    float_type: DType,
) -> Result<Vec<AxisResize<'b>>> {
    let scales = stated_scales(n)?;
    let axes = axes(&n.ints("axes")?.unwrap_or_else(|| first_axes(x.rank())), x.rank())?;
    let old_lens: Vec<_> = axes.iter().map(|&axis| x.dim(axis)).collect();
    let policy = n.choose(
        "keep_aspect_ratio_policy",
        &[
            ("stretch", AspectRatio::Stretch),
            ("not_larger", AspectRatio::NotLarger),
            ("not_smaller", AspectRatio::NotSmaller),
        ],
    )?;
    let targets = if is_modern(n) && non_empty_input(n, SIZES).is_some() {
        targets_from_sizes(n, &old_lens, policy, float_type)?
    } else {
        targets_from_scales(n, &old_lens, required(scales, "scales")?, float_type)?
    };

    // The region of interest lists all starts, and then all ends.
    let region = if is_modern(n) { non_empty_input(n, 1) } else { None };
    let mut changes = Vec::new();
    for (index, Target { len, scale }) in targets.into_iter().enumerate() {
        let crop = [0, 1].map(|side: usize| match region {
            Some(region) => {
                let sides = region.reshape(&[2.into(), axes.len().into()]);
                sides.layer(0, side).layer(0, index).cast(float_type)
            }
            None => n.b.scalar(float_type, side as f64),
        });
        changes.push(AxisResize {
            axis: axes[index],
            old_len: old_lens[index],
            new_len: len,
            scale,
            crop,
        });
    }
    Ok(changes)
}

/// How the stated sizes are met.
#[derive(Clone, Copy, PartialEq)]
enum AspectRatio {
    /// Exactly, with a scale for each axis.
    Stretch,
    /// With one scale, so that no axis is larger.
    NotLarger,
    /// With one scale, so that no axis is smaller.
    NotSmaller,
}

fn targets_from_sizes<'b>(
    n: &Node<'_, 'b>,
    old_lens: &[Dim],
    policy: AspectRatio,
    float_type: DType,
) -> Result<Vec<Target<'b>>> {
    let sizes = n.dims(SIZES)?;
    let count = old_lens.len();
    ensure!(sizes.len() == count, Model, "expected {count} sizes, found {}", sizes.len());
    let mut targets = Vec::new();
    for (len, &old_len) in sizes.into_iter().zip(old_lens) {
        targets.push(Target { len, scale: n.b.dim_value(len).cast(float_type) / old_len });
    }
    if policy == AspectRatio::Stretch {
        return Ok(targets);
    }

    let mut scale = required(targets.first(), "sizes")?.scale;
    for target in &targets[1..] {
        scale = if policy == AspectRatio::NotLarger {
            scale.min(target.scale)
        } else {
            scale.max(target.scale)
        };
    }
    for (target, &old_len) in targets.iter_mut().zip(old_lens) {
        *target = Target { len: n.scope.length((scale * old_len + 0.5).floor())?, scale };
    }
    Ok(targets)
}

fn targets_from_scales<'b>(
    n: &Node<'_, 'b>,
    old_lens: &[Dim],
    scales: Val<'b>,
    float_type: DType,
) -> Result<Vec<Target<'b>>> {
    let scales = scales.reshape(&[old_lens.len().into()]);
    let mut targets = Vec::new();
    for (index, &old_len) in old_lens.iter().enumerate() {
        let len = scaled_length(n, old_len, scales.layer(0, index))?;
        targets.push(Target { len, scale: scales.layer(0, index).cast(float_type) });
    }
    Ok(targets)
}

/// `floor(len * scale)`, with the product rounded to single precision as ONNX Runtime has it.
fn scaled_length<'b>(n: &Node<'_, 'b>, len: Dim, scale: Val<'b>) -> Result<Dim> {
    // A constant scale such as 2 or 0.5 keeps the length a formula, which needs no measuring.
    const DENOMINATOR: i64 = 256;
    match n.scope.constant_number(scale).map(|scale| scale * DENOMINATOR as f64) {
        Some(numerator) if numerator <= 0.0 => bail!(Model, "a scale must be above 0"),
        Some(numerator) if numerator.fract() == 0.0 => {
            Ok((len * numerator as i64).floor_div(DENOMINATOR.into()))
        }
        _ => n.scope.length((scale.cast(DType::F32) * len).floor()),
    }
}

impl Method {
    fn of(n: &Node<'_, '_>) -> Result<Self> {
        let nearest_modes = [
            ("", NearestMode::Unstated),
            ("round_prefer_floor", NearestMode::Stated(Rounding::HalfDown)),
            ("round_prefer_ceil", NearestMode::Stated(Rounding::HalfUp)),
            ("floor", NearestMode::Stated(Rounding::Floor)),
            ("ceil", NearestMode::Stated(Rounding::Ceil)),
            ("pytorch", NearestMode::Pytorch),
        ];
        let mappings = [
            ("half_pixel", Mapping::HalfPixel),
            ("half_pixel_symmetric", Mapping::HalfPixelSymmetric),
            ("pytorch_half_pixel", Mapping::PytorchHalfPixel),
            ("align_corners", Mapping::AlignCorners),
            ("asymmetric", Mapping::Asymmetric),
            ("tf_half_pixel_for_nn", Mapping::TfHalfPixelForNearest),
            ("tf_crop_and_resize", Mapping::TfCropAndResize),
        ];
        let interpolations = [
            ("nearest", Interpolation::Nearest),
            ("linear", Interpolation::Linear),
            ("bilinear", Interpolation::Linear),
            ("cubic", Interpolation::Cubic),
        ];

        let nearest_mode = n.choose("nearest_mode", &nearest_modes)?;
        let stated_mapping = n.choose("coordinate_transformation_mode", &mappings)?;
        let (mapping, rounding) = match nearest_mode {
            NearestMode::Stated(rounding) => (stated_mapping, rounding),
            NearestMode::Unstated if is_modern(n) => (stated_mapping, Rounding::HalfDown),
            NearestMode::Unstated => (Mapping::Asymmetric, Rounding::ByScale),
            NearestMode::Pytorch => (Mapping::Asymmetric, Rounding::Floor),
        };
        Ok(Self {
            interpolation: n.choose("mode", &interpolations)?,
            mapping,
            rounding,
            cubic_coefficient: n.float("cubic_coeff_a", -0.75)?,
            excludes_outside: n.flag("exclude_outside", false)?,
            antialias: n.flag("antialias", false)?,
            extrapolation: n.float("extrapolation_value", 0.0)?,
        })
    }

    fn resize_axis<'b>(
        &self,
        n: &Node<'_, 'b>,
        x: Val<'b>,
        change: &AxisResize<'b>,
    ) -> Result<Val<'b>> {
        let axis = change.axis;
        let sources = self.sources(change);
        // A position outside the old axis reads its edge.
        let read = |positions: Val<'b>| {
            x.gather(axis, positions.cast(DType::I64).min(change.old_len - 1).max(0.0))
        };
        if self.interpolation == Interpolation::Nearest {
            return Ok(read(self.nearest(sources, change.scale)));
        }

        let Taps { positions, weights } = self.taps(n, sources, change)?;
        if let Some(tap_count @ 1..=MAX_UNROLLED_TAPS) = positions.dim(1).size() {
            let term = |tap: usize| {
                read(positions.layer(1, tap)) * weights.layer(1, tap).along(axis, x.rank())
            };
            let mut sum = term(0);
            for tap in 1..tap_count {
                sum = sum + term(tap);
            }
            return Ok(sum);
        }
        // One gather reads all taps, along a new axis after `axis`.
        let later_axes = vec![Dim::ONE; x.dims_from(axis + 1).len()];
        let terms = read(positions) * weights.regroup(2, 0, &later_axes);
        Ok(terms.sum(&[axis + 1]).squeeze(&[axis + 1]))
    }

    /// The source of each new position.
    fn sources<'b>(&self, change: &AxisResize<'b>) -> Val<'b> {
        let &AxisResize { old_len, new_len, scale, crop: [start, end], .. } = change;
        let b = scale.builder;
        let positions = b.iota(new_len).cast(scale.dtype());
        let is_single = b.dim_value(new_len).equal(1.0);
        // Where the centre of each new pixel lies, if old pixels reach from one whole number to the next.
        let centres = (positions + 0.5) / scale;
        let old_span = old_len - 1;
        let new_span = (new_len - 1).maximum(Dim::ONE);
        match self.mapping {
            Mapping::HalfPixel => centres - 0.5,
            Mapping::HalfPixelSymmetric => {
                // What was lost by rounding the length down is shared between both ends.
                let covered = b.dim_value(new_len).cast(scale.dtype()) / (scale * old_len);
                (1.0 - covered) * old_len * 0.5 + centres - 0.5
            }
            Mapping::PytorchHalfPixel => (!is_single).select(centres - 0.5, 0.0),
            Mapping::AlignCorners => positions * old_span / new_span,
            Mapping::Asymmetric => positions / scale,
            Mapping::TfHalfPixelForNearest => centres,
            Mapping::TfCropAndResize => {
                let middle = (start + end) * 0.5 * old_span;
                let spread = start * old_span + positions * (end - start) * old_span / new_span;
                is_single.select(middle, spread)
            }
        }
    }

    fn nearest<'b>(&self, sources: Val<'b>, scale: Val<'b>) -> Val<'b> {
        match self.rounding {
            Rounding::HalfDown => (sources - 0.5).apply(Unary::Ceil),
            Rounding::HalfUp => (sources + 0.5).floor(),
            Rounding::Floor => sources.floor(),
            Rounding::Ceil => sources.apply(Unary::Ceil),
            Rounding::ByScale => {
                scale.less(1.0).select(sources.apply(Unary::Ceil), sources.floor())
            }
        }
    }

    fn taps<'b>(
        &self,
        n: &Node<'_, 'b>,
        sources: Val<'b>,
        change: &AxisResize<'b>,
    ) -> Result<Taps<'b>> {
        let float_type = change.scale.dtype();
        let is_cubic = self.interpolation == Interpolation::Cubic;
        // The filter reaches `radius` to each side. Shrinking the distances widens it.
        let radius = if is_cubic { 2.0 } else { 1.0 };
        let distance_scale =
            if self.antialias { change.scale.min(1.0) } else { n.b.scalar(float_type, 1.0) };
        let taps_per_side = n.scope.length((radius / distance_scale).apply(Unary::Ceil))?;

        // The offsets count from the old position just below the source.
        let sources = sources.unsqueeze(1);
        let offsets = (n.b.iota(taps_per_side * 2) - taps_per_side + 1.0).cast(float_type);
        let below = sources.floor();
        let signed_distances = offsets - (sources - below);
        // The side of a tap is known. An `abs` would have no gradient for a source right on it.
        let distances =
            signed_distances * offsets.greater(0.0).select(distance_scale, -distance_scale);
        let positions = below + offsets;

        let mut weights = if is_cubic {
            cubic_weight(distances, self.cubic_coefficient)
        } else {
            distances.at_most(1.0).select(1.0 - distances, 0.0)
        };
        if self.excludes_outside {
            weights = positions.is_within(change.old_len).select(weights, 0.0);
        }
        // In both cases the weights no longer add up to 1.
        if self.excludes_outside || self.antialias {
            weights = weights / weights.sum(&[1]);
        }
        Ok(Taps { positions, weights })
    }
}

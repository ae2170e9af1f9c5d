//! Resizing, one axis at a time: each new position is a weighted sum of a few old ones.

use whaam_ir::{DType, Dim, Reduction, Result, Unary, Val, bail, element_count, ensure};

use super::activations::clamp;
use super::sampling::cubic;
use crate::import::node::{Node, axes, required};

operators! { n:
    "Resize" 10 Exact Wide => resize(n)?;
    "Upsample" 1 Exact Wide => resize(n)?;
}

/// The most taps that are written as a sum of gathers, which needs no tensor that many times larger.
const MOST_UNROLLED: usize = 4;

struct Method {
    mode: &'static str,
    mapping: &'static str,
    rounding: &'static str,
    cubic: f64,
    excludes_outside: bool,
    antialias: bool,
    outside: f64,
}

/// What happens to one axis. The numbers are scalars of the type that coordinates are computed in.
struct Stretch<'b> {
    axis: usize,
    len: Dim,
    scale: Val<'b>,
    region: [Val<'b>; 2],
}

fn method(n: &Node<'_, '_>) -> Result<Method> {
    let is_old = n.opset < 11 || n.op_type() == "Upsample";
    let mappings = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ];
    // Files from PopART may have the mode "pytorch", which is not in the standard.
    let roundings = ["", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "pytorch"];
    let (stated, mapping) = (
        n.choice("nearest_mode", &roundings)?,
        n.choice("coordinate_transformation_mode", &mappings)?,
    );
    let (mapping, rounding) = match stated {
        "" if !is_old => (mapping, "round_prefer_floor"),
        "" => ("asymmetric", ""),
        "pytorch" => ("asymmetric", "floor"),
        _ => (mapping, stated),
    };
    Ok(Method {
        mode: n.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?,
        mapping,
        rounding,
        cubic: n.float("cubic_coeff_a", -0.75)?,
        excludes_outside: n.flag("exclude_outside", false)?,
        antialias: n.flag("antialias", false)?,
        outside: n.float("extrapolation_value", 0.0)?,
    })
}

/// `floor(len * scale)`, with the product rounded to single precision as ONNX Runtime has it.
fn scaled_length<'b>(n: &Node<'_, 'b>, len: Dim, scale: Val<'b>) -> Result<Dim> {
    match n.scope.constant_number(scale).map(|scale| scale * 256.0) {
        Some(units) if units <= 0.0 => bail!(Model, "a scale must be above 0"),
        Some(units) if units.fract() == 0.0 => Ok((len * units as i64).floor_div(256.into())),
        _ => n.scope.length((scale.cast(DType::F32) * len).floor()),
    }
}

fn stretches<'b>(n: &Node<'_, 'b>, x: Val<'b>, dtype: DType) -> Result<Vec<Stretch<'b>>> {
    let given = |position| n.optional(position).filter(|x| element_count(&x.shape()) != Dim::ZERO);
    let stated = |scales: &[f32]| {
        whaam_ir::Tensor::new(scales, &[scales.len()]).map(|scales| n.b.constant(scales))
    };
    let (region, scales, sizes) = match n.opset {
        11.. if n.op_type() == "Resize" => (given(1), given(2), given(3)),
        9.. => (None, given(1), None),
        7.. => (None, Some(stated(required(n.floats("scales")?, "scales")?)?), None),
        _ => (
            None,
            Some(stated(&[
                1.0,
                1.0,
                n.float("height_scale", 1.0)? as f32,
                n.float("width_scale", 1.0)? as f32,
            ])?),
            None,
        ),
    };
    let named = axes(&n.ints("axes")?.unwrap_or_else(|| (0..x.rank() as i64).collect()), x.rank())?;
    let (count, number) = (Dim::from(named.len()), |len: Dim| n.b.dim_value(len).cast(dtype));
    let policy = n.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    let mut targets = Vec::new();
    if sizes.is_some() {
        let lens = n.dims(3)?;
        ensure!(lens.len() == named.len(), Model, "expected {count} sizes, found {}", lens.len());
        targets.extend(named.iter().zip(lens).map(|(&axis, len)| (len, number(len) / x.dim(axis))));
        if policy != "stretch" {
            let scale = required(
                targets
                    .iter()
                    .map(|target| target.1)
                    .reduce(|a, b| if policy == "not_larger" { a.min(b) } else { a.max(b) }),
                "sizes",
            )?;
            targets = named
                .iter()
                .map(|&axis| Ok((n.scope.length((scale * x.dim(axis) + 0.5).floor())?, scale)))
                .collect::<Result<_>>()?;
        }
    } else {
        let scales = required(scales, "scales")?.reshape(&[count]);
        for (at, &axis) in named.iter().enumerate() {
            targets.push((
                scaled_length(n, x.dim(axis), scales.layer(0, at))?,
                scales.layer(0, at).cast(dtype),
            ));
        }
    }
    let bound = |at: usize, side: usize| {
        region.map_or_else(
            || n.b.scalar(dtype, side as f64),
            |region| region.reshape(&[2.into(), count]).layer(0, side).layer(0, at).cast(dtype),
        )
    };
    let stretch = |(at, (axis, (len, scale)))| Stretch {
        axis,
        len,
        scale,
        region: [bound(at, 0), bound(at, 1)],
    };
    Ok(named.into_iter().zip(targets).enumerate().map(stretch).collect())
}

impl Method {
    /// Where on an old axis of `old` each new position lies.
    fn sources<'b>(
        &self,
        &Stretch { len, scale, region: [start, end], .. }: &Stretch<'b>,
        old: Dim,
    ) -> Val<'b> {
        let b = scale.builder;
        let (positions, is_single) = (b.iota(len).cast(scale.dtype()), b.dim_value(len).equal(1.0));
        let (centres, steps) = ((positions + 0.5) / scale, (len - 1).maximum(Dim::ONE));
        match self.mapping {
            "half_pixel" => centres - 0.5,
            "half_pixel_symmetric" => {
                (1.0 - b.dim_value(len).cast(scale.dtype()) / (scale * old)) * old * 0.5 + centres
                    - 0.5
            }
            "pytorch_half_pixel" => (!is_single).select(centres - 0.5, 0.0),
            "align_corners" => positions * (old - 1) / steps,
            "asymmetric" => positions / scale,
            "tf_half_pixel_for_nn" => centres,
            _ => is_single.select(
                (start + end) * 0.5 * (old - 1),
                start * (old - 1) + positions * (end - start) * (old - 1) / steps,
            ),
        }
    }

    fn nearest<'b>(&self, sources: Val<'b>, scale: Val<'b>) -> Val<'b> {
        let ceiling = |x: Val<'b>| x.apply(Unary::Ceil);
        match self.rounding {
            "round_prefer_floor" => ceiling(sources - 0.5),
            "round_prefer_ceil" => (sources + 0.5).floor(),
            "floor" => sources.floor(),
            "ceil" => ceiling(sources),
            _ => scale.less(1.0).select(ceiling(sources), sources.floor()),
        }
    }

    /// The positions `[len, taps]` around each source, and their weights.
    fn taps<'b>(
        &self,
        n: &Node<'_, 'b>,
        sources: Val<'b>,
        scale: Val<'b>,
        old: Dim,
    ) -> Result<[Val<'b>; 2]> {
        let (support, squeeze) = (
            if self.mode == "cubic" { 2.0 } else { 1.0 },
            if self.antialias { scale.min(1.0) } else { n.b.scalar(scale.dtype(), 1.0) },
        );
        let reach = n.scope.length((support / squeeze).apply(Unary::Ceil))?;
        let (sources, offsets) =
            (sources.unsqueeze(1), (n.b.iota(reach * 2) - reach + 1.0).cast(scale.dtype()));
        // Which side of the source a tap is on stays fixed, so that a source on a tap has a gradient.
        let distances = (offsets - (sources - sources.floor()))
            * offsets.greater(0.0).select(squeeze, -squeeze);
        let positions = sources.floor() + offsets;
        let mut weights = match self.mode {
            "cubic" => cubic(distances, self.cubic),
            _ => distances.at_most(1.0).select(1.0 - distances, 0.0),
        };
        if self.excludes_outside {
            weights = positions.is_within(old).select(weights, 0.0);
        }
        Ok([
            positions,
            if self.excludes_outside || self.antialias {
                weights / weights.reduce(Reduction::Sum, &[1])
            } else {
                weights
            },
        ])
    }

    fn apply<'b>(&self, n: &Node<'_, 'b>, x: Val<'b>, stretch: &Stretch<'b>) -> Result<Val<'b>> {
        let (axis, old) = (stretch.axis, x.dim(stretch.axis));
        let sources = self.sources(stretch, old);
        let read =
            |positions: Val<'b>| x.gather(axis, positions.cast(DType::I64).min(old - 1).max(0.0));
        let y = if self.mode == "nearest" {
            read(self.nearest(sources, stretch.scale))
        } else {
            let [positions, weights] = self.taps(n, sources, stretch.scale, old)?;
            let term =
                |tap| read(positions.layer(1, tap)) * weights.layer(1, tap).along(axis, x.rank());
            match positions.dim(1).size().filter(|&taps| (1..=MOST_UNROLLED).contains(&taps)) {
                Some(taps) => (1..taps).map(term).fold(term(0), |sum, term| sum + term),
                None => (read(positions)
                    * weights.regroup(2, 0, &vec![Dim::ONE; x.rank() - axis - 1]))
                .sum(&[axis + 1])
                .squeeze(&[axis + 1]),
            }
        };
        Ok(y)
    }
}

fn resize<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (given, method) = (n.input(0)?, method(n)?);
    let dtype = if given.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let (mut x, mut inside) =
        (if method.mode == "nearest" { given } else { given.cast(dtype) }, Vec::new());
    for stretch in stretches(n, given, dtype)? {
        let (axis, old) = (stretch.axis, x.dim(stretch.axis));
        let crops = method.mapping == "tf_crop_and_resize";
        let keeps = n.scope.constant_number(stretch.scale).map_or(
            n.optional(3).is_some()
                && n.string("keep_aspect_ratio_policy")?.is_none_or(|policy| policy == "stretch"),
            |scale| scale == 1.0,
        );
        if crops {
            let sources = method.sources(&stretch, old);
            inside.push((sources.at_least(0.0) & sources.at_most(old - 1)).along(axis, x.rank()));
        }
        if crops || !keeps || stretch.len != old {
            x = method.apply(n, x, &stretch)?;
            // After a failure `x` has lost its axes.
            n.b.check()?;
        }
    }
    let y = inside.into_iter().fold(x, |x, is_inside| is_inside.select(x, method.outside));
    Ok(match given.dtype().integer_range() {
        (low, high) if y.dtype() != given.dtype() => {
            clamp(y.apply(Unary::Round), low as f64, high as f64).cast(given.dtype())
        }
        _ => y,
    })
}

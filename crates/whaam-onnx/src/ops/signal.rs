//! Fourier transforms, their windows, and mel filters.

use std::f64::consts::{LN_10, TAU};
use std::sync::Arc;

use rustfft::num_complex::Complex;
use rustfft::{FftDirection, FftPlanner};
use whaam_ir::{DType, Dim, HostOp, Result, Tensor, Unary, Val, ensure};

use crate::import::node::{Node, axis};

operators! { n:
    "DFT" 17 Exact Wide Plain => dft(n)?;
    "STFT" 17 Exact Wide => stft(n)?;
    "HannWindow" 17 None Plain => window(n, [0.5, 0.5, 0.0])?;
    "BlackmanWindow" 17 None Plain => window(n, [0.42, 0.5, 0.08])?;
    "HammingWindow" 17 None Plain => match n.opset >= 29 {
        true => window(n, [n.float("alpha", 0.54)?, n.float("beta", 0.46)?, 0.0])?,
        false => window(n, [25.0 / 46.0, 21.0 / 46.0, 0.0])?,
    };
    "MelWeightMatrix" 17 Zero Plain => mel_filters(n)?;
}

/// Up to this length, frames are transformed by a product with a matrix, which has a tuned kernel.
const LONGEST_PRODUCT: usize = 512;

/// The unscaled transform of `[..., len, 2]`. Its transpose is the one in the other direction.
fn fft(x: Val<'_>, direction: FftDirection) -> Val<'_> {
    let mut op = HostOp::new("FFT", x.ty(), move |inputs| {
        let x = &inputs[0];
        let mut values: Vec<_> =
            x.floats().as_chunks().0.iter().map(|&[re, im]| Complex::new(re, im)).collect();
        if !values.is_empty() {
            FftPlanner::new()
                .plan_fft(x.shape()[x.shape().len() - 2], direction)
                .process(&mut values);
        }
        Tensor::from_floats(
            x.dtype(),
            x.shape(),
            values.into_iter().flat_map(|value| [value.re, value.im]),
        )
    });
    op.gradient = Some(Arc::new(move |[_, _, seeds]| {
        vec![Some(fft(seeds[0], direction.opposite_direction()))]
    }));
    op.apply(x.builder, &[x])
}

/// The first `bins` of the transform of `[..., len, 1 or 2]`.
fn transform<'b>(
    n: &Node<'_, 'b>,
    x: Val<'b>,
    bins: Dim,
    direction: FftDirection,
) -> Result<Val<'b>> {
    n.b.check()?;
    let (axis, parts) =
        (x.rank() - 2, n.fixed(x.dim(x.rank() - 1), "whether the signal is complex")?);
    ensure!(matches!(parts, 1 | 2), Model, "the last axis of {} must have length 1 or 2", x.ty());
    let (Some(len @ 1..=LONGEST_PRODUCT), Some(bins)) = (x.dim(axis).size(), bins.size()) else {
        return Ok(fft(x.pad(axis + 1, [Dim::ZERO, (2 - parts).into()], 0.0), direction)
            .narrow(axis, 0, bins));
    };
    let sign = if direction == FftDirection::Forward { -1.0 } else { 1.0 };
    let row = |row: usize| {
        (0..bins).flat_map(move |bin| {
            let turn = row / parts * bin % len;
            // The sine of half a turn must be exactly zero, or a real bin would get a phase.
            let (sin, cos) = if 2 * turn == len {
                (0.0, -1.0)
            } else {
                (sign * TAU * turn as f64 / len as f64).sin_cos()
            };
            if row.is_multiple_of(parts) { [cos, sin] } else { [-sin, cos] }
        })
    };
    let matrix = n.b.constant(Tensor::from_floats(
        x.dtype(),
        &[len * parts, bins * 2],
        (0..len * parts).flat_map(row),
    )?);
    Ok(x.flatten(axis)
        .matmul(matrix)
        .reshape(&[&x.shape()[..axis], &[bins.into(), 2.into()]].concat()))
}

fn half(len: Dim) -> Dim {
    len.floor_div(2.into()) + 1
}

fn dft<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, is_inverse, is_one_sided) =
        (n.input_with_min_rank(0, 2)?, n.flag("inverse", false)?, n.flag("onesided", false)?);
    let named = if n.opset >= 20 {
        n.optional(2).map_or(Ok(-2), |_| n.scope.specialize(n.dim(2)?, "the axis"))?
    } else {
        n.int("axis", 1)?
    };
    let (own, last) = (axis(named, x.rank())?, x.rank() - 2);
    ensure!(
        own <= last,
        Model,
        "the last axis holds the parts of complex numbers, and cannot be transformed"
    );
    let (mut x, gives_reals) = (x.move_axis(own, last), is_inverse && is_one_sided);
    let len = n
        .optional(1)
        .map_or(Ok(if gives_reals { (x.dim(last) - 1) * 2 } else { x.dim(last) }), |_| n.dim(1))?;
    let resized = |x: Val<'b>, len: Dim| x.pad(last, [Dim::ZERO, len - x.dim(last)], 0.0);
    if gives_reals {
        // Each bin with a mirror image counts twice in the real part.
        let bins = n.b.iota(half(len)).unsqueeze(1);
        x = resized(x, half(len))
            * ((bins.greater(0.0) & (bins * 2.0).less(len)).cast(x.dtype()) + 1.0);
    }
    let y = match is_inverse {
        true => transform(n, resized(x, len), len, FftDirection::Inverse)? / len,
        false => transform(
            n,
            resized(x, len),
            if is_one_sided { half(len) } else { len },
            FftDirection::Forward,
        )?,
    };
    Ok(if gives_reals { y.narrow(last + 1, 0, 1) } else { y }.move_axis(last, own))
}

fn stft<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, step, window) = (n.input_with_min_rank(0, 2)?, n.dim(1)?, n.optional(2));
    let x = if x.rank() == 2 { x.unsqueeze(2) } else { x };
    let stated = n.optional(3).map(|_| n.dim(3)).transpose()?;
    let len = window
        .map(|window| window.dim(0))
        .filter(|len| len.known().is_some())
        .or(stated)
        .or(window.map(|window| window.dim(0)))
        .unwrap_or(x.dim(1));
    let starts = n.b.iota(((x.dim(1) - len).floor_div(step) + 1).maximum(Dim::ZERO)) * step;
    let frames = x.gather(1, starts.unsqueeze(1) + n.b.iota(len));
    let bins = if n.flag("onesided", true)? { half(len) } else { len };
    let Some(window) =
        window.map(|window| window.reshape(&[len, Dim::ONE])).filter(|_| x.dim(2) == Dim::ONE)
    else {
        let frames = window.map_or(frames, |window| frames * window.reshape(&[len, Dim::ONE]));
        return transform(n, frames, bins, FftDirection::Forward);
    };
    // A level frame's spectrum is the window's, which is transformed in double precision. In single,
    // its small bins can cancel to zero, and models that take their phase then divide zero by zero.
    let (level, spectrum) = (
        frames.narrow(2, 0, 1),
        fft(window.pad(1, [Dim::ZERO, Dim::ONE], 0.0), FftDirection::Forward),
    );
    Ok(transform(n, (frames - level) * window, bins, FftDirection::Forward)?
        + level * spectrum.narrow(0, 0, bins))
}

fn output_type(n: &Node<'_, '_>) -> Result<DType> {
    Ok(n.dtype("output_datatype")?.unwrap_or(DType::F32))
}

fn window<'b>(n: &Node<'_, 'b>, [constant, first, second]: [f64; 3]) -> Result<Val<'b>> {
    let size = n.dim(0)?;
    let angles = n.b.iota(size).cast(DType::F64) * TAU
        / if n.flag("periodic", true)? { size } else { size - 1 };
    Ok((constant - angles.apply(Unary::Cos) * first + (angles * 2.0).apply(Unary::Cos) * second)
        .cast(output_type(n)?))
}

/// Triangles between neighbouring points that are evenly spaced in mels.
fn mel_filters<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (filters, len) = (n.dim(0)?, n.dim(1)?);
    let number = |position| n.input(position).map(|x| x.reshape(&[]).cast(DType::F64));
    let [low, high] = [number(3)?, number(4)?]
        .map(|hertz| (hertz / 700.0).apply(Unary::Log1p) * (2595.0 / LN_10));
    let mels = n.b.iota(filters + 2).cast(DType::F64) * ((high - low) / (filters + 2)) + low;
    let points =
        ((mels * (LN_10 / 2595.0)).apply(Unary::Expm1) * 700.0 * (len + 1) / number(2)?).floor();
    let ([left, centre, right], bins) = (
        [0, 1, 2].map(|first| points.narrow(0, first, filters)),
        n.b.iota(half(len)).cast(DType::F64).unsqueeze(1),
    );
    let slopes = bins.less(centre).select(
        (bins - left) / (centre - left).max(1.0),
        (right - bins) / (right - centre).max(1.0),
    );
    Ok((!bins.equal(centre)).select(slopes.max(0.0), 1.0).cast(output_type(n)?))
}

//! Fourier transforms, their windows, and mel filters: the front end of speech models.
//!
//! A signal is `[..., len, 1]` if it is real and `[..., len, 2]` if it is complex. A short one is
//! transformed by a matmul with the DFT matrix, which has a tuned kernel. A long one, or one whose
//! length is not fixed, goes to an FFT on the host.

use std::f64::consts::{LN_10, TAU};
use std::sync::Arc;

use rustfft::algorithm::{BluesteinsAlgorithm, Radix4};
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection};
use whaam_ir::{DType, Dim, HostOp, Result, Tensor, Unary, Val, ensure};

use crate::import::node::{Node, axis};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "DFT" 17 Exact Wide Plain => dft(n)?;
    "STFT" 17 Exact Wide => stft(n)?;
    "HannWindow" 17 None Plain => cosine_window(n, [0.5, 0.5, 0.0])?;
    "BlackmanWindow" 17 None Plain => cosine_window(n, [0.42, 0.5, 0.08])?;
    "HammingWindow" 17 None Plain => match n.opset {
        29.. => cosine_window(n, [n.float("alpha", 0.54)?, n.float("beta", 0.46)?, 0.0])?,
        _ => cosine_window(n, [25.0 / 46.0, 21.0 / 46.0, 0.0])?,
    };
    "MelWeightMatrix" 17 Zero Plain => mel_filters(n)?;
}

/// The longest signal that is transformed by a matmul.
const MAX_MATMUL_LENGTH: usize = 512;

/// The unscaled transform of a complex signal, as a host op.
fn fft(signal: Val<'_>, direction: FftDirection) -> Val<'_> {
    let mut op = HostOp::new("FFT", signal.ty(), move |inputs| run_fft(&inputs[0], direction));
    // The transform is linear, and its transpose is the one in the other direction.
    op.gradient = Some(Arc::new(move |[_, _, output_gradients]| {
        vec![Some(fft(output_gradients[0], direction.opposite_direction()))]
    }));
    op.apply(signal.builder, &[signal])
}

/// These two algorithms serve every length. RustFFT's planner would link a dozen more.
fn plan_fft(len: usize, direction: FftDirection) -> Box<dyn Fft<f64>> {
    if len.is_power_of_two() {
        return Box::new(Radix4::new(len, direction));
    }
    let inner = Radix4::new((2 * len - 1).next_power_of_two(), direction);
    Box::new(BluesteinsAlgorithm::new(len, Arc::new(inner)))
}

/// It computes in double precision, whatever the signal's type.
fn run_fft(signal: &Tensor, direction: FftDirection) -> Result<Tensor> {
    let floats = signal.floats();
    let (pairs, _) = floats.as_chunks();
    let mut values: Vec<_> = pairs.iter().map(|&[re, im]| Complex::new(re, im)).collect();
    if !values.is_empty() {
        let len = signal.shape()[signal.shape().len() - 2];
        plan_fft(len, direction).process(&mut values);
    }
    let parts = values.into_iter().flat_map(|value| [value.re, value.im]);
    Tensor::from_floats(signal.dtype(), signal.shape(), parts)
}

/// The first `bins` of the unscaled transform of a real or complex signal, as `[..., bins, 2]`.
fn transform<'b>(
    n: &Node<'_, 'b>,
    signal: Val<'b>,
    bins: Dim,
    direction: FftDirection,
) -> Result<Val<'b>> {
    let time_axis = signal.axis_from_end(2);
    let parts = n.fixed(signal.last_dim(), "whether the signal is complex")?;
    ensure!(
        matches!(parts, 1 | 2),
        Model,
        "the last axis of {} must have length 1 or 2",
        signal.ty()
    );

    if let Some(len @ 1..=MAX_MATMUL_LENGTH) = signal.dim(time_axis).size()
        && let Some(bins) = bins.size()
    {
        // After a failure `len` is a placeholder's, and no longer a limit for `bins`.
        n.b.check()?;
        let entries = dft_matrix(len, parts, bins, direction);
        let matrix =
            n.b.constant(Tensor::from_floats(signal.dtype(), &[len * parts, bins * 2], entries)?);
        let shape = [signal.dims_before(time_axis), vec![bins.into(), 2.into()]].concat();
        return Ok(signal.flatten(time_axis).matmul(matrix).reshape(&shape));
    }
    let complex = signal.pad(time_axis + 1, [Dim::ZERO, (2 - parts).into()], 0.0);
    Ok(fft(complex, direction).narrow(time_axis, 0, bins))
}

/// The real matrix `[len * parts, bins * 2]` that multiplies each sample by its complex root of unity.
fn dft_matrix(len: usize, parts: usize, bins: usize, direction: FftDirection) -> Vec<f64> {
    let sign = if direction == FftDirection::Forward { -1.0 } else { 1.0 };
    let mut entries = Vec::new();
    for sample in 0..len {
        for part in 0..parts {
            for bin in 0..bins {
                let power = sample * bin % len;
                // The sine of half a turn must be exactly zero, or a real bin would get a phase.
                let (sin, cos) = if 2 * power == len {
                    (0.0, -1.0)
                } else {
                    (sign * TAU * power as f64 / len as f64).sin_cos()
                };
                let is_real_part = part == 0;
                entries.extend(if is_real_part { [cos, sin] } else { [-sin, cos] });
            }
        }
    }
    entries
}

/// The number of bins that say all about a real signal. The others mirror them.
fn one_sided_bins(len: Dim) -> Dim {
    len.floor_div(2.into()) + 1
}

fn dft<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let input = n.input_with_min_rank(0, 2)?;
    let is_inverse = n.flag("inverse", false)?;
    let is_one_sided = n.flag("onesided", false)?;
    let stated_axis = if n.opset >= 20 {
        n.scope.specialize(n.optional_dim(2)?.unwrap_or((-2).into()), "the axis")?
    } else {
        n.int("axis", 1)?
    };
    let input_axis = axis(stated_axis, input.rank())?;
    let time_axis = input.axis_from_end(2);
    ensure!(
        input_axis <= time_axis,
        Model,
        "the last axis holds the parts of complex numbers, and cannot be transformed"
    );

    let x = input.move_axis(input_axis, time_axis);
    let gives_reals = is_inverse && is_one_sided;
    let default_len = if gives_reals { (x.dim(time_axis) - 1) * 2 } else { x.dim(time_axis) };
    let len = n.optional_dim(1)?.unwrap_or(default_len);
    let resized = |x: Val<'b>, len: Dim| x.pad(time_axis, [Dim::ZERO, len - x.dim(time_axis)], 0.0);

    let y = if gives_reals {
        // The missing bins are mirror images. In the real part, each counts as much as its original.
        let bins = n.b.iota(one_sided_bins(len)).unsqueeze(1);
        let spectrum = resized(x, one_sided_bins(len));
        let is_mirrored = bins.greater(0.0) & (bins * 2.0).less(len);
        let spectrum = spectrum * (is_mirrored.cast(x.dtype()) + 1.0);
        let complex = transform(n, resized(spectrum, len), len, FftDirection::Inverse)? / len;
        complex.narrow(time_axis + 1, 0, 1)
    } else if is_inverse {
        transform(n, resized(x, len), len, FftDirection::Inverse)? / len
    } else {
        let bins = if is_one_sided { one_sided_bins(len) } else { len };
        transform(n, resized(x, len), bins, FftDirection::Forward)?
    };
    Ok(y.move_axis(time_axis, input_axis))
}

/// The transforms of overlapping frames of a signal, each multiplied by a window.
fn stft<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let input = n.input_with_min_rank(0, 2)?;
    let hop = n.dim(1)?;
    let window = n.optional(2);
    let signal = if input.rank() == 2 { input.unsqueeze(2) } else { input };
    // If both the window and input 3 say how long a frame is, a fixed length is the more useful.
    let stated_len = n.optional_dim(3)?;
    let len = match window.map(|window| window.dim(0)) {
        Some(len) if len.known().is_some() => len,
        window_len => stated_len.or(window_len).unwrap_or(signal.dim(1)),
    };

    let frame_count = ((signal.dim(1) - len).floor_div(hop) + 1).maximum(Dim::ZERO);
    let starts = n.b.iota(frame_count) * hop;
    let frames = signal.gather(1, starts.unsqueeze(1) + n.b.iota(len));
    let bins = if n.flag("onesided", true)? { one_sided_bins(len) } else { len };
    let Some(window) = window else { return transform(n, frames, bins, FftDirection::Forward) };
    let window = window.reshape(&[len, Dim::ONE]);
    if signal.dim(2) != Dim::ONE {
        return transform(n, frames * window, bins, FftDirection::Forward);
    }

    // A constant frame's spectrum is the window's. In single precision its small bins can cancel to
    // zero, and models that take their phase then divide zero by zero. So each frame's first sample is
    // taken out as its level, and comes back through the window's spectrum in double precision.
    let level = frames.narrow(2, 0, 1);
    let window_spectrum = fft(window.pad(1, [Dim::ZERO, Dim::ONE], 0.0), FftDirection::Forward);
    let spectra = transform(n, (frames - level) * window, bins, FftDirection::Forward)?;
    Ok(spectra + level * window_spectrum.narrow(0, 0, bins))
}

fn output_type(n: &Node<'_, '_>) -> Result<DType> {
    Ok(n.dtype("output_datatype")?.unwrap_or(DType::F32))
}

/// `a0 - a1 cos(angle) + a2 cos(2 angle)`, where the angle makes one turn over the window.
fn cosine_window<'b>(n: &Node<'_, 'b>, [a0, a1, a2]: [f64; 3]) -> Result<Val<'b>> {
    let size = n.dim(0)?;
    let period = if n.flag("periodic", true)? { size } else { size - 1 };
    let angles = n.b.iota(size).cast(DType::F64) * TAU / period;
    let window = a0 - angles.apply(Unary::Cos) * a1 + (angles * 2.0).apply(Unary::Cos) * a2;
    Ok(window.cast(output_type(n)?))
}

/// `2595 log10(1 + hertz / 700)`.
fn hertz_to_mels(hertz: Val<'_>) -> Val<'_> {
    (hertz / 700.0).apply(Unary::Log1p) * (2595.0 / LN_10)
}

fn mels_to_hertz(mels: Val<'_>) -> Val<'_> {
    (mels * (LN_10 / 2595.0)).apply(Unary::Expm1) * 700.0
}

/// A matrix `[bins, filters]`. Each filter is a triangle over three neighbouring points, which are
/// evenly spaced in mels and then rounded down to bins.
fn mel_filters<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let filters = n.dim(0)?;
    let dft_len = n.dim(1)?;
    let number = |position| n.input(position).map(|input| input.reshape(&[]).cast(DType::F64));
    let [lowest, highest] = [number(3)?, number(4)?].map(hertz_to_mels);
    let point_count = filters + 2;
    let mels = n.b.iota(point_count).cast(DType::F64) * ((highest - lowest) / point_count) + lowest;
    let scaled_hertz = mels_to_hertz(mels) * (dft_len + 1);
    let sample_rate = number(2)?;
    let points = (scaled_hertz / sample_rate).floor();

    let [left, centre, right] = [0, 1, 2].map(|first| points.narrow(0, first, filters));
    let bins = n.b.iota(one_sided_bins(dft_len)).cast(DType::F64).unsqueeze(1);
    let is_rising = bins.less(centre);
    let rising = (bins - left) / (centre - left).max(1.0);
    let falling = (right - bins) / (right - centre).max(1.0);
    let slopes = is_rising.select(rising, falling);
    // The peak is 1 even where the points are so close that a triangle has no width.
    let weights = (!bins.equal(centre)).select(slopes.max(0.0), 1.0);
    Ok(weights.cast(output_type(n)?))
}

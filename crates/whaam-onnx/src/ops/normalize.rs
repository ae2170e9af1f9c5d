//! Softmax and the normalisation layers.
//!
//! Layer, RMS, group and instance normalisation all reshape their input into rows, and share the
//! composite LayerNorm with its kernels. Batch normalisation is a formula.

use whaam_ir::{Composite, DType, Dim, Op, Reduction, Result, Val, element_count, ensure};

use super::reduce::lp_norm;
use crate::import::node::{Node, axes};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Softmax" 1 Exact => over_rows(n, |x| x.apply(Composite::Softmax))?;
    "LogSoftmax" 1 Exact => over_rows(n, |x| x.apply(Composite::LogSoftmax))?;
    "BatchNormalization" 1 Exact => batch_norm(n, RunningVariance::Biased)?;
    "LayerNormalization" 17 Exact => {
        let Normalized { y, mean, inverse_deviation } = layer_norm(n, NormKind::Layer)?;
        vec![y, mean, inverse_deviation]
    };
    "RMSNormalization" 23 Exact => layer_norm(n, NormKind::Rms)?.y.cast(n.input(1)?.dtype());
    "SimplifiedLayerNormalization" 1 Exact => {
        let Normalized { y, inverse_deviation, .. } = layer_norm(n, NormKind::Rms)?;
        vec![y, inverse_deviation]
    };
    "InstanceNormalization" 1 Exact Wide => group_norm(n, n.input_with_min_rank(0, 2)?.dim(1))?;
    "GroupNormalization" 18 Exact Wide => group_norm(n, n.count("num_groups", None)?.into())?;
    "MeanVarianceNormalization" 9 Exact Wide => mean_variance_norm(n)?;
    "LpNormalization" 1 Exact Wide => {
        let x = n.input(0)?;
        lp_normalized(x, n.axis(-1, x.rank())?, n.count("p", Some(2))? as f64)
    };
    "LRN" 1 Exact Wide => local_response_norm(n)?;
}

/// Applies a `function` of the last axis, such as a softmax, along the node's axis.
pub(super) fn over_rows<'b>(n: &Node<'_, 'b>, function: fn(Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let axis = n.axis(if n.opset >= 13 { -1 } else { 1 }, x.rank())?;
    let last = x.last_axis();
    // Before opset 13, a row is all axes from `axis` on.
    if n.opset < 13 && axis != last {
        return Ok(function(x.flatten(axis)).reshape(&x.shape()));
    }
    Ok(function(x.move_axis(axis, last)).move_axis(last, axis))
}

/// Which variance of a batch goes into the running statistics.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RunningVariance {
    /// The mean of the squared deviations, as ONNX has it.
    Biased,
    /// With Bessel's correction, as PyTorch and Graphcore's op have it.
    Unbiased,
}

#[derive(Clone, Copy)]
struct Statistics<'b> {
    mean: Val<'b>,
    variance: Val<'b>,
}

/// The statistics of a whole batch, and the number of values that each is taken over.
struct Pooled<'b> {
    statistics: Statistics<'b>,
    count: Val<'b>,
}

impl<'b> Statistics<'b> {
    /// Joins these statistics of `count` values with those of the batch's other shares.
    fn pooled(self, count: Dim, sum_over_shares: fn(Val<'b>) -> Val<'b>) -> Pooled<'b> {
        let b = self.mean.builder;
        // One sum carries all three. In float64, the variance survives beside the square of the mean.
        let mean = self.mean.cast(DType::F64).ravel();
        let mean_square = self.variance.cast(DType::F64).ravel() + mean * mean;
        let one = b.filled(DType::F64, &[Dim::ONE], 1.0);
        let sums = sum_over_shares(b.concat(&[one, mean, mean_square], 0) * count);

        // While a run is only planned, a rank without examples has nothing to count.
        let count = sums.narrow(0, 0, 1).reshape(&[]).max(1.0);
        let len = mean.dim(0);
        let mean = sums.narrow(0, 1, len) / count;
        let variance = (sums.narrow(0, len + 1, len) / count - mean * mean).max(0.0);

        let dtype = self.mean.dtype();
        let shape = self.mean.shape();
        let statistics = Self {
            mean: mean.cast(dtype).reshape(&shape),
            variance: variance.cast(dtype).reshape(&shape),
        };
        Pooled { statistics, count: count.cast(dtype) }
    }
}

/// Gives the result. In training mode, the next running mean and variance follow, and then the
/// batch's mean and variance.
pub(super) fn batch_norm<'b>(n: &Node<'_, 'b>, kind: RunningVariance) -> Result<Vec<Val<'b>>> {
    let input = n.input_with_min_rank(0, 1)?;
    let x = input.widened();
    let momentum = n.float("momentum", 0.9)?;
    let epsilon = n.float("epsilon", 1e-5)?;
    let is_spatial = n.flag("spatial", true)?;
    // Before opset 14, and in Graphcore's op, only the further outputs say that it trains.
    let outputs_tell_mode = n.opset < 14 || kind == RunningVariance::Unbiased;
    let is_test = n.flag("is_test", false)?;
    let trains = n.flag("training_mode", outputs_tell_mode && n.wants_output(1))? && !is_test;

    // Statistics are for each channel. Without `spatial` they are for each pixel too.
    let reduced_axes: Vec<_> =
        (0..x.rank()).filter(|&axis| axis == 0 || (is_spatial && axis > 1)).collect();
    let statistic_shape: Vec<_> = (1..x.rank())
        .map(|axis| if reduced_axes.contains(&axis) { Dim::ONE } else { x.dim(axis) })
        .collect();
    let operand = |position| -> Result<Val<'b>> {
        Ok(n.input(position)?.cast(x.dtype()).reshape(&statistic_shape))
    };
    let scale = operand(1)?;
    let bias = operand(2)?;
    let running = Statistics { mean: operand(3)?, variance: operand(4)? };

    let mut used = running;
    let mut reported = Vec::new();
    if trains {
        let mean = x.mean(&reduced_axes);
        let variance = ((x - mean) * (x - mean)).mean(&reduced_axes);
        let mut batch = Statistics {
            mean: mean.reshape(&statistic_shape),
            variance: variance.reshape(&statistic_shape),
        };
        let lens: Vec<_> = reduced_axes.iter().map(|&axis| x.dim(axis)).collect();
        let count = element_count(&lens);
        let mut pooled_count = None;
        // A batch of a fixed shape is never cut into shares.
        if let Some(sum_over_shares) = n.scope.context.settings.sum_over_shares
            && count.size().is_none()
        {
            let pooled = batch.pooled(count, sum_over_shares);
            batch = pooled.statistics;
            pooled_count = Some(pooled.count);
        }

        // When a trainer evaluates, the running statistics apply after all.
        used.mean = n.b.op(Op::IsTraining, &[]).select(batch.mean, running.mean);
        used.variance = n.b.op(Op::IsTraining, &[]).select(batch.variance, running.variance);
        if kind == RunningVariance::Unbiased {
            batch.variance = match pooled_count {
                Some(count) => batch.variance * count / (count - 1.0),
                None => batch.variance * count / (count - 1),
            };
        }
        let next = Statistics {
            mean: running.mean * momentum + batch.mean * (1.0 - momentum),
            variance: running.variance * momentum + batch.variance * (1.0 - momentum),
        };
        reported = vec![next, batch];
    }

    let y = (x - used.mean) * (scale / (used.variance + epsilon).sqrt()) + bias;
    let mut outputs = vec![y.cast(input.dtype())];
    let in_form_of =
        |value: Val<'b>, like: Val<'b>| value.reshape(&like.shape()).cast(like.dtype());
    for statistics in reported {
        outputs.push(in_form_of(statistics.mean, n.input(3)?));
        outputs.push(in_form_of(statistics.variance, n.input(4)?));
    }
    Ok(outputs)
}

/// Whether a row's mean is subtracted before the row is scaled.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NormKind {
    /// It is, as in LayerNorm.
    Layer,
    /// It is not, as in RMSNorm.
    Rms,
}

/// The results of [`standardized`]. The statistics have length 1 on the normalised axes.
pub(super) struct Normalized<'b> {
    pub y: Val<'b>,
    pub mean: Val<'b>,
    pub inverse_deviation: Val<'b>,
}

/// Normalises the axes of `x` from `axis` on as one row, and applies any scale and bias.
pub(super) fn standardized<'b>(
    x: Val<'b>,
    axis: usize,
    [scale, bias]: [Option<Val<'b>>; 2],
    epsilon: f64,
    kind: NormKind,
) -> Normalized<'b> {
    let b = x.builder;
    let wide = x.widened().dtype();
    let row_shape = x.dims_from(axis);
    let width = element_count(&row_shape);
    let scale = scale.map_or_else(|| b.scalar(wide, 1.0), |scale| scale.cast(wide));
    let bias = bias.map_or_else(|| b.scalar(wide, 0.0), |bias| bias.cast(wide));

    // The composite takes one scale and bias for all rows. Any others are applied afterwards.
    let is_shared = scale.rank().max(bias.rank()) <= row_shape.len();
    let as_row = |operand: Val<'b>, neutral: f64| {
        let operand = if is_shared { operand } else { b.scalar(wide, neutral) };
        operand.broadcast(&row_shape).reshape(&[width])
    };
    let rows = x.cast(wide).regroup(axis, row_shape.len(), &[width]);
    let op = Composite::LayerNorm { epsilon: epsilon.into(), centred: kind == NormKind::Layer };
    let [y, mean, inverse_deviation] = b.ops(op, &[rows, as_row(scale, 1.0), as_row(bias, 0.0)]);

    let mut y = y.reshape(&x.shape());
    if !is_shared {
        y = y * scale + bias;
    }
    let statistic_shape = [x.dims_before(axis), vec![Dim::ONE; row_shape.len()]].concat();
    Normalized {
        y: y.cast(x.dtype()),
        mean: mean.reshape(&statistic_shape),
        inverse_deviation: inverse_deviation.reshape(&statistic_shape),
    }
}

fn layer_norm<'b>(n: &Node<'_, 'b>, kind: NormKind) -> Result<Normalized<'b>> {
    let x = n.input(0)?;
    let statistic_type = n.dtype("stash_type")?.unwrap_or(DType::F32);
    let axis = n.axis(-1, x.rank())?;
    let scale_and_bias = [Some(n.input(1)?), n.optional(2)];
    let normalized = standardized(x, axis, scale_and_bias, n.float("epsilon", 1e-5)?, kind);
    Ok(Normalized {
        y: normalized.y,
        mean: normalized.mean.cast(statistic_type),
        inverse_deviation: normalized.inverse_deviation.cast(statistic_type),
    })
}

/// Normalises each group of channels in each example.
fn group_norm<'b>(n: &Node<'_, 'b>, groups: Dim) -> Result<Val<'b>> {
    n.ignore(&["stash_type"]);
    let x = n.input_with_min_rank(0, 2)?;
    let group_size = x.dim(1).floor_div(groups);
    let grouped = x.regroup(1, 1, &[groups, group_size]);
    let normalized =
        standardized(grouped, 2, [None; 2], n.float("epsilon", 1e-5)?, NormKind::Layer);
    let y = normalized.y.reshape(&x.shape());

    // In opset 18 there is a scale and a bias for each group, and otherwise for each channel.
    let is_per_group = n.op_type() == "GroupNormalization" && n.opset < 21;
    let per_channel = |operand: Val<'b>| {
        let operand = if is_per_group { operand.repeat_each(0, group_size) } else { operand };
        operand.reshape(&[x.dim(1)]).along(1, x.rank())
    };
    Ok(y * per_channel(n.input(1)?) + per_channel(n.input(2)?))
}

fn mean_variance_norm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let mut reduced_axes = axes(&n.ints("axes")?.unwrap_or(vec![0, 2, 3]), x.rank())?;
    reduced_axes.sort_unstable();
    let centred = x - x.mean(&reduced_axes);
    let deviation = lp_norm(centred, 2.0, |squares| squares.mean(&reduced_axes));
    Ok(centred / (deviation + n.float("epsilon", 1e-9)?))
}

/// `x` divided by its `p`-norm along `axis`, or zeros where that norm is zero.
pub(super) fn lp_normalized(x: Val<'_>, axis: usize, p: f64) -> Val<'_> {
    // Dividing by the largest magnitude first changes nothing, but no power can then overflow.
    let largest = x.abs().reduce(Reduction::Max, &[axis]);
    let scaled = x / largest.less(f64::INFINITY).select(one_if_zero(largest), 1.0).detach();
    scaled / one_if_zero(lp_norm(scaled, p, |powers| powers.sum(&[axis])))
}

fn one_if_zero(x: Val<'_>) -> Val<'_> {
    (!x.equal(0.0)).select(x, 1.0)
}

/// Divides each channel by a power of the sum of squares over `size` neighbouring channels.
fn local_response_norm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 2)?;
    let size = n.count("size", None)?;
    // Each neighbour takes a node.
    ensure!(size <= 1024, Unsupported, "a size above 1024 is not supported");

    let channels = x.dim(1);
    let squares = (x * x).pad(1, [((size - 1) / 2).into(), (size / 2).into()], 0.0);
    let mut sum = squares.narrow(1, 0, channels);
    for shift in 1..size {
        sum = sum + squares.narrow(1, shift, channels);
    }
    let base = sum * (n.float("alpha", 1e-4)? / size as f64) + n.float("bias", 1.0)?;
    Ok(x / base.pow(n.float("beta", 0.75)?))
}

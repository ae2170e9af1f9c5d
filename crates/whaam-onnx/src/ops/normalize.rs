//! Softmax and normalisation layers.

use whaam_ir::{Composite, DType, Dim, Op, Reduction, Result, Val, element_count, ensure};

use super::reduce::norm;
use crate::node::{Node, axes};

operators! { n:
    "Softmax" 1 Exact => over_rows(n, |x| x.apply(Composite::Softmax))?;
    "LogSoftmax" 1 Exact => over_rows(n, |x| x.apply(Composite::LogSoftmax))?;
    "BatchNormalization" 1 Exact => batch_norm(n, false)?;
    "LayerNormalization" 17 Exact => layer_norm(n, true)?;
    "RMSNormalization" 23 Exact => layer_norm(n, false)?[0].cast(n.input(1)?.dtype());
    "SimplifiedLayerNormalization" 1 Exact => layer_norm(n, false).map(|outputs| vec![outputs[0], outputs[2]])?;
    "InstanceNormalization" 1 Exact Wide => group_norm(n, n.input_of_rank(0, 2)?.dim(1))?;
    "GroupNormalization" 18 Exact Wide => group_norm(n, n.count("num_groups", None)?.into())?;
    "MeanVarianceNormalization" 9 Exact Wide => {
        let x = n.input(0)?;
        let mut reduced = axes(&n.ints("axes")?.unwrap_or(vec![0, 2, 3]), x.rank())?;
        reduced.sort_unstable();
        let centred = x - x.mean(&reduced);
        centred / (norm(centred, 2.0, |squares| squares.mean(&reduced)) + n.float("epsilon", 1e-9)?)
    };
    "LpNormalization" 1 Exact Wide => normalized(n.input(0)?, n.axis(-1, n.input(0)?.rank())?, n.count("p", Some(2))? as f64);
    "LRN" 1 Exact Wide => local_response(n)?;
}

/// Before opset 13, a row is all axes from `axis` on.
pub(super) fn over_rows<'b>(
    n: &Node<'_, 'b>,
    function: impl FnOnce(Val<'b>) -> Val<'b>,
) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let (axis, last) = (n.axis(if n.opset >= 13 { -1 } else { 1 }, x.rank())?, x.last_axis());
    Ok(match n.opset >= 13 || axis == last {
        true => function(x.move_axis(axis, last)).move_axis(last, axis),
        false => function(x.flatten(axis)).reshape(&x.shape()),
    })
}

/// Before opset 14, only the presence of the further outputs says that it trains.
pub(super) fn batch_norm<'b>(n: &Node<'_, 'b>, is_unbiased: bool) -> Result<Vec<Val<'b>>> {
    n.ignore(&["is_test"]);
    let (x, momentum, epsilon) =
        (n.input_of_rank(0, 1)?.widened(), n.float("momentum", 0.9)?, n.float("epsilon", 1e-5)?);
    let (is_spatial, trains) = (
        n.flag("spatial", true)?,
        n.flag("training_mode", (n.opset < 14 || is_unbiased) && n.wants(1))?,
    );
    let reduced: Vec<_> =
        (0..x.rank()).filter(|&axis| axis == 0 || (is_spatial && axis > 1)).collect();
    let kept: Vec<_> = (1..x.rank())
        .map(|axis| if reduced.contains(&axis) { Dim::ONE } else { x.dim(axis) })
        .collect();
    let operand = |position| n.input(position).map(|values| values.cast(x.dtype()).reshape(&kept));
    let (scale, bias, running) = (operand(1)?, operand(2)?, [operand(3)?, operand(4)?]);
    let (mut used, mut statistics) = (running, Vec::new());
    if trains {
        let mean = x.mean(&reduced);
        let mut batch = [mean, ((x - mean) * (x - mean)).mean(&reduced)]
            .map(|statistic| statistic.reshape(&kept));
        used = [0, 1].map(|at| n.b.op(Op::IsTraining, &[]).select(batch[at], running[at]));
        if is_unbiased {
            let count = reduced.iter().fold(Dim::ONE, |count, &axis| count * x.dim(axis));
            batch[1] = batch[1] * count / (count - 1);
        }
        statistics.extend(
            (0..2).map(|at| running[at] * momentum + batch[at] * (1.0 - momentum)).chain(batch),
        );
    }
    let y = (x - used[0]) * (scale / (used[1] + epsilon).sqrt()) + bias;
    let given = [n.input(3)?, n.input(4)?].into_iter().cycle();
    let statistics = statistics
        .into_iter()
        .zip(given)
        .map(|(own, like)| own.reshape(&like.shape()).cast(like.dtype()));
    Ok([y.cast(n.input(0)?.dtype())].into_iter().chain(statistics).collect())
}

/// Normalises the axes from `axis` on. Gives the result, the mean and the inverse of the deviation.
pub(super) fn standardized<'b>(
    x: Val<'b>,
    axis: usize,
    [scale, bias]: [Option<Val<'b>>; 2],
    epsilon: f64,
    centred: bool,
) -> [Val<'b>; 3] {
    let (b, shape, wide) = (x.builder, x.shape(), x.widened().dtype());
    let (outer, inner) = shape.split_at(axis);
    let width = element_count(inner);
    let [scale, bias] = [(scale, 1.0), (bias, 0.0)].map(|(given, neutral)| {
        given.map_or_else(|| b.scalar(wide, neutral), |given| given.cast(wide))
    });
    // A scale or bias that differs from row to row is applied afterwards.
    let is_shared = scale.rank().max(bias.rank()) <= inner.len();
    let row = |given: Val<'b>, neutral: f64| {
        if is_shared { given } else { b.scalar(wide, neutral) }.broadcast(inner).reshape(&[width])
    };
    let inputs =
        [x.cast(wide).reshape(&[outer, &[width]].concat()), row(scale, 1.0), row(bias, 0.0)];
    let [y, mean, inverse] =
        b.ops(Composite::LayerNorm { epsilon: epsilon.into(), centred }, &inputs);
    let (y, kept) = (y.reshape(&shape), [outer, &vec![Dim::ONE; inner.len()]].concat());
    [
        if is_shared { y } else { y * scale + bias }.cast(x.dtype()),
        mean.reshape(&kept),
        inverse.reshape(&kept),
    ]
}

fn layer_norm<'b>(n: &Node<'_, 'b>, centred: bool) -> Result<Vec<Val<'b>>> {
    let (x, stash) = (n.input(0)?, n.dtype("stash_type")?.unwrap_or(DType::F32));
    let [y, mean, inverse] = standardized(
        x,
        n.axis(-1, x.rank())?,
        [Some(n.input(1)?), n.optional(2)],
        n.float("epsilon", 1e-5)?,
        centred,
    );
    Ok(vec![y, mean.cast(stash), inverse.cast(stash)])
}

/// In opset 18 there is a scale and a bias for each group, and otherwise for each channel.
fn group_norm<'b>(n: &Node<'_, 'b>, groups: Dim) -> Result<Val<'b>> {
    n.ignore(&["stash_type"]);
    let x = n.input_of_rank(0, 2)?;
    let members = x.dim(1).floor_div(groups);
    let y = standardized(
        x.regroup(1, 1, &[groups, members]),
        2,
        [None; 2],
        n.float("epsilon", 1e-5)?,
        true,
    )[0]
    .reshape(&x.shape());
    let is_by_group = n.op_type() == "GroupNormalization" && n.opset < 21;
    let operand = |position| {
        n.input(position).map(|own| {
            if is_by_group { own.repeat_each(0, members) } else { own }
                .reshape(&[x.dim(1)])
                .along(1, x.rank())
        })
    };
    Ok(y * operand(1)? + operand(2)?)
}

/// `x` over its `p`-norm along `axis`, or zeros. It is scaled first, so that no power overflows.
pub(super) fn normalized(x: Val<'_>, axis: usize, p: f64) -> Val<'_> {
    let unless_zero = |x| (!Val::equal(x, 0.0)).select(x, 1.0);
    let largest = x.abs().reduce(Reduction::Max, &[axis]);
    let scaled = x / largest.less(f64::INFINITY).select(unless_zero(largest), 1.0).detach();
    scaled / unless_zero(norm(scaled, p, |powers| powers.sum(&[axis])))
}

fn local_response<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, size) = (n.input_of_rank(0, 2)?, n.count("size", None)?);
    ensure!(size <= 1024, Unsupported, "a size above 1024 is not supported");
    let squares = (x * x).pad(1, [((size - 1) / 2).into(), (size / 2).into()], 0.0);
    let sum = (1..size).fold(squares.narrow(1, 0, x.dim(1)), |sum, shift| {
        sum + squares.narrow(1, shift, x.dim(1))
    });
    Ok(x / (sum * (n.float("alpha", 1e-4)? / size as f64) + n.float("bias", 1.0)?)
        .pow(n.float("beta", 0.75)?))
}

//! Reductions and running totals.

use whaam_ir::{Dim, Op, Reduction, Result, Unary, Val};

use super::elementwise::in_floats;
use crate::import::node::{Node, axes, axis};

operators! { n:
    "ReduceSum" 1 Exact => reduce(n, 13, Val::sum)?;
    "ReduceMean" 1 Exact Wide => reduce(n, 18, Val::mean)?;
    "ReduceMax" 1 Exact => reduce(n, 18, |x, axes| x.reduce(Reduction::Max, axes))?;
    "ReduceMin" 1 Exact => reduce(n, 18, |x, axes| x.reduce(Reduction::Min, axes))?;
    "ReduceProd" 1 Exact => reduce(n, 18, |x, axes| x.reduce(Reduction::Product, axes))?;
    "ReduceL1" 1 Exact => reduce(n, 18, |x, axes| x.abs().sum(axes))?;
    "ReduceL2" 1 Exact Wide => reduce(n, 18, |x, axes| in_floats(x, |x| lp_norm(x, 2.0, |x| x.sum(axes))))?;
    "ReduceSumSquare" 1 Exact Wide => reduce(n, 18, |x, axes| (x * x).sum(axes))?;
    "ReduceLogSum" 1 Exact Wide => reduce(n, 18, |x, axes| in_floats(x, |x| x.sum(axes).log()))?;
    "ReduceLogSumExp" 1 Exact Wide => reduce(n, 18, |x, axes| in_floats(x, |x| {
        let shift = finite_or_zero(x.reduce(Reduction::Max, axes));
        (x - shift).exp().sum(axes).log() + shift
    }))?;
    "ArgMax" 1 None => arg(n, |x, axis| x.apply(Op::ArgMax(axis)))?;
    "ArgMin" 1 None => arg(n, |x, axis| match x.dtype().is_float() {
        true => (-x).apply(Op::ArgMax(axis)),
        false => x.apply(Op::TopK { axis, count: Dim::ONE, largest: false }),
    })?;
    "CumSum" 11 Exact => cumulative(n, 0.0, |x, axis| Ok(x.apply(Op::CumSum(axis))))?;
    "CumProd" 26 Exact Wide => cumulative(n, 1.0, |x, axis| running(x, axis, 1.0, |a, b| a * b))?;
    "LogCumSumExp" 29 Exact Wide => running(n.input(0)?, n.axis(0, n.input(0)?.rank())?, f64::NEG_INFINITY, log_add_exp)?;
}

type Reducer<'b> = fn(Val<'b>, &[usize]) -> Val<'b>;

/// The axes are an input since opset `since`.
fn reduce<'b>(n: &Node<'_, 'b>, since: i64, reducer: Reducer<'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let named = n.ints_or_attribute(1, since, "axes")?;
    let mut reduced = axes(named.as_deref().unwrap_or_default(), x.rank())?;
    if !n.flag("noop_with_empty_axes", false)? && reduced.is_empty() {
        reduced = (0..x.rank()).collect();
    }
    reduced.sort_unstable();
    let result = reducer(x, &reduced);
    Ok(if n.flag("keepdims", true)? { result } else { result.squeeze(&reduced) })
}

/// The `p`-norm of whatever `sum` adds up. At zero its gradient is zero.
pub(super) fn lp_norm<'b>(x: Val<'b>, p: f64, sum: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    let total = sum(if p == 2.0 { x * x } else { x.abs().pow(p) });
    let is_other = !total.equal(0.0);
    is_other.select(is_other.select(total, 1.0).pow(1.0 / p), 0.0)
}

/// A shift that keeps exponentials in range, and cancels out of the gradient.
fn finite_or_zero(largest: Val<'_>) -> Val<'_> {
    largest.abs().less(f64::INFINITY).select(largest, 0.0).detach()
}

fn log_add_exp<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let (high, low) = (a.max(b), a.min(b));
    let is_finite = high.abs().less(f64::INFINITY);
    high + is_finite.select(low - high, f64::NEG_INFINITY).exp().apply(Unary::Log1p)
}

fn arg<'b>(n: &Node<'_, 'b>, first: fn(Val<'b>, usize) -> Val<'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let best = match n.flag("select_last_index", false)? {
        true => n.b.dim_value(x.dim(axis) - 1) - first(x.flip(axis), axis),
        false => first(x, axis),
    };
    Ok(if n.flag("keepdims", true)? { best } else { best.squeeze(&[axis]) })
}

/// Combines each layer of `axis` with all before it, one at a time.
fn running<'b>(
    x: Val<'b>,
    axis: usize,
    neutral: f64,
    combine: for<'r> fn(Val<'r>, Val<'r>) -> Val<'r>,
) -> Result<Val<'b>> {
    let layers = x.move_axis(axis, 0);
    let first = x.builder.filled(x.dtype(), &layers.dims_from(1), neutral);
    let outputs = layers.recur([first], [layers], |step, [total], [layers]| {
        vec![combine(total, layers.gather(0, step)); 2]
    })?;
    Ok(outputs[1].move_axis(0, axis))
}

fn cumulative<'b>(
    n: &Node<'_, 'b>,
    neutral: f64,
    scan: fn(Val<'b>, usize) -> Result<Val<'b>>,
) -> Result<Val<'b>> {
    let (x, is_reversed) = (n.input(0)?, n.flag("reverse", false)?);
    let axis = axis(n.scope.specialize(n.dim(1)?, "the axis")?, x.rank())?;
    let orient = |x: Val<'b>| if is_reversed { x.flip(axis) } else { x };
    let terms = match n.flag("exclusive", false)? {
        true => orient(x).pad(axis, [Dim::ONE, Dim::ZERO], neutral).narrow(axis, 0, x.dim(axis)),
        false => orient(x),
    };
    Ok(orient(scan(terms, axis)?))
}

//! Reductions over axes, and running totals along one.
//!
//! The core has four reductions, an argmax and a running sum. Norms and log-sums are formulas over
//! those, and any other running total is a loop.

use whaam_ir::{Dim, Op, Reduction, Result, Unary, Val};

use super::elementwise::in_floats;
use crate::import::node::{Node, axes, axis};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "ReduceSum" 1 Exact => reduce(n, Val::sum)?;
    "ReduceMean" 1 Exact Wide => reduce(n, Val::mean)?;
    "ReduceMax" 1 Exact => reduce(n, |x, axes| x.reduce(Reduction::Max, axes))?;
    "ReduceMin" 1 Exact => reduce(n, |x, axes| x.reduce(Reduction::Min, axes))?;
    "ReduceProd" 1 Exact => reduce(n, |x, axes| x.reduce(Reduction::Product, axes))?;
    "ReduceL1" 1 Exact => reduce(n, |x, axes| x.abs().sum(axes))?;
    "ReduceL2" 1 Exact Wide => reduce(n, l2_norm)?;
    "ReduceSumSquare" 1 Exact Wide => reduce(n, |x, axes| (x * x).sum(axes))?;
    "ReduceLogSum" 1 Exact Wide => reduce(n, |x, axes| in_floats(x, |x| x.sum(axes).log()))?;
    "ReduceLogSumExp" 1 Exact Wide => reduce(n, |x, axes| in_floats(x, |x| log_sum_exp(x, axes)))?;
    "ArgMax" 1 None => arg_extreme(n, |x, axis| x.apply(Op::ArgMax(axis)))?;
    "ArgMin" 1 None => arg_extreme(n, arg_min)?;
    "CumSum" 11 Exact => cumulative(n, 0.0, |x, axis| Ok(x.apply(Op::CumSum(axis))))?;
    "CumProd" 26 Exact Wide =>
        cumulative(n, 1.0, |x, axis| running_total(x, axis, 1.0, |total, x| total * x))?;
    "LogCumSumExp" 29 Exact Wide => {
        let x = n.input(0)?;
        running_total(x, n.axis(0, x.rank())?, f64::NEG_INFINITY, log_add_exp)?
    };
}

/// Reads the axes of a Reduce op, and applies `reducer`, which leaves them with length 1.
fn reduce<'b>(n: &Node<'_, 'b>, reducer: fn(Val<'b>, &[usize]) -> Val<'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let axes_are_input_since = if n.op_type() == "ReduceSum" { 13 } else { 18 };
    let stated = n.ints_or_attribute(1, axes_are_input_since, "axes")?.unwrap_or_default();
    let mut reduced = axes(&stated, x.rank())?;
    let empty_means_all = !n.flag("noop_with_empty_axes", false)?;
    if reduced.is_empty() && empty_means_all {
        reduced = (0..x.rank()).collect();
    }
    reduced.sort_unstable();
    let y = reducer(x, &reduced);
    Ok(if n.flag("keepdims", true)? { y } else { y.squeeze(&reduced) })
}

/// The `p`-norm of whatever `sum` adds up. At zero its gradient is zero.
pub(super) fn lp_norm<'b>(x: Val<'b>, p: f64, sum: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    let total = sum(if p == 2.0 { x * x } else { x.abs().pow(p) });
    // The root's slope at zero is infinite, so zero must not reach it even where it is not selected.
    let is_nonzero = !total.equal(0.0);
    let root = is_nonzero.select(total, 1.0).pow(1.0 / p);
    is_nonzero.select(root, 0.0)
}

fn l2_norm<'b>(x: Val<'b>, axes: &[usize]) -> Val<'b> {
    in_floats(x, |x| lp_norm(x, 2.0, |squares| squares.sum(axes)))
}

fn log_sum_exp<'b>(x: Val<'b>, axes: &[usize]) -> Val<'b> {
    // The shift keeps the exponentials in range, and cancels out of the result and its gradient. An
    // infinite one would give NaN.
    let largest = x.reduce(Reduction::Max, axes);
    let shift = largest.abs().less(f64::INFINITY).select(largest, 0.0).detach();
    (x - shift).exp().sum(axes).log() + shift
}

/// `log(exp(a) + exp(b))`, in a form that cannot overflow.
fn log_add_exp<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let high = a.max(b);
    let low = a.min(b);
    let is_finite = high.abs().less(f64::INFINITY);
    high + is_finite.select(low - high, f64::NEG_INFINITY).exp().apply(Unary::Log1p)
}

fn arg_min(x: Val<'_>, axis: usize) -> Val<'_> {
    if x.dtype().is_float() {
        return (-x).apply(Op::ArgMax(axis));
    }
    // Negation would wrap round for unsigned integers, and for the lowest signed one.
    x.apply(Op::TopK { axis, count: Dim::ONE, largest: false })
}

/// ArgMax or ArgMin. `find_first` gives the first position of the extreme along an axis.
fn arg_extreme<'b>(n: &Node<'_, 'b>, find_first: fn(Val<'b>, usize) -> Val<'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let positions = if n.flag("select_last_index", false)? {
        n.b.dim_value(x.dim(axis) - 1) - find_first(x.flip(axis), axis)
    } else {
        find_first(x, axis)
    };
    Ok(if n.flag("keepdims", true)? { positions } else { positions.squeeze(&[axis]) })
}

/// A loop that combines each layer of `axis` with the total of all before it.
fn running_total<'b>(
    x: Val<'b>,
    axis: usize,
    neutral: f64,
    combine: for<'r> fn(Val<'r>, Val<'r>) -> Val<'r>,
) -> Result<Val<'b>> {
    let layers = x.move_axis(axis, 0);
    let initial = x.builder.filled(x.dtype(), &layers.dims_from(1), neutral);
    let outputs = layers.recur([initial], [layers], |step, [total], [layers]| {
        // The total is both carried and stacked.
        let total = combine(total, layers.gather(0, step));
        vec![total, total]
    })?;
    Ok(outputs[1].move_axis(0, axis))
}

/// CumSum or CumProd. `accumulate` gives the inclusive totals from the start of an axis.
fn cumulative<'b>(
    n: &Node<'_, 'b>,
    neutral: f64,
    accumulate: fn(Val<'b>, usize) -> Result<Val<'b>>,
) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let is_reversed = n.flag("reverse", false)?;
    let axis = axis(n.scope.specialize(n.dim(1)?, "the axis")?, x.rank())?;
    let mut terms = if is_reversed { x.flip(axis) } else { x };
    if n.flag("exclusive", false)? {
        // Each total leaves out the term at its own position, so the terms move on by one.
        terms = terms.pad(axis, [Dim::ONE, Dim::ZERO], neutral).narrow(axis, 0, x.dim(axis));
    }
    let totals = accumulate(terms, axis)?;
    Ok(if is_reversed { totals.flip(axis) } else { totals })
}

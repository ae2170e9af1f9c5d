//! Reductions and running sums.

use whaam_ir::{Dim, Op, Result, Span, Val, error};

use crate::node::{Node, axes, axis};

type Reducer<'b> = fn(Val<'b>, &[usize]) -> Val<'b>;

/// The axes are an input since opset `since`.
pub(super) fn reduce<'b>(n: &Node<'_, 'b>, since: i64, reducer: Reducer<'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let mut reduced = axes(&n.ints_or_attribute(1, since, "axes")?.unwrap_or_default(), x.rank())?;
    if !n.flag("noop_with_empty_axes", false)? && reduced.is_empty() {
        reduced = (0..x.rank()).collect();
    }
    reduced.sort_unstable();
    let result = reducer(x, &reduced);
    Ok(if n.flag("keepdims", true)? { result } else { result.squeeze(&reduced) })
}

pub(super) fn global_pool<'b>(n: &Node<'_, 'b>, reducer: Reducer<'b>) -> Result<Val<'b>> {
    let x = n.input_of_rank(0, 2)?;
    Ok(reducer(x, &(2..x.rank()).collect::<Vec<_>>()))
}

pub(super) fn arg_max<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let axis = axis(n.int("axis", 0)?, x.rank())?;
    let best = match n.flag("select_last_index", false)? {
        true => n.b.dim_value(x.dim(axis) - 1) - x.flip(axis).apply(Op::ArgMax(axis)),
        false => x.apply(Op::ArgMax(axis)),
    };
    Ok(if n.flag("keepdims", true)? { best } else { best.squeeze(&[axis]) })
}

pub(super) fn cumulative_sum<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (mut x, is_reversed) = (n.input(0)?, n.flag("reverse", false)?);
    let named =
        n.dim(1)?.known().ok_or_else(|| error!(Unsupported, "the axis must be constant"))?;
    let axis = axis(named, x.rank())?;
    let orient = |x: Val<'b>| if is_reversed { x.flip(axis) } else { x };
    x = orient(x);
    if n.flag("exclusive", false)? {
        let mut layer = x.ty();
        layer.shape[axis] = Dim::ONE;
        x = n.b.concat(&[n.b.full(&layer, 0.0), x], axis).slice(Span::new(axis, 0, x.dim(axis)));
    }
    Ok(orient(x.apply(Op::CumSum(axis))))
}

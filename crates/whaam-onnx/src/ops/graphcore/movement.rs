//! Ops that move elements.

use whaam_ir::{DType, Dim, IndexKind, Op, Reduction, Result, Span, Val, ensure, error};

use crate::import::node::{Node, axes, checked_indices, required};
use crate::ops::as_standard;
use crate::ops::scatter::overwrite;

operators! { n:
    "Reshape" 1 Exact => as_standard(n, 1)?;
    "Slice" 1 Exact => as_standard(n, 1)?;
    "DepthToSpace" 1 Exact => as_standard(n, 11)?;
    "Reverse" 1 Exact => {
        let x = n.input(0)?;
        axes(&required(n.ints("dimensions")?, "dimensions")?, x.rank())?.into_iter().fold(x, Val::flip)
    };
    "Subsample" 1 Exact => subsample(n)?;
    "Init" 1 None => zeros(n)?;
    "GroupedGather" 1 Exact => grouped_gather(n)?;
    "ScatterReduce" 1 Exact Wide => scatter_reduce(n)?;
    "SequenceSlice" 1 Exact => copy_runs(n)?;
}

fn subsample<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, strides) = (n.input(0)?, required(n.ints("strides")?, "strides")?);
    let fits = strides.len() <= x.rank() && strides.iter().all(|step| (1..1 << 48).contains(step));
    ensure!(
        fits,
        Model,
        "expected a stride above 0 for each axis of {}, found {strides:?}",
        x.ty()
    );
    Ok(strides.into_iter().enumerate().fold(x, |x, (axis, step)| {
        x.slice(Span { axis, start: Dim::ZERO, len: x.dim(axis).ceil_div(step), step })
    }))
}

/// Zeros are also a valid value of a tensor that need not be initialised.
fn zeros<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    n.ignore(&["tensor_type", "init_type", "batch_axis"]);
    // PopART's own codes, in which 2 and 3 are its 8-bit floats.
    let dtype = match n.required_int("data_type")? {
        code @ 0..2 => [U8, I8][code as usize],
        code @ 4..15 => {
            [U16, I16, I32, I64, U32, U64, Bool, F32, F16, BF16, F64][code as usize - 4]
        }
        code => return Err(error!(Unsupported, "the data_type {code} is not supported")),
    };
    let shape = required(n.ints("shape")?, "shape")?;
    ensure!(shape.iter().all(|&len| len >= 0), Model, "the shape {shape:?} has a negative length");
    Ok(n.b.filled(dtype, &Vec::from_iter(shape.into_iter().map(Dim::from)), 0.0))
}

fn grouped_gather<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, groups) = (n.input(0)?, Dim::from(n.count("group_size", Some(1))?));
    let axis = n.axis(0, x.rank())?;
    let indices = checked_indices(n.integers(1)?, x.dim(axis));
    if groups == Dim::ONE {
        return Ok(x.gather(axis, indices));
    }
    let fits = axis > 0 && [x, indices].iter().all(|own| !own.dim(0).contradicts(groups));
    ensure!(
        fits,
        Model,
        "expected {groups} groups on the first axis of both inputs, and another axis"
    );
    let shape = indices.shape();
    let whaam_ir::FlatIndex { rows, indices: flat } =
        x.move_axis(axis, 1).indexed_by(&[n.b.positions(&shape, 0), indices], &shape);
    let gathered = rows.gather(0, flat);
    Ok((1..axis).fold(gathered, |y, before| y.move_axis(shape.len() + before - 1, before)))
}

/// The indices with the source's rank.
fn aligned<'b>(indices: Val<'b>, source: Val<'b>, axis: usize, group_axes: usize) -> Val<'b> {
    let mut shape = indices.shape();
    if shape.len() == group_axes + 1 {
        shape.splice(group_axes..group_axes, vec![Dim::ONE; axis.saturating_sub(group_axes)]);
    }
    shape.resize(source.rank().max(shape.len()), Dim::ONE);
    indices.reshape(&shape)
}

/// Without initial values, a place that nothing is sent to is 0, or 1 in a product.
fn scatter_reduce<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (mut source, is_grouped) = (n.input(0)?, n.count("group_size", Some(1))? > 1);
    let (axis, stated) = (n.axis(-1, source.rank())?, n.required_int("axis_size")?);
    let len = n.optional(2).map_or(stated.max(0).into(), |initial| initial.dim(axis));
    let given = n.integers(1)?.apply(Op::CheckIndex { len, kind: IndexKind::Start });
    let mut indices = aligned(given, source, axis, is_grouped.into());
    ensure!(indices.rank() == source.rank(), Model, "the indices have more axes than the source");
    if n.flag("enable_index_broadcast", true)? {
        indices = indices.broadcast(&source.shape());
    } else {
        source = (0..source.rank()).fold(source, |x, own| x.narrow(own, 0, indices.dim(own)));
    }
    let kind = n.choice("reduction", &["sum", "max", "min", "mul", "none"])?;
    let neutral = n.b.filled(source.dtype(), &source.shape_with(axis, len), (kind == "mul").into());
    let base = n.optional(2).unwrap_or(neutral);
    ensure!(
        base.rank() == source.rank(),
        Model,
        "the initial values differ in rank from the source"
    );

    // One index for each row moves whole rows.
    let by_rows =
        given.rank() == 1 && given.dim(0) == source.dim(axis) && base.shape() == neutral.shape();
    let (whaam_ir::FlatIndex { mut rows, indices: flat }, updates) = match by_rows {
        true => (
            whaam_ir::FlatIndex { rows: base.move_axis(axis, 0), indices: given },
            source.move_axis(axis, 0),
        ),
        false => (base.indexed_along(axis, indices), source),
    };
    if matches!(kind, "max" | "min") && n.optional(2).is_none() {
        let ((low, high), is_float) = (source.dtype().integer_range(), source.dtype().is_float());
        let losing = match (kind, is_float) {
            ("max", true) => n.b.scalar(source.dtype(), f64::NEG_INFINITY),
            (_, true) => n.b.scalar(source.dtype(), f64::INFINITY),
            _ => n.b.constant(whaam_ir::Tensor::from_integers(
                source.dtype(),
                &[],
                [if kind == "max" { low } else { high }],
            )?),
        };
        rows = overwrite(rows, flat, losing.broadcast(&updates.shape()));
    }
    let reduced = |reduction| n.b.op(Op::Scatter(reduction), &[rows, flat, updates]);
    let result = match kind {
        "sum" => rows.scatter_add(0, flat, updates),
        "max" => reduced(Reduction::Max),
        "min" => reduced(Reduction::Min),
        "mul" => reduced(Reduction::Product),
        _ => overwrite(rows, flat, updates),
    };
    Ok(if by_rows { result.move_axis(0, axis) } else { result.reshape(&base.shape()) })
}

/// `starts`, or a failure unless each run lies within `len` rows.
pub(super) fn runs_within<'b>(starts: Val<'b>, lens: Val<'b>, len: Dim) -> Val<'b> {
    let fits = starts.at_least(0.0) & lens.at_least(0.0) & (starts + lens).at_most(len);
    starts.provided(fits | lens.equal(0.0), "an offset and its length reach outside the rows")
}

fn copy_runs<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (source, target) = (n.input_with_min_rank(0, 1)?, n.input_with_min_rank(1, 1)?);
    let lens = n.integers(2)?.ravel();
    let from = runs_within(n.integers(3)?.reshape(&lens.shape()), lens, source.dim(0));
    let to = runs_within(n.integers(4)?.reshape(&lens.shape()), lens, target.dim(0));
    // For each row of the target, the sum over the runs that cover it.
    let spread = |values: Val<'b>| {
        let edges = n.b.filled(DType::I64, &[target.dim(0)], 0.0).scatter_add(0, to, values);
        edges.scatter_add(0, to + lens, -values).apply(Op::CumSum(0))
    };
    let covers = spread(n.b.full(&lens.ty(), 1.0));
    let is_copied =
        covers.provided(covers.at_most(1.0), "two runs overlap in the target").equal(1.0);
    let rows = is_copied.select(n.b.iota(target.dim(0)) + spread(from - to), -1.0);
    let copied = source.gather(0, rows).reshape(&target.shape());
    Ok(match n.flag("zeroUnused", false)? {
        true => copied,
        false => is_copied.along(0, target.rank()).select(copied, target),
    })
}

//! Graphcore's ops that send elements to places which are known only at run time: ScatterReduce,
//! which serves graph networks, and SequenceSlice, which copies runs of rows.

use whaam_ir::{Builder, DType, Dim, FlatIndex, Op, Reduction, Result, Tensor, Val, ensure};

use crate::import::node::{Node, checked_labels};
use crate::ops::scatter::overwrite;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "ScatterReduce" 1 Exact Wide => scatter_reduce(n)?;
    "SequenceSlice" 1 Exact => sequence_slice(n)?;
}

/// How ScatterReduce combines the elements that arrive at one place. With `None`, the last one wins.
const REDUCTIONS: [(&str, Option<Reduction>); 5] = [
    ("sum", Some(Reduction::Sum)),
    ("max", Some(Reduction::Max)),
    ("min", Some(Reduction::Min)),
    ("mul", Some(Reduction::Product)),
    ("none", None),
];

/// Sends each element of the source along `axis` to the position that its index names, as the package
/// `torch_scatter` does. An optional third input has the initial values. Without it, a place that
/// nothing is sent to is 0, or 1 in a product.
fn scatter_reduce<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut source = n.input(0)?;
    let initial = n.optional(2);
    let has_group_axis = n.count("group_size", Some(1))? > 1;
    let axis = n.axis(-1, source.rank())?;
    let stated_len = Dim::from(n.required_int("axis_size")?.max(0));
    let len = initial.map_or(stated_len, |initial| initial.dim(axis));

    // Give the source and the indices one shape.
    let given_indices = checked_labels(n.integers(1)?, len);
    let mut indices = align_indices(given_indices, source.rank(), axis, has_group_axis);
    ensure!(indices.rank() == source.rank(), Model, "the indices have more axes than the source");
    if n.flag("enable_index_broadcast", true)? {
        indices = indices.broadcast(&source.shape());
    } else {
        for cropped in 0..source.rank() {
            source = source.narrow(cropped, 0, indices.dim(cropped));
        }
    }

    let reduction = n.choose("reduction", &REDUCTIONS)?;
    let fill = if reduction == Some(Reduction::Product) { 1.0 } else { 0.0 };
    let blank = n.b.filled(source.dtype(), &source.shape_with(axis, len), fill);
    let base = initial.unwrap_or(blank);
    ensure!(
        base.rank() == source.rank(),
        Model,
        "the initial values differ in rank from the source"
    );

    // With one index for each position of the axis, whole rows move, which is far faster.
    let moves_rows = given_indices.rank() == 1
        && given_indices.dim(0) == source.dim(axis)
        && base.shape() == blank.shape();
    let mut target = if moves_rows {
        FlatIndex { rows: base.move_axis(axis, 0), indices: given_indices }
    } else {
        base.indexed_along(axis, indices)
    };
    let updates = if moves_rows { source.move_axis(axis, 0) } else { source };

    if let Some(extreme @ (Reduction::Max | Reduction::Min)) = reduction
        && initial.is_none()
    {
        // The blank's zeros must not compete with the elements that arrive.
        let neutral = neutral_of_extreme(n.b, extreme, source.dtype())?;
        target.rows = overwrite(target.rows, target.indices, neutral.broadcast(&updates.shape()));
    }
    let result = match reduction {
        Some(Reduction::Sum) => target.rows.scatter_add(0, target.indices, updates),
        Some(other) => n.b.op(Op::Scatter(other), &[target.rows, target.indices, updates]),
        None => overwrite(target.rows, target.indices, updates),
    };
    Ok(if moves_rows { result.move_axis(0, axis) } else { result.reshape(&base.shape()) })
}

/// Gives the indices axes of length 1 until they have `rank`. A vector of indices, or one for each
/// group, is laid along `axis`. Other indices start at the first axis.
fn align_indices(indices: Val<'_>, rank: usize, axis: usize, has_group_axis: bool) -> Val<'_> {
    let group_axes = usize::from(has_group_axis);
    let mut shape = indices.shape();
    if shape.len() == group_axes + 1 {
        for _ in group_axes..axis {
            shape.insert(group_axes, Dim::ONE);
        }
    }
    shape.resize(rank.max(shape.len()), Dim::ONE);
    indices.reshape(&shape)
}

/// The scalar that never wins: the lowest of its type for a maximum, and the highest for a minimum.
fn neutral_of_extreme(b: &Builder, extreme: Reduction, dtype: DType) -> Result<Val<'_>> {
    let is_max = extreme == Reduction::Max;
    if dtype.is_float() {
        return Ok(b.scalar(dtype, if is_max { f64::NEG_INFINITY } else { f64::INFINITY }));
    }
    // `scalar` takes an f64, which cannot hold the ends of the 64-bit integers.
    let (lowest, highest) = dtype.integer_range();
    Ok(b.constant(Tensor::from_integers(dtype, &[], [if is_max { lowest } else { highest }])?))
}

/// Copies runs of rows from a source into a target. After those two, the inputs are each run's length,
/// its start in the source, and its start in the target.
fn sequence_slice<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let source = n.input_with_min_rank(0, 1)?;
    let target = n.input_with_min_rank(1, 1)?;
    let lengths = n.integers(2)?.ravel();
    let row_count = target.dim(0);
    let from = checked_runs(n.integers(3)?.reshape(&lengths.shape()), lengths, source.dim(0));
    let to = checked_runs(n.integers(4)?.reshape(&lengths.shape()), lengths, row_count);

    // The copy is one gather, for which each row of the target needs the source's row, or -1.
    let runs = sum_over_runs(n.b.full(&lengths.ty(), 1.0), to, lengths, row_count);
    let is_copied = runs.provided(runs.at_most(1.0), "two runs overlap in the target").equal(1.0);
    let shifted = n.b.iota(row_count) + sum_over_runs(from - to, to, lengths, row_count);
    let copied = source.gather(0, is_copied.select(shifted, -1.0)).reshape(&target.shape());

    // The gather gave zeros for the rows that no run covers.
    if n.flag("zeroUnused", false)? {
        return Ok(copied);
    }
    Ok(is_copied.along(0, target.rank()).select(copied, target))
}

/// For each of `row_count` rows, the sum of the `values` of the runs that cover it.
fn sum_over_runs<'b>(
    values: Val<'b>,
    starts: Val<'b>,
    lengths: Val<'b>,
    row_count: Dim,
) -> Val<'b> {
    // A running total that gains each value where its run starts, and loses it where the run ends.
    let zeros = values.builder.filled(DType::I64, &[row_count], 0.0);
    let changes = zeros.scatter_add(0, starts, values).scatter_add(0, starts + lengths, -values);
    changes.apply(Op::CumSum(0))
}

/// `starts`, with a check at run time that each run of its length lies within `row_count` rows. An
/// empty run may start anywhere.
pub(super) fn checked_runs<'b>(starts: Val<'b>, lengths: Val<'b>, row_count: Dim) -> Val<'b> {
    let fits = starts.at_least(0.0) & lengths.at_least(0.0) & (starts + lengths).at_most(row_count);
    starts.provided(fits | lengths.equal(0.0), "an offset and its length reach outside the rows")
}

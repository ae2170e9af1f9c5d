//! Ops that write into a copy of a tensor.

use whaam_ir::{Binary, DType, Dim, Op, Reduction, Result, Val, ensure};

use super::index::{elements, tuples};
use crate::import::node::{Node, checked_indices};

operators! { n:
    "Scatter" 9 Exact => scatter(n, elements(n)?)?;
    "ScatterElements" 11 Exact Wide => scatter(n, elements(n)?)?;
    "ScatterND" 11 Exact Wide => scatter(n, tuples(n, 0)?)?;
    "TensorScatter" 24 Exact => update_cache(n)?;
}

/// `rows` with the indexed ones replaced. Of several updates to one row, the last wins.
pub(super) fn overwrite<'b>(rows: Val<'b>, indices: Val<'b>, updates: Val<'b>) -> Val<'b> {
    let (b, flat) = (rows.builder, indices.ravel());
    let nobody = b.filled(DType::I64, &[rows.dim(0)], -1.0);
    let writers = b.op(Op::Scatter(Reduction::Max), &[nobody, flat, b.iota(flat.dim(0))]);
    writers
        .at_least(0.0)
        .along(0, rows.rank())
        .select(updates.reshape(&rows.shape_with(0, flat.dim(0))).gather(0, writers), rows)
}

fn scatter<'b>(
    n: &Node<'_, 'b>,
    whaam_ir::FlatIndex { rows, indices: flat }: whaam_ir::FlatIndex<'b>,
) -> Result<Val<'b>> {
    let (shape, updates) = ([flat.shape(), rows.dims_from(1)].concat(), n.input(2)?);
    let fits = updates.rank() == shape.len()
        && updates.shape().iter().zip(&shape).all(|(a, &b)| !a.contradicts(b));
    ensure!(fits, Model, "expected updates of shape {shape:?}, found {}", updates.ty());
    let updates = updates.reshape(&shape);
    let reduced = |reduction| n.b.op(Op::Scatter(reduction), &[rows, flat, updates]);
    let result = match n.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "none" => overwrite(rows, flat, updates),
        "add" => rows.scatter_add(0, flat, updates),
        "mul" => reduced(Reduction::Product),
        "max" => reduced(Reduction::Max),
        "min" => reduced(Reduction::Min),
        _ => mean(rows, flat, updates),
    };
    Ok(result.reshape(&n.input(0)?.shape()))
}

/// Integers round down. Their quotients and remainders are summed apart, so that nothing overflows.
fn mean<'b>(rows: Val<'b>, flat: Val<'b>, updates: Val<'b>) -> Val<'b> {
    let ones = |shape: &[Dim]| rows.builder.filled(DType::I64, shape, 1.0);
    let counts =
        ones(&[rows.dim(0)]).scatter_add(0, flat, ones(&flat.shape())).along(0, rows.rank());
    if rows.dtype().is_float() {
        return rows.scatter_add(0, flat, updates) / counts.cast(rows.dtype());
    }
    let wide = if rows.dtype() == DType::U64 { DType::U64 } else { DType::I64 };
    let (own, updates, counts) = (rows.cast(wide), updates.cast(wide), counts.cast(wide));
    let sum = |function| {
        own.binary(function, counts).scatter_add(
            0,
            flat,
            updates.binary(function, counts.gather(0, flat)),
        )
    };
    let rest = sum(Binary::Rem);
    (sum(Binary::Div) + (rest - rest.modulo(counts)) / counts).cast(rows.dtype())
}

fn update_cache<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (cache, update) = (n.input_with_min_rank(0, 2)?, n.input(1)?);
    let axis = n.axis(-2, cache.rank())?;
    ensure!(
        axis > 0 && update.rank() == cache.rank(),
        Model,
        "cannot write {} along axis {axis} of {}",
        update.ty(),
        cache.ty()
    );
    let (shape, len) = ([cache.dim(0), update.dim(axis)], cache.dim(axis));
    let starts = n.optional(2).map_or_else(
        || Ok(n.b.dim_value(Dim::ZERO)),
        |_| n.integers(2).map(|starts| starts.along(0, 2)),
    )?;
    let positions = starts + n.b.positions(&shape, 1);
    let positions = if n.choice("mode", &["linear", "circular"])? == "linear" {
        checked_indices(positions, len)
    } else {
        positions.modulo(len)
    };
    let moved = cache.move_axis(axis, 1);
    let whaam_ir::FlatIndex { rows, indices: flat } =
        moved.indexed_by(&[n.b.positions(&shape, 0), positions], &shape);
    Ok(overwrite(rows, flat, update.move_axis(axis, 1)).reshape(&moved.shape()).move_axis(1, axis))
}

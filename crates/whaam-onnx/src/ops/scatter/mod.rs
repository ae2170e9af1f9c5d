//! Ops that write updates into a copy of a tensor.
//!
//! Like the gathers in `index.rs`, they first merge the indexed axes into one. The core has scatters
//! that add or otherwise combine, but none that overwrites, since its result would depend on the order
//! of the writes. [`overwrite`] fixes that order, and is a gather.

mod assignment;

use whaam_ir::{Binary, Combine, DType, Dim, FlatIndex, Op, Reduction, Result, Span, Val, ensure};

use self::assignment::assigned_span;
use super::index::{index_by_elements, index_by_tuples};
use crate::import::node::{Node, checked_indices};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Scatter" 9 Exact => scatter(n, index_by_elements(n)?)?;
    "ScatterElements" 11 Exact Wide => scatter(n, index_by_elements(n)?)?;
    "ScatterND" 11 Exact Wide => scatter_by_tuples(n)?;
    "TensorScatter" 24 Exact => update_kv_cache(n)?;
}

/// `rows` with the indexed ones replaced by `updates`. Of several updates to one row, the last wins.
pub(super) fn overwrite<'b>(rows: Val<'b>, indices: Val<'b>, updates: Val<'b>) -> Val<'b> {
    let b = rows.builder;
    let indices = indices.ravel();
    let update_count = indices.dim(0);
    // For each row, the number of the last update that goes there, or -1.
    let none = b.filled(DType::I64, &[rows.dim(0)], -1.0);
    let winners = b.op(Op::Scatter(Reduction::Max), &[none, indices, b.iota(update_count)]);
    let is_updated = winners.at_least(0.0).along(0, rows.rank());
    let update_rows = updates.reshape(&rows.shape_with(0, update_count));
    is_updated.select(update_rows.gather(0, winners), rows)
}

const REDUCTIONS: &[&str] = &["none", "add", "mul", "max", "min", "mean"];

fn updates_of_shape<'b>(n: &Node<'_, 'b>, shape: &[Dim]) -> Result<Val<'b>> {
    let updates = n.input(2)?;
    let fits = updates.rank() == shape.len()
        && updates.shape().iter().zip(shape).all(|(found, &expected)| !found.contradicts(expected));
    ensure!(fits, Model, "expected updates of shape {shape:?}, found {}", updates.ty());
    Ok(updates.reshape(shape))
}

fn scatter_by_tuples<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    if n.choice("reduction", REDUCTIONS)? == "none"
        && let Some(span) = assigned_span(x, n.input(1)?)
    {
        let updates = updates_of_shape(n, &x.shape_with(span.axis, span.len))?;
        if span == Span::new(span.axis, 0, x.dim(span.axis)) {
            return Ok(updates);
        }
        return Ok(x.update_slice(span, Combine::Replace, updates));
    }
    scatter(n, index_by_tuples(n, 0)?)
}

fn scatter<'b>(n: &Node<'_, 'b>, FlatIndex { rows, indices }: FlatIndex<'b>) -> Result<Val<'b>> {
    let shape = [indices.shape(), rows.dims_from(1)].concat();
    let updates = updates_of_shape(n, &shape)?;

    let combined = |reduction| n.b.op(Op::Scatter(reduction), &[rows, indices, updates]);
    let y = match n.choice("reduction", REDUCTIONS)? {
        "none" => overwrite(rows, indices, updates),
        "add" => rows.scatter_add(0, indices, updates),
        "mul" => combined(Reduction::Product),
        "max" => combined(Reduction::Max),
        "min" => combined(Reduction::Min),
        _ => scatter_mean(rows, indices, updates),
    };
    Ok(y.reshape(&n.input(0)?.shape()))
}

/// The mean of each row and all its updates. For integers it rounds down.
fn scatter_mean<'b>(rows: Val<'b>, indices: Val<'b>, updates: Val<'b>) -> Val<'b> {
    let dtype = rows.dtype();
    let ones = |shape: &[Dim]| rows.builder.filled(DType::I64, shape, 1.0);
    let counts = ones(&[rows.dim(0)]).scatter_add(0, indices, ones(&indices.shape()));
    let counts = counts.along(0, rows.rank());
    if dtype.is_float() {
        return rows.scatter_add(0, indices, updates) / counts.cast(dtype);
    }

    // A sum of integers could overflow. So each term is divided first, and the quotients and the
    // remainders are summed apart.
    let wide = if dtype == DType::U64 { DType::U64 } else { DType::I64 };
    let [rows, updates, counts] = [rows, updates, counts].map(|operand| operand.cast(wide));
    let sum_of = |division: Binary| {
        let of_rows = rows.binary(division, counts);
        of_rows.scatter_add(0, indices, updates.binary(division, counts.gather(0, indices)))
    };
    let remainders = sum_of(Binary::Rem);
    let quotients = sum_of(Binary::Div);
    let carry = (remainders - remainders.modulo(counts)) / counts;
    (quotients + carry).cast(dtype)
}

/// TensorScatter, which writes new positions into a KV cache, from a start for each example.
fn update_kv_cache<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let cache = n.input_with_min_rank(0, 2)?;
    let update = n.input(1)?;
    let axis = n.axis(-2, cache.rank())?;
    let fits = axis > 0 && update.rank() == cache.rank();
    ensure!(fits, Model, "cannot write {} along axis {axis} of {}", update.ty(), cache.ty());

    let shape = [cache.dim(0), update.dim(axis)];
    let starts = match n.optional_integers(2)? {
        Some(starts) => starts.along(0, 2),
        None => n.b.dim_value(Dim::ZERO),
    };
    let positions = starts + n.b.positions(&shape, 1);
    let positions = match n.choice("mode", &["linear", "circular"])? {
        "linear" => checked_indices(positions, cache.dim(axis)),
        _ => positions.modulo(cache.dim(axis)),
    };

    // The example and the position become the first two axes, and are indexed together.
    let moved = cache.move_axis(axis, 1);
    let targets = moved.indexed_by(&[n.b.positions(&shape, 0), positions], &shape);
    let updated = overwrite(targets.rows, targets.indices, update.move_axis(axis, 1));
    Ok(updated.reshape(&moved.shape()).move_axis(1, axis))
}

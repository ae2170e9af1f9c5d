//! Matmuls and the determinant.
//!
//! The core op MatMul takes operands of one type and one batch shape, or a plain matrix on the right.
//! This file brings NumPy's other forms to that. It also reads the annotations, such as
//! `__partials_type`, with which PopART's builder marks a matmul.

use whaam_ir::{
    Binary, DType, Dim, MatMulAxis, Op, Reduction, Result, Split, Val, broadcast_shapes,
    element_count, ensure,
};

use super::elementwise::in_floats;
use crate::import::node::{Node, checked_labels};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "MatMul" 1 Exact => matmul(n, n.input_with_min_rank(0, 1)?, n.input_with_min_rank(1, 1)?)?;
    "Gemm" 1 Exact => gemm(n)?;
    "GroupedMatMul" 29 Exact Wide => mixture_of_experts(n)?;
    "Det" 11 Exact Wide => determinant(n)?;
}

/// The most pieces of a split matmul, each of which becomes a node.
const MAX_PIECES: i64 = 1024;

/// The split that the node's annotations ask for, given the sizes of the matmul.
fn annotated_split(n: &Node<'_, '_>, [rows, depth, columns]: [Dim; 3]) -> Result<Option<Split>> {
    // Partial sums are always kept in the accumulator's type, which is the more precise choice.
    n.flag("__serialize_matmul_precision", false)?;
    let factor = n.int("__serialize_matmul_factor", 1)?;
    let modes = [
        ("none", None),
        ("input_channels", Some(MatMulAxis::Rows)),
        ("reducing_dim", Some(MatMulAxis::Depth)),
        ("output_channels", Some(MatMulAxis::Columns)),
    ];
    let Some(axis) = n.choose("__serialize_matmul_mode", &modes)? else { return Ok(None) };
    let len = match axis {
        MatMulAxis::Rows => rows,
        MatMulAxis::Depth => depth,
        MatMulAxis::Columns => columns,
    };
    ensure!(
        (1..=MAX_PIECES).contains(&factor) && len.known().is_none_or(|len| len % factor == 0),
        Model,
        "the serialisation factor must divide {len} and be at most {MAX_PIECES}; found {factor}"
    );
    Ok((factor > 1).then_some(Split { axis, count: factor as usize }))
}

/// The type that the annotation `name` asks for.
fn annotated_type(n: &Node<'_, '_>, name: &'static str) -> Result<Option<DType>> {
    let types = [
        ("", None),
        ("float", Some(DType::F32)),
        ("half", Some(DType::F16)),
        ("float16", Some(DType::F16)),
    ];
    n.choose(name, &types)
}

fn is_float8(x: Val<'_>) -> bool {
    x.dtype().bits() == 8 && x.dtype().largest_minifloat().is_some()
}

/// Multiplies in the accumulator's type and converts the result. The conversions and any scale are
/// nodes of their own, so gradients inherit them and no rewrite of the matmul can lose them.
fn matmul<'b>(n: &Node<'_, 'b>, left: Val<'b>, right: Val<'b>) -> Result<Val<'b>> {
    let dtype = left.dtype();
    // As in PopART, 8-bit floats may differ in format, give float16, and have no gradient.
    let are_float8 = is_float8(left) && is_float8(right);
    let types_fit = are_float8 || dtype == right.dtype();
    ensure!(types_fit, Model, "cannot multiply {} by {}", left.ty(), right.ty());

    let accumulator = match annotated_type(n, "__partials_type")? {
        Some(partials) if dtype == DType::F16 => partials,
        _ if dtype.is_float() && dtype.size() < 4 => DType::F32,
        _ => dtype,
    };
    let mut y = broadcast_matmul(n, left.cast(accumulator), right.cast(accumulator))?;

    // The third input of Gemm is its addend instead.
    if n.op_type() == "MatMul"
        && let Some(log2_scale) = n.optional(2)
    {
        ensure!(
            are_float8 && log2_scale.dtype().is_integer(),
            Model,
            "a log2Scale must be an integer, and needs 8-bit float operands"
        );
        let exponent = log2_scale.reshape(&[]).cast(DType::F32);
        let is_in_range = exponent.greater(-33.0) & exponent.less(32.0);
        let exponent =
            exponent.provided(is_in_range, "log2Scale is out of range; expected -32 to 31");
        y = y * n.b.scalar(DType::F32, 2.0).pow(exponent);
    }

    let default_type = if are_float8 { DType::F16 } else { dtype };
    let y = y.cast(annotated_type(n, "__output_type")?.unwrap_or(default_type));
    Ok(if are_float8 { y.detach() } else { y })
}

/// `numpy.matmul`: the leading axes broadcast, and a vector is a row on the left or a column on the
/// right.
pub(super) fn broadcast_matmul<'b>(
    n: &Node<'_, 'b>,
    left: Val<'b>,
    right: Val<'b>,
) -> Result<Val<'b>> {
    let left_is_vector = left.rank() == 1;
    let right_is_vector = right.rank() == 1;
    let left = if left_is_vector { left.unsqueeze(0) } else { left };
    let right = if right_is_vector { right.unsqueeze(1) } else { right };
    ensure!(left.rank() >= 2 && right.rank() >= 2, Model, "cannot multiply a scalar");

    let left_shape = left.shape();
    let right_shape = right.shape();
    let (left_batch, left_matrix) = left_shape.split_at(left.rank() - 2);
    let (right_batch, right_matrix) = right_shape.split_at(right.rank() - 2);
    let batch = broadcast_shapes(left_batch, right_batch)?;

    // A right operand without a batch is shared, so that its gradient needs no sum afterwards.
    let is_shared = right_batch.iter().all(|&len| len == Dim::ONE);
    let right = if is_shared {
        right.reshape(right_matrix)
    } else {
        right.broadcast(&[&batch, right_matrix].concat())
    };
    let left = left.broadcast(&[&batch, left_matrix].concat());
    let rows = if is_shared { element_count(&batch) * left_matrix[0] } else { left_matrix[0] };
    let y = left.split_matmul(right, annotated_split(n, [rows, left_matrix[1], right_matrix[1]])?);

    let mut added_axes = Vec::new();
    if left_is_vector {
        added_axes.push(batch.len());
    }
    if right_is_vector {
        added_axes.push(batch.len() + 1);
    }
    Ok(y.squeeze(&added_axes))
}

/// `alpha * A B + beta * C`, where either matrix may be transposed first.
pub(super) fn gemm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut left = n.input_with_min_rank(0, 1)?;
    let mut right = n.input(1)?;
    let fits = right.rank() == 2 && (left.rank() == 2 || n.opset >= 29);
    ensure!(fits, Model, "expected matrices, found {} and {}", left.ty(), right.ty());
    // Before opset 7 it says that the addend broadcasts, as it always may now.
    n.ignore(&["broadcast"]);
    if n.flag("transA", false)? {
        left = left.transpose();
    }
    if n.flag("transB", false)? {
        right = right.transpose();
    }

    let y = scaled(matmul(n, left, right)?, n.float("alpha", 1.0)?);
    let beta = n.float("beta", 1.0)?;
    match n.optional(2) {
        Some(addend) if beta != 0.0 => {
            Ok(y + scaled(addend.cast(y.dtype()), beta).broadcast(&y.shape()))
        }
        _ => Ok(y),
    }
}

fn scaled(x: Val<'_>, factor: f64) -> Val<'_> {
    if factor == 1.0 { x } else { in_floats(x, |x| x * factor) }
}

/// GroupedMatMul: each row picks some experts, and is multiplied by the weight of each.
///
/// The picks are sorted by expert into a table `[experts, slots]`, so that one batched matmul does the
/// work. Every expert has as many slots as the busiest needs, and the spare ones hold zeros.
fn mixture_of_experts<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_rank(0, 2)?;
    let (mut weights, [experts, _, _]) = n.shaped(1)?;
    let (_, [rows, picks_per_row]) = n.shaped(2)?;
    if n.flag("transB", false)? {
        weights = weights.transpose();
    }
    let pick_count = rows * picks_per_row;
    let expert_of_pick = checked_labels(n.integers(2)?.ravel(), experts);

    let sorted_picks =
        expert_of_pick.apply(Op::TopK { axis: 0, count: pick_count, largest: false });
    let ones = n.b.full(&expert_of_pick.ty(), 1.0);
    let loads = n.b.filled(DType::I64, &[experts], 0.0).scatter_add(0, expert_of_pick, ones);
    let starts = loads.apply(Op::CumSum(0)) - loads;
    let slots = n.b.iota(n.scope.length(loads.reduce(Reduction::Max, &[0]).max(0.0))?);
    let is_used = slots.less(loads.unsqueeze(1));
    let pick_in_slot = sorted_picks.gather(0, starts.unsqueeze(1) + slots);

    // A spare slot has the index -1, for which a gather gives zeros and a scatter does nothing.
    let results = x.gather(0, is_used.select(pick_in_slot / picks_per_row, -1.0)).matmul(weights);
    let zeros = n.b.filled(x.dtype(), &[pick_count, weights.dim(2)], 0.0);
    let mut y = zeros.scatter_add(0, is_used.select(pick_in_slot, -1.0), results);
    if let Some(biases) = n.optional(3) {
        y = y + biases.gather(0, expert_of_pick);
    }
    Ok(y.regroup(0, 1, &[rows, picks_per_row]))
}

/// Gaussian elimination, as a loop in the graph. The determinant is the product of the pivots.
fn determinant<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 2)?;
    let batch = x.dims_before(x.axis_from_end(2));
    let size = x.last_dim();
    let is_square = !size.contradicts(x.dim(x.axis_from_end(2)));
    ensure!(is_square, Model, "expected square matrices, found {}", x.ty());

    let count = element_count(&batch);
    let matrices = x.reshape(&[count, size, size]);
    let ones = n.b.filled(x.dtype(), &[count, Dim::ONE, Dim::ONE], 1.0);
    let outputs = n.b.repeat(size, &[matrices, ones], &[], |step, carried, _| {
        Ok(eliminate(step, carried[0], carried[1], size).into())
    })?;
    Ok(outputs[1].reshape(&batch))
}

/// One step of the elimination. Gives the next matrices, and the next product of their pivots.
///
/// The pivot is the largest of all remaining elements, not only of a column. A zero pivot then comes
/// last, which keeps the gradient of a singular matrix right.
fn eliminate<'r>(
    step: Val<'r>,
    mut matrices: Val<'r>,
    mut product: Val<'r>,
    size: Dim,
) -> [Val<'r>; 2] {
    let shape = matrices.shape();
    let rows = step.builder.positions(&shape, 1);
    let columns = step.builder.positions(&shape, 2);
    let remains = rows.at_least(step) & columns.at_least(step);
    let largest = remains.select(matrices.abs(), -1.0).flatten(1).apply(Op::ArgMax(1)).unsqueeze(2);
    let pivot_row = largest / size;
    let pivot_column = largest.binary(Binary::Rem, size);

    // Two swaps bring it to `[step, step]`. Each that moves anything flips the sign.
    for (axis, positions, pivot) in [(1, rows, pivot_row), (2, columns, pivot_column)] {
        let swapped =
            positions.equal(step).select(pivot, positions.equal(pivot).select(step, positions));
        matrices = matrices.take_along(axis, swapped.broadcast(&shape));
        product = pivot.equal(step).select(product, -product);
    }

    let row = matrices.gather(1, step).unsqueeze(1);
    let column = matrices.gather(2, step).unsqueeze(2);
    let pivot = row.gather(2, step).unsqueeze(2);
    let divisor = (!pivot.equal(0.0)).select(pivot, 1.0);
    [matrices - column * (row / divisor), product * pivot]
}

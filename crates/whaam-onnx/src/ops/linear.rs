//! Matrix products.

use whaam_ir::{
    Binary, DType, Dim, IndexKind, MatMulAxis, Op, Result, Split, Val, broadcast_shapes,
    element_count, ensure,
};

use super::elementwise::in_floats;
use crate::import::node::Node;

operators! { n:
    "MatMul" 1 Exact => product(n, n.input_with_min_rank(0, 1)?, n.input_with_min_rank(1, 1)?)?;
    "Gemm" 1 Exact => gemm(n)?;
    "GroupedMatMul" 29 Exact Wide => by_experts(n)?;
    "Det" 11 Exact Wide => determinant(n)?;
}

/// Each piece of a split product is a node.
const MOST_PIECES: i64 = 1024;

/// The split that PopART's annotations ask for.
fn split(n: &Node<'_, '_>, [rows, depth, columns]: [Dim; 3]) -> Result<Option<Split>> {
    // Partial sums are always kept in the accumulator's type, which is the more precise choice.
    n.flag("__serialize_matmul_precision", false)?;
    let factor = n.int("__serialize_matmul_factor", 1)?;
    let (axis, len) = match n.choice(
        "__serialize_matmul_mode",
        &["none", "input_channels", "reducing_dim", "output_channels"],
    )? {
        "input_channels" => (MatMulAxis::Rows, rows),
        "reducing_dim" => (MatMulAxis::Depth, depth),
        "output_channels" => (MatMulAxis::Columns, columns),
        _ => return Ok(None),
    };
    let divides =
        (1..=MOST_PIECES).contains(&factor) && len.known().is_none_or(|len| len % factor == 0);
    ensure!(
        divides,
        Model,
        "the serialisation factor must divide {len} and be at most {MOST_PIECES}; found {factor}"
    );
    Ok((factor > 1).then_some(Split { axis, count: factor as usize }))
}

/// The type that PopART's annotation `name` asks for.
fn annotated_type(n: &Node<'_, '_>, name: &'static str) -> Result<Option<DType>> {
    Ok(match n.choice(name, &["", "float", "half", "float16"])? {
        "" => None,
        "float" => Some(DType::F32),
        _ => Some(DType::F16),
    })
}

/// Multiplies in the accumulator's type and converts the result. The conversions and any scale are
/// nodes of their own, so gradients inherit them and no rewrite of the product can lose them.
fn product<'b>(n: &Node<'_, 'b>, left: Val<'b>, right: Val<'b>) -> Result<Val<'b>> {
    let (dtype, is_float8) = (
        left.dtype(),
        [left, right].map(|x| x.dtype().bits() == 8 && x.dtype().largest_minifloat().is_some())
            == [true; 2],
    );
    ensure!(
        is_float8 || dtype == right.dtype(),
        Model,
        "cannot multiply {} by {}",
        left.ty(),
        right.ty()
    );
    let partials = annotated_type(n, "__partials_type")?.filter(|_| dtype == DType::F16);
    let accumulator =
        partials.unwrap_or(if dtype.is_float() && dtype.size() < 4 { DType::F32 } else { dtype });
    let mut y = broadcast_matmul(n, left.cast(accumulator), right.cast(accumulator))?;
    if let Some(log2_scale) = n.optional(2).filter(|_| n.op_type() == "MatMul") {
        ensure!(
            is_float8 && log2_scale.dtype().is_integer(),
            Model,
            "a log2Scale must be an integer, and needs 8-bit float operands"
        );
        let exponent = log2_scale.reshape(&[]).cast(DType::F32);
        let check = Op::Assert {
            diverged: false,
            message: "log2Scale is out of range; expected -32 to 31".into(),
        };
        let exponent = n.b.op(check, &[exponent, exponent.greater(-33.0) & exponent.less(32.0)]);
        y = y * n.b.scalar(DType::F32, 2.0).binary(Binary::Pow, exponent);
    }
    let y = y.cast(annotated_type(n, "__output_type")?.unwrap_or(if is_float8 {
        DType::F16
    } else {
        dtype
    }));
    Ok(if is_float8 { y.apply(Op::StopGradient) } else { y })
}

/// Brings every NumPy rank and broadcast into the core's form.
pub(super) fn broadcast_matmul<'b>(
    n: &Node<'_, 'b>,
    left: Val<'b>,
    right: Val<'b>,
) -> Result<Val<'b>> {
    let a = if left.rank() == 1 { left.unsqueeze(0) } else { left };
    let b = if right.rank() == 1 { right.unsqueeze(1) } else { right };
    let (a_shape, b_shape) = (a.shape(), b.shape());
    let ((a_batch, a_matrix), (b_batch, b_matrix)) =
        (a_shape.split_at(a.rank() - 2), b_shape.split_at(b.rank() - 2));
    let batch = broadcast_shapes(a_batch, b_batch)?;
    // A right operand without a batch is shared, so that its gradient needs no sum afterwards.
    let b = match b_batch.iter().all(|&dim| dim == Dim::ONE) {
        true => b.reshape(b_matrix),
        false => b.broadcast(&[&batch, b_matrix].concat()),
    };
    let rows = if b.rank() == 2 { element_count(&batch) * a_matrix[0] } else { a_matrix[0] };
    let product = a
        .broadcast(&[&batch, a_matrix].concat())
        .split_matmul(b, split(n, [rows, a_matrix[1], b_matrix[1]])?);
    let added =
        [(left.rank() == 1).then_some(batch.len()), (right.rank() == 1).then_some(batch.len() + 1)];
    Ok(product.squeeze(&added.into_iter().flatten().collect::<Vec<_>>()))
}

pub(super) fn gemm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (a, b) = (n.input_with_min_rank(0, 1)?, n.input(1)?);
    let fits = b.rank() == 2 && (a.rank() == 2 || n.opset >= 29);
    ensure!(fits, Model, "expected matrices, found {} and {}", a.ty(), b.ty());
    let oriented =
        |x: Val<'b>, flag| n.flag(flag, false).map(|set| if set { x.transpose() } else { x });
    // Before opset 7 it says that the addend broadcasts, as it always may now.
    n.ignore(&["broadcast"]);
    let scaled =
        |x: Val<'b>, factor: f64| if factor == 1.0 { x } else { in_floats(x, |x| x * factor) };
    let product = product(n, oriented(a, "transA")?, oriented(b, "transB")?)?;
    let product = scaled(product, n.float("alpha", 1.0)?);
    Ok(match (n.optional(2).map(|addend| addend.cast(product.dtype())), n.float("beta", 1.0)?) {
        (None, _) | (_, 0.0) => product,
        (Some(addend), beta) => product + scaled(addend, beta).broadcast(&product.shape()),
    })
}

/// Sorts the selections by expert, and multiplies each expert's rows at once.
fn by_experts<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ((x, _), (weights, [experts, ..]), (_, [rows, picks])) =
        (n.shaped::<2>(0)?, n.shaped::<3>(1)?, n.shaped(2)?);
    let weights = if n.flag("transB", false)? { weights.transpose() } else { weights };
    let chosen =
        n.integers(2)?.ravel().apply(Op::CheckIndex { len: experts, kind: IndexKind::Start });
    let order = chosen.apply(Op::TopK { axis: 0, count: rows * picks, largest: false });
    let ones = n.b.full(&chosen.ty(), 1.0);
    let counts = n.b.filled(DType::I64, &[experts], 0.0).scatter_add(0, chosen, ones);
    let starts = counts.apply(Op::CumSum(0)) - counts;
    // Each expert gets as many rows as the busiest, and those beyond its own are zeros.
    let slots = n.b.iota(n.scope.length(counts.reduce(whaam_ir::Reduction::Max, &[0]).max(0.0))?);
    let (is_used, selections) =
        (slots.less(counts.unsqueeze(1)), order.gather(0, starts.unsqueeze(1) + slots));
    let products = x.gather(0, is_used.select(selections / picks, -1.0)).matmul(weights);
    let y = n.b.filled(x.dtype(), &[rows * picks, weights.dim(2)], 0.0).scatter_add(
        0,
        is_used.select(selections, -1.0),
        products,
    );
    Ok(n.optional(3).map_or(y, |bias| y + bias.gather(0, chosen)).regroup(0, 1, &[rows, picks]))
}

/// Gaussian elimination with full pivoting. A zero pivot then comes last, which keeps the gradient of
/// a singular matrix right.
fn determinant<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 2)?;
    let (batch, size) = (&x.shape()[..x.rank() - 2], x.dim(x.rank() - 1));
    ensure!(
        !size.contradicts(x.dim(x.rank() - 2)),
        Model,
        "expected square matrices, found {}",
        x.ty()
    );
    let matrices = x.reshape(&[element_count(batch), size, size]);
    let product = n.b.filled(x.dtype(), &[matrices.dim(0), Dim::ONE, Dim::ONE], 1.0);
    let outputs = n.b.repeat(size, &[matrices, product], &[], |step, carried, _| {
        let (mut a, mut product) = (carried[0], carried[1]);
        let positions = [1, 2].map(|axis| step.builder.positions(&a.shape(), axis));
        let is_left = positions[0].at_least(step) & positions[1].at_least(step);
        let best = is_left.select(a.abs(), -1.0).flatten(1).apply(Op::ArgMax(1)).unsqueeze(2);
        for (axis, other) in [(1, best / size), (2, best.binary(Binary::Rem, size))] {
            let own = positions[axis - 1];
            let swapped = own.equal(step).select(other, own.equal(other).select(step, own));
            (a, product) = (
                a.take_along(axis, swapped.broadcast(&a.shape())),
                other.equal(step).select(product, -product),
            );
        }
        let (row, column) = (a.gather(1, step).unsqueeze(1), a.gather(2, step).unsqueeze(2));
        let pivot = row.gather(2, step).unsqueeze(2);
        Ok(vec![a - column * (row / (!pivot.equal(0.0)).select(pivot, 1.0)), product * pivot])
    })?;
    Ok(outputs[1].reshape(batch))
}

//! The pattern `recognize-norms`, which finds layer norms, RMS norms and softmax in the formulas
//! that exporters write. As composites they have fused kernels in both directions.
//!
//! A norm is found in up to three rewrites, each at one node:
//!
//! ```text
//! c / sqrt(mean(c * c) + epsilon)   ->  LayerNorm(x, 1, 0)      where c is x or x - mean(x)
//! LayerNorm(x, 1, 0) * scale        ->  LayerNorm(x, scale, 0)
//! LayerNorm(x, scale, 0) + bias     ->  LayerNorm(x, scale, bias)
//! ```

use whaam_ir::{Binary, Composite, DType, Dim, Op, Reduction, Unary, Val};

use super::Site;
use super::matching::{both_orders, broadcast_source, commuted_operands, is_number, repeats_a_row};

/// The positions among LayerNorm's inputs.
const SCALE: usize = 1;
const BIAS: usize = 2;

pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let &Op::Binary(function) = site.op else { return None };
    let &[left, right] = site.inputs else { return None };
    if left.dtype() != DType::F32 {
        return None;
    }

    let mut orders = both_orders([left, right]).into_iter();
    match function {
        Binary::Div => divided_by_root(left, right).or_else(|| softmax(left, right)),
        Binary::Mul => orders.find_map(|[value, factor]| {
            times_inverse_root(value, factor).or_else(|| absorb_row(site, value, factor, SCALE))
        }),
        Binary::Add => orders.find_map(|[value, term]| absorb_row(site, value, term, BIAS)),
        _ => None,
    }
}

/// The norm that `value / divisor` is, if the divisor is `sqrt(radicand)`.
fn divided_by_root<'b>(value: Val<'b>, divisor: Val<'b>) -> Option<Val<'b>> {
    let [radicand] = broadcast_source(divisor)?.operands_of(Unary::Sqrt)?;
    plain_norm(value, radicand)
}

/// The norm that `value * factor` is, if the factor is `1 / sqrt(radicand)` or `radicand ^ -0.5`.
fn times_inverse_root<'b>(value: Val<'b>, factor: Val<'b>) -> Option<Val<'b>> {
    let (op, operands) = broadcast_source(factor)?.definition()?;
    match (op, &operands[..]) {
        (Op::Binary(Binary::Div), &[numerator, root]) if is_number(numerator, 1.0) => {
            let [radicand] = root.operands_of(Unary::Sqrt)?;
            plain_norm(value, radicand)
        }
        (Op::Binary(Binary::Pow), &[radicand, exponent]) if is_number(exponent, -0.5) => {
            plain_norm(value, radicand)
        }
        _ => None,
    }
}

/// `value / sqrt(radicand)` as a norm with a scale of ones and a bias of zeros, if it is one.
fn plain_norm<'b>(value: Val<'b>, radicand: Val<'b>) -> Option<Val<'b>> {
    let epsilon = epsilon_beside_mean_square(value, radicand)?;
    // If a mean was subtracted this is a layer norm, and otherwise an RMS norm.
    let uncentred = before_centring(value);
    let op = Composite::LayerNorm { epsilon: epsilon.into(), centred: uncentred.is_some() };

    let builder = value.builder;
    let width = [value.dim(value.last_axis())];
    let ones = builder.scalar(DType::F32, 1.0).broadcast(&width);
    let zeros = builder.scalar(DType::F32, 0.0).broadcast(&width);
    Some(builder.op(op, &[uncentred.unwrap_or(value), ones, zeros]))
}

/// The positive `epsilon`, if `radicand` is `mean(value * value) + epsilon`.
fn epsilon_beside_mean_square<'b>(value: Val<'b>, radicand: Val<'b>) -> Option<f64> {
    for [mean, epsilon] in commuted_operands(radicand, Binary::Add) {
        if let Some(epsilon) = epsilon.as_number()
            && epsilon > 0.0
            && let Some(squares) = row_mean_source(mean)
            && squares.operands_of(Binary::Mul) == Some([value, value])
        {
            return Some(epsilon);
        }
    }
    None
}

/// `x`, if `centred` is `x - mean(x)`.
fn before_centring(centred: Val<'_>) -> Option<Val<'_>> {
    let [x, mean] = centred.operands_of(Binary::Sub)?;
    (row_mean_source(broadcast_source(mean)?)? == x).then_some(x)
}

/// Makes `operand`, which multiplies or is added to `norm`, that norm's input at `position`:
/// [`SCALE`] or [`BIAS`].
fn absorb_row<'b>(
    site: &Site<'_, 'b>,
    norm: Val<'b>,
    operand: Val<'b>,
    position: usize,
) -> Option<Val<'b>> {
    let (op, mut inputs) = site.sole_definition(norm)?;
    if !matches!(op, Op::Composite(Composite::LayerNorm { .. })) || !repeats_a_row(operand) {
        return None;
    }

    // The place must be vacant, and a scale that came after a bias would multiply that too.
    let has_bias = !is_number(inputs[BIAS], 0.0);
    let has_scale = !is_number(inputs[SCALE], 1.0);
    if has_bias || (position == SCALE && has_scale) {
        return None;
    }

    let row = broadcast_source(operand)?;
    let row_width = row.dim(row.last_axis());
    let norm_width = norm.dim(norm.last_axis());
    if row_width != Dim::ONE && row_width != norm_width {
        return None;
    }
    inputs[position] = row.reshape(&[row_width]).broadcast(&[norm_width]);
    Some(site.builder.op(op, &inputs))
}

/// `Softmax(x)`, if `exponentials` is `exp(x - max(x))` and `total` is its sum.
fn softmax<'b>(exponentials: Val<'b>, total: Val<'b>) -> Option<Val<'b>> {
    let [shifted] = exponentials.operands_of(Unary::Exp)?;
    let [x, maximum] = shifted.operands_of(Binary::Sub)?;
    if row_reduction_source(broadcast_source(total)?, Reduction::Sum)? != exponentials
        || row_reduction_source(broadcast_source(maximum)?, Reduction::Max)? != x
    {
        return None;
    }
    Some(x.apply(Composite::Softmax))
}

/// What `mean` is the mean of, along the last axis.
fn row_mean_source(mean: Val<'_>) -> Option<Val<'_>> {
    let [sum, count] = mean.operands_of(Binary::Div)?;
    let source = row_reduction_source(sum, Reduction::Sum)?;
    let width = source.dim(source.last_axis()).known()?;
    is_number(count, width as f64).then_some(source)
}

/// What `reduced` is a reduction of, along the last axis.
fn row_reduction_source(reduced: Val<'_>, reduction: Reduction) -> Option<Val<'_>> {
    let [source] = reduced.operands_of(Op::Reduce(reduction, vec![reduced.last_axis()]))?;
    Some(source)
}

//! Finds layer norms, RMS norms and softmax in the forms that exporters write them in.

use whaam_ir::{Binary, Composite, DType, Dim, Op, Reduction, Unary, Val};

use super::views::{repeats_a_row, unbroadcast};
use super::{Site, both_ways};

/// What `x` is a reduction of, along the last axis.
fn row_reduction(x: Val<'_>, reduction: Reduction) -> Option<Val<'_>> {
    x.operands_of(Op::Reduce(reduction, vec![x.last_axis()])).map(|[source]| source)
}

fn row_mean(x: Val<'_>) -> Option<Val<'_>> {
    let [sum, count] = x.operands_of(Binary::Div)?;
    let source = row_reduction(sum, Reduction::Sum)?;
    (source.dim(source.last_axis()).known()? as f64 == count.as_number()?).then_some(source)
}

/// The value that `x` divides by its root mean square, and the epsilon under the root.
fn normalized<'b>(function: Binary, [x, factor]: [Val<'b>; 2]) -> Option<(Val<'b>, f64)> {
    let factor = unbroadcast(factor)?;
    let root = |x: Val<'b>| x.operands_of(Unary::Sqrt).map(|[radicand]| radicand);
    let radicand = match (function, factor.definition()?) {
        (Binary::Div, _) => root(factor)?,
        (_, (Op::Binary(Binary::Div), parts)) if parts[0].as_number() == Some(1.0) => {
            root(parts[1])?
        }
        (_, (Op::Binary(Binary::Pow), parts)) if parts[1].as_number() == Some(-0.5) => parts[0],
        _ => return None,
    };
    both_ways(radicand.operands_of(Binary::Add)?).into_iter().find_map(|(mean, epsilon)| {
        let epsilon = epsilon.as_number().filter(|&epsilon| epsilon > 0.0)?;
        (row_mean(mean)?.operands_of(Binary::Mul)? == [x, x]).then_some((x, epsilon))
    })
}

/// A norm without scale or bias. Later rewrites give it those.
fn norm<'b>(site: &Site<'_, 'b>, function: Binary, operands: [Val<'b>; 2]) -> Option<Val<'b>> {
    let (x, epsilon) = normalized(function, operands)?;
    let uncentred = x
        .operands_of(Binary::Sub)
        .filter(|&[x, mean]| unbroadcast(mean).and_then(row_mean) == Some(x));
    let row = |value: f64| site.b.scalar(DType::F32, value).broadcast(&[x.dim(x.last_axis())]);
    let op = Composite::LayerNorm { epsilon: epsilon.into(), centred: uncentred.is_some() };
    Some(site.b.op(op, &[uncentred.map_or(x, |[x, _]| x), row(1.0), row(0.0)]))
}

/// Makes a row that multiplies a norm its scale, and one that is added to it its bias.
fn absorb_row<'b>(
    site: &Site<'_, 'b>,
    function: Binary,
    [y, row]: [Val<'b>; 2],
) -> Option<Val<'b>> {
    let (op @ Op::Composite(Composite::LayerNorm { .. }), mut operands) =
        site.sole_definition(y)?
    else {
        return None;
    };
    let row = unbroadcast(row).filter(|_| repeats_a_row(row))?;
    let (slot, is_free) =
        if function == Binary::Mul { (1, operands[1].as_number() == Some(1.0)) } else { (2, true) };
    let width = [y.dim(y.last_axis())];
    (is_free
        && operands[2].as_number() == Some(0.0)
        && [Dim::ONE, width[0]].contains(&row.dim(row.last_axis())))
    .then(|| {
        operands[slot] = row.reshape(&[row.dim(row.last_axis())]).broadcast(&width);
        site.b.op(op, &operands)
    })
}

fn softmax<'b>([weights, sum]: [Val<'b>; 2]) -> Option<Val<'b>> {
    let [x, largest] = weights.operands_of::<1>(Unary::Exp)?[0].operands_of(Binary::Sub)?;
    let is_softmax = row_reduction(unbroadcast(sum)?, Reduction::Sum)? == weights
        && row_reduction(unbroadcast(largest)?, Reduction::Max)? == x;
    is_softmax.then(|| x.apply(Composite::Softmax))
}

pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (&Op::Binary(function), &[a, b]) = (site.op, site.inputs) else { return None };
    let mut orders = [[a, b], [b, a]].into_iter();
    match function {
        _ if a.dtype() != DType::F32 => None,
        Binary::Div => norm(site, function, [a, b]).or_else(|| softmax([a, b])),
        Binary::Mul => orders.find_map(|pair| {
            norm(site, function, pair).or_else(|| absorb_row(site, function, pair))
        }),
        Binary::Add => orders.find_map(|pair| absorb_row(site, function, pair)),
        _ => None,
    }
}

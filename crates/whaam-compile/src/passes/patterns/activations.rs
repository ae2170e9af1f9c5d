//! Finds activation functions in the forms that exporters write them in.

use std::f64::consts::FRAC_1_SQRT_2;

use whaam_ir::{Activation, Binary, Composite, DType, Op, Unary, Val};

use super::{Site, both_ways, scaled};

/// Equal up to the rounding of a constant to single precision.
fn close(found: f64, expected: f64) -> bool {
    (found - expected).abs() <= 2e-7 * expected.abs()
}

fn is_multiple(value: Val<'_>, factor: f64, of: impl Fn(Val<'_>) -> bool) -> bool {
    let (found, rest) = scaled(value);
    close(found, factor) && of(rest)
}

/// Which GELU `x * gate / 2` is, if any.
fn gelu_kind(x: Val<'_>, gate: Val<'_>) -> Option<Activation> {
    let terms = both_ways(gate.operands_of(Binary::Add)?);
    let (curve, _) = terms.into_iter().find(|(_, one)| one.as_number() == Some(1.0))?;
    let is_x = |value: Val<'_>| value.id == x.id;
    let is_product = |value: Val<'_>, of: &dyn Fn(Val<'_>) -> bool| {
        value
            .operands_of(Binary::Mul)
            .into_iter()
            .flat_map(both_ways)
            .any(|(a, b)| is_x(a) && of(b))
    };
    let is_cube = |value: Val<'_>| is_product(value, &|square| is_product(square, &is_x));
    let is_cubic = |value: Val<'_>| {
        let mut terms = value.operands_of(Binary::Add).into_iter().flat_map(both_ways);
        terms.any(|(a, b)| is_x(a) && is_multiple(b, Activation::GELU_CUBIC, is_cube))
    };
    match curve.definition()? {
        (Op::Unary(Unary::Erf), inner) => {
            is_multiple(inner[0], FRAC_1_SQRT_2, is_x).then_some(Activation::Gelu)
        }
        (Op::Unary(Unary::Tanh), inner) => {
            is_multiple(inner[0], Activation::GELU_SCALE, is_cubic).then_some(Activation::GeluTanh)
        }
        _ => None,
    }
}

pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (Op::Binary(Binary::Mul), &[a, b]) = (site.op, site.inputs) else { return None };
    // In double precision the file's rounded constants are part of the answer.
    if a.dtype() != DType::F32 {
        return None;
    }
    both_ways([a, b]).into_iter().find_map(|(a, b)| {
        if b.operands_of(Activation::Sigmoid) == Some([a]) {
            return Some(a.apply(Activation::Silu));
        }
        // The half may multiply x, the gate or their product.
        let (x, gate) = match (b.as_number(), scaled(a)) {
            (Some(0.5), _) => a.operands_of::<2>(Binary::Mul)?.into(),
            (_, (0.5, unscaled)) => (unscaled, b),
            _ => return None,
        };
        both_ways([x, gate]).into_iter().find_map(|(x, gate)| Some(x.apply(gelu_kind(x, gate)?)))
    })
}

/// Pooling commutes with a function that never decreases, and leaves it fewer elements.
pub(super) fn pool_first<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Composite(Composite::MaxPool(window)) = site.op else { return None };
    // A window that lies wholly in the padding would give the function's value at minus infinity.
    let reaches_input = window.iter().all(|axis| {
        let inside = |pad: whaam_ir::Dim| pad.size().is_some_and(|pad| pad < axis.size);
        axis.dilation == 1 && inside(axis.pads.before) && inside(axis.pads.after)
    });
    let (function, operands) = site.sole_definition(site.inputs[0])?;
    let rises = matches!(
        function,
        Op::Composite(Composite::Activation(Activation::Relu | Activation::Clamp(..)))
    );
    (rises && reaches_input && !site.reads_extra_outputs)
        .then(|| operands[0].apply(site.op.clone()).apply(function))
}

/// Exporters follow attention's softmax with a guard against NaN. Apart, both results would be saved.
pub(super) fn guard_softmax<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (Op::Select, &[is_number, y, otherwise]) = (site.op, site.inputs) else { return None };
    let [x] = y.operands_of(Composite::Softmax)?;
    let is_guard =
        is_number.operands_of(Binary::Equal) == Some([y, y]) && otherwise.as_number() == Some(0.0);
    is_guard.then(|| x.apply(Composite::GuardedSoftmax))
}

//! Small matchers that several patterns share. Each looks through the nodes that define a value,
//! and adds nothing to the graph.

use whaam_ir::{Binary, Dim, Op, Val, element_count};

/// Whether `value` is the float constant `number`, in every element.
pub(super) fn is_number(value: Val<'_>, number: f64) -> bool {
    value.as_number() == Some(number)
}

/// Whether `value` is the int64 constant `integer`, in every element.
pub(super) fn is_integer(value: Val<'_>, integer: i64) -> bool {
    match value.definition() {
        Some((Op::Broadcast(_) | Op::Reshape(_), operands)) => is_integer(operands[0], integer),
        Some((Op::Const(tensor), _)) => tensor.as_slice::<i64>().is_ok_and(|all| all == [integer]),
        Some((Op::Dims { values, .. }, _)) => values == [Dim::from(integer)],
        _ => false,
    }
}

/// The operands of a commutative op, as given and then swapped.
pub(super) fn both_orders<'b>([left, right]: [Val<'b>; 2]) -> [[Val<'b>; 2]; 2] {
    [[left, right], [right, left]]
}

/// The operands of `value` in both orders if it is a result of `function`, and otherwise nothing.
pub(super) fn commuted_operands(value: Val<'_>, function: Binary) -> Vec<[Val<'_>; 2]> {
    match value.operands_of(function) {
        Some(operands) => both_orders(operands).to_vec(),
        None => Vec::new(),
    }
}

/// What `value` is a broadcast of.
pub(super) fn broadcast_source(value: Val<'_>) -> Option<Val<'_>> {
    match value.definition()? {
        (Op::Broadcast(_), operands) => Some(operands[0]),
        _ => None,
    }
}

/// Whether `value` is one row, repeated, as a bias is.
pub(super) fn repeats_a_row(value: Val<'_>) -> bool {
    let Some(source) = broadcast_source(value) else { return false };
    element_count(&source.shape()[..source.last_axis()]) == Dim::ONE
}

/// A value, written as a number times another value.
pub(super) struct Scaled<'b> {
    pub factor: f64,
    pub value: Val<'b>,
}

/// Takes one multiplication or division by a number off `scaled`. If there is none, the factor is 1.
pub(super) fn split_factor(scaled: Val<'_>) -> Scaled<'_> {
    for [value, factor] in commuted_operands(scaled, Binary::Mul) {
        if let Some(factor) = factor.as_number() {
            return Scaled { factor, value };
        }
    }
    if let Some([value, divisor]) = scaled.operands_of(Binary::Div)
        && let Some(divisor) = divisor.as_number()
    {
        return Scaled { factor: 1.0 / divisor, value };
    }
    Scaled { factor: 1.0, value: scaled }
}

//! Reads a comparison of an integer of the key with one of the query as boundaries on a coordinate.
//!
//! In a row that packs several texts, a query sees only the keys with its own text's id. Models may also
//! compare position ids, which start again with each text.

use whaam_ir::mask::{KEY_AXIS, QUERY_AXIS};
use whaam_ir::{Binary, DType, Op, Unary, Val};

use super::axes::Axes;
use super::zoned::{self, Zoned};

/// The truth values `comparison`, whose axes are `axes`, in zoned form.
pub(super) fn as_zoned<'b>(comparison: Val<'b>, axes: &Axes) -> Option<Zoned<'b>> {
    let (Op::Binary(function), operands) = comparison.definition()? else { return None };
    let dtype = operands[0].dtype();
    if !dtype.is_integer() || dtype == DType::U64 {
        return None;
    }
    let is_key_left = without_axis(operands[0], axes, QUERY_AXIS).is_some();
    let key = without_axis(operands[usize::from(!is_key_left)], axes, QUERY_AXIS)?;
    let query = without_axis(operands[usize::from(is_key_left)], axes, KEY_AXIS)?;

    let key_at_least = Zoned::coordinates_from(query, key);
    // This reverses the order of all integers, and cannot overflow.
    let key_at_most = Zoned::coordinates_from(-1.0 - query, -1.0 - key);
    let [left_at_least, left_at_most] =
        if is_key_left { [key_at_least, key_at_most] } else { [key_at_most, key_at_least] };
    match function {
        Binary::Equal => zoned::elementwise(Binary::And.into(), &[left_at_least, left_at_most]),
        Binary::Less => zoned::elementwise(Unary::Not.into(), &[left_at_least]),
        Binary::LessEqual => Some(left_at_most),
        _ => None,
    }
}

/// `value` as an int64 with the axes of the scores, if it only repeats along `scores_axis`.
fn without_axis<'b>(value: Val<'b>, axes: &Axes, scores_axis: usize) -> Option<Val<'b>> {
    if !axes.contains(scores_axis) {
        return Some(axes.arrange(value).cast(DType::I64));
    }
    let (source, source_axes) = axes.behind_view(value)?;
    without_axis(source, &source_axes, scores_axis)
}

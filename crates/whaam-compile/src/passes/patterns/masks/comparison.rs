//! Reads a comparison of positions, such as `key - query <= 0`, as a boundary.

use whaam_ir::mask::KEY_AXIS;
use whaam_ir::{Binary, DType, Dim, Op, Unary, Val};

use super::axes::Axes;
use super::zoned::{self, FAR, Zoned};
use crate::passes::patterns::matching::is_integer;

/// The longest chain of ops that is followed back from a comparison. Sums branch, so it is short.
const MAX_DEPTH: usize = 14;

/// The integers `slope * key + offset`, where `key` is the key's position.
#[derive(Clone, Copy)]
struct Line<'b> {
    slope: i64,
    /// An int64 with the axes of the scores, which is the same for all keys.
    offset: Val<'b>,
    /// The number of positions, unless there is no slope.
    key_count: Option<Dim>,
}

impl Line<'_> {
    fn negated(self) -> Self {
        Self { slope: -self.slope, offset: -self.offset, ..self }
    }

    fn plus(self, other: Self) -> Option<Self> {
        // With two lengths, one could turn out to be 1 and be broadcast.
        if let Some(count) = self.key_count
            && other.key_count.is_some_and(|other_count| other_count != count)
        {
            return None;
        }
        Some(Self {
            slope: self.slope + other.slope,
            offset: self.offset + other.offset,
            key_count: self.key_count.or(other.key_count),
        })
    }
}

/// The truth values `comparison`, whose axes are `axes`, in zoned form.
pub(super) fn as_zoned<'b>(comparison: Val<'b>, axes: &Axes) -> Option<Zoned<'b>> {
    let (Op::Binary(function), operands) = comparison.definition()? else { return None };
    let is_strict = match function {
        Binary::Less => true,
        Binary::LessEqual => false,
        _ => return None,
    };
    let line = |value| as_line(value, axes, MAX_DEPTH);

    // A window on both sides is `|x| < y`, or its opposite `y < |x|`.
    if let Some([inner]) = operands[0].operands_of(Unary::Abs) {
        let x = line(inner)?;
        let y = line(operands[1])?;
        let sides = [is_less(x, y, is_strict)?, is_less(x.negated(), y, is_strict)?];
        return zoned::elementwise(Binary::And.into(), &sides);
    }
    if let Some([inner]) = operands[1].operands_of(Unary::Abs) {
        let x = line(inner)?;
        let y = line(operands[0])?;
        let sides = [is_less(y, x, is_strict)?, is_less(y, x.negated(), is_strict)?];
        return zoned::elementwise(Binary::Or.into(), &sides);
    }
    is_less(line(operands[0])?, line(operands[1])?, is_strict)
}

/// Whether `left < right`, or unless it `is_strict`, whether `left <= right`.
fn is_less<'b>(left: Line<'b>, right: Line<'b>, is_strict: bool) -> Option<Zoned<'b>> {
    // A window without a limit may be written as the largest integer, which would overflow below.
    let clamped = |line: Line<'b>| Line { offset: line.offset.max(-FAR).min(FAR), ..line };
    let margin = clamped(right).plus(clamped(left).negated())?;
    let key_count = margin.key_count?;

    // The comparison is now `slope * key + slack >= 0`.
    let slack = if is_strict { margin.offset - 1.0 } else { margin.offset };
    match margin.slope {
        1 => Some(Zoned::keys_from(-slack, key_count)),
        -1 => zoned::elementwise(Unary::Not.into(), &[Zoned::keys_from(slack + 1.0, key_count)]),
        _ => None,
    }
}

/// `value`, whose axes are `axes`, as a line.
fn as_line<'b>(value: Val<'b>, axes: &Axes, depth: usize) -> Option<Line<'b>> {
    let depth = depth.checked_sub(1)?;
    if !matches!(value.dtype(), DType::I32 | DType::I64) {
        return None;
    }
    if let Some((source, source_axes)) = axes.behind_view(value) {
        return as_line(source, &source_axes, depth);
    }
    if !axes.contains(KEY_AXIS) {
        let offset = axes.arrange(value).cast(DType::I64);
        return Some(Line { slope: 0, offset, key_count: None });
    }

    let counting_from = |first: i64, key_count: Dim| Line {
        slope: 1,
        offset: value.builder.dim_value(first.into()).reshape(&[Dim::ONE; 4]),
        key_count: Some(key_count),
    };
    let line = |operand| as_line(operand, &axes.for_shape_of(operand), depth);
    let (op, operands) = value.definition()?;
    match (op, &operands[..]) {
        (Op::Iota(len), _) => Some(counting_from(0, len)),
        // Where the length is fixed, exporters store the positions.
        (Op::Const(tensor), _) if axes.arrange(value).dim(KEY_AXIS) == tensor.count().into() => {
            let positions = tensor.as_slice::<i64>().ok()?;
            let first = *positions.first()?;
            let counts_up =
                positions.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
            counts_up.then(|| counting_from(first, positions.len().into()))
        }
        (Op::Cast(_), &[x]) => line(x),
        (Op::Unary(Unary::Neg), &[x]) => Some(line(x)?.negated()),
        (Op::Binary(Binary::Add), &[x, y]) => line(x)?.plus(line(y)?),
        (Op::Binary(Binary::Sub), &[x, y]) => line(x)?.plus(line(y)?.negated()),
        (Op::Binary(Binary::Mul), &[x, y]) if is_integer(y, 1) => line(x),
        (Op::Slice(span), &[x])
            if span.step == 1 && axes.scores_axis(span.axis) == Some(KEY_AXIS) =>
        {
            let whole = line(x)?;
            if whole.key_count != Some(x.dim(span.axis)) {
                return None;
            }
            let offset = whole.offset + value.builder.dim_value(span.start * whole.slope);
            Some(Line { offset, key_count: Some(span.len), ..whole })
        }
        _ => None,
    }
}

//! Arithmetic that needs no doing.

use whaam_ir::{Binary, Combine, Op, Unary, Val};

use super::Site;
use super::views::unbroadcast;

/// Constants up to this many elements are folded; the reference interpreter is slow on more.
const FOLDED_ELEMENTS: usize = 4096;

/// Only ops that cannot grow their inputs are folded.
pub(super) fn fold_constants<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    if !site.op.is_elementwise() && !matches!(site.op, Op::Reshape(_) | Op::Permute(_)) {
        return None;
    }
    let constant = |x: &Val<'b>| match x.definition()?.0 {
        Op::Const(tensor) if tensor.count() <= FOLDED_ELEMENTS => Some(tensor),
        _ => None,
    };
    let inputs: Vec<_> = site.inputs.iter().map(constant).collect::<Option<_>>()?;
    Some(site.b.constant(whaam_reference::evaluate(site.op, &[], &inputs).ok()?.pop()?))
}

pub(super) fn simplify<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let is = |x: Val<'b>, number: f64| x.as_number() == Some(number);
    match (site.op, site.inputs) {
        (Op::Binary(Binary::Mul | Binary::Div), &[x, y]) if is(y, 1.0) => Some(x),
        (Op::Binary(Binary::Mul), &[x, y]) if is(x, 1.0) => Some(y),
        (Op::Binary(Binary::Pow), &[x, y]) => match y.as_number()? {
            1.0 => Some(x),
            2.0 => Some(x * x),
            3.0 => Some(x * x * x),
            0.5 => Some(x.apply(Unary::Sqrt)),
            _ => None,
        },
        (Op::Select, &[condition, x, y]) => {
            if let (Op::Const(holds), _) =
                unbroadcast(condition).unwrap_or(condition).definition()?
                && holds.count() == 1
            {
                return Some(if holds.bytes()[0] != 0 { x } else { y });
            }
            let [opposite] = condition.operands_of(Unary::Not)?;
            Some(site.b.op(Op::Select, &[opposite, y, x]))
        }
        (Op::UpdateSlice(span, Combine::Add), &[x, update]) if is(x, 0.0) => {
            Some(x.update_slice(*span, Combine::Replace, update))
        }
        _ => None,
    }
}

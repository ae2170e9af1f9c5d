//! Patterns that remove arithmetic which need not be done in each run: ops on constants, and ops
//! with a neutral operand.

use whaam_ir::{Binary, Combine, DType, Op, Unary, Val};

use super::Site;
use super::matching::{broadcast_source, is_integer, is_number};

/// Constants up to this many elements are folded; the reference interpreter is slow on more.
const MOST_FOLDED_ELEMENTS: usize = 4096;

/// The pattern `fold-constants`, which evaluates an op whose inputs are small constants.
pub(super) fn fold_constants<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    // Any other op, such as a broadcast, could give a constant far larger than its inputs.
    let keeps_size = site.op.is_elementwise() || matches!(site.op, Op::Reshape(_) | Op::Permute(_));
    if !keeps_size {
        return None;
    }

    let mut constants = Vec::new();
    for input in site.inputs {
        match input.definition()? {
            (Op::Const(tensor), _) if tensor.count() <= MOST_FOLDED_ELEMENTS => {
                constants.push(tensor);
            }
            _ => return None,
        }
    }
    // If the op fails, it stays, and reports that when it runs.
    let mut results = whaam_reference::evaluate(site.op, &[], &constants).ok()?;
    Some(site.builder.constant(results.pop()?))
}

/// The pattern `simplify-arithmetic`.
pub(super) fn simplify<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    match (site.op, site.inputs) {
        (Op::Binary(Binary::Mul | Binary::Div), &[x, y]) if is_number(y, 1.0) => Some(x),
        (Op::Binary(Binary::Mul), &[x, y]) if is_number(x, 1.0) => Some(y),
        (Op::Binary(Binary::Pow), &[x, exponent]) => match exponent.as_number()? {
            1.0 => Some(x),
            2.0 => Some(x * x),
            3.0 => Some(x * x * x),
            0.5 => Some(x.apply(Unary::Sqrt)),
            _ => None,
        },
        (Op::Select, &[condition, if_true, if_false]) => {
            if let Some(holds) = as_truth_value(condition) {
                return Some(if holds { if_true } else { if_false });
            }
            let [opposite] = condition.operands_of(Unary::Not)?;
            Some(site.builder.op(Op::Select, &[opposite, if_false, if_true]))
        }
        // Transformers makes a mask that hides nothing as `positions >= 0`.
        (Op::Binary(Binary::LessEqual), &[low, x]) if is_integer(low, 0) && holds_positions(x) => {
            Some(site.builder.filled(DType::Bool, &x.shape(), 1.0))
        }
        // Adding to zeros is a plain copy.
        (Op::UpdateSlice(span, Combine::Add), &[base, update]) if is_number(base, 0.0) => {
            Some(base.update_slice(*span, Combine::Replace, update))
        }
        _ => None,
    }
}

/// Whether `value` is a view of `0, 1, ...`.
fn holds_positions(value: Val<'_>) -> bool {
    match value.definition() {
        Some((Op::Iota(_), _)) => true,
        Some((op, operands)) if op.is_view() => holds_positions(operands[0]),
        _ => false,
    }
}

/// The value of `condition`, if it is one constant, repeated.
fn as_truth_value(condition: Val<'_>) -> Option<bool> {
    match broadcast_source(condition).unwrap_or(condition).definition()? {
        (Op::Const(tensor), _) if tensor.count() == 1 => Some(tensor.bytes()[0] != 0),
        _ => None,
    }
}

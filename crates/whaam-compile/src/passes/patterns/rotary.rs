//! The pattern `recognize-rotary`, for `x * cos + Concat(-second_half, first_half) * sin`.
//!
//! As written, that copies each half of the queries or keys, and its gradient copies them twice.

use whaam_ir::{Binary, Composite, DType, Op, Rotary, Span, Unary, Val};

use super::Site;
use super::matching::{both_orders, broadcast_source, commuted_operands};

pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Binary(Binary::Add) = site.op else { return None };
    let &[left, right] = site.inputs else { return None };
    // In half precision the model rounds after each step, and the composite would not.
    if left.dtype() != DType::F32 || !Rotary::takes(&left.ty()) {
        return None;
    }
    for [plain_term, turned_term] in both_orders([left, right]) {
        for [turned, sin] in commuted_operands(unbroadcast(turned_term), Binary::Mul) {
            let Some(x) = before_quarter_turn(unbroadcast(turned)) else { continue };
            for [plain, cos] in commuted_operands(unbroadcast(plain_term), Binary::Mul) {
                if unbroadcast(plain) == unbroadcast(x) && x.last_dim() == left.last_dim() {
                    let operands = [x, cos, sin].map(|operand| operand.broadcast(&left.shape()));
                    let rotary = Composite::Rotary(Rotary { transposed: false });
                    return Some(site.builder.op(rotary, &operands));
                }
            }
        }
    }
    None
}

/// Tables whose sizes have other symbols than those of the features leave broadcasts on both.
fn unbroadcast(value: Val<'_>) -> Val<'_> {
    broadcast_source(value).unwrap_or(value)
}

/// The value whose halves `[a, b]` are `[-b, a]` in `turned`.
fn before_quarter_turn(turned: Val<'_>) -> Option<Val<'_>> {
    let axis = turned.rank().checked_sub(1)?;
    let [negated, first_half] = turned.operands_of(Op::Concat(axis))?;
    let [second_half] = negated.operands_of(Unary::Neg)?;
    let half = first_half.last_dim();
    let [x] = first_half.operands_of(Op::Slice(Span::new(axis, 0, half)))?;
    let [same] = second_half.operands_of(Op::Slice(Span::new(axis, half, half)))?;
    (x == same && x.last_dim() == half * 2).then_some(x)
}

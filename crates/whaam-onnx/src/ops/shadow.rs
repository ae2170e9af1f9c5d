//! The float shadows of quantised tensors, which let quantised models train.
//!
//! Integers carry no gradient. So each quantised activation has a *shadow*: an f32 tensor with the
//! same values. Ops compute on the shadows, gradients pass straight through the rounding, and the
//! integers are made only if something else reads them. In `DequantizeLinear(QuantizeLinear(x))`,
//! for example, the second op reads the shadow that the first one left, and no byte is ever stored.

use whaam_ir::{Combine, DType, Op, Unary, Val};

use super::activations::clamp;
use crate::import::node::Node;

/// How many views, gathers and joins a shadow is followed through.
const MAX_SEARCH_DEPTH: usize = 32;

impl<'b> Node<'_, 'b> {
    /// The shadow of `x`, if it has one or was only moved from tensors that have one.
    pub(super) fn shadow(&self, x: Val<'b>) -> Option<Val<'b>> {
        self.search_shadow(x, MAX_SEARCH_DEPTH)
    }

    fn search_shadow(&self, x: Val<'b>, depth: usize) -> Option<Val<'b>> {
        if let Some(searched) = self.scope.facts.borrow().shadows.get(&x.id) {
            return searched.map(|id| self.b.val(id));
        }
        if depth == 0 {
            return None;
        }
        let (op, mut operands) = x.definition()?;
        // The leading operands whose elements the op only moves.
        let moved_count = match op {
            Op::Concat(_) | Op::UpdateSlice(_, Combine::Replace) => operands.len(),
            Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Gather(_) => 1,
            _ => 0,
        };
        let mut operand_shadows = Vec::new();
        for &operand in &operands[..moved_count] {
            operand_shadows.push(self.search_shadow(operand, depth - 1));
        }

        // The same op on the operands' shadows gives the shadow of its result.
        let mut shadow = None;
        if operand_shadows.iter().any(Option::is_some) {
            for (operand, operand_shadow) in operands.iter_mut().zip(operand_shadows) {
                *operand = operand_shadow.unwrap_or_else(|| operand.cast(DType::F32));
            }
            shadow = Some(self.b.op(op, &operands));
        }
        // A miss is remembered too, so that no value is searched twice.
        self.scope.facts.borrow_mut().shadows.insert(x.id, shadow.map(|shadow| shadow.id));
        shadow
    }

    /// Notes that `shadow` has the values of `x`, and returns `x`.
    pub(super) fn with_shadow(&self, x: Val<'b>, shadow: Val<'b>) -> Val<'b> {
        self.scope.facts.borrow_mut().shadows.insert(x.id, Some(shadow.id));
        x
    }

    /// The values of the quantised tensor `x` as f32.
    pub(super) fn as_floats(&self, x: Val<'b>) -> Val<'b> {
        self.shadow(x).unwrap_or_else(|| x.cast(DType::F32))
    }

    /// The inverse of [`as_floats`](Self::as_floats), for whole numbers in the range of `dtype`.
    pub(super) fn as_integers(&self, floats: Val<'b>, dtype: DType) -> Val<'b> {
        self.with_shadow(floats.cast(dtype), floats)
    }

    /// `x - zero_point`, computed in `dtype`. For f32 it reads the shadows.
    pub(super) fn minus_zero_point(
        &self,
        x: Val<'b>,
        zero_point: Option<Val<'b>>,
        dtype: DType,
    ) -> Val<'b> {
        let convert = |value: Val<'b>| {
            if dtype == DType::F32 { self.as_floats(value) } else { value.cast(dtype) }
        };
        match zero_point {
            Some(zero_point) if self.scope.constant_number(zero_point) != Some(0.0) => {
                convert(x) - convert(zero_point)
            }
            _ => convert(x),
        }
    }

    /// `round(scaled) + zero_point`, saturated to the integers of `dtype`. The gradient passes
    /// unless it saturates.
    pub(super) fn quantize(
        &self,
        scaled: Val<'b>,
        zero_point: Option<Val<'b>>,
        dtype: DType,
    ) -> Val<'b> {
        let zero_point = zero_point.map(|zero_point| self.as_floats(zero_point));
        self.as_integers(rounded_codes(scaled, zero_point, dtype), dtype)
    }
}

/// The shadow of what [`Node::quantize`] gives, for a zero point in f32.
pub(super) fn rounded_codes<'b>(
    scaled: Val<'b>,
    zero_point: Option<Val<'b>>,
    dtype: DType,
) -> Val<'b> {
    let mut rounded = scaled.widened().apply(Unary::RoundThrough).cast(DType::F32);
    if let Some(zero_point) = zero_point {
        rounded = rounded + zero_point;
    }
    // The quarter keeps the bounds themselves inside the clamp, where there is a gradient. The
    // second rounding takes it off again.
    let (low, high) = dtype.integer_range();
    clamp(rounded, low as f64 - 0.25, high as f64 + 0.25).apply(Unary::RoundThrough)
}

//! Rotary position embedding in core ops, in the form that Transformers gives it.
//!
//! Feature `i` of a head's first half and feature `i` of its second are a point in the plane, which is
//! turned by an angle that depends on the position.

use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::{Composite, Result, TensorType, Val, ensure};

/// `x * cos + quarter_turn(x) * sin` over `[batch, heads, positions, width]`, where the quarter turn of
/// the halves `[a, b]` is `[-b, a]`. The tables have the shape of `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rotary {
    /// Whether this is the transpose of that linear map of `x`, which is its gradient.
    pub transposed: bool,
}

impl Rotary {
    /// Whether a value of this type has heads of a known, even width.
    pub fn takes(x: &TensorType) -> bool {
        x.rank() == 4 && x.shape[3].size().is_some_and(|width| width.is_multiple_of(2))
    }

    /// The gradients of `x`, `cos` and `sin`.
    pub fn gradients<'b>(self, [x, cos, sin]: [Val<'b>; 3], dy: Val<'b>) -> [Val<'b>; 3] {
        let dx =
            x.builder.op(Composite::Rotary(Self { transposed: !self.transposed }), &[dy, cos, sin]);
        let dsin = if self.transposed { x * quarter_turn(dy) } else { dy * quarter_turn(x) };
        [dx, dy * x, dsin]
    }

    pub(super) fn value<'b>(self, [x, cos, sin]: [Val<'b>; 3]) -> Val<'b> {
        if self.transposed {
            x * cos - quarter_turn(x * sin)
        } else {
            x * cos + quarter_turn(x) * sin
        }
    }

    pub(super) fn signature(x: &TensorType) -> Result<Signature> {
        ensure!(Self::takes(x), Model, "expected heads of an even width, found {x}");
        Ok(Signature::new(&[x, x, x], &[x]))
    }
}

fn quarter_turn(x: Val<'_>) -> Val<'_> {
    let half = x.dim(3).floor_div(2.into());
    x.builder.concat(&[-x.narrow(3, half, half), x.narrow(3, 0, half)], 3)
}

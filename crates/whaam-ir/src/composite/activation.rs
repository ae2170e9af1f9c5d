//! Activation functions and their derivatives, as formulas of core ops.
//!
//! These formulas are the definitions. The back ends' vector routines are tested against them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use serde::{Deserialize, Serialize};

use crate::{Real, Unary, Val};

/// An elementwise function that is worth one vector routine in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `min(max(x, low), high)`, with no gradient at the bounds themselves.
    Clamp(Real, Real),
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x` times the normal distribution function of `x`.
    Gelu,
    /// GELU's approximation through tanh.
    GeluTanh,
}

impl Activation {
    /// `sqrt(2 / pi)`, which scales the argument of tanh in [`Self::GeluTanh`].
    pub const GELU_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    /// The weight of the cubic term in [`Self::GeluTanh`].
    pub const GELU_CUBIC: f64 = 0.044_715;

    /// Whether the gradient is computed from the output, so that the input can be overwritten.
    pub fn saves_output(self) -> bool {
        matches!(self, Self::Relu | Self::Clamp(..) | Self::Sigmoid)
    }

    /// The function of `x`.
    pub(super) fn value(self, x: Val<'_>) -> Val<'_> {
        match self {
            Self::Relu => x.max(0.0),
            Self::Clamp(low, high) => x.max(low.0).min(high.0),
            Self::Sigmoid => 1.0 / ((-x).exp() + 1.0),
            Self::Silu => x * Self::Sigmoid.value(x),
            Self::Gelu => x * normal_cdf(x),
            Self::GeluTanh => x * (gelu_tanh_term(x) + 1.0) * 0.5,
        }
    }

    /// The gradient of the input, from that of the output. `saved` is the output if this
    /// [saves it](Self::saves_output), and else the input.
    pub(super) fn gradient<'b>(self, saved: Val<'b>, dy: Val<'b>) -> Val<'b> {
        match self {
            Self::Relu => saved.greater(0.0).select(dy, 0.0),
            Self::Clamp(low, high) => (saved.greater(low.0) & saved.less(high.0)).select(dy, 0.0),
            Self::Sigmoid => dy * saved * (1.0 - saved),
            Self::Silu => {
                let x = saved;
                let sigmoid = Self::Sigmoid.value(x);
                dy * sigmoid * (x * (1.0 - sigmoid) + 1.0)
            }
            Self::Gelu => {
                let x = saved;
                let density = (x * x * -0.5).exp() * (Self::GELU_SCALE / 2.0);
                dy * (normal_cdf(x) + x * density)
            }
            Self::GeluTanh => {
                let x = saved;
                let tanh = gelu_tanh_term(x);
                let slope = (x * x * (3.0 * Self::GELU_CUBIC) + 1.0) * Self::GELU_SCALE;
                dy * (tanh + 1.0 + x * (1.0 - tanh * tanh) * slope) * 0.5
            }
        }
    }
}

/// The probability that a standard normal variable is below `x`.
fn normal_cdf(x: Val<'_>) -> Val<'_> {
    ((x * FRAC_1_SQRT_2).apply(Unary::Erf) + 1.0) * 0.5
}

/// What stands in for `erf(x / sqrt(2))` in [`Activation::GeluTanh`].
fn gelu_tanh_term(x: Val<'_>) -> Val<'_> {
    ((x + x * x * x * Activation::GELU_CUBIC) * Activation::GELU_SCALE).apply(Unary::Tanh)
}

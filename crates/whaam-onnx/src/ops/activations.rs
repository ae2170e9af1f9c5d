//! Activation functions, such as Relu, Gelu and Clip.
//!
//! The common ones are composites, which have fused kernels. The others are short formulas. The
//! recurrent layers and some fused ops name an activation in an attribute: see [`NamedActivation`].

use whaam_ir::{Activation, Result, Unary, Val, bail};

use super::elementwise::{in_floats, unary};
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Relu" 1 Exact => relu(n.input(0)?);
    "Sigmoid" 1 Exact => unary(n, Activation::Sigmoid)?;
    "Clip" 1 Exact => clip(n)?;
    "Elu" 1 Exact Wide => elu(n.input(0)?, n.float("alpha", 1.0)?);
    "Celu" 12 Exact Wide => celu(n.input(0)?, n.float("alpha", 1.0)?);
    "Selu" 1 Exact Wide => selu(n)?;
    "Gelu" 20 Exact => gelu(n)?;
    "GeGLU" 29 Exact Wide => gelu(n)? * n.input(1)?;
    "Swish" 24 Exact Wide => swish(n.input(0)?, n.float("alpha", 1.0)?);
    "SwiGLU" 28 Exact Wide => swish(n.input(0)?, n.float("alpha", 1.0)?) * n.input(1)?;
    "HardSigmoid" 1 Exact Wide =>
        hard_sigmoid(n.input(0)?, n.float("alpha", 0.2)?, n.float("beta", 0.5)?);
    "HardSwish" 14 Exact Wide => hard_swish(n.input(0)?);
    "LeakyRelu" 1 Exact Wide => leaky_relu(n.input(0)?, n.float("alpha", 0.01)?);
    "PRelu" 1 Exact => prelu(n)?;
    "Mish" 18 Exact Wide => mish(n.input(0)?);
    "Softplus" 1 Exact Wide => n.input(0)?.softplus();
    "Softsign" 1 Exact Wide => softsign(n.input(0)?);
    "ThresholdedRelu" 10 Exact => thresholded_relu(n.input(0)?, n.float("alpha", 1.0)?);
    "Shrink" 9 Exact Wide => shrink(n)?;
}

fn relu(x: Val<'_>) -> Val<'_> {
    if x.dtype().is_float() { x.apply(Activation::Relu) } else { x.max(0.0) }
}

/// `x` where it is positive, and `otherwise` elsewhere.
fn positive_or<'b>(x: Val<'b>, otherwise: Val<'b>) -> Val<'b> {
    x.greater(0.0).select(x, otherwise)
}

pub(super) fn leaky_relu(x: Val<'_>, slope: f64) -> Val<'_> {
    positive_or(x, x * slope)
}

fn prelu<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let mut slope = n.input(1)?;
    // Before opset 7 a vector has one slope for each channel. Since then it broadcasts as usual.
    if n.opset < 7 && slope.rank() == 1 && x.rank() > 1 {
        slope = slope.along(1, x.rank());
    }
    Ok(positive_or(x, x * slope))
}

fn elu(x: Val<'_>, alpha: f64) -> Val<'_> {
    // The side that is not taken must stay finite, or its gradient would be NaN.
    let negative_part = x.greater(0.0).select(x.zeros_like(), x);
    positive_or(x, negative_part.apply(Unary::Expm1) * alpha)
}

fn celu(x: Val<'_>, alpha: f64) -> Val<'_> {
    elu(x / alpha, 1.0) * alpha
}

fn selu<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // Opset 6 gave the defaults more digits.
    let x = n.input(0)?;
    let alpha = n.float("alpha", if n.opset >= 6 { 1.673_263_2 } else { 1.6732 })?;
    let gamma = n.float("gamma", if n.opset >= 6 { 1.050_701 } else { 1.0507 })?;
    Ok(elu(x, alpha) * gamma)
}

fn gelu<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let function =
        n.choose("approximate", &[("none", Activation::Gelu), ("tanh", Activation::GeluTanh)])?;
    Ok(n.input(0)?.apply(function))
}

/// `x * sigmoid(alpha * x)`, which is SiLU if `alpha` is 1.
pub(super) fn swish(x: Val<'_>, alpha: f64) -> Val<'_> {
    if alpha == 1.0 {
        x.apply(Activation::Silu)
    } else {
        x * (x * alpha).apply(Activation::Sigmoid)
    }
}

/// Limits the floats in `x` to the range from `low` to `high`.
pub(super) fn clamp(x: Val<'_>, low: f64, high: f64) -> Val<'_> {
    x.apply(Activation::Clamp(low.into(), high.into()))
}

fn hard_sigmoid(x: Val<'_>, alpha: f64, beta: f64) -> Val<'_> {
    clamp(x * alpha + beta, 0.0, 1.0)
}

fn hard_swish(x: Val<'_>) -> Val<'_> {
    x * hard_sigmoid(x, 1.0 / 6.0, 0.5)
}

fn mish(x: Val<'_>) -> Val<'_> {
    x * x.softplus().apply(Unary::Tanh)
}

fn softsign(x: Val<'_>) -> Val<'_> {
    x / (x.abs() + 1.0)
}

fn thresholded_relu(x: Val<'_>, threshold: f64) -> Val<'_> {
    x.greater(threshold).select(x, 0.0)
}

/// Zero between `-lambd` and `lambd`. Outside, `x` moves towards zero by `bias`.
fn shrink<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let bias = n.float("bias", 0.0)?;
    let limit = n.float("lambd", 0.5)?;
    Ok(in_floats(n.input(0)?, |x| {
        x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0.0))
    }))
}

fn clip<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let low = clip_bound(n, 1, "min")?;
    let high = clip_bound(n, 2, "max")?;

    // With constant bounds, as in Relu6, it is one activation that a kernel can fuse.
    let constant_low = low.map_or(Some(f64::NEG_INFINITY), |low| n.scope.constant_number(low));
    let constant_high = high.map_or(Some(f64::INFINITY), |high| n.scope.constant_number(high));
    if let Some(low) = constant_low
        && let Some(high) = constant_high
        && x.dtype().is_float()
    {
        return Ok(clamp(x, low, high));
    }

    if let Some(low) = low {
        x = x.max(low);
    }
    if let Some(high) = high {
        x = x.min(high);
    }
    Ok(x)
}

/// A bound of Clip, which is an input since opset 11 and an attribute before.
fn clip_bound<'b>(
    n: &Node<'_, 'b>,
    position: usize,
    attribute: &'static str,
) -> Result<Option<Val<'b>>> {
    if n.opset >= 11 {
        return Ok(n.optional(position));
    }
    let dtype = n.input(0)?.dtype();
    Ok(n.optional_float(attribute)?.map(|bound| n.b.scalar(dtype, bound.into())))
}

/// A formula of `x`, `alpha` and `beta`.
type Formula = for<'b> fn(Val<'b>, f64, f64) -> Val<'b>;

/// An activation that an attribute names, as in a recurrent layer or a fused op.
#[derive(Clone, Copy)]
pub(super) struct NamedActivation {
    formula: Formula,
    alpha: f64,
    beta: f64,
}

impl NamedActivation {
    /// Looks `name` up. A node lists the parameters of all its activations together, so this takes
    /// the next of `alphas` only if the function has an alpha, and likewise of `betas`.
    pub fn new(
        name: &str,
        alphas: &mut dyn Iterator<Item = f32>,
        betas: &mut dyn Iterator<Item = f32>,
    ) -> Result<Self> {
        // Each function has a default for each parameter that it takes.
        let (formula, defaults): (Formula, &[f32]) = match name.to_ascii_lowercase().as_str() {
            "relu" => (|x, _, _| relu(x), &[]),
            "tanh" => (|x, _, _| x.apply(Unary::Tanh), &[]),
            "sigmoid" => (|x, _, _| x.apply(Activation::Sigmoid), &[]),
            "softsign" => (|x, _, _| softsign(x), &[]),
            "softplus" => (|x, _, _| x.softplus(), &[]),
            "leakyrelu" => (|x, alpha, _| leaky_relu(x, alpha), &[0.01]),
            "thresholdedrelu" => (|x, alpha, _| thresholded_relu(x, alpha), &[1.0]),
            "elu" => (|x, alpha, _| elu(x, alpha), &[1.0]),
            "affine" => (|x, alpha, beta| x * alpha + beta, &[1.0, 0.0]),
            "scaledtanh" => (|x, alpha, beta| (x * beta).apply(Unary::Tanh) * alpha, &[1.0, 1.0]),
            "hardsigmoid" => (hard_sigmoid, &[0.2, 0.5]),
            "clip" => (clamp, &[f32::MIN, f32::MAX]),
            _ => bail!(Unsupported, "the activation '{name}' is not supported"),
        };
        let alpha = defaults.first().map_or(0.0, |&default| alphas.next().unwrap_or(default));
        let beta = defaults.get(1).map_or(0.0, |&default| betas.next().unwrap_or(default));
        Ok(Self { formula, alpha: alpha.into(), beta: beta.into() })
    }

    pub fn apply(self, x: Val<'_>) -> Val<'_> {
        (self.formula)(x, self.alpha, self.beta)
    }
}

//! Activation functions.

use whaam_ir::{Activation, Op, Result, Unary, Val, bail};

use super::elementwise::{in_floats, unary};
use crate::node::Node;

operators! { n:
    "Relu" 1 Exact => relu(n.input(0)?);
    "Sigmoid" 1 Exact => unary(n, Activation::Sigmoid)?;
    "Clip" 1 Exact => clip(n)?;
    "Elu" 1 Exact Wide => elu(n.input(0)?, n.float("alpha", 1.0)?);
    "Celu" 12 Exact Wide => elu(n.input(0)? / n.float("alpha", 1.0)?, 1.0) * n.float("alpha", 1.0)?;
    "Selu" 1 Exact Wide => {
        let [alpha, gamma] = if n.opset >= 6 { [1.673_263_2, 1.050_701] } else { [1.6732, 1.0507] };
        elu(n.input(0)?, n.float("alpha", alpha)?) * n.float("gamma", gamma)?
    };
    "Gelu" 20 Exact => gelu(n)?;
    "GeGLU" 29 Exact Wide => gelu(n)? * n.input(1)?;
    "Swish" 24 Exact Wide => swish(n.input(0)?, n.float("alpha", 1.0)?);
    "SwiGLU" 28 Exact Wide => swish(n.input(0)?, n.float("alpha", 1.0)?) * n.input(1)?;
    "HardSigmoid" 1 Exact Wide => hard_sigmoid(n.input(0)?, n.float("alpha", 0.2)?, n.float("beta", 0.5)?);
    "HardSwish" 14 Exact Wide => n.input(0)? * hard_sigmoid(n.input(0)?, 1.0 / 6.0, 0.5);
    "LeakyRelu" 1 Exact Wide => leaky(n.input(0)?, n.input(0)? * n.float("alpha", 0.01)?);
    "PRelu" 1 Exact => {
        let (x, slope) = (n.input(0)?, n.input(1)?);
        leaky(x, x * if n.opset < 7 && slope.rank() == 1 && x.rank() > 1 { slope.along(1, x.rank()) } else { slope })
    };
    "Mish" 18 Exact Wide => n.input(0)? * n.input(0)?.softplus().apply(Unary::Tanh);
    "Softplus" 1 Exact Wide => n.input(0)?.softplus();
    "Softsign" 1 Exact Wide => softsign(n.input(0)?);
    "ThresholdedRelu" 10 Exact => thresholded(n.input(0)?, n.float("alpha", 1.0)?);
    "Shrink" 9 Exact Wide => {
        let (bias, limit) = (n.float("bias", 0.0)?, n.float("lambd", 0.5)?);
        in_floats(n.input(0)?, |x| x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0.0)))
    };
}

fn relu(x: Val<'_>) -> Val<'_> {
    if x.dtype().is_float() { x.apply(Activation::Relu) } else { x.max(0.0) }
}

fn leaky<'b>(x: Val<'b>, below_zero: Val<'b>) -> Val<'b> {
    x.greater(0.0).select(x, below_zero)
}

fn elu(x: Val<'_>, alpha: f64) -> Val<'_> {
    // The side that is not taken must stay finite, or its gradient would be NaN.
    leaky(x, x.greater(0.0).select(x.zeros_like(), x).apply(Unary::Expm1) * alpha)
}

fn gelu<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let is_exact = n.choice("approximate", &["none", "tanh"])? == "none";
    Ok(n.input(0)?.apply(if is_exact { Activation::Gelu } else { Activation::GeluTanh }))
}

pub(super) fn swish(x: Val<'_>, alpha: f64) -> Val<'_> {
    if alpha == 1.0 {
        x.apply(Activation::Silu)
    } else {
        x * (x * alpha).apply(Activation::Sigmoid)
    }
}

pub(super) fn clamp(x: Val<'_>, low: f64, high: f64) -> Val<'_> {
    x.apply(Op::from(Activation::Clamp(low.into(), high.into())))
}

fn hard_sigmoid(x: Val<'_>, alpha: f64, beta: f64) -> Val<'_> {
    clamp(x * alpha + beta, 0.0, 1.0)
}

fn softsign(x: Val<'_>) -> Val<'_> {
    x / (x.abs() + 1.0)
}

fn thresholded(x: Val<'_>, threshold: f64) -> Val<'_> {
    x.greater(threshold).select(x, 0.0)
}

fn clip<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let bound = |position: usize, name: &'static str| match n.opset >= 11 {
        true => Ok(n.optional(position)),
        false => n
            .optional_float(name)
            .map(|bound| bound.map(|bound| n.b.scalar(x.dtype(), bound.into()))),
    };
    let (low, high) = (bound(1, "min")?, bound(2, "max")?);
    let constant = |bound: Option<Val<'b>>, default: f64| {
        bound.map_or(Some(default), |bound| n.scope.number(bound))
    };
    Ok(match (constant(low, f64::NEG_INFINITY), constant(high, f64::INFINITY)) {
        (Some(low), Some(high)) if x.dtype().is_float() => clamp(x, low, high),
        _ => {
            let raised = low.map_or(x, |low| x.max(low));
            high.map_or(raised, |high| raised.min(high))
        }
    })
}

/// An activation that an attribute names, as in a recurrent layer or a fused op.
#[derive(Clone, Copy)]
pub(super) struct Named {
    function: for<'b> fn(Val<'b>, [f64; 2]) -> Val<'b>,
    parameters: [f64; 2],
}

impl Named {
    /// It takes as many numbers from `alphas` and `betas` as it has parameters.
    pub fn new(
        name: &str,
        alphas: &mut dyn Iterator<Item = f32>,
        betas: &mut dyn Iterator<Item = f32>,
    ) -> Result<Self> {
        type Function = for<'b> fn(Val<'b>, [f64; 2]) -> Val<'b>;
        let (function, defaults): (Function, &[f32]) = match name.to_ascii_lowercase().as_str() {
            "relu" => (|x, _| relu(x), &[]),
            "tanh" => (|x, _| x.apply(Unary::Tanh), &[]),
            "sigmoid" => (|x, _| x.apply(Activation::Sigmoid), &[]),
            "softsign" => (|x, _| softsign(x), &[]),
            "softplus" => (|x, _| x.softplus(), &[]),
            "leakyrelu" => (|x, [alpha, _]| leaky(x, x * alpha), &[0.01]),
            "thresholdedrelu" => (|x, [alpha, _]| thresholded(x, alpha), &[1.0]),
            "elu" => (|x, [alpha, _]| elu(x, alpha), &[1.0]),
            "affine" => (|x, [alpha, beta]| x * alpha + beta, &[1.0, 0.0]),
            "scaledtanh" => (|x, [alpha, beta]| (x * beta).apply(Unary::Tanh) * alpha, &[1.0, 1.0]),
            "hardsigmoid" => (|x, [alpha, beta]| hard_sigmoid(x, alpha, beta), &[0.2, 0.5]),
            "clip" => (|x, [low, high]| clamp(x, low, high), &[f32::MIN, f32::MAX]),
            _ => bail!(Unsupported, "the activation '{name}' is not supported"),
        };
        let take = |at: usize, given: &mut dyn Iterator<Item = f32>| {
            defaults.get(at).map_or(0.0, |&default| given.next().unwrap_or(default).into())
        };
        Ok(Self { function, parameters: [take(0, alphas), take(1, betas)] })
    }

    pub fn apply(self, x: Val<'_>) -> Val<'_> {
        (self.function)(x, self.parameters)
    }
}

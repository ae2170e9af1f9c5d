//! Arithmetic, casts and activations.

use whaam_ir::{Activation, Binary, DType, Op, Result, Unary, Val, ensure};

use crate::node::{Node, required};
use crate::tensor;

pub(super) fn unary<'b>(n: &Node<'_, 'b>, op: impl Into<Op>) -> Result<Val<'b>> {
    ensure!(n.inputs.len() <= 1, Model, "expected one input, found {}", n.inputs.len());
    Ok(n.input(0)?.apply(op))
}

pub(super) fn binary<'b>(n: &Node<'_, 'b>, function: Binary) -> Result<Val<'b>> {
    ensure!(n.inputs.len() <= 2, Model, "expected two inputs, found {}", n.inputs.len());
    Ok(n.input(0)?.binary(function, n.input(1)?))
}

pub(super) fn variadic<'b>(n: &Node<'_, 'b>, function: Binary) -> Result<Val<'b>> {
    let inputs = n.all_inputs()?;
    Ok(inputs[1..].iter().fold(inputs[0], |result, &x| result.binary(function, x)))
}

pub(super) fn modulo<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (remainder, divisor) = (binary(n, Binary::Rem)?, n.input(1)?);
    if n.flag("fmod", false)? {
        return Ok(remainder);
    }
    let has_divisors_sign = remainder.less(0.0).equal(divisor.less(0.0)) | remainder.equal(0.0);
    Ok(has_divisors_sign.select(remainder, remainder + divisor))
}

/// The exponent may have another type than the base.
pub(super) fn power<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (base, exponent) = (n.input(0)?, n.input(1)?);
    let dtype = if exponent.dtype().is_float() && !base.dtype().is_float() {
        DType::F64
    } else {
        base.dtype()
    };
    Ok(base.cast(dtype).binary(Binary::Pow, exponent.cast(dtype)).cast(base.dtype()))
}

pub(super) fn cast<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It concerns only a type that is refused.
    n.choice("round_mode", &["up", "down", "nearest"])?;
    let dtype = match n.op_type() {
        "CastLike" => n.input(1)?.dtype(),
        _ => tensor::dtype(required(n.optional_int("to")?, "to")?)?,
    };
    Ok(match (n.input(0)?, n.flag("saturate", true)?, dtype.largest_float8()) {
        (x, true, Some(largest)) => x.cast(DType::F64).max(-largest).min(largest).cast(dtype),
        (x, ..) => x.cast(dtype),
    })
}

pub(super) fn relu(x: Val<'_>) -> Val<'_> {
    if x.dtype().is_float() { x.apply(Activation::Relu) } else { x.max(0.0) }
}

pub(super) fn leaky<'b>(x: Val<'b>, below_zero: Val<'b>) -> Val<'b> {
    x.greater(0.0).select(x, below_zero)
}

pub(super) fn elu<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    // The side that is not taken must stay finite, or its gradient would be NaN.
    let negative = x.greater(0.0).select(x.zeros_like(), x);
    Ok(leaky(x, negative.apply(Unary::Expm1) * n.float("alpha", 1.0)?))
}

pub(super) fn gelu<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    match n.choice("approximate", &["none", "tanh"])? {
        "none" => unary(n, Activation::Gelu),
        _ => unary(n, Activation::GeluTanh),
    }
}

pub(super) fn hard_sigmoid(x: Val<'_>, alpha: f64, beta: f64) -> Val<'_> {
    (x * alpha + beta).apply(Activation::Clamp(0.0.into(), 1.0.into()))
}

pub(super) fn clip<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let bound = |position: usize, name: &'static str| match n.opset >= 11 {
        true => Ok(n.optional(position)),
        false => n
            .optional_float(name)
            .map(|bound| bound.map(|bound| n.b.scalar(x.dtype(), bound.into()))),
    };
    let (low, high) = (bound(1, "min")?, bound(2, "max")?);
    let constant =
        |bound: Option<Val<'b>>, default: f64| bound.map_or(Some(default), |bound| n.number(bound));
    Ok(match (constant(low, f64::NEG_INFINITY), constant(high, f64::INFINITY)) {
        (Some(low), Some(high)) if x.dtype().is_float() => {
            x.apply(Activation::Clamp(low.into(), high.into()))
        }
        _ => {
            let raised = low.map_or(x, |low| x.max(low));
            high.map_or(raised, |high| raised.min(high))
        }
    })
}

/// Outside training mode, dropout keeps everything, whatever its ratio and seed.
pub(super) fn dropout<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let x = n.input(0)?;
    n.optional_float("ratio")?;
    n.optional_int("seed")?;
    let is_off = n.optional(2).is_none_or(|training| n.number(training) == Some(0.0));
    ensure!(
        is_off,
        Unsupported,
        "Dropout in training mode is not supported; export the model in eval mode"
    );
    let mask = n.b.scalar(if n.opset >= 10 { DType::Bool } else { x.dtype() }, 1.0);
    Ok(vec![x, mask.broadcast(&x.shape())])
}

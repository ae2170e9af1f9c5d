//! Functions of single elements.

use std::f64::consts::{FRAC_PI_2, PI};

use whaam_ir::{Activation, Binary, DType, Dim, Result, Unary, Val, ensure};

use crate::import::node::{Node, required};
use crate::ops::as_standard;
use crate::ops::elementwise::{divide, in_floats, unary};

operators! { n:
    "Gelu" 1 Exact => unary(n, Activation::GeluTanh)?;
    "GeluErf" 1 Exact => unary(n, Activation::Gelu)?;
    "Swish" 1 Exact Wide => as_standard(n, 24)?;
    "Expm1" 1 Exact => unary(n, Unary::Expm1)?;
    "Log1p" 1 Exact => unary(n, Unary::Log1p)?;
    "NearbyInt" 1 Zero => unary(n, Unary::Round)?;
    "Round" 1 Zero Wide => {
        let x = n.input(0)?.detach();
        let whole = x.abs().floor();
        (x.abs() - whole).at_least(0.5).select(whole + 1.0, whole) * x.apply(Unary::Sign)
    };
    "Atan2" 1 Exact Wide => angle(n.input(0)?, n.input(1)?);
    "Fmod" 1 Exact => divide(n, |x, y| x.binary(Binary::Rem, y))?;
    "Remainder" 1 Exact => divide(n, |x, y| x.modulo(y))?;
    "BitwiseNot" 1 None => as_standard(n, 18)?;
    "BitwiseAnd" 1 None => as_standard(n, 18)?;
    "BitwiseOr" 1 None => as_standard(n, 18)?;
    "BitwiseXor" 1 None => as_standard(n, 18)?;
    "BitwiseXnor" 1 None => n.input(0)?.binary(Binary::Xor, n.input(1)?).binary(Binary::Xor, -1.0);
    "Nop" 1 Exact => n.input(0)?;
    "TensorRemap" 1 Exact => n.int("remap_type", 0).and(n.input(0))?;
    "Detach" 1 Zero => n.input(0)?.detach();
    "Scale" 1 Exact Wide => {
        let scale = n.float("scale", 1.0)?;
        in_floats(n.input(0)?, |x| x * scale)
    };
    "ScaledAdd" 1 Exact Wide => term(n, 0, "scale0")? + term(n, 1, "scale1")?;
    "IncrementMod" 1 Exact Wide => {
        let [increment, modulus] = [n.optional_float("increment")?, n.optional_float("modulus")?];
        (n.input(0)? + f64::from(required(increment, "increment")?))
            .binary(Binary::Rem, f64::from(required(modulus, "modulus")?))
    };
    "NormalizeImage" 1 Exact => normalized_image(n)?;
}

/// The smaller of the two is divided by the larger, so that no gradient overflows.
fn angle<'b>(y: Val<'b>, x: Val<'b>) -> Val<'b> {
    let is_negative = |x: Val<'b>| x.less(0.0) | (1.0 / x.detach()).less(0.0);
    let is_steep = y.abs().greater(x.abs());
    let (smaller, larger) = (is_steep.select(x, y), is_steep.select(y, x));
    let is_finite = smaller.abs().less(f64::INFINITY);
    let ratio = is_finite.select(smaller, smaller.apply(Unary::Sign))
        / is_finite.select((!larger.equal(0.0)).select(larger, 1.0), larger.apply(Unary::Sign));
    let side = is_negative(y).select(y.builder.scalar(y.dtype(), -1.0), 1.0);
    let turned = ratio.apply(Unary::Atan);
    is_steep.select(side * FRAC_PI_2 - turned, is_negative(x).select(turned + side * PI, turned))
}

/// One operand of ScaledAdd times its factor, which is an input or else an attribute.
fn term<'b>(n: &Node<'_, 'b>, position: usize, attribute: &'static str) -> Result<Val<'b>> {
    let (x, stated) = (n.input(position)?, n.float(attribute, 1.0)?);
    Ok(match n.optional(2 + position) {
        Some(factor) => x * factor.reshape(&[]).cast(x.dtype()),
        None => in_floats(x, |x| x * stated),
    })
}

fn normalized_image<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let image = n.input_with_min_rank(0, 1)?;
    let (last, dtype) = (image.last_axis(), image.dtype());
    let fits = image.dim(last) == 3.into() && (dtype.is_float() || dtype == DType::U8);
    ensure!(fits, Model, "expected floats or bytes with three channels last, found {}", image.ty());
    let x = if dtype == DType::U8 { image.cast(DType::F32) } else { image.widened() };
    let operand = |position| n.input(position).map(|own| own.cast(x.dtype()));
    let y = (x * n.float("scale", 1.0)? - operand(1)?) * operand(2)?;
    Ok(y.pad(last, [Dim::ZERO, Dim::ONE], 0.0).cast(if dtype == DType::U8 {
        DType::F16
    } else {
        dtype
    }))
}

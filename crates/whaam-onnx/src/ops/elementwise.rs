//! Arithmetic, comparisons and logic.

use whaam_ir::{Binary, DType, Dim, Op, Result, Unary, Val, ensure};

use crate::import::node::Node;

operators! { n:
    "Abs" 1 Exact => unary(n, Unary::Abs)?;
    "Acos" 7 Exact => unary(n, Unary::Acos)?;
    "Acosh" 9 Exact => unary(n, Unary::Acosh)?;
    "Asin" 7 Exact => unary(n, Unary::Asin)?;
    "Asinh" 9 Exact => unary(n, Unary::Asinh)?;
    "Atan" 7 Exact => unary(n, Unary::Atan)?;
    "Atanh" 9 Exact => unary(n, Unary::Atanh)?;
    "Ceil" 1 Zero => unary(n, Unary::Ceil)?;
    "Cos" 7 Exact => unary(n, Unary::Cos)?;
    "Cosh" 9 Exact => unary(n, Unary::Cosh)?;
    "Exp" 1 Exact => unary(n, Unary::Exp)?;
    "Expm1" 29 Exact => unary(n, Unary::Expm1)?;
    "Floor" 1 Zero => unary(n, Unary::Floor)?;
    "Log" 1 Exact => unary(n, Unary::Log)?;
    "Log1p" 29 Exact => unary(n, Unary::Log1p)?;
    "Neg" 1 Exact => unary(n, Unary::Neg)?;
    "Not" 1 None => unary(n, Unary::Not)?;
    "Round" 11 Zero => unary(n, Unary::Round)?;
    "Sign" 9 Zero => unary(n, Unary::Sign)?;
    "Sin" 7 Exact => unary(n, Unary::Sin)?;
    "Sinh" 9 Exact => unary(n, Unary::Sinh)?;
    "Sqrt" 1 Exact => unary(n, Unary::Sqrt)?;
    "Tan" 7 Exact => unary(n, Unary::Tan)?;
    "Tanh" 1 Exact => unary(n, Unary::Tanh)?;
    "Erf" 9 Exact => in_floats(n.input(0)?, |x| x.apply(Unary::Erf));
    "Reciprocal" 1 Exact => 1.0 / n.input(0)?;
    "IsNaN" 9 None => n.input(0)?.is_nan();
    "IsInf" 10 None => is_infinite(n)?;
    "Identity" 1 Exact => n.input(0)?;

    "Add" 1 Exact => binary(n, Binary::Add)?;
    "Sub" 1 Exact => binary(n, Binary::Sub)?;
    "Mul" 1 Exact => binary(n, Binary::Mul)?;
    "Div" 1 Exact => divide(n, |x, y| x / y)?;
    "Mod" 10 Exact => match n.flag("fmod", false)? {
        true => divide(n, |x, y| x.binary(Binary::Rem, y))?,
        false => divide(n, |x, y| with_sign_of_zero(x.modulo(y), y))?,
    };
    "Pow" 1 Exact => power(n)?;
    "Max" 1 Exact => variadic(n, Binary::Max)?;
    "Min" 1 Exact => variadic(n, Binary::Min)?;
    "Sum" 1 Exact Wide => variadic(n, Binary::Add)?;
    "Mean" 1 Exact Wide => variadic(n, Binary::Add)? / n.inputs.len() as f64;

    "Equal" 1 None => binary(n, Binary::Equal)?;
    "Less" 1 None => binary(n, Binary::Less)?;
    "LessOrEqual" 12 None => binary(n, Binary::LessEqual)?;
    "Greater" 1 None => operands(n).map(|[x, y]| x.greater(y))?;
    "GreaterOrEqual" 12 None => operands(n).map(|[x, y]| x.at_least(y))?;
    "And" 1 None => binary(n, Binary::And)?;
    "Or" 1 None => binary(n, Binary::Or)?;
    "Xor" 1 None => !binary(n, Binary::Equal)?;
    "Where" 9 Exact => n.input(0)?.select(n.input(1)?, n.input(2)?);

    "BitwiseAnd" 18 None => binary(n, Binary::And)?;
    "BitwiseOr" 18 None => binary(n, Binary::Or)?;
    "BitwiseXor" 18 None => binary(n, Binary::Xor)?;
    "BitwiseNot" 18 None => n.input(0)?.binary(Binary::Xor, -1.0);
    "BitShift" 11 None => match n.choice("direction", &["LEFT", "RIGHT"])? {
        "LEFT" => binary(n, Binary::ShiftLeft)?,
        _ => binary(n, Binary::ShiftRight)?,
    };
}

pub(super) fn unary<'b>(n: &Node<'_, 'b>, op: impl Into<Op>) -> Result<Val<'b>> {
    ensure!(n.inputs.len() <= 1, Model, "expected one input, found {}", n.inputs.len());
    Ok(n.input(0)?.apply(op))
}

/// Applies a function of floats, to integers by way of doubles.
pub(super) fn in_floats<'b>(x: Val<'b>, function: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    if x.dtype().is_float() { function(x) } else { function(x.cast(DType::F64)).cast(x.dtype()) }
}

/// Before opset 7, `axis` says where the second operand's axes start among the first's.
fn operands<'b>(n: &Node<'_, 'b>) -> Result<[Val<'b>; 2]> {
    ensure!(n.inputs.len() <= 2, Model, "expected two inputs, found {}", n.inputs.len());
    let (x, y) = (n.input(0)?, n.input(1)?);
    if n.opset >= 7 || !n.flag("broadcast", false)? || n.optional_int("axis")?.is_none() {
        n.ignore(if n.opset < 7 { &["axis"] } else { &[] });
        return Ok([x, y]);
    }
    let after = x.rank().saturating_sub(n.axis(0, x.rank())? + y.rank());
    Ok([x, y.reshape(&[y.shape(), vec![Dim::ONE; after]].concat())])
}

fn binary<'b>(n: &Node<'_, 'b>, function: Binary) -> Result<Val<'b>> {
    operands(n).map(|[x, y]| x.binary(function, y))
}

fn variadic<'b>(n: &Node<'_, 'b>, function: Binary) -> Result<Val<'b>> {
    let inputs = n.all_inputs()?;
    Ok(inputs[1..].iter().fold(inputs[0], |result, &x| result.binary(function, x)))
}

/// A divisor that is a size is not checked, so that the quotient stays known as one.
pub(super) fn divide<'b>(
    n: &Node<'_, 'b>,
    function: fn(Val<'b>, Val<'b>) -> Val<'b>,
) -> Result<Val<'b>> {
    let [x, y] = operands(n)?;
    let is_safe = match n.scope.static_value(y) {
        Some(crate::import::static_values::StaticValue::InputValues(..)) | None => {
            !y.dtype().is_integer()
        }
        Some(known) => known.dims().is_none_or(|dims| !dims.contains(&Dim::ZERO)),
    };
    Ok(function(
        x,
        if is_safe { y } else { y.provided(!y.equal(0.0), "an integer is divided by zero") },
    ))
}

fn with_sign_of_zero<'b>(remainder: Val<'b>, divisor: Val<'b>) -> Val<'b> {
    match remainder.dtype().is_float() {
        true => (remainder * divisor.apply(Unary::Sign) + 0.0) * divisor.apply(Unary::Sign),
        false => remainder,
    }
}

/// The exponent may have another type than the base.
fn power<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let [base, exponent] = operands(n)?;
    let dtype = if exponent.dtype().is_float() && !base.dtype().is_float() {
        DType::F64
    } else {
        base.widened().dtype()
    };
    Ok(base.cast(dtype).pow(exponent.cast(dtype)).cast(base.dtype()))
}

fn is_infinite<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?.widened();
    // Nothing equals NaN.
    let side = |name, value| {
        n.flag(name, true).map(|detects| x.equal(if detects { value } else { f64::NAN }))
    };
    Ok(side("detect_positive", f64::INFINITY)? | side("detect_negative", f64::NEG_INFINITY)?)
}

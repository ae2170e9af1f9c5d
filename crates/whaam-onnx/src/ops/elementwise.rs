//! Arithmetic, comparisons and logic, element by element.
//!
//! Most of these ops are one core op. What is left to do here is the broadcasting of the first
//! opsets, the check for an integer division by zero, and the types that a core op does not take.

use whaam_ir::{Binary, DType, Dim, Op, Result, Unary, Val, ensure};

use crate::import::node::Node;
use crate::import::static_values::StaticValue;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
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
    "Mod" 10 Exact => modulo(n)?;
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
    "BitShift" 11 None => {
        let directions = [("LEFT", Binary::ShiftLeft), ("RIGHT", Binary::ShiftRight)];
        binary(n, n.choose("direction", &directions)?)?
    };
}

/// Applies `op` to the node's only input.
pub(super) fn unary<'b>(n: &Node<'_, 'b>, op: impl Into<Op>) -> Result<Val<'b>> {
    ensure!(n.inputs.len() <= 1, Model, "expected one input, found {}", n.inputs.len());
    Ok(n.input(0)?.apply(op))
}

/// Applies a function that is defined only for floats. Integers take a detour through doubles.
pub(super) fn in_floats<'b>(x: Val<'b>, function: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    if x.dtype().is_float() { function(x) } else { function(x.cast(DType::F64)).cast(x.dtype()) }
}

/// The node's two inputs, in shapes that broadcast as NumPy's do.
fn operands<'b>(n: &Node<'_, 'b>) -> Result<[Val<'b>; 2]> {
    ensure!(n.inputs.len() <= 2, Model, "expected two inputs, found {}", n.inputs.len());
    let x = n.input(0)?;
    let y = n.input(1)?;
    if n.opset >= 7 {
        return Ok([x, y]);
    }

    // Before opset 7, `axis` may say where the axes of `y` start among those of `x`.
    n.ignore(&["axis"]);
    if !n.flag("broadcast", false)? || n.optional_int("axis")?.is_none() {
        return Ok([x, y]);
    }
    let trailing_axes = x.rank().saturating_sub(n.axis(0, x.rank())? + y.rank());
    Ok([x, y.reshape(&[y.shape(), vec![Dim::ONE; trailing_axes]].concat())])
}

fn binary<'b>(n: &Node<'_, 'b>, function: Binary) -> Result<Val<'b>> {
    let [x, y] = operands(n)?;
    Ok(x.binary(function, y))
}

/// Combines any number of inputs, from left to right.
fn variadic<'b>(n: &Node<'_, 'b>, function: Binary) -> Result<Val<'b>> {
    let mut result = n.input(0)?;
    for operand in n.inputs_from(1)? {
        result = result.binary(function, operand);
    }
    Ok(result)
}

/// Applies a quotient or a remainder to the node's inputs. The run fails if an integer divisor is zero.
pub(super) fn divide<'b>(
    n: &Node<'_, 'b>,
    function: fn(Val<'b>, Val<'b>) -> Val<'b>,
) -> Result<Val<'b>> {
    let [dividend, mut divisor] = operands(n)?;
    // A divisor that is a size is not checked, so that the quotient stays known as a size.
    let needs_check = match n.scope.static_value(divisor) {
        Some(StaticValue::Data { .. }) | None => divisor.dtype().is_integer(),
        Some(known) => known.dims().is_some_and(|dims| dims.contains(&Dim::ZERO)),
    };
    if needs_check {
        divisor = divisor.provided(!divisor.equal(0.0), "an integer is divided by zero");
    }
    Ok(function(dividend, divisor))
}

/// With `fmod` the remainder has the dividend's sign, as in C. Otherwise it has the divisor's.
fn modulo<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    if n.flag("fmod", false)? {
        divide(n, |x, y| x.binary(Binary::Rem, y))
    } else {
        divide(n, |x, y| with_sign_of_zero(x.modulo(y), y))
    }
}

/// Gives a remainder of zero the divisor's sign too. Adding 0 turns -0 into +0, and changes no other
/// float.
fn with_sign_of_zero<'b>(remainder: Val<'b>, divisor: Val<'b>) -> Val<'b> {
    if !remainder.dtype().is_float() {
        return remainder;
    }
    let sign = divisor.apply(Unary::Sign);
    (remainder * sign + 0.0) * sign
}

/// The exponent may have another type than the base, whose type the result has.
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
    // Nothing equals NaN, so it switches a side off.
    let positive = if n.flag("detect_positive", true)? { f64::INFINITY } else { f64::NAN };
    let negative = if n.flag("detect_negative", true)? { f64::NEG_INFINITY } else { f64::NAN };
    Ok(x.equal(positive) | x.equal(negative))
}

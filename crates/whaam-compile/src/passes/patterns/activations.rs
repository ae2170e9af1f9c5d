//! Patterns for activation functions.
//!
//! Exporters write GELU and SiLU as formulas. Differentiated op by op, such a formula would save
//! several intermediate tensors for the backward pass. As one composite it saves only its input.

use std::f64::consts::FRAC_1_SQRT_2;

use whaam_ir::{Activation, Binary, Composite, DType, Dim, Op, Unary, Val};

use super::Site;
use super::matching::{both_orders, commuted_operands, is_number, split_factor};

/// The relative error of a constant that a file stores in single precision.
const CONSTANT_TOLERANCE: f64 = 2e-7;

/// The pattern `recognize-activations`, which finds these:
///
/// ```text
/// Sigmoid(x)  = 1 / (1 + exp(-x))
/// Silu(x)     = x * sigmoid(x)
/// Gelu(x)     = 0.5 * x * (1 + erf(x / sqrt(2)))
/// GeluTanh(x) = 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))
/// ```
pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Binary(function @ (Binary::Mul | Binary::Div)) = site.op else { return None };
    let &[left, right] = site.inputs else { return None };
    // In double precision the file's rounded constants are part of the answer.
    if left.dtype() != DType::F32 {
        return None;
    }
    if *function == Binary::Div {
        return as_sigmoid(left, right);
    }

    for [first, second] in both_orders([left, right]) {
        if second.operands_of(Activation::Sigmoid) == Some([first]) {
            return Some(first.apply(Activation::Silu));
        }
        let Some(factors) = factors_beside_a_half(first, second) else { continue };
        for [x, gate] in both_orders(factors) {
            if let Some(gelu) = gelu_kind(x, gate) {
                return Some(x.apply(gelu));
            }
        }
    }
    None
}

/// The sigmoid that `dividend / divisor` spells out. The formula's own gradient would be NaN wherever
/// its exponential overflows, as it does for scikit-learn's confident classifiers.
fn as_sigmoid<'b>(dividend: Val<'b>, divisor: Val<'b>) -> Option<Val<'b>> {
    if !is_number(dividend, 1.0) {
        return None;
    }
    let terms = commuted_operands(divisor, Binary::Add);
    let [exponential, _] = terms.into_iter().find(|&[_, term]| is_number(term, 1.0))?;
    let [exponent] = exponential.operands_of(Unary::Exp)?;
    let x = match exponent.operands_of(Unary::Neg) {
        Some([x]) => x,
        None => -exponent,
    };
    Some(x.apply(Activation::Sigmoid))
}

/// `[p, q]`, if `first * second` is written as `(p * q) * 0.5` or as `(0.5 * p) * q`.
fn factors_beside_a_half<'b>(first: Val<'b>, second: Val<'b>) -> Option<[Val<'b>; 2]> {
    if is_number(second, 0.5) {
        return first.operands_of(Binary::Mul);
    }
    let scaled = split_factor(first);
    (scaled.factor == 0.5).then_some([scaled.value, second])
}

/// Which GELU `0.5 * x * gate` is, if any.
fn gelu_kind<'b>(x: Val<'b>, gate: Val<'b>) -> Option<Activation> {
    let terms = commuted_operands(gate, Binary::Add);
    let [curve, _] = terms.into_iter().find(|&[_, term]| is_number(term, 1.0))?;

    if let Some([argument]) = curve.operands_of(Unary::Erf) {
        return (without_factor(argument, FRAC_1_SQRT_2)? == x).then_some(Activation::Gelu);
    }

    let [argument] = curve.operands_of(Unary::Tanh)?;
    let polynomial = without_factor(argument, Activation::GELU_SCALE)?;
    let cubic_term = other_operand(polynomial, Binary::Add, x)?;
    let cube = without_factor(cubic_term, Activation::GELU_CUBIC)?;
    // `simplify-arithmetic` has turned a power into multiplications.
    let square = other_operand(cube, Binary::Mul, x)?;
    (other_operand(square, Binary::Mul, x)? == x).then_some(Activation::GeluTanh)
}

/// `value / factor`, if `value` is written as a multiplication by about that number.
fn without_factor(value: Val<'_>, factor: f64) -> Option<Val<'_>> {
    let scaled = split_factor(value);
    let is_close = (scaled.factor - factor).abs() <= CONSTANT_TOLERANCE * factor.abs();
    is_close.then_some(scaled.value)
}

/// If `value` is the commutative `function` of `known` and something else: that other operand.
fn other_operand<'b>(value: Val<'b>, function: Binary, known: Val<'b>) -> Option<Val<'b>> {
    let orders = commuted_operands(value, function);
    let [_, other] = orders.into_iter().find(|&[operand, _]| operand == known)?;
    Some(other)
}

/// The pattern `pool-first`: `MaxPool(Relu(x))` becomes `Relu(MaxPool(x))`.
///
/// A maximum commutes with a function that never decreases, and leaves it fewer elements.
pub(super) fn pool_first<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Composite(Composite::MaxPool(window)) = site.op else { return None };
    let (function, operands) = site.sole_definition(site.inputs[0])?;
    let never_decreases = matches!(
        function,
        Op::Composite(Composite::Activation(Activation::Relu | Activation::Clamp(..)))
    );

    // A window that lies wholly in the padding would give the function's value at minus infinity.
    let every_window_meets_the_input = window.iter().all(|axis| {
        let is_narrow = |pad: Dim| pad.size().is_some_and(|pad| pad < axis.size);
        axis.dilation == 1 && is_narrow(axis.pads.before) && is_narrow(axis.pads.after)
    });

    // The second output is the positions of the maxima, which the function's ties would change.
    if !never_decreases || !every_window_meets_the_input || site.reads_extra_outputs {
        return None;
    }
    Some(operands[0].apply(site.op.clone()).apply(function))
}

/// The pattern `guard-softmax`: `Select(y == y, y, 0)` with `y = Softmax(x)` becomes one op.
///
/// Exporters add this guard after attention's softmax, because a row that is masked throughout
/// gives NaN. As two ops, both results would be saved for the backward pass.
pub(super) fn guard_softmax<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Select = site.op else { return None };
    let &[condition, y, fallback] = site.inputs else { return None };
    let [x] = y.operands_of(Composite::Softmax)?;
    let tests_for_nan = condition.operands_of(Binary::Equal) == Some([y, y]);
    if !tests_for_nan || !is_number(fallback, 0.0) {
        return None;
    }
    Some(x.apply(Composite::GuardedSoftmax))
}

//! Decides where a root passes no gradient, although its slope at zero is infinite.
//!
//! PyTorch gives its norms, distances and deviations a gradient of zero at zero. Its exporters spell
//! them out as the root of a sum of powers, and the chain rule would then multiply infinity by zero.
//! So a root passes nothing in two cases, in both of which the result would be NaN:
//!
//! - The radicand is zero, and is a *magnitude* such as `sum(x * x)`, which has its minimum there.
//! - No gradient arrives, as behind a Max with a floor, and the radicand is not positive.
//!
//! Any other root, such as `sqrt(x)` of an input, keeps its infinite gradient.

use whaam_ir::{Activation, Binary, Composite, Op, Unary, Val};

/// The most nodes that are looked at for one radicand. An exported deviation has about twenty.
const MOST_NODES: usize = 256;

/// Where the root of `radicand`, whose own gradient is `g`, passes none on.
pub(super) fn passes_nothing<'b>(radicand: Val<'b>, g: Val<'b>) -> Val<'b> {
    let is_unused = g.equal(0.0) & radicand.at_most(0.0);
    if (Search { nodes_left: MOST_NODES }).is_magnitude(radicand) {
        is_unused | radicand.equal(0.0)
    } else {
        is_unused
    }
}

/// A walk back from a radicand.
struct Search {
    nodes_left: usize,
}

impl Search {
    fn definition<'b>(&mut self, x: Val<'b>) -> Option<(Op, Vec<Val<'b>>)> {
        self.nodes_left = self.nodes_left.checked_sub(1)?;
        x.definition()
    }

    /// Whether `x` is made of squares, absolute values or values that are cut off at zero.
    fn is_magnitude(&mut self, x: Val<'_>) -> bool {
        let Some((op, operands)) = self.definition(x) else { return false };
        match (op, &operands[..]) {
            (Op::Unary(Unary::Abs) | Op::Composite(Composite::Activation(Activation::Relu)), _) => {
                true
            }
            (Op::Composite(Composite::Activation(Activation::Clamp(low, _))), _) => low.0 == 0.0,
            // Rounding can make a squared distance negative, so exporters put a floor under it.
            (Op::Binary(Binary::Max), _) => operands.iter().any(|x| x.as_number() == Some(0.0)),
            (Op::Binary(Binary::Pow), &[base, exponent]) => {
                exponent.as_number().is_some_and(|exponent| exponent % 2.0 == 0.0)
                    || self.is_magnitude(base)
            }
            (Op::Binary(Binary::Mul), &[left, right]) if left == right => true,
            (Op::Binary(Binary::Mul), &[left, right]) if self.is_count(left) => {
                self.is_magnitude(right)
            }
            (Op::Binary(Binary::Mul), &[left, right]) => {
                self.is_magnitude(left) && (self.is_count(right) || self.is_magnitude(right))
            }
            (Op::Binary(Binary::Add) | Op::Concat(_), terms) => {
                terms.iter().all(|&term| self.is_magnitude(term))
            }
            // An average over windows is a convolution with constants.
            (Op::Conv { .. }, &[source, weight]) => {
                self.is_count(weight) && self.is_magnitude(source)
            }
            (
                Op::Binary(Binary::Div)
                | Op::Unary(Unary::Sqrt)
                | Op::Reduce(..)
                | Op::Cast(_)
                | Op::Reshape(_)
                | Op::Permute(_)
                | Op::Broadcast(_)
                | Op::Slice(_)
                | Op::Gather(_),
                &[source, ..],
            ) => self.is_magnitude(source),
            _ => false,
        }
    }

    /// Whether `x` is computed from constants and integers alone, as the `n - 1` of a variance is.
    fn is_count(&mut self, x: Val<'_>) -> bool {
        if !x.dtype().is_float() {
            return true;
        }
        match self.definition(x) {
            Some((Op::Const(_), _)) => true,
            Some((Op::Binary(_) | Op::Cast(_) | Op::Reshape(_) | Op::Broadcast(_), operands)) => {
                operands.iter().all(|&operand| self.is_count(operand))
            }
            _ => false,
        }
    }
}

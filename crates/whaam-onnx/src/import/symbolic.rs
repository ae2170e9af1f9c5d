//! Evaluates core ops on small tensors whose elements are symbolic dimensions.
//!
//! For example, adding `[batch, 3]` and `[1, 1]` gives `[batch + 1, 4]`. A truth value is a
//! dimension that is 0 or 1. Broadcasts are nodes of their own, so the operands of an elementwise op
//! have the same number of elements.

use whaam_ir::{Binary, DType, Dim, Op, Reduction, Tensor, Unary, element_count};

/// A tensor of dimensions.
pub(super) struct Operand {
    pub shape: Vec<usize>,
    /// In row-major order.
    pub elements: Vec<Dim>,
}

/// The elements of the op's result, unless it has no symbolic form or its formulas grow too long.
pub(super) fn evaluate(op: &Op, operands: &[Operand]) -> Option<Vec<Dim>> {
    let elements = match (op, operands) {
        (Op::Dims { values, .. }, []) => values.clone(),
        (Op::Cast(DType::Bool), [x]) => x.map(|dim| Dim::ONE - dim.equal(Dim::ZERO)),
        (Op::Cast(_), [x]) => x.elements.clone(),
        (Op::Unary(Unary::Abs), [x]) => x.map(|dim| dim.maximum(dim * -1)),
        (Op::Unary(Unary::Neg), [x]) => x.map(|dim| dim * -1),
        (Op::Unary(Unary::Not), [x]) => x.map(|dim| Dim::ONE - dim),
        (&Op::Binary(function), [left, right]) => {
            let pairs = left.elements.iter().zip(&right.elements);
            pairs.map(|(&left, &right)| binary(function, left, right)).collect::<Option<_>>()?
        }
        (Op::Select, [conditions, if_true, if_false]) => {
            let mut selected = Vec::new();
            for (index, condition) in conditions.elements.iter().enumerate() {
                selected.push(condition.select(if_true.elements[index], if_false.elements[index]));
            }
            selected
        }
        (Op::Reduce(Reduction::Product, _), [x]) if x.shape.len() == 1 => {
            vec![element_count(&x.elements)]
        }
        (Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Concat(_), _) => {
            rearrange(op, operands, None)?
        }
        (Op::Gather(_), [_, indices]) => {
            let numbers: Vec<_> =
                indices.elements.iter().map(|index| index.known()).collect::<Option<_>>()?;
            let indices = Tensor::new(&numbers, &indices.shape).ok()?;
            rearrange(op, &operands[..1], Some(indices))?
        }
        _ => return None,
    };
    if elements.iter().any(|dim| dim.is_unwieldy()) { None } else { Some(elements) }
}

impl Operand {
    fn map(&self, function: fn(Dim) -> Dim) -> Vec<Dim> {
        self.elements.iter().copied().map(function).collect()
    }
}

fn binary(function: Binary, left: Dim, right: Dim) -> Option<Dim> {
    Some(match function {
        Binary::Add => left + right,
        Binary::Sub => left - right,
        Binary::Mul | Binary::And => left * right,
        Binary::Div => quotient(left, right)?,
        Binary::Rem => left - quotient(left, right)? * right,
        Binary::Min => left.minimum(right),
        Binary::Max | Binary::Or => left.maximum(right),
        Binary::Equal => left.equal(right),
        Binary::Less => left.less(right),
        Binary::LessEqual => Dim::ONE - right.less(left),
        Binary::Pow | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight | Binary::Philox => {
            return None;
        }
    })
}

/// Integer division as ONNX has it, rounding towards zero. Dimensions can only round down, so a
/// negative dividend is divided as its magnitude.
fn quotient(dividend: Dim, divisor: Dim) -> Option<Dim> {
    if !divisor.is_non_negative() || divisor == Dim::ZERO {
        return None;
    }
    let is_negative = dividend.less(Dim::ZERO);
    Some(is_negative.select((dividend * -1).floor_div(divisor) * -1, dividend.floor_div(divisor)))
}

/// Applies an op that only moves elements. Each element gets a serial number, the reference
/// interpreter moves the numbers, and those of the result are looked up again.
fn rearrange(op: &Op, operands: &[Operand], indices: Option<Tensor>) -> Option<Vec<Dim>> {
    // The number 0 is kept for the zero that a Gather gives where an index is out of range.
    let mut by_number = vec![Dim::ZERO];
    let mut inputs = Vec::new();
    for operand in operands {
        let numbers = (by_number.len() as i128..).take(operand.elements.len());
        inputs.push(Tensor::from_integers(DType::I64, &operand.shape, numbers).ok()?);
        by_number.extend(&operand.elements);
    }
    inputs.extend(indices);

    let outputs = whaam_reference::evaluate(op, &[], &inputs).ok()?;
    Some(outputs[0].integers().into_iter().map(|number| by_number[number as usize]).collect())
}

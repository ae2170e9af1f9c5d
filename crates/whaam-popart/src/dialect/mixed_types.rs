//! Operands of two element types, which PopART accepts in some ops and ONNX does not.
//!
//! PopART narrows all integers to 32 bits, so an int32 may meet an int64. Its arithmetic also takes a
//! single f32 beside f16 tensors, such as a loss scale. Casts around the standard op say the same.

use whaam_ir::{DType, Result, Val, element_count};
use whaam_onnx::DialectNode;

/// The ops that mix both integers and floats.
const ARITHMETIC: [&str; 5] = ["Add", "Sub", "Mul", "Div", "ScaledAdd"];
/// The ops that mix only integers.
const OTHERS: [&str; 9] =
    ["Concat", "Equal", "Greater", "Less", "Max", "Min", "Mod", "Sum", "Where"];

/// Whether PopART lets the operands of this op differ in type.
pub(super) fn is_accepted_by(op_type: &str) -> bool {
    ARITHMETIC.contains(&op_type) || OTHERS.contains(&op_type)
}

/// Lowers the node on operands of one type.
pub(super) fn lower<'b>(mut node: DialectNode<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let inputs: Vec<Val<'b>> = node.inputs().iter().flatten().copied().collect();
    let has_type = |dtype| inputs.iter().any(|input| input.dtype() == dtype);

    for input in node.inputs_mut().iter_mut().flatten() {
        match input.dtype() {
            DType::I32 if has_type(DType::I64) => *input = input.cast(DType::I64),
            DType::U32 if has_type(DType::U64) => *input = input.cast(DType::U64),
            _ => {}
        }
    }

    let mixes_floats = ARITHMETIC.contains(&node.op_type())
        && has_type(DType::F16)
        && has_type(DType::F32)
        && inputs.iter().all(|&input| input.dtype() == DType::F16 || is_single_f32(input));
    if !mixes_floats {
        return node.lower();
    }

    // The f32 may be too large for f16, so the op computes in f32 and rounds its result once.
    for input in node.inputs_mut().iter_mut().flatten() {
        *input = input.widened();
    }
    Ok(node.lower()?.into_iter().map(|output| output.cast(DType::F16)).collect())
}

fn is_single_f32(value: Val<'_>) -> bool {
    value.dtype() == DType::F32 && element_count(&value.shape()).size() == Some(1)
}

//! The steps of a custom loss whose nodes depend on the types of their operands.
//!
//! ONNX's ops want operands of one type, but users write `(u > 0) * u` as they would in NumPy. A
//! builder does not know the types, so these steps are decided when the model is imported.

use std::sync::Arc;

use whaam_ir::{DType, TensorType, Val, bail, ensure};
use whaam_onnx::LowerLoss;
use whaam_train::Matching;

use crate::Result;

#[derive(Clone, Copy, Debug)]
pub(super) enum Arithmetic {
    /// Truth values become floats, and numbers stay.
    AsNumber,
    /// Truth values and integers become floats.
    AsFloat,
    /// The first operand, in the type in which it is combined with the second.
    Promote,
    /// Python's `//`, of two operands of one type.
    FloorDivide,
    /// How far the first operand is from a teacher's, which is the second.
    Divergences(Matching),
}

impl Arithmetic {
    /// What errors and plans call its node.
    pub fn node_name(self) -> &'static str {
        if matches!(self, Self::Divergences(_)) { "teacher" } else { "loss/arithmetic" }
    }

    pub fn lowering(self) -> LowerLoss {
        Arc::new(move |operands| self.build(operands))
    }

    fn build<'b>(self, operands: &[Val<'b>]) -> Result<Val<'b>> {
        Ok(match (self, operands) {
            (Self::AsNumber, &[x]) if x.dtype() == DType::Bool => x.cast(DType::F32),
            (Self::AsFloat, &[x]) if x.dtype() == DType::Bool || x.dtype().is_integer() => {
                x.cast(DType::F32)
            }
            (Self::AsNumber | Self::AsFloat, &[x]) => x,
            (Self::Promote, &[x, other]) => x.cast(common_type(x.dtype(), other.dtype())?),
            (Self::FloorDivide, &[x, divisor]) if x.dtype().is_float() => (x / divisor).floor(),
            (Self::FloorDivide, &[x, divisor]) => (x - x.modulo(divisor)) / divisor,
            (Self::Divergences(matching), &[x, teacher]) => matching.divergences(x, teacher)?,
            _ => bail!(Internal, "{self:?} cannot take {} operands", operands.len()),
        })
    }
}

/// As in PyTorch, a float wins over an integer of any width.
fn common_type(left: DType, right: DType) -> Result<DType> {
    if left == right {
        return Ok(if left == DType::Bool { DType::F32 } else { left });
    }
    ensure!(left.is_plain() && right.is_plain(), Options, "cannot combine {left} with {right}");
    Ok(if left.is_float() && right.is_float() {
        if left == DType::F64 || right == DType::F64 { DType::F64 } else { DType::F32 }
    } else if left.is_float() {
        left
    } else if right.is_float() {
        right
    } else {
        DType::I64
    })
}

/// Checks that a value can feed the model's input called `name`, and converts it to that one's type.
/// The first axis is left to the model's ops, since many that declare one example take any number.
pub(super) fn feeding(name: String, expected: TensorType) -> LowerLoss {
    Arc::new(move |operands| {
        let &[value] = operands else { bail!(Internal, "one value feeds an input") };
        let found = value.ty();
        let mut row_axes = found.shape.iter().zip(&expected.shape).skip(1);
        let has_shape = found.rank() == expected.rank()
            && row_axes.all(|(len, &other)| !len.contradicts(other));
        let converts = found.dtype.is_plain()
            && expected.dtype.is_plain()
            && (expected.dtype.is_float() || !found.dtype.is_float());
        ensure!(
            has_shape && (converts || found.dtype == expected.dtype),
            Options,
            "the called model's input '{name}' takes {expected}, but is fed {found}"
        );
        Ok(value.cast(expected.dtype))
    })
}

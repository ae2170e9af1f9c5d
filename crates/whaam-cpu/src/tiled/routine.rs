//! The routine that computes each elementwise op on one tile.
//!
//! A tile holds `f32` for floats and truth values, and `i64` for integers.

use half::{bf16, f16};
use whaam_ir::{Activation, Binary, Composite, DType, Graph, Node, Op, Reduction, Unary};
use whaam_kernels::elementwise as vector;
use whaam_kernels::reduce::Kind;

#[derive(Clone, Copy)]
pub(crate) enum Routine {
    Unary(vector::Unary),
    Binary(vector::Binary),
    Select,
    ReduceRows(Kind),
    /// Repeats each element for a whole row.
    FillRows,
    IntegerBinary(fn(i64, i64) -> i64),
    IntegerComparison(fn(&i64, &i64) -> bool),
    IntegerSelect,
    FromInteger(fn(i64) -> f32),
    /// From floats or from integers, wrapped into the range of this type.
    ToInteger {
        from_float: bool,
        range: (i64, i64),
    },
    IntegerUnary(fn(i64) -> i64),
    /// A cast that loading has already done.
    Move,
}

fn unary(function: Unary) -> vector::Unary {
    use vector::Unary as V;
    match function {
        Unary::Neg => V::Neg,
        Unary::Abs => V::Abs,
        Unary::Sqrt => V::Sqrt,
        Unary::Exp => V::Exp,
        Unary::Tanh => V::Tanh,
        Unary::Erf => V::Erf,
        Unary::Not => V::Not,
        Unary::Floor => V::Floor,
        Unary::Ceil => V::Ceil,
        Unary::Round | Unary::RoundThrough => V::Round,
        Unary::Sin => V::Sin,
        Unary::Cos => V::Cos,
        _ => V::Scalar(function.on_f32()),
    }
}

fn binary(function: Binary) -> Option<vector::Binary> {
    use vector::Binary as V;
    Some(match function {
        Binary::Add => V::Add,
        Binary::Sub => V::Sub,
        Binary::Mul | Binary::And => V::Mul,
        Binary::Div => V::Div,
        Binary::Min => V::Min,
        Binary::Max | Binary::Or => V::Max,
        Binary::Equal => V::Equal,
        Binary::Less => V::Less,
        Binary::LessEqual => V::LessEqual,
        Binary::Rem => V::Scalar(|x, y| x % y),
        Binary::Pow => V::Scalar(f32::powf),
        Binary::Xor => V::Scalar(|x, y| (x - y).abs()),
        Binary::ShiftLeft | Binary::ShiftRight | Binary::Philox => return None,
    })
}

fn integer_binary(function: Binary) -> Option<Routine> {
    Some(match function {
        Binary::Add => Routine::IntegerBinary(i64::wrapping_add),
        Binary::Sub => Routine::IntegerBinary(i64::wrapping_sub),
        Binary::Mul => Routine::IntegerBinary(i64::wrapping_mul),
        Binary::Min => Routine::IntegerBinary(i64::min),
        Binary::Max => Routine::IntegerBinary(i64::max),
        Binary::Equal => Routine::IntegerComparison(i64::eq),
        Binary::Less => Routine::IntegerComparison(i64::lt),
        Binary::LessEqual => Routine::IntegerComparison(i64::le),
        Binary::Div => Routine::IntegerBinary(|x, y| if y == 0 { 0 } else { x.wrapping_div(y) }),
        Binary::Rem => Routine::IntegerBinary(|x, y| x.checked_rem(y).unwrap_or(0)),
        Binary::And => Routine::IntegerBinary(|x, y| x & y),
        Binary::Or => Routine::IntegerBinary(|x, y| x | y),
        Binary::Xor => Routine::IntegerBinary(|x, y| x ^ y),
        Binary::ShiftLeft => {
            Routine::IntegerBinary(|x, y| x.unbounded_shl(y.try_into().unwrap_or(64)))
        }
        Binary::ShiftRight => {
            Routine::IntegerBinary(|x, y| x.unbounded_shr(y.try_into().unwrap_or(64)))
        }
        Binary::Philox => Routine::IntegerBinary(whaam_ir::philox),
        Binary::Pow => return None,
    })
}

/// A register holds each value exactly, so a cast only rounds or wraps.
fn cast(from: DType, to: DType) -> Option<Routine> {
    use DType::{BF16, Bool, F16, F32, I64};
    let scalar = |function| Routine::Unary(vector::Unary::Scalar(function));
    let is_integer = |dtype: DType| dtype.is_integer() && dtype != DType::U64;
    let from_float = matches!(from, F32 | F16 | BF16 | Bool);
    let range = (to.integer_range().0 as i64, to.integer_range().1 as i64);
    Some(match (from_float, to) {
        (false, _) if !is_integer(from) => return None,
        (true, F32) | (false, I64) => Routine::Move,
        (true, Bool) => scalar(|x| f32::from(x != 0.0)),
        (true, F16) => scalar(|x| f16::from_f32(x).to_f32()),
        (true, BF16) => scalar(|x| bf16::from_f32(x).to_f32()),
        (false, F32) => Routine::FromInteger(|x| x as f32),
        (false, Bool) => Routine::FromInteger(|x| f32::from(x != 0)),
        (false, F16) => Routine::FromInteger(|x| f16::from_f32(x as f32).to_f32()),
        _ if is_integer(to) && to.bits() >= 8 => Routine::ToInteger { from_float, range },
        _ => return None,
    })
}

/// The function and its gradient.
fn activation(function: Activation) -> (vector::Unary, vector::Binary) {
    use vector::{Binary as B, Unary as U};
    match function {
        Activation::Relu => (U::Clamp(0.0, f32::INFINITY), B::ReluGrad),
        Activation::Clamp(low, high) => {
            (U::Clamp(low.0 as f32, high.0 as f32), B::ClampGrad(low.0 as f32, high.0 as f32))
        }
        Activation::Sigmoid => (U::Sigmoid, B::SigmoidGrad),
        Activation::Silu => (U::Silu, B::SiluGrad),
        Activation::Gelu => (U::Gelu, B::GeluGrad),
        Activation::GeluTanh => (U::GeluTanh, B::GeluTanhGrad),
    }
}

/// The routine for a node of a group, if its types have one.
pub(crate) fn routine(graph: &Graph, node: &Node) -> Option<Routine> {
    use DType::{Bool, F32, I64};
    Some(match (&node.op, graph.ty(*node.inputs.last()?).dtype) {
        (Op::Unary(function), F32 | Bool) => Routine::Unary(unary(*function)),
        (Op::Binary(function), F32 | Bool) => Routine::Binary(binary(*function)?),
        (Op::Unary(Unary::Neg), I64) => Routine::IntegerUnary(i64::wrapping_neg),
        (Op::Unary(Unary::Abs), I64) => Routine::IntegerUnary(i64::wrapping_abs),
        (Op::Unary(Unary::Sign), I64) => Routine::IntegerUnary(i64::signum),
        (Op::Binary(function), I64) => integer_binary(*function)?,
        (Op::Select, F32 | Bool) => Routine::Select,
        (Op::Reduce(Reduction::Sum, _) | Op::SumTo(_), F32) => Routine::ReduceRows(Kind::Sum),
        (Op::Reduce(Reduction::Max, _), F32) => Routine::ReduceRows(Kind::Max),
        (Op::Broadcast(_), F32) => Routine::FillRows,
        (Op::Select, I64) => Routine::IntegerSelect,
        (&Op::Cast(to), from) => cast(from, to)?,
        (Op::Composite(Composite::Activation(function)), F32) => {
            Routine::Unary(activation(*function).0)
        }
        (Op::Composite(Composite::ActivationGrad(function)), F32) => {
            Routine::Binary(activation(*function).1)
        }
        _ => return None,
    })
}

impl Routine {
    /// Computes `out` from `operands`. All are the bytes of equally many rows.
    pub(super) fn apply(self, isa: whaam_kernels::Isa, [a, b, c]: [&[u8]; 3], out: &mut [u8]) {
        use bytemuck::{cast_slice as view, cast_slice_mut as view_mut};
        fn fill<T: bytemuck::Pod>(out: &mut [u8], value: impl Fn(usize) -> T) {
            view_mut(out).iter_mut().enumerate().for_each(|(at, slot)| *slot = value(at));
        }
        let integer = |operand: &[u8], at: usize| view::<_, i64>(operand)[at];
        let float = |operand: &[u8], at: usize| view::<_, f32>(operand)[at];
        match self {
            Self::Unary(function) => function.apply(isa, Some(view(a)), view_mut(out)),
            Self::Binary(function) => {
                function.apply(isa, [a, b].map(|x| Some(view(x))), view_mut(out))
            }
            Self::ReduceRows(kind) => kind.of_rows(isa, view(a), view_mut(out)),
            Self::FillRows => {
                let width = out.len() / a.len();
                view_mut::<_, f32>(out)
                    .chunks_exact_mut(width)
                    .zip(view(a))
                    .for_each(|(row, &value)| row.fill(value));
            }
            Self::Select => vector::select(isa, view(a), view(b), view(c), view_mut(out)),
            Self::IntegerBinary(function) => {
                fill(out, |at| function(integer(a, at), integer(b, at)))
            }
            Self::IntegerComparison(holds) => {
                fill(out, |at| f32::from(holds(&integer(a, at), &integer(b, at))))
            }
            Self::IntegerSelect => {
                fill(out, |at| integer(if float(a, at) == 0.0 { c } else { b }, at))
            }
            Self::FromInteger(convert) => fill(out, |at| convert(integer(a, at))),
            Self::IntegerUnary(function) => fill(out, |at| function(integer(a, at))),
            Self::ToInteger { from_float, range: (low, high) } => fill(out, |at| {
                let value = if from_float { float(a, at) as i64 } else { integer(a, at) };
                (value.wrapping_sub(low) & high.wrapping_sub(low)).wrapping_add(low)
            }),
            Self::Move => out.copy_from_slice(a),
        }
    }
}

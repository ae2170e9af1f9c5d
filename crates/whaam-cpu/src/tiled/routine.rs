//! The routine that computes each op of a fused group on one tile. An op without one, for its types,
//! is never fused.
//!
//! A register holds integers as `i64`, and floats as `f32`. It holds truth values as the floats 0 and
//! 1, so that logic can use the vectorised float routines. Each routine must give what the reference
//! interpreter gives.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use whaam_ir::{Activation, Binary, Composite, DType, Graph, Node, Op, Reduction, Unary};
use whaam_kernels::Isa;
use whaam_kernels::elementwise::{self, Binary as VectorBinary, Unary as VectorUnary};
use whaam_kernels::reduce::Kind;

use super::convert::IntegerRange;

/// The most arguments of a routine, which Select has.
pub(super) const MAX_ARGUMENTS: usize = 3;

/// A loop over the elements of a tile. Those for floats are vectorised. Integers are rare, so theirs
/// share a few loops that call a function for each element.
#[derive(Clone, Copy)]
pub(crate) enum Routine {
    Unary(VectorUnary),
    Binary(VectorBinary),
    Select,
    /// Gives one element for each row.
    ReduceRows(Kind),
    /// Repeats each element for a whole row.
    FillRows,
    IntegerUnary(fn(i64) -> i64),
    IntegerBinary(fn(i64, i64) -> i64),
    IntegerComparison(fn(&i64, &i64) -> bool),
    IntegerSelect,
    IntegerToFloat(fn(i64) -> f32),
    /// Truncates, and wraps into the range.
    FloatToInteger(IntegerRange),
    WrapInteger(IntegerRange),
    /// A cast that loading has already done.
    Copy,
}

impl Routine {
    /// The routine for a node of `graph`, if its op has one for its types.
    pub fn for_node(graph: &Graph, node: &Node) -> Option<Self> {
        use DType::{Bool, F32, I64};
        // The first operand of a Select is its condition, so the last one tells the type.
        let dtype = graph.ty(*node.inputs.last()?).dtype;
        Some(match (&node.op, dtype) {
            (Op::Unary(function), F32 | Bool) => Self::Unary(float_unary(*function)),
            (Op::Binary(function), F32 | Bool) => Self::Binary(float_binary(*function)?),
            (Op::Select, F32 | Bool) => Self::Select,
            (Op::Composite(Composite::Activation(function)), F32) => {
                Self::Unary(activation(*function))
            }
            (Op::Composite(Composite::ActivationGrad(function)), F32) => {
                Self::Binary(activation_grad(*function))
            }

            (Op::Reduce(Reduction::Sum, _) | Op::SumTo(_), F32) => Self::ReduceRows(Kind::Sum),
            (Op::Reduce(Reduction::Max, _), F32) => Self::ReduceRows(Kind::Max),
            (Op::Broadcast(_), F32) => Self::FillRows,

            (Op::Unary(Unary::Neg), I64) => Self::IntegerUnary(i64::wrapping_neg),
            (Op::Unary(Unary::Abs), I64) => Self::IntegerUnary(i64::wrapping_abs),
            (Op::Unary(Unary::Sign), I64) => Self::IntegerUnary(i64::signum),
            (Op::Binary(function), I64) => integer_binary(*function)?,
            (Op::Select, I64) => Self::IntegerSelect,

            (&Op::Cast(to), from) => cast(from, to)?,
            _ => return None,
        })
    }

    /// Computes `result` from the `arguments` that the op has. All are the bytes of equally many rows.
    pub(super) fn apply(self, isa: Isa, arguments: [&[u8]; MAX_ARGUMENTS], result: &mut [u8]) {
        let floats = |position: usize| cast_slice::<u8, f32>(arguments[position]);
        let integers = |position: usize| cast_slice::<u8, i64>(arguments[position]);
        match self {
            Self::Unary(function) => function.apply(isa, Some(floats(0)), cast_slice_mut(result)),
            Self::Binary(function) => {
                function.apply(isa, [Some(floats(0)), Some(floats(1))], cast_slice_mut(result))
            }
            Self::Select => {
                elementwise::select(isa, floats(0), floats(1), floats(2), cast_slice_mut(result))
            }
            Self::ReduceRows(kind) => kind.of_rows(isa, floats(0), cast_slice_mut(result)),
            Self::FillRows => {
                let values = floats(0);
                let rows: &mut [f32] = cast_slice_mut(result);
                let width = rows.len() / values.len();
                for (row, &value) in rows.chunks_exact_mut(width).zip(values) {
                    row.fill(value);
                }
            }
            Self::IntegerUnary(function) => map(integers(0), result, function),
            Self::IntegerBinary(function) => map_pairs(integers(0), integers(1), result, function),
            Self::IntegerComparison(holds) => {
                map_pairs(integers(0), integers(1), result, |x, y| f32::from(holds(&x, &y)))
            }
            Self::IntegerSelect => {
                let results: &mut [i64] = cast_slice_mut(result);
                let choices = integers(1).iter().zip(integers(2));
                for ((result, &condition), (&if_true, &if_false)) in
                    results.iter_mut().zip(floats(0)).zip(choices)
                {
                    *result = if condition == 0.0 { if_false } else { if_true };
                }
            }
            Self::IntegerToFloat(convert) => map(integers(0), result, convert),
            Self::FloatToInteger(range) => map(floats(0), result, |x| range.wrap(x as i64)),
            Self::WrapInteger(range) => map(integers(0), result, |x| range.wrap(x)),
            Self::Copy => result.copy_from_slice(arguments[0]),
        }
    }
}

fn map<X: Copy, Y: Pod>(xs: &[X], result: &mut [u8], function: impl Fn(X) -> Y) {
    for (result, &x) in cast_slice_mut(result).iter_mut().zip(xs) {
        *result = function(x);
    }
}

fn map_pairs<Z: Pod>(xs: &[i64], ys: &[i64], result: &mut [u8], function: impl Fn(i64, i64) -> Z) {
    for (result, (&x, &y)) in cast_slice_mut(result).iter_mut().zip(xs.iter().zip(ys)) {
        *result = function(x, y);
    }
}

fn float_unary(function: Unary) -> VectorUnary {
    match function {
        Unary::Neg => VectorUnary::Neg,
        Unary::Abs => VectorUnary::Abs,
        Unary::Sqrt => VectorUnary::Sqrt,
        Unary::Exp => VectorUnary::Exp,
        Unary::Tanh => VectorUnary::Tanh,
        Unary::Erf => VectorUnary::Erf,
        Unary::Not => VectorUnary::Not,
        Unary::Floor => VectorUnary::Floor,
        Unary::Ceil => VectorUnary::Ceil,
        Unary::Round | Unary::RoundThrough => VectorUnary::Round,
        Unary::Sin => VectorUnary::Sin,
        Unary::Cos => VectorUnary::Cos,
        _ => VectorUnary::Scalar(function.on_f32()),
    }
}

/// On 0 and 1, And is a multiplication, Or a maximum, and Xor a distance.
fn float_binary(function: Binary) -> Option<VectorBinary> {
    Some(match function {
        Binary::Add => VectorBinary::Add,
        Binary::Sub => VectorBinary::Sub,
        Binary::Mul | Binary::And => VectorBinary::Mul,
        Binary::Div => VectorBinary::Div,
        Binary::Min => VectorBinary::Min,
        Binary::Max | Binary::Or => VectorBinary::Max,
        Binary::Equal => VectorBinary::Equal,
        Binary::Less => VectorBinary::Less,
        Binary::LessEqual => VectorBinary::LessEqual,
        Binary::Rem => VectorBinary::Scalar(|x, y| x % y),
        Binary::Pow => VectorBinary::Scalar(f32::powf),
        Binary::Xor => VectorBinary::Scalar(|x, y| (x - y).abs()),
        Binary::ShiftLeft | Binary::ShiftRight | Binary::Philox => return None,
    })
}

fn activation(function: Activation) -> VectorUnary {
    match function {
        Activation::Relu => VectorUnary::Clamp(0.0, f32::INFINITY),
        Activation::Clamp(low, high) => VectorUnary::Clamp(low.0 as f32, high.0 as f32),
        Activation::Sigmoid => VectorUnary::Sigmoid,
        Activation::Silu => VectorUnary::Silu,
        Activation::Gelu => VectorUnary::Gelu,
        Activation::GeluTanh => VectorUnary::GeluTanh,
    }
}

fn activation_grad(function: Activation) -> VectorBinary {
    match function {
        Activation::Relu => VectorBinary::ReluGrad,
        Activation::Clamp(low, high) => VectorBinary::ClampGrad(low.0 as f32, high.0 as f32),
        Activation::Sigmoid => VectorBinary::SigmoidGrad,
        Activation::Silu => VectorBinary::SiluGrad,
        Activation::Gelu => VectorBinary::GeluGrad,
        Activation::GeluTanh => VectorBinary::GeluTanhGrad,
    }
}

/// None of these can panic: results wrap around, and a division by zero gives 0.
fn integer_binary(function: Binary) -> Option<Routine> {
    let arithmetic: fn(i64, i64) -> i64 = match function {
        Binary::Equal => return Some(Routine::IntegerComparison(i64::eq)),
        Binary::Less => return Some(Routine::IntegerComparison(i64::lt)),
        Binary::LessEqual => return Some(Routine::IntegerComparison(i64::le)),
        Binary::Pow => return None,
        Binary::Add => i64::wrapping_add,
        Binary::Sub => i64::wrapping_sub,
        Binary::Mul => i64::wrapping_mul,
        Binary::Min => i64::min,
        Binary::Max => i64::max,
        Binary::Div => |x, y| if y == 0 { 0 } else { x.wrapping_div(y) },
        Binary::Rem => |x, y| x.checked_rem(y).unwrap_or(0),
        Binary::And => |x, y| x & y,
        Binary::Or => |x, y| x | y,
        Binary::Xor => |x, y| x ^ y,
        Binary::ShiftLeft => |x, y| x.unbounded_shl(shift_distance(y)),
        Binary::ShiftRight => |x, y| x.unbounded_shr(shift_distance(y)),
        Binary::Philox => whaam_ir::philox,
    };
    Some(Routine::IntegerBinary(arithmetic))
}

/// A negative or huge distance shifts all bits out.
fn shift_distance(distance: i64) -> u32 {
    distance.try_into().unwrap_or(i64::BITS)
}

/// Whether an `i64` holds each value of `dtype`.
fn fits_integer_register(dtype: DType) -> bool {
    dtype.is_integer() && dtype != DType::U64
}

/// A register holds each value of `from` exactly, so a cast only has to round or wrap it.
fn cast(from: DType, to: DType) -> Option<Routine> {
    use DType::{BF16, Bool, F16, F32, I64};
    // Integers of fewer than 8 bits can be loaded, but not stored.
    let is_storable_integer = fits_integer_register(to) && to.bits() >= 8;
    if matches!(from, F32 | F16 | BF16 | Bool) {
        let round = |function| Routine::Unary(VectorUnary::Scalar(function));
        Some(match to {
            F32 => Routine::Copy,
            Bool => round(|x| f32::from(x != 0.0)),
            F16 => round(|x| f16::from_f32(x).to_f32()),
            BF16 => Routine::Unary(VectorUnary::RoundToBf16),
            _ if is_storable_integer => Routine::FloatToInteger(IntegerRange::of(to)),
            _ => return None,
        })
    } else if fits_integer_register(from) {
        Some(match to {
            I64 => Routine::Copy,
            F32 => Routine::IntegerToFloat(|x| x as f32),
            Bool => Routine::IntegerToFloat(|x| f32::from(x != 0)),
            F16 => Routine::IntegerToFloat(|x| f16::from_f32(x as f32).to_f32()),
            _ if is_storable_integer => Routine::WrapInteger(IntegerRange::of(to)),
            _ => return None,
        })
    } else {
        None
    }
}

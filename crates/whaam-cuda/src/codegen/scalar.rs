//! Elementwise ops as CUDA expressions.
//!
//! Each must mean what it does in the reference interpreter, also where C++ leaves the result
//! undefined: integers wrap around, a division by zero gives 0, and a long shift loses all bits.
//! Functions such as `sum` and `to_integer` are in `prelude.cu`.

use whaam_ir::{Binary, DType, Graph, Node, Op, Reduction, Unary};

/// The C type of `dtype`, if kernels can load and store it.
fn c_type(dtype: DType) -> Option<&'static str> {
    Some(match dtype {
        DType::Bool => "bool",
        DType::U8 => "unsigned char",
        DType::U16 => "unsigned short",
        DType::U32 => "unsigned",
        DType::U64 => "u64",
        DType::I8 => "signed char",
        DType::I16 => "short",
        DType::I32 => "int",
        DType::I64 => "i64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "float",
        DType::F64 => "double",
        _ => return None,
    })
}

/// The C type of a value that a kernel handles.
pub(crate) fn type_name(dtype: DType) -> &'static str {
    c_type(dtype).expect("only types with a name have kernels")
}

/// Whether kernels do arithmetic in this type. An earlier pass widens the narrow ones.
pub(crate) fn is_arithmetic(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::I64)
}

/// Whether [`apply`] can express an elementwise `node`.
pub(crate) fn can_express(graph: &Graph, node: &Node) -> bool {
    let from = graph.ty(node.inputs[0]).dtype;
    let to = graph.ty(node.outputs[0]).dtype;
    let have_c_types = c_type(from).is_some() && c_type(to).is_some();
    match node.op {
        Op::Select => have_c_types,
        // The cast goes by way of f32, so a wider number would be rounded twice.
        Op::Cast(_) if to.is_half() => have_c_types && (from == DType::F32 || from.size() <= 2),
        // A float goes by way of i64, which lacks the upper half of u64's range.
        Op::Cast(_) => have_c_types && !(from.is_float() && to == DType::U64),
        _ => is_arithmetic(from) || from == DType::Bool,
    }
}

/// An elementwise core op on `operands`, of which the first has the type `dtype`. The operands must
/// be variables, since the result may repeat them and adds no brackets.
pub(crate) fn apply(op: &Op, dtype: DType, operands: &[String]) -> String {
    match (op, operands) {
        (&Op::Unary(function), [x]) => unary(function, dtype, x),
        (&Op::Binary(function), [x, y]) => binary(function, dtype, x, y),
        (&Op::Cast(to), [x]) => cast(x, dtype, to),
        (Op::Select, [condition, x, y]) => format!("{condition} ? {x} : {y}"),
        _ => unreachable!("{} is not elementwise", op.name()),
    }
}

/// `value`, of the type `from`, converted to the type `to`.
pub(crate) fn cast(value: &str, from: DType, to: DType) -> String {
    let value = if from.is_half() { format!("to_float({value})") } else { value.into() };
    let target_type = type_name(to);
    if to.is_half() {
        format!("to_{target_type}({value})")
    } else if from.is_float() && to.is_integer() {
        format!("({target_type})to_integer({value})")
    } else {
        format!("({target_type}){value}")
    }
}

/// `value`, of the type `from`, as the type `to`, which may be the same.
pub(crate) fn convert(value: &str, from: DType, to: DType) -> String {
    if from == to { value.into() } else { cast(value, from, to) }
}

/// A call of a function from C's `math.h`, such as `exp`, or `expf` for f32.
fn math_call(name: &str, dtype: DType, arguments: &[&str]) -> String {
    let suffix = if dtype == DType::F32 { "f" } else { "" };
    format!("{name}{suffix}({})", arguments.join(", "))
}

fn unary(function: Unary, dtype: DType, x: &str) -> String {
    match function {
        Unary::Not => format!("!{x}"),
        // The last case keeps a NaN, and the sign of a zero.
        Unary::Sign => format!("{x} > 0 ? 1 : {x} < 0 ? -1 : {x}"),
        Unary::Neg if dtype.is_float() => format!("-{x}"),
        Unary::Neg => format!("-(u64){x}"),
        Unary::Abs if dtype.is_float() => math_call("fabs", dtype, &[x]),
        Unary::Abs => format!("{x} < 0 ? -(u64){x} : {x}"),
        // Unlike C's `round`, this takes a tie to the even neighbour.
        Unary::Round | Unary::RoundThrough => math_call("rint", dtype, &[x]),
        // The others are named as in C.
        _ => math_call(&format!("{function:?}").to_lowercase(), dtype, &[x]),
    }
}

fn binary(function: Binary, dtype: DType, x: &str, y: &str) -> String {
    let is_float = dtype.is_float();
    match function {
        Binary::Add => combine(Reduction::Sum, x, y),
        Binary::Mul => combine(Reduction::Product, x, y),
        Binary::Max => combine(Reduction::Max, x, y),
        Binary::Min => combine(Reduction::Min, x, y),
        Binary::Sub if is_float => format!("{x} - {y}"),
        Binary::Sub => format!("(u64){x} - {y}"),
        Binary::Div if is_float => format!("{x} / {y}"),
        // Dividing the lowest integer by -1 would overflow.
        Binary::Div => format!("{y} == 0 ? 0 : {y} == -1 ? -(u64){x} : {x} / {y}"),
        Binary::Rem if is_float => math_call("fmod", dtype, &[x, y]),
        Binary::Rem => format!("{y} == 0 || {y} == -1 ? 0 : {x} % {y}"),
        // Exporters write the squares of norms and the cube of GELU as powers, and `pow` is slow.
        Binary::Pow if is_float => {
            let general = math_call("pow", dtype, &[x, y]);
            format!("{y} == 2 ? {x} * {x} : {y} == 3 ? {x} * {x} * {x} : {general}")
        }
        Binary::Pow => format!("power({x}, {y})"),
        Binary::Equal => format!("{x} == {y}"),
        Binary::Less => format!("{x} < {y}"),
        Binary::LessEqual => format!("{x} <= {y}"),
        Binary::And => format!("{x} & {y}"),
        Binary::Or => format!("{x} | {y}"),
        Binary::Xor => format!("{x} ^ {y}"),
        Binary::ShiftLeft => format!("(u64){y} < 64 ? (u64){x} << {y} : 0"),
        Binary::ShiftRight => format!("{x} >> ((u64){y} < 64 ? {y} : 63)"),
        Binary::Philox => format!("philox({x}, {y})"),
    }
}

/// One step of `reduction`, on two expressions.
pub(crate) fn combine(reduction: Reduction, x: &str, y: &str) -> String {
    let function = match reduction {
        Reduction::Sum => "sum",
        Reduction::Product => "product",
        Reduction::Max => "larger",
        Reduction::Min => "smaller",
    };
    format!("{function}({x}, {y})")
}

/// The value that `reduction` starts from, which changes no result.
pub(crate) fn identity(reduction: Reduction, dtype: DType) -> &'static str {
    match reduction {
        Reduction::Sum => "0",
        Reduction::Product => "1",
        Reduction::Max if dtype.is_float() => "-INF",
        Reduction::Min if dtype.is_float() => "INF",
        Reduction::Max => "(i64)(1ull << 63)",
        Reduction::Min => "(i64)(~0ull >> 1)",
    }
}

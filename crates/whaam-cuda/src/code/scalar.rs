//! Elementwise ops as expressions, which mean what they do in the reference interpreter.

use whaam_ir::{Binary, DType, Graph, Node, Op, Reduction, Unary};

fn stored_type(dtype: DType) -> Option<&'static str> {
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

pub(crate) fn type_name(dtype: DType) -> &'static str {
    stored_type(dtype).expect("only types with a name have kernels")
}

/// Whether kernels do arithmetic in this type. An earlier pass widens the narrow ones.
pub(crate) fn is_arithmetic(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::I64)
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Whether [`apply`] can express an elementwise `node`.
pub(crate) fn can_express(graph: &Graph, node: &Node) -> bool {
    let (from, to) = (graph.ty(node.inputs[0]).dtype, graph.ty(node.outputs[0]).dtype);
    let are_stored = stored_type(from).and(stored_type(to)).is_some();
    match node.op {
        Op::Select => are_stored,
        // By way of f32, a wider number would be rounded twice.
        Op::Cast(_) if is_half(to) => are_stored && (from == DType::F32 || from.size() <= 2),
        Op::Cast(_) => are_stored && !(from.is_float() && to == DType::U64),
        _ => is_arithmetic(from) || from == DType::Bool,
    }
}

pub(crate) fn cast(x: &str, from: DType, to: DType) -> String {
    let x = if is_half(from) { format!("to_float({x})") } else { x.into() };
    match to {
        _ if is_half(to) => format!("to_{}({x})", type_name(to)),
        _ if from.is_float() && to.is_integer() => format!("({})to_integer({x})", type_name(to)),
        _ => format!("({}){x}", type_name(to)),
    }
}

/// A call of the C function `name`, in its form for `dtype`.
fn call(name: &str, dtype: DType, arguments: &[&str]) -> String {
    format!("{name}{}({})", if dtype == DType::F32 { "f" } else { "" }, arguments.join(", "))
}

fn unary(function: Unary, dtype: DType, x: &str) -> String {
    use Unary::*;
    match function {
        Not => format!("!{x}"),
        Sign => format!("{x} > 0 ? 1 : {x} < 0 ? -1 : {x}"),
        Neg if dtype.is_float() => format!("-{x}"),
        Neg => format!("-(u64){x}"),
        Abs if dtype.is_float() => call("fabs", dtype, &[x]),
        Abs => format!("{x} < 0 ? -(u64){x} : {x}"),
        Round | RoundThrough => call("rint", dtype, &[x]),
        // The others have their names in C.
        _ => call(&format!("{function:?}").to_lowercase(), dtype, &[x]),
    }
}

fn binary(function: Binary, dtype: DType, x: &str, y: &str) -> String {
    use Binary::*;
    let is_float = dtype.is_float();
    match function {
        Add => combine(Reduction::Sum, x, y),
        Mul => combine(Reduction::Product, x, y),
        Max => combine(Reduction::Max, x, y),
        Min => combine(Reduction::Min, x, y),
        Sub if is_float => format!("{x} - {y}"),
        Sub => format!("(u64){x} - {y}"),
        Div if is_float => format!("{x} / {y}"),
        Div => format!("{y} == 0 ? 0 : {y} == -1 ? -(u64){x} : {x} / {y}"),
        Rem if is_float => call("fmod", dtype, &[x, y]),
        Rem => format!("{y} == 0 || {y} == -1 ? 0 : {x} % {y}"),
        Pow if is_float => format!(
            "{y} == 2 ? {x} * {x} : {y} == 3 ? {x} * {x} * {x} : {}",
            call("pow", dtype, &[x, y])
        ),
        Pow => format!("power({x}, {y})"),
        Equal => format!("{x} == {y}"),
        Less => format!("{x} < {y}"),
        LessEqual => format!("{x} <= {y}"),
        And => format!("{x} & {y}"),
        Or => format!("{x} | {y}"),
        Xor => format!("{x} ^ {y}"),
        ShiftLeft => format!("(u64){y} < 64 ? (u64){x} << {y} : 0"),
        ShiftRight => format!("{x} >> ((u64){y} < 64 ? {y} : 63)"),
        Philox => format!("philox({x}, {y})"),
    }
}

/// An elementwise core op on variables, of which the first has type `dtype`.
pub(crate) fn apply(op: &Op, dtype: DType, operands: &[String]) -> String {
    match (op, operands) {
        (&Op::Unary(function), [x]) => unary(function, dtype, x),
        (&Op::Binary(function), [x, y]) => binary(function, dtype, x, y),
        (&Op::Cast(to), [x]) => cast(x, dtype, to),
        (Op::Select, [condition, x, y]) => format!("{condition} ? {x} : {y}"),
        _ => unreachable!("{} is not elementwise", op.name()),
    }
}

pub(crate) fn combine(reduction: Reduction, x: &str, y: &str) -> String {
    let function = match reduction {
        Reduction::Sum => "sum",
        Reduction::Product => "product",
        Reduction::Max => "larger",
        Reduction::Min => "smaller",
    };
    format!("{function}({x}, {y})")
}

/// The value that changes nothing.
pub(crate) fn neutral(reduction: Reduction, dtype: DType) -> &'static str {
    match (reduction, dtype.is_float()) {
        (Reduction::Sum, _) => "0",
        (Reduction::Product, _) => "1",
        (Reduction::Max, true) => "-INF",
        (Reduction::Min, true) => "INF",
        (Reduction::Max, false) => "(i64)(1ull << 63)",
        (Reduction::Min, false) => "(i64)(~0ull >> 1)",
    }
}

//! Lowers ONNX ops to core ops, by domain and op type.

mod control;
mod elementwise;
mod graphcore;
mod index;
mod linear;
mod loss;
mod normalize;
mod recurrent;
mod reduce;
mod shape;
mod window;

use whaam_ir::{Activation, Binary, Reduction, Result, Unary, Val, bail};

use crate::gradient;
use crate::node::Node;
use crate::proto::text;

/// The node's leading outputs.
pub(crate) fn lower<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    match text(&n.proto.domain) {
        "" | "ai.onnx" => standard(n),
        "ai.graphcore" => Ok(vec![graphcore::lower(n)?]),
        gradient::DOMAIN => gradient::lower(n),
        domain => {
            bail!(Unsupported, "the op {} of the domain '{domain}' is not supported", n.op_type())
        }
    }
}

fn standard<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    use elementwise::{binary, unary, variadic};
    Ok(vec![match n.op_type() {
        "Abs" => unary(n, Unary::Abs)?,
        "Ceil" => unary(n, Unary::Ceil)?,
        "Cos" => unary(n, Unary::Cos)?,
        "Erf" => unary(n, Unary::Erf)?,
        "Exp" => unary(n, Unary::Exp)?,
        "Floor" => unary(n, Unary::Floor)?,
        "Log" => unary(n, Unary::Log)?,
        "Neg" => unary(n, Unary::Neg)?,
        "Not" => unary(n, Unary::Not)?,
        "Round" => unary(n, Unary::Round)?,
        "Sigmoid" => unary(n, Activation::Sigmoid)?,
        "Sign" => unary(n, Unary::Sign)?,
        "Sin" => unary(n, Unary::Sin)?,
        "Sqrt" => unary(n, Unary::Sqrt)?,
        "Tanh" => unary(n, Unary::Tanh)?,
        "Reciprocal" => 1.0 / n.input(0)?,
        "IsNaN" => !n.input(0)?.equal(n.input(0)?),
        "Identity" => n.input(0)?,

        "Add" => binary(n, Binary::Add)?,
        "And" => binary(n, Binary::And)?,
        "Div" => binary(n, Binary::Div)?,
        "Equal" => binary(n, Binary::Equal)?,
        "Less" => binary(n, Binary::Less)?,
        "LessOrEqual" => binary(n, Binary::LessEqual)?,
        "Mul" => binary(n, Binary::Mul)?,
        "Or" => binary(n, Binary::Or)?,
        "Sub" => binary(n, Binary::Sub)?,
        "Greater" => n.input(1)?.less(n.input(0)?),
        "GreaterOrEqual" => n.input(1)?.binary(Binary::LessEqual, n.input(0)?),
        "Xor" => !binary(n, Binary::Equal)?,
        "Mod" => elementwise::modulo(n)?,
        "Pow" => elementwise::power(n)?,
        "Max" => variadic(n, Binary::Max)?,
        "Min" => variadic(n, Binary::Min)?,
        "Sum" => variadic(n, Binary::Add)?,
        "Mean" => variadic(n, Binary::Add)? / n.inputs.len() as f64,
        "Where" => n.input(0)?.select(n.input(1)?, n.input(2)?),
        "Cast" | "CastLike" => elementwise::cast(n)?,

        "Clip" => elementwise::clip(n)?,
        "Dropout" => return elementwise::dropout(n),
        "Elu" => elementwise::elu(n)?,
        "Gelu" => elementwise::gelu(n)?,
        "HardSigmoid" => {
            elementwise::hard_sigmoid(n.input(0)?, n.float("alpha", 0.2)?, n.float("beta", 0.5)?)
        }
        "HardSwish" => n.input(0)? * elementwise::hard_sigmoid(n.input(0)?, 1.0 / 6.0, 0.5),
        "LeakyRelu" => elementwise::leaky(n.input(0)?, n.input(0)? * n.float("alpha", 0.01)?),
        "PRelu" => elementwise::leaky(n.input(0)?, n.input(0)? * n.input(1)?),
        "Relu" => elementwise::relu(n.input(0)?),
        "Softplus" => n.input(0)?.softplus(),

        "Concat" => shape::concat(n)?,
        "Constant" => shape::constant(n)?,
        "ConstantOfShape" => shape::constant_of_shape(n)?,
        "Expand" => shape::expand(n)?,
        "Flatten" => shape::flatten(n)?,
        "Range" => shape::range(n)?,
        "Reshape" => shape::reshape(n)?,
        "Shape" => shape::shape(n)?,
        "Size" => n.b.dim_value(whaam_ir::element_count(&n.input(0)?.shape())),
        "Squeeze" => shape::squeeze(n)?,
        "Transpose" => shape::transpose(n)?,
        "Unsqueeze" => shape::unsqueeze(n)?,

        "Gather" => index::gather(n)?,
        "GatherElements" => index::gather_elements(n)?,
        "GatherND" => index::gather_nd(n)?,
        "Pad" => index::pad(n)?,
        "Slice" => index::slice(n)?,
        "Split" => return index::split(n),

        "ArgMax" => reduce::arg_max(n)?,
        "CumSum" => reduce::cumulative_sum(n)?,
        "GlobalAveragePool" => reduce::global_pool(n, Val::mean)?,
        "GlobalMaxPool" => reduce::global_pool(n, |x, axes| x.reduce(Reduction::Max, axes))?,
        "ReduceMax" => reduce::reduce(n, 18, |x, axes| x.reduce(Reduction::Max, axes))?,
        "ReduceMean" => reduce::reduce(n, 18, Val::mean)?,
        "ReduceMin" => reduce::reduce(n, 18, |x, axes| x.reduce(Reduction::Min, axes))?,
        "ReduceProd" => reduce::reduce(n, 18, |x, axes| x.reduce(Reduction::Product, axes))?,
        "ReduceSum" => reduce::reduce(n, 13, Val::sum)?,

        "Gemm" => linear::gemm(n)?,
        "MatMul" => linear::matmul(n)?,
        "AveragePool" => window::average_pool(n)?,
        "Conv" => window::conv(n)?,
        "MaxPool" => window::max_pool(n)?,
        "BatchNormalization" => normalize::batch_norm(n)?,
        "LayerNormalization" => return normalize::layer_norm(n),
        "LogSoftmax" => normalize::over_rows(n, whaam_ir::Composite::LogSoftmax)?,
        "Softmax" => normalize::over_rows(n, whaam_ir::Composite::Softmax)?,
        "SoftmaxCrossEntropyLoss" => return loss::softmax_cross_entropy(n),
        "LSTM" => return recurrent::lstm(n),
        "GRU" => return recurrent::gru(n),
        "If" => return control::branch(n),
        other => bail!(Unsupported, "the op {other} is not supported"),
    }])
}

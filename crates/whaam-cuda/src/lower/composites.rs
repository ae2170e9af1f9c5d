//! Composites that are one kernel. Most are generated from their decompositions.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{Composite, Reduction, Result, bail};

use super::group::{Group, compute, traced};
use super::reduce::{Domain, emit_reduction};
use super::{Binder, attention, emit, recurrent, window};
use crate::code::{Code, put};

const CROSS_ENTROPY: &str = include_str!("../../kernels/cross_entropy.cu");

pub(super) fn lower(b: &mut Binder<'_>, composite: &Composite) -> Result<Vec<View>> {
    use Composite::*;
    let targets = match composite {
        Softmax | GuardedSoftmax | LogSoftmax => vec![over(b, 0)],
        SoftmaxGrad => vec![over(b, 1)],
        LayerNorm { .. } => (0..3).map(|position| b.output(position)).collect(),
        LayerNormGrad { .. } => vec![over(b, 4)],
        Adam => {
            let order = b.input(0).order();
            (0..3)
                .map(|at| b.overwritable(at, at, &order).unwrap_or_else(|| b.output_in(at, &order)))
                .collect()
        }
        CrossEntropy | CrossEntropyGrad => return Ok(vec![cross_entropy(b)]),
        &Attention(form) => return Ok(attention::forward(b, form)),
        &AttentionGrad(form) => return attention::backward(b, form),
        MaxPool(window) => return window::max_pool(b, window),
        MaxPoolGrad { window, .. } => return Ok(vec![window::max_pool_grad(b, window)?]),
        Lstm => return recurrent::lstm(b),
        LstmGrad => return recurrent::lstm_grad(b),
        Gru => return recurrent::gru(b),
        GruGrad => return recurrent::gru_grad(b),
        _ => bail!(Internal, "{composite:?} has no kernel"),
    };
    // These read the gradient before it is overwritten.
    let sums = if matches!(composite, LayerNormGrad { .. }) {
        scale_and_bias_grads(b)?
    } else {
        Vec::new()
    };
    compute(b, &b.node.op.name(), [&b.inputs(), &targets], |builder, inputs| {
        Ok(composite.decompose(builder, inputs)?[..targets.len()].into())
    })?;
    Ok([targets, sums].concat())
}

/// Row-major memory for the first output: that of the input at `position`, if it is free.
fn over(b: &mut Binder<'_>, position: usize) -> View {
    b.overwritable(position, 0, &row_major(b.input(position).rank())).unwrap_or_else(|| b.output(0))
}

fn scale_and_bias_grads(b: &mut Binder<'_>) -> Result<Vec<View>> {
    let (inputs, outputs) = (b.inputs(), vec![b.output(1), b.output(2)]);
    let terms = traced(&inputs, |_, x| Ok(vec![x[4] * ((x[0] - x[2]) * x[3]), x[4]]))?;
    let (terms, shape) = (Group::new(b, &terms, &inputs)?, &inputs[0].shape);
    let one_row = [&vec![1; shape.len() - 1], &outputs[0].shape[..]].concat();
    let targets = Vec::from_iter(outputs.iter().map(|output| output.broadcast(&one_row)));
    let domain = Domain { shape, order: &row_major(shape.len()), operands: &terms.operands() };
    emit_reduction(b, ("LayerNormGrad", Reduction::Sum), domain, &targets, &|code, at| {
        terms.results(code, at)
    });
    Ok(outputs)
}

/// The loss, or with a third input its gradient.
fn cross_entropy(b: &mut Binder<'_>) -> View {
    let inputs = Vec::from_iter((0..b.node.inputs.len()).map(|position| b.dense_input(position)));
    let (mut code, output, width) = (Code::using(CROSS_ENTROPY), over(b, 0), inputs[0].width());
    let (row, width) = (code.row(inputs[0].count() / width, width), code.int(width));
    let common = format!(
        "{} + {row} * {width}, {}[{row}]",
        code.pointer(&inputs[0]),
        code.pointer(&inputs[1])
    );
    let result = code.target(&output);
    match inputs.get(2).map(|dloss| code.pointer(dloss)) {
        None => put!(code, "cross_entropy({common}, {result} + {row}, {width}, lane, lanes);"),
        Some(dloss) => put!(
            code,
            "cross_entropy_grad({common}, {dloss}[{row}], {result} + {row} * {width}, {width}, lane, lanes);"
        ),
    }
    emit(b, &b.node.op.name(), code);
    output
}

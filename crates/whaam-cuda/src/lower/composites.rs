//! Chooses the kernel of each composite. Softmax, the norms and Adam need no CUDA written for them:
//! their decompositions are fused into one kernel.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{Composite, Reduction, Result, bail};

use super::fusion::{self, Fusion};
use super::reduce::{Terms, emit_reduction};
use super::window::pool;
use super::{Binder, attention, emit, narrow, recurrent};
use crate::codegen::{Code, cuda};

const CROSS_ENTROPY_LIBRARY: &str = include_str!("../../kernels/cross_entropy.cu");

/// Adds the kernels of the current node, which is `composite`, and returns where its outputs are.
pub(super) fn lower(binder: &mut Binder<'_>, composite: &Composite) -> Result<Vec<View>> {
    match composite {
        Composite::Softmax | Composite::GuardedSoftmax | Composite::LogSoftmax => {
            let y = output_over_input(binder, 0);
            fuse_decomposition(binder, composite, vec![y])
        }
        Composite::SoftmaxGrad => {
            let dx = output_over_input(binder, 1);
            fuse_decomposition(binder, composite, vec![dx])
        }
        Composite::LayerNorm { .. } => {
            let y = narrow::output_in(binder, 0, &row_major(binder.input(0).rank()));
            let outputs = vec![y, binder.output(1), binder.output(2)];
            fuse_decomposition(binder, composite, outputs)
        }
        Composite::LayerNormGrad { .. } => layer_norm_grad(binder, composite),
        Composite::Adam => adam(binder),
        Composite::CrossEntropy | Composite::CrossEntropyGrad => Ok(vec![cross_entropy(binder)]),
        Composite::Attention(options) => Ok(attention::forward(binder, *options)),
        Composite::AttentionGrad(options) => attention::backward(binder, *options),
        Composite::MaxPool(window) => pool::max_pool(binder, window),
        Composite::MaxPoolGrad { window, .. } => Ok(vec![pool::max_pool_grad(binder, window)?]),
        Composite::Lstm => recurrent::lstm(binder),
        Composite::LstmGrad => recurrent::lstm_grad(binder),
        Composite::Gru => recurrent::gru(binder),
        Composite::GruGrad => recurrent::gru_grad(binder),
        _ => bail!(Internal, "{composite:?} has no kernel"),
    }
}

/// Row-major memory for the first output: that of the input at `position`, if it may be overwritten.
fn output_over_input(binder: &mut Binder<'_>, position: usize) -> View {
    let order = row_major(binder.input(position).rank());
    binder.overwritable(position, 0, &order).unwrap_or_else(|| binder.output(0))
}

/// Adds one kernel that writes the first outputs of `composite` to `targets`, and returns those.
fn fuse_decomposition(
    binder: &mut Binder<'_>,
    composite: &Composite,
    targets: Vec<View>,
) -> Result<Vec<View>> {
    let name = binder.node.op.name();
    fusion::emit_formula(binder, &name, &binder.inputs(), &targets, &|builder, inputs| {
        let mut outputs = composite.decompose(builder, inputs)?;
        outputs.truncate(targets.len());
        Ok(outputs)
    })?;
    Ok(targets)
}

/// Updates the weight and both moments, in place where that is allowed.
fn adam(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let order = binder.input(0).order();
    let mut targets = Vec::new();
    for position in 0..3 {
        let in_place = binder.overwritable(position, position, &order);
        targets.push(in_place.unwrap_or_else(|| binder.output_in(position, &order)));
    }
    fuse_decomposition(binder, &Composite::Adam, targets)
}

/// The input's gradient reduces along rows, and those of the scale and the bias along columns. So they
/// take a kernel each.
fn layer_norm_grad(binder: &mut Binder<'_>, composite: &Composite) -> Result<Vec<View>> {
    const DY: usize = 4;
    let dx = narrow::output_over(binder, DY, 0, &row_major(binder.input(DY).rank()));
    // These come first, because they read dy, which dx may overwrite.
    let scale_and_bias = scale_and_bias_grads(binder)?;
    let mut outputs = fuse_decomposition(binder, composite, vec![dx])?;
    outputs.extend(scale_and_bias);
    Ok(outputs)
}

/// Sums `dy * normalised x` and `dy` over all rows.
fn scale_and_bias_grads(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let inputs = binder.inputs();
    let outputs = vec![binder.output(1), binder.output(2)];
    let fusion = Fusion::of_formula(binder, &inputs, &|_, inputs| {
        let &[x, _scale, mean, inverse_deviation, dy] = inputs else {
            unreachable!("LayerNormGrad has five inputs")
        };
        Ok(vec![dy * ((x - mean) * inverse_deviation), dy])
    })?;

    let shape = &inputs[0].shape;
    let mut one_row = vec![1; shape.len() - 1];
    one_row.extend(&outputs[0].shape);
    let targets: Vec<_> = outputs.iter().map(|output| output.broadcast(&one_row)).collect();
    let terms = Terms {
        shape,
        order: &row_major(shape.len()),
        mergeable: &fusion.operands(),
        values: &|code, position| fusion.outputs_at(code, position),
    };
    emit_reduction(binder, "LayerNormGrad", Reduction::Sum, &terms, &targets);
    Ok(outputs)
}

/// The loss of each row of logits, or with a third input the gradient of the logits.
fn cross_entropy(binder: &mut Binder<'_>) -> View {
    let input_count = binder.node.inputs.len();
    let inputs: Vec<_> = (0..input_count).map(|position| binder.dense_input(position)).collect();
    let output = output_over_input(binder, 0);

    let mut code = Code::with_library(CROSS_ENTROPY_LIBRARY);
    let width = inputs[0].width();
    let row = code.lanes_per_row(inputs[0].count() / width, width);
    let width = code.pass_int(width);
    let logits = format!("{} + {row} * {width}", code.pointer(&inputs[0]));
    let label = format!("{}[{row}]", code.pointer(&inputs[1]));
    let result = code.pointer_mut(&output);
    if let Some(loss_gradients) = inputs.get(2) {
        let dloss = format!("{}[{row}]", code.pointer(loss_gradients));
        let dlogits = format!("{result} + {row} * {width}");
        cuda!(
            code,
            "cross_entropy_grad({logits}, {label}, {dloss}, {dlogits}, {width}, lane, lanes);"
        );
    } else {
        cuda!(code, "cross_entropy({logits}, {label}, {result} + {row}, {width}, lane, lanes);");
    }
    emit(binder, &binder.node.op.name(), code);
    output
}

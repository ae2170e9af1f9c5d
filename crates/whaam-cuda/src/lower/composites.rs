//! Chooses the kernel of each composite. Softmax, the norms and Adam need no CUDA written for them:
//! their decompositions are fused into one kernel.

use whaam_compile::MAX_WIDTH_BESIDE_SUMS;
use whaam_compile::bind::{View, row_major};
use whaam_ir::{Composite, Result, bail};

use super::window::pool;
use super::{Binder, attention, cross_entropy, fusion, narrow, quantized, recurrent, rotary};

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
        Composite::ProjectedLoss(form) => Ok(cross_entropy::projected(binder, form.gradients)),
        Composite::CrossEntropy => Ok(vec![cross_entropy::loss(binder)]),
        Composite::CrossEntropyGrad => Ok(vec![cross_entropy::gradient(binder)]),
        Composite::Attention(options) => Ok(attention::forward(binder, *options)),
        Composite::AttentionGrad(options) => attention::backward(binder, *options),
        Composite::Rotary(form) => Ok(vec![rotary::lower(binder, *form)?]),
        Composite::QuantizedMatMul(format) => Ok(vec![quantized::matmul(binder, *format)]),
        Composite::QuantizedMatMulGrad(format) => {
            Ok(vec![quantized::input_gradient(binder, *format)])
        }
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

/// Adds one kernel that writes the first outputs of `composite` to `targets`, and returns those. It
/// leaves out further outputs that nothing reads.
fn fuse_decomposition(
    binder: &mut Binder<'_>,
    composite: &Composite,
    targets: Vec<View>,
) -> Result<Vec<View>> {
    let name = binder.node.op.name();
    let wanted: Vec<_> =
        (0..targets.len()).filter(|&position| position == 0 || binder.is_read(position)).collect();
    let written: Vec<_> = wanted.iter().map(|&position| targets[position].clone()).collect();
    fusion::emit_formula(binder, &name, &binder.inputs(), &written, &|builder, inputs| {
        let outputs = composite.decompose(builder, inputs)?;
        Ok(wanted.iter().map(|&position| outputs[position]).collect())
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

/// The input's gradient reduces along rows, and those of the scale and the bias along columns. One
/// kernel does both, unless the rows are too long for its registers.
fn layer_norm_grad(binder: &mut Binder<'_>, composite: &Composite) -> Result<Vec<View>> {
    const DY: usize = 4;
    let dx = narrow::output_over(binder, DY, 0, &row_major(binder.input(DY).rank()));
    if dx.width() <= MAX_WIDTH_BESIDE_SUMS {
        let outputs = vec![dx, binder.output(1), binder.output(2)];
        return fuse_decomposition(binder, composite, outputs);
    }
    // These come first, because they read dy, which dx may overwrite.
    let scale_and_bias = scale_and_bias_grads(binder, composite)?;
    let mut outputs = fuse_decomposition(binder, composite, vec![dx])?;
    outputs.extend(scale_and_bias);
    Ok(outputs)
}

/// Adds the sums over all rows that are the last two outputs of `gradient`.
fn scale_and_bias_grads(binder: &mut Binder<'_>, gradient: &Composite) -> Result<Vec<View>> {
    let outputs = vec![binder.output(1), binder.output(2)];
    fusion::emit_formula(
        binder,
        "LayerNormGrad",
        &binder.inputs(),
        &outputs,
        &|builder, inputs| Ok(gradient.decompose(builder, inputs)?.split_off(1)),
    )?;
    Ok(outputs)
}

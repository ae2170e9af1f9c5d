//! Depthwise convolutions, in which each channel has one filter. As matmuls they would have a single
//! column each, so these kernels sum over the taps directly.

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{Dim, Reduction, Result, Window};

use super::{Direction, Taps};
use crate::codegen::Code;
use crate::lower::reduce::{Terms, emit_reduction};
use crate::lower::{Binder, emit, matmul};

/// Whether a convolution with a weight of `[outputs, inputs of a group, taps...]` is depthwise.
pub(super) fn is_depthwise(weight_shape: &[Dim], groups: usize) -> bool {
    weight_shape[0].size() == Some(groups) && weight_shape[1] == Dim::ONE
}

/// The weight's layout. Channels come last, because neighbouring threads have neighbouring channels.
pub(super) fn weight_order(rank: usize) -> Vec<usize> {
    (2..rank).chain([1, 0]).collect()
}

/// The convolution, or in the other `direction` the gradient of its input.
pub(super) fn convolve(
    binder: &mut Binder<'_>,
    window: &Window,
    direction: Direction,
) -> Result<View> {
    let source = binder.input(0);
    let weight = binder.input(1);
    let output = matmul::output_over_addend(binder, &channels_last(source.rank()));
    let addend = matmul::addend(binder, &output);

    let taps = Taps::new(window, direction, &source.shape)?;
    let code = taps.sum_kernel(&output, addend.as_ref(), &|code, tap| {
        let channel = tap.in_source[1].clone();
        let in_weight = [&[channel, "0".into()], &tap.in_window[..]].concat();
        format!("{} * {}", code.element(&source, &tap.in_source), code.element(&weight, &in_weight))
    });
    emit(binder, &format!("{} depthwise", binder.node.op.name()), code);
    Ok(output)
}

/// The weight's gradient. It is a reduction of `x * dy` over `[channel, example, taps...,
/// positions...]` that keeps the channel and the taps.
pub(super) fn weight_grad(binder: &mut Binder<'_>, window: &Window) -> Result<View> {
    let x = binder.input(0);
    let dy = binder.input(1);
    let taps = Taps::new(window, Direction::ToInput, &x.shape)?;
    let rank = window.len() + 2;
    let dw = binder.output_in(0, &weight_order(rank));

    let shape = [&[dy.shape[1], dy.shape[0]], &dw.shape[2..], &dy.shape[2..]].concat();
    let channel_innermost: Vec<_> = (1..shape.len()).chain([0]).collect();
    // The weight's second axis has length 1, and stands for the examples here.
    let target = binder.reshaped(&dw, &[dw.shape.clone(), vec![1; window.len()]].concat());

    let term_at = |code: &mut Code, position: &[String]| {
        let channel = position[0].clone();
        let example = position[1].clone();
        let in_dy = [&[example, channel], &position[rank..]].concat();
        let tap = taps.follow(code, position[2..rank].to_vec(), &in_dy);
        let input = code.element(&x, &tap.in_source);
        let gradient = code.element(&dy, &in_dy);
        vec![format!("{} ? {input} * {gradient} : 0", tap.is_inside)]
    };
    let terms =
        Terms { shape: &shape, order: &channel_innermost, mergeable: &[], values: &term_at };
    emit_reduction(binder, "ConvWeightGrad depthwise", Reduction::Sum, &terms, &[target]);
    Ok(dw)
}

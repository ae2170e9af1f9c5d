//! Graphcore's variants of three layers: the norms, dropout and the LSTM.

use whaam_ir::{Composite, DType, Dim, Result, Val, ensure};

use super::may_have_shape;
use crate::import::node::Node;
use crate::ops::index::sequence_lengths;
use crate::ops::normalize::{NormKind, RunningVariance, batch_norm, standardized};
use crate::ops::random::apply_dropout;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "BatchNormalization" 1 Exact => unbiased_batch_norm(n)?;
    "GroupNormalization" 1 Exact Wide => group_norm(n)?;
    "ShapedDropout" 1 Exact Wide => shaped_dropout(n)?;
    "LSTM" 1 Exact Wide => lstm(n)?;
}

/// Like the standard op, but the running variance is unbiased, as in PyTorch.
fn unbiased_batch_norm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // PopART's builder writes a 0 here, which its op does not read.
    n.optional_int("unbiased_variance")?;
    batch_norm(n, RunningVariance::Unbiased)
}

/// Normalises each group of channels, then scales and shifts each channel. It also gives the mean and
/// the inverse standard deviation of each group of each example.
fn group_norm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let x = n.input_with_min_rank(0, 2)?;
    let channels = x.dim(1);
    let groups = Dim::from(n.count("num_groups", None)?);
    let group_size = channels.floor_div(groups);
    let epsilon = n.float("epsilon", 1e-5)?;

    // A group is a run of channels, unless PopART's option `groupNormStridedChannelGrouping` deals
    // them out in turn. Its sessions pass that on as this annotation.
    let is_strided = n.flag("__strided_groups", false)?;
    let split = if is_strided { [group_size, groups] } else { [groups, group_size] };
    let group_axis = if is_strided { 2 } else { 1 };
    let grouped = x.regroup(1, 1, &split).move_axis(group_axis, 1);

    let scale = n.input(1)?.reshape(&[channels]);
    let bias = n.input(2)?.reshape(&[channels]);
    // This is how PopART's programs write a layer norm, whose kernel also applies the scale and bias.
    let is_layer_norm = groups == Dim::ONE && x.rank() == 2;
    let fused_affine = if is_layer_norm { [Some(scale), Some(bias)] } else { [None, None] };
    let normalized = standardized(grouped, 2, fused_affine, epsilon, NormKind::Layer);

    let mut y = normalized.y.move_axis(1, group_axis).reshape(&x.shape());
    let scale = scale.along(1, x.rank());
    let bias = bias.along(1, x.rank());
    if !is_layer_norm {
        y = y * scale + bias;
    }
    Ok(vec![y, normalized.mean.ravel(), normalized.inverse_deviation.ravel()])
}

/// Dropout whose mask has a shape of its own and is broadcast, to drop whole channels for example. It
/// is on whenever the program trains.
fn shaped_dropout<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mask_shape: Vec<_> = n.required_ints("shape")?.into_iter().map(Dim::from).collect();
    let ratio = n.b.scalar(n.input(0)?.dtype(), n.float("ratio", 0.5)?);
    let is_on = n.b.scalar(DType::Bool, n.scope.context.settings.trains.into());
    let [y, _mask] = apply_dropout(n, &mask_shape, ratio, is_on)?;
    Ok(y)
}

/// One forward LSTM layer, which gives its outputs and its last cell state. Its inputs are:
///
/// 0. the sequences, `[steps, batch, width]`;
/// 1. each gate's weights for the input and then for the hidden state, `[4, width + hidden, hidden]`;
/// 2. each gate's bias, `[4, hidden]`, if any;
/// 3. the first hidden state and cell state, `[2, batch, hidden]`, if any;
/// 4. each sequence's length, if any.
fn lstm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (x, [steps, batch, width]) = n.shaped(0)?;
    let (_, [_, _, hidden]) = n.shaped(1)?;
    let gates = Dim::from(4);
    let weights = join_gates(input_or_zeros(n, 1, &[gates, width + hidden, hidden])?);
    let bias = join_gates(input_or_zeros(n, 2, &[gates, hidden])?);
    let initial = input_or_zeros(n, 3, &[2.into(), batch, hidden])?;
    let lengths = match n.optional(4) {
        Some(_) => Some(sequence_lengths(n, 4, steps)?.reshape(&[batch])),
        None => None,
    };

    // The inputs' share of all gates at all steps is one matmul. Only the rest is sequential.
    let projected = zero_padding(x, lengths).matmul(weights.narrow(0, 0, width)) + bias;
    let recurrence = weights.narrow(0, width, hidden).transpose();
    let operands = [projected, recurrence, initial.layer(0, 0), initial.layer(0, 1)];
    let [hidden_states, cell_states] = n.b.ops(Composite::Lstm, &operands);

    let output = if n.flag("output_full_sequence", true)? {
        zero_padding(hidden_states, lengths)
    } else {
        last_step(hidden_states, lengths)
    };
    Ok(vec![output, last_step(cell_states, lengths)])
}

/// The input at `position`, which must have `shape`, or zeros in the type of the first input.
fn input_or_zeros<'b>(n: &Node<'_, 'b>, position: usize, shape: &[Dim]) -> Result<Val<'b>> {
    let input = match n.optional(position) {
        Some(given) => given,
        None => n.b.filled(n.input(0)?.dtype(), shape, 0.0),
    };
    let fits = may_have_shape(input, shape);
    ensure!(fits, Model, "input {position} needs the shape {shape:?}, found {}", input.ty());
    Ok(input.reshape(shape))
}

/// Turns `[4, ..., hidden]` into `[..., 4 * hidden]`. PopART's gates are in the order forget, input,
/// candidate, output, and the composite wants input, output, forget, candidate.
fn join_gates(stacked: Val<'_>) -> Val<'_> {
    let gates = [1, 3, 0, 2].map(|gate| stacked.layer(0, gate));
    stacked.builder.concat(&gates, stacked.rank() - 2)
}

/// Zeroes the steps of `[steps, batch, ...]` that lie beyond each sequence's length.
fn zero_padding<'b>(sequences: Val<'b>, lengths: Option<Val<'b>>) -> Val<'b> {
    let Some(lengths) = lengths else { return sequences };
    let step = sequences.builder.positions(&sequences.shape(), 0);
    step.less(lengths.unsqueeze(1)).select(sequences, 0.0)
}

/// Each sequence's last state, out of `[steps, batch, hidden]`.
fn last_step<'b>(states: Val<'b>, lengths: Option<Val<'b>>) -> Val<'b> {
    let Some(lengths) = lengths else { return states.layer(0, states.dim(0) - 1) };
    let batch = states.dim(1);
    let last = states.indexed_by(&[lengths - 1.0, states.builder.iota(batch)], &[batch]);
    last.rows.gather(0, last.indices)
}

//! Normalisation, dropout, convolution and the LSTM.

use whaam_ir::{Combine, Composite, DType, Dim, Result, Span, Val, WindowAxis, ensure};

use crate::import::node::{Node, required};
use crate::ops::conv::{convolve, with_bias};
use crate::ops::index::sequence_lengths;
use crate::ops::normalize::{NormKind, Normalized, RunningVariance, batch_norm, standardized};
use crate::ops::random::apply_dropout;
use crate::ops::window::{LARGEST_SETTING, per_axis};

operators! { n:
    // PopART's builder writes a 0 that its op does not read.
    "BatchNormalization" 1 Exact => n.int("unbiased_variance", 1).and(batch_norm(n, RunningVariance::Unbiased))?;
    "GroupNormalization" 1 Exact Wide => group_norm(n)?;
    "ShapedDropout" 1 Exact Wide => {
        let shape: Vec<_> = required(n.ints("shape")?, "shape")?.into_iter().map(Dim::from).collect();
        let ratio = n.b.scalar(n.input(0)?.dtype(), n.float("ratio", 0.5)?);
        apply_dropout(n, &shape, ratio, n.b.scalar(DType::Bool, n.scope.context.settings.trains.into()))?[0]
    };
    "MultiConv" 1 Exact Wide => convolutions(n)?;
    "LSTM" 1 Exact Wide => lstm(n)?;
}

fn group_norm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (x, groups) = (n.input_with_min_rank(0, 2)?, Dim::from(n.count("num_groups", None)?));
    let (members, epsilon) = (x.dim(1).floor_div(groups), n.float("epsilon", 1e-5)?);
    let is_strided = n.flag("__strided_groups", false)?;
    let (parts, group_axis) =
        if is_strided { ([members, groups], 2) } else { ([groups, members], 1) };
    let grouped = x.regroup(1, 1, &parts).move_axis(group_axis, 1);
    let operand = |position| n.input(position).map(|own| own.reshape(&[x.dim(1)]));
    // A layer norm, whose kernel also applies the scale and the bias.
    let is_layer = groups == Dim::ONE && x.rank() == 2;
    let affine = [operand(1)?, operand(2)?];
    let Normalized { y, mean, inverse_deviation: inverse } = standardized(
        grouped,
        2,
        affine.map(|own| is_layer.then_some(own)),
        epsilon,
        NormKind::Layer,
    );
    let y = y.move_axis(1, group_axis).reshape(&x.shape());
    let [scale, bias] = affine.map(|own| own.along(1, x.rank()));
    Ok(vec![if is_layer { y } else { y * scale + bias }, mean.ravel(), inverse.ravel()])
}

/// Puts `step - 1` zeros between the positions of `axis`.
fn dilated(x: Val<'_>, axis: usize, step: i64) -> Val<'_> {
    if step == 1 {
        return x;
    }
    let blank = x.builder.filled(x.dtype(), &x.shape_with(axis, (x.dim(axis) - 1) * step + 1), 0.0);
    blank.update_slice(Span { axis, start: Dim::ZERO, len: x.dim(axis), step }, Combine::Replace, x)
}

/// Each attribute lists the settings of all convolutions, one after the other.
fn convolutions<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.ignore(&["planType", "perConvReservedTiles", "cycleBackOff"]);
    let count = n.count("numConvs", Some(1))? as usize;
    let images =
        (0..count).map(|at| n.input_with_min_rank(3 * at, 3)).collect::<Result<Vec<_>>>()?;
    let axes: usize = images.iter().map(|x| x.rank() - 2).sum();
    let (strides, dilations) =
        (per_axis(n, "strides", axes, 1)?, per_axis(n, "dilations", axes, 1)?);
    let (pads, out_pads) =
        (per_axis(n, "pads", 2 * axes, 0)?, per_axis(n, "outPads", 2 * axes, 0)?);
    let (in_dilations, mut first) = (per_axis(n, "inDilations", axes, 1)?, 0);
    let convolution = |(at, &x): (usize, &Val<'b>)| {
        let (w, rank, mut x) = (n.input(3 * at + 1)?, x.rank() - 2, x);
        ensure!(
            w.rank() == x.rank(),
            Model,
            "the weight {} does not fit an input of {}",
            w.ty(),
            x.ty()
        );
        let ends =
            |pads: &[i64], axis: usize| [axis, rank + axis].map(|at| pads[2 * first + at].into());
        let mut window = Vec::new();
        for axis in 0..rank {
            let size = n.fixed(w.dim(2 + axis), "the size of the kernel")?;
            ensure!(
                (1..=LARGEST_SETTING as usize).contains(&size),
                Model,
                "a kernel cannot have {size} taps"
            );
            let [stride, dilation] = [&strides, &dilations].map(|own| own[first + axis] as usize);
            window.push(WindowAxis { size, stride, dilation, pads: ends(&pads, axis).into() });
            x = dilated(x, 2 + axis, in_dilations[first + axis]);
        }
        let groups =
            n.fixed(x.dim(1).floor_div(w.dim(1).maximum(Dim::ONE)), "the number of groups")?;
        let y = convolve(x, w, window, groups.max(1));
        let y = (0..rank).fold(y, |y, axis| y.pad(2 + axis, ends(&out_pads, axis), 0.0));
        first += rank;
        Ok(with_bias(y, n.optional(3 * at + 2)))
    };
    images.iter().enumerate().map(convolution).collect()
}

fn lstm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ((x, [steps, batch, width]), (weights, [_, _, hidden])) = (n.shaped(0)?, n.shaped(1)?);
    let shaped = |position, shape: &[Dim]| {
        let given = n.optional(position).unwrap_or_else(|| n.b.filled(x.dtype(), shape, 0.0));
        let fits = given.rank() == shape.len()
            && shape.iter().zip(given.shape()).all(|(a, b)| !a.contradicts(b));
        ensure!(fits, Model, "input {position} needs the shape {shape:?}, found {}", given.ty());
        Ok(given.reshape(shape))
    };
    // From the gates f, i, c, o to the composite's i, o, f, c.
    let joined =
        |gates: Val<'b>| n.b.concat(&[1, 3, 0, 2].map(|at| gates.layer(0, at)), gates.rank() - 2);
    let weights = joined(shaped(1, &[4.into(), width + hidden, weights.dim(2)])?);
    let (bias, first) =
        (joined(shaped(2, &[4.into(), hidden])?), shaped(3, &[2.into(), batch, hidden])?);
    let lens = n
        .optional(4)
        .map(|_| sequence_lengths(n, 4, steps).map(|own| own.reshape(&[batch])))
        .transpose()?;
    let masked = |x: Val<'b>| {
        lens.map_or(x, |lens| n.b.positions(&x.shape(), 0).less(lens.unsqueeze(1)).select(x, 0.0))
    };
    let terms = masked(x).matmul(weights.narrow(0, 0, width)) + bias;
    let recurrence = weights.narrow(0, width, hidden).transpose();
    let [outputs, cells] =
        n.b.ops(Composite::Lstm, &[terms, recurrence, first.layer(0, 0), first.layer(0, 1)]);
    let last = |states: Val<'b>| match lens {
        Some(lens) => {
            let whaam_ir::FlatIndex { rows, indices: flat } =
                states.indexed_by(&[lens - 1.0, n.b.iota(batch)], &[batch]);
            rows.gather(0, flat)
        }
        None => states.layer(0, steps - 1),
    };
    Ok(vec![
        if n.flag("output_full_sequence", true)? { masked(outputs) } else { last(outputs) },
        last(cells),
    ])
}

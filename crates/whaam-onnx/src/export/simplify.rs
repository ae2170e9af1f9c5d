//! Rewrites the core ops that no standard op matches, in terms of those that one does.
//!
//! This works on the IR, before any ONNX node is written. For example, `Expm1` becomes a formula of
//! `Exp` and `Tanh`, and a slice with a negative step becomes a gather.

use whaam_ir::{
    Activation, Binary, Builder, Combine, Composite, DType, Dim, Graph, IndexKind, Op, Result,
    Span, Unary, Val, Window, element_count,
};

use crate::ops::window::pixels_read;

/// `graph` and its subgraphs, with only ops that the writer knows.
pub(super) fn simplified(graph: &Graph) -> Result<Graph> {
    let builder = Builder::default();
    let mut has_changed = false;
    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        let outputs = rewritten(&builder, &node.op, inputs)?;
        has_changed |= outputs.is_some();
        Ok(outputs.unwrap_or_else(|| builder.copy(node, inputs)))
    })?;
    let graph = builder.finish(&outputs)?;
    let graph = graph.sliced(&graph.outputs);

    // What a rewrite adds may need one too, so this goes on until none applies.
    if has_changed { simplified(&graph) } else { graph.with_bodies(|body| simplified(&body)) }
}

/// The results of `op` in other ops, or `None` if it can stay.
fn rewritten<'b>(b: &'b Builder, op: &Op, inputs: &[Val<'b>]) -> Result<Option<Vec<Val<'b>>>> {
    match op {
        Op::Composite(
            Composite::Softmax
            | Composite::LogSoftmax
            | Composite::Activation(Activation::Relu | Activation::Sigmoid),
        ) => Ok(None),
        Op::Composite(composite) => composite.decompose(b, inputs).map(Some),
        _ => {
            let result = arithmetic(b, op, inputs).or_else(|| movement(b, op, inputs));
            Ok(result.map(|result| vec![result]))
        }
    }
}

/// The rewrites of ops that compute or check.
fn arithmetic<'b>(b: &'b Builder, op: &Op, inputs: &[Val<'b>]) -> Option<Val<'b>> {
    Some(match (op, inputs) {
        // ONNX has no op that fails a run, so the checks are dropped.
        (
            Op::StopGradient
            | Op::Assert { .. }
            | Op::CheckIndex { kind: IndexKind::Label | IndexKind::Start, .. },
            &[x, ..],
        ) => x,
        (&Op::CheckIndex { len, kind: IndexKind::Position }, &[indices]) => {
            indices.less(0.0).select(indices + len, indices)
        }
        (Op::IsTraining, _) => b.scalar(DType::Bool, 1.0),
        (Op::MatMul(_) | Op::Conv { .. } | Op::ConvInputGrad { .. }, &[x, weight, addend]) => {
            b.op(op.clone(), &[x, weight]) + addend
        }
        (Op::Unary(Unary::Expm1), &[x]) => expm1(x),
        (Op::Unary(Unary::Log1p), &[x]) => log1p(x),
        // Runtimes neither select nor order booleans.
        (Op::Select, &[condition, then, otherwise]) if then.dtype() == DType::Bool => {
            (condition & then) | (!condition & otherwise)
        }
        (Op::Binary(Binary::Less | Binary::LessEqual), &[left, right])
            if left.dtype() == DType::Bool =>
        {
            b.op(op.clone(), &[left.cast(DType::I64), right.cast(DType::I64)])
        }
        _ => return None,
    })
}

/// `exp(x) - 1`. Near zero, where that cancels, it is `tanh(x / 2) * (exp(x) + 1)`.
fn expm1(x: Val<'_>) -> Val<'_> {
    let is_small = x.abs().less(0.5);
    let near_zero = (x * 0.5).apply(Unary::Tanh) * (x.min(1.0).exp() + 1.0);
    is_small.select(near_zero, x.exp() - 1.0)
}

/// `log(1 + x)`. Near zero, a factor of `x / ((1 + x) - 1)` undoes the rounding of the sum.
fn log1p(x: Val<'_>) -> Val<'_> {
    let sum = x + 1.0;
    let is_small = x.abs().less(0.5);
    let needs_correction = is_small & !sum.equal(1.0);
    let divisor = (!sum.equal(1.0)).select(sum - 1.0, 1.0);
    let correction = needs_correction.select(x / divisor, 1.0);
    sum.equal(1.0).select(x, sum.log() * correction)
}

/// The rewrites of ops that move elements.
fn movement<'b>(b: &'b Builder, op: &Op, inputs: &[Val<'b>]) -> Option<Val<'b>> {
    Some(match (op, inputs) {
        (Op::Slice(span), &[x]) if span.step < 0 => x.gather(span.axis, span_indices(b, span)),
        (Op::UpdateSlice(span, combine), &[x, update]) => update_slice(x, span, *combine, update),
        (Op::DynamicSlice { axes, sizes }, &[x, starts]) => {
            let mut slice = x;
            for (position, (&axis, &size)) in axes.iter().zip(sizes).enumerate() {
                let indices = wrapped_indices(starts.layer(0, position), size, slice.dim(axis));
                slice = slice.gather(axis, indices);
            }
            slice
        }
        (Op::DynamicUpdate { axes, combine, .. }, &[x, starts, update]) => {
            let mut targets = Vec::new();
            for (position, &axis) in axes.iter().enumerate() {
                let start = starts.layer(0, position);
                let indices = wrapped_indices(start, update.dim(axis), x.dim(axis));
                targets.push(AxisIndices { axis, indices });
            }
            update_at(x, &targets, *combine, update)
        }
        (Op::Unfold { window, fill }, &[x]) => unfold(x, window, fill.0),
        (Op::Fold { window, shape }, &[patches]) => fold(patches, window, shape),
        _ => return None,
    })
}

/// A vector of indices into one axis.
#[derive(Clone, Copy)]
struct AxisIndices<'b> {
    axis: usize,
    indices: Val<'b>,
}

fn span_indices<'b>(b: &'b Builder, span: &Span) -> Val<'b> {
    b.iota(span.len) * Dim::from(span.step) + span.start
}

/// The `count` indices from `start` on, which wrap around at the end of an axis of `len`.
fn wrapped_indices(start: Val<'_>, count: Dim, len: Dim) -> Val<'_> {
    (start.builder.iota(count) + start).modulo(len)
}

fn update_slice<'b>(x: Val<'b>, span: &Span, combine: Combine, update: Val<'b>) -> Val<'b> {
    let axis = span.axis;
    if span.step != 1 {
        let target = AxisIndices { axis, indices: span_indices(x.builder, span) };
        return update_at(x, &[target], combine, update);
    }

    let end = span.start + span.len;
    let len_after = x.dim(axis) - end;
    match combine {
        Combine::Add => x + update.pad(axis, [span.start, len_after], 0.0),
        Combine::Replace => {
            let before = x.narrow(axis, 0, span.start);
            let after = x.narrow(axis, end, len_after);
            x.builder.concat(&[before, update, after], axis).reshape(&x.shape())
        }
    }
}

/// `x` with `update` at the `targets`. Along each of their axes in turn, the update is spread out to
/// the length of `x`.
fn update_at<'b>(
    x: Val<'b>,
    targets: &[AxisIndices<'b>],
    combine: Combine,
    update: Val<'b>,
) -> Val<'b> {
    let b = x.builder;
    let mut spread = update;
    match combine {
        Combine::Add => {
            for &AxisIndices { axis, indices } in targets {
                let zeros = b.filled(spread.dtype(), &spread.shape_with(axis, x.dim(axis)), 0.0);
                spread = zeros.scatter_add(axis, indices, spread);
            }
            x + spread
        }
        // A gather can move any element type, while a scatter must be able to add it.
        Combine::Replace => {
            let mut is_written = b.scalar(DType::Bool, 1.0);
            for &AxisIndices { axis, indices } in targets {
                // For each position in `x`, the one in `update` that goes there, or else -1.
                let unwritten = b.filled(DType::I64, &[x.dim(axis)], -1.0);
                let sources = unwritten.scatter_add(0, indices, b.iota(indices.dim(0)) + 1.0);
                spread = spread.gather(axis, sources);
                is_written = is_written & sources.at_least(0.0).along(axis, x.rank());
            }
            is_written.select(spread, x)
        }
    }
}

/// The patches of `x`, as a gather from its flattened pixels. Padding reads as `fill`.
fn unfold<'b>(x: Val<'b>, window: &Window, fill: f64) -> Val<'b> {
    let image_shape = &x.shape()[2..];
    let pixels = pixels_read(x.builder, window, image_shape);
    let is_inside = pixels.at_least(0.0);
    let flat = x.regroup(2, window.len(), &[element_count(image_shape)]);
    is_inside.select(flat.gather(2, pixels), fill)
}

/// The inverse movement of [`unfold`]: adds each element of the patches to the pixel that it is of.
fn fold<'b>(patches: Val<'b>, window: &Window, shape: &[Dim]) -> Val<'b> {
    let b = patches.builder;
    let flat_shape = [shape[0], shape[1], element_count(&shape[2..])];
    let zeros = b.filled(patches.dtype(), &flat_shape, 0.0);
    zeros.scatter_add(2, pixels_read(b, window, &shape[2..]), patches).reshape(shape)
}

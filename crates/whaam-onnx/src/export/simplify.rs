//! Rewrites the core ops that no standard op matches in terms of those that one does.

use whaam_ir::{
    Activation, Binary, Builder, Combine, Composite, DType, Dim, Graph, IndexKind, Node, Op,
    Result, Span, Unary, Val, element_count,
};

use crate::ops::window::pixels_read;

/// The positions of a window that starts at `start` and wraps around an axis of `len`.
fn wrapped<'b>(start: Val<'b>, size: Dim, len: Dim) -> Val<'b> {
    (start.builder.iota(size) + start).modulo(len)
}

/// `x` with `update` at the `positions` of some axes.
fn updated<'b>(
    x: Val<'b>,
    positions: &[(usize, Val<'b>)],
    combine: Combine,
    update: Val<'b>,
) -> Val<'b> {
    let spread = |values: Val<'b>| {
        positions.iter().fold(values, |values, &(axis, at)| {
            x.builder
                .filled(values.dtype(), &values.shape_with(axis, x.dim(axis)), 0.0)
                .scatter_add(axis, at, values)
        })
    };
    match combine {
        Combine::Add => x + spread(update),
        // Each place takes the element of the update that goes there, so that any type can be moved.
        Combine::Replace => {
            let (mut moved, mut is_written) = (update, x.builder.scalar(DType::Bool, 1.0));
            for &(axis, at) in positions {
                let sources = x.builder.filled(DType::I64, &[x.dim(axis)], -1.0).scatter_add(
                    0,
                    at,
                    x.builder.iota(at.dim(0)) + 1.0,
                );
                (moved, is_written) = (
                    moved.gather(axis, sources),
                    is_written & sources.at_least(0.0).along(axis, x.rank()),
                );
            }
            is_written.select(moved, x)
        }
    }
}

fn positions<'b>(b: &'b Builder, span: &Span) -> Val<'b> {
    b.iota(span.len) * Dim::from(span.step) + span.start
}

fn elementwise<'b>(op: &Op, inputs: &[Val<'b>]) -> Option<Val<'b>> {
    Some(match (op, inputs) {
        (Op::Unary(Unary::Expm1), &[x]) => x
            .abs()
            .less(0.5)
            .select((x * 0.5).apply(Unary::Tanh) * (x.min(1.0).exp() + 1.0), x.exp() - 1.0),
        // The quotient undoes the rounding of the sum.
        (Op::Unary(Unary::Log1p), &[x]) => {
            let (sum, is_small) = (x + 1.0, x.abs().less(0.5));
            let correction = (is_small & !sum.equal(1.0))
                .select(x / (!sum.equal(1.0)).select(sum - 1.0, 1.0), 1.0);
            sum.equal(1.0).select(x, sum.log() * correction)
        }
        (Op::Select, &[holds, a, b]) if a.dtype() == DType::Bool => (holds & a) | (!holds & b),
        (Op::Binary(Binary::Less | Binary::LessEqual), &[a, b]) if a.dtype() == DType::Bool => {
            a.builder.op(op.clone(), &[a, b].map(|x| x.cast(DType::I64)))
        }
        (&Op::CheckIndex { len, kind: IndexKind::Position }, &[at]) => {
            at.less(0.0).select(at + len, at)
        }
        _ => return None,
    })
}

fn rewritten<'b>(b: &'b Builder, node: &Node, inputs: &[Val<'b>]) -> Result<Option<Vec<Val<'b>>>> {
    Ok(Some(vec![match (&node.op, inputs) {
        (
            Op::Composite(
                Composite::Softmax
                | Composite::LogSoftmax
                | Composite::Activation(Activation::Relu | Activation::Sigmoid),
            ),
            _,
        ) => return Ok(None),
        (Op::Composite(composite), _) => return composite.decompose(b, inputs).map(Some),
        (
            Op::StopGradient
            | Op::Assert { .. }
            | Op::CheckIndex { kind: IndexKind::Label | IndexKind::Start, .. },
            &[x, ..],
        ) => x,
        (Op::IsTraining, _) => b.scalar(DType::Bool, 1.0),
        (Op::MatMul(_) | Op::Conv { .. } | Op::ConvInputGrad { .. }, &[x, w, addend]) => {
            b.op(node.op.clone(), &[x, w]) + addend
        }
        (Op::UpdateSlice(span, Combine::Add), &[x, update]) if span.step == 1 => {
            x + update.pad(span.axis, [span.start, x.dim(span.axis) - span.start - span.len], 0.0)
        }
        (Op::UpdateSlice(span, Combine::Replace), &[x, update]) if span.step == 1 => {
            let (axis, end) = (span.axis, span.start + span.len);
            b.concat(
                &[x.narrow(axis, 0, span.start), update, x.narrow(axis, end, x.dim(axis) - end)],
                axis,
            )
            .reshape(&x.shape())
        }
        (Op::UpdateSlice(span, combine), &[x, update]) => {
            updated(x, &[(span.axis, positions(b, span))], *combine, update)
        }
        (Op::Slice(span), &[x]) if span.step < 0 => x.gather(span.axis, positions(b, span)),
        (Op::DynamicSlice { axes, sizes }, &[x, starts]) => {
            axes.iter().zip(sizes).enumerate().fold(x, |x, (at, (&axis, &size))| {
                x.gather(axis, wrapped(starts.layer(0, at), size, x.dim(axis)))
            })
        }
        (Op::DynamicUpdate { axes, combine, .. }, &[x, starts, update]) => {
            let window = |(at, &axis): (usize, &usize)| {
                (axis, wrapped(starts.layer(0, at), update.dim(axis), x.dim(axis)))
            };
            updated(x, &axes.iter().enumerate().map(window).collect::<Vec<_>>(), *combine, update)
        }
        (Op::Unfold { window, fill }, &[x]) => {
            let pixels = pixels_read(b, window, &x.shape()[2..]);
            pixels.at_least(0.0).select(
                x.regroup(2, window.len(), &[element_count(&x.shape()[2..])]).gather(2, pixels),
                fill.0,
            )
        }
        (Op::Fold { window, shape }, &[taps]) => {
            let blank =
                b.filled(taps.dtype(), &[shape[0], shape[1], element_count(&shape[2..])], 0.0);
            blank.scatter_add(2, pixels_read(b, window, &shape[2..]), taps).reshape(shape)
        }
        (op, _) => return Ok(elementwise(op, inputs).map(|y| vec![y])),
    }]))
}

/// What a rewrite adds may need one too, so this goes on until none applies.
pub(super) fn simplified(graph: &Graph) -> Result<Graph> {
    let (b, mut has_changed) = (Builder::default(), false);
    let outputs = b.replay(graph, &b.inputs_like(graph), |node, inputs| {
        let outputs = rewritten(&b, node, inputs)?;
        has_changed |= outputs.is_some();
        Ok(outputs.unwrap_or_else(|| b.copy(node, inputs)))
    })?;
    let graph = b.finish(&outputs)?;
    let graph = graph.sliced(&graph.outputs);
    if has_changed { simplified(&graph) } else { graph.with_bodies(|body| simplified(&body)) }
}

//! The gradient rules. They emit only core ops and composites, so gradients have gradients.
//!
//! A rule gives the gradient of every input; those that nothing needs are removed as dead code.
//! Masks select and never multiply, so that an infinite gradient does not become NaN.

use std::f64::consts::FRAC_2_SQRT_PI;

use whaam_ir::MatMulAxis::{Columns, Depth, Rows};
use whaam_ir::{Binary, Combine, Composite, Dim, ListOp, Op, Reduction, Span, Unary, Val};

use crate::autodiff::Gradient;

/// The gradients of the leading inputs, or `None` if `op` must be differentiated another way.
pub(crate) fn gradients<'b>(
    op: &Op,
    inputs: &[Val<'b>],
    outputs: &[Val<'b>],
    incoming: &[Gradient<'b>],
) -> Option<Vec<Gradient<'b>>> {
    match (op, incoming) {
        (Op::Host(op), _) => {
            let seeds: Vec<_> = incoming
                .iter()
                .zip(outputs)
                .map(|(g, y)| g.unwrap_or_else(|| y.zeros_like()))
                .collect();
            op.gradient.as_ref().map(|rule| rule([inputs, outputs, &seeds]))
        }
        (Op::Composite(Composite::Lstm), &[dhs, dcs, None]) => {
            Some(lstm(inputs, outputs, dhs, dcs))
        }
        (_, [Some(g), others @ ..]) if others.iter().all(Option::is_none) => match op {
            Op::Composite(op) => composite(op, inputs, outputs, *g),
            Op::List(op) => list(op, inputs, *g),
            _ => core(op, inputs, outputs[0], *g),
        },
        _ => None,
    }
}

fn all<'b>(terms: impl IntoIterator<Item = Val<'b>>) -> Vec<Gradient<'b>> {
    terms.into_iter().map(Some).collect()
}

fn core<'b>(op: &Op, inputs: &[Val<'b>], y: Val<'b>, g: Val<'b>) -> Option<Vec<Gradient<'b>>> {
    let b = g.builder;
    Some(match (op.clone(), inputs) {
        (Op::Unary(function), &[x]) => vec![unary(function, x, y, g)],
        (Op::Binary(function), &[left, right]) => binary(function, left, right, y, g),
        (Op::Cast(_), &[x]) => all([g.cast(x.dtype())]),
        (Op::BitCast(_), _) => Vec::new(),
        (Op::Select, &[c, ..]) => {
            vec![None, Some(c.select(g, 0.0)), Some(c.select(g.zeros_like(), g))]
        }
        (Op::Assert { .. }, _) => all([g]),

        (Op::Reshape(_), &[x]) => all([g.reshape(&x.shape())]),
        (Op::Permute(axes), _) => all([g.permute(&whaam_ir::inverse_permutation(&axes))]),
        (Op::Broadcast(_), &[x]) => all([g.sum_to(&x.shape())]),
        (Op::SumTo(_), &[x]) => all([g.broadcast(&x.shape())]),
        (Op::Slice(span), &[x]) => all([x.zeros_like().update_slice(span, Combine::Add, g)]),
        (Op::UpdateSlice(span, Combine::Add), _) => all([g, g.slice(span)]),
        (Op::UpdateSlice(span, Combine::Replace), &[_, update]) => {
            all([g.update_slice(span, Combine::Replace, update.zeros_like()), g.slice(span)])
        }
        (Op::DynamicSlice { axes, .. }, &[x, starts]) => all([b.op(
            Op::DynamicUpdate { axes, combine: Combine::Add, overlaps: true },
            &[x.zeros_like(), starts, g],
        )]),
        (Op::DynamicUpdate { axes, combine, overlaps }, &[_, starts, update]) => {
            let sizes = axes.iter().map(|&axis| update.dim(axis)).collect();
            let dupdate = b.op(Op::DynamicSlice { axes, sizes }, &[g, starts]);
            let hides = combine == Combine::Replace && overlaps;
            let dx = if hides { b.op(op.clone(), &[g, starts, update.zeros_like()]) } else { g };
            vec![Some(dx), None, Some(dupdate)]
        }
        (Op::Concat(axis), parts) => all(parts.iter().scan(Dim::ZERO, |end, part| {
            let start = std::mem::replace(end, *end + part.dim(axis));
            Some(g.slice(Span::new(axis, start, part.dim(axis))))
        })),
        (Op::Gather(axis), &[x, at]) => all([b.op(Op::ScatterAdd(axis), &[x.zeros_like(), at, g])]),
        (Op::ScatterAdd(axis), &[_, at, _]) => vec![Some(g), None, Some(g.gather(axis, at))],
        (Op::Scatter(reduction), &[x, at, updates]) => scatter(reduction, [x, at, updates], y, g),
        (Op::Unfold { window, .. }, &[x]) => all([g.apply(Op::Fold { window, shape: x.shape() })]),
        (Op::Fold { window, .. }, _) => all([g.apply(Op::Unfold { window, fill: 0.0.into() })]),

        (Op::Reduce(reduction, axes), &[x]) => all([reduce(reduction, &axes, x, y, g)]),
        (Op::AllGather(group), _) => all([g.apply(Op::ReduceScatter(group))]),
        (Op::ReduceScatter(group), _) => all([g.apply(Op::AllGather(group))]),
        (Op::CumSum(axis), _) => all([g.flip(axis).apply(Op::CumSum(axis)).flip(axis)]),

        // In each product the third gradient is the addend's, if there is one.
        (Op::MatMul(split), &[left, right, ..]) => {
            let rows = |x: Val<'b>| if right.rank() == 2 { x.flatten(x.last_axis()) } else { x };
            let swapped = |a, b| split.map(|split| split.swapping(a, b));
            let dright = rows(left).transpose().split_matmul(rows(g), swapped(Rows, Depth));
            all([g.split_matmul(right.transpose(), swapped(Depth, Columns)), dright, g])
        }
        (Op::Conv { window, groups }, &[x, w, ..]) => {
            let dw = b.op(Op::ConvWeightGrad { window: window.clone(), groups }, &[x, g]);
            all([b.op(Op::ConvInputGrad { window, groups, shape: x.shape() }, &[g, w]), dw, g])
        }
        (Op::ConvInputGrad { window, groups, .. }, &[dy, w, ..]) => {
            let dw = b.op(Op::ConvWeightGrad { window: window.clone(), groups }, &[g, dy]);
            all([b.op(Op::Conv { window, groups }, &[g, w]), dw, g])
        }
        (Op::ConvWeightGrad { window, groups }, &[x, dy]) => all([
            b.op(Op::ConvInputGrad { window: window.clone(), groups, shape: x.shape() }, &[dy, g]),
            b.op(Op::Conv { window, groups }, &[x, g]),
        ]),
        _ => return None,
    })
}

fn unary<'b>(function: Unary, x: Val<'b>, y: Val<'b>, g: Val<'b>) -> Gradient<'b> {
    Some(match function {
        Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Not => return None,
        Unary::RoundThrough => g,
        Unary::Neg => -g,
        Unary::Abs => g * x.apply(Unary::Sign),
        Unary::Sqrt => g / (y * 2.0),
        Unary::Exp => g * y,
        Unary::Expm1 => g * (y + 1.0),
        Unary::Log => g / x,
        Unary::Log1p => g / (x + 1.0),
        Unary::Sin => g * x.apply(Unary::Cos),
        Unary::Cos => -(g * x.apply(Unary::Sin)),
        Unary::Tan => g * (y * y + 1.0),
        Unary::Asin => g / ((1.0 - x) * (x + 1.0)).sqrt(),
        Unary::Acos => -g / ((1.0 - x) * (x + 1.0)).sqrt(),
        Unary::Atan => g / (x * x + 1.0),
        Unary::Sinh => g * x.apply(Unary::Cosh),
        Unary::Cosh => g * x.apply(Unary::Sinh),
        Unary::Asinh => g / (x * x + 1.0).sqrt(),
        Unary::Acosh => g / ((x - 1.0) * (x + 1.0)).sqrt(),
        Unary::Atanh => g / ((1.0 - x) * (x + 1.0)),
        Unary::Tanh => g * (1.0 - y * y),
        Unary::Erf => g * (-(x * x)).apply(Unary::Exp) * FRAC_2_SQRT_PI,
    })
}

fn binary<'b>(
    function: Binary,
    a: Val<'b>,
    b: Val<'b>,
    y: Val<'b>,
    g: Val<'b>,
) -> Vec<Gradient<'b>> {
    // Equal operands share the gradient, as in PyTorch.
    let share = |wins: Val<'b>| a.equal(b).select(g * 0.5, wins.select(g, 0.0));
    match function {
        Binary::Add => all([g, g]),
        Binary::Sub => all([g, -g]),
        Binary::Mul => all([g * b, g * a]),
        Binary::Div => all([g / b, -(g * y / b)]),
        Binary::Rem => all([g, -(g * ((a - y) / b).apply(Unary::Round))]),
        Binary::Pow => all([
            (!b.equal(0.0)).select(g * b * a.binary(Binary::Pow, b - 1.0), 0.0),
            (!(a.equal(0.0) & b.at_least(0.0))).select(g * y * a.apply(Unary::Log), 0.0),
        ]),
        Binary::Min => all([share(a.less(b)), share(b.less(a))]),
        Binary::Max => all([share(b.less(a)), share(a.less(b))]),
        Binary::Equal
        | Binary::Less
        | Binary::LessEqual
        | Binary::And
        | Binary::Or
        | Binary::Xor
        | Binary::ShiftLeft
        | Binary::ShiftRight
        | Binary::Philox => Vec::new(),
    }
}

fn reduce<'b>(reduction: Reduction, axes: &[usize], x: Val<'b>, y: Val<'b>, g: Val<'b>) -> Val<'b> {
    let count = |mask: Val<'b>| mask.cast(x.dtype()).sum(axes);
    match reduction {
        Reduction::Sum => g.broadcast(&x.shape()),
        Reduction::Max | Reduction::Min => {
            let wins = x.equal(y);
            wins.select(g / count(wins), 0.0)
        }
        // The product of the other elements, without dividing by a zero.
        Reduction::Product => {
            let is_zero = x.equal(0.0);
            let factors = (!is_zero).select(x, 1.0);
            let others = factors.reduce(Reduction::Product, axes) / factors;
            count(is_zero).equal(is_zero.cast(x.dtype())).select(g * others, 0.0)
        }
    }
}

/// Each element of `x` is reduced with its updates, and gets its gradient as in [`reduce`].
fn scatter<'b>(
    reduction: Reduction,
    [x, at, updates]: [Val<'b>; 3],
    y: Val<'b>,
    g: Val<'b>,
) -> Vec<Gradient<'b>> {
    let count = |own: Val<'b>, updated: Val<'b>| {
        own.cast(g.dtype()).scatter_add(0, at, updated.cast(g.dtype()))
    };
    let [dx, dupdates] = match reduction {
        Reduction::Sum => [g, g.gather(0, at)],
        Reduction::Max | Reduction::Min => {
            let wins = [x.equal(y), updates.equal(y.gather(0, at))];
            let share = g / count(wins[0], wins[1]);
            [wins[0].select(share, 0.0), wins[1].select(share.gather(0, at), 0.0)]
        }
        Reduction::Product => {
            let factors = |x: Val<'b>| (!x.equal(0.0)).select(x, 1.0);
            let total =
                g * g.builder.op(Op::Scatter(reduction), &[factors(x), at, factors(updates)]);
            let zeros = count(x.equal(0.0), updates.equal(0.0));
            let others = |x: Val<'b>, total: Val<'b>, zeros: Val<'b>| {
                zeros.equal(x.equal(0.0).cast(g.dtype())).select(total / factors(x), 0.0)
            };
            [others(x, total, zeros), others(updates, total.gather(0, at), zeros.gather(0, at))]
        }
    };
    vec![Some(dx), None, Some(dupdates)]
}

/// The gradient of a list is the list of its items' gradients, in which a gap means zeros.
fn list<'b>(op: &ListOp, inputs: &[Val<'b>], g: Val<'b>) -> Option<Vec<Gradient<'b>>> {
    let b = g.builder;
    Some(match (op, inputs) {
        (ListOp::Of(_), items) => all(items
            .iter()
            .enumerate()
            .map(|(at, item)| g.item(b.dim_value(at.into()), item.ty()))),
        (ListOp::Insert, &[_, at, ref item @ ..]) => {
            vec![
                Some(b.op(ListOp::Erase, &[g, at])),
                None,
                item.first().map(|item| g.item(at, item.ty())),
            ]
        }
        (ListOp::Erase, &[_, at]) => all([b.op(ListOp::Insert, &[g, at])]),
        (ListOp::At(_), &[list, at]) => all([list.zeros_like().inserted(at, g)]),
        (&ListOp::Cut { axis, keeps }, &[x, lens]) => {
            all([b.op(ListOp::Join { axis, keeps, ty: x.ty() }, &[g, lens])])
        }
        (&ListOp::Join { axis, keeps, .. }, &[_, lens]) => {
            all([b.op(ListOp::Cut { axis, keeps }, &[g, lens])])
        }
        _ => return None,
    })
}

fn composite<'b>(
    op: &Composite,
    inputs: &[Val<'b>],
    outputs: &[Val<'b>],
    g: Val<'b>,
) -> Option<Vec<Gradient<'b>>> {
    let b = g.builder;
    Some(match (op.clone(), inputs, outputs) {
        (Composite::Activation(function), &[x], &[y]) => {
            let saved = if function.saves_output() { y } else { x };
            all([b.op(Composite::ActivationGrad(function), &[saved, g])])
        }
        (Composite::Softmax | Composite::GuardedSoftmax, _, &[y]) => {
            all([b.op(Composite::SoftmaxGrad, &[y, g])])
        }
        (Composite::LogSoftmax, _, &[y]) => {
            all([g - y.apply(Unary::Exp) * g.sum(&[g.last_axis()])])
        }
        (Composite::LayerNorm { centred, .. }, &[x, scale, _], &[_, mean, inverse]) => {
            all(b.ops::<3>(Composite::LayerNormGrad { centred }, &[x, scale, mean, inverse, g]))
        }
        (Composite::Attention(form), &[q, k, v, mask], &[y, statistics]) => {
            let [dq, dk, dv] =
                b.ops(Composite::AttentionGrad(form), &[q, k, v, mask, y, statistics, g]);
            all([dq, dk, dv, form.gradients([q, k, v, mask], g)[3]])
        }
        (Composite::LiveMatMul, &[x, w, _], &[y]) => {
            core(&Op::MatMul(None), &[x, w], y, g)?[..2].to_vec()
        }
        (Composite::Gru, &[_, recurrence, h0], &[hs, terms]) => {
            let [dx, dh0] = b.ops(Composite::GruGrad, &[g, terms, hs, h0, recurrence]);
            let multiplied = dx.slice(Span::new(2, 0, recurrence.dim(0)));
            all([dx, recurrence_gradient(multiplied, hs, h0), dh0])
        }
        (Composite::CrossEntropy, &[logits, labels], _) => {
            all([b.op(Composite::CrossEntropyGrad, &[logits, labels, g])])
        }
        (Composite::MaxPool(window), &[x], &[_, taps]) => {
            all([b.op(Composite::MaxPoolGrad { window, shape: x.shape() }, &[taps, g])])
        }
        _ => return None,
    })
}

/// The recurrence's gradient is one product after the loop, not one in each step.
fn recurrence_gradient<'b>(dproducts: Val<'b>, hs: Val<'b>, h0: Val<'b>) -> Val<'b> {
    dproducts.flatten(2).transpose().matmul(hs.one_step_earlier(h0).flatten(2))
}

fn lstm<'b>(
    inputs: &[Val<'b>],
    outputs: &[Val<'b>],
    dhs: Gradient<'b>,
    dcs: Gradient<'b>,
) -> Vec<Gradient<'b>> {
    let (recurrence, h0, c0) = (inputs[1], inputs[2], inputs[3]);
    let (hs, cs, gates) = (outputs[0], outputs[1], outputs[2]);
    let b = hs.builder;
    let [dhs, dcs] = [dhs, dcs].map(|g| g.unwrap_or_else(|| hs.zeros_like()));
    let [dx, dh0, dc0] = b.ops(Composite::LstmGrad, &[dhs, dcs, gates, cs, c0, recurrence]);
    all([dx, recurrence_gradient(dx, hs, h0), dh0, dc0])
}

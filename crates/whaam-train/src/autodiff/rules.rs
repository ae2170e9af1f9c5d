//! The gradient rules of the core ops.
//!
//! Throughout, `x` is an op's input, `y` its output, `g` the gradient of `y`, and `dx` that of `x`.
//!
//! - A rule emits only ops that have gradients themselves, so any order of derivative exists.
//! - It gives the gradient of every input. Those that nothing needs are later removed as dead code.
//! - Broadcasts are nodes of their own, so the operands of an elementwise op all have one shape.
//! - A mask selects and never multiplies, so that an infinite gradient does not become NaN.

use std::f64::consts::FRAC_2_SQRT_PI;

use whaam_ir::MatMulAxis::{Columns, Depth, Rows};
use whaam_ir::{
    Binary, Combine, Dim, ListOp, Op, Reduction, Span, Split, Unary, Val, inverse_permutation,
};

use super::{Gradient, roots};

/// A gradient for each of an op's leading inputs. Any inputs after those have none.
pub(super) fn leading<'b>(gradients: impl IntoIterator<Item = Val<'b>>) -> Vec<Gradient<'b>> {
    gradients.into_iter().map(Some).collect()
}

/// The gradients of the leading inputs of `op`, or `None` if it has no rule.
pub(super) fn gradients<'b>(
    op: &Op,
    inputs: &[Val<'b>],
    y: Val<'b>,
    g: Val<'b>,
) -> Option<Vec<Gradient<'b>>> {
    let b = g.builder;
    Some(match (op.clone(), inputs) {
        // Elementwise ops.
        (Op::Unary(function), &[x]) => vec![unary(function, x, y, g)],
        (Op::Binary(function), &[left, right]) => binary(function, left, right, y, g),
        (Op::Cast(_), &[x]) => leading([g.cast(x.dtype())]),
        (Op::BitCast(_), _) => Vec::new(),
        (Op::Select, &[condition, ..]) => {
            vec![None, Some(condition.select(g, 0.0)), Some(condition.select(g.zeros_like(), g))]
        }
        (Op::Assert { .. }, _) => leading([g]),

        // Ops that move elements. The gradient moves them back.
        (Op::Reshape(_), &[x]) => leading([g.reshape(&x.shape())]),
        (Op::Permute(axes), _) => leading([g.permute(&inverse_permutation(&axes))]),
        (Op::Broadcast(_), &[x]) => leading([g.sum_to(&x.shape())]),
        (Op::Slice(span), &[x]) => leading([x.zeros_like().update_slice(span, Combine::Add, g)]),
        (Op::UpdateSlice(span, Combine::Add), _) => leading([g, g.slice(span)]),
        (Op::UpdateSlice(span, Combine::Replace), &[_, update]) => {
            let dx = g.update_slice(span, Combine::Replace, update.zeros_like());
            leading([dx, g.slice(span)])
        }
        (Op::DynamicSlice { axes, .. }, &[x, starts]) => {
            let add_back = Op::DynamicUpdate { axes, combine: Combine::Add, overlaps: true };
            leading([b.op(add_back, &[x.zeros_like(), starts, g])])
        }
        (Op::DynamicUpdate { axes, combine, overlaps }, &[_, starts, update]) => {
            let sizes = axes.iter().map(|&axis| update.dim(axis)).collect();
            let dupdate = b.op(Op::DynamicSlice { axes, sizes }, &[g, starts]);
            let mut dx = g;
            if combine == Combine::Replace && overlaps {
                dx = b.op(op.clone(), &[g, starts, update.zeros_like()]);
            }
            vec![Some(dx), None, Some(dupdate)]
        }
        (Op::Concat(axis), parts) => concat(axis, parts, g),
        (Op::Gather(axis), &[x, indices]) => {
            leading([b.op(Op::ScatterAdd(axis), &[x.zeros_like(), indices, g])])
        }
        (Op::ScatterAdd(axis), &[_, indices, _]) => {
            vec![Some(g), None, Some(g.gather(axis, indices))]
        }
        (Op::Unfold { window, .. }, &[x]) => {
            leading([g.apply(Op::Fold { window, shape: x.shape() })])
        }
        (Op::Fold { window, .. }, _) => leading([g.apply(Op::Unfold { window, fill: 0.0.into() })]),
        (Op::List(op), _) => list(op, inputs, g)?,

        // Reductions.
        (Op::SumTo(_), &[x]) => leading([g.broadcast(&x.shape())]),
        (Op::Reduce(reduction, axes), &[x]) => leading([reduce(reduction, &axes, x, y, g)]),
        (Op::Scatter(reduction), &[x, indices, updates]) => {
            scatter(reduction, x, indices, updates, y, g)
        }
        (Op::CumSum(axis), _) => leading([g.flip(axis).apply(Op::CumSum(axis)).flip(axis)]),
        (Op::AllGather(group), _) => leading([g.apply(Op::ReduceScatter(group))]),
        (Op::ReduceScatter(group), _) => leading([g.apply(Op::AllGather(group))]),

        // Matmuls and convolutions. A third input is an addend, whose gradient is `g`.
        (Op::MatMul(split), &[left, right, ..]) => {
            let [dleft, dright] = matmul(split, left, right, g);
            leading([dleft, dright, g])
        }
        (Op::Conv { window, groups }, &[x, w, ..]) => {
            let dw = b.op(Op::ConvWeightGrad { window: window.clone(), groups }, &[x, g]);
            let dx = b.op(Op::ConvInputGrad { window, groups, shape: x.shape() }, &[g, w]);
            leading([dx, dw, g])
        }
        // A convolution and its two gradients are all bilinear, and each is a gradient of the others.
        (Op::ConvInputGrad { window, groups, .. }, &[dy, w, ..]) => {
            let dw = b.op(Op::ConvWeightGrad { window: window.clone(), groups }, &[g, dy]);
            let ddy = b.op(Op::Conv { window, groups }, &[g, w]);
            leading([ddy, dw, g])
        }
        (Op::ConvWeightGrad { window, groups }, &[x, dy]) => {
            let input_gradient =
                Op::ConvInputGrad { window: window.clone(), groups, shape: x.shape() };
            let dx = b.op(input_gradient, &[dy, g]);
            let ddy = b.op(Op::Conv { window, groups }, &[x, g]);
            leading([dx, ddy])
        }
        _ => return None,
    })
}

fn unary<'b>(function: Unary, x: Val<'b>, y: Val<'b>, g: Val<'b>) -> Gradient<'b> {
    Some(match function {
        Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Not => return None,
        // The straight-through estimator, with which quantised models train.
        Unary::RoundThrough => g,
        Unary::Neg => -g,
        Unary::Abs => g * x.apply(Unary::Sign),
        Unary::Sqrt => {
            // Zero must not be divided by even where that is not selected, for the next derivative.
            let passes = !roots::passes_nothing(x, g);
            passes.select(g / (passes.select(y, 1.0) * 2.0), 0.0)
        }
        Unary::Exp => g * y,
        Unary::Expm1 => g * (y + 1.0),
        Unary::Log => g / x,
        Unary::Log1p => g / (x + 1.0),
        Unary::Sin => g * x.apply(Unary::Cos),
        Unary::Cos => -(g * x.apply(Unary::Sin)),
        Unary::Tan => g * (y * y + 1.0),
        // Here and below, (1 - x)(x + 1) is more accurate near 1 than 1 - x * x.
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
    left: Val<'b>,
    right: Val<'b>,
    y: Val<'b>,
    g: Val<'b>,
) -> Vec<Gradient<'b>> {
    // In Min and Max the chosen operand gets the gradient. Equal ones share it, as in PyTorch.
    let if_chosen =
        |is_chosen: Val<'b>| left.equal(right).select(g * 0.5, is_chosen.select(g, 0.0));

    match function {
        Binary::Add => leading([g, g]),
        Binary::Sub => leading([g, -g]),
        Binary::Mul => leading([g * right, g * left]),
        Binary::Div => leading([g / right, -(g * y / right)]),
        Binary::Rem => {
            // y = left - quotient * right, where the quotient is a whole number.
            let quotient = ((left - y) / right).apply(Unary::Round);
            leading([g, -(g * quotient)])
        }
        Binary::Pow => leading(power(left, right, y, g)),
        Binary::Min => leading([if_chosen(left.less(right)), if_chosen(right.less(left))]),
        Binary::Max => leading([if_chosen(right.less(left)), if_chosen(left.less(right))]),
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

/// Where the power is constant the formulas would give 0 times infinity, so those places get 0.
fn power<'b>(base: Val<'b>, exponent: Val<'b>, y: Val<'b>, g: Val<'b>) -> [Val<'b>; 2] {
    let mut depends_on_base = !exponent.equal(0.0);
    let mut safe_base = base;
    if exponent.as_number().is_none_or(|exponent| exponent < 1.0) {
        // A negative base is in order for a whole exponent.
        let is_valid = base.less(0.0) & exponent.floor().equal(exponent);
        let is_flat = exponent.less(1.0) & !is_valid & roots::passes_nothing(base, g);
        depends_on_base = depends_on_base & !is_flat;
        safe_base = (!is_flat).select(base, 1.0);
    }
    let dbase = g * exponent * safe_base.binary(Binary::Pow, exponent - 1.0);
    let dbase = depends_on_base.select(dbase, 0.0);

    let depends_on_exponent = !(base.equal(0.0) & exponent.at_least(0.0));
    let dexponent = g * y * base.apply(Unary::Log);
    [dbase, depends_on_exponent.select(dexponent, 0.0)]
}

fn concat<'b>(axis: usize, parts: &[Val<'b>], g: Val<'b>) -> Vec<Gradient<'b>> {
    let mut gradients = Vec::new();
    let mut start = Dim::ZERO;
    for part in parts {
        let len = part.dim(axis);
        gradients.push(Some(g.slice(Span::new(axis, start, len))));
        start = start + len;
    }
    gradients
}

/// The gradients of both operands. A `split` follows its axis into the role that it has in each.
pub(super) fn matmul<'b>(
    split: Option<Split>,
    left: Val<'b>,
    right: Val<'b>,
    g: Val<'b>,
) -> [Val<'b>; 2] {
    // One matrix on the right serves the whole batch, so its gradient is one matmul over all rows.
    let all_rows = |x: Val<'b>| if right.rank() == 2 { x.flatten(x.last_axis()) } else { x };

    let right_split = split.map(|split| split.swapping(Rows, Depth));
    let dright = all_rows(left).transpose().split_matmul(all_rows(g), right_split);
    let left_split = split.map(|split| split.swapping(Depth, Columns));
    let dleft = g.split_matmul(right.transpose(), left_split);
    [dleft, dright]
}

fn reduce<'b>(reduction: Reduction, axes: &[usize], x: Val<'b>, y: Val<'b>, g: Val<'b>) -> Val<'b> {
    let count = |mask: Val<'b>| mask.cast(x.dtype()).sum(axes);
    match reduction {
        Reduction::Sum => g.broadcast(&x.shape()),
        // Elements that tie share the gradient.
        Reduction::Max | Reduction::Min => {
            let is_chosen = x.equal(y);
            is_chosen.select(g / count(is_chosen), 0.0)
        }
        // Each element's gradient is the product of the others. That is `y / x`, except that a zero
        // cannot be divided out again. So zeros are left out of the product, and counted instead.
        Reduction::Product => {
            let is_zero = x.equal(0.0);
            let factors = (!is_zero).select(x, 1.0);
            let product_of_others = factors.reduce(Reduction::Product, axes) / factors;
            let no_other_is_zero = count(is_zero).equal(is_zero.cast(x.dtype()));
            no_other_is_zero.select(g * product_of_others, 0.0)
        }
    }
}

/// Each element of `x` is reduced with the updates that land on it, so the cases are those of [`reduce`].
fn scatter<'b>(
    reduction: Reduction,
    x: Val<'b>,
    indices: Val<'b>,
    updates: Val<'b>,
    y: Val<'b>,
    g: Val<'b>,
) -> Vec<Gradient<'b>> {
    let dtype = g.dtype();
    // From a value for each element of `x`, that of the element on which each update lands.
    let for_updates = |values: Val<'b>| values.gather(0, indices);
    // For each element of `x`, how many are set among its own flag and those of its updates.
    let count = |of_x: Val<'b>, of_updates: Val<'b>| {
        of_x.cast(dtype).scatter_add(0, indices, of_updates.cast(dtype))
    };

    let [dx, dupdates] = match reduction {
        Reduction::Sum => [g, for_updates(g)],
        Reduction::Max | Reduction::Min => {
            let x_is_chosen = x.equal(y);
            let update_is_chosen = updates.equal(for_updates(y));
            let share = g / count(x_is_chosen, update_is_chosen);
            [x_is_chosen.select(share, 0.0), update_is_chosen.select(for_updates(share), 0.0)]
        }
        Reduction::Product => {
            let factors = [ones_for_zeros(x), indices, ones_for_zeros(updates)];
            let scaled_product = g * g.builder.op(Op::Scatter(reduction), &factors);
            let zero_count = count(x.equal(0.0), updates.equal(0.0));
            [
                without_factor(scaled_product, zero_count, x),
                without_factor(for_updates(scaled_product), for_updates(zero_count), updates),
            ]
        }
    };
    vec![Some(dx), None, Some(dupdates)]
}

fn ones_for_zeros(x: Val<'_>) -> Val<'_> {
    (!x.equal(0.0)).select(x, 1.0)
}

/// A product without one `factor`, given the `product` of all that are not zero and how many are.
fn without_factor<'b>(product: Val<'b>, zero_count: Val<'b>, factor: Val<'b>) -> Val<'b> {
    let no_other_is_zero = zero_count.equal(factor.equal(0.0).cast(zero_count.dtype()));
    no_other_is_zero.select(product / ones_for_zeros(factor), 0.0)
}

/// The gradient of a list is the list of its items' gradients, in which a gap stands for zeros.
fn list<'b>(op: ListOp, inputs: &[Val<'b>], g: Val<'b>) -> Option<Vec<Gradient<'b>>> {
    let b = g.builder;
    Some(match (op, inputs) {
        (ListOp::Of(_), items) => {
            let mut gradients = Vec::new();
            for (position, item) in items.iter().enumerate() {
                gradients.push(Some(g.item(b.dim_value(position.into()), item.ty())));
            }
            gradients
        }
        // Without an item, it has inserted a gap.
        (ListOp::Insert, &[_, position, ref item @ ..]) => {
            let dlist = b.op(ListOp::Erase, &[g, position]);
            let ditem = item.first().map(|item| g.item(position, item.ty()));
            vec![Some(dlist), None, ditem]
        }
        (ListOp::Erase, &[_, position]) => leading([b.op(ListOp::Insert, &[g, position])]),
        (ListOp::At(_), &[list, position]) => leading([list.zeros_like().inserted(position, g)]),
        (ListOp::Cut { axis, keeps }, &[x, lens]) => {
            leading([b.op(ListOp::Join { axis, keeps, ty: x.ty() }, &[g, lens])])
        }
        (ListOp::Join { axis, keeps, .. }, &[_, lens]) => {
            leading([b.op(ListOp::Cut { axis, keeps }, &[g, lens])])
        }
        _ => return None,
    })
}

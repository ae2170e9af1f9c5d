//! An LSTM and its gradient as loops.

use crate::{Activation, DType, Dim, Op, Result, Span, TensorType, Unary, Val, error};

/// Runs `body` over `count` steps, with a hidden and a cell state carried. Returns what it stacks.
fn recur<'b, const CAPTURES: usize>(
    count: Dim,
    carried: [Val<'b>; 2],
    captures: [Val<'b>; CAPTURES],
    body: impl for<'r> FnOnce(Val<'r>, [Val<'r>; 2], [Val<'r>; CAPTURES]) -> Vec<Val<'r>>,
) -> Result<Vec<Val<'b>>> {
    let b = carried[0].builder;
    let inputs = [&carried[..], &captures].concat();
    let types =
        std::iter::once(TensorType::new(DType::I64, [])).chain(inputs.iter().map(|x| x.ty()));
    let region = b.region(types, |_, arguments| {
        let captures = arguments[3..].try_into().map_err(|_| error!(Internal, "lost a capture"))?;
        Ok(body(arguments[0], [arguments[1], arguments[2]], captures))
    })?;
    let outputs = b.node(Op::Loop { count, carried: 2 }, &inputs, vec![region]);
    b.check().map(|()| outputs)
}

pub(super) fn forward<'b>(
    x: Val<'b>,
    recurrence: Val<'b>,
    h0: Val<'b>,
    c0: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let outputs = recur(x.dim(0), [h0, c0], [x, recurrence], |t, [h, c], [x, recurrence]| {
        let [i, o, f, g] = (x.gather(0, t) + h.matmul(recurrence.transpose())).chunks(1);
        let [i, o, f] = [i, o, f].map(|gate| gate.apply(Activation::Sigmoid));
        let g = g.apply(Unary::Tanh);
        let c = f * c + i * g;
        let h = o * c.apply(Unary::Tanh);
        vec![h, c, h, c, t.builder.concat(&[i, o, f, g], 1)]
    })?;
    Ok(outputs[2..].to_vec())
}

pub(super) fn backward<'b>(
    dhs: Val<'b>,
    dcs: Val<'b>,
    gates: Val<'b>,
    cs: Val<'b>,
    c0: Val<'b>,
    recurrence: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let steps = cs.dim(0);
    let earlier = c0.builder.concat(&[c0.unsqueeze(0), cs], 0).slice(Span::new(0, 0, steps));
    let [dhs, dcs, gates, cs, earlier] = [dhs, dcs, gates, cs, earlier].map(|x| x.flip(0));
    let captures = [dhs, dcs, gates, cs, earlier, recurrence];
    let outputs = recur(steps, [c0.zeros_like(); 2], captures, |t, [dh, dc], captures| {
        let [dhs, dcs, gates, cs, earlier, recurrence] = captures;
        let [i, o, f, g] = gates.gather(0, t).chunks(1);
        let squashed = cs.gather(0, t).apply(Unary::Tanh);
        let dh = dh + dhs.gather(0, t);
        let dc = dc + dcs.gather(0, t) + dh * o * (1.0 - squashed * squashed);
        let dgates = [
            dc * g * i * (1.0 - i),
            dh * squashed * o * (1.0 - o),
            dc * earlier.gather(0, t) * f * (1.0 - f),
            dc * i * (1.0 - g * g),
        ];
        let dgates = t.builder.concat(&dgates, 1);
        vec![dgates.matmul(recurrence), dc * f, dgates]
    })?;
    Ok(vec![outputs[2].flip(0), outputs[0], outputs[1]])
}

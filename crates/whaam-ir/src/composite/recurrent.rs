//! Recurrent layers and their gradients as loops.

use crate::{Activation, Result, Span, Unary, Val};

impl<'b> Val<'b> {
    /// The state before each step, given this, the state after each step, and the first state.
    pub fn one_step_earlier(self, first: Self) -> Self {
        self.builder.concat(&[first.unsqueeze(0), self], 0).slice(Span::new(0, 0, self.dim(0)))
    }

    /// Runs `body` on each step's number, the `carried` states and the `captures`, for as many steps
    /// as this is long. It gives the next states and then what is stacked. So does this, at the end.
    pub fn recur<const CARRIED: usize, const CAPTURES: usize>(
        self,
        carried: [Self; CARRIED],
        captures: [Self; CAPTURES],
        body: impl for<'r> FnOnce(Val<'r>, [Val<'r>; CARRIED], [Val<'r>; CAPTURES]) -> Vec<Val<'r>>,
    ) -> Result<Vec<Self>> {
        self.builder.repeat(self.dim(0), &carried, &captures, |step, carried, captures| {
            Ok(body(
                step,
                std::array::from_fn(|at| carried[at]),
                std::array::from_fn(|at| captures[at]),
            ))
        })
    }
}

pub(super) fn lstm<'b>(
    x: Val<'b>,
    recurrence: Val<'b>,
    h0: Val<'b>,
    c0: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let outputs = x.recur([h0, c0], [x, recurrence], |t, [h, c], [x, recurrence]| {
        let [i, o, f, g] = (x.gather(0, t) + h.matmul(recurrence.transpose())).chunks(1);
        let [i, o, f] = [i, o, f].map(|gate| gate.apply(Activation::Sigmoid));
        let g = g.apply(Unary::Tanh);
        let c = f * c + i * g;
        let h = o * c.apply(Unary::Tanh);
        vec![h, c, h, c, t.builder.concat(&[i, o, f, g], 1)]
    })?;
    Ok(outputs[2..].to_vec())
}

pub(super) fn lstm_grad<'b>(
    dhs: Val<'b>,
    dcs: Val<'b>,
    gates: Val<'b>,
    cs: Val<'b>,
    c0: Val<'b>,
    recurrence: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let earlier = cs.one_step_earlier(c0);
    let [dhs, dcs, gates, cs, earlier] = [dhs, dcs, gates, cs, earlier].map(|x| x.flip(0));
    let captures = [dhs, dcs, gates, cs, earlier, recurrence];
    let outputs = cs.recur([c0.zeros_like(); 2], captures, |t, [dh, dc], captures| {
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

pub(super) fn gru<'b>(x: Val<'b>, recurrence: Val<'b>, h0: Val<'b>) -> Result<Vec<Val<'b>>> {
    let outputs = x.recur([h0], [x, recurrence], |t, [h], [x, recurrence]| {
        let ([z, r, recurrent, input], products) =
            (x.gather(0, t).chunks(1), h.matmul(recurrence.transpose()).chunks::<3>(1));
        let [z, r] = [z + products[0], r + products[1]].map(|gate| gate.apply(Activation::Sigmoid));
        let recurrent = recurrent + products[2];
        let n = (r * recurrent + input).apply(Unary::Tanh);
        let h = z * (h - n) + n;
        vec![h, h, t.builder.concat(&[z, r, recurrent, n], 1)]
    })?;
    Ok(outputs[1..].to_vec())
}

pub(super) fn gru_grad<'b>(
    dhs: Val<'b>,
    terms: Val<'b>,
    hs: Val<'b>,
    h0: Val<'b>,
    recurrence: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let captures = [dhs.flip(0), terms.flip(0), hs.one_step_earlier(h0).flip(0), recurrence];
    let outputs =
        hs.recur([h0.zeros_like()], captures, |t, [dh], [dhs, terms, earlier, recurrence]| {
            let ([z, r, recurrent, n], dh) = (terms.gather(0, t).chunks(1), dh + dhs.gather(0, t));
            let dsum = dh * (1.0 - z) * (1.0 - n * n);
            let dterms = [
                dh * (earlier.gather(0, t) - n) * z * (1.0 - z),
                dsum * recurrent * r * (1.0 - r),
                dsum * r,
                dsum,
            ];
            vec![
                t.builder.concat(&dterms[..3], 1).matmul(recurrence) + dh * z,
                t.builder.concat(&dterms, 1),
            ]
        })?;
    Ok(vec![outputs[1].flip(0), outputs[0]])
}

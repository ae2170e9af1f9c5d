//! Recurrent layers and their gradients as loops.

use crate::{Result, Span, Val, cell};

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
        let [h, c, gates @ ..] = cell::lstm([i, o, f, g, c]);
        vec![h, c, h, c, t.builder.concat(&gates, 1)]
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
        let [dhs, dcs, gates, c, earlier] = [dhs, dcs, gates, cs, earlier].map(|x| x.gather(0, t));
        let [dgates @ .., dc] =
            cell::lstm_grad([dh + dhs, dc + dcs], [c, earlier], gates.chunks(1));
        let dgates = t.builder.concat(&dgates, 1);
        vec![dgates.matmul(recurrence), dc, dgates]
    })?;
    Ok(vec![outputs[2].flip(0), outputs[0], outputs[1]])
}

pub(super) fn gru<'b>(x: Val<'b>, recurrence: Val<'b>, h0: Val<'b>) -> Result<Vec<Val<'b>>> {
    let outputs = x.recur([h0], [x, recurrence], |t, [h], [x, recurrence]| {
        let products = h.matmul(recurrence.transpose()).chunks(1);
        let [h, terms @ ..] = cell::gru(x.gather(0, t).chunks(1), products, h);
        vec![h, h, t.builder.concat(&terms, 1)]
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
            let [dhs, terms, earlier] = [dhs, terms, earlier].map(|x| x.gather(0, t));
            let [dterms @ .., dh] = cell::gru_grad(dh + dhs, earlier, terms.chunks(1));
            vec![
                t.builder.concat(&dterms[..3], 1).matmul(recurrence) + dh,
                t.builder.concat(&dterms, 1),
            ]
        })?;
    Ok(vec![outputs[1].flip(0), outputs[0]])
}

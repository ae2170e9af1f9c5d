//! The decompositions of the LSTM and the GRU, and of their gradients: loops over the formulas in
//! `cell.rs`, whose letters they share.
//!
//! Time is the first axis. A plural such as `hs` holds one `h` for each step, and `h0` is the state
//! before the first step. A gradient runs backwards in time, so it flips the sequences that it
//! reads, and flips its result back.

use crate::{Result, Val, cell};

impl<'b> Val<'b> {
    /// Given the state after each step, and the `first` state, the state before each step.
    pub fn one_step_earlier(self, first: Self) -> Self {
        let all_states = self.builder.concat(&[first.unsqueeze(0), self], 0);
        all_states.narrow(0, 0, self.dim(0))
    }

    /// A loop with one step for each position of this value's first axis.
    ///
    /// `body` takes the step's number, the `carried` states and the `captures`. It returns the next
    /// states, and then any values that are to be stacked. The loop returns the last states, and
    /// then those stacks.
    pub fn recur<const CARRIED: usize, const CAPTURES: usize>(
        self,
        carried: [Self; CARRIED],
        captures: [Self; CAPTURES],
        body: impl for<'r> FnOnce(Val<'r>, [Val<'r>; CARRIED], [Val<'r>; CAPTURES]) -> Vec<Val<'r>>,
    ) -> Result<Vec<Self>> {
        self.builder.repeat(self.dim(0), &carried, &captures, |step, carried, captures| {
            let carried = std::array::from_fn(|index| carried[index]);
            let captures = std::array::from_fn(|index| captures[index]);
            Ok(body(step, carried, captures))
        })
    }
}

/// Gives `[hs, cs, gates]`. `inputs` are already multiplied by their weight and hold the biases.
/// `recurrence` is the weight that multiplies the previous `h`.
pub(super) fn lstm<'b>(
    inputs: Val<'b>,
    recurrence: Val<'b>,
    h0: Val<'b>,
    c0: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let mut outputs = inputs.recur([h0, c0], [inputs, recurrence], lstm_step)?;
    // The last `h` and `c` come first, but the stacks end with them anyway.
    Ok(outputs.split_off(2))
}

fn lstm_step<'r>(
    step: Val<'r>,
    [h, c]: [Val<'r>; 2],
    [inputs, recurrence]: [Val<'r>; 2],
) -> Vec<Val<'r>> {
    let sums = inputs.gather(0, step) + h.matmul(recurrence.transpose());
    let [i, o, f, g] = sums.chunks(1);
    let [h, c, gates @ ..] = cell::lstm([i, o, f, g, c]);
    let gates = step.builder.concat(&gates, 1);
    // `h` and `c` are both carried and stacked.
    vec![h, c, h, c, gates]
}

/// Gives `[dinputs, dh0, dc0]`.
pub(super) fn lstm_grad<'b>(
    dhs: Val<'b>,
    dcs: Val<'b>,
    gates: Val<'b>,
    cs: Val<'b>,
    c0: Val<'b>,
    recurrence: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let previous_cs = cs.one_step_earlier(c0);
    let [dhs, dcs, gates, cs, previous_cs] =
        [dhs, dcs, gates, cs, previous_cs].map(|sequence| sequence.flip(0));
    let zeros = c0.zeros_like();
    let captures = [dhs, dcs, gates, cs, previous_cs, recurrence];
    let outputs = cs.recur([zeros, zeros], captures, lstm_grad_step)?;

    let dh0 = outputs[0];
    let dc0 = outputs[1];
    let dinputs = outputs[2].flip(0);
    Ok(vec![dinputs, dh0, dc0])
}

/// The carried gradients come from the step after this one, and the sequences' from outside the layer.
fn lstm_grad_step<'r>(
    step: Val<'r>,
    [carried_dh, carried_dc]: [Val<'r>; 2],
    [sequences @ .., recurrence]: [Val<'r>; 6],
) -> Vec<Val<'r>> {
    let [dh, dc, gates, c, previous_c] = sequences.map(|sequence| sequence.gather(0, step));
    let [dgates @ .., d_previous_c] =
        cell::lstm_grad([carried_dh + dh, carried_dc + dc], [c, previous_c], gates.chunks(1));
    let dgates = step.builder.concat(&dgates, 1);
    let d_previous_h = dgates.matmul(recurrence);
    vec![d_previous_h, d_previous_c, dgates]
}

/// Gives `[hs, terms]`, from operands like those of `lstm`. The `terms` are what the gradient needs of
/// each step: `z`, `r`, the part of the candidate that `r` multiplies, and `n`.
pub(super) fn gru<'b>(inputs: Val<'b>, recurrence: Val<'b>, h0: Val<'b>) -> Result<Vec<Val<'b>>> {
    let mut outputs = inputs.recur([h0], [inputs, recurrence], gru_step)?;
    Ok(outputs.split_off(1))
}

fn gru_step<'r>(
    step: Val<'r>,
    [h]: [Val<'r>; 1],
    [inputs, recurrence]: [Val<'r>; 2],
) -> Vec<Val<'r>> {
    let from_h = h.matmul(recurrence.transpose()).chunks(1);
    let from_input = inputs.gather(0, step).chunks(1);
    let [h, terms @ ..] = cell::gru(from_input, from_h, h);
    vec![h, h, step.builder.concat(&terms, 1)]
}

/// Gives `[dinputs, dh0]`.
pub(super) fn gru_grad<'b>(
    dhs: Val<'b>,
    terms: Val<'b>,
    hs: Val<'b>,
    h0: Val<'b>,
    recurrence: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    let captures = [dhs.flip(0), terms.flip(0), hs.one_step_earlier(h0).flip(0), recurrence];
    let outputs = hs.recur([h0.zeros_like()], captures, gru_grad_step)?;

    let dh0 = outputs[0];
    let dinputs = outputs[1].flip(0);
    Ok(vec![dinputs, dh0])
}

fn gru_grad_step<'r>(
    step: Val<'r>,
    [carried_dh]: [Val<'r>; 1],
    [sequences @ .., recurrence]: [Val<'r>; 4],
) -> Vec<Val<'r>> {
    let [dh, terms, previous_h] = sequences.map(|sequence| sequence.gather(0, step));
    // `direct` is the part of the previous `h`'s gradient that does not pass through the matmul.
    let [dterms @ .., direct] = cell::gru_grad(carried_dh + dh, previous_h, terms.chunks(1));
    // Only the first three terms have a share of the matmul.
    let through_matmul = step.builder.concat(&dterms[..3], 1).matmul(recurrence);
    let d_previous_h = through_matmul + direct;
    vec![d_previous_h, step.builder.concat(&dterms, 1)]
}

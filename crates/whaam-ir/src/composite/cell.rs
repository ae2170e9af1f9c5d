//! The elementwise part of one step of an LSTM or a GRU, and of its gradient.
//!
//! The decompositions wrap these formulas in a loop, and back ends make kernels of them. The letters
//! are those of ONNX's equations, and `d` before one means the gradient with respect to it:
//!
//! - Both layers: `h` is the output.
//! - LSTM: `i`, `o` and `f` are the input, output and forget gates, `g` is the candidate, and `c` is
//!   the cell.
//! - GRU: `z` and `r` are the update and reset gates, and `n` is the candidate.

use crate::{Activation, Unary, Val};

/// From the four gates before their activations and the previous cell, to `[h, c, i, o, f, g]`.
pub fn lstm([i, o, f, g, previous_c]: [Val<'_>; 5]) -> [Val<'_>; 6] {
    let [i, o, f] = [i, o, f].map(|gate| gate.apply(Activation::Sigmoid));
    let g = g.apply(Unary::Tanh);
    let c = f * previous_c + i * g;
    let h = o * c.apply(Unary::Tanh);
    [h, c, i, o, f, g]
}

/// The gradients of the five values that [`lstm`] takes, given the activated gates that it gave.
pub fn lstm_grad<'b>(
    [dh, dc]: [Val<'b>; 2],
    [c, previous_c]: [Val<'b>; 2],
    [i, o, f, g]: [Val<'b>; 4],
) -> [Val<'b>; 5] {
    let tanh_c = c.apply(Unary::Tanh);
    // The cell is read by the next step, and by this step's output.
    let dc = dc + dh * o * (1.0 - tanh_c * tanh_c);

    let d_i = dc * g * i * (1.0 - i);
    let d_o = dh * tanh_c * o * (1.0 - o);
    let d_f = dc * previous_c * f * (1.0 - f);
    let d_g = dc * i * (1.0 - g * g);
    let d_previous_c = dc * f;
    [d_i, d_o, d_f, d_g, d_previous_c]
}

/// One step of a GRU. It takes the four terms that the input contributes, the three that the
/// previous output contributes through its matmul, and that output. It gives the next output, and
/// then the four values that [`gru_grad`] needs.
pub fn gru<'b>(
    [z, r, n_recurrent, n_input]: [Val<'b>; 4],
    [z_from_h, r_from_h, n_from_h]: [Val<'b>; 3],
    previous_h: Val<'b>,
) -> [Val<'b>; 5] {
    let [z, r] = [z + z_from_h, r + r_from_h].map(|gate| gate.apply(Activation::Sigmoid));
    let n_recurrent = n_recurrent + n_from_h;
    let n = (r * n_recurrent + n_input).apply(Unary::Tanh);
    // This is `z * previous_h + (1 - z) * n`.
    let h = z * (previous_h - n) + n;
    [h, z, r, n_recurrent, n]
}

/// The gradients of the input's four terms, and then the part of the previous output's gradient
/// that does not pass through its matmul.
pub fn gru_grad<'b>(
    dh: Val<'b>,
    previous_h: Val<'b>,
    [z, r, n_recurrent, n]: [Val<'b>; 4],
) -> [Val<'b>; 5] {
    let dn_input = dh * (1.0 - z) * (1.0 - n * n);
    let dz = dh * (previous_h - n) * z * (1.0 - z);
    let dr = dn_input * n_recurrent * r * (1.0 - r);
    let dn_recurrent = dn_input * r;
    let d_previous_h = dh * z;
    [dz, dr, dn_recurrent, dn_input, d_previous_h]
}

//! The elementwise part of one step of a recurrent layer, and of its gradient.

use crate::{Activation, Unary, Val};

/// From the four gates' sums and the earlier cell, to the output, the cell and the four gates.
pub fn lstm([i, o, f, g, c]: [Val<'_>; 5]) -> [Val<'_>; 6] {
    let [i, o, f] = [i, o, f].map(|gate| gate.apply(Activation::Sigmoid));
    let g = g.apply(Unary::Tanh);
    let c = f * c + i * g;
    [o * c.apply(Unary::Tanh), c, i, o, f, g]
}

/// The gradients of what [`lstm`] takes.
pub fn lstm_grad<'b>(
    [dh, dc]: [Val<'b>; 2],
    [c, earlier]: [Val<'b>; 2],
    [i, o, f, g]: [Val<'b>; 4],
) -> [Val<'b>; 5] {
    let squashed = c.apply(Unary::Tanh);
    let dc = dc + dh * o * (1.0 - squashed * squashed);
    [
        dc * g * i * (1.0 - i),
        dh * squashed * o * (1.0 - o),
        dc * earlier * f * (1.0 - f),
        dc * i * (1.0 - g * g),
        dc * f,
    ]
}

/// From the input's four terms, the earlier output's three `products` and that output, to the next
/// output and the four terms that its gradient needs.
pub fn gru<'b>(
    [z, r, recurrent, input]: [Val<'b>; 4],
    products: [Val<'b>; 3],
    h: Val<'b>,
) -> [Val<'b>; 5] {
    let [z, r] = [z + products[0], r + products[1]].map(|gate| gate.apply(Activation::Sigmoid));
    let recurrent = recurrent + products[2];
    let n = (r * recurrent + input).apply(Unary::Tanh);
    [z * (h - n) + n, z, r, recurrent, n]
}

/// The gradients of the input's four terms, and the earlier output's apart from its products.
pub fn gru_grad<'b>(
    dh: Val<'b>,
    earlier: Val<'b>,
    [z, r, recurrent, n]: [Val<'b>; 4],
) -> [Val<'b>; 5] {
    let dsum = dh * (1.0 - z) * (1.0 - n * n);
    [dh * (earlier - n) * z * (1.0 - z), dsum * recurrent * r * (1.0 - r), dsum * r, dsum, dh * z]
}

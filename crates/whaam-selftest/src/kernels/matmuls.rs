//! Cases for matmuls, and for the layers that are made of them: the LSTM and the GRU.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use fastrand::Rng;
use whaam_ir::{Composite, Span};

use crate::{Cases, dims, random, randoms};

pub(super) fn matrix_products_in_every_layout(cases: &mut Cases) {
    let mut rng = Rng::with_seed(2);
    let sizes = [
        (1, 1, 1),
        (7, 0, 5),
        (1, 300, 70),
        (3, 131, 259),
        (5, 3, 131),
        (101, 67, 35),
        (13, 530, 49),
        (9, 5000, 7),
        (200, 40, 301),
    ];
    for (rows, depth, columns) in sizes {
        let shapes: [&[usize]; 6] = [
            &[rows, depth],
            &[depth, rows],
            &[depth, columns],
            &[columns, depth],
            &[columns],
            &[rows, columns],
        ];
        let inputs = shapes.map(|shape| random(&mut rng, shape));
        cases.add(&inputs, |_, [left, left_transposed, right, right_transposed, bias, addend]| {
            // What follows each matmul is there to be fused into it.
            vec![
                left.matmul(right) + bias,
                left_transposed.transpose().matmul(right) + addend,
                left.matmul(right_transposed.transpose()) + -addend,
                (left.matmul(right_transposed.transpose()) + bias).abs(),
            ]
        });
    }
    batched_matmuls_of_views(cases);
}

fn batched_matmuls_of_views(cases: &mut Cases) {
    cases.add(&randoms(&[&[2, 9, 3, 11], &[3, 11, 17], &[22, 5]]), |_, [x, per_head, matrix]| {
        let heads = x.permute(&[0, 2, 1, 3]);
        let every_other_row =
            matrix.slice(Span { axis: 0, start: 21.into(), len: 11.into(), step: -2 });
        // The right one of these has no axis along which its elements are neighbours.
        let strided_left = x.permute(&[3, 0, 1, 2]).reshape(&dims(&[11, 2, 9, 3]));
        let strided_right = per_head.move_axis(2, 0).layer(0, 0);
        let strided = strided_left.matmul(strided_right);
        vec![
            heads.matmul(per_head.broadcast(&dims(&[2, 3, 11, 17]))),
            heads.matmul(every_other_row),
            strided,
        ]
    });
}

pub(super) fn lstm_and_its_gradient(cases: &mut Cases) {
    for (steps, batch, hidden) in [(1, 1, 1), (4, 7, 19), (2, 50, 67), (3, 1, 130)] {
        let state = &[batch, hidden];
        let states = &[steps, batch, hidden];
        let gates = &[steps, batch, 4 * hidden];
        let inputs = randoms(&[gates, &[4 * hidden, hidden], state, state, states, states]);
        cases.add(&inputs, |builder, [x, recurrence, h0, c0, dhs, dcs]| {
            // Scaled so that the gates do not saturate.
            let recurrence = recurrence / (hidden as f64).sqrt();
            let [hs, cs, gates] = builder.ops(Composite::Lstm, &[x, recurrence, h0, c0]);
            let [dx, dh0, dc0] =
                builder.ops(Composite::LstmGrad, &[dhs, dcs, gates, cs, c0, recurrence]);
            vec![hs, cs, gates, dx, dh0, dc0]
        });
    }
}

pub(super) fn gru_and_its_gradient(cases: &mut Cases) {
    for (steps, batch, hidden) in [(1, 1, 1), (4, 7, 19), (2, 50, 67), (3, 2, 130)] {
        let inputs = randoms(&[
            &[steps, batch, 4 * hidden],
            &[3 * hidden, hidden],
            &[batch, hidden],
            &[steps, batch, hidden],
        ]);
        cases.add(&inputs, |builder, [x, recurrence, h0, dhs]| {
            let recurrence = recurrence / (hidden as f64).sqrt();
            let [hs, terms] = builder.ops(Composite::Gru, &[x, recurrence, h0]);
            let [dx, dh0] = builder.ops(Composite::GruGrad, &[dhs, terms, hs, h0, recurrence]);
            vec![hs, terms, dx, dh0]
        });
    }
}

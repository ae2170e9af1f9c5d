//! Cases for matmuls, and for the layers that are made of them: attention, the LSTM and the GRU.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use fastrand::Rng;
use whaam_ir::mask::Mask;
use whaam_ir::{Attention, Composite, DType, Dim, Span, Val};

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

#[derive(Clone, Copy, PartialEq)]
enum MaskKind {
    Zeros,
    /// Random biases, and no key from the future.
    CausalWithBias,
    /// Each example has its own number of keys.
    Padding,
    /// A band of keys, beyond whose reach the last queries see nothing at all.
    Window,
    /// Leaves the last queries only infinite scores, so that their weights are NaN unless guarded.
    EmptyRows,
    /// Random biases, which in a random half of the places replace the scores.
    Filled,
    /// A window in zoned form, which starts at another key in each example.
    Zoned,
}

impl MaskKind {
    const ALL: [Self; 7] = [
        Self::Zeros,
        Self::CausalWithBias,
        Self::Padding,
        Self::Window,
        Self::EmptyRows,
        Self::Filled,
        Self::Zoned,
    ];

    /// The mask for scores of this `shape`, which is `[batch, heads, queries, keys]`.
    fn build<'b>(self, shape: &[Dim], bias: Val<'b>) -> Mask<Val<'b>> {
        let builder = bias.builder;
        let [example, query, key] = [0, 2, 3].map(|axis| builder.positions(shape, axis));
        let zero = || builder.scalar(DType::F32, 0.0);
        let lowest = f64::from(f32::MIN);
        let added = match self {
            Self::Zeros => zero(),
            Self::CausalWithBias => bias + (!query.less(key)).select(zero(), f64::NEG_INFINITY),
            Self::Padding => key.less(example * 3.0 + 9.0).select(zero(), lowest),
            Self::Window => {
                let is_in_band = key.greater(query + 17.0) & key.less(query + 40.0);
                is_in_band.select(zero(), lowest)
            }
            Self::EmptyRows => key.greater(query + 3.0).select(zero(), f64::NEG_INFINITY),
            Self::Filled => {
                let keep = bias.greater(0.0).cast(DType::F32).broadcast(shape);
                return Mask { bias: bias.broadcast(shape), keep: Some(keep), boundaries: None };
            }
            Self::Zoned => {
                let first_key = query + example * 5.0 - 30.0;
                let boundaries = builder.concat(&[first_key, first_key + 37.0], 3);
                let zones_shape = [shape[0], shape[1], 4.into(), shape[3]];
                let is_in_window = builder.positions(&zones_shape, 2).equal(1.0);
                return Mask {
                    bias: is_in_window.select(bias.narrow(1, 0, 1), lowest).broadcast(&zones_shape),
                    keep: Some(is_in_window.cast(DType::F32).broadcast(&zones_shape)),
                    boundaries: Some(boundaries.broadcast(&[&shape[..3], &[2.into()]].concat())),
                };
            }
        };
        Mask::added(added.broadcast(shape))
    }
}

pub(super) fn attention_under_every_kind_of_mask(cases: &mut Cases) {
    let sizes = [
        [1, 1, 1, 1, 1, 1, 1],
        [2, 4, 2, 13, 19, 5, 17],
        [1, 2, 1, 300, 290, 3, 2],
        [2, 1, 1, 50, 70, 70, 8],
    ];
    for [batch, heads, key_heads, queries, keys, width, value_width] in sizes {
        // The queries and the keys come in other layouts than the op's, as they do in models.
        let inputs = randoms(&[
            &[batch, queries, heads, width],
            &[batch, key_heads, width, keys],
            &[batch, key_heads, keys, value_width],
            &[batch, heads, queries, value_width],
            &[heads, queries, keys],
        ]);
        let scores_shape = dims(&[batch, heads, queries, keys]);
        let scale = 0.5 / (width as f64).sqrt();

        for kind in MaskKind::ALL {
            cases.add(&inputs, |builder, [q, k, v, dy, bias]| {
                let mask = kind.build(&scores_shape, bias);
                let q = q.permute(&[0, 2, 1, 3]);
                let k = k.transpose();
                let attention = Attention::new(scale, kind == MaskKind::EmptyRows).taking(&mask);
                let operands = [vec![q, k, v], mask.operands()].concat();
                let [y, statistics] = builder.ops(Composite::Attention(attention), &operands);
                let saved = [vec![q, k, v, y, statistics, dy], mask.operands()].concat();
                let [dq, dk, dv] = builder.ops(Composite::AttentionGrad(attention), &saved);
                vec![y, dq, dk, dv]
            });
        }
    }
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

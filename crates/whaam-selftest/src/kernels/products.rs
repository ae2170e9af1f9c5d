//! Matrix products, and the layers that are made of them.

use fastrand::Rng;
use whaam_ir::{Attention, Composite, DType, Span, Val};

use crate::{Cases, dims, random, randoms};

pub(crate) fn matrix_products_in_every_layout(cases: &mut Cases) {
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
        cases.add(&shapes.map(|shape| random(&mut rng, shape)), |_, x| {
            vec![
                x[0].matmul(x[2]) + x[4],
                x[1].transpose().matmul(x[2]) + x[5],
                x[0].matmul(x[3].transpose()) + -x[5],
                (x[0].matmul(x[3].transpose()) + x[4]).abs(),
            ]
        });
    }
    cases.add(&randoms(&[&[2, 9, 3, 11], &[3, 11, 17], &[22, 5]]), |_, x| {
        let heads = x[0].permute(&[0, 2, 1, 3]);
        let every_other = x[2].slice(Span { axis: 0, start: 21.into(), len: 11.into(), step: -2 });
        let strided = x[0]
            .permute(&[3, 0, 1, 2])
            .reshape(&dims(&[11, 2, 9, 3]))
            .matmul(x[1].move_axis(2, 0).slice(Span::new(0, 0, 1)).squeeze(&[0]));
        vec![
            heads.matmul(x[1].broadcast(&dims(&[2, 3, 11, 17]))),
            heads.matmul(every_other),
            strided,
        ]
    });
}

pub(crate) fn attention_under_every_kind_of_mask(cases: &mut Cases) {
    // The batch, both numbers of heads, queries, keys, and both widths.
    let sizes = [
        [1, 1, 1, 1, 1, 1, 1],
        [2, 4, 2, 13, 19, 5, 17],
        [1, 2, 1, 300, 290, 3, 2],
        [2, 1, 1, 50, 70, 70, 8],
    ];
    for [batch, heads, shared, queries, keys, width, value_width] in sizes {
        let inputs = randoms(&[
            &[batch, queries, heads, width],
            &[batch, shared, width, keys],
            &[batch, shared, keys, value_width],
            &[batch, heads, queries, value_width],
            &[heads, queries, keys],
        ]);
        for kind in 0..5 {
            cases.add(&inputs, |b, x| {
                let shape = dims(&[batch, heads, queries, keys]);
                let [example, query, key] = [0, 2, 3].map(|axis| b.positions(&shape, axis));
                let unless = |open, fill: f64| Val::select(open, b.scalar(DType::F32, 0.0), fill);
                let mask = match kind {
                    0 => b.scalar(DType::F32, 0.0),
                    1 => x[4] + unless(!query.less(key), f64::NEG_INFINITY),
                    2 => unless(key.less(example * 3.0 + 9.0), f32::MIN.into()),
                    // A window, beyond whose reach the last queries see nothing at all.
                    3 => {
                        unless(key.greater(query + 17.0) & key.less(query + 40.0), f32::MIN.into())
                    }
                    _ => unless(key.greater(query + 3.0), f64::NEG_INFINITY),
                };
                let form =
                    Attention { scale: (0.5 / (width as f64).sqrt()).into(), guarded: kind == 4 };
                let operands =
                    [x[0].permute(&[0, 2, 1, 3]), x[1].transpose(), x[2], mask.broadcast(&shape)];
                let [y, statistics] = b.ops(Composite::Attention(form), &operands);
                let saved = [&operands[..], &[y, statistics, x[3]]].concat();
                [&[y][..], &b.ops::<3>(Composite::AttentionGrad(form), &saved)].concat()
            });
        }
    }
}

pub(crate) fn lstm_and_its_gradient(cases: &mut Cases) {
    for (steps, batch, hidden) in [(1, 1, 1), (4, 7, 19), (2, 50, 67)] {
        let (states, state): (&[usize], &[usize]) = (&[steps, batch, hidden], &[batch, hidden]);
        cases.add(
            &randoms(&[
                &[steps, batch, 4 * hidden],
                &[4 * hidden, hidden],
                state,
                state,
                states,
                states,
            ]),
            |b, x| {
                let recurrence = x[1] / (hidden as f64).sqrt();
                let [hs, cs, gates] = b.ops(Composite::Lstm, &[x[0], recurrence, x[2], x[3]]);
                [
                    [hs, cs, gates],
                    b.ops(Composite::LstmGrad, &[x[4], x[5], gates, cs, x[3], recurrence]),
                ]
                .concat()
            },
        );
    }
}

pub(crate) fn gru_and_its_gradient(cases: &mut Cases) {
    for (steps, batch, hidden) in [(1, 1, 1), (4, 7, 19), (2, 50, 67), (3, 2, 130)] {
        cases.add(
            &randoms(&[
                &[steps, batch, 4 * hidden],
                &[3 * hidden, hidden],
                &[batch, hidden],
                &[steps, batch, hidden],
            ]),
            |b, x| {
                let recurrence = x[1] / (hidden as f64).sqrt();
                let [hs, terms] = b.ops(Composite::Gru, &[x[0], recurrence, x[2]]);
                [[hs, terms], b.ops(Composite::GruGrad, &[x[3], terms, hs, x[2], recurrence])]
                    .concat()
            },
        );
    }
}

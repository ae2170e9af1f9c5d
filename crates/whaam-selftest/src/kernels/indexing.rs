//! Kernels that move elements.

use fastrand::Rng;
use whaam_ir::{Combine, IndexKind, Op, Span};

use crate::{Cases, dims, integers, random, randoms};

pub(crate) fn gathers_scatters_and_windows(cases: &mut Cases) {
    let mut rng = Rng::with_seed(8);
    let inputs = [random(&mut rng, &[3, 50, 131]), integers(&mut rng, &[7, 60], -50..50)];
    cases.add(&inputs, |b, x| {
        let checked = x[1].apply(Op::CheckIndex { len: 50.into(), kind: IndexKind::Position });
        let (rows, columns) = (x[0].gather(1, checked), x[0].gather(2, x[1]));
        let span = Span { axis: 2, start: 130.into(), len: 44.into(), step: -3 };
        vec![
            rows,
            columns,
            b.op(Op::ScatterAdd(1), &[x[0], checked, rows]),
            b.op(Op::ScatterAdd(2), &[x[0].zeros_like(), x[1], columns]),
            x[0].update_slice(span, Combine::Add, x[0].slice(span).flip(1)),
            (-x[0]).update_slice(span, Combine::Replace, x[0].slice(Span::new(2, 1, 44))),
            b.concat(
                &[
                    x[1].transpose(),
                    x[1].reshape(&dims(&[60, 7])),
                    x[1].transpose().slice(Span::new(1, 0, 0)),
                ],
                1,
            ),
        ]
    });
    cases.add(&randoms(&[&[5, 31, 7, 301]]), |_, x| vec![x[0].permute(&[3, 1, 0, 2])]);
}

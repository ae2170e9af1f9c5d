//! Cases for the kernels that move elements: gathers, scatters, updates of slices, joins and copies.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use fastrand::Rng;
use whaam_ir::{Combine, IndexKind, Op, Span};

use crate::values::random_integers;
use crate::{Cases, dims, random, randoms};

pub(super) fn gathers_scatters_and_windows(cases: &mut Cases) {
    let mut rng = Rng::with_seed(8);
    let inputs = [random(&mut rng, &[3, 50, 131]), random_integers(&mut rng, &[7, 60], -50..50)];
    cases.add(&inputs, |builder, [x, indices]| {
        // Checked indices count from the end when negative. Unchecked ones are then out of range.
        let checked = indices.apply(Op::CheckIndex { len: 50.into(), kind: IndexKind::Position });
        let rows = x.gather(1, checked);
        let columns = x.gather(2, indices);
        let scattered_rows = x.scatter_add(1, checked, rows);
        let scattered_columns = x.zeros_like().scatter_add(2, indices, columns);

        let backwards = Span { axis: 2, start: 130.into(), len: 44.into(), step: -3 };
        let added = x.update_slice(backwards, Combine::Add, x.slice(backwards).flip(1));
        let replaced = (-x).update_slice(backwards, Combine::Replace, x.narrow(2, 1, 44));

        let strided = indices.transpose();
        let contiguous = indices.reshape(&dims(&[60, 7]));
        let empty = indices.transpose().narrow(1, 0, 0);
        let joined = builder.concat(&[strided, contiguous, empty], 1);
        vec![rows, columns, scattered_rows, scattered_columns, added, replaced, joined]
    });
    cases.add(&randoms(&[&[5, 31, 7, 301]]), |_, [x]| vec![x.permute(&[3, 1, 0, 2])]);
}

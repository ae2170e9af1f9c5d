//! What is particular to the CPU's attention kernels, against the reference interpreter.

mod support;

use support::{TOLERANCE, check};
use whaam_ir::mask::{KEY_AXIS, Mask};
use whaam_ir::{Attention, Composite, DType, Op};
use whaam_selftest::{dims, randoms};

/// Checks both directions with q, k, v and dy in `dtype`, and returns the names of the kernels.
fn check_narrow(dtype: DType, queries: usize, y_type: DType, tolerance: f64) -> Vec<String> {
    let inputs =
        randoms(&[&[2, queries, 2, 32], &[2, 1, 13, 32], &[2, 1, 13, 11], &[2, 2, queries, 11]]);
    let inputs: Vec<_> = inputs.iter().map(|tensor| tensor.view().cast(dtype).unwrap()).collect();
    check(tolerance, &inputs, |builder, inputs| {
        let [q, k, v, dy] = [0, 1, 2, 3].map(|position| inputs[position].apply(Op::Widen));
        let q = q.permute(&[0, 2, 1, 3]);
        let bias = builder.filled(DType::F32, &dims(&[2, 2, queries, 13]), 0.0);
        let form = Attention::new(0.2, false);
        let [y, statistics] = builder.ops(Composite::Attention(form), &[q, k, v, bias]);
        let saved_y = if y_type == DType::F32 { y } else { y.cast(y_type).apply(Op::Widen) };
        let saved = [q, k, v, saved_y, statistics, dy, bias];
        let [dq, dk, dv] = builder.ops(Composite::AttentionGrad(form), &saved);
        vec![y, dq, dk, dv]
    })
}

#[test]
fn operands_in_16_bits_are_read_as_they_are() {
    let count_casts =
        |names: Vec<String>| names.iter().filter(|name| name.contains("Cast")).count();
    for dtype in [DType::BF16, DType::F16] {
        for queries in [1, 9] {
            assert_eq!(count_casts(check_narrow(dtype, queries, DType::F32, TOLERANCE)), 0);
        }
    }
    // The reference does not read y, so its rounding to 8 bits shows in the gradients.
    assert_eq!(count_casts(check_narrow(DType::BF16, 9, DType::BF16, 1.0 / 256.0)), 1);
}

#[test]
fn rotary_embedding_as_transformers_writes_it_is_one_kernel() {
    let inputs = randoms(&[&[2, 5, 3, 22], &[2, 1, 5, 22], &[2, 1, 5, 22]]);
    let names = check(TOLERANCE, &inputs, |builder, inputs| {
        let x = inputs[0].permute(&[0, 2, 1, 3]);
        let turned = builder.concat(&[-x.narrow(3, 11, 11), x.narrow(3, 0, 11)], 3);
        vec![(x * inputs[1] + turned * inputs[2]).permute(&[0, 2, 1, 3])]
    });
    assert_eq!(names, ["Rotary"]);
}

#[test]
fn a_score_that_is_nan_spoils_its_own_query_alone() {
    let inputs = randoms(&[&[1, 1, 9, 4], &[1, 1, 300, 4], &[1, 1, 300, 3]]);
    check(TOLERANCE, &inputs, |builder, inputs| {
        let shape = dims(&[1, 1, 9, 300]);
        let is_spoilt =
            (builder.positions(&shape, 2) * 70.0).equal(builder.positions(&shape, KEY_AXIS));
        let bias = is_spoilt.select(builder.scalar(DType::F32, f64::NAN), 0.0).broadcast(&shape);
        let y =
            Attention::new(0.5, false).apply([inputs[0], inputs[1], inputs[2]], Mask::added(bias));
        // NaN does not equal itself, which comparing two runs needs.
        vec![y.equal(y).select(y, 7.0)]
    });
}

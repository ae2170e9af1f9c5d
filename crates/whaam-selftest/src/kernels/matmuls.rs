//! Cases for matmuls, with quantised weights too, and for the layers that are made of them: the LSTM and the GRU.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use fastrand::Rng;
use whaam_ir::{Composite, DType, Quantized, Span, Tensor};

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
    for sizes in [[1, 1, 1], [4, 7, 19], [2, 50, 67], [3, 1, 130]] {
        add_lstm(cases, sizes);
    }
}

pub(super) fn gru_and_its_gradient(cases: &mut Cases) {
    for sizes in [[1, 1, 1], [4, 7, 19], [2, 50, 67], [3, 2, 130]] {
        add_gru(cases, sizes);
    }
}

pub(super) fn recurrent_layers_in_bf16(cases: &mut Cases) {
    add_lstm(cases, [4, 35, 45]);
    add_gru(cases, [4, 3, 160]);
}

fn add_lstm(cases: &mut Cases, [steps, batch, hidden]: [usize; 3]) {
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

fn add_gru(cases: &mut Cases, [steps, batch, hidden]: [usize; 3]) {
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

pub(super) fn quantised_matmuls_and_their_gradients(cases: &mut Cases) {
    let mut rng = Rng::with_seed(7);
    // A few rows whose depth ends with a block may have a kernel of their own.
    add_quantized(cases, &mut rng, DType::U8, blocks_of(4, 32), [1, 1120, 21]);
    add_quantized(cases, &mut rng, DType::U8, blocks_of(2, 128), [7, 256, 5]);
    add_quantized(cases, &mut rng, DType::U8, blocks_of(2, 16), [2, 35, 19]);
    add_quantized(cases, &mut rng, DType::U8, blocks_of(8, 16), [11, 40, 3]);
    let whole_rows = Quantized { bits: 8, block: None, is_integral: false, may_round: false };
    add_quantized(cases, &mut rng, DType::I8, whole_rows, [3, 48, 33]);
    add_quantized(cases, &mut rng, DType::I8, whole_rows, [9, 13, 7]);
}

pub(super) fn quantised_matmuls_in_bf16(cases: &mut Cases) {
    add_quantized(cases, &mut Rng::with_seed(8), DType::U8, blocks_of(4, 32), [33, 90, 35]);
}

fn blocks_of(bits: u32, block: usize) -> Quantized {
    Quantized::in_blocks(bits, block)
}

fn add_quantized(
    cases: &mut Cases,
    rng: &mut Rng,
    dtype: DType,
    format: Quantized,
    [rows, depth, columns]: [usize; 3],
) {
    let block = format.block.unwrap_or(depth);
    let blocks = depth.div_ceil(block);
    let bytes_per_column = blocks * block * format.bits as usize / 8;
    let (lowest, highest) = dtype.integer_range();
    let bytes = (0..columns * bytes_per_column).map(|_| rng.i128(lowest..=highest));
    let inputs = [
        Tensor::from_integers(dtype, &[columns, bytes_per_column], bytes).unwrap(),
        random(rng, &[columns, blocks]),
        random(rng, &[columns, blocks]),
        random(rng, &[rows, depth]),
        random(rng, &[rows, columns]),
    ];
    cases.add(&inputs, |builder, [codes, scales, zero_points, x, dy]| {
        let mut results =
            vec![builder.op(Composite::QuantizedMatMul(format), &[x, codes, scales, zero_points])];
        if format.is_blockwise(dtype) {
            let gradient = Composite::QuantizedMatMulGrad(format);
            results.push(builder.op(gradient, &[dy, codes, scales, zero_points]));
        }
        results
    });
}

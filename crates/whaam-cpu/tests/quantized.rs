//! Matmuls with quantised weights, against their definition `x ((codes - zero points) * scales)'`.

mod support;

use std::ops::RangeInclusive;

use fastrand::Rng;
use support::TOLERANCE;
use whaam_compile::Passes;
use whaam_cpu::Isa;
use whaam_ir::{Activation, Composite, DType, Quantized, Rounded, Tensor};
use whaam_kernels::gemm::RoundedMatMul;
use whaam_selftest::{graph_of, program, random};

/// Rows, depth and columns.
const SIZES: [[usize; 3]; 6] =
    [[1, 1, 1], [1, 70, 300], [2, 33, 129], [7, 300, 67], [200, 5, 17], [3, 8300, 9]];

/// Both operands are bytes less a zero point, so integer instructions may multiply them.
const BYTES: Quantized = Quantized { bits: 8, block: None, is_integral: true, may_round: false };

fn random_integers(
    rng: &mut Rng,
    dtype: DType,
    shape: &[usize],
    range: RangeInclusive<i128>,
) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.i128(range.clone()));
    Tensor::from_integers(dtype, shape, values).unwrap()
}

/// The inputs are the left operand, the codes, the scales and the zero points. The ReLU tests that the
/// kernel applies its epilogue.
fn check(format: Quantized, inputs: &[Tensor], tolerance: f64) {
    let names = support::check(tolerance, inputs, |builder, operands| {
        vec![builder.op(Composite::QuantizedMatMul(format), operands).apply(Activation::Relu)]
    });
    assert!(names.iter().any(|name| name.starts_with("QuantizedMatMul")), "{names:?}");
}

#[test]
fn matmuls_of_bytes_are_exact() {
    let mut rng = Rng::with_seed(1);
    for [rows, depth, columns] in SIZES {
        for dtype in [DType::U8, DType::I8] {
            let left_zero_point = rng.i128(0..256);
            let left_range = -left_zero_point..=255 - left_zero_point;
            let (lowest, highest) = dtype.integer_range();
            let inputs = [
                random_integers(&mut rng, DType::F32, &[rows, depth], left_range),
                random_integers(&mut rng, dtype, &[columns, depth], lowest..=highest),
                random_integers(&mut rng, DType::F32, &[columns, 1], 1..=1),
                random_integers(&mut rng, DType::F32, &[columns, 1], lowest..=highest),
            ];
            // Without integer instructions, sums beyond 2^24 are rounded on the way.
            let sums_fit_in_f32 = depth * 255 * 255 < 1 << 24;
            check(BYTES, &inputs, if sums_fit_in_f32 { 0.0 } else { TOLERANCE });
        }
    }
}

/// Codes within 64 of the middle take a faster instruction, whose sums would saturate just beyond.
#[test]
fn matmuls_with_small_codes_are_exact() {
    let mut rng = Rng::with_seed(3);
    let depth = 203;
    let columns = 150;
    for (lowest, highest) in [(-64, 64), (64, 64), (-64, -64), (64, 65), (-65, -64)] {
        for (dtype, middle) in [(DType::I8, 0), (DType::U8, 128)] {
            // A row is shifted to start at zero, so it needs a zero to keep its large values.
            let left = (0..7 * depth).map(|index| if index % depth == 0 { 0 } else { 255 });
            let codes = middle + lowest..=middle + highest;
            let inputs = [
                Tensor::from_integers(DType::F32, &[7, depth], left).unwrap(),
                random_integers(&mut rng, dtype, &[columns, depth], codes),
                random_integers(&mut rng, DType::F32, &[columns, 1], -1..=1),
                random_integers(&mut rng, DType::F32, &[columns, 1], middle..=middle),
            ];
            check(BYTES, &inputs, 0.0);
        }
    }
}

#[test]
fn codes_of_every_width_in_blocks() {
    let mut rng = Rng::with_seed(2);
    for [rows, depth, columns] in SIZES {
        for (bits, block) in [(2, 16), (4, 32), (8, 128)] {
            let blocks = depth.div_ceil(block);
            let bytes_per_column = blocks * block * bits / 8;
            let highest_code = (1 << bits) - 1;
            let inputs = [
                random(&mut rng, &[2, rows, depth]),
                random_integers(&mut rng, DType::U8, &[columns, bytes_per_column], 0..=255),
                random(&mut rng, &[columns, blocks]),
                random_integers(&mut rng, DType::F32, &[columns, blocks], 0..=highest_code),
            ];
            let format = Quantized::in_blocks(bits as u32, block);
            check(format, &inputs, TOLERANCE);

            // Codes that are not row-major take another kernel.
            support::check(TOLERANCE, &inputs, |builder, inputs| {
                let [x, codes, scales, zeros] = inputs.try_into().unwrap();
                let codes = codes.reshape(&[codes.dim(1), codes.dim(0)]).transpose();
                vec![builder.op(Composite::QuantizedMatMul(format), &[x, codes, scales, zeros])]
            });
        }
    }
}

#[test]
fn the_gradient_through_blocks_of_codes_equals_the_reference() {
    let mut rng = Rng::with_seed(3);
    for (bits, block) in [(2, 16), (4, 16), (4, 32), (8, 64)] {
        for [rows, blocks, outputs] in [[1, 1, 1], [7, 5, 67], [13, 3, 300]] {
            let format = Quantized::in_blocks(bits, block);
            let row_len = blocks * block * bits as usize / 8;
            let per_block = [outputs, blocks];
            let mut inputs = whaam_selftest::randoms(&[&[rows, outputs], &per_block, &per_block]);
            inputs.push(random_integers(&mut rng, DType::U8, &[outputs, row_len], 0..=255));

            let names = support::check(support::TOLERANCE, &inputs, |builder, inputs| {
                let [dy, scales, zeros, codes] = inputs.try_into().unwrap();
                // Rows of zeros are skipped, as those of padding are.
                let is_padding = builder.positions(&dy.shape(), 0).modulo(3.0).equal(1.0);
                let dy = is_padding.select(dy.zeros_like(), dy);
                let operands = [dy, codes, scales / f64::from(1 << bits), zeros];
                vec![builder.op(Composite::QuantizedMatMulGrad(format), &operands)]
            });
            assert!(names.iter().any(|name| name.starts_with("QuantizedMatMul")), "{names:?}");
        }
    }
}

/// These have whole blocks, and codes that are not row-major, as a frozen weight's are in inference.
#[test]
fn a_few_rows_by_four_bits() {
    let mut rng = Rng::with_seed(5);
    for [rows, block, blocks, columns] in
        [[1, 32, 3, 64], [3, 16, 2, 333], [8, 128, 1, 7], [1, 32, 2, 8300]]
    {
        let depth = block * blocks;
        let inputs = [
            random(&mut rng, &[rows, depth]),
            random_integers(&mut rng, DType::U8, &[depth / 2, columns], 0..=255),
            random(&mut rng, &[blocks, columns]),
            random_integers(&mut rng, DType::F32, &[blocks, columns], 0..=15),
        ];
        let format = Quantized::in_blocks(4, block);
        support::check(TOLERANCE, &inputs, |builder, inputs| {
            let [x, codes, scales, zeros] = inputs.try_into().unwrap();
            let [codes, scales, zeros] = [codes, scales, zeros].map(|table| table.transpose());
            let shared_zero = builder.scalar(DType::F32, 8.0).broadcast(&zeros.shape());
            let multiply =
                |zeros| builder.op(Composite::QuantizedMatMul(format), &[x, codes, scales, zeros]);
            vec![multiply(zeros).apply(Activation::Relu), multiply(shared_zero)]
        });
    }
}

#[test]
fn rounded_rows_by_tiles_of_four_bits() {
    let mut rng = Rng::with_seed(6);
    for isa in Isa::available() {
        let width = RoundedMatMul::tile_width(isa);
        for [rows, block, blocks, tiles] in
            [[1, 32, 3, 9], [2, 128, 2, 1], [7, 64, 1, 5], [261, 32, 1, 2]]
        {
            let depth = block * blocks;
            let mut inputs = [
                random(&mut rng, &[rows, depth]),
                random_integers(&mut rng, DType::U8, &[tiles, width, depth / 8, 4], 0..=255),
                random(&mut rng, &[tiles, width, blocks]),
                random_integers(&mut rng, DType::F32, &[tiles, width, blocks], 0..=15),
            ];
            if rows == 2 {
                // These are the largest products, whose sums must still fit.
                inputs[0] = random_integers(&mut rng, DType::F32, &[rows, depth], -1..=-1);
                inputs[1] = random_integers(&mut rng, DType::U8, inputs[1].shape(), 255..=255);
            }
            let graph = graph_of(&inputs, |builder, inputs| {
                let [x, codes, scales, zeros] = inputs.try_into().unwrap();
                let shared_zero = builder.scalar(DType::F32, 8.0).broadcast(&zeros.shape());
                let op = Composite::RoundedMatMul(Rounded { block });
                let multiply = |zeros| builder.op(op.clone(), &[x, codes, scales, zeros]);
                vec![multiply(zeros).apply(Activation::Relu), multiply(shared_zero)]
            });

            let [got, on_three_threads] = [1, 3].map(|threads| {
                let runtime = support::runtime(program(&graph), isa, threads, &Passes::default());
                let names = support::kernel_names(&runtime, &inputs);
                assert!(names.iter().any(|name| name.starts_with("RoundedMatMul")), "{names:?}");
                support::run(&runtime, &inputs)
            });
            let want = whaam_reference::run(&graph, &inputs).unwrap();
            support::assert_close(&got, &want, TOLERANCE, isa.name());
            assert!(got == on_three_threads, "threads change bits on {}", isa.name());
        }
    }
}

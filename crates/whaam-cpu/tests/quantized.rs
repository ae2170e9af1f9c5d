//! Products with quantised weights, against their definition.

mod support;

use fastrand::Rng;
use support::check_within;
use whaam_ir::{Activation, Composite, DType, Quantized, Tensor};
use whaam_selftest::random;

const SIZES: [[usize; 3]; 6] =
    [[1, 1, 1], [1, 70, 300], [2, 33, 129], [7, 300, 67], [200, 5, 17], [3, 8300, 9]];

fn whole(rng: &mut Rng, dtype: DType, shape: &[usize], (low, high): (i128, i128)) -> Tensor {
    Tensor::from_integers(dtype, shape, (0..shape.iter().product()).map(|_| rng.i128(low..=high)))
        .unwrap()
}

fn check(form: Quantized, inputs: &[Tensor], tolerance: f64) {
    let names = check_within(tolerance, inputs, |b, x| {
        vec![b.op(Composite::QuantizedMatMul(form), x).apply(Activation::Relu)]
    });
    assert!(names.iter().any(|name| name.starts_with("QuantizedMatMul")), "{names:?}");
}

#[test]
fn products_of_bytes_are_exact() {
    let mut rng = Rng::with_seed(1);
    for ([rows, depth, columns], dtype) in
        SIZES.into_iter().flat_map(|sizes| [(sizes, DType::U8), (sizes, DType::I8)])
    {
        let (zero, range) = (rng.i128(0..256), dtype.integer_range());
        let inputs = [
            whole(&mut rng, DType::F32, &[rows, depth], (-zero, 255 - zero)),
            whole(&mut rng, dtype, &[columns, depth], range),
            whole(&mut rng, DType::F32, &[columns, 1], (1, 1)),
            whole(&mut rng, DType::F32, &[columns, 1], range),
        ];
        // Without integer instructions, sums beyond 2^24 are rounded on the way.
        check(
            Quantized { bits: 8, block: None, is_integral: true },
            &inputs,
            if depth * 255 * 255 < 1 << 24 { 0.0 } else { 3e-6 },
        );
    }
}

/// Such codes take a faster instruction, whose sums would saturate just beyond 64.
#[test]
fn products_with_small_codes_are_exact() {
    let mut rng = Rng::with_seed(3);
    for range in [(-64, 64), (64, 64), (-64, -64), (64, 65), (-65, -64)] {
        for (dtype, middle) in [(DType::I8, 0), (DType::U8, 128)] {
            // A row is shifted to start at zero, so it needs a zero to keep its large values.
            let left = (0..7 * 203).map(|at| if at % 203 == 0 { 0 } else { 255 });
            let inputs = [
                Tensor::from_integers(DType::F32, &[7, 203], left).unwrap(),
                whole(&mut rng, dtype, &[150, 203], (middle + range.0, middle + range.1)),
                whole(&mut rng, DType::F32, &[150, 1], (-1, 1)),
                whole(&mut rng, DType::F32, &[150, 1], (middle, middle)),
            ];
            check(Quantized { bits: 8, block: None, is_integral: true }, &inputs, 0.0);
        }
    }
}

#[test]
fn codes_of_every_width_in_blocks() {
    let mut rng = Rng::with_seed(2);
    for ([rows, depth, columns], (bits, block)) in
        SIZES.into_iter().flat_map(|sizes| [(2, 16), (4, 32), (8, 128)].map(|form| (sizes, form)))
    {
        let blocks = depth.div_ceil(block);
        let inputs = [
            random(&mut rng, &[2, rows, depth]),
            whole(&mut rng, DType::U8, &[columns, blocks * block * bits / 8], (0, 255)),
            random(&mut rng, &[columns, blocks]),
            whole(&mut rng, DType::F32, &[columns, blocks], (0, (1 << bits) - 1)),
        ];
        check(
            Quantized { bits: bits as u32, block: Some(block), is_integral: false },
            &inputs,
            3e-6,
        );
    }
}

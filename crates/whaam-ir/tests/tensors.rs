//! Numbers on their way into and out of tensors.

use whaam_ir::{DType, Tensor};

#[test]
fn narrow_floats_round_to_the_nearest_just_beside_a_tie() {
    // Each type with the distance from 1 to the next number.
    for (dtype, unit) in [(DType::F16, 1.0 / 1024.0), (DType::BF16, 1.0 / 128.0)] {
        let values = [1.0 + unit / 2.0 + 1e-12, 1.0 + unit / 2.0, -1.0 - 1.5 * unit + 1e-12];
        let rounded = Tensor::from_floats(dtype, &[3], values).unwrap();
        assert_eq!(rounded.floats(), [1.0 + unit, 1.0, -1.0 - unit]);
    }
}

#[test]
fn integers_wrap_to_the_width_of_their_type() {
    let wrapped = |dtype| Tensor::from_integers(dtype, &[3], [-1, 9, 257]).unwrap().integers();
    assert_eq!(wrapped(DType::I4), [-1, -7, 1]);
    assert_eq!(wrapped(DType::U8), [255, 9, 1]);
    assert_eq!(wrapped(DType::I16), [-1, 9, 257]);
    assert_eq!(wrapped(DType::U64), [u64::MAX.into(), 9, 257]);
}

#[test]
fn the_number_of_values_must_fit_the_shape() {
    for len in [0, 1, 63, 64, 65, 200] {
        let from_count = |count: usize| Tensor::from_integers(DType::F32, &[len], 0..count as i128);
        assert_eq!(from_count(len).unwrap().integers(), Vec::from_iter(0..len as i128));
        assert!(from_count(len + 1).unwrap_err().to_string().contains("too many"));
        if len > 0 {
            assert!(from_count(len - 1).unwrap_err().to_string().contains("too few"));
        }
    }
}

//! Symbolic dimensions agree with plain integer arithmetic.

use whaam_ir::{Bindings, Dim};

fn dim(text: &str) -> Dim {
    text.parse().unwrap()
}

/// A random expression over `a` and `b`, with its value computed in integers.
fn expression(rng: &mut fastrand::Rng, depth: usize, a: i64, b: i64) -> (Dim, i64) {
    if depth == 0 {
        let number = rng.i64(-4..9);
        return [(dim("a"), a), (dim("b"), b), (number.into(), number)][rng.usize(..3)];
    }
    let (x, x_value) = expression(rng, depth - 1, a, b);
    let right_depth = rng.usize(..depth);
    let (y, y_value) = expression(rng, right_depth, a, b);
    match rng.u8(..8) {
        0 => (x + y, x_value + y_value),
        1 => (x - y, x_value - y_value),
        2 => (x.minimum(y), x_value.min(y_value)),
        3 => (x.maximum(y), x_value.max(y_value)),
        4 => (x.less(y), i64::from(x_value < y_value)),
        5 => (x.equal(y), i64::from(x_value == y_value)),
        6 if y_value != 0 => (x.floor_div(y), (x_value as f64 / y_value as f64).floor() as i64),
        _ => (x * y, x_value * y_value),
    }
}

#[test]
fn random_expressions_evaluate_and_print_faithfully() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let (a, b) = (rng.i64(0..9), rng.i64(0..9));
        let (symbolic, value) = expression(&mut rng, 3, a, b);
        let mut bindings = Bindings::default();
        bindings.bind(dim("a"), a);
        bindings.bind(dim("b"), b);
        for form in [symbolic, dim(&symbolic.to_string())] {
            assert_eq!(bindings.eval(form).unwrap(), value.into(), "{form} at a={a}, b={b}");
        }
    }
}

#[test]
fn the_shapes_that_exporters_compute_simplify() {
    assert_eq!(dim("384*b*s").floor_div(dim("32*s*b")), 12.into());
    assert_eq!((dim("h+1") * dim("w") * 8).floor_div(dim("h*w+w")), 8.into());
    assert_eq!(dim("s").minimum(i64::MAX.into()), dim("s"));
    assert_eq!(dim("s").equal((-1).into()), Dim::ZERO);
    assert_eq!(dim("min(s;512)").broadcast(dim("s")), Some(dim("s")));
    assert_eq!(Dim::from(2).broadcast(3.into()), None);
}

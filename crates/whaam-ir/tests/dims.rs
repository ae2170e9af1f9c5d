//! Symbolic dimensions agree with plain integer arithmetic.

use whaam_ir::{Bindings, Dim};

fn dim(text: &str) -> Dim {
    text.parse().unwrap()
}

/// A dimension, and the value that it must have.
#[derive(Clone, Copy)]
struct Sample {
    dim: Dim,
    value: i64,
}

/// A random expression over numbers and the two `symbols`, with its value computed in integers.
fn random_expression(rng: &mut fastrand::Rng, depth: usize, symbols: [Sample; 2]) -> Sample {
    if depth == 0 {
        let number = rng.i64(-4..9);
        let leaves = [symbols[0], symbols[1], Sample { dim: number.into(), value: number }];
        return leaves[rng.usize(..3)];
    }
    let left = random_expression(rng, depth - 1, symbols);
    let right_depth = rng.usize(..depth);
    let right = random_expression(rng, right_depth, symbols);
    let (dim, value) = match rng.u8(..8) {
        0 => (left.dim + right.dim, left.value + right.value),
        1 => (left.dim - right.dim, left.value - right.value),
        2 => (left.dim.minimum(right.dim), left.value.min(right.value)),
        3 => (left.dim.maximum(right.dim), left.value.max(right.value)),
        4 => (left.dim.less(right.dim), i64::from(left.value < right.value)),
        5 => (left.dim.equal(right.dim), i64::from(left.value == right.value)),
        6 if right.value != 0 => {
            let quotient = left.value as f64 / right.value as f64;
            (left.dim.floor_div(right.dim), quotient.floor() as i64)
        }
        _ => (left.dim * right.dim, left.value * right.value),
    };
    Sample { dim, value }
}

#[test]
fn random_expressions_evaluate_and_print_faithfully() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let symbols = ["a", "b"].map(|name| Sample { dim: dim(name), value: rng.i64(0..9) });
        let sample = random_expression(&mut rng, 3, symbols);
        let mut bindings = Bindings::default();
        for symbol in symbols {
            bindings.bind(symbol.dim, symbol.value);
        }

        let reread = dim(&sample.dim.to_string());
        let [a, b] = symbols.map(|symbol| symbol.value);
        for form in [sample.dim, reread] {
            assert_eq!(bindings.eval(form).unwrap(), sample.value.into(), "{form} at a={a}, b={b}");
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

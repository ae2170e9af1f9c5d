//! Strassen's algorithm on random sizes and layouts. The reference would take too long for matmuls
//! that are large enough, so the plain kernel stands in for it.

mod support;

use fastrand::Rng;
use support::{assert_close, best_isa, kernel_names, run, runtime};
use whaam_compile::Passes;
use whaam_cpu::Isa;
use whaam_ir::{Activation, Graph, Origin, Phase, Tensor};
use whaam_selftest::{graph_of, program, randoms};

/// The sums of quadrants add rounding errors.
const TOLERANCE: f64 = 1e-5;

struct Case {
    graph: Graph,
    inputs: Vec<Tensor>,
}

/// A matmul with an addend and an epilogue. The bits of `form` choose which operands are transposed,
/// and whether some rows or steps are zero.
fn case(rng: &mut Rng, [rows, depth, columns]: [usize; 3], form: u8, phase: Phase) -> Case {
    let transposes_left = form & 1 != 0;
    let transposes_right = form & 2 != 0;
    let has_zeros = form & 4 != 0;
    let left_shape = if transposes_left { [depth, rows] } else { [rows, depth] };
    let right_shape = if transposes_right { [columns, depth] } else { [depth, columns] };
    let inputs =
        randoms(&[&left_shape, &right_shape, &[left_shape[0], 1], &[columns], &[rows, columns]]);
    let addend_kind = rng.u8(..4);

    let graph = graph_of(&inputs, |builder, inputs| {
        let [mut left, mut right, scores, bias, residual] = inputs.try_into().unwrap();
        builder.set_origin(Origin { phase, source: None });
        if has_zeros {
            left = scores.greater(-1.8).select(left, 0.0);
        }
        if transposes_left {
            left = left.transpose();
        }
        if transposes_right {
            right = right.transpose();
        }
        let sum = match addend_kind {
            0 => left.matmul(right),
            1 => left.matmul(right) + bias,
            2 => left.matmul(right) + residual,
            // This addend is a temporary, which the matmul overwrites.
            _ => residual * 2.0 + left.matmul(right),
        };
        vec![sum, (sum * residual).apply(Activation::Relu)]
    });
    Case { graph, inputs }
}

fn uses_strassen(Case { graph, inputs }: &Case, isa: Isa) -> bool {
    let names = kernel_names(&runtime(program(graph), isa, 1, &Passes::default()), inputs);
    names.iter().any(|name| name.starts_with("MatMul strassen"))
}

fn check(case: &Case, isa: Isa) {
    let Case { graph, inputs } = case;
    let context = format!("{graph} on {}", isa.name());
    assert!(uses_strassen(case, isa), "{context}");

    let want = run(&runtime(program(graph), best_isa(), 2, &Passes::none()), inputs);
    let got = run(&runtime(program(graph), isa, 1, &Passes::default()), inputs);
    assert_close(&got, &want, TOLERANCE, &context);
    let on_five_threads = run(&runtime(program(graph), isa, 5, &Passes::default()), inputs);
    assert!(got == on_five_threads, "threads change bits: {context}");
}

#[test]
fn every_layout_at_odd_and_even_sizes() {
    let mut rng = Rng::with_seed(0);
    for form in 0..8 {
        let sizes = [rng.usize(900..920), rng.usize(800..830), rng.usize(768..800)];
        check(&case(&mut rng, sizes, form, Phase::Backward), best_isa());
    }
}

#[test]
fn every_instruction_set() {
    let odd_sizes = case(&mut Rng::with_seed(1), [803, 641, 771], 1, Phase::Backward);
    for isa in Isa::available() {
        check(&odd_sizes, isa);
    }
}

#[test]
fn sums_in_parts() {
    // Only with narrow vectors does it pay on a result that is small enough to have parts.
    let portable = Isa::available().into_iter().find(|isa| isa.name() == "portable").unwrap();
    check(&case(&mut Rng::with_seed(2), [601, 2051, 512], 5, Phase::Backward), portable);
}

#[test]
fn inference_never_mixes_rows() {
    let forward_only = case(&mut Rng::with_seed(3), [900, 800, 768], 0, Phase::Forward);
    assert!(!uses_strassen(&forward_only, best_isa()));
}

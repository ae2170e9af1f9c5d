//! Runs a graph on the CPU and on the reference, and compares.

#![allow(dead_code, reason = "each test binary uses a part")]

use whaam_compile::{Budget, Engine, Passes, Runtime};
use whaam_cpu::{CpuBackend, Isa};
use whaam_ir::{Builder, DType, Dim, Entry, Graph, Port, Program, Tensor, Val};

pub fn random(rng: &mut fastrand::Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.f64() * 4.0 - 2.0);
    Tensor::from_floats(DType::F32, shape, values).unwrap()
}

pub fn randoms(shapes: &[&[usize]]) -> Vec<Tensor> {
    let mut rng = fastrand::Rng::with_seed(3);
    shapes.iter().map(|shape| random(&mut rng, shape)).collect()
}

pub fn dims(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&len| len.into()).collect()
}

/// The program that feeds every input of `graph`, under the names "0", "1" and so on.
pub fn program(graph: &Graph) -> Program {
    let port = |(at, &value): (usize, _)| Port {
        name: at.to_string(),
        ty: graph.ty(value).clone(),
        value,
    };
    let feeds: Vec<_> = graph.inputs.iter().enumerate().map(port).collect();
    let entry = Entry {
        feeds: (0..feeds.len()).collect(),
        outputs: graph.outputs.clone(),
        ..Entry::default()
    };
    Program { graph: graph.clone(), feeds, state: Vec::new(), entries: vec![entry] }
}

pub fn runtime(program: Program, isa: Isa, threads: usize, passes: &Passes) -> Runtime<CpuBackend> {
    let backend = CpuBackend::with_isa(isa, Some(threads)).unwrap();
    Runtime::new(backend, passes.prepare(program).unwrap(), passes.clone(), Budget::default())
        .unwrap()
}

pub fn with_feeds<R>(
    inputs: &[Tensor],
    run: impl FnOnce(&[(&str, whaam_ir::TensorView<'_>)]) -> R,
) -> R {
    let names: Vec<_> = (0..inputs.len()).map(|at| at.to_string()).collect();
    run(&names.iter().zip(inputs).map(|(name, x)| (name.as_str(), x.view())).collect::<Vec<_>>())
}

/// Floats may differ by `tolerance` times the largest expected value, or times 1.
pub fn assert_close(got: &[Tensor], want: &[Tensor], tolerance: f64, context: &str) {
    assert_eq!(got.len(), want.len());
    for (output, (got, want)) in got.iter().zip(want).enumerate() {
        assert_eq!(got.ty(), want.ty(), "{context}");
        let scale =
            want.floats().into_iter().filter(|x| x.is_finite()).fold(1.0, |a, b| b.abs().max(a));
        let allowed = if want.dtype().is_float() { tolerance * scale } else { 0.0 };
        for (at, (got, want)) in got.floats().into_iter().zip(want.floats()).enumerate() {
            let close =
                got == want || (got - want).abs() <= allowed || (got.is_nan() && want.is_nan());
            assert!(close, "output {output}, element {at}: {got}, expected {want}\n{context}");
        }
    }
}

/// Checks that tuned kernels give the reference's results on every instruction set, with the same
/// bits on one thread and on three, and again on a workspace that is no longer fresh.
pub fn check(
    inputs: &[Tensor],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) {
    check_within(3e-6, inputs, function);
}

pub fn graph_of(
    inputs: &[Tensor],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) -> Graph {
    let b = Builder::default();
    let x: Vec<_> = inputs.iter().map(|input| b.input(input.ty())).collect();
    b.finish(&function(&b, &x)).unwrap()
}

/// Like [`check`], and returns the names of the kernels.
pub fn check_within(
    tolerance: f64,
    inputs: &[Tensor],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) -> Vec<String> {
    let (graph, mut names) = (graph_of(inputs, function), Vec::new());
    let want = whaam_reference::run(&graph, inputs).unwrap();
    for isa in Isa::available() {
        let [alone, shared] =
            [1, 3].map(|threads| runtime(program(&graph), isa, threads, &Passes::default()));
        with_feeds(inputs, |feeds| {
            let got = alone.run(0, feeds, None).unwrap();
            let context = format!("{} on {}", describe(&graph), isa.name());
            assert_close(&got, &want, tolerance, &context);
            assert!(got == alone.run(0, feeds, None).unwrap(), "a second run differs: {context}");
            assert!(got == shared.run(0, feeds, None).unwrap(), "threads change bits: {context}");
            names = alone
                .plan(0, feeds)
                .unwrap()
                .kernels
                .into_iter()
                .map(|kernel| kernel.name)
                .collect();
            assert!(names.iter().all(|name| !name.starts_with("reference:")), "{context}");
        });
    }
    names
}

fn describe(graph: &Graph) -> String {
    graph
        .to_string()
        .lines()
        .map(|line| line.chars().take(300).chain(['\n']).collect::<String>())
        .collect()
}

//! Runs a graph on the CPU and on the reference, and compares.

#![allow(dead_code, reason = "each test binary uses a part")]

use whaam_compile::{MemoryBudget, Passes};
use whaam_cpu::{CpuBackend, Isa};
use whaam_ir::{Builder, Graph, Program, Tensor, Val};
use whaam_runtime::{Engine, Runtime};
use whaam_selftest::{compare, graph_of, program, with_feeds};

pub fn runtime(program: Program, isa: Isa, threads: usize, passes: &Passes) -> Runtime<CpuBackend> {
    let backend = CpuBackend::with_isa(isa, Some(threads)).unwrap();
    Runtime::new(backend, passes.prepare(program).unwrap(), passes.clone(), MemoryBudget::default())
        .unwrap()
}

pub fn assert_close(got: &[Tensor], want: &[Tensor], tolerance: f64, context: &str) {
    compare(got, want, tolerance).unwrap_or_else(|error| panic!("{error}\n{context}"));
}

/// Checks that tuned kernels give the reference's results on every instruction set, with the same
/// bits on one thread and on three, and again on a workspace that is no longer fresh.
pub fn check(
    inputs: &[Tensor],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) {
    check_within(3e-6, inputs, function);
}

/// Like [`check`], and returns the names of the kernels.
pub fn check_within(
    tolerance: f64,
    inputs: &[Tensor],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) -> Vec<String> {
    check_graph(tolerance, &graph_of(inputs, function), inputs)
}

pub fn check_graph(tolerance: f64, graph: &Graph, inputs: &[Tensor]) -> Vec<String> {
    let mut names = Vec::new();
    let want = whaam_reference::run(graph, inputs).unwrap();
    for isa in Isa::available() {
        let [alone, shared] =
            [1, 3].map(|threads| runtime(program(graph), isa, threads, &Passes::default()));
        with_feeds(inputs, |feeds| {
            let got = alone.run(0, feeds, None).unwrap();
            let context = format!("{} on {}", describe(graph), isa.name());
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

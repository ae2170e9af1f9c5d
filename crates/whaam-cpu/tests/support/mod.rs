//! What the tests share: running a graph on the CPU back end, and comparing it with the reference
//! interpreter.

#![allow(dead_code, reason = "each test binary uses a part")]

use whaam_compile::{MemoryBudget, Passes};
use whaam_cpu::{CpuBackend, Isa};
use whaam_ir::{Builder, Graph, Program, Tensor, Val};
use whaam_runtime::{Engine, Runtime};
use whaam_selftest::{compare, graph_of, program, with_feeds};

/// The relative error that is allowed for sums in another order than the reference's.
pub const TOLERANCE: f64 = 3e-6;

/// A failure's message shows no more of a line of the graph, since a constant may be long.
const MAX_SHOWN_LINE_LEN: usize = 300;

/// The instruction set that a user of this machine would get.
pub fn best_isa() -> Isa {
    Isa::available()[0]
}

/// Compiles `program` for the CPU.
pub fn runtime(program: Program, isa: Isa, threads: usize, passes: &Passes) -> Runtime<CpuBackend> {
    let backend = CpuBackend::with_isa(isa, Some(threads)).unwrap();
    let prepared = passes.prepare(program).unwrap();
    Runtime::new(backend, prepared, passes.clone(), MemoryBudget::default()).unwrap()
}

/// The outputs of the first entry of `runtime`.
pub fn run(runtime: &Runtime<CpuBackend>, inputs: &[Tensor]) -> Vec<Tensor> {
    with_feeds(inputs, |feeds| runtime.run(0, feeds, None).unwrap())
}

/// The names of the kernels with which that entry runs.
pub fn kernel_names(runtime: &Runtime<CpuBackend>, inputs: &[Tensor]) -> Vec<String> {
    let plan = with_feeds(inputs, |feeds| runtime.plan(0, feeds).unwrap());
    plan.kernels.into_iter().map(|kernel| kernel.name).collect()
}

pub fn assert_close(got: &[Tensor], want: &[Tensor], tolerance: f64, context: &str) {
    if let Err(error) = compare(got, want, tolerance) {
        panic!("{error}\n{context}");
    }
}

/// Like [`check_graph`], for the graph that `function` builds.
pub fn check(
    tolerance: f64,
    inputs: &[Tensor],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) -> Vec<String> {
    check_graph(tolerance, &graph_of(inputs, function), inputs)
}

/// Checks that the kernels give the reference's results on every instruction set. They must give the
/// same bits on one thread and on three, and again on an arena that is no longer fresh. Returns the
/// kernels' names for the last instruction set.
pub fn check_graph(tolerance: f64, graph: &Graph, inputs: &[Tensor]) -> Vec<String> {
    let want = whaam_reference::run(graph, inputs).unwrap();
    let mut names = Vec::new();
    for isa in Isa::available() {
        let one_thread = runtime(program(graph), isa, 1, &Passes::default());
        let three_threads = runtime(program(graph), isa, 3, &Passes::default());
        let context = format!("{} on {}", describe(graph), isa.name());

        let got = run(&one_thread, inputs);
        assert_close(&got, &want, tolerance, &context);
        assert!(got == run(&one_thread, inputs), "a second run differs: {context}");
        assert!(got == run(&three_threads, inputs), "threads change bits: {context}");

        // A node that fell back on the interpreter would have been compared with itself.
        names = kernel_names(&one_thread, inputs);
        assert!(names.iter().all(|name| !name.starts_with("reference:")), "{context}");
    }
    names
}

fn describe(graph: &Graph) -> String {
    let mut text = String::new();
    for line in graph.to_string().lines() {
        text.extend(line.chars().take(MAX_SHOWN_LINE_LEN));
        text.push('\n');
    }
    text
}

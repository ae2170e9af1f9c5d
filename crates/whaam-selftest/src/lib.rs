//! Compares a back end with the reference: every kernel, random programs, and small training runs.
//! The command `whaam selftest` and the back ends' own tests share these cases.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

mod kernels;
pub mod programs;
pub mod training;
mod values;

use whaam_ir::{Graph, Program, Result, Tensor, ensure};
use whaam_runtime::Engine;
use whaam_train::Rule;

pub use crate::kernels::{Cases, Family, RARE, TUNED};
use crate::training::Run;
pub use crate::values::*;

/// How far a float may be from the reference's, as a share of the largest in its tensor.
const TOLERANCE: f64 = 1e-5;
const RANDOM_PROGRAMS: u64 = 12;

/// Compiles a program for the back end that is tested.
pub type Open<'a> = &'a dyn Fn(Program) -> Result<Box<dyn Engine>>;

fn check_graph(graph: &Graph, inputs: &[Tensor], open: Open<'_>) -> Result<()> {
    let engine = open(program(graph))?;
    let run = || with_feeds(inputs, |feeds| engine.run(0, feeds, None));
    let got = run()?;
    compare(&got, &whaam_reference::run(graph, inputs)?, TOLERANCE)?;
    ensure!(got == run()?, Internal, "a second run gives other bits");
    Ok(())
}

/// Runs all checks, and calls `report` with the name of each group and the outcomes of its cases.
pub fn run(open: Open<'_>, mut report: impl FnMut(&str, Vec<Result<()>>)) {
    for family in TUNED.iter().chain(RARE) {
        report(
            &family.name(),
            family
                .cases()
                .0
                .iter()
                .map(|(graph, inputs)| check_graph(graph, inputs, open))
                .collect(),
        );
    }
    report(
        "random programs",
        (0..RANDOM_PROGRAMS).map(|seed| programs::check(seed, open)).collect(),
    );
    let train = |model, rule| Run::new(model, rule)?.check(open);
    report(
        "training on images",
        [Rule::AdamW, Rule::Sgd].map(|rule| train(training::images(2), rule)).into(),
    );
    report(
        "training on tokens",
        [Rule::Adam, Rule::Lamb].map(|rule| train(training::tokens(), rule)).into(),
    );
}

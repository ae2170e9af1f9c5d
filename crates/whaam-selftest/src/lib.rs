//! Compares a back end with the reference interpreter, at three levels:
//!
//! - `kernels`: graphs that reach every kernel, on awkward shapes.
//! - [`programs`]: random programs, which test how memory is shared and overwritten.
//! - [`training`]: a few steps of training two small models.
//!
//! It is a library, and not a folder of tests, so that the command `whaam selftest` can run the cases
//! on a user's own processor or GPU. The back ends' tests run the same ones.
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
use crate::training::{Model, Run};
pub use crate::values::{
    compare, dims, graph_of, program, program_with_state, random, randoms, with_feeds,
};

/// How far a float may be from the reference's, as a share of the largest in its tensor.
const TOLERANCE: f64 = 1e-5;
/// How many random programs [`run`] checks.
const RANDOM_PROGRAMS: u64 = 12;

/// Compiles a program for the back end that is tested.
pub type Open<'a> = &'a dyn Fn(Program) -> Result<Box<dyn Engine>>;

/// Runs all checks, and calls `report` with the name of each group and the outcomes of its cases.
pub fn run(open: Open<'_>, mut report: impl FnMut(&str, Vec<Result<()>>)) {
    for family in TUNED.iter().chain(RARE) {
        let Cases(cases) = family.cases();
        let outcomes = cases.iter().map(|(graph, inputs)| check_graph(graph, inputs, open));
        report(&family.name(), outcomes.collect());
    }

    let outcomes = (0..RANDOM_PROGRAMS).map(|seed| programs::check(seed, open));
    report("random programs", outcomes.collect());

    let images = training::images(2);
    report("training on images", check_training(&images, [Rule::AdamW, Rule::Sgd], open));
    let tokens = training::tokens();
    report("training on tokens", check_training(&tokens, [Rule::Adam, Rule::Lamb], open));
}

/// Checks that the back end agrees with the reference on `graph`, and with itself on a second run.
fn check_graph(graph: &Graph, inputs: &[Tensor], open: Open<'_>) -> Result<()> {
    let engine = open(program(graph))?;
    let run = || with_feeds(inputs, |feeds| engine.run(0, feeds, None));
    let found = run()?;
    compare(&found, &whaam_reference::run(graph, inputs)?, TOLERANCE)?;
    ensure!(found == run()?, Internal, "a second run gives other bits");
    Ok(())
}

/// Trains `model` under each of the optimisers' `rules`.
fn check_training(model: &Model, rules: [Rule; 2], open: Open<'_>) -> Vec<Result<()>> {
    rules.map(|rule| Run::new(model.clone(), rule)?.check(open)).into()
}

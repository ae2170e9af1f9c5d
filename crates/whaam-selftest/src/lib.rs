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

use crate::kernels::BF16;
pub use crate::kernels::{Cases, Family, RARE, TUNED};
use crate::training::{Model, Run};
pub use crate::values::{
    compare, dims, graph_of, program, program_with_state, random, randoms, with_feeds,
};

/// How far a float may be from the reference's, as a share of the largest in its tensor.
const TOLERANCE: f64 = 1e-5;
/// The same for the cases in bf16, which keeps 8 bits and rounds a few times in each.
const BF16_TOLERANCE: f64 = 2e-2;
/// How many random programs [`groups`] has.
const RANDOM_PROGRAMS: u64 = 12;

/// Compiles a program for the back end that is tested.
pub type Open<'a> = &'a dyn Fn(Program) -> Result<Box<dyn Engine>>;

/// One comparison of a back end with the reference. It may be run more than once.
pub type Case = Box<dyn Fn(Open<'_>) -> Result<()>>;

/// Cases that are reported together.
pub struct Group {
    /// What they cover, in words.
    pub name: String,
    /// Whether they are for a back end that computes in bf16.
    pub is_bf16: bool,
    /// The cases.
    pub cases: Vec<Case>,
}

impl Group {
    fn of_graphs(family: &Family, is_bf16: bool) -> Self {
        let tolerance = if is_bf16 { BF16_TOLERANCE } else { TOLERANCE };
        let mut cases: Vec<Case> = Vec::new();
        for (graph, inputs) in family.cases().0 {
            cases.push(Box::new(move |open| check_graph(&graph, &inputs, tolerance, open)));
        }
        Self { name: family.name(), is_bf16, cases }
    }

    fn of_random_programs() -> Self {
        let mut cases: Vec<Case> = Vec::new();
        for seed in 0..RANDOM_PROGRAMS {
            cases.push(Box::new(move |open| programs::check(seed, open)));
        }
        Self { name: "random programs".into(), is_bf16: false, cases }
    }

    /// Trains `model` under each of the optimisers' `rules`.
    fn of_training(name: &str, model: &Model, rules: [Rule; 2]) -> Self {
        let mut cases: Vec<Case> = Vec::new();
        for rule in rules {
            let model = model.clone();
            cases.push(Box::new(move |open| Run::new(model.clone(), rule)?.check(open)));
        }
        Self { name: name.into(), is_bf16: false, cases }
    }
}

/// All checks. A family's cases are built only when its turn comes.
pub fn groups() -> impl Iterator<Item = Group> {
    let exact = TUNED.iter().chain(RARE).map(|family| Group::of_graphs(family, false));
    let rounded = BF16.iter().map(|family| Group::of_graphs(family, true));
    exact.chain(rounded).chain([
        Group::of_random_programs(),
        Group::of_training("training on images", &training::images(2), [Rule::AdamW, Rule::Sgd]),
        Group::of_training("training on tokens", &training::tokens(), [Rule::Adam, Rule::Lamb]),
    ])
}

/// Checks that the back end agrees with the reference on `graph`, and with itself on a second run.
fn check_graph(graph: &Graph, inputs: &[Tensor], tolerance: f64, open: Open<'_>) -> Result<()> {
    let engine = open(program(graph))?;
    let run = || with_feeds(inputs, |feeds| engine.run(0, feeds, None));
    let found = run()?;
    compare(&found, &whaam_reference::run(graph, inputs)?, tolerance)?;
    ensure!(found == run()?, Internal, "a second run gives other bits");
    Ok(())
}

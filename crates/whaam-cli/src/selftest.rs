//! `whaam selftest`: compares a device with the reference.

use std::time::Instant;

use serde_json::json;
use whaam::internal::ir::ensure;
use whaam::{Options, Result};

use crate::arguments::Selftest;
use crate::output::{note, print};

pub(crate) fn selftest(arguments: &Selftest, json: bool) -> Result<()> {
    let (options, started) = (Options::new().device(arguments.device), Instant::now());
    let hardware = options.hardware()?;
    let (mut cases, mut failures) = (0, Vec::new());
    whaam_selftest::run(&|program| options.engine(program), |name, outcomes| {
        let failed = outcomes.iter().enumerate().filter_map(|(case, outcome)| {
            Some(format!("{name}, case {case}: {}", outcome.as_ref().err()?))
        });
        let failed = Vec::from_iter(failed);
        note(format_args!("{:6} {name}", if failed.is_empty() { "ok" } else { "FAILED" }));
        cases += outcomes.len();
        failures.extend(failed);
    });
    let (passed, seconds) = (cases - failures.len(), started.elapsed().as_secs_f64());
    match json {
        true => print(
            json!({ "hardware": hardware, "cases": cases, "failures": failures, "seconds": seconds }),
        )?,
        false => print(format_args!(
            "{passed} of {cases} cases agree with the reference on {hardware}, in {seconds:.1} s"
        ))?,
    }
    ensure!(failures.is_empty(), Internal, "the self-test failed:\n{}", failures.join("\n"));
    Ok(())
}

//! `whaam selftest`: compares a device with the reference interpreter.

use std::time::Instant;

use serde_json::json;
use whaam::{Error, ErrorKind, Result, SelfTest};

use crate::arguments::Selftest;
use crate::commands::Format;
use crate::output;

pub(super) fn selftest(arguments: &Selftest, format: Format) -> Result<()> {
    let started = Instant::now();
    let SelfTest { hardware, versions, cases, failures, .. } =
        arguments.device.self_test(|group, passed| {
            output::note(format_args!("{:6} {group}", if passed { "ok" } else { "FAILED" }));
        })?;
    let seconds = started.elapsed().as_secs_f64();

    let passed = cases - failures.len();
    match format {
        Format::Text => {
            for (library, version) in &versions {
                output::print(format_args!("{library}: {version}"))?;
            }
            output::print(format_args!(
                "{passed} of {cases} cases agree with the reference on {hardware}, in {seconds:.1} s"
            ))?;
        }
        Format::Json => output::print(json!({
            "hardware": hardware,
            "versions": versions,
            "cases": cases,
            "failures": failures,
            "seconds": seconds,
        }))?,
    }
    if failures.is_empty() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Internal, format!("the self-test failed:\n{}", failures.join("\n"))))
}
